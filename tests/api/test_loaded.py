"""Engines that are already loaded, in `run_cases` and in `assert_conforms`."""

import json
import os
import re
import subprocess
import sys
import threading
import warnings
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from mm_conformance import Config, InputError, Policy, Target, load_cases, run_cases
from mm_conformance.engines import Setup, Switch, adapt
from mm_conformance.protocol.precision import Precision
from mm_conformance.run.loaded_engines import without_engines
from mm_conformance.testing import ConformanceWarning, assert_conforms
from testbed.components import ROOT
from testbed.fakes import serving, toy
from testbed.fakes.project import REFERENCE, Project


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)


class Loaded(toy.Target):
    """The toy, which remembers how it was used."""

    def __init__(self, project, dtype="bfloat16", **options):
        model = str(project.folder / "model")
        super().__init__(Setup(model, precision=Precision(dtype), options=options))
        self.queries, self.threads = [], set()

    def generate(self, queries):
        self.queries += queries
        self.threads.add(threading.current_thread())
        return super().generate(queries)

    def close(self):
        raise AssertionError("the engine was closed")


def settings_of(project):
    return {"reference": REFERENCE, "allow_paths": [project.folder], "cache_dir": "cache"}


def run(project, engine, *, resume=False, **settings):
    target = engine if isinstance(engine, Target) else Target(engine=engine)
    config = Config(["cases"], model="model", targets=[target], **settings_of(project) | settings)
    return run_cases(config, project.out, resume=resume)


def conforms(project, engine, **settings):
    return assert_conforms(engine, "model", "cases", **settings_of(project) | settings)


def test_an_object_passes_on_the_callers_thread_and_is_not_closed(project):
    results = run(project, engine := Loaded(project))
    assert (results.verdict, {case.target for case in results.cases}) == ("pass", {"Loaded"})
    assert engine.threads == {threading.current_thread()}
    assert (
        len(load_cases(Config(["cases"], targets=[Target(engine=engine)], allow_paths=["."]))) == 3
    )


def test_it_is_held_to_the_dtype_that_it_reports(project):
    engine = Loaded(project)
    engine.info = replace(engine.info, dtype="float32")
    assert run(project, engine, diagnosis_seconds=0).verdict == "fail"
    assert run(project, Loaded(project, "float16")).tested.targets[0].dtype == "float16"


def test_no_answer_is_reused_after_the_object_has_changed(project):
    engine = Loaded(project)
    assert run(project, engine).verdict == "pass"
    engine.toy.head *= 1.5
    results = run(project, engine, resume=True, diagnosis_seconds=0)
    assert results.verdict == "fail"
    assert any("Nothing was resumed" in note for note in results.notes)


def test_the_command_does_not_resume_an_objects_recording(project):
    run(project, Target("toy", Loaded(project)))
    assert project.run("--resume").code == 2


def test_the_objects_own_cache_cannot_hide_a_change(project):
    class Caching(Loaded):
        def answer(self, query, fault):
            key = query.cache_salt, toy.prompt_of(query)
            return self.cache.setdefault(key, super().answer(query, fault))

    engine = Caching(project)
    engine.cache = {}
    assert run(project, engine).verdict == "pass"
    engine.toy.head *= 1.5
    assert {case.status for case in run(project, engine, diagnosis_seconds=0).cases} == {"fail"}


def test_an_engine_that_empties_its_caches_keeps_its_own_keys(project):
    engine, setups = Loaded(project), []
    engine.begin_run = setups.append
    run(project, engine, policy=Policy(top_k=12))
    assert ([setup.top_k for setup in setups], engine.queries[0].cache_salt) == ([12], None)


def test_the_diagnosis_says_what_needs_a_restart(project):
    engine = Loaded(project, fault="mirrored")
    switches = Switch("eager", True, hides_modules=True), Switch("fused", False)
    engine.info = replace(engine.info, switches=switches)
    (finding,) = run(project, engine).findings
    case, tried = finding.example, " ".join(finding.example.inquiry.tried)
    assert (case.cause, case.setting, case.repeat, case.further) == ("mirrored", None, None, None)
    assert "No setting was switched off, since that needs a restart (eager, fused)" in tried
    assert "rules that out" not in tried


@pytest.mark.parametrize(("fault", "words"), [("raise", "a kernel failed"), ("refuse", "no such")])
def test_an_exception_costs_one_case(project, fault, words):
    results = run(project, Loaded(project, fault=fault, when="birch"))
    assert [case.status == "pass" for case in results.cases] == [True, False, True]
    assert words in results.cases[1].reason


@pytest.mark.parametrize("answers", [None, [], ["text"], [object()]])
def test_nonsense_is_never_a_pass(project, answers):
    engine = Loaded(project)
    engine.generate = lambda _: answers
    assert run(project, engine).verdict != "pass"


def test_a_late_answer_is_a_timeout(project, monkeypatch):
    engine = Loaded(project)
    clock = SimpleNamespace(monotonic=lambda: 101 * len(engine.queries))
    monkeypatch.setattr("mm_conformance.worker.loaded.time", clock)
    results = run(project, engine, case_timeout=100)
    assert results.verdict != "pass"
    assert "no reply within 100 s" in results.cases[0].reason


