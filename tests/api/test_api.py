"""The Python API, and the example of it in the docs."""

import os
import re
import signal
import subprocess
import sys

import pytest

import mm_conformance
from mm_conformance import Config, InputError, Policy, Target
from testbed.components import ROOT
from testbed.fakes.checks import assert_not_green
from testbed.fakes.project import REFERENCE, TARGET, Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def config_for(project, **options):
    """With lists and paths, as people write it."""
    return Config(
        cases=[project.folder / "cases"],
        model=project.folder / "model",
        targets=[Target(engine=TARGET, options=options)],
        reference=REFERENCE,
        allow_paths=[project.folder],
        cache_dir=project.folder / "cache",
    )


def test_the_example_in_the_docs_is_a_working_test_suite(project):
    (example,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/python.md").read_text())
    (project.folder / "test_conformance.py").write_text(example)
    options = {"fault": "mirrored", "when": "birch"}
    project.configure(targets=[{"engine": TARGET, "options": options}])
    env = {**project.env, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-q"]
    done = subprocess.run(command, cwd=project.folder, env=env, capture_output=True, text=True)
    assert "2 failed, 2 passed" in done.stdout
    assert "FAILED test_conformance.py::test_case[birch]" in done.stdout
    assert "times the noise floor" in done.stdout


def test_load_run_and_judge_again(project, capsys):
    config = config_for(project, fault="channels-swapped", when="birch")
    assert [case.id for case in mm_conformance.load_cases(config)] == ["apple", "birch", "cedar"]
    before = signal.getsignal(signal.SIGTERM)
    results = mm_conformance.run_cases(config, project.out, quiet=True)
    assert (results.verdict, results.exit_code) == ("fail", 1)
    assert [case.cause for case in results.cases] == [None, "channels-swapped", None]
    assert mm_conformance.judge_recording(project.out) == results
    slow = mm_conformance.judge_recording(project.out, Policy(max_latency=1e-9))
    assert slow.counts["fail"] == 3
    assert capsys.readouterr().out == ""
    assert signal.getsignal(signal.SIGTERM) == before


def test_bad_input_is_raised(project):
    with pytest.raises(InputError, match="Config: cases: expected list"):
        mm_conformance.run_cases(Config(cases="cases"), project.out)
    assert_not_green(project.out)


def test_an_interruption_reaches_the_caller_after_the_reports(project, monkeypatch):
    def interrupt(*_):
        os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr("mm_conformance.reports.progress.Progress.advance", interrupt)
    with pytest.raises(KeyboardInterrupt):
        mm_conformance.run_cases(config_for(project), project.out)
    assert "not scored" in (project.out / "results.json").read_text()


def test_every_public_name_is_there_and_none_is_loaded_early():
    assert [getattr(mm_conformance, n).__name__ for n in mm_conformance.__all__] == [
        *mm_conformance.__all__
    ]
    code = "import sys, mm_conformance; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in loaded if name.startswith(("mm_", "numpy"))] == ["mm_conformance"]


def test_a_pattern_need_fit_only_one_of_several_models(project):
    project.write("more/dune.json", {"prompt": "Describe the dune."})
    models = [{"name": "a", "model": "model"}, {"name": "b", "model": "model", "cases": ["more"]}]
    project.configure(models=models, exclude=["birch"], allow_paths=["."])
    config = mm_conformance.load_config(project.folder / "mm-conformance.json")
    ids = [case.id for case in mm_conformance.load_cases(config)]
    assert ids == ["a/apple", "a/cedar", "b/dune"]


@pytest.mark.parametrize("name", ["a b", "a\n", "../a"])
def test_a_models_name_must_suit_a_folder(name):
    with pytest.raises(InputError, match=r"name: .* is not allowed"):
        mm_conformance.load_cases(Config(models=(Config(name=name),)))
