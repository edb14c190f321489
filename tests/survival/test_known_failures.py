"""Known failures still run, and nothing that is tried again turns green."""

from typing import get_args

import pytest

from mm_conformance import KnownFailure, Policy, judge_recording
from mm_conformance.diagnose.findings import _STAGE_SENTENCES
from mm_conformance.diagnose.hypotheses import HYPOTHESES
from mm_conformance.reports.names import REPORTS
from mm_conformance.settings.policy import Cause, Stage
from testbed.fakes.project import TARGET, TOY, Project


@pytest.fixture(scope="module")
def birch_fails(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("birch"))
    assert project.run(fault="mirrored", when="birch").code == 1
    return project


@pytest.mark.parametrize(
    ("known", "statuses", "code"),
    [
        ({"case": "birch"}, "pass xfail pass", 0),
        ({"case": "b*", "engine": TARGET, "device": "cpu"}, "pass xfail pass", 0),
        ({"case": "birch", "engine": "toy"}, "pass xfail pass", 0),
        ({"case": "birch", "engine": "vllm"}, "pass fail pass", 1),
        ({"case": "birch", "device": "cuda"}, "pass fail pass", 1),
        ({"case": "[ab]*"}, "xpass xfail pass", 1),
    ],
)
def test_an_entry_applies_by_pattern_engine_and_device(birch_fails, known, statuses, code):
    policy = Policy(known_failures=(KnownFailure(reason="Not ported.", **known),))
    results = judge_recording(birch_fails.out, policy)
    assert " ".join(case.status for case in results.cases) == statuses
    assert results.exit_code == code
    assert all("Not ported." in c.reason for c in results.cases if c.status in ("xfail", "xpass"))


def test_a_pattern_that_matches_nothing_fails_the_run(birch_fails):
    entries = [{"case": name, "reason": "Not ported."} for name in ("birch", "gone/*")]
    file = birch_fails.write("known.json", {"known_failures": entries})
    outcome = birch_fails.command("judge", birch_fails.out, "--known-failures", file, "--out", "x")
    assert outcome.code == 1
    assert "'gone/*' matches no case" in outcome.results["problems"][0]
    assert "<failure" in (outcome.out / "junit.xml").read_text()


def test_an_entry_for_a_case_that_is_not_selected_is_no_mistake(project):
    project.configure(known_failures=[{"case": "birch", "reason": "Not ported."}])
    assert project.run("--only", "apple").code == 0


def test_a_crash_is_no_known_failure(project):
    project.configure(known_failures=[{"case": "birch", "reason": "Not ported."}])
    outcome = project.run(fault="crash", when="birch")
    assert (outcome.code, outcome.statuses["birch"]) == (3, "error")


def test_repeating_shows_what_is_not_deterministic(project):
    outcome = project.run("--repeat=2", fault="nondeterminism", when="birch")
    assert [case["deterministic"] for case in outcome.cases.values()] == [True, False, True]
    assert "toy is not deterministic. Its attempts differ on birch." in outcome.output


@pytest.mark.parametrize(("fault", "status"), [("mirrored", "fail"), ("crash", "error")])
def test_one_bad_attempt_among_good_ones_counts(project, fault, status):
    outcome = project.run("--repeat=3", fault=fault, when="birch", once=str(project.folder / "x"))
    assert outcome.statuses == {"apple": "pass", "birch": status, "cedar": "pass"}


def known(project, **fields):
    project.configure(known_failures=[{"case": "birch", "reason": "Not ported.", **fields}])


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"engine": "Toy"}, "xfail"),
        ({"dtype": "bfloat16", "model": "model"}, "xfail"),
        ({"dtype": "float16"}, "fail"),
        ({"model": "org/*"}, "fail"),
        ({"status": "error"}, "fail"),
    ],
)
def test_an_entry_is_narrowed_to_a_run(birch_fails, fields, status):
    entry = {"case": "birch", "reason": "Not ported.", **fields}
    file = birch_fails.write("known.json", {"known_failures": [entry]})
    outcome = birch_fails.command("judge", birch_fails.out, "--known-failures", file, "--out", "x")
    assert outcome.statuses["birch"] == status
    assert ("only for" in outcome.cases["birch"]["reason"]) == (status == "fail")


