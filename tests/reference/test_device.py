"""--reference-device and --reference-option. torch's `lazy` device stands in for an accelerator."""

import numpy as np
import pytest
import torch

from mm_conformance.engines import Setup, SetupError
from mm_conformance.protocol.precision import Precision
from mm_conformance.protocol.reference import Job
from mm_conformance.reference import device
from mm_conformance.reference.rounding import as_tf32
from mm_conformance.reference.transformers import TransformersReference
from testbed import miniatures
from tests.real.running import run
from tests.reference.test_plain_pass import IDS, TOKENS, query


@pytest.fixture(scope="module", autouse=True)
def lazy():
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()


@pytest.mark.real
@pytest.mark.parametrize("most_bytes", [None, 1])
def test_it_scores_there_as_on_the_cpu(tmp_path, most_bytes):
    """Text only, since that device lacks operations that vision models use."""
    model, asked = str(miniatures.llama(tmp_path)), query("What is it?")
    here = TransformersReference(Setup(model))
    there = TransformersReference(Setup(model, device="lazy", most_bytes=most_bytes))
    assert there.info.device.startswith("lazy")
    for precision, noise in ((Precision(), 1e-4), (Precision(weight_bits=8), 1e-3)):
        ours, theirs = (side.score(Job(asked, TOKENS, precision), IDS) for side in (here, there))
        assert np.abs(ours.logprobs - theirs.logprobs).max() < noise


@pytest.mark.parametrize("name", ["linear", "conv2d"])
def test_a_device_that_multiplies_in_tf32_is_refused(monkeypatch, name):
    multiply = getattr(torch.nn.functional, name)

    def in_tf32(*operands):
        is_there = operands[0].device.type == "lazy"
        return multiply(*(as_tf32(each.cpu()) if is_there else each for each in operands))

    assert device.true_float32_device("lazy").type == "lazy"
    monkeypatch.setattr(torch.nn.functional, name, in_tf32)
    with pytest.raises(SetupError, match="not true float32"):
        device.true_float32_device("lazy")


@pytest.mark.real
@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--reference-device=cuda:99", "--reference-device: torch"),
        ("--reference-option=colour=1", "--reference-option: 'colour' is unknown"),
    ],
)
def test_a_mistake_exits_2_and_names_the_references_flag(tmp_path, flag, complaint):
    model = miniatures.llava(tmp_path / "model")
    outcome = run(tmp_path / "out", f"--model={model}", "--only=image/coffee", flag)
    assert outcome.code == 2
    assert complaint in outcome.output
    assert "--engine-" not in outcome.output
