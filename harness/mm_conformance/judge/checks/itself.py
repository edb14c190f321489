"""The checks under `--reference self`, which compare an engine with itself.

The engine's answers to embeddings are compared with its answers to the raw media.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mm_conformance.cases.model import Case
from mm_conformance.judge import agreement, noise, structure
from mm_conformance.judge.checks.check import Found
from mm_conformance.judge.checks.observed import AnsweredCase
from mm_conformance.protocol.engine import FEWEST_LOGPROBS, Answer
from mm_conformance.recording.entries import Answered
from mm_conformance.results.checks import Flaw, Weakness


def shape(seen: AnsweredCase) -> Iterator[Found]:
    return shape_flaws(seen.case, seen.answered)


def embeddings(seen: AnsweredCase) -> Iterator[Found]:
    """Yield flaws where the engine's answers to embeddings stray from its answers to the raw media.

    Also yield the weakness `tokens-only` if any of these answers has fewer than five logprobs a
    step.
    """
    answered = seen.answered
    yield from _differences(seen, answered.on_raw_media)
    if any(answer.top_k < FEWEST_LOGPROBS for answer in answered.answers + answered.on_raw_media):
        yield Weakness("tokens-only")


def shape_flaws(case: Case, answered: Answered) -> Iterator[Flaw]:
    """Yield the flaws that need no reference to see, such as too many tokens or a NaN logprob.

    Any answers to the raw media and to blank media are checked too.
    """
    for answers in (answered.answers, answered.on_raw_media, answered.on_blank_media):
        for index, (request, answer) in enumerate(zip(case.requests, answers, strict=False)):
            flaws = structure.answer_flaws(answer, request.max_tokens, request.ignore_eos, None)
            yield from (replace(flaw, request=index) for flaw in flaws)


def depends_on_media(seen: AnsweredCase) -> bool | None:
    """Return whether the engine's answers to blank media differ enough from its real ones to fail.

    Return None if blank media was not tried.
    """
    blank = seen.answered.on_blank_media
    return any(_differences(seen, blank)) if blank else None


def _differences(seen: AnsweredCase, others: Sequence[Answer]) -> Iterator[Flaw]:
    case, policy = seen.case, seen.subject.policy
    k = case.top_k or policy.top_k
    bound = noise.floor_bound(seen.subject.precision) * policy.tolerance * (case.tolerance or 1)
    for index, pair in enumerate(zip(seen.answered.answers, others, strict=False)):
        yield from (replace(flaw, request=index) for flaw in agreement.self_flaws(*pair, k, bound))
