"""Ultravox and InternVL, on their makers' code. That is on no package index, so name its folder:

MMC_TEST_ULTRAVOX_CODE  ultravox/model, in github.com/fixie-ai/ultravox at 648efe7
MMC_TEST_INTERNVL_CODE  internvl_chat_gpt_oss/internvl/model/internvl_chat, in
                        github.com/OpenGVLab/InternVL at 2410d1d
"""

import os
import subprocess
from pathlib import Path

import pytest

from mm_conformance.settings.target import Target
from testbed import miniatures
from testbed.components import interpreter, missing
from tests.families.cases import cases_for, reasons, statuses

pytestmark = [pytest.mark.real, pytest.mark.slow]


@pytest.mark.parametrize(
    ("family", "modality", "weight"),
    [("ultravox", "audio", "projector.ln_post"), ("internvl", "image", "encoder.layers.0.mlp")],
)
def test_it_passes_against_itself_and_a_fault_fails(
    judge, tmp_path, monkeypatch, family, modality, weight
):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    variable, python = f"MMC_TEST_{family.upper()}_CODE", interpreter("remote-code")
    code, model = os.environ.get(variable) or missing(f"{variable} is not set"), tmp_path / family
    subprocess.run(
        [python, Path(__file__).with_name("own_code.py"), family, code, model], check=True
    )
    faulty = miniatures.with_fault(model, tmp_path / "faulty", scale={weight: 1.5})
    targets = Target("itself", python=python), Target("faulty", python=python, model=str(faulty))
    cases = cases_for("text", modality)
    results = judge(model, cases, *targets, reference_python=python, trust_remote_code=True)
    assert statuses(results, "itself") == dict.fromkeys(cases, "pass"), reasons(results)
    expected = {case: "pass" if case.startswith("text") else "fail" for case in cases}
    assert statuses(results, "faulty") == expected
