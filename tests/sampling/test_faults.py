"""Each fault of the toy's sampler fails with the stage `sampler`, and says what is wrong."""

import re

import pytest

from testbed.fakes.sampling import FAULTS
from tests.sampling.conftest import FORMAT, PROMPTS, sampled

WARM, COLD = {"temperature": 1}, {"temperature": 0}
PENALISED = COLD | {"presence_penalty": 2, "frequency_penalty": 1}
EDGE = COLD | {"min_tokens": 7, "stop_token_ids": [50], "logit_bias": {"50": 100}}
# Each fault, with the parameters that show it and the words that its finding must have.
SHOWN = {
    "greedy": ([{"temperature": 0.8}], "the choice is greedy"),
    "temperature-ignored": ([{"temperature": 0.6}] * 3, "the temperature is ignored"),
    "temperature-twice": ([{"temperature": 0.6}] * 4, "the temperature is applied twice"),
    "a-little-colder": ([WARM] * 12, "asked for temperature 1; the tokens fit 0.[78]"),
    "partly-greedy": ([WARM] * 10, "at about (15|20|25)% of the steps, the choice is greedy"),
    "stray-tokens": ([{"temperature": 0.3}] * 6, "% of the steps, a token is drawn from the whole"),
    "drafts-at-1": (
        [{"temperature": 0.3, "logit_bias": dict.fromkeys(("50", "51", "52"), 9)}] * 3,
        "where n-gram speculation has a draft, the temperature is ignored",
    ),
    "hidden-top_k": ([WARM] * 4, "a hidden top_k of about 20"),
    "top_k-less-one": ([{"top_k": 5}] * 3, "top_k acts as if it were 1 lower"),
    "top_k-ignored": ([{"temperature": 2, "top_k": 64}] * 4, "top_k is ignored"),
    "top_p-ignored": ([{"top_p": 0.6}], "top_p is ignored"),
    "top_p-first": ([{"temperature": 0.5, "top_p": 0.7}] * 2, "top_p is applied before the temp"),
    "crossing-dropped": ([{"top_p": 0.5}] * 3, "the token that crosses top_p is dropped"),
    "min_p-ignored": ([{"min_p": 0.2}], "min_p is ignored"),
    "min_p-lost-beside-top_p": (
        [{"min_p": 0.2}, {"min_p": 0.2, "top_p": 0.99}, {"min_p": 0.3}, WARM] * 2,
        "min_p is ignored for some requests",
    ),
    "penalties-ignored": ([COLD | {"repetition_penalty": 1.5}], "repetition_penalty is ignored"),
    "first-rows-penalties": ([PENALISED, COLD], "gets the penalties of another request"),
    "logit_bias-ignored": ([COLD | {"logit_bias": {"50": 100}}], "logit_bias is ignored"),
    "logit_bias-only-up": (
        [COLD | {"logit_bias": dict.fromkeys(map(str, range(3, 60)), -100)}, EDGE],
        "a negative logit_bias is ignored",
    ),
    "logit_bias-late": (
        [{"temperature": 0.3, "logit_bias": dict.fromkeys(map(str, range(3, 120, 2)), 0.7)}] * 6,
        "logit_bias is added after the temperature",
    ),
    "min_tokens-ignored": (
        [COLD | {"min_tokens": 9, "stop_token_ids": list(range(3, 60))}],
        "although min_tokens is 9",
    ),
    "min_tokens-less-one": ([EDGE], "min_tokens acts as if it were 1 lower"),
    "min_tokens-plus-one": ([EDGE], "min_tokens acts as if it were 1 higher"),
    "stop-ignored": ([{"stop": ["a b", "n s", "o m"]}], "goes on after a `stop` string"),
    "stop-kept": ([{"stop": ["a b", "n s", "o m"]}], "text includes its `stop` string"),
    "stops-at-a-prefix": ([{"stop": "n never"}], "with no end token, no `stop` string"),
    "stop_token_ids-ignored": ([{"stop_token_ids": list(range(3, 40))}], "one of stop_token_ids"),
    "seed-ignored": ([{"seed": 5}], "its seed does not repeat"),
    "seeded-at-1": ([{"temperature": 0.2, "seed": n} for n in range(6)], "temperature is ignored"),
    "one-stream": ([WARM] * 2, "did not get independent random numbers"),
    "n-ignored": ([{"n": 3}], "n is 3, and 1 answer came"),
    "format-ignored": ([{"response_format": FORMAT}], "not valid JSON from character"),
    "schema-ignored": ([{"response_format": FORMAT}], "breaks the rule `required`"),
}
QUICK = ("temperature-ignored", "top_p-first", "stop-ignored", "seed-ignored", "schema-ignored")


