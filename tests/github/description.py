"""GitHub's OpenAPI description and example events, as .ci/install-programs fetches them."""

import copy
import functools
import json
import re

from jsonschema import Draft4Validator

from testbed.components import ROOT, missing


@functools.cache
def _load(name):
    path = ROOT / ".venvs" / "tools" / "share" / "github" / name
    if not path.exists():
        missing(f"no {name}: run .ci/install-programs")
    return json.loads(path.read_bytes(), object_hook=_allow_null)


def _allow_null(node):
    """OpenAPI 3.0's `nullable`, in JSON Schema's words."""
    if node.get("nullable") is True:
        del node["nullable"]
        return {"anyOf": [{"type": "null"}, node]}
    return node


def example_event(name):
    events = next(entry for entry in _load("events.json") if entry["name"] == name)
    return copy.deepcopy(events["examples"][0])


def resolve(node):
    while "$ref" in node:
        steps = node["$ref"].split("/")[1:]
        node = functools.reduce(dict.__getitem__, steps, _load("openapi.json"))
    return node


def find_operation(method, path):
    """The operation for a request, and its path parameters. Literal segments win."""
    for template, operations in _routes():
        if method.lower() in operations and (match := template.fullmatch(path)):
            return operations[method.lower()], match.groups()
    raise AssertionError(f"GitHub has no {method} {path}")


@functools.cache
def _routes():
    paths = sorted(_load("openapi.json")["paths"].items(), key=lambda item: item[0].count("{"))
    return [(re.compile(re.sub(r"\{[^}]+\}", "([^/]+)", path)), each) for path, each in paths]


def validate(instance, schema):
    Draft4Validator(
        {"allOf": [schema], "components": _load("openapi.json")["components"]}
    ).validate(instance)


def validate_request(operation, query, body):
    parameters = {p["name"]: p for p in map(resolve, operation.get("parameters", []))}
    for name, value in query.items():
        assert parameters.get(name, {}).get("in") == "query", f"unknown parameter {name}"
        schema = parameters[name]["schema"]
        validate(int(value) if schema.get("type") == "integer" else value, schema)
    if "requestBody" in operation:
        schema = operation["requestBody"]["content"]["application/json"]["schema"]
        validate(body, schema)
        assert set(body) <= set(schema["properties"]), "unknown field"
    else:
        assert body is None


def reply_schema(operation, status):
    if status >= 400:
        return {"$ref": "#/components/schemas/basic-error"}
    content = resolve(operation["responses"][str(status)]).get("content")
    return content and content["application/json"]["schema"]


def filled(schema, given=None):
    """`given`, with a plain value for every required field that it lacks."""
    schema = resolve(schema)
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return filled(choices[0 if given is None else -1], given)
    if schema.get("type") == "array":
        return [filled(schema["items"], item) for item in given or []]
    if "properties" in schema:
        given, fields = given or {}, schema["properties"]
        names = [name for name in fields if name in given or name in schema.get("required", [])]
        return {name: filled(fields[name], given.get(name)) for name in names}
    if given is not None:
        return given
    plain = {"string": "", "integer": 1, "number": 1, "boolean": False, "object": {}}
    return schema["enum"][0] if "enum" in schema else plain.get(schema.get("type"))
