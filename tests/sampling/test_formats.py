"""How an answer's text is held to the schema of its `response_format`."""

import numpy as np
import pytest

from mm_conformance.engines import Answer, Sampling
from mm_conformance.judge.sampling.formats import after_thinking, format_flaws
from mm_conformance.judge.sampling.masks import before_the_mask
from mm_conformance.judge.structure import answer_flaws


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"multipleOf": 0.01}, "19.99", "19.995"),
        ({"pattern": r"^\p{L}+(?<year>\d{4})$"}, '"é2024"', '"_2024"'),
        ({"items": [{"type": "number"}, {"type": "string"}]}, '[1, "a"]', "[1, 2]"),
        ({"pattern": r"^\W+$"}, '"é"', '"e"'),
    ],
)
def test_a_schema_means_what_its_author_meant(schema, valid, invalid):
    assert not list(format_flaws(valid, schema, is_whole=True))
    (flaw,) = format_flaws(invalid, schema, is_whole=True)
    assert flaw.symptom == "schema-broken"


@pytest.mark.parametrize(
    "schema",
    [{"$ref": "#"}, {"required": [], "$ref": "#/required"}, {"$dynamicRef": "#nowhere"}],
)
def test_a_schema_that_cannot_be_applied_is_bad_input(schema):
    (problem,) = format_flaws("{}", schema, is_whole=True)
    assert (problem.verdict, problem.bad_input) == ("error", True)


@pytest.mark.parametrize(
    ("text", "prompt_end", "is_whole", "left"),
    [
        ("<think>Hm.</think>{}", "", True, "{}"),
        ("Hm.</think>Cats.", "<think>\n", True, "Cats."),
        ('"Hm," he', "<think>\n", False, ""),
        ("42", "<think>\n", True, "42"),
        ("Cats.</think>{}", "", True, "Cats.</think>{}"),
    ],
)
def test_reasoning_may_come_before_the_json(text, prompt_end, is_whole, left):
    assert after_thinking(text, prompt_end, is_whole=is_whole) == left


def test_every_beginning_of_json_is_accepted_only_if_it_was_cut_off():
    text = ' {"a": [-1.5e+3, true, false, null, {}], "b\\u00e9\\ud83d\\ude00\\n": "é"}'
    for end in range(len(text)):
        assert not any(format_flaws(text[:end], {}, is_whole=False)), text[:end]
        assert any(format_flaws(text[:end], {}, is_whole=True)), text[:end]
    assert not any(format_flaws(text, {"required": ["a"]}, is_whole=True))


@pytest.mark.parametrize("text", ["Sure! {", "{} and", "```json", "{'a'", '{"a": NaN, ', '{"a" 1'])
def test_text_that_no_json_begins_with_fails_even_if_it_was_cut_off(text):
    assert any(format_flaws(text, {}, is_whole=False))


def test_logprobs_that_stand_in_for_masked_ones_need_not_add_up_to_1():
    sampling = Sampling(response_format={"type": "json_object"})
    tables = np.array([[3, 4, 5]]), np.array([[0, -9, -np.inf]])
    answer = Answer((3,), "length", None, *tables, sampling=sampling)
    raw = before_the_mask(answer, np.array([[-0.3, -9.7, -1.4]]))
    assert raw.top_logprobs.tolist() == [pytest.approx([-0.5, -9.5, -1.4])]
    noisier = before_the_mask(answer, np.array([[-0.3, -8.7, -1.4]]))
    assert not any(answer_flaws(noisier, 1, False, None))
