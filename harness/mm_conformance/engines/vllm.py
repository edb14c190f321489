"""vLLM, through `vllm.LLM`."""

import base64
import dataclasses
import gc
import inspect
import traceback
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import vllm
from vllm import exceptions as vllm_errors
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal import utils as vllm_media
from vllm.platforms import current_platform

from mm_conformance.families.prompting import Prompter, as_image, timing
from mm_conformance.protocol.device_names import same_device
from mm_conformance.protocol.engine import (
    Answer,
    EngineInfo,
    Refusal,
    Setup,
    SetupError,
    versions_of,
)
from mm_conformance.protocol.query import Media, Query

# Older releases reject a request with a ValueError.
_REJECTION: type[Exception] = getattr(vllm_errors, "VLLMClientError", ValueError)
_ROUTING = "enable_return_routed_experts"


class VllmEngine:
    """Options go unchanged to `vllm.LLM`."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        device = self.device()
        if setup.device and not same_device(setup.device, device):
            raise SetupError(
                f"--device: this vLLM runs on {device or 'no device'}, not on {setup.device}. "
                "Check the driver and the container's devices, or give --engine-python another."
            )
        self.prompter = Prompter(setup)
        self.llm, notes = self._started({**self.defaults(), **setup.options})
        config = self.llm.llm_engine.model_config
        self.top_k = (
            setup.top_k if config.max_logprobs < 0 else min(setup.top_k, config.max_logprobs)
        )
        self.info = EngineInfo(
            device=device,
            dtype=str(config.dtype).removeprefix("torch."),
            versions={"vllm": vllm.__version__, **versions_of("transformers", "torch")},
            lacks=self._lacks(config),
            takes_embeddings=True,
            decodes=("image", "audio"),
            resizer=self.prompter.resizer,
            notes=notes,
        )

    def _started(self, arguments: dict[str, Any]) -> tuple[Any, tuple[str, ...]]:
        """A mixture of experts tells its routing, unless that rules out the user's settings."""
        is_known = _ROUTING in {field.name for field in dataclasses.fields(vllm.EngineArgs)}
        if not is_known or _ROUTING in arguments or not self.prompter.active_experts:
            return _start(arguments), ()
        try:
            return _start({**arguments, _ROUTING: True}), ()
        except Exception as error:
            traceback.print_exc()
            problem = " ".join(str(error.__cause__ or error).split())[:200]
        gc.collect()
        return _start(arguments), (f"vLLM does not start with {_ROUTING}: {problem}",)

    def device(self) -> str:
        return "rocm" if current_platform.is_rocm() else str(current_platform.device_type)

    def defaults(self) -> dict[str, Any]:
        setup = self.setup
        return {
            "model": setup.model,
            "dtype": setup.dtype,
            "disable_log_stats": False,
            "enable_mm_embeds": True,
            **{name: value for name, value in setup.hub_options.items() if value},
        }

    def generate(self, queries: Sequence[Query]) -> list[Answer]:
        texts, specials = self.prompter.texts(queries)
        prompts = list(map(self._prompt, texts, queries))
        parameters = [
            vllm.SamplingParams(
                temperature=0,
                max_tokens=query.max_tokens,
                ignore_eos=query.ignore_eos,
                logprobs=self.top_k or None,
                detokenize=False,
            )
            for query in queries
        ]
        steps_before = self._steps()
        try:
            outputs = self.llm.generate(
                prompts,
                parameters,
                use_tqdm=False,
                tokenization_kwargs=None if specials else {"add_special_tokens": False},
            )
        except _REJECTION as error:
            raise Refusal(str(error)) from error
        steps = self._steps() - steps_before
        return [self._answer(output, steps) for output in outputs]

    def _prompt(self, text: str, query: Query) -> dict[str, Any]:
        media = {
            modality: _media_input(modality, query.media_of(modality))
            for modality in {item.modality for item in query.media}
        }
        if self.prompter.profile.prompt_as_ids:
            ids = self.prompter.encode([query])["input_ids"][0].tolist()
            return {"prompt_token_ids": ids, "multi_modal_data": media}
        if self.prompter.transcribes:
            return {
                "encoder_prompt": {"prompt": "", "multi_modal_data": media},
                "decoder_prompt": {"prompt_token_ids": self.prompter.token_ids(text)},
            }
        if not media:
            return {"prompt": text}
        # The profile's options must not hide a mistake in the user's own.
        users = self.setup.options.get("mm_processor_kwargs") or {}
        options = {
            name: value
            for name, value in self.prompter.options(query).items()
            if name in query.processor_options or name not in users
        }
        return {"prompt": text, "multi_modal_data": media, "mm_processor_kwargs": options}

    def _answer(self, output: Any, steps: float) -> Answer:
        completion = output.outputs[0]
        # A token that ties for the last place can be listed beside the top k.
        rows = [list(step.items())[: self.top_k] for step in completion.logprobs or ()]
        width = min(map(len, rows), default=0)
        ids = np.array([[token for token, _ in row[:width]] for row in rows], np.int64)
        logprobs = np.array([[entry.logprob for _, entry in row[:width]] for row in rows], float)
        times = {
            name: float(value)
            for name in ("queued_ts", "scheduled_ts", "first_token_ts", "last_token_ts")
            if (value := getattr(output.metrics, name, None))
        }
        return Answer(
            tokens=tuple(completion.token_ids),
            stop=completion.finish_reason,
            prompt_ids=tuple(output.prompt_token_ids),
            top_ids=ids.reshape(len(rows), width),
            top_logprobs=logprobs.reshape(len(rows), width),
            first_token_seconds=getattr(output.metrics, "first_token_latency", None) or None,
            statistics={**times, "engine_steps": steps},
            routing=getattr(completion, "routed_experts", None),
        )

    def _steps(self) -> float:
        """The engine's steps that have given a token, over all requests so far."""
        if self.setup.options.get("disable_log_stats"):
            return 0.0
        metrics = self.llm.get_metrics()
        return float(sum(m.count for m in metrics if m.name == "vllm:iteration_tokens_total"))

    def _lacks(self, config: Any) -> dict[str, str]:
        try:
            supported = MULTIMODAL_REGISTRY.get_processing_info(config).get_supported_mm_limits()
        except Exception:  # This only warns early: vLLM still refuses each such request.
            return {}
        missing = set(self.prompter.modalities) - {"text", *supported}
        return {name: f"vLLM takes no {name} for this model" for name in missing}


