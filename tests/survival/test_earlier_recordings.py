"""An output folder keeps its last few recordings, and deletes nothing else."""

import os
import shutil

from mm_conformance.run.earlier_recordings import KEPT


def earlier(project):
    return {path.read_bytes() for path in project.out.glob("recording.previous*.jsonl")}


def record(project, *flags, **options):
    project.command("record", "--only=apple", *flags, **options)
    return (project.out / "recording.jsonl").read_bytes()


def test_only_the_last_few_stay(project):
    made = [record(project, version=number) for number in range(KEPT + 4)]
    assert earlier(project) == set(made[-1 - KEPT : -1])
    assert (project.out / "recording.previous.jsonl").read_bytes() == made[-2]


def test_runs_that_cannot_start_do_not_push_out_a_run_with_answers(project):
    answered = record(project)
    for _ in range(KEPT + 2):
        record(project, fault="crash", when="load")
    assert answered in earlier(project)
    assert len([*project.out.glob("recording.previous*")]) == KEPT


def test_the_users_files_and_renamed_recordings_stay(project):
    record(project)
    shutil.copy(project.out / "recording.jsonl", project.out / "recording.previous.good.jsonl")
    (project.out / "recording.previous.1.jsonl").write_text("my own notes\n")
    (project.out / "recording.previous.2.jsonl").symlink_to("recording.previous.good.jsonl")
    own = {path: path.read_bytes() for path in project.out.glob("recording.previous.*.jsonl")}
    for _ in range(KEPT + 2):
        record(project)
    assert {path: path.read_bytes() for path in own} == own


def test_the_oldest_stays_while_a_command_reads_it(project):
    for number in range(KEPT + 1):
        record(project, version=number)
    oldest = project.out / "recording.previous.1.jsonl"
    assert project.command("score", oldest).code == 0
    assert oldest.exists()


def test_dequantised_weights_go_with_the_last_recording_that_needs_them(project):
    for _ in range(2):
        record(project, "--declare=int4", weights=True)
    (weights,) = project.out.glob("weights-*.npz")
    for _ in range(KEPT):
        record(project)
    assert weights.exists()
    record(project)
    assert not weights.exists()


def test_a_full_folder_with_weights_can_be_scored_in_place(project):
    for _ in range(KEPT + 1):
        record(project, "--declare=int4", weights=True)
    outcome = project.command("score", project.out)
    assert outcome.code == 0, outcome.output


def test_the_recording_that_is_read_stays_although_it_is_renamed(project):
    for number in range(KEPT + 1):
        record(project, version=number)
    source = project.out / "recording.previous.jsonl"
    content = source.read_bytes()
    os.utime(source, (0, 0))
    assert project.command("score", source).code == 0
    assert content in earlier(project)
