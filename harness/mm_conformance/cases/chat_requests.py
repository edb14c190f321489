"""Converts an OpenAI-style chat request into the fields of a case."""

from collections.abc import Collection
from typing import Any, TypeVar
from urllib.parse import unquote

from mm_conformance.inputs import limits
from mm_conformance.inputs.schemas import suggest
from mm_conformance.media.formats import MediaError
from mm_conformance.protocol.query import with_texts_joined
from mm_conformance.protocol.sampling import FIELDS

T = TypeVar("T")

ROLES = ("system", "developer", "user", "assistant", "tool")
DETAILS = ("name", "tool_calls", "tool_call_id", "reasoning_content")
"""The fields that a chat message may have beside its role and content."""

_PARTS = ("text", "image_url", "video_url", "audio_url", "input_audio")
_READ_FIELDS = {
    *("messages", "max_tokens", "max_completion_tokens", "ignore_eos", "tools", "model"),
    *("chat_template_kwargs", "reasoning_effort", "mm_processor_kwargs", "extra_body"),
    *("add_generation_prompt", "continue_final_message", "custom_id"),
}
# The fields in the next two sets cannot change the prompt, so they are ignored. Any other field
# that has a value and is not read is refused.
_DECODING = {
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "seed", "n", "best_of", "stop"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "length_penalty"),
    *("logit_bias", "min_tokens", "stop_token_ids", "allowed_token_ids", "bad_words"),
    *("use_beam_search", "early_stopping", "do_sample", "repetition_detection", "watermarking"),
    *("response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice"),
    *("guided_grammar", "guided_decoding_backend", "tool_choice", "parallel_tool_calls"),
    *("thinking_token_budget", "prediction"),
}
_BOOKKEEPING = {
    *("stream", "stream_options", "stream_interval", "logprobs", "top_logprobs", "echo"),
    *("prompt_logprobs", "logprob_token_ids", "include_reasoning", "include_stop_str_in_output"),
    *("skip_special_tokens", "spaces_between_special_tokens", "return_token_ids"),
    *("return_tokens_as_token_ids", "return_token_offsets", "return_prompt_text"),
    *("user", "metadata", "store", "service_tier", "priority", "safety_identifier", "timeout"),
    *("id", "request_id", "session_id", "trace_id", "timestamp", "created", "created_at"),
    *("cache_salt", "prompt_cache_key", "prompt_cache_retention", "keep_alive"),
}
_BOOKKEEPING_OF_A_TURN = {"id", "annotations", "cache_control", "uuid"}
_REMEDIES = {
    "images": "Give each as a part of `content` with the type image_url",
    "system": "Give it as the first of `messages`, with the role system",
    "functions": "Give them as `tools`",
    "function_call": "Give it among `tool_calls`, or as `tool_choice`",
}
_ONLY_IN_A_BODY = {*_READ_FIELDS, *_REMEDIES, "chat_template", "documents"} - {"custom_id", "model"}
_KINDS = {
    dict: "an object",
    list: "a list",
    str: "a text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
}


def case_fields_from_request(
    line: dict[str, Any], *, as_sent: bool = False
) -> tuple[dict[str, Any], set[str]]:
    """Convert the chat request on one line of a JSONL file into the fields of a case.

    The line is the request itself, or an entry of a batch file with the request under `body`. A
    `max_tokens` above the harness's limit is lowered to that limit, and is listed with the ignored
    fields. With `as_sent`, the request's sampling parameters are kept as the case's `sampling`.

    Return the case's fields, which include the request's `model`, and the names of the request's
    fields that are ignored, such as `temperature`. A bad request raises a `MediaError` that names
    the faulty field, and never quotes the content of a message.
    """
    if "body" in line:
        if not str(line.get("url") or "chat/completions").rstrip("/").endswith("chat/completions"):
            raise MediaError(f"url: {line['url']!r:.60} is not /v1/chat/completions. Remove it.")
        for name, value in line.items():
            if name in _ONLY_IN_A_BODY and value is not None:
                raise MediaError(
                    f"{name}: this field stands beside `body`, where it is not read. Move it into "
                    "`body`."
                )
        line = {"model": line.get("model")} | _expect(line["body"], dict, "body")
    body = line | _expect(line.get("extra_body") or {}, dict, "extra_body")
    body = {name: value for name, value in body.items() if value is not None}
    if "messages" not in body:
        raise MediaError("messages: it is missing. Write a chat request on each line.")
    left_out = _left_out(body, "", _READ_FIELDS, _DECODING | _BOOKKEEPING)
    sampling = {name: body[name] for name in FIELDS if as_sent and name in body}
    left_out -= sampling.keys()
    turns = enumerate(_expect(body["messages"], list, "messages"))
    case = {"messages": [_turn(turn, f"messages[{n}]", left_out) for n, turn in turns]}
    as_they_are = "ignore_eos", "tools", "add_generation_prompt", "continue_final_message"
    case |= {name: body[name] for name in as_they_are if name in body}
    switches = _expect(body.get("chat_template_kwargs", {}), dict, "chat_template_kwargs")
    if "reasoning_effort" in body:
        switches = {"reasoning_effort": body["reasoning_effort"], **switches}
    optional = {
        "chat_template_kwargs": switches,
        "sampling": sampling,
        "processor_options": body.get("mm_processor_kwargs"),
        "model": _expect(body.get("model", ""), str, "model"),
    }
    for name in (name for name in ("max_tokens", "max_completion_tokens") if name in body):
        if _expect(body[name], int, name) < 1:
            raise MediaError(f"{name}: {body[name]} is too few. Give 1 or more.")
        optional["max_tokens"] = min(body[name], limits.ANSWER_TOKENS)
        left_out |= (
            {f"{name} above {limits.ANSWER_TOKENS}"} if body[name] > limits.ANSWER_TOKENS else set()
        )
    return case | {name: value for name, value in optional.items() if value}, left_out


