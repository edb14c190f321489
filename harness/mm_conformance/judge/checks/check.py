"""Defines a check, which is one row of table.py, and runs a list of checks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from mm_conformance.results.checks import (
    CheckResult,
    CheckStatus,
    Flaw,
    Problem,
    Weakness,
    least_reassuring,
)

Found = Flaw | Weakness | Problem
"""Anything that a check can find.

A flaw fails the check, a weakness makes it weak, and a problem gives it the problem's verdict.
"""

Asked = TypeVar("Asked")
Observed = TypeVar("Observed")


@dataclass(frozen=True)
class Need(Generic[Observed]):
    """Something without which a check cannot run."""

    id: str
    """The name that results.json gives for this need when a check could not run without it."""
    what: str
    """The thing that is needed, in words for docs/reference.md."""
    is_met: Callable[[Observed], object]
    otherwise: Weakness | Problem | None = None
    """What is reported if the need is not met. With None, nothing is, and the run can pass."""


@dataclass(frozen=True)
class Check(Generic[Asked, Observed]):
    """One check: what it needs, when it applies, and the function that finds what is wrong.

    `Asked` is the type of the settings that decide whether the check applies. `Observed` is the
    type of the data that the check looks at.
    """

    id: str
    """The name of the check in results.json. It never changes once it is released."""
    what: str
    """What must hold for the check to pass, in words for docs/reference.md."""
    find: Callable[[Observed], Iterable[Found]]
    needs: tuple[Need[Observed], ...] = ()
    applies: Callable[[Asked], object] = lambda _: True
    """Tells whether the settings and the model call for the check. If not, no result lists it."""
    inexcusable: str = ""
    """The sentence that says that no known failure excuses this check, or empty if one can."""


@dataclass(frozen=True)
class Checked:
    """How one check has fared, with all that it found."""

    result: CheckResult
    found: tuple[Found, ...]
    inexcusable: str = ""
    """The sentence that says that no known failure excuses the check, or empty if one can."""


def run_checks(
    checks: Sequence[Check[Asked, Observed]], asked: Asked, observed: Observed
) -> list[Checked]:
    """Run each check that applies, in order, and return how each has fared and what it found.

    `asked` holds the settings that decide whether a check applies, and `observed` the data that it
    looks at. A check with an unmet need is marked as not run, and reports that need's `otherwise`,
    if any.
    """
    return [_run(check, observed) for check in checks if check.applies(asked)]


def not_run(
    checks: Sequence[Check[Asked, Observed]], asked: Asked, lacks: str
) -> list[CheckResult]:
    """Return a `not-run` result for each check that applies under the settings `asked`.

    `lacks` is the id of the need that was not met.
    """
    return [CheckResult(check.id, "not-run", lacks) for check in checks if check.applies(asked)]


def _run(check: Check[Asked, Observed], observed: Observed) -> Checked:
    for need in check.needs:
        if not need.is_met(observed):
            reported = (need.otherwise,) if need.otherwise else ()
            return Checked(CheckResult(check.id, "not-run", need.id), reported, check.inexcusable)
    found = tuple(check.find(observed))
    results = [CheckResult(check.id, _status_after(each)) for each in found]
    (result,) = least_reassuring([CheckResult(check.id, "pass"), *results])
    return Checked(result, found, check.inexcusable)


def _status_after(found: Found) -> CheckStatus:
    if isinstance(found, Problem):
        return found.verdict
    return "fail" if isinstance(found, Flaw) else "weak"
