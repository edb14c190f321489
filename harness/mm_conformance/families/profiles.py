"""Reads `profiles.json`, which holds what a model family needs beyond its checkpoint's files."""

import importlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class FamilyProfile:
    """The special handling that one model family needs. Most families need only the defaults."""

    tile_edge: int | None = None
    """The edge of an image tile in pixels, for a processor that would scale every image up to many
    tiles. The harness then limits the image to `Query.tiles` tiles a side, unless the case sets the
    processor's `size`. None sets no limit."""
    separate_tiles: bool = False
    """Whether the vision encoder handles each tile of an image independently of the other tiles."""
    plain_positions: bool = False
    """Whether positions simply count tokens and attention is causal. If so, a prompt can be split
    at any token and computed in parts."""
    decoder_prompt: str | None = None
    """The text with which a transcription model's decoder starts, in place of a chat template.
    `{language}` and `{task}` are filled in. With None, the decoder gets only its start token."""
    override: str | None = None
    """The name of a module in this package that has special code for the family, or None.

    The module's `processor(setup, config)` returns a replacement for the model's processor. Its
    optional `adapt(model, processor)` changes the loaded model.
    """
    prompt_as_ids: bool = False
    """Whether vLLM must be sent the prompt as token ids, because the family's tokenizer does not
    recognise special tokens in text."""
    plain_generate: bool = False
    """Whether to decode with transformers' generic `generate`, because the model's own version of
    that method hides the logits."""
    flat_images: bool = False
    """Whether the processor needs a batch's images as one flat list, and not a list per request."""
    unmasked_sound: bool = False
    """Whether padding changes the audio encoder's output. If so, only sounds of equal length may
    share a batch."""

    def override_module(self) -> Any:
        """Import and return the module that `override` names, or None if the family has none."""
        return self.override and importlib.import_module(f"{__package__}.{self.override}")


def profile_of(model_type: str) -> FamilyProfile:
    profiles = json.loads(Path(__file__).with_suffix(".json").read_text("utf-8"))
    return FamilyProfile(**profiles.get(model_type, {}))
