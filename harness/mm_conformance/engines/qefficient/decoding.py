"""Decodes with chunked prefill and continuous batching, in the same way at every QEfficient stage.

QEfficient's own runners cannot be used, since they return tokens but no logits.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mm_conformance.engines.qefficient.program import Program
from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.greedy import Transcript

_PADDING = -1


@dataclass(frozen=True)
class DecodingRequest:
    """One query's encoded inputs, and the transcript that collects its answer."""

    prompt: list[int]
    transcript: Transcript
    images: dict[str, Array]
    cross_attention_mask: Array | None = None


def decode(program: Program, requests: Sequence[DecodingRequest]) -> None:
    """Decode all requests greedily, writing each answer into the request's transcript.

    A request that finishes gives its slot in the batch to the next waiting request.
    """
    waiting = list(requests)
    slots: list[DecodingRequest | None] = [None] * (program.shapes.slots or 1)
    while waiting or any(slots):
        for slot in range(len(slots)):
            while waiting and slots[slot] is None:
                request = waiting.pop(0)
                request.transcript.add(_prefill(program, request, slot))
                slots[slot] = None if request.transcript.stop else request
        if any(slots):
            _step(program, slots)
            slots = [each if each and not each.transcript.stop else None for each in slots]


def _prefill(program: Program, request: DecodingRequest, slot: int) -> Array:
    """Feed the prompt in chunks into one slot's KV cache, and return the first token's logits."""
    shapes, length = program.shapes, len(request.prompt)
    padding = -length % shapes.prompt_len
    # With slots, padding is written to an index that only the card knows to skip.
    if shapes.slots and program.device == "cpu":
        padding = 0
    ids = np.pad([request.prompt], ((0, 0), (0, padding)))
    positions = np.pad([np.arange(length)], ((0, 0), (0, padding)), constant_values=_PADDING)
    along_prompt = {"input_ids": ids, "position_ids": positions}
    if (mask := request.cross_attention_mask) is not None:
        along_prompt["cross_attention_mask"] = np.pad(mask, ((0, 0), (0, padding), (0, 0), (0, 0)))
    values = {
        **_encoded(program, request.images),
        "batch_index": np.array([[slot]]),
        "image_idx": np.array([[0]]),
        "num_logits_to_keep": np.zeros((1, 1), np.int64),
    }
    for start in range(0, length, shapes.prompt_len):
        chunk = {name: v[:, start : start + shapes.prompt_len] for name, v in along_prompt.items()}
        outputs = program.decoder.run(values | chunk)
        values["image_idx"] = outputs.get("image_idx_output", values["image_idx"])
    return np.asarray(outputs["logits"][0, -1])


def _encoded(program: Program, images: dict[str, Array]) -> dict[str, Array]:
    """Run the vision encoder on the processor's `images` arrays, and return its outputs by name.

    They serve as inputs for the decoder. Return `images` unchanged if the program has no separate
    encoder.
    """
    if program.encoder is None:
        return images
    outputs = program.encoder.run(images)
    if (embeds := outputs.get("vision_embeds")) is not None:
        outputs["vision_embeds"] = embeds.reshape(1, -1, embeds.shape[-1])
    return outputs


def _step(program: Program, slots: Sequence[DecodingRequest | None]) -> None:
    """Run the decoder once, and add a token to the transcript of each request in a slot.

    `slots` holds the request in each row of the batch, or None for a free row.
    """
    width = program.shapes.drafts + 1
    ids = np.zeros((len(slots), width), np.int64)
    positions = np.tile(np.arange(width), (len(slots), 1))
    values = {
        "batch_index": np.arange(len(slots))[:, None],
        "num_logits_to_keep": np.zeros((width, 1), np.int64),
    }
    rows = {}
    for slot, request in enumerate(slots):
        if request is None:
            continue
        known = request.prompt + request.transcript.tokens
        # With speculation, the input is some accepted tokens, the latest token, and wrong drafts.
        # The latest token's place moves from step to step, so that every row of logits is judged.
        rows[slot] = row = len(request.transcript.tokens) % width
        ids[slot, : row + 1] = known[-row - 1 :]
        positions[slot] += len(known) - 1 - row
        if request.cross_attention_mask is not None:
            values["cross_attention_mask"] = request.cross_attention_mask[:, -1:]
    logits = program.decoder.run(values | {"input_ids": ids, "position_ids": positions})["logits"]
    for slot, request in enumerate(slots):
        if request:
            request.transcript.add(logits[slot, rows[slot]])
