"""Has the reference score each distinct answer of a schedule once, however often it was given."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mm_conformance.cases.model import Case
from mm_conformance.cases.queries import build_query
from mm_conformance.cases.scheduling import is_bundled
from mm_conformance.judge.serving.outcomes import JudgedOutcome, OutcomeJudge
from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.serving import Arrival
from mm_conformance.recording.continuations import answer_in, begins_with
from mm_conformance.recording.entries import Continuation, Served
from mm_conformance.recording.scores import Scores
from mm_conformance.run.dates import today, today_in_utc
from mm_conformance.run.score.answers import check_request, dated_queries, reference_text
from mm_conformance.run.score.assemble import assemble
from mm_conformance.run.score.compute import Outcome, Tables
from mm_conformance.run.score.plan import MOST_MEDIA_BYTES, Pairing, Passes
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.run.score.rounds import compute_in_rounds
from mm_conformance.settings.config import Config
from mm_conformance.worker.client import WorkerError

_MOST_READINGS = 64


@dataclass
class Wanted:
    """One distinct answer to a request that is still to be scored."""

    arrival: Arrival
    answer: Answer
    """The longest of the answers that agree in their tokens, and one with logprobs if any has."""
    ids: list[set[int]]
    """For each step, the top ids that any of those answers has listed."""
    date: str | None
    asked_on: str | None

    @staticmethod
    def of(arrival: Arrival, answer: Answer, served: Served) -> "Wanted":
        wanted = Wanted(arrival, answer, [], served.date, served.asked_on)
        wanted.take_in(answer)
        return wanted

    def take_in(self, answer: Answer) -> bool:
        """Add an answer if one set of scores can serve it too, and return whether that is so."""
        if not begins_with(self.answer, answer) and not begins_with(answer, self.answer):
            return False
        self.answer = max(self.answer, answer, key=lambda each: (len(each.tokens), each.top_k))
        self.ids += (set() for _ in range(len(self.answer.tokens) - len(self.ids)))
        for known, listed in zip(self.ids, answer.top_ids.tolist(), strict=False):
            known.update(listed)
        return True


Scored = Continuation | tuple[Wanted, WorkerError]
"""The scores of a wanted answer, or else that answer with the reason why there are none."""


@dataclass(frozen=True)
class Scorer:
    """Scores one target's answers under load."""

    judge: OutcomeJudge
    cases: Mapping[str, Case]
    reference: CachedReference
    pairing: Pairing
    config: Config

    def unscored(self, bursts: Iterable[Served]) -> list[Wanted]:
        """Return the distinct answers in these bursts that have no scores yet.

        Prompts that begin alike stand together, so that the reference can share their work.
        """
        by_request: dict[str, list[Wanted]] = {}
        size = self.pairing.reference.facts.vocabulary_size
        for served in bursts:
            for arrival, outcome in zip(served.burst.arrivals, served.outcomes, strict=True):
                answer = answer_in(outcome)
                if not answer or not self._has(arrival):
                    continue
                readings = self.judge.continuations.readings(arrival, answer, size)
                wants_text = self._wants_text(arrival)
                if any(each.reference_text is not None or not wants_text for each in readings):
                    continue
                known = by_request.setdefault(arrival.key, [])
                if not any(each.take_in(answer) for each in known):
                    known.append(Wanted.of(arrival, answer, served))
        everyone = (each for known in by_request.values() for each in known)
        return sorted(everyone, key=lambda each: (each.arrival.case, each.arrival.request))

    def score(self, wanted: Sequence[Wanted], on_scored: Callable[[Scored], None]) -> None:
        """Score the answers in batches. Raise `WorkerError` if the reference cannot go on."""
        batch, readings, media_bytes = list[tuple[Wanted, list[Passes]]](), 0, 0
        for each in wanted:
            try:
                planned = list(self._planned(each))
            except WorkerError as error:
                if error.is_fatal or error.kind == "usage":
                    raise
                on_scored((each, error))
                continue
            batch.append((each, planned))
            readings += len(planned)
            media_bytes += sum(passes.media_bytes for passes in planned)
            if readings >= _MOST_READINGS or media_bytes >= MOST_MEDIA_BYTES:
                self._compute(batch, on_scored)
                batch, readings, media_bytes = [], 0, 0
        self._compute(batch, on_scored)

    def may_have_other_flips(self, judged: JudgedOutcome) -> bool:
        """Return whether a flawed answer must be scored by itself before it counts as wrong.

        In a mixture of experts that tells no routing, the scores allow for the routers that one
        answer has flipped. A repeat with the same tokens may have flipped others.
        """
        routers = judged.judgement and judged.judgement.flaws and judged.judgement.scores.routers
        return bool(routers and not routers.is_replayed)

    def _has(self, arrival: Arrival) -> bool:
        case = self.cases.get(arrival.case)
        return case is not None and 0 <= arrival.request < len(case.requests)

    def _wants_text(self, arrival: Arrival) -> bool:
        check = self.cases[arrival.case].check_under(self.config.policy)
        return self.config.reference_answer or check == "text"

    def _planned(self, wanted: Wanted) -> Iterator[Passes]:
        """Yield the passes for each reading of an answer, which also score its repeats' top ids."""
        case, answer = self.cases[wanted.arrival.case], wanted.answer
        engine = self.judge.subject.target.engine_name
        query = build_query(case, case.requests[wanted.arrival.request], engine)
        query = replace(query, date=wanted.date or today())
        check_request(self.reference, self.pairing, query)
        width = max(map(len, wanted.ids), default=0)
        extra = np.zeros((len(answer.tokens) + 1, width), np.int64)
        for row, ids in zip(extra, wanted.ids, strict=False):
            row[: len(ids)] = self.pairing.in_vocabulary(sorted(ids))
        day = wanted.asked_on or today_in_utc()
        for dated in dated_queries(self.reference, self.pairing, query, answer, day):
            for passes in self.pairing.readings(dated, answer, with_blank=True):
                # The answer's own top ids must stay last, where the search for flips reads them.
                start, top = np.split(passes.ids, [passes.ids.shape[1] - answer.top_k], axis=1)
                passes = replace(passes, ids=np.hstack([start, extra, top]))
                yield _sharing_prefixes(passes) if is_bundled(case.id) else passes

    def _compute(
        self, batch: Sequence[tuple[Wanted, list[Passes]]], on_scored: Callable[[Scored], None]
    ) -> None:
        outcomes: list[Outcome] = []
        everything = [passes for _, planned in batch for passes in planned]
        compute_in_rounds(self.reference, everything, lambda _, outcome: outcomes.append(outcome))
        arrived = iter(outcomes)
        for wanted, planned in batch:
            own = [(passes, next(arrived)) for passes in planned]
            if error := next((each for _, each in own if isinstance(each, WorkerError)), None):
                on_scored((wanted, error))
                continue
            readings = (self._scores(wanted, p, t) for p, t in own if isinstance(t, Tables))
            answer, arrival = wanted.answer, wanted.arrival
            bare = Answer(answer.tokens, None, answer.prompt_ids, routing=answer.routing)
            label = self.judge.subject.target.label
            on_scored(Continuation(arrival.case, label, arrival.request, bare, tuple(readings)))

    def _scores(self, wanted: Wanted, passes: Passes, tables: Tables) -> Scores:
        """Return one reading's scores, with the top ids of all repeats in place of one answer's."""
        width = max(map(len, wanted.ids), default=0) + wanted.answer.top_k
        ids = passes.ids[:-1, passes.ids.shape[1] - width :]
        wide = replace(wanted.answer, top_ids=ids, top_logprobs=np.zeros(ids.shape))
        facts, vocabulary = self.pairing.reference.facts, self.reference.vocabulary
        scores = assemble(replace(passes, answer=wide), tables, facts, vocabulary)
        if not self._wants_text(wanted.arrival):
            return scores
        text = reference_text(self.reference, self.pairing, passes.reference.query)
        return replace(scores, reference_text=text)


def _sharing_prefixes(passes: Passes) -> Passes:
    """Return the passes of a request without media, marked as sharing their prompt's beginning."""
    if passes.reference.query.media:
        return passes
    others = {role: replace(job, shares_prefix=True) for role, job in passes.others.items()}
    return replace(passes, reference=replace(passes.reference, shares_prefix=True), others=others)
