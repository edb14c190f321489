"""Traces a target with 4-bit activations, and adds the comparison of its layers to the scores."""

import secrets
import shutil
from dataclasses import replace

from mm_conformance.cases.model import Case
from mm_conformance.judge.privacy import shown_message
from mm_conformance.judge.subject import subject_of
from mm_conformance.protocol.codec import digest
from mm_conformance.protocol.deviations import LayerCheck
from mm_conformance.protocol.modules import Traced, TraceScope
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

_ALONE, _TOGETHER = TraceScope(linears="all"), TraceScope(linears="samples")
_BATCH_STEPS = 8


def needs_layers(recording: Recording, config: Config, case: Case, target: Target) -> bool:
    """Return whether the case is scored, and its verdict still waits for the target's layers."""
    if not subject_of(recording, config.policy, target).precision.has_coarse_activations:
        return False
    return case.check_under(config.policy) == "noise" and bool(_lacking(recording, case, target))


class LayerTracer:
    """Asks a target each request again, greedily, while its layers are traced."""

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
        self._is_asking_target = False
        self._known: dict[str, LayerCheck] = {}
        self._folder = (recording.path.parent / TRACES).absolute()
        self._obstacle = _obstacle(pairing)
        """Why no further request is traced, or empty while they are."""

    def add_layers(self, case: Case) -> None:
        """Record the case's scores again, with the comparison of layers for each request.

        If the layers cannot be compared, the scores say why.
        """
        attempts = _lacking(self._recording, case, self._running.target)
        lengths: dict[int, int] = {}
        for index, own in (pair for each in attempts for pair in enumerate(each.readings)):
            lengths[index] = max(lengths.get(index, 1), len(own[0].ids) - 1)
        found, missing = dict[int, LayerCheck](), LayerCheck(gap=self._obstacle)
        try:
            queries = [] if self._obstacle else self._queries(case, lengths)
            # An adapter, or weights that the engine has rounded itself, would count as an error.
            is_plain = (
                not self._recording.header.config.lora and not self._pairing.precision.weight_bits
            )
            for index, query in enumerate(queries):
                has_batch = is_plain and case.is_batch and not index
                found[index] = self._checked(query, queries[1:] if has_batch else [])
        except WorkerError as error:
            missing = LayerCheck(gap=self._after(error))
        for rescored in attempts:
            readings = tuple(
                tuple(replace(scores, layers=found.get(index, missing)) for scores in own)
                for index, own in enumerate(rescored.readings)
            )
            self._recording.append(replace(rescored, readings=readings))

    def _after(self, error: WorkerError) -> str:
        """Return the reason that an error gives for the reports, and note what follows from it.

        An exception may be the hooks' doing, but the death of the engine's process is a crash. No
        more is traced after a fatal error, or if nothing could be traced so far.
        """
        if error.kind == "crash" and not error.may_quote and self._is_asking_target:
            self._running.record_crash("diagnosis", error)
        self._is_asking_target = False
        why = shown_message(str(error), self._recording.header.config, may_quote=error.may_quote)
        why = why.rstrip(".")[:300]
        self._obstacle = why if error.is_fatal or not self._known else ""
        return why

    def _queries(self, case: Case, lengths: dict[int, int]) -> list[Query]:
        """Return the case's answered requests as greedy queries, as long as their answers were."""
        engine, info = self._running.target.engine_name, self._running.load()
        queries = target_queries(case, engine, self._reference, info)
        queries = with_embeddings(case, queries, "own-embeddings", self._running.embed)
        return [
            replace(query, max_tokens=length, ignore_eos=True, sampling=None)
            for query, length in zip(queries, lengths.values(), strict=False)
        ]

    def _checked(self, query: Query, others: list[Query]) -> LayerCheck:
        """Return the comparison for the query, under the reading that suits the target best.

        If there are `others`, it also covers the first steps of a batch of all those queries.
        """
        if (key := digest([query, query.for_the_template, others])) in self._known:
            return self._known[key]
        shutil.rmtree(self._folder, ignore_errors=True)
        alone, together = str(self._folder / "alone"), str(self._folder / "batch")
        try:
            self._is_asking_target = True
            answer = self._running.trace([_unseen(query)], alone, _ALONE, self._seconds)
            if others:
                batch = [_unseen(each, _BATCH_STEPS) for each in (query, *others)]
                self._running.trace(batch, together, _TOGETHER, self._seconds)
            self._is_asking_target, found = False, []
            dated = replace(query, date=self._recording.header.date)
            for passes in self._pairing.readings(dated, answer):
                traced = Traced(alone, answer, *passes.tightest, 0.0, together if others else None)
                found.append(self._reference.check_layers(traced))
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
        return self._known.setdefault(key, min(found, key=_badness))


def _unseen(query: Query, most_tokens: int | None = None) -> Query:
    """Return the query with a salt, so that none of the engine's caches can match it."""
    length = min(query.max_tokens, most_tokens or query.max_tokens)
    return replace(query, max_tokens=length, cache_salt=secrets.token_hex(8))


def _badness(found: LayerCheck) -> tuple[bool, float]:
    return bool(found.gap), max((each.share for each in found.deviations), default=0)


def _lacking(recording: Recording, case: Case, target: Target) -> list[Rescored]:
    """Return the scores of each attempt at the case whose layers are not all compared yet."""
    entries, label = recording.entries_of(case.id), target.label
    count = attempt_count(entries, label, recording.header.config.repeat)
    scored = filter(None, (latest(entries, Rescored, label, n) for n in range(count)))
    return [
        each
        for each in scored
        if any(not own[0].layers or own[0].layers.gap for own in each.readings)
    ]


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
