"""The statuses of a case, the verdicts of a run, and the one order in which they are worse."""

from collections.abc import Iterable
from typing import Literal, get_args

Status = Literal["pass", "fail", "error", "skip", "xfail", "xpass"]
"""`xfail` is a failure that a known failure excuses, and `xpass` a known failure that passes."""

Verdict = Literal["pass", "fail", "error"]

STATUSES: tuple[Status, ...] = get_args(Status)
"""All statuses, as a headline lists them. `WORST_FIRST` says which one is worse."""

WORST_FIRST: tuple[Status, ...] = ("fail", "xpass", "error", "xfail", "pass", "skip")
"""The order of statuses, and so of verdicts, wherever one is to be worse than another."""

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
