"""Turns a request's messages into a prompt's text, with whatever chat template the model has."""

import copy
import functools
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from mm_conformance.protocol.engine import Refusal
from mm_conformance.protocol.query import Media, Message, Query

_CLOCK = "strftime_now"
_MARK = "\0"
_PROBE_WORDS = "Hi there"
_PRINTED_LIST = re.compile(r"""\[\{["']type["']: ["']text["']""")


class Chat:
    """Writes the prompt text for a query's messages, with the model's chat template if it has one.

    Some templates take a message's content as a list of parts, and others only as a string. This
    class finds out which by rendering small test conversations.
    """

    def __init__(self, owners: Sequence[Any], bare_placeholder: Callable[[str], str]) -> None:
        """Use the template of the first of `owners`, such as a processor, that has a template.

        `bare_placeholder` takes a modality, and returns the token that stands for such media in the
        processor's input text, such as `<image>`.
        """
        self._owner = next((each for each in owners if getattr(each, "chat_template", None)), None)
        self._bare_placeholder = bare_placeholder
        self._takes_lists = functools.cache(self._probe_takes_lists)
        self._needs_a_string = functools.cache(self._probe_needs_a_string)

    @property
    def has_template(self) -> bool:
        return self._owner is not None

    @functools.cached_property
    def source(self) -> str:
        """The chat template's Jinja source, or an empty string if the model has no template.

        If the model has several templates, their sources are joined.
        """
        template = getattr(self._owner, "chat_template", "")
        return "\n".join(template.values()) if isinstance(template, dict) else str(template)

    @functools.cached_property
    def dated_template(self) -> str:
        """The chat template's source if the template reads today's date, or else an empty
        string."""
        template = getattr(self._owner, "chat_template", "")
        source = template.get("default", "") if isinstance(template, dict) else str(template)
        return source if _CLOCK in source else ""

    def _has_role(self, role: str) -> bool:
        return bool(re.search(f"[\"']{role}[\"']", self.source))

    def text(self, query: Query) -> str:
        """Return the prompt text for the query.

        The query's own `template` is used if it has one, or else the model's chat template. With
        neither, the messages are joined by newlines. If the query sets `placeholder`, that text
        replaces the model's usual media placeholders.

        If the chat template rejects the messages, it is tried again with an opening system turn
        moved into the first user turn. Raise `Refusal` if that does not help.
        """
        text = self._text(query)
        if query.placeholder is not None:
            for usual in filter(None, {self._placeholder(item) for item in query.media}):
                text = text.replace(usual, query.placeholder)
        return text

    def _text(self, query: Query) -> str:
        if query.template is not None:
            return self._fill(query.template, query)
        if not self.has_template:
            return "\n".join("".join(self._pieces(m, query.media)) for m in query.messages)
        import jinja2  # Imported late, since a model without a template does not need jinja2.

        try:
            return self._render(query := self._with_known_roles(query))
        except jinja2.TemplateError as error:
            if (folded := _without_system_turn(query.messages)) is None:
                raise Refusal(
                    f"the model's chat template refuses these messages ({error}). "
                    "Change them, or give the case a `prompt_template`"
                ) from error
        return self._text(replace(query, messages=folded))

    def _with_known_roles(self, query: Query) -> Query:
        """Return the query with its `developer` and `system` turns merged into one first turn.

        The merged turn is a system turn, as in vLLM's server. The query is returned unchanged if it
        has no `developer` turn, or if the template knows that role.
        """
        has_developer = any(message.role == "developer" for message in query.messages)
        if not has_developer or self._has_role("developer"):
            return query
        instructions = [m for m in query.messages if m.role in ("system", "developer")]
        parts = [part for message in instructions for part in ("\n\n", *message.parts)][1:]
        if all(isinstance(part, str) for part in parts):
            parts = ["".join(map(str, parts))]
        others = (message for message in query.messages if message not in instructions)
        return replace(query, messages=(Message("system", tuple(parts)), *others))

    def _render(self, query: Query) -> str:
        """Apply the chat template, giving each message's content in the form that the template
        takes: a list of parts, or one string."""
        media = query.media
        as_lists = all(map(self._takes_lists, {"text", *(item.modality for item in media)}))

        def content(message: Message, as_strings: set[str]) -> Any:
            is_text = all(isinstance(part, str) for part in message.parts)
            if as_lists and not (is_text and message.role in as_strings):
                parts = message.parts
                return [
                    _text_part(p) if isinstance(p, str) else _media_part(media[p].modality)
                    for p in parts
                ]
            # Each piece of media gets a line of its own, as in vLLM's server.
            has_media = any(isinstance(part, int) for part in message.parts)
            separator = "\n" if has_media else ""
            return separator.join(filter(None, self._pieces(message, media)))

        tools = {"tools": list(query.tools)} if query.tools else {}
        ending = {"add_generation_prompt": query.add_generation_prompt}
        ending |= {"continue_final_message": True} if query.continue_final_message else {}

        def rendered(as_strings: set[str]) -> str:
            turns = [
                {"role": m.role, "content": content(m, as_strings), **_template_fields(m)}
                for m in query.messages
            ]
            return self._apply(turns, query.date, {**query.chat_template_kwargs, **tools, **ending})

        def printed_lists(as_strings: set[str]) -> float:
            try:
                return len(_PRINTED_LIST.findall(rendered(as_strings)))
            except Exception:  # As when a template adds a list to a string.
                return math.inf

        roles = sorted({message.role for message in query.messages})
        as_strings = set(filter(self._needs_a_string, roles))
        # A template may take only a string in one of its branches, such as that for tools.
        for role in roles if as_lists and (len(roles) > 1 or tools) else ():
            if (now := printed_lists(as_strings)) and printed_lists(as_strings | {role}) < now:
                as_strings.add(role)
        return rendered(as_strings)

    def _apply(
        self, turns: list[dict[str, Any]], date: str | None = None, more: Mapping[str, Any] = {}
    ) -> str:
        assert self._owner is not None
        is_dated = date and self.dated_template
        clock = {"chat_template": _with_clock(self.dated_template, str(date))} if is_dated else {}
        apply = self._owner.apply_chat_template
        return str(apply(turns, tokenize=False, **{"add_generation_prompt": True, **clock, **more}))

    def _probe_needs_a_string(self, role: str) -> bool:
        """Return whether the template needs this role's content as a string, even though it takes a
        list of parts from the user."""
        if role in ("user", "tool"):
            # A template that knows the tool role prints a tool's result as it is, even a list.
            return role == "tool" and self._has_role("tool")

        def prints(content: Any) -> bool:
            user, own = {"role": "user", "content": [_text_part("Go")]}, {"role": role}
            opening = [user] if role == "assistant" else []
            turns = [*opening, own | {"content": content}, user]
            try:
                return _shows_probe_words(self._apply(turns))
            except Exception:
                return False

        return not prints([_text_part(_PROBE_WORDS)]) and prints(_PROBE_WORDS)

    def _probe_takes_lists(self, modality: str) -> bool:
        """Return whether the template takes content as a list that has a part of this modality.

        A template that takes only strings raises an error, prints the list, or leaves out a part.
        """

        def rendered(*parts: dict[str, str]) -> str:
            return self._apply([{"role": "user", "content": [*parts, _text_part(_PROBE_WORDS)]}])

        try:
            plain = rendered()
            is_shown = modality == "text" or rendered(_media_part(modality)) != plain
        except Exception:
            return False
        return is_shown and _shows_probe_words(plain)

    def _pieces(self, message: Message, media: Sequence[Media]) -> list[str]:
        bare = self._bare_placeholder
        return [p if isinstance(p, str) else bare(media[p].modality) for p in message.parts]

    def _fill(self, template: str, query: Query) -> str:
        """Return a case's own prompt template with `{prompt}` and `{media}` filled in.

        `{prompt}` is the text of all messages, and `{media}` is a placeholder for each piece of
        media.
        """
        values = {
            "{prompt}": "".join(p for m in query.messages for p in m.parts if isinstance(p, str)),
            "{media}": "".join(self._placeholder(item) for item in query.media)
            if "{media}" in template
            else "",
        }
        return re.sub(r"\{prompt\}|\{media\}", lambda match: values[match[0]], template)

    def _placeholder(self, item: Media) -> str:
        """Return the text that the chat template writes for this piece of media, with any start and
        end markers. If that text cannot be found, return the processor's bare placeholder."""
        if self.has_template and self._takes_lists(item.modality):
            text = self._render(Query((Message("user", (_MARK, 0, _MARK)),), (item,)))
            if text.count(_MARK) == 2 and (between := text.split(_MARK)[1].strip()):
                return between
        return self._bare_placeholder(item.modality)


