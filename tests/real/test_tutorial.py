"""Follows docs/tutorial.md: runs its commands in order, and compares what they print."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from testbed import miniatures
from testbed.components import ROOT, SMOLVLM, program

pytestmark = pytest.mark.real

PAGE = (ROOT / "docs/tutorial.md").read_text("utf-8")
BLOCKS = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", PAGE)


def in_general(text):
    """Without the figures, and without the config file that names a miniature."""
    return re.sub(r"\d+\.\d+| --config mm-conformance.json --model \S+", "", text)


def follow(folder, blocks, prelude, env):
    """Return the exit code of each block that runs the harness."""
    codes, output = [], ""
    for language, text in blocks:
        if language == "python":
            (folder / "my_engine.py").write_text(text)
        elif language == "text":
            for line in text.splitlines():
                assert in_general(line) in in_general(output).splitlines(), output
        else:
            done = subprocess.run(
                [program("bash"), "-ec", f"{prelude}\n{text}"],
                cwd=folder,
                env=env | {"CHECKOUT": str(ROOT)},
                capture_output=True,
                text=True,
            )
            output = done.stdout + done.stderr
            if "mm-conformance run" in text:
                codes.append(done.returncode)
            else:
                assert done.returncode == 0, output
    return codes


def test_it_ends_in_a_diagnosed_failure_and_then_a_pass(tmp_path):
    """This skips the installation, and takes a miniature for the model."""
    assert "pip install" in BLOCKS[1][1]
    model = miniatures.llava(tmp_path / "model")
    (folder := tmp_path / "empty").mkdir()
    (folder / "mm-conformance.json").write_text(f'{{"model": "{model}"}}')
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert follow(folder, BLOCKS[2:], "", env) == [0, 1, 0]


@pytest.mark.slow
def test_it_works_as_written_from_an_empty_folder(tmp_path):
    assert BLOCKS[0] == ("sh", "CHECKOUT=/path/to/mm-conformance\n")
    prelude = "[ ! -d .venv ] || . .venv/bin/activate"
    assert follow(tmp_path, BLOCKS[1:], prelude, dict(os.environ)) == [0, 1, 0]
    assert SMOLVLM in (tmp_path / "mm-conformance-out/summary.md").read_text("utf-8")
    shutil.rmtree(tmp_path / ".venv")


def test_the_readme_and_the_manual_show_the_tutorials_failure():
    failure = next(text for _, text in BLOCKS if "Stage media" in text)
    assert failure in (ROOT / "docs/failures.md").read_text("utf-8")
    assert failure.splitlines()[1].strip() in (ROOT / "README.md").read_text("utf-8")
