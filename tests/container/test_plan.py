import json
import os
import shlex
import stat
import subprocess
import sys

import pytest
from click.testing import CliRunner

from mm_conformance.cli.container import PRESET_NAMES
from mm_conformance.cli.main import main
from mm_conformance.container.flags import parse_flags
from mm_conformance.container.options import create_options
from mm_conformance.container.plan import make_plan
from mm_conformance.container.presets import PRESETS, missing_device
from mm_conformance.errors import InputError

NODES = ["kfd", "dri/renderD128", "dri/by-path/a", "accel/accel0", "vfio/0", "nvidiactl", "neuron0"]
NODES += ["davinci0", "davinci1", "davinci_manager", "devmm_svm", "hisi_hdc"]


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    folder = tmp_path / "checkout"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path / "home"), "PATH": ""})
    # Nothing here may reach a real daemon.
    os.environ["DOCKER_HOST"] = f"unix://{tmp_path}/none"
    return folder


@pytest.fixture
def host(tmp_path):
    for node in NODES:
        (tmp_path / "dev" / node).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "dev" / node).touch()
    return tmp_path


def options(command, docker_args="", **more):
    own = parse_flags(docker_args, os.environ)
    plan = make_plan(shlex.split(command), own, **{"preset": None, "name": "n", **more})
    return create_options(plan.flags, os.environ)


def mounts(given):
    return {mount["Target"]: (mount["Source"], mount["ReadOnly"]) for mount in given["mounts"]}


def launcher(*arguments):
    return CliRunner().invoke(main, ["container", "--image", "ready", *arguments])


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("cpu", {"cap_add": ["SYS_NICE"]}),
        ("rocm", {"devices": ["/dev/kfd", "/dev/dri"], "cap_add": ["SYS_PTRACE"]}),
        ("neuron", {"devices": ["/dev/neuron0"], "cap_add": ["IPC_LOCK"]}),
        ("xpu:0", {"devices": ["/dev/dri"], "volumes": ["/dev/dri/by-path:/dev/dri/by-path:ro"]}),
        ("hpu", {"runtime": "habana", "cap_add": ["SYS_NICE"]}),
        ("npu", {"devices": [f"/dev/{node}" for node in NODES[-5:]]}),
        ("spyre", {"devices": ["/dev/vfio"]}),
        ("qaic", {"devices": ["/dev/accel/accel0"]}),
    ],
)
def test_each_device_gets_its_vendors_flags(host, device, expected):
    given = options(f"run --device {device}", root=host)
    keys = ("devices", "device_requests", "runtime", "cap_add", "volumes")
    assert {key: given[key] for key in keys if key in given} == expected


def test_the_users_choice_among_devices_replaces_the_presets(host):
    assert [r.count for r in options("run --device cuda")["device_requests"]] == [-1]
    chosen = options("run --device cuda", "--gpus device=3")["device_requests"]
    assert [request.device_ids for request in chosen] == [["3"]]
    devices = options("run --device npu", "--device /dev/davinci1", root=host)["devices"]
    assert [device for device in devices if device[-1].isdigit()] == ["/dev/davinci1"]
    os.environ["HABANA_VISIBLE_DEVICES"] = "2"
    assert options("run --device gaudi")["environment"]["HABANA_VISIBLE_DEVICES"] == "2"


def test_the_groups_that_own_the_devices_are_added(host):
    group = os.getgid() or 109
    os.chown(host / "dev/dri/renderD128", -1, group)
    assert options("run --device rocm", root=host)["group_add"] == [str(group)]
    assert "group_add" not in options("run --device rocm", root=host, rootless=True)


def test_the_card_that_nvidias_variable_names_is_the_one_that_is_asked_for():
    (request,) = options("run --device cuda", "-e NVIDIA_VISIBLE_DEVICES=1")["device_requests"]
    assert (request.device_ids, request.count) == (["1"], 0)
    os.environ["NVIDIA_VISIBLE_DEVICES"] = "2,3"
    assert options("run --device cuda")["device_requests"][0].device_ids == ["2", "3"]


@pytest.mark.parametrize(("flags", "cards"), [("", ["all"]), ("--gpus 2", ["0", "1"])])
def test_podman_is_asked_for_cards_by_their_cdi_names(flags, cards):
    requests = options("run --device cuda", flags, podman=True)["device_requests"]
    assert {request.driver for request in requests} == {"cdi"}
    assert [i for r in requests for i in r.device_ids] == [f"nvidia.com/gpu={c}" for c in cards]


