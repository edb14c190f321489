"""Turns a query into a model's inputs, with its own chat template and processor."""

import contextlib
import copy
import functools
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import transformers
from PIL import Image

from mm_conformance.families.profiles import profile_of
from mm_conformance.protocol.engine import Refusal, Setup, SetupError
from mm_conformance.protocol.query import Media, Message, Query

_CLOCK = "strftime_now"
_PROCESSOR_PARTS = {
    "image": "image_processor",
    "video": "video_processor",
    "audio": "feature_extractor",
}


class Prompter:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.config = _load(transformers.AutoConfig, setup)
        self.processor = _load(transformers.AutoProcessor, setup)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.profile = profile_of(self.config.model_type)
        self.text_config = getattr(self.config, "text_config", None) or self.config
        self.is_encoder_decoder = bool(getattr(self.config, "is_encoder_decoder", False))
        if setup.layers:
            _cut_layers(self.text_config, setup.layers)

    @functools.cached_property
    def modalities(self) -> tuple[str, ...]:
        media = [name for name, part in _PROCESSOR_PARTS.items() if self._part(part)]
        if self._part("audio_processor") and "audio" not in media:
            media.append("audio")
        return tuple(media if self.is_encoder_decoder else ["text", *media])

    @property
    def audio_rate(self) -> int | None:
        extractor = self._part("feature_extractor") or self._part("audio_processor")
        return getattr(getattr(extractor, "feature_extractor", extractor), "sampling_rate", None)

    @property
    def resizer(self) -> str:
        names = {kind.__name__ for kind in type(self._part("image_processor")).__mro__}
        return (
            "torchvision" if names & {"TorchvisionBackend", "BaseImageProcessorFast"} else "other"
        )

    @functools.cached_property
    def end_ids(self) -> tuple[int, ...]:
        ends = None
        with contextlib.suppress(OSError):
            ends = transformers.GenerationConfig.from_pretrained(
                self._setup.model, revision=self._setup.revision
            ).eos_token_id
        if ends is None:
            ends = getattr(self.text_config, "eos_token_id", None)
        if ends is None:
            ends = self.tokenizer.eos_token_id
        return tuple(ends) if isinstance(ends, list) else (ends,)

    @functools.cached_property
    def placeholder_ids(self) -> dict[str, int]:
        found = {}
        for modality in _PROCESSOR_PARTS:
            for name in (f"{modality}_token_id", f"{modality}_token_index"):
                if (token := getattr(self.config, name, None)) is not None:
                    found[modality] = token
        return found

    @property
    def context_length(self) -> int | None:
        names = ("max_target_positions", "max_position_embeddings")
        return next(filter(None, (getattr(self.text_config, name, None) for name in names)), None)

    @functools.cached_property
    def dated_template(self) -> str:
        """The chat template if it reads the clock, or else nothing."""
        template = getattr(self._template_owner, "chat_template", "")
        source = template.get("default", "") if isinstance(template, dict) else str(template)
        return source if _CLOCK in source else ""

    def text(self, query: Query) -> str:
        """The prompt, with one placeholder for each piece of media."""
        for modality in [str(item.modality) for item in query.media] or ["text"]:
            if modality not in self.modalities:
                raise Refusal(f"the model takes no {modality}")
        if self.profile.decoder_prompt and query.template is None:
            return self.profile.decoder_prompt + query.answer_start
        if query.template is not None:
            return self._fill(query.template, query) + query.answer_start
        return self._chat(query.messages, query.media, query.date) + query.answer_start

    def adds_special_tokens(self, text: str) -> bool:
        """A template that writes the start token must not get a second one."""
        start = self.tokenizer.bos_token
        return not self.is_encoder_decoder and not (start and text.startswith(start))

    def texts(self, queries: Sequence[Query]) -> tuple[list[str], bool]:
        """A batch's prompts, and whether the tokenizer adds its special tokens to them all."""
        texts = [self.text(query) for query in queries]
        if all(map(self.adds_special_tokens, texts)):
            return texts, True
        start = self.tokenizer.decode(self.tokenizer.encode(""))
        return [start * self.adds_special_tokens(text) + text for text in texts], False

    def token_ids(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=self.adds_special_tokens(text)))

    def options(self, query: Query) -> dict[str, Any]:
        options = copy.deepcopy(query.processor_options)
        if self.profile.tile_edge and query.media_of("image"):
            options.setdefault("size", {"longest_edge": self.profile.tile_edge * query.tiles})
        return options

    def encode(
        self, queries: Sequence[Query], tensors: str = "pt", *, pillow_resizer: bool = False
    ) -> dict[str, Any]:
        """One batch, padded on the left. Sound must be mono, at `audio_rate`."""
        texts, specials = self.texts(queries)
        options = self.options(next((q for q in queries if q.media), queries[0]))
        sounds = [item.data[0] for query in queries for item in query.media_of("audio")]
        if self.is_encoder_decoder:
            if any(len(query.media) != 1 for query in queries):
                raise Refusal("the model takes exactly one sound a request")
            extractor = self.processor.feature_extractor
            features = extractor(sounds, sampling_rate=self.audio_rate, return_tensors=tensors)
            prompts = self.tokenizer(texts, add_special_tokens=False, return_tensors=tensors)
            return {**features, "decoder_input_ids": prompts["input_ids"]}

        if sounds:
            options.update(audio=sounds, sampling_rate=self.audio_rate)
        if any(query.media_of("image") for query in queries):
            options["images"] = [[as_image(m) for m in q.media_of("image")] for q in queries]
        if clips := [item for query in queries for item in query.media_of("video")]:
            options["videos"] = [[m.data for m in query.media_of("video")] for query in queries]
            if hasattr(transformers, "video_utils"):
                metadata = [transformers.video_utils.VideoMetadata(**timing(m)) for m in clips]
                options.update(video_metadata=metadata, do_sample_frames=False)
        self.tokenizer.padding_side = "left"
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        processor = self._pillow_processor if pillow_resizer else self.processor
        if transformers.__version__.startswith("4.") and not any(q.media for q in queries):
            processor = self.tokenizer  # Some of its processors raise when there is no image.
            options = {}
        return dict(
            processor(
                text=texts,
                padding=len(texts) > 1,
                add_special_tokens=specials,
                return_tensors=tensors,
                **options,
            )
        )

    @functools.cached_property
    def _pillow_processor(self) -> Any:
        processor = copy.copy(self.processor)
        if self.resizer == "torchvision":
            processor.image_processor = _load(
                transformers.AutoImageProcessor, self._setup, backend="pil"
            )
        return processor

    def _part(self, name: str) -> Any:
        return getattr(self.processor, name, None)

    @property
    def _template_owner(self) -> Any:
        owners = (self.processor, self.tokenizer)
        return next((each for each in owners if getattr(each, "chat_template", None)), None)

    def _chat(
        self, messages: Sequence[Message], media: Sequence[Media], date: str | None = None
    ) -> str:
        if (owner := self._template_owner) is None:
            raise Refusal("the model has no chat template. Give the case a `prompt_template`")

        def content(message: Message) -> Any:
            if self.processor is self.tokenizer:
                return "".join(map(str, message.parts))
            return [
                {"type": "text", "text": part} if isinstance(part, str) else _slot(media[part])
                for part in message.parts
            ]

        turns = [{"role": message.role, "content": content(message)} for message in messages]
        import jinja2  # A model without a template does not need it.

        is_dated = date and self.dated_template
        clock = {"chat_template": _with_clock(self.dated_template, str(date))} if is_dated else {}
        try:
            return str(
                owner.apply_chat_template(
                    turns, tokenize=False, add_generation_prompt=True, **clock
                )
            )
        except jinja2.TemplateError as error:
            raise Refusal(
                f"the model's chat template refuses these messages ({error}). "
                "Change them, or give the case a `prompt_template`"
            ) from error

    def _fill(self, template: str, query: Query) -> str:
        values = {
            "{prompt}": "".join(p for m in query.messages for p in m.parts if isinstance(p, str)),
            "{media}": "".join(self._placeholder(item) for item in query.media)
            if "{media}" in template
            else "",
        }
        return re.sub(r"\{prompt\}|\{media\}", lambda match: values[match[0]], template)

    def _placeholder(self, item: Media) -> str:
        """What the chat template writes for media, with any markers around it."""
        with contextlib.suppress(Refusal):
            text = self._chat([Message("user", ("\0", 0, "\0"))], [item])
            if text.count("\0") == 2 and (between := text.split("\0")[1].strip()):
                return between
        return str(self._part(f"{item.modality}_token") or "")


