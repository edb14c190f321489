"""The default reference, which runs the model and its twins with Hugging Face transformers."""

import contextlib
import copy
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from mm_conformance.families.devices import devices_of, dtype_of
from mm_conformance.families.embedding import embeddings_of
from mm_conformance.families.generation import generate
from mm_conformance.families.loading import moved
from mm_conformance.families.routers import choosing
from mm_conformance.protocol.codec import Array, IdTable, digest
from mm_conformance.protocol.deviations import LayerCheck, WeightCheck
from mm_conformance.protocol.engine import (
    TOP_K,
    Answer,
    EngineInfo,
    Setup,
    SetupError,
    versions_of,
)
from mm_conformance.protocol.modules import Blame, Profile, Traced
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import Job, Scored, media_end
from mm_conformance.reference import forward
from mm_conformance.reference.arithmetic import computing_at
from mm_conformance.reference.disk_cache import DiskCache
from mm_conformance.reference.facts import model_facts, version_warnings
from mm_conformance.reference.forecast import forecast
from mm_conformance.reference.handed_weights import check_weights
from mm_conformance.reference.loading import load, plan_loading
from mm_conformance.reference.lora import adapting, read_adapter
from mm_conformance.reference.memo import EncoderMemo
from mm_conformance.reference.mistakes import constants_of, mistaken
from mm_conformance.reference.modules.blame import blame
from mm_conformance.reference.modules.conformity import check_layers
from mm_conformance.reference.modules.passes import Hooks, PinnedPasses
from mm_conformance.reference.modules.profile import MeasuredLayers, measure
from mm_conformance.reference.prefixes import Prefixes
from mm_conformance.reference.prompted import PromptedReference
from mm_conformance.reference.rope import logits_as_decoded
from mm_conformance.reference.routing import RouterControl, experts_of
from mm_conformance.reference.self_check import few_layers
from mm_conformance.reference.sweep import WeightSweep, mark_prefix_done
from mm_conformance.reference.sweep_groups import sweep_groups
from mm_conformance.reference.twin import build_twin

_MEMO_BYTES = 96 << 20
_MOST_TWINS = 4
# A prefix of fewer tokens than this is not shared between passes, since the second trip through the
# weights would cost more than sharing saves. A model with more parameters than `_LARGE_MODEL` may
# be streamed, which makes that trip cost more.
_SHORTEST_PREFIX, _LARGE_MODEL = 64, 3e9
# Prompts that begin alike differ in their last tokens, which hold the question and open the answer.
_PREFIX_STEP, _UNSHARED_END = 32, 24

T = TypeVar("T")


