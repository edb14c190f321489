"""Gives a case its result under `stress`, from the tallies of its requests."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mm_conformance.cases.model import Case
from mm_conformance.judge.attempt import after_failure, blank_result, skip_reason, with_sample
from mm_conformance.judge.case import judge_case, with_its_origin, with_its_prompt
from mm_conformance.judge.checks import needs
from mm_conformance.judge.checks.check import Found, not_run
from mm_conformance.judge.checks.table import CASE_CHECKS
from mm_conformance.judge.conclusion import failed, with_inexcusable
from mm_conformance.judge.excuses import Diagnoses, excused
from mm_conformance.judge.serving.requests import RequestTally
from mm_conformance.judge.serving.tally import Tally
from mm_conformance.judge.subject import Subject
from mm_conformance.recording.attempts import answered_in, failure_of
from mm_conformance.recording.entries import CaseEntry
from mm_conformance.results.case import CaseResult
from mm_conformance.results.checks import Flaw, least_reassuring
from mm_conformance.results.statuses import rank

_KNOWN = 'it is a known failure. To send it all the same, give its entry "stage": "serving"'
_UNTIMED = (
    "it broke its time budget in the engine's first burst, which is allowed to be slow, but it "
    "was never sent again with a new `salt`, so its time could not be judged. Raise --requests, "
    "or add such a request to the schedule."
)
_UNREACHED = "the schedule has no whole answer to it"


def judge_served_case(
    case: Case, entries: Sequence[CaseEntry], subject: Subject, tally: Tally, diagnoses: Diagnoses
) -> CaseResult:
    """Return the result of the case's worst answer in the schedule, with known failures applied.

    A rare fault need not show in every run, so a pass never contradicts a known failure here. If
    the diagnosis has asked the case again without load and it failed there too, that failure is
    the result, since it can be diagnosed as in any other run.
    """
    label = subject.target.label
    own = dict(sorted(tally.requests.get(case.id, {}).items()))
    results = [
        excused(each, case, subject, diagnoses) for each in _results(case, entries, subject, own)
    ]
    of_sample, flaws = blank_result(case, subject), list[Found]()
    if sample := tally.samples.get(case.id):
        of_sample, flaws = with_sample(of_sample, sample, subject)
    for flaw in (each for each in flaws if isinstance(each, Flaw)):
        results.append(excused(failed(of_sample, case, flaw), case, subject, diagnoses))
    if unfinished := _unless_finished(case, entries, subject, tally):
        results.append(unfinished)
    unsent = len(case.requests) - sum(each.was_sent_whole for each in own.values())
    unreached = replace(blank_result(case, subject), status="skip", reason=_UNREACHED)
    result = min(results, key=lambda each: rank(each.status), default=unreached)
    # A few tokens, or tokens without logprobs, can fail a case but are too little for a pass.
    if result.status == "pass" and unsent == len(case.requests) and not subject.config.schedule:
        result = unreached
    if not unfinished and not result.is_red:
        result = replace(result, unsent=unsent)
    result = _with_later_trouble(result, results)
    if result.status == "fail" and answered_in(entries, label, 0):
        quiet = judge_case(case, entries, subject, diagnoses)
        if quiet.status == "fail":
            return replace(quiet, answers=None)  # One quiet answer says nothing about the others.
    # A wrong answer or a crash stands, even if the schedule was cut short after it.
    is_final = result.is_red and result.finished
    is_finished = is_final or all(each.finished for each in results)
    result = replace(result, checks=(*result.checks, *of_sample.checks), sampler=of_sample.sampler)
    result = replace(_with_totals(result, own), finished=is_finished)
    return with_its_prompt(with_its_origin(_with_budgets(result, own, subject), case), case)


def _with_later_trouble(result: CaseResult, results: Sequence[CaseResult]) -> CaseResult:
    """Return a failing result that also tells how the target failed to answer, if it did."""
    trouble = next((each for each in results if each.target_failed and each.is_red), None)
    if result.status != "fail" or not trouble:
        return result
    reason = f"{result.reason.rstrip('.')}. Also, {trouble.reason}"
    return replace(result, reason=reason, log_tail=trouble.log_tail, failed_later=True)


def _with_budgets(
    result: CaseResult, own: Mapping[int, RequestTally], subject: Subject
) -> CaseResult:
    """Return the result as a failure if a budget was broken, or an error if one is undecided."""
    times = [each.times for each in own.values()]
    result = with_inexcusable(result, [check for each in times for check in each.budgets])
    if result.is_red or not any(each.is_undecided for each in times):
        return result
    checks = least_reassuring([*result.checks, *not_run(CASE_CHECKS, subject, needs.TIME.id)])
    return replace(result, status="error", reason=_UNTIMED, checks=checks)


def _results(
    case: Case, entries: Sequence[CaseEntry], subject: Subject, own: Mapping[int, RequestTally]
) -> list[CaseResult]:
    """Return a result for the case's worst answer, and one for each side that failed on it."""
    blank, results = blank_result(case, subject), []
    if worsts := [each.worst for each in own.values() if each.worst]:
        worst = min(
            worsts, key=lambda each: (rank(each.status), bool(each.mistake), -_nearness(each))
        )
        if worst.status == "fail":
            wrong = sum(each.wrong + each.badly_sampled for each in own.values())
            answers = sum(each.answers for each in own.values())
            reason = f"{worst.reason} ({wrong:,} of the case's {answers:,} answers went wrong)"
            # Load can spoil a text or an ending too, so only the sampler's flaws are separate here.
            worst = replace(
                worst,
                reason=reason,
                failing_requests=tuple(index for index, each in own.items() if each.wrong),
                separate_flaws=tuple(e.sampler_flaw for e in own.values() if e.sampler_flaw),
            )
        results.append(worst)
    results += [each.unanswered for each in own.values() if each.unanswered][:1]
    for side in ("target", "reference"):
        if failure := failure_of(side, entries, blank.target, 0):
            results.append(after_failure(blank, failure, subject.config))
    return results


