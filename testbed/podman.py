"""Real containers with no Docker daemon and no registry: Podman, on a debootstrapped Debian."""

import os
import shutil
import ssl
import subprocess
import tempfile
import time
from pathlib import Path

import docker
import pytest

from testbed.components import ROOT, missing, program

BASE_IMAGE = "localhost/mm-conformance-test:debian"
BARE_IMAGE = "localhost/mm-conformance-test:bare"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
# PyTorch's own index is not reachable from every CI machine. uv's cache is lent to the build.
BUILD_ARGS = {"TORCH_INDEX_URL": "", "UV_NO_CACHE": "0"}

_CONTAINERS_CONF = """
[engine]
runtime = "runc"
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
netns = "host"
log_driver = "k8s-file"
"""


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}:\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout.strip()


def wait_until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)


@pytest.fixture(scope="module")
def daemon():
    """A client of Podman's Docker API socket, which DOCKER_HOST names meanwhile."""
    podman = program("podman")
    if os.geteuid() != 0:
        missing("these container tests need root")
    # A socket's path must be short, and other user ids must reach it.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        socket, conf = Path(folder, "api.sock"), Path(folder, "containers.conf")
        conf.write_text(_CONTAINERS_CONF)
        patch.setenv("CONTAINERS_CONF", str(conf))
        patch.setenv("DOCKER_HOST", f"unix://{socket}")
        service = subprocess.Popen([podman, "system", "service", "--time=0", f"unix://{socket}"])
        try:
            wait_until(socket.exists, "Podman's socket")
            client = docker.from_env()
            yield client
            client.close()
        finally:
            service.terminate()
            service.wait()


@pytest.fixture(scope="module")
def base_image(daemon):
    """Debian with Python, pip, uv and git, as engines' images have. It is kept for the next run."""
    if subprocess.run(["podman", "image", "exists", BASE_IMAGE]).returncode == 0:
        return BASE_IMAGE
    with tempfile.TemporaryDirectory() as folder:
        root, archive = Path(folder, "root"), Path(folder, "root.tar")
        packages = "--include=python3,python3-venv,python3-pip,git,ca-certificates"
        output_of(program("debootstrap"), "--variant=minbase", packages, "bookworm", root)
        shutil.copy(program("uv"), root / "usr/local/bin/uv")
        # The image trusts what this machine trusts, which a package mirror may need.
        trusted = ssl.get_default_verify_paths().cafile or CERTIFICATES
        shutil.copy(trusted, f"{root}{CERTIFICATES}")
        output_of("tar", "-C", root, "-cf", archive, ".")
        variables = [f"{name}={CERTIFICATES}" for name in ("SSL_CERT_FILE", "PIP_CERT")]
        variables.append("PATH=/usr/local/bin:/usr/bin:/bin")
        changes = [f"--change=ENV {variable}" for variable in variables]
        output_of("podman", "import", *changes, archive, BASE_IMAGE)
    return BASE_IMAGE


def lent_cache():
    """The flag with which a container installs from this machine's cache."""
    cache = output_of(program("uv"), "cache", "dir")
    Path(cache).mkdir(parents=True, exist_ok=True)
    return f"--volume={cache}:/root/.cache/uv"


def derive(base, name, lines, context, *flags):
    """An image of `base` and more lines of a Dockerfile."""
    tag = f"localhost/mm-conformance-test:{name}"
    context.mkdir(exist_ok=True)
    (context / "Dockerfile").write_text(f"FROM {base}\n{lines}\n")
    output_of("podman", "build", "--format=docker", "--network=host", *flags, "--tag", tag, context)
    return tag


def build(tag, **arguments):
    """Build the project's Dockerfile."""
    flags = [f"--build-arg={name}={value}" for name, value in {**BUILD_ARGS, **arguments}.items()]
    flags += ["--format=docker", "--network=host", lent_cache()]
    output_of("podman", "build", *flags, "--tag", tag, ROOT)
    return tag


@pytest.fixture(scope="module")
def bare_image(base_image):
    return build(BARE_IMAGE, PYTHON_IMAGE=base_image)
