"""What passes between the harness and a reference."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from mm_conformance.protocol.codec import Array, IdTable
from mm_conformance.protocol.engine import Answer, EngineInfo
from mm_conformance.protocol.precision import Precision, Storage
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.routing import Experts

# The number of the reference's best ids that are scored at each step. It is large enough that a
# target whose near-ties fall differently still finds its ids in the cache.
KEPT_IDS = 64
CHECK_ITSELF = "check_itself"
"""The name of the option that can switch off a built-in reference's self-check.

The harness reads this option, and does not pass it on to the reference.
"""


class UnfitError(Exception):
    """A case asks for something that this model cannot do. The message ends with the remedy."""


class TooLongError(UnfitError):
    """A request does not fit the model's context, or its processor would cut the media."""


@dataclass(frozen=True)
class ModelFacts:
    """What the reference tells the harness about its model."""

    modalities: tuple[str, ...]
    """Which of `text`, `image`, `video` and `audio` the model takes. Whisper takes no `text`."""
    vocabulary_size: int
    end_ids: tuple[int, ...]
    """The ids of the end tokens, at which every engine must stop."""
    optional_end_ids: tuple[int, ...] = ()
    """The ids of further end tokens, at which an engine may either stop or go on."""
    placeholder_ids: tuple[int, ...] = ()
    """The ids of the tokens that stand for media in a prompt."""
    audio_rate: int | None = None
    image_edge: int = 448
    """The edge, in pixels, of a square image that the processor is not expected to scale."""
    dated_template: str = ""
    """The source of the chat template if the template reads the clock, and otherwise empty.

    Only with such a template does a score depend on the date.
    """
    storage: Storage | None = None
    """How the checkpoint is quantised. None if it is not quantised."""
    experts: Experts | None = None
    lanczos: tuple[str, ...] = ()
    """The modalities that the model's processor scales with a Lanczos filter."""
    bilinear: tuple[str, ...] = ()
    """The modalities that the model's processor scales with a bilinear filter."""
    chat_template: str | None = None
    """The source of the model's chat template. None if the reference does not tell."""
    rope_switch: int | None = None
    """The sequence length past which the model's RoPE has other frequencies, as with LongRoPE or
    dynamic scaling. None if the frequencies never change."""
    constants: dict[str, float] = field(default_factory=dict)
    """The model's own value for each `Mistake` that has one, by its cause, such as `rope-base`.

    The value is 0 if the model's layers differ in it.
    """


@dataclass(frozen=True)
class Sizes:
    """The lengths, in tokens, of some prompts and of the model's context and attention windows."""

    sample_tokens: int
    """The number of tokens in the sample text that was sent to be measured."""
    prompts: tuple[int | str, ...]
    """For each query, the length of its prompt, or else the reason why the model would cut its
    media. The length is 0 if the prompt cannot be built."""
    context: int | None = None
    windows: tuple[int, ...] = ()
    """The sequence lengths past which attention or positions work differently, such as the size of
    a sliding window."""
    media_ends: tuple[int, ...] = ()
    """For each query, the number of prompt tokens up to the end of its media, or 0 without any."""
    modalities: tuple[str, ...] = ()
    """Which of `text`, `image`, `video` and `audio` the model takes."""


def media_end(prompt_ids: Sequence[int], placeholder_ids: Collection[int]) -> int:
    """Return the number of a prompt's tokens up to its last placeholder, or 0 if it has none."""
    return max(
        (at for at, token in enumerate(prompt_ids, 1) if token in placeholder_ids), default=0
    )


@dataclass(frozen=True)
class Forecast:
    """A reference's estimate of its own running time, made before it has loaded any weight."""

    seconds: tuple[float, ...]
    """For each query, the estimated time of one pass over the prompt and the longest answer.

    It is 0 for a query that cannot be encoded.
    """
    is_streamed: bool
    """Whether the weights do not fit in memory, and so will be read from disk as they are used."""


