import pytest

from testbed.fakes.project import TARGET, Project
from tests.engines.test_contract import CARELESS


def _ladder(folder, **rungs):
    targets = [{"name": n, "engine": TARGET, "options": options} for n, options in rungs.items()]
    return Project(folder, cases=("apple",), targets=targets).run()


def _verdicts(outcome):
    return [target["verdict"] for target in outcome.results["targets"]]


MIRRORED, NO_CARD = {"fault": "mirrored"}, {"fault": "bad-setup", "when": "load"}


def test_the_first_rung_that_fails_is_named_and_the_rest_still_run(tmp_path):
    outcome = _ladder(tmp_path, torch={}, export=MIRRORED, card=MIRRORED, other={})
    assert outcome.code == 1
    assert "torch conforms; export is the first that does not" in outcome.results["headline"]
    assert _verdicts(outcome) == ["pass", "fail", "fail", "pass"]


def test_a_rung_that_cannot_start_is_no_pass_and_spoils_no_other(tmp_path):
    outcome = _ladder(tmp_path, torch={}, card=NO_CARD)
    assert outcome.code == 2
    assert _verdicts(outcome) == ["pass", "error"]


def test_a_rung_that_was_not_judged_is_not_said_to_conform(tmp_path):
    headline = _ladder(tmp_path, torch=NO_CARD, export=MIRRORED).results["headline"]
    assert headline.startswith("torch could not be judged; export is the first")


@pytest.fixture(scope="module")
def slow_engine(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("timing"), cases=("apple",))
    calls = project.folder / "calls"
    return project, project.run(delay=0.3, calls=str(calls)), calls


def test_time_is_reported_for_a_second_attempt_and_fails_nothing(slow_engine):
    _, outcome, calls = slow_engine
    timing = outcome.cases["apple"]["timing"]
    assert outcome.code == 0
    assert calls.read_text().count("apple") == 2
    assert 0 < timing["first_token_seconds"] < timing["seconds"]
    assert timing["seconds"] >= 0.3
    assert timing["tokens_per_second"] == pytest.approx(12 / timing["seconds"], rel=0.01)


@pytest.mark.parametrize(
    ("budget", "reason"),
    [
        ("--max-latency=0.2", "over the budget of 0.2 s"),
        ("--max-first-token=1e-9", "its first token took"),
        ("--min-tokens-per-second=50", "tokens a second, under the required 50"),
    ],
)
def test_a_budget_fails_a_slow_case(tmp_path, budget, reason):
    outcome = Project(tmp_path, cases=("apple",)).run(budget, delay=0.3)
    assert outcome.code == 1
    assert reason in outcome.cases["apple"]["reason"]


def test_budgets_that_are_kept_pass(tmp_path):
    budgets = "--max-latency=100", "--max-first-token=100", "--min-tokens-per-second=0.01"
    assert Project(tmp_path, cases=("apple",)).run(*budgets).code == 0


def test_an_engine_that_cannot_cut_layers_says_so(tmp_path):
    outcome = Project(tmp_path, cases=("apple",)).run(
        "--layers=1", f"--engine={CARELESS}", "--dtype=float32"
    )
    assert outcome.code == 2
    assert "cannot be cut to fewer layers" in outcome.output
