"""A known failure with a stage hides no second fault, and an entry for each fault is enough."""

import pytest

from testbed.fakes.project import SAMPLER
from tests.rules.test_excuses import judged, known

DIAGNOSING = "--diagnosis-seconds=60"
LOAD = "--exclude=serving/*", "--requests=60", "--concurrency=4"
STOPS = {"temperature": 0, "stop": ["un", "in"]}
# The apple's head is wrong in batches of the size `head` or more. The sampler's fault `second`
# strikes the prompts that hold the word `on`.
WRONG_HEAD_AND_SAMPLER = f"""
import runpy

import numpy as np

fakes = runpy.run_path({SAMPLER.rpartition(":")[0]!r})


class Port(fakes["Sampler"]):
    def generate(self, queries):
        answers, options, head = [], self.setup.options, self.toy.head
        for query in queries:
            prompt = fakes["toy"]["prompt_of"](query)
            if "apple" in prompt and len(queries) >= options["head"]:
                self.toy.head = head + 0.1 * np.random.default_rng(0).normal(size=head.shape)
            self.fault = options.get("second") if options.get("on", "apple") in prompt else None
            answers += super().generate([query])
            self.toy.head = head
        return answers
"""
# The apple's text is wrong in batches of three or more, and without logprobs its top_k is ignored.
WRONG_TEXT_AND_FAST_PATH = f"""
import runpy
from dataclasses import replace

fakes = runpy.run_path({SAMPLER.rpartition(":")[0]!r})


class Port(fakes["Sampler"]):
    def generate(self, queries):
        answers = []
        for query in queries:
            is_apple = "apple" in fakes["toy"]["prompt_of"](query)
            self.fault = "top_k-ignored" if is_apple and not query.logprobs else None
            (answer,) = super().generate([query])
            answers += [replace(answer, text="?") if is_apple and len(queries) >= 3 else answer]
        return answers
"""


def stages(case, *names):
    return [entry for name in names for entry in known(case, stage=name)]


def as_text_model(project):
    project.model(modalities=["text"])
    for name in ("apple", "birch", "cedar"):
        project.case(name, prompt=f"Tell of the {name}.")


@pytest.fixture
def sampler(project):
    as_text_model(project)
    project.case("apple", prompt="Tell of the apple.", max_tokens=24, sampling=STOPS)
    (project.folder / "port.py").write_text(WRONG_HEAD_AND_SAMPLER)
    return "--engine=port.py:Port"


@pytest.mark.parametrize("word", ["apple", "elm"])
def test_a_fault_of_the_sampler_needs_its_own_entry(project, sampler, word):
    requests = [{"prompt": f"Tell of the {name}.", "sampling": STOPS} for name in ("apple", "elm")]
    project.case("apple", max_tokens=24, requests=requests)
    project.configure(known_failures=stages("apple", "language-model"))
    outcome = project.run(sampler, DIAGNOSING, head=1, second="stop-ignored", on=word)
    assert (outcome.code, outcome.cases["apple"]["stage"]) == (1, "sampler")
    assert "numbers agree" not in outcome.cases["apple"]["evidence"]
    assert judged(project, stages("apple", "sampler")).code == 1
    assert judged(project, stages("apple", "language-model", "sampler")).code == 0


@pytest.mark.parametrize(("second", "code"), [("none", 0), ("temperature-ignored", 1)])
def test_a_wrong_model_neither_hides_nor_fakes_a_wrong_distribution(project, sampler, second, code):
    request = {"prompt": "Tell of the apple.", "sampling": {"temperature": 0.5}}
    project.case("apple", max_tokens=64, requests=[request] * 4)
    project.configure(known_failures=stages("apple", "language-model"))
    outcome = project.run(sampler, DIAGNOSING, head=1, second=second)
    assert outcome.code == code
    assert outcome.cases["apple"]["stage"] == ("sampler" if code else "language-model")


def test_nor_does_a_fault_that_needs_load_hide_one_of_the_sampler(project, sampler):
    project.configure(known_failures=stages("apple", "serving"))
    outcome = project.stress(sampler, *LOAD, head=3, second="stop-ignored")
    assert (outcome.code, outcome.cases["apple"]["stage"]) == (1, "sampler")
    project.configure(known_failures=stages("apple", "serving", "sampler"))
    outcome = project.stress(sampler, *LOAD, head=3, second="stop-ignored")
    assert (outcome.code, outcome.statuses["apple"]) == (0, "xfail")


def test_under_load_a_wrong_model_is_no_wrong_sampler_in_answers_without_logprobs(project, sampler):
    sampling = {"temperature": 1, "top_k": 2}
    project.case("apple", prompt="Tell of the apple.", max_tokens=24, sampling=sampling)
    project.configure(known_failures=stages("apple", "serving"))
    outcome = project.stress(sampler, *LOAD, "--accept=few-draws", head=3)
    assert outcome.statuses["apple"] == "xfail"


