"""Chat templates that print the date or refuse a turn, and processors that cut their media."""

import json
import shutil
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest

from mm_conformance.run.dates import dates_in
from testbed import miniatures
from testbed.components import SMOLLM2, WHISPER, downloaded
from tests.media.samples import sound
from tests.real.running import answers, assert_conforms, run

pytestmark = pytest.mark.real

DATED = (
    "{% if strftime_now is defined %}{% set day = strftime_now('%d %b %Y') %}"
    "{% else %}{% set day = '26 Jul 2024' %}{% endif %}"
    "{% if messages[0].role != 'user' %}{{ raise_exception('The user begins') }}{% endif %}"
    "<|im_start|>system\nToday is {{ day }}.<|im_end|>\n{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
# Their dates always differ.
WEST, EAST = "WWW+12", "EEE-12"
OWN_CLOCK = """
from dataclasses import replace
from mm_conformance.engines.transformers.target import TransformersEngine

class Server(TransformersEngine):
    def generate(self, queries):
        answers = super().generate([replace(query, date={date!r}) for query in queries])
        return [replace(answer, **{hidden!r}) for answer in answers]
"""


@pytest.fixture(scope="module")
def dated(tmp_path_factory):
    """The flags for real SmolLM2 with a dated template."""
    folder = tmp_path_factory.mktemp("dated")
    model = shutil.copytree(downloaded(SMOLLM2), folder / "model")
    settings = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": DATED}))
    (folder / "day.json").write_text('{"prompt": "What is the date today?", "max_tokens": 12}')
    return [folder / "day.json", f"--model={model}", "--dtype=float32"]


@pytest.mark.slow
def test_a_dated_template_passes_across_midnight_warm_and_cold(dated, tmp_path, monkeypatch):
    prompts = []
    for zone, cache in ((WEST, "warm"), (EAST, "warm"), (WEST, "cold")):
        monkeypatch.setenv("TZ", zone)
        # The engine's own clock is on the other side of midnight.
        other = f"--engine-env=TZ={EAST if zone == WEST else WEST}"
        outcome = run(tmp_path / "out", *dated, other, f"--cache-dir={tmp_path / cache}")
        assert_conforms(outcome, 1)
        assert "own clock" not in outcome.output
        prompts.append(answers(outcome, "day")[0].prompt_ids)
    assert prompts[0] == prompts[2] != prompts[1]


TOMORROW = (datetime.now(timezone.utc) + timedelta(1)).date().isoformat()
FAR = f"{int(TOMORROW[:4]) + 4}-03-04"


@pytest.mark.parametrize(
    ("date", "hidden", "code"),
    [(TOMORROW, {}, 0), (TOMORROW, {"prompt_ids": None}, 0), ("2024-07-26", {}, 1), (FAR, {}, 1)],
    ids=["its own", "with no prompt ids", "the template's fallback", "years from today"],
)
def test_a_server_is_judged_with_the_date_that_it_used(dated, tmp_path, date, hidden, code):
    (tmp_path / "server.py").write_text(OWN_CLOCK.format(date=date, hidden=hidden))
    flags = [f"--engine={tmp_path}/server.py:Server", "--accept=no-prompt-ids"]
    outcome = run(tmp_path / "out", *dated, *flags)
    assert outcome.code == code, outcome.output


def test_a_time_of_day_is_found_too():
    template = """{{ strftime_now("%B %-d, %Y at %H:%M") }}"""
    found = dates_in("It is March 4, 2031 at 09:05.", template, "2031-03-03")
    assert found[0] == "2031-03-04T09:05:00"


def test_a_refused_system_turn_is_folded_and_another_refusal_is_no_crash(dated, tmp_path):
    for first in ("system", "assistant"):
        turns = [{"role": role, "content": "Be brief."} for role in (first, "user")]
        (tmp_path / f"{first}.json").write_text(json.dumps({"messages": turns, "max_tokens": 4}))
    outcome = run(tmp_path / "out", tmp_path / "system.json", tmp_path / "assistant.json", *dated)
    reason = outcome.cases["assistant"]["reason"]
    assert reason.startswith("the reference refused it: the model's chat template refuses")
    assert outcome.statuses == {"system": "pass", "assistant": "error", "day": "pass"}
    assert outcome.output.count("Starting transformers") == 1


@pytest.mark.parametrize("build", [lambda _: WHISPER, miniatures.qwen2_audio])
def test_a_sound_that_the_processor_would_cut_is_an_error(tmp_path, build):
    (tmp_path / "cases").mkdir()
    for seconds in (30, 45):
        noise = np.random.default_rng(0).normal(0, 0.1, (1, 16000 * seconds)).astype(np.float32)
        (tmp_path / f"cases/{seconds}.wav").write_bytes(sound(noise, 16000))
        case = {"asset": f"{seconds}.wav", "max_tokens": 2}
        (tmp_path / f"cases/{seconds}.json").write_text(json.dumps(case))
    model = build(tmp_path / "model")
    outcome = run(tmp_path / "out", tmp_path / "cases", f"--model={model}", "--dtype=float32")
    assert (outcome.code, outcome.statuses) == (2, {"30": "pass", "45": "error"}), outcome.output
    assert "only the first 30 seconds" in outcome.cases["45"]["reason"]


def test_a_folder_without_weights_is_bad_input(dated, tmp_path):
    leave_out = shutil.ignore_patterns("*.safetensors")
    model = shutil.copytree(downloaded(SMOLLM2), tmp_path / "model", ignore=leave_out)
    assert run(tmp_path / "out", *dated, f"--model={model}").code == 2
