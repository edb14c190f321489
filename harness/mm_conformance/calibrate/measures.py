"""What the healthy run of one model shows beyond its verdict."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mm_conformance.calibrate.suite import BATCH
from mm_conformance.judge.attempt import judgements
from mm_conformance.judge.noise import nearness
from mm_conformance.judge.subject import subjects
from mm_conformance.protocol.engine import FEWEST_LOGPROBS, Answer, EngineInfo
from mm_conformance.recording.attempts import latest
from mm_conformance.recording.entries import Answered
from mm_conformance.recording.file import Recording


@dataclass(frozen=True)
class Change:
    """Between pairs of answers to the same request."""

    pairs: int
    other_tokens: int
    most_logprob: float | None
    """For one token, up to the step at which a pair parts. None if the engine gives none."""


@dataclass(frozen=True)
class Measures:
    info: EngineInfo | None
    nearness: dict[str, float]
    """By check: the largest share of its limit that any request took."""
    ratio: float | None
    """The geometric mean of error over floor."""
    repeated: Change
    batched: Change
    shared_a_batch: bool | None


def measure(recording: Recording) -> Measures:
    config = recording.header.config
    (subject,) = subjects(recording, config.policy)
    cases = list(filter(None, map(recording.case, recording.header.planned)))
    judged = [
        judgement
        for case in cases
        for attempt in range(config.repeat)
        for judgement in judgements(case, recording.entries_of(case.id), subject, attempt) or ()
    ]
    judged = [each for each in judged if each.answer.top_k >= FEWEST_LOGPROBS]
    shares = [nearness(each.steps, each.bound) for each in judged]
    ratios = [each.ratio for each in judged if each.ratio > 0]

    def answers(attempt: int, *, together: bool) -> Iterator[Answer | None]:
        for case in (case for case in cases if (case.id == BATCH) == together):
            found = latest(recording.entries_of(case.id), Answered, subject.target.label, attempt)
            yield from found.answers if found else [None] * len(case.requests)

    first, again = (list(answers(attempt, together=False)) for attempt in (0, 1))
    batch = list(answers(0, together=True))
    told = [answer.batched for answer in batch if answer and answer.batched is not None]
    return Measures(
        subject.info,
        {check: float(np.max([each[check] for each in shares])) for check in [*shares, {}][0]},
        statistics.geometric_mean(ratios) if ratios else None,
        _change(first, again),
        _change(first, batch),
        any(told) if told else None,
    )


def _change(these: Sequence[Answer | None], those: Sequence[Answer | None]) -> Change:
    pairs = [(one, other) for one, other in zip(these, those, strict=False) if one and other]
    gaps = [gap for pair in pairs for gap in _gaps(*pair)]
    parted = sum(one.tokens != other.tokens for one, other in pairs)
    return Change(len(pairs), parted, float(np.max(gaps)) if gaps else None)


def _gaps(one: Answer, other: Answer) -> Iterator[float]:
    for step in range(min(len(one.top_ids), len(other.top_ids))):
        same = one.top_ids[step, :, None] == other.top_ids[step]
        yield from abs(one.top_logprobs[step, :, None] - other.top_logprobs[step])[same]
        if one.tokens[step] != other.tokens[step]:
            return
