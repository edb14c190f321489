"""`fetch`, and runs without a hub. Only a stand-in on the loopback interface is contacted."""

import re
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from mm_conformance.protocol.commands import Load, LookUp
from mm_conformance.protocol.engine import Setup
from mm_conformance.protocol.hub_files import NO_WEIGHTS, Use, needed_files
from mm_conformance.worker.client import Launch
from mm_conformance.worker.kept import KeptWorkers
from mm_conformance.worker.registry import find_adapter
from testbed.fakes.project import TOY, Project
from testbed.podman import wait_until
from tests.api import hub as stand_in

# The toy, but its model is on the hub.
_FROM_THE_HUB = """
_Toy = Toy

def Toy(model):
    from huggingface_hub import hf_hub_download

    print("loading", model, flush=True)
    hf_hub_download(model, "model.safetensors")
    return _Toy(Path(hf_hub_download(model, "toy.json")).parent)
"""


@pytest.fixture
def hub(tmp_path):
    model, adapter, tower = (tmp_path / "hub" / name for name in ("model", "adapter", "tower"))
    files = {
        model: {"toy.json": "{}", "model.safetensors": "w" * 2_000_000, "onnx/model.onnx": "x"}
        | {"config.json": '{"audio_model_id": "org/tower"}', "pytorch_model.bin": "x"},
        adapter: {"adapter_config.json": "{}", "adapter_model.safetensors": "a"},
        tower: {"config.json": "{}", "model.safetensors": "t"},
    }
    for folder, own in files.items():
        for name, text in own.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    with stand_in.serving({f"org/{folder.name}": folder for folder in files}) as server:
        yield server


@pytest.fixture
def project(tmp_path, hub):
    (tmp_path / "on_hub.py").write_text(TOY.read_text() + _FROM_THE_HUB)
    targets = [{"name": "toy", "engine": "on_hub.py:Target"}]
    project = Project(tmp_path, model="org/model", reference="on_hub.py:Reference", targets=targets)
    project.env = {name: value for name, value in project.env.items() if not name.startswith("HF_")}
    project.env |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "no_proxy": "*"}
    return project


def downloads(hub):
    return {
        path.rpartition("/")[2]
        for method, path in hub.seen
        if method == "GET" and "/resolve/" in path
    }


def test_what_it_lists_is_enough_for_a_machine_whose_hub_is_away(project, hub, tmp_path):
    fetched = project.command("fetch", "--engine-python=/not/on/this/machine", "--device=cuda")
    assert fetched.code == 0, fetched.output
    assert "Downloading org/model: 2.0 MB" in fetched.output
    assert "#] 2.0 MB of 2.0 MB" in fetched.output
    assert downloads(hub) == {"config.json", "toy.json", "model.safetensors"}
    assert not project.out.exists()
    assert "org/model is here." in project.command("fetch").output

    (folder,) = map(Path, re.findall(r"(?m)^  (/.*) \(2.0 MB\)$", fetched.output))
    shutil.copytree(folder, tmp_path / "other/hub" / folder.name, symlinks=True)
    project.env["HF_HOME"], hub.trouble, hub.seen[:] = str(tmp_path / "other"), 503, []
    outcome = project.run()
    assert (outcome.code, len(hub.seen)) == (0, 1), (hub.seen, outcome.output)
    assert any("hub could not be reached (status 503)" in note for note in outcome.results["notes"])
    assert project.command("fetch").code == 3


@pytest.mark.lengthy
def test_a_hub_that_never_answers_is_asked_once(project, hub):
    project.command("fetch")
    hub.trouble, hub.seen[:] = "silent", []
    outcome = project.command("record")
    assert (outcome.code, len(hub.seen)) == (0, 1), (hub.seen, outcome.output)
    assert "The Hugging Face hub could not be reached" in outcome.output


def test_a_proxy_that_refuses_gets_a_note_too(project, hub):
    project.command("fetch")
    hub.trouble = 403
    assert any("(status 403)" in note for note in project.run().results["notes"])


def test_it_promises_nothing_if_it_is_told_to_stay_offline(project):
    project.command("fetch")
    project.env["HF_HUB_OFFLINE"] = "1"
    outcome = project.command("fetch")
    assert (outcome.code, "HF_HUB_OFFLINE is set" in outcome.output) == (3, True)


