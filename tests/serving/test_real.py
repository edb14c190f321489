"""`stress` and exact lengths on real engines and a real tokenizer."""

import json
import sys

import pytest

from mm_conformance.recording.entries import Answered
from mm_conformance.recording.file import Recording
from testbed import miniatures
from testbed.components import vllm_flags
from tests.engines.servers import KEY, VLLM_ENV, serving, vllm_command
from tests.real.running import start
from tests.sampling.cases import SAMPLINGS, each_parameter

pytestmark = pytest.mark.real
LENGTH, LONG = ({"case": f"serving/{name}"} for name in ("lengths", "long"))
CANCELLING = [
    [LENGTH],
    [LONG | {"cancel": 0, "salt": 1}],
    [LONG | {"salt": 1}, LENGTH | {"request": 1, "cancel": "at-once"}],
    [LENGTH | {"request": n, "at": 2 * n, "cancel": 3 if n == 1 else 99} for n in range(5)],
    [LENGTH | {"request": n, "logprobs": False} for n in range(9)],
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return miniatures.smollm2_cut(tmp_path_factory.mktemp("model"))


def command(name, folder, *flags):
    words = [sys.executable, "-m", "mm_conformance", name, f"--out={folder / 'out'}"]
    return start([*words, "--diagnosis-seconds=0", *map(str, flags)], folder / "out")


def assert_serves(folder, *flags):
    (path := folder / "schedule.json").write_text(
        json.dumps({"bursts": [{"arrivals": burst} for burst in CANCELLING]})
    )
    outcome = command("stress", folder, f"--schedule={path}", *flags)
    assert outcome.code == 0, outcome.output
    met = outcome.results["serving"][0]["conditions"]
    cancelled = [met[f"cancelled_{when}"] for when in ("at_once", "in_prefill", "in_decode")]
    assert (cancelled, met["without_logprobs"]) == ([1, 1, 1], 9), met
    assert met["arrivals_in_decode"] >= 3 and max(met["batch_sizes"]) >= 8, met


def test_vllm_takes_arrivals_and_cancellations(model, tmp_path):
    chunk = "--engine-option=max_num_batched_tokens=512"
    assert_serves(tmp_path, f"--model={model}", *vllm_flags(), chunk)


def test_vllms_server_does_too_and_takes_raw_prompts_whitespace_tools_and_sampling(model, tmp_path):
    with serving(vllm_command(model, "--dtype", "bfloat16"), tmp_path / "log", VLLM_ENV) as url:
        flags = [f"--model={model}", "--engine=openai", f"--engine-option=base_url={url}"]
        flags.append(f"--engine-env=OPENAI_API_KEY={KEY}")
        assert_serves(tmp_path, *flags)
        cases = "--only=boundary/raw-1-to-8", "--only=whitespace/*", "--only=tools/*"
        cases += tuple(f"--only={name}" for name in SAMPLINGS)
        outcome = command("run", tmp_path, "@extended", *each_parameter(tmp_path), *cases, *flags)
    assert (outcome.code, set(outcome.statuses.values())) == (0, {"pass"}), outcome.output


@pytest.mark.slow
def test_a_servers_wrong_rope_base_is_named(model, tmp_path):
    wrong = {"rope_parameters": {"rope_type": "default", "rope_theta": 10000}}
    server = vllm_command(model, "--dtype", "bfloat16", "--hf-overrides", json.dumps(wrong))
    with serving(server, tmp_path / "log", VLLM_ENV) as url:
        flags = [f"--model={model}", "--engine=openai", f"--engine-option=base_url={url}"]
        flags += [f"--engine-env=OPENAI_API_KEY={KEY}", "--diagnosis-seconds=1200"]
        outcome = command("run", tmp_path, "--only=text/sky", *flags)
    assert outcome.cases["text/sky"]["cause"] == "rope-base", outcome.output
    assert "(10000 in place of 100000)" in outcome.output


def test_the_new_tags_have_exact_lengths_on_a_text_model(model, tmp_path):
    tags = (f"--tag={tag}" for tag in ("boundary", "whitespace", "tools"))
    costly = (f"--exclude=*/{name}" for name in ("chat-2*", "chat-4*", "*-2048", "*-4096"))
    outcome = command(
        "run", tmp_path, "@extended", *tags, *costly, f"--model={model}", "--dtype=float32"
    )
    assert outcome.code == 0, outcome.output
    skipped = {case for case, status in outcome.statuses.items() if status == "skip"}
    assert skipped == {"boundary/answer-across-the-window", "boundary/image-to-256"}
    recording, seen = Recording.open(outcome.out), []
    for case in map(recording.case, outcome.statuses.keys() - skipped):
        answered = next(e for e in recording.entries_of(case.id) if isinstance(e, Answered))
        pairs = zip(case.requests, answered.answers, strict=True)
        seen += [(r.length.tokens, len(a.prompt_ids)) for r, a in pairs if r.length]
    assert {1, 8, 15, 128, 257, 1016} <= {asked for asked, _ in seen}
    assert all(asked == found for asked, found in seen)
