"""The checks that hold a case's times to their budgets."""

from collections.abc import Iterator

from mm_conformance.judge.checks.check import Found
from mm_conformance.judge.checks.observed import AnsweredCase
from mm_conformance.judge.structure import first_token_seconds
from mm_conformance.recording.entries import Answered
from mm_conformance.results.checks import Flaw
from mm_conformance.results.measures import Timing


def timing_of(answered: Answered) -> Timing:
    """Return an attempt's total time, its time to the first token, and its tokens per second.

    The time to the first token is the slowest request's. It is None unless every answer that has
    tokens reports one.
    """
    firsts = [first_token_seconds(answer) for answer in answered.answers if answer.tokens]
    slowest = None if None in firsts else max(filter(None, firsts), default=None)
    tokens = sum(len(answer.tokens) for answer in answered.answers)
    speed = tokens / answered.seconds if answered.seconds > 0 else None
    return Timing(answered.seconds, slowest, speed)


def latency(seen: AnsweredCase) -> Iterator[Found]:
    seconds, most = timing_of(seen.answered).seconds, seen.subject.policy.max_latency
    if most and not seconds <= most:
        yield _too_slow(f"it took {seconds:.3g} s, over the budget of {most:g} s")


def first_token(seen: AnsweredCase) -> Iterator[Found]:
    first, most = timing_of(seen.answered).first_token_seconds, seen.subject.policy.max_first_token
    if most and first and not first <= most:
        yield _too_slow(f"its first token took {first:.3g} s, over the budget of {most:g} s")


def throughput(seen: AnsweredCase) -> Iterator[Found]:
    speed = timing_of(seen.answered).tokens_per_second or 0
    if (least := seen.subject.policy.min_tokens_per_second) and not speed >= least:
        yield _too_slow(f"it gave {speed:.3g} tokens a second, under the required {least:g}")


def _too_slow(text: str) -> Flaw:
    return Flaw("budget", text, trouble="the target is too slow")
