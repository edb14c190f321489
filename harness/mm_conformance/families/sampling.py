"""Passes a query's sampling parameters to transformers' own sampler, and says what that takes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers

from mm_conformance.protocol.engine import Refusal
from mm_conformance.protocol.sampling import SamplerInfo, Sampling

SAMPLER = SamplerInfo(
    lacks=dict.fromkeys(
        ("presence_penalty", "frequency_penalty", "response_format"),
        "transformers' `generate` has no such setting",
    ),
    order=("temperature", "top_k", "top_p", "min_p"),
    least_temperature=0.0,
)


def generation_settings(sampling: Sampling | None) -> dict[str, Any]:
    """Return the fields of a `GenerationConfig` that choose a token from the penalised logits."""
    if not sampling or sampling.is_greedy:
        return {"do_sample": False}
    return {
        "do_sample": True,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,  # The default would be 50.
        "top_p": sampling.top_p,
        "min_p": sampling.min_p or None,
        "num_return_sequences": sampling.n,
    }


def penalties(sampling: Sampling | None, prompt: Any, end_ids: Sequence[int]) -> Iterator[Any]:
    """Yield transformers' processors for the bias, the penalty and `min_tokens`, in its own order.

    `generate` would put them in front of any processor that it is given, which could then not see
    the raw logits. `prompt` has the batch's prompt ids.
    """
    if not sampling:
        return
    if sampling.stop and sampling.min_tokens:
        raise Refusal("transformers' stop strings take no notice of min_tokens")
    if biases := {(int(token),): float(bias) for token, bias in sampling.logit_bias.items()}:
        yield transformers.SequenceBiasLogitsProcessor(biases)
    if sampling.repetition_penalty != 1:
        yield transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)
    if sampling.min_tokens:
        ends = prompt.new_tensor([*end_ids, *sampling.stop_token_ids])
        yield transformers.MinNewTokensLengthLogitsProcessor(
            prompt.shape[1], sampling.min_tokens, ends
        )


def stop_test(sampling: Sampling | None, tokenizer: Any) -> Callable[[Any], list[bool]]:
    """Return transformers' test of whether each answer, a row of ids, has a stop string."""
    if not sampling or not sampling.stop:
        return lambda answers: [False] * len(answers)
    criteria = transformers.StopStringCriteria(tokenizer, list(sampling.stop))
    return lambda answers: list(criteria(answers, None).tolist())


@contextlib.contextmanager
def seeded(sampling: Sampling | None, device: Any) -> Iterator[None]:
    """Give torch the request's seed, if it has one, and afterwards go on with the old numbers."""
    if not sampling or sampling.seed is None:
        yield
        return
    is_cpu = device.type == "cpu"
    with torch.random.fork_rng(
        [] if is_cpu else [device], device_type="cuda" if is_cpu else device.type
    ):
        torch.manual_seed(sampling.seed)
        yield
