"""Every answer that the target gave is judged."""

import pytest

FIRST_ANSWER = """
answers = 0

def answer(self, query, fault):
    self.answers += 1
    return super().answer(query, {first} if self.answers == 1 else fault)

def generate(self, queries):
    answers = super().generate(queries)
    if self.answers == len(queries) and {is_nan}:
        return [replace(a, top_logprobs=a.top_logprobs * np.nan) for a in answers]
    return answers
"""
FEW_LOGPROBS = """
def answer(self, query, fault):
    whole = super().answer(query, fault)
    ids, logprobs = whole.top_ids[:, :{width}], whole.top_logprobs[:, :{width}]
    return replace(whole, top_ids=ids, top_logprobs={factor} * logprobs)
"""


@pytest.mark.parametrize(("first", "is_nan"), [("None", True), ("'mirrored'", False)])
def test_the_first_answer_after_loading(project, first, is_nan):
    engine = project.port(FIRST_ANSWER.format(first=first, is_nan=is_nan))
    outcome = project.run(engine, "--diagnosis-seconds=60")
    assert (outcome.code, list(outcome.statuses.values())) == (1, ["fail", "pass", "pass"])
    assert "first answer after loading" in outcome.results["headline"]
    assert outcome.cases["apple"]["stage"] is None


def test_the_first_answer_after_a_restart(project):
    project.configure(known_failures=[{"case": "birch", "status": "error", "reason": "Known."}])
    engine = project.port(FIRST_ANSWER.format(first="None", is_nan="Path('crashed').exists()"))
    assert project.command("record", engine, fault="crash", when="birch", once="crashed").code == 0
    outcome = project.command("score", project.out)
    assert outcome.statuses == {"apple": "pass", "birch": "xfail", "cedar": "fail"}


def test_the_first_answer_counts_against_no_budget_and_its_case_still_does(project):
    engine = project.port(FIRST_ANSWER.format(first="time.sleep(3)", is_nan=False))
    assert project.run(engine, "--only=apple").code == 0
    judged = [project.command("judge", project.out, f"--max-latency={s}").code for s in (2.9, 1e-9)]
    assert judged == [0, 1]


def test_an_answer_to_a_case_that_is_skipped(project):
    project.model(modalities=["text"])
    project.case("words", prompt="Count.")
    assert project.run(project.port(FIRST_ANSWER.format(first="None", is_nan=True))).code == 1


@pytest.mark.parametrize(("first", "status"), [("'mirrored'", "fail"), ("None", "xfail")])
def test_the_answers_before_a_known_crash(project, first, status):
    turns = [{"prompt": "Describe the birch."}, {"prompt": "And the elm?"}]
    project.case("birch", requests=turns, asset=project.picture("birch"), sequential=True)
    project.configure(known_failures=[{"case": "birch", "status": "error", "reason": "Known."}])
    engine = project.port(f"""
        def answer(self, query, fault):
            return super().answer(query, {first} if "birch" in prompt_of(query) else fault)
    """)
    assert project.run(engine, fault="crash", when="elm").statuses["birch"] == status


@pytest.mark.parametrize(("width", "factor", "code"), [(1, 2, 1), (3, 1.5, 1), (1, 1, 0)])
def test_a_few_logprobs_are_held_to_the_twins(project, width, factor, code):
    engine = project.port(FEW_LOGPROBS.format(width=width, factor=factor))
    assert project.run(engine, "--accept=tokens-only").code == code


def test_an_engine_that_ignores_its_media_does_not_pass_against_itself(project):
    project.configure(reference="self", cases=["own"])
    asset = {"path": project.picture("apple"), "send": "own-embeddings"}
    project.write("own/apple.json", {"prompt": "Describe it.", "asset": asset, "max_tokens": 12})
    engine = project.port("""
        def __init__(self, setup):
            super().__init__(setup)
            self.info = replace(self.info, gives_embeddings=True)
            self.toy.encoder *= setup.options["sight"]

        def embed(self, query):
            return {"embeds": self.toy.encode(query.media[0])[None]}
    """)
    assert project.run(engine, sight=1).code == 0
    blind = project.run(engine, sight=0)
    assert (blind.code, "--accept no-media" in blind.output) == (3, True)


def ask_about(project, pictures, prompts, **fields):
    for name in ("apple", "birch", "cedar"):
        (project.folder / f"cases/{name}.json").unlink()
    for n in range(pictures):
        asked = [f"What is number {m}" for m in range(prompts)]
        project.case(f"p{n}", prompt=asked, asset=project.picture(f"p{n}"), **fields)


@pytest.mark.parametrize(("noise", "code"), [(1.5, 1), (1.15, 0)])
def test_a_bias_of_many_requests_on_few_pictures(project, noise, code):
    ask_about(project, 3, 10)
    outcome = project.run(noise=noise)
    assert (outcome.code, set(outcome.statuses.values())) == (code, {"pass"})


def test_too_few_requests_for_a_bias_are_not_passed_over_in_silence(project):
    assert "too few to tell a common bias" in project.run(noise=1.6).output


def test_a_known_failure_does_not_take_the_first_answer(project):
    project.configure(known_failures=[{"case": "apple", "reason": "Known."}])
    engine = project.port(FIRST_ANSWER.format(first="None", is_nan=True))
    outcome = project.run(engine, fault="mirrored", when="apple")
    assert outcome.statuses == {"apple": "xfail", "birch": "fail", "cedar": "pass"}


@pytest.mark.parametrize("repeat", [1, 2])
def test_the_timed_attempt_is_not_served_from_the_first_ones_cache(project, repeat):
    engine = project.port("""
        def answer(self, query, fault):
            with open("salts", "a") as salts:
                print(query.cache_salt, file=salts)
            return super().answer(query, fault)
    """)
    project.command("record", engine, "--only=apple", f"--repeat={repeat}")
    salts = (project.folder / "salts").read_text().split()
    # A repeat that the user asked for must still be able to meet a stale cache.
    assert [salt != "None" for salt in salts] == [False, True, *[False] * (repeat - 1)]


def test_a_bias_that_only_repeated_requests_have(project):
    ask_about(project, 12, 1)
    engine = project.port("""
        seen = set()

        def answer(self, query, fault):
            key = query.media[0].data.tobytes()
            self.setup.options["noise"] = 1.6 if key in self.seen else 1
            self.seen.add(key)
            return super().answer(query, fault)
    """)
    assert "share a bias" in project.run(engine, "--repeat=2").results["headline"]