def _left_out(
    fields: dict[str, Any], place: str, taken: Collection[str], harmless: Collection[str]
) -> set[str]:
    """Return the names in `fields` that are `harmless`, which means safe to ignore.

    Raise `MediaError` for a field that has a value and is neither `taken` (read by the caller) nor
    harmless, since that field could change the prompt. `place` precedes its name in the error.
    """
    for name, value in fields.items():
        is_empty = value in (None, "", [], {}) or (name, value) == ("add_special_tokens", False)
        if name in taken or name in harmless or is_empty:
            continue
        remedy = _REMEDIES.get(name, "Remove it, or move it into `metadata`")
        raise MediaError(
            f"{place}{name:.60}: this field could change the prompt, and is not read. {remedy}."
        )
    return {name for name in fields if name in harmless}


def _turn(turn: Any, place: str, left_out: set[str]) -> dict[str, Any]:
    """Convert one OpenAI-style chat message to a message as a case file has it.

    The names of its ignored fields are added to `left_out`. `place` names the message in the
    `MediaError` that a bad message raises.
    """
    turn = {name: value for name, value in _expect(turn, dict, place).items() if value is not None}
    if (role := _expect(turn.get("role"), str, f"{place}.role")) not in ROLES:
        raise MediaError(f"{place}.role: it is unknown. {suggest(role, ROLES)}")
    if "reasoning" in turn:
        turn.setdefault("reasoning_content", turn.pop("reasoning"))
    left_out |= _left_out(turn, f"{place}.", ("role", "content", *DETAILS), _BOOKKEEPING_OF_A_TURN)
    content = turn.get("content", "" if role == "assistant" else None)
    if not isinstance(content, str):
        parts = enumerate(_expect(content, list, f"{place}.content"))
        each = (_part(part, f"{place}.content[{n}]", left_out) for n, part in parts)
        content = with_texts_joined(each, "\n") or ""
    details = {name: turn[name] for name in DETAILS if turn.get(name)}
    return {"role": role, "content": content, **details}


def _part(part: Any, place: str, left_out: set[str]) -> Any:
    """Convert one part of an OpenAI-style message to a string, or for media to `{"asset": ...}`.

    The names of the part's ignored fields are added to `left_out`. `place` names the part in the
    `MediaError` that a bad part raises.
    """
    if isinstance(part, str):
        return part
    if (
        kind := _expect(_expect(part, dict, place).get("type"), str, f"{place}.type")
    ) not in _PARTS:
        raise MediaError(f"{place}.type: it is unknown. {suggest(kind, _PARTS)}")
    left_out |= _left_out(part, f"{place}.", ("type", kind), _BOOKKEEPING_OF_A_TURN)
    value, place = part.get(kind), f"{place}.{kind}"
    if kind == "text":
        return _expect(value, str, place)
    if kind == "input_audio":
        data = _expect(_expect(value, dict, place).get("data"), str, f"{place}.data")
        _left_out(_expect(value, dict, place), f"{place}.", ("data", "format"), ())
        return {"asset": {"url": f"data:audio/*;base64,{data}", "track": "audio"}}
    if isinstance(value, dict):
        _left_out(value, f"{place}.", ("url", "detail"), ())
        # vLLM's server ignores `detail` too.
        left_out |= {"detail"} if value.get("detail") not in (None, "auto") else set()
        value, place = value.get("url"), f"{place}.url"
    if not (name := _expect(value, str, place)):
        raise MediaError(f"{place}: it is empty. Give a path, a URL or a data: URI.")
    if name.lower().startswith("file:///"):
        name = unquote(name[len("file://") :])
    return {"asset": {"path": name, "track": "audio"} if kind == "audio_url" else name}


def _expect(value: Any, kind: type[T], place: str) -> T:
    """Return `value` if its type is exactly `kind`, or raise a `MediaError` that names `place`."""
    if type(value) is not kind:
        found = "it is missing" if value is None else f"it is {_KINDS[type(value)]}"
        raise MediaError(f"{place}: {found}. Give {_KINDS[kind]}.")
    return value
