"""One JSONL file with tools and a thinking switch, on every engine that takes it."""

import json

import pytest

from mm_conformance.engines import Message, Prompter, Query, Setup
from testbed import miniatures
from testbed.components import VLLM_IN_ONE_PROCESS, VLLM_VARIABLES, interpreter
from tests.engines.running import assert_passes, cases_of, ladder
from tests.engines.servers import KEY, VLLM_ENV, vllm_command

pytestmark = pytest.mark.real
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'tool' %}{{ m.tool_call_id }}: {% endif %}{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}"
    "{{ call.function.name }}({{ call.function.arguments | tojson }})"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": "sky", "description": "Look.", "parameters": CITY}}
]
CALL = {"id": "a1", "type": "function", "function": {"name": "sky", "arguments": '{"city":"Köln"}'}}
ASKED = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Weather?"}]
ANSWERED = [
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a1", "content": "Rain."},
]
ECHO = [{"role": role, "content": "🦜🪼 龘靐"} for role in ("user", "assistant") * 2 + ("user",)]
LINES = {
    "call": {"messages": ASKED, "tools": TOOLS, "temperature": 0.7},
    "result": {"messages": ASKED + ANSWERED, "tools": TOOLS},
    "thinks": {"messages": ASKED, "chat_template_kwargs": {"enable_thinking": True}},
    "does-not": {"messages": ASKED, "chat_template_kwargs": {"enable_thinking": False}},
    "echo": {"messages": ECHO},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Real SmolLM2, which can repeat a character, with a template that has tools."""
    folder = miniatures.smollm2_cut(tmp_path_factory.mktemp("tools"), 30)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def run(model, folder, targets):
    lines = (json.dumps({"custom_id": n, "body": b | {"max_tokens": 12}}) for n, b in LINES.items())
    (file := folder / "asked.jsonl").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    return ladder(folder / "run", model, targets, file, "--diagnosis-seconds=0")


def test_the_template_gets_them_all(model):
    turns = [Message(turn["role"], (turn["content"],)) for turn in ASKED]
    turns += [Message("assistant", ("",), {"tool_calls": [CALL]})]
    turns += [Message("tool", ("Rain.",), {"tool_call_id": "a1"})]
    query = Query(tuple(turns), tools=tuple(TOOLS), chat_template_kwargs={"enable_thinking": False})
    text = Prompter(Setup(str(model))).text(query)
    for part in (json.dumps(TOOLS), "system\nBe brief.", 'sky({"city": "Köln"})', "a1: Rain."):
        assert part in text
    assert text.endswith("<think></think>")


def test_it_passes_on_transformers_and_fails_where_a_port_goes_wrong(model, tmp_path):
    def planted(name):
        return {
            "engine": "benchmarks.verdict.engine:PlantedEngine",
            "options": {"plant": {name: []}},
        }

    targets = {"healthy": {}, "deaf": planted("costly.switches_ignored")}
    outcome = run(
        model, tmp_path, targets | {"garbled": planted("costly.each_token_decoded_alone")}
    )
    assert_passes(outcome, "healthy")
    for target, failing in (
        ("deaf", ("asked/does-not", "prompt")),
        ("garbled", ("asked/echo", "output")),
    ):
        cases = cases_of(outcome, target).values()
        assert [(c["id"], c["stage"]) for c in cases if c["status"] != "pass"] == [failing]


@pytest.mark.slow
def test_it_passes_on_vllm_and_its_server_streamed_or_not(model, tmp_path):
    command = vllm_command(model, "--dtype", "float32")
    server = {"engine": "openai", "env": VLLM_ENV | {"OPENAI_API_KEY": KEY}}
    targets = {
        "vllm": {
            "engine": "vllm",
            "python": interpreter("vllm"),
            "env": VLLM_VARIABLES | VLLM_IN_ONE_PROCESS,
        }
        | {"options": {"enforce_eager": True, "distributed_executor_backend": "uni"}},
        "streamed": server | {"options": {"command": command}},
        "whole": server | {"options": {"command": command, "extra_body": {"stream": False}}},
    }
    outcome = run(model, tmp_path, targets)
    assert_passes(outcome, *targets)
    recorded = map(json.loads, (outcome.out / "recording.jsonl").read_text().splitlines())
    echoes = [
        e["answers"][0]["text"] for e in recorded if e["entry"] == "answers" and "echo" in e["case"]
    ]
    assert len(echoes) == 3 and all("🦜" in text for text in echoes)
