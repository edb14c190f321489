"""Passes a query's sampling parameters to vLLM's own sampler, and says what that sampler takes."""

from typing import Any

import vllm

from mm_conformance.protocol.query import Query
from mm_conformance.protocol.sampling import FIELDS, GREEDY, SamplerInfo, Sampling

_NOT_WITH_SPECULATION = dict.fromkeys(("min_p", "logit_bias"), "vLLM refuses it when it speculates")


def sampler_of(*, speculates: bool) -> SamplerInfo:
    """Return the conventions of vLLM's sampler, which are the defaults of `SamplerInfo`."""
    return SamplerInfo(_NOT_WITH_SPECULATION if speculates else {}, speculates=speculates)


def parameters_for(query: Query, top_k: int) -> Any:
    """Return vLLM's `SamplingParams` for the query, with `top_k` logprobs if it asks for any."""
    common = {
        "max_tokens": query.max_tokens,
        "ignore_eos": query.ignore_eos,
        "logprobs": (query.logprobs and top_k) or None,
    }
    sampling = query.sampling or GREEDY
    given = {name: getattr(sampling, name) for name in FIELDS if name != "response_format"}
    given["logit_bias"] = {int(n): bias for n, bias in sampling.logit_bias.items()} or None
    given |= {"stop": list(sampling.stop), "stop_token_ids": list(sampling.stop_token_ids)}
    return vllm.SamplingParams(
        **(given if query.sampling else {"temperature": 0}), **common, **_format(sampling)
    )


def _format(sampling: Sampling) -> dict[str, Any]:
    if not sampling.response_format:
        return {}
    is_free = sampling.response_format["type"] == "json_object"
    wanted = {"json_object": True} if is_free else {"json": sampling.json_schema}
    # Releases before 0.11 have the same class under another name.
    if hasattr(vllm.sampling_params, "StructuredOutputsParams"):
        return {"structured_outputs": vllm.sampling_params.StructuredOutputsParams(**wanted)}
    return {"guided_decoding": vllm.sampling_params.GuidedDecodingParams(**wanted)}
