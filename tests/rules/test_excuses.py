"""An excuse covers only what it names, and a loosened rule is never invisible."""

import shlex
from dataclasses import replace

import pytest

from mm_conformance import Config, InputError, KnownFailure, Policy, judge_recording, load_cases
from mm_conformance.reports.names import REPORTS
from tests.formats.test_format_1 import SAMPLES

TWO_FAULTS = """
def answer(self, query, fault):
    name = prompt_of(query).rstrip(".").split()[-1]
    first = self.setup.options.get("first", "channels-swapped")
    fault = {"apple": first, "birch": self.setup.options["second"]}.get(name)
    head, spoil = self.toy.head, np.random.default_rng(0).normal(size=self.toy.head.shape)
    self.toy.head = head + 0.1 * spoil * (fault == "head")
    answer, self.toy.head = super().answer(query, fault), head
    return answer
"""


def with_two_faults(project):
    """The birch's answer is the shorter, so the diagnosis begins with the apple."""
    project.case(
        "birch", prompt="Describe the birch.", asset=project.picture("birch"), max_tokens=7
    )
    return project.port(TWO_FAULTS)


def known(*cases, **fields):
    return [{"case": case, "reason": "Known.", **fields} for case in cases]


def judged(project, entries):
    file = project.write("known.json", {"known_failures": entries})
    return project.command("judge", project.out, "--known-failures", file)


@pytest.mark.parametrize("first", ["channels-swapped", "half-swapped"])
@pytest.mark.parametrize(("second", "status"), [("head", "fail"), ("half-swapped", "xfail")])
def test_no_case_inherits_the_stage_of_another(project, first, second, status):
    """The diagnosis knows a cause for swapped channels, and only a stage for the other fault."""
    engine = with_two_faults(project)
    project.configure(known_failures=known("apple", "birch", stage="media"))
    outcome = project.run(engine, "--diagnosis-seconds=60", first=first, second=second)
    assert (outcome.statuses["apple"], outcome.statuses["birch"]) == ("xfail", status)


def test_nor_when_the_known_failures_are_newer_than_the_run(project):
    faults = {"first": "half-swapped", "second": "head"}
    assert project.run(with_two_faults(project), "--diagnosis-seconds=60", **faults).code == 1
    outcome = judged(project, known("apple", "birch", stage="media"))
    assert (outcome.statuses["apple"], outcome.statuses["birch"]) == ("xfail", "fail")


def test_a_probe_that_all_requests_share_excuses_none_that_was_not_diagnosed(project):
    """The birch fails only after other requests, and the apple and any text have a wrong head."""
    with_two_faults(project)
    engine = project.port("""
        calls = 0

        def answer(self, query, fault):
            self.calls, head, prompt = self.calls + 1, self.toy.head, prompt_of(query)
            if "birch" in prompt or "cedar" in prompt:
                is_stale = "birch" in prompt and self.calls > 1
                return super().answer(query, "blind" if is_stale else None)
            self.toy.head = head + 0.1 * np.random.default_rng(0).normal(size=head.shape)
            answer, self.toy.head = super().answer(query, None), head
            return answer
    """)
    first = project.run(engine, "--diagnosis-seconds=60")
    shared = "taken on another failing case"
    assert (first.out / "junit.xml").read_text().count(shared) == 1
    entries = known("apple", "birch", stage="language-model")
    outcome = judged(project, entries)
    assert (outcome.statuses["apple"], outcome.statuses["birch"]) == ("xfail", "fail")


@pytest.mark.parametrize("change", ['text="nonsense"', 'stop="stop"'])
def test_the_stage_of_one_fault_excuses_no_wrong_text_or_ending(project, change):
    engine = project.port(f"""
        def answer(self, query, fault):
            if "apple" not in prompt_of(query):
                return super().answer(query, None)
            return replace(super().answer(query, "half-swapped"), {change})
    """)
    project.configure(known_failures=known("apple", stage="media"))
    outcome = project.run(engine, "--diagnosis-seconds=60")
    assert outcome.statuses["apple"] == "fail"
    assert "does not cover that fault, whose stage is output" in outcome.cases["apple"]["reason"]
    assert "the diagnosis will decide" in outcome.output
    assert "the diagnosis shows none" not in outcome.output
    both = known("apple", stage="media") + known("apple", stage="output")
    assert judged(project, both).code == 0


