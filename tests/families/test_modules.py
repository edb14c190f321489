"""The first wrong module, on miniatures."""

import json
import math
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from safetensors import safe_open

from benchmarks.verdict.experts import MINIATURES
from mm_conformance import Policy
from mm_conformance.diagnose.hypotheses import HYPOTHESES
from mm_conformance.run.investigate import trials
from mm_conformance.settings.policy import KnownFailure
from mm_conformance.settings.target import Target
from testbed import miniatures
from testbed.components import ROOT
from testbed.families.catalogue import NAMED
from tests.families.cases import cases_for, reasons
from tests.families.test_families import TAKES, vllm

pytestmark = pytest.mark.real

LAYER, TOWER = "model.language_model.layers.1", "model.vision_tower"
IMAGE, TEXT = ({name: cases_for(name)[name]} for name in ("image", "text"))


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return miniatures.llava(tmp_path_factory.mktemp("llava"))


@pytest.fixture
def diagnose(judge):
    def diagnose(model, cases, target, **settings):
        results = judge(model, cases, target, **{"diagnosis_seconds": 3600} | settings)
        assert results.verdict == "fail", reasons(results)
        return results.findings[0].example

    return diagnose


def planted(dtype="bfloat16", **plantings):
    plant = {name.replace("__", "."): arguments for name, arguments in plantings.items()}
    options = {"plant": plant, "attn_implementation": "eager"}
    return Target("planted", "tests.families.odd_engines:Planted", dtype=dtype, options=options)


@pytest.mark.parametrize(
    ("module", "stage"),
    [
        (f"{LAYER}.mlp.down_proj", "language-model"),
        (f"{LAYER}.self_attn", "language-model"),
        (f"{LAYER[:-1]}0", "language-model"),
        ("model.language_model.norm", "language-model"),
        ("lm_head", "language-model"),
        ("model.multi_modal_projector.linear_2", "encoder"),
        (f"{TOWER}.embeddings.patch_embedding", "encoder"),
    ],
)
def test_it_is_named_with_its_stage(diagnose, llava, module, stage):
    case = diagnose(llava, IMAGE, planted("float32", modules__scaled=[module, 0.7]))
    assert (case.module, case.stage, case.setting) == (module, stage, None), case.inquiry.tried


def test_the_reports_name_it_and_its_tensors_load(diagnose, judge, llava):
    module = f"{LAYER}.mlp"
    diagnose(llava, IMAGE, planted(modules__scaled=[module, 0.5]), reproducer=True)
    results = json.loads((judge.out / "results.json").read_text())
    assert results["cases"][0]["module"] == module
    assert results["findings"][0]["further"].endswith("--reproducer")
    sentence = (
        rf"`{module}` is the first module that computes wrongly, at [\d,]+ times its floor; all"
    )
    for report in ("results.json", "junit.xml", "summary.md", "report.html"):
        assert re.search(sentence, (judge.out / report).read_text())
    (script,) = judge.out.glob("reproducers/*/load.py")
    assert module in subprocess.check_output([sys.executable, script], text=True)
    with safe_open(script.with_name("tensors.safetensors"), "pt") as file:
        taken, theirs, ours = map(file.get_tensor, ("input.x", "output.target", "output.reference"))
    assert taken.shape == ours.shape
    assert (2 * theirs - ours).norm() < 0.02 * ours.norm()
    assert not [*judge.out.glob(".mm-conformance-traces")]
    assert (judge.out / "recording.jsonl").stat().st_size < 300_000


def test_a_decode_kernel(diagnose, llava):
    case = diagnose(llava, TEXT, planted(modules__scaled_in_decoding=[f"{LAYER}.mlp", 0.3]))
    assert (case.module, case.stage) == (f"{LAYER}.mlp", "decode")


def test_a_streamed_reference(diagnose, llava):
    target = planted(modules__scaled=[f"{LAYER}.mlp.up_proj", 0.5])
    assert diagnose(llava, IMAGE, target, reference_gigabytes=0.01).module == f"{LAYER}.mlp.up_proj"


def test_a_gross_fault_in_every_layer_is_named_in_the_first(diagnose, llava):
    case = diagnose(llava, TEXT, Target("odd", "tests.families.odd_engines:AllLayersWrong"))
    assert case.module == f"{LAYER[:-1]}0", case.inquiry.tried


