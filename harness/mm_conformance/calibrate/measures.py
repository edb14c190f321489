"""Measures a healthy run: how near it comes to the limits, and how steady its answers are."""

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
class AnswerDifferences:
    """How much two sets of answers to the same requests differ, compared pair by pair."""

    pairs: int
    """The number of requests that have an answer in both sets."""
    other_tokens: int
    """The number of requests whose two answers have different tokens."""
    largest_logprob_gap: float | None
    """The largest difference between the logprobs that two answers give to the same token.

    Only the steps up to and including the first step at which the answers choose different tokens
    count. It is None if the engine gives no logprobs.
    """


@dataclass(frozen=True)
class Measures:
    """What a calibration's run with no planted fault shows about the engine, beyond the verdict."""

    info: EngineInfo | None
    """The engine's device, dtype and versions, or None if the engine never started."""
    nearness: dict[str, float]
    """For each limit of the noise check, the largest share of it that any answer has reached.

    The keys are the limits' names, such as `error` and `step`. Answers with too few logprobs are
    left out.
    """
    ratio: float | None
    """The geometric mean of the answers' logprob errors, as multiples of their noise floors.

    It is None if no answer has enough logprobs and an error above zero.
    """
    repeated: AnswerDifferences
    """How the answers differ when each request is sent a second time."""
    batched: AnswerDifferences
    """How the answers differ when the requests are sent together instead of one by one."""
    shared_a_batch: bool | None
    """Whether the engine batched requests that were sent together. None if it does not tell."""


def measure(recording: Recording) -> Measures:
    """Take the measures from the recording of a calibration's run with no planted fault."""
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


def _change(these: Sequence[Answer | None], those: Sequence[Answer | None]) -> AnswerDifferences:
    pairs = [(one, other) for one, other in zip(these, those, strict=False) if one and other]
    gaps = [gap for pair in pairs for gap in _gaps(*pair)]
    parted = sum(one.tokens != other.tokens for one, other in pairs)
    return AnswerDifferences(len(pairs), parted, float(np.max(gaps)) if gaps else None)


def _gaps(one: Answer, other: Answer) -> Iterator[float]:
    """Yield how far apart two answers' logprobs lie, for each token that both list at a step.

    Stop after the first step at which the answers choose different tokens.
    """
    for step in range(min(len(one.top_ids), len(other.top_ids))):
        same = one.top_ids[step, :, None] == other.top_ids[step]
        yield from abs(one.top_logprobs[step, :, None] - other.top_logprobs[step])[same]
        if one.tokens[step] != other.tokens[step]:
            return
