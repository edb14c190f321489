"""What the checks find, and the record of how each check has fared."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from mm_conformance.results.measures import Figure

CheckStatus = Literal["fail", "not-run", "weak", "pass"]
"""How a check has fared, the least reassuring first."""


@dataclass(frozen=True)
class CheckResult:
    """How one check has fared on a case, or on a target's run as a whole."""

    id: str
    status: CheckStatus
    lacks: str | None = None
    """For a check that could not run, the id of the first thing that it needed and did not have."""


@dataclass(frozen=True)
class Flaw:
    """One way in which an answer does not conform."""

    kind: str
    """A short id of what is wrong, such as `stop`, from which the diagnosis starts."""
    text: str
    step: int | None = None
    """The step of the answer at which the flaw first shows, if it has one."""
    layer: int | None = None
    """The layer in which a mixture of experts routes wrongly, if that is the flaw."""
    figure: Figure | None = None
    without_quotes: str | None = None
    """The text for a private request, if `text` quotes the prompt or the answer."""
    request: int = 0
    """The index of the request, for a flaw that a check of a whole case has found."""
    trouble: str = ""
    """The headline's words for the flaw, if they are not that the answer differs."""


@dataclass(frozen=True)
class Weakness:
    """A reason why evidence is too weak for a pass. `id` is a key of `WEAKNESSES`."""

    id: str


@dataclass(frozen=True)
class Problem:
    """Something that is wrong with a run as a whole, or that keeps a case from being judged."""

    verdict: Literal["fail", "error"]
    text: str
    target: str | None = None
    """The label of the target that has the problem. None means all of them."""
    bad_input: bool = False
    """Whether the user's input is at fault, so that the exit code is 2."""
    log_tail: str = ""
    check: str | None = None
    """The id of the check that found the problem, if a check did."""
    summary: str = ""
    """The headline's words for the problem, in place of the first sentence of `text`."""
    model: str | None = None
    """The name of the model that has the problem, in a run of several."""
    repeat: str | None = None
    """The command that runs the same cases on that target again."""


def least_reassuring(results: Iterable[CheckResult]) -> tuple[CheckResult, ...]:
    """Sum up several requests or attempts, by keeping the least reassuring result of each check."""
    order, kept = get_args(CheckStatus), dict[str, CheckResult]()
    for each in results:
        if each.id not in kept or order.index(each.status) < order.index(kept[each.id].status):
            kept[each.id] = each
    return tuple(kept.values())
