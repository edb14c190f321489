"""`--reference self`: an engine's answers to embeddings, against its answers to raw media."""

from collections.abc import Iterator

from mm_conformance.cases.model import Case
from mm_conformance.judge import agreement, noise, structure
from mm_conformance.judge.subject import Subject
from mm_conformance.judge.verdicts import Flaw
from mm_conformance.protocol.engine import Answer
from mm_conformance.recording.entries import Answered


def own_flaws(case: Case, answered: Answered) -> Iterator[tuple[int, Flaw]]:
    """Yield what is wrong with each answer by itself, with the index of its request."""
    for answers in (answered.answers, answered.on_raw_media, answered.on_blank_media):
        for index, (request, answer) in enumerate(zip(case.requests, answers, strict=False)):
            flaws = structure.answer_flaws(answer, request.max_tokens, request.ignore_eos, None)
            yield from ((index, flaw) for flaw in flaws)


def flaws_against_itself(
    case: Case, answered: Answered, subject: Subject
) -> Iterator[tuple[int, Flaw]]:
    yield from own_flaws(case, answered)
    yield from _differences(case, answered.answers, answered.on_raw_media, subject)


def depends_on_media(case: Case, answered: Answered, subject: Subject) -> bool | None:
    """Whether the case would have failed on blank media. It is None if that was not asked."""
    if not answered.on_blank_media:
        return None
    return any(_differences(case, answered.answers, answered.on_blank_media, subject))


def _differences(
    case: Case, answers: tuple[Answer, ...], others: tuple[Answer, ...], subject: Subject
) -> Iterator[tuple[int, Flaw]]:
    k = case.top_k or subject.policy.top_k
    bound = noise.floor_bound(subject.precision) * subject.policy.tolerance * (case.tolerance or 1)
    for index, pair in enumerate(zip(answers, others, strict=False)):
        yield from ((index, flaw) for flaw in agreement.self_flaws(*pair, k, bound))
