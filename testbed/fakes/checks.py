"""What must hold of every run's folder."""

import json

from junitparser import JUnitXml

from mm_conformance.reports.names import REPORTS
from testbed.fakes.project import wait_until


def assert_not_green(out):
    """All four reports are there and whole, and none could be read as a pass."""
    texts = {name: (out / name).read_text() for name in REPORTS}
    assert json.loads(texts["results.json"])["verdict"] != "pass"
    junit = JUnitXml.fromfile(str(out / "junit.xml"))
    assert junit.failures + junit.errors > 0
    assert "✅" not in texts["summary.md"]
    assert '<header class="pass">' not in texts["report.html"]
    assert texts["report.html"].endswith("</html>\n")


def wait_for_log(project, text, name="toy"):
    log = project.out / "logs" / f"{name}.log"
    wait_until(lambda: log.exists() and text in log.read_text(errors="replace"))


def judged(results):
    """The part of results.json that does not depend on timing."""
    cases = [{**case, "timing": None} for case in results["cases"]]
    return {**results, "cases": cases, "seconds": None}
