"""Measures the cores and memory that this process can really use, inside a container too."""

import math
import os
import re
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

IMAGE_THREADS_VARIABLE = "MM_CONFORMANCE_IMAGES_THREADS"
"""The variable that holds the value of OMP_NUM_THREADS which an engine's container image set. That
value is meant for the engine alone, so `usable_cores` ignores it.
"""
_WATCHED_SECONDS = 0.2
_VM_STAT = "/usr/bin/vm_stat"


def usable_cores(root: Path = Path("/")) -> int:
    """Return the number of cores to use: the user's OMP_NUM_THREADS, or what the system allows.

    The system's limit is the lower of the CPU affinity and the control groups' quotas. `root` is
    the folder that holds `proc` and `sys`.
    """
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdigit() and int(asked) and asked != os.environ.get(IMAGE_THREADS_VARIABLE):
        return int(asked)
    affinity = getattr(os, "sched_getaffinity", None)
    cores = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    for group in _control_groups(root):
        quota = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu/cpu.cfs_quota_us"),
            *_numbers(group / "cpu/cpu.cfs_period_us"),
        ]
        if len(quota) == 2:
            cores.append(math.ceil(quota[0] / quota[1]))
    return min(cores)


def are_cores_idle(root: Path = Path("/")) -> bool:
    """Wait 0.2 seconds, and return whether about as many cores were idle as this process may use.

    `root` is the folder that holds `proc` and `sys`.
    """

    def idle_seconds() -> float:
        ticks = _text(root / "proc/stat").split()[4:6]  # Idle, and waiting for a disk.
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    before = idle_seconds()
    time.sleep(_WATCHED_SECONDS)
    return (idle_seconds() - before) / _WATCHED_SECONDS > usable_cores(root) - 0.5


def free_memory(root: Path = Path("/")) -> int | None:
    """Return the bytes of memory available without swapping, or None if the system does not say.

    That is the lower of the machine's available memory and what the control groups' limits leave.
    `root` is the folder that holds `proc` and `sys`.
    """
    free = [
        1024 * int(n) for n in re.findall(r"MemAvailable: *(\d+)", _text(root / "proc/meminfo"))
    ]
    if sys.platform == "darwin":
        free.append(_free_on_macos())
    for group in _control_groups(root):
        for limit in _numbers(group / "memory.max") + _numbers(
            group / "memory/memory.limit_in_bytes"
        ):
            # Cached files count as used, but are given up on demand.
            usage = _text(group / "memory.stat") + _text(group / "memory/memory.stat")
            free.append(limit - sum(map(int, re.findall(r"(?m)^(?:anon|total_rss) (\d+)", usage))))
    return min(free, default=None)


def peak_memory() -> int:
    """Return the most bytes of memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1000
    )


def _free_on_macos() -> int:
    """Return the bytes in the pages that macOS has free, or would give up without swapping."""
    text = subprocess.run([_VM_STAT], capture_output=True, text=True, check=True).stdout
    (page,) = re.findall(r"page size of (\d+)", text)
    return int(page) * sum(
        map(int, re.findall(r"Pages (?:free|inactive|speculative): *(\d+)", text))
    )


def _control_groups(root: Path) -> Iterator[Path]:
    base = root / "sys/fs/cgroup"
    yield base
    for own in re.findall(r"(?m)^0::/(.+)$", _text(root / "proc/self/cgroup")):
        yield from (base / level for level in (Path(own), *Path(own).parents))


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _text(path).split() if word.isdigit()]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
