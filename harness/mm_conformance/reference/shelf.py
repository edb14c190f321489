"""Keeps an encoder's outputs in the reference cache. They do not depend on the answer."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from mm_conformance.protocol.codec import digest
from mm_conformance.storage.cache import Cache


class Shelf:
    def __init__(self, model: str, folder: str, reference_key: str) -> None:
        """Before the model loads, so that no change to its files is missed."""
        self._cache, self._key = Cache(Path(folder), 0), reference_key
        self._marks = _marks(model)
        self._model = model

    def get(self, key: str, device: Any) -> Any:
        """None unless it is there."""
        if not (entry := self._cache.get(self._place(key), is_bulky=True)):
            return None
        leaves = [
            None
            if kind is None
            else torch.from_numpy(entry[f"leaf{n}"]).view(getattr(torch, kind)).to(device)
            for n, kind in enumerate(entry["dtypes"])
        ]
        return pytree.tree_unflatten(leaves, pytree.treespec_loads(entry["tree"]))

    def put(self, key: str, output: Any) -> None:
        leaves, tree = pytree.tree_flatten(output)
        is_plain = all(leaf is None or (torch.is_tensor(leaf) and leaf.dim()) for leaf in leaves)
        # Weights are read as they are used, so a changed file may be in this output.
        if not is_plain or _marks(self._model) != self._marks:
            return
        arrays = {
            f"leaf{n}": leaf.cpu().contiguous().view(torch.uint8).numpy()
            for n, leaf in enumerate(leaves)
            if leaf is not None
        }
        dtypes = [
            None if leaf is None else str(leaf.dtype).removeprefix("torch.") for leaf in leaves
        ]
        with contextlib.suppress(NotImplementedError):  # A container that torch cannot name.
            entry = {"tree": pytree.treespec_dumps(tree), "dtypes": dtypes, **arrays}
            self._cache.put(self._place(key), entry, is_bulky=True)

    def _place(self, key: str) -> str:
        return digest([self._key, "encoded", key])


def _marks(model: str) -> dict[Path, tuple[int, int]]:
    """Of a folder's weights. A commit on the hub never changes."""
    files = (file for end in ("safetensors", "bin") for file in Path(model).glob(f"*.{end}"))
    return {file: (file.stat().st_ino, file.stat().st_ctime_ns) for file in files}
