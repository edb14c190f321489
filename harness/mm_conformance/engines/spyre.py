"""The adapter for IBM's Spyre accelerator, which is vLLM with the `sendnn_inference` plugin."""

import importlib.util
import os
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import sendnn_inference
from sendnn_inference.config.model_registry import get_model_registry
from vllm.platforms import current_platform

from mm_conformance.engines.ports import LOOPBACK, free_port
from mm_conformance.engines.vllm.target import VllmEngine
from mm_conformance.protocol.engine import Setup, SetupError, versions_of

_BACKEND = "SENDNN_INFERENCE_DYNAMO_BACKEND"
_DEVICES = {"sendnn": "spyre", "eager": "cpu"}
_MOST_LOGPROBS = 20
# With the plugin's defaults, a vision model hangs while it loads on a CPU.
_EAGER_VARIABLES = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "SENDNN_INFERENCE_ASYNC_MM_ENCODER": "0",
    "SENDNN_INFERENCE_CPU_MM_DTYPE": "float32",
}
# The plugin sets aside a whole context for each sequence, and has limits of its own only on a card.
_EAGER_LIMITS = {"max_num_seqs": 4, "max_num_batched_tokens": 512}
_EAGER_CONTEXT = 8192


class SpyreEngine(VllmEngine):
    """Runs vLLM with the Spyre plugin as the engine under test.

    The engine option `backend` is `sendnn` for the card, or `eager` for the CPU. The other options
    go to `vllm.LLM`.
    """

    def __init__(self, setup: Setup) -> None:
        options = dict(setup.options)
        usual = "eager" if setup.device == "cpu" else "sendnn"
        self._backend = str(options.pop("backend", os.environ.get(_BACKEND, usual)))
        _check_platform(self._backend)
        os.environ[_BACKEND] = self._backend
        variables = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(free_port())}
        for name, value in (variables | (_EAGER_VARIABLES if self._is_eager else {})).items():
            os.environ.setdefault(name, value)
        super().__init__(replace(setup, options=options))
        self.top_k = min(self.top_k, _MOST_LOGPROBS)
        on_card, dtype = self.llm.collective_rpc("placement_of_weights")[0]
        self.info = replace(
            self.info,
            device="spyre" if on_card else "cpu",
            dtype=dtype,
            versions={
                "sendnn-inference": sendnn_inference.__version__,
                **self.info.versions,
                **versions_of("ibm-fms", "torch-sendnn"),
            },
            takes_embeddings=False,
            layers=None,
            switches=(),
            fixed=(*self.info.fixed, "backend"),
            notes=(*self.info.notes, *self._card_notes()),
        )

    @property
    def _is_eager(self) -> bool:
        return self._backend == "eager"

    def device(self) -> str:
        # The platform calls itself `cpu` on either back end.
        return _DEVICES[self._backend]

    def limits(self) -> dict[str, Any]:
        if not self._is_eager:
            return listed_limits(self.prompter.config, self.setup.options)
        context = min(self.prompter.context_length or _EAGER_CONTEXT, _EAGER_CONTEXT)
        return _EAGER_LIMITS | {"max_model_len": context}

    def extension(self) -> dict[str, Any]:
        return {"worker_extension_cls": f"{__name__}.SpyreWorkerExtension"}

    def why_out_of_reach(self, arguments: dict[str, Any]) -> str:
        return "the Spyre plugin runs a model of FMS, whose modules this engine cannot trace"

    def _card_notes(self) -> Iterator[str]:
        if self._is_eager:
            return
        if not get_model_registry().get_configurator_for_runtime(self.llm.llm_engine.vllm_config):
            yield "The plugin lists no such model with these limits, so it ran with no tuning."
        if "image" in self.prompter.modalities:
            yield "Only the language model ran on the card. The plugin runs the tower on the host."


def listed_limits(config: Any, options: dict[str, Any]) -> dict[str, int]:
    """Return the `max_model_len` and `max_num_seqs` that the Spyre plugin lists for this model.

    `config` is the model's Hugging Face config. The first entry is taken that agrees with the
    user's `options` on these two limits and on the tensor parallel size. With no such entry, the
    result is empty.
    """
    model = get_model_registry().find_matching_model(SimpleNamespace(hf_config=config, model=""))
    for each in model.continuous_batching_configs if model else ():
        limits = {"max_model_len": each.max_model_len, "max_num_seqs": each.max_num_seqs}
        agrees = all(options.get(name, value) == value for name, value in limits.items())
        if agrees and each.tp_size == options.get("tensor_parallel_size", 1):
            return limits
    return {}


class SpyreWorkerExtension:
    """A mixin for vLLM's worker that tells the adapter where the weights are, and their dtype.

    The Spyre plugin ignores vLLM's dtype setting, so the dtype must be read from the tensors.
    """

    model_runner: Any

    def placement_of_weights(self) -> tuple[bool, str]:
        """Return whether the model is on a Spyre card, and its token embeddings' dtype name."""
        model = self.model_runner.model
        language_model = getattr(model.fms_model, "language_model", model.fms_model)
        dtype = language_model.base_model.embedding.weight.dtype
        return bool(model.on_spyre), str(dtype).removeprefix("torch.")


def _check_platform(backend: str) -> None:
    if backend not in _DEVICES:
        raise SetupError(f"--engine-option: backend {backend!r} is unknown. Use sendnn or eager.")
    platform = type(current_platform)
    if not platform.__module__.startswith("sendnn_inference."):
        raise SetupError(
            f"vLLM runs on {platform.__name__}, and not on the Spyre plugin. Pass "
            "--engine-env VLLM_PLUGINS=sendnn_inference."
        )
    if backend == "sendnn" and not importlib.util.find_spec("torch_sendnn"):
        raise SetupError(
            "the sendnn back end needs torch_sendnn, which comes with the card's software. Name an "
            "interpreter that has it with --engine-python, or pass --device cpu."
        )
