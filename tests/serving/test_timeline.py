"""The time line of report.html, in real Chromium."""

import pytest

from testbed.browser import Page, requested
from tests.reports.conftest import browser  # noqa: F401
from tests.serving.conftest import toy_project

pytestmark = pytest.mark.real


def test_the_wrong_requests_are_marked_and_lead_to_their_case(browser, tmp_path):  # noqa: F811
    outcome = toy_project(tmp_path).stress("--requests=90", "--concurrency=10", needs="ninth-row")
    page = Page(browser)
    for width in (390, 1400):
        page.resize(width)
        page.open(outcome.out)
        assert browser.execute_script("return document.body.scrollWidth <= innerWidth")
    whole = page.all(".timeline svg")[-1]
    bars, wrong = (whole.find_elements("css selector", each) for each in ("a", "a.wrong"))
    assert (len(bars), len(wrong)) == (90, outcome.results["serving"][0]["wrong"])
    bar = page.all(".timeline a.wrong")[-1]
    case = bar.get_attribute("textContent").partition(":")[0]
    browser.execute_script("location.hash = arguments[0].getAttribute('href')", bar)
    assert page.one("h2").text.startswith(case)
    assert "Stage serving" in page.one(".diagnosis").text
    page.one("#search").send_keys("story")
    assert page.rows
    assert set(requested(browser)) == {page.url}
    assert browser.get_log("browser") == []
