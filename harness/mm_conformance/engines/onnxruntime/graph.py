"""Runs one ONNX graph on the requested execution provider, and refuses a silent CPU fallback."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.engine import Refusal, SetupError

_SUFFIX = "ExecutionProvider"
_CPU = f"CPU{_SUFFIX}"
# Any other provider's device goes by the provider's own name: `openvino`, `qnn`, `dml`...
_DEVICES = {"tensorrt": "cuda", "nvtensorrtrtx": "cuda", "migraphx": "rocm", "cann": "npu"}
# Every provider leaves shape arithmetic to the CPU. These operators do the model's real work.
_HEAVY = ("MatMul", "Gemm", "Conv", "Attention")
_FROM_MEMORY = "add_external_initializers_from_files_in_memory"
_NUMPY_NAMES = {"float": "float32", "double": "float64"}


@dataclass(frozen=True)
class Provider:
    """An execution provider, which is ONNX Runtime's back end for a device, with its settings."""

    name: str = _CPU
    options: dict[str, Any] = field(default_factory=dict)
    shares_with_cpu: bool = False
    """Whether the user lets the CPU run operators that this provider lacks."""


def device_of(provider: str) -> str:
    """Return the kind of device for an execution provider's name, such as `cuda` for TensorRT's.

    Most providers give their own short name, such as `openvino` for `OpenVINOExecutionProvider`.
    """
    short = provider.removesuffix(_SUFFIX).lower()
    return _DEVICES.get(short, short)


def find_provider(name: str | None, device_kind: str) -> str:
    """Return the full name of the execution provider called `name`, or for None, of a provider for
    `device_kind`. Raise `SetupError` if this ONNX Runtime has no such provider."""
    available: list[str] = onnxruntime.get_available_providers()
    if name:
        found = [each for each in available if each in (name, name + _SUFFIX)]
    else:
        found = [each for each in available if device_of(each) == device_kind]
    if not found:
        flag = f"--engine-option: provider {name}" if name else f"--device: {device_kind}"
        raise SetupError(
            f"{flag} is not in this ONNX Runtime, which has {', '.join(available)}. Name an "
            "interpreter whose build has it with --engine-python."
        )
    # Take the most general provider. Specialised ones come first, such as TensorRT before CUDA.
    return found[-1]


class OnnxGraph:
    """One ONNX file, loaded into an ONNX Runtime session on one execution provider.

    Creating it raises `SetupError` if the file does not load, or if the model's work would fall
    back to the CPU without the user's consent.
    """

    def __init__(self, path: Path, provider: Provider, options: Any = None) -> None:
        self.name = path.name
        self._session = _open(path, provider, options or onnxruntime.SessionOptions())
        self.inputs = {each.name: each for each in self._session.get_inputs()}
        self.outputs = [each.name for each in self._session.get_outputs()]
        self.left_to_cpu = [] if provider.name == _CPU else _left_to_cpu(self, provider)

    @property
    def device(self) -> str:
        provider = self._session.get_providers()[0]
        index = self._session.get_provider_options()[provider].get("device_id")
        return device_of(provider) + (f":{index}" if index else "")

    def dtype(self, name: str) -> str:
        """Return the NumPy dtype name of the graph's input called `name`."""
        kind = str(self.inputs[name].type).removeprefix("tensor(").removesuffix(")")
        return _NUMPY_NAMES.get(kind, kind)

    def run(self, values: Mapping[str, Any]) -> dict[str, Array]:
        """Run the graph, and return its outputs by name.

        Entries of `values` that are not inputs of the graph are ignored. Raise `Refusal` if an
        input is missing.
        """
        if absent := [name for name in self.inputs if name not in values]:
            raise Refusal(f"{self.name} needs the input {absent[0]}, and this request has none")
        feed = {name: np.asarray(values[name], self.dtype(name)) for name in self.inputs}
        return dict(zip(self.outputs, self._session.run(None, feed), strict=True))

    def operators(self) -> dict[str, set[str]] | None:
        """Return the operator types that each execution provider was assigned, by provider name.

        Return None if this release of ONNX Runtime does not report the assignment.
        """
        if not _tells_assignment():
            return None
        found: dict[str, set[str]] = {}
        for part in self._session.get_provider_graph_assignment_info():
            found.setdefault(part.ep_name, set()).update(node.op_type for node in part.get_nodes())
        return found


def _tells_assignment() -> bool:
    return hasattr(onnxruntime.InferenceSession, "get_provider_graph_assignment_info")


def _open(path: Path, provider: Provider, options: Any) -> Any:
    if provider.name != _CPU and _tells_assignment():
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    elif provider.name != _CPU and not provider.shares_with_cpu:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    providers = [(provider.name, provider.options)]
    # ONNX Runtime reads the weights while the session is made, and keeps no reference to them.
    if weights := _linked_weights(path, options):
        sizes = [len(each) for each in weights.values()]
        getattr(options, _FROM_MEMORY)(list(weights), list(weights.values()), sizes)
    try:
        session = onnxruntime.InferenceSession(path, options, providers, enable_fallback=0)
    except Exception as error:  # ONNX Runtime's errors share no base class.
        problem = " ".join(str(error).split())[:400]
        raise SetupError(
            f"{path.name} does not load on {provider.name}: {problem} Check the file and driver."
        ) from error
    if session.get_providers()[0] != provider.name:
        raise SetupError(
            f"{provider.name} did not start, and {path.name} fell back to the CPU. Check the "
            "driver and the provider's libraries."
        )
    session.disable_fallback()
    return session


def _linked_weights(path: Path, options: Any) -> dict[str, Array]:
    """Return the symbolic links among the weight files of the graph at `path`, memory-mapped.

    The keys are the file names. The Hugging Face cache stores files as links, which ONNX Runtime
    would refuse to follow. The result is empty if the session `options` cannot take weights from
    memory, since such a release does follow links.
    """
    links = (file for file in path.parent.glob(f"{path.name}?*") if file.is_symlink())
    # A release that takes no weights from memory follows links.
    return {
        file.name: np.memmap(file, mode="r")
        for file in links
        if hasattr(options, _FROM_MEMORY) and file.stat().st_size
    }


def _left_to_cpu(graph: OnnxGraph, provider: Provider) -> list[str]:
    """Return the types of the heavy operators, such as `MatMul`, that fell back to the CPU.

    Raise `SetupError` if there are any, unless the user allows the fallback and the provider runs
    some part of the graph. The list is empty if this ONNX Runtime does not report where operators
    run.
    """
    operators = graph.operators() or {}
    heavy = sorted(op for op in operators.get(_CPU, ()) if any(part in op for part in _HEAVY))
    if heavy and provider.name not in operators:
        raise SetupError(
            f"{provider.name} took no part of {graph.name}, which fell back to the CPU. Use an "
            "export that this provider can run."
        )
    if heavy and not provider.shares_with_cpu:
        raise SetupError(
            f"{', '.join(heavy)} in {graph.name} fell back to the CPU. If you intend that, pass "
            "--engine-option allow_cpu_fallback=true."
        )
    return heavy
