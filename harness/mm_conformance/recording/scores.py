"""The reference's scores for one answer, as a recording holds them."""

from dataclasses import dataclass, field

from mm_conformance.protocol.codec import Array, IdTable, LogprobTable
from mm_conformance.protocol.deviations import LayerCheck
from mm_conformance.protocol.engine import Answer

# The columns of a `Scores` table: the target's token, the likeliest end token, the reference's best
# five tokens, and the target's top ids.
CHOSEN, END, BEST, TOP = 0, 1, slice(2, 7), slice(7, None)
BEST_COUNT = BEST.stop - BEST.start


@dataclass(frozen=True)
class Routers:
    """What the reference's routers did on one request, if the model is a mixture of experts.

    `leads` and `noise` have a row for each token of the prompt and the answer, and a column for
    each layer with a router.
    """

    is_replayed: bool
    """Whether the reference and the twin took the target's experts, instead of choosing."""
    leads: Array
    """For each token and layer, the best left-out expert's score less the worst taken expert's.

    The value is negative if the router took its best experts, and near 0 at a near-tie.
    """
    noise: Array
    """For each token and layer, how far the twin's rounding moves the router's lead.

    The lead is the best left-out expert's score less the worst taken expert's, and this is the
    twin's lead less the reference's. It is 0 if there is no twin to compare with.
    """
    flipped: LogprobTable | None = None
    """The reference's logprobs if every nearly tied router takes the other expert.

    It is None if the routing was replayed, or if no such pass was made.
    """

    def __post_init__(self) -> None:
        is_table = self.leads.ndim == 2 and self.leads.size and self.leads.shape == self.noise.shape
        if not is_table or {self.leads.dtype.kind, self.noise.dtype.kind} != {"f"}:
            raise ValueError("the routers' leads and noise are no like tables of numbers")


@dataclass(frozen=True)
class Tail:
    """What the reference knows of the tokens beyond the target's top ids, for a sampled answer.

    Each table has the rows that `Scores` has.
    """

    ids: IdTable
    """The reference's 64 best ids in order, and then the ids that `logit_bias` makes likelier."""
    logprobs: Array
    """The reference's logprobs of `ids`, in float16."""
    is_fragment: Array
    """Whether each of `ids` is only a part of a character."""
    rest: LogprobTable
    """One column with the logarithm of the probability that all other tokens have together."""
    normalisers: LogprobTable | None = None
    """What turns a logprob into its logit: a column for the reference, and one for the twin.

    It is None if the reference does not tell.
    """

    def __post_init__(self) -> None:
        shapes = [(self.logprobs, self.ids.shape[1]), (self.rest, 1), (self.normalisers, 2)]
        fits = all(t is None or t.shape == (len(self.ids), width) for t, width in shapes)
        fits &= self.is_fragment.shape == self.ids.shape and self.is_fragment.dtype == bool
        if not fits or self.logprobs.dtype.kind != "f" or self.ids.shape[1] < BEST_COUNT:
            raise ValueError("the tables of a tail do not fit each other")

    def first(self, rows: int) -> "Tail":
        normalisers = None if self.normalisers is None else self.normalisers[:rows]
        ids, logprobs, is_fragment = self.ids[:rows], self.logprobs[:rows], self.is_fragment[:rows]
        return Tail(ids, logprobs, is_fragment, self.rest[:rows], normalisers)


@dataclass(frozen=True)
class Scores:
    """The logprobs that the reference and its twin give to one answer of the target.

    Each table has a row for each token of the answer, and a last row for the token that would
    follow. The columns are the target's token, the likeliest end token, the reference's best five
    tokens, and the target's top ids.
    """

    prompt_ids: tuple[int, ...]
    ids: IdTable
    reference: LogprobTable
    twin: LogprobTable | None = None
    """The logprobs of the twin, which is the reference at the target's precision.

    It is None if the twin would compute just what the reference does.
    """
    second_input: bool = False
    """Whether the twin's media came from another resizer or resampler than the reference's."""
    own: LogprobTable | None = None
    """The reference's logprobs on the target's dequantised weights, or None without those."""
    own_twin: LogprobTable | None = None
    """The twin's logprobs on the target's dequantised weights, or None without such a twin."""
    blank: LogprobTable | None = None
    """The reference's logprobs with grey pictures or silence as media, or None if not computed.

    If an answer's first steps already show that its case depends on the media, the later rows
    repeat `reference`, and the case's other answers have None.
    """
    pieces: dict[str, str] = field(default_factory=dict)
    """The text of each token that a report may show, by the token's id written as a string."""
    text: str = ""
    reference_text: str | None = None
    ranks: tuple[int, ...] = ()
    """For each step, the number of tokens that the reference ranks above the target's token.

    A last number counts the tokens above the end token, at the step after the answer. Each count is
    capped at `KEPT_IDS`.
    """
    date: str | None = None
    """The date that the chat template put into the prompt, or None if it prints no date."""
    routers: Routers | None = None
    """What the routers of a mixture of experts did in the pass that gave `reference`.

    It is None if the model has no routers, or if they could not be observed.
    """
    own_routers: Routers | None = None
    """What the routers of experts did in the pass on the target's dequantised weights, or None."""
    exact_text: tuple[int, ...] | None = None
    """The code points of `text` before a secret in it was masked, or None if none was."""
    exact_reference_text: tuple[int, ...] | None = None
    """The code points of `reference_text` before a secret in it was masked, or None if none was."""
    tail: Tail | None = None
    """More of the reference's distribution, or None if the answer is not sampled."""
    layers: LayerCheck | None = None
    """How the target's layers compare with the reference's on this request, or None if untried.

    They are compared only where activations have 4 bits.
    """

    def __post_init__(self) -> None:
        routers = [each for each in (self.routers, self.own_routers) if each]
        tables = [self.reference, self.twin, self.own, self.own_twin, self.blank]
        tables += [each.flipped for each in routers]
        if any(len(each.leads) != len(self.prompt_ids) + len(self.ids) - 1 for each in routers):
            raise ValueError("the routers need a row for each token")
        if any(table is not None and table.shape != self.ids.shape for table in tables):
            raise ValueError("the tables of a score differ in shape")
        if len(self.ranks) not in (0, len(self.ids)):
            raise ValueError("a score needs a rank for each row")
        if self.tail and len(self.tail.ids) != len(self.ids):
            raise ValueError("a tail needs the rows of its score")

    def piece(self, token: int) -> str:
        return self.pieces.get(str(token), f"<{token}>")

    def fits(self, answer: Answer) -> bool:
        """Return whether the numbers of rows, columns and ranks are those that the answer needs."""
        rows = len(answer.tokens) + 1
        if answer.sampling and not self.tail:
            return False
        return self.ids.shape == (rows, BEST.stop + answer.top_k) and len(self.ranks) == rows
