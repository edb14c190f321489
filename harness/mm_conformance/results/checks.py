"""What the checks find, and the record of how each check has fared."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from mm_conformance.results.measures import Figure

CheckStatus = Literal["fail", "error", "not-run", "weak", "pass"]
"""How a check has fared. The values are listed from the least reassuring to the most."""


@dataclass(frozen=True)
class CheckResult:
    """How one check has fared on a case, or on a target's run as a whole."""

    id: str
    status: CheckStatus
    lacks: str | None = None
    """The id of the first thing that the check needed and lacked, or None if the check ran."""


@dataclass(frozen=True)
class Flaw:
    """One way in which an answer does not conform."""

    kind: str
    """A short id of what is wrong, such as `stop`, from which the diagnosis starts."""
    text: str
    step: int | None = None
    """The step of the answer at which the flaw first shows, or None if no step is known."""
    layer: int | None = None
    """The layer in which a mixture of experts routes wrongly, or None for any other flaw."""
    figure: Figure | None = None
    without_quotes: str | None = None
    """A wording of `text` that quotes neither the prompt nor the answer, for private requests.

    It is None if `text` has no quotation.
    """
    request: int = 0
    """The index, within its case, of the request whose answer has the flaw."""
    trouble: str = ""
    """The headline's words for the flaw, or empty for the usual "the answer differs"."""
    symptom: str = ""
    """For a flaw of the sampler, an id of what was seen, such as `stop-string-kept`."""
    module: str | None = None
    """For a flaw that a comparison of layers has found, the module at which it shows."""
    stage: str | None = None
    """For a flaw that a comparison of layers has found, the stage that the module belongs to."""


@dataclass(frozen=True)
class Weakness:
    """A reason why evidence is too weak for a pass, unless the user accepts it.

    `id` is a key of `WEAKNESSES`, such as `tokens-only`.
    """

    id: str


@dataclass(frozen=True)
class Problem:
    """Something that is wrong with a run as a whole, or that keeps a case from being judged."""

    verdict: Literal["fail", "error"]
    text: str
    target: str | None = None
    """The label of the target that has the problem, or None if it concerns all targets."""
    bad_input: bool = False
    """Whether the user's input is at fault, so that the exit code is 2."""
    log_tail: str = ""
    check: str | None = None
    """The id of the check that found the problem, or None if no check did."""
    summary: str = ""
    """The headline's words for the problem, in place of the first sentence of `text`."""
    model: str | None = None
    """The name of the model that has the problem, in a run of several."""
    repeat: str | None = None
    """The command line that runs the same cases again on the target that has the problem."""


def least_reassuring(results: Iterable[CheckResult]) -> tuple[CheckResult, ...]:
    """Sum up several requests or attempts, by keeping the least reassuring result of each check."""
    order, kept = get_args(CheckStatus), dict[str, CheckResult]()
    for each in results:
        if each.id not in kept or order.index(each.status) < order.index(kept[each.id].status):
            kept[each.id] = each
    return tuple(kept.values())
