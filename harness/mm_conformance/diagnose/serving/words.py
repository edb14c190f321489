"""Says in words which serving condition a failure needs.

Each function returns a phrase that completes "The cases fail …", or an empty text if its kind of
evidence shows no condition.
"""

from collections.abc import Iterator

from mm_conformance.cases.scheduling import LENGTHS
from mm_conformance.judge.serving.conditions import BLOCK, Situation
from mm_conformance.judge.serving.tally import Tally
from mm_conformance.protocol.serving import Arrival
from mm_conformance.recording.entries import Shrunk

_MARKS = {
    "first": "in the first request after loading",
    "cancel": "after a cancellation",
    "idle": "after the engine has been idle",
    "no-logprobs": "in a request without logprobs",
    "late": "when a request arrives while another is decoding",
}
# A condition that all wrong answers share is named if chance would do that less often than this.
_CHANCE = 1e-4
_RARE = 0.02
_FEW_LENGTHS, _MOST_OF = 3, 0.8


def from_the_smallest_schedule(shrunk: Shrunk, tally: Tally) -> str:
    """Name the conditions without which the smallest failing schedule was seen to pass."""
    phrases = list(_needed(shrunk, tally)) if shrunk.bursts else []
    return f"only {', and '.join(phrases)}" if phrases else ""


def from_the_run(tally: Tally) -> str:
    """Name the rarest condition that every wrong answer of the run has met, if it is no chance."""
    situations = [mishap.situation for mishap in tally.mishaps]
    if not situations:
        return ""
    marks = frozenset.intersection(*(each.marks for each in situations))
    if "first" in marks:
        return f"only {_MARKS['first']}"
    least = min(each.batch for each in situations)
    shares = {
        _MARKS[mark]: _share(tally, Situation(1, frozenset({mark}))) for mark in sorted(marks)
    }
    shares[f"in a batch of {least} or more"] = _share(tally, Situation(least, frozenset()))
    phrase = min(shares, key=lambda each: shares[each])
    # The requests of one burst go wrong together, so each burst counts as one piece of evidence.
    bursts = len({mishap.place[0] for mishap in tally.mishaps})
    return f"only {phrase}" if shares[phrase] ** bursts <= _CHANCE else ""


def for_want_of_a_condition(tally: Tally) -> str:
    """Say what little is known of a failure for which no evidence has shown a condition."""
    if len(tally.mishaps) <= max(1, _RARE * tally.serving.requests):
        return "only now and then"
    least = min(mishap.situation.batch for mishap in tally.mishaps)
    if least > 2:
        return f"only under load, and never in a batch of under {least}"
    return "only under load, though no single condition could be shown"


def from_the_lengths(tally: Tally) -> str:
    """Name the wrong lengths of `serving/lengths`, if they are few or share one remainder."""
    everyone = [each for each in tally.requests.get(LENGTHS, {}).values() if each.answers]
    tried = {each.prompt_tokens for each in everyone}
    wrong = sorted({each.prompt_tokens for each in everyone if each.wrong})
    if not wrong or len(tried) < BLOCK // 2:
        return ""
    for modulus in range(2, BLOCK + 1) if len(wrong) > 1 else ():
        remainder = wrong[0] % modulus
        alike = {length for length in tried if length % modulus == remainder}
        if alike >= set(wrong) and len(wrong) >= _MOST_OF * len(alike):
            past = f"{remainder} more than " if remainder else ""
            return f"only in a prompt whose length is {past}a multiple of {modulus}"
    if len(wrong) > _FEW_LENGTHS:
        return ""
    return f"only in a prompt of {' or '.join(map(str, wrong))} tokens"


def _share(tally: Tally, least: Situation) -> float:
    """Return the share of the requests that were in a batch this large, and had these marks."""
    counts = tally.situations.items()
    met = sum(n for each, n in counts if each.batch >= least.batch and each.marks >= least.marks)
    return met / tally.situations.total()


def _needed(shrunk: Shrunk, tally: Tally) -> Iterator[str]:
    needs, bursts = set(shrunk.needs), shrunk.bursts
    arrivals = [arrival for burst in bursts for arrival in burst.arrivals]
    size = max(len(burst.arrivals) for burst in bursts)
    if "first" in needs:
        yield _MARKS["first"]
    if "alone" in needs:
        yield "in a request that is sent alone, with nothing cached"
    if "cancel" in needs:
        when = " before the first token" if "early-cancel" in needs else ""
        when = " of a request that was under way" if "late-cancel" in needs else when
        if "together" in needs:
            yield f"after a cancellation{when} in the same batch"
        else:
            yield f"in the request after a cancellation{when}"
    elif "late" in needs:
        yield _MARKS["late"]
    elif "together" in needs:
        yield f"in a batch of {size}{' or more' if _larger_batches_fail(size, tally) else ''}"
    if "idle" in needs:
        yield f"{_MARKS['idle']} for {max(burst.idle for burst in bursts):g} s"
    if "no-logprobs" in needs:
        is_all = not any(arrival.logprobs for arrival in arrivals)
        yield _MARKS["no-logprobs"] if is_all else "beside a request without logprobs"
    if "shared" in needs:
        yield _what_is_shared(arrivals)
    elif (
        len(arrivals) > 1
        and not needs & {"cancel", "together", "idle"}
        and not shrunk.is_out_of_time
    ):
        earlier = len(arrivals) - 1
        yield "after an earlier request" if earlier == 1 else f"after {earlier} earlier requests"
    if "prompt" in needs and not needs & {"shared", "together"}:
        yield f"with certain prompts, such as one of {arrivals[-1].case}"


def _larger_batches_fail(size: int, tally: Tally) -> bool:
    """Return whether most of the run's bursts with a larger batch than `size` went wrong too."""
    larger = [(is_wrong, n) for (batch, is_wrong), n in tally.sizes.items() if batch > size]
    return sum(n for is_wrong, n in larger if is_wrong) >= _MOST_OF * sum(n for _, n in larger)


def _what_is_shared(arrivals: list[Arrival]) -> str:
    if len({arrival.key for arrival in arrivals}) == 1:
        return "when the same prompt has been sent before"
    return "when the engine's caches hold a similar prompt"
