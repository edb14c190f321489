"""The actions, the project's workflows and those that the docs offer."""

import re
import subprocess
import sys

import pytest
import yaml

from mm_conformance.cli.main import main
from mm_conformance.container.presets import PRESETS
from mm_conformance.github.inputs import container_arguments, harness_arguments, read_inputs
from mm_conformance.github.workflow import starter_workflow
from testbed.components import ROOT, program
from testbed.podman import output_of

ACTIONS = {
    "org/mm-conformance@v1": "action.yml",
    "org/mm-conformance/publish@v1": "publish/action.yml",
}


def load(path):
    return yaml.safe_load((ROOT / path).read_text())


@pytest.fixture
def workflows(tmp_path):
    for device in [*PRESETS, "cuda:1", "a: b # c"]:
        for engine, is_package in (("vllm", True), ("transformers", False)):
            text = starter_workflow(device, engine, is_package=is_package)
            (tmp_path / f"{len(list(tmp_path.iterdir()))}.yml").write_text(text)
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
    files = [path for folder in ("scripts", ".ci") for path in (ROOT / folder).iterdir()]
    scripts = [f for f in files if f.is_file() and re.match(rb"#!.*sh\n", f.read_bytes())]
    assert ROOT / ".ci/run" in scripts
    assert output_of(shellcheck, *scripts) == ""
    for step in (step for action in ACTIONS.values() for step in load(action)["runs"]["steps"]):
        assert output_of(shellcheck, "--shell=bash", "-", input=step["run"]) == ""


def test_the_examples_use_only_inputs_that_exist(workflows):
    steps = [s for path in workflows for job in load(path)["jobs"].values() for s in job["steps"]]
    ours = [step for step in steps if step.get("uses") in ACTIONS]
    assert {step["uses"] for step in ours} == set(ACTIONS)
    for step in ours:
        assert set(step["with"]) <= set(load(ACTIONS[step["uses"]])["inputs"])


def test_the_examples_make_commands_that_the_harness_takes(workflows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shards/1").mkdir(parents=True)
    (tmp_path / "shards/1/recording.jsonl").touch()
    (tmp_path / "init.json").write_text('{"targets": [{"engine": "vllm"}]}')
    commands = set()
    for path in workflows:
        # A starter workflow comes with a config file.
        config = {"config": "init.json"} if path.parent == tmp_path else {}
        steps = [step for job in load(path)["jobs"].values() for step in job["steps"]]
        for given in (
            s["with"] | config for s in steps if ACTIONS.get(s.get("uses")) == "action.yml"
        ):
            inputs = read_inputs(
                {f"INPUT_{name}": re.sub(r"\$\{\{.*?\}\}", "1", v) for name, v in given.items()}
            )
            harness, launcher = harness_arguments(inputs), container_arguments(inputs, "name")
            for name, *arguments in filter(None, (harness, launcher)):
                main.get_command(None, name).make_context(name, arguments)
                commands.add(name)
    assert commands == {"container", "run", "record", "score", "merge"}


def test_every_input_that_is_passed_on_is_a_flag():
    names = set(load("action.yml")["inputs"]) - {"args", "recordings", "command", "base-image"}
    inputs = {**dict.fromkeys(names, "1"), "command": "run"}
    for name, *arguments in (harness_arguments(inputs), container_arguments(inputs, "name")):
        flags = {flag for option in main.get_command(None, name).params for flag in option.opts}
        assert {word.partition("=")[0] for word in arguments if word[0] == "-"} <= flags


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
    listed = re.findall(r"`([\w-]+)`", (ROOT / "docs/reference.md").read_text())
    assert {*action["inputs"], *action["outputs"]} <= set(listed)
    assert (ROOT / "docs/workflows/vllm-plugin.yml").read_text() in manual


def test_a_starter_workflow_keeps_forks_off_a_self_hosted_runner():
    for device in ("cpu", "cuda"):
        job = yaml.safe_load(starter_workflow(device))["jobs"]["conformance"]
        assert job["steps"][1]["with"]["device"] == device
        assert ("self-hosted" in job["runs-on"]) == ("if" in job) == (device != "cpu")


@pytest.mark.parametrize(("changed", "code"), [("vllm/__init__.py", 0), ("csrc/kernel.cu", 1)])
def test_init_in_a_checkout_of_vllm_never_tests_a_changed_kernel_with_mains(
    tmp_path, changed, code
):
    for name in ("vllm/__init__.py", "csrc/kernel.cu", "setup.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    init = [sys.executable, "-m", "mm_conformance", "init", "--engine=vllm", "--device=cuda"]
    output_of(*init, cwd=tmp_path)
    (written,) = tmp_path.glob(".github/workflows/*.yml")
    setup, sample = (
        load(path)["jobs"]["conformance"]["steps"][1]["with"]["setup"]
        for path in (written, "docs/workflows/vllm-itself.yml")
    )
    assert setup == sample

    history = f"""
        commit() {{ git add -A; git -c user.name=a -c user.email=a@a.example commit -qm a; }}
        git init -q; commit; git update-ref refs/remotes/origin/main HEAD
        echo changed > {changed}; commit
        pip() {{ echo "pip $* with $VLLM_USE_PRECOMPILED"; }}
    """
    done = subprocess.run(["bash", "-ec", history + setup], cwd=tmp_path, capture_output=True)
    assert (done.returncode, b"pip install -e . with 1" in done.stdout) == (code, code == 0)
