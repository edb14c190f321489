"""Plants faults that work on any engine, by altering the media or the checkpoint it is given."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mm_conformance.protocol.commands import Generate
from mm_conformance.protocol.query import Media

IN_MEDIA = {"image": "pictures lose contrast", "audio": "audio loses volume"}
IN_WEIGHTS = "half of attention's outputs shrink"
MEDIA_STRENGTHS, WEIGHT_STRENGTHS = (0.8, 0.4, 0.2, 0.1, 0.05), (0.5, 0.1, 0.05, 0.02)

_PLANTED = ("o_proj.weight", "out_proj.weight")
_STORED_AS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


def with_faded_media(command: Any, strength: float) -> Any:
    """Return a worker's command with the contrast or volume of its media lowered by `strength`.

    `strength` is a share from 0 to 1. Any command other than `Generate` is returned as it is.
    """

    def faded(item: Media) -> Media:
        middle = 0 if item.modality == "audio" else 128
        values = middle + (item.data.astype(np.float32) - middle) * (1 - strength)
        return replace(item, data=(values.round() if middle else values).astype(item.data.dtype))

    if not isinstance(command, Generate):
        return command
    return Generate(tuple(replace(q, media=tuple(map(faded, q.media))) for q in command.queries))


def plant_in_weights(checkpoint: Path, folder: Path, strength: float) -> bool:
    """Fill `folder` with a copy of the checkpoint in which attention's output weights are shrunk.

    Only every second row is scaled, by `1 - strength`, so that no norm can undo the fault. Only
    weights that a safetensors file stores as floats of 16 or 32 bits are altered. Files with no
    such weight are linked, and not copied. Return whether the checkpoint has any such weight.
    """
    is_planted = False
    for file in checkpoint.iterdir():
        tensors = _tensors_to_plant(file) if file.suffix == ".safetensors" else []
        if not tensors:
            (folder / file.name).symlink_to(file.resolve())
            continue
        is_planted, copy = True, shutil.copyfile(file, folder / file.name)
        for dtype, offset, shape in tensors:
            rows = np.memmap(copy, _STORED_AS[dtype], "r+", offset, shape)[::2]
            if dtype == "BF16":
                scaled = (rows.astype(np.uint32) << 16).view(np.float32) * np.float32(1 - strength)
                rows[:] = (scaled.view(np.uint32) + 0x8000) >> 16
            else:
                rows *= 1 - strength
    return is_planted


def _tensors_to_plant(file: Path) -> list[tuple[str, int, tuple[int, ...]]]:
    """Return the dtype, offset and shape of each attention output weight in a safetensors file.

    The offset is in bytes from the start of the file. Weights that are not stored as floats of 16
    or 32 bits are left out.
    """
    with file.open("rb") as source:
        header = json.loads(source.read(int.from_bytes(source.read(8), "little")))
        start = source.tell()
    return [
        (tensor["dtype"], start + tensor["data_offsets"][0], tuple(tensor["shape"]))
        for name, tensor in header.items()
        if name.endswith(_PLANTED) and tensor["dtype"] in _STORED_AS
    ]
