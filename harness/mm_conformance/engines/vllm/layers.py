"""Implements `--layers` for vLLM: cuts the config, and skips the weights of the dropped layers."""

import copy
import functools
from typing import Any

import torch
from vllm.model_executor import model_loader
from vllm.model_executor.models.utils import PPMissingLayer

from mm_conformance.engines.vllm.tower import TowerTap
from mm_conformance.families.prompting import cut_layers
from mm_conformance.protocol.engine import SetupError

_FORMAT = "first-layers"
_MOST_LAYERS = 256


def arguments_for(layers: int, options: dict[str, Any]) -> dict[str, Any]:
    """Return the `vllm.LLM` arguments that load only the first `layers` layers.

    Raise `SetupError` if the user's `options` set any of the same arguments, or if this vLLM is too
    old to take another model loader.
    """
    if not hasattr(model_loader, "register_model_loader"):
        raise SetupError("--layers: this vLLM cannot be cut. Use 0.10.1 or newer, or all layers.")
    arguments = {
        "hf_overrides": functools.partial(_cut, layers),
        "load_format": _FORMAT,
        "worker_extension_cls": f"{__name__}.Extension",
    }
    for name in sorted(arguments):
        if name in options:
            raise SetupError(f"--layers: it needs vLLM's {name} for itself. Leave that option out.")
    return arguments


def _cut(layers: int, config: Any) -> Any:
    # vLLM first calls this function with an empty config.
    if hasattr(text := config.get_text_config(), "num_hidden_layers"):
        cut_layers(text, layers)
    return config


class _Loader(model_loader.DefaultModelLoader):  # type: ignore[misc]
    """A vLLM model loader that skips the weights of the layers that `--layers` has cut off.

    It marks those layers as belonging to another pipeline stage, which vLLM's models know to skip.
    """

    def __init__(self, load_config: Any) -> None:
        usual = copy.copy(load_config)
        usual.load_format = "auto"
        super().__init__(usual)

    def load_weights(self, model: Any, model_config: Any) -> None:
        kept = model_config.hf_text_config.num_hidden_layers
        stacks = [
            m for m in model.modules() if isinstance(m, torch.nn.ModuleList) and len(m) == kept
        ]
        for stack in stacks:
            stack.extend(PPMissingLayer() for _ in range(kept, _MOST_LAYERS))
        super().load_weights(model, model_config)
        for stack in stacks:
            del stack[kept:]


class Extension(TowerTap):
    """The worker extension `TowerTap`, unchanged but under a name in this module.

    vLLM's workers must import this module to find the class, and the import registers the loader.
    """


if hasattr(model_loader, "register_model_loader"):
    model_loader.register_model_loader(_FORMAT)(_Loader)