def _start(arguments: dict[str, Any]) -> Any:
    try:
        return vllm.LLM(**arguments)
    except (TypeError, ValueError, _REJECTION) as error:
        known = {field.name for field in dataclasses.fields(vllm.EngineArgs)}
        known.update(inspect.signature(vllm.LLM.__init__).parameters)
        if unknown := [name for name in arguments if name not in known and name in str(error)]:
            raise SetupError(
                f"--engine-option: vLLM {vllm.__version__} does not know {unknown[0]!r}. "
                "Give an argument of vllm.LLM."
            ) from error
        if isinstance(error, TypeError) and (wrong := _not_numbers(arguments)):
            raise SetupError(
                f"--engine-option: vLLM takes a number for {wrong[0]!r}. Give one."
            ) from error
        if not type(error).__name__.endswith("ValidationError"):
            raise
        raise SetupError(f"--engine-option: vLLM rejects its options. {error}") from error


def _not_numbers(arguments: dict[str, Any]) -> list[str]:
    """vLLM computes with some options before it validates them."""
    fields = dataclasses.fields(vllm.EngineArgs)
    numeric = [f.name for f in fields if f.type in (int, float, int | None, float | None)]
    return [name for name in numeric if not isinstance(arguments.get(name), int | float | None)]


def _media_input(modality: str, items: list[Media]) -> Any:
    given = [item.embeddings for item in items if item.embeddings]
    if not given:
        return [_raw_input(item) for item in items]
    if len(given) < len(items):
        raise Refusal(f"vLLM cannot take some {modality}s as embeddings and others as pixels")
    embeds = [torch.tensor(each["embeds"]) for each in given]
    if "grid_thw" not in given[0]:
        return embeds
    grids = torch.cat([torch.tensor(each["grid_thw"]) for each in given])
    return {f"{modality}_embeds": torch.cat(embeds), f"{modality}_grid_thw": grids}


def _raw_input(item: Media) -> Any:
    if item.file is not None:
        url = f"data:{item.mime_type};base64,{base64.b64encode(item.file).decode()}"
        return getattr(vllm_media, f"fetch_{item.modality}")(url)
    if item.modality == "image":
        return as_image(item)
    if item.modality == "video":
        return item.data, {**timing(item), "video_backend": "opencv", "do_sample_frames": False}
    return item.data[0] if len(item.data) == 1 else item.data, int(item.rate)