def test_an_id_is_no_pattern(project):
    for name in ("c[1]", "c1"):
        project.case(name, prompt=f"Describe elm {name}.", asset=project.picture(name))
    project.configure(known_failures=known("c[1]"))
    outcome = project.run(fault="mirrored", when="elm")
    assert (outcome.statuses["c[1]"], outcome.statuses["c1"]) == ("xfail", "fail")
    assert project.run("cases/c1.json", fault="mirrored").statuses == {"c1": "fail"}
    assert project.run("--exclude=c[1]", fault="mirrored", when="elm").statuses["c1"] == "fail"


def test_an_entry_follows_its_case_to_a_shorter_id(project):
    for name in ("apple", "elm"):
        project.case(f"more/{name}", prompt=f"More of the {name}.", asset=project.picture(name))
    project.configure(known_failures=known("apple", "more/elm"))
    assert project.run("cases/more", fault="mirrored").statuses == {"apple": "fail", "elm": "xfail"}


@pytest.mark.parametrize("fault", ["mirrored", None])
def test_a_known_failure_excuses_no_time(project, fault):
    project.configure(known_failures=known("birch"))
    outcome = project.run("--max-latency=1e-9", fault=fault, when="birch")
    assert (outcome.statuses["birch"], "budget" in outcome.cases["birch"]["reason"]) == ("fail", 1)


def test_every_report_names_a_rule_that_was_loosened(project):
    project.case("loose", prompt="Count.", tolerance=3)
    assert project.run(noise=4).code == 1
    assert project.command("judge", project.out, "--tolerance=4").code == 0
    outcome = project.command("judge", project.out)
    posted = project.command("publish", project.out, "--dry-run").output
    for text in (outcome.output, posted, *((project.out / name).read_text() for name in REPORTS)):
        assert "--tolerance 4" in text and "own tolerance or check: loose" in text


def test_the_repeat_line_undoes_what_the_config_loosens(project):
    project.configure(policy={"tolerance": 4, "check": "top-k"})
    outcome = project.run("--tolerance=1", "--check=noise", noise=4)
    again = project.command(*shlex.split(outcome.cases["apple"]["repeat"])[1:])
    assert (outcome.code, again.code) == (1, 1)


@pytest.mark.parametrize(
    ("policy", "field"),
    [
        (Policy(tolerance=10), "tolerance"),
        (Policy(tolerance=float("nan")), "tolerance"),
        (Policy(top_k=1000), "top_k"),
        (Policy(max_latency=0), "max_latency"),
        (Policy(accept=("all",)), "accept"),
        (Policy(known_failures=(KnownFailure("a", "b", stage="medai"),)), "stage"),
    ],
)
def test_python_has_the_ranges_that_the_flags_have(policy, field):
    with pytest.raises(InputError, match=field):
        judge_recording(SAMPLES, policy)
    with pytest.raises(InputError, match=field):
        load_cases(Config(models=(replace(Config(name="a"), policy=policy),)))


def test_one_cases_top_k_changes_no_other_case(project):
    alone = project.run().cases["apple"]
    project.case("wide", prompt="Count.", check="top-k", top_k=20)
    outcome = project.run()
    assert outcome.statuses["wide"] == "pass"
    assert [outcome.cases["apple"][name] == alone[name] for name in ("answers", "noise")] == [1, 1]


def test_no_attempt_inherits_the_stage_of_another(project):
    project.configure(known_failures=known("birch", stage="media"))
    engine = with_two_faults(project)
    with (project.folder / "port.py").open("a") as port:
        port.write("""
    def generate(self, queries):
        is_once = "birch" in prompt_of(queries[0]) and not Path("once").exists()
        self.setup.options["second"] = "head" if is_once else "half-swapped"
        if is_once:
            Path("once").touch()
        return super().generate(queries)
""")
    flags = engine, "--exclude=apple", "--repeat=2", "--diagnosis-seconds=60"
    assert [project.run(*flags).statuses["birch"] for _ in range(2)] == ["fail", "xfail"]


def test_a_cases_own_top_k_is_named_too(project):
    project.case("wide", prompt="Count.", top_k=20)
    assert "own tolerance or check: wide" in project.run("--check=top-k").output


def test_under_models_every_way_to_judge_finds_the_same_entries_stale(project):
    few = {"name": "few", "model": "model", "cases": ["cases/apple.json"]}
    project.configure(models=[{"model": "model"}, few])
    assert project.run(fault="mirrored", when="birch").code == 1
    for cases, code in ((["birch"], 0), (["birch", "gone"], 1)):
        file = project.write("known.json", {"known_failures": known(*cases)})
        policy = Policy(known_failures=tuple(KnownFailure(case, "Known.") for case in cases))
        assert judge_recording(project.out, policy).exit_code == code
        assert project.command("judge", project.out, "--known-failures", file).code == code
