"""Sampled cases beside skips, known failures, shards, `record`, `stress` and speculation."""

import json
import shlex

import numpy as np
import pytest
from PIL import Image

from testbed.fakes.project import TARGET
from testbed.fakes.toy import WORDS, token_of
from tests.sampling.conftest import FORMAT, PROMPTS, sampled

pytestmark = pytest.mark.lengthy
ENOUGH = [{"temperature": 0.8}] * 3


def test_too_few_tokens_are_weak_evidence_until_that_is_accepted(project):
    sampled(project, "case", {"temperature": 0.8}, prompts=PROMPTS[0], max_tokens=8)
    outcome = project.run()
    assert (outcome.code, outcome.statuses) == (3, {"case": "pass"})
    assert "--accept few-draws" in outcome.output
    assert "too few to show a wrong temperature" in outcome.output
    assert project.command("judge", "mm-conformance-out", "--accept=few-draws").code == 0


def test_a_model_that_is_sure_of_each_token_is_weak_evidence(project):
    sampled(project, "case", *[{"temperature": 0.8, "logit_bias": {"50": 30}}] * 4)
    outcome = project.run(sampler_fault="temperature-ignored")
    assert outcome.code == 3, outcome.output
    assert outcome.results["samplers"][0]["visible"] is None


def test_json_that_is_always_cut_off_is_weak_evidence(project):
    sampled(project, "case", {"temperature": 0, "response_format": FORMAT}, max_tokens=1)
    outcome = project.run()
    assert (outcome.code, "--accept unfinished-json" in outcome.output) == (3, True)


def test_a_stop_that_no_answer_reaches_gets_a_note(project):
    sampled(project, "case", {"temperature": 0, "stop": "never"})
    outcome = project.run()
    assert (outcome.code, "no answer reached a `stop` string" in outcome.output) == (0, True)


@pytest.mark.parametrize("command", ["run", "stress"])
def test_a_plugin_with_no_sampler_says_so_and_is_never_green(project, command):
    sampled(project, "case", *ENOUGH, skip_if_unsupported=True)
    project.case("greedy", prompt="Hello.")
    load = ["--requests=40"] if command == "stress" else []
    outcome = project.command(command, f"--engine={TARGET}", *load)
    assert (outcome.code, outcome.statuses["case"], outcome.statuses["greedy"]) == (
        3,
        "error",
        "pass",
    )
    assert "only decodes greedily" in outcome.cases["case"]["reason"]


@pytest.mark.parametrize("command", ["run", "stress"])
def test_a_parameter_that_the_sampler_lacks_is_an_error_unless_the_case_may_skip(project, command):
    sampled(project, "must", {"min_p": 0.1})
    sampled(project, "may", {"min_p": 0.1}, skip_if_unsupported=True)
    load = ["--requests=10"] if command == "stress" else []
    outcome = project.command(command, *load, sampler_lacks=["min_p"])
    assert (outcome.code, outcome.statuses["must"], outcome.statuses["may"]) == (3, "error", "skip")
    for name in ("must", "may"):
        assert "takes no min_p: the toy has none" in outcome.cases[name]["reason"]


def test_a_known_failure_of_the_sampler_does_not_excuse_a_wrong_model(project):
    sampled(project, "cut", {"top_p": 0.6})
    sampled(project, "plain", *ENOUGH)
    project.configure(known_failures=[{"case": "cut", "reason": "No top_p.", "stage": "sampler"}])
    outcome = project.run(sampler_fault="top_p-ignored")
    assert (outcome.code, outcome.statuses) == (0, {"cut": "xfail", "plain": "pass"}), (
        outcome.output
    )
    outcome = project.run(sampler_fault="top_p-ignored", fault="drift", when="fir")
    assert outcome.statuses["cut"] == "fail"


def test_record_and_score_give_the_same_explanation(project):
    sampled(project, "case", {"top_p": 0.6})
    project.command("record", sampler_fault="top_p-ignored")
    outcome = project.command("score", "mm-conformance-out", "--out", "scored")
    assert (outcome.code, outcome.results["where"]) == (1, "1 case fails: top_p is ignored")


def test_shards_that_draw_the_same_random_numbers_are_not_added_up(project):
    for name in "abcd":
        sampled(project, name, {"temperature": 0.8}, prompts=PROMPTS[:5])
    for shard in (1, 2):
        assert project.run(f"--shard={shard}/2", "--out", f"part-{shard}").code == 0
    merged = project.command("merge", "part-1", "part-2", "--out", "merged", "--accept=few-draws")
    assert merged.code == 0, merged.output
    (apart,), (whole,) = merged.results["samplers"], project.run().results["samplers"]
    assert apart["visible"] > whole["visible"]


def test_repeats_of_a_seed_count_once_and_other_repeats_are_not_called_unsteady(project):
    sampled(project, "seeded", {"seed": 1}, prompts=PROMPTS[0])
    sampled(project, "unseeded", {}, prompts=PROMPTS[0])
    outcome = project.run("--repeat=3", "--accept=few-draws")
    assert outcome.code == 0, outcome.output
    assert outcome.results["samplers"][0]["tokens"] == 24 + 3 * 24
    assert [outcome.cases[name]["deterministic"] for name in ("seeded", "unseeded")] == [True, None]


def test_a_seed_is_asked_twice_even_if_it_is_not_the_first_case(project):
    project.case("first", prompt="Hello.")
    sampled(project, "seeded", {"seed": 1}, prompts=PROMPTS[0])
    outcome = project.run(sampler_fault="seed-ignored")
    assert "its seed does not repeat" in outcome.cases["seeded"]["reason"]


