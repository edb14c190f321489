"""The plots of frequencies in report.html, in real Chromium."""

import pytest

from testbed.browser import Page, requested
from tests.reports.conftest import browser  # noqa: F401
from tests.sampling.conftest import sampled

pytestmark = pytest.mark.real


def test_the_rank_that_never_comes_is_marked(browser, project):  # noqa: F811
    sampled(project, "<b>case", *[{"top_k": 5, "stop": "</script>"}] * 3)
    outcome, page = project.run(sampler_fault="top_k-less-one"), Page(browser)
    for width in (390, 1280):
        page.resize(width)
        page.open(outcome.out)
        assert page.cut_off() == []
    captions = [each.text for each in page.all(".frequencies figcaption")]
    assert captions == ["All 864 random tokens.", "<b>case, which fails."]
    far = [each.get_attribute("textContent") for each in page.all(".frequencies g:has(.far) title")]
    assert [text.split()[1::2][::2] for text in far if "observed 0" in text] == [["5:", "0"]] * 2
    assert "Stage sampler" in page.one(".diagnosis").text
    assert set(requested(browser)) == {page.url}
    assert browser.get_log("browser") == []
