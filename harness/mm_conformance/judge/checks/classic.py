"""The checks that hand-written scripts use, which `--check` chooses in place of the noise check."""

from collections.abc import Iterator

from mm_conformance.judge import agreement
from mm_conformance.judge.checks.check import Found
from mm_conformance.judge.checks.needs import has_logprobs
from mm_conformance.judge.checks.observed import ScoredAnswer
from mm_conformance.results.checks import Weakness


def tokens(seen: ScoredAnswer) -> Iterator[Found]:
    return agreement.token_flaws(seen.answer, seen.scores, seen.stopped_unseen)


def text(seen: ScoredAnswer) -> Iterator[Found]:
    return agreement.text_flaws(seen.answer, seen.scores, seen.stopped_unseen)


def top_k(seen: ScoredAnswer) -> Iterator[Found]:
    """Check that, where target and reference first differ, each token is in the other's top k.

    Fewer than k logprobs a step are weak evidence.
    """
    k = seen.standard.policy.top_k
    yield from agreement.top_k_flaws(seen.answer, seen.scores, seen.stopped_unseen, k)
    if not has_logprobs(seen, k):
        yield Weakness("tokens-only")