def test_a_seed_that_never_repeats_is_weak_evidence_even_if_the_logprobs_move(project):
    sampled(project, "seeded", {"seed": 1}, prompts=PROMPTS[0])
    sampled(project, "sure", {"seed": 2, "logit_bias": {"50": 30}}, max_tokens=1)
    outcome = project.run(
        "--accept=few-draws", sampler_fault="seed-ignored", fault="nondeterminism"
    )
    assert (outcome.code, "--accept unproven-seed" in outcome.output) == (3, True), outcome.output


def test_a_transparent_picture_is_read_as_the_tokens_suggest_if_there_are_no_logprobs(project):
    project.model()
    pixels = np.random.default_rng(0).integers(0, 90, (32, 48, 4), np.uint8)
    pixels[:, :24, 3], pixels[:, 24:, 3] = 0, 255
    Image.fromarray(pixels).save(path := project.folder / "glass.png")
    sampled(project, "case", {"top_p": 0.6}, asset=str(path), prompts=PROMPTS[:3], max_tokens=12)
    accepted = (f"--accept={name}" for name in ("few-draws", "tokens-only", "no-media"))
    outcome = project.run(*accepted, fault="tokens-only", on_white=True)
    assert outcome.code == 0, outcome.output


@pytest.mark.parametrize(("last_word", "status"), [("<think>", "pass"), (WORDS[7], "fail")])
def test_a_prompt_that_opens_reasoning_lets_the_json_wait(project, last_word, status):
    words = list(WORDS)
    words[token_of("<think>")] = "<think>"
    project.model(modalities=["text"], words=words, can_end=False)
    wanted = {"temperature": 0, "response_format": FORMAT}
    sampled(project, "case", wanted, prompts=f"Tell of {last_word}", max_tokens=2)
    assert project.run(sampler_fault="format-ignored").statuses == {"case": status}


def test_one_seed_for_all_requests_is_weak_evidence_beside_enough_without_one(project):
    sampled(project, "plain", *ENOUGH)
    sampled(project, "seeded", {"seed": 42}, {"seed": 42, "temperature": 0.7}, max_tokens=8)
    outcome = project.run()
    assert (outcome.code, "--accept shared-seed" in outcome.output) == (3, True), outcome.output


def test_requests_as_sent_are_recorded_and_scored_and_say_what_they_do_not_test(project):
    lines = (
        {"messages": [{"role": "user", "content": text}], "temperature": heat}
        for heat, text in enumerate(PROMPTS[:2])
    )
    project.command("record", project.lines("requests.jsonl", *lines), "--as-sent")
    outcome = project.command("score", "mm-conformance-out", "--out=scored", "--accept=few-draws")
    assert outcome.code == 0, outcome.output
    assert "no random request was answered twice" in outcome.output


def test_a_classic_check_leaves_sampled_cases_to_the_noise_check(project):
    sampled(project, "case", *ENOUGH)
    outcome = project.run("--check=text", "--dtype=float32")
    assert (outcome.code, outcome.cases["case"]["checks"]["logprobs"]) == (0, "pass"), (
        outcome.output
    )


def test_without_logprobs_the_reference_still_shows_a_forbidden_token(project):
    sampled(project, "case", {"top_k": 2})
    flags = "--accept=tokens-only", "--accept=few-draws"
    assert project.run(*flags, fault="tokens-only").code == 0
    sampled(project, "case", {"top_p": 0.3})
    outcome = project.run(*flags, fault="tokens-only", sampler_fault="top_p-ignored")
    assert (outcome.code, outcome.cases["case"]["stage"]) == (1, "sampler")
    project.configure(known_failures=[{"case": "case", "reason": "No top_p.", "stage": "sampler"}])
    outcome = project.run(*flags, fault="tokens-only", sampler_fault="top_p-ignored")
    assert "could be in the model instead" in outcome.cases["case"]["reason"]


@pytest.mark.parametrize(
    ("accepted", "words"),
    [(30, "drafted tokens accepted (30%)"), (0, "proves nothing about speculation")],
)
def test_speculation_is_reported(project, accepted, words):
    sampled(project, "case", *ENOUGH)
    outcome = project.run(drafts={"drafted_tokens": 100, "accepted_tokens": accepted})
    assert (outcome.code, words in outcome.output) == (0, True), outcome.output
    assert words in (outcome.out / "summary.md").read_text()


def test_stress_mixes_sampled_requests_in_and_judges_their_sampler(project):
    sampled(project, "warm", {"temperature": 0.6}, {"n": 2, "seed": 3}, max_tokens=16)
    sampled(project, "cut", {"top_p": 0.6, "stop": "a b"}, max_tokens=16)
    load = "--requests=340", "--concurrency=10", "--diagnosis-seconds=60", "--accept=shared-seed"
    healthy = project.stress(*load)
    assert healthy.code == 0, healthy.output
    assert healthy.results["samplers"][0]["visible"]
    for fault, words in (
        ("top_p-ignored", "top_p is ignored"),
        ("temperature-ignored", "the temperature is ignored"),
        ("one-stream", "independent random numbers"),
    ):
        outcome = project.stress(*load, sampler_fault=fault)
        assert outcome.code == 1, outcome.output
        assert {finding["stage"] for finding in outcome.results["findings"]} == {"sampler"}
        assert words in outcome.results["where"]
    again = project.command(*shlex.split(outcome.results["repeat"])[1:])
    assert again.code == 1, json.dumps(outcome.results["repeat"])
