"""`calibrate` on real engines and models."""

import sys

import pytest

from testbed.components import interpreter, vllm_flags
from tests.real.running import start

pytestmark = [pytest.mark.real, pytest.mark.slow]
ENGINES = {
    "transformers": list,
    "vllm": vllm_flags,
    "openvino": lambda: ["--engine=openvino", f"--engine-python={interpreter('openvino')}"],
}


@pytest.mark.parametrize("engine", ENGINES)
def test_the_verdict_holds(tmp_path, engine):
    command = [sys.executable, "-m", "mm_conformance", "calibrate", f"--out={tmp_path}"]
    outcome = start([*command, *ENGINES[engine]()], tmp_path)
    assert outcome.code == 0, outcome.output
    assert (tmp_path / "calibration.md").read_text().count("Smallest fault caught") == 4
