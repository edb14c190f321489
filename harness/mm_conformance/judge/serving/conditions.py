"""Works out from the recorded times which serving conditions each request has really met."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mm_conformance.judge.serving.outcomes import JudgedOutcome
from mm_conformance.protocol.serving import Outcome
from mm_conformance.recording.entries import Served
from mm_conformance.results.serving import Conditions

BLOCK = 128
"""The modulus of the prompt lengths that a schedule is to cover."""
_PREFIX_TOKENS = 64
_REMEMBERED = 8192


@dataclass(frozen=True)
class Situation:
    """The conditions under which one request was served."""

    batch: int
    """The most requests that were decoding at once while this request was, itself included."""
    marks: frozenset[str]
    """The ids of the other conditions that held: `first`, `cancel`, `late`, `idle`, `no-logprobs`.

    `cancel` means that another request was cancelled in this burst or in the burst before it.
    `late` means that some request of this burst arrived while another was decoding.
    """


class ConditionCounter:
    """Counts the conditions that a target's bursts have met, in memory that does not grow."""

    def __init__(self) -> None:
        self._counts, self._engine_counts = Counter[str](), dict[str, float]()
        self._sizes, self._lengths = set[int](), set[int]()
        self._recent = OrderedDict[Hashable, None]()
        self._follows_a_cancellation = False

    def enter(self, served: Served, judged: Sequence[JudgedOutcome]) -> list[Situation]:
        """Count the conditions of a burst, and return the situation of each request in `judged`."""
        sizes, batches = _batches(served)
        self._sizes |= sizes
        for name, count in served.report.counts.items():
            self._engine_counts[name] = self._engine_counts.get(name, 0) + count
        cancelled = [outcome for outcome in served.outcomes if outcome.ending == "cancelled"]
        late = sum(_arrives_in_decode(outcome, served.outcomes) for outcome in served.outcomes)
        self._counts.update(map(_kind_of_cancellation, cancelled))
        self._counts.update(arrivals_in_decode=late, idle_gaps=int(served.burst.idle > 0))

        situations = []
        for each in judged:
            others = (o for o in cancelled if o.index != each.outcome.index)
            marks = {
                "first": served.is_first,
                "cancel": self._follows_a_cancellation or any(others),
                "late": late > 0,
                "idle": served.burst.idle > 0,
                "no-logprobs": not each.arrival.logprobs,
            }
            held = frozenset(name for name, holds in marks.items() if holds)
            situations.append(Situation(batches[each.outcome.index], held))
            self._count_request(each)
        self._follows_a_cancellation = bool(cancelled)
        return situations

    @property
    def conditions(self) -> Conditions:
        counts: dict[str, Any] = dict(self._counts)
        return Conditions(
            batch_sizes=tuple(sorted(self._sizes)),
            lengths=len(self._lengths),
            engine_counts=self._engine_counts,
            **counts,
        )

    def _count_request(self, judged: JudgedOutcome) -> None:
        """Count what an answered request shares with earlier ones, its length and its logprobs."""
        if not judged.judgement or judged.outcome.ending != "answered":
            return
        arrival, prompt = judged.arrival, judged.judgement.scores.prompt_ids
        media = tuple(asset.sha256 for asset in judged.case.requests[arrival.request].assets)
        self._lengths.add(len(prompt) % BLOCK)
        is_repeat = self._has_seen(arrival.salt, arrival.key)
        has_prefix = len(prompt) > _PREFIX_TOKENS and self._has_seen(
            arrival.salt, prompt[:_PREFIX_TOKENS], media
        )
        has_text = self._has_seen(arrival.salt, prompt)
        has_media = self._has_seen(arrival.salt, media)
        met = {
            "repeated_prompts": is_repeat,
            "shared_prefixes": has_prefix and not is_repeat,
            "repeated_media": bool(media) and has_media,
            "alike_media": bool(media) and has_text and not is_repeat,
            "without_logprobs": not arrival.logprobs and not judged.judgement.answer.top_k,
        }
        self._counts.update(name for name, is_met in met.items() if is_met)

    def _has_seen(self, *thing: Hashable) -> bool:
        """Return whether `thing` has come up lately, and remember that it has now."""
        key = hash(thing)
        was_seen = key in self._recent
        self._recent[key] = None
        self._recent.move_to_end(key)
        if len(self._recent) > _REMEMBERED:
            self._recent.popitem(last=False)
        return was_seen


def _batches(served: Served) -> tuple[set[int], list[int]]:
    """Return the batch sizes that a burst has reached, and the largest that each request was in.

    A request is in the batch from its first token to its last. An engine that gets waves is taken
    to have batched each wave, except for the requests of which it says otherwise.
    """
    outcomes = served.outcomes
    if served.report.is_wave:
        together = [o.answer is not None and o.answer.batched is not False for o in outcomes]
        batches = [sum(together) if is_batched else 1 for is_batched in together]
        return {size for size, o in zip(batches, outcomes, strict=True) if o.answer}, batches
    starts = np.array([np.inf if o.first_token is None else o.first_token for o in outcomes])
    # A cancelled request ends a moment after the step that gave its last token.
    ends = np.array([outcome.ended for outcome in outcomes])
    is_whole = np.array([outcome.ending == "answered" for outcome in outcomes])
    moments = np.unique(np.concatenate([starts[np.isfinite(starts)], ends[is_whole]]))
    is_decoding = (starts[:, None] <= moments) & (moments <= ends[:, None])
    sizes = is_decoding.sum(axis=0)
    return set(sizes.tolist()) - {0}, (is_decoding * sizes).max(axis=1, initial=1).tolist()


def _arrives_in_decode(outcome: Outcome, everyone: Sequence[Outcome]) -> bool:
    return any(
        o.first_token is not None and o.first_token < outcome.sent < o.ended for o in everyone
    )


def _kind_of_cancellation(outcome: Outcome) -> str:
    if outcome.first_token is not None:
        return "cancelled_in_decode"
    return "cancelled_in_prefill" if outcome.was_begun else "cancelled_at_once"
