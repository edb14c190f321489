"""Defines the models and the cases that `calibrate` runs."""

import json
from collections.abc import Sequence
from pathlib import Path

from mm_conformance.cases.discovery import bundled_root
from mm_conformance.settings.config import DEFAULT_MODEL

MODELS = {DEFAULT_MODEL: "image", "openai/whisper-tiny": "audio"}
"""The small models that are calibrated by default, each with the modality that it is tested on."""
TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""The model that is calibrated for an engine that takes neither images nor audio."""
BATCH = "batch"
"""The id of the case that sends the requests of all other calibration cases together."""

# Each modality has four files, since the test for a common bias needs four different requests.
_ASSETS = {
    "image": ("astronaut.jpg", "coffee.jpg", "chelsea.jpg", "rocket.jpg"),
    "audio": ("harbour-16k.flac", "weather-16k.wav", "train-22k.wav", "phone-8k.wav"),
}
_PROMPTS = {"image": "Describe this picture in detail.", "audio": "Transcribe this."}
_TOPICS = ("the tides", "a steam engine", "long division", "a volcano")
_TOKENS = 24


def modality_among(modalities: Sequence[str]) -> str:
    """Choose from `modalities` the one to calibrate on: `image`, else `audio`, else `text`."""
    return next((name for name in _ASSETS if name in modalities), "text")


def write_cases(folder: Path, modality: str) -> None:
    """Write four cases of one request each, and a fifth case that sends all four together."""
    requests = [
        {"prompt": _PROMPTS[modality], "asset": str(bundled_root() / "assets" / name)}
        for name in _ASSETS.get(modality, ())
    ] or [{"prompt": f"Explain {topic}."} for topic in _TOPICS]
    alone = [{**request, "max_tokens": _TOKENS} for request in requests]
    cases = {f"alone-{n}": case for n, case in enumerate(alone, 1)} | {BATCH: {"requests": alone}}
    folder.mkdir(parents=True, exist_ok=True)
    for name, case in cases.items():
        (folder / f"{name}.json").write_text(json.dumps(case), "utf-8")
