"""`compare` is never kinder than the runs that it compares."""

import itertools
import json

import pytest
from click.testing import CliRunner

from mm_conformance.cli.main import main
from testbed.fakes.project import TARGET, Project

STATUSES = ("pass", "fail", "error", "skip", "xfail", "xpass")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("runs"))
    for out, flags in (("whole", []), ("less", ["--exclude=birch"]), ("shard", ["--shard=1/2"])):
        assert project.run("--out", out, *flags).code == 0
    return project


@pytest.mark.parametrize(("new", "said"), [("less", "lacks birch"), ("shard", "shard 1/2")])
def test_a_run_that_lacks_cases(runs, new, said):
    outcome = runs.command("compare", "whole", new)
    assert (outcome.code, said in outcome.output) == (2, True)


def test_flags_narrow_both(runs):
    pairs = ("whole", "less", "--exclude=birch"), ("whole", "less", "--only=[ac]*"), ("shard",) * 2
    assert [runs.command("compare", *words).code for words in pairs] == [0, 0, 0]
    assert runs.command("compare", "whole", "less", "--exclude=elm").code == 2


@pytest.mark.parametrize(("old", "new"), list(itertools.product(STATUSES, repeat=2)))
def test_every_change_of_status_but_to_a_pass_is_worse(runs, tmp_path, old, new):
    for name, status in (("old", old), ("new", new)):
        results = json.loads((runs.folder / "whole/results.json").read_text())
        results["verdict"], results["cases"][0]["status"] = "fail", "fail"
        results["cases"][1]["status"] = status
        (tmp_path / f"{name}.json").write_text(json.dumps(results))
    done = CliRunner().invoke(main, ["compare", f"{tmp_path}/old.json", f"{tmp_path}/new.json"])
    assert done.exit_code == (new not in (old, "pass")), done.output


def test_weak_evidence_that_becomes_a_crash_or_is_newly_accepted(runs):
    runs.run("--out", "weak", fault="tokens-only", when="birch")
    runs.run("--out", "crash", fault="crash", when="birch")
    assert runs.command("judge", "weak", "--accept=tokens-only", "--out", "accepted").code == 0
    pairs = ("weak", "crash"), ("whole", "accepted")
    assert [runs.command("compare", *pair).code for pair in pairs] == [1, 1]


def test_another_model_under_the_same_name_or_none(project):
    project.model("other", seed=1)
    for out, model in (("old", "model"), ("new", "other")):
        project.configure(models=[{"name": "a", "model": model}, {"name": "b", "model": "model"}])
        assert project.run("--only=apple", "--out", out).code == 0
    assert project.run("--only=apple", "--only-model=b", "--out", "one").code == 0
    for new in ("new", "new/results.json", "one"):
        assert project.command("compare", "old", new).code == 2
        assert project.command("compare", "old", new, "--only-model=b").code == 0


def test_a_problem_belongs_to_its_target(project):
    project.configure(cases=["cases/apple.json"])
    for out, unknown in (("old", "x"), ("new", "y")):
        targets = [{"name": name, "engine": TARGET, "device": "cpu"} for name in "xy"]
        targets["xy".index(unknown)]["options"] = {"device": "unknown"}
        project.configure(targets=targets)
        assert project.run("--out", out).code == 3
    flags = [], ["--target=y"], ["--target=x"]
    assert [project.command("compare", "old", "new", *each).code for each in flags] == [1, 1, 0]


def test_a_wrong_answer_that_becomes_nan(runs):
    for fault in ("drift", "nan"):
        runs.run("--out", fault, fault=fault, when="birch")
    assert "in another way" in runs.command("compare", "drift", "nan").output


def test_a_problem_belongs_to_its_model_even_if_names_differ_only_in_a_number(project):
    project.model("other", seed=1)
    models = [{"name": "toy-1", "model": "model"}, {"name": "toy-2", "model": "other"}]
    project.configure(cases=["cases/apple.json"], models=models)
    engine = project.port("""
        def __init__(self, setup):
            super().__init__(setup)
            if Path(setup.model).name in Path("unknown").read_text():
                self.info = replace(self.info, device="unknown")
    """)
    for out, unknown in (("old", "model"), ("new", "model other")):
        project.write("unknown", unknown)
        assert project.run(engine, "--device=cpu", "--out", out).code == 3
    assert [project.command("compare", "old", new).code for new in ("new", "old")] == [1, 0]
