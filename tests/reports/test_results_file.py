"""results.json reads back into the `Results` that it was written from."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mm_conformance import InputError, judge_recording
from mm_conformance.comparison.changes import compare
from mm_conformance.github.publish import Report, preview
from mm_conformance.github.rows import WorkflowJob
from mm_conformance.reports.opening import opening
from mm_conformance.reports.results_file.reading import load_results
from mm_conformance.reports.results_file.writing import results_json
from tests.formats.test_format_1_e257bf0 import RUNS, SAMPLES
from tests.github.samples import context, write_results


@pytest.fixture(scope="module")
def faulty():
    return results_json(judge_recording(SAMPLES / "faults"))


@pytest.mark.parametrize("run", RUNS)
def test_what_is_read_back_says_the_same(tmp_path, run):
    results = judge_recording(SAMPLES / run)
    (tmp_path / "results.json").write_text(results_json(results))
    again = load_results(tmp_path)
    for name in ("verdict", "exit_code", "headline", "counts", "checks", "notes", "shard"):
        assert getattr(again, name) == getattr(results, name), name
    assert (opening(again), again.tested.targets) == (opening(results), results.tested.targets)
    assert [case.checks for case in again.cases] == [case.checks for case in results.cases]
    assert not compare(again, results).remarks


@pytest.mark.parametrize("run", RUNS)
def test_stored_results_keep_their_verdict_and_their_opening(run):
    stored, results = (
        json.loads((SAMPLES / run / "results.json").read_text()),
        load_results(SAMPLES / run),
    )
    assert (results.verdict, results.headline) == (stored["verdict"], stored["headline"])
    start = opening(results)
    assert (start and start.where, start and start.repeat) == (stored["where"], stored["repeat"])


@pytest.mark.parametrize("verdict", ["fail", "error"])
def test_results_are_never_greener_than_their_file_says(tmp_path, verdict):
    assert load_results(write_results(tmp_path, verdict, {"cat": "pass"})).verdict == verdict


def test_a_pass_with_a_problem_is_refused(tmp_path):
    with pytest.raises(InputError, match="although the run has a problem"):
        load_results(write_results(tmp_path, "pass", {"cat": "pass"}, problems=["It hung."]))


def places(data):
    """Yield each list or object within the data, with each of its keys."""
    if isinstance(data, dict | list):
        for key in data if isinstance(data, dict) else range(len(data)):
            yield data, key
            yield from places(data[key])


@settings(
    derandomize=True,
    deadline=None,
    max_examples=300,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.integers(0, 10**6),
    st.sampled_from([None, 0, -1, 1e308, "", "\ud800", [], [[]], {}, {"a": 1}]),
)
def test_any_damage_is_a_clear_error_or_can_be_published(tmp_path, faulty, place, value):
    data = json.loads(faulty)
    everywhere = list(places(data))
    holder, key = everywhere[place % len(everywhere)]
    holder[key] = value
    (tmp_path / "results.json").write_text(json.dumps(data))
    try:
        results = load_results(tmp_path)
    except InputError as error:
        assert "results.json" in str(error)
    else:
        report = Report(WorkflowJob("a"), results, compare(results, results))
        assert "failed" in "\n".join(preview(context(), report, "all"))
