"""transformers as the reference and its twins."""

import contextlib
import copy
import functools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch

from mm_conformance.families.devices import devices_of, dtype_of
from mm_conformance.families.embedding import embeddings_of
from mm_conformance.families.generation import generate
from mm_conformance.families.loading import moved
from mm_conformance.families.routers import choosing
from mm_conformance.protocol.codec import Array, IdTable, digest
from mm_conformance.protocol.engine import (
    TOP_K,
    Answer,
    EngineInfo,
    Refusal,
    Setup,
    SetupError,
    versions_of,
)
from mm_conformance.protocol.modules import Blame, Profile, Traced
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import Job, Scored, UnfitError
from mm_conformance.reference import forward
from mm_conformance.reference.arithmetic import Arithmetic
from mm_conformance.reference.facts import model_facts, version_warnings
from mm_conformance.reference.forecast import forecast
from mm_conformance.reference.loading import load, plan_loading
from mm_conformance.reference.lora import adapting, read_adapter
from mm_conformance.reference.memo import EncoderMemo
from mm_conformance.reference.modules.blame import blame
from mm_conformance.reference.modules.passes import Hooks, Passes
from mm_conformance.reference.modules.profile import Measured, measure
from mm_conformance.reference.prompted import PromptedReference
from mm_conformance.reference.recent import Recent
from mm_conformance.reference.rope import logits_as_decoded
from mm_conformance.reference.routing import Routers, experts_of
from mm_conformance.reference.self_check import few_layers
from mm_conformance.reference.shelf import Shelf
from mm_conformance.reference.sweep import Sweep, begin_again
from mm_conformance.reference.twin import build_twin

_MEMO_BYTES = 96 << 20
_PREFIX_BYTES = 96 << 20
_MOST_TWINS = 4
# Below this many tokens, a second way through the weights costs more than sharing them saves. For
# a large model, which may be streamed, that way costs more.
_SHORTEST_PREFIX, _LARGE_MODEL = 64, 3e9

T = TypeVar("T")


