"""Starts the reference's worker process, loads its model, and sends it commands."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from mm_conformance.protocol.codec import digest
from mm_conformance.protocol.commands import (
    Command,
    Computed,
    Foresee,
    Load,
    Measure,
    ReferenceCode,
    WatchCores,
)
from mm_conformance.protocol.device_names import same_device
from mm_conformance.protocol.engine import EngineInfo, Setup
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import CHECK_ITSELF, Forecast, Sizes
from mm_conformance.recording.differences import words_for
from mm_conformance.recording.manifest import Manifest, of_reference
from mm_conformance.reports.progress import Progress
from mm_conformance.run.identity import (
    ModelFiles,
    RememberedFiles,
    changed_under_way,
    hub_commit,
)
from mm_conformance.run.workers import WorkerStarter
from mm_conformance.settings.config import SELF_REFERENCE, Config
from mm_conformance.storage.cache import SPARE_SHARE
from mm_conformance.worker.client import Worker, WorkerError
from mm_conformance.worker.registry import find_adapter

T = TypeVar("T")


class ReferenceWorker:
    """The reference in its worker process, which starts on first use and again after a crash.

    No result is cached on disk here: `CachedReference` does that. `revision` is the model's
    revision on the hub, and None means the config's revision.
    """

    def __init__(
        self,
        config: Config,
        progress: Progress,
        workers: WorkerStarter,
        model_files: RememberedFiles,
        revision: str | None,
    ) -> None:
        self._config, self._progress = config, progress
        self._workers, self._model_files = workers, model_files
        self._revision = revision or self._config.revision
        # Under `--reference self`, transformers still computes the embeddings that cases send.
        is_self = self._config.reference == SELF_REFERENCE
        self.name = "transformers" if is_self else self._config.reference
        self.adapter = find_adapter(self.name, "reference")
        self._worker: Worker | None = None
        self._info: EngineInfo | None = None
        self._cancelled = False
        self.on_import: Callable[[], None] | None = None
        """A function to call once, just before the worker first imports the reference."""

    @property
    def is_built_in(self) -> bool:
        """Whether the reference ships with mm-conformance, rather than being a plugin."""
        return self.adapter.is_built_in

    @functools.cached_property
    def identity(self) -> str:
        """The hash of the model's files, or for a model on the hub its commit."""
        if self._files:
            return self._files.identity
        return self._workers.hub.commit(self._config.model, self._revision, self._call)

    @functools.cached_property
    def lora(self) -> ModelFiles | None:
        """The files of the LoRA adapter, downloaded if needed. None if the run has no adapter."""
        snapshot = functools.partial(self._workers.hub.snapshot, self._call)
        return self._model_files.of_lora(self._config.lora, snapshot)

    @property
    def lora_identity(self) -> str | None:
        return self.lora.identity if self.lora else None

    @functools.cached_property
    def code(self) -> dict[str, str]:
        """A hash or version of each package that the reference would run, by its name."""
        return self._call(ReferenceCode(self.adapter))

    @functools.cached_property
    def manifest_before_loading(self) -> Manifest:
        """The digests of the model, code and settings that the reference's results depend on.

        For a plugin, the files that it reads while loading are still missing.
        """
        return of_reference(self._config, self.identity, self.code, self.lora_identity)

    def forecast(self, queries: Sequence[Query]) -> Forecast:
        """Return the reference's estimated time for a pass over each query, loading no weights.

        Raise `WorkerError` if the model would not load.
        """
        found = self._call(Foresee(self.adapter, self._setup, tuple(queries)))
        if self._config.reference_device != "cpu":
            self.release()  # The target may need all of that accelerator.
        return found

    def measure(self, queries: Sequence[Query], sample: str) -> Sizes:
        """Return the token counts of the queries' prompts and of `sample`, loading no weights."""
        return self._call(Measure(self.adapter, self._setup, tuple(queries), sample))

    def load(self) -> EngineInfo:
        """Load the model unless it is loaded, and return what the reference says about itself.

        Raise `WorkerError` if the reference is not in float32 or not as configured, or if its files
        or code have changed during the run.
        """
        if self._info is None:
            config = self._config
            self._progress.loading("the reference")
            info = self._call(Load(self.adapter, self._setup))
            is_placed = same_device(config.reference_device, info.device)
            if not is_placed or (info.dtype, info.layers) != ("float32", config.layers):
                raise WorkerError(
                    "usage",
                    f"--reference: {self.name} runs on {info.device} in {info.dtype} with "
                    f"{info.layers or 'all'} layers, which does not fit a reference for this run. "
                    "Use another reference.",
                )
            if config.lora and not info.lora:
                raise WorkerError(
                    "usage", f"--lora: {self.name} takes no adapter. Use another reference."
                )
            self.refuse_changed_files()
            now = self._call(ReferenceCode(self.adapter))
            for name, code in self.code.items():
                if now.get(name) != code:
                    raise changed_under_way(f"the reference's code in {words_for(name)}")
            self._info = info
        return self._info

    def ask(self, command: Command[T], *on_part: Callable[[Computed], None]) -> T:
        """Load the model if needed, send the command, and return the reply.

        `on_part` is called with each partial result. Raise `WorkerError` if the command fails, or
        if the model's files have changed during the run.
        """
        self.load()
        reply = self._call(command, *on_part)
        self.refuse_changed_files()
        return reply

    def refuse_changed_files(self) -> None:
        """Raise `WorkerError` if a file of the model or LoRA adapter changed during the run.

        Weights are mapped into memory, and so may be read long after the model has loaded.
        """
        for files in filter(None, (self._files, self.lora)):
            if file := self._model_files.changed_file(files):
                raise changed_under_way(file)

    def release(self) -> None:
        """End the worker's process, to free its memory. The next command starts a new process."""
        worker, self._worker, self._info = self._worker, None, None
        if worker:
            worker.close()

    def cancel(self) -> None:
        """Kill the worker for good, from any thread. Commands then raise `KeyboardInterrupt`."""
        self._cancelled = True
        if worker := self._worker:
            worker.kill()

    @property
    def _files(self) -> ModelFiles | None:
        return self._model_files.of_model(self._config.model)

    @property
    def _setup(self) -> Setup:
        config = self._config
        withheld = [CHECK_ITSELF] if self.is_built_in else []
        # A plugin's cache key is known only once the plugin has loaded.
        key = digest(self.manifest_before_loading) if self.is_built_in else None
        return Setup(
            config.model,
            hub_commit(self.identity),
            config.reference_device,
            options={
                n: value for n, value in config.reference_options.items() if n not in withheld
            },
            trust_remote_code=config.trust_remote_code,
            layers=config.layers,
            most_bytes=int(1e9 * (config.reference_gigabytes or 0)) or None,
            keeps_in=(str(config.cache_path), key) if key else None,
            lora=self.lora.model if self.lora else None,
            spare_bytes=int((config.cache_megabytes << 20) * SPARE_SHARE),
        )

    def _call(self, command: Command[T], *on_part: Callable[[Computed], None]) -> T:
        """Send a command without loading the model first, starting the process if needed."""
        config = self._config
        if self.on_import and isinstance(command, Foresee | Measure | Load):
            on_import, self.on_import = self.on_import, None
            self._call(WatchCores())  # Whatever `on_import` starts is no lasting competition.
            on_import()
        if self._worker is None and not self._cancelled:
            self._worker = self._workers.start("reference", "reference", config.reference_python)
        if self._cancelled or self._worker is None:
            self.release()
            raise KeyboardInterrupt
        seconds = config.load_timeout if command.is_loading else config.case_timeout
        try:
            return self._worker.call(command, seconds, *on_part)
        except WorkerError as error:
            if error.is_fatal:
                self.release()
            if self._cancelled:
                raise KeyboardInterrupt from None
            # An adapter's messages name a target's flags, so name the reference's flags instead.
            text = re.sub(r"^--(?:engine-)?(option|device):", r"--reference-\1:", str(error))
            error.args = (text.replace("--engine-python", "--reference-python"),)
            raise
