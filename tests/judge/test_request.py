"""One answer, right or wrong in one way."""

from dataclasses import replace

import numpy as np
import pytest

from mm_conformance.diagnose.findings import assess
from mm_conformance.judge.noise import Steps, noise_flaws
from mm_conformance.judge.request import judge_request
from mm_conformance.judge.subject import Standard
from mm_conformance.protocol.precision import Precision
from mm_conformance.recording import entries
from mm_conformance.recording.file import Recording
from mm_conformance.recording.scores import BEST, CHOSEN
from mm_conformance.settings.policy import KnownFailure, Policy
from tests.judge.making import END, FACTS, PROMPT, SIZE, exchange, record


def flaw_of(results):
    assert (results.verdict, results.exit_code) == ("fail", 1)
    return results.cases[0].flaw


def suppress_best_at(step):
    def fault(logits):
        logits[step, logits[step].argmax()] = -50

    return fault


def with_cell(table, row, column, value):
    changed = table.copy()
    changed[row, column] = value
    return changed


def test_rounding_passes_even_after_the_tokens_part(judge):
    near_ties = exchange(steps=200)
    assert judge(near_ties).exit_code == 0
    assert judge(near_ties, policy=Policy(check="tokens")).exit_code == 1


def test_four_times_the_noise_fails_where_top_5_passes(judge):
    noisy = exchange(noise=0.2)
    assert flaw_of(judge(noisy)).kind == "error"
    assert judge(noisy, policy=Policy(check="top-k")).verdict == "pass"


def test_one_bad_step_does_not_drown_in_a_long_answer(judge):
    def glitch(logits):
        logits[150] += np.random.default_rng(1).normal(0, 0.6, SIZE)

    results = judge(exchange(steps=200, fault=glitch))
    assert (flaw_of(results).kind, results.cases[0].divergence.step) == ("step", 150)


def test_a_suppressed_best_token_fails_at_its_step(judge):
    made = exchange(fault=suppress_best_at(7))
    results = judge(made)
    place = results.cases[0].divergence
    assert flaw_of(results).step == place.step == 7
    assert place.reference[0].token not in [candidate.token for candidate in place.target]
    assert place.text_before == "".join(f" w{token}" for token in made.answer.tokens[:7])


@pytest.mark.parametrize(("error", "kinds"), [(0.06, ["omission"]), (0.26, []), (0.42, ["step"])])
def test_a_token_is_left_out_wrongly_only_if_the_steps_error_cannot_explain_it(error, kinds):
    """Healthy vLLM in bfloat16 has had an error of 0.26 at such a step, among 17,000 steps."""
    floor, zeros = np.full(64, 0.06), np.zeros(64)
    errors, omitted = floor.copy(), zeros.copy()
    errors[59], omitted[59] = error, 0.7
    steps = Steps(errors, floor, errors, floor, zeros, omitted, zeros.astype(bool), zeros)
    assert [flaw.kind for flaw in noise_flaws(steps, bound=0.4)] == kinds


def test_logprobs_that_are_all_off_alike_fail(judge):
    made = exchange()
    shifted = made.answering(top_logprobs=made.answer.top_logprobs - 1)
    assert flaw_of(judge(shifted)).kind == "offset"


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("check", ["noise", "tokens", "top-k"])
def test_a_logprob_that_is_not_finite_fails_under_every_check(judge, value, check):
    made = exchange(noise=0)
    broken = made.answering(top_logprobs=with_cell(made.answer.top_logprobs, 3, 4, value))
    flaw = flaw_of(judge(broken, policy=Policy(check=check)))
    assert (flaw.kind, flaw.step) == ("not-finite", 3)


def test_a_report_that_contradicts_itself_fails(judge):
    made = exchange()
    ids, tokens = made.answer.top_ids, made.answer.tokens
    repeated = made.answering(top_ids=with_cell(ids, 2, 5, ids[2, 4]))
    not_its_best = made.answering(tokens=(int(ids[0, 1]), *tokens[1:]))
    out_of_range = made.answering(top_ids=with_cell(ids, 2, 5, SIZE))
    kinds = [flaw_of(judge(each)).kind for each in (repeated, not_its_best, out_of_range)]
    assert kinds == ["top-k", "top-k", "token"]


