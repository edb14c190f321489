"""The held-out sampler faults, which a model wrote without reading how `@sampling` works."""

from benchmarks.sampling.runs import Run

FAULTS: tuple[Run, ...] = ()
