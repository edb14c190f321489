"""Turns a case's requests into queries, which hold decoded media and are ready for an engine."""

import functools
import hashlib
import weakref
from dataclasses import replace
from pathlib import Path

from mm_conformance.cases.assets import read_asset
from mm_conformance.cases.model import Asset, Case, Request
from mm_conformance.errors import InputError
from mm_conformance.media.decode import decode, resized
from mm_conformance.media.formats import MediaError
from mm_conformance.protocol.query import Media, Query, with_texts_joined

# The decoded media that some query still holds, so that the same asset is not decoded twice.
_in_use = weakref.WeakValueDictionary[tuple[Asset, float], Media]()


def build_query(case: Case, request: Request, engine: str) -> Query:
    """Return the request with its media decoded and the case's defaults filled in.

    `engine` is the engine's name, which selects the request's raw template and placeholder.
    """
    options, messages = request.processor_options, request.messages
    if request.fillers:
        messages = tuple(replace(m, parts=tuple(with_texts_joined(m.parts))) for m in messages)
    return Query(
        messages=messages,
        media=tuple(load_media(asset, request.resize_factor) for asset in request.assets),
        max_tokens=request.max_tokens,
        ignore_eos=request.ignore_eos,
        template=request.template_for(engine),
        processor_options=case.processor_options if options is None else options,
        tiles=request.tiles or case.tiles,
        placeholder=request.placeholder_for(engine),
        tools=request.tools,
        chat_template_kwargs=request.chat_template_kwargs,
        lora=case.takes_adapter(request),
        add_generation_prompt=request.add_generation_prompt is not False,
        continue_final_message=bool(request.continue_final_message),
        sampling=request.sampling,
    )


@functools.lru_cache(maxsize=4)
def load_media(asset: Asset, factor: float) -> Media:
    """Return the asset decoded and resized by `factor`, reusing media that is still in memory.

    Audio is not resized. Raise `InputError` if the file has to be read, and has changed or gone
    since the cases were read.
    """
    media = _in_use.get((asset, factor)) or _decoded(asset, factor)
    return _in_use.setdefault((asset, factor), media)


def _decoded(asset: Asset, factor: float) -> Media:
    try:
        content = read_asset(Path(asset.path))
        if hashlib.sha256(content).hexdigest() != asset.sha256:
            raise MediaError("it has changed since the cases were read. Run again.")
        decoded = decode(content, asset.num_frames, sound_track=asset.track == "audio")
        media = replace(resized(decoded, factor), notes=())
    except MediaError as error:
        raise InputError(f"{asset.path}: {error}") from None
    return replace(media, file=content) if asset.send == "file" else media