@pytest.mark.parametrize("fields", [{"cause": "channels-swapped"}, {"stage": "media"}])
@pytest.mark.parametrize(("fault", "code"), [("channels-swapped", 0), ("nan", 1), ("drift", 1)])
def test_an_entry_is_narrowed_to_its_fault(project, fields, fault, code):
    known(project, **fields)
    outcome = project.run("--diagnosis-seconds=60", "--repeat=2", fault=fault, when="birch")
    assert outcome.code == code, outcome.output
    assert project.command("judge", project.out).code == code


def test_a_narrowed_entry_must_cover_every_request(project):
    requests = [{"prompt": "Describe the birch."}, {"prompt": "And the elm?"}]
    project.case("birch", requests=requests, asset=project.picture("birch"), sequential=True)
    known(project, cause="channels-swapped")
    assert project.run("--diagnosis-seconds=60", fault="channels-swapped", when="birch").code == 0
    engine = with_fault(project, '"nan" if "elm" in prompt_of(query) else fault')
    outcome = project.run("--diagnosis-seconds=60", engine, fault="channels-swapped", when="birch")
    assert (outcome.code, "for request 2" in outcome.cases["birch"]["reason"]) == (1, True)


def with_fault(project, expression):
    (project.folder / "port.py").write_text(
        TOY.read_text()
        + f"""
class Port(Target):
    seen = []

    def answer(self, query, fault):
        self.seen.append(prompt_of(query))
        return super().answer(query, {expression})
"""
    )
    return "--engine=port.py:Port"


def test_a_narrowed_entry_excuses_nothing_that_was_not_diagnosed(project):
    known(project, cause="channels-swapped")
    outcome = project.run(fault="channels-swapped", when="birch")
    assert (outcome.code, "--diagnosis-seconds" in outcome.cases["birch"]["reason"]) == (1, True)


def test_a_wrong_answer_that_is_known_excuses_no_later_crash(project):
    known(project)
    again = 'segfault() if self.seen.count("Describe the birch.") > 1 else fault'
    outcome = project.run("--repeat=2", with_fault(project, again), fault="mirrored", when="birch")
    assert (outcome.code, outcome.statuses["birch"]) == (3, "error")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_known_crash_is_excused_however_often_it_comes(project, device):
    for number in range(3):
        project.case(f"birch-{number}", prompt="The birch again.", asset=project.picture("birch"))
    known(project, case="birch*", status="error")
    outcome = project.run(fault="crash", when="birch", device=device)
    assert (outcome.code, outcome.results["counts"]["xfail"]) == (0, 4), outcome.output
    assert project.run().statuses["birch"] == "xpass"


def test_a_known_crash_excuses_no_weak_evidence(project):
    known(project, status="error")
    assert project.run(fault="tokens-only", when="birch").statuses["birch"] == "error"


def test_a_run_in_which_all_is_excused_is_not_green(project):
    known(project, case="*")
    outcome = project.run(fault="mirrored")
    assert (outcome.code, "no case passed" in outcome.output) == (3, True)


def test_an_excused_case_does_not_show_that_media_matters(project):
    project.case("words", prompt="Count.")
    known(project, case="[abc]*")
    outcome = project.run(fault="mirrored")
    assert (outcome.code, "--accept no-media" in outcome.output) == (3, True)


def test_every_report_lists_what_was_excluded(project):
    project.write("cases/broken.json", {"prompt": "?", "asset": "absent.png"})
    outcome = project.run("--exclude=bir*", "--exclude=broken", fault="crash", when="birch")
    assert (outcome.code, outcome.results["excluded"]) == (0, ["birch", "broken"])
    assert list(outcome.statuses) == ["apple", "cedar"]
    for text in (outcome.output, *((outcome.out / name).read_text() for name in REPORTS)):
        assert "2 cases were excluded, and not run: birch, broken." in text
    assert project.command("score", project.out).results["excluded"] == ["birch", "broken"]


@pytest.mark.parametrize("pattern", ["*", "elm"])
def test_excluding_all_or_nothing_is_a_mistake(project, pattern):
    outcome = project.run("--exclude", pattern)
    assert (outcome.code, "--exclude" in outcome.output) == (2, True)


def test_a_known_failure_can_name_every_stage_and_cause():
    assert set(get_args(Cause)) == set(HYPOTHESES)
    assert set(get_args(Stage)) == set(_STAGE_SENTENCES)


def test_a_configs_exclusion_does_not_bar_other_cases(project):
    project.configure(exclude=["birch"])
    assert list(project.run("cases/apple.json").statuses) == ["apple"]
