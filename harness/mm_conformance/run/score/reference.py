"""The reference behind its cache. Its model is loaded only on the first miss."""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np

from mm_conformance.protocol.codec import Array, MalformedError, digest, from_data, to_data
from mm_conformance.protocol.commands import (
    BlameModule,
    CheckItself,
    CheckMedia,
    Command,
    Computed,
    Embed,
    Facts,
    FilesRead,
    Foresee,
    Generate,
    HubCommit,
    Load,
    Measure,
    ProfileLayers,
    PromptIds,
    ReferenceCode,
    Score,
    Vocabulary,
)
from mm_conformance.protocol.device_names import same_device
from mm_conformance.protocol.engine import Answer, EngineInfo, Setup
from mm_conformance.protocol.modules import Blame, Profile, Traced
from mm_conformance.protocol.query import Media, Query
from mm_conformance.protocol.reference import CHECK_ITSELF, Forecast, Job, Pass, Scored, Sizes
from mm_conformance.protocol.resizers import scaled_as_on
from mm_conformance.recording.differences import words_for
from mm_conformance.recording.entries import ReferenceLoaded
from mm_conformance.recording.manifest import Manifest, of_files, of_reference
from mm_conformance.reports.progress import Progress
from mm_conformance.run.identity import (
    ModelFiles,
    RememberedFiles,
    changed_under_way,
    hashes_of,
    hub_commit,
)
from mm_conformance.run.workers import WorkerStarter
from mm_conformance.settings.config import SELF_REFERENCE, Config
from mm_conformance.storage.cache import Cache
from mm_conformance.worker.client import Worker, WorkerError
from mm_conformance.worker.registry import find_adapter

T = TypeVar("T")


class ReferenceNeeds(Protocol):
    """The parts of a run that the reference uses. What `open_session` returns has all of them."""

    @property
    def config(self) -> Config: ...
    @property
    def cache(self) -> Cache: ...
    @property
    def progress(self) -> Progress: ...
    @property
    def workers(self) -> WorkerStarter: ...
    @property
    def model_files(self) -> RememberedFiles: ...


