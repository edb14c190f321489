"""Lists the ways in which each kind of server departs from OpenAI's API.

How each kind samples is in `samplers.py`.
"""

from dataclasses import dataclass, field
from typing import Any

MOST_LOGPROBS = 20
"""The most logprobs for a step that OpenAI's API gives."""


@dataclass(frozen=True)
class Dialect:
    """What one kind of server needs in a request, and what it cannot be asked."""

    chat_fields: dict[str, Any] = field(default_factory=dict)
    """The fields to add to a chat request. A value of None removes the field."""
    most_logprobs: int = MOST_LOGPROBS
    has_raw_logprobs: bool = True
    """Whether a completion of a raw prompt can be asked for logprobs."""
    has_ids_without_logprobs: bool = False
    """Whether the server tells its token ids even if no logprobs are asked for."""
    takes_cache_salt: bool = False
    why_no_ignore_eos: str = ""
    """Why a request with `ignore_eos` is refused, or an empty string if it is sent."""
    why_no_sampling: str = ""
    """Why a request with `sampling` is refused unless the `sampler` option is given, or an empty
    string if it is sent."""


DIALECTS = {
    "vllm": Dialect(
        # With this, vLLM still shows the tools to the model, but needs no parser for tool calls.
        chat_fields={"tool_choice": "none"},
        has_ids_without_logprobs=True,
        takes_cache_salt=True,
    ),
    "llamacpp": Dialect(),
    "sglang": Dialect(
        # SGLang gives token ids only when it does not stream.
        chat_fields={"stream": False, "return_meta_info": True},
        takes_cache_salt=True,
        why_no_sampling="SGLang takes its logprobs after the temperature. Start it with "
        "SGLANG_RETURN_ORIGINAL_LOGPROB=1, and pass --engine-option sampler=sglang",
    ),
    "lmdeploy": Dialect(
        # LMDeploy's TurboMind engine decodes greedily only with this cut.
        chat_fields={"top_k": 1},
        has_raw_logprobs=False,  # It breaks off if it is asked for them.
        why_no_sampling="LMDeploy's TurboMind engine takes its logprobs after the temperature. "
        "Start it with --backend pytorch --logprobs-mode raw_logprobs, and pass --engine-option "
        "sampler=lmdeploy",
    ),
    "tgi": Dialect(
        # TGI adds 2 to a presence penalty, and applies the sum as a repetition penalty.
        chat_fields={"presence_penalty": None},
        most_logprobs=5,  # It refuses more, unless it was started with --max-top-n-tokens.
        why_no_ignore_eos="text-generation-inference has no `ignore_eos`. Leave such cases out "
        "with --exclude",
        why_no_sampling="text-generation-inference takes its logprobs after the temperature, so "
        "its sampler cannot be judged. Leave such cases out with --exclude",
    ),
}
"""The dialect of each kind of server. Any other kind has the plain `Dialect()`."""


def kind_of(model: str, owner: str) -> str:
    """Return the kind of server that lists `model` with this `owned_by` value.

    Most servers put their own name there, such as `vllm`. text-generation-inference repeats the
    model's id instead.
    """
    return "tgi" if owner == model and owner not in DIALECTS else owner
