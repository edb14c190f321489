"""Results of different runs are never mixed: a command refuses, or computes again."""

import json
import shutil
from dataclasses import dataclass, replace

import pytest

from mm_conformance import Config
from mm_conformance.recording import manifest
from mm_conformance.recording.differences import difference
from mm_conformance.settings.declaration import setting
from testbed.fakes.checks import assert_not_green, wait_for_log
from testbed.fakes.project import TOY
from testbed.sequences.world import BROKEN_REFERENCE, State, lay_out

pytestmark = pytest.mark.lengthy

FIELDS = {
    "adapter": "the target's adapter",
    "kernels": "toy's code in port_kernels",
    "option": "toy's option image_token",
    "variable": "toy's variable TOY_BACKEND",
    "inherited": "toy's inherited variable TOY_KERNEL",
    "converted": "toy's loaded model files",
    "model": "the model's files",
    "media": "case",
}


@pytest.mark.parametrize("edit", FIELDS)
def test_resume_and_merge_name_what_has_changed(tmp_path, edit):
    project = lay_out(tmp_path, State())
    assert project.run("--shard=1/2", "--out", "one").code == 0
    project = lay_out(tmp_path, State(**{edit: True}))
    project.run("--shard=2/2", "--out", "two")
    merged = project.command("merge", "one", "two")
    resumed = project.run("--shard=1/2", "--out", "one", "--resume")
    for outcome in (merged, resumed):
        assert (outcome.code, FIELDS[edit] in outcome.output) == (2, True), outcome.output
        assert_not_green(outcome.out)


def test_shards_may_run_on_other_cards_with_other_credentials(project):
    for n in (1, 2):
        variables = [f"--engine-env={name}={n}" for name in ("CUDA_VISIBLE_DEVICES", "HF_TOKEN")]
        project.env["TOY_CACHE_DIR"] = f"cache-{n}"
        project.run(f"--shard={n}/2", "--out", n, *variables)
    assert project.command("merge", 1, 2).code == 0


def test_a_new_setting_is_in_the_manifest_until_it_is_marked_as_harmless():
    @dataclass(frozen=True)
    class Later(Config):
        flavour: str = setting("one", "A setting that says nothing about the manifest.")

    one, other = (Later(flavour=name) for name in ("one", "other"))
    assert difference(*map(manifest.of_settings, (one, other)), "target").group.item == "flavour"
    assert manifest.of_reference(one, "", {}) != manifest.of_reference(other, "", {})
    assert manifest.of_settings(replace(one, load_timeout=1)) == manifest.of_settings(one)


@pytest.mark.parametrize("command", [["run", "--resume"], ["score", "mm-conformance-out"]])
def test_an_edited_reference_scores_again(tmp_path, command):
    assert lay_out(tmp_path, State()).run().code == 0
    flags = ["--reference=reference.py:Reference"]
    outcome = lay_out(tmp_path, State(reference=True)).command(*command, *flags)
    assert (outcome.code, "the reference's code in the adapter" in outcome.output) == (1, True)
    assert lay_out(tmp_path, State()).command(*command, *flags).code == 0


def test_shards_of_two_references_are_not_merged(tmp_path):
    for n in (1, 2):
        project = lay_out(tmp_path, State(reference=n == 2))
        project.run(f"--shard={n}/2", "--out", n)
    assert "the reference's code" in project.command("merge", 1, 2).output


@pytest.mark.parametrize(
    "command",
    [["run", "--resume"], ["score", "mm-conformance-out"], ["judge", "mm-conformance-out"]],
)
def test_a_recording_keeps_the_policy_that_it_was_last_judged_by(tmp_path, command):
    project = lay_out(tmp_path, State(noisy=True, loose=True))
    assert project.run().code == 0
    assert project.command(*command, "--check=noise").code == 1
    assert project.command("judge", project.out, "--out", "again").code == 1


