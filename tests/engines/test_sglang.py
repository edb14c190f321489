"""The `openai` engine on a server that speaks through SGLang's own protocol classes."""

import http.server
import importlib.util
import json
import sys
import threading
from unittest.mock import MagicMock

import pytest

from mm_conformance.engines import Setup
from mm_conformance.engines.openai.target import OpenAiEngine
from mm_conformance.engines.ports import LOOPBACK
from testbed.components import sources_of
from tests.families.cases import query_of

pytestmark = pytest.mark.real
# Halves of characters, which read alike.
TOP = [[(-0.5 - n, 100 * step + n, "\ufffd") for n in range(10)] for step in (1, 2)]


@pytest.fixture
def protocol(monkeypatch):
    """That one file: importing the package would need a GPU's libraries."""

    file = sources_of("sglang==1.0.1") / "sglang/srt/entrypoints/openai/protocol.py"
    for name in ("sglang.srt.sampling.sampling_params", "sglang.srt.multimodal.cache"):
        monkeypatch.setitem(sys.modules, name, MagicMock())
    spec = importlib.util.spec_from_file_location("sglang_protocol", file)
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def completion(protocol, request):
    """As its `serving_chat.py` puts one together."""

    def spelt(entry):
        return {"token": entry[2], "bytes": list(entry[2].encode()), "logprob": entry[0]}

    steps = [{**spelt(top[0]), "top_logprobs": list(map(spelt, top))} for top in TOP]
    meta = {"output_token_logprobs": [top[0] for top in TOP], "output_top_logprobs": TOP}
    choice = protocol.ChatCompletionResponseChoice(
        index=0,
        message=protocol.ChatMessage(role="assistant", content="é"),
        logprobs=protocol.ChoiceLogprobs(content=steps),
        finish_reason="length",
        prompt_token_ids=[7, 8, 9] if request.return_token_ids else None,
        response_token_ids=[100, 200] if request.return_token_ids else None,
        meta_info=meta if request.return_meta_info else None,
    )
    usage = protocol.UsageInfo(prompt_tokens=3, completion_tokens=2)
    return protocol.ChatCompletionResponse(id="1", model="m", choices=[choice], usage=usage)


def test_its_ids_and_logprobs_are_read_in_full(protocol, llava):
    class Handler(http.server.BaseHTTPRequestHandler):
        def reply(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            listing = protocol.ModelList(data=[protocol.ModelCard(id="m")])
            self.reply(200, listing.model_dump_json())

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request = protocol.ChatCompletionRequest(**body)
            if request.stream and (request.return_token_ids or request.return_meta_info):
                self.reply(400, "not supported with streaming")
            else:
                self.reply(200, completion(protocol, request).model_dump_json())

    with http.server.HTTPServer((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = {"base_url": f"http://{LOOPBACK}:{server.server_port}/v1"}
        try:
            (answer,) = OpenAiEngine(Setup(str(llava), options=options)).generate(
                [query_of("image")]
            )
        finally:
            server.shutdown()
    assert (answer.prompt_ids, answer.tokens) == ((7, 8, 9), (100, 200))
    assert answer.top_ids.tolist() == [[entry[1] for entry in top] for top in TOP]
    assert answer.top_logprobs.tolist() == [[entry[0] for entry in top] for top in TOP]
