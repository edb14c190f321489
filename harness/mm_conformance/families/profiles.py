"""What a model family needs beyond its own files, by `model_type`."""

import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Profile:
    tile_edge: int | None = None
    """The processor scales every image up to many tiles of this size, unless it is limited."""
    separate_tiles: bool = False
    """The encoder sees one tile at a time."""
    plain_positions: bool = False
    """Positions count tokens, and attention is causal, so a prompt can be cut anywhere."""
    decoder_prompt: str | None = None
    """Takes the place of a chat template."""


def profile_of(model_type: str) -> Profile:
    profiles = json.loads(Path(__file__).with_suffix(".json").read_text("utf-8"))
    return Profile(**profiles.get(model_type, {}))
