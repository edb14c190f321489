"""Reads a case file, a line of a JSONL file or a media file, and makes a checked `Case` of it."""

import itertools
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from mm_conformance.cases.assets import AssetFinder
from mm_conformance.cases.chat_requests import DETAILS, case_fields_from_request
from mm_conformance.cases.discovery import CaseFile, check_link
from mm_conformance.cases.lengths import LENGTH_FIELDS, lengths_in, with_length
from mm_conformance.cases.model import Asset, Case, Filler, Request
from mm_conformance.cases.sampling import sampling_in, with_sampling
from mm_conformance.errors import InputError
from mm_conformance.inputs import limits
from mm_conformance.inputs.jsonfile import depth_of, read_json
from mm_conformance.inputs.schemas import checked, published_schema
from mm_conformance.media.formats import MediaError
from mm_conformance.media.images import scaled_size
from mm_conformance.protocol.query import Message

_AXES = ("each_asset", "prompt", "resize_factor", *LENGTH_FIELDS)
"""The fields whose lists multiply: a case gets one request for each combination of values."""
_CHAT_TEMPLATE_FIELDS = (
    *("tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
)
_AREA_KEYS = {"shortest_edge", "longest_edge"}


def read_case(file: CaseFile, finder: AssetFinder) -> Case:
    """Read and check one case with its assets, which are downloaded if need be.

    The assets are decoded only to check them, and the case holds their paths. A mistake raises an
    `InputError` that names the file and the faulty field.
    """
    data, left_out = _fields_of(file)
    entries = data.get("requests", [{}])
    with _reporting_errors_at(file, "processor_options"):
        for holder in (data, *entries):
            _check_processor_options(holder.get("processor_options", {}))
    count = sum(
        math.prod(len(_as_list((data | own).get(name, 1))) for name in _AXES) for own in entries
    )
    _check_count(file, count)
    requests: list[Request] = []
    for number, own in enumerate(entries):
        prefix = f"requests[{number}]." if "requests" in data else ""
        requests += _expand(file, finder, prefix, data, own, len(requests))
    with _reporting_errors_at(file, "sampling"):
        requests = with_sampling(requests)
        if requests[0].sampling and data.get("check", "noise") != "noise":
            raise MediaError(f"it cannot be judged by the check `{data['check']}`. Remove `check`.")
    _check_count(file, len(requests))
    with _reporting_errors_at(file, "resize_factor"):
        _check_sizes(requests, finder)
    shared: tuple[str, ...] = (
        "sequential",
        "processor_options",
        "tiles",
        "check",
        "top_k",
        "tolerance",
    )
    shared += ("skip_if_too_long", "skip_if_unsupported", "model")
    return Case(
        id=file.id,
        file=None if file.bundled else str(file.path),
        requests=tuple(requests),
        tags=tuple(data.get("tags", ())),
        line=file.line.number if file.line else None,
        left_out=tuple(sorted(left_out)),
        **{name: data[name] for name in shared if name in data},
    )


def _check_count(file: CaseFile, requests: int) -> None:
    with _reporting_errors_at(file, "requests"):
        if requests > limits.REQUESTS_PER_CASE:
            raise MediaError(f"over the limit of {limits.REQUESTS_PER_CASE}. Split the case.")


def _fields_of(file: CaseFile) -> tuple[dict[str, Any], set[str]]:
    """Return one case's fields as a JSON case file has them, and the names of any ignored fields.

    A JSON file or a JSONL line is read and checked against the case schema. A media file becomes a
    case that asks the texts of `--prompt` about it. Only a JSONL line has ignored fields, such as
    `temperature`.
    """
    if file.line:
        with _reporting_errors_at(file, ""):
            if file.line.problem:
                raise MediaError(file.line.problem)
            data, left_out = case_fields_from_request(file.line.data, as_sent=file.as_sent)
        model = {"model": data.pop("model")} if "model" in data else {}
        return checked(data, published_schema("case"), file.place, quotes=False) | model, left_out
    check_link(file.path, file.allowed)
    if file.kind == "media":
        return {"prompt": list(file.prompts), "asset": {"path": f"./{file.path.name}"}}, set()
    return checked(read_json(file.path), published_schema("case"), str(file.path)), set()


@contextmanager
def _reporting_errors_at(file: CaseFile, place: str) -> Iterator[None]:
    """Turn a `MediaError` in the block into an `InputError` naming the file and field `place`."""
    try:
        yield
    except MediaError as error:
        raise InputError(": ".join(filter(None, (file.place, place, str(error))))) from None


def _expand(
    file: CaseFile,
    finder: AssetFinder,
    prefix: str,
    case: dict[str, Any],
    own: dict[str, Any],
    position: int,
) -> list[Request]:
    """Expand one entry of `requests` into a request for each combination of its listed values.

    The values that are combined are those of `each_asset`, `prompt`, the exact lengths and
    `resize_factor`. `own` holds the entry's fields, which override those of the `case`. A list of
    `max_tokens` on the case cycles over all of the case's requests, of which `position` come before
    this entry. `prefix` names the entry in error messages.
    """
    fields = case | own
    with _reporting_errors_at(file, prefix + "each_asset"):
        if "each_asset" in fields and fields.keys() & {"asset", "messages"}:
            raise MediaError("it cannot be given with `asset` or `messages`. Remove one of them.")
    assets = [{"asset": each} for each in fields.get("each_asset", ())] or [{}]
    prompts = [{"prompt": each} for each in _as_list(fields.get("prompt", []))] or [{}]
    overrides = {name: own[name] for name in ("processor_options", "tiles") if name in own}
    requests = [
        replace(_conversation(file, finder, prefix, fields | asset | prompt), **overrides)
        for asset, prompt in itertools.product(assets, prompts)
    ]
    with _reporting_errors_at(file, prefix + "prompt_tokens"):
        lengths = lengths_in(fields)
        requests = [with_length(request, length) for request in requests for length in lengths]
    token_limits = itertools.cycle(_as_list(fields.get("max_tokens", Request.max_tokens)))
    token_limits_here = itertools.islice(token_limits, 0 if "max_tokens" in own else position, None)
    return [
        replace(request, resize_factor=float(factor), max_tokens=next(token_limits_here))
        for request in requests
        for factor in _as_list(fields.get("resize_factor", 1))
    ]


def _conversation(
    file: CaseFile, finder: AssetFinder, prefix: str, fields: dict[str, Any]
) -> Request:
    """Build one request from `fields`, which give `messages` or else a prompt and its assets.

    `finder` fetches and checks the assets, and `prefix` precedes a field's name in error messages.
    The caller sets the request's `max_tokens`, resize factor, processor options and tiles.
    """
    assets: list[Asset] = []
    fillers: list[Filler] = []

    def add(entry: Any, place: str) -> int:
        with _reporting_errors_at(file, prefix + place):
            if len(assets) == limits.ASSETS_PER_REQUEST:
                raise MediaError(f"over the limit of {len(assets)} assets. Split the request.")
            assets.append(
                finder.find(entry, file.path.parent, file.allowed, shows_name=not file.line)
            )
        return len(assets) - 1

    def part_of(part: Any, message: int, position: int) -> str | int:
        place = f"messages[{message}].content"
        if isinstance(part, str):
            return part
        with _reporting_errors_at(file, prefix + place):
            if part.keys() not in ({"asset"}, {"filler"}, {"filler", "variant"}):
                raise MediaError("give either `asset` or `filler`.")
        if "asset" in part:
            return add(part["asset"], place)
        fillers.append(Filler(message, position, part["filler"], part.get("variant", 0)))
        return ""

    if "messages" in fields:
        with _reporting_errors_at(file, prefix + "messages"):
            for clash in ("prompt", "asset", "prompt_template"):
                if clash in fields:
                    raise MediaError(f"it cannot be given with `{clash}`. Remove one of them.")
        with _reporting_errors_at(file, prefix + "tool_calls"):
            details = list(map(_details, fields["messages"]))
        messages = [
            Message(
                turn["role"],
                tuple(part_of(part, n, at) for at, part in enumerate(_as_list(turn["content"]))),
                details[n],
            )
            for n, turn in enumerate(fields["messages"])
        ]
    else:
        media = [add(entry, "asset") for entry in _as_list(fields.get("asset", []))]
        with _reporting_errors_at(file, prefix + "prompt"):
            if "prompt" not in fields and {asset.modality for asset in assets} != {"audio"}:
                raise MediaError("it is missing. Give `prompt`, or `messages`.")
        messages = [Message("user", (*media, fields.get("prompt", "")))]
    with _reporting_errors_at(file, prefix + "prompt_template"):
        for clash in _CHAT_TEMPLATE_FIELDS if "prompt_template" in fields else ():
            if clash in fields:
                raise MediaError(f"this field cannot be given with `{clash}`. Remove one of them.")
    continues = fields.get("continue_final_message", False)
    opens_a_turn = fields.get("add_generation_prompt", not continues)
    with _reporting_errors_at(file, prefix + "continue_final_message"):
        if continues and opens_a_turn:
            raise MediaError("it cannot be true with add_generation_prompt. Make that false.")
    with _reporting_errors_at(file, prefix + "sampling"):
        sampling = sampling_in(fields["sampling"]) if "sampling" in fields else None
    return Request(
        tuple(messages),
        tuple(assets),
        ignore_eos=fields.get("ignore_eos", False),
        templates=_by_engine(fields.get("prompt_template", {})),
        placeholders=_by_engine(fields.get("placeholder", {})),
        tools=tuple(map(_normalised_tool, fields.get("tools", ()))),
        chat_template_kwargs=fields.get("chat_template_kwargs", {}),
        lora=fields.get("lora"),
        fillers=tuple(fillers),
        add_generation_prompt=None if opens_a_turn else False,
        continue_final_message=continues or None,
        sampling=sampling,
    )


def _normalised_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Return a tool's definition with a name, a description and parameters, in that order.

    Any of the three that is missing gets an empty default, and unknown fields are dropped. Servers
    order and fill a tool's fields before the chat template prints them. They leave a definition in
    this form unchanged, so the target and the reference get the same prompt.
    """
    usual = {"name": "", "description": "", "parameters": {"type": "object", "properties": {}}}
    kept = *usual, "strict", "defer_loading"
    fields = tool["function"] | {"defer_loading": tool.get("defer_loading"), **tool["function"]}
    given = {n: v for n, v in fields.items() if n in kept and v is not None}
    return {"type": "function", "function": usual | given}


def _details(turn: dict[str, Any]) -> dict[str, Any]:
    """Return a message's fields other than role and content, such as `name` and `tool_calls`.

    Each tool call gets an id if it lacks one, and its arguments become JSON text.
    """
    details = {name: turn[name] for name in DETAILS if name in turn}
    if calls := details.get("tool_calls"):
        details["tool_calls"] = [
            _normalised_call(number, call) for number, call in enumerate(calls)
        ]
    return details


def _normalised_call(number: int, call: dict[str, Any]) -> dict[str, Any]:
    """Return a tool call with an id, and with its arguments as the JSON text of an object.

    Arguments that are not an object become `{}`, as they do on vLLM's server. A call without an id
    gets an id made from `number`. Raise `MediaError` if the arguments are nested too deeply.
    """
    arguments = call["function"].get("arguments", {})
    try:
        with suppress(ValueError):
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        is_too_deep = depth_of(arguments) > limits.LINE_DEPTH
    except RecursionError:
        is_too_deep = True
    if is_too_deep:
        raise MediaError(f"the arguments are nested deeper than {limits.LINE_DEPTH}. Flatten them.")
    text = json.dumps(arguments if isinstance(arguments, dict) else {}, ensure_ascii=False)
    function = {"name": call["function"]["name"], "arguments": text}
    return {"id": call.get("id") or f"call{number:05}", "type": "function", "function": function}


def _by_engine(value: str | dict[str, str]) -> dict[str, str]:
    return {"default": value} if isinstance(value, str) else value


def _check_sizes(requests: list[Request], finder: AssetFinder) -> None:
    """Raise `MediaError` if all of a case's media together is over the limit of pixels.

    Pixels are counted after resizing and for every request, and an audio sample counts as a pixel.
    The error is also raised if a request resizes an image that is to be sent as a file.
    """
    pixels = 0
    for request in requests:
        for asset in request.assets:
            shape = finder.shape(asset)
            if asset.modality == "audio":
                pixels += math.prod(shape)
                continue
            if asset.send == "file" and request.resize_factor != 1:
                raise MediaError(
                    'a file with "send": "file" is sent unchanged, so it cannot be resized. '
                    "Remove this field, or `send`."
                )
            size = scaled_size(shape[-2], shape[-3], request.resize_factor)
            pixels += math.prod((*shape[:-3], *size))
    if pixels > limits.PIXELS_PER_CASE:
        raise MediaError(
            f"the case is over the limit of {limits.PIXELS_PER_CASE} pixels and samples. "
            "Use smaller factors, or split it."
        )


def _check_processor_options(value: Any, name: str = "") -> None:
    """Raise `MediaError` if a number in a case's processor options is too large for an image edge.

    `value` is the options or any value nested in them, and `name` is the key that holds it. Options
    that count pixels or give a rate are exempt.
    """
    if isinstance(value, dict):
        # In a `size` with both edges, Qwen's processors read the two as areas. Only the model's
        # processor can tell whether they are areas, so they are not checked here.
        for key in value.keys() - (
            _AREA_KEYS if name == "size" and value.keys() >= _AREA_KEYS else set()
        ):
            _check_processor_options(value[key], key)
    elif isinstance(value, list):
        for item in value:
            _check_processor_options(item, name)
    elif (
        not isinstance(value, str)
        and value > limits.EDGE_OPTION
        and not re.search("pixels|rate", name)
    ):
        raise MediaError(
            f"{name:.60} is over the limit of {limits.EDGE_OPTION}. Lower it. An area goes in "
            "min_pixels or max_pixels, or in a `size` with both shortest_edge and longest_edge."
        )


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
