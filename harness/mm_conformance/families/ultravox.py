"""Supports Ultravox, whose remote-code processor takes only one request at a time."""

from typing import Any

import torch
import transformers
from torch.nn import functional

from mm_conformance.families.files import load_part
from mm_conformance.protocol.engine import Setup


def processor(setup: Setup, config: Any) -> "UltravoxProcessor":
    return UltravoxProcessor(
        load_part(transformers.AutoProcessor, setup), config.text_config.vocab_size
    )


class UltravoxProcessor:
    """Wraps Ultravox's processor, so that it takes a batch and gives audio its own token id."""

    def __init__(self, own: Any, vocabulary_size: int) -> None:
        self._wrapped = own
        self.tokenizer = own.tokenizer
        self.audio_processor = own.audio_processor
        self.audio_token = own.audio_placeholder
        # Ultravox fills the audio's positions with the end token, which would hide a wrong end
        # token in a prompt. So the vocabulary's last id is used instead.
        self.audio_token_id = vocabulary_size - 1

    def __call__(
        self, text: list[str], audio: Any = (), sampling_rate: int | None = None, **options: Any
    ) -> Any:
        sounds, rows, heard = iter(audio), [], []
        for each in text:
            own = [next(sounds) for _ in range(each.count(self.audio_token))]
            heard.append(inputs := self._wrapped(each, audio=own, sampling_rate=sampling_rate))
            rows.append(ids := inputs["input_ids"][0])
            spans = inputs.get("audio_token_start_idx", ()), inputs.get("audio_token_len", ())
            for start, length in zip(*spans, strict=True):
                ids[start : start + length] = self.audio_token_id
        padded = self.tokenizer.pad(
            {"input_ids": [row.tolist() for row in rows]}, return_tensors="pt"
        )
        if not audio:
            return padded
        frames = max(each["audio_values"].shape[2] for each in heard)
        for each, row in zip(heard, rows, strict=True):
            each["audio_token_start_idx"] += padded["input_ids"].shape[1] - len(row)
            values = each["audio_values"]
            each["audio_values"] = functional.pad(values, (0, frames - values.shape[2]))
        names = (name for name in heard[0] if name.startswith("audio_"))
        return {**padded, **{name: torch.cat([each[name] for each in heard]) for name in names}}
