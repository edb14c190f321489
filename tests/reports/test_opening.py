"""What a red run's reports begin with."""

import json
import re
import shlex

import pytest
from junitparser import JUnitXml

from testbed.fakes.project import TARGET, Project


def lines_of(text):
    return [line for line in text.splitlines() if line]


def test_every_report_says_what_where_and_how_to_repeat(compared):
    results = compared.results
    what, where, repeat = (
        "the answer differs from the reference in 1 case",
        *map(results.get, ("where", "repeat")),
    )
    assert what in results["headline"] and "red and blue swapped" in where
    assert shlex.split(repeat)[-2:] == ["--only", "apple"]
    summary = lines_of((compared.out / "summary.md").read_text())
    assert [*map(str.__contains__, summary, (what, where, repeat))] == [True] * 3
    terminal = lines_of(compared.output)[-3:]
    assert [*map(str.__contains__, terminal, (where, repeat, what))] == [True] * 3
    xml = JUnitXml.fromfile(str(compared.out / "junit.xml"))
    (failure,) = (result.text for suite in xml for test in suite for result in test.result)
    reason, stage, command, prompt = lines_of(failure)[:4]
    assert re.fullmatch(r"the logprob error is [\d.]+ times the noise floor \(limit 2.5\)", reason)
    assert stage.startswith("Stage media, cause channels-swapped")
    assert command == f"Repeat: {repeat}"
    assert "apple.png] Describe the apple." in prompt


def test_a_failure_has_one_figure_in_all_reports(tmp_path):
    outcome = Project(tmp_path, ["apple"]).run(fault="one-step")
    ratio, limit = (f"{outcome.cases['apple']['figure'][key]:.1f}" for key in ("ratio", "limit"))
    for text in (outcome.output, *(f.read_text() for f in outcome.out.glob("[sjr]*.[mxj]*[dln]"))):
        found = set(re.findall(r"([\d.]+) times the noise floor \(limit ([\d.]+)\)", text))
        assert found <= {(ratio, limit)}
    assert f"| {ratio} | {limit} |" in (outcome.out / "summary.md").read_text()


def test_a_crash_is_a_finding(tmp_path):
    results = Project(tmp_path).run(fault="crash", when="birch").results
    assert results["headline"].startswith("Could not be judged: the target crashed in 1 case")
    (finding,) = results["findings"]
    assert (finding["status"], finding["cases"]) == ("error", ["birch"])
    assert "SIGSEGV" in results["where"] and results["repeat"].endswith("--only birch")


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [("apple", "a known failure passes in 1 case"), ("gone", "'gone' matches no case")],
)
def test_a_run_in_which_no_case_fails_says_why_it_is_red(tmp_path, pattern, reason):
    known = [{"case": pattern, "reason": "A bug."}]
    results = Project(tmp_path, known_failures=known).run().results
    assert results["headline"].startswith("Does not conform") and reason in results["headline"]
    assert results["where"] and results["repeat"]


def test_a_green_run_has_no_reason_and_no_command(tmp_path):
    outcome = Project(tmp_path).run()
    start = [outcome.results[name] for name in ("headline", "where", "repeat")]
    assert start == ["Conforms (3 pass)", None, None]
    assert "Repeat" not in outcome.output
    assert json.dumps(outcome.results["parity"], allow_nan=False) != "[]"


def test_every_report_has_the_parity_figures(compared):
    healthy, wrong = compared.results["parity"]
    for name in ("mean_logprob_difference", "kl_estimate"):
        assert healthy[name]["target"] < 3 * healthy[name]["rounding"] < wrong[name]["target"]
    for name in ("summary.md", "junit.xml", "report.html"):
        assert "KL, estimated from the top tokens," in (compared.out / name).read_text()
    assert "top-token agreement" in compared.output


@pytest.mark.parametrize(
    "flags",
    [
        ["--known-failures=known.json"],
        ["--only=apple", "--only=birch", "--lacks=image"],
        ["--tag=image", "--exclude=apple", "--lacks=image", "--no-media"],
    ],
)
def test_the_command_is_as_red_as_its_run(tmp_path, flags):
    project = Project(tmp_path)
    project.case("words", prompt="Hello.")
    project.write("known.json", {"known_failures": [{"case": "apple", "reason": "A bug."}]})
    first = project.run(*flags)
    again = project.command(*shlex.split(first.results["repeat"])[1:])
    assert again.code == first.code != 0
    assert again.results["where"] == first.results["where"]
    assert ("--no-media" in first.results["repeat"]) == ("--no-media" in flags)


def test_all_three_lines_are_on_the_first_target_that_fails(tmp_path):
    options = {"one": {"fault": "mirrored", "when": "birch"}, "two": {"fault": "mirrored"}}
    targets = [{"name": name, "engine": TARGET, "options": each} for name, each in options.items()]
    results = Project(tmp_path, targets=targets).run().results
    assert re.match("one is the first that does not conform: .* in 1 case ", results["headline"])
    assert " on one: " in results["where"] and "--target one" in results["repeat"]


def test_a_wrong_answer_comes_before_slow_ones(tmp_path):
    outcome = Project(tmp_path).run("--min-tokens-per-second=1e9", fault="mirrored", when="birch")
    assert [finding["cases"] for finding in outcome.results["findings"]] == [
        ["birch"],
        ["apple", "cedar"],
    ]
