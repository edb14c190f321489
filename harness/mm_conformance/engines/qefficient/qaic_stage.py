"""The `qaic` stage, which runs the compiled program on a Cloud AI 100 card.

This module was written from QEfficient's source, and has never run on such a card.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from QEfficient.generation import cloud_infer
from QEfficient.generation.text_generation_inference import get_compilation_dims

from mm_conformance.engines.qefficient.fitting import fitted
from mm_conformance.engines.qefficient.options import QEfficientOptions
from mm_conformance.engines.qefficient.program import Program, Shapes
from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.engine import UNKNOWN, SetupError

_RETAINED = "RetainedState"


def check_sdk() -> None:
    if not cloud_infer.is_qaicrt_imported:
        raise SetupError(
            "the qaic stage needs the Cloud AI SDK's qaicrt, which is not in /opt/qti-aic. "
            "Install the SDK, or pass --engine-option stage=onnx."
        )


def compile_graphs(
    model: Any, exported: Sequence[str], folder: Path, options: QEfficientOptions
) -> list[str]:
    """Compile the exported graphs into `folder`, and return the programs' paths, decoder last.

    `model` is the QEfficient model whose compiler is called, and `exported` lists its ONNX files,
    also with the decoder last. The programs are for the Cloud AI 100 card.
    """
    names = ("vision_onnx_path", "lang_onnx_path") if options.kv_offload else ("onnx_path",)
    arguments = {
        **dict(zip(names, exported, strict=True)),
        "compile_dir": str(folder),
        "prefill_seq_len": options.prompt_len,
        "ctx_len": options.ctx_len,
        "num_devices": len(options.device_group or [0]),
        "full_batch_size": options.full_batch_size,
        "num_speculative_tokens": options.num_speculative_tokens,
    }
    given = {name: value for name, value in arguments.items() if value}
    compiled = model.compile(**given | options.compile_options)
    if options.kv_offload:
        return [str(compiled["vision_qpc_path"]), str(compiled["lang_qpc_path"])]
    return [str(compiled)]


def qaic_program(paths: Sequence[str], device_group: Sequence[int] | None) -> Program:
    """Open compiled graphs as a `Program`, with the shapes that they were compiled for.

    The last path is the decoder, after any vision encoder. `device_group` lists the cards to use,
    and None leaves the choice to QEfficient. Raise `SetupError` unless the decoder was compiled
    with a batch size of 1.
    """
    batch_size, ctx_len, slots = get_compilation_dims(paths[-1])
    if batch_size != 1:
        raise SetupError(f"{paths[-1]} has a batch size of {batch_size}. Compile it with 1.")
    group = None if device_group is None else list(device_group)
    sessions = [cloud_infer.QAICInferenceSession(path, group, activate=False) for path in paths]
    *encoders, decoder = (_QaicSession(session, sessions) for session in sessions)
    lengths = [shape[1] for shape in decoder.shapes_of("input_ids")]
    drafts = min(lengths) - 1 if "num_logits_to_keep" in decoder.inputs else 0
    keys = [name for name in decoder.inputs if Path(name).name.startswith("past_key.")]
    return Program(
        next(iter(encoders), None),
        decoder,
        Shapes(max(lengths), ctx_len, slots, drafts),
        "+".join(f"qaic:{index}" for index in group) if group else "qaic",
        # The card's runtime passes bfloat16 as float16, and a compressed cache as integers.
        "float16" if decoder.is_float16(keys[0]) else UNKNOWN,
        len(keys),
    )


class _QaicSession:
    """Runs one compiled graph on the card, after deactivating the other graphs that share it."""

    def __init__(self, session: Any, sharing_the_card: Sequence[Any]) -> None:
        self._session = session
        self._others = [other for other in sharing_the_card if other is not session]
        self.inputs: list[str] = session.input_names
        retained = [name for name in session.output_names if name.endswith(_RETAINED)]
        self._retained_inputs = [
            name for name in self.inputs if any(out.startswith(f"{name}_") for out in retained)
        ]
        session.skip_buffers(retained)

    def shapes_of(self, name: str) -> list[list[int]]:
        """Return every shape that the input or output called `name` was compiled for."""
        index = self._session.binding_index_map[name]
        allowed = [shapes[index][1] for shapes in self._session.allowed_shapes]
        return allowed or [list(self._binding(name).dims)]

    def is_float16(self, name: str) -> bool:
        return bool(self._binding(name).type == cloud_infer.aicapi.FLOAT_16_TYPE)

    def run(self, values: Mapping[str, Array]) -> dict[str, Array]:
        for other in self._others:
            other.deactivate()
        self._session.activate()
        feed = {n: np.asarray(v, self._dtype(n)) for n, v in values.items() if n in self.inputs}
        if "pixel_values" in feed:
            feed["pixel_values"] = fitted(feed["pixel_values"], self.shapes_of("pixel_values"))
        self._session.skip_buffers([name for name in self._retained_inputs if name not in feed])
        if "input_ids" in feed:
            rows, vocabulary = len(values["num_logits_to_keep"]), self.shapes_of("logits")[0][-1]
            logits = np.zeros((len(feed["input_ids"]), rows, vocabulary), self._dtype("logits"))
            self._session.set_buffers({"logits": logits})
        return dict(self._session.run(feed))

    def _binding(self, name: str) -> Any:
        return self._session.bindings[self._session.binding_index_map[name]]

    def _dtype(self, name: str) -> Any:
        return self._session.aic_to_np_dtype_mapping[self._binding(name).type]
