"""Each recipe's cases and config, on real vLLM and a miniature of its architecture."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest

from testbed import miniatures
from testbed.components import ROOT, interpreter, vllm_flags
from tests.real.running import answers, assert_conforms, only, run

pytestmark = pytest.mark.real
slow = partial(pytest.param, marks=pytest.mark.slow)

RECIPES = ROOT / "cases/recipes"


@dataclass(frozen=True)
class Trial:
    recipe: str
    build: Callable
    cases: int
    faulty_weight: str


TRIALS = {
    "qwen2-vl": Trial("qwen2-vl", miniatures.qwen2_vl, 12, "merger.mlp.2"),
    "llava-next": Trial("granite-vision", miniatures.llava_next, 1, "projector.linear_2"),
    "internvl": Trial("internvl-llava", miniatures.internvl, 2, "projector.linear_2"),
    "llava": Trial("internvl-llava", miniatures.llava, 2, "projector.linear_2"),
    "qwen2-audio": Trial(
        "ultravox", partial(miniatures.qwen2_audio, audio_token="<|audio|>"), 1, "projector"
    ),
}


def run_recipe(folder, name, *flags, faulty=False):
    trial = TRIALS[name]
    model = trial.build(folder / "model")
    if faulty:
        copy = miniatures.with_fault(model, folder / "faulty", scale={trial.faulty_weight: 1.2})
        flags = (*flags, f"--target-model={copy}")
    config = RECIPES / trial.recipe / "mm-conformance.json"
    return run(folder / "out", f"--config={config}", f"--model={model}", *flags)


def on_vllm():
    return [*vllm_flags(), "--device=cpu"]


@pytest.mark.parametrize("name", [n if n == "llava" else slow(n) for n in TRIALS])
def test_the_recipe_passes(tmp_path, name):
    outcome = run_recipe(tmp_path, name, *on_vllm())
    assert_conforms(outcome, TRIALS[name].cases, engine="vllm")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TRIALS if name != "qwen2-vl"])
def test_a_fault_in_the_projector_fails_every_case(tmp_path, name):
    outcome = run_recipe(tmp_path, name, *on_vllm(), faulty=True)
    assert (outcome.code, set(outcome.statuses.values())) == (1, {"fail"}), outcome.output


@pytest.mark.slow
def test_a_fault_in_the_encoder_fails_pixels_and_spares_embeddings(tmp_path):
    flags = [*on_vllm(), *only("raw/*", "embeddings/*-single")]
    outcome = run_recipe(tmp_path, "qwen2-vl", *flags, faulty=True)
    assert outcome.code == 1, outcome.output
    found = {(case.partition("/")[0], status) for case, status in outcome.statuses.items()}
    assert found == {("raw", "fail"), ("embeddings", "pass")}, outcome.output


@pytest.mark.slow
@pytest.mark.parametrize(("faulty", "code", "status"), [(False, 0, "pass"), (True, 1, "fail")])
def test_embeddings_against_the_same_engine_on_pixels(tmp_path, faulty, code, status):
    flags = [*on_vllm(), "--reference=self", *only("embeddings/*-mixed")]
    outcome = run_recipe(tmp_path, "qwen2-vl", *flags, faulty=faulty)
    assert (outcome.code, list(outcome.statuses.values())) == (code, [status] * 3), outcome.output


@pytest.mark.slow
def test_the_transformers_engine_takes_embeddings_too(tmp_path):
    cases = only("embeddings/two-images-mixed", "embeddings/video-mixed", "raw/video-mixed")
    assert_conforms(run_recipe(tmp_path, "qwen2-vl", "--engine=transformers", *cases), 3)


@pytest.fixture
def int4_case(tmp_path):
    """The recipe's case, with a file in place of its URL, and the miniature."""
    case = json.loads((RECIPES / "qwen2-vl-int4/image-by-url.json").read_text())
    case["asset"] = str(ROOT / "cases/assets/large-landscape.jpg")
    (tmp_path / "case.json").write_text(json.dumps(case))
    model = miniatures.qwen2_vl(tmp_path / "model")
    return [tmp_path / "case.json", f"--model={model}", f"--allow-path={ROOT / 'cases'}"]


@pytest.mark.slow
def test_the_int4_recipe_passes_on_torchao(tmp_path, int4_case):
    flags = [f"--config={RECIPES / 'qwen2-vl-int4/mm-conformance.json'}", "--engine=torchao"]
    flags += [f"--engine-python={interpreter('torchao')}"]
    assert_conforms(run(tmp_path / "out", *int4_case, *flags), 1, engine="torchao")


@pytest.mark.slow
def test_pixel_limits_reach_vllm_and_the_reference(tmp_path, int4_case):
    outcome = run(tmp_path / "out", *int4_case, *on_vllm())
    assert_conforms(outcome, 1)
    # The miniature's own limit is 256 tokens, and the case's is 1,280.
    assert 1100 < len(answers(outcome, "case")[0].prompt_ids) < 1330