@pytest.mark.parametrize("stop", ["stop", "length", None, "abort"])
@pytest.mark.parametrize("steps", [0, 5])
def test_stopping_early_fails_whatever_reason_it_gives(judge, stop, steps):
    early = replace(exchange(steps=steps), max_tokens=24).answering(stop=stop)
    results = judge(early)
    assert (flaw_of(results).kind, results.cases[0].stage) == ("stop", "output")


def test_stopping_where_the_reference_would_passes_without_an_end_token(judge):
    ended = replace(exchange(steps=5, ends=True), max_tokens=24).answering(stop="stop")
    assert judge(ended).verdict == "pass"


def test_going_on_after_the_end_token_or_the_limit_fails(judge):
    def end_at_3(logits):
        logits[3, END] = 50

    assert "after the end token" in flaw_of(judge(exchange(fault=end_at_3))).text
    assert "over its limit" in flaw_of(judge(replace(exchange(), max_tokens=20))).text


def test_media_counts_by_place_and_length_and_text_by_id(judge):
    assert judge(exchange().answering(prompt_ids=(5, 99, 99, 6, 7))).verdict == "pass"
    for prompt in [(5, *PROMPT), PROMPT[:-1], (5, 1, 1, 1, 6, 7), (1, 1, 5, 6, 7)]:
        assert flaw_of(judge(exchange().answering(prompt_ids=prompt))).kind == "prompt"


def test_a_prompts_length_is_checked_where_its_ids_are_missing(judge):
    assert flaw_of(judge(exchange().answering(prompt_ids=None, prompt_length=9))).kind == "prompt"
    assert judge(exchange().answering(prompt_ids=None, prompt_length=5)).exit_code == 3


def test_float32_has_a_small_fixed_floor(judge):
    assert judge(exchange(noise=2e-5, twin=None), dtype="float32").verdict == "pass"
    assert judge(exchange(noise=5e-3, twin=None), dtype="float32").verdict == "fail"


@pytest.mark.parametrize("noise", [0.05, 3])
@pytest.mark.parametrize("damage", [np.nan, np.inf, "huge"])
def test_a_broken_twin_never_gives_a_pass(judge, noise, damage):
    made = exchange(noise=noise, twin=5)
    if damage != "huge":
        made = made.scoring(twin=np.full_like(made.scores.twin, damage))
    results = judge(made)
    assert results.exit_code == (1 if noise == 3 else 3)
    assert results.cases[0].weaknesses == ("floor-at-bound",)


@pytest.mark.parametrize(
    ("noise", "twin", "status"), [(3, 3, "error"), (30, 3, "fail"), (30, 1000, "fail")]
)
def test_a_twin_that_a_second_resampler_upsets_proves_nothing(judge, noise, twin, status):
    made = exchange(noise=noise, twin=twin).scoring(second_input=True)
    assert judge(made, policy=Policy(accept=("floor-at-bound",))).cases[0].status == status
    known = Policy(known_failures=(KnownFailure("*", "A bug."),))
    assert judge(made, policy=known).cases[0].status == "xfail"


def test_one_noisy_step_is_no_broken_twin(judge):
    assert judge(exchange(steps=1, twin=0.6)).verdict == "pass"
    assert judge(exchange(steps=24, twin=0.6)).verdict == "error"


def test_a_broken_reference_blames_no_target(judge):
    made = exchange()
    results = judge(made.scoring(reference=with_cell(made.scores.reference, 4, 0, np.nan)))
    assert (results.exit_code, results.cases[0].status) == (3, "error")


def test_tokens_alone_can_fail_but_pass_only_by_consent(judge):
    accepted = Policy(accept=("tokens-only",))
    assert judge(exchange(top_k=0)).exit_code == 3
    assert judge(exchange(top_k=0), policy=accepted).exit_code == 0
    assert judge(exchange(top_k=0, noise=2), policy=accepted).exit_code == 1


