"""What only a whole run shows."""

import pytest

from mm_conformance.settings.policy import KnownFailure, Policy
from tests.judge.making import ROUNDING, exchange


def many(count, ratio):
    return [exchange(seed, noise=ratio * ROUNDING) for seed in range(count)]


def test_a_bias_that_all_share_fails_the_run_though_no_case_fails(judge):
    results = judge(*many(24, 1.5))
    assert {case.status for case in results.cases} == {"pass"}
    assert results.exit_code == 1
    assert "share an error" in results.problems[0].text


@pytest.mark.parametrize("count", [4, 40, 400])
def test_a_slightly_noisier_engine_passes_however_long_the_suite(judge, count):
    assert judge(*many(count, 1.15)).verdict == "pass"


def test_a_run_that_judged_nothing_is_not_green(judge):
    assert judge().exit_code == 3
    assert judge(exchange(), lacks=("image",)).exit_code == 3


def test_a_run_in_which_no_case_depends_on_its_media_is_weak(judge):
    blind = exchange(blind=True)
    assert judge(blind).exit_code == 3
    assert judge(blind, policy=Policy(accept=("no-media",))).exit_code == 0
    mixed = judge(blind, exchange(1))
    assert mixed.exit_code == 0
    assert any("case-0" in note and "blank media" in note for note in mixed.notes)


def test_the_device_is_the_engines_word(judge):
    assert judge(exchange(), device="cuda").exit_code == 2
    assert judge(exchange(), device="cuda", loaded_on="cuda:0").exit_code == 0
    assert judge(exchange(), device="cuda", loaded_on="cpu+cuda:0").exit_code == 2
    assert judge(exchange(), device="cuda", loaded_on="unknown").exit_code == 3


@pytest.mark.parametrize("order", [1, -1])
def test_the_worst_attempt_counts(judge, order):
    (case,) = judge([exchange(), exchange(noise=1)][::order]).cases
    assert (case.status, case.deterministic) == ("fail", False)


def test_a_known_failure_must_fail_and_must_match(judge):
    def verdict(pattern):
        policy = Policy(known_failures=(KnownFailure(pattern, "a reason"),))
        results = judge(exchange(noise=1), exchange(1), policy=policy)
        return results.verdict, [case.status for case in results.cases]

    assert verdict("case-0") == ("pass", ["xfail", "pass"])
    assert verdict("case-*") == ("fail", ["xfail", "xpass"])
    stale = Policy(known_failures=(KnownFailure("gone", "a reason"),))
    assert judge(exchange(), policy=stale).verdict == "fail"
