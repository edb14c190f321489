"""The sampler faults that a reader (a model) planted after the design was fixed."""

from benchmarks.sampling.runs import Run

FAULTS: tuple[Run, ...] = ()
