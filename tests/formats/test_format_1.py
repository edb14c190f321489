"""Files as the first release wrote or took them. Never change a sample: add a folder beside it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

from click.testing import CliRunner

from mm_conformance import Config, KnownFailure, Policy, Target, load_cases, load_config
from mm_conformance.cli.main import main
from mm_conformance.protocol.query import Message
from mm_conformance.recording.file import Recording
from mm_conformance.reports.results_file.reading import load_results

SAMPLES = Path(__file__).with_name("1")


def judged(out, *flags):
    CliRunner().invoke(main, ["judge", str(SAMPLES), "--out", str(out), *map(str, flags)])
    return json.loads((out / "results.json").read_text())


def test_cases(tmp_path):
    full, simple = load_cases(Config(cases=(SAMPLES / "cases",), cache_dir=tmp_path))
    assert [(r.resize_factor, r.max_tokens) for r in simple.requests] == [(0.5, 16), (1, 16)]
    assert simple.requests[0].messages == (Message("user", (0, "What is on the table?")),)
    assert (full.tags, full.sequential, full.tiles) == (("sample",), True, 2)
    assert (full.check, full.top_k, full.tolerance) == ("top-k", 3, 1.5)
    assert full.processor_options == {"max_pixels": 4096}
    raw, conversation = full.requests
    assert raw.templates == {"default": "USER: {media}{prompt} ASSISTANT:"}
    assert (raw.assets[0].send, raw.max_tokens, raw.ignore_eos) == ("file", 4, True)
    assert conversation.messages[1] == Message("user", ("Is this", 0, "an apple?"))
    assert (conversation.resize_factor, conversation.max_tokens) == (2, 8)


def test_config():
    config = load_config(SAMPLES / "config.json")
    target = Target("served", "vllm", "cuda", "float16", "org/model-int8", "python3")
    options, env = {"max_num_seqs": 2}, {"VLLM_NO_USAGE_STATS": "1"}
    weaknesses = "tokens-only", "no-prompt-ids", "floor-at-bound", "coarse-floor", "no-media"
    known = (KnownFailure("video/*", "Not ported."),)
    assert config == Config(
        cases=(str(SAMPLES / "cases"), "@smoke"),
        model="org/model",
        revision="main",
        trust_remote_code=True,
        layers=2,
        targets=(replace(target, options=options, env=env, declare=("int8",), lacks=("audio",)),),
        reference_python="python3.12",
        policy=Policy("top-k", 3, 1.5, weaknesses, 30, 5, 2, known),
        repeat=2,
        allow_paths=("/media",),
        allow_hosts=("assets.example.com",),
        load_timeout=900,
        case_timeout=60,
        diagnosis_seconds=30,
        embed_media=False,
        file=str(SAMPLES / "config.json"),
    )


def test_known_failures(tmp_path):
    results = judged(tmp_path, "--known-failures", SAMPLES / "known-failures.json")
    assert results["cases"][0]["status"] == "xfail"


def test_every_line_of_a_recording_is_read_and_it_gives_the_same_verdicts(tmp_path):
    lines = (SAMPLES / "recording.jsonl").read_text().splitlines()
    assert len(list(Recording.open(SAMPLES).all_entries())) == len(lines)

    def verdicts(results):
        public = ("id", "target", "status", "stage", "cause")
        return results["verdict"], [[case[name] for name in public] for case in results["cases"]]

    assert verdicts(judged(tmp_path)) == verdicts(
        json.loads((SAMPLES / "results.json").read_text())
    )


def test_results_lose_no_field(tmp_path):
    def fields(data, path=""):
        if isinstance(data, dict):
            return {f for name, item in data.items() for f in fields(item, f"{path}.{name}")}
        if isinstance(data, list):
            return {field for item in data for field in fields(item, f"{path}[]")}
        return {(path, type(data))}

    assert fields(json.loads((SAMPLES / "results.json").read_text())) <= fields(judged(tmp_path))


def test_results_can_still_be_published(tmp_path):
    results = load_results(Path(shutil.copy(SAMPLES / "results.json", tmp_path)))
    assert (results.verdict, len(results.cases)) == ("fail", 6)
