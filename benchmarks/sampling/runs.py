"""Describes one run of `@sampling` on a real engine, and carries it out."""

import re
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.resumable import Row
from benchmarks.serving.targets import in_process
from mm_conformance import Config, Policy, Target, run_cases
from mm_conformance.results.sampling import SamplerAccount
from testbed.components import SMOLLM2

MENDED_SPECULATION = "sampler.mended_speculation"
# One core without bfloat16 instructions takes longer than the default for the largest case.
_CASE_SECONDS = 3600


@dataclass(frozen=True)
class Run:
    name: str
    target: Target
    what: str
    """The fault, or the engine's settings, in words."""
    explanation: str = ""
    """For a fault, a regular expression that a first finding with the right words matches."""
    model: str = SMOLLM2
    accept: tuple[str, ...] = ()


def planted(module: str, name: str, what: str, explanation: str, **options: Any) -> Run:
    """Return a run of vLLM in bfloat16, with a fault from this module of verdict/plantings.

    The fault is the function `name`, with underscores for its dashes. If the options switch
    speculation on, vLLM's own faults in it are mended first.
    """
    target = in_process(plant=f"{module}.{name.replace('-', '_')}", **options)
    if "speculative_config" in options:
        plantings = {MENDED_SPECULATION: []} | target.options["plant"]
        target = replace(target, options=target.options | {"plant": plantings})
    return Run(name, target, what, explanation)


def all_of(*patterns: str) -> str:
    """Return a regular expression for a text that has all the patterns, in any order and case."""
    return "(?is)^" + "".join(f"(?=.*(?:{pattern}))" for pattern in patterns)


def perform(run: Run, work: Path) -> Row:
    """Run the whole suite, and return what it has found and what that has cost."""
    target = run.target
    if command := target.options.get("command"):
        target = replace(
            target, options={"command": [w.replace("{model}", run.model) for w in command]}
        )
    config = Config(
        cases=("@sampling",),
        model=run.model,
        targets=(target,),
        policy=Policy(accept=run.accept),
        case_timeout=_CASE_SECONDS,
        cache_dir=str(work / "cache"),
    )
    began = time.monotonic()
    results = run_cases(config, work / "out" / run.name)
    seconds = {"all": time.monotonic() - began} | results.seconds
    account = next(iter(results.samplers), SamplerAccount(target.name))
    first = next(iter(results.findings), None)
    shares = (case.figure.ratio / case.figure.limit for case in results.cases if case.figure)
    return {
        "verdict": results.verdict,
        "counts": {status: count for status, count in results.counts.items() if count},
        "skipped": [case.id for case in results.cases if case.status == "skip"],
        "nearest_to_limit": round(max(shares, default=0), 2),
        **{name: getattr(account, name) for name in ("tokens", "visible", "drafted", "accepted")},
        "stage": first and first.stage,
        "findings": [finding.text for finding in results.findings],
        "seconds": {name: round(spent, 1) for name, spent in seconds.items()},
    }


def is_explained(run: Run, row: Row) -> bool:
    return bool(row["findings"] and re.search(run.explanation, row["findings"][0]))
