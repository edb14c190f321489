"""Real recordings from the fault benchmark's tuning half, judged again by today's rule."""

import gzip
from pathlib import Path

import pytest

from benchmarks.verdict import ledger
from benchmarks.verdict.outcomes import outcome_of
from benchmarks.verdict.runs import all_runs
from benchmarks.verdict.tables import page
from mm_conformance.diagnose.findings import assess
from mm_conformance.recording.file import Recording
from mm_conformance.settings.policy import Policy


def unpack(name, folder):
    packed = Path(__file__).parent / "recordings" / f"{name}.jsonl.gz"
    (folder / "recording.jsonl").write_bytes(gzip.decompress(packed.read_bytes()))
    return folder


@pytest.fixture
def again(tmp_path):
    def judge(name, **policy):
        return assess(Recording.open(unpack(name, tmp_path)), Policy(**policy))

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


def test_the_benchmark_makes_its_tables_from_the_ledger_alone(tmp_path):
    for group, name in ("faults", "int8-undeclared"), ("healthy", "sdpa"):
        outcome = outcome_of(unpack(f"{group}-{name}", tmp_path))
        finished = ledger.Finished(f"{group}/tuning/{name}", "0123abc", "AVX2", outcome)
        ledger.append(tmp_path / "ledger.jsonl", finished)
    tables = page(list(all_runs()), ledger.read(tmp_path / "ledger.jsonl"))
    assert "| int8-undeclared | 2.26 | 3/8 | 3/8 | 0/8 | 3/8 | language-model | quantis" in tables
    assert "| sdpa | 30 | 1.05 | 1.68 | pass | 0 | 6 | 0 | 2 |" in tables
