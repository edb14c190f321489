"""Adds the reference's scores for a whole served schedule to the recording."""

from collections.abc import Sequence
from pathlib import Path

from mm_conformance.cases.model import Case
from mm_conformance.judge.serving.outcomes import JudgedOutcome, OutcomeJudge
from mm_conformance.judge.subject import subject_of
from mm_conformance.recording.entries import Continuation, ReferenceLoaded, Served, TargetLoaded
from mm_conformance.recording.file import Recording
from mm_conformance.reports.progress import Progress
from mm_conformance.run.score.cases import (
    failure_of_the_reference,
    halt_of_the_reference,
    pairing_for_verdict,
)
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.run.stress.scoring import Scored, Scorer, Wanted
from mm_conformance.settings.config import Config
from mm_conformance.settings.target import Target
from mm_conformance.storage.cache import Cache
from mm_conformance.worker.client import WorkerError


def scorer_for(
    recording: Recording,
    target: Target,
    cases: Sequence[Case],
    reference: CachedReference,
    config: Config,
    cache: Cache,
    source: Path | None = None,
) -> Scorer:
    """Return a scorer that knows the scores which the recording has now.

    `source` is the folder that the recording was copied from, if any.
    """
    folders = [recording.path.parent, *filter(None, [source])]
    pairing = pairing_for_verdict(recording, reference, target, cache, folders)
    judge = OutcomeJudge(recording, subject_of(recording, config.policy, target))
    return Scorer(judge, {case.id: case for case in cases}, reference, pairing, config)


def score_schedules(
    recording: Recording,
    cases: Sequence[Case],
    reference: CachedReference,
    *,
    config: Config,
    cache: Cache,
    progress: Progress,
    source: Path | None = None,
) -> None:
    """Score each target's distinct answers. If the reference cannot go on, record a `Halt`."""
    loaded = {each.target for each in recording.of_type(TargetLoaded)}
    try:
        for target in (each for each in config.targets if each.label in loaded):
            if not recording.of_type(ReferenceLoaded):
                recording.append(reference.loaded)
            arguments = recording, target, cases, reference, config, cache, source
            _score_distinct_answers(recording, scorer_for(*arguments), progress)
            if reference.loaded.facts.experts:
                _score_other_flips(recording, scorer_for(*arguments))
    except WorkerError as error:
        recording.append(halt_of_the_reference(error))


def judged_afresh(scorer: Scorer, served: Served) -> list[JudgedOutcome]:
    """Score and judge a burst that is not part of the run, and record nothing."""

    def keep(scored: Scored) -> None:
        if isinstance(scored, Continuation):
            scorer.judge.continuations.add(scored)

    scorer.score(scorer.unscored([served]), keep)
    pairs = zip(served.burst.arrivals, served.outcomes, strict=True)
    judged = filter(None, (scorer.judge.judge(*pair) for pair in pairs))
    return [_with_own_flips(scorer, each, served)[0] for each in judged]


def _score_distinct_answers(recording: Recording, scorer: Scorer, progress: Progress) -> None:
    label = scorer.judge.subject.target.label
    wanted, failed = scorer.unscored(served for _, served in recording.served(label)), set[str]()

    def record(scored: Scored) -> None:
        progress.advance_by(1)
        if isinstance(scored, Continuation):
            recording.append(scored)
        elif (case_id := scored[0].arrival.case) not in failed:
            failed.add(case_id)
            place = case_id, label, 0
            recording.append(failure_of_the_reference(place, scored[1], scorer.reference))

    progress.begin("the reference, on distinct answers", len(wanted))
    scorer.score(wanted, record)


def _score_other_flips(recording: Recording, scorer: Scorer) -> None:
    """Score by itself each answer that may fail only for another answer's flipped routers.

    Once an answer is wrong even so, its case fails, and the case's other answers are spared this.
    """
    failing = set[str]()
    for _, served in recording.served(scorer.judge.subject.target.label):
        for arrival, outcome in zip(served.burst.arrivals, served.outcomes, strict=True):
            is_open = arrival.case in scorer.cases and arrival.case not in failing
            if is_open and (judged := scorer.judge.judge(arrival, outcome)):
                judged, entries = _with_own_flips(scorer, judged, served)
                if entries:
                    recording.append(*entries)
                if judged.is_wrong:
                    failing.add(arrival.case)


def _with_own_flips(
    scorer: Scorer, judged: JudgedOutcome, served: Served
) -> tuple[JudgedOutcome, list[Continuation]]:
    """Judge a flawed answer again on scores of its own if it needs them, and return those too."""
    if not judged.judgement or not scorer.may_have_other_flips(judged):
        return judged, []
    results: list[Scored] = []
    scorer.score([Wanted.of(judged.arrival, judged.judgement.answer, served)], results.append)
    entries = [each for each in results if isinstance(each, Continuation)]
    for entry in entries:
        scorer.judge.continuations.add(entry)
    return scorer.judge.judge(judged.arrival, judged.outcome) or judged, entries
