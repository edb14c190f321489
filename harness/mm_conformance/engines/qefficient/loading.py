"""Loads a model with QEfficient's transformations applied, and exports it to ONNX."""

import tempfile
from pathlib import Path
from typing import Any

import QEfficient
import torch
import transformers

from mm_conformance.engines.qefficient.options import QEfficientOptions, paths
from mm_conformance.protocol.engine import Setup, SetupError


def text_config(config: Any) -> Any:
    return getattr(config, "llm_config", None) or getattr(config, "text_config", None) or config


def load_model(setup: Setup, options: QEfficientOptions, dtype: str, *, takes_images: bool) -> Any:
    """Load the setup's model through QEfficient. `takes_images` is true for a vision model.

    Raise `SetupError` if QEfficient has no port of the model, or if it is one of Qwen's vision
    models, whose positions this adapter cannot give.
    """
    config = transformers.AutoConfig.from_pretrained(setup.model, **setup.hub_options)
    if setup.layers:
        _cut(text_config(config), setup.layers)
    arguments = {"config": config, "torch_dtype": getattr(torch, dtype), **setup.hub_options}
    if options.full_batch_size:
        arguments["continuous_batching"] = True
    if options.num_speculative_tokens:
        arguments["qaic_config"] = {"speculative_model_type": "target"}
    if takes_images:
        arguments["kv_offload"] = options.kv_offload
    # InternVL's own code registers it as a causal language model.
    is_causal = not takes_images or hasattr(config, "llm_config")
    kind = "QEFFAutoModelForCausalLM" if is_causal else "QEFFAutoModelForImageTextToText"
    try:
        model = getattr(QEfficient, kind).from_pretrained(setup.model, **arguments)
    except AttributeError as error:
        if "get_qeff" not in str(error):
            raise
        model = None
    if model is None or (takes_images and not hasattr(model.model, "get_dummy_inputs")):
        raise SetupError(
            f"QEfficient has no port of {config.model_type}. Name a checkpoint of a family that "
            "it has with --target-model."
        )
    if takes_images and type(model.model).__name__.startswith("QEffQwen"):
        raise SetupError(
            f"{config.model_type} takes positions in three dimensions, and this engine gives only "
            "one. Check the model with another engine."
        )
    return model


def fresh_folder(parent: str) -> Path:
    """Create and return a new, empty folder in `parent`, for an export or a compiled program.

    QEfficient would reuse the files in an old folder even if the weights or the code had changed.
    """
    Path(parent).mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(dir=parent))


def export(model: Any, folder: Path) -> list[str]:
    exported = model.export(export_dir=str(folder / "export"))
    return paths(exported if isinstance(exported, list) else str(exported))


def _cut(config: Any, layers: int) -> None:
    config.num_hidden_layers = layers
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:layers]
    if getattr(config, "cross_attention_layers", None):
        config.cross_attention_layers = [n for n in config.cross_attention_layers if n < layers]