def test_own_weights_show_a_fault_that_an_int4_floor_hides(judge):
    def quantised(made, own_noise):
        random, top = np.random.default_rng(2), made.answer.top_logprobs
        own = made.scores.reference.copy()
        own[:-1, -10:] = top + random.normal(0, own_noise, top.shape)
        own[:-1, 0], own[:-1, 2:7] = own[:-1, -10], own[:-1, -10:].min(axis=1, keepdims=True)
        return made.scoring(own=own, own_twin=own + random.normal(0, 0.05, own.shape))

    made, declare = exchange(noise=1, twin=1), ("int4",)
    assert judge(made, declare=declare).cases[0].weaknesses == ("coarse-floor",)
    assert judge(quantised(made, 0.05), declare=declare).verdict == "pass"
    faint = made.scores.reference + np.random.default_rng(3).normal(0, 0.5, (25, 17))
    assert not judge(made.scoring(blank=faint), declare=declare).cases[0].depends_on_media
    assert judge(quantised(made.scoring(blank=faint), 0.05), declare=declare).verdict == "pass"
    assert "own weights" in flaw_of(judge(quantised(made, 0.3), declare=declare)).text
    mis_scaled = quantised(exchange(noise=5, twin=1), 0.05)
    assert "own weights" not in flaw_of(judge(mis_scaled, declare=declare)).text


def test_top_k_means_what_vllm_means(judge):
    def lift(rank):
        def fault(logits):
            logits[2, np.argsort(-logits[2])[rank]] = logits[2].max() + 0.1
            logits[9:] = logits[9:, ::-1]  # Nothing after the first difference is compared.
            logits[:, END] = -20

        return exchange(noise=0, fault=fault)

    verdicts = [judge(lift(rank), policy=Policy(check="top-k")).verdict for rank in (4, 5)]
    assert verdicts == ["pass", "fail"]


def test_a_swamped_request_is_shown_with_its_own_answer(tmp_path):
    first = exchange().scoring(text="first")
    second = exchange(noise=3, twin=3).scoring(second_input=True, text="second")
    single = record(tmp_path / "single.jsonl", first)
    case = single.case("case-0")
    both = Recording.create(tmp_path / "recording.jsonl", single.header)
    both.append(
        *single.of_type(entries.TargetLoaded),
        *single.of_type(entries.ReferenceLoaded),
        entries.Planned(case.id, replace(case, requests=case.requests * 2)),
        entries.Answered(case.id, "t", 0, (first.answer, second.answer), 1.0),
        entries.Rescored(case.id, "t", 0, ((first.scores,), (second.scores,))),
    )
    (result,) = assess(Recording.open(both.path), Policy()).cases
    assert (result.status, result.request, result.text) == ("error", 1, "second")


@pytest.mark.parametrize(("bans_end", "ignore_eos"), [(True, True), (True, False), (False, True)])
def test_an_end_token_may_be_passed_over_only_where_the_engine_bans_it(bans_end, ignore_eos):
    made = exchange(noise=0)
    ids, table = made.scores.ids.copy(), made.answer.top_ids.copy()
    best, second = table[3, :2]
    ids[3], table[3] = (np.where(row == best, END, row) for row in (ids[3], table[3]))
    tables = {name: getattr(made.scores, name).copy() for name in ("reference", "twin")}
    for each in tables.values():
        each[3, CHOSEN], each[3, 1] = each[3, BEST.start + 1], each[3, CHOSEN]
    ids[3, CHOSEN], tokens = second, (*made.answer.tokens[:3], second, *made.answer.tokens[4:])
    made = made.answering(tokens=tokens, top_ids=table).scoring(ids=ids, **tables)
    standard = Standard(FACTS, Precision("bfloat16"), bans_end=bans_end)
    judgement = judge_request(made.answer, [made.scores], made.max_tokens, ignore_eos, standard)
    assert bool(judgement.flaws) != (bans_end and ignore_eos)