def as_image(item: Media) -> Image.Image:
    # From a bare array, a processor would take a height of 1 or 3 for the channels.
    return Image.fromarray(item.data)


def timing(clip: Media) -> dict[str, Any]:
    return {
        "total_num_frames": clip.total_frames,
        "fps": clip.rate,
        "duration": clip.total_frames / clip.rate,
        "frames_indices": list(clip.frame_indices),
    }


def _with_clock(template: str, date: str) -> str:
    """The template with a clock of its own, since transformers passes no function into one."""
    moment = datetime.fromisoformat(date)
    directives = sorted(set(re.findall(r"%-?[A-Za-z]", template)))
    filled = "".join(f"|replace({d!r}, {moment.strftime(d)!r})" for d in directives)
    return f"{{% macro {_CLOCK}(format) %}}{{{{ format{filled} }}}}{{% endmacro %}}\n{template}"


def _slot(item: Media) -> dict[str, str]:
    # Qwen2-Audio's template looks for the key, and the others for the type.
    return {"type": item.modality, item.modality: ""}


def _cut_layers(config: Any, layers: int) -> None:
    if layers > config.num_hidden_layers:
        raise SetupError(f"--layers: the model has only {config.num_hidden_layers}. Ask for fewer.")
    config.num_hidden_layers = layers
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:layers]


def _load(kind: Any, setup: Setup, **more: Any) -> Any:
    try:
        return kind.from_pretrained(setup.model, **setup.hub_options, **more)
    except (OSError, ValueError) as error:
        remedy = (
            "If you trust its code, pass --trust-remote-code."
            if "trust_remote_code" in str(error)
            else "Check the model's name or folder."
        )
        problem = str(error).strip().splitlines()[0]
        raise SetupError(f"{setup.model} cannot be loaded: {problem} {remedy}") from error
