"""The statuses of a case, the verdicts of a run, and their order from worst to best."""

from collections.abc import Iterable
from typing import Literal, get_args

Status = Literal["pass", "fail", "error", "skip", "xfail", "xpass"]
"""The outcome of one case.

`xfail` is a failure that a known failure excuses. `xpass` is a pass of a case that is listed as a
known failure.
"""

Verdict = Literal["pass", "fail", "error"]

STATUSES: tuple[Status, ...] = get_args(Status)
"""All statuses, in the order in which a headline counts them."""

WORST_FIRST: tuple[Status, ...] = ("fail", "xpass", "error", "xfail", "pass", "skip")
"""All statuses from the worst to the best. Verdicts are ranked by this order too."""

_VERDICTS: dict[Status, Verdict] = {
    "fail": "fail",
    "xpass": "fail",
    "error": "error",
    "xfail": "pass",
    "pass": "pass",
    "skip": "pass",
}


def rank(status: Status) -> int:
    """Return the place of a status or a verdict in `WORST_FIRST`. A lower number is worse."""
    return WORST_FIRST.index(status)


def verdict_for(status: Status) -> Verdict:
    """Return the best verdict that a run can have if one of its cases has this status."""
    return _VERDICTS[status]


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the worst of these verdicts, or `pass` if there is none."""
    return min(["pass", *verdicts], key=rank)
