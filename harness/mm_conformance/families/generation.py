"""A real `generate` call, with its raw logits and nothing from the model's generation config."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from mm_conformance.families.loading import forget_positions, moved
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.engine import Answer, Refusal
from mm_conformance.protocol.greedy import Transcript
from mm_conformance.protocol.query import Query


def generate(model: Any, prompter: Prompter, queries: Sequence[Query], top_k: int) -> list[Answer]:
    answers: dict[int, Answer] = {}
    shapes = [_batch_shape(query) for query in queries]
    for shape in dict.fromkeys(shapes):
        rows = [row for row, other in enumerate(shapes) if other == shape]
        batch = _generate_batch(model, prompter, [queries[row] for row in rows], top_k)
        answers.update(zip(rows, batch, strict=True))
    return [answers[row] for row in range(len(queries))]


def _batch_shape(query: Query) -> object:
    """Processors cannot batch requests that differ in this."""
    kinds = {(item.modality, item.embeddings is None) for item in query.media}
    frames = tuple(len(clip.data) for clip in query.media_of("video"))
    return frozenset(kinds), frames, query.template, query.answer_start


def _generate_batch(
    model: Any, prompter: Prompter, queries: Sequence[Query], top_k: int
) -> list[Answer]:
    embedding = model.get_input_embeddings().weight
    inputs = moved(prompter.encode(queries), embedding.device, embedding.dtype)
    ids = inputs["decoder_input_ids" if prompter.is_encoder_decoder else "input_ids"]
    mask = inputs.get("attention_mask", torch.ones_like(ids)).bool()
    transcripts = [
        Transcript(query, row[kept].tolist(), prompter.end_ids, top_k)
        for query, row, kept in zip(queries, ids, mask, strict=True)
    ]
    latest: list[Any] = []

    def keep_logits(_: Any, logits: Any) -> Any:
        latest[:] = logits.float().cpu().numpy()
        return logits

    def have_stopped(sequences: Any, *_: Any, **__: Any) -> Any:
        for transcript, logits, token in zip(transcripts, latest, sequences[:, -1], strict=True):
            transcript.add(logits, int(token))
        return torch.tensor([bool(each.stop) for each in transcripts], device=sequences.device)

    model.generation_config = transformers.GenerationConfig(
        do_sample=False,
        max_new_tokens=max(query.max_tokens for query in queries),
        pad_token_id=prompter.tokenizer.pad_token_id,
        decoder_start_token_id=int(ids[0, 0]) if prompter.is_encoder_decoder else None,
    )
    forget_positions(model)
    # Whisper's own `generate` rewrites the prompt and suppresses tokens.
    owner = transformers.GenerationMixin if prompter.is_encoder_decoder else type(model)
    with torch.no_grad(), _embeddings_in_place(model, prompter, queries, inputs):
        owner.generate(
            model,
            **inputs,
            generation_config=model.generation_config,
            logits_processor=transformers.LogitsProcessorList([keep_logits]),
            stopping_criteria=transformers.StoppingCriteriaList([have_stopped]),
        )
    return [transcript.answer() for transcript in transcripts]


@contextlib.contextmanager
def _embeddings_in_place(
    model: Any, prompter: Prompter, queries: Sequence[Query], inputs: dict[str, Any]
) -> Iterator[None]:
    """Takes the pixels out of `inputs`, and writes embeddings over the placeholders."""
    media = [item for query in queries for item in query.media]
    given = [item.embeddings["embeds"] for item in media if item.embeddings]
    if not given:
        yield
        return
    if len(given) < len(media):
        raise Refusal("transformers cannot take embeddings and pixels in one request")
    for name in [name for name in inputs if name.startswith("pixel_")]:
        del inputs[name]
    ids = inputs["input_ids"]
    slots = torch.isin(ids, ids.new_tensor(list(prompter.placeholder_ids.values())))
    values = torch.from_numpy(np.concatenate(given))

    def fill(_: Any, arguments: Any, output: Any) -> None:
        if arguments[0].shape == ids.shape:
            output[slots] = values.to(output)

    with model.get_input_embeddings().register_forward_hook(fill):
        yield