@pytest.mark.parametrize("file", ["model/toy.json", "reference.py"])
def test_an_edit_while_the_target_runs_poisons_no_cache(tmp_path, file):
    project = lay_out(tmp_path, State())
    process = project.start(delay=0.5)
    wait_for_log(project, "the toy is loading")
    lay_out(tmp_path, State(model=file != "reference.py", reference=file == "reference.py"))
    outcome = project.finish(process)
    assert (outcome.code, "changed while the run was under way" in outcome.output) == (2, True)
    assert lay_out(tmp_path, State()).run().code == 0


def test_a_targets_own_weights_outlive_the_cache(tmp_path):
    project = lay_out(tmp_path, State(int8=True, noisy=True))
    assert project.command("record", "--cache-megabytes=1", "--out", "recorded").code == 0
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    scored = project.command("score", "recorded")
    assert (scored.code, "against its own weights" in scored.output) == (1, True)
    shutil.copy(tmp_path / "recorded/recording.jsonl", tmp_path / "alone.jsonl")
    without = project.command("score", "alone.jsonl")
    assert (without.code, "dequantised weights" in without.output) == (2, True)
    assert_not_green(without.out)


def test_declared_weights_need_no_cache_and_leave_nothing_large(tmp_path):
    project = lay_out(tmp_path, State(int8=True))
    (tmp_path / "cache").write_text("a file, so that nothing can be written there")
    assert project.run().code == 0
    assert list(project.out.glob("*.npz")) == []


def test_a_plugin_file_imports_what_lies_beside_it(project):
    (project.folder / "port").mkdir()
    shutil.copy(TOY, project.folder / "port/beside.py")
    (project.folder / "port/engine.py").write_text("from beside import Target\n")
    assert project.run("--engine=port/engine.py:Target").code == 0


def as_the_first_release_wrote_it(recording):
    added = {"manifest", "date", "excluded", "asked_on", "ranks", "dated_template", "unheard_sound"}

    def older(data):
        if isinstance(data, dict):
            return {name: older(item) for name, item in data.items() if name not in added}
        return list(map(older, data)) if isinstance(data, list) else data

    lines = [older(json.loads(line)) for line in recording.read_text().splitlines()]
    lines[0]["format"] = 1
    recording.write_text("".join(json.dumps(line) + "\n" for line in lines))


def test_recordings_without_a_manifest_are_still_judged_scored_and_merged(project):
    for name, flags in {"1": ["--shard=1/2"], "2": ["--shard=2/2"], "whole": []}.items():
        project.run(*flags, "--out", name)
        as_the_first_release_wrote_it(project.folder / name / "recording.jsonl")
    for command in (["judge", "whole"], ["score", "whole"], ["merge", "1", "2"]):
        assert project.command(*command).code == 0
    project.run("--shard=2/2", "--out", "2")
    mixed = project.command("merge", "1", "2")
    assert (mixed.code, "the release that wrote them" in mixed.output) == (2, True)


def test_a_halt_that_an_early_recording_got_past_is_dropped_and_another_stays(project):
    project.run("--out", "whole")
    file = project.folder / "whole/recording.jsonl"
    as_the_first_release_wrote_it(file)
    halt = {"entry": "halt", "target": "toy", "message": "there is no such card"}
    lines = [*file.read_text().splitlines(), json.dumps(halt)]
    file.write_text("\n".join(lines) + "\n")
    assert project.command("judge", "whole").code == 0
    assert project.command("judge", project.out, "--out", "again").code == 0

    unasked = [line for line in lines if '"case": "cedar", "target"' not in line]
    file.write_text("\n".join(unasked) + "\n")
    assert project.command("judge", "whole").results["problems"] == [halt["message"]]


