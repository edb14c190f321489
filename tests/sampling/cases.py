"""Writes one short case for each sampling parameter. Even a model of two layers meets them all."""

import json

_SCHEMA = {"name": "answer", "schema": {"enum": ["yes", "no"]}}
_COMMON_TOKENS = list(range(256, 1256))
SAMPLINGS = {
    "cuts": {"temperature": 0.6, "top_k": 6, "top_p": 0.7},
    "min_p": {"temperature": 0.6, "min_p": 0.2},
    "repetition": {"temperature": 0, "repetition_penalty": 1.5},
    "frequency": {"temperature": 0, "presence_penalty": 1, "frequency_penalty": 0.5},
    "logit_bias": {"temperature": 0, "logit_bias": {"2000": 100}},
    "stop": {"stop": ["e", "n", " (", "I I"]},
    "stop-tokens": {"stop_token_ids": _COMMON_TOKENS, "min_tokens": 6},
    "seed-and-n": {"top_k": 20, "seed": 7, "n": 2},
    "json": {"response_format": {"type": "json_schema", "json_schema": _SCHEMA}},
}


def each_parameter(folder):
    """Write the cases into a new folder within `folder`, and return the arguments that run them."""
    (folder := folder / "parameters").mkdir()
    prompts = ["Tell a story.", "The cat sat on the mat. The cat sat on the", "Is ice cold?"]
    for name, sampling in SAMPLINGS.items():
        case = {"prompt": prompts, "max_tokens": 24, "sampling": sampling}
        (folder / f"{name}.json").write_text(json.dumps(case | {"skip_if_unsupported": True}))
    return [str(folder), "--accept=few-draws"]