def test_but_a_wrong_text_under_load_hides_no_forbidden_token_there(project, sampler):
    (project.folder / "port.py").write_text(WRONG_TEXT_AND_FAST_PATH)
    sampling = {"temperature": 1.5, "top_k": 2}
    project.case("apple", prompt="Tell of the apple.", max_tokens=24, sampling=sampling)
    project.configure(known_failures=stages("apple", "serving"))
    outcome = project.stress(sampler, *LOAD, "--requests=100", "--accept=few-draws")
    assert (outcome.code, outcome.cases["apple"]["stage"]) == (1, "sampler")


def test_a_wrong_prompt_hides_no_wrong_choice(project):
    engine = project.port("""
        def answer(self, query, fault):
            answers = [super().answer(query, None)]
            if "apple" in prompt_of(query):
                answers = ANSWER_FAULTS["lie"](ANSWER_FAULTS["wrong-prompt"](answers))
            return answers[0]
    """)
    project.configure(known_failures=stages("apple", "prompt"))
    outcome = project.run(engine, DIAGNOSING)
    assert (outcome.code, outcome.cases["apple"]["stage"]) == (1, "output")
    assert judged(project, stages("apple", "prompt", "output")).code == 0


def test_a_wrong_text_does_not_keep_a_cause_from_fitting(project):
    engine = project.port("""
        def answer(self, query, fault):
            if "apple" not in prompt_of(query):
                return super().answer(query, None)
            return replace(super().answer(query, "channels-swapped"), text="nonsense")
    """)
    cause = known("apple", cause="channels-swapped")
    project.configure(known_failures=cause + stages("apple", "output"))
    assert project.run(engine, DIAGNOSING).code == 0
    assert judged(project, cause).code == 1


def test_a_wrong_choice_hides_no_wrong_logprobs(project):
    engine = project.port("""
        def answer(self, query, fault):
            if "apple" not in prompt_of(query):
                return super().answer(query, None)
            return ANSWER_FAULTS["lie"]([super().answer(query, "half-swapped")])[0]
    """)
    project.configure(known_failures=stages("apple", "output"))
    assert project.run(engine, DIAGNOSING).statuses["apple"] == "fail"


@pytest.mark.parametrize(
    "change",
    [
        "top_ids=np.roll(a.top_ids, 1, 0), top_logprobs=np.roll(a.top_logprobs, 1, 0)",
        "top_logprobs=np.exp(a.top_logprobs)",
    ],
    ids=["a step late", "as probabilities"],
)
def test_logprobs_that_are_only_misreported_are_excused_as_output(project, change):
    engine = project.port(f"""
        def answer(self, query, fault):
            a = super().answer(query, None)
            return replace(a, {change}) if "apple" in prompt_of(query) else a
    """)
    project.configure(known_failures=stages("apple", "output"))
    outcome = project.run(engine, DIAGNOSING)
    assert (outcome.code, outcome.statuses["apple"]) == (0, "xfail")


def test_wrong_logprobs_hide_no_early_stop_if_the_engine_shows_its_end_token(project):
    engine = project.port("""
        def answer(self, query, fault):
            if "apple" not in prompt_of(query):
                return super().answer(query, None)
            cut = super().answer(replace(query, max_tokens=5), "half-swapped")
            return replace(cut, stop="stop")
    """)
    project.configure(known_failures=stages("apple", "media"))
    outcome = project.run(engine, DIAGNOSING)
    assert (outcome.code, outcome.cases["apple"]["stage"]) == (1, "output")


@pytest.mark.parametrize("check", ["noise", "tokens"])
def test_an_ending_that_follows_from_wrong_logprobs_is_no_second_fault(project, check):
    project.model(can_end=True)
    for name in ("apple", "birch", "cedar", "elm", "fir", "gum", "hazel"):
        asset = project.picture(name)
        project.case(f"bad/{name}", prompt=f"Describe the bad {name}.", asset=asset, max_tokens=40)
    engine = project.port("""
        def __init__(self, setup):
            from mm_conformance.engines import SamplerInfo

            super().__init__(setup)
            self.info = replace(self.info, sampler=SamplerInfo(shows_all_tokens=False))

        def answer(self, query, fault):
            a = super().answer(query, "half-swapped" if "bad" in prompt_of(query) else None)
            end = -1 if a.tokens[-1] == END else None
            top = {"top_ids": a.top_ids[:end], "top_logprobs": a.top_logprobs[:end]}
            return replace(a, tokens=a.tokens[:end], **top)
    """)
    project.configure(known_failures=stages("bad/*", "media"))
    outcome = project.run(engine, DIAGNOSING, f"--check={check}")
    assert {s for case, s in outcome.statuses.items() if "bad/" in case} == {"xfail"}
    assert any(case["checks"].get("stop") == "fail" for case in outcome.cases.values())


