"""A repository as Mistral publishes them: with its own tokenizer, and a conversion of that."""

import json

import pytest
import transformers as t
from transformers.integrations.mistral import convert_tekken_tokenizer

from mm_conformance.engines import Setup
from mm_conformance.families.prompting import Prompter
from testbed import miniatures
from testbed.families.catalogue import tekken_file
from tests.families.cases import reasons, statuses
from tests.families.test_families import vllm

pytestmark = pytest.mark.real
TEMPLATE = "<s>{% for message in messages %}[INST]{{ message.content }}[/INST]{% endfor %}"
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+"
PROMPT = "Say 'The end'"


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    """The conversion takes 'T for a contraction, as the published ones do."""
    folder = tmp_path_factory.mktemp("mistral")
    own = tekken_file(folder / "own", WORDS, ["Th", "The"])
    wrong = tekken_file(folder / "wrong", f"(?i:'s|'t)|{WORDS}", ["Th", "The"])
    tokenizer = convert_tekken_tokenizer(str(wrong), chat_template=TEMPLATE)
    config = t.MistralConfig(**miniatures._language_model(tokenizer))
    model = miniatures.save(folder / "model", t.MistralForCausalLM(config), tokenizer)
    (model / own.name).write_bytes(own.read_bytes())
    saved = json.loads((model / "config.json").read_text()) | {"transformers_version": "4.52.0"}
    (model / "config.json").write_text(json.dumps(saved))
    return model


def test_it_is_prompted_with_the_ids_of_mistrals_own_tokenizer(mistral):
    own = t.MistralCommonBackend(mistral / "tekken.json")
    expected = own.apply_chat_template([{"role": "user", "content": PROMPT}])["input_ids"]
    assert Prompter(Setup(str(mistral))).token_ids(f"<s>[INST]{PROMPT}[/INST]") == expected


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["mistral", "hf"])
def test_it_passes_on_vllm_with_either_tokenizer(judge, mistral, mode):
    target = vllm("float32")
    target.options["tokenizer_mode"] = mode
    results = judge(mistral, {"text": {"prompt": PROMPT, "max_tokens": 4}}, target)
    assert statuses(results, "vllm") == {"text": "pass"}, reasons(results)
