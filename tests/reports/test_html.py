"""What report.html holds, and what it leaves out."""

import json
import re
import shutil

from mm_conformance.recording.entries import Preview
from mm_conformance.recording.file import Recording
from mm_conformance.reports.html import data
from mm_conformance.run.commands import report
from testbed.fakes.project import Project


def embedded(page, name):
    return json.loads(re.search(f'id="{name}-data">(.*?)</script>', page)[1])


def page_for(recording, out):
    report(recording, out)
    return (out / "report.html").read_text()


def test_each_picture_is_embedded_once(compared):
    pictures = re.findall(r'data:image/[^"]*', (compared.out / "report.html").read_text())
    assert len(pictures) == len(set(pictures)) == 1 + 4


def test_media_can_be_left_out_of_everything(tmp_path):
    outcome = Project(tmp_path).run("--no-media")
    assert outcome.code == 0
    assert not [path for path in outcome.out.glob("*.*") if b"data:image" in path.read_bytes()]


def test_a_large_run_keeps_its_failures_and_says_what_is_left_out(compared, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "_MOST_DETAILED", 1)
    monkeypatch.setattr(data, "_ALL_BYTES", 0)
    page = page_for(Recording.open(compared.out), tmp_path)
    (detail,) = embedded(page, "details")
    assert "times the noise floor" in detail["outcomes"][1]["reason"][0]
    assert len(embedded(page, "cases")["rows"]) == 6
    assert "leaves out the prompts and answers of 5 of 6 cases, and 1 of 1 pictures" in page


def test_a_recording_cannot_smuggle_in_an_address(compared, tmp_path):
    shutil.copy(compared.out / "recording.jsonl", tmp_path)
    recording = Recording.open(tmp_path)
    for entry in list(recording.all_entries()):
        if isinstance(entry, Preview):
            recording.append(
                Preview(entry.key, ("https://x.invalid/a", "data:image/svg+xml,<svg/>"))
            )
    assert embedded(page_for(recording, tmp_path), "media")["uris"] == []
