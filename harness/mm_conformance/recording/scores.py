"""The reference's scores for one answer, as a recording holds them."""

from dataclasses import dataclass, field

from mm_conformance.protocol.codec import Array, IdTable, LogprobTable
from mm_conformance.protocol.engine import Answer

# The columns of a `Scores` table.
CHOSEN, END, BEST, TOP = 0, 1, slice(2, 7), slice(7, None)
BEST_COUNT = BEST.stop - BEST.start


@dataclass(frozen=True)
class Routers:
    """A reference's routers on one answer: a row for each token, a column for each of them."""

    is_replayed: bool
    """They took the target's experts, and so did the twin's."""
    leads: Array
    """How far the best expert that was left out lies above the worst that was taken."""
    noise: Array
    """The twin's leads, less those."""
    flipped: LogprobTable | None = None
    """Without replay: the reference's logprobs again, with every near-tie gone the other way."""

    def __post_init__(self) -> None:
        is_table = self.leads.ndim == 2 and self.leads.size and self.leads.shape == self.noise.shape
        if not is_table or {self.leads.dtype.kind, self.noise.dtype.kind} != {"f"}:
            raise ValueError("the routers' leads and noise are no like tables of numbers")


@dataclass(frozen=True)
class Scores:
    """The reference on one answer: a row for each token, and one for what would follow.

    The columns are the target's token, the likeliest end token, the reference's best five, and
    the target's top ids.
    """

    prompt_ids: tuple[int, ...]
    ids: IdTable
    reference: LogprobTable
    twin: LogprobTable | None = None
    """None where the twin would compute just what the reference does."""
    second_input: bool = False
    """The twin's media came from a second resizer or resampler."""
    own: LogprobTable | None = None
    own_twin: LogprobTable | None = None
    """Reference and twin again, on the target's own dequantised weights."""
    blank: LogprobTable | None = None
    """The reference again, with the media blanked."""
    pieces: dict[str, str] = field(default_factory=dict)
    text: str = ""
    reference_text: str | None = None
    ranks: tuple[int, ...] = ()
    """How many tokens the reference puts above the target's, and last above the end token."""
    date: str | None = None
    """The date in the prompt, if it has one."""
    routers: Routers | None = None
    own_routers: Routers | None = None
    """For a mixture of experts: those of `reference`, and those of `own`."""
    exact_text: tuple[int, ...] | None = None
    exact_reference_text: tuple[int, ...] | None = None
    """The code points of `text` and `reference_text`, where the recording has masked a secret."""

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

    def piece(self, token: int) -> str:
        return self.pieces.get(str(token), f"<{token}>")

    def fits(self, answer: Answer) -> bool:
        """Whether these scores have the rows, the columns and the ranks that this answer needs."""
        rows = len(answer.tokens) + 1
        return self.ids.shape == (rows, BEST.stop + answer.top_k) and len(self.ranks) == rows
