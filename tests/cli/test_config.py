"""The config file, and the flags that override it."""

import json
import shlex
from importlib.resources import files
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from mm_conformance import InputError, KnownFailure, Policy, Target, load_config
from mm_conformance.cli.overrides import config_from
from mm_conformance.cli.run import run
from mm_conformance.settings.schema import file_schema
from testbed.fakes.project import TARGET, Project

SETTINGS = {
    "format": "1",
    "cases": ["mine"],
    "model": "org/model",
    "repeat": 2,
    "targets": [
        {"engine": "vllm", "dtype": "float16", "options": {"a": 1, "b": 2}, "env": {"A": "1"}},
        {"name": "eager", "declare": ["int8"]},
    ],
    "policy": {"tolerance": 2, "accept": ["no-media"]},
    "known_failures": [{"case": "x", "reason": "y"}],
}


@pytest.fixture
def configured(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mm-conformance.json").write_text(json.dumps(SETTINGS))
    return lambda line: config_from(run.make_context("run", shlex.split(line)).params)


def test_with_no_flag_the_file_holds(configured):
    assert configured("") == load_config("mm-conformance.json")
    assert configured("").policy == Policy(
        tolerance=2, accept=("no-media",), known_failures=(KnownFailure("x", "y"),)
    )


def test_flags_override_the_file(configured):
    config = configured(
        "other --model m --repeat 1 --tolerance 1 --accept tokens-only --no-media --target vllm "
        "--dtype bfloat16 --engine-option b=False --engine-option c=[1] --engine-env B=x=y"
    )
    assert (config.cases, config.model, config.repeat) == (("other",), "m", 1)
    assert (config.policy.tolerance, config.policy.accept) == (1, ("no-media", "tokens-only"))
    assert not config.embed_media
    options, env = {"a": 1, "b": False, "c": [1]}, {"A": "1", "B": "x=y"}
    assert config.targets == (Target("vllm", "vllm", options=options, env=env),)


def test_a_flag_applies_to_every_target(configured):
    assert [target.device for target in configured("--device cuda").targets] == ["cuda"] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--target eagre", "Did you mean 'eager'"),
        ("--engine-option loose", "Write KEY=VALUE"),
        ("--config gone.json", "gone.json: there is no such file"),
        ("--case-timeout nan", "--case-timeout: nan is not a number"),
    ],
)
def test_a_mistake_in_a_flag_names_the_remedy(configured, line, message):
    with pytest.raises(InputError, match=message):
        configured(line)


def test_adapters_and_interpreters_are_found_from_the_file(tmp_path):
    target = {"engine": "port.py:Engine", "python": "venv/bin/python"}
    known = {"case": "x", "reason": "y", "engine": "port.py:Engine"}
    settings = {"targets": [target], "reference_python": "python3", "known_failures": [known]}
    (tmp_path / "c.json").write_text(json.dumps(settings))
    config = load_config(tmp_path / "c.json")
    engine, python = f"{tmp_path}/port.py:Engine", f"{tmp_path}/venv/bin/python"
    assert config.targets == (Target(engine=engine, python=python),)
    assert (config.policy.known_failures[0].engine, config.reference_python) == (engine, "python3")


def test_the_published_schema_is_the_one_that_the_declarations_give():
    """To renew it: python -m mm_conformance.settings.schema > .../schemas/config.schema.json"""
    Draft202012Validator.check_schema(file_schema())
    published = files("mm_conformance") / "schemas/config.schema.json"
    assert json.loads(published.read_text()) == file_schema()


def test_the_command_in_a_report_repeats_the_failure(tmp_path):
    targets = [{"name": "healthy", "engine": TARGET}, {"engine": TARGET, "dtype": "float16"}]
    project = Project(tmp_path, ["apple", "it's [a] *"], targets=targets)
    first = project.run("--target", TARGET, fault="mirrored", when="Describe the it's")
    failed = first.cases["it's [a] *"]
    again = project.command(*shlex.split(failed["repeat"])[1:])
    assert [(c["id"], c["reason"]) for c in again.results["cases"]] == [
        (failed["id"], failed["reason"])
    ]
    assert again.code == 1
