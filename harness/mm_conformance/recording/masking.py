"""Masks secrets in an entry's text, and leaves alone what is compared or parsed."""

from collections.abc import Sequence
from typing import Any

from mm_conformance.redaction import redact

# The fields that hold what users, engines and models wrote.
_TEXT_FIELDS = {
    *("options", "env", "reason", "parts", "templates", "placeholders"),
    *("message", "log_tail", "notes", "lacks", "versions", "stop", "text", "reference_text"),
    *("details", "tools", "chat_template_kwargs"),
}
# Large, and only numbers or pictures.
_WITHOUT_TEXT = {
    *("tokens", "prompt_ids", "top_ids", "top_logprobs", "ids", "ranks", "uris", "manifest"),
    *("twin", "own", "own_twin", "blank", "pieces", "routing", "routers", "own_routers"),
}


def without_secrets(data: Any, secrets: Sequence[str], *, is_text: bool = False) -> Any:
    """`data` is an entry as plain data. A URL loses its credentials wherever it stands."""
    if isinstance(data, str):
        return redact(data, secrets if is_text else ())
    if isinstance(data, list):
        return [without_secrets(item, secrets, is_text=is_text) for item in data]
    if isinstance(data, dict):
        return {
            name: item
            if name in _WITHOUT_TEXT and not is_text
            else without_secrets(item, secrets, is_text=is_text or name in _TEXT_FIELDS)
            for name, item in data.items()
        }
    return data
