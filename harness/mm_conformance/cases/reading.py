"""One case file to a checked case."""

import itertools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mm_conformance import limits
from mm_conformance.cases.assets import AssetFinder
from mm_conformance.cases.discovery import CaseFile, check_link
from mm_conformance.cases.model import Asset, Case, Request
from mm_conformance.errors import InputError
from mm_conformance.jsonfile import read_checked
from mm_conformance.media.formats import MediaError
from mm_conformance.media.images import scaled_size
from mm_conformance.protocol.query import Message

_AREAS = {"shortest_edge", "longest_edge"}


def read_case(file: CaseFile, finder: AssetFinder) -> Case:
    check_link(file.path, file.allowed)
    data = read_checked(file.path, "case")
    with _blame(file, "processor_options"):
        _check_processor_options(data.get("processor_options", {}))
    entries = data.get("requests", [{}])
    count = sum(len(_as_list((data | own).get("resize_factor", 1))) for own in entries)
    with _blame(file, "requests"):
        if count > limits.REQUESTS_PER_CASE:
            raise MediaError(f"over the limit of {limits.REQUESTS_PER_CASE}. Split the case.")
    requests: list[Request] = []
    for number, own in enumerate(entries):
        prefix = f"requests[{number}]." if "requests" in data else ""
        requests += _expand(file, finder, prefix, data, own, len(requests))
    with _blame(file, "resize_factor"):
        _check_sizes(requests, finder)
    shared = ("sequential", "processor_options", "tiles", "check", "top_k", "tolerance")
    return Case(
        id=file.id,
        file=None if file.bundled else str(file.path),
        requests=tuple(requests),
        tags=tuple(data.get("tags", ())),
        **{name: data[name] for name in shared if name in data},
    )


@contextmanager
def _blame(file: CaseFile, place: str) -> Iterator[None]:
    try:
        yield
    except MediaError as error:
        raise InputError(f"{file.path}: {place}: {error}") from None


def _expand(
    file: CaseFile,
    finder: AssetFinder,
    prefix: str,
    case: dict[str, Any],
    own: dict[str, Any],
    position: int,
) -> list[Request]:
    """One request for each resize factor. The case's own limits cycle over all its requests."""
    fields = case | own
    request = _conversation(file, finder, prefix, fields)
    token_limits = itertools.cycle(_as_list(fields.get("max_tokens", request.max_tokens)))
    token_limits_here = itertools.islice(token_limits, 0 if "max_tokens" in own else position, None)
    return [
        replace(request, resize_factor=float(factor), max_tokens=next(token_limits_here))
        for factor in _as_list(fields.get("resize_factor", 1))
    ]


def _conversation(
    file: CaseFile, finder: AssetFinder, prefix: str, fields: dict[str, Any]
) -> Request:
    assets: list[Asset] = []

    def add(entry: Any, place: str) -> int:
        with _blame(file, prefix + place):
            if len(assets) == limits.ASSETS_PER_REQUEST:
                raise MediaError(f"over the limit of {len(assets)} assets. Split the request.")
            assets.append(finder.find(entry, file.path.parent, file.allowed))
        return len(assets) - 1

    if "messages" in fields:
        with _blame(file, prefix + "messages"):
            for clash in ("prompt", "asset", "prompt_template"):
                if clash in fields:
                    raise MediaError(f"it cannot be given with `{clash}`. Remove one of them.")
        messages = [
            Message(
                turn["role"],
                tuple(
                    part if isinstance(part, str) else add(part["asset"], f"messages[{n}].content")
                    for part in _as_list(turn["content"])
                ),
            )
            for n, turn in enumerate(fields["messages"])
        ]
    else:
        media = [add(entry, "asset") for entry in _as_list(fields.get("asset", []))]
        with _blame(file, prefix + "prompt"):
            if "prompt" not in fields and {asset.modality for asset in assets} != {"audio"}:
                raise MediaError("it is missing. Give `prompt`, or `messages`.")
        messages = [Message("user", (*media, fields.get("prompt", "")))]
    return Request(
        tuple(messages),
        tuple(assets),
        ignore_eos=fields.get("ignore_eos", False),
        templates=_by_engine(fields.get("prompt_template", {})),
        placeholders=_by_engine(fields.get("placeholder", {})),
    )


def _by_engine(value: str | dict[str, str]) -> dict[str, str]:
    return {"default": value} if isinstance(value, str) else value


def _check_sizes(requests: list[Request], finder: AssetFinder) -> None:
    pixels = 0
    for request in requests:
        for asset in request.assets:
            shape = finder.shape(asset)
            if asset.modality == "audio":
                pixels += math.prod(shape)
                continue
            if asset.send == "file" and request.resize_factor != 1:
                raise MediaError("a file is sent as it is. Remove this field, or `send`.")
            size = scaled_size(shape[-2], shape[-3], request.resize_factor)
            pixels += math.prod((*shape[:-3], *size))
    if pixels > limits.PIXELS_PER_CASE:
        raise MediaError(
            f"the case is over the limit of {limits.PIXELS_PER_CASE} pixels and samples. "
            "Use smaller factors, or split it."
        )


def _check_processor_options(value: Any, name: str = "") -> None:
    if isinstance(value, dict):
        # Qwen's processors take these two for areas. Only the model's own can tell, so it does.
        for key in value.keys() - (_AREAS if name == "size" and value.keys() >= _AREAS else set()):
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
