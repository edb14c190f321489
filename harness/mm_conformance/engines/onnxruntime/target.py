"""Runs an ONNX export as the engine under test, decoding one request at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnxruntime

from mm_conformance.engines.onnxruntime import layout
from mm_conformance.engines.onnxruntime.graph import OnnxGraph, Provider, find_provider
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.device_names import DEVICE_NAMES
from mm_conformance.protocol.engine import (
    UNKNOWN,
    Answer,
    EngineInfo,
    Refusal,
    Setup,
    SetupError,
    read_options,
    versions_of,
)
from mm_conformance.protocol.greedy import greedy_decode
from mm_conformance.protocol.hub_files import DECODER, EMBEDDING, ENCODER, VISION_ENCODER
from mm_conformance.protocol.query import Query

_PAST, _PRESENT = "past_key_values.", "present."


@dataclass(frozen=True)
class OnnxRuntimeOptions:
    """The `--engine-option`s of the `onnxruntime` engine."""

    provider: str | None = None
    """The execution provider's name, such as `Tensorrt`. None chooses a provider for `--device`."""
    provider_options: dict[str, Any] = field(default_factory=dict)
    allow_cpu_fallback: bool = False
    """Whether the CPU may run operators that the provider lacks."""
    variant: str | dict = ""  # type: ignore[type-arg]
    """The suffix of the ONNX files' names, such as `fp16`, or a dict with a suffix for each
    graph."""


class OnnxRuntimeEngine:
    def __init__(self, setup: Setup) -> None:
        options = read_options(setup, OnnxRuntimeOptions)
        provider = _provider(setup, options)
        self._top_k, self._prompter = setup.top_k, Prompter(setup)
        paths = layout.find_graphs(setup, options.variant)
        self._graphs = {part: OnnxGraph(path, provider) for part, path in paths.items()}
        self._decoder = self._graphs[DECODER]
        self._past = [name for name in self._decoder.inputs if name.startswith(_PAST)]
        self._check_graphs()
        dtype = self._decoder.dtype(self._past[0])
        layers = len({name.split(".")[1] for name in self._past})
        self.info = EngineInfo(
            device=self._decoder.device,
            # Some float16 exports keep float32 for their inputs and outputs.
            dtype=UNKNOWN if dtype == "float32" and "16" in self._decoder.name else dtype,
            versions={"onnxruntime": onnxruntime.__version__, **versions_of("transformers")},
            lacks=self._lacks(),
            takes_embeddings=EMBEDDING in self._graphs,
            audio_rate=self._prompter.audio_rate,
            resizer=self._prompter.resizer,
            layers=layers if setup.layers else None,
            notes=tuple(
                f"In {graph.name}, {', '.join(graph.left_to_cpu)} ran on the CPU."
                for graph in self._graphs.values()
                if graph.left_to_cpu
            ),
        )

    def generate(self, queries: Sequence[Query]) -> list[Answer]:
        # The hub's fused attention takes no padding on the left, so requests cannot share a batch.
        return [self._answer(query) for query in queries]

    def _answer(self, query: Query) -> Answer:
        values = self._prompter.encode([query], "np")
        prompt = values["decoder_input_ids" if self._prompter.is_encoder_decoder else "input_ids"]
        values.update({name: self._empty_past(name) for name in self._past}, num_logits_to_keep=1)

        def next_logits(answer: list[int]) -> Array:
            ids = np.array([answer[-1:]]) if answer else prompt
            length = prompt.shape[1] + len(answer)
            if not answer and (encoder := self._graphs.get(ENCODER)):
                values["encoder_hidden_states"] = encoder.run(values)[encoder.outputs[0]]
            if embedding := self._graphs.get(EMBEDDING):
                values["inputs_embeds"] = embedding.run({"input_ids": ids})[embedding.outputs[0]]
                if query.media and not answer:
                    self._insert_media(query, values)
            values.update(
                input_ids=ids,
                attention_mask=np.ones((1, length)),
                position_ids=np.arange(length - ids.shape[1], length)[None],
                cache_position=np.arange(length - ids.shape[1], length),
                use_cache_branch=[bool(answer)],
            )
            outputs = self._decoder.run(values)
            for name in self._past:
                # Once they are cached, a merged decoder returns dummies for the encoder's keys.
                if not (answer and ".encoder." in name):
                    values[name] = outputs[name.replace(_PAST, _PRESENT)]
            return np.asarray(outputs["logits"][0, -1])

        return greedy_decode(query, prompt[0], self._prompter.end_ids, next_logits, self._top_k)

    def _insert_media(self, query: Query, values: dict[str, Any]) -> None:
        """Write the media's embeddings over the placeholders in `values["inputs_embeds"]`.

        The embeddings are those that come with the query, or else the vision encoder's output.
        Raise `Refusal` if only some of the media has embeddings, or if the vectors and placeholders
        differ in number.
        """
        given = [item.embeddings["embeds"] for item in query.media if item.embeddings]
        if len(given) == len(query.media):
            features = np.concatenate(given)
        elif given:
            raise Refusal("this engine cannot take embeddings and pixels in one request")
        else:
            encoder = self._graphs[VISION_ENCODER]
            features = encoder.run(values)[encoder.outputs[0]]
        features = features.reshape(-1, features.shape[-1])
        slots = np.isin(values["input_ids"], list(self._prompter.placeholder_ids.values()))
        if len(features) != slots.sum():
            raise Refusal(
                f"the encoder gave {len(features)} vectors for {slots.sum()} placeholders"
            )
        values["inputs_embeds"][slots] = features

    def _empty_past(self, name: str) -> Array:
        _, heads, _, size = self._decoder.inputs[name].shape
        return np.zeros((1, heads, 0, size))

    def _check_graphs(self) -> None:
        decoder = self._decoder
        if not self._past:
            raise SetupError(f"{decoder.name} has no KV cache. Export it with past_key_values.")
        if len(getattr(decoder.inputs.get("position_ids"), "shape", ())) > 2:
            raise SetupError(
                f"{decoder.name} takes positions in three dimensions, as Qwen2-VL does, and this "
                "engine gives only one. Check the model with another engine."
            )
        needs = {"inputs_embeds": EMBEDDING, "encoder_hidden_states": ENCODER}
        for name, part in needs.items():
            if name in decoder.inputs and part not in self._graphs:
                raise SetupError(f"{decoder.name} needs {part}.onnx, in the same variant. Add it.")

    def _lacks(self) -> dict[str, str]:
        """Return a reason for each modality that the model takes but the export has no graph
        for."""
        sees = "pixel_values" in self._decoder.inputs or (
            VISION_ENCODER in self._graphs and "inputs_embeds" in self._decoder.inputs
        )
        has = {"text": True, "image": sees, "video": sees, "audio": ENCODER in self._graphs}
        return {
            modality: f"this export has no graph for {modality}"
            for modality in self._prompter.modalities
            if not has[modality]
        }


def _provider(setup: Setup, options: OnnxRuntimeOptions) -> Provider:
    kind, _, index = (setup.device or "cpu").partition(":")
    name = find_provider(options.provider, DEVICE_NAMES.get(kind, kind))
    settings: dict[str, Any] = {"device_id": index} if index else {}
    if name == "CUDAExecutionProvider":
        settings["use_tf32"] = int(setup.precision.tf32)
    return Provider(name, settings | options.provider_options, options.allow_cpu_fallback)
