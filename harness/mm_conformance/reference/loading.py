"""Loads the reference's model in float32: into memory if it fits, and else to be streamed.

A streamed model's weights stay on disk, and are read a block at a time as each pass needs them.
"""

import contextlib
import importlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from mm_conformance.families.gguf_files import gguf_files
from mm_conformance.families.loading import (
    adapted,
    auto_class,
    load_reporting,
    naming_wrong_options,
    refuse_missing_weights,
    transformers_version,
)
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.engine import Setup, SetupError
from mm_conformance.reference.checkpoint import (
    has_safetensors_at_hand,
    is_at_hand,
    outlined_tensors,
    stored_tensors,
    weight_files,
)
from mm_conformance.reference.device import free_on, true_float32_device
from mm_conformance.reference.formats.experts import is_experts, needing_stacks, stacked
from mm_conformance.reference.formats.layers import (
    Checkpoint,
    Format,
    NeedsNumbers,
    plain_weights,
    still_quantised,
)
from mm_conformance.reference.formats.registry import naming_the_model, take_format
from mm_conformance.reference.formats.scaled import scaled_weights
from mm_conformance.reference.leftovers import (
    IGNORED,
    LeftoverError,
    refuse_leftovers,
    without_idle_biases,
)
from mm_conformance.reference.weights import Weight, held
from mm_conformance.worker.capacity import free_memory

_LIBRARY_BYTES = 800_000_000
_RESIDENT_BYTES = 4.4
"""The memory needed for each parameter: four bytes, and a tenth more for what a pass holds."""
_STREAMING_BYTES = 500_000_000
"""The memory that streaming itself needs: for the block of weights that is being converted, a
weight that has to be read whole, and the products of the passes."""
_LEAST_SWEEP_BYTES = 256_000_000
_REFUSED_OPTIONS = (
    *("variant", "subfolder", "revision", "use_safetensors", "gguf_file", "state_dict", "config"),
    *("dtype", "torch_dtype", "quantization_config", "device_map", "ignore_mismatched_sizes"),
)


@dataclass(frozen=True)
class LoadingPlan:
    """How a model will be loaded, as decided from its config and the free memory.

    Making the plan reads no weights.
    """

    setup: Setup
    prompter: Prompter
    outline: Any
    """The model without its weights, built on torch's meta device."""
    device: Any
    stored: Format | None
    """The checkpoint's quantisation format. None if the checkpoint is not quantised."""
    sweep_bytes: float
    """The memory for all the passes that share one reading of streamed weights.

    It is 0 if the weights fit in memory, and so are not streamed.
    """
    files: list[str]
    """The safetensors or GGUF files to read a tensor at a time.

    The list is empty if transformers loads the model itself.
    """


def plan_loading(setup: Setup, prompter: Prompter) -> LoadingPlan:
    """Decide whether the model is loaded into memory or streamed from disk, and from which files.

    Raise a `SetupError` if neither is possible, or if the setup's options, its device or the
    checkpoint's format cannot be used. Any quantisation settings are removed from
    `prompter.config`.
    """
    for name in setup.options:
        if name in _REFUSED_OPTIONS:
            raise SetupError(
                f"--reference-option: {name} would change which weights are the reference, "
                "or where. Leave it out, and give those weights as --model."
            )
    config, device = prompter.config, true_float32_device(setup.device)
    stored = take_format(setup, config)
    # A model's own code may compute with tensors as it is built, or load other models.
    with _without_weights() if setup.trust_remote_code else torch.device("meta"):
        outline = auto_class(config).from_config(config, trust_remote_code=setup.trust_remote_code)
    adapted(outline, prompter)
    free = setup.most_bytes - _LIBRARY_BYTES if setup.most_bytes else free_memory() or math.inf
    free = min(free, free_on(device))
    is_streamed = outline.num_parameters() * _RESIDENT_BYTES > free
    files = [path.name for path in gguf_files(setup.model)]
    if not files and (stored or is_streamed or needing_stacks(outline) is not None):
        files = weight_files(setup)
    if stored and not files:
        raise SetupError(f"{setup.model} is quantised, and has no model.safetensors. Save it so.")
    if is_streamed and not files:
        raise SetupError(
            f"{setup.model} does not fit in the reference's memory, and has no model.safetensors "
            "to stream. Save it as safetensors, or raise --reference-gigabytes."
        )
    if is_streamed:
        importlib.import_module("greenlet")  # If it is missing, fail before a target starts.
    sweep_bytes = max(_LEAST_SWEEP_BYTES, free - _STREAMING_BYTES) if is_streamed else 0
    return LoadingPlan(setup, prompter, outline, device, stored, sweep_bytes, files)


@contextlib.contextmanager
def _without_weights() -> Iterator[None]:
    """Put the parameters of models built in this block on the meta device, uninitialised.

    Buffers and other tensors stay real.
    """

    def to_meta(_: Any, __: str, weight: Any) -> Any:
        return None if weight.is_meta else torch.nn.Parameter(weight.to("meta"), False)

    # `no_init_weights` is in another module from transformers 5 on.
    is_old = transformers_version() < (5,)
    home = importlib.import_module(
        "transformers." + ("modeling_utils" if is_old else "initialization")
    )
    with (
        torch.nn.modules.module.register_module_parameter_registration_hook(to_meta),
        home.no_init_weights(),
    ):
        yield


