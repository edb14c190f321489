"""Measures how long each phase of a run takes, for the recording."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from mm_conformance.recording.entries import Time
from mm_conformance.recording.file import Recording

Phase = Literal["reference", "diagnosis"]


class Stopwatch:
    """Adds up the seconds that a run spends on the reference and on the diagnosis."""

    def __init__(self) -> None:
        self._seconds: dict[Phase, float] = {"reference": 0.0, "diagnosis": 0.0}

    @contextmanager
    def timing(self, phase: Phase) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self._seconds[phase] += time.monotonic() - started

    def entries(self) -> list[Time]:
        return [Time(phase, seconds) for phase, seconds in self._seconds.items()]


@contextmanager
def timed(recording: Recording, phase: Literal["target", "diagnosis"]) -> Iterator[None]:
    """Append the block's duration to the recording, as time spent in `phase`."""
    started = time.monotonic()
    try:
        yield
    finally:
        recording.append(Time(phase, time.monotonic() - started))