def test_a_far_worse_module_hides_no_earlier_one_that_moves_the_answer(diagnose, llava):
    first = f"{LAYER[:-1]}0.mlp"
    target = planted(
        "float32", modules__scaled=[first, 0.9], modules__transposed=[f"{LAYER}.self_attn.o_proj"]
    )
    assert diagnose(llava, TEXT, target).module == first


def test_not_finite(diagnose, llava):
    case = diagnose(llava, TEXT, planted(modules__scaled=[f"{LAYER}.mlp", math.inf]))
    assert (case.module, "not finite" in case.inquiry.modules) == (f"{LAYER}.mlp", True)


@pytest.mark.parametrize("harmless", ["norms_folded", "neurons_permuted"])
def test_a_module_that_is_only_arranged_otherwise_is_not_blamed(diagnose, llava, harmless):
    target = planted(**{f"harmless__{harmless}": []}, modules__scaled=[f"{LAYER}.mlp", 0.5])
    assert diagnose(llava, TEXT, target).module in (LAYER, f"{LAYER}.mlp")


@pytest.mark.parametrize(
    ("plantings", "stage", "words"),
    [
        ({"media__cropped": [0.8]}, "media", "the pixels or features that enter the model differ"),
        ({"output__temperature": [0.7]}, "output", "between modules"),
        ({"prompt__start_doubled": []}, "prompt", ""),
    ],
)
def test_a_fault_outside_the_model_names_none(diagnose, llava, plantings, stage, words):
    case = diagnose(llava, IMAGE, planted(**plantings))
    assert (case.module, case.stage) == (None, stage)
    assert words in case.inquiry.modules


@pytest.mark.parametrize(
    ("engine", "words"),
    [
        ("BetweenLayers", f"between modules, after `{LAYER[:-1]}0` and before `{LAYER}`"),
        ("OtherPositions", "is given another `position_ids`"),
        ("OtherMask", "is given another `attention_mask`"),
        ("Permuted", "could not be compared"),
    ],
)
def test_no_module_is_blamed_for_what_it_was_given(diagnose, llava, engine, words):
    case = diagnose(llava, TEXT, Target("odd", f"tests.families.odd_engines:{engine}"))
    assert case.module is None
    assert words in case.inquiry.modules


def test_a_tower_that_is_not_handed_over_is_not_cleared(diagnose, llava):
    target = planted(modules__scaled=[f"{TOWER}.embeddings.patch_embedding", 0.5])
    case = diagnose(
        llava, IMAGE, replace(target, engine=target.engine.replace("Planted", "TowerElsewhere"))
    )
    assert case.module is None
    assert case.inquiry.modules.endswith("what comes before could not be compared")


def test_a_small_difference_in_the_pixels_hides_no_wrong_module(diagnose, llava):
    case = diagnose(
        llava, IMAGE, planted(media__cropped=[0.97], modules__scaled=[f"{LAYER}.mlp", -1])
    )
    assert case.module == f"{LAYER}.mlp"
    assert case.inquiry.modules.endswith("the pixels or features differ too")


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (0.7, "fail")])
def test_a_known_failure_in_the_media_excuses_no_wrong_module(judge, llava, factor, verdict):
    projector = "model.multi_modal_projector.linear_2"
    target = planted(media__cropped=[0.8], modules__scaled=[projector, factor])
    known = (KnownFailure("image", "It crops.", stage="media"),)
    policy = Policy(accept=("no-media",), known_failures=known)
    assert (
        judge(llava, IMAGE | TEXT, target, policy=policy, diagnosis_seconds=3600).verdict == verdict
    )


def test_a_healthy_engine_has_none(diagnose, llava):
    case = diagnose(llava, IMAGE, planted(), policy=Policy(tolerance=0.01))
    assert (case.module, case.setting) == (None, None)
    assert case.inquiry.modules.startswith("every module conforms")


