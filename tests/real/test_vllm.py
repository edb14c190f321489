"""Real vLLM with real weights."""

import psutil
import pytest

from testbed.components import SMOLLM2, WHISPER, vllm_flags
from tests.real.running import answers, assert_conforms, only, run

pytestmark = pytest.mark.real

SMOKE = ("batch/two-photographs", "image/astronaut", "image/coffee", "image/invoice", "text/sky")
# Less than the 64 tokens of one image.
CHUNK = 48


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """One start serves several tests: float32, two requests at a time, and prefills in chunks."""
    return run(
        tmp_path_factory.mktemp("crowded"),
        *("@smoke", "@standard"),
        *only(*SMOKE, "multi/unequal-sizes", "batch/staggered", "batch/long-and-short"),
        *vllm_flags(),
        *("--device=cpu", "--dtype=float32", "--engine-option=max_num_seqs=2"),
        f"--engine-option=max_num_batched_tokens={CHUNK}",
    )


@pytest.mark.parametrize(
    "cases",
    [("image/coffee", "text/sky"), pytest.param(SMOKE, marks=pytest.mark.slow)],
    ids=["part", "whole"],
)
def test_the_smoke_suite_passes_in_bfloat16(tmp_path, cases):
    outcome = run(tmp_path, *only(*cases), *vllm_flags())
    assert_conforms(outcome, engine="vllm", device="cpu", dtype="bfloat16")
    assert set(outcome.statuses) == set(cases)


def test_the_smoke_suite_several_images_and_batches_pass_in_float32(crowded):
    assert_conforms(crowded, len(SMOKE) + 3, engine="vllm", device="cpu", dtype="float32")


def test_requests_share_a_batch_and_join_it_as_others_leave(crowded):
    found = answers(crowded, "batch/staggered")
    short, long, third, _ = (answer.statistics for answer in found)
    # A step gives each request in the batch one token.
    assert short["engine_steps"] < sum(len(answer.tokens) for answer in found)
    assert long["first_token_ts"] < short["last_token_ts"] < third["scheduled_ts"]
    assert third["last_token_ts"] < long["last_token_ts"]


def test_a_prefill_is_split(crowded):
    short, long = answers(crowded, "batch/long-and-short")
    # Between the long prompt's first step and its first token, the other gave a whole answer.
    assert len(short.tokens) > 2
    assert long.statistics["scheduled_ts"] < short.statistics["first_token_ts"]
    assert short.statistics["last_token_ts"] < long.statistics["first_token_ts"]


@pytest.mark.slow
def test_whisper_passes(tmp_path):
    cases = only("audio/mixed-lengths", "audio/rate-22k", "audio/stereo-48k-file")
    outcome = run(tmp_path, "@standard", *cases, f"--model={WHISPER}", *vllm_flags())
    assert_conforms(outcome, 3, engine="vllm")


@pytest.mark.slow
def test_the_default_of_several_processes_passes_and_leaves_none(tmp_path):
    flags = [*vllm_flags(one_process=False), f"--engine-env=MMC_TEST_MARK={tmp_path}"]
    outcome = run(
        tmp_path, "@standard", "--tag=text", f"--model={SMOLLM2}", "--accept=no-media", *flags
    )
    assert_conforms(outcome, engine="vllm")
    assert "EngineCore" in (tmp_path / "logs/vllm.log").read_text()
    # vLLM renames its processes, which can overwrite their environment.
    left = [
        process.info["name"]
        for process in psutil.process_iter(["name", "environ", "open_files"])
        if (process.info["environ"] or {}).get("MMC_TEST_MARK") == str(tmp_path)
        or any(file.path.startswith(str(tmp_path)) for file in process.info["open_files"] or ())
    ]
    assert left == []


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--engine-option=max_num_seq=2", "does not know 'max_num_seq'"),
        ("--device=cuda", "runs on cpu, not on cuda"),
        pytest.param("--engine-option=max_num_seqs=many", "max_num_seqs", marks=pytest.mark.slow),
    ],
    ids=["unknown-option", "absent-device", "bad-value"],
)
def test_bad_usage_exits_2_and_judges_nothing(tmp_path, flag, message):
    outcome = run(tmp_path, *vllm_flags(), flag)
    assert outcome.code == 2, outcome.output
    assert message in outcome.output
    assert "Traceback" not in outcome.output
    assert outcome.results["counts"]["pass"] == 0
