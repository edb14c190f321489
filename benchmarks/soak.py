"""Kills runs at random moments and resumes them: `python -m benchmarks.soak --rounds 50`.

Each must end with the results of an uninterrupted run, and leave no process. The engine is the
tests' toy, which forks orphans on one target, fails on a second and crashes on a third.
"""

import json
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from mm_conformance.run.early_verdict import UNDER_WAY
from testbed.fakes.checks import judged
from testbed.fakes.project import TARGET, Project

_SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
_FAULTS = {"forking": "fork", "swapping": "channels-swapped", "crashing": "crash"}
_SECONDS_TO_VANISH = 30


@dataclass(frozen=True)
class Round:
    signal: str
    moment: float
    seconds_to_exit: float
    trouble: str | None


def soak(folder: Path, rounds: int, seed: int) -> Iterator[Round]:
    targets = [
        {"name": name, "engine": TARGET, "options": {"fault": fault, "when": "birch"}}
        for name, fault in _FAULTS.items()
    ]
    project = Project(folder, targets=targets, diagnosis_seconds=600)
    started = time.monotonic()
    expected = judged(project.run().results)
    duration, dice = time.monotonic() - started, random.Random(seed)
    while rounds:
        shutil.rmtree(project.out)
        shutil.rmtree(folder / "cache", ignore_errors=True)
        number, moment = dice.choice(_SIGNALS), dice.uniform(0, duration)
        process = project.start("run", dice.choice(["--overlap", "--no-overlap"]))
        time.sleep(moment)
        was_running, sent = process.poll() is None, time.monotonic()
        process.send_signal(number)
        project.finish(process)
        seconds = time.monotonic() - sent
        if was_running:
            rounds -= 1
            yield Round(number.name, moment, seconds, _trouble(project, expected))
        else:
            duration = moment


def _trouble(project: Project, expected: dict[str, Any]) -> str | None:
    deadline = time.monotonic() + _SECONDS_TO_VANISH
    while survivors := project.processes():
        if time.monotonic() > deadline:
            return f"these processes were left: {survivors}"
        time.sleep(0.05)
    file = project.out / "results.json"
    if file.exists():
        partial = judged(json.loads(file.read_text()))
        if UNDER_WAY in partial["cautions"]:
            if _verdicts(partial) != _verdicts(expected):
                return "the verdict that was written before the diagnosis differs"
        elif partial["complete"] and partial != expected:
            return "the partial results claim to be complete"
    resumed = project.run("--resume")
    if judged(resumed.results) != expected:
        return f"the resumed run differs:\n{resumed.output}"
    return "the resumed run left processes" if project.processes() else None


def _verdicts(results: dict[str, Any]) -> tuple[str, dict[tuple[str, str], str]]:
    """Return the run's verdict, and the status of each case on each target."""
    return results["verdict"], {(c["target"], c["id"]): c["status"] for c in results["cases"]}


@click.command(help=__doc__)
@click.option("--rounds", default=50, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(rounds: int, seed: int) -> None:
    done = []
    with tempfile.TemporaryDirectory() as folder:
        for each in soak(Path(folder), rounds, seed):
            done.append(each)
            outcome = each.trouble or "the same results"
            click.echo(f"{len(done):>3} {each.signal:<8} at {each.moment:5.2f} s: {outcome}")
    good = sum(each.trouble is None for each in done)
    slowest = max((each.seconds_to_exit for each in done), default=0)
    signals = ", ".join(f"{n} {name}" for name, n in Counter(e.signal for e in done).items())
    click.echo(f"{good} of {rounds} ended well ({signals}). The slowest exit took {slowest:.2f} s.")
    sys.exit(good < rounds)


if __name__ == "__main__":
    main()
