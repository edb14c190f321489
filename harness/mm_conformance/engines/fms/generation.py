"""Decodes a left-padded batch greedily with FMS's own `generate`."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from fms.utils import generation

from mm_conformance.engines.fms.loading import decoder_input, embedding_of
from mm_conformance.families.loading import moved
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.greedy import Transcript
from mm_conformance.protocol.query import Query


class _Finished(Exception):
    """Raised by a hook to leave FMS's `generate` once every request has stopped.

    FMS knows only one end token and one length limit, but each request here has its own.
    """


def generate(model: Any, prompter: Prompter, queries: Sequence[Query], top_k: int) -> list[Answer]:
    table = embedding_of(model).weight
    requests = [moved(prompter.encode([query]), table.device, table.dtype) for query in queries]
    prompts = [request["input_ids"][0] for request in requests]
    transcripts = [
        Transcript(query, prompt.tolist(), prompter.end_ids, top_k)
        for query, prompt in zip(queries, prompts, strict=True)
    ]
    padded, padding = generation.pad_input_ids(prompts)

    def prepare(step: int, ids: Any, arguments: Any) -> tuple[Any, Any]:
        if step:
            return decoder_input(model, ids, {}), arguments
        # FMS puts images into the first row only, so each row is embedded alone.
        batch = decoder_input(model, ids, {}).clone()
        for row, request in zip(batch, requests, strict=True):
            own = decoder_input(model, request["input_ids"], request)[0]
            row[-len(own) :] = own
        return batch, arguments

    def record(_: int, logits: Any, tokens: Any, arguments: Any) -> tuple[Any, Any]:
        rows = zip(transcripts, logits.float().cpu().numpy(), tokens, strict=True)
        for transcript, row, token in rows:
            transcript.add(row, int(token))
        if all(transcript.stop for transcript in transcripts):
            raise _Finished
        return tokens, arguments

    with torch.no_grad(), contextlib.suppress(_Finished):
        generation.generate(
            model,
            padded,
            max_seq_len=padded.shape[1],
            max_new_tokens=max(query.max_tokens for query in queries),
            do_sample=False,
            use_cache=True,
            prepare_model_inputs_hook=prepare,
            post_iteration_hook=record,
            extra_kwargs={**padding, "last_n_tokens": 1},
        )
    return [transcript.answer(batched=len(transcripts) > 1) for transcript in transcripts]
