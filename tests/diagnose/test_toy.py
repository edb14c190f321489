"""The search for a cause, end to end, on a model that costs nothing."""

import re
import shlex
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from mm_conformance.diagnose.naming import fits_by_chance
from mm_conformance.recording.entries import Trial
from mm_conformance.recording.file import Recording
from mm_conformance.results.case import CaseResult
from testbed.fakes.project import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path, diagnosis_seconds=600)


def diagnoses(outcome):
    return {(case["stage"], case["cause"]) for case in outcome.cases.values()}


def test_failures_with_one_cause_are_one_finding_in_every_report(project):
    outcome = project.run(fault="channels-swapped")
    assert diagnoses(outcome) == {("media", "channels-swapped")}
    finding = "3 cases fail: the target sees red and blue swapped"
    assert finding in outcome.output
    for report in ("results.json", "junit.xml", "summary.md", "report.html"):
        assert finding in (outcome.out / report).read_text()
    assert diagnoses(project.command("judge", outcome.out, "--out", "again")) == diagnoses(outcome)


def test_no_cause_is_named_when_a_rival_fits_as_well(project):
    halves = np.zeros((32, 48, 3), np.uint8)
    halves[:, :24, 0] = halves[:, 24:, 2] = 255
    Image.fromarray(halves).save(project.picture("apple"))
    case = project.run("--only", "apple", fault="mirrored").cases["apple"]
    assert (case["status"], case["cause"]) == ("fail", None)
    assert not {"mirrored", "channels-swapped"} & set(case["ruled_out"])
    junit = (project.out / "junit.xml").read_text()
    assert all(f"{name} fits, but so does" in junit for name in ("channels-swapped", "mirrored"))


@pytest.mark.parametrize(
    ("cause", "fitting", "against", "is_chance"),
    [("rope-base", 1, 2, True), ("rope-base", 2, 2, False), ("exif-ignored", 1, 2, False)],
)
def test_a_mistake_in_the_model_must_fit_as_many_cases_as_rule_it_out(
    cause, fitting, against, is_chance
):
    fits = CaseResult("case", "port", "fail", cause=cause)
    misfits = replace(fits, cause=None, ruled_out=(cause,))
    results = [fits] * fitting + [misfits] * against + [replace(misfits, target="other")] * 5
    assert fits_by_chance(fits, results) == is_chance


def test_a_fault_without_a_hypothesis_gets_no_cause_but_what_was_ruled_out(project):
    outcome = project.run(fault="blind")
    assert diagnoses(outcome) == {("media", None)}
    assert {"channels-swapped", "mirrored"} <= set(outcome.cases["apple"]["ruled_out"])


def test_a_mistake_that_explains_a_part_is_neither_named_nor_ruled_out(project):
    case = project.run("--only", "apple", fault="half-swapped").cases["apple"]
    assert (case["status"], case["cause"]) == ("fail", None)
    assert "channels-swapped" not in case["ruled_out"]
    assert "mirrored" in case["ruled_out"]
    junit = (project.out / "junit.xml").read_text()
    assert re.search(r"channels-swapped removes \d\d% of the error, but not all", junit)


def test_a_fault_after_the_prefill_is_in_decoding(project):
    assert diagnoses(project.run(fault="drift")) == {("decode", None)}


def test_a_fault_of_caching_that_spoils_any_later_text_too_is_in_the_cache(project):
    port = project.port("""
        asked = None

        def answer(self, query, fault):
            self.asked = self.asked or prompt_of(query)
            return super().answer(query, "one-step" if prompt_of(query) != self.asked else None)
    """)
    outcome = project.run(port)
    assert outcome.statuses == {"apple": "pass", "birch": "fail", "cedar": "fail"}
    assert {outcome.cases[name]["stage"] for name in ("birch", "cedar")} == {"cache"}


def test_unrelated_logprobs_are_not_taken_for_wrong_ids_under_a_wide_floor(project):
    port = project.port("""
        def __init__(self, setup):
            super().__init__(setup)
            self.toy.embedding = self.toy.embedding[::-1]
    """)
    cases = project.run(port, "--declare", "int4").cases.values()
    assert {case["stage"] for case in cases if case["status"] == "fail"} == {"language-model"}


@pytest.mark.parametrize("flags", [(), ("--declare", "int4", "--engine-option=weights=true")])
def test_logprobs_beside_the_wrong_ids_are_a_fault_of_the_output(project, flags):
    port = project.port("""
        def answer(self, query, fault):
            right = super().answer(query, fault)
            ids = right.top_ids
            return replace(right, top_ids=np.hstack([ids[:, :1], ids[:, :0:-1]]))
    """)
    outcome = project.run(port, *flags)
    assert diagnoses(outcome) == {("output", None)}
    assert "stand beside the wrong ids" in outcome.cases["apple"]["evidence"]


