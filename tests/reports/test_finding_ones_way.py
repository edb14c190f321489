"""report.html in real Chromium, on three targets: one healthy, one wrong and one that crashes."""

import shlex
import wave
from dataclasses import replace

import pytest
from selenium.webdriver import Keys

from mm_conformance.cases.discovery import bundled_root
from mm_conformance.diagnose.findings import assess
from mm_conformance.protocol.modules import Point
from mm_conformance.recording.file import Recording
from mm_conformance.reports.files import write_reports
from mm_conformance.results.case import CaseResult, Inquiry
from mm_conformance.results.measures import Figure
from mm_conformance.settings.policy import Policy
from testbed.fakes.project import TARGET, Project, wait_until
from testbed.fakes.toy import WORDS

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    targets = [
        {"name": "transformers", "engine": TARGET},
        {
            "name": "onnxruntime",
            "engine": TARGET,
            "options": {"fault": "one-step", "when": "apple"},
        },
        {
            "name": "vllm-on-a-card",
            "engine": TARGET,
            "options": {"fault": "crash", "when": "birch"},
        },
    ]
    folder = tmp_path_factory.mktemp("three")
    project = Project(folder, ["apple", "birch"], targets=targets, diagnosis_seconds=60)
    project.model(words=[f"{word}_Donaudampfschiff" for word in WORDS])
    for number in range(30):
        project.case(f"a-folder/with-a-long-name-{number}", prompt=f"Count to {number}.")
    project.case(
        "tagged", prompt="Name the orchard.", asset=project.picture("pear"), tags=["fruit"]
    )
    clip = {"path": str(bundled_root() / "assets/ball.mp4"), "num_frames": 20}
    project.case("clip", prompt="Name it.", asset=clip)
    with wave.open(str(folder / "long.wav"), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(range(256)) * 4375)
    project.case("speech", prompt="Name it.", asset="../long.wav")
    assert project.run().code == 1
    return project


@pytest.fixture
def page(page, project):
    page.open(project.out)
    return page


def test_the_address_holds_the_case_and_the_filters(page, project):
    assert page.place == {}
    page.choose("tagged")
    page.select("tag", "fruit")
    page.select("target", "onnxruntime")
    page.one("#search").send_keys("the orch")
    place = {"case": "tagged", "tag": "fruit", "target": "onnxruntime", "search": "the orch"}
    assert page.place == place
    page.open(project.out, "#" + page.browser.current_url.partition("#")[2])
    assert (page.place, page.rows) == (place, ["tagged"])
    assert page.one("#search").get_property("value") == "the orch"


def test_back_stays_in_the_report(page):
    page.choose("clip")
    page.one("#search").send_keys("birch")
    for name, count in (("clip", 35), ("apple", 35)):
        page.browser.back()
        wait_until(lambda name=name: page.one("h2").text.startswith(name), 30)
        assert len(page.rows) == count


def test_a_link_that_is_pasted_into_an_open_report_is_followed(page):
    page.select("status", "fail")
    page.browser.get(f"{page.url}#case=speech")
    wait_until(lambda: page.one("h2").text.startswith("speech"), 30)


def test_the_command_beside_the_failure_is_copied_and_repeats_it(page, project):
    assert page.is_on_screen(page.one("header .command code"))
    (command,) = page.all(".follow-up.fail > .command")
    assert command.text.startswith("Repeat") and page.is_on_screen(command)
    page.one(".follow-up.fail > .command .copy").click()
    page.one("#search").send_keys(Keys.CONTROL, "v")
    words = shlex.split(page.one("#search").get_property("value"))
    before = {path: path.read_bytes() for path in project.out.glob("*.*")}
    again = project.command(*words[1:])
    assert [(c["id"], c["target"], c["status"]) for c in again.results["cases"]] == [
        ("apple", "onnxruntime", "fail")
    ]
    assert before == {path: path.read_bytes() for path in project.out.glob("*.*")}
    assert again.out not in map(project.folder.joinpath, shlex.split(again.results["repeat"]))


def test_a_phone_shows_every_targets_status(page):
    page.resize(390, 844)
    row = page.all("#list tbody tr")[page.rows.index("birch")]
    page.browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", row)
    badges = row.find_elements("css selector", ".badge")
    assert [b.text for b in badges if page.is_on_screen(b)] == ["✓ pass", "✓ pass", "! error"]
    assert page.browser.execute_script("return document.documentElement.scrollWidth") <= 390


@pytest.mark.parametrize("width", [1280, 1366, 1536])
def test_three_targets_stand_side_by_side_and_nothing_is_cut_off(page, width):
    page.resize(width)
    for nodes in (page.all(".outcome"), page.all(".answer")):
        assert len(nodes) == 3 and len({node.rect["y"] for node in nodes}) == 1
        assert nodes[2].rect["x"] + nodes[2].rect["width"] <= width
    assert page.cut_off() == []


@pytest.mark.parametrize("width", [390, 1400])
def test_a_chosen_case_shows_its_name_and_its_verdict(page, width):
    page.resize(width, 600)
    for name in ("tagged", "birch"):
        page.browser.execute_script("scrollTo(0, 1e6)")
        page.choose(name)
        assert page.one("h2").text.startswith(name)
        assert all(map(page.is_on_screen, [page.one("h2"), *page.all(".title .badge")]))