def test_every_fault_of_the_toy_is_tried():
    assert set(SHOWN) == set(FAULTS)


@pytest.mark.parametrize(
    "fault", [f if f in QUICK else pytest.param(f, marks=pytest.mark.lengthy) for f in SHOWN]
)
def test_a_fault_fails_in_the_sampler_and_explains_itself(project, fault):
    samplings, words = SHOWN[fault]
    sampled(project, "case", *samplings)
    outcome = project.run(sampler_fault=fault)
    assert outcome.code == 1, outcome.output
    (finding,) = outcome.results["findings"]
    assert finding["stage"] == outcome.cases["case"]["stage"] == "sampler"
    assert re.search(words, finding["text"]), finding["text"]
    assert "the sampler is wrong" in outcome.results["headline"]


@pytest.mark.lengthy
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_healthy_sampler_passes_all_those_cases_and_says_what_it_could_show(project, dtype):
    for fault, (samplings, _) in SHOWN.items():
        sampled(project, fault, *samplings[:2], max_tokens=16)
    outcome = project.run(f"--dtype={dtype}", "--accept=shared-seed")
    assert outcome.code == 0, outcome.output
    assert set(outcome.statuses.values()) == {"pass"}
    assert re.search(
        r"Sampler: [\d,]+ random tokens, enough to show a temperature \d+% off", outcome.output
    )


@pytest.mark.lengthy
def test_the_interval_of_a_fitted_temperature_holds_the_true_one(project):
    sampled(project, "case", *[{"temperature": 0.7}] * 5)
    where = project.run(sampler_fault="temperature-ignored").results["where"]
    fit = re.search(r"asked for temperature 0.7; the tokens fit (\S+) \((\S+) to (\S+)\)", where)
    best, low, high = map(float, fit.groups())
    assert 0.8 < low < best < high < 1.25
    assert low < 1 < high


@pytest.mark.lengthy
def test_a_fault_that_no_case_shows_alone_fails_the_run(project):
    for number in range(40):
        sampled(project, f"case-{number}", {"temperature": 0.7}, prompts=PROMPTS[number % 6])
    outcome = project.run(sampler_fault="temperature-ignored")
    assert (outcome.code, set(outcome.statuses.values())) == (1, {"pass"}), outcome.output
    assert outcome.results["run_checks"]["toy"]["checks"]["all-draws"] == "fail"
    assert outcome.results["findings"][0]["stage"] == "sampler"
    assert "asked for temperature 0.7; the tokens fit" in outcome.results["where"]
    assert "--only" not in outcome.results["repeat"]


def test_a_wrong_model_is_not_blamed_on_the_sampler(project):
    sampled(project, "case", {"temperature": 0.7, "top_k": 4}, COLD | {"repetition_penalty": 1.3})
    outcome = project.run("--diagnosis-seconds=60", fault="drift")
    case = outcome.cases["case"]
    assert (outcome.code, case["checks"]["logprobs"]) == (1, "fail")
    assert case["stage"] not in (None, "sampler")
    assert case["checks"]["allowed-tokens"] == "pass"


def test_the_model_is_judged_by_the_logprobs_that_a_grammar_leaves(project):
    sampled(project, "case", COLD | {"response_format": FORMAT})
    assert project.run().code == 0
    assert (
        project.run("--dtype=float32", fault="drift").cases["case"]["checks"]["logprobs"] == "fail"
    )


def test_a_grammar_that_hides_the_model_is_weak_evidence(project):
    sampled(project, "case", COLD | {"response_format": FORMAT})
    outcome = project.run(allowed_every=60)
    assert (outcome.code, "--accept masked-logprobs" in outcome.output) == (3, True)
    outcome = project.run("--accept=tokens-only", fault="tokens-only")
    assert (outcome.code, "--accept masked-logprobs" in outcome.output) == (3, True)
    assert project.run(allowed_every=5).cases["case"]["noise"]


@pytest.mark.parametrize("fault", ["nan", "huge-token", "empty", "false-stop", "no-stop", "lie"])
def test_a_broken_answer_fails_without_a_traceback(project, fault):
    sampled(project, "case", {"top_k": 2, "stop": "never", "repetition_penalty": 1.2})
    outcome = project.run(fault=fault)
    assert outcome.code == 1, outcome.output
    assert "Traceback" not in outcome.output
    assert "Warning" not in outcome.output
