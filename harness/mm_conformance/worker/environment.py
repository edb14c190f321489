"""Chooses the environment variables with which a worker process starts."""

import os
from collections.abc import Mapping
from pathlib import Path

from mm_conformance.worker.spinning import spin_variables

_DEFAULT_ENV = {
    "PYTHONUNBUFFERED": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Makes the hub's client show a download's progress although it has no terminal.
    "TQDM_POSITION": "-1",
}
# glibc would hand each large tensor back to the system, and fault its pages in again for the next.
_REUSED_MEMORY = {
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
    "MALLOC_ARENA_MAX": "1",
    "THP_MEM_ALLOC_ENABLE": "1",
}


def worker_environment(
    role: str, python: str, changes: Mapping[str, str | None], *, works_alone: bool
) -> dict[str, str]:
    """Return a new worker's environment: the harness's own variables, with `changes` applied.

    A value of None in `changes` removes the inherited value. Variables that are then unset get
    defaults, for unbuffered output, progress bars, tokenizer threads and OpenMP's spinning.
    `works_alone` says that no other worker computes at the same time, so threads may spin longer.

    `role` is `engine` or `reference`. The reference also gets defaults that make malloc reuse
    memory, and its LD_LIBRARY_PATH loses the folders of any torch that does not belong to its
    interpreter, `python`.
    """
    given = {name: value for name, value in {**os.environ, **changes}.items() if value is not None}
    if role == "reference" and "LD_LIBRARY_PATH" in given:
        given["LD_LIBRARY_PATH"] = _without_other_torches(given["LD_LIBRARY_PATH"], python)
    return {
        **_DEFAULT_ENV,
        **spin_variables(given, works_alone=works_alone),
        **(_REUSED_MEMORY if role == "reference" else {}),
        **given,
    }


def _without_other_torches(library_path: str, python: str) -> str:
    """Return `library_path` without the folders that hold another environment's torch libraries.

    NVIDIA's images put their own torch in LD_LIBRARY_PATH, where it would win over the torch that
    `python` has installed.
    """
    home = Path(python).absolute().parent
    home = home.parent if home.name == "bin" else home
    return ":".join(
        folder
        for folder in library_path.split(":")
        if Path(folder).is_relative_to(home) or not os.access(Path(folder, "libc10.so"), os.F_OK)
    )