@dataclass(frozen=True)
class Mistake:
    """A port's mistake that the reference makes on purpose, throughout the language model."""

    cause: str
    """`rope-base`, `rope-layout`, `norm-epsilon`, `attention-scale` or `activation`."""
    value: float = 0.0
    """The base, the epsilon or the scale to use in place of the model's own."""
    way: str = ""
    """The layout's name, or transformers' name for the activation."""


@dataclass(frozen=True)
class Job:
    """The description of one forward pass of the reference, over a request and a given answer."""

    query: Query
    tokens: tuple[int, ...]
    precision: Precision = field(default_factory=Precision)
    pillow_resizer: bool = False
    """Whether images are scaled with Pillow instead of torchvision."""
    double_start: bool = False
    """Whether the prompt gets an extra start token in front, to imitate that mistake of engines."""
    weights: str | None = None
    """The path of an .npz file, named by its hash, with linear layers that replace the model's.

    None keeps the model's own weights.
    """
    routing: Array | None = None
    """The experts that the target took for each token, which the pass replays if it can.

    None lets the reference's routers choose.
    """
    flips: Array | None = None
    """The margins within which a router's choice is overturned, as (tokens, layers with experts).

    If a token's worst chosen expert and the best one left out differ in score by less than the
    margin, the two are swapped. None overturns no choice.
    """
    float_resizer: bool = False
    """Whether pictures are scaled in floats, as by some torchvision releases' bilinear filter."""
    fixed_rope: bool = False
    """Whether RoPE is scaled for the model's longest context, however short the sequence is."""
    shares_prefix: bool = False
    """Whether many other jobs' prompts begin as this one does, so that their work can be shared."""
    mistake: Mistake | None = None


@dataclass(frozen=True)
class Pass:
    """A forward pass for the reference to run, and the token ids whose logprobs are wanted."""

    job: Job
    ids: IdTable
    like: tuple[int, ...] = ()
    """The indices of earlier passes in the same command, whose token ids this pass scores too.

    Those ids include each earlier pass's best tokens, which are not known when the command is sent.
    """


@dataclass(frozen=True)
class Scored:
    """The reference's logprobs for an answer.

    `ids` and `logprobs` have a row for each token of the answer, and a last row for the token that
    would follow.
    """

    prompt_ids: tuple[int, ...]
    ids: IdTable
    """For each step, the token ids that were asked for, and then the reference's 64 best."""
    logprobs: Array
    text: str
    leads: Array | None = None
    """For each token and each layer with experts, how far the best expert that was left out scores
    above the worst expert that was taken.

    The tokens are the prompt's and the answer's. A lead is negative where the pass took the
    router's best experts, and near 0 at a tie. None if no routers were followed.
    """
    routing: Array | None = None
    """The experts that the reference's routers took.

    None if the pass replayed the target's routing, or followed no routers.
    """
    is_replayed: bool = False
    """Whether the pass took the target's experts, instead of choosing its own."""
    normalisers: Array | None = None
    """For each step, what turns a logprob back into its logit when it is added, or None.

    A repetition penalty acts on the logit, so it can be judged closely only with these.
    """


class Reference(Protocol):
    """The interface of a reference, which scores a target's answers in float32.

    A reference is built from a `Setup` in its own process, and runs on the `Setup`'s device. It
    may also have:

    - `check(query)`, which raises if the model would not get all of the media;
    - `prompt_ids(query)`, which it needs if its facts have a `dated_template`;
    - `score_all(jobs)`, to compute many together. For each job in order, it yields a function
      from the wanted ids to the `Scored`, which raises what `score` would have.
    """

    info: EngineInfo
    facts: ModelFacts

    def vocabulary(self) -> list[str]:
        """Return the text of each token, in the order of the ids."""

    def score(self, job: Job, ids: IdTable) -> Scored:
        """Run the job's forward pass, and return the logprobs of `ids` and of the best tokens.

        `ids` has a row of token ids for each token of the job's answer, and one for the token that
        would follow.
        """

    def embed(self, query: Query) -> dict[str, Array]:
        """Return the encoder's output for the query's only piece of media."""

    def generate(self, queries: Sequence[Query]) -> list[Answer]: ...