class TransformersReference(PromptedReference):
    """Options go to `from_pretrained`."""

    forecast = staticmethod(forecast)

    def __init__(self, setup: Setup) -> None:
        shelf = Shelf(setup.model, *setup.keeps_in) if setup.keeps_in else None
        super().__init__(setup)
        prompter, loading = self.prompter, plan_loading(setup, self.prompter)
        self.model, notes = load(loading)
        self._device, self._sweep_bytes = loading.device, loading.sweep_bytes
        self._lora = read_adapter(setup, self.model, loading.device)
        self._has_recipes = bool(loading.files)
        self._memo = EncoderMemo(_MEMO_BYTES, shelf, separate_tiles=prompter.profile.separate_tiles)
        self._prefixes = Recent(_PREFIX_BYTES)
        is_large = loading.outline.num_parameters() > _LARGE_MODEL
        self._shortest_prefix = _SHORTEST_PREFIX * (3 if is_large else 1)
        self._twins: dict[str, Any] = {}
        self._measured: Measured | None = None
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
        )

    def generate(self, queries: Sequence[Query]) -> list[Answer]:
        def answer(query: Query) -> Answer:
            with (
                self._arithmetic(self.model, Precision())
                if self._has_recipes
                else contextlib.nullcontext(),
                self._adapting(self.model, query),
            ):
                return generate(self.model, self.prompter, [query], TOP_K)[0]

        return [self._alone(functools.partial(answer, query)) for query in queries]

    def check_itself(self, query: Query) -> None:
        if not self._sweep_bytes:
            return super().check_itself(query)
        try:
            with few_layers(self.model, self.prompter.text_config.num_hidden_layers):
                return super().check_itself(query)
        except SetupError:  # It may only be that this model cannot do with fewer.
            pass
        finally:
            self._prefixes = Recent(_PREFIX_BYTES)
        return super().check_itself(query)

    def score(self, job: Job, ids: IdTable) -> Scored:
        return next(self.score_all([job]))(ids)

    def score_all(self, jobs: Sequence[Job]) -> Iterator[Callable[[IdTable], Scored]]:
        """Streamed, as many passes as memory holds share one sweep of the weights."""
        if not self._sweep_bytes:
            yield from (functools.partial(PromptedReference.score, self, job) for job in jobs)
            return
        waiting = deque(jobs)
        while waiting:
            together, room, encoded = list[Job](), self._sweep_bytes, set[str]()
            while waiting and (
                (room := room - self._bytes_of_a_pass(waiting[0], encoded)) > 0 or not together
            ):
                together.append(waiting.popleft())
            outcomes = self._sweep([functools.partial(self._pass, job) for job in together])
            for job, outcome in zip(together, outcomes, strict=True):
                yield functools.partial(self._scored, job, outcome.result)

    def _sweep(self, passes: Sequence[Callable[[], Any]]) -> list[Future[Any]]:
        sweep = Sweep(self.prompter.text_config.num_hidden_layers)
        outcomes = sweep.run(passes)
        print(f"A sweep of {len(passes)} passes read {sweep.reads} blocks of weights.")
        return outcomes

    def _alone(self, work: Callable[[], T]) -> T:
        """Streamed, in a sweep of its own, which reports its progress."""
        return cast(T, self._sweep([work])[0].result()) if self._sweep_bytes else work()

    def _bytes_of_a_pass(self, job: Job, encoded: set[str]) -> int:
        """What it holds while it waits: for each token, a few rows of the widest layer.

        `encoded` tells the media that an earlier pass encodes for it, and gains this one's.
        """
        try:
            inputs = self.prompter.encode([job.query])
        except (Refusal, UnfitError, ValueError):  # The pass itself raises that again.
            return 0
        config, rows = self.prompter.text_config, len(job.tokens) + 1
        tokens = inputs[forward.prompt_key(inputs)].shape[1] + rows
        widest = max(getattr(config, "intermediate_size", 0) or 0, 4 * config.hidden_size)
        tensors = [value for value in inputs.values() if torch.is_tensor(value)]
        held = sum(each.nbytes for each in tensors) + 8 * rows * self.facts.vocabulary_size
        if (media := _media_key(job)) not in encoded:
            encoded.add(media)
            held += 20 * sum(each.nbytes for each in tensors if each.is_floating_point())
        return int(20 * tokens * widest + held)

    def logits(self, job: Job, inputs: dict[str, Any], routers: Routers | None) -> Any:
        model, label = self._model_for(job)
        length = 0 if routers else self._shared_length(inputs)
        inputs = moved(inputs, self._device, getattr(torch, job.precision.dtype))
        with (
            self._memo.serving(model, label + self._adapter_label(job.query)),
            self._adapting(model, job.query),
            self._arithmetic(model, job.precision),
            choosing(model, routers.choose) if routers else contextlib.nullcontext(),
        ):
            if length:
                start = inputs["input_ids"][0, :length].tolist()
                key = digest([start, _media_key(job)])
                cache = self._prefixes.get(key, lambda: forward.prefix_cache(model, inputs, length))
                inputs = forward.after_prefix(model, inputs, length, cache)
                begin_again()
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
        self._measured = measure(self._passes(traced, seconds), self.model)
        return self._measured.profile

    def blame(self, traced: Traced, seconds: float, reproducer: str | None) -> Blame:
        """For the suspect of the last profile."""
        assert self._measured is not None
        folder = Path(reproducer) if reproducer else None
        return blame(self._passes(traced, seconds), self._measured, folder)

    def _passes(self, traced: Traced, seconds: float) -> Passes:
        def hooked(job: Job, hooks: Hooks) -> tuple[Any, Routers | None]:
            return self._alone(functools.partial(self._hooked_pass, job, hooks))

        return Passes(self.model, hooked, traced, time.monotonic() + seconds)

    def _hooked_pass(self, job: Job, hooks: Hooks) -> tuple[Any, Routers | None]:
        """Over the tokens that the target has computed on, with nothing remembered."""
        (inputs, prompt_ids), tokens = self._inputs(job), job.tokens[:-1]
        count, experts, logits = len(prompt_ids) + len(tokens), self.facts.experts, None
        job = replace(job, routing=None if job.routing is None else job.routing[:count])
        model, routers = self._model_for(job)[0], Routers(experts, job, count) if experts else None
        inputs = moved(inputs, self._device, getattr(torch, job.precision.dtype))
        with (
            self._adapting(model, job.query),
            choosing(model, routers.choose) if routers else contextlib.nullcontext(),
            hooks(model),
            self._arithmetic(model, job.precision),
        ):
            logits = self._answer_logits(model, inputs, replace(job, tokens=tokens))
        return logits, routers

    def _model_for(self, job: Job) -> tuple[Any, str]:
        """With a name for its precision and weights."""
        label = digest([job.precision, job.weights and Path(job.weights).name])
        model = self._variant(job, label)
        if self._sweep_bytes:
            # Passes put hooks and state on the model, so each of a sweep has its own outline.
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
                self._arithmetic(self.model, Precision()),
            ):
                found.update(embeddings_of(self.model, self.prompter, inputs))

        self._alone(up_to_the_decoder)
        return found

    def _adapting(self, model: Any, query: Query) -> contextlib.AbstractContextManager[None]:
        return adapting(model, self._lora if query.lora else {})

    def _adapter_label(self, query: Query) -> str:
        return " lora" * bool(self._lora and query.lora)

    def _variant(self, job: Job, label: str) -> Any:
        if job.precision == Precision() and job.weights is None:
            return self.model
        twin = self._twins.pop(label, None)
        if twin is None:
            twin = build_twin(self.model, job.precision, job.weights)
        self._twins = dict([*self._twins.items(), (label, twin)][-_MOST_TWINS:])
        return twin

    @contextlib.contextmanager
    def _arithmetic(self, model: Any, precision: Precision) -> Iterator[None]:
        decoder = model.get_decoder()
        is_fused = getattr(decoder, "config", model.config)._attn_implementation != "eager"
        arithmetic = Arithmetic(precision, is_attention_fused=is_fused)
        with (
            decoder.register_forward_pre_hook(
                lambda *_: setattr(arithmetic, "in_language_model", True)
            ),
            arithmetic,
        ):
            yield

    def _shared_length(self, inputs: dict[str, Any]) -> int:
        """Depends on the request alone, so that a score does not depend on what came before."""
        if not self.prompter.profile.plain_positions or self.prompter.rope_scaling:
            return 0
        ids = inputs["input_ids"][0].numpy()
        length = int(np.flatnonzero(np.isin(ids, self.facts.placeholder_ids)).max(initial=-1)) + 1
        return length if self._shortest_prefix <= length < len(ids) else 0


def _media_key(job: Job) -> str:
    """Equal for jobs whose media is encoded alike."""
    query = job.query
    media = Query(
        (),
        query.media,
        processor_options=query.processor_options,
        tiles=query.tiles,
        lora=query.lora,
    )
    return digest(replace(job, tokens=(), query=media, routing=None, flips=None))