def test_vllm_keeps_what_it_has_compiled(tmp_path):
    given, folder = options("run --engine vllm"), str(tmp_path / "home/.cache/vllm")
    assert (given["environment"]["VLLM_CACHE_ROOT"], mounts(given)[folder]) == (
        folder,
        (folder, False),
    )


def test_what_the_hubs_client_reads_is_passed_on(tmp_path):
    (tmp_path / "file").touch()
    files, plain = (
        ("HF_TOKEN_PATH", "REQUESTS_CA_BUNDLE"),
        ("HUGGING_FACE_HUB_TOKEN", "TRANSFORMERS_OFFLINE"),
    )
    os.environ.update(dict.fromkeys(files, str(tmp_path / "file")) | dict.fromkeys(plain, "1"))
    given = options("run")
    assert [given["environment"][name] for name in plain] == ["1", "1"]
    for name in files:
        assert mounts(given)[given["environment"][name]] == (str(tmp_path / "file"), True)


def test_more_of_what_vendors_pages_say():
    flags = "--volumes-from runner --cgroup-parent jobs -e A=${UNSET:-0,1} -e B=${HOME:-x}"
    given = options("run", flags)
    assert (given["volumes_from"], given["cgroup_parent"]) == (["runner"], "jobs")
    assert [given["environment"][name] for name in "AB"] == ["0,1", os.environ["HOME"]]


def test_a_dry_run_says_that_a_local_model_is_not_mounted(checkout, tmp_path):
    (tmp_path / "model").mkdir()
    (checkout / "mm-conformance.json").write_text('{"model": "../model"}')
    assert "model, which the config file names, is not" in launcher("--dry-run", "run").output
    flags = f"--docker-args=-v {tmp_path}/model:{tmp_path}/model:ro"
    assert "not mounted" not in launcher("--dry-run", flags, "run").output


@pytest.mark.parametrize("preset", sorted(set(PRESETS) - {"cpu", "none"}))
def test_a_missing_device_is_noticed(host, checkout, preset):
    assert missing_device(preset, host) is None
    assert missing_device(preset, checkout).startswith("/dev/")


def test_the_command_offers_every_preset():
    assert tuple(PRESETS) == PRESET_NAMES


def test_the_config_file_can_name_the_device(checkout, host):
    targets = [{"name": name, "engine": "vllm", "device": name} for name in ("cuda", "rocm")]
    (checkout / "mm-conformance.json").write_text(json.dumps({"targets": targets}))
    assert "/dev/kfd" in options("run --target rocm", root=host)["devices"]
    with pytest.raises(InputError, match="several presets"):
        options("run")
    with pytest.raises(InputError, match="'ipu' has no preset"):
        options("run --device=ipu")


