"""A healthy engine passes. tests/families/ has the examples that need a real model."""

import pytest

from testbed.fakes.project import TARGET

SPELLS_ITS_ANSWER = """
def answer(self, query, fault):
    answer = super().answer(query, fault)
    text = "".join(WORDS[token] for token in answer.tokens)
    Path("said").write_text(text)
    return replace(answer, text=text.replace(*self.setup.options.get("misspells", ["", ""])))
"""


@pytest.mark.parametrize("has_cases", [True, False])
def test_a_known_failure_of_a_case_that_was_not_named(project, has_cases):
    if not has_cases:
        del project.config["cases"]
    project.configure(known_failures=[{"case": "apple", "reason": "Known."}])
    assert project.run("cases/birch.json").code == 0
    assert project.command("judge", project.out, "--config=mm-conformance.json").code == 0


def test_but_one_that_fits_no_case_at_all_is_still_stale(project):
    project.configure(known_failures=[{"case": "gone", "reason": "Known."}])
    assert project.run("cases/birch.json").code == 1


def test_a_shard_that_holds_only_skipped_cases(project):
    project.case("words", prompt="Count.")
    project.model(modalities=["text"])
    assert [project.run(f"--shard={n}/2", "--out", f"s{n}").code for n in (1, 2)] == [0, 0]
    assert project.command("publish", "s1", "--dry-run").code == 2
    assert project.command("merge", "s1", "s2").code == 0


def test_the_sample_workflows_pattern_with_models_of_which_one_has_few_cases(project):
    few = {"name": "few", "model": "model", "cases": ["cases/apple.json"]}
    project.configure(models=[{"model": "model"}, few])
    assert [project.run(f"--shard={n}/2", "--out", f"shards/{n}").code for n in (1, 2)] == [0, 0]
    outcome = project.command("merge", *sorted(project.folder.glob("shards/**/recording.jsonl")))
    assert (outcome.code, len(outcome.cases)) == (0, 4)


@pytest.mark.parametrize(("strict", "code"), [(0, 0), (12, 1)])
def test_a_bias_is_held_to_the_cases_own_tolerance(project, strict, code):
    project.configure(cases=["cases/own"])
    for n in range(12 + strict):
        own = {"tolerance": 2} if n < 12 else {}
        project.case(f"own/{n}", prompt=f"Count to {n}", asset=project.picture(f"p{n}"), **own)
    outcome = project.run(noise=1.6)
    assert (outcome.code, set(outcome.statuses.values())) == (code, {"pass"})


def test_masking_changes_no_verdict(project):
    engine = project.port(SPELLS_ITS_ANSWER)
    assert project.run(engine, "--only=apple").code == 0
    secret = (project.folder / "said").read_text()[:14]
    # The engine's text is stripped and the reference's is not, so only one holds the whole secret.
    stripped = project.port(SPELLS_ITS_ANSWER.replace("text=text.", "text=text.strip()."))
    project.env["MY_TOKEN"] = secret[:10]
    assert project.run(stripped, "--only=apple", "--engine-env=OWN_KEY=length").code == 0
    assert secret[:10].strip() not in (project.out / "recording.jsonl").read_text()
    project.env |= {"MY_TOKEN": secret[1:], "MY_OTHER_TOKEN": secret[1:].upper()}
    misspelt = project.run(stripped, "--only=apple", misspells=[secret[1:], secret[1:].upper()])
    assert (misspelt.code, secret[1:8] in misspelt.output) == (1, False)


def test_masking_changes_neither_an_id_nor_a_filled_prompt(project):
    project.configure(targets=[{"engine": TARGET, "env": {"MY_KEY": "Describe"}}])
    turn = {"role": "user", "content": [{"filler": 40}, "Describe the birds."]}
    project.case("filled", messages=[turn])
    line = {"custom_id": "https://host/a?key=abc", "messages": [turn | {"content": "Count."}]}
    assert project.command("record", "cases", project.lines("a.jsonl", line)).code == 0
    assert project.command("score", project.out).code == 0
