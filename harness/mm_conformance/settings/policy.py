"""The settings that turn a recording into a verdict."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from mm_conformance.protocol.precision import DTYPES
from mm_conformance.settings.declaration import (
    JUDGING,
    REQUIRED,
    Flag,
    Setting,
    documented,
    setting,
)

CheckChoice = Literal["noise", "tokens", "text", "top-k"]
"""The ways of comparing an answer with the reference, from which `--check` chooses."""

MOST_TOLERANCE = 4
WEAKNESSES = {
    "tokens-only": "the target gave fewer than 5 logprobs a step, or than --check top-k needs, so "
    "a small error in the model could not be seen",
    "no-prompt-ids": "the target gave no prompt ids, so its prompt could not be compared",
    "floor-at-bound": "rounding alone moves the logprobs so far that it could hide a fault",
    "coarse-floor": "rounding to so few bits hides small faults, and no tighter check could "
    "make up for that. Declared weights must all be handed over, and have enough bits to show a "
    "wrong scale. 4-bit activations need the command `run`, and layers that can be traced",
    "all-spikes": "half or more of a short answer is off, which a flipped router or a fault can "
    "do. A longer answer, or the target's routing, would tell them apart",
    "unknown-device": "the target does not tell its device, so --device could not be checked",
    "unsent": "the schedule of `stress` has left out some requests of the cases. Raise --requests, "
    "or choose fewer cases, as with --sample",
    "no-media": "no passing case depends on its media",
    "few-draws": "the sampled answers are too few, or the model is too sure of them, to show even "
    "a temperature that is 50% off. Add requests or tokens, as @sampling does",
    "hidden-stop": "the target does not show the tokens at which an answer stops, so an early stop "
    "could not be told from a right one",
    "unproven-seed": "answers with the same seed differ, and so do their logprobs, so a seed that "
    "is ignored could not be told from rounding",
    "shared-seed": "most requests with a seed have the same one. They share their random numbers, "
    "so they count as one, which is too little to show a wrong temperature. Vary the seeds",
    "masked-logprobs": "a response_format has left fewer than 5 logprobs at most steps of every "
    "answer, so a small error in the model could not be seen. Add requests with free text",
    "unfinished-json": "every answer with a response_format was cut off, so none could be held to "
    "its schema. Raise max_tokens",
}
"""The ways in which evidence can be too weak for a pass, by the id that `--accept` takes."""

Stage = Literal[
    "media",
    "prompt",
    "encoder",
    "language-model",
    "routing",
    "decode",
    "batch",
    "cache",
    "output",
    "serving",
    "sampler",
]
"""The parts of an engine in which a diagnosis can locate a fault."""
SERVING: Stage = "serving"
"""The stage of a fault that needs a serving condition, such as a cancellation, to show."""
SAMPLER: Stage = "sampler"
"""The stage of a fault in how tokens are chosen from the logits, or in where an answer stops."""

Cause = Literal[
    "channels-swapped",
    "mirrored",
    "resize-filter",
    "normalisation",
    "exif-ignored",
    "alpha-dropped",
    "frames-reordered",
    "sample-rate",
    "audio-channels",
    "images-reordered",
    "start-token-doubled",
    "previous-media",
    "quantisation",
    "rope-base",
    "rope-layout",
    "norm-epsilon",
    "attention-scale",
    "activation",
]
"""The known mistakes that a diagnosis can name. diagnose/hypotheses.py describes each."""


@documented
@dataclass(frozen=True)
class KnownFailure:
    """A failure that is expected, and so does not turn the run red.

    It excuses the cases that match `case`. Every further field that is given narrows it.
    """

    case: str = setting(REQUIRED, "A case's id, or a pattern such as video/*.", least=1)
    reason: str = setting(REQUIRED, "Why the case fails.", least=1)
    engine: str | None = setting(
        None, "Excuse only this engine, or the target of this name.", path="adapter"
    )
    device: str | None = setting(None, "Excuse the case only on this device.")
    status: Literal["fail", "error"] = setting(
        "fail", "`fail` excuses a wrong answer, and `error` a crash, a hang or a refusal."
    )
    stage: str | None = setting(
        None, "Excuse the case only if the diagnosis shows this stage.", choices=get_args(Stage)
    )
    cause: str | None = setting(
        None, "Excuse the case only if the diagnosis shows this cause.", choices=get_args(Cause)
    )
    model: str | None = setting(
        None,
        "Excuse only this model: a Hugging Face id, a pattern such as org/*, or a folder.",
        path="model",
    )
    dtype: str | None = setting(None, "Excuse the case only in this dtype.", choices=DTYPES)

    @property
    def diagnosis(self) -> str:
        """The stage and the cause that a failure must have to be excused, for use in a message.

        An example is "stage media and cause mirrored". It is empty if the entry names neither.
        """
        named = (("stage", self.stage), ("cause", self.cause))
        return " and ".join(f"{kind} {name}" for kind, name in named if name)


@documented
@dataclass(frozen=True)
class Policy:
    """The rule by which a recording is judged. It changes nothing that is observed."""

    check: CheckChoice = setting(
        "noise",
        "How answers are compared. `noise` holds the logprobs to what rounding alone would cost. "
        "The others compare only tokens or text, as older test scripts do.",
        Flag("Verdict", JUDGING),
    )
    top_k: int = setting(
        5,
        "The number of best tokens that `--check top-k` compares.",
        Flag("Verdict", JUDGING, "K"),
        least=1,
        most=20,
    )
    tolerance: float = setting(
        1.0,
        "Multiply every limit of the noise check by this factor.",
        Flag("Verdict", JUDGING, "FACTOR"),
        least=0.1,
        most=MOST_TOLERANCE,
    )
    accept: tuple[str, ...] = setting(
        (),
        f"Let a run pass although its evidence is weak in this way: {', '.join(WEAKNESSES)}.",
        Flag("Verdict", (*JUDGING, "calibrate"), "WEAKNESS", adds=True),
        choices=tuple(WEAKNESSES),
    )
    max_latency: float | None = setting(
        None,
        "Fail a case that takes more seconds than this on the target.",
        Flag("Verdict", JUDGING, "SECONDS"),
        above=0,
    )
    max_first_token: float | None = setting(
        None,
        "Fail a case whose first token takes more seconds than this.",
        Flag("Verdict", JUDGING, "SECONDS"),
        above=0,
    )
    min_tokens_per_second: float | None = setting(
        None,
        "Fail a case that gives fewer tokens a second than this.",
        Flag("Verdict", JUDGING, "N"),
        above=0,
    )
    known_failures: tuple[KnownFailure, ...] = setting(
        (), "The failures that are expected, each with `case` and `reason`.", places=()
    )
    # Two policies that hold the same entries are equal, whichever file those came from.
    file: str | None = field(
        default=None,
        compare=False,
        metadata={
            "setting": Setting(
                "Read the known failures from this file, which lists them under `known_failures`.",
                Flag("Verdict", JUDGING, "FILE", "--known-failures"),
                path="path",
                places=(),
            )
        },
    )