def test_a_plugin_needs_only_to_hold_its_model(diagnose, llava, tmp_path):
    page = (ROOT / "docs/plugins.md").read_text()
    (tmp_path / "mini.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    faulty = miniatures.with_fault(llava, tmp_path / "bad", scale={"linear_1.weight": 1.5})
    target = Target("mini", f"{tmp_path}/mini.py:MiniEngine", model=str(faulty))
    assert diagnose(llava, IMAGE, target).module == "model.multi_modal_projector.linear_1"


def test_a_kernel_that_is_wrong_gets_its_setting(diagnose, llava):
    options = {"plant": {"settings.fused_attention": []}}
    target = Target("sdpa", "benchmarks.verdict.engine:PlantedEngine", options=options)
    case = diagnose(llava, TEXT, target)
    assert (case.module, case.setting) == (f"{LAYER[:-1]}0.self_attn", "attn_implementation")
    assert case.inquiry.change == "with `attn_implementation=eager`"


@pytest.mark.parametrize("untold", [{}, {"experts__routing_untold": []}])
def test_flipped_routers_are_no_wrong_module(diagnose, tmp_path, untold):
    model = MINIATURES["1-of-16"](tmp_path / "model")
    cases = {"long": {"prompt": "Explain bread.", "max_tokens": 64, "ignore_eos": True}}
    case = diagnose(model, cases, planted(experts__gate_and_up_swapped=[3], **untold))
    assert case.module.startswith("model.layers.3.mlp"), case.inquiry.tried


@pytest.mark.slow
def test_a_flipped_router_hides_no_cause_on_a_targets_own_weights(diagnose, tmp_path, monkeypatch):
    # Each trial searches for flips, so trying every known mistake would take minutes.
    monkeypatch.setattr(trials, "HYPOTHESES", {"attention-scale": HYPOTHESES["attention-scale"]})
    plantings = {"language__attention_scale": [1.3], "experts__routing_untold": []}
    target = replace(
        planted(language__quantised=[4, 32], **plantings), declare=("int4", "group=32")
    )
    requests = [{"prompt": "Explain bread"}, {"prompt": "Sing at length about bread please"}]
    cases = {"bread": {"requests": requests, "max_tokens": 12}}
    model = miniatures.glm4_moe(tmp_path / "model")
    assert diagnose(model, cases, target).cause == "attention-scale"


def test_a_common_bias_is_diagnosed(judge, llava):
    cases = {f"{n}": {"prompt": f"Count from {n}.", "max_tokens": 8} for n in range(24)}
    target = planted(modules__scaled=[f"{LAYER}.mlp", 0.96])
    results = judge(
        llava, cases, target, diagnosis_seconds=3600, policy=Policy(accept=("no-media",))
    )
    assert {case.status for case in results.cases} == {"pass"}
    assert results.verdict == "fail", [c.noise for c in results.cases]
    (finding,) = results.findings
    assert finding.stage == "language-model"
    assert finding.text.startswith(f"The common bias: `{LAYER}.mlp` is the first module")
    assert (
        "--only"
        not in json.loads((judge.out / "results.json").read_text())["findings"][0]["further"]
    )


def in_its_last_layer(miniature, name, folder):
    """A copy whose language model has a fault, and the end of that module's name."""
    with safe_open(next(miniature(name).glob("*.safetensors")), "pt") as file:
        names = [n for n in file.keys() if not re.search("vis|audio|encoder|image|talker", n)]  # noqa: SIM118
    weight = max(n for n in names if re.search(r"layers\.\d+\..*(o|out)_proj\.weight", n))
    # Some families have a norm after it, which would undo a mere scale.
    faulty = miniatures.with_fault(miniature(name), folder, scale={weight: -1})
    return faulty, re.search(r"layers\..*(?=\.weight)", weight)[0]


QUICK = ("qwen3_vl", "gemma4", "granite_speech")


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in NAMED]
)
def test_every_familys_towers_are_cleared(diagnose, miniature, tmp_path, name):
    faulty, module = in_its_last_layer(miniature, name, tmp_path / "bad")
    modality = TAKES[name][0][-1]
    target = Target("faulty", model=str(faulty), options={"attn_implementation": "eager"})
    case = diagnose(miniature(name), {modality: cases_for(modality)[modality]}, target)
    assert str(case.module).endswith(module), case.inquiry.tried
    assert case.inquiry.modules.endswith("all before it conform")
    # In these two the first module that is paired is a layer.
    media = [n for n, point in enumerate(case.inquiry.points) if point.kind == "media"]
    assert media == ([] if name in ("florence2", "phi4_multimodal") else [0])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl_moe", "mistral3"])
def test_vllm_fuses_and_renames_its_modules(diagnose, miniature, tmp_path, name):
    faulty = miniatures.with_fault(
        miniature(name), tmp_path / "bad", scale={"model.layers.1.self_attn.v_proj": 2}
    )
    target = replace(vllm("bfloat16"), model=str(faulty))
    target = replace(
        target,
        options=target.options | {"enable_chunked_prefill": False, "async_scheduling": False},
    )
    case = diagnose(miniature(name), IMAGE, target)
    assert (case.module, case.setting) == (f"{LAYER}.self_attn.v_proj", None), case.inquiry.tried
    assert case.inquiry.modules.endswith("all before it conform")
