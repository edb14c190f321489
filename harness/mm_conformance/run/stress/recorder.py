"""Puts a whole schedule to a target, and records each burst as it ends."""

import itertools
import secrets
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from mm_conformance.cases.model import Case
from mm_conformance.cases.scheduling import draw_schedule
from mm_conformance.cases.shards import parse_shard
from mm_conformance.judge.attempt import skip_reason
from mm_conformance.judge.excuses import entries_for
from mm_conformance.judge.subject import subject_of
from mm_conformance.protocol.engine import TOP_K, EngineInfo
from mm_conformance.protocol.reference import ModelFacts
from mm_conformance.protocol.serving import Burst
from mm_conformance.recording.entries import Failure, Scheduled
from mm_conformance.recording.file import Recording
from mm_conformance.reports.progress import Progress
from mm_conformance.run.plan import Plan
from mm_conformance.run.record.recorder import (
    give_up,
    inabilities,
    logprobs_needed,
    start_and_record,
)
from mm_conformance.run.record.target import TargetFactory
from mm_conformance.run.score.reference import CachedReference
from mm_conformance.run.stopwatch import timed
from mm_conformance.run.stress.sender import BurstSender
from mm_conformance.run.workers import MOST_FAILURES_IN_A_ROW
from mm_conformance.settings.config import Config
from mm_conformance.settings.policy import SAMPLER, SERVING
from mm_conformance.settings.target import Target
from mm_conformance.worker.client import WorkerError


def sender_for(
    recording: Recording,
    target: Target,
    cases: Sequence[Case],
    reference: CachedReference,
    make_target: TargetFactory,
    config: Config,
) -> BurstSender:
    """Return a sender of the cases' requests to the target, which has not been started yet."""
    top_k = max((logprobs_needed(case, config) for case in cases), default=TOP_K)
    by_id = {case.id: case for case in cases}
    return BurstSender(make_target(target, top_k), by_id, reference, config, recording.header.date)


def serve_schedule(
    recording: Recording,
    sender: BurstSender,
    plan: Plan,
    modalities: tuple[str, ...],
    *,
    config: Config,
    progress: Progress,
) -> None:
    """Put the schedule to the sender's target, and append each burst to the recording.

    `modalities` are those that the model takes. A resumed run goes on after the last burst that it
    has. A crash starts the target again for the next burst. After the third crash or the first
    hang, the recording gets a `Halt`, and the other bursts stay unserved. The target's process has
    ended when this function returns.
    """
    running, target = sender.running, sender.running.target
    facts = ModelFacts(modalities, 0, ())
    fitting = [case for case in plan.cases if not skip_reason(case, target, facts)]
    earlier = next((s for s in recording.of_type(Scheduled) if s.target == target.label), None)
    done = max((served.number + 1 for _, served in recording.served(target.label)), default=0)
    with timed(recording, "target"):
        try:
            start_and_record(recording, running, fitting, progress)
            known = (
                earlier.known_failures if earlier else _known(recording, target, fitting, config)
            )
            able = _able(recording, target, running.load(), fitting, known, is_new=not earlier)
            chunk = running.load().prefill_chunk
            sizes = (len(burst.arrivals) for _, burst in _bursts(plan, able, config, chunk))
            bursts, requests = _count(sizes)
            if not earlier:
                ids = tuple(case.id for case in plan.cases)
                recording.append(
                    Scheduled(target.label, config.shard, ids, known, bursts, requests)
                )
            progress.begin(target.label, requests)
            _serve(recording, sender, _bursts(plan, able, config, chunk), done, bursts, progress)
            running.close()
        except WorkerError as error:
            is_finished = earlier is not None and done == earlier.bursts
            give_up(recording, target, error, config, raises=is_finished)
        finally:
            running.close(at_once=True)


def _serve(
    recording: Recording,
    sender: BurstSender,
    bursts: Iterator[tuple[int, Burst]],
    done: int,
    total: int,
    progress: Progress,
) -> None:
    """Send and record the bursts after the first `done`. Raise `WorkerError` to give up.

    A resumed run first repeats bursts from the schedule's start until the engine has given a token,
    so that no later burst meets a cold engine. These are recorded too, since they may go wrong.
    """
    # A server may outlive the run, and must not find an earlier run's salts in its caches.
    run_salt, crashes, is_cold = secrets.token_hex(4), 0, done < total
    for number, (repeat, burst) in enumerate(bursts):
        if number >= done or is_cold:
            served = sender.send(burst, f"{run_salt}-{repeat}")
            recording.append(replace(served, number=number))
            is_cold &= not served.has_tokens
            endings = {outcome.ending for outcome in served.outcomes}
            crashes += "crashed" in endings
            if "hung" in endings and number + 1 < total:
                raise WorkerError("other", "it hung, so the rest of its schedule was not sent")
            if crashes >= MOST_FAILURES_IN_A_ROW and number + 1 < total:
                raise WorkerError("other", f"it crashed {crashes} times")
        progress.advance_by(len(burst.arrivals))


def _bursts(
    plan: Plan, cases: Sequence[Case], config: Config, chunk: int | None
) -> Iterator[tuple[int, Burst]]:
    """Yield the bursts of these cases `--repeat` times, each with the number of its repetition.

    A given schedule loses the requests of other cases. A shard draws its part of the requests.
    """
    ids = {case.id for case in cases}
    own = (
        replace(b, arrivals=tuple(a for a in b.arrivals if a.case in ids)) for b in plan.schedule
    )
    given = [burst for burst in own if burst.arrivals]
    index, count = parse_shard(config.shard or "1/1")
    requests = max(1, len(range(index - 1, config.requests, count)))
    for repeat in range(config.repeat):
        drawn = draw_schedule(cases, requests, config.concurrency, config.seed, chunk)
        yield from zip(itertools.repeat(repeat), given if plan.schedule else drawn)


def _count(sizes: Iterator[int]) -> tuple[int, int]:
    """Return the number of the sizes and their sum, without holding them."""
    count = total = 0
    for size in sizes:
        count, total = count + 1, total + size
    return count, total


def _known(
    recording: Recording, target: Target, cases: Sequence[Case], config: Config
) -> tuple[str, ...]:
    """Return the ids of the cases that are known to fail or to crash the target without any load.

    They are left out of the schedule, where a crash would take other requests with it. A case
    whose fault needs load is still sent if its only other fault is in the sampler.
    """
    subject = subject_of(recording, config.policy, target)
    stages = {case.id: {each.stage for each in entries_for(case.id, subject)} for case in cases}
    sent = set[str](), {SERVING}, {SERVING, SAMPLER}
    return tuple(case_id for case_id, own in stages.items() if own not in sent)


def _able(
    recording: Recording,
    target: Target,
    info: EngineInfo,
    cases: Sequence[Case],
    known: Collection[str],
    *,
    is_new: bool,
) -> list[Case]:
    """Return the cases that are no known failures, and that the engine says it can take.

    In a new run, each case that the engine cannot take is recorded as refused, or is skipped.
    """
    able = []
    for case in (case for case in cases if case.id not in known):
        if (why := next(inabilities(info, case), None)) is None:
            able.append(case)
        elif is_new and not skip_reason(case, target, None, info):
            place = case.id, target.label, 0
            recording.append(Failure(*place, "target", "refusal", why, may_quote=False))
    return able
