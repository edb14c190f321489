"""Decodes with transformers' `generate`, and records the top logprobs of every step.

The model's own generation config is ignored, so that only a query's own `sampling` applies.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers

from mm_conformance.families.loading import forget_positions, moved
from mm_conformance.families.prompting import Prompter
from mm_conformance.families.routers import RoutingLog
from mm_conformance.families.sampling import generation_settings, penalties, seeded, stop_test
from mm_conformance.protocol.engine import Answer, Refusal
from mm_conformance.protocol.greedy import Transcript
from mm_conformance.protocol.query import Query


def generate(
    model: Any,
    prompter: Prompter,
    queries: Sequence[Query],
    top_k: int,
    *,
    tells_routing: bool = True,
    **settings: Any,
) -> list[Answer]:
    """Answer the queries with a transformers model, batching those that fit together.

    An answer has the `top_k` best logprobs of each step. With `tells_routing`, the answer of a
    mixture of experts also lists the experts that its tokens were routed to, if all routers could
    be observed. `settings` are further fields of transformers' `GenerationConfig`, such as the kind
    of KV cache.
    """
    return in_batches(
        prompter,
        queries,
        lambda batch: _decode_with_routing(model, prompter, batch, top_k, tells_routing, settings),
    )


def in_batches(
    prompter: Prompter, queries: Sequence[Query], answer: Callable[[Sequence[Query]], list[Answer]]
) -> list[Answer]:
    """Group the queries into batches that can run together, and call `answer` on each batch.

    Return the answers in the order of `queries`.

    Every query gets its own batch if the longest could reach the length at which RoPE is rescaled.
    """
    answers: dict[int, Answer] = {}
    keys = [_batch_key(query, prompter) for query in queries]
    if len(queries) > 1 and _could_switch_rope(prompter, queries):
        keys = list(range(len(queries)))
    for key in dict.fromkeys(keys):
        rows = [row for row, other in enumerate(keys) if other == key]
        answers.update(zip(rows, answer([queries[row] for row in rows]), strict=True))
    return [answers[row] for row in range(len(queries))]


def _could_switch_rope(prompter: Prompter, queries: Sequence[Query]) -> bool:
    """Return whether a batch of these queries could reach the length at which RoPE is rescaled.

    transformers scales RoPE for a batch's longest row, which would change the other rows' answers.
    """
    if not prompter.rope_scaling:
        return False
    longest = max(prompter.encode([query])["input_ids"].shape[1] for query in queries)
    return bool(longest + max(query.max_tokens for query in queries) > prompter.rope_scaling.switch)


def _batch_key(query: Query, prompter: Prompter) -> object:
    """Return a key that is equal for queries that the processor can put into one batch."""
    kinds = {(item.modality, item.embeddings is None) for item in query.media}
    frames = tuple(len(clip.data) for clip in query.media_of("video"))
    sounds = query.media_of("audio") if prompter.profile.unmasked_sound else ()
    lengths = frozenset(sound.data.shape[1] for sound in sounds)
    settings = repr(query.processor_options), query.tiles, query.lora
    return (
        frozenset(kinds),
        frames,
        lengths,
        query.template,
        query.answer_start,
        settings,
        _sampling_key(query),
    )


def _sampling_key(query: Query) -> object:
    """Return a key that is equal for queries that one sampler of transformers can serve.

    A seed is for a whole batch, so its query runs alone. Older releases penalise a prompt's padding
    too, so only equal prompts share a repetition penalty.
    """
    if not (sampling := query.sampling):
        return None
    if sampling.seed is not None:
        return object()
    prompt = (query.messages, query.for_the_template) if sampling.repetition_penalty != 1 else None
    return sampling.distribution, sampling.n, prompt


def decode(
    model: Any,
    prompter: Prompter,
    queries: Sequence[Query],
    inputs: dict[str, Any],
    top_k: int,
    after_step: Callable[[], None] = lambda: None,
    **settings: Any,
) -> list[Answer]:
    """Decode one batch, on any model that has transformers' `generate` method.

    `inputs` are the encoded queries, and each answer gets the `top_k` best logprobs of each step.
    `after_step` is called after each forward pass. The model's `generation_config` is replaced by
    one with the further `settings`, and is not restored. All queries must have the same `sampling`.
    If that has an `n`, each query gets so many answers in a row.
    """
    (ids, mask), sampling = _prompts(prompter, inputs), queries[0].sampling
    transcripts = [
        Transcript(query, row[kept].tolist(), prompter.end_ids, top_k)
        for query, row, kept in zip(queries, ids, mask, strict=True)
        for _ in range(sampling.n if sampling else 1)
    ]
    latest: list[Any] = []
    has_stop_string, steps = stop_test(sampling, prompter.tokenizer), itertools.count(1)

    def keep_logits(_: Any, logits: Any) -> Any:
        after_step()
        latest[:] = logits.float().cpu().numpy().copy()
        return logits

    def have_stopped(sequences: Any, *_: Any, **__: Any) -> Any:
        answers = sequences[:, -next(steps) :]
        rows = zip(transcripts, latest, answers[:, -1], has_stop_string(answers), strict=True)
        for transcript, logits, token, is_stopped in rows:
            was_running = not transcript.stop
            transcript.add(logits, int(token))
            transcript.stop = "stop" if was_running and is_stopped else transcript.stop
        return torch.tensor([bool(each.stop) for each in transcripts], device=sequences.device)

    model.generation_config = transformers.GenerationConfig(
        **settings,
        **generation_settings(sampling),
        max_new_tokens=max(query.max_tokens for query in queries),
        pad_token_id=prompter.tokenizer.pad_token_id,
        decoder_start_token_id=int(ids[0, 0]) if prompter.is_encoder_decoder else None,
    )
    forget_positions(model)
    # Whisper's own `generate` rewrites the prompt and suppresses tokens.
    is_plain = prompter.transcribes or prompter.profile.plain_generate
    owner = transformers.GenerationMixin if is_plain else type(model)
    processors = [keep_logits, *penalties(sampling, ids, prompter.end_ids)]
    with torch.no_grad(), seeded(sampling, ids.device):
        owner.generate(
            model,
            **inputs,
            generation_config=model.generation_config,
            logits_processor=transformers.LogitsProcessorList(processors),
            stopping_criteria=transformers.StoppingCriteriaList([have_stopped]),
        )
    return [transcript.answer(batched=len(transcripts) > 1) for transcript in transcripts]


def _prompts(prompter: Prompter, inputs: dict[str, Any]) -> tuple[Any, Any]:
    """Return a batch's prompt ids, and a mask that is False where an id is padding."""
    ids = inputs["decoder_input_ids" if prompter.is_encoder_decoder else "input_ids"]
    is_padded = "attention_mask" in inputs and not prompter.is_encoder_decoder
    return ids, (inputs["attention_mask"] if is_padded else torch.ones_like(ids)).bool()


