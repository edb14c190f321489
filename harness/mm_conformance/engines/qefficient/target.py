"""Runs one of QEfficient's stages (`pytorch`, `onnx` or `qaic`) as the engine under test."""

import functools
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import QEfficient

from mm_conformance.engines.qefficient import qaic_stage
from mm_conformance.engines.qefficient.decoding import DecodingRequest, decode
from mm_conformance.engines.qefficient.loading import export, fresh_folder, load_model
from mm_conformance.engines.qefficient.onnx_stage import onnx_program
from mm_conformance.engines.qefficient.options import QEfficientOptions, paths
from mm_conformance.engines.qefficient.program import Program, Shapes
from mm_conformance.engines.qefficient.pytorch_stage import pytorch_program
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.engine import (
    Answer,
    EngineInfo,
    Refusal,
    Setup,
    SetupError,
    read_options,
    versions_of,
)
from mm_conformance.protocol.greedy import Transcript
from mm_conformance.protocol.query import Media, Message, Query

_ALONG_THE_PROMPT = ("input_ids", "attention_mask", "cross_attention_mask", "token_type_ids")


class QEfficientEngine:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._options = _with_defaults(read_options(setup, QEfficientOptions), setup)
        processor = self._options.processor
        self._prompter = Prompter(
            replace(setup, model=processor, revision=None) if processor else setup
        )
        self._takes_images = "image" in self._prompter.modalities
        self._check_model()
        self._scratch = tempfile.TemporaryDirectory(prefix="mm-conformance-export-")
        self._program = program = self._build()
        if program.layers != (layers := self._prompter.text_config.num_hidden_layers):
            raise SetupError(
                f"this program has {program.layers} layers, and the reference {layers}. "
                f"Pass --layers {program.layers}."
            )
        self.info = EngineInfo(
            device=program.device,
            dtype=program.dtype,
            versions={
                "QEfficient": QEfficient.__version__,
                **versions_of("transformers", "torch", "onnxruntime"),
            },
            lacks={
                name: f"this engine gives QEfficient no {name}"
                for name in ("video", "audio")
                if name in self._prompter.modalities
            },
            resizer=self._prompter.resizer,
            layers=setup.layers,
        )

    def generate(self, queries: Sequence[Query]) -> list[Answer]:
        requests = [self._request(query) for query in queries]
        decode(self._program, requests)
        batched = len(requests) > 1 and (self._program.shapes.slots or 1) > 1
        return [request.transcript.answer(batched=batched) for request in requests]

    def close(self) -> None:
        self._scratch.cleanup()

    def _build(self) -> Program:
        """Return the runnable `Program` for the chosen stage: `pytorch`, `onnx` or `qaic`.

        The model is loaded, exported and compiled as far as that stage needs. Files that the `onnx`
        or `qpc` option names are used instead of making new ones.
        """
        setup, options = self._setup, self._options
        shapes = Shapes(
            options.prompt_len,
            options.ctx_len,
            options.full_batch_size,
            options.num_speculative_tokens,
        )
        if options.qpc:
            return qaic_stage.qaic_program(paths(options.qpc), options.device_group)
        if options.onnx and options.stage == "onnx":
            return onnx_program(paths(options.onnx), shapes, self._prompter.text_config)
        # The compiler takes a float32 export, and converts it.
        dtype = "float32" if options.stage == "qaic" else setup.dtype
        model = load_model(setup, options, dtype, takes_images=self._takes_images)
        if options.stage == "pytorch":
            return pytorch_program(model, shapes, kv_offload=options.kv_offload)
        folder = fresh_folder(options.export_dir or self._scratch.name)
        files = paths(options.onnx) if options.onnx else export(model, folder)
        if options.stage == "onnx":
            return onnx_program(files, shapes, self._prompter.text_config)
        compiled = qaic_stage.compile_graphs(model, files, folder, options)
        return qaic_stage.qaic_program(compiled, options.device_group)

    def _check_model(self) -> None:
        options = self._options
        if hasattr(self._prompter.config, "llm_config"):
            raise SetupError(
                "this InternVL has no processor. Name its -hf checkpoint with --engine-option "
                "processor=NAME, and as --model."
            )
        if self._prompter.is_encoder_decoder:
            raise SetupError("this engine takes no encoder-decoder model. Use another engine.")
        if self._takes_images and (options.full_batch_size or options.num_speculative_tokens):
            raise SetupError(
                "--engine-option: full_batch_size and num_speculative_tokens are for text models. "
                "Leave them out."
            )
        if options.kv_offload and not self._takes_images:
            raise SetupError("--engine-option: kv_offload is for vision models. Leave it out.")

    def _request(self, query: Query) -> DecodingRequest:
        inputs, shapes = self._prompter.encode([query]), self._program.shapes
        prompt = inputs["input_ids"][0].tolist()
        padded = len(prompt) + -len(prompt) % shapes.prompt_len
        # Padding is written to the KV cache's last position, so that position must stay free.
        needed = max(padded, len(prompt) + query.max_tokens + shapes.drafts)
        if needed > shapes.ctx_len:
            raise Refusal(f"it needs a ctx_len of {needed}, and this one is {shapes.ctx_len}")
        if len(query.media) > 1 and not self._options.kv_offload:
            raise Refusal("QEfficient takes more than one image only with kv_offload")
        if not query.media and hasattr(self._prompter.text_config, "cross_attention_layers"):
            raise Refusal("QEfficient's cross-attention needs an image. Choose cases with --only")
        mask = inputs.get("cross_attention_mask")
        return DecodingRequest(
            prompt,
            Transcript(query, prompt, self._prompter.end_ids, self._setup.top_k),
            self._blank_image_inputs if self._takes_images and not query.media else _images(inputs),
            None if mask is None else mask.numpy(),
        )

    @functools.cached_property
    def _blank_image_inputs(self) -> dict[str, Array]:
        """The processor's arrays for a black image, for a text-only request to a vision model.

        The graphs always need an image, even if the prompt has no placeholder that reads it.
        """
        blank = Media("image", np.zeros((448, 448, 3), np.uint8))
        return _images(self._prompter.encode([Query((Message("user", (0, "")),), (blank,))]))


def _images(inputs: dict[str, Array]) -> dict[str, Array]:
    """Return the processor's outputs that describe the images, without the per-token ones."""
    return {n: np.asarray(v) for n, v in inputs.items() if n not in _ALONG_THE_PROMPT}


def _with_defaults(options: QEfficientOptions, setup: Setup) -> QEfficientOptions:
    """Return the options with defaults filled in for `stage` and `device_group`.

    Raise `SetupError` if the `onnx` or `qpc` option names a missing file or does not suit the
    stage, or if the `qaic` stage lacks the card's SDK.
    """
    kind, _, index = (setup.device or "").partition(":")
    usual = "qaic" if kind == "qaic" or options.qpc else "onnx" if options.onnx else "pytorch"
    stage = options.stage or usual
    if (options.qpc and stage != "qaic") or (options.onnx and stage == "pytorch"):
        raise SetupError(f"--engine-option: the {stage} stage reads no such file. Change `stage`.")
    for name, given in (("onnx", options.onnx), ("qpc", options.qpc)):
        for path in paths(given or []):
            if not Path(path).exists():
                raise SetupError(f"--engine-option: {name}: there is no {path}. Check the path.")
    if stage == "qaic":
        qaic_stage.check_sdk()
    group = options.device_group or ((int(index),) if index.isdigit() else None)
    return replace(options, stage=stage, device_group=group)  # type: ignore[arg-type]
