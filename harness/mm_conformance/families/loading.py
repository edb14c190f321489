"""Loads a model with whichever class transformers has for it."""

import contextlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from mm_conformance.families.gguf_files import gguf_files
from mm_conformance.families.prompting import Prompter
from mm_conformance.families.rope import forget_length, rotary_modules
from mm_conformance.protocol.engine import Setup, SetupError

_AUTO_CLASSES = (
    "AutoModelForImageTextToText",
    "AutoModelForMultimodalLM",
    "AutoModelForVision2Seq",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForSeq2SeqLM",
    "AutoModelForCausalLM",
)


def transformers_version() -> tuple[int, ...]:
    return tuple(int(part) for part in transformers.__version__.split(".")[:2])


def load_model(setup: Setup, prompter: Prompter, **options: Any) -> Any:
    """Load the setup's model for inference, and raise `RuntimeError` if a weight is missing.

    `options` are passed to `from_pretrained`.
    """
    model, report = load_reporting(setup, prompter, **options)
    refuse_missing_weights(setup, report)
    return model


def load_reporting(setup: Setup, prompter: Prompter, **options: Any) -> tuple[Any, dict[str, Any]]:
    """Load the model, and return it with transformers' report of missing and unused weights."""
    dtype_keyword = "dtype" if transformers_version() >= (4, 56) else "torch_dtype"
    arguments = {**setup.hub_options, dtype_keyword: getattr(torch, setup.dtype), **options}
    source = setup.model
    if files := gguf_files(setup.model):
        source, arguments = str(files[0].parent), {"gguf_file": files[0].name, **arguments}
    with naming_wrong_options(setup):
        model, report = auto_class(prompter.config).from_pretrained(
            source, config=prompter.config, output_loading_info=True, **arguments
        )
    return adapted(model.eval(), prompter), report


def adapted(model: Any, prompter: Prompter) -> Any:
    """Apply the family's own `adapt` function to the model in place, and return the model.

    Most families have no such function, and their models stay unchanged.
    """
    if adapt := getattr(prompter.profile.override_module(), "adapt", None):
        adapt(model, prompter.processor)
    return model


@contextlib.contextmanager
def naming_wrong_options(setup: Setup) -> Iterator[None]:
    """Turn a `ValueError` or `TypeError` in the `with` block into a `SetupError`, if its message
    names one of `setup.options`. The new message blames that `--engine-option`."""
    try:
        yield
    except ValueError as error:
        if not (wrong := [name for name in setup.options if name in str(error)]):
            raise
        problem = str(error).strip().splitlines()[0][:300]
        raise SetupError(f"--engine-option: {wrong[0]}: {problem} Correct it.") from error
    except TypeError as error:
        unknown = [name for name in setup.options if f"'{name}'" in str(error)]
        if not unknown:
            raise
        raise SetupError(
            f"--engine-option: {unknown[0]!r} is unknown. Give an argument of `from_pretrained`."
        ) from error


def refuse_missing_weights(setup: Setup, report: dict[str, Any]) -> None:
    if missing := sorted(report["missing_keys"]):
        raise RuntimeError(
            f"{len(missing)} weights are not in {setup.model}, such as {missing[0]}, and would be "
            "random. Save the checkpoint with a transformers that this one can read."
        )


def auto_class(config: Any) -> Any:
    """Return the transformers `AutoModel...` class that loads this config as a text generator.

    Raise `SetupError` if the model does not generate text.
    """
    _refuse_unless_it_generates(config)
    remote = getattr(config, "auto_map", None) or {}
    for name in _AUTO_CLASSES:
        kind = getattr(transformers, name, None)
        if kind is not None and (name in remote or type(config) in kind._model_mapping):
            return kind
    if "AutoModel" in remote:
        return transformers.AutoModel
    raise SetupError(
        f"a {config.model_type} model does not generate text in transformers. Give one that does."
    )


def _refuse_unless_it_generates(config: Any) -> None:
    """Raise `SetupError` if none of the checkpoint's architectures generates text.

    The `model_type` does not tell: an embedder or a reranker may share it with a generating model.
    """

    def generates(name: str) -> bool:
        if re.search(r"For(\w*Classification|MaskedLM|Reward\w*|QuestionAnswering)$", name):
            return False
        kind = getattr(transformers, name, None) if name.endswith("Model") else None
        return kind is None or bool(kind.can_generate())

    names = getattr(config, "architectures", None)
    if names and not any(map(generates, names)):
        raise SetupError(
            f"{config.name_or_path} is a {names[0]}, which does not generate text. Embedders, "
            "rerankers and classifiers cannot be checked. Give a model that generates."
        )


def cache_keyword(model: Any) -> str:
    """Return the name of the argument through which the model's `forward` takes its KV cache."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def forget_positions(model: Any) -> None:
    """Reset the state that a model keeps from the previous request: Qwen's position offsets, and
    RoPE frequencies that were scaled for that request's length."""
    for rotary in rotary_modules(model):
        forget_length(rotary)
    for module in (model, getattr(model, "model", None)):
        if getattr(module, "rope_deltas", None) is not None:
            module.rope_deltas = None  # type: ignore[union-attr]


def moved(inputs: dict[str, Any], device: Any, dtype: Any) -> dict[str, Any]:
    """Return the inputs with every tensor on `device`, and the floating-point ones in `dtype`."""
    return {
        name: value.to(device, dtype if value.is_floating_point() else None)
        if torch.is_tensor(value)
        else value
        for name, value in inputs.items()
    }
