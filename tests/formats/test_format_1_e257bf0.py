"""Files as commit e257bf0 wrote or took them. Never change a sample: add a folder beside it.

The recordings were made by that commit, with its toy engine as `toy.py` in the samples' folder.
"""

import json
import shutil
from pathlib import Path

import pytest

from mm_conformance import Config, KnownFailure, load_cases, load_config
from mm_conformance.recording.file import Recording
from testbed.fakes.project import TOY, Project

SAMPLES = Path(__file__).with_name("1-e257bf0")
RUNS = ["faults", "several", "shard-1", "shard-2", "recorded"]
REFERENCE = "--reference=toy.py:Reference"


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path, cases=())
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    shutil.copy(TOY, tmp_path)
    return project


def verdicts(results):
    public = ("id", "target", "status", "stage", "cause")
    return results["verdict"], [[case[name] for name in public] for case in results["cases"]]


def stored(run):
    return json.loads((SAMPLES / run / "results.json").read_text())


def test_cases(tmp_path):
    names = SAMPLES / "later-cases", SAMPLES / "later-cases/requests.jsonl"
    config = Config(cases=names, allow_paths=(SAMPLES,), cache_dir=tmp_path)
    each, tools, line = load_cases(config)
    assert [request.assets[0].name for request in each.requests] == [
        "../cases/apple.png",
        "../cases/birch.png",
    ]
    assert each.requests[0].placeholders == {"default": "<image>"}
    assert [message.role for message in tools.requests[0].messages] == ["user", "assistant", "tool"]
    assert tools.requests[0].chat_template_kwargs == {"enable_thinking": False}
    assert (line.line, line.requests[0].max_tokens) == (1, 4)


def test_config():
    first, second = load_config(SAMPLES / "config.json").models
    assert (first.name, first.model, first.lora) == ("first", "org/first", "org/adapter")
    assert (first.exclude, first.prompts, first.sample) == (("video/*",), ("What is this?",), 10)
    assert (first.reference_gigabytes, first.reference_device) == (8, "cuda:1")
    assert first.reference_options == {"head_dim": 128}
    assert first.policy.known_failures == (
        KnownFailure("apple", "It runs out of memory.", engine="crashing", status="error"),
    )
    assert (second.name, second.revision, second.cases) == ("second", "v2", ("@standard",))
    assert (second.policy.tolerance, second.policy.known_failures) == (2, ())
    assert second.policy.accept == ("all-spikes", "unknown-device")


@pytest.mark.parametrize("run", ["faults", "recorded", "shard-1", "several/models/other"])
def test_every_line_of_a_recording_is_read(run):
    file = SAMPLES / run / "recording.jsonl"
    assert len(list(Recording.open(file).all_entries())) == len(file.read_text().splitlines())


@pytest.mark.parametrize("run", RUNS)
def test_a_recording_gives_the_verdicts_that_were_stored_beside_it(project, run):
    results = project.command("judge", run).results
    assert verdicts(results) == verdicts(stored(run))
    assert results["problems"] == stored(run)["problems"]
    assert results["notes"] == stored(run)["notes"]


def test_known_failures(project):
    results = project.command("judge", "faults", "--known-failures=known-failures.json").results
    apples = {case["target"]: case["status"] for case in results["cases"] if case["id"] == "apple"}
    assert (apples["swapping"], apples["crashing"]) == ("xfail", "xfail")


def test_shards_merge(project):
    outcome = project.command("merge", "shard-1", "shard-2")
    assert (outcome.code, len(outcome.cases)) == (0, 3)


def test_shards_of_other_engines_do_not_merge(project):
    file = project.folder / "shard-2/recording.jsonl"
    file.write_text(file.read_text().replace('version of":{"toy":"', 'version of":{"toy":"0'))
    outcome = project.command("merge", "shard-1", "shard-2")
    assert outcome.code == 2
    assert "What differs is toy's version of toy" in outcome.output


def test_a_recording_is_scored_only_on_its_own_cases(project):
    assert project.command("score", "recorded", REFERENCE).code == 0
    project.case("sky", prompt="Why is the sea blue?")
    outcome = project.command("score", "recorded", REFERENCE)
    assert outcome.code == 2
    assert "the case sky is missing here, or has changed" in outcome.output


@pytest.mark.parametrize("run", ["several", "faults"])
def test_results_are_published(project, run):
    published = project.command("publish", run, "--dry-run")
    assert published.code == 1
    assert stored(run)["headline"] in published.output


def test_results_are_the_same_as_their_recording(project):
    outcome = project.command("compare", "--exact", "several/results.json", "several")
    assert (outcome.code, outcome.output.splitlines()[-1]) == (0, "PASS  The same (4 compared)")
