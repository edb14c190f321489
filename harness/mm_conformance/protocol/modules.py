"""What passes between the harness and a reference in the search for the first wrong module."""

from dataclasses import dataclass
from typing import Literal

from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.reference import Job

# Limits on a module's error, in multiples of its noise floor. A module whose error lies between the
# two limits is neither cleared nor named as wrong.
CONFORMS, WRONG = 2.0, 4.0
RAISED = 1.4
"""The multiple of its noise floor to which a layer's error rises, roughly, under a fault that is in
all layers, such as undeclared int8."""
INDEX = "index.json"
"""The name of the file in a trace's folder that lists the layers and the recorded tensors."""
NOTHING_TO_TRACE = "the engine hands over no torch.nn.Module, and has no method `hidden_states`"
NOT_FINITE = 1e100
"""The ratio of error to noise floor that is given to a tensor's row with NaN or infinity in it.

No finite row comes near this value.
"""


@dataclass(frozen=True)
class TraceScope:
    """Says which modules a trace records.

    By default these are the layers, and the modules that neither hold a layer nor lie in one.
    """

    inside: tuple[str, ...] = ()
    """The names of the layers whose inner modules are recorded too."""
    linears: Literal["none", "all", "samples"] = "none"
    """With `all`, the linear modules of every layer are recorded too. With `samples`, only those
    are recorded, and only some rows of each call."""


@dataclass(frozen=True)
class Traced:
    """A target's answer, the folder of its modules' tensors, and the passes to compare with."""

    folder: str
    """The folder that holds the trace's tensors."""
    answer: Answer
    job: Job
    """The reference's forward pass over the same request and answer."""
    twin: Job | None
    """The twin's forward pass over the traced request and answer, at the target's precision.

    None if no twin differs from the reference.
    """
    error: float
    """The root mean square, over the answer's steps, of its logprobs' error from the reference."""
    batch_folder: str | None = None
    """The folder with samples of the linear modules' rows in a batch of the case, if any."""


@dataclass(frozen=True)
class Point:
    """The comparison of one tensor of the target with the reference's.

    The reference computes its tensor from the target's earlier tensors, so an earlier error does
    not carry over.
    """

    module: str
    kind: Literal["media", "input", "output", "answer"]
    """Which tensor is compared: the pixels or audio features (`media`), a layer's `input`, a
    module's `output`, or the logprobs of the `answer`."""
    ratio: float
    """The tensor's error divided by its noise floor, which is the error of rounding alone.

    It is the worse of two such ratios: the prefill's and the decode steps'.
    """
    in_language_model: bool
    only_decoding: bool = False
    """Whether the tensor is off only in the decode steps, while the prefill's tokens conform."""

    @property
    def spelt(self) -> str:
        """The ratio as every report shows it, with two significant digits."""
        return f"{float(f'{self.ratio:.2g}'):,g}"


@dataclass(frozen=True)
class Profile:
    """The errors of a target's tensors, layer by layer, and the place at which a fault enters."""

    points: tuple[Point, ...]
    """The compared tensors, in the order in which the model computes them."""
    suspect: int | None = None
    """The index in `points` at which the fault seems to enter. None if every point conforms."""
    inside: tuple[str, ...] = ()
    """The target's name for the layer whose inner modules must be traced next.

    It is empty unless the suspect is a layer's output.
    """
    gap: int | None = None
    """The number of points that come before the first stack of layers, such as a vision tower, that
    could not be compared. None if every stack was compared."""
    lacks_decoding: bool = False
    """Whether the layers were traced in one pass over prompt and answer, and not while decoding."""


@dataclass(frozen=True)
class Blame:
    """The explanation of why a profile's suspect tensor is off."""

    kind: Literal["media", "module", "between", "side-input", "unmatched"]
    """What is at fault.

    `media`: the pixels or features differ. `module`: one module computes wrongly. `between`: the
    fault lies between modules. `side-input`: a module is given another argument, such as a mask.
    `unmatched`: the target holds the tensor in a form that cannot be compared.
    """
    point: Point
    argument: str = ""
    """The name of the module's argument that differs, if `kind` is `side-input`."""
