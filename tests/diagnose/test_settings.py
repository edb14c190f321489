"""The search for the setting without which a case conforms."""

import pytest

from testbed.fakes.project import TOY, Project

pytestmark = pytest.mark.lengthy


@pytest.fixture
def run(tmp_path):
    targets = [{"name": "toy", "engine": f"{TOY.with_name('switched.py')}:Engine"}]
    project = Project(tmp_path, ("apple", "birch"), diagnosis_seconds=600, targets=targets)

    def run(fault, *flags, **options):
        (tmp_path / "fault.txt").write_text(fault)
        outcome = project.run(*flags, **options)
        assert outcome.code == 1, outcome.output
        return outcome

    run.project = project
    return run


def settings(outcome):
    return {case["setting"] for case in outcome.cases.values()}


@pytest.mark.parametrize("name", ["graphs", "chunks", "overlap"])
def test_one_of_the_engines_own(run, name):
    outcome = run(name)
    assert settings(outcome) == {name}
    assert f"It conforms with `{name}=false`" in outcome.results["findings"][0]["text"]
    assert settings(run.project.command("judge", outcome.out, "--out", "again")) == {name}


def test_a_users_option_beside_one_that_it_cannot_start_without(run):
    outcome = run("'needed' and 'fast' in options", needed=1, fast=True, other=2)
    assert settings(outcome) == {"fast"}
    assert "It conforms without `fast`" in outcome.output


def test_a_users_variable_though_the_shell_sets_it_too(run):
    run.project.env["FAST"] = "1"
    assert settings(run("'FAST' in env", "--engine-env=FAST=1", "--engine-env=SLOW=1")) == {"FAST"}


@pytest.mark.parametrize(
    "fault",
    [
        "True",
        "graphs or caching",
        "start <= 2",
        "start <= 2 or (call == 1 and graphs)",
        "start % 2 or start == 2",
    ],
    ids=["always", "either", "gone", "flaky", "every-other-start"],
)
def test_none_where_no_one_setting_is_shown_both_ways(run, fault):
    assert settings(run(fault)) == {None}


def test_a_case_that_fails_without_the_setting_too_does_not_get_it(run):
    run.project.case(
        "pair",
        prompt="Name it.",
        asset=run.project.picture("a"),
        resize_factor=[1, 1],
        max_tokens=[8, 12],
    )
    run.project.case("apple", prompt="Name it.", asset=run.project.picture("apple"), max_tokens=9)
    found = {c["id"]: c["setting"] for c in run("graphs or batch").cases.values()}
    assert found == {"apple": "graphs", "birch": "graphs", "pair": None}
    outcome = run("graphs or 'birch' in asked")
    assert outcome.cases["birch"]["setting"] is None


def test_it_stays_on_its_card_and_keeps_its_secrets(run, tmp_path):
    kept = {"api_key": "k-0123456789abcdef", "gpu_memory_utilization": 0.2, "base_url": "nowhere"}
    outcome = run("True", "--engine-env=CUDA_VISIBLE_DEVICES=3", **kept)
    starts = (tmp_path / "starts.txt").read_text().splitlines()
    assert len(starts) == 3
    assert all(line.endswith(" 3") and all(str(o) in line for o in kept.items()) for line in starts)
    assert "which rules that out" in outcome.results["findings"][0]["tried"][-2]
