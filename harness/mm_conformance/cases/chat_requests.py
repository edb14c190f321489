"""An OpenAI-style chat request as the fields of a case."""

from typing import Any, TypeVar
from urllib.parse import unquote

from mm_conformance import limits
from mm_conformance.jsonfile import suggest
from mm_conformance.media.formats import MediaError
from mm_conformance.protocol.query import with_texts_joined

T = TypeVar("T")

ROLES = ("system", "developer", "user", "assistant", "tool")
DETAILS = ("name", "tool_calls", "tool_call_id", "reasoning_content")
"""What a turn may have beside its role and content."""

_PARTS = ("text", "image_url", "video_url", "audio_url", "input_audio")
_TAKEN = {
    *("messages", "max_tokens", "max_completion_tokens", "ignore_eos", "tools"),
    *("chat_template_kwargs", "reasoning_effort", "mm_processor_kwargs", "extra_body"),
}
_WITHOUT_EFFECT = {
    *("model", "custom_id", "stream", "stream_options", "logprobs", "top_logprobs"),
    *("user", "metadata", "store", "service_tier"),
}
_KINDS = {dict: "an object", list: "a list", str: "a text", int: "a whole number"}


def as_case(line: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """With the settings that it leaves out. Raises a `MediaError` that names the place."""
    if "body" in line:
        if not str(line.get("url") or "chat/completions").rstrip("/").endswith("chat/completions"):
            raise MediaError(f"url: {line['url']!r:.60} is not /v1/chat/completions. Remove it.")
        line = _expect(line["body"], dict, "body")
    body = line | _expect(line.get("extra_body") or {}, dict, "extra_body")
    body = {name: value for name, value in body.items() if value is not None}
    if "messages" not in body:
        raise MediaError("messages: it is missing. Write a chat request on each line.")
    left_out = body.keys() - _TAKEN - _WITHOUT_EFFECT
    turns = enumerate(_expect(body["messages"], list, "messages"))
    case = {"messages": [_turn(turn, f"messages[{n}]", left_out) for n, turn in turns]}
    case |= {name: body[name] for name in ("ignore_eos", "tools") if name in body}
    switches = _expect(body.get("chat_template_kwargs", {}), dict, "chat_template_kwargs")
    if "reasoning_effort" in body:
        switches = {"reasoning_effort": body["reasoning_effort"], **switches}
    optional = {
        "chat_template_kwargs": switches,
        "processor_options": body.get("mm_processor_kwargs"),
    }
    for name in (name for name in ("max_tokens", "max_completion_tokens") if name in body):
        if _expect(body[name], int, name) < 1:
            raise MediaError(f"{name}: {body[name]} is too few. Give 1 or more.")
        optional["max_tokens"] = min(body[name], limits.ANSWER_TOKENS)
        left_out |= (
            {f"{name} above {limits.ANSWER_TOKENS}"} if body[name] > limits.ANSWER_TOKENS else set()
        )
    return case | {name: value for name, value in optional.items() if value}, left_out


def _turn(turn: Any, place: str, left_out: set[str]) -> dict[str, Any]:
    turn = {name: value for name, value in _expect(turn, dict, place).items() if value is not None}
    if (role := _expect(turn.get("role"), str, f"{place}.role")) not in ROLES:
        raise MediaError(f"{place}.role: {role!r:.60} is unknown. {suggest(role, ROLES)}")
    if "reasoning" in turn:
        turn.setdefault("reasoning_content", turn.pop("reasoning"))
    left_out |= {name for name in turn.keys() - {"role", "content", *DETAILS} if turn[name]}
    content = turn.get("content", "" if role == "assistant" else None)
    if not isinstance(content, str):
        parts = enumerate(_expect(content, list, f"{place}.content"))
        each = (_part(part, f"{place}.content[{n}]", left_out) for n, part in parts)
        content = with_texts_joined(each, "\n") or ""
    details = {name: turn[name] for name in DETAILS if turn.get(name)}
    return {"role": role, "content": content, **details}


def _part(part: Any, place: str, left_out: set[str]) -> Any:
    if isinstance(part, str):
        return part
    if (
        kind := _expect(_expect(part, dict, place).get("type"), str, f"{place}.type")
    ) not in _PARTS:
        raise MediaError(f"{place}.type: {kind!r:.60} is unknown. {suggest(kind, _PARTS)}")
    value, place = part.get(kind), f"{place}.{kind}"
    if kind == "text":
        return _expect(value, str, place)
    if kind == "input_audio":
        data = _expect(_expect(value, dict, place).get("data"), str, f"{place}.data")
        return {"asset": {"url": f"data:audio/*;base64,{data}", "track": "audio"}}
    if isinstance(value, dict):
        left_out |= {"detail"} if value.get("detail") not in (None, "auto") else set()
        value, place = value.get("url"), f"{place}.url"
    if not (name := _expect(value, str, place)):
        raise MediaError(f"{place}: it is empty. Give a path, a URL or a data: URI.")
    if name.lower().startswith("file:///"):
        name = unquote(name[len("file://") :])
    return {"asset": {"path": name, "track": "audio"} if kind == "audio_url" else name}


def _expect(value: Any, kind: type[T], place: str) -> T:
    if type(value) is not kind:
        found = "it is missing" if value is None else f"{value!r:.60} does not fit"
        raise MediaError(f"{place}: {found}. Give {_KINDS[kind]}.")
    return value
