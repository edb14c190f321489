"""transformers as the reference and its twins."""

import contextlib
import copy
import functools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

import numpy as np
import torch

from mm_conformance.capacity import free_memory, usable_cores
from mm_conformance.codec import Array, IdTable, digest
from mm_conformance.families.cuts import refuse_cut_media
from mm_conformance.families.devices import devices_of, dtype_of
from mm_conformance.families.generation import generate
from mm_conformance.families.loading import (
    auto_class,
    load_model,
    moved,
)
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.engine import TOP_K, Answer, EngineInfo, Refusal, Setup, versions_of
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import KEPT_IDS, Job, Scored, TooLongError
from mm_conformance.reference import forward
from mm_conformance.reference.checkpoint import load_streamed
from mm_conformance.reference.facts import model_facts, version_warnings, vocabulary
from mm_conformance.reference.memo import EncoderMemo
from mm_conformance.reference.sweep import Sweep
from mm_conformance.reference.twin import Arithmetic, build_twin

_MEMO_BYTES = 96 << 20
_MOST_TWINS = 4
_LIBRARY_BYTES = 800_000_000
_RESIDENT_BYTES = 4.4
"""For each parameter: float32, and a tenth for what a pass holds."""
_STREAMING_BYTES = 1_200_000_000
"""The blocks that a sweep keeps, the one that it is converting, and the running pass's products."""
_LEAST_SWEEP_BYTES = 256_000_000

T = TypeVar("T")


@dataclass(frozen=True)
class _Variant:
    model: Any
    prefix: forward.SharedPrefix = field(default_factory=forward.SharedPrefix)


class _Embedded(Exception):
    """Ends a forward pass once the language model's input is known."""


