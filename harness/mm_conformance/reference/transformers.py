"""transformers as the reference and its twins."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
import transformers

from mm_conformance.capacity import check_memory, usable_cores
from mm_conformance.codec import Array, IdTable, digest
from mm_conformance.families.cuts import refuse_cut_media
from mm_conformance.families.devices import devices_of, dtype_of
from mm_conformance.families.generation import generate
from mm_conformance.families.loading import (
    auto_class,
    load_model,
    moved,
    transformers_version,
)
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.engine import TOP_K, Answer, EngineInfo, Setup, versions_of
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.reference import KEPT_IDS, Job, ModelFacts, Scored, TooLongError
from mm_conformance.reference import forward
from mm_conformance.reference.memo import EncoderMemo
from mm_conformance.reference.twin import Arithmetic, build_twin

_MEMO_BYTES = 96 << 20
_MOST_TWINS = 4


@dataclass(frozen=True)
class _Variant:
    model: Any
    prefix: forward.SharedPrefix = field(default_factory=forward.SharedPrefix)


class _Embedded(Exception):
    """Ends a forward pass once the language model's input is known."""


class TransformersReference:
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
            notes=tuple(_warnings()),
        )
        self.facts = model_facts(prompter, self.model.get_output_embeddings().out_features)

    def load(self, setup: Setup) -> Any:
        config = self.prompter.config
        with torch.device("meta"):
            code = {"trust_remote_code": setup.trust_remote_code}
            outline = auto_class(config).from_config(config, **code)
        check_memory(setup.model, outline.num_parameters())
        return load_model(setup, self.prompter)

    def vocabulary(self) -> list[str]:
        return vocabulary(self.prompter.tokenizer, self.facts.vocabulary_size)

    def generate(self, queries: Sequence[Query]) -> list[Answer]:
        return [generate(self.model, self.prompter, [query], TOP_K)[0] for query in queries]

    def prompt_ids(self, query: Query) -> list[int]:
        inputs = self.prompter.encode([query])
        return list(inputs[forward.prompt_key(inputs)][0].tolist())

    def check(self, query: Query) -> None:
        refuse_cut_media(self.prompter, query)

    def score(self, job: Job, ids: IdTable) -> Scored:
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
        logprobs = self.logits(job, inputs).float().log_softmax(-1)
        best = logprobs.topk(min(KEPT_IDS, logprobs.shape[-1])).indices
        kept = torch.cat([torch.tensor(ids), best], dim=1)
        text = self.prompter.tokenizer.decode(job.tokens, skip_special_tokens=True)
        return Scored(prompt_ids, kept.numpy(), logprobs.gather(1, kept).numpy(), text)

    def logits(self, job: Job, inputs: dict[str, Any]) -> Any:
        label = digest([job.precision, job.weights])
        variant = self._variant(job, label)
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

        with (
            contextlib.suppress(_Embedded),
            self._memo.serving(self.model, digest([Precision(), None])),
            self._arithmetic(self._plain, Precision()),
            self.model.get_decoder().register_forward_pre_hook(intercept, with_kwargs=True),
        ):
            self.model(**inputs)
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


def model_facts(prompter: Prompter, vocabulary_size: int) -> ModelFacts:
    tokenizer_end = prompter.tokenizer.eos_token_id
    image_processor = getattr(prompter.processor, "image_processor", None)
    size = dict(getattr(image_processor, "size", None) or {})
    edge = prompter.profile.tile_edge or size.get("height") or size.get("shortest_edge")
    return ModelFacts(
        modalities=prompter.modalities,
        vocabulary_size=vocabulary_size,
        end_ids=prompter.end_ids,
        optional_end_ids=() if tokenizer_end is None else (tokenizer_end,),
        placeholder_ids=tuple(prompter.placeholder_ids.values()),
        audio_rate=prompter.audio_rate,
        # Qwen's `shortest_edge` is an area.
        image_edge=edge if edge and edge <= 1024 else ModelFacts.image_edge,
        dated_template=prompter.dated_template,
    )


def vocabulary(tokenizer: Any, size: int) -> list[str]:
    # Decoded alone, a token would lose the space that it starts with.
    anchor = tokenizer.encode("a", add_special_tokens=False)[-1]
    pairs = [[anchor, token] for token in range(min(size, len(tokenizer)))]
    backend = getattr(tokenizer, "backend_tokenizer", None)
    decode = backend.decode_batch if backend else tokenizer.batch_decode
    skip = len(tokenizer.decode([anchor]))
    pieces = [text[skip:] for text in decode(pairs, skip_special_tokens=False)]
    return pieces + [f"<{token}>" for token in range(len(pieces), size)]


def _media_of(query: Query) -> Query:
    return Query((), query.media, processor_options=query.processor_options, tiles=query.tiles)


def _warnings() -> Iterator[str]:
    if transformers_version() < (5, 12):
        yield (
            f"The reference runs on transformers {transformers.__version__}, and versions before "
            "5.12 have known multimodal bugs. Upgrade it, or pass --reference-python."
        )
    torchvision = versions_of("torchvision").get("torchvision")
    if torchvision and tuple(map(int, torchvision.split(".")[:2])) < (0, 27):
        yield (
            f"The reference's torchvision {torchvision} has no Lanczos filter, so it may scale "
            "images otherwise than the model asks. Upgrade it to 0.27, or pass --reference-python."
        )
