"""Compares answers without a noise floor.

These are the comparisons that hand-written scripts use (same tokens, same text, top k), and the
comparison of an engine with itself under `--reference self`.
"""

from collections.abc import Iterator

import numpy as np

from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.reference import KEPT_IDS
from mm_conformance.recording.masking import unmasked
from mm_conformance.recording.scores import BEST, CHOSEN, END, Scores
from mm_conformance.results.checks import Flaw


def first_other_token(answer: Answer, scores: Scores) -> int | None:
    """Return the first step at which the target's token is not the reference's best, or None.

    Before that step, the reference's own greedy answer equals the target's. A token that ties with
    the reference's best counts as the best.
    """
    table = scores.reference[: len(answer.tokens)]
    differs = ~(table[:, CHOSEN] >= table[:, BEST.start])
    return int(np.argmax(differs)) if differs.any() else None


def token_flaws(answer: Answer, scores: Scores, stopped_unseen: bool) -> Iterator[Flaw]:
    """Yield a flaw if the reference would choose another token, or go on where the target stops.

    `stopped_unseen` says that the answer claims to have ended, but shows no end token.
    """
    if (step := _parting_step(answer, scores, stopped_unseen)) is not None:
        if step == len(answer.tokens):
            yield Flaw("stop", f"it stops after {step} tokens, where the reference goes on", step)
        else:
            yield Flaw("choice", f"at step {step} the reference chooses another token", step)


def text_flaws(answer: Answer, scores: Scores, stopped_unseen: bool) -> Iterator[Flaw]:
    """Yield a flaw if the answer differs from the reference's own both in tokens and in text.

    The text is what the tokens spell, not the text that the engine returned. `stopped_unseen` says
    that the answer claims to have ended, but shows no end token.
    """
    theirs = unmasked(scores.reference_text, scores.exact_reference_text)
    if theirs != unmasked(scores.text, scores.exact_text):
        yield from token_flaws(answer, scores, stopped_unseen)


def top_k_flaws(answer: Answer, scores: Scores, stopped_unseen: bool, k: int) -> Iterator[Flaw]:
    """Yield a flaw if, where target and reference first differ, a token misses the other's top k.

    This is the rule of vLLM's `check_logprobs_close`. `stopped_unseen` says that the answer claims
    to have ended without showing an end token, and the end token then counts as its last choice. If
    the target gives no logprobs, only its own token is checked. On the reference's side, `k` is
    capped at 64.
    """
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
    """Yield flaws if an engine's answers to embeddings and to the raw media differ too much.

    `answer` is the answer to embeddings, and `raw` the answer to the raw media. The steps are
    compared up to the first at which the tokens differ, which is a flaw only if a token is not in
    the other answer's top `k`. There is no twin to give a noise floor, so `bound` is the limit on
    each step's logprob error. Another prompt is a flaw too, and so is another length if no token
    differs.
    """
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
                    f"at step {step} the logprobs differ by more than {bound:g} from those for the "
                    "raw media"
                )
                yield Flaw("step", text, step)
                return
        if ours != theirs:
            if ours not in _top(raw, step, k) or theirs not in _top(answer, step, k):
                text = (
                    f"at step {step} the token is not in the top {k} of the answer to the raw media"
                )
                yield Flaw("choice", text, step)
            return
    if len(answer.tokens) != len(raw.tokens):
        yield Flaw("stop", "the answer ends at another step than the answer to the raw media")


def _parting_step(answer: Answer, scores: Scores, stopped_unseen: bool) -> int | None:
    """Return the first step at which the reference would choose otherwise, or None.

    With `stopped_unseen`, the answer has stopped without an end token. That counts as choosing the
    end token at the step after its last.
    """
    step, after = first_other_token(answer, scores), scores.reference[-1]
    goes_on = stopped_unseen and not after[END] >= after[BEST.start]
    return len(answer.tokens) if step is None and goes_on else step


def _top(answer: Answer, step: int, k: int) -> list[int]:
    if not answer.top_k:
        return [answer.tokens[step]]
    order = np.argsort(-answer.top_logprobs[step], kind="stable")
    return list(answer.top_ids[step, order[:k]])
