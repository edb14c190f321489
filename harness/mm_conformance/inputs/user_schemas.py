"""Applies the JSON schemas that users write for a `response_format`, the way that grammars do."""

from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import regex
from jsonschema import (
    Draft7Validator,
    Draft202012Validator,
    FormatChecker,
    SchemaError,
    ValidationError,
    validators,
)
from referencing import Registry

# Python's own `re` lacks parts of the patterns that JSON Schema takes, such as `\p{L}`.
_PATTERNS = FormatChecker(())
_PATTERNS.checks("regex", (regex.error, ValueError))(lambda text: bool(regex.compile(str(text))))


def validator_of(schema: dict[str, Any]) -> Any:
    """Return a validator for the schema, or raise `SchemaError`. It downloads no `$ref`.

    A schema that names no draft is read by that of 2020, or else by draft 7.
    """
    Draft202012Validator.check_schema({"$schema": schema.get("$schema", "")})
    errors = []
    for default in (Draft202012Validator, Draft7Validator):
        draft: Any = validators.validator_for(schema, default)
        try:
            draft.check_schema(schema, format_checker=_PATTERNS)
        except SchemaError as error:
            errors.append(error)
            continue
        own = validators.extend(draft, {"pattern": _pattern, "multipleOf": _multiple_of})  # type: ignore[no-untyped-call]
        return own({k: v for k, v in schema.items() if k != "$schema"}, registry=Registry())
    raise errors[0]


def _pattern(validator: Any, pattern: str, value: Any, _: Any) -> Iterator[ValidationError]:
    """Accept either meaning of classes such as `\\w`, since some grammars keep them to ASCII."""
    found = (regex.search(pattern, value, flags) for flags in (0, regex.ASCII))
    if validator.is_type(value, "string") and not any(found):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(validator: Any, unit: float, value: Any, _: Any) -> Iterator[ValidationError]:
    """Divide the numbers as they are written, since in floats 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(unit)):
        yield ValidationError(f"{value!r} is not a multiple of {unit}")
