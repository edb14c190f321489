"""The actions, the project's workflows and those that the docs offer."""

import re

import pytest
import yaml

from mm_conformance.container.presets import PRESETS
from mm_conformance.github.workflow import starter_workflow
from tests.components import ROOT, program
from tests.container.podman import output_of

ACTIONS = {
    "org/mm-conformance@v1": "action.yml",
    "org/mm-conformance/publish@v1": "publish/action.yml",
}


def load(path):
    return yaml.safe_load((ROOT / path).read_text())


@pytest.fixture
def workflows(tmp_path):
    for device in [*PRESETS, "cuda:1", "a: b # c"]:
        (tmp_path / f"{len(list(tmp_path.iterdir()))}.yml").write_text(starter_workflow(device))
    folders = (ROOT / ".github/workflows", ROOT / "docs/workflows", tmp_path)
    return [path for folder in folders for path in sorted(folder.glob("*.yml"))]


@pytest.mark.real
def test_actionlint(workflows):
    program("shellcheck")
    config = ROOT / ".github/actionlint.yaml"
    assert output_of(program("actionlint"), "-config-file", config, *workflows, cwd=ROOT) == ""


@pytest.mark.real
def test_zizmor(workflows):
    flags = ["--offline", "--strict-collection", "--config", ROOT / ".github/zizmor.yml"]
    files = [*workflows, *ACTIONS.values(), ".github/dependabot.yml"]
    assert "No findings" in output_of(program("zizmor"), *flags, *files, cwd=ROOT)


@pytest.mark.real
def test_shellcheck():
    shellcheck = program("shellcheck")
    scripts = [*ROOT.glob("scripts/install-*"), ROOT / ".ci/install-container-tools"]
    assert output_of(shellcheck, *scripts) == ""
    for step in (step for action in ACTIONS.values() for step in load(action)["runs"]["steps"]):
        assert output_of(shellcheck, "--shell=bash", "-", input=step["run"]) == ""


def test_the_examples_use_only_inputs_that_exist(workflows):
    steps = [s for path in workflows for job in load(path)["jobs"].values() for s in job["steps"]]
    ours = [step for step in steps if step.get("uses") in ACTIONS]
    assert {step["uses"] for step in ours} == set(ACTIONS)
    for step in ours:
        assert set(step["with"]) <= set(load(ACTIONS[step["uses"]])["inputs"])


def test_the_run_step_gets_every_input_but_the_token():
    action = load("action.yml")
    (step,) = (step for step in action["runs"]["steps"] if step.get("id") == "run")
    assert {name: value for name, value in step["env"].items() if "inputs." in value} == {
        "INPUT_" + name.upper().replace("-", "_"): f"${{{{ inputs.{name} }}}}"
        for name in action["inputs"]
        if name != "github-token"
    }


def test_the_manual_has_every_input_and_a_tested_workflow():
    manual, action = (ROOT / "docs/github.md").read_text(), load("action.yml")
    assert {*action["inputs"], *action["outputs"]} <= set(re.findall(r"`([\w-]+)`", manual))
    assert (ROOT / "docs/workflows/one-gpu.yml").read_text() in manual


def test_a_starter_workflow_keeps_forks_off_a_self_hosted_runner():
    for device in ("cpu", "cuda"):
        job = yaml.safe_load(starter_workflow(device))["jobs"]["conformance"]
        assert job["steps"][-1]["with"]["device"] == device
        assert (
            ("self-hosted" in job["runs-on"]) == ("fork" in job.get("if", "")) == (device != "cpu")
        )
