"""Cases for any family, and short views of their results."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

from mm_conformance import Config, load_cases
from mm_conformance.run.record.queries import raw_queries
from testbed.components import ROOT


def asset(name, **settings):
    return {"path": str(ROOT / "cases/assets" / name), **settings}


_ASSETS = {
    "text": ([], []),
    "image": (asset("coffee.jpg"), asset("rocket.jpg")),
    "video": (asset("ball.mp4", num_frames=4), asset("pan.mp4", num_frames=4)),
    "audio": (asset("weather-16k.wav"), asset("harbour-16k.flac")),
}


def cases_for(*modalities):
    """For each, a request alone and two in a batch."""
    cases = {}
    for modality in modalities:
        prompts = "Describe it.", "Say at some length what this is about, and why."
        requests = [
            {"prompt": prompt, **({"asset": each} if each else {})}
            for prompt, each in zip(prompts, _ASSETS[modality], strict=True)
        ]
        limits = {"max_tokens": 12, "ignore_eos": True}
        cases[modality] = requests[0] | limits
        cases[f"{modality}-batch"] = {"requests": requests} | limits
    return cases


def query_of(modality, number=0, **changes):
    """One of those requests, as a reference gets it."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "case.json")
        file.write_text(json.dumps(cases_for(modality)[f"{modality}-batch"]))
        config = Config(cases=(file,), allow_paths=(ROOT / "cases",), cache_dir=folder)
        return replace(raw_queries(*load_cases(config), "transformers")[number], **changes)


def statuses(results, target):
    return {case.id: case.status for case in results.cases if case.target == target}


def reasons(results):
    return [p.text for p in results.problems] + [
        (c.id, c.reason) for c in results.cases if c.reason
    ]
