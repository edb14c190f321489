"""The launcher on a real daemon, with an image that runs its argument in a shell."""

import io
import json
import os
import signal
import socket
import subprocess
import sys
import tarfile
from contextlib import closing

import pytest
from docker.errors import APIError

from mm_conformance.checkout.archive import add_file
from mm_conformance.container.daemon import connect, run_container
from mm_conformance.container.image import BuildRecipe, build
from mm_conformance.container.options import create_options
from mm_conformance.container.plan import make_plan
from mm_conformance.container.sharing import with_stand_ins
from testbed.components import program
from testbed.podman import derive, output_of, wait_until

pytestmark = pytest.mark.real

OUT = "mm-conformance-out"
REPORT = f"echo {{}} > {OUT}/results.json"


@pytest.fixture(scope="module")
def shell_image(base_image, tmp_path_factory):
    entrypoint = json.dumps(["sh", "-c", 'eval "$1"'])
    return derive(base_image, "shell", f"ENTRYPOINT {entrypoint}", tmp_path_factory.mktemp("shell"))


@pytest.fixture
def start(daemon, shell_image, tmp_path, monkeypatch):
    (tmp_path / "checkout").mkdir()
    monkeypatch.chdir(tmp_path / "checkout")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "models"))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    monkeypatch.setenv("MM_CONFORMANCE_CACHE_DIR", str(tmp_path / "cache"))

    def launcher(script, *flags, image=shell_image):
        command = [sys.executable, "-m", "mm_conformance", "container", "--image", image]
        command += ["--pull", "missing"]
        command += ["--name", f"mm-conformance-test-{os.getpid()}", *flags, "run", script]
        return subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )

    yield launcher
    assert daemon.containers.list(all=True, filters={"name": f"test-{os.getpid()}"}) == []


def finish(process):
    output = process.communicate(timeout=120)[0]
    return process.returncode, output


@pytest.mark.parametrize("code", [0, 1, 2, 3])
def test_the_harnesss_exit_code_and_log_come_through(start, code):
    script = f"echo out; printf 'no line end'; {REPORT}; exit {code}"
    assert finish(start(script)) == (code, "out\nno line end\n")


def test_the_exit_code_stands_if_the_container_cannot_be_removed(daemon, shell_image, monkeypatch):
    def remove_and_fail(*args, remove=daemon.api.remove_container, **kwargs):
        remove(*args, **kwargs)
        raise APIError("", explanation="the device is busy")

    monkeypatch.setattr(daemon.api, "remove_container", remove_and_fail)
    assert run_container(daemon, shell_image, ["run", "true"], {}, (lines := []).append) == 0
    assert lines[-1].endswith("could not be removed: the device is busy")


def test_an_archives_padding_does_not_break_podmans_pipe(daemon, shell_image):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        add_file(archive, "given", b"whole")
    # With more padding than a pipe holds, the rare race is lost every time.
    padded, lines = io.BytesIO(content.getvalue() + bytes(1 << 18)), []
    command = ["run", "cat /given"]
    assert run_container(daemon, shell_image, command, {}, lines.append, archive=padded) == 0
    assert lines == ["whole"]


def test_no_line_depends_on_the_daemons_log(daemon, shell_image):
    lines, options = [], {"log_config": {"type": "none"}}
    assert run_container(daemon, shell_image, ["run", "seq 100000"], options, lines.append) == 0
    assert lines == [str(number + 1) for number in range(100000)]


@pytest.mark.parametrize(
    ("script", "message"),
    [("exit 0", "left no results"), ("exit 1", "left no results"), ("exit 137", "memory")],
)
def test_any_other_ending_is_not_a_verdict(start, script, message):
    assert finish(start(REPORT))[0] == 0
    code, output = finish(start(script))
    assert (code, output.count("\n")) == (3, 1)
    assert message in output


def test_tokens(start, monkeypatch, tmp_path):
    monkeypatch.setenv("GITHUB_TOKEN", "the-job-token")
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    (tmp_path / "checkout/.git").mkdir()
    (tmp_path / "checkout/.git/config").write_text("extraheader = the-job-token")
    script = f"env > {OUT}/seen; cat .git/config >> {OUT}/seen; {REPORT}; echo ::error::$HF_TOKEN"
    code, output = finish(start(script))
    seen = (tmp_path / "checkout" / OUT / "seen").read_text()
    assert "HF_TOKEN=hf_0123456789" in seen
    assert "the-job-token" not in seen
    assert code == 0
    assert ": :error::***" in output.splitlines()


