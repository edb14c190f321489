"""A prompt is the one that a server would make of the same request."""

import pytest

from mm_conformance.engines import Message, Prompter, Query, Setup
from mm_conformance.engines.openai.bodies import chat_body
from testbed import miniatures

pytestmark = pytest.mark.real
STRING_IN_ONE_ROLE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}: "
    "{% if m.role == 'ROLE' %}{{ m.content | trim }}"
    "{% else %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}<|im_end|>"
    "{% endfor %}"
)
TURNS = tuple(
    Message(role, (text,))
    for role, text in (
        ("system", "Be brief."),
        ("user", "Three rivers?"),
        ("assistant", "The Nile"),
    )
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return miniatures.llama(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("role", ["system", "assistant"])
def test_a_role_that_takes_only_a_string_gets_one(tmp_path, role):
    model = miniatures.llama(tmp_path)
    (model / "chat_template.jinja").write_text(STRING_IN_ONE_ROLE.replace("ROLE", role))
    expected = "".join(f"<|im_start|>{turn.role}: {turn.parts[0]}<|im_end|>" for turn in TURNS)
    assert Prompter(Setup(str(model))).text(Query(TURNS)) == expected


@pytest.mark.parametrize(
    ("fields", "end"),
    [
        ({}, "The Nile<|im_end|>\n<|im_start|>assistant\n"),
        ({"add_generation_prompt": False}, "The Nile<|im_end|>\n"),
        ({"add_generation_prompt": False, "continue_final_message": True}, "The Nile"),
    ],
)
def test_the_request_says_how_its_prompt_ends(model, fields, end):
    prompter, query = Prompter(Setup(str(model))), Query(TURNS, **fields)
    assert prompter.text(query).endswith(end)
    assert fields.items() <= chat_body(query, prompter, 5).items()


def test_and_so_does_one_that_takes_only_a_string_beside_tools(tmp_path):
    model = miniatures.llama(tmp_path)
    template = STRING_IN_ONE_ROLE.replace("'ROLE'", "'system' and tools")
    (model / "chat_template.jinja").write_text(template)
    tools = ({"type": "function", "function": {"name": "f"}},)
    assert "system: Be brief.<" in Prompter(Setup(str(model))).text(Query(TURNS, tools=tools))
