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
    r"|(^|[_-])(passphrase|authorization)$|(?-i:_(KEY|PAT|AUTH))$",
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
            elif isinstance(value, list | tuple):
                pending.extend({name: item} for item in value)
            elif is_secret_name(name):
                # An error message may quote a header's credential without its scheme.
                found.update((str(value), re.sub(r"^(Bearer|Basic) +", "", str(value)).strip()))
            elif isinstance(value, str):
                found.update(_URL_PASSWORD.findall(value))
    usable = (secret for secret in found if len(secret) >= _SHORTEST_SECRET)
    return tuple(sorted(usable, key=len, reverse=True))


def masked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without the secrets among these variables or options, however short."""

    def mask(name: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return masked(value)
        if isinstance(value, list | tuple):
            return [mask(name, item) for item in value]
        return MASK if is_secret_name(name) and not isinstance(value, bool | None) else value

    return {name: mask(name, value) for name, value in settings.items()}


def redact(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return text
