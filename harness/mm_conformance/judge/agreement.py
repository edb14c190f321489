"""The checks that hand-written scripts use, and an engine against itself."""

from collections.abc import Iterator

import numpy as np

from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.reference import KEPT_IDS
from mm_conformance.recording.masking import unmasked
from mm_conformance.recording.scores import BEST, CHOSEN, END, Scores
from mm_conformance.results.checks import Flaw


def first_other_token(answer: Answer, scores: Scores) -> int | None:
    """Up to here, the reference's own greedy answer is the target's."""
    table = scores.reference[: len(answer.tokens)]
    differs = ~(table[:, CHOSEN] >= table[:, BEST.start])
    return int(np.argmax(differs)) if differs.any() else None


def token_flaws(answer: Answer, scores: Scores, stopped_unseen: bool) -> Iterator[Flaw]:
    if (step := _parting_step(answer, scores, stopped_unseen)) is not None:
        if step == len(answer.tokens):
            yield Flaw("stop", f"it stops after {step} tokens, where the reference goes on", step)
        else:
            yield Flaw("choice", f"at step {step} the reference chooses another token", step)


def text_flaws(answer: Answer, scores: Scores, stopped_unseen: bool) -> Iterator[Flaw]:
    theirs = unmasked(scores.reference_text, scores.exact_reference_text)
    if theirs != unmasked(scores.text, scores.exact_text):
        yield from token_flaws(answer, scores, stopped_unseen)


def top_k_flaws(answer: Answer, scores: Scores, stopped_unseen: bool, k: int) -> Iterator[Flaw]:
    """As vLLM's `check_logprobs_close`: where they first differ, each is in the other's top k."""
    if (step := _parting_step(answer, scores, stopped_unseen)) is None:
        return
    has_ended = step == len(answer.tokens)
    if scores.ranks[step] >= min(k, KEPT_IDS):
        kind, what = ("stop", "the end token") if has_ended else ("choice", "its token")
        yield Flaw(kind, f"at step {step} {what} is not in the reference's top {k}", step)
    elif (
        answer.top_k and not has_ended and scores.ids[step, BEST.start] not in _top(answer, step, k)
    ):
        yield Flaw("choice", f"at step {step} the reference's token is not in its top {k}", step)


def self_flaws(answer: Answer, raw: Answer, k: int, bound: float) -> Iterator[Flaw]:
    """Embeddings against raw media. With no twin, `bound` stands in for the noise floor."""
    if answer.prompt_ids != raw.prompt_ids:
        yield Flaw("prompt", "the prompt differs from the one for the raw media", 0)
    for step, (ours, theirs) in enumerate(zip(answer.tokens, raw.tokens, strict=False)):
        if answer.top_k and raw.top_k:
            _, left, right = np.intersect1d(
                answer.top_ids[step], raw.top_ids[step], return_indices=True
            )
            difference = answer.top_logprobs[step, left] - raw.top_logprobs[step, right]
            if not len(difference) or not np.sqrt(np.mean(difference**2)) <= bound:
                text = (
                    f"at step {step} the logprobs are over {bound:g} from those for the raw media"
                )
                yield Flaw("step", text, step)
                return
        if ours != theirs:
            if ours not in _top(raw, step, k) or theirs not in _top(answer, step, k):
                text = f"at step {step} the answer leaves the top {k} of that for the raw media"
                yield Flaw("choice", text, step)
            return
    if len(answer.tokens) != len(raw.tokens):
        yield Flaw("stop", "the answer ends elsewhere than that for the raw media")


def _parting_step(answer: Answer, scores: Scores, stopped_unseen: bool) -> int | None:
    """Stopping without an end token is one more choice."""
    step, after = first_other_token(answer, scores), scores.reference[-1]
    goes_on = stopped_unseen and not after[END] >= after[BEST.start]
    return len(answer.tokens) if step is None and goes_on else step


def _top(answer: Answer, step: int, k: int) -> list[int]:
    if not answer.top_k:
        return [answer.tokens[step]]
    order = np.argsort(-answer.top_logprobs[step], kind="stable")
    return list(answer.top_ids[step, order[:k]])
