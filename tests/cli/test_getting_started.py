"""init, validate and doctor."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml

from mm_conformance import Config, Target, load_config
from mm_conformance.getting_started import doctor
from mm_conformance.worker.registry import installed
from testbed.fakes.project import REFERENCE, TARGET, Project


def test_what_init_writes_can_be_run(command, tmp_path):
    project = Project(tmp_path, ())
    Path("mm-conformance.json").unlink()
    assert command("init", "--engine", TARGET, "--model", "model", "--device", "cpu").exit_code == 0
    assert project.run("--reference", REFERENCE).results["counts"]["pass"] == 3


def test_init_writes_for_the_device_and_overwrites_nothing(command):
    Path("port/cases").mkdir(parents=True)
    Path("port/cases/example.json").write_text("mine")
    Path("port/cases/assets").mkdir()
    Path("port/cases/assets/coffee.jpg").symlink_to("../elsewhere")
    outcome = command("init", "port", "--engine", "vllm", "--device", "rocm")
    assert "kept  port/cases/example.json" in outcome.output
    assert Path("port/cases/example.json").read_text() == "mine"
    assert not Path("port/cases/elsewhere").exists()
    assert load_config("port/mm-conformance.json").targets == (Target(None, "vllm", "rocm"),)
    workflow = yaml.safe_load(Path("port/.github/workflows/conformance.yml").read_text())
    assert workflow["jobs"]["conformance"]["steps"][1]["with"]["device"] == "rocm"


def test_init_says_what_it_chose(command):
    output = command("init", "--engine=vllm", "--device=cpu", "--dtype=float32").output
    assert "wrote mm-conformance.json: vllm on cpu in float32" in output
    assert load_config("mm-conformance.json").targets == (Target(None, "vllm", "cpu", "float32"),)


def test_a_config_in_a_folder_above_is_not_passed_over_in_silence(command, monkeypatch):
    command("init", "--engine=vllm")
    assert "Warning" not in command("validate").output
    monkeypatch.chdir("cases/assets")
    remedy = "--config ../../mm-conformance.json"
    assert remedy in command("validate", "@smoke").output
    assert "Warning" not in command("validate", *remedy.split()).output


def test_inits_workflow_installs_the_checkout_and_uploads_the_report(command):
    Path("pyproject.toml").touch()
    Path(".gitignore").write_text("build")
    for _ in range(2):
        assert "`org` must become" in command("init", "--engine=vllm", "--device=cuda").output
    assert Path(".gitignore").read_text() == "build\n/mm-conformance-out/\n"
    workflow = yaml.safe_load(Path(".github/workflows/conformance.yml").read_text())
    _, ours, upload = (step["with"] for step in workflow["jobs"]["conformance"]["steps"])
    with_git, install = ours["setup"].splitlines()
    assert ("install --yes git" in with_git, install) == (True, "pip install -e .")
    assert (upload["name"], upload["path"]) == (ours["artifact"], "mm-conformance-out")


def test_init_names_what_is_in_its_way(command):
    assert "Did you mean 'vllm'" in command("init", "--engine", "vlm").output
    assert "as in mine.py:MyClass" in command("init", "--engine", "mine.py").output
    assert "docs/plugins.md" in command("init", "--engine", "mine.py:Mine").output
    assert not list(Path().iterdir())
    Path("cases").write_text("a file")
    outcome = command("init")
    assert (outcome.exit_code, "cases: File exists" in outcome.output) == (2, True)


def test_validate_lists_cases_without_a_model(command, tmp_path):
    project = Project(tmp_path, model="no/such-model")
    project.case("text/two", prompt="Hi", max_tokens=[1, 2], resize_factor=[1, 1], tags=["quick"])
    lines = [line.split() for line in command("validate").output.splitlines()]
    assert lines[0] == ["apple", "1", "request", "image"]
    assert lines[3] == ["text/two", "2", "requests", "quick,", "text"]
    assert command("validate", "--tag", "quick").output.endswith("1 case, no mistakes.\n")


def test_validate_names_every_broken_case(command, tmp_path):
    project = Project(tmp_path)
    project.case("apple", promt="Hi")
    project.case("birch", prompt="Hi", asset="gone.png")
    outcome = command("validate")
    assert outcome.exit_code == 2
    assert "apple.json: promt: unknown field" in outcome.output
    assert "birch.json" in outcome.output


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"known_failures": [{"case": "gone", "reason": "x"}]}, "'gone' matches no case"),
        ({"targets": [{"engine": "vlm"}]}, "Did you mean 'vllm'"),
        ({"targets": [{}, {}]}, "Give each its own `name`"),
        ({"targets": [{"declare": ["int9"]}]}, "'int9' is unknown"),
    ],
)
def test_validate_checks_the_config(command, tmp_path, config, message):
    Project(tmp_path, **config)
    outcome = command("validate")
    assert (outcome.exit_code, message in outcome.output) == (2, True)


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return folder / "bin" / "python"


def test_doctor_is_content_with_what_a_run_needs(command, tmp_path):
    Project(tmp_path)
    outcome = command("doctor", "--device", "cpu")
    assert outcome.exit_code == 0
    assert "missing" not in outcome.output.partition("Other engines")[0]
    assert "GB free" in outcome.output
    assert "no daemon answers" in outcome.output


def test_doctor_says_what_an_interpreter_lacks_and_how_to_get_it(command, bare_python):
    outcome = command("doctor", "--engine=transformers", "--engine-python", bare_python)
    assert outcome.exit_code == 3
    assert f"no transformers, torch, torchvision, numpy, PIL in {bare_python}" in outcome.output
    assert "its [transformers] extra" in outcome.output


@pytest.mark.parametrize(("python", "text"), [("nowhere", "not a program"), ("true", "as Python")])
def test_doctor_survives_an_interpreter_that_is_none(command, python, text):
    outcome = command("doctor", "--reference-python", python)
    assert (outcome.exit_code, text in outcome.output) == (3, True)


@pytest.mark.usefixtures("command")
def test_doctor_looks_for_device_files(tmp_path):
    def device():
        return doctor.examine(Config(targets=(Target(device="rocm"),)), tmp_path)["This run"][1]

    assert (device().ok, "there is no /dev/kfd" in device().text) == (False, True)
    Path("dev/dri").mkdir(parents=True)
    Path("dev/kfd").touch()
    assert "rocm" in doctor.accelerators(tmp_path)
    assert "/dev/kfd" not in device().text


def test_doctor_asks_the_docker_daemon(command, monkeypatch):
    class Daemon(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"ApiVersion": "1.44", "Version": "25.0.1"}).encode())

    with HTTPServer(("127.0.0.1", 0), Daemon) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        output = command("doctor").stdout
        server.shutdown()
    assert output.splitlines()[-1].split() == ["ok", "Docker", "25.0.1"]


def test_doctor_knows_what_every_built_in_engine_needs():
    adapters = installed("engine") | installed("reference")
    assert {n for n, at in adapters.items() if at.startswith("mm_conformance.")} == {*doctor._NEEDS}


def test_init_does_not_add_a_second_package_to_a_flat_layout(command):
    Path("engine").mkdir()
    Path("engine/__init__.py").touch()
    Path("pyproject.toml").write_text('[project]\nname = "engine"\nversion = "1"')
    command("init")
    assert [path.name for path in Path().glob("[!.]*/") if path.name.isidentifier()] == ["engine"]
    assert command("validate").exit_code == 0
