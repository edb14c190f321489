"""Sends queries to an OpenAI-style server, which is either running already or started here."""

import json
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mm_conformance.engines.openai import bodies, replies, samplers, server
from mm_conformance.engines.openai.client import Call, Client, ServerError
from mm_conformance.engines.openai.dialects import DIALECTS, MOST_LOGPROBS, Dialect, kind_of
from mm_conformance.engines.openai.sampled_replies import sampled_answer
from mm_conformance.engines.openai.streams import Ask, Streams
from mm_conformance.engines.ports import LOOPBACK, free_port
from mm_conformance.families.options import language_and_task
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.engine import (
    UNKNOWN,
    Answer,
    EngineInfo,
    Refusal,
    Setup,
    SetupError,
    read_options,
)
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.serving import Update

# A transcription server does not say whether it reached the token limit. So it is allowed this many
# tokens more, and the adapter cuts the transcript.
_SPARE_TOKENS = 8


@dataclass(frozen=True)
class OpenAiOptions:
    """The `--engine-option`s of the `openai` engine."""

    base_url: str | None = None
    """The server's address, up to `/v1`. None means the local port that `command` is given."""
    command: str | list | None = None  # type: ignore[type-arg]
    """The command that starts the server, or None if the server is already running. `{port}` is
    replaced by a free port, both here and in `base_url`."""
    served_model: str | None = None
    """The server's name for the model. None takes the target's model, or the server's only
    model."""
    extra_body: dict[str, Any] = field(default_factory=dict)
    """Fields to add to each request's body, or to replace there. A null value removes the field."""
    sampler: Literal["vllm", "llamacpp", "sglang", "lmdeploy", "other"] | None = None
    """The kind of server whose sampling conventions apply. None takes the server's own word."""


