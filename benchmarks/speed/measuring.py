"""Times a command and takes its peak memory, once: a result is kept in the work folder."""

import contextlib
import json
import os
import re
import subprocess
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import click
import psutil


@dataclass(frozen=True)
class Measured:
    seconds: float
    megabytes: float
    """The peak resident memory of its largest process."""
    last_line: str


def measure(
    name: str, *command: Any, env: dict[str, str] | None = None, codes: tuple[int, ...] = (0,)
) -> Measured:
    kept = Path(f"{name}.measured.json")
    if kept.exists():
        return Measured(**json.loads(kept.read_text("utf-8")))
    click.echo(f"Measuring {name}", err=True)
    started, peak = time.monotonic(), 0
    with Path(f"{name}.out").open("w") as out, Path(f"{name}.log").open("w") as log:
        process = subprocess.Popen(
            list(map(str, command)), stdout=out, stderr=log, env={**os.environ, **(env or {})}
        )
        while process.returncode is None:
            peak = max(peak, _largest_peak(process.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.3)  # Each look takes a core from the command for a moment.
    seconds = time.monotonic() - started
    if process.returncode not in codes:
        raise click.ClickException(f"{name} failed. See {Path(name).absolute()}.out and .log")
    lines = [line for line in Path(f"{name}.out").read_text().splitlines() if line[:1] in "[{"]
    measured = Measured(seconds, peak / 1e3, lines[-1] if lines else "")
    kept.write_text(json.dumps(asdict(measured)), "utf-8")
    return measured


def _largest_peak(pid: int) -> int:
    """In kilobytes, from the kernel's own high-water marks."""
    peaks = [0]
    with contextlib.suppress(psutil.Error, OSError):
        for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            status = Path(f"/proc/{process.pid}/status").read_text()
            peaks += map(int, re.findall(r"VmHWM:\s*(\d+)", status))
    return max(peaks)