def test_no_setting_is_blamed_that_only_steers_the_answer_round_the_fault(project):
    port = project.port("""
        def __init__(self, setup):
            from mm_conformance.engines import Switch

            super().__init__(setup)
            self.info = replace(self.info, switches=(Switch("fusion", False),))

        def answer(self, query, fault):
            def rounded(who):
                return lambda ids, _: self.toy.logits(query, ids, self.rounding, who)

            trigger = list(self.toy.answer(query, rounded("True")).tokens[:10])

            def next_logits(ids, step):
                logits = rounded(str(self.setup.options.get("fusion", True)))(ids, step)
                return -logits.clip(-8) if ids[-10:] == trigger else logits

            return self.toy.answer(query, next_logits, self.setup.top_k)
    """)
    outcome = project.run(port, "--only", "apple", "--declare", "int4")
    assert (outcome.cases["apple"]["status"], outcome.cases["apple"]["setting"]) == ("fail", None)
    assert (
        "Started the target with fusion off: it conforms."
        in outcome.results["findings"][0]["tried"]
    )


def test_probes_see_a_fault_that_only_the_targets_own_weights_show(project):
    outcome = project.run("--declare", "int4", weights=True, noise=6)
    assert "against its own weights" in outcome.output
    assert diagnoses(outcome) == {("language-model", None)}


def test_a_cause_is_tried_on_the_targets_own_weights(project):
    outcome = project.run("--declare", "int4", weights=True, fault="channels-swapped")
    assert diagnoses(outcome) == {("media", "channels-swapped")}


def test_a_mistake_that_explains_nothing_takes_one_pass_on_the_targets_own_weights(project):
    outcome = project.run("--declare", "int4", weights=True, fault="channels-swapped")
    recording = Recording.open(outcome.out / "recording.jsonl")
    entries = [entry for case in outcome.cases for entry in recording.entries_of(case)]
    has_floor = {e.cause: e.scores.own_twin is not None for e in entries if isinstance(e, Trial)}
    assert has_floor["channels-swapped"]
    assert not has_floor["mirrored"]


def test_a_spent_budget_leaves_the_verdict_and_names_nothing(project):
    outcome = project.run("--diagnosis-seconds", "0.001", fault="channels-swapped")
    assert (outcome.code, diagnoses(outcome)) == (1, {(None, None)})


def test_nothing_is_diagnosed_after_a_pass(project):
    assert project.run().code == 0
    recording = (project.out / "recording.jsonl").read_text()
    assert '"entry":"probe"' not in recording
    assert '"entry":"trial"' not in recording


def test_a_diagnosis_says_what_it_did_and_suggests_no_repeats_of_a_steady_error(project):
    (finding,) = project.run(fault="drift").results["findings"]
    steps = "\n".join(finding["tried"])
    assert "worst steps in a prefill: it conforms, which rules out the prefill" in steps
    assert "Could not compare modules: only the transformers reference" in steps
    assert (finding["out_of_time"], finding["further"]) == (False, None)


def test_repeats_are_suggested_for_an_error_that_does_not_come_again(project):
    outcome = project.run("--dtype=float32", fault="drift", when="cedar", once="spent")
    (finding,) = outcome.results["findings"]
    assert finding["further"].endswith("--only cedar --repeat 3")


@pytest.mark.parametrize("seconds", ["0", "0.001"])
def test_without_time_it_says_so_and_its_command_goes_further(project, seconds):
    outcome = project.run("--diagnosis-seconds", seconds, fault="channels-swapped")
    (finding,) = outcome.results["findings"]
    assert finding["out_of_time"]
    assert ("ran out" if float(seconds) else "is 0") in finding["tried"][-1]
    assert f"Go further: {finding['further']}" in outcome.output
    further = project.command(*shlex.split(finding["further"])[1:])
    assert diagnoses(further) == {("media", "channels-swapped")}


@pytest.mark.lengthy
def test_score_tries_a_cause_on_the_weights_beside_the_recording(project):
    flags = "--declare=int4", "--out", "recorded"
    assert project.command("record", *flags, weights=True, fault="channels-swapped").code == 0
    outcome = project.command("score", "recorded")
    assert diagnoses(outcome) == {("media", "channels-swapped")}
    entries = Recording.open(outcome.out).entries_of("cedar")
    fitting = [e for e in entries if isinstance(e, Trial) and e.cause == "channels-swapped"]
    assert {each.scores.own is not None for each in fitting} == {True}
