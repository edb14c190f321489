import shutil

import pytest

from testbed.components import SMOLVLM, WHISPER, downloaded, interpreter
from tests.engines.contracts import check_engine
from tests.engines.running import (
    CASES,
    CAT,
    IMAGE,
    SPEECH,
    TEXT_BATCH,
    assert_fails_on_images,
    assert_passes,
    assert_stopped,
    described,
    ladder,
    statuses_of,
)

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def exporter():
    from testbed import onnx_export

    return onnx_export


@pytest.fixture(scope="module")
def export(exporter, llava, tmp_path_factory):
    """With a second variant of the encoder, whose activation is wrong."""
    folder = exporter.in_parts(llava, tmp_path_factory.mktemp("onnx") / "llava")
    _plant_wrong_activation(folder)
    return folder


def _plant_wrong_activation(folder):
    import onnx

    graph = onnx.load(folder / "onnx/vision_encoder.onnx")
    node = next(node for node in graph.graph.node if node.op_type in ("Sigmoid", "Gelu"))
    node.op_type = "Relu"
    del node.attribute[:]
    onnx.save(graph, folder / "onnx/vision_encoder_faulty.onnx")


def _run(folder, model, export, targets, **more):
    python = interpreter("onnxruntime")
    targets = {name: {"model": export} | target for name, target in targets.items()}
    return ladder(folder, model, targets, engine="onnxruntime", python=python, **more)


FAULTY = {"options": {"variant": {"vision_encoder": "faulty"}}}


@pytest.fixture(scope="module")
def outcome(llava, export, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    blind = shutil.copytree(export, folder / "blind", ignore=shutil.ignore_patterns("vision_*"))
    targets = {
        "healthy": {"device": "cpu"},
        "faulty": FAULTY,
        "blind": {"model": blind},
        "absent": {"device": "cuda"},
        # This provider is in every build, and takes no part of a language model.
        "idle": {"options": {"provider": "Azure", "allow_cpu_fallback": True}},
        "no-files": {"options": {"variant": "q4"}},
        "no-torch": {"engine": "fms"},
    }
    embedded = IMAGE | {"asset": {"path": CAT, "send": "embeddings"}}
    return _run(folder, llava, export, targets, cases=CASES | {"embedded": embedded})


def test_a_healthy_export_passes(outcome):
    assert_passes(outcome, "healthy")
    assert described(outcome, "healthy")["device"] == "cpu"


def test_a_fault_in_the_encoder_fails_the_cases_that_use_it(outcome):
    expected = {"text": "pass", "embedded": "pass", "image": "fail", "batch": "fail"}
    assert statuses_of(outcome, "faulty") == expected


def test_an_export_without_an_encoder_says_so_before_any_case(outcome):
    assert "blind: this export has no graph for image" in outcome.output
    assert statuses_of(outcome, "blind")["image"] == "error"


def test_no_provider_falls_back_to_the_cpu(outcome):
    assert_stopped(outcome, "absent", "--device: cuda is not in this ONNX Runtime")
    assert_stopped(outcome, "idle", "fell back to the CPU")


def test_missing_files_are_named(outcome):
    assert_stopped(outcome, "no-files", "onnx/decoder_model_merged_q4.onnx")


def test_a_missing_library_is_named_with_its_interpreter(outcome):
    assert_stopped(outcome, "no-torch", f"{interpreter('onnxruntime')} has no module")


def test_contract(export):
    check_engine("onnxruntime", export, python=interpreter("onnxruntime"))


def test_external_weights_load_from_the_hubs_cache(llava, export, tmp_path):
    import onnx

    repository = tmp_path / "hub/models--maker--export"
    snapshot = shutil.copytree(export, repository / "snapshots" / ("a" * 40))
    for graph in list(snapshot.rglob("*.onnx")):
        onnx.save(
            onnx.load(graph), graph, save_as_external_data=True, location=f"{graph.name}_data"
        )
    for name in ("blobs", "refs"):
        (repository / name).mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    for number, file in enumerate(list(snapshot.glob("onnx/*"))):
        # The hub names a blob by its hash, and a newer cache keeps large ones apart.
        store = repository / "blobs" if file.suffix == ".onnx" else tmp_path
        file.symlink_to(file.rename(store / str(number)))
    env = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    targets = {"hub": {"model": "maker/export", "env": env}, "folder": {"model": snapshot}}
    outcome = _run(tmp_path / "run", llava, export, targets, cases={"image": IMAGE})
    assert_passes(outcome, "hub", "folder")


@pytest.mark.slow
def test_a_text_model_in_one_graph(exporter, llama, tmp_path):
    export = exporter.in_one_graph(llama, tmp_path / "export")
    assert_passes(_run(tmp_path, llama, export, {"one": {}}, cases={"batch": TEXT_BATCH}), "one")


@pytest.mark.slow
def test_whisper(exporter, tmp_path):
    export = exporter.whisper(downloaded(WHISPER), tmp_path / "export")
    assert_passes(_run(tmp_path, WHISPER, export, {"ort": {}}, cases={"speech": SPEECH}), "ort")


@pytest.mark.slow
def test_smolvlm(exporter, tmp_path):
    export = exporter.in_parts(downloaded(SMOLVLM), tmp_path / "export")
    _plant_wrong_activation(export)
    cases = {"text": CASES["text"], "image": IMAGE}
    outcome = _run(tmp_path, SMOLVLM, export, {"healthy": {}, "faulty": FAULTY}, cases=cases)
    assert_passes(outcome, "healthy")
    assert_fails_on_images(outcome, "faulty")
