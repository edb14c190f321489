"""How long OpenMP's idle threads spin before they sleep."""

import os
from collections.abc import Mapping

from mm_conformance.worker.capacity import are_cores_idle

_COUNT, _MAY_GROW = "GOMP_SPINCOUNT", "MM_CONFORMANCE_MAY_SPIN"
# The default is 300,000, which stalls a runner that is shared. On one that is not, waking a thread
# between two products costs a fifth of the time, at least in a virtual machine.
_BRIEF, _LONG = "3000", "100000"


def spin_variables(given: Mapping[str, str], *, works_alone: bool) -> dict[str, str]:
    """For a worker. The user's own choice stands."""
    if _COUNT in given or "OMP_WAIT_POLICY" in given:
        return {}
    return {_COUNT: _BRIEF, _MAY_GROW: "1"} if works_alone else {_COUNT: _BRIEF}


def spin_longer_if_undisturbed() -> None:
    """In a worker, before it imports its libraries."""
    if os.environ.pop(_MAY_GROW, None) and are_cores_idle():
        os.environ[_COUNT] = _LONG
        print("The cores are idle, so threads will spin between products.")
