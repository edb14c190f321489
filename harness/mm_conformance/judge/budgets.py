"""A case's times, and the budgets for them."""

from collections.abc import Iterator
from dataclasses import replace

from mm_conformance.judge.structure import first_token_seconds
from mm_conformance.judge.verdicts import CaseResult, Flaw, Timing
from mm_conformance.recording.entries import Answered
from mm_conformance.settings.policy import Policy


def timing_of(answered: Answered) -> Timing:
    """The first token's time is the slowest request's, and unknown unless each one's is known."""
    firsts = [first_token_seconds(answer) for answer in answered.answers if answer.tokens]
    slowest = None if None in firsts else max(filter(None, firsts), default=None)
    tokens = sum(len(answer.tokens) for answer in answered.answers)
    speed = tokens / answered.seconds if answered.seconds > 0 else None
    return Timing(answered.seconds, slowest, speed)


def held_to_budget(attempt: CaseResult, policy: Policy) -> CaseResult:
    """Fail an attempt that was too slow. A known failure excuses its answer, and not its time."""
    if attempt.timing is None or attempt.status == "fail":
        return attempt
    for text in _over_budget(attempt.timing, policy):
        known = ". A known failure excuses no time" if attempt.status == "xfail" else ""
        return replace(
            attempt,
            status="fail",
            flaw=Flaw("budget", text),
            figure=None,
            reason=text + known,
            trouble="the target is too slow",
        )
    if policy.max_first_token and attempt.timing.first_token_seconds is None:
        reason = "the engine gives no true time for its first token. Drop that budget."
        return replace(attempt, status="error", reason=reason)
    return attempt


def _over_budget(timing: Timing, policy: Policy) -> Iterator[str]:
    if policy.max_latency and not timing.seconds <= policy.max_latency:
        yield f"it took {timing.seconds:.3g} s, over the budget of {policy.max_latency:g} s"
    first, speed = timing.first_token_seconds, timing.tokens_per_second or 0
    if policy.max_first_token and first and not first <= policy.max_first_token:
        yield f"its first token took {first:.3g} s, over the budget of {policy.max_first_token:g} s"
    if policy.min_tokens_per_second and not speed >= policy.min_tokens_per_second:
        yield f"it gave {speed:.3g} tokens a second, under {policy.min_tokens_per_second:g}"
