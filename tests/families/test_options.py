"""What a case can say to a model's processor and template."""

import pytest

from mm_conformance.engines import Prompter, Setup
from mm_conformance.protocol.reference import UnfitError
from mm_conformance.settings.target import Target
from testbed import miniatures
from testbed.components import VLLM_IN_ONE_PROCESS, VLLM_VARIABLES, WHISPER, interpreter
from tests.families.cases import asset, query_of, reasons, statuses
from tests.families.test_families import TAKES

pytestmark = pytest.mark.real

_SPEECH = {"asset": asset("weather-16k.wav"), "max_tokens": 8}
_LANGUAGES = {
    "plain": _SPEECH,
    "french": _SPEECH | {"processor_options": {"language": "French"}},
    "translated": _SPEECH | {"processor_options": {"language": "de", "task": "translate"}},
}


@pytest.mark.parametrize(
    ("options", "middle"),
    [
        ({}, "<|en|><|transcribe|>"),
        ({"language": "French"}, "<|fr|><|transcribe|>"),
        ({"language": "de", "task": "translate"}, "<|de|><|translate|>"),
    ],
)
def test_whispers_prompt_has_the_language_and_the_task(options, middle):
    text = Prompter(Setup(WHISPER)).text(query_of("audio", processor_options=options))
    assert text == f"<|startoftranscript|>{middle}<|notimestamps|>"


def test_a_language_that_whisper_lacks_is_bad_input(judge):
    results = judge(
        WHISPER, _LANGUAGES | {"odd": _SPEECH | {"processor_options": {"language": "xx"}}}
    )
    assert statuses(results, "itself") == dict.fromkeys(_LANGUAGES, "pass") | {"odd": "error"}
    assert results.exit_code == 2
    assert "knows no language 'xx'" in str(reasons(results))


@pytest.mark.slow
def test_vllm_gets_whispers_language_and_task(judge):
    options = {"enforce_eager": True, "distributed_executor_backend": "uni"}
    env = VLLM_VARIABLES | VLLM_IN_ONE_PROCESS
    target = Target("vllm", "vllm", python=interpreter("vllm"), options=options, env=env)
    results = judge(WHISPER, _LANGUAGES, target)
    assert results.verdict == "pass", reasons(results)


def test_the_edges_of_a_size_are_areas_only_for_those_who_take_them_so(miniature, tmp_path):
    def tokens(prompter, area):
        options = {"size": {"shortest_edge": 4096, "longest_edge": area}}
        ids = prompter.encode([query_of("image", processor_options=options)])["input_ids"]
        return int((ids == prompter.placeholder_ids["image"]).sum())

    qwen = Prompter(Setup(str(miniature("qwen3_vl"))))
    assert tokens(qwen, 24 * 32 * 32) <= 24 < tokens(qwen, 4096 * 4096)
    with pytest.raises(UnfitError, match="takes longest_edge for a length"):
        tokens(Prompter(Setup(str(miniatures.llava(tmp_path)))), 4096 * 4096)


def test_a_placeholder_takes_the_place_of_the_templates_own_and_of_nothing_else(miniature):
    prompter = Prompter(Setup(str(miniature("qwen3_vl"))))
    before, _, rest = prompter.text(query_of("image")).partition("<|vision_start|>")
    after = rest.partition("<|vision_end|>")[2]
    assert prompter.text(query_of("image", placeholder="<pic>")) == f"{before}<pic>{after}"


@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma3"])
def test_a_target_takes_its_own_towers_embeddings(judge, miniature, name, tmp_path):
    model = miniature(name)
    blind = miniatures.with_fault(model, tmp_path / "blind", scale=dict.fromkeys(TAKES[name][1], 4))
    sends = ("embeddings", "own-embeddings")
    cases = {send: {"prompt": "What?", "asset": asset("chelsea.jpg", send=send)} for send in sends}
    results = judge(model, cases, Target("itself"), Target("blind", model=str(blind)))
    assert statuses(results, "itself") == dict.fromkeys(sends, "pass"), reasons(results)
    assert statuses(results, "blind") == {"embeddings": "pass", "own-embeddings": "fail"}
