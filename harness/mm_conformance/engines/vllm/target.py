"""vLLM as the engine under test."""

import contextlib
import gc
import threading
import traceback
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import vllm
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.platforms import current_platform

from mm_conformance.engines.vllm import lora, media, release, starting, switches, tower
from mm_conformance.engines.vllm.answers import answers_of
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.codec import Array, digest
from mm_conformance.protocol.device_names import same_device
from mm_conformance.protocol.engine import (
    Answer,
    EngineInfo,
    Refusal,
    Setup,
    SetupError,
    versions_of,
)
from mm_conformance.protocol.query import Query

_ROUTING, _EXTENSION = "enable_return_routed_experts", "worker_extension_cls"
_STEPS, _PREEMPTIONS = "vllm:iteration_tokens_total", "vllm:num_preemptions"
# For a vLLM that cannot fit the context to the card by itself.
_LONGEST_CONTEXT = 16384


class VllmEngine:
    """Options go unchanged to `vllm.LLM`."""

    def __init__(self, setup: Setup) -> None:
        release.refuse_if_too_old()
        self.setup, self._closing = setup, threading.Event()
        device = self._chosen_device()
        self.prompter = Prompter(setup)
        arguments = {**self.defaults(), **setup.options}
        self.llm, notes = self._started(arguments)
        starting.end_with_the_core(self._closing)
        config = self.llm.llm_engine.model_config
        self.top_k = (
            setup.top_k if config.max_logprobs < 0 else min(setup.top_k, config.max_logprobs)
        )
        self.info = EngineInfo(
            device=device,
            dtype=str(config.dtype).removeprefix("torch."),
            versions={
                "vllm": vllm.__version__,
                **versions_of("transformers", "torch", "torchvision"),
            },
            lacks=self._lacks(config),
            takes_embeddings=True,
            gives_embeddings=_EXTENSION in arguments.keys() - setup.options.keys(),
            decodes=("image", "audio"),
            resizer=self.prompter.resizer,
            layers=config.hf_text_config.num_hidden_layers if setup.layers else None,
            notes=notes,
            lora=bool(setup.lora and self.llm.llm_engine.vllm_config.lora_config),
            switches=switches.that_are_on(self.llm.llm_engine.vllm_config, device),
            fixed=switches.FIXED,
            may_fix_rope=True,
        )
        if "audio" in self.prompter.modalities:
            self.info = self._with_what_it_can_do_for_audio(self.info)

    def device(self) -> str:
        return "rocm" if current_platform.is_rocm() else str(current_platform.device_type)

    def defaults(self) -> dict[str, Any]:
        setup = self.setup
        arguments = {
            "model": setup.model,
            "dtype": setup.dtype,
            "disable_log_stats": False,
            **dict.fromkeys(release.options() & {"enable_mm_embeds"}, True),
            **{name: value for name, value in setup.hub_options.items() if value},
        }
        return arguments | self.limits() | self.extension() | lora.arguments_for(setup)

    def limits(self) -> dict[str, Any]:
        """Without one, vLLM stops unless the model's whole context fits the card."""
        # vLLM would end the context where LongRoPE switches, and cut off an answer that crosses it.
        if (rope := self.prompter.rope_scaling) and not rope.is_dynamic:
            return {"max_model_len": min(rope.longest, max(_LONGEST_CONTEXT, 2 * rope.switch))}
        if release.fits_the_context():
            return {"max_model_len": -1}
        is_long = (self.prompter.context_length or 0) > _LONGEST_CONTEXT
        return {"max_model_len": _LONGEST_CONTEXT} if is_long else {}

    def extension(self) -> dict[str, Any]:
        """The arguments that put this adapter's code into vLLM's workers."""
        if not self.setup.layers:
            # Ray's workers are not lent this package.
            on_ray = self.setup.options.get("distributed_executor_backend") == "ray"
            return {} if on_ray else {_EXTENSION: tower.EXTENSION}
        from mm_conformance.engines.vllm import layers

        return layers.arguments_for(self.setup.layers, self.setup.options)

    def generate(self, queries: Sequence[Query]) -> list[Answer]:
        return self._generate(queries)

    def embed(self, query: Query) -> dict[str, Array]:
        """Listens while vLLM answers it, under names that none of its caches knows."""
        self.prompter.text(query)  # It refuses media for which the model has no tower to tap.
        self.llm.collective_rpc("mm_conformance_tap")
        try:
            self._generate([_unknown_to_caches(replace(query, max_tokens=1))])
        finally:
            tapped = self.llm.collective_rpc("mm_conformance_untap")[0]
        if not tapped:
            raise Refusal("vLLM ran its tower where its output cannot be read, as in a CUDA graph")
        return {
            name: np.frombuffer(data, dtype).reshape(shape)
            for name, (dtype, shape, data) in tapped.items()
        }

    def trace_modules(self, query: Query, folder: str, inside: Sequence[str]) -> Answer:
        if not self.info.gives_embeddings:
            raise Refusal(f"vLLM's workers cannot be traced on Ray, or with another {_EXTENSION}")
        self.llm.collective_rpc("mm_conformance_trace", args=(folder, list(inside)))
        try:
            (answer,) = self._generate([_unknown_to_caches(query)])
        finally:
            problem = self.llm.collective_rpc("mm_conformance_end_trace")[0]
        if problem:
            raise Refusal(problem)
        return answer

    def close(self) -> None:
        self._closing.set()

    def _chosen_device(self) -> str:
        device, asked = self.device(), self.setup.device
        if asked and not same_device(asked, device):
            raise SetupError(
                f"--device: this vLLM runs on {device or 'no device'}, not on {asked}. "
                "Check the driver and the container's devices, or give --engine-python another."
            )
        if (index := (asked or "").partition(":")[2]) in ("", "0"):
            return device
        starting.choose_cards(index, self.setup.options)
        return f"{device}:{index}"

    def _started(self, arguments: dict[str, Any]) -> tuple[Any, tuple[str, ...]]:
        """A mixture of experts tells its routing, unless that rules out the user's settings."""
        if _ROUTING not in release.options() - set(arguments) or not self.prompter.active_experts:
            return starting.start(arguments), ()
        try:
            return starting.start({**arguments, _ROUTING: True}), ()
        except Exception as error:
            traceback.print_exc()
            # What follows in pydantic's errors is the whole config.
            problem = " ".join(str(error.__cause__ or error).partition("[type=")[0].split())[:200]
        gc.collect()
        return starting.start(arguments), (f"vLLM does not start with {_ROUTING}: {problem}",)

    def _with_what_it_can_do_for_audio(self, info: EngineInfo) -> EngineInfo:
        spared = []
        if not media.resamples():
            info, spared = replace(info, audio_rate=self.prompter.audio_rate), ["resample"]
        if not media.decodes_audio():
            info, spared = replace(info, decodes=("image",)), [*spared, "decode"]
        note = f"This vLLM cannot {' or '.join(spared)} all audio, so the harness did that for it."
        return replace(info, notes=(*info.notes, note)) if spared else info

    def _generate(self, queries: Sequence[Query]) -> list[Answer]:
        texts, specials = self.prompter.texts(queries)
        can_omit_specials = release.takes(self.llm.generate, "tokenization_kwargs")
        as_ids = not specials and not can_omit_specials
        prompts = [
            self._prompt(text, query, as_ids) | _salted(query)
            for text, query in zip(texts, queries, strict=True)
        ]
        parameters = [
            vllm.SamplingParams(
                temperature=0,
                max_tokens=query.max_tokens,
                ignore_eos=query.ignore_eos,
                logprobs=self.top_k or None,
            )
            for query in queries
        ]
        settings: dict[str, Any] = {"use_tqdm": False}
        if not specials and can_omit_specials:
            settings["tokenization_kwargs"] = {"add_special_tokens": False}
        if self.setup.lora:
            settings["lora_request"] = [lora.request_for(self.setup, query) for query in queries]
        before = self._counts()
        try:
            outputs = self._together(prompts, parameters, settings)
        except release.rejection() as error:
            raise Refusal(str(error)) from error
        counts = {name: count - before[name] for name, count in self._counts().items()}
        return answers_of(outputs, self.top_k, counts.get(_STEPS, 0), counts.get(_PREEMPTIONS))

    def _together(self, prompts: list[Any], parameters: list[Any], settings: dict[str, Any]) -> Any:
        """Holds the scheduler, or a quick card would finish one while the next is prepared."""
        if len(prompts) == 1 or not hasattr(self.llm, "enqueue"):
            return self.llm.generate(prompts, parameters, **settings)
        self.llm.sleep(level=0)
        try:
            self.llm.enqueue(prompts, parameters, **settings)
        finally:
            self.llm.wake_up(tags=["scheduling"])
        return self.llm.wait_for_completion(use_tqdm=False)

    def _prompt(self, text: str, query: Query, as_ids: bool) -> dict[str, Any]:
        prompter, items = self.prompter, media.media_of(query)
        if prompter.transcribes:
            return {
                "encoder_prompt": {"prompt": "", "multi_modal_data": items},
                "decoder_prompt": {"prompt_token_ids": prompter.token_ids(text)},
            }
        # Mistral's tokenizer reads special tokens as words, and its processors expand nothing.
        is_mistrals = type(self.llm.get_tokenizer()).__name__.endswith("MistralTokenizer")
        if prompter.profile.prompt_as_ids or is_mistrals:
            ids = prompter.encode([query])["input_ids"][0].tolist()
            return {"prompt_token_ids": ids} | ({"multi_modal_data": items} if items else {})
        prompt: dict[str, Any] = {"prompt": text}
        if as_ids or getattr(prompter.tokenizer, "fix_mistral_regex", False):
            prompt = {"prompt_token_ids": prompter.token_ids(text)}
        if not items:
            return prompt
        # The profile's options must not hide a mistake in the user's own.
        users = self.setup.options.get("mm_processor_kwargs") or {}
        options = {
            name: value
            for name, value in prompter.options(query).items()
            if name in query.processor_options or name not in users
        }
        return prompt | {"multi_modal_data": items, "mm_processor_kwargs": options}

    def _counts(self) -> dict[str, float]:
        """Over all requests so far: the steps that have given a token, and the preemptions."""
        # It asserts that it keeps statistics, and that it is not the engine from before 0.11.
        with contextlib.suppress(AssertionError):
            metrics = self.llm.get_metrics()
            return {
                _STEPS: float(sum(m.count for m in metrics if m.name == _STEPS)),
                _PREEMPTIONS: float(sum(m.value for m in metrics if m.name == _PREEMPTIONS)),
            }
        return {}

    def _lacks(self, config: Any) -> dict[str, str]:
        try:
            supported = MULTIMODAL_REGISTRY.get_processing_info(config).get_supported_mm_limits()
        except Exception:  # This only warns early: vLLM still refuses each such request.
            return {}
        missing = set(self.prompter.modalities) - {"text", *supported}
        return {name: f"vLLM takes no {name} for this model" for name in missing}


def _unknown_to_caches(query: Query) -> Query:
    return replace(query, cache_salt=uuid.uuid4().hex)


def _salted(query: Query) -> dict[str, Any]:
    """Give the fields of a prompt that keep vLLM's caches from matching it with another salt's."""
    if query.cache_salt is None:
        return {}
    names: dict[str, list[str]] = {}
    # Embeddings pass by the encoder, and may be sent as one item for several pieces of media.
    for item in () if any(item.embeddings for item in query.media) else query.media:
        content = query.cache_salt, item, query.processor_options, query.tiles, query.lora
        names.setdefault(item.modality, []).append(digest(content))
    return {"cache_salt": query.cache_salt} | ({"multi_modal_uuids": names} if names else {})
