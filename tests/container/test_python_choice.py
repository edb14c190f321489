"""Which Python the install scripts take, on a machine whose `python3` is too old."""

import subprocess
import sys

import pytest

from testbed.components import ROOT, program

# It makes an environment, and answers the scripts' questions, as Python 3.10 would.
_OLD_PYTHON = """#!/bin/sh
case "$*" in
  *"(3, 11)"*) exit 1 ;;
  -V) echo Python 3.10.12 ;;
  "-m venv "*) mkdir -p "$4/bin" && cp "$0" "$4/bin/python" ;;
esac
"""


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "bin").mkdir()
    for name in ("sh", "dirname", "mkdir", "cp"):
        (path / name).symlink_to(program(name))
    (path / "python3").write_text(_OLD_PYTHON)
    (path / "python3").chmod(0o755)
    return path


def run(script, path):
    command = [path / "sh", ROOT / "scripts" / script, path.parent / "env"]
    return subprocess.run(command, env={"PATH": str(path)}, capture_output=True, text=True)


def test_a_newer_python_beside_it_is_taken(path):
    (path / "python3.12").symlink_to(sys.executable)
    assert run("install-into", path).returncode == 0
    assert (path.parent / "env/pyvenv.cfg").is_file()


def test_without_one_the_error_names_python_and_not_the_index(path):
    done = run("install-reference", path)
    assert done.returncode == 3
    assert "needs Python 3.11 or newer, so put one on PATH beside Python 3.10.12" in done.stderr
