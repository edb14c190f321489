"""Mistakes of a port that keeps a default or a layout of another framework or another model."""

import itertools
import math
from dataclasses import replace
from typing import Any

import torch

from benchmarks.verdict.engine import PlantedEngine, wrap
from mm_conformance.engines import Answer, Query, Sampling


def same_padding(engine: PlantedEngine) -> None:
    """Whisper's strided convolution is padded as by XLA's `SAME`, which pads only its end."""
    convolution = engine.encoder_to_change().conv2
    convolution.padding = (0,)
    wrap(convolution, "forward", lambda run, frames: run(torch.nn.functional.pad(frames, (0, 1))))


def patch_kernel_transposed(engine: PlantedEngine) -> None:
    """A converter reverses all axes of the patches' kernel, which swaps its height and width."""
    weight = engine.encoder_to_change().embeddings.patch_embedding.weight
    weight.data = weight.data.mT.contiguous()


def relu_in_decoder(engine: PlantedEngine) -> None:
    """Whisper's decoder is made of stock transformer layers, whose activation is ReLU."""
    for layer in engine.decoder.layers:
        layer.activation_fn.forward = torch.relu


def scaled_by_hidden_size(engine: PlantedEngine) -> None:
    """Attention's scores are divided by the root of the model's width, and not of a head's."""
    for layer in engine.decoder.layers:
        layer.self_attn.scaling = engine.decoder.config.hidden_size**-0.5


def head_tied(engine: PlantedEngine) -> None:
    """The head is tied to the embeddings by default, although the checkpoint has its own."""
    engine.model.get_output_embeddings().weight = engine.model.get_input_embeddings().weight


def zero_temperature_is_unset(engine: PlantedEngine) -> None:
    """A temperature of 0 is taken for a missing one, so a greedy request is sampled at 1."""
    seeds = itertools.count()

    def sampled(query: Query) -> Query:
        return replace(query, sampling=query.sampling or Sampling(seed=next(seeds)))

    engine.change_queries(sampled)


def logprobs_in_bits(engine: PlantedEngine) -> None:
    """The softmax kernel works in base 2, and its logarithms are reported as they are."""

    def misreport(answer: Answer) -> Answer:
        return replace(answer, top_logprobs=answer.top_logprobs / math.log(2))

    wrap(engine, "generate", lambda generate, queries: list(map(misreport, generate(queries))))


def batch_has_one_limit(engine: PlantedEngine) -> None:
    """A batch has a single limit of tokens, as in a static runtime, and takes its smallest."""

    def generate(original: Any, queries: Any) -> Any:
        limit = min((query.max_tokens for query in queries), default=0)
        return original([replace(query, max_tokens=limit) for query in queries])

    wrap(engine, "generate", generate)
