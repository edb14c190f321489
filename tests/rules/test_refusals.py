"""A refusal names its cause. tests/families/ has the examples that need a real model."""

import gzip
import json
import lzma

import pytest

from mm_conformance import Config, InputError, load_cases
from mm_conformance.container.arguments import target_settings
from mm_conformance.github.inputs import harness_arguments
from testbed.fakes.project import REFERENCE, TARGET

LINE = json.dumps({"custom_id": "a", "messages": [{"role": "user", "content": "Hi"}]}).encode()


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    return load_cases(Config((tmp_path / name,)))


def test_packed_requests_are_read(tmp_path):
    (plain,) = read(tmp_path, "traffic.jsonl", LINE)
    (packed,) = read(tmp_path, "traffic.jsonl.gz", gzip.compress(LINE))
    assert (packed.id, packed.digest(), packed.line) == ("traffic/a", plain.digest(), 1)


def nested(depth):
    return "[" * depth + "]" * depth


def calling(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return json.dumps({"messages": [{"role": "assistant", "tool_calls": [call]}]}).encode()


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.jsonl.gz", gzip.compress(LINE)[:-12], "not a complete gzip file"),
        ("a.jsonl", gzip.compress(LINE), "is a gzip file"),
        ("a.jsonl.xz", lzma.compress(LINE), "is a xz file"),
        ("a.json", LINE + b"\n" + LINE, "line 2, column 1: .* name it .jsonl"),
        (
            "a.jsonl",
            LINE[:-1] + f', "chat_template_kwargs": {{"a": {nested(900)}}}}}'.encode(),
            "deep",
        ),
        ("a.jsonl", calling(f'{{"a": {nested(900)}}}'), "line 1: .*nested deeper"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_read(tmp_path, name, content, said):
    with pytest.raises(InputError, match=said):
        read(tmp_path, name, content)


@pytest.mark.parametrize("modalities", [["text"], ["audio"]])
def test_init_writes_a_case_that_the_model_takes(project, modalities):
    model = project.model(modalities=modalities)
    assert (
        project.command("init", "new", f"--engine={TARGET}", "--device=cpu", "--model", model).code
        == 0
    )
    assert project.run("--config=new/mm-conformance.json", f"--reference={REFERENCE}").code == 0


def test_the_action_takes_a_target_with_no_name_as_the_command_does(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.configure(targets=[{"engine": "vllm", "device": "cuda"}, {"engine": "openvino"}])
    arguments = harness_arguments({"command": "run", "out": "out", "target": "vllm"})
    assert target_settings(arguments, "device") == ["cuda"]


def test_a_diagnosis_does_not_contradict_itself(project):
    project.case("words", prompt="Count the elms.", max_tokens=24)
    engine = project.port("""
        def answer(self, query, fault):
            head, spoil = self.toy.head, np.random.default_rng(0).normal(size=self.toy.head.shape)
            self.toy.head = head + 0.1 * spoil * ("elms" in prompt_of(query))
            answer, self.toy.head = super().answer(query, fault), head
            return answer
    """)
    outcome = project.run(engine, "--diagnosis-seconds=60")
    assert outcome.cases["words"]["stage"] == "language-model"
    assert "without media: it conforms" not in outcome.output
    assert "another text: it conforms" in outcome.output
