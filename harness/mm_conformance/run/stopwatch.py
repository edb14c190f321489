"""Counts the seconds of the reference and of the diagnosis."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from mm_conformance.recording.entries import Time
from mm_conformance.recording.file import Recording

Phase = Literal["reference", "diagnosis"]


class Stopwatch:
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
    started = time.monotonic()
    try:
        yield
    finally:
        recording.append(Time(phase, time.monotonic() - started))
