"""The `openai` engine on stand-ins for two servers that need a GPU.

LMDeploy's replies are made by its own classes and functions. text-generation-inference is written
in Rust, so its stand-in follows `router/src/lib.rs` and `router/src/validation.rs`.
"""

import contextlib
import http.server
import importlib.util
import json
import sys
import threading
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
from transformers import AutoTokenizer

from mm_conformance.engines import Refusal, Sampling, Setup
from mm_conformance.engines.openai.target import OpenAiEngine
from mm_conformance.engines.ports import LOOPBACK
from testbed.components import sources_of
from tests.reference.test_plain_pass import query

pytestmark = pytest.mark.real
QUERY = replace(query("Hello."), max_tokens=2)
TOP = [{1000 * step + n: -0.5 - n for n in range(10)} for step in (1, 2)]


@contextlib.contextmanager
def engine_on(model, listing, events):
    """Gives the engine, on a server that streams `events(body)` for each request."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def reply(self, kind, text):
            self.send_response(200)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.reply("application/json", json.dumps(listing))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            lines = (f"data: {json.dumps(event)}\n\n" for event in events(body))
            self.reply("text/event-stream", "".join(lines))

    with http.server.HTTPServer((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        options = {"base_url": f"http://{LOOPBACK}:{server.server_port}/v1"}
        try:
            yield OpenAiEngine(Setup(str(model), options=options))
        finally:
            server.shutdown()


@pytest.fixture
def lmdeploy(monkeypatch, llama):
    """A function from each step's logprobs to the engine on a server that gives those."""
    monkeypatch.setitem(sys.modules, "shortuuid", MagicMock())

    def module(name):
        file = sources_of("lmdeploy==0.18.0") / f"{name.replace('.', '/')}.py"
        spec = importlib.util.spec_from_file_location(name, file)
        monkeypatch.setitem(sys.modules, name, made := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(made)
        return made

    protocol = module("lmdeploy.serve.openai.protocol")
    spell = module("lmdeploy.serve.openai.chat_completions.logprobs")
    tokenizer = AutoTokenizer.from_pretrained(llama)

    def events(steps, body):
        request = protocol.ChatCompletionRequest(**body)
        for number, top in enumerate(steps, 1):
            ids = [max(top, key=top.get)]
            choice = protocol.ChatCompletionResponseStreamChoice(
                index=0,
                delta=protocol.DeltaMessage(content=tokenizer.decode(ids)),
                logprobs=spell._create_chat_completion_logprobs(tokenizer, ids, [top]),
                output_ids=ids if request.return_token_ids else None,
                finish_reason="length" if number == len(steps) else None,
            )
            yield {"choices": [choice.model_dump(exclude_none=True)]}

    listing = protocol.ModelList(data=[protocol.ModelCard(id="m")]).model_dump(
        exclude={"data": {0: {"permission"}}}
    )
    return lambda steps: engine_on(llama, listing, lambda body: events(steps, body))


def test_lmdeploys_ids_and_logprobs_are_read_in_full(lmdeploy):
    with lmdeploy(TOP) as engine:
        (answer,) = engine.generate([QUERY])
    assert (answer.tokens, answer.stop) == ((1000, 2000), "length")
    assert answer.top_ids.tolist() == [list(top) for top in TOP]
    assert answer.top_logprobs.tolist() == [list(top.values()) for top in TOP]


def test_turbominds_logprob_after_the_cut_is_not_taken_for_the_models(lmdeploy):
    with lmdeploy([{1000: 0.0}, {2000: 0.0}]) as engine:
        (answer,) = engine.generate([QUERY])
        with pytest.raises(Refusal, match="after the temperature"):
            engine.generate([replace(QUERY, sampling=Sampling())])
    assert (answer.tokens, answer.top_k) == ((1000, 2000), 0)


def test_tgi_is_asked_for_no_penalty_and_no_more_logprobs_than_it_gives(llama):
    tokenizer, penalties = AutoTokenizer.from_pretrained(llama), []

    def events(body):
        penalties.append(body["presence_penalty"] + 2 if "presence_penalty" in body else 1)
        if body["top_logprobs"] > 5:
            yield {"error": "`top_n_tokens` must be >= 0 and <= 5", "error_type": "validation"}
        for top, stop in zip(TOP, (None, "length"), strict=True):
            listed = [{"token": tokenizer.decode(n), "logprob": top[n]} for n in top][:5]
            steps = [listed[0] | {"top_logprobs": listed}]
            delta = {"content": listed[0]["token"]}
            choice = {"delta": delta, "logprobs": {"content": steps}, "finish_reason": stop}
            yield {"choices": [choice]}

    with engine_on(llama, {"data": [{"id": "a/b", "owned_by": "a/b"}]}, events) as engine:
        (answer,) = engine.generate([QUERY])
        with pytest.raises(Refusal, match="has no `ignore_eos`"):
            engine.generate([replace(QUERY, ignore_eos=True)])
    assert penalties == [1]
    assert answer.top_ids.tolist() == [list(top)[:5] for top in TOP]
