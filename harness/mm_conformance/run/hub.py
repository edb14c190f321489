"""Asks the Hugging Face hub about a run's models, and tells the user of downloads and outages."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mm_conformance.protocol.commands import Command, LookUp, Snapshot
from mm_conformance.protocol.hub_files import NO_WEIGHTS, ONNX_PARTS, SNAPSHOT, HubModel, Use
from mm_conformance.reports.progress import Progress
from mm_conformance.settings.config import Config
from mm_conformance.settings.target import Target
from mm_conformance.storage.sizes import spoken_size

Call = Callable[[Command[Any]], Any]
"""A function that sends a command to a worker, and returns the reply."""


class Hub:
    """Remembers what one run has learnt from the hub, so that it asks about each model once."""

    def __init__(self, config: Config, progress: Progress) -> None:
        self._config, self._progress = config, progress
        self._known: dict[str, HubModel] = {}
        self.notes: list[str] = []
        """A sentence for the reports on each model whose copy was used since the hub was away."""

    @property
    def variables(self) -> dict[str, str]:
        """The variables for a new worker, which keep it from waiting for a hub that is away."""
        return {"HF_HUB_OFFLINE": "1"} if self.notes else {}

    def commit(self, model: str, revision: str | None, call: Call) -> str:
        """Return the commit of the model's revision, and announce what loading it will download.

        Raise `WorkerError` if neither the hub nor this machine has the model.
        """
        if model not in self._known:
            uses = [use for name, use in uses_of(self._config) if name == model]
            self._known[model] = found = call(LookUp(model, revision, tuple(uses)))
            if found.unreachable:
                self.notes.append(
                    f"The Hugging Face hub could not be reached ({found.unreachable}), so this "
                    f"machine's copy of {model} was used, at commit {found.commit[:7]}."
                )
                self._progress.say(self.notes[-1])
            if found.missing:
                size = spoken_size(sum(found.missing.values()))
                self._progress.say(f"Loading {model} will download {size}.")
        return self._known[model].commit

    def snapshot(self, call: Call, command: Snapshot) -> str:
        """Return the local folder of a model's files, which are announced and downloaded first."""
        if Path(command.model).is_dir():
            return command.model
        commit = self.commit(command.model, command.revision, call)
        found = self._known[command.model]
        return found.folder if found.unreachable else str(call(Snapshot(command.model, commit)))


def uses_of(config: Config) -> Sequence[tuple[str, Use]]:
    """Return the name or folder of each model and adapter in a run, with each of its users."""

    def pairs() -> Iterator[tuple[str, Use]]:
        yield config.model, Use()
        yield from ((target.model or config.model, _use_by(target)) for target in config.targets)
        if config.lora:
            yield config.lora, Use(SNAPSHOT)

    return list(pairs())


def _use_by(target: Target) -> Use:
    is_elsewhere = target.engine_name == "openai" and not target.options.get("command")
    if target.is_loaded or is_elsewhere:
        return Use(NO_WEIGHTS)
    variant = target.options.get("variant", "")
    variants = variant if isinstance(variant, dict) else dict.fromkeys(ONNX_PARTS, variant)
    return Use(target.engine_name, {str(part): str(suffix) for part, suffix in variants.items()})
