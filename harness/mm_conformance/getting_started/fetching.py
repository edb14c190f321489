"""Implements `fetch`, which downloads all that a run needs, so that it can then run offline."""

import contextlib
import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from mm_conformance.cases.kept_assets import FETCHED, downloading
from mm_conformance.cases.suite import load_selection
from mm_conformance.errors import ConformanceError, InputError
from mm_conformance.protocol.commands import Download, LookUp
from mm_conformance.protocol.hub_files import Use
from mm_conformance.reports.progress import Progress
from mm_conformance.run.hub import uses_of
from mm_conformance.run.models import narrowed_models
from mm_conformance.settings.config import Config
from mm_conformance.storage.redaction import find_secrets
from mm_conformance.storage.sizes import spoken_size
from mm_conformance.worker.client import Launch, Worker, WorkerError
from mm_conformance.worker.registry import installed


def fetch(config: Config, progress: Progress) -> None:
    """Download the models, adapters and assets of a run, and print what to copy to another machine.

    No model is loaded, and no engine needs to be installed. Raise `InputError` for a bad case or an
    unknown model, and `ConformanceError` if a download cannot be checked or finished.
    """
    models = narrowed_models(config.models)[0] if config.models else [config]
    with downloading(progress.say, keeps=True) as assets:
        for model in models:
            load_selection(model)
    found = dict(pair for model in models for pair in _fetch_models(model, progress))
    folders = [folder for folder in found.values() if folder]
    left_out = [name for name, folder in found.items() if not folder]
    for line in _what_to_copy(folders, left_out, assets.kept, config):
        progress.say(line)


def _fetch_models(config: Config, progress: Progress) -> Iterator[tuple[str, Path | None]]:
    """Download the config's models from the hub, and yield each name with its folder in the cache.

    The folder is None for a plugin's model that the hub does not know.
    """
    wanted = defaultdict[str, list[Use]](list)
    for name, use in uses_of(config):
        wanted[name].append(use)
    names = list(wanted)
    with tempfile.TemporaryDirectory() as logs:
        launch = Launch(
            "reference", config.reference_python, Path(logs, "fetch.log"), secrets=find_secrets()
        )
        with contextlib.closing(Worker(launch)) as worker:
            for name in names:
                folder: Path | None = Path(name)
                if not os.path.exists(name):  # noqa: PTH110 (never raises)
                    own = config if name == config.model else replace(config, revision=None)
                    folder = _fetch_model(worker, name, wanted[name] or [Use()], own, progress)
                    yield name, folder.parents[1] if folder else None
                if folder and config.trust_remote_code:
                    names += [each for each in _named_by_its_code(folder) if each not in names]


def _is_only_for_plugins(name: str, config: Config) -> bool:
    """Return whether only plugins load this model, which may then have a source of their own."""
    engines = [target.engine_name for target in config.targets if target.model == name]
    adapters = (installed("engine").get(engine, engine) for engine in engines)
    is_built_in = any(adapter.startswith("mm_conformance.") for adapter in adapters)
    return bool(engines) and not is_built_in and name not in (config.model, config.lora)


def _fetch_model(
    worker: Worker, name: str, uses: list[Use], config: Config, progress: Progress
) -> Path | None:
    """Download one model at the config's revision, and return the folder of that commit's files.

    Return None for a plugin's model that the hub does not know.
    """
    try:
        look_up = LookUp(
            name,
            config.revision,
            tuple(uses),
            is_thorough=True,
            may_be_unknown=_is_only_for_plugins(name, config),
        )
        found = worker.call(look_up, config.load_timeout)
        if not found.commit:
            return None
        if found.unreachable:
            raise ConformanceError(
                f"the Hugging Face hub cannot be reached ({found.unreachable}), so the copy of "
                f"{name} on this machine cannot be checked. Run `fetch` where the hub answers."
            )
        total = sum(found.missing.values())
        progress.say(f"Downloading {name}: {spoken_size(total)}" if total else f"{name} is here.")
        command = Download(name, found.commit, tuple(found.missing), found.folder)
        worker.call(command, config.load_timeout, lambda done: progress.transferred(done, total))
    except WorkerError as error:
        raise (InputError if error.kind == "usage" else ConformanceError)(str(error)) from None
    progress.transferred(total, total)
    return Path(found.folder)


def _named_by_its_code(folder: Path) -> Iterator[str]:
    """Yield the other models that a model's own code loads, as far as its config names them.

    Such code may lie in another repository, and Ultravox takes its two towers from others.
    """
    with contextlib.suppress(OSError, ValueError, AttributeError):
        config = json.loads((folder / "config.json").read_bytes())
        yield from (
            v for key, v in config.items() if key.endswith("_model_id") and isinstance(v, str)
        )
        classes = (each for each in config.get("auto_map", {}).values() if "--" in each)
        yield from (each.partition("--")[0] for each in classes)


def _what_to_copy(
    models: list[Path], left_out: list[str], assets: set[Path], config: Config
) -> Iterator[str]:
    for name in left_out:
        yield f"The hub does not know {name}, so it is left to its plugin."
    run = f"Apart from {' and '.join(left_out)}, this run" if left_out else "This run"
    if not models and not assets:
        yield f"{run} downloads nothing. Another machine needs only your own files."
        return
    yield ""
    yield f"{run} now works offline here. Another machine needs your own files, and these:"
    for folder in models:
        size = sum(file.stat().st_size for file in folder.rglob("*") if not file.is_symlink())
        yield f"  {folder} ({spoken_size(size)})"
    if assets:
        size = sum(file.stat().st_size for file in assets)
        yield f"  {(config.cache_path / FETCHED).absolute()} ({spoken_size(size)})"
    if models:
        yield (
            "Copy the models' folders with their links, as `tar` and `rsync -a` do. Put them into "
            "~/.cache/huggingface/hub, or into the folder that HF_HUB_CACHE names."
        )
    if assets:
        yield f"Put `{FETCHED}` into ~/.cache/mm-conformance, or into the folder of --cache-dir."
