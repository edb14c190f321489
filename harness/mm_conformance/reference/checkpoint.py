"""A model whose weights stay in its safetensors files."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.utils import cached_file

from mm_conformance.families.loading import refuse_missing_weights
from mm_conformance.protocol.engine import Setup, SetupError
from mm_conformance.reference.weights import Recipe, Weight

_SINGLE = "model.safetensors"
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def load_streamed(setup: Setup, kind: Any, config: Any, **options: Any) -> Any:
    """`kind` is the model's own class."""
    weights = {name: each for file in _files(setup) for name, each in _stored_in(file).items()}
    model, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=torch.float32,
        output_loading_info=True,
        **options,
    )
    refuse_missing_weights(setup, report)
    return model.eval()


def _files(setup: Setup) -> list[Path]:
    def fetched(name: str) -> str | None:
        options = {"revision": setup.revision, "_raise_exceptions_for_missing_entries": False}
        return cached_file(setup.model, name, **options)  # type: ignore[no-any-return]

    if single := fetched(_SINGLE):
        return [Path(single)]
    index = fetched(f"{_SINGLE}.index.json")
    names = (
        sorted(set(json.loads(Path(index).read_bytes())["weight_map"].values())) if index else []
    )
    files = {name: fetched(name) for name in names or [_SINGLE]}
    for name in (name for name, file in files.items() if not file):
        raise SetupError(
            f"{setup.model} does not fit in the reference's memory, and has no {name} to stream. "
            "Save it as safetensors, or raise --reference-gigabytes."
        )
    return [Path(str(file)) for file in files.values()]


def _stored_in(file: Path) -> dict[str, Weight]:
    """Read and not mapped, since the pages of a mapping would count as this process's memory."""
    with file.open("rb") as opened:
        size = int.from_bytes(opened.read(8), "little")
        header = json.loads(opened.read(size)) if size < file.stat().st_size else None
    entries = {name: each for name, each in (header or {}).items() if name != "__metadata__"}
    ends = (8 + size + entry["data_offsets"][1] for entry in entries.values())
    if header is None or max(ends, default=0) > file.stat().st_size:
        raise SetupError(f"{file} is cut off, or is no safetensors file. Download it again.")
    return {name: _stored(file, name, 8 + size, entry) for name, entry in entries.items()}


def _stored(file: Path, name: str, data_start: int, entry: dict[str, Any]) -> Weight:
    shape, dtype = entry["shape"], _DTYPES[entry["dtype"]]
    row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def rows(wanted: slice) -> Any:
        first, last, _ = wanted.indices(shape[0] if shape else 1)
        offset = data_start + entry["data_offsets"][0] + first * row_bytes
        content = np.fromfile(file, np.uint8, (last - first) * row_bytes, offset=offset)
        return torch.from_numpy(content).view(dtype).view([last - first, *shape[1:]][: len(shape)])

    return Weight(shape, dtype, Recipe(name, name, rows))
