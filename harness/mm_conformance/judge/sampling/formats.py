"""Checks that an answer's text is the JSON that its `response_format` asks for."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

from jsonschema.exceptions import best_match

from mm_conformance.inputs.user_schemas import validator_of
from mm_conformance.judge.sampling.words import sampler_flaw
from mm_conformance.results.checks import Flaw, Problem

# Python reads no longer number than about this.
_MOST_DIGITS = 4000
# What can be left over where valid JSON is cut off within a word, a number or an escape.
_CUT_OFF = re.compile(
    r"\s*(t(ru?)?|f(a(ls?)?)?|n(ul?)?|-|[.eE][+-]?|\\?u[0-9a-fA-F]{0,4}(\\u?[0-9a-fA-F]{0,4})?)?"
)
_UNUSABLE = Problem(
    "error",
    "the schema of its response_format cannot be applied to its answer. Look for a $ref that leads "
    "in a circle or to no valid schema, and for patternProperties that Python cannot read.",
    bad_input=True,
)


def after_thinking(text: str, prompt_end: str, *, is_whole: bool) -> str:
    """Return the text without the reasoning that an engine may allow before its grammar begins.

    An engine that knows nothing of reasoning applies its grammar from the first token on. So a
    whole text that has no end of reasoning is returned as it is.
    """
    is_thinking = text.lstrip().startswith("<think>") or prompt_end.rstrip().endswith("<think>")
    _, end, rest = text.partition("</think>")
    return rest if is_thinking and (end or not is_whole) else text


def format_flaws(text: str, schema: dict[str, Any], *, is_whole: bool) -> Iterator[Flaw | Problem]:
    """Yield a flaw unless the text is JSON that is valid under the schema.

    If the answer was cut off, as `is_whole` denies, the text need only be the beginning of JSON.
    """
    try:
        value = json.loads(text, parse_constant=_refuse, parse_int=lambda d: int(d[:_MOST_DIGITS]))
    except json.JSONDecodeError as error:
        is_cut_off = error.msg.startswith("Unterminated") or _CUT_OFF.fullmatch(text, error.pos)
        if is_whole or not is_cut_off:
            words = (
                f"its text is not valid JSON from character {error.pos} on, despite response_format"
            )
            flaw = sampler_flaw("not-json", words)
            quoted = f"{words}: {text[error.pos :][:40]!r}"
            yield replace(flaw, text=quoted, without_quotes=words)
        return
    except (ValueError, RecursionError) as error:
        # A model can get caught in opening brackets, which a grammar allows.
        if is_whole or isinstance(error, ValueError):
            yield sampler_flaw("not-json", "its text is not valid JSON, despite response_format")
        return
    if not is_whole and not isinstance(value, dict | list | str):
        return  # A number may yet go on.
    try:
        broken = best_match(validator_of(schema).iter_errors(value))
    except Exception:
        # jsonschema raises any kind of error for what a `$ref` leads to, and may quote the answer.
        yield _UNUSABLE
        return
    if broken:
        words = f"its JSON breaks the rule `{broken.validator}` of its response_format"
        quoted = f"{words}: at {broken.json_path:.100}, {broken.message:.200}"
        yield replace(sampler_flaw("schema-broken", quoted), without_quotes=words)


def _refuse(name: str) -> NoReturn:
    raise ValueError(name)
