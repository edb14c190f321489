"""A result is reused only if nothing that it depends on has changed."""

import signal

import pytest

from testbed.sequences.world import State, lay_out

READS_A_FILE = """
def __init__(self, setup):
    super().__init__(setup)
    if Path("tuning.json").exists():
        Path("tuning.json").read_text()
    elif setup.options.get("tunes"):
        Path("tuning.json").write_text("{}")
"""


@pytest.mark.parametrize(
    ("models", "server", "place"), [(True, "model-b", "engine"), (False, "birch", "reference")]
)
def test_resuming_takes_nothing_from_the_run_before_a_fresh_one(tmp_path, models, server, place):
    assert lay_out(tmp_path, State(models=models)).run().code == 0
    project = lay_out(tmp_path, State(models=models, server=server))
    (tmp_path / "interruption").write_text(f"{place} 0 {signal.SIGINT:d}")
    assert project.run("--cache-dir=cold").code == 3
    assert project.run("--resume").code == 1


@pytest.mark.parametrize("mistake", ["--no-such-flag", "--only=nothing"])
def test_nothing_hands_down_a_pass_from_before_a_mistaken_command(tmp_path, mistake):
    assert lay_out(tmp_path, State()).run().code == 0
    project = lay_out(tmp_path, State(server="birch"))
    assert project.command("judge", project.out, "--out", "yesterday").code == 0
    assert project.run(mistake).code == 2
    for words in (["compare", "yesterday"], ["merge", "--out", "x"], ["score", "--out", "x"]):
        assert project.command(*words, project.out).code == 2
    assert project.run("--resume").code == 1


@pytest.mark.parametrize("is_seen_at_once", [True, False])
def test_nothing_takes_a_recording_that_a_refused_resume_has_left(project, is_seen_at_once):
    assert project.run("--out", "old").code == project.run().code == 0
    project.env["TOY_VERSION"] = "2"
    assert project.run("--resume", *["--dtype=float16"] * is_seen_at_once).code == 2
    for words in (["compare", "old"], ["merge", "--out", "merged"]):
        assert project.command(*words, project.out).code == 2


def test_a_refused_score_leaves_no_old_shard_to_merge(project):
    assert project.run().code == 0
    assert project.command("score", "nowhere", "--out", project.out).code == 2
    assert project.command("merge", project.out, "--out", "merged").code == 2


def test_a_file_that_only_one_shards_engine_read(project):
    engine = project.port(READS_A_FILE)
    assert project.run(engine, "--shard=1/2", "--out", "s1").code == 0
    project.write("tuning.json", {})
    assert project.run(engine, "--shard=2/2", "--out", "s2").code == 0
    for words in (["merge", "s1", "s2"], ["run", engine, "--shard=1/2", "--resume", "--out", "s1"]):
        outcome = project.command(*words)
        assert (outcome.code, "tuning.json" in outcome.output) == (2, True)


def test_a_file_that_the_engine_writes_at_its_first_start_is_no_difference(project):
    engine = project.port(READS_A_FILE)
    for n in (1, 2):
        assert project.run(engine, f"--shard={n}/2", "--out", f"s{n}", tunes=True).code == 0
    assert project.command("merge", "s1", "s2").code == 0


def test_nor_the_answers_of_a_finished_record(tmp_path):
    assert lay_out(tmp_path, State()).command("record").code == 0
    project = lay_out(tmp_path, State(server="birch"))
    assert [project.command("record", flag).code for flag in ("--typo", "--resume")] == [2, 0]
    assert project.command("score", project.out).code == 1


def test_a_mistake_after_an_interruption_revives_no_model_of_the_run_before(tmp_path):
    assert lay_out(tmp_path, State(models=True, server="model-b")).run().code == 1
    project = lay_out(tmp_path, State(models=True))
    (tmp_path / "interruption").write_text(f"engine 2 {signal.SIGINT:d}")
    assert [project.run(*flags).code for flags in ([], ["--typo"], ["--resume"])] == [3, 2, 0]


def test_a_file_that_the_engine_writes_as_it_answers_does_not_stop_its_restart(project):
    project.configure(known_failures=[{"case": "birch", "status": "error", "reason": "Known."}])
    tunes = (
        "def answer(self, *given):\n"
        "    Path('tuning.json').touch()\n"
        "    return super().answer(*given)"
    )
    assert project.run(project.port(READS_A_FILE + tunes), fault="crash", when="birch").code == 0


def test_a_mistyped_resume_leaves_no_old_pass_to_merge_and_can_be_corrected(project):
    assert [project.run(*flags).code for flags in ([], ["--resume", "--typo"])] == [0, 2]
    assert project.command("merge", project.out, "--out", "merged").code == 2
    assert project.run("--resume").code == 0


def test_a_mistake_in_reading_a_recording_does_not_lock_it(project):
    assert project.run().code == 0
    for words in (["judge", "--tolerence", "2", project.out], ["score"]):
        assert project.command(*words).code == 2
    assert project.command("judge", project.out).code == 0


def test_a_failure_of_the_reference_is_no_reason_to_keep_an_ended_run(project):
    engine = project.port("""
        def answer(self, query, fault):
            return super().answer(query, "mirrored" if Path("broken").exists() else None)
    """)
    project.model(reference={"fault": "raise", "when": "birch", "once": str(project.folder / "x")})
    assert project.run(engine).code == 3
    project.write("broken", "")
    assert [project.run(engine, flag).code for flag in ("--typo", "--resume")] == [2, 1]
