"""The checks of a request that must hold exactly, whatever the target's precision."""

from collections.abc import Iterator
from dataclasses import replace

from mm_conformance.judge import routing, structure
from mm_conformance.judge.checks.check import Found
from mm_conformance.judge.checks.observed import ScoredAnswer
from mm_conformance.judge.sampling.stopping import possible_texts, returned_text
from mm_conformance.judge.sampling.words import sampler_flaw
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
        seen.answer,
        seen.max_tokens,
        seen.ignore_eos,
        seen.standard.facts,
        may_stop=seen.may_stop,
        banned=seen.banned_ids,
    )


def expert_count(seen: ScoredAnswer) -> Iterator[Found]:
    return routing.count_flaws(seen.answer, seen.standard.facts)


def spelling(seen: ScoredAnswer) -> Iterator[Found]:
    """Compare the engine's text with what its tokens spell, which a stop may have cut short."""
    answer, readings = seen.answer, [seen.scores]
    if answer.sampling:
        texts = possible_texts(answer, seen.scores, answer.sampling)
        readings = [replace(seen.scores, text=text, exact_text=None) for text in texts]
    found = [list(spelling_flaws(answer, each, seen.standard.facts)) for each in readings]
    if not all(found):
        return
    has_stop = answer.sampling and answer.sampling.stop
    if has_stop and readings[0].text.strip().startswith((returned_text(answer) or "").strip()):
        yield sampler_flaw("cut-wrongly", "its text is not cut off just before its `stop` string")
    else:
        yield from found[-1]
