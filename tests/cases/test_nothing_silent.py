"""Whatever a run leaves untested, it says."""

import unicodedata

import pytest

from testbed.fakes.project import Project
from tests.media.samples import grey_frames, sound, tones, video


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, ["apple"])


def test_what_looks_like_cases_and_is_not_read_is_noted(project):
    names = ["requests.jsonl", "more.yaml", "saved.json.txt", ".drafts/a.json", "a.schema.json"]
    for name in names:
        project.write(f"cases/{name}", {"prompt": "Count."})
    (project.folder / "cases/.moved").symlink_to("nowhere")
    (note,) = project.run().results["notes"]
    assert [name for name in (*names, ".moved") if name.partition("/")[0] not in note] == []
    assert note in project.command("validate").output


def test_a_flag_that_is_given_twice_is_noted(project):
    twice = ["--model=other", "--model=model", "--engine-env=A=1", "--engine-env=A=2"]
    assert project.run(*twice).results["notes"] == [
        "--model was given 2 times, and only the last counts: model.",
        "--engine-env A was given 2 times, and only the last counts.",
    ]


def test_a_pattern_matches_however_its_accents_are_composed(project):
    project.case("café", prompt="Describe it.", asset=project.picture("café"))
    assert list(project.run("--only", unicodedata.normalize("NFD", "café")).cases) == ["café"]


def test_speech_in_a_video_is_not_skipped_by_a_model_that_hears(project):
    project.model(modalities=["audio"])
    clip = project.folder / "talk.mp4"
    clip.write_bytes(video(grey_frames(10), sound=2))
    statuses = []
    for track in ({}, {"track": "audio"}, {"track": "video"}):
        project.case("talk", prompt="Transcribe.", asset={"path": str(clip), **track})
        outcome = project.run("--accept=no-media")
        statuses.append(outcome.statuses["talk"])
        assert track or '"track": "audio"' in outcome.cases["talk"]["reason"]
    assert statuses == ["error", "pass", "skip"]


def test_a_cut_off_sound_is_run_and_noted(project):
    content = sound(tones(16000, [440], 2), 16000)
    (project.folder / "cases/half.wav").write_bytes(content[: len(content) // 2])
    project.case("half", asset="half.wav")
    outcome = project.run()
    assert outcome.statuses["half"] == "pass"
    assert "half.wav: it may be cut off" in (outcome.out / "summary.md").read_text()
