"""Masks secrets in an entry's text, in such a way that no verdict changes."""

from collections.abc import Sequence
from typing import Any

from mm_conformance.storage.redaction import redact, without_url_credentials

# The fields that hold what users, engines and models wrote.
_TEXT_FIELDS = {
    *("options", "env", "reason", "parts", "templates", "placeholders"),
    *("message", "log_tail", "notes", "lacks", "versions", "stop", "text", "reference_text"),
    *("details", "tools", "chat_template_kwargs", "gaps", "gap", "final_text", "response_format"),
}
# These fields are skipped, since they are large and hold only numbers or pictures.
_WITHOUT_TEXT = {
    *("tokens", "prompt_ids", "top_ids", "top_logprobs", "ids", "ranks", "uris", "manifest"),
    *("twin", "own", "own_twin", "blank", "pieces", "routing", "routers", "own_routers", "tail"),
}
# The judge compares these texts letter by letter. So if a text is masked, its code points are kept
# beside it. They give away nothing that the answer's token ids do not.
_COMPARED = ("text", "reference_text")
_STOP_REASONS = ("stop", "length")


def without_secrets(data: Any, secrets: Sequence[str], *, is_text: bool = False) -> Any:
    """Return an entry, given as plain data, with `secrets` masked in its fields of free text.

    Other strings only lose the credentials in any URL, and the fields that hold numbers, digests,
    pictures or the texts of single tokens are skipped. If an answer's text is changed, its original
    code points are stored beside it for the judge. `is_text` says that all of `data` is free text.
    """
    if isinstance(data, str):
        return redact(data, secrets) if is_text else without_url_credentials(data)
    if isinstance(data, list):
        return [without_secrets(item, secrets, is_text=is_text) for item in data]
    if not isinstance(data, dict):
        return data
    masked = {
        name: item
        if not is_text and (name in _WITHOUT_TEXT or (name == "stop" and item in _STOP_REASONS))
        else without_secrets(item, secrets, is_text=is_text or name in _TEXT_FIELDS)
        for name, item in data.items()
    }
    for name in _COMPARED:
        if not is_text and masked.get(name) != data.get(name) and not data[f"exact_{name}"]:
            masked[f"exact_{name}"] = list(map(ord, data[name]))
    return masked


def unmasked(text: str | None, code_points: Sequence[int] | None) -> str | None:
    """Return an answer's text as it was before masking, for comparing and never for showing.

    `code_points` is None if nothing was masked, and `text` is then returned as it is.
    """
    return text if code_points is None else "".join(chr(point % 0x110000) for point in code_points)
