"""The checks of a request that must hold exactly, whatever the target's precision."""

from collections.abc import Iterator

from mm_conformance.judge import routing, structure
from mm_conformance.judge.checks.check import Found
from mm_conformance.judge.checks.observed import ScoredAnswer
from mm_conformance.judge.spelling import spelling_flaws
from mm_conformance.results.checks import Weakness


def prompt(seen: ScoredAnswer) -> Iterator[Found]:
    """Compare the prompt's ids with the reference's.

    If the engine gives only the prompt's length, the lengths are compared, which is weak evidence.
    """
    yield from structure.prompt_flaws(seen.answer, seen.scores, seen.standard.facts)
    if seen.answer.prompt_ids is None:
        yield Weakness("no-prompt-ids")


def shape(seen: ScoredAnswer) -> Iterator[Found]:
    return structure.answer_flaws(
        seen.answer, seen.max_tokens, seen.ignore_eos, seen.standard.facts
    )


def expert_count(seen: ScoredAnswer) -> Iterator[Found]:
    return routing.count_flaws(seen.answer, seen.standard.facts)


def spelling(seen: ScoredAnswer) -> Iterator[Found]:
    return spelling_flaws(seen.answer, seen.scores, seen.standard.facts)
