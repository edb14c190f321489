"""Runs several targets as one ladder, so that they share a start of the reference."""

import json

from testbed.components import ROOT
from tests.real.running import run

ASSETS = ROOT / "cases" / "assets"
CAT, ROCKET = str(ASSETS / "chelsea.jpg"), str(ASSETS / "rocket.jpg")
TEXT = {"prompt": "Why is the sky blue?", "max_tokens": 8}
IMAGE = {"prompt": "What is this?", "asset": CAT, "max_tokens": 8}
BATCH = {
    "requests": [
        {"prompt": "Describe the scene, and leave nothing out.", "asset": ROCKET},
        {"prompt": "Name it.", "asset": CAT},
        {"prompt": "Count to ten."},
    ],
    "max_tokens": [4, 8, 6],
}
TEXT_BATCH = {
    "requests": [{"prompt": "Say hello. " * count} for count in (1, 12, 5)],
    "max_tokens": [3, 9, 6],
}
SPEECH = {"prompt": "Transcribe.", "asset": str(ASSETS / "weather-16k.wav"), "max_tokens": 24}
CASES = {"text": TEXT, "image": IMAGE, "batch": BATCH}
WRONG_PROJECTOR = {"multi_modal_projector": 1.5}


def ladder(folder, model, targets, *flags, cases=CASES, **common):
    """`targets` maps each name to what its entry in the config file has beyond `common`."""
    (folder / "cases").mkdir(parents=True)
    for name, case in cases.items():
        (folder / "cases" / f"{name}.json").write_text(json.dumps(case))
    config = {
        "model": model,
        "cases": ["cases"],
        "allow_paths": [ASSETS],
        "targets": [
            {"name": name, "dtype": "float32", **common, **own}
            | {"options": common.get("options", {}) | own.get("options", {})}
            for name, own in targets.items()
        ],
    }
    (folder / "config.json").write_text(json.dumps(config, default=str))
    return run(folder / "out", f"--config={folder / 'config.json'}", *flags)


def cases_of(outcome, target):
    return {case["id"]: case for case in outcome.results["cases"] if case["target"] == target}


def statuses_of(outcome, target):
    return {name: case["status"] for name, case in cases_of(outcome, target).items()}


def described(outcome, target):
    return next(each for each in outcome.results["targets"] if each["name"] == target)


def assert_passes(outcome, *targets):
    for target in targets:
        assert set(statuses_of(outcome, target).values()) == {"pass"}, outcome.output
        assert described(outcome, target)["verdict"] == "pass", outcome.output


def assert_fails_on_images(outcome, target):
    """The text control shows that the fault is the cause, and not the engine."""
    statuses = statuses_of(outcome, target)
    assert statuses == {n: "pass" if n == "text" else "fail" for n in statuses}, outcome.output
    assert outcome.code == 1


def assert_stopped(outcome, target, message):
    assert described(outcome, target)["verdict"] == "error", outcome.output
    assert any(message in problem for problem in outcome.results["problems"]), outcome.output
