"""What passes between the harness and a reference in the search for the first wrong module."""

from dataclasses import dataclass
from typing import Literal

from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.reference import Job

# Multiples of a module's floor. One that lies between them is neither cleared nor named.
CONFORMS, WRONG = 2.0, 4.0
RAISED = 1.4
"""A fault in all layers, such as undeclared int8, raises the error of each about this far."""
NOT_FINITE = 1e100
"""The ratio of a row that is not finite. No finite one comes near it."""


@dataclass(frozen=True)
class Traced:
    """An answer of the target, and the folder with what its modules took and gave meanwhile."""

    folder: str
    answer: Answer
    job: Job
    twin: Job | None
    error: float
    """Of the answer's logprobs."""


@dataclass(frozen=True)
class Point:
    """A tensor of the target, against what the reference makes of the target's earlier ones."""

    module: str
    kind: Literal["media", "input", "output", "answer"]
    """The pixels or features, what a layer takes, what a module gives, or the logprobs."""
    ratio: float
    """The error over its floor."""
    in_language_model: bool
    only_decoding: bool = False
    """The prefill's tokens conform."""


@dataclass(frozen=True)
class Profile:
    points: tuple[Point, ...]
    """In the order in which the model computes them."""
    suspect: int | None = None
    """The point at which the fault enters."""
    inside: tuple[str, ...] = ()
    """The target's name for the layer whose own modules must be traced next."""
    gap: int | None = None
    """How many points come before a tower or another stack that could not be compared."""


@dataclass(frozen=True)
class Blame:
    """What accounts for a suspect."""

    kind: Literal["media", "module", "between", "side-input", "unmatched"]
    point: Point
    argument: str = ""
    """For `side-input`, the module's argument that differs."""
