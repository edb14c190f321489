"""With 4-bit activations, the verdict compares the layers."""

import pytest

from mm_conformance.recording.file import FILE_NAME
from testbed.quantised import checkpoints
from testbed.quantised.engine import ENGINE
from tests.engines.running import (
    TEXT,
    TEXT_BATCH,
    assert_passes,
    assert_stopped,
    cases_of,
    described,
    ladder,
)
from tests.real.running import start

pytestmark = pytest.mark.real
CASES = {"text": TEXT, "batch": TEXT_BATCH}


def judged(stored, sources, folder, emulations, *flags, cases=CASES, **targets):
    """`emulations` has the options of each target on the emulating engine."""
    plain = checkpoints.dequantised(sources["ct-nvfp4"], stored["ct-nvfp4"], folder / "plain")
    for name, options in emulations.items():
        targets[name] = {
            "engine": ENGINE,
            "model": plain,
            "options": {"rounding": "nvfp4", **options},
        }
    return ladder(folder, stored["ct-nvfp4"], targets, *flags, cases=cases, dtype="bfloat16")


def assert_placed(outcome, target, module, stage):
    case = cases_of(outcome, target)["text"]
    assert (case["status"], case["module"], case["stage"]) == ("fail", module, stage)
    assert f"the output of `{module}` is" in outcome.output


@pytest.fixture(scope="module")
def outcome(stored, sources, tmp_path_factory):
    emulations = {
        "one-module": {"scaled": r"1\.self_attn\.k_proj"},
        "batched": {"scaled": "down_proj", "when": "batched"},
        "compiled": {"compiled": True},
    }
    return judged(stored, sources, tmp_path_factory.mktemp("layers"), emulations, library={})


def test_the_formats_own_library_passes_with_nothing_accepted(outcome):
    assert_passes(outcome, "library")


def test_one_modules_scales_at_seven_eighths_fail_and_are_placed(outcome):
    assert_placed(outcome, "one-module", "model.layers.1.self_attn.k_proj", "language-model")


@pytest.mark.slow
def test_other_correct_roundings_pass_and_better_hidden_faults_fail(stored, sources, tmp_path):
    emulations = {
        "weights-only": {"rounding": "none"},
        "own-scales": {},
        "decoding": {"scaled": "down_proj", "when": "decoding"},
        "opaque": {"scaled": r"0\.mlp\.(up|down)", "opaque": True},
    }
    outcome = judged(stored, sources, tmp_path, emulations)
    assert_passes(outcome, "weights-only", "own-scales")
    assert_placed(outcome, "decoding", "model.layers.0.mlp.down_proj", "decode")
    assert_placed(outcome, "opaque", "model.layers.0", "language-model")


@pytest.mark.slow
def test_no_cause_is_named_that_would_leave_the_wrong_module_right(stored, sources, tmp_path):
    """Within the coarse floor, a larger epsilon in the norms looks like smaller projections."""
    requests = [{"prompt": "Explain bread"}, {"prompt": "Sing at length about bread please"}]
    cases = {"text": {"requests": requests, "max_tokens": 12}}
    emulations = {"all": {"scaled": "proj"}}
    outcome = judged(stored, sources, tmp_path, emulations, "--diagnosis-seconds=600", cases=cases)
    assert cases_of(outcome, "all")["text"]["cause"] is None
    assert_placed(outcome, "all", "model.layers.0.self_attn.q_proj", "language-model")


def test_a_kernel_that_only_a_batch_takes_is_compared_too(outcome):
    cases = cases_of(outcome, "batched")
    assert (cases["text"]["status"], cases["batch"]["status"]) == ("pass", "fail")
    assert cases["batch"]["stage"] == "batch"


@pytest.mark.slow
def test_an_engine_that_dies_while_it_is_traced_has_crashed(stored, sources, tmp_path):
    outcome = judged(stored, sources, tmp_path, {"t": {"dies": True}}, "--accept=coarse-floor")
    assert_stopped(outcome, "t", "killed by SIGABRT")


@pytest.mark.slow
def test_a_batch_of_equal_requests_is_no_more_evidence_than_one(stored, sources, tmp_path):
    cases = {"same": {"requests": [{"prompt": "Hi"}] * 32, "max_tokens": 2}}
    assert_passes(judged(stored, sources, tmp_path, {"t": {}}, cases=cases), "t")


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