def test_the_worst_step_is_marked_and_all_targets_show_one_step(page):
    def steps():
        return [text.partition(":")[0] for text in page.texts(".candidates h4")]

    assert steps() == ["Step 5"] * 3
    assert page.all(".worst")[1].get_attribute("title") == "Step 5, the first bad one, the worst"
    page.all(".tokens button")[2].click()
    assert steps() == ["Step 2"] * 3


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("fruit", "tagged"),
        ("orchard", "tagged"),
        ("pear.png", "tagged"),
        ("cases/clip.json", "clip"),
        ("could not be judged", "birch"),
        ("last words", "birch"),
        ("17. count", "a-folder/with-a-long-name-17"),
    ],
)
def test_search_finds_tags_prompts_files_findings_and_logs(page, words, name):
    page.one("#search").send_keys(words)
    assert page.rows == [name]


def test_a_preview_says_what_it_leaves_out_and_a_picture_grows(page):
    page.choose("speech")
    assert "the first 60 of 70 seconds" in page.one(".audio figcaption").text
    page.choose("clip")
    assert "16 of 20 frames" in page.one(".video figcaption").text
    page.all(".picture")[3].click()
    assert page.one("#enlarged img").rect["width"] > 1000
    assert page.one("#enlarged img").get_attribute("src") == page.all("img")[3].get_attribute("src")
    page.press(Keys.ESCAPE)
    assert not page.one("#enlarged").is_displayed()


def test_the_modules_are_plotted_by_depth(page, project, tmp_path):
    ratios = 1.0, 1.1515, 84000.0, 1.1
    points = tuple(Point(f"layers.{n}", "output", r, True) for n, r in enumerate(ratios))
    inquiry = Inquiry(points=points, suspect=2, traced="another")
    recording = Recording.open(project.out)
    results = assess(recording, Policy())

    def traced(case: CaseResult):
        found = {"inquiry": inquiry, "module": "layers.2.mlp", "stage": "decode"}
        evidence = "`layers.2.mlp` is wrong after 'a `quoted` text'"
        return replace(case, **found, evidence=evidence) if case.flaw else case

    write_reports(
        tmp_path, replace(results, cases=tuple(map(traced, results.cases))), {"": recording}
    )
    page.open(tmp_path)
    bars = [bar.rect for bar in page.all(".modules .bar")]
    limit = page.one(".modules .cursor").rect["y"]
    assert [bar["x"] for bar in bars] == sorted(bar["x"] for bar in bars)
    assert [bar["y"] < limit for bar in bars] == [False, False, True, False]
    assert page.texts(".modules title")[1].startswith("layers.1: 1.2")
    caption = page.one(".modules figcaption").text
    assert "enters at layers.2: 84,000" in caption and "traced in the case another" in caption
    assert "a figure of its own" in caption and page.cut_off() == []
    assert page.texts(".diagnosis code") == ["layers.2.mlp"]
    assert page.one(".diagnosis").text.endswith("layers.2.mlp is wrong after 'a `quoted` text'.")


def test_a_ratio_is_rounded_once_so_that_all_places_agree(page, project, tmp_path):
    results = assess(Recording.open(project.out), Policy())
    cases = tuple(replace(case, figure=Figure(1.1515, 2.5)) for case in results.cases)
    write_reports(tmp_path, replace(results, cases=cases), {})
    page.open(tmp_path, "#case=clip")
    assert {text[:-1] for text in page.texts(".ratio")} == {Figure(1.1515, 2.5).spelt[0]} == {"1.2"}
    assert "the error is 1.2" in page.one(".outcome").text


def test_a_prompt_shows_its_tools_and_its_template(page, tmp_path):
    project = Project(tmp_path, ["apple"])
    call = {"id": "1", "type": "function", "function": {"name": "weigh", "arguments": "{}"}}
    turns = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "user", "content": "Go on."},
    ]
    tool = {"type": "function", "function": {"name": "scales"}}
    project.case("tools", messages=turns, tools=[tool])
    project.case("raw", prompt="Hello.", prompt_template="Question: {prompt}")
    page.open(project.run().out)
    for word, name in (("weigh", "tools"), ("scales", "tools"), ("Question", "raw")):
        page.browser.get(f"{page.url}#search={word}")
        wait_until(lambda name=name: page.rows == [name], 30)
        assert word in page.one(".prompt").text


def test_a_target_that_a_model_lacks_is_no_skip(page, project, tmp_path):
    results = assess(Recording.open(project.out), Policy())
    cases = tuple(c for c in results.cases if (c.id, c.target) != ("clip", "onnxruntime"))
    write_reports(tmp_path, replace(results, cases=cases), {})
    page.open(tmp_path, "#case=clip")
    assert page.texts(".outcome b") == ["transformers", "vllm-on-a-card"]
    assert "skip" not in page.texts("#status option")
    page.select("target", "onnxruntime")
    assert "clip" not in page.rows


def test_a_reload_keeps_the_view(page):
    page.browser.execute_script("scrollTo(0, 300)")
    wait_until(lambda: page.browser.execute_script("return history.state?.scrolled") == 300, 30)
    page.browser.refresh()
    assert page.browser.execute_script("return scrollY") == 300
