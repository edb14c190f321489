"""Looks up and downloads models on the Hugging Face hub, with the hub's own client."""

import contextlib
import functools
import os
from collections.abc import Generator, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from mm_conformance.protocol.commands import LookUp
from mm_conformance.protocol.engine import SetupError
from mm_conformance.protocol.hub_files import (
    SNAPSHOT,
    SNAPSHOT_PATTERNS,
    HubModel,
    Use,
    needed_files,
)
from mm_conformance.protocol.hub_reach import cached_folder, has_weights, means_unknown, reach

_AT_ONCE, _POLL_SECONDS = 4, 0.2


def look_up(asked: LookUp, *, goes_offline: bool) -> HubModel:
    """Return the model's commit, and the files for the command's `uses` that this machine lacks.

    If the hub does not answer, this machine's copy stands, and with `goes_offline` the process asks
    the hub no more. Raise `SetupError` if neither the hub nor this machine has the model, unless
    the command says that the model may be unknown.
    """
    import huggingface_hub

    try:
        return _look_up(huggingface_hub, asked, goes_offline)
    except SetupError:
        raise
    except Exception as error:
        if asked.may_be_unknown and means_unknown(error):
            return HubModel("")
        model, problem = asked.model, " ".join(str(error).split())[:300]
        raise SetupError(
            f"{model} is not a folder, and cannot be fetched from the Hugging Face hub "
            f"({problem}). Check the name, the revision, the network and HF_TOKEN."
            + (" For GGUF, download the file and give its path." if "gguf" in model.lower() else "")
        ) from error


def download(
    model: str, commit: str, names: Sequence[str], folder: str
) -> Generator[int, None, None]:
    """Download these files of the model's commit, and yield the bytes so far whenever they grow.

    `folder` is the commit's folder in the hub's cache. Raise `SetupError` if a download fails.
    """
    from huggingface_hub import hf_hub_download

    stored = functools.partial(_bytes_in, Path(folder).parents[1])
    before, done = stored(), 0
    with ThreadPool(_AT_ONCE) as threads:
        work = threads.map_async(lambda name: hf_hub_download(model, name, revision=commit), names)
        while not work.ready():
            work.wait(_POLL_SECONDS)
            if (now := stored() - before) > done:
                yield (done := now)
        try:
            work.get()
        except Exception as error:
            problem = " ".join(str(error).split())[:300]
            raise SetupError(f"{model} could not be downloaded ({problem}). Try again.") from error


def snapshot(model: str, revision: str | None) -> str:
    """Download the model's configs, tokenizer, code and safetensors, and return their folder."""
    from huggingface_hub import snapshot_download

    return str(snapshot_download(model, revision=revision, allow_patterns=[*SNAPSHOT_PATTERNS]))


def _look_up(hub: Any, asked: LookUp, goes_offline: bool) -> HubModel:
    model, revision, uses, is_thorough = asked.model, asked.revision, asked.uses, asked.is_thorough
    was_offline = _was_offline() if goes_offline else hub.constants.HF_HUB_OFFLINE
    if goes_offline:
        _set_offline(hub, was_offline)
    folder, found = cached_folder(model, revision), None if was_offline else reach(model, revision)
    if found is None or found.problem:
        why = found.problem if found else "HF_HUB_OFFLINE is set"
        if folder is None or (is_thorough and not has_weights(folder)):
            raise SetupError(
                f"{model} is not a folder, is not in {hub.constants.HF_HUB_CACHE}, and the Hugging "
                f"Face hub cannot be reached ({why}). Check the name and the network, or run "
                "`mm-conformance fetch` on a machine that is online, and copy what it lists."
            )
        if goes_offline:
            _set_offline(hub, True)
        # A user who has switched the hub off needs no note, unless the copy was to be checked.
        return HubModel(folder.name, why if found or is_thorough else "", folder=str(folder))
    if folder is None or folder.name != found.commit:
        is_adapter = any(use.engine == SNAPSHOT for use in uses) and not found.commit
        config = "adapter_config.json" if is_adapter else "config.json"
        folder = Path(hub.hf_hub_download(model, config, revision=revision)).parent
    missing: dict[str, int] = {}
    if is_thorough or not has_weights(folder) or not all(use.is_plain for use in uses):
        # Without the list, a run only fails to announce a download.
        with contextlib.suppress(*(() if is_thorough else (Exception,))):
            missing = _missing(hub, model, folder, uses)
    return HubModel(folder.name, missing=missing, folder=str(folder))


def _missing(hub: Any, model: str, folder: Path, uses: Sequence[Use]) -> dict[str, int]:
    entries = hub.list_repo_tree(model, revision=folder.name, recursive=True)
    sizes = {entry.path: int(entry.size) for entry in entries if hasattr(entry, "size")}
    names = (name for use in uses for name in needed_files(sizes, use))
    return {name: sizes[name] for name in names if not (folder / name).exists()}


@functools.cache
def _was_offline() -> bool:
    """Return whether the hub's client was told to stay offline when this process started."""
    from huggingface_hub import constants

    return bool(constants.HF_HUB_OFFLINE)


def _set_offline(hub: Any, is_offline: bool) -> None:
    """Tell this process's libraries, and any process that they start, whether to stay offline."""
    if is_offline != hub.constants.HF_HUB_OFFLINE:
        hub.constants.HF_HUB_OFFLINE = is_offline
        os.environ["HF_HUB_OFFLINE"] = str(int(is_offline))


def _bytes_in(folder: Path) -> int:
    """Return the disk space of the folder's files, which grows even as a sparse file fills."""
    total = 0
    for file in folder.rglob("*"):
        with contextlib.suppress(OSError):  # A finished download is renamed.
            total += 512 * file.lstat().st_blocks
    return total