def test_a_fault_of_decoding_is_not_excused_for_want_of_a_probe(project):
    as_text_model(project)
    engine = project.port("""
        def answer(self, query, fault):
            if query.answer_start:
                raise Refusal("no answer can be prefilled")
            return super().answer(query, "one-step" if "apple" in prompt_of(query) else None)
    """)
    evidence = project.run(engine, DIAGNOSING).cases["apple"]["evidence"]
    assert "a fault of decoding was not ruled out" in evidence
    project.configure(known_failures=stages("apple", "language-model"))
    outcome = project.run(engine, DIAGNOSING)
    assert (outcome.statuses["apple"], outcome.cases["apple"]["stage"]) == ("fail", None)


def test_another_requests_fault_does_not_show_a_fault_of_the_cache(project):
    """The birch is wrong only once, and the probe sends the apple before it."""
    engine = project.port("""
        def answer(self, query, fault):
            if "birch" in prompt_of(query) and not Path("once").exists():
                Path("once").touch()
                return super().answer(query, "blind")
            return super().answer(query, "half-swapped" if "apple" in prompt_of(query) else None)
    """)
    project.configure(known_failures=stages("birch", "cache") + stages("apple", "media"))
    statuses = project.run(engine, DIAGNOSING).statuses
    assert (statuses["apple"], statuses["birch"]) == ("xfail", "fail")


def test_a_fault_of_the_cache_is_excused(project):
    engine = project.port("""
        first = None

        def answer(self, query, fault):
            self.first = self.first or query.media
            is_stale = "birch" in prompt_of(query)
            return super().answer(replace(query, media=self.first) if is_stale else query, None)
    """)
    project.configure(known_failures=stages("birch", "cache"))
    assert project.run(engine, DIAGNOSING).code == 0


@pytest.mark.parametrize("names", [["birch"], ["birch", "elm"]], ids=["alone", "in a batch"])
def test_so_is_one_that_needs_the_same_request_twice(project, names):
    requests = [{"prompt": f"Describe the {n}.", "asset": project.picture(n)} for n in names]
    project.case("birch", requests=requests)
    engine = project.port("""
        has_seen_it = False

        def answer(self, query, fault):
            is_birch = "birch" in prompt_of(query)
            is_hit, self.has_seen_it = is_birch and self.has_seen_it, is_birch or self.has_seen_it
            return super().answer(query, "blind" if is_hit else None)
    """)
    assert project.run(engine, DIAGNOSING, "--repeat=2").cases["birch"]["stage"] == "cache"
    project.configure(known_failures=stages("birch", "cache"))
    assert project.run(engine, DIAGNOSING, "--repeat=2").code == 0
    assert judged(project, stages("birch", "batch")).code == 1


def test_without_logprobs_a_fault_of_the_media_is_not_taken_for_one_of_decoding(project):
    engine = project.port("""
        def answer(self, query, fault):
            a = super().answer(query, "blind" if "apple" in prompt_of(query) else None)
            return replace(a, top_ids=a.top_ids[:, :0], top_logprobs=a.top_logprobs[:, :0])
    """)
    project.configure(known_failures=stages("apple", "decode"))
    assert project.run(engine, DIAGNOSING, "--accept=tokens-only").statuses["apple"] == "fail"


def test_each_known_failure_gets_a_text_of_its_own_length_in_any_shard(project):
    engine = project.port("""
        def answer(self, query, fault):
            head = self.toy.head
            if len(self.toy.prompt_ids(query)) > 60:
                self.toy.head = head + 0.1 * np.random.default_rng(0).normal(size=head.shape)
            answer = super().answer(query, "half-swapped" if "apple" in prompt_of(query) else None)
            self.toy.head = head
            return answer
    """)
    project.case("birch", prompt="Describe the birch. " * 40, asset=project.picture("birch"))
    project.case("daisy", prompt="Describe the daisy.", asset=project.picture("daisy"))
    project.configure(known_failures=stages("apple", "media") + stages("birch", "language-model"))
    assert project.run(engine, DIAGNOSING).code == 0
    assert judged(project, known("apple", "birch", stage="language-model")).code == 1
    for shard in "12":
        assert project.run(engine, DIAGNOSING, f"--shard={shard}/2", "--out", shard).code == 0
    for order in ("12", "21"):
        assert project.command("merge", *order, "--out", order).code == 0
