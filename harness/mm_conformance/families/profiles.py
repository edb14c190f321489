"""What a model family needs beyond its own files, by `model_type`."""

import importlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Profile:
    tile_edge: int | None = None
    """The processor scales every image up to many tiles of this size, unless it is limited."""
    separate_tiles: bool = False
    """The encoder sees one tile at a time."""
    plain_positions: bool = False
    """Positions count tokens, and attention is causal, so a prompt can be cut anywhere."""
    decoder_prompt: str | None = None
    """Takes the place of a chat template. `{language}` and `{task}` are filled in."""
    override: str | None = None
    """A module of this package. Its `processor(setup, config)` takes the place of the model's own,
    and its `adapt(model, processor)`, if it has that, changes the loaded model."""
    prompt_as_ids: bool = False
    """Its tokenizer reads no special token from text, so engines get the prompt's ids."""
    plain_generate: bool = False
    """Its own `generate` hides the logits, and that of any model will do."""
    flat_images: bool = False
    """Its processor refuses a list of images for each request."""
    unmasked_sound: bool = False
    """Its encoder hears the padding of a batch, so only sounds of one length go together."""

    def overrides(self) -> Any:
        return self.override and importlib.import_module(f"{__package__}.{self.override}")


def profile_of(model_type: str) -> Profile:
    profiles = json.loads(Path(__file__).with_suffix(".json").read_text("utf-8"))
    return Profile(**profiles.get(model_type, {}))
