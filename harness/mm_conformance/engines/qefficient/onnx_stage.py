"""The `onnx` stage, which runs QEfficient's ONNX export on ONNX Runtime's CPU provider."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from mm_conformance.engines.onnxruntime.graph import OnnxGraph, Provider
from mm_conformance.engines.qefficient.program import Program, Shapes
from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.engine import SetupError

_SKIPPED_INDEX = np.iinfo(np.int32).max


def onnx_program(paths: Sequence[str], shapes: Shapes, config: Any) -> Program:
    """Open ONNX files as a `Program`. The last path is the decoder, after any vision encoder.

    The graphs run on ONNX Runtime's CPU provider. `shapes` and the language model's `config` give
    the size of the KV cache. Raise `SetupError` if the decoder has no KV cache, or if it disagrees
    with `shapes` on whether continuous batching and speculation are on.
    """
    *encoders, decoder = (_OnnxSession(Path(path), shapes, config) for path in paths)
    inputs = decoder.graph.inputs
    for name, option, is_asked in (
        ("batch_index", "full_batch_size", shapes.slots),
        ("num_logits_to_keep", "num_speculative_tokens", shapes.drafts),
    ):
        if (name in inputs) != bool(is_asked):
            raise SetupError(f"--engine-option: {option} must be set as it was for {paths[-1]}.")
    keys = [name for name in inputs if name.startswith("past_key.")]
    if not keys:
        raise SetupError(
            f"--engine-option: onnx: {paths[-1]} is not a decoder that QEfficient has exported. "
            "Give such a file."
        )
    encoder, graph = next(iter(encoders), None), decoder.graph
    return Program(encoder, decoder, shapes, graph.device, graph.dtype(keys[0]), len(keys))


class _OnnxSession:
    """Runs one exported graph on ONNX Runtime, and keeps its KV cache between calls."""

    def __init__(self, path: Path, shapes: Shapes, config: Any) -> None:
        options = onnxruntime.SessionOptions()
        # Index 0 can stand in for an index that the card skips, since the value read is masked.
        self._zeros = dict(_skipped_indices(path))
        for name, zero in self._zeros.items():
            options.add_initializer(name, zero)
        self.graph = OnnxGraph(path, Provider(), options)
        sizes: dict[Any, Any] = {
            "batch_size": 1,
            "full_batch_size": shapes.slots,
            "ctx_len": shapes.ctx_len,
            "sliding_window": getattr(config, "sliding_window", None),
        }
        self._values: dict[str, Array] = {
            name: np.zeros([sizes.get(size, size) for size in each.shape], self.graph.dtype(name))
            for name, each in self.graph.inputs.items()
            if name.startswith("past_")
        }

    def run(self, values: Mapping[str, Array]) -> dict[str, Array]:
        self._values.update(values)
        outputs = self.graph.run(self._values)
        for name in [name for name in outputs if name.endswith("_RetainedState")]:
            self._values[name.removesuffix("_RetainedState")] = outputs.pop(name)
        return outputs


def _skipped_indices(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield (name, zero) for each scalar constant of the graph that is the largest int32.

    The card skips that value as an index, but ONNX Runtime rejects it, so the zero replaces it.
    """
    graph = onnx.load(path, load_external_data=False).graph
    constants = {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    for name, tensor in (constants | {each.name: each for each in graph.initializer}).items():
        if not tensor.dims and tensor.data_type in (onnx.TensorProto.INT32, onnx.TensorProto.INT64):
            value = onnx.numpy_helper.to_array(tensor, str(path.parent))
            if value == _SKIPPED_INDEX:
                yield name, onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros_like(value))