class OpenAiEngine:
    def __init__(self, setup: Setup) -> None:
        self._options = options = read_options(setup, OpenAiOptions)
        if not options.base_url and "{port}" not in str(options.command):
            raise SetupError(
                "--engine-option: give the base_url of a server, or a command with {port} in it "
                "that starts one."
            )
        port = free_port()
        url = (options.base_url or f"http://{LOOPBACK}:{{port}}/v1").replace("{port}", str(port))
        self._client = Client(url, os.environ.get("OPENAI_API_KEY", "").strip())
        self._top_k, self._prompter = min(setup.top_k, MOST_LOGPROBS), Prompter(setup)
        self._token_lookup = replies.TokenLookup(self._prompter.tokenizer)
        self._server = options.command and server.start(options.command, port, self._client)
        self._model, owner = self._served_model(setup)
        self._kind = kind_of(self._model, owner)
        self._dialect = DIALECTS.get(self._kind, Dialect())
        self._streams, self._drafts = Streams(), Counter[str]()
        self._counting = threading.Lock()
        self._sampler = samplers.sampler_of(options.sampler or self._kind, self._client)
        self.info = EngineInfo(
            device=UNKNOWN,
            dtype=UNKNOWN,
            decodes=("image", "audio"),
            may_fix_rope=True,
            outlives_worker=not options.command,
            fixed=("base_url", "command", "served_model"),
            notes=(f"A server does not tell its dtype. It was held to {setup.dtype}.",),
            sampler=self._sampler.info,
            declares=("fp8-kv",) if self._has_fp8_cache() else (),
        )

    def generate(self, queries: Sequence[Query]) -> list[Answer]:
        def answer(query: Query) -> Answer:
            return self._prepared(query)(Call(), replies.Reply(), lambda: None)

        with ThreadPoolExecutor(len(queries)) as pool:
            return list(pool.map(answer, queries))

    def submit(self, name: str, query: Query) -> None:
        self._streams.start(name, self._prepared(query))

    def step(self) -> list[Update] | None:
        """Wait for news of any request. Raise `ServerError` if the server is gone."""
        updates = self._streams.updates()
        if any(isinstance(update.error, ServerError) for update in updates or ()):
            self._client.raise_if_gone()
        return updates

    def cancel(self, name: str) -> Answer | None:
        reply = self._streams.drop(name)
        # With no count of tokens to check by, only the text shows that the steps have missed none.
        if not reply.token_ids and not self._token_lookup.spells(reply.steps, reply.text):
            return None
        reply.usage = {}
        reply.steps = [replies.best_only(step, self._top_k) for step in reply.steps]
        answer = replies.chat_answer(reply, self._token_lookup, self._top_k)
        return replace(answer, final_text=reply.text) if reply.is_parsed else answer

    def totals(self) -> dict[str, float]:
        """Return the numbers of drafted and accepted tokens so far, if the server tells them."""
        if self._kind == "vllm" and self._sampler.info.speculates:
            return samplers.speculation_totals(self._client)
        return dict(self._drafts)

    def close(self) -> None:
        if self._server:
            server.stop(self._server)

    def _prepared(self, query: Query) -> Ask:
        """Return a function that sends the query and returns its answer.

        Raise `Refusal` if no endpoint can express the query.
        """
        dialect = self._dialect
        if query.sampling and dialect.why_no_sampling and not self._options.sampler:
            raise Refusal(dialect.why_no_sampling)
        if query.ignore_eos and dialect.why_no_ignore_eos:
            raise Refusal(dialect.why_no_ignore_eos)
        if self._prompter.transcribes:
            return lambda call, _reply, _on_token: self._transcribe(query, call)
        top_k = self._top_k if query.logprobs or not dialect.has_ids_without_logprobs else 0
        # A sampled token that is not among the best can take the place of the last of them.
        top_k = min(top_k + 1 if top_k and query.sampling else top_k, dialect.most_logprobs)
        if query.template is not None and not query.media:
            top_k = top_k if dialect.has_raw_logprobs else 0
            path, body = "completions", bodies.raw_body(query, self._prompter, top_k)
        else:
            path, body = "chat/completions", bodies.chat_body(query, self._prompter, top_k)
            body |= dialect.chat_fields
        salt = {"cache_salt": query.cache_salt} if dialect.takes_cache_salt else {}
        body = self._final_body(
            body | salt | (self._sampler.fields(query.sampling) if query.sampling else {})
        )
        if not body.get("stream"):
            body.pop("stream_options", None)
        if not query.tools:
            body.pop("tool_choice", None)
        content = json.dumps(body).encode()

        def ask(call: Call, reply: replies.Reply, on_token: Callable[[], None]) -> Answer:
            events = self._client.post(path, content, "application/json", call)
            replies.collect(events, reply, on_token)
            # A server's tool parser holds back text that could become a call.
            reply.is_parsed |= bool(query.tools) and body.get("tool_choice") != "none"
            self._count_drafts(reply.timings)
            if query.sampling:
                kept = min(self._top_k, MOST_LOGPROBS - 1)
                return sampled_answer(reply, query, self._prompter, self._token_lookup, kept)
            return replies.chat_answer(reply, self._token_lookup, self._top_k)

        return ask

    def _has_fp8_cache(self) -> bool:
        """Return whether the server is vLLM's, and its metrics tell of a KV cache in FP8."""
        pattern = r'(?m)^vllm:cache_config_info\{(.*,)?cache_dtype="fp8(?!_e5m2)'
        return self._kind == "vllm" and bool(re.search(pattern, self._client.page("metrics")))

    def _count_drafts(self, timings: dict[str, Any]) -> None:
        if "draft_n" in timings:
            with self._counting:
                accepted = timings.get("draft_n_accepted", 0)
                self._drafts.update(drafted_tokens=timings["draft_n"], accepted_tokens=accepted)

    def _transcribe(self, query: Query, call: Call) -> Answer:
        asked = language_and_task(query, self._prompter.tokenizer)
        fields = bodies.transcription_fields(query, query.max_tokens + _SPARE_TOKENS)
        fields["language"] = asked["language"]
        path = "audio/translations" if asked["task"] == "translate" else "audio/transcriptions"
        body, content_type = bodies.form(self._final_body(fields), query.media[0])
        (reply,) = self._client.post(path, body, content_type, call)
        return replies.transcription_answer(reply["text"], query, self._token_lookup)

    def _final_body(self, body: dict[str, Any]) -> dict[str, Any]:
        """Return the body with the model's name and `extra_body` added, and None values removed."""
        fields = {"model": self._model, **body, **self._options.extra_body}
        return {name: value for name, value in fields.items() if value is not None}

    def _served_model(self, setup: Setup) -> tuple[str, str]:
        """Return the server's name for the model under test, and that model's `owned_by` value.

        The name is the `served_model` option. Without that option it is the target's model, or else
        the only model that the server lists. Raise `SetupError` if the server does not answer, or
        has no such model. If the server has no list of models, the option is taken on trust, and
        `owned_by` is empty.
        """
        asked = self._options.served_model
        try:
            served = self._client.models()
        except ServerError as error:
            if error.status in (401, 403):
                raise SetupError(f"{error} Set OPENAI_API_KEY to the server's key.") from None
            if error.status == 404 and asked:
                return asked, ""
            raise SetupError(f"{error}. Check base_url, and that the server is running.") from None
        if (name := asked or setup.model) in served:
            return name, served[name]
        if len(served) == 1 and not asked:
            return served.popitem()
        raise SetupError(
            f"the server has no model {asked or setup.model}. Give the option served_model one "
            f"of: {', '.join(list(served)[:10])}."
        )
