"""Puts probes, which are variations of a failing request, to the target and records the answers."""

from collections.abc import Sequence
from contextlib import suppress

from mm_conformance.cases.model import Case, Request
from mm_conformance.diagnose.failing import FailingRequest
from mm_conformance.diagnose.probes import PROBES, observer, text_control
from mm_conformance.diagnose.stages import Observe
from mm_conformance.judge.request import Judgement
from mm_conformance.protocol.query import Query
from mm_conformance.recording.entries import Probe
from mm_conformance.run.investigate.investigator import Investigator
from mm_conformance.worker.client import WorkerError


def prober(investigator: Investigator, failing: FailingRequest) -> Observe:
    """Return a function that gives, for a probe's name, the judgements of the target's answers.

    A probe is a variation of the request `failing`. The function runs and records the probe only if
    the recording lacks it, and returns None if the probe does not apply or cannot be run.
    """

    def recorded(name: str) -> Sequence[Judgement] | None:
        return observer(failing, investigator.evidence.of_type(Probe), failing.group)(name)

    def observe(name: str) -> Sequence[Judgement] | None:
        if recorded(name) is None and investigator.has_target:
            with suppress(WorkerError):
                _probe(investigator, failing, name)
        return recorded(name)

    return observe


def failing_control(
    investigator: Investigator, failing: FailingRequest
) -> tuple[FailingRequest, Query] | None:
    """Return a text-only control request, as a failure and as a query, if the target fails it too.

    The control is the probe `text`, which is run if the recording lacks it. Return None if the
    control could not be asked, or if its logprob error over the whole answer is within the limit.
    """
    outcome = prober(investigator, failing)("text")
    if not outcome or not outcome[0].has("error"):
        return None
    query = text_control(investigator.probe_material(failing))
    request = Request(query.messages, max_tokens=query.max_tokens, ignore_eos=True)
    return FailingRequest(Case("", None, (request,)), 0, outcome[0], failing.standard), query


def _probe(investigator: Investigator, failing: FailingRequest, name: str) -> None:
    """Run the probe called `name` on the target, and record the answers with their scores.

    Nothing is recorded if the probe does not apply to this request.
    """
    kind = PROBES[name]
    if kind.is_fresh and failing.kind in investigator.kinds_seen:
        investigator.stop()
    if kind.is_fresh_if_awaited and failing.awaited:
        investigator.restart_beyond_the_budget()
    investigator.seconds_left()
    if not (queries := kind.queries(investigator.probe_material(failing))):
        return
    answers = investigator.ask(queries, (), is_batch=kind.is_batch)
    investigator.kinds_seen.add("text" if kind.is_shared else failing.kind)
    scores = [
        investigator.judge(failing, *pair)[0].scores for pair in zip(queries, answers, strict=True)
    ]
    group = "" if kind.is_shared else failing.group
    length = len(failing.judgement.scores.prompt_ids)
    investigator.recording.append(
        Probe(investigator.target.label, group, name, tuple(answers), tuple(scores), length)
    )
