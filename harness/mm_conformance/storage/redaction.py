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
# Masking a shorter value would garble ordinary text. A value that is inherited from the environment
# must be longer, since the environment is full of ordinary words.
_SHORTEST_GIVEN, _SHORTEST_INHERITED = 6, 8
_SHORTEST_TOKEN_AS_USER = 16
_SECRET_WORD = (
    r"(token|secret|password|passwd|passphrase|credential|authorization|cookie|bearer"
    r"|(api|access|private|secret)key|(?<![a-z])(key|pat|auth|pass|pwd))s?"
)
# A count such as max_tokens is no secret, and neither is the shell's PWD.
_SECRET_NAME = re.compile(rf"{_SECRET_WORD}(?<!tokens)(?<!^pwd)$|(?-i:^pwd$)", re.IGNORECASE)
# The address of a webhook or a DSN is a secret, since whoever knows the address can use it.
_SECRET_ADDRESS = re.compile(r"(webhook([_-]ur[il])?|(?<![a-z])dsn)$", re.IGNORECASE)
# A secret word inside a name proves nothing (HF_TOKEN_READ, token_budget), so the value must also
# look like a credential.
_SECRET_WITHIN = re.compile(rf"{_SECRET_WORD}[_-]", re.IGNORECASE)
_LIKE_A_CREDENTIAL = re.compile(r"(?=.*[A-Za-z])[\w+=-][\w+=./-]{11,}")
_TOKEN_OF_A_MODEL = re.compile(
    r"(^|[_-])(image|video|audio|bos|eos|pad|unk|sep|mask|start|end|stop|first|per)[_-]token$",
    re.IGNORECASE,
)
_URL_USER = re.compile(r""":\\?/\\?/([^/\s:@]*)(?::(?!\d+/)([^\s"']*))?@""")
_URL_PARAMETER = re.compile(r"(?:[?&]|&amp;)([\w.-]+)=([^&#\s\"']+)")
_SECRET_PARAMETERS = re.compile(r"(key|sig|signature|auth)$", re.IGNORECASE)
_VALUE = r"""(?:"([^"]*)"|'([^']*)'|((?:(?i:Bearer|Basic|Token) +)?[^\s&"']+))"""
# This matches `--name value`, `NAME=value` and `Name: value`. A value may hold further settings, so
# a match consumes only the name.
_SETTING = re.compile(
    rf"""(?<![\w.-])(--[\w.-]+(?= )|[\w.-]+(?=["']?[=:]))(?=["']?[ =:] *{_VALUE})"""
)


# The next three patterns find credentials in an engine's output that no setting has named.
_IN_HEADERS = re.compile(
    r"""(?:authorization|cookie|api-key|auth-token)\\*["']?(?:[:=]|, *b?(?=["'])) *b?\\*["']?"""
    r"""(?:(?:bearer|basic|token) +)?([^\s"']{6}[^\r\n"']*)"""
    r"""|\bbearer +((?=[\w.~+/-]*[\d._-])[\w.~+/=-]{8,})""",
    re.IGNORECASE,
)
_IN_SETTINGS = re.compile(
    rf"""{_SECRET_WORD}(?<!tokens)["']? *[=:] *b?["']?((?=[\w+./-]*\d)[\w+./=-]{{12,}})""",
    re.IGNORECASE,
)
_OF_KNOWN_SHAPE = re.compile(
    r"\b((?:hf|gh[pousr]|github_pat)_\w{20,}|(?:sk|xox[a-z])-[\w-]{20,})"
    r"|(?:hooks\.slack\.com/\w+|/api/webhooks|/webhookb2)/([\w/@-]+)"
)
# The patterns above run only on text that holds one of these words. Most text holds none, and a
# search for the words is many times quicker.
_CREDENTIAL_HINTS = (
    *("auth", "cookie", "key", "token", "bearer", "secret", "pass", "pwd", "credential", "pat"),
    *("hook", "hf_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "sk-", "xox"),
)


def is_secret_name(name: str) -> bool:
    """Return whether the name of a variable or option ends in a word that marks a secret.

    Examples are `HF_TOKEN`, `api-key` and `SLACK_WEBHOOK`. The names of a model's special tokens,
    such as `eos_token`, and counts such as `max_tokens` are no secrets.
    """
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name)
    is_named = _SECRET_NAME.search(words) or _SECRET_ADDRESS.search(words)
    return bool(is_named) and not _TOKEN_OF_A_MODEL.search(words)