def check_files(loading: LoadingPlan) -> None:
    """Raise the error that loading would raise, as far as the weight files' headers can tell.

    Of files that are still on the hub, only the headers are downloaded. If transformers is to load
    the model itself, only a `LeftoverError` is raised.
    """
    setup = loading.setup
    try:
        if not (files := loading.files or weight_files(setup)):
            return
        if gguf_files(setup.model) or all(is_at_hand(setup, name) for name in files):
            _checked(loading, *_on_disk(replace(loading, files=files)))
        elif outlined := _headers_on_the_hub(setup, files):
            with contextlib.suppress(NeedsNumbers):
                checkpoint = Checkpoint(outlined, loading.outline, has_numbers=False)
                _checked(loading, *_built(loading, checkpoint))
    except Exception as error:
        # If transformers is to load the model itself, it may well succeed where reading a tensor at
        # a time has failed.
        if loading.files or isinstance(error, LeftoverError):
            raise


def _headers_on_the_hub(setup: Setup, files: list[str]) -> dict[str, Weight]:
    """Return the tensors of the files as zeros, or none if the hub does not give their headers."""
    if Path(setup.model).is_dir():
        return {}
    try:
        return outlined_tensors(setup, files)
    except SetupError:
        raise
    except Exception as error:  # The download meets the same trouble, and has its own message.
        print(f"The headers of {setup.model} could not be fetched: {error!r}")
        return {}


def load(loading: LoadingPlan) -> tuple[Any, list[str]]:
    """Load the model as planned. Return the model, and notes about it for the reports.

    Raise if the checkpoint lacks a weight, or has an unused tensor that may matter.
    """
    setup, device = loading.setup, loading.device
    if not loading.files:
        loaded = load_reporting(setup, loading.prompter, **_options(loading))
        if has_safetensors_at_hand(setup):
            _refuse_quantised(setup, stored_tensors(setup, weight_files(setup)))
        model, notes = _checked(loading, *loaded)
        return model.to(device), notes
    model, notes = _checked(loading, *_on_disk(loading))
    if loading.sweep_bytes:
        print(f"Streaming the weights of {setup.model}, which do not fit in memory.")
        _change_tensors(model, lambda _, tensor: tensor.to(device))
    else:
        _change_tensors(model, lambda name, tensor: _in_memory(name, tensor.to(device)))
    return model, notes


def _options(loading: LoadingPlan) -> dict[str, Any]:
    """Return the reference's options, less `ignore_weights`, as arguments for `from_pretrained`.

    For a mixture of experts, `experts_implementation` defaults to `eager`.
    """
    options = {name: value for name, value in loading.setup.options.items() if name != IGNORED}
    # Experts are computed one by one, since the twin rounds and a sweep reads them that way.
    has_experts = any(is_experts(*each) for each in loading.outline.named_parameters())
    return {"experts_implementation": "eager", **options} if has_experts else options


def _on_disk(loading: LoadingPlan) -> tuple[Any, dict[str, Any]]:
    """Build the model with weights that stay on disk.

    Return it with transformers' loading report.
    """
    own = loading.stored.tensors if loading.stored else None
    tensors = dict(own or stored_tensors(loading.setup, loading.files))
    return _built(loading, Checkpoint(tensors, loading.outline))


def _built(loading: LoadingPlan, checkpoint: Checkpoint) -> tuple[Any, dict[str, Any]]:
    tensors = checkpoint.tensors
    if loading.stored:
        with naming_the_model(loading.setup):
            tensors = plain_weights(checkpoint, loading.stored)
    else:
        _refuse_quantised(loading.setup, tensors)
    tensors = stacked(tensors, loading.outline)
    with naming_wrong_options(loading.setup):
        model, report = type(loading.outline).from_pretrained(
            None,
            config=loading.prompter.config,
            state_dict=tensors,
            output_loading_info=True,
            dtype=torch.float32,
            **_options(loading),
        )
    if loading.stored:
        report["unexpected_keys"] = without_idle_biases(report["unexpected_keys"], tensors)
    return adapted(model.eval(), loading.prompter), report


def _refuse_quantised(setup: Setup, tensors: dict[str, Weight]) -> None:
    """Raise a `LeftoverError` if a weight is quantised, although the config names no format.

    FP8 without a scale is no format, and is read as it is.
    """
    with_scales = scaled_weights(Checkpoint(tensors, None))
    suspects = {n: t for n, t in tensors.items() if n in with_scales or not t.is_floating_point()}
    if name := still_quantised(suspects):
        raise LeftoverError(
            f"{name} of {setup.model} is stored in {tensors[name].dtype}, but its config.json has "
            "no quantization_config that says how. Restore that field. Or else give a dequantised "
            "copy as --model, and this checkpoint as --target-model."
        )


def _checked(loading: LoadingPlan, model: Any, report: dict[str, Any]) -> tuple[Any, list[str]]:
    """Return the model unchanged, with a note if it leaves harmless tensors unused.

    Raise if transformers' loading `report` lists a missing weight, or an unused tensor that may
    matter.
    """
    names = report["unexpected_keys"]
    notes = refuse_leftovers(loading.setup, model, names, is_quantised=bool(loading.stored))
    refuse_missing_weights(loading.setup, report)
    return model, notes


def _in_memory(name: str, tensor: Any) -> Any:
    if not isinstance(tensor, Weight):
        return tensor
    scheme = tensor.recipe.scheme
    return held(tensor.read(), name, scheme) if scheme else tensor.read()


def _change_tensors(model: Any, change: Callable[[str, Any], Any]) -> None:
    """Replace each parameter and buffer with `change(name, tensor)`, keeping tied weights tied.

    `Module.to` cannot do this job, since it would keep each `Weight`'s old recipe.
    """
    parameters = list(model.named_parameters(remove_duplicate=False))
    changed: dict[int, Any] = {}
    for name, tensor in parameters:
        if id(tensor) not in changed:
            changed[id(tensor)] = torch.nn.Parameter(change(name, tensor.detach()), False)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, changed[id(tensor)])
    for name, tensor in list(model.named_buffers(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, change(name, tensor))
