"""The README's two commands, and the smoke suite wherever the package is installed."""

import re
import shutil
import subprocess
import sys

import pytest

from testbed.components import ROOT, program
from testbed.podman import output_of
from tests.real.running import assert_conforms, start

pytestmark = pytest.mark.real


def in_the_readme(command):
    opening = (ROOT / "README.md").read_text()[:3000]
    assert re.search(rf"^{command}\b", opening, re.MULTILINE), f"the README lacks {command}"
    return ROOT / command


def test_the_readmes_smoke_command(tmp_path):
    command = [in_the_readme("scripts/smoke"), "--out", "elsewhere"]
    assert_conforms(start(command, tmp_path / "elsewhere", cwd=tmp_path), 5, engine="transformers")


def test_the_readmes_test_command():
    command = [in_the_readme("scripts/test"), "-q", "-p", "no:cacheprovider", "tests/media"]
    assert re.search(r"\b[1-9]\d* passed", output_of(*command, "-k", "audio", cwd=ROOT))
    assert subprocess.run([*command, "-k", "no_such_test"], cwd=ROOT).returncode != 0


@pytest.fixture
def source(tmp_path):
    """What git would have of the checkout, with any changes that are not committed yet."""
    names = output_of(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT
    )
    for name in filter(None, names.split("\0")):
        if (ROOT / name).is_file():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "source" / name)
    return tmp_path / "source"


def as_wheel(source):
    output_of(program("uv"), "build", "--out-dir", source.parent / "dist", source)
    (wheel,) = source.parent.glob("dist/*.whl")
    return wheel.as_uri()


def as_repository(source):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Start"]):
        output_of("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize(
    ("pack", "flags", "cases"),
    [
        # Without AVX-512, bfloat16 takes six times as long.
        (as_wheel, ["--dtype=float32", "--only=image/coffee", "--only=text/sky"], 2),
        pytest.param(as_repository, [], 5, marks=pytest.mark.slow),
    ],
    ids=["wheel", "repository"],
)
def test_installed_outside_the_checkout_the_smoke_suite_passes(
    tmp_path, source, pack, flags, cases
):
    uv, installed, pins = program("uv"), tmp_path / "installed", tmp_path / "pins.txt"
    pinned = (ROOT / "environments/smoke.txt").read_text().splitlines()
    pins.write_text("\n".join(line for line in pinned if "==" in line))
    output_of(uv, "venv", "--python", sys.executable, installed)
    requirement = f"mm-conformance[transformers] @ {pack(source)}"
    output_of(uv, "pip", "install", "--python", installed, "--constraints", pins, requirement)
    shutil.rmtree(source)

    command = [installed / "bin/mm-conformance", "run", *flags]
    assert_conforms(start(command, tmp_path / "mm-conformance-out", cwd=tmp_path), cases)
    shutil.rmtree(installed)
