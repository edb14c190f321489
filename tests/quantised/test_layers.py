"""With 4-bit activations, the verdict compares the layers."""

import pytest

from mm_conformance.recording.file import FILE_NAME
from testbed.quantised import checkpoints
from testbed.quantised.engine import ENGINE
from tests.engines.running import TEXT, TEXT_BATCH, assert_passes, cases_of, described, ladder
from tests.real.running import start

pytestmark = pytest.mark.real
CASES = {"text": TEXT, "batch": TEXT_BATCH}


@pytest.fixture(scope="module")
def outcome(stored, sources, tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers")
    plain = checkpoints.dequantised(sources["ct-nvfp4"], stored["ct-nvfp4"], folder / "plain")

    def emulated(**options):
        return {"engine": ENGINE, "model": plain, "options": {"rounding": "nvfp4", **options}}

    targets = {
        "library": {},
        "weights-only": emulated(rounding="none"),
        "own-scales": emulated(),
        "one-module": emulated(scaled=r"1\.self_attn\.k_proj"),
        "decoding": emulated(scaled="down_proj", only_decoding=True),
        "opaque": emulated(scaled=r"0\.mlp\.(up|down)", opaque=True),
        "compiled": emulated(compiled=True),
    }
    return ladder(folder, stored["ct-nvfp4"], targets, cases=CASES, dtype="bfloat16")


def test_every_correct_way_to_round_passes_with_nothing_accepted(outcome):
    assert_passes(outcome, "library", "weights-only", "own-scales")


@pytest.mark.parametrize(
    ("target", "module", "stage"),
    [
        ("one-module", "model.layers.1.self_attn.k_proj", "language-model"),
        ("decoding", "model.layers.0.mlp.down_proj", "decode"),
        ("opaque", "model.layers.0", "language-model"),
    ],
)
def test_scales_at_seven_eighths_fail_and_are_placed(outcome, target, module, stage):
    case = cases_of(outcome, target)["text"]
    assert (case["status"], case["module"], case["stage"]) == ("fail", module, stage)
    assert f"the output of `{module}` is" in outcome.output


def test_an_engine_that_cannot_be_traced_as_it_runs_is_weak_evidence(outcome):
    assert described(outcome, "compiled")["verdict"] == "error"
    assert cases_of(outcome, "compiled")["text"]["weaknesses"] == ["coarse-floor"]
    assert "pass --engine-option eager=true" in outcome.output


def test_the_recording_alone_gives_the_same_verdicts(outcome, tmp_path):
    command = "mm-conformance", "judge", outcome.out / FILE_NAME, f"--out={tmp_path}"
    again = start(command, tmp_path)
    assert [c["status"] for c in again.results["cases"]] == [
        c["status"] for c in outcome.results["cases"]
    ]
    assert not list(outcome.out.glob(".mm-conformance-traces"))
