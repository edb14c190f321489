"""Makes the JSON schemas of the settings from their declarations.

`python -m mm_conformance.settings.schema` prints the config file's schema, which is published for
editors.
"""

import dataclasses
import functools
import json
import re
import typing
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter

from mm_conformance.settings.config import Config
from mm_conformance.settings.declaration import REQUIRED, Place, Setting, setting_named, settings_of
from mm_conformance.settings.policy import Policy

Schema = dict[str, Any]

_WHAT_TO_GIVE = {
    "array": "a list",
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number",
    "object": "an object",
    "string": "text in quotes",
}


@functools.cache
def file_schema() -> Schema:
    """Return the JSON schema of a config file."""
    # A file has its known failures beside `policy`, whereas the class `Policy` has them inside.
    known = {"known_failures": _schema_of(setting_named(Policy, "known_failures"), "top")}
    top, model = _object(Config, "top"), _object(Config, "model")
    model["properties"] |= known
    model |= {"required": ["model"], "description": "Give `model`, and what differs for it."}
    top["properties"]["models"] |= {"items": model, "minItems": 1}
    about = "This release reads format 1; upgrade it for a later one."
    head = {
        "$schema": {"type": "string"},
        "format": {"type": "integer", "const": 1, "description": about},
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "mm-conformance config, format 1",
        "description": "A config is one JSON object.",
        **top,
        "properties": head | top["properties"] | known,
    }


def class_schema(holder: type) -> Schema:
    """Return a JSON schema of all fields of `Config` or `Policy`, to check one built in Python.

    The schema does not look into the entries of `models`.
    """
    return _object(holder, None)


def _object(holder: type, place: Place | None) -> Schema:
    """Return the schema of an object with the settings of the class `holder`.

    It has the settings that a config file may hold at `place`, or all settings if `place` is None.
    """
    settings = [each for each in settings_of(holder) if place in (None, *each.places)]
    schema: Schema = {"type": "object", "additionalProperties": False}
    if required := [each.name for each in settings if each.default is REQUIRED]:
        schema |= {"required": required, "description": f"Give `{'` and `'.join(required)}`."}
    return schema | {"properties": {each.name: _schema_of(each, place) for each in settings}}


def _schema_of(setting: Setting, place: Place | None) -> Schema:
    """Return the JSON schema of one setting's value.

    Its `description` is the help and what to give, since an error about the setting ends with that.
    Nested settings are limited to those that a config file may hold at `place`, unless that is
    None.
    """
    is_list = setting.kind is tuple
    item = typing.get_args(setting.annotation)[0] if is_list else setting.annotation
    is_nested = dataclasses.is_dataclass(item)
    plain: Any = dict if is_nested else item
    if setting.choices:
        plain = Literal[tuple(setting.choices)]
    bounds: dict[str, Any] = {"min_length": setting.least, "max_length": setting.most}
    if setting.kind in (int, float):
        bounds = {"ge": setting.least, "le": setting.most, "gt": setting.above}
    checks = Field(pattern=re.compile(setting.pattern) if setting.pattern else None, **bounds)
    annotated: Any = Annotated[list[plain] if is_list else plain, checks]
    schema: Schema = TypeAdapter(annotated).json_schema()
    if is_nested and item is not Config:
        (schema["items"] if is_list else schema).update(_object(item, place))
    for inner in (schema.get("items"), schema.get("additionalProperties")):
        if isinstance(inner, dict):
            inner.setdefault("description", _remedy(inner))
    return schema | {"description": f"{setting.help} {_remedy(schema)}"}


def _remedy(schema: Schema) -> str:
    """Say what values a schema takes, as in "Give a whole number from 1 to 20."."""
    if "enum" in schema:
        return f"Give one of: {', '.join(schema['enum'])}."
    what = _WHAT_TO_GIVE[schema["type"]]
    if "maximum" in schema:
        return f"Give {what} from {schema['minimum']} to {schema['maximum']}."
    if "minimum" in schema:
        return f"Give {what}, {schema['minimum']} or more."
    if "exclusiveMinimum" in schema:
        return f"Give {what} above {schema['exclusiveMinimum']}."
    return f"Give {what}."


if __name__ == "__main__":
    print(json.dumps(file_schema(), indent=2))
