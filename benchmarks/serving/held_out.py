"""The held-out serving faults, which a model wrote without reading how `stress` works."""

from benchmarks.serving.targets import Run

FAULTS: tuple[Run, ...] = ()
