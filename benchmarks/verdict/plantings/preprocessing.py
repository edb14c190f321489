"""Mistakes in turning a request's media and text into the model's inputs."""

import itertools
import re
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.verdict.engine import PlantedEngine, wrap
from mm_conformance.engines import Media


def not_antialiased(engine: PlantedEngine) -> None:
    """Pictures are resized as by torch's `interpolate`: bicubic, and with no antialiasing."""

    def resize(original: Any, image: Any, size: Any, **_: Any) -> Any:
        return original(image, size, resample=Image.Resampling.BICUBIC, antialias=False)

    wrap(engine.prompter.processor.image_processor, "resize", resize)


def frames_normalised_twice(engine: PlantedEngine) -> None:
    """A clip's frames are normalised by its loader, and again by the code for pictures."""
    processor = engine.prompter.processor.video_processor

    def prepare(original: Any, *args: Any, **kwargs: Any) -> Any:
        frames = original(*args, **kwargs)
        return processor.normalize(frames, processor.image_mean, processor.image_std)

    wrap(processor, "rescale_and_normalize", prepare)


def spectrogram_padded(engine: PlantedEngine) -> None:
    """The spectrogram is padded to 30 seconds with zeros. It is the sound that should be."""
    hop = engine.prompter.processor.feature_extractor.hop_length

    def encode(original: Any, queries: Any, **kwargs: Any) -> Any:
        inputs = original(queries, **kwargs)
        for features, query in zip(inputs["input_features"], queries, strict=True):
            features[:, query.media[0].data.shape[1] // hop :] = 0
        return inputs

    wrap(engine.prompter, "encode", encode)


def sound_buffer_not_cleared(engine: PlantedEngine) -> None:
    """Each sound is copied over the last in one buffer, so a longer one's end stays behind it."""
    buffer = np.zeros((1, 0), np.float32)

    def copied(item: Media) -> Media:
        nonlocal buffer
        buffer = np.hstack([item.data, buffer[:, item.data.shape[1] :]])
        return replace(item, data=buffer)

    engine.change_media(copied)


def task_is_translation(engine: PlantedEngine) -> None:
    """Whisper's task token is taken from a table that is off by one, so it asks to translate."""
    tokenizer = engine.prompter.tokenizer
    right, wrong = tokenizer.convert_tokens_to_ids(["<|transcribe|>", "<|translate|>"])

    def encode(original: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = original(*args, **kwargs)
        for name in inputs.keys() & {"input_ids", "decoder_input_ids"}:
            inputs[name] = inputs[name].masked_fill(inputs[name] == right, wrong)
        return inputs

    wrap(engine.prompter, "encode", encode)


def longest_match(engine: PlantedEngine) -> None:
    """Each word is cut into the longest tokens that fit, and BPE's order of merges is ignored."""
    tokenizer = engine.prompter.tokenizer
    vocabulary, splitter = tokenizer.get_vocab(), tokenizer.backend_tokenizer.pre_tokenizer

    def cut(word: str) -> list[int]:
        end = next((n for n in range(len(word), 0, -1) if word[:n] in vocabulary), 0)
        return [vocabulary[word[:end]], *cut(word[end:])] if end else []

    def again(ids: list[int]) -> list[int]:
        result: list[int] = []
        for is_added, run in itertools.groupby(ids, tokenizer.added_tokens_decoder.__contains__):
            if is_added:
                result += run
            else:
                words = splitter.pre_tokenize_str(tokenizer.decode(list(run)))
                result += (token for word, _ in words for token in cut(word))
        return result

    def encode(original: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = original(*args, **kwargs)
        pairs = zip(inputs["input_ids"], inputs["attention_mask"], strict=True)
        rows = [again(ids[mask.bool()].tolist()) for ids, mask in pairs]
        return inputs | dict(tokenizer.pad({"input_ids": rows}, return_tensors="pt"))

    wrap(engine.prompter, "encode", encode)


def clip_as_pictures(engine: PlantedEngine) -> None:
    """A clip's frames stand in the prompt as bare pictures, with no introduction or timestamps."""
    processor = engine.prompter.processor
    edge = re.escape(processor.fake_image_token)

    def expand(original: Any, *args: Any, **kwargs: Any) -> str:
        return "".join(re.findall(f"{edge}.*?{edge}", original(*args, **kwargs)))

    wrap(processor, "replace_video_token", expand)