def _nearness(result: CaseResult) -> float:
    """Return the share of its limit that a result's figure takes, or 0 if it has no figure."""
    share = result.figure.ratio / result.figure.limit if result.figure else 0.0
    return share if share > 0 else 0.0


def _unless_finished(
    case: Case, entries: Sequence[CaseEntry], subject: Subject, tally: Tally
) -> CaseResult | None:
    """Return the result that says why the case has no verdict, or None if it has one.

    The case may be skipped, or its schedule may not have been served or scored to its end.
    """
    blank, own = blank_result(case, subject), tally.requests.get(case.id, {})
    schedule = next((each for each in tally.schedules if case.id in each.cases), None)
    if not own and (reason := skip_reason(case, subject.target, subject.facts, subject.info)):
        return replace(blank, status="skip", reason=reason)
    if schedule and case.id in schedule.known_failures:
        return replace(blank, status="skip", reason=_KNOWN)
    unfinished = replace(blank, finished=False)
    if not schedule or tally.bursts[schedule.shard] != schedule.bursts:
        reason = "the schedule was not served to its end" if own else "not run"
        return replace(unfinished, reason=reason, awaits="target")
    is_unscored = any(each.unscored for each in own.values())
    if is_unscored and not failure_of("reference", entries, blank.target, 0):
        trouble = "the recorded answer is not scored yet"
        return replace(unfinished, reason="not scored", trouble=trouble, awaits="reference")
    return None


def _with_totals(result: CaseResult, own: Mapping[int, RequestTally]) -> CaseResult:
    """Return the result of the worst answer, completed with what all the answers have shown."""
    tallies = own.values()
    worsts = [each.worst for each in tallies if each.worst]
    dependence = {each.depends_on_media for each in worsts} - {None}
    checks = [check for each in tallies for check in sorted(each.checks, key=lambda c: c.id)]
    checks += (budget.result for each in tallies for budget in each.times.budgets)
    timings = [each.times.slowest for each in tallies if each.times.slowest]
    return replace(
        result,
        checks=least_reassuring([*result.checks, *checks]),
        weaknesses=tuple(sorted({name for each in tallies for name in each.weaknesses})),
        noise=tuple(each.noise for each in tallies if each.noise),
        sums=tuple(each.sums for each in tallies),
        spiked_requests=sum(each.spiked_requests for each in worsts),
        depends_on_media=any(dependence) if dependence else None,
        timing=max(timings, key=lambda each: each.seconds, default=None),
        is_private=result.is_private or any(each.is_private for each in worsts),
        served=tuple(each.place for each in tallies if each.place),
    )
