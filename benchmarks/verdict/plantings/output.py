"""Mistakes in choosing tokens, and in reporting them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from benchmarks.verdict.engine import PlantedEngine, wrap
from mm_conformance.engines import Answer


def _change_answers(engine: PlantedEngine, change: Callable[[Answer], Answer | None]) -> None:
    """`change` gives None for an answer that the fault does not touch."""

    def generate(original: Any, queries: Any) -> list[Answer]:
        return [change(a) or replace(a, statistics={"untouched": 1}) for a in original(queries)]

    wrap(engine, "generate", generate)


def end_token_ignored(engine: PlantedEngine) -> None:
    ends = set(engine.prompter.end_ids)
    engine.change_queries(lambda query: replace(query, ignore_eos=True))
    _change_answers(engine, lambda answer: answer if ends & set(answer.tokens[:-1]) else None)


def stops_at(engine: PlantedEngine, text: str) -> None:
    """A wrong id for the end token."""
    (wrong_end,) = engine.prompter.tokenizer.encode(text, add_special_tokens=False)
    engine.prompter.end_ids = (*engine.prompter.end_ids, wrong_end)
    _change_answers(engine, lambda answer: answer if wrong_end in answer.tokens else None)


def ids_sorted_apart(engine: PlantedEngine) -> None:
    """The runners-up are listed by id, and their logprobs by rank."""

    def misreport(answer: Answer) -> Answer:
        ids = answer.top_ids
        return replace(answer, top_ids=np.hstack([ids[:, :1], np.sort(ids[:, 1:], axis=1)]))

    _change_answers(engine, misreport)


def renormalised(engine: PlantedEngine) -> None:
    """The logprobs are those among the listed tokens alone."""

    def misreport(answer: Answer) -> Answer:
        listed = np.logaddexp.reduce(answer.top_logprobs, axis=1, keepdims=True)
        return replace(answer, top_logprobs=answer.top_logprobs - listed)

    _change_answers(engine, misreport)


def one_token_short(engine: PlantedEngine) -> None:
    engine.change_queries(lambda query: replace(query, max_tokens=max(query.max_tokens - 1, 1)))
    _change_answers(engine, lambda answer: answer if answer.stop == "length" else None)


def first_token_lost(engine: PlantedEngine) -> None:
    """As when the prefill's token is not streamed."""

    def cut(answer: Answer) -> Answer | None:
        if len(answer.tokens) < 2:
            return None
        tables = {"top_ids": answer.top_ids[1:], "top_logprobs": answer.top_logprobs[1:]}
        return replace(answer, tokens=answer.tokens[1:], **tables)

    _change_answers(engine, cut)


def logprobs_a_step_late(engine: PlantedEngine) -> None:
    """Each token but the first comes with the logprobs of the step before.

    That happens if a buffer is read before the asynchronous copy into it has ended.
    """

    def misreport(answer: Answer) -> Answer | None:
        if len(answer.tokens) < 2:
            return None
        rows = [0, *range(len(answer.tokens) - 1)]
        return replace(answer, top_ids=answer.top_ids[rows], top_logprobs=answer.top_logprobs[rows])

    _change_answers(engine, misreport)


def ngrams_banned(engine: PlantedEngine, size: int) -> None:
    """No run of `size` tokens may come twice, as with a `no_repeat_ngram_size` left in a config."""
    seen: list[Any] = []

    def banned(ids: list[int]) -> list[int]:
        runs = (ids[start : start + size] for start in range(len(ids) - size + 1))
        return [run[-1] for run in runs if run[:-1] == ids[1 - size :]]

    def note(_: Any, arguments: Any) -> None:
        (ids,) = arguments
        seen[:] = [ids] if ids.shape[1] > 1 else [*seen, ids]

    def ban(_: Any, __: Any, output: Any) -> None:
        for ids, logits in zip(torch.cat(seen, dim=1), output.logits[:, -1], strict=True):
            logits[banned(ids.tolist())] = float("-inf")

    def if_touched(answer: Answer) -> Answer | None:
        prompt, steps = answer.prompt_ids or (), range(len(answer.tokens))
        return answer if any(banned([*prompt, *answer.tokens[:n]]) for n in steps) else None

    engine.model.get_input_embeddings().register_forward_pre_hook(note)
    engine.model.register_forward_hook(ban)
    _change_answers(engine, if_touched)


def temperature(engine: PlantedEngine, value: float) -> None:
    def sampled(_: Any, __: Any, output: Any) -> None:
        output.logits = output.logits / value

    engine.model.register_forward_hook(sampled)


def repetition_penalty(engine: PlantedEngine, penalty: float) -> None:
    seen: list[Any] = []

    def note(_: Any, arguments: Any) -> None:
        (ids,) = arguments
        seen[:] = [ids] if ids.shape[1] > 1 else [*seen, ids]

    def penalise(_: Any, __: Any, output: Any) -> None:
        ids, last = torch.cat(seen, dim=1), output.logits[:, -1]
        values = last.gather(1, ids)
        last.scatter_(1, ids, torch.where(values > 0, values / penalty, values * penalty))

    engine.model.get_input_embeddings().register_forward_pre_hook(note)
    engine.model.register_forward_hook(penalise)
