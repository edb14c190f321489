"""`calibrate`, on the toy model."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from mm_conformance.calibrate.plantings import plant_in_weights
from testbed.components import ROOT
from testbed.fakes.project import Project

pytestmark = pytest.mark.lengthy

FUSSY = """
from testbed.fakes.toy import Target

class Fussy(Target):
    def __init__(self, setup):
        super().__init__(setup)
        self.toy.head *= 1 if setup.model == "model" else 1.5
"""


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def calibrate(project, *flags, **options):
    outcome = project.command("calibrate", "--model=model", *flags, **options)
    return outcome, (project.out / "calibration.md").read_text()


def test_a_healthy_engine_is_green_and_its_page_can_be_shared(project):
    secret = "--engine-env=SOME_TOKEN=hunter2hunter2"
    outcome, page = calibrate(project, secret, version="1 at /home/a b/mine", say="a value")
    assert outcome.code == 0, outcome.output
    assert page.startswith("# Calibration: the verdict holds here")
    assert "| When repeated | the same answers, bit for bit |" in page
    assert "(the engine did not batch them)" in page
    assert "| Smallest fault caught: pictures lose contrast | by " in page
    assert "Nearest to the limit for one step's error" in page
    for private in (
        "hunter2",
        "/home",
        "mine",
        str(project.folder),
        "toy.py",
        "Describe",
        "a value",
    ):
        assert private not in page


@pytest.mark.parametrize("noise", [1.9, 5])
def test_a_noisy_engine_exits_1_whatever_the_config_excuses(project, noise):
    project.configure(policy={"tolerance": 4})
    outcome, page = calibrate(project, noise=noise)
    assert (outcome.code, "too noisy" in page) == (1, True), outcome.output


def test_an_engine_that_ignores_the_faulty_checkpoint_is_not_green(project):
    save_file({"layer.o_proj.weight": torch.ones(2, 2)}, project.folder / "model/model.safetensors")
    outcome, page = calibrate(project)
    assert (outcome.code, "the strongest planted fault passes" in page.lower()) == (1, True)


def test_an_engine_that_fails_on_any_copy_is_not_green(project):
    save_file({"layer.o_proj.weight": torch.ones(2, 2)}, project.folder / "model/model.safetensors")
    (project.folder / "fussy.py").write_text(FUSSY)
    project.env["PYTHONPATH"] = str(ROOT)
    outcome, page = calibrate(project, "--engine=fussy.py:Fussy")
    assert (outcome.code, "with no fault in it" in page) == (3, True), outcome.output


def test_what_was_not_measured_is_not_shown(project):
    _, page = calibrate(project, "--accept=tokens-only", fault="tokens-only")
    assert "| When repeated | 0 of 4 answers have other tokens |" in page
    assert "Nearest to the limit" not in page


def test_with_nothing_to_plant_it_is_not_green(project):
    project.model(modalities=["text"])
    outcome, page = calibrate(project)
    assert (outcome.code, "o fault can be planted" in page) == (3, True), outcome.output


def test_a_crash_is_no_verdict_and_its_words_stay_off_the_page(project):
    outcome, page = calibrate(project, fault="raise")
    assert (outcome.code, "a kernel failed" in outcome.output) == (3, True)
    assert "a kernel failed" not in page


def test_it_tells_that_repeats_differ(project):
    outcome, page = calibrate(project, fault="nondeterminism")
    assert outcome.code == 0, outcome.output
    assert "bit for bit" not in page


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_second_row_is_scaled_in_a_copy(tmp_path, dtype):
    weights = {
        name: torch.linspace(-2, 2, 12).view(4, 3).to(dtype) for name in ("a", "o_proj.weight")
    }
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "copy").mkdir()
    assert plant_in_weights(tmp_path, tmp_path / "copy", 0.1)
    planted, kept = (load_file(f / "model.safetensors") for f in (tmp_path / "copy", tmp_path))
    assert torch.equal(planted["a"], weights["a"]) and torch.equal(kept["o_proj.weight"], kept["a"])
    ratios = (planted["o_proj.weight"].float() / weights["a"].float()).numpy()
    np.testing.assert_allclose(ratios, np.tile([[0.9], [1]], (2, 3)), atol=0.005)
