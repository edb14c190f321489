"""Judges every outcome of a target's schedule in one reading, and keeps only sums and the worst."""

from collections import Counter
from dataclasses import dataclass, field

from mm_conformance.judge.attempt import blank_result
from mm_conformance.judge.sampling.sample import Sample
from mm_conformance.judge.serving.conditions import ConditionCounter, Situation
from mm_conformance.judge.serving.outcomes import JudgedOutcome, OutcomeJudge
from mm_conformance.judge.serving.requests import Place, RequestTally
from mm_conformance.judge.serving.timeline import Timeline
from mm_conformance.judge.subject import Subject, subjects
from mm_conformance.protocol.serving import Arrival
from mm_conformance.recording.entries import Scheduled, Served
from mm_conformance.recording.file import Recording
from mm_conformance.results.case import CaseResult
from mm_conformance.results.serving import Serving
from mm_conformance.settings.policy import Policy

_MOST_MISHAPS = 2000


@dataclass(frozen=True)
class Mishap:
    """One request of a schedule whose answer is wrong, or that got no answer."""

    arrival: Arrival
    place: Place
    burst_size: int
    situation: Situation
    is_wrong: bool
    """Whether the request got a wrong answer, rather than none."""


@dataclass
class Tally:
    """All that the judge and the diagnosis keep of the bursts that one target has served."""

    schedules: list[Scheduled]
    """The target's schedules. There are several only if shards were merged."""
    bursts: Counter[str | None] = field(default_factory=Counter)
    """The number of bursts that were served without a gap, by the shard of their schedule."""
    requests: dict[str, dict[int, RequestTally]] = field(default_factory=dict)
    """The tally of each request that has come up, by its case's id and its index there."""
    samples: dict[str, Sample] = field(default_factory=dict)
    """The sampled answers of each case that has `sampling`, by the case's id."""
    mishaps: list[Mishap] = field(default_factory=list)
    """The first 2,000 requests that went wrong, other than in the sampler, in order."""
    situations: Counter[Situation] = field(default_factory=Counter)
    """The number of requests that were served in each situation."""
    sizes: Counter[tuple[int, bool]] = field(default_factory=Counter)
    """The number of bursts, by their largest batch and by whether anything went wrong in them."""
    serving: Serving = field(default_factory=lambda: Serving(""))

    def of(self, arrival: Arrival) -> RequestTally:
        return self.requests[arrival.case][arrival.request]


Tallies = dict[str, Tally]
"""The tally of each target, by its label. It is empty unless the run is one of `stress`."""


def tallies_of(recording: Recording, policy: Policy) -> Tallies:
    """Judge all that each target has served, if the recording is one of `stress`."""
    everyone = subjects(recording, policy) if recording.header.config.stress else ()
    return {subject.target.label: _tally(recording, subject) for subject in everyone}


def _tally(recording: Recording, subject: Subject) -> Tally:
    label, planned = subject.target.label, set(recording.header.planned)
    tally = Tally([each for each in recording.of_type(Scheduled) if each.target == label])
    judge, conditions, timeline = OutcomeJudge(recording, subject), ConditionCounter(), Timeline()
    blanks, totals, in_waves = dict[str, CaseResult](), Counter[str](), False
    is_cold, starts = False, Counter[str | None]()
    for position, served in recording.served(label):
        is_cold |= served.is_first
        starts[served.shard] += served.is_first
        is_warm_up = served.number < tally.bursts[served.shard]
        # A shard that was cut from a recording has all bursts, and judges only its own cases.
        pairs = zip(served.burst.arrivals, served.outcomes, strict=True)
        judged = [*filter(None, (judge.judge(a, o) for a, o in pairs if a.case in planned))]
        for each in judged:
            case, place = each.case, (position, each.outcome.index)
            if case.id not in blanks:
                blanks[case.id], tally.requests[case.id] = blank_result(case, subject), {}
            own = tally.requests[case.id].setdefault(each.arrival.request, RequestTally())
            own.enter(each, served, place, blanks[case.id], subject)
            own.times.enter(each, served, subject, is_cold=is_cold, is_warm_up=is_warm_up)
            is_wrong = each.is_wrong or each.is_badly_sampled
            totals.update(requests=1, wrong=is_wrong, unanswered=each.is_unanswered)
            if case.samplings and (found := each.judgement):
                sample = tally.samples.setdefault(case.id, Sample(case, subject.chance_for_a_case))
                start = f"{served.shard} {starts[served.shard]}"
                sample.enter(
                    each.arrival.request,
                    found.answer,
                    found.scores,
                    found.sampled,
                    start,
                    found.reported,
                )
        _enter_situations(tally, served, position, judged, conditions.enter(served, judged))
        timeline.enter(served, judged)
        tally.bursts[served.shard] += served.number == tally.bursts[served.shard]
        in_waves |= served.report.is_wave
        is_cold &= not served.has_tokens
    tally.serving = Serving(
        label,
        requests=totals["requests"],
        wrong=int(totals["wrong"]),
        unanswered=int(totals["unanswered"]),
        in_waves=in_waves,
        conditions=conditions.conditions,
        timeline=tuple(timeline.spans),
    )
    return tally


def _enter_situations(
    tally: Tally,
    served: Served,
    position: int,
    judged: list[JudgedOutcome],
    situations: list[Situation],
) -> None:
    """Count the situations of a burst's requests, and keep those requests that went wrong."""
    mishaps = [
        Mishap(
            each.arrival, (position, each.outcome.index), len(served.outcomes), met, each.is_wrong
        )
        for each, met in zip(judged, situations, strict=True)
        if each.is_wrong or each.is_unanswered
    ]
    tally.situations.update(situations)
    tally.sizes[max((each.batch for each in situations), default=1), bool(mishaps)] += 1
    tally.mishaps += mishaps[: _MOST_MISHAPS - len(tally.mishaps)]
