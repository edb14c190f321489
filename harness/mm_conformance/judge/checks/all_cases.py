"""The checks that need all cases together, and so do not run on a single shard."""

from collections.abc import Iterator

from mm_conformance.judge.bias import common_bias
from mm_conformance.judge.checks.check import Found
from mm_conformance.judge.checks.observed import TargetRun
from mm_conformance.results.checks import Problem, Weakness

_MOST_SPIKED = 0.2


def any_passed(run: TargetRun) -> Iterator[Found]:
    """Yield an error if every case of the run was skipped or excused, since that proves nothing.

    The cases that `stress` adds count only in a replay, or if the user has chosen no others.
    """
    cases = run.cases if run.subject.config.schedule else run.own_cases or run.cases
    label, statuses = run.label, {case.status for case in cases}
    if statuses <= {"skip"}:
        yield Problem("error", f"no case was judged on {label}: every one was skipped", label)
    elif statuses <= {"skip", "xfail"}:
        yield Problem("error", f"no case passed on {label}: every one is a known failure", label)


def bias(run: TargetRun) -> Iterator[Found]:
    """Yield a failure if the passing cases, taken together, have too much logprob error.

    The error is measured in noise floors, over all requests and for each modality. Under
    `--repeat`, the cases' last attempts are tested too.
    """
    tolerance = run.subject.policy.tolerance
    groups = [[n for case in passed for n in case.noise] for passed in run.groups_that_pass]
    # A cache can make an engine noisier on the requests that it has seen before.
    groups.append([noise for case in run.passed for noise in case.last_noise])
    if found := next(filter(None, (common_bias(group, tolerance) for group in groups)), None):
        scope = "" if found.kind == "all" else f" {found.kind}"
        yield Problem(
            "fail",
            f"no case fails alone, but {found.requests} distinct{scope} inputs share an error of "
            f"at least {found.lowest:.2f} times the noise floor (limit {found.limit:.2f}). Look "
            "for undeclared quantisation, or a small difference in preprocessing.",
            run.label,
            summary="the cases pass one by one, but share a bias",
        )


def few_spikes(run: TargetRun) -> Iterator[Found]:
    """Yield the weakness `all-spikes` if over a fifth of the run's passing requests have it.

    Those are short answers that pass only if the errors of half or more of their steps are put down
    to rounding that flipped a router of experts.
    """
    for passed in run.groups_that_pass:
        requests = sum(max(len(case.noise), 1) for case in passed)
        if sum(case.spiked_requests for case in passed) > _MOST_SPIKED * requests:
            yield Weakness("all-spikes")


def all_sent(run: TargetRun) -> Iterator[Found]:
    """Yield the weakness `unsent` if the schedule has left out any request of the user's cases."""
    if any(case.unsent for case in run.own_cases):
        yield Weakness("unsent")


def media(run: TargetRun) -> Iterator[Found]:
    """Yield the weakness `no-media` unless some passing case is known to fail on blank media.

    Without such a case, an engine that ignores the media could pass.
    """
    if not any(case.depends_on_media for case in run.passed):
        yield Weakness("no-media")
