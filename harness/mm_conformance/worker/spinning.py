"""Chooses how long a worker's idle OpenMP threads spin before they sleep."""

import os
from collections.abc import Mapping

from mm_conformance.worker.capacity import are_cores_idle

_COUNT, _MAY_GROW = "GOMP_SPINCOUNT", "MM_CONFORMANCE_MAY_SPIN"
# OpenMP's default of 300,000 spins stalls a shared runner. On an idle runner a brief spin is slow
# too: waking threads between two matrix products costs a fifth of the time, at least in a virtual
# machine.
_BRIEF, _LONG = "3000", "100000"


def spin_variables(given: Mapping[str, str], *, works_alone: bool) -> dict[str, str]:
    """Return the environment variables that make a new worker's OpenMP threads spin briefly.

    A worker that `works_alone` is also allowed to spin longer if it finds the cores idle. The
    result is empty if the `given` environment already sets GOMP_SPINCOUNT or OMP_WAIT_POLICY.
    """
    if _COUNT in given or "OMP_WAIT_POLICY" in given:
        return {}
    return {_COUNT: _BRIEF, _MAY_GROW: "1"} if works_alone else {_COUNT: _BRIEF}


def spin_longer_if_undisturbed() -> None:
    """Let OpenMP's threads spin longer, if this worker works alone and the cores are idle.

    This raises GOMP_SPINCOUNT, unless the user has chosen how threads wait. Call it in the worker
    before it imports torch or another library that reads the setting.
    """
    if os.environ.pop(_MAY_GROW, None) and are_cores_idle():
        os.environ[_COUNT] = _LONG
        print("The cores are idle, so threads will spin between products.")
