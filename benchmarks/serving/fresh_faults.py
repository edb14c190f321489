"""The serving faults that a reader wrote after the design of `stress` was fixed."""

from benchmarks.serving.targets import Run

FAULTS: tuple[Run, ...] = ()
