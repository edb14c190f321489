"""report.html in real Chromium."""

import pytest
from selenium.webdriver import Keys

from mm_conformance.reports.escape import visible
from testbed.browser import requested
from testbed.fakes.project import TARGET, Project, wait_until

pytestmark = pytest.mark.real


def test_it_opens_on_the_verdict_the_finding_and_the_worst_case(page):
    assert "<b>port</b> is the first that does not" in page.one("h1").text
    assert "red and blue swapped" in page.one("#findings").text
    assert page.rows[0] == "apple"
    assert "cause channels-swapped" in page.one(".diagnosis").text


def test_it_filters_by_status_tag_target_and_text(page):
    everything = page.rows
    page.select("status", "fail")
    assert page.rows == ["apple"]
    page.select("target", "healthy")
    assert page.rows == []
    page.select("status", "Any status")
    assert (page.rows, page.texts("#list thead th")) == (everything, ["Case", "healthy"])
    page.select("tag", "fruit")
    assert page.rows == ["apple-again"]
    assert page.one("h2").text.startswith("apple-again")
    page.select("tag", "Any tag")
    page.one("#search").send_keys("APP")
    assert page.rows == ["apple", "apple-again", "batch"]


def test_targets_stand_side_by_side_and_differ_by_more_than_colour(page):
    left, right = page.all(".answer")
    assert left.rect["y"] == right.rect["y"] and left.rect["x"] < right.rect["x"]
    labels = page.texts("svg text")
    assert labels[: len(labels) // 2] == labels[len(labels) // 2 :]
    assert page.texts(".outcome .badge") == ["✓ pass", "✗ fail"]
    good, bad = (side.find_element("css selector", ".tokens button") for side in (left, right))
    assert (
        good.value_of_css_property("font-weight"),
        bad.value_of_css_property("font-weight"),
    ) == (
        "400",
        "700",
    )


def test_choosing_a_token_shows_both_sides_candidates(page, compared):
    page.select("target", "<b>port</b>")
    (place,) = (case["divergence"] for case in compared.results["cases"] if case["divergence"])

    def shown(side):
        columns = (page.texts(f".candidates .{side} td:nth-child({n})") for n in (1, 2))
        return [(token.replace("·", " "), float(n)) for token, n in zip(*columns, strict=True)]

    tokens = page.all(".tokens button")
    tokens[7].click()
    assert page.one(".candidates h4").text.startswith("Step 7: error")
    assert shown("target")[0][0] == tokens[7].get_property("textContent")
    tokens[place["step"]].click()
    for side in ("target", "reference"):
        assert shown(side) == [(c["token"], round(c["logprob"], 3)) for c in place[side]]


def test_the_plot_puts_a_fault_above_the_floor_and_chooses_steps(page):
    page.select("target", "<b>port</b>")
    dots, floor = page.all("circle"), page.one(".floor").rect
    assert len(dots) == 12
    assert all(dot.rect["y"] + dot.rect["height"] < floor["y"] for dot in dots)
    dots[9].click()
    assert page.one(".candidates h4").text.startswith("Step 9:")


def test_it_works_by_keyboard(page):
    page.one("#target").send_keys(Keys.TAB)
    page.press(Keys.ARROW_DOWN, Keys.ARROW_DOWN)
    assert page.one("h2").text.startswith(page.rows[2])
    page.press(Keys.TAB, Keys.TAB, Keys.HOME, Keys.ARROW_RIGHT, Keys.ARROW_RIGHT)
    assert page.one(".candidates h4").text.startswith("Step 2:")


def test_pictures_frames_and_audio_can_be_decoded(page):
    def widths():
        return [image.get_property("naturalWidth") for image in page.all("img")]

    wait_until(lambda: widths() == [48], 30)
    page.choose("clip")
    wait_until(lambda: len(widths()) == 4 and all(widths()), 30)
    page.choose("speech")
    wait_until(lambda: (page.one("audio").get_property("duration") or 0) > 1, 30)


def test_a_request_of_a_large_batch_is_drawn_when_it_is_opened(page):
    page.choose("batch")
    assert len(page.all(".request")) == 1
    page.all(".part > summary")[5].click()
    wait_until(lambda: len(page.all(".request")) == 2, 30)


def test_hostile_text_stays_text(page, hostile):
    page.choose("<u>hostile")
    assert page.texts(".prompt p") == [f"user{visible(hostile)}"]
    assert all(text.endswith("<i>") for text in page.texts(".tokens button"))
    assert page.all("img, i, u, header :not(.command) > b") == []
    assert len(page.all("script")) == 4
    assert page.browser.title.endswith("mm-conformance")


def test_it_follows_the_system_into_the_dark_and_can_be_switched(page):
    def brightness():
        colour = page.one("body").value_of_css_property("background-color")
        return int(colour.partition("(")[2].partition(",")[0])

    def prefer(scheme):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        page.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    prefer("light")
    assert brightness() > 200
    prefer("dark")
    assert brightness() < 50
    page.one("#theme").click()
    assert brightness() > 200
    page.browser.refresh()
    requested(page.browser)
    assert brightness() > 200
    page.browser.execute_script("localStorage.clear()")
    page.browser.refresh()
    assert brightness() < 50


def test_an_address_of_the_first_release_leads_to_a_case(page, compared):
    page.open(compared.out, "#case=clip")
    assert page.one("h2").text.startswith("clip")


def test_it_shows_broken_answers_without_media(page, tmp_path):
    faults = {"nan": "not finite", "tokens-only": "gap", "no-stop": "(end)", "crash": "last words"}
    faults["huge-token"] = "does not have"
    targets = [{"name": name, "engine": TARGET, "options": {"fault": name}} for name in faults]
    page.open(Project(tmp_path, ["apple"], targets=targets).run("--no-media").out)
    for name, text in faults.items():
        page.select("target", name)
        assert text in page.one("#case").text
        assert "apple.png (not embedded)" in page.one("#case").text
    page.select("target", "nan")
    step = page.one(".first-flaw").get_attribute("title").partition(",")[0]
    assert f"at {step.lower()} the target gives" in page.one(".outcome").text and step != "Step 0"
    assert "nan times" not in page.one("#case").get_attribute("textContent")