@pytest.mark.parametrize(
    ("source", "edited"),
    [
        ("import sys; sys.path.insert(0, 'lib'); from mine import *", "lib/mine.py"),
        ("Reference = __import__('beside').Reference", "beside.py"),
        ("from beside import *; import beside; exec(open('x.txt').read(), vars(beside))", "x.txt"),
    ],
    ids=["through sys.path", "by a name in a string", "from a file beside it"],
)
def test_whatever_a_reference_plugin_loads_is_in_the_cache_key(project, source, edited):
    (project.folder / "lib").mkdir()
    for name in ("lib/mine.py", "beside.py"):
        shutil.copy(TOY, project.folder / name)
    (project.folder / "x.txt").touch()
    (project.folder / "plugin.py").write_text(source)
    assert project.run("--reference=plugin.py:Reference").code == 0
    with (project.folder / edited).open("a") as file:
        file.write(BROKEN_REFERENCE)
    assert project.run("--reference=plugin.py:Reference").code == 1


def test_a_file_that_an_option_names_is_in_the_manifest(project):
    reading = "\n_load = Target.__init__\ndef load(self, setup):\n"
    reading += "    open(setup.options['file']).close(); _load(self, setup)\nTarget.__init__ = load"
    (project.folder / "port.py").write_text(TOY.read_text() + reading)
    for number, flags, code in ((1, [], 0), (1, ["--resume"], 0), (2, ["--resume"], 2)):
        project.write("settings/engine.json", number)
        outcome = project.run("--engine=port.py:Target", *flags, file="settings/engine.json")
        assert outcome.code == code
    assert "file that file names" in outcome.output


def test_an_engine_may_keep_what_it_compiles_in_the_models_folder(project):
    writing = "\nos.makedirs('model/compiled', exist_ok=True); open('model/compiled/blob', 'a')"
    (project.folder / "port.py").write_text(TOY.read_text() + writing)
    assert project.run("--engine=port.py:Target").code == 0


def test_a_run_leaves_the_weights_of_a_recording_that_waits_for_them(tmp_path):
    project = lay_out(tmp_path, State(int8=True))
    assert [project.command(*words).code for words in (["record"], ["run"])] == [0, 0]
    assert (
        project.command("score", project.out / "recording.previous.jsonl", "--out", "x").code == 0
    )


def test_scoring_that_halts_is_not_green_on_earlier_scores(tmp_path):
    project = lay_out(tmp_path, State(int8=True))
    assert project.run().code == 0
    assert project.command("score", project.out, "--reference-answer").code == 2
    assert project.command("score", project.out).code == 0


def test_resuming_cannot_shorten_the_deadline_of_cases_that_have_run(project):
    flags = ([], ["--resume", "--case-timeout=900"], ["--resume", "--case-timeout=60"])
    assert [project.run(*each).code for each in flags] == [0, 0, 2]


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("site-packages/vendor_ops/version.py", "vendor_ops"),
        ("site-packages/vendor_ops/ops.so", "vendor_ops"),
        ("checkout/vendor.py", "vendor"),
    ],
)
def test_a_change_is_seen_if_pip_knows_a_package_by_another_name(project, file, name):
    """The distribution `vendor` runs from a checkout, and has installed its compiled half."""
    files = {
        "site-packages/vendor-1.dist-info/METADATA": "Name: vendor\nVersion: 1\n",
        "site-packages/vendor-1.dist-info/top_level.txt": "vendor\nvendor_ops\n",
        "site-packages/vendor_ops/__init__.py": "",
        "checkout/vendor.py": "import vendor_ops\n",
        "port.py": f"{TOY.read_text()}\nimport vendor\n",
    }
    for path, text in files.items():
        (project.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (project.folder / path).write_text(text)
    search = f"{project.folder}/site-packages:{project.folder}/checkout"
    flags = "--engine=port.py:Target", f"--engine-env=PYTHONPATH={search}", "--resume"
    for addition, code in (("#", 0), ("", 0), ("#", 2)):
        with (project.folder / file).open("a") as changed:
            changed.write(addition)
        outcome = project.run(*flags)
        assert outcome.code == code, outcome.output
    assert f"toy's code in {name}." in outcome.output