def test_only_the_results_and_the_caches_are_writable(checkout, tmp_path):
    for name in ("cases, more", "model", "venv"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").touch()
    given = options(
        "run '../cases, more/file' --model=../model --engine-python ../venv/file --out results"
    )
    assert all(source == target for target, (source, _) in mounts(given).items())
    assert {os.path.relpath(path, tmp_path): ro for path, (_, ro) in mounts(given).items()} == {
        "checkout": True,
        "cases, more": True,
        "model": True,
        "checkout/results": False,
        "home/.cache/huggingface": False,
        "home/.cache/huggingface/hub": False,
        "home/.cache/mm-conformance": False,
    }


@pytest.mark.parametrize("flag", ["--only", "--exclude"])
def test_a_pattern_that_happens_to_be_a_path_is_not_mounted(tmp_path, flag):
    (tmp_path / "private").mkdir()
    assert str(tmp_path / "private") not in mounts(options(f"run {flag} ../private"))


def test_a_file_in_the_runners_own_folder_is_mounted_alone(tmp_path):
    os.environ["RUNNER_TEMP"] = str(tmp_path)
    (tmp_path / "case.json").touch()
    targets = mounts(options("run ../case.json"))
    assert str(tmp_path / "case.json") in targets
    assert str(tmp_path) not in targets


def test_the_users_mount_replaces_the_launchers(checkout):
    given = options("run", f"-v .:{checkout}")
    assert given["volumes"] == [f"{checkout}:{checkout}"]
    assert str(checkout) not in mounts(given)


def test_a_system_folder_is_not_mounted_over_the_images(monkeypatch):
    monkeypatch.chdir("/usr")
    with pytest.raises(InputError, match="/usr would hide"):
        options("run")


def test_it_runs_as_the_caller_however_the_daemon_maps_users(monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: 1234)
    assert options("run")["user"] == f"1234:{os.getgid()}"
    assert options("run", rootless=True)["user"] == "0:0"


@pytest.mark.parametrize(
    "docker_args", ["-e GITHUB_TOKEN", "-e A=x$GITHUB_TOKEN", f"-e A=ghs_{'x' * 36}"]
)
def test_a_github_token_is_refused(docker_args):
    os.environ["GITHUB_TOKEN"] = "the-job-token"
    assert "the-job-token" not in repr(options("run"))
    with pytest.raises(InputError, match="GitHub token may not enter"):
        options("run", docker_args)


def test_a_proxys_password_is_no_github_token():
    assert "hunter2" in repr(options("run", "-e MIRROR=http://me:hunter2@proxy:3128"))


def test_a_dry_run_shows_no_secret_and_makes_nothing(tmp_path):
    os.environ["HF_TOKEN"] = "hf_0123456789"
    flags = "-e HF_TOKEN=$HF_TOKEN -e AUTH=Bearer-$HF_TOKEN"
    result = launcher("--dry-run", "--docker-args", flags, "run", "--engine-env=API_KEY=k123456789")
    assert result.exit_code == 0
    assert "--env HF_TOKEN \\" in result.output
    assert "123456789" not in result.output
    assert [path.name for path in tmp_path.rglob("*")] == ["checkout"]


def test_no_daemon_is_one_line_and_leaves_no_old_results(checkout):
    (checkout / "results.json").write_text('{"format": 1, "verdict": "pass"}')
    result = launcher("run", "--out", ".")
    assert (result.exit_code, len(result.output.splitlines())) == (3, 1)
    assert "cannot reach a Docker daemon" in result.output
    assert not (checkout / "results.json").exists()


def test_a_missing_device_is_one_line():
    result = launcher("--docker-args", "--device /dev/absent0")
    assert result.exit_code == 3
    assert (
        result.output == "Error: this host has no /dev/absent0; correct or remove that --device\n"
    )


@pytest.mark.parametrize(
    ("on_host", "flags", "inside"),
    [
        ("1", "", "1"),
        ("1", "--gpus device=1", "0"),
        ("1", "-e NVIDIA_VISIBLE_DEVICES=1", "0"),
        ("10,2", """--gpus '"device=2,3,10"'""", "2,0"),
        ("2, 3", """--gpus '"device=2,3"'""", "0,1"),
        ("1", "-e NVIDIA_VISIBLE_DEVICES=GPU-5c1e,GPU-77ab", "1"),
        ("2", "--gpus device=1", None),
        ("GPU-5c1e", "--gpus device=1", "GPU-5c1e"),
        ("", "--gpus device=1", ""),
    ],
)
def test_cuda_cards_get_the_numbers_that_they_have_in_the_container(on_host, flags, inside):
    os.environ["CUDA_VISIBLE_DEVICES"] = on_host
    for podman in (False, True):
        variables = options("run --device cuda", flags, podman=podman)["environment"]
        assert variables.get("CUDA_VISIBLE_DEVICES") == inside


@pytest.mark.parametrize(("flags", "inside"), [("", "1"), ("--device /dev/davinci1", None)])
def test_other_vendors_numbers_hold_only_with_all_cards(host, flags, inside):
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "1"
    variables = options("run --device npu", flags, root=host)["environment"]
    assert variables.get("ASCEND_RT_VISIBLE_DEVICES") == inside


@pytest.mark.parametrize("is_installed", [True, False])
def test_any_user_may_add_to_flashinfers_kernels(checkout, tmp_path, is_installed):
    (kernels := tmp_path / "site/flashinfer_cubin/cubins").mkdir(mode=0o755, parents=True)
    variables = {"PATH": f"{os.path.dirname(sys.executable)}:/usr/bin:/bin"}  # noqa: PTH120
    variables |= {"PYTHONPATH": str(tmp_path / "site")} if is_installed else {}
    subprocess.run(["/bin/sh", "-ec", PRESETS["cuda"].setup], env=variables, check=True)
    assert bool(kernels.stat().st_mode & stat.S_IWOTH) == is_installed
