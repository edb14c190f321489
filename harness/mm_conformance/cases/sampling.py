"""Reads the `sampling` of a request, and checks what its schema cannot."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from jsonschema import SchemaError
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from mm_conformance.cases.model import Request
from mm_conformance.inputs.user_schemas import validator_of
from mm_conformance.media.formats import MediaError
from mm_conformance.protocol.codec import from_data
from mm_conformance.protocol.sampling import GREEDY, Sampling


def sampling_in(given: dict[str, Any]) -> Sampling:
    """Return the parameters of a `sampling` object that the case schema has accepted.

    The values by which vLLM switches a parameter off, such as a `top_k` of -1, become its default.
    Raise `MediaError` for values that do not fit together, or for a broken JSON schema.
    """
    values = {name: value for name, value in given.items() if value is not None}
    if isinstance(stop := values.get("stop"), str):
        values["stop"] = [stop]
    for name in ("top_k", "seed"):
        if values.get(name) == -1:
            del values[name]
    values["response_format"] = _format_in(values.get("response_format", {}))
    biases = values.get("logit_bias", {}).items()
    values["logit_bias"] = {str(int(token)): bias for token, bias in biases if bias}
    sampling = from_data(Sampling, values)
    if sampling.n > 1 and sampling.is_greedy:
        raise MediaError("n: it must be 1 at a temperature of 0. Raise the temperature.")
    if sampling.response_format:
        _check_format(sampling.response_format)
    return sampling


def with_sampling(requests: Sequence[Request]) -> list[Request]:
    """Return a case's requests, with one request for each of the `n` answers that any asks for.

    If some of them have `sampling`, the others get a temperature of 0, so that the sampler is held
    to that too. Raise `MediaError` if a request has more `min_tokens` than `max_tokens`.
    """
    if not any(request.sampling for request in requests):
        return list(requests)
    expanded: list[Request] = []
    for request in requests:
        sampling = request.sampling or GREEDY
        if sampling.min_tokens > request.max_tokens:
            raise MediaError(
                f"min_tokens: it is over max_tokens. Give a whole number from 0 to "
                f"{request.max_tokens}, or raise max_tokens."
            )
        expanded += (
            replace(request, sampling=sampling, choice=choice or None)
            for choice in range(sampling.n)
        )
    return expanded


def _format_in(given: dict[str, Any]) -> dict[str, Any] | None:
    """Return a `response_format` in OpenAI's form and without nulls, or None for free text."""
    given = {name: value for name, value in given.items() if value is not None}
    if given.get("type", "text") == "text":
        return None
    # llama.cpp takes the schema beside the type.
    schema = given.pop("schema", None)
    return given if schema is None else {"type": "json_schema", "json_schema": {"schema": schema}}


def _check_format(response_format: dict[str, Any]) -> None:
    place = "response_format.json_schema"
    if response_format["type"] != "json_schema":
        if "json_schema" in response_format:
            raise MediaError(f'{place}: it is read only with "type": "json_schema". Give that.')
        return
    if "json_schema" not in response_format:
        raise MediaError(f"{place}: it is missing. Give an object with `name` and `schema`.")
    schema = response_format["json_schema"]["schema"]
    try:
        draft = validator_of(schema).META_SCHEMA
    except SchemaError as error:
        where = ".".join(map(str, (f"{place}.schema", *error.absolute_path)))
        raise MediaError(f"{where:.200}: this is not a valid JSON Schema. Correct it.") from None
    resource = specification_with(draft["$schema"]).create_resource(schema)
    resolver = Registry().resolver_with_root(resource)
    for reference in _references(schema):
        try:
            resolver.lookup(reference)
        except (Unresolvable, ValueError):
            raise MediaError(
                f"{place}.schema: a $ref leads nowhere, or outside the schema. Nothing is "
                "downloaded, so put what it stands for under $defs."
            ) from None


def _references(value: Any) -> Iterator[str]:
    """Yield the target of each `$ref` in a JSON schema."""
    if isinstance(value, dict):
        if isinstance(reference := value.get("$ref"), str):
            yield reference
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _references(item)
