"""Puts a cache in front of the reference, whose model is then loaded only on the first miss."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mm_conformance.protocol.codec import Array, MalformedError, digest, from_data, to_data
from mm_conformance.protocol.commands import (
    BlameModule,
    CheckItself,
    CheckLayers,
    CheckMedia,
    CheckWeights,
    Computed,
    Embed,
    Facts,
    FilesRead,
    Generate,
    ProfileLayers,
    PromptIds,
    Score,
    Vocabulary,
)
from mm_conformance.protocol.deviations import LayerCheck, WeightCheck
from mm_conformance.protocol.engine import Answer, EngineInfo
from mm_conformance.protocol.modules import Blame, Profile, Traced
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.query import Media, Query
from mm_conformance.protocol.reference import Job, Pass, Scored
from mm_conformance.protocol.resizers import scaled_as_on
from mm_conformance.recording.entries import ReferenceLoaded
from mm_conformance.recording.manifest import Manifest, of_files
from mm_conformance.run.identity import (
    hashes_of,
)
from mm_conformance.run.score.reference_worker import ReferenceWorker
from mm_conformance.settings.config import Config
from mm_conformance.storage.cache import Cache


class CachedReference:
    """The reference model, with its results kept in a cache on disk from run to run."""

    def __init__(self, worker: ReferenceWorker, config: Config, cache: Cache) -> None:
        self._config, self._cache = config, cache
        self.worker = worker

    @functools.cached_property
    def manifest(self) -> Manifest:
        """The digests of the model, code and settings that the reference's results depend on.

        For a plugin, this covers the files that it reads too, and finding those may load the model.
        """
        known = self.worker.manifest_before_loading
        if self.worker.is_built_in:
            return known
        # Only loading shows all that a plugin reads, so the cache remembers which files those were.
        key = digest([known, self.worker.adapter.location, str(Path.cwd()), "files"])
        read = self._cache.get(key)
        if read is None or hashes_of(read["paths"]) != read["hashes"]:
            paths = self.worker.ask(FilesRead(with_modules=True))
            read = {"paths": paths, "hashes": hashes_of(paths)}
            self._cache.put(key, read)
        return known | Manifest(reference=of_files("", read["hashes"]))

    @functools.cached_property
    def loaded(self) -> ReferenceLoaded:
        """The recording's entry that describes the reference and the facts of its model."""
        key = digest([self._key, "facts"])
        with contextlib.suppress(MalformedError):
            return replace(
                from_data(ReferenceLoaded, self._cache.get(key)), engine=self.worker.name
            )
        info, facts = self.worker.load(), self.worker.ask(Facts())
        loaded = ReferenceLoaded(self.worker.name, self.worker.identity, info, facts, self.manifest)
        self._cache.put(key, to_data(loaded))
        return loaded

    @functools.cached_property
    def vocabulary(self) -> list[str]:
        """The text of each of the model's tokens, in the order of their ids."""
        key = digest([self._key, "vocabulary"])
        if known := self._cache.get(key):
            return list(known["pieces"])
        pieces = list(self.worker.ask(Vocabulary()))
        self._cache.put(key, {"pieces": pieces})
        return pieces

    def key(self, job: Job) -> str:
        """Return the key under which the cache keeps the scores of a forward pass.

        The key covers the reference's manifest and the job, but not which token ids were scored.
        """
        # The weights' file is named by its hash, and lies elsewhere on another machine.
        weights = job.weights and job.weights.rpartition("/")[2]
        content = replace(job, query=self._content(job.query), weights=weights)
        return digest([self._key, "score", content, job.query.for_the_template])

    def remembered(self, key: str) -> Scored | None:
        """Return the cached scores for a key, or None if they are missing or damaged."""
        with contextlib.suppress(MalformedError):
            return from_data(Scored, self._cache.get(key))
        return None

    def remember(self, key: str, scored: Scored) -> None:
        """Store scores in the cache. Raise instead if the model's files changed during the run."""
        self.worker.refuse_changed_files()
        self._cache.put(key, {**to_data(scored), "ids": scored.ids.astype(np.int32)})

    def score(self, passes: Sequence[Pass], on_part: Callable[[Computed], None]) -> None:
        """Run the passes in the worker, and call `on_part` with the result of each as it ends.

        This method neither reads nor writes the cache. `compute` does both.
        """
        bare = (replace(p, job=replace(p.job, query=self._content(p.job.query))) for p in passes)
        self.worker.ask(Score(tuple(bare)), on_part)

    def prompt_ids(self, query: Query) -> Sequence[int]:
        """Return the token ids of the prompt that the reference builds for the query."""
        key = digest([self._key, "prompt", self._content(query), query.for_the_template])
        if (known := self._cache.get(key)) is None:
            known = {"ids": self.worker.ask(PromptIds(self._content(query)))}
            self._cache.put(key, known)
        return list(known["ids"])

    def check(self, query: Query) -> None:
        """Raise `WorkerError` if the model's processor would cut the query's media short."""
        key = digest([self._key, "check", self._content(query)])
        if self._cache.get(key) is None:
            self.worker.ask(CheckMedia(self._content(query)))
            self._cache.put(key, {})

    def check_itself(self, query: Query) -> int:
        """Run the reference's self-check on the query, and return its peak memory in megabytes.

        The reference generates a few tokens, and `WorkerError` is raised unless its scoring pass
        gives the same logprobs. Nothing is cached.
        """
        return self.worker.ask(CheckItself(self._content(query)))

    def embed(
        self, item: Media, query: Query, target: EngineInfo | None = None
    ) -> dict[str, Array]:
        """Return the reference's embeddings for one piece of the query's media.

        If `target` is given, pictures are scaled as they are when that target's answers are scored.
        """
        alone = query.of_only(item)
        alone = scaled_as_on(target, self.loaded.facts, alone) if target else alone
        key = digest([self._key, "embed", self._content(alone)])
        if (embeddings := self._cache.get(key)) is None:
            embeddings = self.worker.ask(Embed(alone))
            self._cache.put(key, embeddings)
        return embeddings

    def answer(self, query: Query) -> Answer:
        """Return the reference's own greedy answer, which costs a forward pass for each token."""
        query = replace(
            self._content(query), max_tokens=query.max_tokens, ignore_eos=query.ignore_eos
        )
        key = digest([self._key, "answer", query, query.for_the_template])
        with contextlib.suppress(MalformedError):
            return from_data(Answer, self._cache.get(key))
        (answer,) = self.worker.ask(Generate((query,))).answers
        self._cache.put(key, to_data(answer))
        return answer

    def profile(self, traced: Traced, seconds: float) -> Profile:
        """Compare each traced layer of the target with the reference's, within `seconds`."""
        return self.worker.ask(ProfileLayers(self._bare(traced), seconds))

    def check_layers(self, traced: Traced) -> LayerCheck:
        """Return how far each traced layer of the target is from the reference's."""
        return self.worker.ask(CheckLayers(self._bare(traced)))

    def check_weights(self, file: Path, precision: Precision) -> WeightCheck:
        """Return how far a target's dequantised weights in `file` are from the model's."""
        key = digest([self._key, "weights", file.name, precision])
        with contextlib.suppress(MalformedError):
            return from_data(WeightCheck, self._cache.get(key))
        found = self.worker.ask(CheckWeights(str(file), precision))
        self._cache.put(key, to_data(found))
        return found

    def blame(self, traced: Traced, seconds: float, reproducer: str | None) -> Blame:
        """Return what is at fault for the tensor that the last call of `profile` found suspect.

        The fault may lie in a module, between modules, or in an input. `reproducer` is the folder
        in which to save a wrong module's tensors, or None to save none.
        """
        return self.worker.ask(BlameModule(self._bare(traced), seconds, reproducer))

    def release(self) -> None:
        """End the reference's process, to free its memory. The next miss starts a new process."""
        self.worker.release()

    @functools.cached_property
    def _key(self) -> str:
        """The part of every cache key that identifies this reference and its model."""
        return digest(self.manifest)

    def _bare(self, traced: Traced) -> Traced:
        """Return the trace with its queries cut down to what the scores depend on."""

        def bare(job: Job) -> Job:
            return replace(job, query=self._content(job.query))

        return replace(traced, job=bare(traced.job), twin=traced.twin and bare(traced.twin))

    def _content(self, query: Query) -> Query:
        """Return the query with the fields blanked that cannot change a score.

        These are the token limit, `ignore_eos`, the sampling parameters, the media's encoded files
        and embeddings, and a date or LoRA flag that has no effect on this model.
        """
        media = tuple(replace(m, file=None, mime_type="", embeddings=None) for m in query.media)
        date = query.date if query.date and self.loaded.facts.dated_template else None
        lora = query.lora and bool(self._config.lora)
        query = replace(query, max_tokens=0, ignore_eos=False, sampling=None)
        return replace(query, media=media, date=date, lora=lora)
