"""Secrets appear in no recording, log or report."""

import io
import os
import re

import pytest

from mm_conformance.storage.redaction import find_secrets, masked, redact
from mm_conformance.worker import guardian
from testbed.fakes.project import TOY

SECRETS = {
    "inherited": "hf_inherited0123",
    "variable": 'flagged"value<&0123',
    "option": "sk-option-0123",
    "header": "nested-bearer-0123",
    "proxy": "proxy-pass-0123",
    "short": "zq7x",
}


def test_an_engine_that_prints_and_raises_secrets_leaks_none(project):
    project.env |= {
        "HF_TOKEN": SECRETS["inherited"],
        "TOY_MIRROR": f"https://user:{SECRETS['proxy']}@mirror.invalid",
    }
    outcome = project.run(
        "--verbose",
        f"--engine-env=TOY_TOKEN={SECRETS['variable']}",
        f"--engine-env=TOY_PASSWORD={SECRETS['short']}",
        api_key=SECRETS["option"],
        headers=[{"Authorization": f"Bearer {SECRETS['header']}"}],
        say=f"keys: $HF_TOKEN $TOY_TOKEN $TOY_MIRROR {SECRETS['option']} {SECRETS['header']}",
        fault="raise",
        when="birch",
    )
    assert "keys: *** *** https://user:***@mirror.invalid *** ***" in outcome.output
    assert outcome.cases["birch"]["reason"].endswith("a kernel failed ***")
    assert "***" not in outcome.cases["birch"]["repeat"]
    files = [*project.out.rglob("*"), *(project.folder / "cache").rglob("*")]
    written = b"".join(path.read_bytes() for path in files if path.is_file())
    everything = written.decode(errors="replace") + outcome.output
    # By their first letters, which no escaping changes.
    assert [text for text in SECRETS.values() if text[:7] in everything] == []


def test_a_password_that_is_also_a_word_in_a_case_costs_nothing(project):
    project.env["POSTGRES_PASSWORD"] = "password"
    project.case("password-field", prompt="Read the password.", asset=project.picture("form"))
    assert list(project.run().statuses.values()) == ["pass"] * 4


@pytest.mark.parametrize("cut", range(1, 16))
def test_a_secret_that_arrives_in_two_pieces_is_masked(tmp_path, monkeypatch, cut):
    text = b"a s3cr3t-s3cr3t b"
    pieces = iter([text[:cut], text[cut:], b""])
    with monkeypatch.context() as patch, io.FileIO(os.devnull) as source:
        patch.setattr(os, "read", lambda *_: next(pieces))
        guardian._keep_log(source, tmp_path / "log", ["s3cr3t-s3cr3t"])
    assert (tmp_path / "log").read_bytes() == b"a *** b"


def test_ordinary_settings_are_not_secrets():
    settings = {"max_tokens": 123456789, "tokenizer": "org/tokenizer", "use_auth_token": True}
    assert masked(settings) == settings
    assert redact(str(settings), find_secrets(settings)) == str(settings)


@pytest.mark.parametrize("word", ["bfloat16", "Describe the", "channels-swapped", "reference"])
def test_a_secret_that_is_also_one_of_our_words_changes_no_verdict(project, word):
    project.env["CACHE_KEY"] = word
    assert project.command("record", "--out", "recorded").code == 0
    assert project.command("score", "recorded").results["targets"][0]["dtype"] == "bfloat16"
    assert [project.run(*flags).code for flags in ([], ["--resume"])] == [0, 0]


def test_no_spelling_of_a_secret_reaches_a_report(project):
    options = {
        "url": "http://u:hunter2@h/v1",
        "hfToken": "secret-camel",
        "mirror": "https://h/v1?api_key=secret-query&x=1",
        "remote": "https://secret-user@host/repository",
        "command": ["serve", "--api-key", "secret-list", "--hf-token=secret-joined"],
        "line": "PGPASSWORD=secret-prefix serve --api-key 'secret-quoted words' --port 80",
        "headers": ["Authorization: Bearer secret-header", '{"apiKey": "secret-json"}'],
        "password": "secret-first\nsecret-second\\secret-third",
    }
    (project.folder / "port.py").write_text(
        TOY.read_text() + "\nTarget.generate = lambda self, _: throw(KeyError(self.setup.options))"
    )
    outcome = project.run("--engine=port.py:Target", "--verbose", **options)
    written = b"".join(path.read_bytes() for path in project.out.rglob("*") if path.is_file())
    assert "KeyError: {" in outcome.cases["apple"]["reason"]
    assert re.findall(r"hunter2|secret-\w+", written.decode() + outcome.output) == []


def test_a_models_own_tokens_are_no_secrets():
    settings = {"image_token": "<|image_pad|>", "eosToken": "<|im_end|>"}
    assert masked(settings) == settings


@pytest.mark.parametrize(
    "settings",
    [
        *({name: "s3cret"} for name in ("openai_key", "key", "pwd", "db_pass", "x-functions-key")),
        {"auth": "me:s3cret", "api_keys": ["s3cret"], "bearer": "s3cret"},
        {"HF_TOKEN_READ": "hf_s3cret_0123", "OPENAI_API_KEY_2": "sk-s3cret-0123"},
        {"headers": ["Authorization: token s3cret", "Cookie: a=b; session=s3cret"]},
        {"headers": [["Authorization", "Bearer s3cret"]]},
        {"command": ["curl", "-u", "me:s3cret", "--api-key", "first", "second-s3cret-key"]},
        {"url": "http://u:s3cret/more@h"},
    ],
)
def test_other_ways_to_give_a_secret(settings):
    assert "s3cret" not in str(masked(settings)) + redact(str(settings), find_secrets(settings))


def test_what_only_sounds_like_a_secret_stays():
    settings = {
        "PWD": "/home/someone",
        "token_budget": 1234567890123,
        "url": "http://host:8000/models/a@b",
        "command": ["serve", "--api-key-header", "x", "--max-tokens", "123456", "org/model"],
    }
    assert masked(settings) == settings
