"""Says how each kind of server takes sampling parameters, and by which conventions it samples.

docs/sampling.md names the source of each convention.
"""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from mm_conformance.engines.openai.client import Client
from mm_conformance.protocol.sampling import FIELDS, PENALTIES, SamplerInfo, Sampling

# llama.cpp's penalties look back over so many tokens, where its default is 64.
_WHOLE_TEXT = 1 << 20


@dataclass(frozen=True)
class ServerSampler:
    """The sampler of one kind of server."""

    info: SamplerInfo
    names: dict[str, str] = field(default_factory=dict)
    """The server's own name for a parameter, where that is not vLLM's."""
    extra: dict[str, Any] = field(default_factory=dict)
    """Further fields for each request that has `sampling`."""
    no_top_k: int = -1
    """The `top_k` that switches that cut off."""

    def fields(self, sampling: Sampling) -> dict[str, Any]:
        """Return the fields of a request's body. A field whose value is None is to be left out.

        Every number is sent, since a server or the model's generation config has defaults of its
        own.
        """
        given = {name: getattr(sampling, name) for name in FIELDS if name not in self.info.lacks}
        given["top_k"] = sampling.top_k or self.no_top_k
        for name in ("logit_bias", "stop", "stop_token_ids", "min_tokens"):
            given[name] = given.get(name) or None
        if (wanted := given.get("response_format")) and "json_schema" in wanted:
            given["response_format"] = wanted | {
                "json_schema": {"name": "answer"} | wanted["json_schema"]
            }
        return {self.names.get(name, name): value for name, value in given.items()} | self.extra

    def lacking(self, why: str, *names: str) -> "ServerSampler":
        lacks = self.info.lacks | dict.fromkeys(names, why)
        return replace(self, info=replace(self.info, lacks=lacks))


SAMPLERS = {
    "vllm": ServerSampler(SamplerInfo()),
    "llamacpp": ServerSampler(
        SamplerInfo(
            lacks=dict.fromkeys(("min_tokens", "stop_token_ids"), "llama.cpp has no such field"),
            order=("top_k", "top_p", "min_p", "temperature"),
            penalises_prompt=True,
            bans_end=True,
            shows_all_tokens=False,
            least_temperature=0.0,
        ),
        names={"repetition_penalty": "repeat_penalty"},
        extra={
            "samplers": ["penalties", "top_k", "top_p", "min_p", "temperature"],
            "repeat_last_n": _WHOLE_TEXT,
            # A stream would leave out each token that might begin a stop string.
            "stream": False,
        },
        no_top_k=0,
    ),
    "sglang": ServerSampler(
        SamplerInfo(
            lacks={
                **dict.fromkeys(
                    (*PENALTIES, "logit_bias", "min_tokens", "response_format"),
                    "SGLang's logprobs are not known to be taken before it",
                ),
                "seed": "SGLang follows it only in its deterministic mode",
            },
            order=("temperature", "top_p", "top_k", "min_p"),
            speculates=True,
            least_temperature=0.0,
        )
    ),
    "lmdeploy": ServerSampler(
        SamplerInfo(
            lacks={
                **dict.fromkeys(
                    ("presence_penalty", "frequency_penalty", "stop_token_ids"),
                    "LMDeploy ignores it",
                ),
                "stop": "LMDeploy stops only at strings that are one token",
            },
            order=("temperature", "top_k", "top_p", "min_p"),
            bans_end=True,
            shows_all_tokens=False,
            speculates=True,
            least_temperature=0.0,
        ),
        names={"min_tokens": "min_new_tokens"},
        no_top_k=0,
    ),
}
"""The sampler of each kind of server, by the name that `dialects.kind_of` gives it."""
OTHER = ServerSampler(SamplerInfo(shows_all_tokens=False, speculates=True))
"""The sampler of any other server, which is held to vLLM's conventions."""
_METRICS = {"draft": "drafted_tokens", "accepted": "accepted_tokens"}


def sampler_of(kind: str, client: Client) -> ServerSampler:
    """Return the sampler of this kind of server, less what its present settings rule out."""
    sampler = SAMPLERS.get(kind, OTHER)
    if kind == "vllm" and speculation_totals(client):
        sampler = replace(sampler, info=replace(sampler.info, speculates=True))
        return sampler.lacking("vLLM refuses it when it speculates", "min_p", "logit_bias")
    if kind == "llamacpp" and re.search(r'"total_slots":\s*1\b', client.page("props")):
        return sampler.lacking("llama.cpp needs a slot for each answer; raise --parallel", "n")
    return sampler


def speculation_totals(client: Client) -> dict[str, float]:
    """Return the counts of drafted and accepted tokens of vLLM's server, if it speculates."""
    pattern = r"(?m)^vllm:spec_decode_num_(draft|accepted)_tokens_total(?:\{.*\})? ([0-9.e+]+)$"
    totals = Counter[str]()
    for name, value in re.findall(pattern, client.page("metrics")):
        totals[_METRICS[name]] += round(float(value))
    return dict(totals)
