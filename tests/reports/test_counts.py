"""A reader of any one report comes to the same counts and the same verdict."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st
from junitparser import JUnitXml

from mm_conformance.reports.junit import junit
from mm_conformance.reports.results_file.writing import results_json
from mm_conformance.reports.summary import summary
from mm_conformance.results.case import CaseResult
from mm_conformance.results.checks import Problem
from mm_conformance.results.measures import Figure
from mm_conformance.results.run import Results
from mm_conformance.results.statuses import STATUSES


def assert_same_counts(xml, counts):
    suites = [suite for suite in xml if suite.name != "the whole run"]
    tests = [test for suite in suites for test in suite]
    expected = {
        "tests": sum(counts.values()),
        "failures": counts["fail"] + counts["xpass"],
        "errors": counts["error"],
        "skipped": counts["skip"] + counts["xfail"],
    }
    assert {name: sum(getattr(suite, name) for suite in suites) for name in expected} == expected
    assert sum(test.is_passed for test in tests) == counts["pass"]


def test_junitparser_reads_a_real_run(compared):
    xml = JUnitXml.fromfile(str(compared.out / "junit.xml"))
    assert_same_counts(xml, compared.results["counts"])
    assert (xml.tests, xml.failures) == (12, 1)
    (failure,) = (result for suite in xml for test in suite for result in test.result)
    assert failure.type == "channels-swapped"
    assert "First bad step" in failure.text and "Repeat: mm-conformance run" in failure.text


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from(STATUSES)), max_size=5),
    st.lists(st.sampled_from(["fail", "error"]), max_size=2),
    st.booleans(),
)
def test_junit_is_green_exactly_when_the_run_is(rows, problems, complete):
    cases = tuple(CaseResult(str(n), *row, "why") for n, row in enumerate(rows))
    results = Results(
        cases, tuple(Problem(kind, "why") for kind in problems), ("a", "b"), complete=complete
    )
    xml = JUnitXml.fromstring(junit(results).encode())
    assert_same_counts(xml, json.loads(results_json(results))["counts"])
    assert (xml.failures > 0) == (results.verdict == "fail")
    assert (xml.failures + xml.errors == 0) == (results.verdict == "pass")


def test_the_summary_of_a_huge_failure_fits_a_job_summary():
    cases = tuple(CaseResult(f"{n:0150}", "a", "fail", "𠀀" * 9000) for n in range(3000))
    text = summary(Results(cases, targets=("a",)))
    assert len(text.encode()) < 1 << 20
    assert "more cases are not shown here" in text


def test_a_row_of_the_summary_spells_its_figure_as_its_reason_does():
    figure = Figure(3610.71, 2.953)
    case = CaseResult("a", "b", "fail", str(figure), figure=figure)
    row = "| 3610.7 | 3.0 |  |  |  | ` 3610.7 times the noise floor (limit 3.0) ` |"
    assert row in summary(Results((case,), targets=("b",)))
