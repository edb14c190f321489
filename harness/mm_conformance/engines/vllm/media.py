"""Converts a query's media into the forms that vLLM takes."""

import base64
import io
import wave
from typing import Any

import numpy as np
import torch
from vllm.multimodal import utils as vllm_media
from vllm.multimodal.parse import MultiModalDataParser

from mm_conformance.engines.vllm import release
from mm_conformance.families.prompting import as_image, video_metadata
from mm_conformance.protocol.engine import Refusal
from mm_conformance.protocol.query import Media, Query

_RATE = 8000


def media_of(query: Query) -> dict[str, Any]:
    """Return the query's media as the `multi_modal_data` of a vLLM prompt.

    A piece of media is given as its embeddings if it has any. Otherwise vLLM's own decoder reads
    its `file`, or without a file, its decoded `data` is given. Raise `Refusal` if only some pieces
    of one modality have embeddings.
    """
    modalities = {item.modality for item in query.media}
    return {modality: _input(modality, query.media_of(modality)) for modality in modalities}


def resamples() -> bool:
    """Return whether the installed vLLM can convert audio to a model's rate and channel count.

    Even vLLM's own container image may lack the libraries for that.
    """
    if not release.takes(MultiModalDataParser, "target_channels"):
        return False
    parser = MultiModalDataParser(target_sr=2 * _RATE)
    try:
        parser.parse_mm_data({"audio": [(np.zeros(_RATE, np.float32), _RATE)]})
    except ImportError:
        return False
    return True


def decodes_audio() -> bool:
    """Return whether the installed vLLM has the libraries to decode an audio file."""
    with wave.open(file := io.BytesIO(), "wb") as silence:
        silence.setparams((1, 2, _RATE, 0, "NONE", ""))
        silence.writeframes(bytes(2 * _RATE))
    try:
        _decoded("audio", "audio/wav", file.getvalue())
    except ImportError:
        return False
    return True


def _input(modality: str, items: list[Media]) -> Any:
    given = [item.embeddings for item in items if item.embeddings]
    if not given:
        return [_raw_input(item) for item in items]
    if len(given) < len(items):
        raise Refusal(f"vLLM cannot take some {modality}s as embeddings and others as pixels")
    embeds = [torch.tensor(each["embeds"]) for each in given]
    if "grid_thw" not in given[0]:
        return embeds
    grids = torch.cat([torch.tensor(each["grid_thw"]) for each in given])
    return {f"{modality}_embeds": torch.cat(embeds), f"{modality}_grid_thw": grids}


def _raw_input(item: Media) -> Any:
    if item.file is not None:
        return _decoded(item.modality, item.mime_type, item.file)
    if item.modality == "image":
        return as_image(item)
    if item.modality == "video":
        return item.data, {
            **video_metadata(item),
            "video_backend": "opencv",
            "do_sample_frames": False,
        }
    return item.data[0] if len(item.data) == 1 else item.data, int(item.rate)


def _decoded(modality: str, mime_type: str, file: bytes) -> Any:
    url = f"data:{mime_type};base64,{base64.b64encode(file).decode()}"
    return getattr(vllm_media, f"fetch_{modality}")(url)
