"""The project's Dockerfile, with real models."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants

from testbed.components import SMOLVLM, downloaded, interpreter, missing, program
from testbed.podman import BUILD_ARGS, build, derive, lent_cache, output_of

pytestmark = pytest.mark.real

# Other tests share the cores.
NO_SPINNING = "--env=OMP_WAIT_POLICY=PASSIVE"
DOCKER_ARGS = f"--docker-args=--network host {NO_SPINNING}"
QUICKER = {
    "targets": [{"dtype": "float32"}],
    "exclude": ["batch/*", "image/astronaut", "image/invoice"],
}
VLLM_IMAGE = "localhost/mm-conformance-test:vllm"
# As in vLLM's own images, the engine is in a virtual environment on PATH. As in some vendors',
# PYTHONPATH is set, and holds something that the harness must not import.
VLLM_DOCKERFILE = """
RUN apt-get update -qq && apt-get install -qq --no-install-recommends libnuma1
RUN python3 -m venv /opt/venv && cp -a /packages/. /opt/venv/lib/*/site-packages
RUN mkdir /opt/vendor && echo 'raise SystemExit(99)' > /opt/vendor/junit_xml.py
ENV PATH=/opt/venv/bin:$PATH PYTHONPATH=/opt/vendor VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 \
    VLLM_CPU_KVCACHE_SPACE=1 VLLM_CPU_OMP_THREADS_BIND=nobind VLLM_HOST_IP=127.0.0.1 \
    VLLM_ENABLE_V1_MULTIPROCESSING=0 GLOO_SOCKET_IFNAME=lo TORCH_COMPILE_DISABLE=1
USER 2000
ENTRYPOINT ["vllm", "serve"]
"""
PLUGIN = """
[project]
name = "card-plugin"
version = "1"
entry-points."vllm.general_plugins".card = "card_plugin:register"

[tool.setuptools]
py-modules = ["card_plugin"]
"""
KERNEL = """
def register():
    import torch
    from vllm.model_executor.layers.activation import SiluAndMul

    def forward(self, x):
        gate, up = x.chunk(2, dim=-1)
        return torch.nn.functional.{activation}(gate) * up

    SiluAndMul.forward = forward
"""


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    downloaded(SMOLVLM)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "checkout").mkdir()
    monkeypatch.chdir(tmp_path / "checkout")
    return tmp_path / "checkout"


def results_in(folder):
    return json.loads((folder / "mm-conformance-out/results.json").read_text())


def launcher(*arguments):
    return output_of(sys.executable, "-m", "mm_conformance", "container", *arguments)


@pytest.mark.parametrize(
    "config", [QUICKER, pytest.param(None, marks=pytest.mark.slow)], ids=["part", "whole"]
)
def test_a_plain_docker_run_passes_the_smoke_suite_as_any_user(
    daemon, bare_image, checkout, config
):
    if config:
        (checkout / "mm-conformance.json").write_text(json.dumps(config))
    checkout.chmod(0o777)
    # Podman's service spins on a whole core for as long as `docker run` waits.
    flags = ["--detach", "--user=54321", NO_SPINNING, f"--volume={checkout}:/checkout"]
    # Only to spare the download.
    flags += [f"--volume={constants.HF_HUB_CACHE}:/models:ro", "--env=HF_HUB_CACHE=/models"]
    name = output_of(program("docker"), "run", *flags, "--env=HF_HUB_OFFLINE", bare_image)
    try:
        assert output_of("podman", "wait", name) == "0", daemon.containers.get(name).logs()
    finally:
        daemon.containers.get(name).remove(force=True)
    results = results_in(checkout)
    assert (results["verdict"], results["targets"][0]["device"]) == ("pass", "cpu")
    assert results["counts"]["pass"] > 1


def test_the_launcher_builds_and_runs_the_image(base_image, bare_image, checkout):
    arguments = {**BUILD_ARGS, "PYTHON_IMAGE": base_image}
    flags = [f"--build-arg={name}={value}" for name, value in arguments.items()]
    (checkout / "case.json").write_text('{"prompt": "Count to three.", "max_tokens": 4}')
    launcher(*flags, DOCKER_ARGS, "record", "case.json")
    assert "Count to three." in (checkout / "mm-conformance-out/recording.jsonl").read_text()
    assert {path.stat().st_uid for path in checkout.rglob("*")} == {os.getuid()}


def test_a_base_without_the_engine_is_an_error_and_not_a_run_of_the_reference(base_image, checkout):
    image = build("localhost/mm-conformance-test:no-engine", BASE_IMAGE=base_image)
    command = [sys.executable, "-m", "mm_conformance", "container", "--image", image]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode in (2, 3), done.stdout
    assert results_in(checkout)["verdict"] == "error"


@pytest.fixture
def vllm_base(base_image, tmp_path):
    if subprocess.run(["podman", "image", "exists", VLLM_IMAGE]).returncode != 0:
        find = "import sysconfig; print(sysconfig.get_path('purelib'))"
        packages = Path(output_of(interpreter("vllm"), "-c", find))
        if packages.parent.name != "python3.11":
            missing("the vLLM environment must have the image's Python, 3.11")
        lent = f"--volume={packages}:/packages:ro"
        derive(base_image, "vllm", VLLM_DOCKERFILE, tmp_path / "context", lent)
    return VLLM_IMAGE


@pytest.mark.slow
@pytest.mark.parametrize(("activation", "code"), [("silu", 0), ("gelu", 1)])
def test_on_a_base_with_vllm_the_checkouts_plugin_decides(vllm_base, checkout, activation, code):
    (checkout / "pyproject.toml").write_text(PLUGIN)
    (checkout / "card_plugin.py").write_text(KERNEL.format(activation=activation))
    (checkout / "case.json").write_text('{"prompt": "Tell a story.", "max_tokens": 24}')
    command = [sys.executable, "-m", "mm_conformance", "container", "--base-image", vllm_base]
    command += [f"--build-arg={name}={value}" for name, value in BUILD_ARGS.items()]
    command += [f"{DOCKER_ARGS} {lent_cache()}", "--setup=pip install -e .", "run", "case.json"]
    command += ["--engine=vllm", "--device=cpu", "--diagnosis-seconds=0", "--accept=no-media"]
    options = ["enforce_eager=true", "distributed_executor_backend=uni"]
    command += [f"--engine-option={option}" for option in options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    results = results_in(checkout)
    imported = {package["name"]: package for package in results["imported"]}
    assert imported["vllm"]["path"].startswith("/opt/venv/")
    assert imported["card_plugin"]["relation"] == "itself"
    (caution,) = results["cautions"]
    assert "--accept no-media" in caution
