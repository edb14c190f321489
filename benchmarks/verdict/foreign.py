"""Healthy runs on kernels that owe nothing to PyTorch, and on emulations of a GPU's."""

from pathlib import Path

from filelock import FileLock

from benchmarks import openvino_exports
from benchmarks.verdict.catalogue import MODELS, Healthy
from benchmarks.verdict.media import HELD_OUT, TUNING, Half
from mm_conformance.settings.target import Target

ENGINES = ("openvino", "onnxruntime", "llama.cpp")

_ENVIRONMENTS = Path(__file__).resolve().parents[2] / ".venvs"
_EMULATIONS = {
    "split-sums": {"gpus.split_sums": [4]},
    "all-reduce": {"gpus.all_reduce": [8]},
    "probabilities": {"gpus.narrow_probabilities": []},
}
_FP8, _TF32 = ({"gpus.narrow_operands": [kind]} for kind in ("fp8", "tf32"))
_VARIANTS = (
    *(
        Healthy(f"openvino-{kind}-{dtype}", kind, requests, 4, dtype, "openvino")
        for dtype in ("float32", "bfloat16")
        for kind, requests in (("image", 16), ("audio", 20), ("text", 20))
    ),
    *(
        Healthy(f"onnxruntime-{kind}", kind, 16, 4, "float32", "onnxruntime")
        for kind in ("image", "audio")
    ),
    Healthy("llama.cpp-text", "text", 24, 4, "float16", "llama.cpp", model=MODELS["image"]),
    *(Healthy(name, "text", 16, 8, plant=plant) for name, plant in _EMULATIONS.items()),
    Healthy("fp8-attention", "text", 16, 8, plant=_FP8, declare=("fp8-kv",)),
    Healthy("tf32-attention", "text", 16, 8, "float32", plant=_TF32, declare=("tf32",)),
    Healthy(
        "all-three",
        "image",
        12,
        4,
        plant={k: v for p in _EMULATIONS.values() for k, v in p.items()},
    ),
    Healthy(
        "split-sums-declared",
        "text",
        16,
        8,
        plant={"gpus.split_sums": [6]},
        declare=("split-sums",),
    ),
)
HEALTHY: dict[Half, tuple[Healthy, ...]] = {TUNING: _VARIANTS, HELD_OUT: _VARIANTS}


def target_for(entry: Healthy) -> Target:
    if entry.engine == "llama.cpp":
        home = _ENVIRONMENTS / "llama.cpp"
        command = [str(home / "bin/llama-server"), "--host", "127.0.0.1", "--port", "{port}"]
        command += ["--model", str(home / "gguf/model.gguf"), "--ctx-size", "2048"]
        return Target(
            "target", "openai", None, entry.dtype, options={"command": [*command, "--threads", "1"]}
        )
    python = str(_ENVIRONMENTS / entry.engine / "bin/python")
    model = str(_export(entry, python))
    return Target("target", entry.engine, "cpu", entry.dtype, model, python)


def _export(entry: Healthy, python: str) -> Path:
    from testbed import onnx_export
    from testbed.components import downloaded

    name, model = f"{entry.engine}-{entry.kind}", MODELS[entry.kind]
    with FileLock(f"locks/{name}"):
        if not (folder := Path("models", name).absolute()).exists():
            draft = folder.with_suffix(".new")
            if entry.engine == "openvino":
                openvino_exports.export(python, model, draft)
            else:
                write = onnx_export.whisper if entry.kind == "audio" else onnx_export.in_parts
                write(downloaded(model), draft)
            draft.rename(folder)
    return folder