class CachedReference:
    def __init__(self, needs: ReferenceNeeds, revision: str | None = None) -> None:
        self._config, self._cache, self._progress = needs.config, needs.cache, needs.progress
        self._workers, self._model_files = needs.workers, needs.model_files
        self._revision = revision or self._config.revision
        # Against itself, an engine still needs someone to compute its embeddings.
        is_self = self._config.reference == SELF_REFERENCE
        self._name = "transformers" if is_self else self._config.reference
        self._adapter = find_adapter(self._name, "reference")
        self._worker: Worker | None = None
        self._info: EngineInfo | None = None
        self._cancelled = False

    @functools.cached_property
    def identity(self) -> str:
        if self._files:
            return self._files.identity
        return self._call(HubCommit(self._config.model, self._revision))

    @functools.cached_property
    def lora(self) -> ModelFiles | None:
        return self._model_files.of_lora(self._config.lora, self._call)

    @property
    def lora_identity(self) -> str | None:
        return self.lora.identity if self.lora else None

    @functools.cached_property
    def code(self) -> dict[str, str]:
        """As far as can be told without loading it."""
        return self._call(ReferenceCode(self._adapter))

    @functools.cached_property
    def manifest(self) -> Manifest:
        known = of_reference(self._config, self.identity, self.code, self.lora_identity)
        if self.is_built_in:
            return known
        # Only loading shows all that a plugin reads, so the cache remembers which files those were.
        key = digest([known, self._adapter.location, str(Path.cwd()), "files"])
        read = self._cache.get(key)
        if read is None or hashes_of(read["paths"]) != read["hashes"]:
            paths = self._ask(FilesRead(with_modules=True))
            read = {"paths": paths, "hashes": hashes_of(paths)}
            self._cache.put(key, read)
        return known | Manifest(reference=of_files("", read["hashes"]))

    @functools.cached_property
    def loaded(self) -> ReferenceLoaded:
        key = digest([self._key, "facts"])
        with contextlib.suppress(MalformedError):
            return replace(from_data(ReferenceLoaded, self._cache.get(key)), engine=self._name)
        info, facts = self._load(), self._ask(Facts())
        loaded = ReferenceLoaded(self._name, self.identity, info, facts, self.manifest)
        self._cache.put(key, to_data(loaded))
        return loaded

    @functools.cached_property
    def vocabulary(self) -> list[str]:
        key = digest([self._key, "vocabulary"])
        if known := self._cache.get(key):
            return list(known["pieces"])
        pieces = list(self._ask(Vocabulary()))
        self._cache.put(key, {"pieces": pieces})
        return pieces

    def forecast(self, queries: Sequence[Query]) -> Forecast:
        """Raises if it could not load."""
        found = self._call(Foresee(self._adapter, self._setup, tuple(queries)))
        if self._config.reference_device != "cpu":
            self.release()  # The target may need all of that card.
        return found

    def measure(self, queries: Sequence[Query], sample: str) -> Sizes:
        return self._call(Measure(self._adapter, self._setup, tuple(queries), sample))

    def key(self, job: Job) -> str:
        # The weights' file is named by its hash, and lies elsewhere on another machine.
        weights = job.weights and job.weights.rpartition("/")[2]
        content = replace(job, query=self._content(job.query), weights=weights)
        return digest([self._key, "score", content, job.query.for_the_template])

    def remembered(self, key: str) -> Scored | None:
        with contextlib.suppress(MalformedError):
            return from_data(Scored, self._cache.get(key))
        return None

    def remember(self, key: str, scored: Scored) -> None:
        self._refuse_changed_files()
        self._cache.put(key, {**to_data(scored), "ids": scored.ids.astype(np.int32)})

    def score(self, passes: Sequence[Pass], on_part: Callable[[Computed], None]) -> None:
        """Past the cache: `compute` says what is missing there."""
        bare = (replace(p, job=replace(p.job, query=self._content(p.job.query))) for p in passes)
        self._ask(Score(tuple(bare)), on_part)

    def prompt_ids(self, query: Query) -> Sequence[int]:
        key = digest([self._key, "prompt", self._content(query), query.for_the_template])
        if (known := self._cache.get(key)) is None:
            known = {"ids": self._ask(PromptIds(self._content(query)))}
            self._cache.put(key, known)
        return list(known["ids"])

    def check(self, query: Query) -> None:
        """Raises if the model would not get all of the query's media."""
        key = digest([self._key, "check", self._content(query)])
        if self._cache.get(key) is None:
            self._ask(CheckMedia(self._content(query)))
            self._cache.put(key, {})

    def check_itself(self, query: Query) -> int:
        """Past the cache. Returns the megabytes that the reference has come to hold."""
        return self._ask(CheckItself(self._content(query)))

    def embed(
        self, item: Media, query: Query, target: EngineInfo | None = None
    ) -> dict[str, Array]:
        """Of the pixels that answers of `target` are scored with."""
        alone = query.of_only(item)
        alone = scaled_as_on(target, self.loaded.facts, alone) if target else alone
        key = digest([self._key, "embed", self._content(alone)])
        if (embeddings := self._cache.get(key)) is None:
            embeddings = self._ask(Embed(alone))
            self._cache.put(key, embeddings)
        return embeddings

    def answer(self, query: Query) -> Answer:
        """The reference's own greedy answer, which costs a pass for each token."""
        query = replace(
            self._content(query), max_tokens=query.max_tokens, ignore_eos=query.ignore_eos
        )
        key = digest([self._key, "answer", query, query.for_the_template])
        with contextlib.suppress(MalformedError):
            return from_data(Answer, self._cache.get(key))
        (answer,) = self._ask(Generate((query,))).answers
        self._cache.put(key, to_data(answer))
        return answer

    def profile(self, traced: Traced, seconds: float) -> Profile:
        return self._ask(ProfileLayers(self._bare(traced), seconds))

    def blame(self, traced: Traced, seconds: float, reproducer: str | None) -> Blame:
        return self._ask(BlameModule(self._bare(traced), seconds, reproducer))

    def release(self) -> None:
        """Frees its memory. It starts again when it is needed."""
        worker, self._worker, self._info = self._worker, None, None
        if worker:
            worker.close()

    def cancel(self) -> None:
        """From any thread, and for good."""
        self._cancelled = True
        if worker := self._worker:
            worker.kill()

    @property
    def _files(self) -> ModelFiles | None:
        return self._model_files.of_model(self._config.model)

    @functools.cached_property
    def _key(self) -> str:
        return digest(self.manifest)

    def _bare(self, traced: Traced) -> Traced:
        def bare(job: Job) -> Job:
            return replace(job, query=self._content(job.query))

        return replace(traced, job=bare(traced.job), twin=traced.twin and bare(traced.twin))

    def _content(self, query: Query) -> Query:
        """Only what a score depends on."""
        media = tuple(replace(m, file=None, mime_type="", embeddings=None) for m in query.media)
        date = query.date if query.date and self.loaded.facts.dated_template else None
        lora = query.lora and bool(self._config.lora)
        return replace(query, media=media, max_tokens=0, ignore_eos=False, date=date, lora=lora)

    @property
    def _setup(self) -> Setup:
        config, own = self._config, [CHECK_ITSELF] * self.is_built_in
        return Setup(
            config.model,
            hub_commit(self.identity),
            config.reference_device,
            options={n: value for n, value in config.reference_options.items() if n not in own},
            trust_remote_code=config.trust_remote_code,
            layers=config.layers,
            most_bytes=int(1e9 * (config.reference_gigabytes or 0)) or None,
            # A plugin's key is known only once it has loaded.
            keeps_in=(str(config.cache_path), self._key) if self.is_built_in else None,
            lora=self.lora.model if self.lora else None,
        )

    @property
    def is_built_in(self) -> bool:
        return self._adapter.module.startswith("mm_conformance.")

    def _load(self) -> EngineInfo:
        if self._info is None:
            config = self._config
            self._progress.loading("the reference")
            info = self._call(Load(self._adapter, self._setup))
            is_placed = same_device(config.reference_device, info.device)
            if not is_placed or (info.dtype, info.layers) != ("float32", config.layers):
                raise WorkerError(
                    "usage",
                    f"--reference: {self._name} runs on {info.device} in {info.dtype} with "
                    f"{info.layers or 'all'} layers, as no reference may. Use another.",
                )
            if config.lora and not info.lora:
                raise WorkerError(
                    "usage", f"--lora: {self._name} takes no adapter. Use another reference."
                )
            self._refuse_changed_files()
            now = self._call(ReferenceCode(self._adapter))
            for name in (name for name, code in self.code.items() if now.get(name) != code):
                raise changed_under_way(f"the reference's code in {words_for(name)}")
            self._info = info
        return self._info

    def _ask(self, command: Command[T], *on_part: Callable[[Computed], None]) -> T:
        self._load()
        reply = self._call(command, *on_part)
        self._refuse_changed_files()
        return reply

    def _refuse_changed_files(self) -> None:
        """Weights are mapped, and so may be read long after the model has loaded."""
        for files in filter(None, (self._files, self.lora)):
            if file := self._model_files.changed_file(files):
                raise changed_under_way(file)

    def _call(self, command: Command[T], *on_part: Callable[[Computed], None]) -> T:
        config = self._config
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
            # Adapters word these for a target.
            error.args = (
                re.sub(r"^--(?:engine-)?(option|device):", r"--reference-\1:", str(error)),
            )
            raise
