"""Keeps the values of secret variables and options out of everything that is written."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

MASK = "***"
# Masking a shorter value would garble ordinary text, and no real credential is that short.
_SHORTEST_SECRET = 8
_SECRET_NAME = re.compile(
    r"(^|[_-])(token|secret|password|passwd|credentials?|(api|access|private|secret)[_-]?key)$"
    r"|^authorization$",
    re.IGNORECASE,
)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")


def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def find_secrets(*sources: Mapping[str, Any]) -> tuple[str, ...]:
    """The secret values in the environment and in `sources`, longest first."""
    found: set[str] = set()
    pending: list[Mapping[str, Any]] = [os.environ, *sources]
    while pending:
        for name, value in pending.pop().items():
            if isinstance(value, Mapping):
                pending.append(value)
            elif is_secret_name(name):
                found.add(str(value))
            elif isinstance(value, str):
                found.update(_URL_PASSWORD.findall(value))
    usable = (secret for secret in found if len(secret) >= _SHORTEST_SECRET)
    return tuple(sorted(usable, key=len, reverse=True))


def redact(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return text
