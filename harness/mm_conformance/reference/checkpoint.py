"""The tensors of a model's safetensors files, which stay on disk until they are used."""

import contextlib
import json
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
from transformers.utils import cached_file

from mm_conformance.protocol.engine import Setup, SetupError
from mm_conformance.reference.weights import Recipe, Weight

_SINGLE = "model.safetensors"
_HEADERS_AT_ONCE = 8
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U32": torch.uint32,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def stored_tensors(setup: Setup, names: Sequence[str]) -> dict[str, Weight]:
    """Return the tensors of these safetensors files by name, without reading their numbers.

    A file is downloaded if it is not yet on this machine.
    """
    tensors: dict[str, Weight] = {}
    for name in names:
        if not (file := file_of(setup, name)):
            raise SetupError(f"{setup.model} has no {name}. Download it again.")
        tensors |= _stored_in(Path(file))
    return tensors


def outlined_tensors(setup: Setup, names: Sequence[str]) -> dict[str, Weight]:
    """Return tensors of zeros, in the shapes and dtypes that these files on the hub hold.

    Only the files' headers are downloaded.
    """

    def header(name: str) -> Any:
        return huggingface_hub.parse_safetensors_file_metadata(
            setup.model, name, revision=setup.revision
        )

    with ThreadPoolExecutor(_HEADERS_AT_ONCE) as threads:
        entries = [entry for each in threads.map(header, names) for entry in each.tensors.items()]
    return {
        name: _zeros(name, each.shape, _dtype(setup.model, name, each.dtype))
        for name, each in entries
    }


def weight_files(setup: Setup) -> list[str]:
    """Return the names of the model's safetensors files, without downloading any weights.

    The list is empty if the model is not saved as safetensors.
    """
    if is_at_hand(setup, _SINGLE):
        return [_SINGLE]
    if index := file_of(setup, f"{_SINGLE}.index.json"):
        with _naming(Path(index), "index of weights"):
            return sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values()))
    if Path(setup.model).is_dir() or huggingface_hub.constants.HF_HUB_OFFLINE:
        return []
    is_on_hub = huggingface_hub.file_exists(setup.model, _SINGLE, revision=setup.revision)
    return [_SINGLE] if is_on_hub else []


def has_safetensors_at_hand(setup: Setup) -> bool:
    """Return whether the model's safetensors file, or the index of several, is on this machine."""
    return any(is_at_hand(setup, name) for name in (_SINGLE, f"{_SINGLE}.index.json"))


def is_at_hand(setup: Setup, name: str) -> bool:
    """Return whether the model's file of this name is on this machine already."""
    return bool(file_of(setup, name, local_files_only=True))


def file_of(setup: Setup, name: str, **options: Any) -> str | None:
    """Return the local path of a file of the model, downloading the file if necessary.

    Return None if the model has no such file, or if the file is not cached and the hub cannot be
    reached. `options` go to transformers' `cached_file`.
    """
    return cached_file(  # type: ignore[no-any-return]
        setup.model,
        name,
        revision=setup.revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
        **options,
    )


def _stored_in(file: Path) -> dict[str, Weight]:
    """Return the tensors that a safetensors file lists, each of which reads its rows on demand.

    The file is read and not mapped, since mapped pages would count as this process's memory.
    """
    with _naming(file, "safetensors file"), file.open("rb") as opened:
        size = int.from_bytes(opened.read(8), "little")
        header = json.loads(opened.read(size) if size < file.stat().st_size else b"")
        entries = {name: each for name, each in header.items() if name != "__metadata__"}
        if any(8 + size + e["data_offsets"][1] > file.stat().st_size for e in entries.values()):
            raise ValueError
        return {name: _stored(file, name, 8 + size, entry) for name, entry in entries.items()}


@contextlib.contextmanager
def _naming(file: Path, kind: str) -> Iterator[None]:
    """Turn a parsing error in the `with` block into a `SetupError`, which says that `file` is cut
    off or is no `kind`, such as "safetensors file"."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise SetupError(f"{file} is cut off, or is not a {kind}. Download it again.") from error


def _dtype(file: Path | str, name: str, stored: str) -> Any:
    if stored not in _DTYPES:
        raise SetupError(f"{file}: {name} is stored as {stored}, which cannot be read.")
    return _DTYPES[stored]


def _zeros(name: str, shape: Sequence[int], dtype: Any) -> Weight:
    def rows(wanted: slice) -> Any:
        count = len(range(*wanted.indices(shape[0] if shape else 1)))
        content = torch.zeros(count * math.prod(shape[1:]) * dtype.itemsize, dtype=torch.uint8)
        return content.view(dtype).view([count, *shape[1:]][: len(shape)])

    return Weight(shape, dtype, Recipe(name, name, rows))


def _stored(file: Path, name: str, data_start: int, entry: dict[str, Any]) -> Weight:
    shape, dtype = entry["shape"], _dtype(file, name, entry["dtype"])
    row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def rows(wanted: slice) -> Any:
        first, last, _ = wanted.indices(shape[0] if shape else 1)
        offset = data_start + entry["data_offsets"][0] + first * row_bytes
        content = np.fromfile(file, np.uint8, (last - first) * row_bytes, offset=offset)
        return torch.from_numpy(content).view(dtype).view([last - first, *shape[1:]][: len(shape)])

    return Weight(shape, dtype, Recipe(name, name, rows, reads_by_row=True))
