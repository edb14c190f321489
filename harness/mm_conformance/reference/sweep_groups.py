"""Decides which forward passes fit in memory together, to share one reading of the weights."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.codec import digest
from mm_conformance.protocol.engine import Refusal
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import Job, UnfitError
from mm_conformance.reference import forward


def sweep_groups(
    jobs: Sequence[Job], most_bytes: float, prompter: Prompter, vocabulary_size: int
) -> Iterator[list[Job]]:
    """Yield the jobs in order, in groups whose passes are estimated to need under `most_bytes`.

    A job that is too large by itself gets a group of its own.
    """
    waiting = deque(jobs)
    while waiting:
        together, room, encoded = list[Job](), most_bytes, set[str]()
        while waiting:
            room -= _bytes_of_a_pass(waiting[0], encoded, prompter, vocabulary_size)
            if room <= 0 and together:
                break
            together.append(waiting.popleft())
        yield together


def _bytes_of_a_pass(job: Job, encoded: set[str], prompter: Prompter, vocabulary_size: int) -> int:
    """Estimate the bytes that a pass holds while it waits for its turn in a sweep.

    That is mostly a few rows of the widest layer for each token. `encoded` holds the keys of the
    media that earlier passes encode, which costs nothing again. This job's key is added to that
    set. Return 0 if the job's query cannot be encoded.
    """
    try:
        inputs = prompter.encode([job.query])
    except (Refusal, UnfitError, ValueError):  # The pass itself raises this error again.
        return 0
    config, rows = prompter.text_config, len(job.tokens) + 1
    tokens = inputs[forward.prompt_key(inputs)].shape[1] + rows
    widest = max(getattr(config, "intermediate_size", 0) or 0, 4 * config.hidden_size)
    if config.model_type == "llama4_text":  # It gives every expert a row for every token.
        widest = max(widest, config.num_local_experts * config.intermediate_size)
    tensors = [value for value in inputs.values() if torch.is_tensor(value)]
    held = sum(each.nbytes for each in tensors) + 8 * rows * vocabulary_size
    if (media := _media_key(job)) not in encoded:
        encoded.add(media)
        held += 20 * sum(each.nbytes for each in tensors if each.is_floating_point())
    return int(20 * tokens * widest + held)


def _media_key(job: Job) -> str:
    """Return a digest of the job's media and of the settings that can affect its encoding, such as
    the precision and the processor's options. The text and the answer play no part."""
    query = job.query
    media = Query(
        (),
        query.media,
        processor_options=query.processor_options,
        tiles=query.tiles,
        lora=query.lora,
    )
    return digest(replace(job, tokens=(), query=media, routing=None, flips=None))
