"""What is tested is what the user wrote."""

import json
import textwrap

import pytest

from mm_conformance import Config, InputError, load_cases
from mm_conformance.cases.queries import build_query
from mm_conformance.run.dates import dates_in

HELLO = {"role": "user", "content": "Hello."}


def read(project, *requests, **settings):
    return load_cases(Config((project.folder / project.lines("a.jsonl", *requests),), **settings))


@pytest.mark.parametrize(
    ("line", "field"),
    [
        ({"messages": [HELLO | {"images": ["iVBORw0KGgo="]}]}, r"messages\[0\].images"),
        ({"messages": [HELLO | {"function_call": {"name": "f"}}]}, "function_call"),
        ({"messages": [HELLO], "system": "Be brief."}, "system"),
        ({"messages": [HELLO], "functions": [{"name": "f"}]}, "functions"),
        ({"messages": [HELLO], "extra_body": {"documents": [{"text": "A"}]}}, "documents"),
        ({"messages": [HELLO], "truncate_prompt_tokens": 4}, "truncate_prompt_tokens"),
        ({"messages": [HELLO], "enable_thinking": False}, "enable_thinking"),
        ({"messages": [HELLO], "of_next_year": 1}, "of_next_year"),
        ({"messages": [HELLO | {"content": [{"type": "text", "text": "A", "fps": 2}]}]}, "fps"),
    ],
)
def test_a_field_that_could_change_the_prompt_is_refused(project, line, field):
    with pytest.raises(InputError, match=f"line 1: .*{field}: this field could change the prompt"):
        read(project, line)


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, (True, False)),
        ({"add_generation_prompt": False}, (False, False)),
        ({"continue_final_message": True}, (False, True)),
    ],
)
def test_how_the_prompt_ends_reaches_the_engine(project, fields, ending):
    (case,) = read(project, {"messages": [HELLO], **fields})
    query = build_query(case, case.requests[0], "any")
    assert (query.add_generation_prompt, query.continue_final_message) == ending


def test_each_case_says_what_it_left_out(project):
    first = {"custom_id": "a", "messages": [HELLO], "temperature": 1, "model": "sql-adapter"}
    file = project.lines("a.jsonl", first, {"custom_id": "b", "messages": [HELLO], "functions": []})
    outcome = project.run(file, "--accept=no-media")
    assert [case["left_out"] for case in outcome.cases.values()] == [["model", "temperature"], []]
    assert "name the model 'sql-adapter'" in outcome.output


def test_a_line_that_names_an_adapter_gets_it_or_is_refused(project):
    lines = [{"messages": [HELLO], "model": name} for name in ("org/base", "sql")]
    with pytest.raises(InputError, match="line 2: model: 'sql' is neither --model nor --lora"):
        read(project, *lines, model="org/base")
    for model in ("org/base", "/copies/base"):
        cases = read(project, *lines, model=model, lora="adapters/sql")
        assert [build_query(case, case.requests[0], "any").lora for case in cases] == [False, True]


def test_fields_beside_a_batch_lines_body(project):
    line = {"body": {"messages": [HELLO]}, "tools": None, "model": "sql"}
    assert read(project, line)[0].model == "sql"
    with pytest.raises(InputError, match="documents: this field stands beside `body`"):
        read(project, line | {"documents": [{"text": "A"}]})


@pytest.mark.lengthy
def test_an_adapter_that_no_line_gets_is_no_pass_and_can_be_scored_anywhere(project):
    project.model("sql")
    project.model("copy")
    lora = (
        "def __init__(self, setup):\n"
        "    super().__init__(setup)\n"
        "    self.info = replace(self.info, lora=True)"
    )
    flags = project.port(lora), "--lora=sql", "--accept=no-media", "--reference=port.py:Adapted"
    with (project.folder / "port.py").open("a") as port:
        port.write(f"\n\nclass Adapted(Reference):\n{textwrap.indent(lora, '    ')}")
    lines = [{"custom_id": name, "messages": [HELLO], "model": name} for name in ("model", "sql")]
    outcome = project.run(project.lines("a.jsonl", lines[0]), *flags)
    assert (outcome.code, "adapter was not tested" in outcome.output) == (2, True)
    assert project.run(project.lines("a.jsonl", *lines), *flags, "--only=a/model").code == 0
    assert project.command("record", project.lines("a.jsonl", *lines), *flags).code == 0
    assert project.command("score", project.out, "--model=copy", flags[-1]).code == 0

    project.case("apple", prompt="Hello.", lora=False)
    project.case("birch", prompt="Describe it.", asset=project.picture("birch"))
    cases = "cases/apple.json", "cases/birch.json"
    assert project.run(*cases, *flags).code == 0
    crashed = project.run(*cases, *flags, fault="crash", when="load")
    assert "lora-used" in crashed.results["run_checks"]["toy"]["not_run"]
    known = [{"case": "birch", "reason": "A bug.", "status": "error"}]
    refusing = *cases, "--engine-option=fault=refuse", "--engine-option=when=Describe"
    for words, excuses in ((cases[:1], []), ((*cases, "--lacks=image"), []), (refusing, known)):
        project.configure(known_failures=excuses)
        outcome = project.run(*words, *flags)
        assert (outcome.code, "adapter was not tested" in outcome.output) == (2, True)
        assert outcome.results["run_checks"]["toy"]["checks"]["lora-used"] == "error"


@pytest.mark.parametrize("has_mount_point", [False, True])
def test_a_link_to_a_folder_that_is_not_mounted(project, has_mount_point):
    if has_mount_point:
        project.write("share/.gitkeep", "")
    (project.folder / "cases/more").symlink_to(project.folder / "share")
    outcome = project.run()
    assert (outcome.code, "cases/more: a link to" in outcome.output) == (2, True)


def test_single_backslashes_that_can_be_read_in_two_ways(project):
    file = project.folder / "cases/apple.json"
    turn = r'{"role": "user", "content": [{"asset": "a.png"}, "Simplify \frac \alpha"]}'
    for typed in (r'"prompt": "Simplify \frac{1}{2}"', f'"messages": [{turn}]'):
        file.write_text(f"{{{typed}}}")
        with pytest.raises(InputError, match=r"line 1: \\frac is ambiguous"):
            load_cases(Config((file,)))
    file.write_text(r'{"prompt": "Solve \theta \times 2"}')
    with pytest.raises(InputError, match=r"line 1: \\theta is ambiguous"):
        load_cases(Config((file,)))
    for typed, meant in ((r"\alpha \gamma", r"\alpha \gamma"), (r"\\frac\nof", "\\frac\nof")):
        file.write_text(f'{{"prompt": "{typed}"}}')
        assert load_cases(Config((file,)))[0].requests[0].messages[0].parts == (meant,)


def test_only_a_date_that_some_clock_shows_is_taken_for_the_targets():
    template = "Today is {{ strftime_now('%d %b %Y') }}."
    assert dates_in("Today is 01 Jan 2027.", template, "2026-12-31") == ["2027-01-01"]
    assert "2031-03-04" not in dates_in("Today is 04 Mar 2031.", template, "2026-12-31")


def test_going_on_past_an_end_token_that_the_generation_config_omits(project):
    project.run("--only=apple")
    entries = map(json.loads, (project.out / "recording.jsonl").read_text().splitlines())
    first = next(entry for entry in entries if entry["entry"] == "answers")["answers"][0]["tokens"]
    project.model(tokenizer_end=first[0])
    assert f"past the tokenizer's end token, {first[0]}" in project.run("--only=apple").output