def _decode_with_routing(
    model: Any,
    prompter: Prompter,
    queries: Sequence[Query],
    top_k: int,
    tells_routing: bool,
    settings: dict[str, Any],
) -> list[Answer]:
    """Decode one batch, and return its answers with each step's `top_k` best logprobs.

    With `tells_routing`, the answer of a mixture of experts also lists the experts that its tokens
    were routed to, unless some router could not be observed.
    """
    embedding, log = model.get_input_embeddings().weight, RoutingLog(model)
    inputs = moved(prompter.encode(queries), embedding.device, embedding.dtype)
    watching = log.watching() if tells_routing else contextlib.nullcontext()
    with watching, _embeddings_in_place(model, prompter, queries, inputs):
        answers = decode(model, prompter, queries, inputs, top_k, log.end_step, **settings)
    (ids, mask), choices = _prompts(prompter, inputs), len(answers) // len(queries)
    steps = max(len(answer.tokens) for answer in answers)

    def routed(answer: Answer, rows: Any, kept: Any) -> Answer:
        prompt, rest = np.split(rows, [len(kept)])
        return replace(answer, routing=np.vstack([prompt[kept], rest[: len(answer.tokens) - 1]]))

    if (routing := log.of_batch(len(answers), ids.shape[1] + steps - 1)) is not None:
        answers = list(map(routed, answers, routing, mask.cpu().numpy().repeat(choices, axis=0)))
    return [
        replace(answers[first], others=tuple(answers[first + 1 : first + choices]))
        for first in range(0, len(answers), choices)
    ]


@contextlib.contextmanager
def _embeddings_in_place(
    model: Any, prompter: Prompter, queries: Sequence[Query], inputs: dict[str, Any]
) -> Iterator[None]:
    """Make the model use the queries' precomputed media embeddings, if the queries have any.

    The pixels are deleted from `inputs`. Inside the context, a hook writes the given embeddings
    over those of the placeholder tokens. Raise `Refusal` if only some of the media has embeddings.
    """
    media = [item for query in queries for item in query.media]
    given = [item.embeddings["embeds"] for item in media if item.embeddings]
    if not given:
        yield
        return
    if len(given) < len(media):
        raise Refusal("transformers cannot take embeddings and pixels in one request")
    if queries[0].sampling and queries[0].sampling.n > 1:
        raise Refusal("this adapter cannot give transformers embeddings for an n above 1")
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
