"""The five commonest mistakes of a port, and layers that are compared through `hidden_states`."""

import pytest
import torch
import transformers

from mm_conformance import Target
from mm_conformance.protocol.reference import Mistake
from mm_conformance.reference.mistakes import constants_of, mistaken
from testbed import miniatures
from testbed.components import SMOLLM2
from tests.families.cases import reasons

pytestmark = pytest.mark.real

CASES = {"text": {"prompt": "Why is the sky blue? Explain it in detail.", "max_tokens": 16}}


@pytest.fixture(scope="module")
def diagnose(tmp_path_factory):
    model = miniatures.smollm2_cut(tmp_path_factory.mktemp("smollm2"))

    def diagnose(judge, engine, options, dtype="bfloat16"):
        target = Target(
            "port", f"tests.diagnose.black_boxes:{engine}", dtype=dtype, options=options
        )
        results = judge(model, CASES, target, diagnosis_seconds=3600)
        assert results.verdict == "fail", reasons(results)
        return results.findings[0]

    return diagnose


@pytest.mark.parametrize(
    ("planting", "argument", "dtype", "cause", "words"),
    [
        ("rope_base", [10000], "bfloat16", "rope-base", "(10000 in place of 100000)"),
        ("rope_base", [75000], "float32", "rope-base", "(75000 in place of 100000)"),
        ("rope_interleaved", [], "bfloat16", "rope-layout", "as in GPT-J"),
        ("norm_epsilon", [1e-6], "float32", "norm-epsilon", "(1e-06 in place of 1e-05)"),
        ("attention_scale", [0.8], "float32", "attention-scale", "(0.1 in place of 0.125)"),
        ("gelu", [], "bfloat16", "activation", "(gelu"),
    ],
)
def test_each_is_named_on_a_black_box(diagnose, judge, planting, argument, dtype, cause, words):
    finding = diagnose(judge, "BlackBox", {"plant": {f"language.{planting}": argument}}, dtype)
    case = finding.example
    assert (case.stage, case.cause, case.further) == ("language-model", cause, None)
    assert words in finding.text


@pytest.mark.slow
def test_an_epsilon_is_named_although_only_the_first_layer_shows_it(judge):
    options = {"plant": {"language.norm_epsilon": [1e-6]}}
    target = Target(
        "port", "benchmarks.verdict.engine:PlantedEngine", "cpu", "float32", options=options
    )
    (case,) = judge(SMOLLM2, CASES, target, diagnosis_seconds=3600).cases
    assert (case.cause, case.module) == ("norm-epsilon", "model.layers.0")


def test_a_layout_that_is_changed_only_half_way(diagnose, judge):
    finding = diagnose(judge, "RotatingNeighbours", {})
    assert "in the rotation but not in the frequencies" in finding.text


@pytest.mark.parametrize(
    "plant",
    [
        {"language.positions_scaled": [2]},
        {"language.rope_base": [10000], "language.gelu": []},
        {"modules.scaled": ["model.layers.1.self_attn.q_proj", 0.5]},
    ],
)
def test_a_mistake_that_only_resembles_one_gets_no_cause_and_no_useless_advice(
    diagnose, judge, plant
):
    case = diagnose(judge, "BlackBox", {"plant": plant}).example
    assert (case.stage, case.cause, case.further) == ("language-model", None, None)
    assert any("`hidden_states`" in step for step in case.inquiry.tried)


_WRONG_LAYER = {"modules.scaled": ["model.layers.1.mlp", 0.5]}


@pytest.mark.parametrize(
    ("way", "plant", "module", "words"),
    [
        ("right", _WRONG_LAYER, "model.layers.1", "is the first module that computes wrongly"),
        ("right", {"decode.position_stuck": []}, None, "after the last layer or in decoding"),
        ("normed", {"decode.position_stuck": []}, None, "holds it in another form"),
        ("batched", _WRONG_LAYER, None, "gave an array of the shape (1,"),
    ],
)
def test_hidden_states(diagnose, judge, way, plant, module, words):
    case = diagnose(judge, "WithHiddenStates", {"way": way, "plant": plant}).example
    assert case.module == module
    assert words in " ".join(case.inquiry.tried)


_SMALL = {
    **{"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0},
    "initializer_range": 0.2,
}
_MISTAKES = (
    Mistake("rope-base", 300.0),
    Mistake("norm-epsilon", 0.1),
    Mistake("attention-scale", 1.0),
    Mistake("activation", way="relu"),
)


@pytest.mark.parametrize(
    "family", ["qwen2", "qwen3", "mistral", "gemma3_text", "phi3", "glm", "granite"]
)
def test_the_reference_makes_each_mistake_in_other_families_and_undoes_it(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SMALL)
    model, ids = (
        transformers.AutoModelForCausalLM.from_config(config).eval(),
        torch.arange(1, 25)[None],
    )
    plain = model(ids).logits
    assert set(constants_of(model)) == {"rope-base", "norm-epsilon", "attention-scale"}
    layout = Mistake("rope-layout", way="halves" if family == "glm" else "pairs")
    for mistake in (*_MISTAKES, layout):
        mistake = (
            Mistake("attention-scale", 0.3)
            if family == "granite" and mistake.value == 1
            else mistake
        )
        with mistaken(model, mistake):
            assert not torch.allclose(model(ids).logits, plain, atol=1e-3), mistake
        assert torch.equal(model(ids).logits, plain)
