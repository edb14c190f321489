"""Checks that an answer's text is the JSON that its `response_format` asks for."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

from jsonschema import Draft202012Validator, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from mm_conformance.judge.sampling.words import sampler_flaw
from mm_conformance.results.checks import Flaw

# Python reads no longer number than about this.
_MOST_DIGITS = 4000
# What can be left over where valid JSON is cut off within a word, a number or an escape.
_CUT_OFF = re.compile(
    r"\s*(t(ru?)?|f(a(ls?)?)?|n(ul?)?|-|[.eE][+-]?|\\?u[0-9a-fA-F]{0,4}(\\u?[0-9a-fA-F]{0,4})?)?"
)


def format_flaws(text: str, schema: dict[str, Any], *, is_whole: bool) -> Iterator[Flaw]:
    """Yield a flaw unless the text is JSON that is valid under the schema.

    If the answer was cut off, as `is_whole` denies, the text need only be the beginning of JSON.
    """
    try:
        value = json.loads(text, parse_constant=_refuse, parse_int=lambda d: int(d[:_MOST_DIGITS]))
    except json.JSONDecodeError as error:
        is_cut_off = error.msg.startswith("Unterminated") or _CUT_OFF.fullmatch(text, error.pos)
        if is_whole or not is_cut_off:
            words = f"its text is no JSON from character {error.pos} on, despite response_format"
            flaw = sampler_flaw("not-json", words)
            quoted = f"{words}: {text[error.pos :][:40]!r}"
            yield replace(flaw, text=quoted, without_quotes=words)
        return
    except (ValueError, RecursionError) as error:
        # A model can get caught in opening brackets, which a grammar allows.
        if is_whole or isinstance(error, ValueError):
            yield sampler_flaw("not-json", "its text is no JSON, despite response_format")
        return
    # The empty registry keeps a `$ref` from being downloaded.
    validator = validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    is_final = is_whole or isinstance(value, dict | list | str)
    if is_final and (broken := best_match(validator.iter_errors(value))):
        words = f"its JSON breaks the rule `{broken.validator}` of its response_format"
        quoted = f"{words}: at {broken.json_path:.100}, {broken.message:.200}"
        yield replace(sampler_flaw("schema-broken", quoted), without_quotes=words)


def _refuse(name: str) -> NoReturn:
    raise ValueError(name)