class TransformersReference(PromptedReference):
    """Scores answers with a transformers model. The setup's options go to `from_pretrained`."""

    forecast = staticmethod(forecast)

    def __init__(self, setup: Setup) -> None:
        place = setup.keeps_in
        disk_cache = DiskCache(setup.model, *place, setup.spare_bytes) if place else None
        super().__init__(setup)
        prompter, loading = self.prompter, plan_loading(setup, self.prompter)
        self.model, notes = load(loading)
        self._device, self._sweep_bytes = loading.device, loading.sweep_bytes
        self._lora = read_adapter(setup, self.model, loading.device)
        self._has_recipes = bool(loading.files)
        self._memo = EncoderMemo(
            _MEMO_BYTES, disk_cache, separate_tiles=prompter.profile.separate_tiles
        )
        self._prefixes = Prefixes(disk_cache)
        is_large = loading.outline.num_parameters() > _LARGE_MODEL
        self._shortest_prefix = _SHORTEST_PREFIX * (3 if is_large else 1)
        self._twins: dict[str, Any] = {}
        self._measured: MeasuredLayers | None = None
        self.info = EngineInfo(
            device=devices_of(self.model),
            dtype=dtype_of(self.model),
            versions=versions_of("transformers", "torch", "torchvision"),
            resizer=prompter.resizer,
            layers=setup.layers,
            notes=(*version_warnings(), *notes),
            lora=bool(self._lora),
        )
        facts = model_facts(prompter, self.model.get_output_embeddings().out_features)
        self.facts = replace(
            facts,
            storage=loading.stored.storage if loading.stored else None,
            experts=experts_of(self.model, prompter.active_experts),
            rope_switch=prompter.rope_scaling.switch if prompter.rope_scaling else None,
            constants=constants_of(self.model),
        )

    def generate(self, queries: Sequence[Query]) -> list[Answer]:
        def answer(query: Query) -> Answer:
            with (
                computing_at(self.model, Precision())
                if self._has_recipes
                else contextlib.nullcontext(),
                self._adapting(self.model, query),
            ):
                return generate(self.model, self.prompter, [query], TOP_K)[0]

        return [self._alone(functools.partial(answer, query)) for query in queries]

    def check_itself(self, query: Query) -> None:
        if not self._sweep_bytes:
            return super().check_itself(query)
        # The prefixes of a model with fewer layers must not be kept for later passes.
        prefixes, self._prefixes = self._prefixes, Prefixes(None)
        try:
            with few_layers(self.model, self.prompter.text_config.num_hidden_layers):
                return super().check_itself(query)
        except SetupError:  # The model may just not work with fewer layers, so try them all.
            pass
        finally:
            self._prefixes = prefixes
        return super().check_itself(query)

    def score(self, job: Job, ids: IdTable) -> Scored:
        return next(self.score_all([job]))(ids)

    def score_all(self, jobs: Sequence[Job]) -> Iterator[Callable[[IdTable], Scored]]:
        """Yield, for each job in order, a function from the wanted ids to the job's scores.

        If the weights are streamed, as many passes as fit in memory share one reading of them.
        """
        if not self._sweep_bytes:
            yield from (functools.partial(PromptedReference.score, self, job) for job in jobs)
            return
        groups = sweep_groups(jobs, self._sweep_bytes, self.prompter, self.facts.vocabulary_size)
        for together in groups:
            outcomes = self._sweep([functools.partial(self._pass, job) for job in together])
            for job, outcome in zip(together, outcomes, strict=True):
                yield functools.partial(self._scored, job, outcome.result)

    def _sweep(self, passes: Sequence[Callable[[], Any]]) -> list[Future[Any]]:
        sweep = WeightSweep(self.prompter.text_config.num_hidden_layers)
        outcomes = sweep.run(passes)
        print(f"A sweep of {len(passes)} passes read {sweep.reads} blocks of weights.")
        return outcomes

    def _alone(self, work: Callable[[], T]) -> T:
        """Run `work`.

        If the weights are streamed, give it its own sweep, which reports progress.
        """
        return cast(T, self._sweep([work])[0].result()) if self._sweep_bytes else work()

    def logits(self, job: Job, inputs: dict[str, Any], routers: RouterControl | None) -> Any:
        model, label = self._model_for(job)
        length = 0 if routers else self._shared_length(inputs, job)
        inputs = moved(inputs, self._device, getattr(torch, job.precision.dtype))
        variant = label + self._adapter_label(job.query)
        with (
            self._memo.serving(model, variant),
            self._adapting(model, job.query),
            mistaken(model, job.mistake),
            computing_at(model, job.precision),
            choosing(model, routers.choose) if routers else contextlib.nullcontext(),
        ):
            if length:
                start = forward.prefix_of(inputs, length)
                cache = self._prefixes.cache_for(model, start, variant, job.mistake)
                inputs = forward.after_prefix(model, inputs, length, cache)
                mark_prefix_done()
            return self._answer_logits(model, inputs, job)

    def _answer_logits(self, model: Any, inputs: dict[str, Any], job: Job) -> Any:
        def logits_of(tokens: Sequence[int]) -> Any:
            return forward.answer_logits(model, inputs, tokens, self.facts.placeholder_ids)

        if not (scaling := self.prompter.rope_scaling):
            return logits_of(job.tokens)
        length = inputs[forward.prompt_key(inputs)].shape[1]
        return logits_as_decoded(
            model, scaling, length, job.tokens, logits_of, is_fixed=job.fixed_rope
        )

    def profile(self, traced: Traced, seconds: float) -> Profile:
        """Return the errors of the target's traced tensors against the reference's, layer by layer,
        and the tensor at which a fault enters.

        The result is also kept for `blame`. Raise `Refusal` if the comparison takes more than
        `seconds`.
        """
        self._measured = measure(self._passes(traced, seconds), self.model)
        return self._measured.profile

    def check_layers(self, traced: Traced) -> LayerCheck:
        """Return how far the target's traced layers are from the reference's, on its own inputs."""
        return check_layers(self._passes(traced, math.inf), self.model)

    def check_weights(self, file: str, precision: Precision) -> WeightCheck:
        """Return how far the target's dequantised weights in `file` are from the model's."""
        return check_weights(self.model, file, precision)

    def blame(self, traced: Traced, seconds: float, reproducer: str | None) -> Blame:
        """Find the module that accounts for the suspect tensor of the latest `profile` call.

        The tensors of a wrong module or wrong media are written to the folder `reproducer`, if it
        is given. Raise `Refusal` if the search takes more than `seconds`.
        """
        assert self._measured is not None
        folder = Path(reproducer) if reproducer else None
        return blame(self._passes(traced, seconds), self._measured, folder)

    def _passes(self, traced: Traced, seconds: float) -> PinnedPasses:
        def hooked(job: Job, hooks: Hooks) -> tuple[Any, RouterControl | None]:
            return self._alone(functools.partial(self._hooked_pass, job, hooks))

        return PinnedPasses(self.model, hooked, traced, time.monotonic() + seconds)

    def _hooked_pass(self, job: Job, hooks: Hooks) -> tuple[Any, RouterControl | None]:
        """Run a pass with `hooks` and no caches, over all but the answer's last token.

        Return the logits, or None if a hook ended the pass, and the routers, or None without
        experts.
        """
        (inputs, prompt_ids), tokens = self._inputs(job), job.tokens[:-1]
        count, experts, logits = len(prompt_ids) + len(tokens), self.facts.experts, None
        job = replace(job, routing=None if job.routing is None else job.routing[:count])
        model = self._model_for(job)[0]
        routers = RouterControl(experts, job, count) if experts else None
        inputs = moved(inputs, self._device, getattr(torch, job.precision.dtype))
        with (
            self._adapting(model, job.query),
            choosing(model, routers.choose) if routers else contextlib.nullcontext(),
            hooks(model),
            computing_at(model, job.precision),
        ):
            logits = self._answer_logits(model, inputs, replace(job, tokens=tokens))
        return logits, routers

    def _model_for(self, job: Job) -> tuple[Any, str]:
        """Return the model or twin that runs the job, and a label for its precision and weights.

        If the weights are streamed, the model is a fresh copy that shares them.
        """
        label = digest([job.precision, job.weights and Path(job.weights).name])
        model = self._variant(job, label)
        if self._sweep_bytes:
            # Passes put hooks and state on the model, so each pass of a sweep gets a copy. The
            # copies share their weights.
            model = copy.deepcopy(model, {id(model.config): model.config})
        return model, label

    def embed(self, query: Query) -> dict[str, Array]:
        inputs, found = moved(self.prompter.encode([query]), self._device, torch.float32), {}

        def up_to_the_decoder() -> None:
            with (
                self._memo.serving(
                    self.model, digest([Precision(), None]) + self._adapter_label(query)
                ),
                self._adapting(self.model, query),
                computing_at(self.model, Precision()),
            ):
                found.update(embeddings_of(self.model, self.prompter, inputs))

        self._alone(up_to_the_decoder)
        return found

    def _adapting(self, model: Any, query: Query) -> contextlib.AbstractContextManager[None]:
        return adapting(model, self._lora if query.lora else {})

    def _adapter_label(self, query: Query) -> str:
        return " lora" if self._lora and query.lora else ""

    def _variant(self, job: Job, label: str) -> Any:
        if job.precision == Precision() and job.weights is None:
            return self.model
        twin = self._twins.pop(label, None)
        if twin is None:
            twin = build_twin(self.model, job.precision, job.weights)
        self._twins = dict([*self._twins.items(), (label, twin)][-_MOST_TWINS:])
        return twin

    def _shared_length(self, inputs: dict[str, Any], job: Job) -> int:
        """Return the length of the prompt's prefix whose KV cache passes can share, or 0 for none.

        The prefix ends with the last media token. In a job without media that `shares_prefix`, it
        is a multiple of 32 tokens, and ends well before the prompt does. It depends on the job
        alone, so that a score does not depend on what was scored before. Nothing is shared if the
        prefix is short or is the whole prompt, if the family is not marked as safe to split a
        prompt (`plain_positions`), or if RoPE depends on the length.
        """
        if not self.prompter.profile.plain_positions or self.prompter.rope_scaling:
            return 0
        ids = inputs["input_ids"][0].tolist()
        length = media_end(ids, self.facts.placeholder_ids)
        if job.shares_prefix and not job.query.media:
            length = (len(ids) - _UNSHARED_END) // _PREFIX_STEP * _PREFIX_STEP
        return length if self._shortest_prefix <= length < len(ids) else 0