def _template_fields(message: Message) -> dict[str, Any]:
    """Return a message's extra fields, such as `tool_calls`, in the form that templates expect.

    A tool call's arguments are parsed from JSON. `reasoning_content` is also given as `reasoning`,
    since templates use either name.
    """
    details = copy.deepcopy(message.details)
    for function in (call["function"] for call in details.get("tool_calls", ())):
        function["arguments"] = json.loads(function["arguments"])
    if "reasoning_content" in details:
        details["reasoning"] = details["reasoning_content"]
    return details


def _without_system_turn(messages: Sequence[Message]) -> tuple[Message, ...] | None:
    """Return the messages with the system turn's text moved to the start of the first user turn.

    The makers of models that have no system role advise this. Return None if the messages do not
    begin with a system turn and a user turn.
    """
    if len(messages) < 2 or (messages[0].role, messages[1].role) != ("system", "user"):
        return None
    return Message("user", (*messages[0].parts, "\n\n", *messages[1].parts)), *messages[2:]


def _with_clock(template: str, date: str) -> str:
    """Return the chat template with a macro in front that makes `strftime_now` give `date`.

    A macro is needed because transformers cannot pass a function into a template.
    """
    moment = datetime.fromisoformat(date)
    directives = sorted(set(re.findall(r"%-?[A-Za-z]", template)))
    filled = "".join(f"|replace({d!r}, {moment.strftime(d)!r})" for d in directives)
    return f"{{% macro {_CLOCK}(format) %}}{{{{ format{filled} }}}}{{% endmacro %}}\n{template}"


def _shows_probe_words(prompt: str) -> bool:
    """Return whether a rendered test prompt shows `_PROBE_WORDS` as plain text, and not as the
    printed Python list that held them."""
    return _PROBE_WORDS in prompt and not re.search("type['\"]:", prompt)


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _media_part(modality: str) -> dict[str, str]:
    # Qwen2-Audio's template looks for a key named after the modality. Other templates read `type`.
    return {"type": modality, modality: ""}
