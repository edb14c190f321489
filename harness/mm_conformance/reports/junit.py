"""Makes junit.xml, with a suite for each target.

One more suite holds any problem of the whole run that is worse than every case's result.
"""

import math
import os
from xml.etree import ElementTree

import junit_xml

from mm_conformance.reports.details import details
from mm_conformance.reports.escape import one_line, visible
from mm_conformance.reports.facts import facts_of
from mm_conformance.results.case import CaseResult
from mm_conformance.results.checks import Problem
from mm_conformance.results.run import Results
from mm_conformance.results.statuses import rank, verdict_for

_COUNTS = ("tests", "failures", "errors")


def junit(results: Results) -> str:
    suites = [
        junit_xml.TestSuite(
            one_line(target),
            [_test_case(case) for case in results.cases if case.target == target],
            properties={
                one_line(title): one_line(text) for title, text in facts_of(results, target)
            },
            stdout=visible(
                "\n".join(
                    [
                        *results.cautions,
                        *(f.text for f in results.findings if f.target == target),
                        *results.notes,
                    ]
                )
            ),
        )
        for target in results.targets
    ]
    # A reader that sees only this file must not take a run that did not pass for a pass.
    stated = list(results.problems)
    if not stated and results.verdict == "error":
        stated.append(Problem("error", results.headline))
    if problems := [problem for problem in stated if _is_worse_than_every_case(problem, results)]:
        cases = [_problem_case(number, problem) for number, problem in enumerate(problems, 1)]
        suites.append(junit_xml.TestSuite("the whole run", cases))
    return _document([suite.build_xml_doc() for suite in suites])


def _is_worse_than_every_case(problem: Problem, results: Results) -> bool:
    """Return whether a problem of the whole run has a worse verdict than any case gives the run.

    Such a problem needs a test case of its own, or junit.xml would look better than the run is.
    """
    return all(rank(verdict_for(case.status)) > rank(problem.verdict) for case in results.cases)


def _test_case(case: CaseResult) -> junit_xml.TestCase:
    seconds = case.timing.seconds if case.timing and math.isfinite(case.timing.seconds) else 0
    # Without a `file` attribute, GitHub's publishing actions annotate any file that is named like
    # the target. Jenkins' schema forbids the attribute, so it is written only on GitHub Actions.
    file = one_line(case.file or case.id) if os.environ.get("GITHUB_ACTIONS") else None
    test = junit_xml.TestCase(one_line(case.id), one_line(case.target), seconds, file=file)
    message = one_line(case.reason)
    if verdict_for(case.status) == "fail":
        kind = one_line(case.cause or case.stage or "")
        test.add_failure_info(message, visible(details(case)), kind)
    elif case.status == "error":
        test.add_error_info(message, visible(details(case)))
    elif case.status != "pass":
        test.add_skipped_info(f"known failure: {message}" if case.status == "xfail" else message)
    return test


def _problem_case(number: int, problem: Problem) -> junit_xml.TestCase:
    test = junit_xml.TestCase(f"problem {number}", "mm-conformance", 0)
    add = test.add_failure_info if problem.verdict == "fail" else test.add_error_info
    lines = problem.text, problem.repeat and f"Repeat: {problem.repeat}", problem.log_tail
    add(one_line(problem.text), visible("\n".join(filter(None, lines))))
    return test


def _document(suites: list[ElementTree.Element]) -> str:
    """Join the suites into one XML document with totals, which Jenkins' schema accepts.

    That schema forbids the attribute `disabled`, and times with more than three decimals.
    """
    root = ElementTree.Element("testsuites", name="mm-conformance")
    root.extend(suites)
    root.attrib.update({name: str(sum(int(s.attrib[name]) for s in suites)) for name in _COUNTS})
    root.set("time", str(sum(float(suite.attrib["time"]) for suite in suites)))
    for element in root.iter():
        element.attrib.pop("disabled", None)
        if element.tag in ("testsuites", "testsuite", "testcase"):
            element.set("time", f"{float(element.get('time', 0)):.3f}")
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'
