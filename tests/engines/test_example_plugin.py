"""Builds the plugin of docs/plugins.md from that page's own text, and runs its commands."""

import os
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

from mm_conformance.engines import Media, Message, Prompter, Query, Setup
from testbed.components import ROOT, SMOLVLM, downloaded
from testbed.miniatures import with_fault
from tests.real.running import assert_conforms, start

PAGE = (ROOT / "docs" / "plugins.md").read_text()
FILES = dict(re.findall(r"^`([\w.]+)`:\n\n```\w+\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))


def test_the_whole_plugin_is_under_80_lines():
    assert set(FILES) == {"mini_engine.py", "pyproject.toml", "test_mini_engine.py"}
    assert sum(len(text.splitlines()) for text in FILES.values()) < 80


@pytest.fixture(scope="module")
def plugin(llava, tmp_path_factory):
    """Where and how to run commands. It is installed beside the environment, and not into it."""
    folder = tmp_path_factory.mktemp("plugin")
    for name, text in FILES.items():
        (folder / name).write_text(text.replace(SMOLVLM, str(llava)))
    site = tmp_path_factory.mktemp("site")
    install = [ROOT / ".venvs/uv/bin/uv", "pip", "install", "--python", sys.executable, "--no-deps"]
    subprocess.run([*install, "--target", site, folder], check=True)
    return {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(site)}}


@pytest.mark.real
def test_it_passes_the_contract(plugin):
    subprocess.run([sys.executable, "-m", "pytest", "test_mini_engine.py"], check=True, **plugin)


def _run(plugin, out, *flags):
    (line,) = re.findall(r"^mm-conformance (run --engine mini .*)", PAGE, re.MULTILINE)
    command = [sys.executable, "-m", "mm_conformance", *shlex.split(line), f"--out={out}", *flags]
    return start([*command, f"--cache-dir={out.parent / 'cache'}"], out, **plugin)


@pytest.mark.real
def test_it_conforms(plugin, llava, tmp_path):
    assert_conforms(_run(plugin, tmp_path / "out", f"--model={llava}"), engine="mini")


@pytest.mark.real
@pytest.mark.slow
def test_with_hidden_states_it_fails_a_fault_and_names_the_layer(plugin, llava, tmp_path):
    (method,) = re.findall(r"(?s)```python\n(    @torch.no_grad\(\)\n    def hidden.*?)```", PAGE)
    (tmp_path / "layered.py").write_text(f"{FILES['mini_engine.py']}\n{method}")
    scale = {"layers.1.mlp.down_proj.weight": 0.25}
    flags = f"--model={llava}", f"--target-model={with_fault(llava, tmp_path / 'f', scale=scale)}"
    flags += f"--engine={tmp_path}/layered.py:MiniEngine", "--diagnosis-seconds=3600"
    outcome = _run(plugin, tmp_path / "out", *flags)
    assert outcome.code == 1
    assert {case["module"] for case in outcome.results["cases"]} == {
        "model.language_model.layers.1"
    }, outcome.output


@pytest.mark.real
def test_the_inputs_that_the_page_builds_by_hand_are_the_prompters():
    (source,) = re.findall(r"(?s)```python\n(from PIL import Image.*?)```", PAGE)
    exec(source, names := {})
    prompter = Prompter(Setup(str(downloaded(SMOLVLM))))
    picture = Media("image", np.random.default_rng(0).integers(0, 256, (90, 140, 3), np.uint8))
    turns = Message("system", ("Be brief.",)), Message("user", ("Is ", 0, " a cat?"))
    for query in (
        Query((Message("user", ("Hello.",)),)),
        Query(turns, (picture,), answer_start=" It is"),
        Query(turns, (picture,), tiles=2),
    ):
        ours, theirs = names["inputs_for"](query, prompter.processor), prompter.encode([query])
        assert ours.keys() == theirs.keys()
        assert all(ours[name].equal(theirs[name]) for name in theirs)
