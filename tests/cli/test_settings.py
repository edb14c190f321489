"""Whatever a setting's declaration says holds for its flag, the config file and Python alike."""

import json
import pydoc
import shlex
from dataclasses import fields

import click
import pytest

from mm_conformance import Config, InputError, KnownFailure, Policy, Target, load_config
from mm_conformance import engines as engine_names
from mm_conformance.cases.model import Case
from mm_conformance.cli.overrides import config_from
from mm_conformance.cli.run import stress
from mm_conformance.recording.entries import FORMAT, Header
from mm_conformance.recording.file import Recording
from mm_conformance.reports.repeat import target_commands
from mm_conformance.settings.declaration import settings_of
from mm_conformance.settings.loading import checked_settings

NUMBERS = [
    pytest.param(holder, each, id=each.name)
    for holder in (Config, Policy)
    for each in settings_of(holder)
    if each.kind in (int, float)
]


def from_flags(words):
    return config_from(stress.make_context("stress", list(words)).params)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("holder", "setting"), NUMBERS)
def test_a_number_out_of_range_is_refused_in_all_three_places(tmp_path, holder, setting):
    wrong = setting.above if setting.least is None else setting.least - 1
    with pytest.raises(click.BadParameter):
        from_flags([f"{setting.flag_name}={wrong}"])
    with pytest.raises(InputError, match=f"{setting.name}: .*Give a"):
        checked_settings(holder, holder(**{setting.name: wrong}))
    data = {setting.name: wrong} if holder is Config else {"policy": {setting.name: wrong}}
    (tmp_path / "c.json").write_text(json.dumps(data))
    with pytest.raises(InputError, match=setting.name):
        load_config("c.json")


def unusual_flag(setting):
    if setting.kind is bool:
        return setting.flag_name
    if setting.kind in (int, float):
        return f"{setting.flag_name}={(setting.default or 1) + 1}"
    value = {"check": "text", "declare": "int8"}.get(
        setting.name, "a=1" if setting.kind is dict else "x"
    )
    return f"{setting.flag_name}={setting.choices[-1] if setting.choices else value}"


def test_the_repeat_line_gives_every_setting_back(tmp_path):
    declared = (each for holder in (Config, Target, Policy) for each in settings_of(holder))
    repeated = [each for each in declared if each.flag and each.repeated != "never"]
    (tmp_path / "x").write_text("{}")
    words = [unusual_flag(each) for each in repeated if each.name != "exclude"]
    config = from_flags(words)
    header = Header(FORMAT, "0", config, (), (), (), "")
    recording = Recording.create(tmp_path / "r", header)
    (command,) = target_commands(recording, config.policy, "stress").values()
    assert "--seed" not in target_commands(recording, config.policy, "run").popitem()[1]
    assert from_flags(shlex.split(command)[2:]) == config
    assert len([word for word in shlex.split(command) if word[:2] == "--"]) == len(words) + 1


PROTOCOL = "Answer", "EngineInfo", "Media", "Message", "Query", "Setup", "Switch"


@pytest.mark.parametrize(
    "kind",
    [Config, Target, Policy, KnownFailure, Case, *(getattr(engine_names, n) for n in PROTOCOL)],
)
def test_help_describes_every_field(kind):
    text = pydoc.plain(pydoc.render_doc(kind))
    assert [each.name for each in fields(kind) if f"    {each.name}: " not in text] == []
