"""Explains a target's sampler failures from the answers in a recording. No engine is asked."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from mm_conformance.cases.model import Case
from mm_conformance.diagnose.sampler.fitting import Explanation, explanations
from mm_conformance.diagnose.sampler.steps import Steps, grouped
from mm_conformance.judge.attempt import judgements
from mm_conformance.judge.request import Judgement
from mm_conformance.judge.sampling.answer import FORBIDDEN_TOKEN, SampledAnswer
from mm_conformance.judge.sampling.repeats import SHARED_RANDOMNESS
from mm_conformance.judge.sampling.sample import WRONG_DISTRIBUTION
from mm_conformance.judge.serving.outcomes import OutcomeJudge
from mm_conformance.judge.subject import Subject
from mm_conformance.recording.attempts import attempt_count
from mm_conformance.recording.file import Recording
from mm_conformance.results.case import CaseResult

VAGUE_SYMPTOMS = (FORBIDDEN_TOKEN, WRONG_DISTRIBUTION)
"""The symptoms that many mistakes cause. Any other says by itself what is wrong."""
# More steps than these would take long, and tell no more.
_MOST_STEPS, _LEAST_FOR_A_CASE, _MOST_CASES = 16_000, 200, 80


def explained_cases(
    results: Sequence[CaseResult], recording: Recording, subject: Subject
) -> list[CaseResult]:
    """Return the results, with the mistake filled in where the target chose the wrong tokens."""
    label = subject.target.label
    failing = [each for each in results if (each.target, each.status) == (label, "fail")]
    # Answers that share their random numbers count the same luck again, which fits any mistake.
    is_dependent = any(each.mistake == SHARED_RANDOMNESS for each in failing)
    symptoms = (FORBIDDEN_TOKEN,) if is_dependent else VAGUE_SYMPTOMS
    failing = [each for each in failing if each.mistake in symptoms]
    owners = {result.id: number for number, result in enumerate(failing[:_MOST_CASES])}
    if not owners:
        return list(results)

    @functools.cache
    def passing() -> list[Steps]:
        ids = [r.id for r in results if (r.target, r.status) == (label, "pass") and r.sampler]
        numbers = {case_id: number for number, case_id in enumerate(ids[:_MOST_CASES])}
        return grouped(_answers(numbers, recording, subject)) if numbers else []

    found = explanations(grouped(_answers(owners, recording, subject)), len(owners), passing)

    def explained(result: CaseResult) -> CaseResult:
        if result.target != label or not (own := found.get(owners.get(result.id, -1))):
            return result
        return replace(result, evidence=own.sentence, mistake=own.mistake)

    return list(map(explained, results))


def explanation_of_all(
    results: Sequence[CaseResult], recording: Recording, subject: Subject
) -> Explanation | None:
    """Return the mistake that fits the random tokens of these cases together, or None."""
    owners = dict.fromkeys((result.id for result in results), 0)
    answers = (each for each in _answers(owners, recording, subject) if each[2].sampling.is_random)
    return explanations(grouped(answers), 1).get(0)


def _answers(
    owners: Mapping[str, int], recording: Recording, subject: Subject
) -> Iterator[tuple[int, Case, SampledAnswer]]:
    """Yield the sampled answers of these cases, each after its failure's number and its case.

    Each failure has a limited number of steps. Past that, it still takes a few answers that have a
    flaw, so that the evidence is among them.
    """
    room = max(_MOST_STEPS // len(set(owners.values())), _LEAST_FOR_A_CASE)
    steps, flawed = dict.fromkeys(owners.values(), 0), dict.fromkeys(owners.values(), 0)
    for case, judgement in _judged(owners, recording, subject):
        owner, sampled = owners[case.id], judgement.sampled
        has_room = steps[owner] < room or (judgement.sampler_flaws and not flawed[owner])
        if sampled and has_room:
            steps[owner] += len(sampled.seen)
            flawed[owner] += bool(judgement.sampler_flaws)
            yield owner, case, sampled


def _judged(
    ids: Mapping[str, int], recording: Recording, subject: Subject
) -> Iterator[tuple[Case, Judgement]]:
    label = subject.target.label
    for case in filter(None, map(recording.case, ids)):
        entries = recording.entries_of(case.id)
        # The answers of a case with a seed repeat, and would count twice.
        count = 1 if case.has_seed else attempt_count(entries, label, subject.config.repeat)
        for attempt in range(count):
            yield from ((case, each) for each in judgements(case, entries, subject, attempt) or ())
    judge = OutcomeJudge(recording, subject)
    for _, served in recording.served(label):
        for arrival, outcome in zip(served.burst.arrivals, served.outcomes, strict=True):
            if arrival.case in ids and (each := judge.judge(arrival, outcome)) and each.judgement:
                yield each.case, each.judgement
