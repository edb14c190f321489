"""The adapter for OpenVINO, which runs a model that Optimum Intel exports and decodes."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import openvino
import torch
from optimum import intel

from mm_conformance.families.generation import decode, in_batches
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.engine import Answer, EngineInfo, Setup, SetupError, versions_of
from mm_conformance.protocol.query import Query

_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
_PRECISION = "INFERENCE_PRECISION_HINT"
_OPTIMUMS_POSITIONS = "optimum_positions"
_POSITIONS_NOTE = (
    "The export was given its patches' true positions, since Optimum Intel 2.4 shifts those. "
    f"To test Optimum's own, pass --engine-option {_OPTIMUMS_POSITIONS}=true."
)


class OpenVinoEngine:
    """Runs an OpenVINO export as the engine under test. A plain checkpoint is exported first.

    Engine options, apart from `optimum_positions`, are passed on as OpenVINO device properties.
    """

    def __init__(self, setup: Setup) -> None:
        core, device = openvino.Core(), (setup.device or "cpu").upper().replace(":", ".")
        options = dict(setup.options)
        keeps_positions = options.pop(_OPTIMUMS_POSITIONS, False)
        properties = _properties(
            replace(setup, options=options), _supported_properties(core, device)
        )
        self._top_k, self._prompter = setup.top_k, Prompter(setup)
        # Optimum leaves its export of a plain checkpoint, which is as large as the model, in a
        # temporary folder. The loaded model no longer needs those files.
        with _own_temporary_folder():
            self._model = _model_class(self._prompter).from_pretrained(
                setup.model,
                device=device,
                ov_config=properties,
                # Optimum would otherwise quantise a large model while exporting it.
                load_in_8bit=False,
                **setup.hub_options,
            )
        is_idefics = self._prompter.config.model_type in ("idefics3", "smolvlm")
        if corrects_positions := is_idefics and not keeps_positions:
            _correct_patch_positions(self._model)
        graphs = list(_compiled_models(self._model))
        devices = {
            name for graph in graphs for name in _property_as_list(graph, "EXECUTION_DEVICES")
        }
        types = {graph.get_property(_PRECISION).get_type_name() for graph in graphs}
        dtypes = {dtype for dtype, name in _TYPES.items() if name in types} or types
        self.info = EngineInfo(
            device="+".join(sorted(name.lower().replace(".", ":") for name in devices)),
            dtype="+".join(sorted(dtypes)),
            versions=versions_of("openvino", "optimum-intel", "transformers", "torchvision"),
            audio_rate=self._prompter.audio_rate,
            resizer=self._prompter.resizer,
            notes=(_POSITIONS_NOTE,) if corrects_positions else (),
        )

    def generate(self, queries: Sequence[Query]) -> list[Answer]:
        return in_batches(self._prompter, queries, self._batch)

    def _batch(self, queries: Sequence[Query]) -> list[Answer]:
        inputs = self._prompter.encode(queries)
        return decode(self._model, self._prompter, queries, inputs, self._top_k)


@contextlib.contextmanager
def _own_temporary_folder() -> Iterator[None]:
    """Remove at the end of the block all temporary files that Python code has made within it."""
    usual = tempfile.tempdir
    with tempfile.TemporaryDirectory(prefix="mm-conformance-export-") as tempfile.tempdir:
        try:
            yield
        finally:
            tempfile.tempdir = usual


def _supported_properties(core: Any, device: str) -> set[str]:
    """Return the names of a device's OpenVINO properties.

    Raise `SetupError` if OpenVINO has no such device.
    """
    present = core.available_devices
    if not any(device in (name, name.partition(".")[0], f"{name}.0") for name in present):
        raise SetupError(
            f"--device: OpenVINO has no {device}, only {', '.join(present)}. Check the driver "
            "and the container's devices."
        )
    return set(core.get_property(device, "SUPPORTED_PROPERTIES"))


def _properties(setup: Setup, supported: set[str]) -> dict[str, Any]:
    """Return the OpenVINO properties to compile the model with. The user's options take priority.

    OpenVINO's cache of compiled models is switched off. The precisions are set explicitly where the
    device supports that, since by default OpenVINO would round the KV cache and some activations to
    fewer bits than the user asked for. Raise `SetupError` for an option that is not among the
    `supported` properties.
    """
    # OpenVINO's cache of compiled models could return a model from before the change under test.
    own = {"CACHE_DIR": ""}
    if unknown := setup.options.keys() - supported - own.keys():
        name = min(unknown)
        raise SetupError(
            f"--engine-option: {name!r} is not a property of this device. Use a property such as "
            f"{_PRECISION}."
        )
    asked = dict.fromkeys([_PRECISION, "KV_CACHE_PRECISION"], _TYPES[setup.dtype])
    group = (setup.precision.group or 32) if setup.precision.int8_activations else 0
    asked["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = str(group)
    return own | {name: value for name, value in asked.items() if name in supported} | setup.options


def _model_class(prompter: Prompter) -> Any:
    if prompter.transcribes:
        return intel.OVModelForSpeechSeq2Seq
    is_text = prompter.modalities == ("text",)
    return intel.OVModelForCausalLM if is_text else intel.OVModelForVisualCausalLM


def _correct_patch_positions(model: Any) -> None:
    """Make the vision encoder of an Idefics3 or SmolVLM export get the correct patch positions.

    The positions are an input of the graph, and Optimum Intel wrongly numbers the rows and columns
    0, 0, 1, 2...
    """
    tower, config = model.vision_embeddings, model.config.vision_config
    forward, side = tower.forward, config.image_size // config.patch_size

    def placed(*inputs: Any, patch_position_ids: Any, **named: Any) -> Any:
        for ids, mask in zip(patch_position_ids, named["patch_attention_mask"], strict=True):
            counts = int(mask[:, 0].sum()), int(mask[0].sum())
            rows, columns = (torch.arange(count) * side // count for count in counts)
            ids[mask.flatten()] = (rows[:, None] * side + columns).flatten()
        return forward(*inputs, patch_position_ids=patch_position_ids, **named)

    tower.forward = placed


def _compiled_models(model: Any) -> Iterator[Any]:
    """Yield the compiled OpenVINO model behind each component of an Optimum model."""
    for part in model.components.values() or [model]:
        is_request = isinstance(part.request, openvino.InferRequest)
        yield part.request.get_compiled_model() if is_request else part.request


def _property_as_list(graph: Any, name: str) -> list[str]:
    """Return a property of a compiled model as a list of strings.

    The NPU gives a single string where the other devices give a list.
    """
    value = graph.get_property(name)
    return [value] if isinstance(value, str) else list(value)
