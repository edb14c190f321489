"""Puts changed requests to the target, and records how they fare."""

from collections.abc import Sequence
from contextlib import suppress

from mm_conformance.cases.model import Case, Request
from mm_conformance.diagnose.failing import Failing
from mm_conformance.diagnose.probes import PROBES, observer, text_control
from mm_conformance.diagnose.stages import Observe
from mm_conformance.judge.request import Judgement
from mm_conformance.protocol.query import Query
from mm_conformance.recording.entries import Probe
from mm_conformance.run.investigate.bench import Bench
from mm_conformance.worker.client import WorkerError


def prober(bench: Bench, failing: Failing) -> Observe:
    """It asks the target for what the recording lacks."""

    def recorded(name: str) -> Sequence[Judgement] | None:
        return observer(failing, bench.evidence.of_type(Probe), failing.group)(name)

    def observe(name: str) -> Sequence[Judgement] | None:
        if recorded(name) is None and bench.has_target:
            with suppress(WorkerError):
                _probe(bench, failing, name)
        return recorded(name)

    return observe


def failing_control(bench: Bench, failing: Failing) -> tuple[Failing, Query] | None:
    """The request without media, if that fails as well."""
    outcome = prober(bench, failing)("text")
    if not outcome or not outcome[0].has("error"):
        return None
    query = text_control(bench.probe_material(failing))
    request = Request(query.messages, max_tokens=query.max_tokens, ignore_eos=True)
    return Failing(Case("", None, (request,)), 0, outcome[0], failing.standard), query


def _probe(bench: Bench, failing: Failing, name: str) -> None:
    kind = PROBES[name]
    if kind.is_fresh and failing.kind in bench.kinds_seen:
        bench.stop()
    bench.seconds_left()
    if not (queries := kind.queries(bench.probe_material(failing))):
        return
    answers = bench.ask(queries, (), is_batch=kind.is_batch)
    bench.kinds_seen.add("text" if kind.is_shared else failing.kind)
    scores = [bench.judge(failing, *pair)[0].scores for pair in zip(queries, answers, strict=True)]
    group, length = (
        "" if kind.is_shared else failing.group,
        len(failing.judgement.scores.prompt_ids),
    )
    bench.recording.append(
        Probe(bench.target.label, group, name, tuple(answers), tuple(scores), length)
    )