def find_secrets(*sources: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the secrets in this process's environment and arguments, and in `sources`.

    A secret is a value under a name such as `HF_TOKEN`, or a credential within a URL or a header.
    Each is also listed as Python, JSON, URLs and shells would quote it. The longest come first, so
    that masking a short secret cannot break up a longer secret. A spelling of fewer than six
    characters, or eight if it comes from the environment, is left out, since masking it would
    garble ordinary text.
    """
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
    """Return a copy of the variables or options with `***` in place of secrets, however short.

    A secret is a value under a name such as `HF_TOKEN`, or a credential within a URL or a header.
    Nested dicts and lists are searched too.
    """

    def mask(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: mask(_inner_name(name, key), item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [mask(*pair) for pair in _named_items(name, value)]
        secrets = sorted(_secrets_in(name, value), key=len, reverse=True)
        return redact(str(value), secrets) if secrets else value

    return dict(mask("", settings))


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Return the text with `***` in place of the `secrets`, and of credentials in a known form.

    Those forms are a URL's credentials, an authorisation header, a long value after a name such as
    `token=`, and well-known kinds of token such as `hf_...`.
    """
    for secret in secrets:
        text = text.replace(secret, MASK)
    # An HTTP client's error may give only the path and the query of its URL.
    text = _mask_url_credentials(text) if "=" in text or "@" in text else text
    if any(map(text.lower().__contains__, _CREDENTIAL_HINTS)):
        for pattern in (_IN_HEADERS, _IN_SETTINGS, _OF_KNOWN_SHAPE):
            text = pattern.sub(_with_last_group_masked, text)
    return text


def without_url_credentials(text: str) -> str:
    """Return the text with `***` in place of its URLs' passwords and secret query parameters.

    A user name is masked too if it may be a token, because it is long or has no password.
    """
    return _mask_url_credentials(text) if "://" in text else text


def _mask_url_credentials(text: str) -> str:
    for start, end in sorted(_url_credential_spans(text), reverse=True):
        text = text[:start] + MASK + text[end:]
    return text


def _with_last_group_masked(match: re.Match[str]) -> str:
    return match.string[match.start() : match.start(match.lastindex or 0)] + MASK


def _named_values(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield (name, value) for each plain value within `value`, which may nest dicts and lists.

    The name is the one by which to judge whether the value is a secret: its key, the flag before
    it, or an outer name that marks a secret. `name` is the name of `value` itself.
    """
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named_values(_inner_name(name, key), item)
    elif isinstance(value, list | tuple):
        for pair in _named_items(name, value):
            yield from _named_values(*pair)
    else:
        yield name, value


def _inner_name(outer: str, key: object) -> str:
    """Return the name by which to judge whether the entry `key` within `outer` is a secret.

    The name is `outer` if that name marks a secret, since all that lies within a secret is secret.
    Otherwise it is `key`.
    """
    return outer if is_secret_name(outer) else str(key)


def _named_items(name: str, values: list[Any] | tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    """Yield a (name, item) pair for each item of the list that is called `name`.

    The name serves to judge whether the item is a secret. An item after a command-line flag is
    named by the flag, and the second item of a pair such as an HTTP header is named by the first.
    Any other item gets the list's name, and all do if that name marks a secret.
    """
    flag = ""
    for place, value in enumerate(values):
        is_flag = isinstance(value, str) and re.fullmatch(r"--?[A-Za-z][\w.-]*", value)
        yield name if is_flag or not flag else _inner_name(name, flag), value
        is_header = place == 0 and len(values) == 2 and re.fullmatch(r"[\w-]+", str(value))
        # A flag may take several values, but only the first value surely belongs to the flag.
        flag = str(value) if is_flag or is_header else flag and f"{flag}-more"


def _secrets_in(name: str, value: Any) -> Iterator[str]:
    """Yield the secrets in the value of the variable or option `name`.

    The whole value is a secret if `name` marks it so, as `HF_TOKEN` does. So are the credentials
    within its text, such as a URL's password or the value in `--api-key=...`.
    """
    if isinstance(value, bool | None) or value == "":
        return
    is_within = _SECRET_WITHIN.search(name) and _LIKE_A_CREDENTIAL.fullmatch(str(value))
    if is_secret_name(name) or is_within:
        yield str(value)
    if name in ("-u", "--user") and ":" in str(value):
        yield str(value).partition(":")[2]
    if isinstance(value, str):
        if (header := re.fullmatch(r"([\w-]+): (.+)", value)) and is_secret_name(header[1]):
            yield header[2]
        yield from (value[start:end] for start, end in _url_credential_spans(value))
        for match in _SETTING.finditer(value):
            if is_secret_name(match[1]) or _SECRET_WITHIN.search(match[1]):
                for inner in filter(None, match.groups()[1:]):
                    yield from _secrets_in(match[1], inner)


def _url_credential_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end offsets of each credential in the URLs within the text."""
    for match in _URL_USER.finditer(text):
        if match[2]:
            yield match.span(2)
        if match[1] and (not match[2] or len(match[1]) >= _SHORTEST_TOKEN_AS_USER):
            yield match.span(1)
    for match in _URL_PARAMETER.finditer(text):
        if is_secret_name(match[1]) or _SECRET_PARAMETERS.search(match[1]):
            yield match.span(2)


def _spellings(secret: str) -> set[str]:
    """Return the forms in which a secret may appear in output.

    These are the secret itself, each of its lines, and the ways in which exceptions, JSON, URLs and
    shells quote it.
    """
    bare = re.sub(r"(?i)^(Bearer|Basic|Token) +", "", secret).strip()
    plain = {secret, bare, urllib.parse.unquote(bare), " ".join(bare.split()), *bare.splitlines()}

    def quoted(texts: set[str]) -> set[str]:
        ways = (repr, json.dumps, lambda text: repr(text.encode(errors="replace"))[1:])
        return {quote(text)[1:-1] for text in texts for quote in ways}

    in_a_url = urllib.parse.quote(bare, safe="", errors="replace")
    in_a_shell = shlex.quote(bare).strip("'")
    return {*plain, *quoted(plain), *quoted(quoted(plain)), in_a_url, in_a_shell}
