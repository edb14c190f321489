"""Turns a query into a model's inputs, with the model's own chat template and processor."""

import contextlib
import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import transformers
from PIL import Image

from mm_conformance.families import options as processor_options
from mm_conformance.families.chat import Chat
from mm_conformance.families.files import load_config, load_part, load_processor
from mm_conformance.families.gguf_files import is_gguf_file
from mm_conformance.families.profiles import profile_of
from mm_conformance.families.rope import RopeScaling, rope_scaling_of
from mm_conformance.protocol.engine import Refusal, Setup, SetupError
from mm_conformance.protocol.query import Media, Message, Query

_ACTIVE_EXPERTS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_PROCESSOR_PARTS = {
    "image": ("image_processor",),
    "video": ("video_processor",),
    "audio": ("feature_extractor", "audio_processor"),
}
_TEXT_CONFIGS = ("text_config", "llm_config")


class Prompter:
    """Turns queries into a model's prompts and input tensors, exactly as the reference does.

    An engine plugin builds a `Prompter(setup)` once, and then mostly needs these members:

    - `encode(queries)` returns the model's inputs, such as `input_ids` and `pixel_values`.
    - `text(query)` returns the prompt as a string, for an engine that does its own preprocessing.
      `adds_special_tokens(text)` says how to tokenise that string, and `options(query)` gives the
      keyword arguments for the engine's processor.
    - `end_ids` are the tokens that end an answer, as `greedy_decode` takes them.
    - `resizer` and `audio_rate` belong in the `EngineInfo` of an engine that uses `encode`.
    - `config`, `processor` and `tokenizer` are the model's transformers objects. `text_config` is
      the language model's part of `config`, and `is_encoder_decoder` is the config's flag.

    Prefer your engine's own preprocessing where it has any, since only then is that code tested.
    The interpreter needs transformers for this class.
    """

    def __init__(self, setup: Setup) -> None:
        """Load the config, processor and tokenizer of `setup.model`, but no weights.

        If `setup.layers` is set, the config is cut to that many layers. Raise `SetupError` if the
        model's files cannot be loaded, or if the model has fewer layers than that.
        """
        self._setup = setup
        self.config = load_config(setup)
        self.profile = profile_of(self.config.model_type)
        self.processor = load_processor(setup, self.config, self.profile)
        self.tokenizer = self.processor
        if not isinstance(self.processor, transformers.PreTrainedTokenizerBase):
            self.tokenizer = getattr(self.processor, "tokenizer", None)
        if self.tokenizer is None:
            raise SetupError(f"{setup.model} has no tokenizer. Save its processor beside it.")
        texts = (getattr(self.config, name, None) for name in _TEXT_CONFIGS)
        self.text_config = next(filter(None, texts), self.config)
        self.is_encoder_decoder = bool(getattr(self.config, "is_encoder_decoder", False))
        self._chat = Chat((self.processor, self.tokenizer), functools.cache(self._placeholder))
        if setup.layers:
            cut_layers(self.text_config, setup.layers)

    @functools.cached_property
    def modalities(self) -> tuple[str, ...]:
        """The kinds of input that the model takes, among `text`, `image`, `video` and `audio`.

        `text` is listed only if the model can answer a request that has no media.
        """
        # Gemma 4's processor takes audio even if the model has no audio encoder.
        towers = (name for name in _PROCESSOR_PARTS if getattr(self.config, f"{name}_config", True))
        media = [name for name in towers if self._part_for(name)]
        if self.transcribes or (media and not self._chat.has_template and not self._takes_text):
            return tuple(media)
        return "text", *media

    @property
    def transcribes(self) -> bool:
        """Whether the model is an encoder-decoder that takes one sound and no text, like
        Whisper."""
        return self.is_encoder_decoder and self._part_for("audio") is not None

    @property
    def audio_rate(self) -> int | None:
        """The sampling rate in Hz that the model's audio must have, or None if it takes no
        audio."""
        extractor = self._part_for("audio")
        return getattr(getattr(extractor, "feature_extractor", extractor), "sampling_rate", None)

    @property
    def resizer(self) -> str:
        """The library with which `encode` scales images: `torchvision`, or else `other`."""
        names = {kind.__name__ for kind in type(self._part_for("image")).__mro__}
        return (
            "torchvision" if names & {"TorchvisionBackend", "BaseImageProcessorFast"} else "other"
        )

    @functools.cached_property
    def end_ids(self) -> tuple[int, ...]:
        """The ids of the tokens that end an answer.

        They come from the generation config, or else the model's config, or else the tokenizer.
        If none of those names an end token, there are no ids.
        """
        ends = None
        with contextlib.suppress(OSError):
            if not is_gguf_file(self._setup.model):
                ends = transformers.GenerationConfig.from_pretrained(
                    self._setup.model, revision=self._setup.revision
                ).eos_token_id
        if ends is None:
            ends = getattr(self.text_config, "eos_token_id", None)
        if ends is None:
            ends = self.tokenizer.eos_token_id
        if ends is None:
            return ()
        return tuple(ends) if isinstance(ends, list) else (ends,)

    @functools.cached_property
    def placeholder_ids(self) -> dict[str, int]:
        """The id of the token that holds the place of media in a prompt, by modality."""
        found = {}
        for modality in _PROCESSOR_PARTS:
            names = f"{modality}_token_index", f"{modality}_token_id"
            owners = [self.config, self.processor] if self._part_for(modality) else [self.config]
            tokens = (getattr(owner, name, None) for owner in owners for name in names)
            if (token := next((t for t in tokens if isinstance(t, int)), None)) is not None:
                found[modality] = token
        return found

    @property
    def rope_scaling(self) -> RopeScaling | None:
        """How the model's RoPE frequencies depend on the sequence's length, or None if they do
        not."""
        return rope_scaling_of(self.text_config)

    @property
    def context_length(self) -> int | None:
        """The most tokens that a prompt and its answer may have, or None if the config does not
        say."""
        if self.rope_scaling:
            return self.rope_scaling.longest
        names = ("max_target_positions", "max_position_embeddings")
        return next(filter(None, (getattr(self.text_config, name, None) for name in names)), None)

    @property
    def active_experts(self) -> int | None:
        """The number of experts that each token is routed to, in a mixture of experts.

        None if the config gives no such number, or if the number differs between layers.
        """
        found = (getattr(self.text_config, name, None) for name in _ACTIVE_EXPERTS)
        count = next(filter(None, found), None)
        # Hunyuan's config has a list, with a count for each layer.
        first, *others = set(count) if isinstance(count, list) else [count]
        return first if isinstance(first, int) and not others else None

    @property
    def dated_template(self) -> str:
        """The chat template's source if the template reads today's date, or else an empty
        string."""
        return self._chat.dated_template

    @property
    def chat_template(self) -> str:
        """The chat template's Jinja source, or an empty string if the model has no template.

        If the model has several templates, their sources are joined.
        """
        return self._chat.source

    def text(self, query: Query) -> str:
        """Return the query's prompt as a string, with the media's placeholders not yet expanded.

        The string ends with `query.answer_start`, unless it is the text for an encoder. A
        transcription model's prompt is only the start of its decoder's text, and has no
        placeholder. A sound that is a video's own track has no placeholder either.

        Raise `Refusal` if the model does not take the query's modalities or messages.
        """
        for modality in [str(item.modality) for item in query.media] or ["text"]:
            if modality not in self.modalities:
                raise Refusal(f"the model takes no {modality}")
        if self.transcribes and query.template is None:
            start = self.profile.decoder_prompt or self.tokenizer.decode(self._decoder_start)
            return (
                start.format(**processor_options.language_and_task(query, self.tokenizer))
                + query.answer_start
            )
        if self.is_encoder_decoder and not self.transcribes:
            return self._chat.text(query)
        if processor_options.has_sound_in_video(query):
            query = replace(
                query, messages=tuple(_without_audio_parts(m, query) for m in query.messages)
            )
        return self._chat.text(query) + query.answer_start

    def adds_special_tokens(self, text: str) -> bool:
        """Return whether this prompt text should be tokenised with `add_special_tokens=True`.

        A prompt that already begins with the start token must not get a second one, and a
        transcription model's prompt is complete as it is.
        """
        start = self.tokenizer.bos_token
        return not self.transcribes and not (start and text.startswith(start))

    def texts(self, queries: Sequence[Query]) -> tuple[list[str], bool]:
        """Return a batch's prompt texts, and the `add_special_tokens` value that suits them all.

        If only some prompts need the special tokens, the tokens are written into those prompts'
        text, and the value is False.
        """
        texts = [self.text(query) for query in queries]
        if all(map(self.adds_special_tokens, texts)):
            return texts, True
        start = self.tokenizer.decode(self.tokenizer.encode(""))
        return [start + text if self.adds_special_tokens(text) else text for text in texts], False

    def token_ids(self, text: str) -> list[int]:
        """Tokenise a prompt text. Unlike `encode`, this does not expand the media placeholders."""
        return list(self.tokenizer.encode(text, add_special_tokens=self.adds_special_tokens(text)))

    def options(self, query: Query) -> dict[str, Any]:
        """Return the keyword arguments that the processor should get for this query.

        These are the query's `processor_options`, and for a family whose processor would scale
        every image up to many tiles, a default `size` of `query.tiles` tiles a side. Raise
        `UnfitError` if the query's own `size` asks for too long a `shortest_edge` or
        `longest_edge`.
        """
        options = copy.deepcopy(query.processor_options)
        processor_options.refuse_long_edges(options, self._part_for("image"))
        if self.profile.tile_edge and query.media_of("image"):
            options.setdefault("size", {"longest_edge": self.profile.tile_edge * query.tiles})
        return options

    def encode(
        self, queries: Sequence[Query], tensors: str = "pt", *, pillow_resizer: bool = False
    ) -> dict[str, Any]:
        """Return the model's inputs for a batch of queries, such as `input_ids` and `pixel_values`.

        `tensors` is `pt` for torch tensors, or `np` for NumPy arrays. With `pillow_resizer`, images
        are scaled by Pillow even if the processor would use torchvision.

        Prompts are padded on the left. An encoder-decoder model's are padded on the right, and the
        start of its answer is in `decoder_input_ids`. Unless that model transcribes, every row gets
        the first query's `answer_start`. Audio must be mono, at `audio_rate`. The whole batch gets
        the processor options of the first query that has media.
        """
        texts, specials = self.texts(queries)
        if self.transcribes:
            return self._for_transcribing(queries, texts, tensors)
        # An encoder counts its positions from the left.
        self.tokenizer.padding_side = "right" if self.is_encoder_decoder else "left"
        if not self.tokenizer.pad_token:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        processor = self._pillow_processor if pillow_resizer else self.processor
        options = self._media_arguments(queries)
        if not any(query.media for query in queries) and not self._takes_text:
            processor, options = self.tokenizer, {}
        # With no template, a processor may write the start token itself.
        if self._chat.has_template or not specials:
            options["add_special_tokens"] = specials
        inputs = dict(
            processor(text=texts, padding=len(texts) > 1, return_tensors=tensors, **options)
        )
        inputs.pop("labels", None)
        if options.get("load_audio_from_video"):
            inputs[processor_options.SOUND_IN_VIDEO] = True
        if self.is_encoder_decoder:
            said = self.tokenizer.encode(queries[0].answer_start, add_special_tokens=False)
            starts = {"decoder_input_ids": [[*self._decoder_start, *said]] * len(queries)}
            inputs.update(transformers.BatchEncoding(starts, tensor_type=tensors))
        return inputs

    def _for_transcribing(
        self, queries: Sequence[Query], texts: list[str], tensors: str
    ) -> dict[str, Any]:
        if any(len(query.media) != 1 for query in queries):
            raise Refusal("the model takes exactly one audio clip a request")
        sounds = [query.media[0].data[0] for query in queries]
        features = self._part_for("audio")(
            sounds, sampling_rate=self.audio_rate, return_tensors=tensors
        )
        prompts = self.tokenizer(texts, add_special_tokens=False, return_tensors=tensors)
        return {**features, "decoder_input_ids": prompts["input_ids"]}

    def _media_arguments(self, queries: Sequence[Query]) -> dict[str, Any]:
        first = next((query for query in queries if query.media), queries[0])
        options = self.options(first)
        if sounds := [item.data[0] for query in queries for item in query.media_of("audio")]:
            options.update(audio=sounds, sampling_rate=self.audio_rate)
        if any(query.media_of("image") for query in queries):
            images = [[as_image(m) for m in query.media_of("image")] for query in queries]
            is_flat = self.profile.flat_images
            options["images"] = [each for some in images for each in some] if is_flat else images
        if clips := [item for query in queries for item in query.media_of("video")]:
            options["videos"] = [[m.data for m in query.media_of("video")] for query in queries]
            if hasattr(transformers, "video_utils"):
                metadata = [
                    transformers.video_utils.VideoMetadata(**video_metadata(m)) for m in clips
                ]
                options.update(video_metadata=metadata, do_sample_frames=False)
        options.pop(processor_options.SOUND_IN_VIDEO, None)
        if processor_options.has_sound_in_video(first):
            pairs = list(range(len(clips)))
            options.update(load_audio_from_video=True, audio_from_video_indices=pairs)
        return options

    @property
    def _decoder_start(self) -> list[int]:
        owners, names = (self.config, self.text_config), ("decoder_start_token_id", "bos_token_id")
        tokens = (getattr(owner, name, None) for name in names for owner in owners)
        return [token for token in tokens if token is not None][:1]

    @functools.cached_property
    def _takes_text(self) -> bool:
        """Whether the processor accepts text without any media."""
        try:
            return "input_ids" in self.processor(text=["Hi"])
        except Exception:
            return False

    def _placeholder(self, modality: str) -> str:
        """Return the token that stands for media of this modality in the processor's input text.

        Return an empty string if the processor has no such token, or inserts the token by itself.
        """
        if modality == "image" and not self._chat.has_template:
            with contextlib.suppress(Exception):
                inputs = self.processor(text=["Hi"], images=[Image.new("RGB", (64, 64))])
                token = self.placeholder_ids.get(modality)
                if token is None or token in np.asarray(inputs["input_ids"]):
                    return ""
        return str(getattr(self.processor, f"{modality}_token", None) or "")

    @functools.cached_property
    def _pillow_processor(self) -> Any:
        processor = copy.copy(self.processor)
        if self.resizer == "torchvision":
            pillows = load_part(transformers.AutoImageProcessor, self._setup, backend="pil")
            processor.image_processor = pillows
        return processor

    def _part_for(self, modality: str) -> Any:
        """Return the processor's component for this modality, or None if there is no such
        component."""
        parts = (getattr(self.processor, name, None) for name in _PROCESSOR_PARTS[modality])
        return next((part for part in parts if part is not None), None)


def as_image(item: Media) -> Image.Image:
    # From a bare array, a processor would take a height of 1 or 3 for the channels.
    return Image.fromarray(item.data)


def video_metadata(clip: Media) -> dict[str, Any]:
    """Return a video's frame count, rate, duration and sampled frames, under the names that
    transformers' `VideoMetadata` uses."""
    return {
        "total_num_frames": clip.total_frames,
        "fps": clip.rate,
        "duration": clip.total_frames / clip.rate,
        "frames_indices": list(clip.frame_indices),
    }


def _without_audio_parts(message: Message, query: Query) -> Message:
    """Return the message without its audio parts.

    A video's sound track needs no placeholder, since the processor puts it at the video's place.
    """
    parts = (p for p in message.parts if isinstance(p, str) or query.media[p].modality != "audio")
    return replace(message, parts=tuple(parts))


def cut_layers(config: Any, layers: int) -> None:
    """Change a language model's config in place, so that it has only its first `layers` layers.

    Raise `SetupError` if the model has fewer layers than that.
    """
    if layers > config.num_hidden_layers:
        raise SetupError(f"--layers: the model has only {config.num_hidden_layers}. Ask for fewer.")
    config.num_hidden_layers = layers
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:layers]
