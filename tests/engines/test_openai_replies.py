"""What the `openai` engine makes of servers that say little, lie or break."""

import contextlib
import http.server
import sys
import threading

import numpy as np
import pytest

from mm_conformance.engines import Message, Query, Refusal, SetupError
from mm_conformance.engines.openai import bodies, replies, server
from mm_conformance.engines.openai.client import Call, Client, ServerError
from mm_conformance.engines.ports import LOOPBACK, free_port
from tests.families.cases import query_of

KEY = "abc"


class Letters:
    """Two of its tokens read alike, as the halves of a character do."""

    pieces = ("a", "b", "c", " ", "ab", "?", "?")

    def __len__(self):
        return len(self.pieces)

    def encode(self, text, **_):
        return [self.pieces.index(letter) for letter in text]

    def batch_decode(self, rows, **_):
        return list(map(self.decode, rows))

    def decode(self, row, **_):
        return "".join(self.pieces[token] for token in row)


def _step(*texts):
    top = [{"token": text, "logprob": -1.0 - n} for n, text in enumerate(texts)]
    return {"token": texts[0], "top_logprobs": top}


def _answer(text, steps, count, stop="length"):
    choice = {"message": {"content": text}, "logprobs": {"content": steps}, "finish_reason": stop}
    event = {"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": count}}
    replies.collect([event], reply := replies.Reply(), lambda: None)
    return replies.chat_answer(reply, replies.TokenLookup(Letters()), 10)


def test_tokens_are_found_by_their_text_down_to_the_first_in_doubt():
    answer = _answer("abc", [_step("ab", "a", "?", "b"), _step("c", "b", "a", " ")], 2)
    assert answer.tokens == (4, 2)
    assert answer.top_ids.tolist() == [[4, 0], [2, 1]]
    assert (answer.prompt_ids, answer.prompt_length, answer.first_token_seconds) == (None, 9, None)


@pytest.mark.parametrize(("count", "stop"), [(2, "length"), (3, "stop")])
def test_bare_text_gives_tokens_only(count, stop):
    answer = _answer("ab", [], count, stop)
    assert (answer.tokens, answer.top_k) == ((0, 1), 0)


def test_logprobs_with_a_step_missing_are_dropped():
    answer = _answer("abc", [_step("a", "b"), _step("c", "b")], 3)
    assert (answer.tokens, answer.top_k) == ((0, 1, 2), 0)


def test_text_that_splits_into_other_tokens_is_not_scored():
    with pytest.raises(Refusal, match="has 2 tokens where it counts 1"):
        _answer("ab", [], 1)


@pytest.mark.parametrize("own", [{"template": "{prompt}"}, {"placeholder": "Picture: <image>"}])
def test_a_prompt_that_a_server_would_write_otherwise_is_refused(own):
    with pytest.raises(Refusal, match="a chat endpoint"):
        bodies.chat_body(query_of("image", **own), None, 5)


def test_a_null_logprob_stays_visible():
    step = {"id": 1, "top_logprobs": [{"id": 1, "logprob": None}]}
    assert np.isnan(_answer("b", [step], 1).top_logprobs).all()


@pytest.mark.parametrize(
    ("limit", "tokens", "stop"), [(2, (3, 0), "length"), (9, (3, 0, 1), "stop")]
)
def test_a_transcript_is_cut_at_the_limit(limit, tokens, stop):
    query = Query((Message("user", (0,)),), max_tokens=limit)
    answer = replies.transcription_answer("ab\n", query, replies.TokenLookup(Letters()))
    assert (answer.tokens, answer.stop) == (tokens, stop)


@contextlib.contextmanager
def _answering(status, body=b"", **headers):
    """Gives a client of this server, and the paths that were asked for."""
    paths = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    with http.server.HTTPServer((LOOPBACK, 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        try:
            yield Client(f"http://{LOOPBACK}:{listener.server_port}/v1", KEY), paths
        finally:
            listener.shutdown()


@pytest.mark.parametrize(
    ("status", "body", "headers", "kind"),
    [
        (400, b"abc is too long", {}, Refusal),
        (500, b"abc broke it", {}, ServerError),
        (200, b"<html>abc", {}, ServerError),
        (200, b'data: {"error": "abc"}\n', {"Content_Type": "text/event-stream"}, ServerError),
    ],
)
def test_an_error_is_quoted_without_the_key(status, body, headers, kind):
    with _answering(status, body, **headers) as (client, _), pytest.raises(kind) as caught:
        list(client.post("chat/completions", b"{}", "application/json", Call()))
    assert "***" in str(caught.value)
    assert KEY not in str(caught.value)


def test_a_redirect_is_not_followed():
    with _answering(302, Location="/elsewhere") as (client, paths), pytest.raises(ServerError):
        client.models()
    assert paths == ["/v1/models"]


def test_a_server_that_is_already_there_is_not_taken_for_the_new_one():
    with _answering(200, b"{}") as (client, _), pytest.raises(SetupError, match="already answers"):
        server.start([sys.executable, "-c", ""], 0, client)


@pytest.mark.parametrize(
    ("command", "kind", "message"),
    [
        ([sys.executable, "-c", "exit(7)"], RuntimeError, "exited with code 7"),
        ("no-such-server --port {port}", SetupError, "does not start"),
    ],
)
def test_a_server_that_does_not_come_up(command, kind, message):
    port = free_port()
    with pytest.raises(kind, match=message):
        server.start(command, port, Client(f"http://{LOOPBACK}:{port}/v1"))


@pytest.mark.parametrize("url", ["localhost:8000", "file:///v1", "http://user:word@localhost/v1"])
def test_a_bad_address(url):
    with pytest.raises(SetupError, match="base_url"):
        Client(url)


@pytest.mark.parametrize(("logprob", "listed"), [(-1.0, 1), (-1.5, 0)])
def test_a_chosen_token_that_ties_with_the_only_listed_one_takes_its_place(logprob, listed):
    answer = _answer("b", [_step("a") | {"token": "b", "logprob": logprob}], 1)
    assert (answer.tokens, answer.top_ids.tolist()) == ((1,), [[listed]])


def test_a_dropped_streams_steps_count_only_if_they_spell_its_text():
    lookup, steps = replies.TokenLookup(Letters()), [{"id": 0}, {"id": 2}]
    assert lookup.spells(steps, "ac")
    assert not lookup.spells(steps, "abc")


def test_a_raw_prompts_logprobs_are_read_from_their_three_lists():
    tops = [{"token_id:2": -0.5, "token_id:0": -1.5}]
    logprobs = {"tokens": ["token_id:2"], "token_logprobs": [-0.5], "top_logprobs": tops}
    choice = {"text": "c", "logprobs": logprobs, "finish_reason": "length"}
    replies.collect([{"choices": [choice]}], reply := replies.Reply(), lambda: None)
    answer = replies.chat_answer(reply, replies.TokenLookup(Letters()), 10)
    assert (answer.tokens, answer.top_ids.tolist(), answer.text) == ((2,), [[2, 0]], "c")