def test_a_device_is_passed(start):
    script = f"test -c /dev/fuse && {REPORT}"
    assert finish(start(script))[0] == 3
    assert finish(start(script, "--docker-args=--device /dev/fuse"))[0] == 0


def test_the_dry_runs_command_does_the_same(start, tmp_path):
    program("docker")
    script = f"df --output=size /dev/shm; id -G; echo $A; pwd; {REPORT}"
    flags = "--docker-args=--shm-size 1g --group-add 109 -e 'A=b c'"
    code, output = finish(start(script, flags))
    assert code == 0, output
    assert output.split() == f"1K-blocks 1048576 0 109 b c {tmp_path}/checkout".split()
    assert output_of("sh", "-c", finish(start(script, flags, "--dry-run"))[1]) == output.strip()


def test_what_another_user_wrote_is_handed_back(start, tmp_path):
    out = tmp_path / "checkout" / OUT
    out.mkdir()
    out.chmod(0o777)
    code, output = finish(start(f"{REPORT}; touch stray; id -u", "--docker-args=--user 2000"))
    assert code == 0
    assert "2000" in output.split()
    assert (out / "results.json").stat().st_uid == os.getuid()
    assert not (tmp_path / "checkout/stray").exists()


@pytest.mark.parametrize(
    ("number", "on_signal", "has_report"),
    [(signal.SIGINT, f"{REPORT}; exit 0", True), (signal.SIGTERM, "", False)],
    ids=["obeys", "hangs"],
)
def test_cancelling_removes_the_container(start, tmp_path, number, on_signal, has_report):
    out = tmp_path / "checkout" / OUT
    process = start(f"trap '{on_signal}' TERM; touch {OUT}/up; while :; do sleep 0.1; done")
    wait_until((out / "up").exists, "the container")
    process.send_signal(number)
    assert finish(process) == (3, "Error: interrupted; the container was removed\n")
    assert (out / "results.json").exists() == has_report


def test_a_failed_pull_is_one_line(start):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        image = f"127.0.0.1:{unlistening.getsockname()[1]}/absent:1"
        code, output = finish(start("", image=image))
    assert (code, len(output.splitlines())) == (3, 2)
    assert output.startswith(f"Pulling {image}\nError: could not pull {image}")


def test_a_credential_helper_that_is_broken_does_not_stop_a_build(start, base_image, tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "Dockerfile").write_text(f"FROM {base_image}\nENV BUILT=1\n")
    (tmp_path / "config.json").write_text('{"credHelpers": {"registry.example": "absent"}}')
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCKER_CONFIG", str(tmp_path))
        with closing(connect()) as client:
            image = build(client, BuildRecipe(source, {"TEST": "1"}, None), lambda _: None)
            assert "BUILT=1" in client.images.get(image).attrs["Config"]["Env"]


def test_a_cache_that_the_daemon_cannot_see_gets_a_stand_in(
    start, daemon, shell_image, tmp_path, monkeypatch
):
    """Docker refuses to bind what its own machine lacks. Podman would make the folder."""
    monkeypatch.setenv("RUNNER_TEMP", str(tmp_path / "checkout"))
    create = daemon.api.create_container

    def beside_a_runner(*arguments, host_config, **more):
        if any("/checkout" not in mount["Source"] for mount in host_config["Mounts"]):
            raise APIError("bind source path does not exist")
        return create(*arguments, host_config=host_config, **more)

    monkeypatch.setattr(daemon.api, "create_container", beside_a_runner)
    said, plan = [], make_plan(["run"], [], preset="none", name="n")
    moved = with_stand_ins(daemon, shell_image, plan, said.append)
    before, after = (create_options(each.flags, {})["mounts"] for each in (plan, moved))
    assert [mount["Target"] for mount in after] == [mount["Target"] for mount in before]
    assert all("/checkout" in mount["Source"] for mount in after)
    assert f"cannot see {tmp_path}/models" in said[0]
