"""Keeps on disk what does not depend on the answer: encoder outputs, and prefixes' KV caches."""

import contextlib
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from mm_conformance.protocol.codec import digest
from mm_conformance.storage.cache import Cache, Shelf


class DiskCache:
    """Stores tensors that a model has computed on disk, for other processes and runs."""

    def __init__(self, model: str, folder: str, reference_key: str, spare_bytes: int) -> None:
        """Use the cache in `folder`, and note the state of the weight files if `model` is a folder.

        `reference_key` keeps this reference's entries apart from those of others. Call this before
        the model loads, so that no change to the files is missed. No more than `spare_bytes` are
        written to the `spare` shelf, since the cache is pruned only when the run ends.
        """
        self._cache, self._key = Cache(Path(folder), 0), reference_key
        self._file_stamps = _file_stamps(model)
        self._model, self._spare_bytes = model, spare_bytes

    def get(self, key: str, shelf: Shelf, device: Any) -> Any:
        """Return the tensors stored under `key`, on `device`, or None if there are none."""
        if not (entry := self._cache.get(self._place(key), shelf)):
            return None
        leaves = [
            None
            if kind is None
            else torch.from_numpy(entry[f"leaf{n}"]).view(getattr(torch, kind)).to(device)
            for n, kind in enumerate(entry["dtypes"])
        ]
        return pytree.tree_unflatten(leaves, pytree.treespec_loads(entry["tree"]))

    def put(self, key: str, shelf: Shelf, output: Any) -> None:
        """Store `output`, which is a tensor or a nest of tensors, under `key`.

        Nothing is stored if the output holds anything but None and tensors of at least one
        dimension, or if the model's weight files have changed since this object was made.
        """
        leaves, tree = pytree.tree_flatten(output)
        is_plain = all(leaf is None or (torch.is_tensor(leaf) and leaf.dim()) for leaf in leaves)
        # Weights are read as they are used, so a changed file may be in this output.
        if not is_plain or _file_stamps(self._model) != self._file_stamps:
            return
        if shelf == "spare":
            if (size := sum(leaf.nbytes for leaf in leaves)) > self._spare_bytes:
                return
            self._spare_bytes -= size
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
            self._cache.put(self._place(key), entry, shelf)

    def _place(self, key: str) -> str:
        return digest([self._key, "encoded", key])


def _file_stamps(model: str) -> dict[Path, tuple[int, int]]:
    """Return the inode and change time of each weight file, if the model is a local folder.

    A model on the hub gives none, since a commit there never changes.
    """
    files = (file for end in ("safetensors", "bin") for file in Path(model).glob(f"*.{end}"))
    return {file: (file.stat().st_ino, file.stat().st_ctime_ns) for file in files}
