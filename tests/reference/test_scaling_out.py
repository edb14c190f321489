"""Sharded, split, overlapped and plain runs give the same results."""

import shutil

import pytest

from testbed.fakes.project import Project, wait_until

NAMES = ("apple", "birch", "cedar", "daisy", "elder")
FAULT = {"fault": "drift", "when": "cedar"}


def essence(outcome):
    results = {**outcome.results, "seconds": None}
    results["cases"] = [{**case, "timing": None} for case in results["cases"]]
    return outcome.code, results


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("project"), NAMES)


@pytest.fixture(scope="module")
def plain(project):
    outcome = project.run("--out", "plain", **FAULT)
    assert list(outcome.statuses.values()) == ["pass", "pass", "fail", "pass", "pass"]
    return essence(outcome)


@pytest.fixture(scope="module")
def shards(project):
    return [project.run("--shard", f"{n}/3", "--out", f"shard-{n}", **FAULT) for n in (1, 2, 3)]


def test_merged_shards_equal_the_plain_run(project, plain, shards):
    assert sorted(len(shard.cases) for shard in shards) == [1, 2, 2]
    merged = project.command("merge", "shard-3", "shard-1", "shard-2", "--out", "merged")
    assert essence(merged) == plain


@pytest.mark.parametrize(
    ("given", "complaint"),
    [((1, 3), "shard 2/3 is missing"), ((1, 2, 2, 3), "shard 2/3 is given more than once")],
)
def test_a_missing_or_repeated_shard_is_an_error(project, shards, given, complaint):
    outcome = project.command("merge", *(f"shard-{n}" for n in given), "--out", "refused")
    assert (outcome.code, outcome.results["verdict"]) == (2, "error")
    assert complaint in outcome.output


@pytest.mark.parametrize("flags", [("--dtype", "float16"), ("--only", "[a-d]*")])
def test_a_shard_of_another_run_is_an_error(project, shards, flags):
    project.run("--shard", "2/3", "--out", "stray", *flags, **FAULT)
    outcome = project.command("merge", "shard-1", "stray", "shard-3", "--out", "refused")
    assert outcome.code == 2
    assert "differ in" in outcome.output


def test_one_recording_scored_in_shares_equals_the_plain_run(project, plain):
    project.command("record", "--out", "whole", **FAULT)
    shares = [f"share-{n}" for n in (1, 2)]
    scored = [
        project.command("score", "whole", "--shard", f"{s[-1]}/2", "--out", s) for s in shares
    ]
    assert sorted(name for share in scored for name in share.cases) == list(NAMES)
    assert all("Only `merge`" in " ".join(share.results["notes"]) for share in scored)
    assert essence(project.command("merge", *shares, "--out", "joined")) == plain
    assert "2/2 is missing" in project.command("merge", shares[0], "--out", "refused").output
    onto_itself = project.command("score", "whole", "--shard", "1/2", "--out", "whole")
    assert onto_itself.code == 2
    assert essence(project.command("score", "whole", "--out", "again")) == plain


def test_shards_of_the_target_can_be_scored_in_shares_too(project, plain):
    shares = {f"of-{i}-{j}": (f"half-{i}", f"{j}/2") for i in (1, 2) for j in (1, 2)}
    for half in (1, 2):
        project.command("record", "--shard", f"{half}/2", "--out", f"half-{half}", **FAULT)
    for out, (half, share) in shares.items():
        project.command("score", half, "--shard", share, "--out", out)
    assert essence(project.command("merge", *shares, "--out", "joined")) == plain


def test_shards_that_were_cut_in_two_ways_are_an_error(tmp_path):
    project = Project(tmp_path, [*NAMES, "fir", "gorse", "hazel"])
    project.command("record", "--shard", "1/2", "--out", "half")
    cuts = [("half", "1/2"), ("half", "2/2")]
    for number, (source, share) in enumerate(cuts):
        project.command("score", source, "--shard", share, "--out", f"s{number}")
    for number in (3, 4):
        project.run("--shard", f"{number}/4", "--out", f"s{number}")
    outcome = project.command("merge", "s0", "s1", "s3", "s4", "--out", "refused")
    assert outcome.code == 2
    assert "several shards hold" in outcome.output


def test_recording_here_and_scoring_elsewhere_equals_the_plain_run(project, plain, tmp_path):
    recorded = project.command("record", "--out", "recorded", **FAULT)
    assert (recorded.code, recorded.results["verdict"]) == (0, "error")
    elsewhere = Project(tmp_path, NAMES)
    shutil.rmtree(tmp_path / "cases")
    shutil.copytree(project.folder / "cases", tmp_path / "cases")
    shutil.copy(recorded.out / "recording.jsonl", tmp_path / "artifact.jsonl")
    scored = elsewhere.command("score", "artifact.jsonl", "--allow-path", project.folder)
    assert essence(scored) == plain

    elsewhere.model(seed=1)
    refused = elsewhere.command("score", "artifact.jsonl", "--allow-path", project.folder)
    assert refused.code == 2
    assert "is not the model" in refused.output


def test_overlapping_changes_no_result(project, plain):
    overlapped = project.run("--overlap", "--cache-dir", "cold", "--out", "overlapped", **FAULT)
    assert essence(overlapped) == plain


def test_judging_again_changes_no_result(project, plain):
    assert essence(project.command("judge", "plain", "--out", "again")) == plain


def test_the_target_has_exited_before_the_reference_loads(tmp_path):
    project = Project(tmp_path)
    project.model(reference={"fault": "hang", "when": "load"})
    process = project.start()
    try:
        log = project.out / "logs/reference.log"
        wait_until(lambda: log.exists() and "hanging" in log.read_text())
        workers = [p for p in project.processes() if "boot.py" in " ".join(p.cmdline())]
        assert len(workers) == 1
    finally:
        process.terminate()
        project.finish(process)
