"""On a cold run, a built-in target imports its libraries while the reference imports its own."""

import pytest

from mm_conformance.recording.entries import TargetLoaded
from mm_conformance.recording.file import Recording
from testbed import miniatures
from testbed.fakes.project import Project

pytestmark = pytest.mark.real

# Each interpreter runs this as it starts. The engine's also notes when it was started.
NOTES_THE_START = """
import os
from pathlib import Path
if os.environ.get("IS_ENGINE"):
    early = not Path("mm-conformance-out/recording.jsonl").exists()
    with open("starts", "a") as starts:
        starts.write("early " if early else "late ")
"""
# The engine's clock jumps by a thousand seconds when torch is imported.
SLOW_TORCH = """
import sys, time
time.monotonic = lambda now=time.monotonic: now() + 1000 * ("torch" in sys.modules)
"""


@pytest.fixture
def project(tmp_path):
    miniatures.llava(tmp_path / "llava")
    targets = [{"env": {"IS_ENGINE": "1", "PYTHONPATH": str(tmp_path / "site")}}]
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(NOTES_THE_START)
    return Project(tmp_path, ["apple"], model="llava", reference="transformers", targets=targets)


def test_the_early_process_answers_and_is_the_same_engine_as_a_late_one(project):
    cold = project.run()
    assert cold.code == 0, cold.output
    resumed = project.run("--resume")
    assert resumed.code == 0, resumed.output
    assert (project.folder / "starts").read_text() == "early late "
    assert not project.processes()


def test_an_import_that_fails_is_the_targets_error_and_is_not_tried_again(project):
    (project.folder / "site/torch.py").write_text(
        "open('tries', 'a').write('x'); import a_missing_library"
    )
    outcome = project.run()
    assert (outcome.code, "has no module a_missing_library" in outcome.output) == (2, True)
    assert (project.folder / "tries").read_text() == "x"


def test_the_early_process_ends_if_the_reference_refuses_the_model(project):
    outcome = project.run("--reference-option", "variant=other")
    assert (outcome.code, "would change which weights" in outcome.output) == (2, True)
    assert (project.folder / "starts").read_text() == "early "
    assert not project.processes()


def test_the_time_of_the_load_includes_the_early_import(project):
    (project.folder / "site/sitecustomize.py").write_text(SLOW_TORCH)
    outcome = project.run()
    (loaded,) = Recording.open(outcome.out).of_type(TargetLoaded)
    assert loaded.seconds > 1000
