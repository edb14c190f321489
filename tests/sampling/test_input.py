"""How `sampling` is read, from a case file and from a JSONL file."""

import json

import pytest

from mm_conformance import Config, InputError
from mm_conformance.cases.suite import load_selection, load_suite
from mm_conformance.engines import Sampling
from tests.sampling.conftest import FORMAT, sampled

CHAT = {"messages": [{"role": "user", "content": "Tell of the apple."}], "max_tokens": 24}


def read(tmp_path, **fields):
    (path := tmp_path / "case.json").write_text(json.dumps({"prompt": "Hello.", **fields}))
    return load_suite(Config(cases=(str(path),)))[0]


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("sampling", "words"),
    [
        ({"temperature": -0.1}, r"sampling\.temperature: .* from 0 to 2"),
        ({"temperature": "warm"}, r"sampling\.temperature: .* from 0 to 2"),
        ({"top_p": 0}, r"sampling\.top_p: .* above 0 and up to 1"),
        ({"top_p": 90}, r"sampling\.top_p: .* above 0 and up to 1"),
        ({"top_k": 2.5}, r"sampling\.top_k: .* whole number from 1"),
        ({"min_p": 2}, r"sampling\.min_p: .* from 0 to 1"),
        ({"repetition_penalty": 0}, r"sampling\.repetition_penalty: .* above 0"),
        ({"presence_penalty": 3}, r"sampling\.presence_penalty: .* from -2 to 2"),
        ({"frequency_penalty": -3}, r"sampling\.frequency_penalty: .* from -2 to 2"),
        ({"logit_bias": {"5": 200}}, r"sampling\.logit_bias\.5: .* from -100 to 100"),
        ({"logit_bias": {"the": 1}}, r"sampling\.logit_bias: 'the' is not allowed.* token's id"),
        ({"min_tokens": 33}, r"sampling: min_tokens: .* from 0 to 32"),
        ({"stop": [""]}, r"sampling\.stop\[0\]: .* 1 to 1000 characters"),
        ({"stop_token_ids": [-1]}, r"sampling\.stop_token_ids\[0\]: .* from 0"),
        ({"seed": 2**64}, r"sampling\.seed: .* 64 bits"),
        ({"n": 0}, r"sampling\.n: .* from 1 to 128"),
        ({"n": 2, "temperature": 0}, r"sampling: n: it must be 1"),
        ({"temprature": 1}, r"sampling\.temprature: .* Did you mean 'temperature'"),
        ({"response_format": {"type": "json"}}, r"response_format\.type: 'json' is unknown"),
        ({"response_format": {"type": "json_schema"}}, r"response_format\.json_schema: it is miss"),
        (
            with_schema({"type": "dict"}),
            r"json_schema\.schema\.type: this is not a valid JSON Schema",
        ),
        (with_schema({"$schema": []}), r"json_schema\.schema.*: this is not a valid JSON Schema"),
        (with_schema({"pattern": "("}), r"json_schema\.schema\.pattern: this is not a valid"),
        (with_schema({"$ref": "#/$defs/absent"}), r"a \$ref leads nowhere"),
        (with_schema({"type": "object", "$ref": "#/type/x"}), r"a \$ref leads nowhere"),
        (with_schema({"items": [{"$ref": "other.json"}]}), r"Nothing is downloaded"),
        (
            with_schema({"pattern": "(?a)(?u)x"}),
            r"json_schema\.schema\.pattern: this is not a valid",
        ),
        (with_schema({"$ref": "other.json"}), r"Nothing is downloaded"),
    ],
)
def test_a_bad_value_is_refused_with_its_field_and_range(tmp_path, sampling, words):
    with pytest.raises(InputError, match=rf"case\.json: .*{words}"):
        read(tmp_path, sampling=sampling)


def test_the_values_that_switch_a_parameter_off_are_its_default(tmp_path):
    off = {"top_k": -1, "seed": -1, "stop": None, "logit_bias": {"7": 0}, "temperature": "1"}
    case = read(tmp_path, sampling=off | {"response_format": {"type": "text"}})
    assert case.samplings == [Sampling()]


@pytest.mark.parametrize(
    ("given", "schema"),
    [
        ({"type": "text", "json_schema": None}, None),
        ({"type": "json_object", "json_schema": None}, {"type": "object"}),
        ({"type": "json_object", "schema": {"type": "array"}}, {"type": "array"}),
    ],
)
def test_a_format_is_read_as_vllm_and_llama_cpp_write_it(tmp_path, given, schema):
    assert read(tmp_path, sampling={"response_format": given}).samplings[0].json_schema == schema


def test_each_of_n_answers_is_a_request_and_the_others_are_held_to_greedy(tmp_path):
    case = read(tmp_path, requests=[{"sampling": {"n": 3, "stop": "."}}, {}])
    assert [each.choice for each in case.requests] == [None, 1, 2, None]
    assert case.samplings == [*[Sampling(n=3, stop=(".",))] * 3, Sampling(temperature=0)]
    with pytest.raises(InputError, match="over the limit of 256"):
        read(tmp_path, prompt=["a", "b", "c"], sampling={"n": 128})


def test_a_check_that_compares_tokens_is_refused(tmp_path):
    with pytest.raises(InputError, match="cannot be judged by the check `tokens`"):
        read(tmp_path, sampling={"temperature": 0.5}, check="tokens")


def test_a_token_that_the_model_lacks_is_the_cases_fault(project):
    sampled(project, "case", {"stop_token_ids": [5000]})
    outcome = project.run()
    assert outcome.code == 2, outcome.output
    assert (
        "sampling.stop_token_ids: the model lacks such a token. Give ids from 0 to 122"
        in outcome.output
    )


def test_a_jsonl_file_keeps_its_sampling_only_as_sent(project):
    fields = {"temperature": 0, "stop": "a b", "response_format": FORMAT, "stream": True}
    name = project.lines("traffic.jsonl", CHAT | fields | {"extra_body": {"top_k": 3}})
    plain = project.run(name, "--accept=no-media", sampler_fault="format-ignored")
    assert plain.code == 0, plain.output
    assert "--as-sent tests the sampling fields" in plain.output
    as_sent = project.run(name, "--as-sent", sampler_fault="format-ignored")
    (case,) = as_sent.cases.values()
    assert (as_sent.code, case["stage"], case["left_out"]) == (1, "sampler", ["stream"])
    assert "--as-sent" in as_sent.results["repeat"]
    # The request is private, so no part of its answer may be quoted.
    assert case["text"][:12] not in as_sent.output + (as_sent.out / "junit.xml").read_text()


def test_a_bad_value_in_a_jsonl_file_matters_only_as_sent(tmp_path):
    (path := tmp_path / "traffic.jsonl").write_text(json.dumps(CHAT | {"temperature": 7}))
    assert load_selection(Config(cases=(str(path),))).cases[0].samplings == []
    with pytest.raises(InputError, match=r"line 1: sampling\.temperature: .* from 0 to 2"):
        load_selection(Config(cases=(str(path),), as_sent=True))


def test_the_bundled_suite_has_every_parameter_in_about_20000_tokens():
    cases = load_suite(Config(cases=("@sampling",)))
    asked = {name for case in cases for each in case.samplings for name in each.asked}
    assert asked == set(Sampling.__dataclass_fields__)
    tokens = sum(r.max_tokens * (1 + case.has_seed) for case in cases for r in case.requests)
    assert 18_000 < tokens < 22_000
    assert sum("image" in case.modalities for case in cases) == 2
