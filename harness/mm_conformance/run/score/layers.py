"""Traces a target with 4-bit activations, and adds the comparison of its layers to the scores."""

import secrets
import shutil
from dataclasses import replace

from mm_conformance.cases.model import Case
from mm_conformance.judge.privacy import shown_message
from mm_conformance.judge.subject import subject_of
from mm_conformance.protocol.codec import digest
from mm_conformance.protocol.deviations import LayerCheck
from mm_conformance.protocol.modules import ALL_LINEARS, Traced
from mm_conformance.protocol.query import Query
from mm_conformance.recording.attempts import attempt_count, latest
from mm_conformance.recording.entries import Rescored
from mm_conformance.recording.file import Recording
from mm_conformance.run.out_folder import TRACES
from mm_conformance.run.record.queries import target_queries, with_embeddings
from mm_conformance.run.record.target import RunningTarget
from mm_conformance.run.score.plan import Pairing
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.settings.config import Config
from mm_conformance.settings.target import Target
from mm_conformance.worker.client import WorkerError


def needs_layers(recording: Recording, config: Config, case: Case, target: Target) -> bool:
    """Return whether the case is scored, and its verdict still waits for the target's layers."""
    if not subject_of(recording, config.policy, target).precision.has_coarse_activations:
        return False
    return case.check_under(config.policy) == "noise" and bool(_lacking(recording, case, target))


class LayerTracer:
    """Asks a target each request again, alone and greedily, while its layers are traced."""

    def __init__(
        self,
        recording: Recording,
        running: RunningTarget,
        reference: CachedReference,
        pairing: Pairing,
        seconds: float,
    ) -> None:
        self._recording, self._running, self._reference = recording, running, reference
        self._pairing, self._seconds = pairing, seconds
        self._known: dict[str, LayerCheck] = {}
        self._obstacle = _obstacle(pairing)

    def add_layers(self, case: Case) -> None:
        """Record the case's scores again, with the comparison of layers for each request.

        If the layers cannot be compared, the scores say why. After an error of either side, no
        further request is tried.
        """
        attempts = _lacking(self._recording, case, self._running.target)
        lengths: dict[int, int] = {}
        for index, own in (pair for each in attempts for pair in enumerate(each.readings)):
            lengths[index] = max(lengths.get(index, 1), len(own[0].ids) - 1)
        found: dict[int, LayerCheck] = {}
        try:
            for index, query in enumerate(
                [] if self._obstacle else self._queries(case)[: len(lengths)]
            ):
                found[index] = self._checked(
                    replace(query, max_tokens=lengths[index], ignore_eos=True, sampling=None)
                )
        except WorkerError as error:
            why = shown_message(
                str(error), self._recording.header.config, may_quote=error.may_quote
            )
            self._obstacle = why.rstrip(".")[:300]
        for rescored in attempts:
            readings = tuple(
                tuple(
                    replace(scores, layers=found.get(index, LayerCheck(gap=self._obstacle)))
                    for scores in own
                )
                for index, own in enumerate(rescored.readings)
            )
            self._recording.append(replace(rescored, readings=readings))

    def _queries(self, case: Case) -> list[Query]:
        engine, info = self._running.target.engine_name, self._running.load()
        queries = target_queries(case, engine, self._reference, info)
        return with_embeddings(case, queries, "own-embeddings", self._running.embed)

    def _checked(self, query: Query) -> LayerCheck:
        """Return the comparison for the query, under the reading that suits the target best."""
        if (key := digest([query, query.for_the_template])) in self._known:
            return self._known[key]
        folder = (self._recording.path.parent / TRACES).absolute()
        shutil.rmtree(folder, ignore_errors=True)
        try:
            unseen = replace(query, cache_salt=secrets.token_hex(8))
            answer = self._running.trace(unseen, str(folder), (ALL_LINEARS,), self._seconds)
            found = []
            for passes in self._pairing.readings(
                replace(query, date=self._recording.header.date), answer
            ):
                job = passes.others.get("own", passes.reference)
                twin = passes.others.get("own_twin", passes.others.get("twin"))
                found.append(
                    self._reference.check_layers(Traced(str(folder), answer, job, twin, 0.0))
                )
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        best = min(
            found,
            key=lambda each: (bool(each.gap), max((d.share for d in each.deviations), default=0)),
        )
        return self._known.setdefault(key, best)


def _lacking(recording: Recording, case: Case, target: Target) -> list[Rescored]:
    """Return the scores of each attempt at the case that have no comparison of layers yet."""
    entries, label = recording.entries_of(case.id), target.label
    count = attempt_count(entries, label, recording.header.config.repeat)
    scored = filter(None, (latest(entries, Rescored, label, n) for n in range(count)))
    return [each for each in scored if any(own[0].layers is None for own in each.readings)]


def _obstacle(pairing: Pairing) -> str:
    """Return why the target cannot be traced as it runs, or an empty string if it may be.

    A feature that hides the modules is not switched off here, since that would test other kernels.
    """
    for switch in pairing.target.switches:
        if switch.hides_modules:
            flag = "--engine-env" if switch.is_variable else "--engine-option"
            value = str(switch.off).lower()
            return f"its compiled code cannot be traced, so pass {flag} {switch.name}={value}"
    return ""
