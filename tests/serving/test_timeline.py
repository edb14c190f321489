"""The time line of report.html, in real Chromium."""

import pytest

from testbed.browser import Page, requested
from tests.reports.conftest import browser  # noqa: F401
from tests.serving.conftest import toy_project

pytestmark = pytest.mark.real


def test_the_wrong_requests_are_marked_and_lead_to_their_case(browser, tmp_path):  # noqa: F811
    outcome = toy_project(tmp_path).stress("--requests=90", "--concurrency=10", needs="ninth-row")
    page = Page(browser)
    for width in (390, 1280):
        page.resize(width)
        page.open(outcome.out)
        assert page.cut_off() == []
        assert "to the right" in page.texts(".timeline .overflow")[-1] or width > 390
    whole = page.all(".timeline svg")[-1]
    bars, wrong = (whole.find_elements("css selector", each) for each in ("a", "a.wrong"))
    assert (len(bars), len(wrong)) == (90, outcome.results["serving"][0]["wrong"])
    bar = page.all(".timeline a.wrong")[-1]
    case = bar.get_attribute("textContent").partition(":")[0]
    page.select("status", "pass")
    click = "arguments[0].dispatchEvent(new MouseEvent('click', {bubbles: true, cancelable: true}))"
    browser.execute_script(click, bar)
    assert page.one("h2").text.startswith(case) and page.is_on_screen(page.one("h2"))
    assert f"request {page.place['request']}," in bar.get_attribute("textContent")
    assert page.is_on_screen(page.one(".wanted .tokens"))
    assert "Stage serving" in page.one(".diagnosis").text
    page.one("#search").send_keys("story")
    assert page.rows
    assert set(requested(browser)) == {page.url}
    assert browser.get_log("browser") == []
