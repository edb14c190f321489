"""Case files as people and their editors save them."""

import json
import unicodedata

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mm_conformance.errors import InputError
from mm_conformance.inputs.schemas import published_schema

CLEAN = """{
  "prompt": "Café, ] // /* not a comment */ \\"x\\" ,}",
  "asset": "a.png",
  "resize_factor": [0.5, 1],
  "max_tokens": 8,
  "ignore_eos": true
}
"""
VARIANTS = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "two marks": f"\ufeff{CLEAN}".encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16, big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-le"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR and a comment": CLEAN.replace("8,", "8, // few").replace("\n", "\r"),
    "Ctrl-Z": CLEAN + "\x1a",
    "comments": '// The "first" [case\n' + CLEAN.replace("8,", '/* 6",\n{ */ 8,') + "// end",
    "trailing commas": CLEAN.replace("1]", "1, ]").replace("true", "true, // last"),
    "numbers in quotes": CLEAN.replace("0.5, 1", '"0.5", "1"').replace("8", '" 8 "'),
    "a flag in quotes": CLEAN.replace("true", '"True"'),
    "a whole number with a point": CLEAN.replace("8", "8.0"),
    "editor's fields": CLEAN.replace("{\n", '{"$schema": "x", "format": "1",'),
}
SEEDED = settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_case(folder, name):
    clean = folder.read(CLEAN)
    assert clean.requests[0].messages[0].parts[-1] == json.loads(CLEAN)["prompt"]
    assert folder.read(VARIANTS[name]).digest() == clean.digest()


def test_a_prompt_typed_over_several_lines_is_kept_whole(folder):
    case = folder.read('{"prompt": "See\r\nhttps://a.example/b, ]\nthen answer."}')
    assert case.requests[0].messages[0].parts == ("See\nhttps://a.example/b, ]\nthen answer.",)


@pytest.mark.parametrize(
    ("on_disk", "spelt"),
    [
        ("sub/x.png", r"sub\\x.png"),
        ("sub/x.png", r".\sub\x.png"),
        ("sub/new/top/user.png", r"sub\new\top\user.png"),
        ("my photos/a b.png", "my photos/a b.png"),
        ("café.png", unicodedata.normalize("NFD", "café.png")),
        (unicodedata.normalize("NFD", "café.png"), "café.png"),
    ],
)
def test_paths_from_any_system(folder, on_disk, spelt):
    file = folder.write((folder.path / "a.png").read_bytes(), on_disk)
    case = folder.read(f'{{"prompt": "x", "asset": "{spelt}"}}')
    assert file.samefile(case.requests[0].assets[0].path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "a",\n "prompt": "b"}', "line 2, column 2: 'prompt' is given twice"),
        ('{"prompt": "a", "\\u0070rompt": "b"}', "'prompt' is given twice"),
        ('/* one\ntwo */ {"prompt": "a" "asset": "b"}', "line 2, column 23"),
        ('{"prompt": "a",, }', "line 1, column 16"),
        ('{"prompt": "a", "tags": [,]}', "line 1, column 26"),
        ('{"prompt": "a"} {"prompt": "b"}', "a second object begins"),
        ('{"prompt": "a', "Unterminated string"),
        ("", "holds no JSON"),
        ('```json\n{"prompt": "a"}\n```', "line 1, column 1: ``` is a Markdown fence"),
        ('{"messages": [{"role": "USER", "content": "a"}]}', "Did you mean 'user'?"),
        ('{\n"prompt": "café"}'.encode("cp1252"), "line 2: not Unicode text. Save it as UTF-8."),
        ('{"prompt": "\\ud83d"}', "half a character"),
        ('{"prompt": "a", "resize_factor": NaN}', "column 34: NaN is not a finite number"),
        ('{"prompt": "a", "resize_factor": 1e999}', "not a finite number"),
        ('{"prompt": "a", "max_tokens": "1,000"}', "max_tokens: '1,000' is not of type"),
        ('[{"prompt": "a"}]', "A case is one JSON object"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_place(folder, content, message):
    assert message in folder.refusal(content)


@SEEDED
@given(st.text(), st.booleans(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_prompt_survives_the_lenient_reader(folder, prompt, escaped, encoding):
    text = f'{{/* a */ "prompt": {json.dumps(prompt, ensure_ascii=escaped)}, // b\n}}'
    assert folder.read(text.encode(encoding)).requests[0].messages[0].parts == (prompt,)


FIELDS = st.sampled_from(
    [*published_schema("case")["properties"], "path", "num_frames", "send", "role", "content"]
)
WORDS = st.sampled_from(["a.png", "clip.gif", "tone.wav", "user", "file", "2", "..", "\0", ""])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELDS, inner, max_size=3),
    max_leaves=6,
)


@settings(SEEDED, max_examples=300)
@given(st.dictionaries(FIELDS, VALUES, max_size=2))
def test_any_object_gives_a_case_or_a_message(folder, fields):
    try:
        case = folder.read({"prompt": "x"} | fields)
    except InputError as error:
        assert str(error).startswith(str(folder.path / "case.json"))
    else:
        assert all(type(request.max_tokens) is int for request in case.requests)
        assert len(case.digest()) == 64
