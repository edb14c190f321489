"""Validates data against a JSON schema, and explains each mistake with its field and a remedy."""

import difflib
import functools
import itertools
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, ValidationError

from mm_conformance.errors import InputError

_LITERALS = {
    "integer": r"[+-]?[0-9]{1,15}",
    "number": r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?",
    "boolean": r"(?i)true|false",
}


@functools.cache
def published_schema(kind: str) -> dict[str, Any]:
    """Return the published schema of a `case` file or of a `schedule` file."""
    text = (Path(__file__).parents[1] / "schemas" / f"{kind}.schema.json").read_text("utf-8")
    return dict(json.loads(text))


def checked(
    data: Any, schema: dict[str, Any], place: str, *, quotes: bool = True
) -> dict[str, Any]:
    """Validate the data against the schema, and return a copy with quoted values converted.

    Where the schema asks for a number or a boolean, `"3"` becomes 3 and `"true"` becomes True.
    Raise an `InputError` that lists up to ten mistakes, each on a line that begins with `place`,
    such as the file's name. If `quotes` is false, no message repeats a value.
    """
    data = _unquote(data, schema, schema)
    errors = list(itertools.islice(Draft202012Validator(schema).iter_errors(data), 10))
    if errors:
        lines = dict.fromkeys(f"{place}: {_explain(error, schema, quotes)}" for error in errors)
        raise InputError("\n".join(lines))
    return dict(data)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the choice nearest to a mistyped word, or lists them all.

    The choices are listed if none of them is close to the word.
    """
    known = sorted(choices)
    close = difflib.get_close_matches(word.strip().lower(), known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Use one of: {', '.join(known)}."


def _resolve(schema: Any, root: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(schema, dict):
        return {}
    if "$ref" not in schema:
        return schema
    _, group, name = schema["$ref"].split("/")
    return _resolve(root[group][name], root) | schema


def _unquote(value: Any, schema: Any, root: dict[str, Any]) -> Any:
    schema = _resolve(schema, root)
    if isinstance(value, dict):
        known, other = schema.get("properties", {}), schema.get("additionalProperties")
        return {key: _unquote(item, known.get(key, other), root) for key, item in value.items()}
    if isinstance(value, list):
        return [_unquote(item, schema.get("items"), root) for item in value]
    kinds = _types(schema)
    if isinstance(value, float) and "integer" in kinds and value.is_integer():
        return int(value)
    if isinstance(value, str) and "string" not in kinds:
        text = value.strip()
        for kind, literal in _LITERALS.items():
            if kind in kinds and re.fullmatch(literal, text):
                if kind == "boolean":
                    return text.lower() == "true"
                return int(text) if kind == "integer" else float(text)
    return value


def _types(schema: dict[str, Any]) -> list[str]:
    kinds = schema.get("type", [])
    return [kinds] if isinstance(kinds, str) else list(kinds)


def _explain(error: ValidationError, root: dict[str, Any], quotes: bool) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in error.absolute_path)
    place = "".join(steps).lstrip(".")
    schema = _resolve(error.schema, root)
    if error.validator == "additionalProperties" and isinstance(error.instance, dict):
        known = schema["properties"]
        unknown = next(key for key in error.instance if key not in known)
        return f"{place and place + '.'}{unknown:.60}: unknown field. {suggest(unknown, known)}"
    shown = repr(error.instance)
    # A field's name is no value, so it may be shown even when values may not.
    is_name = "propertyNames" in error.absolute_schema_path
    problem = error.message.replace(shown, f"{shown:.60}" if quotes else "the value")
    shown = shown if quotes or is_name else "the value"
    if error.validator in ("not", "pattern", "exclusiveMinimum"):
        problem = f"{shown:.60} is not allowed"
    if error.validator == "enum" and isinstance(error.instance, str):
        return f"{place}: {shown:.60} is unknown. {suggest(error.instance, schema['enum'])}"
    return f"{place or 'top level'}: {problem}. {schema.get('description', '')}".strip()
