"""Real recordings from the fault benchmark's tuning half, judged again by today's rule."""

import gzip
from pathlib import Path

import pytest

from mm_conformance.diagnose.findings import assess
from mm_conformance.policy import Policy
from mm_conformance.recording.file import Recording


@pytest.fixture
def again(tmp_path):
    def judge(name, **policy):
        packed = Path(__file__).parent / "recordings" / f"{name}.jsonl.gz"
        (tmp_path / "recording.jsonl").write_bytes(gzip.decompress(packed.read_bytes()))
        return assess(Recording.open(tmp_path), Policy(**policy))

    return judge


@pytest.mark.parametrize("name", ["sdpa", "eager-batched", "vllm-whisper"])
def test_a_healthy_engine_passes_where_equal_tokens_would_not(again, name):
    assert again(f"healthy-{name}").verdict == "pass"
    assert again(f"healthy-{name}", check="tokens").verdict == "fail"


@pytest.mark.parametrize(
    ("name", "failing", "stage", "cause"),
    [
        ("bilinear", 8, "media", "resize-filter"),
        ("int8-undeclared", 3, "language-model", "quantisation"),
        ("quick-gelu", 8, "encoder", None),
        ("stale-kv", 8, "decode", None),
        ("padding-unmasked", 7, "batch", None),
        ("repetition-penalty", 8, "output", None),
    ],
)
def test_a_fault_is_one_finding(again, name, failing, stage, cause):
    findings = again(f"faults-{name}").findings
    assert [(len(each.cases), each.stage, each.cause) for each in findings] == [
        (failing, stage, cause)
    ]


def test_a_spike_past_the_end_token_is_no_fault(again):
    """Real vLLM, 8 times its floor at one step, a hundred tokens after the answer had ended."""
    assert again("healthy-vllm-spike").verdict == "pass"


def test_int8_would_fail_as_a_bias_if_no_case_did(again):
    results = again("faults-int8-undeclared", tolerance=1.2)
    assert (results.verdict, results.counts["fail"]) == ("fail", 0)
