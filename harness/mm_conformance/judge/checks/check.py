"""What a row of the table of checks is, and how such rows are run."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from mm_conformance.results.checks import CheckResult, CheckStatus, Flaw, Problem, Weakness

Found = Flaw | Weakness | Problem
"""What a check can find. A flaw or a failing problem makes it fail, and the others make it weak."""

Asked = TypeVar("Asked")
Observed = TypeVar("Observed")


@dataclass(frozen=True)
class Need(Generic[Observed]):
    """Something without which a check cannot run."""

    id: str
    """The name by which results.json says that the check lacked this."""
    what: str
    """The thing that is needed, in words for docs/reference.md."""
    is_met: Callable[[Observed], object]
    otherwise: Weakness | Problem | None = None
    """What is reported if the need is not met. With None, the run can pass without the check."""


@dataclass(frozen=True)
class Check(Generic[Asked, Observed]):
    """One row of the table. `Asked` holds the settings, and `Observed` what the check looks at."""

    id: str
    """The name of the check in results.json. It never changes once it is released."""
    what: str
    """What must hold for the check to pass, in words for docs/reference.md."""
    find: Callable[[Observed], Iterable[Found]]
    needs: tuple[Need[Observed], ...] = ()
    applies: Callable[[Asked], object] = lambda _: True
    """Whether the settings and the model ask for the check. If not, no result mentions it."""
    inexcusable: str = ""
    """If this is set, no known failure excuses the check, and this sentence tells the user so."""


@dataclass(frozen=True)
class Checked:
    """How one check has fared, with all that it found."""

    result: CheckResult
    found: tuple[Found, ...]
    inexcusable: str = ""
    """The check's own `inexcusable`."""


def run_checks(
    checks: Sequence[Check[Asked, Observed]], asked: Asked, observed: Observed
) -> list[Checked]:
    """Run each check that applies, in order. One whose need is not met is marked as not run."""
    return [_run(check, observed) for check in checks if check.applies(asked)]


def not_run(
    checks: Sequence[Check[Asked, Observed]], asked: Asked, lacks: str
) -> list[CheckResult]:
    """Mark each check that applies as not run, because there was nothing for it to look at."""
    return [CheckResult(check.id, "not-run", lacks) for check in checks if check.applies(asked)]


def _run(check: Check[Asked, Observed], observed: Observed) -> Checked:
    for need in check.needs:
        if not need.is_met(observed):
            reported = (need.otherwise,) if need.otherwise else ()
            return Checked(CheckResult(check.id, "not-run", need.id), reported, check.inexcusable)
    found = tuple(check.find(observed))
    status: CheckStatus = "fail" if any(map(_fails, found)) else "weak" if found else "pass"
    return Checked(CheckResult(check.id, status), found, check.inexcusable)


def _fails(found: Found) -> bool:
    return isinstance(found, Flaw) or (isinstance(found, Problem) and found.verdict == "fail")
