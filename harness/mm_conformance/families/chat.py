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
_WORDS = "Hi there"
_PRINTED_LIST = re.compile(r"""\[\{["']type["']: ["']text["']""")


class Chat:
    def __init__(self, owners: Sequence[Any], bare_placeholder: Callable[[str], str]) -> None:
        """The first of `owners` that has a template is used. `bare_placeholder` gives what stands
        for a modality in the text that the processor takes."""
        self._owner = next((each for each in owners if getattr(each, "chat_template", None)), None)
        self._bare_placeholder = bare_placeholder
        self._takes_lists = functools.cache(self._try_a_list)
        self._needs_a_string = functools.cache(self._try_a_role)

    @property
    def has_template(self) -> bool:
        return self._owner is not None

    @functools.cached_property
    def source(self) -> str:
        """Of all of its templates."""
        template = getattr(self._owner, "chat_template", "")
        return "\n".join(template.values()) if isinstance(template, dict) else str(template)

    @functools.cached_property
    def dated_template(self) -> str:
        """The chat template if it reads the clock, or else nothing."""
        template = getattr(self._owner, "chat_template", "")
        source = template.get("default", "") if isinstance(template, dict) else str(template)
        return source if _CLOCK in source else ""

    def _has_role(self, role: str) -> bool:
        return bool(re.search(f"[\"']{role}[\"']", self.source))

    def text(self, query: Query) -> str:
        """With the query's own placeholder, if it has one, in place of the model's."""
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
        import jinja2  # A model without a template does not need it.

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
        """As in vLLM's server: without a `developer` role, those turns join one system turn."""
        has_developer = any(message.role == "developer" for message in query.messages)
        if not has_developer or self._has_role("developer"):
            return query
        orders = [m for m in query.messages if m.role in ("system", "developer")]
        parts = [part for message in orders for part in ("\n\n", *message.parts)][1:]
        if all(isinstance(part, str) for part in parts):
            parts = ["".join(map(str, parts))]
        others = (message for message in query.messages if message not in orders)
        return replace(query, messages=(Message("system", tuple(parts)), *others))

    def _render(self, query: Query) -> str:
        media = query.media
        as_lists = all(map(self._takes_lists, {"text", *(item.modality for item in media)}))

        def content(message: Message, as_strings: set[str]) -> Any:
            is_text = all(isinstance(part, str) for part in message.parts)
            if as_lists and not (is_text and message.role in as_strings):
                parts = message.parts
                return [
                    _words(p) if isinstance(p, str) else _slot(media[p].modality) for p in parts
                ]
            # As vLLM's server does, with a line for each piece of media.
            has_media = any(isinstance(part, int) for part in message.parts)
            return "\n"[:has_media].join(filter(None, self._pieces(message, media)))

        tools = {"tools": list(query.tools)} if query.tools else {}
        ending = {"add_generation_prompt": query.add_generation_prompt}
        ending |= {"continue_final_message": True} if query.continue_final_message else {}

        def rendered(as_strings: set[str]) -> str:
            turns = [
                {"role": m.role, "content": content(m, as_strings), **_details(m)}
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

    def _try_a_role(self, role: str) -> bool:
        """Whether a template that takes lists from the user takes only a string in this role."""
        if role in ("user", "tool"):
            # Templates that know tools print a result as it is.
            return role == "tool" and self._has_role("tool")

        def prints(content: Any) -> bool:
            user, own = {"role": "user", "content": [_words("Go")]}, {"role": role}
            turns = [user] * (role == "assistant") + [own | {"content": content}, user]
            try:
                return _has_the_words(self._apply(turns))
            except Exception:
                return False

        return not prints([_words(_WORDS)]) and prints(_WORDS)

    def _try_a_list(self, modality: str) -> bool:
        """One that takes only strings raises, prints the list, or leaves out a part of it."""

        def rendered(*parts: dict[str, str]) -> str:
            return self._apply([{"role": "user", "content": [*parts, _words(_WORDS)]}])

        try:
            plain = rendered()
            is_shown = modality == "text" or rendered(_slot(modality)) != plain
        except Exception:
            return False
        return is_shown and _has_the_words(plain)

    def _pieces(self, message: Message, media: Sequence[Media]) -> list[str]:
        bare = self._bare_placeholder
        return [p if isinstance(p, str) else bare(media[p].modality) for p in message.parts]

    def _fill(self, template: str, query: Query) -> str:
        values = {
            "{prompt}": "".join(p for m in query.messages for p in m.parts if isinstance(p, str)),
            "{media}": "".join(self._placeholder(item) for item in query.media)
            if "{media}" in template
            else "",
        }
        return re.sub(r"\{prompt\}|\{media\}", lambda match: values[match[0]], template)

    def _placeholder(self, item: Media) -> str:
        """What the chat template writes for media, with any markers around it."""
        if self.has_template and self._takes_lists(item.modality):
            text = self._render(Query((Message("user", (_MARK, 0, _MARK)),), (item,)))
            if text.count(_MARK) == 2 and (between := text.split(_MARK)[1].strip()):
                return between
        return self._bare_placeholder(item.modality)


def _details(message: Message) -> dict[str, Any]:
    """Templates take a call's arguments as an object, and reasoning under either name."""
    details = copy.deepcopy(message.details)
    for function in (call["function"] for call in details.get("tool_calls", ())):
        function["arguments"] = json.loads(function["arguments"])
    if "reasoning_content" in details:
        details["reasoning"] = details["reasoning_content"]
    return details


def _without_system_turn(messages: Sequence[Message]) -> tuple[Message, ...] | None:
    """With its words at the start of the next turn, as the makers of such models advise."""
    if len(messages) < 2 or (messages[0].role, messages[1].role) != ("system", "user"):
        return None
    return Message("user", (*messages[0].parts, "\n\n", *messages[1].parts)), *messages[2:]


def _with_clock(template: str, date: str) -> str:
    """The template with a clock of its own, since transformers passes no function into one."""
    moment = datetime.fromisoformat(date)
    directives = sorted(set(re.findall(r"%-?[A-Za-z]", template)))
    filled = "".join(f"|replace({d!r}, {moment.strftime(d)!r})" for d in directives)
    return f"{{% macro {_CLOCK}(format) %}}{{{{ format{filled} }}}}{{% endmacro %}}\n{template}"


def _has_the_words(prompt: str) -> bool:
    """Whether a trial's words were printed as text, and not as the list that held them."""
    return _WORDS in prompt and not re.search("type['\"]:", prompt)


def _words(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _slot(modality: str) -> dict[str, str]:
    # Qwen2-Audio's template looks for the key, and the others for the type.
    return {"type": modality, modality: ""}