@pytest.mark.parametrize(("engine", "code"), [("on_hub.py:Target", 0), ("vllm", 2)])
def test_only_a_plugins_model_may_come_from_elsewhere(project, engine, code):
    assert project.command("fetch", f"--engine={engine}", "--target-model=org/own").code == code


@pytest.mark.parametrize("name", ["org/own", "store://own/model"])
def test_it_makes_no_promise_for_a_model_that_it_leaves_to_a_plugin(project, name):
    outcome = project.command("fetch", "--engine=on_hub.py:Target", f"--target-model={name}")
    assert f"Apart from {name}, this run now works offline" in outcome.output


_GATED = 401, {"X-Error-Code": "GatedRepo"}


@pytest.mark.parametrize(
    ("part", "refusal"),
    [("org/tower", (503, {})), ("org/tower", _GATED), ("model.safetensors", (403, {}))],
)
def test_a_plugins_model_that_the_hub_has_must_arrive(project, hub, part, refusal):
    project.command("fetch")
    hub.refusals[part] = refusal
    outcome = project.command("fetch", "--engine=on_hub.py:Target", "--target-model=org/tower")
    assert (outcome.code, "works offline" in outcome.output) == (2, False), outcome.output


def test_a_gated_model_without_a_token_does_not_take_the_run_offline(project, hub):
    project.command("fetch")
    hub.models["org/port"], hub.refusals["org/model"] = hub.models["org/model"], _GATED
    outcome = project.run("--engine=on_hub.py:Target", "--target-model=org/port")
    assert outcome.code == 0, outcome.output
    assert "HF_TOKEN" in project.command("fetch").output


def test_a_kept_worker_that_must_load_again_stays_offline_and_hands_over_its_log(project, hub):
    project.command("fetch")
    hub.trouble, hub.seen[:] = 503, []
    adapter = find_adapter(f"{project.folder}/on_hub.py:Reference", "reference")
    with closing(KeptWorkers(project.folder / "kept")) as workers:
        for layers in (None, 2):
            log = project.folder / f"{layers}/reference.log"
            worker = workers.start(Launch("reference", None, log, project.env))
            assert worker.call(LookUp("org/model", None), 60).unreachable
            worker.call(Load(adapter, Setup("org/model", layers=layers)), 60)
            wait_until((project.folder / "kept/reference.log").exists, "the log")
            worker.close()
            assert log.read_text() == "loading org/model\n"
    assert {path for _, path in hub.seen} == {"/org/model/resolve/main/config.json"}


def test_a_run_announces_its_download_once(project):
    assert project.run().output.count("Loading org/model will download 2.0 MB.") == 1
    assert "download" not in project.run().output


def test_a_model_that_is_nowhere_gets_the_remedy(project, hub):
    assert "cannot be fetched from" in project.command("fetch", "--model=org/other").output
    hub.trouble = 503
    outcome = project.run()
    assert (outcome.code, "run `mm-conformance fetch`" in outcome.output) == (2, True)


def test_the_adapter_and_the_models_that_remote_code_names(project):
    output = project.command("fetch", "--lora=org/adapter", "--trust-remote-code").output
    listed = set(re.findall(r"models--org--(\w+) ", output))
    assert listed == {"model", "adapter", "tower"}, output
    assert list(project.folder.glob("hf/hub/*adapter/snapshots/*/adapter_model.safetensors"))


def test_a_local_model_needs_nothing(project, hub):
    assert "downloads nothing" in project.command("fetch", "--model=model").output
    assert hub.seen == []


_FILES = (
    *("config.json", "README.md", "model-1.safetensors", "consolidated.safetensors"),
    *(
        "original/model.safetensors",
        "onnx/model.onnx",
        "onnx/model_fp16.onnx",
        "onnx/model_fp16.onnx_data",
    ),
)


@pytest.mark.parametrize(
    ("use", "weights"),
    [
        (Use(), ["model-1.safetensors"]),
        (Use("vllm"), ["model-1.safetensors", "consolidated.safetensors"]),
        (
            Use("onnxruntime", {"model": "fp16"}),
            ["onnx/model_fp16.onnx", "onnx/model_fp16.onnx_data"],
        ),
        (Use(NO_WEIGHTS), []),
    ],
)
def test_each_engine_gets_its_own_weights(use, weights):
    assert needed_files(_FILES, use) == ["config.json", *weights]
