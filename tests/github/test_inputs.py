import json

import pytest

from mm_conformance.errors import InputError
from mm_conformance.github.inputs import (
    container_arguments,
    harness_arguments,
    job_of,
    read_inputs,
    what_to_publish,
)

TARGET = {"engine": "vllm", "device": "cuda"}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def inputs(**given):
    return read_inputs({f"INPUT_{name.upper()}": value for name, value in given.items()})


def test_inputs_become_flags_and_stay_text(tmp_path):
    (tmp_path / "my cases").mkdir()
    (tmp_path / "--trust-remote-code.json").touch()
    given = inputs(
        **TARGET,
        cases="my cases\n@smoke a.json\n*.json\n",
        model="$(reboot); x",
        dtype="",
        engine_option='a={"b": 1}\n\nc=2',
        args="--tag 'two words' \\\n --repeat 2",
    )
    assert harness_arguments(given) == [
        *("run", "my cases", "@smoke", "a.json", "./--trust-remote-code.json"),
        *("--out=mm-conformance-out", "--model=$(reboot); x", "--engine=vllm", "--device=cuda"),
        *('--engine-option=a={"b": 1}', "--engine-option=c=2"),
        *("--tag", "two words", "--repeat", "2"),
    ]


def test_the_config_file_can_name_engine_and_device(tmp_path):
    targets = [{"name": "whole", **TARGET}, {"name": "half", "engine": "vllm"}]
    (tmp_path / "mm-conformance.json").write_text(json.dumps({"targets": targets}))
    assert harness_arguments(inputs(target="whole"))[-1] == "--target=whole"
    with pytest.raises(InputError, match="input device"):
        harness_arguments(inputs())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"device": "cuda"}, "input engine: give it"),
        ({"engine": "vllm"}, "input device: give it"),
        ({"command": "fly"}, "input command: 'fly' is not one of run"),
        ({"command": "merge"}, "input recordings: command merge needs it"),
        ({"command": "merge", "recordings": "a/*/b"}, "nothing matches"),
        ({"command": "score", "cases": "a"}, "takes recordings instead"),
        ({**TARGET, "args": "--out=x"}, "as the input out"),
        ({**TARGET, "args": "'"}, "input args: no closing quotation"),
        ({**TARGET, "image": "a", "base_image": "b"}, "give one of them"),
        ({**TARGET, "docker_args": "--gpus all"}, "needs the input image or base-image"),
    ],
)
def test_bad_inputs_are_named(given, message):
    with pytest.raises(InputError, match=message):
        harness_arguments(inputs(**given))
        container_arguments(inputs(**given), "n")


def test_the_three_modes():
    assert container_arguments(inputs(torch_index_url="wheels"), "n") == []
    assert container_arguments(inputs(image="a"), "n") == ["container", "--name=n", "--image=a"]
    built = container_arguments(inputs(base_image="b", torch_index_url="c", build_args="D=e"), "n")
    assert built[2:] == ["--base-image=b", "--build-arg=TORCH_INDEX_URL=c", "--build-arg=D=e"]


def test_a_part_of_a_run_posts_nothing_unless_asked():
    assert what_to_publish(inputs()) == what_to_publish(inputs(command="merge")) == "all"
    assert (
        what_to_publish(inputs(shard="1/2")) == what_to_publish(inputs(command="record")) == "none"
    )
    assert what_to_publish(inputs(shard="1/2", publish="check")) == "check"


def test_the_jobs_of_a_matrix_are_told_apart():
    def job(card, **given):
        matrix = json.dumps({"device": "cuda", "runner": {"labels": [card]}})
        environ = {"GITHUB_WORKFLOW": "ci", "GITHUB_JOB": "gpu"}
        return job_of(inputs(**TARGET, matrix=matrix, **given), environ)

    assert job("h100").name == "ci / gpu (vllm, cuda, h100)"
    assert job("h100", name="mine").name == "mine"
    assert job("h100", name="mine") != job("l4", name="mine")
