"""Runs the real command on real models."""

import subprocess
import sys

from mm_conformance.recording.entries import Answered
from mm_conformance.recording.file import FILE_NAME, Recording
from testbed.fakes.project import Outcome

# It only keeps a broken test from hanging.
_PATIENCE = 1500


def start(command, out, **options):
    done = subprocess.run(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=_PATIENCE,
        **options,
    )
    return Outcome(done.returncode, done.stdout, out)


def run(out, *flags):
    """With no diagnosis, unless the flags give it time."""
    command = [sys.executable, "-m", "mm_conformance", "run", "--diagnosis-seconds=0"]
    return start([*command, f"--out={out}", *map(str, flags)], out)


def only(*patterns):
    return [f"--only={pattern}" for pattern in patterns]


def assert_conforms(outcome, cases=None, **target):
    """`cases` is how many must pass. `target` is what the engine must have turned out to be."""
    assert outcome.code == 0, outcome.output
    assert set(outcome.statuses.values()) == {"pass"}, outcome.output
    assert cases in (None, len(outcome.statuses))
    assert {name: outcome.results["targets"][0][name] for name in target} == target


def answers(outcome, case):
    entries = Recording.open(outcome.out / FILE_NAME).entries_of(case)
    return next(entry.answers for entry in entries if isinstance(entry, Answered))