class TransformersReference:
    _sweep_bytes: float = 0
    """What the passes of one sweep may hold together. 0 while the weights are in memory."""

    def __init__(self, setup: Setup) -> None:
        torch.set_num_threads(usable_cores())
        torch.set_grad_enabled(False)
        self.prompter = prompter = Prompter(setup)
        self.model = self.load(setup)
        self._memo = EncoderMemo(_MEMO_BYTES, separate_tiles=prompter.profile.separate_tiles)
        self._plain = _Variant(self.model)
        self._twins: dict[str, _Variant] = {}
        self.info = EngineInfo(
            device=devices_of(self.model),
            dtype=dtype_of(self.model),
            versions=versions_of("transformers", "torch", "torchvision"),
            resizer=prompter.resizer,
            layers=setup.layers,
            notes=tuple(version_warnings()),
        )
        self.facts = model_facts(prompter, self.model.get_output_embeddings().out_features)

    def load(self, setup: Setup) -> Any:
        config = self.prompter.config
        with torch.device("meta"):
            code = {"trust_remote_code": setup.trust_remote_code}
            outline = auto_class(config).from_config(config, **code)
        # Experts one by one, since that is how the twin rounds and how a sweep reads them.
        has_experts = any(p.dim() == 3 and "experts" in n for n, p in outline.named_parameters())
        options = {"experts_implementation": "eager"} if has_experts else {}
        free = setup.most_bytes - _LIBRARY_BYTES if setup.most_bytes else free_memory() or math.inf
        if outline.num_parameters() * _RESIDENT_BYTES <= free:
            return load_model(setup, self.prompter, **options)
        self._sweep_bytes = max(_LEAST_SWEEP_BYTES, free - _STREAMING_BYTES)
        print(f"Streaming the weights of {setup.model}, which do not fit in memory.")
        return load_streamed(setup, type(outline), config, **options)

    def vocabulary(self) -> list[str]:
        return vocabulary(self.prompter.tokenizer, self.facts.vocabulary_size)

    def generate(self, queries: Sequence[Query]) -> list[Answer]:
        def answer(query: Query) -> Answer:
            with (
                self._arithmetic(self._plain, Precision())
                if self._sweep_bytes
                else contextlib.nullcontext()
            ):
                return generate(self.model, self.prompter, [query], TOP_K)[0]

        return [self._alone(functools.partial(answer, query)) for query in queries]

    def prompt_ids(self, query: Query) -> list[int]:
        inputs = self.prompter.encode([query])
        return list(inputs[forward.prompt_key(inputs)][0].tolist())

    def check(self, query: Query) -> None:
        refuse_cut_media(self.prompter, query)

    def score(self, job: Job, ids: IdTable) -> Scored:
        return next(self.score_all([job]))(ids)

    def score_all(self, jobs: Sequence[Job]) -> Iterator[Callable[[IdTable], Scored]]:
        """Streamed, as many passes as memory holds share one sweep of the weights."""
        if not self._sweep_bytes:
            yield from (functools.partial(self._score_now, job) for job in jobs)
            return
        waiting = deque(jobs)
        while waiting:
            together, room = list[Job](), self._sweep_bytes
            while waiting and (
                (room := room - self._bytes_of_a_pass(waiting[0])) > 0 or not together
            ):
                together.append(waiting.popleft())
            outcomes = self._sweep([functools.partial(self._pass, job) for job in together])
            for job, outcome in zip(together, outcomes, strict=True):
                yield functools.partial(self._scored, job, outcome.result)

    def _score_now(self, job: Job, ids: IdTable) -> Scored:
        return self._scored(job, functools.partial(self._pass, job), ids)

    def _scored(self, job: Job, outcome: Callable[[], tuple[Any, Any]], ids: IdTable) -> Scored:
        prompt_ids, logits = outcome()
        logprobs = logits.float().log_softmax(-1)
        best = logprobs.topk(min(KEPT_IDS, logprobs.shape[-1])).indices
        kept = torch.cat([torch.tensor(ids), best], dim=1)
        text = self.prompter.tokenizer.decode(job.tokens, skip_special_tokens=True)
        return Scored(prompt_ids, kept.numpy(), logprobs.gather(1, kept).numpy(), text)

    def _pass(self, job: Job) -> tuple[tuple[int, ...], Any]:
        """The prompt's ids, and the logits."""
        inputs = self.prompter.encode([job.query], pillow_resizer=job.pillow_resizer)
        if job.double_start:
            start = self.prompter.tokenizer.bos_token_id
            encoder_decoder = self.prompter.is_encoder_decoder
            inputs = forward.with_start_doubled(inputs, None if encoder_decoder else start)
        prompt_ids = tuple(inputs[forward.prompt_key(inputs)][0].tolist())
        limit = self.prompter.context_length
        if limit and len(prompt_ids) + len(job.tokens) > limit:
            raise TooLongError(
                f"a prompt of {len(prompt_ids)} tokens and an answer of {len(job.tokens)} are over "
                f"the model's limit of {limit}. Use less text, smaller media or fewer frames."
            )
        return prompt_ids, self.logits(job, inputs)

    def _sweep(self, passes: Sequence[Callable[[], Any]]) -> list[Future[Any]]:
        sweep = Sweep(self.prompter.text_config.num_hidden_layers)
        outcomes = sweep.run(passes)
        print(f"A sweep of {len(passes)} passes read {sweep.reads} blocks of weights.")
        return outcomes

    def _alone(self, work: Callable[[], T]) -> T:
        """Streamed, in a sweep of its own, which reports its progress."""
        return cast(T, self._sweep([work])[0].result()) if self._sweep_bytes else work()

    def _bytes_of_a_pass(self, job: Job) -> int:
        """What it holds while it waits: for each token, a few rows of the widest layer."""
        try:
            inputs = self.prompter.encode([job.query])
        except (Refusal, ValueError):  # The pass itself raises that again.
            return 0
        config, rows = self.prompter.text_config, len(job.tokens) + 1
        tokens = inputs[forward.prompt_key(inputs)].shape[1] + rows
        widest = max(getattr(config, "intermediate_size", 0) or 0, 4 * config.hidden_size)
        media = sum(value.nbytes for value in inputs.values() if torch.is_tensor(value))
        return int(20 * tokens * widest + 20 * media + 8 * rows * self.facts.vocabulary_size)

    def logits(self, job: Job, inputs: dict[str, Any]) -> Any:
        label = digest([job.precision, job.weights])
        variant = self._variant(job, label)
        if self._sweep_bytes:
            # Passes put hooks and state on the model, so each of a sweep has its own outline.
            model = variant.model
            variant = _Variant(copy.deepcopy(model, {id(model.config): model.config}))
        inputs = moved(inputs, "cpu", getattr(torch, job.precision.dtype))
        with self._memo.serving(variant.model, label), self._arithmetic(variant, job.precision):
            if length := self._shared_length(inputs):
                start = inputs["input_ids"][0, :length].tolist()
                key = digest([start, replace(job, tokens=(), query=_media_of(job.query))])
                inputs = forward.after_prefix(variant.model, inputs, length, key, variant.prefix)
            placeholders = self.facts.placeholder_ids
            return forward.answer_logits(variant.model, inputs, job.tokens, placeholders)

    def embed(self, query: Query) -> dict[str, Array]:
        inputs = self.prompter.encode([query])
        seen = []

        def intercept(_: Any, __: Any, kwargs: dict[str, Any]) -> None:
            seen.append(kwargs["inputs_embeds"][0])
            raise _Embedded

        def up_to_the_decoder() -> None:
            with (
                contextlib.suppress(_Embedded),
                self._memo.serving(self.model, digest([Precision(), None])),
                self._arithmetic(self._plain, Precision()),
                self.model.get_decoder().register_forward_pre_hook(intercept, with_kwargs=True),
            ):
                self.model(**inputs)

        self._alone(up_to_the_decoder)
        slots = np.isin(inputs["input_ids"][0].numpy(), self.facts.placeholder_ids)
        grid = next((v for name, v in inputs.items() if name.endswith("grid_thw")), None)
        embeddings = {"embeds": seen[0].numpy()[slots]}
        return embeddings if grid is None else {**embeddings, "grid_thw": grid.numpy()}

    def _variant(self, job: Job, label: str) -> _Variant:
        if job.precision == Precision() and job.weights is None:
            return self._plain
        twin = self._twins.pop(label, None)
        if twin is None:
            weights = np.load(job.weights, allow_pickle=False) if job.weights else None
            twin = _Variant(build_twin(self.model, job.precision, weights))
        self._twins = dict([*self._twins.items(), (label, twin)][-_MOST_TWINS:])
        return twin

    @contextlib.contextmanager
    def _arithmetic(self, variant: _Variant, precision: Precision) -> Iterator[None]:
        arithmetic, decoder = Arithmetic(precision), variant.model.get_decoder()
        with (
            decoder.register_forward_pre_hook(
                lambda *_: setattr(arithmetic, "in_language_model", True)
            ),
            arithmetic,
        ):
            yield

    def _shared_length(self, inputs: dict[str, Any]) -> int:
        """Depends on the request alone, so that a score does not depend on what came before."""
        if not self.prompter.profile.plain_positions:
            return 0
        ids = inputs["input_ids"][0].numpy()
        length = int(np.flatnonzero(np.isin(ids, self.facts.placeholder_ids)).max(initial=-1)) + 1
        return length if forward.SHORTEST_SHARED_PREFIX <= length < len(ids) else 0


def _media_of(query: Query) -> Query:
    return Query((), query.media, processor_options=query.processor_options, tiles=query.tiles)
