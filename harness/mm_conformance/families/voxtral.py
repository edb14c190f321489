"""Supports Voxtral, whose prompts only Mistral's own tokenizer can write."""

import base64
import io
import re
import wave
from typing import Any

import numpy as np
import torch
import transformers

from mm_conformance.families.files import load_part
from mm_conformance.protocol.engine import Refusal, Setup, SetupError


def processor(setup: Setup, _: Any) -> "VoxtralProcessor":
    own = load_part(transformers.AutoProcessor, setup)
    if type(own.tokenizer).__name__ != "MistralCommonBackend":
        raise SetupError(
            f"{setup.model} needs its tekken.json, and Mistral's library to read it. "
            "Run `pip install 'mistral-common[audio]'` for the reference's interpreter."
        )
    return VoxtralProcessor(own)


class VoxtralProcessor:
    """Wraps Voxtral's processor, so that it takes text with audio placeholders as others do."""

    chat_template = "in the tokenizer"

    def __init__(self, own: Any) -> None:
        self._wrapped = own
        self.tokenizer = own.tokenizer
        self.feature_extractor = own.feature_extractor
        self.audio_token, self.audio_token_id = own.audio_token, own.audio_token_id
        self._specials = dict(
            zip(own.tokenizer.all_special_tokens, own.tokenizer.all_special_ids, strict=True)
        )

    def apply_chat_template(self, turns: list[dict[str, Any]], **more: Any) -> str:
        ending = {"continue_final_message": True} if more.get("continue_final_message") else {}

        def filled(part: dict[str, str]) -> dict[str, str]:
            return self._audio_part(np.zeros(1600)) if part["type"] == "audio" else part

        whole = [{**turn, "content": list(map(filled, turn["content"]))} for turn in turns]
        for turn in whole:
            if turn["role"] != "user":
                turn["content"] = "".join(part.get("text", "") for part in turn["content"])
        try:
            text = self.tokenizer.apply_chat_template(whole, tokenize=False, **ending)
        except Exception as error:
            raise Refusal(f"the model's tokenizer refuses these messages ({error})") from error
        return re.sub(f"(?:{re.escape(self.audio_token)})+", self.audio_token, text)

    def __call__(self, text: list[str], audio: Any = (), **options: Any) -> Any:
        heard = [
            self._wrapped.apply_chat_template(
                [{"role": "user", "content": [self._audio_part(samples)]}]
            )
            for samples in audio
        ]
        if sum(each.count(self.audio_token) for each in text) != len(heard):
            raise Refusal(f"the prompt needs one {self.audio_token} for each audio clip")
        lengths = (int((each["input_ids"] == self.audio_token_id).sum()) for each in heard)

        def ids_of(piece: str) -> list[int]:
            if piece not in self._specials:
                return list(self.tokenizer.encode(piece, add_special_tokens=False))
            return [self._specials[piece]] * (next(lengths) if piece == self.audio_token else 1)

        pieces = (re.split(r"(</?s>|\[/?[A-Z_]+\])", each) for each in text)
        rows = [[token for piece in each for token in ids_of(piece)] for each in pieces]
        inputs = self.tokenizer.pad(
            {"input_ids": rows}, return_tensors=options.get("return_tensors")
        )
        features = (
            {"input_features": torch.cat([h["input_features"] for h in heard])} if heard else {}
        )
        return {**inputs, **features}

    def _audio_part(self, samples: Any) -> dict[str, str]:
        """Return the samples as a message part that holds a WAV file, since Mistral's tokenizer
        takes audio only as files."""
        file = io.BytesIO()
        with wave.open(file, "wb") as writer:
            writer.setparams((1, 4, self.feature_extractor.sampling_rate, 0, "NONE", ""))
            whole = np.clip(np.asarray(samples, np.float64) * 2**31, -(2**31), 2**31 - 1)
            writer.writeframes(whole.astype("<i4").tobytes())
        return {"type": "audio", "base64": base64.b64encode(file.getvalue()).decode()}