def test_an_interrupted_stress_leaves_no_request_behind(project):
    class Interrupted(serving.Serving):
        def submit(self, name, query):
            super().submit(name, query)
            self.open.add(name)

        def cancel(self, name):
            self.open.discard(name)
            return super().cancel(name)

        def step(self):
            if len(self.open) > 1:
                raise KeyboardInterrupt
            updates = super().step()
            self.open -= {each.name for each in updates or () if each.answer}
            return updates

    engine = Interrupted(Setup("model", precision=Precision("bfloat16")))
    engine.open = set()
    results = run(project, engine, stress=True, requests=50)
    assert ("interrupted" in results.problems[0].text, engine.open) == (True, set())


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (lambda engine: Target(engine=object()), "through mm_conformance.engines.adapt"),
        (lambda engine: Target(engine=type(engine)), "is a class"),
        (lambda engine: Target(engine=engine, options={"a": 1}), "options cannot apply"),
        (lambda engine: Target(engine=engine, env={"A": "1"}), "env cannot apply"),
        (lambda engine: Target(engine=engine, model="other"), "model cannot apply"),
        (lambda engine: Target(engine=engine, dtype="float32"), "in bfloat16, not in float32"),
    ],
)
def test_what_cannot_be_run_is_bad_input(project, target, words):
    with pytest.raises(InputError, match=words):
        run(project, target(Loaded(project)))


def test_another_device_than_was_asked_for_is_no_pass(project):
    assert run(project, Target(engine=Loaded(project), device="cuda")).exit_code == 2


@pytest.mark.parametrize(("is_off", "declared"), [(False, ("tf32",)), (True, ())])
def test_tf32_is_allowed_for_unless_the_process_has_it_off(project, monkeypatch, is_off, declared):
    for name, value in Precision().variables.items() if is_off else ():
        monkeypatch.setenv(name, value)
    config = Config(targets=(Target(engine=Loaded(project, "float32", device="cuda:0")),))
    assert without_engines(config)[0].targets[0].declare == declared


def test_an_adapter_that_the_reference_lacks_is_pointed_out(project):
    engine = Loaded(project)
    engine.info = replace(engine.info, lora=True)
    assert any("name it with the setting `lora`" in note for note in run(project, engine).notes)


def test_a_reference_that_cannot_start_fails_the_test(project):
    (project.folder / "broken.py").write_text("import os\nos._exit(1)\n")
    with pytest.raises(AssertionError, match="Could not be judged"):
        conforms(project, Loaded(project), reference="broken.py:Reference")


def test_adapt_names_what_it_takes():
    with pytest.raises(InputError, match=r"neither a vllm\.LLM nor a transformers model"):
        adapt(np.zeros(1))


def test_a_failure_has_the_finding_and_the_reports_path(project):
    with pytest.raises(AssertionError) as caught:
        conforms(project, Loaded(project, fault="channels-swapped"))
    _, finding, report, *_ = str(caught.value).splitlines()
    assert finding == "3 cases fail: the target sees red and blue swapped."
    assert os.path.isfile(report.removeprefix("Report: "))  # noqa: PTH113


def test_weak_evidence_fails_unless_it_is_accepted_and_then_it_warns(project):
    engine = Loaded(project)
    answer = engine.answer
    engine.answer = lambda *given: replace(answer(*given), prompt_ids=None)
    with pytest.raises(AssertionError, match=r"(?s)no-prompt-ids.*policy=Policy\(accept="):
        conforms(project, engine)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("error")
        conforms(project, engine, policy=Policy(accept=["no-prompt-ids"]))
    (weak,) = (each for each in seen if "prompt ids" in str(each.message))
    assert (weak.category, weak.filename) == (ConformanceWarning, __file__)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"accept": ["no-media"]}, r"policy=Policy\(accept="),
        ({"lacks": ["video"]}, r"Target\(engine=..., lacks="),
        ({"reference_pyton": "x"}, "reference_python"),
        ({"targets": []}, "is not a setting that it takes"),
    ],
)
def test_a_wrong_setting_gets_its_remedy(project, settings, words):
    with pytest.raises(InputError, match=words):
        conforms(project, Loaded(project), **settings)


def test_no_engine_and_no_cases_are_not_the_defaults(project):
    for engine, cases in ((None, "cases"), (Loaded(project), [])):
        with pytest.raises(InputError, match=r"there (is no engine|are no cases)"):
            assert_conforms(engine, "model", cases)


_TESTS = f"""
import pytest
from mm_conformance.engines import Setup
from mm_conformance.testing import assert_conforms
from testbed.fakes import toy

@pytest.mark.parametrize("name", ["a/b", "a:b"])
def test_twice(name):
    for _ in range(2):
        engine = toy.Target(Setup("model"))
        assert_conforms(engine, "model", "cases", reference={REFERENCE!r}, allow_paths=["."])
"""


@pytest.mark.lengthy
def test_calls_keep_their_own_reports_under_xdist_and_do_not_pile_up(project):
    (project.folder / "test_port.py").write_text(_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "-n2", "--dist=each", "-Werror"]
    env = project.env | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "harness")])}
    for _ in range(2):
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert re.search(r"\b4 passed", done.stdout), done.stdout
        reports = list(project.out.glob("tests/*/results.json"))
        assert [json.loads(each.read_text())["verdict"] for each in reports] == ["pass"] * 8
