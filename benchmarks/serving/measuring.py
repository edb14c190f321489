"""Runs `stress` once, and measures the harness's own time and memory. It imports no ML library."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mm_conformance import Config, run_cases
from mm_conformance.recording.entries import Continuation
from mm_conformance.recording.file import Recording


def measured(config: Config, out: Path) -> dict[str, Any]:
    """Return the run's outcome and costs. The process must do nothing else, for its peak memory."""
    began, cpu = time.monotonic(), time.process_time()
    results = run_cases(config, out)
    seconds = {"all": time.monotonic() - began, "harness": time.process_time() - cpu}
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    (serving,), recording = results.serving, Recording.open(out)
    seconds["idle"] = sum(served.burst.idle for _, served in recording.served())
    entries = (each for case in recording.header.planned for each in recording.entries_of(case))
    shares = (case.figure.ratio / case.figure.limit for case in results.cases if case.figure)
    return {
        "verdict": results.verdict,
        "requests": serving.requests,
        "went_wrong": serving.wrong + serving.unanswered,
        "nearest_to_limit": round(max(shares, default=0), 2),
        "stages": sorted({str(finding.stage) for finding in results.findings}),
        "condition": serving.condition,
        "shrunk_to": sum(len(burst.arrivals) for burst in serving.schedule),
        "conditions": asdict(serving.conditions),
        "distinct_answers": sum(isinstance(each, Continuation) for each in entries),
        "megabytes": int(peak) // 1000,
        "seconds": {name: round(spent, 1) for name, spent in (seconds | results.seconds).items()},
    }
