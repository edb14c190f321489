"""Checks that a sampled answer ends where `stop`, `stop_token_ids` and `min_tokens` say."""

from collections.abc import Iterator

from mm_conformance.judge.sampling.words import sampler_flaw
from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.sampling import SamplerInfo, Sampling
from mm_conformance.recording.masking import unmasked
from mm_conformance.recording.scores import Scores
from mm_conformance.results.checks import Flaw

# The most tokens that one step of speculation may add after a stop string.
_LONGEST_DRAFT = 32


def returned_text(answer: Answer) -> str | None:
    """Return the text that the engine gave its user, or None if it has no detokeniser."""
    own = unmasked(answer.text, answer.exact_text)
    return answer.final_text if own is None else own


def has_stop_token(answer: Answer, sampling: Sampling) -> bool:
    return bool(answer.tokens) and answer.tokens[-1] in sampling.stop_token_ids


def stop_string_starts(answer: Answer, scores: Scores, sampling: Sampling) -> list[int]:
    """Return the places at which the text may be cut off for a stop string, or none if it has none.

    The first stop string counts, and so does any other that begins before the first has ended. One
    that ends within the first `min_tokens` tokens does not count.
    """
    text = _spelt(scores)
    early = len("".join(map(scores.piece, answer.tokens[: sampling.min_tokens])))
    # Special tokens have pieces and no text, so an answer's last token is looked at in any case.
    early = min(early, max(0, len(text) - len(scores.piece(answer.tokens[-1])))) if early else 0
    found = _stop_spans(text, sampling, early)
    return sorted(start for start, _ in found if start < min(end for _, end in found))


def has_met_stop(answer: Answer, scores: Scores, sampling: Sampling) -> bool:
    """Return whether the answer has a stop string, or ends in a stop token.

    If a server has left out the last tokens, it is believed that they hold a stop string.
    """
    if answer.is_partial and answer.stop == "stop" and sampling.stop:
        return True
    if has_stop_token(answer, sampling) or stop_string_starts(answer, scores, sampling):
        return True
    # The text lacks special tokens and may lack its first space, both of which an engine may see.
    pieces = list(map(scores.piece, answer.tokens))
    whole, last = "".join(pieces), len("".join(pieces[-1:]))
    return any(stop in whole[-(last + len(stop) - 1) :] for stop in sampling.stop)


def is_whole(answer: Answer, scores: Scores, sampling: Sampling) -> bool:
    """Return whether the answer has ended by itself, and not at its limit or at a stop."""
    is_withheld = answer.final_text == ""  # A tool call leaves no text.
    return answer.stop == "stop" and not is_withheld and not has_met_stop(answer, scores, sampling)


def possible_texts(answer: Answer, scores: Scores, sampling: Sampling) -> list[str]:
    """Return the texts that an engine may make of the answer's tokens, with or without the stop."""
    text = _spelt(scores)
    texts = [text, *(text[:start] for start in stop_string_starts(answer, scores, sampling))]
    if has_stop_token(answer, sampling):
        texts.append(text.removesuffix(scores.piece(answer.tokens[-1]).strip()))
    if not stop_string_starts(answer, scores, sampling) and has_met_stop(answer, scores, sampling):
        whole = "".join(map(scores.piece, answer.tokens))
        texts += (whole[: whole.rfind(stop)] for stop in sampling.stop if stop in whole)
    return texts


def stop_flaws(
    answer: Answer, scores: Scores, sampling: Sampling, sampler: SamplerInfo
) -> Iterator[Flaw]:
    """Yield a flaw if the answer passes its stop, keeps it in its text, or ends too early."""
    count = len(answer.tokens)
    for step, token in enumerate(answer.tokens[:-1]):
        if token in sampling.stop_token_ids:
            text = f"the answer goes on after the token {token} at step {step}, which is one of"
            yield sampler_flaw("stop-token-passed", f"{text} stop_token_ids", step)
            break
    own = returned_text(answer)
    keeps_stop = bool(own and not sampling.min_tokens and any(s in own for s in sampling.stop))
    if (met := _first_stop_step(answer, scores, sampling)) is not None and met < count - 1:
        is_cut_right = own is not None and not keeps_stop and answer.stop == "stop"
        if not (sampler.speculates and is_cut_right and count - met <= _LONGEST_DRAFT):
            text = f"the answer goes on after a `stop` string, which is complete at step {met}"
            yield sampler_flaw("stop-string-passed", text, met)
    if keeps_stop:
        yield sampler_flaw("stop-string-kept", "the answer's text includes its `stop` string")
    is_short = count + (not sampler.shows_all_tokens) < sampling.min_tokens
    if answer.stop == "stop" and is_short and not answer.is_partial:
        text = f"the answer ends after {count} tokens, although min_tokens is {sampling.min_tokens}"
        yield sampler_flaw("too-short", text, max(count - 1, 0))


def _first_stop_step(answer: Answer, scores: Scores, sampling: Sampling) -> int | None:
    """Return a step by which a stop string is surely complete, or None if the text has none.

    The step is counted back from the answer's end. A token's piece is never shorter than what the
    token adds to the text, so the step may be too late, but never too early.
    """
    text = _spelt(scores)
    early = len("".join(map(scores.piece, answer.tokens[: sampling.min_tokens])))
    if not (ends := [end for _, end in _stop_spans(text, sampling, early)]):
        return None
    step, after = len(answer.tokens) - 1, len(text) - min(ends)
    while step > 0 and after >= max(len(piece := scores.piece(answer.tokens[step])), 1):
        step, after = step - 1, after - len(piece)
    return step


def _stop_spans(text: str, sampling: Sampling, early: int) -> list[tuple[int, int]]:
    """Return the start and end of each stop string's first match that ends past `early`."""
    starts = ((text.find(stop, max(0, early - len(stop) + 1)), stop) for stop in sampling.stop)
    return [(start, start + len(stop)) for start, stop in starts if start >= 0]


def _spelt(scores: Scores) -> str:
    return unmasked(scores.text, scores.exact_text) or ""
