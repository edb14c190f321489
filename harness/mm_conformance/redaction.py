"""Finds secrets among variables, options and arguments, and masks them in text."""

import json
import os
import re
import shlex
import sys
import urllib.parse
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

MASK = "***"
# Masking a shorter value would garble ordinary text. The environment is full of ordinary words.
_SHORTEST_GIVEN, _SHORTEST_INHERITED = 6, 8
_SHORTEST_TOKEN_AS_USER = 16
_SECRET_NAME = re.compile(
    r"(token|secret|password|passwd|passphrase|credentials?|authorization|cookie)$"
    r"|(api|access|private|secret)[_-]?key$|(?-i:[_-](KEY|Key|PAT|AUTH|PASS))$",
    re.IGNORECASE,
)
_TOKEN_OF_A_MODEL = re.compile(
    r"(^|[_-])(image|video|audio|bos|eos|pad|unk|sep|mask|start|end|stop|first|per)[_-]token$",
    re.IGNORECASE,
)
_URL_USER = re.compile(r"://([^/\s:@]*)(?::([^/\s]*))?@")
_URL_PARAMETER = re.compile(r"[?&]([\w.-]+)=([^&#\s\"']+)")
_SECRET_PARAMETERS = re.compile(r"(key|sig|signature|auth)$", re.IGNORECASE)
_VALUE = r"""(?:"([^"]*)"|'([^']*)'|((?:Bearer +|Basic +)?[^\s&"']+))"""
# `--name value`, `NAME=value` and `Name: value`. They may nest, so a match takes only the name.
_SETTING = re.compile(
    rf"""(?<![\w.-])(--[\w.-]+(?= )|[\w.-]+(?=["']?[=:]))(?=["']?[ =:] *{_VALUE})"""
)


def is_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name)
    return bool(_SECRET_NAME.search(words)) and not _TOKEN_OF_A_MODEL.search(words)


def find_secrets(*sources: Mapping[str, Any]) -> tuple[str, ...]:
    """The secrets of this process and of `sources`, however they may be spelt, longest first."""
    found = {
        spelling
        for holders, shortest in (
            ([os.environ], _SHORTEST_INHERITED),
            ([sys.argv, *sources], _SHORTEST_GIVEN),
        )
        for name, value in _named_values("", holders)
        for secret in _secrets_in(name, value)
        for spelling in _spellings(secret)
        if len(spelling) >= shortest
    }
    return tuple(sorted(found, key=lambda secret: (-len(secret), secret)))


def masked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without the secrets among these variables or options, however short."""

    def mask(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: mask(_inner_name(name, key), item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [mask(*pair) for pair in _items(name, value)]
        secrets = sorted(_secrets_in(name, value), key=len, reverse=True)
        return redact(str(value), secrets) if secrets else value

    return dict(mask("", settings))


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Without these secrets, and without the credentials in any URL."""
    for secret in secrets:
        text = text.replace(secret, MASK)
    for start, end in sorted(_in_urls(text), reverse=True) if "://" in text else ():
        text = text[:start] + MASK + text[end:]
    return text


def _named_values(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named_values(_inner_name(name, key), item)
    elif isinstance(value, list | tuple):
        for pair in _items(name, value):
            yield from _named_values(*pair)
    else:
        yield name, value


def _inner_name(outer: str, key: object) -> str:
    """All that lies within a secret is secret."""
    return outer if is_secret_name(outer) else str(key)


def _items(name: str, values: list[Any] | tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    """Each with its name, which in a command line is the flag before it."""
    for before, value in zip([None, *values], values, strict=False):
        is_flag = isinstance(before, str) and re.fullmatch(r"--?[\w.-]+", before)
        yield _inner_name(name, before) if is_flag else name, value


def _secrets_in(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, bool | None) or value == "":
        return
    if is_secret_name(name):
        yield str(value)
    if isinstance(value, str):
        yield from (value[start:end] for start, end in _in_urls(value))
        for match in _SETTING.finditer(value):
            if is_secret_name(match[1]):
                yield from filter(None, match.groups()[1:])


def _in_urls(text: str) -> Iterator[tuple[int, int]]:
    for match in _URL_USER.finditer(text):
        if match[2]:
            yield match.span(2)
        if match[1] and (not match[2] or len(match[1]) >= _SHORTEST_TOKEN_AS_USER):
            yield match.span(1)
    for match in _URL_PARAMETER.finditer(text):
        if is_secret_name(match[1]) or _SECRET_PARAMETERS.search(match[1]):
            yield match.span(2)


def _spellings(secret: str) -> set[str]:
    """As it is, and as exceptions, JSON, URLs and shells quote it, whole or a line at a time."""
    bare = re.sub(r"^(Bearer|Basic) +", "", secret).strip()
    plain = {secret, bare, urllib.parse.unquote(bare), " ".join(bare.split()), *bare.splitlines()}

    def quoted(texts: set[str]) -> set[str]:
        ways = (repr, json.dumps, lambda text: repr(text.encode(errors="replace"))[1:])
        return {quote(text)[1:-1] for text in texts for quote in ways}

    in_a_url = urllib.parse.quote(bare, safe="", errors="replace")
    in_a_shell = shlex.quote(bare).strip("'")
    return {*plain, *quoted(plain), *quoted(quoted(plain)), in_a_url, in_a_shell}
