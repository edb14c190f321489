"""report.html at a phone's width and a laptop's, with long tokens, prompts and commands."""

import pytest
from selenium.webdriver import Keys

from testbed.fakes.project import TARGET, Project, wait_until
from testbed.fakes.toy import WORDS

pytestmark = [pytest.mark.real, pytest.mark.parametrize("width", [390, 1280])]

QUESTION = "So which fruit was it?"
LAST = "z-many/case-229"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    faults = {"one-step": "apple", "crash": "birch", "mirrored": "cedar"}
    targets = [
        {
            "name": f"an-engine-with-{fault}",
            "engine": TARGET,
            "options": {"fault": fault, "when": n},
        }
        for fault, n in faults.items()
    ]
    known = [{"case": "cedar", "engine": "an-engine-with-mirrored", "reason": "Not ported yet."}]
    folder = tmp_path_factory.mktemp("a-folder-with-a-name-that-makes-each-command-long")
    project = Project(folder, ["apple", "birch"], targets=targets, known_failures=known)
    project.model(words=[f"{word}_Donaudampfschifffahrtsgesellschaftskapitän" for word in WORDS])
    project.case("cedar", prompt=["Describe cedar.", "Again cedar."], asset=project.picture("c"))
    project.case("long-prompt", prompt="A line of a long log. " * 500 + QUESTION)
    turns = [{"role": ("user", "assistant")[n % 2], "content": f"Turn {n}."} for n in range(41)]
    project.case("long-talk", messages=turns)
    project.case("long-answers", prompt=["Count.", "Count on."] * 3, max_tokens=90, ignore_eos=True)
    for number in range(230):
        project.case(f"z-many/case-{number:03}", prompt=f"Count to {number}.", max_tokens=2)
    flags = [f"--engine-env=A_VARIABLE_WITH_A_LONG_NAME_{n}={'long-' * 8}" for n in range(6)]
    assert project.run(*flags).code == 1
    return project


@pytest.fixture
def page(page, project, width):
    page.resize(width)
    page.open(project.out)
    return page


def is_title(page, name):
    return page.one("h2").text.startswith(name) and page.is_on_screen(page.one("h2"))


def test_nothing_is_cut_off_without_a_sign(page, project):
    for name in ("apple", "birch", "cedar", "long-prompt", "long-talk", "long-answers"):
        page.choose(name)
        page.browser.execute_script("for (e of document.querySelectorAll('details')) e.open = true")
        assert page.cut_off() == [], name
    assert "below" in page.one("#list + .overflow").text
    assert "Scroll" in page.one(".tokens + .overflow").text
    # The check itself must notice a box that hides something.
    page.browser.execute_script("document.querySelector('.command code').style.cssText = "
                                "'max-height: 2em; overflow: auto'")  # fmt: skip
    assert page.cut_off() == ['<code style="max-height: 2em; overflow: auto;"></code>']


def test_commands_and_logs_take_the_whole_width_of_a_case(page, width):
    page.choose("birch")
    whole = page.one("#case > div").rect["width"]
    for node in (page.one("#case pre"), page.one("#case .command code")):
        assert node.rect["width"] > 0.9 * whole > 0.5 * width


def test_a_long_prompt_shows_its_question_and_can_be_unfolded(page):
    page.choose("long-prompt")
    folded = page.one(".prompt").text
    assert folded.endswith(QUESTION) and len(folded) < 800
    page.one(".unfold").click()
    whole = page.one(".prompt").text
    assert whole.endswith(QUESTION) and "7,022 characters are left out" in whole
    page.choose("long-talk")
    assert page.texts(".prompt p")[-1] == "userTurn 40."
    page.one(".unfold").click()
    assert len(page.all(".prompt p")) == 41


def test_a_finding_leads_to_its_cases_whatever_the_filters_and_can_be_cleared(page):
    everything = page.rows
    page.select("status", "xfail")
    page.one("#search").send_keys("cedar")
    page.browser.execute_script("scrollTo(0, 0)")
    page.one("#findings [data-finding]").click()
    assert (page.rows, page.place) == (["apple"], {"finding": "0"})
    assert page.is_on_screen(page.one("#list tbody button"))
    page.one("#clear").click()
    assert (page.rows, page.place) == (everything, {})
    assert not page.one("#clear").is_displayed()


def test_a_link_brings_its_case_and_its_row_into_view(page, project, width):
    assert page.browser.execute_script("return scrollY") == 0
    for name in ("apple", LAST):
        page.open(project.out, f"#case={name}&status=error")
        assert is_title(page, name) and page.place == {"case": name}
        if width == 390:  # The list stands above the case.
            page.browser.execute_script("document.querySelector('nav').scrollIntoView()")
        assert page.is_on_screen(page.one("#list [aria-current]"))


def test_a_link_to_a_case_that_the_report_lacks_says_so(page, project):
    page.open(project.out, "#case=gone")
    assert page.one("#case").text.startswith('This report has no case "gone".')
    assert page.is_on_screen(page.one("#case p")) and page.place == {"case": "gone"}
    page.choose("birch")
    assert is_title(page, "birch")


def test_back_returns_to_the_list(page):
    page.choose("long-talk")
    assert is_title(page, "long-talk")
    page.browser.execute_script("scrollBy(0, 1e6)")
    page.browser.back()
    row = page.all("#list tbody button")[page.rows.index("long-talk")]
    wait_until(lambda: page.place == {} and page.is_on_screen(row), 30)


def test_back_closes_a_picture_and_closing_it_leaves_no_step_to_go_back(page):
    page.choose("cedar")
    for close in (page.browser.back, lambda: page.press(Keys.ESCAPE)):
        page.browser.execute_script("document.querySelector('.picture').click()")
        assert page.one("#enlarged").is_displayed()
        close()
        wait_until(lambda: not page.browser.execute_script("return history.state?.isPicture"), 30)
        assert not page.one("#enlarged").is_displayed() and page.place == {"case": "cedar"}
    page.browser.back()
    wait_until(lambda: page.place == {}, 30)


def test_the_address_holds_the_chosen_step(page, project):
    page.open(project.out, "#case=long-answers&request=6&step=80")
    token = page.one(".wanted .token[aria-current]")
    assert page.one(".wanted .candidates h4").text.startswith("Step 80:")
    wait_until(lambda: page.is_on_screen(token), 30)
    token.send_keys(Keys.ARROW_LEFT)
    assert page.place == {"case": "long-answers", "request": "6", "step": "79"}
    page.choose("apple")
    assert page.place == {"case": "apple"}


def test_a_known_failure_is_explained_and_found(page):
    assert "xfail is a known failure" in page.one("#key").text
    page.one("#search").send_keys("known failure")
    assert page.rows == ["cedar"]
    assert "does not fail the run" in page.one(".outcome.xfail").text
    assert page.texts(".part > summary .badge") == ["✗ xfail"] * 2
