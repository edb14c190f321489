"""The healthy runs: real vLLM over several seeds and settings, and engines on foreign kernels."""

from dataclasses import replace
from pathlib import Path

from benchmarks.serving.targets import Run, as_a_server, in_process
from benchmarks.vllm_on_cpu import NGRAM
from mm_conformance import Policy, Target
from testbed.components import SMOLLM2, SMOLVLM
from testbed.fakes.project import REFERENCE, SERVING

_ENVIRONMENTS = Path(__file__).resolve().parents[2] / ".venvs"
# These blocks of 128 tokens hold the longest request, and not a batch of 32.
_SMALL_POOL = {"num_gpu_blocks_override": 24, "max_model_len": 1024}
_SEVERAL_PROCESSES = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}


def _load(seed: int, requests: int = 1000) -> dict[str, int]:
    return {"seed": seed, "requests": requests}


VLLM = (
    Run(
        "in-process-whole-model", in_process(block_size=32), "blocks of 32", SMOLVLM, None, _load(1)
    ),
    Run(
        "in-process-chunks",
        in_process(max_num_batched_tokens=96, block_size=32),
        "chunks of 96, blocks of 32",
        settings=_load(3),
    ),
    Run("server-pictures", as_a_server("--block-size", "32"), "blocks of 32", SMOLVLM, 2, _load(4)),
    Run("server", as_a_server(), settings=_load(5)),
    Run("small-pool", in_process(**_SMALL_POOL), "a KV pool of 24 blocks", settings=_load(6)),
    Run("ngram", in_process(speculative_config=NGRAM), "n-gram speculation", settings=_load(7)),
    Run(
        "tensor-parallel",
        in_process(
            tensor_parallel_size=2, distributed_executor_backend="mp", env=_SEVERAL_PROCESSES
        ),
        "tensor parallelism of 2",
        "llama",
        None,
        _load(8),
    ),
)


# These start with an empty cache. The toy's own work counts as the harness's, for an upper bound.
COST = (
    *(Run(f"vllm-{n}", in_process(block_size=32), settings=_load(2, n)) for n in (1000, 10_000)),
    *(
        Run(
            f"toy-{n}",
            Target("toy", SERVING),
            "",
            "toy",
            None,
            _load(2, n) | {"reference": REFERENCE},
        )
        for n in (1000, 10_000)
    ),
)


def _foreign(engine: str, model: str, layers: int | None, seed: int) -> Run:
    python = str(_ENVIRONMENTS / engine / "bin/python")
    target = Target(engine, engine, "cpu", "float32", python=python)
    return Run(f"{engine}-{seed}", target, "float32, in waves", model, layers, _load(seed, 2000))


def _llama_cpp() -> Run:
    home = _ENVIRONMENTS / "llama.cpp"
    command = [str(home / "bin/llama-server"), "--host", "127.0.0.1", "--port", "{port}"]
    command += ["--model", str(home / "gguf/model.gguf"), "--ctx-size", "8192", "--parallel", "8"]
    command += ["--threads", "1"]  # Its threads spin, which is very slow on cores that are shared.
    target = Target("llama.cpp", "openai", None, "float16", options={"command": command})
    # Its prompts with pictures are not the reference's, and it tells no prompt ids.
    policy = Policy(accept=("no-prompt-ids", "no-media"))
    settings = {**_load(14, 300), "concurrency": 8, "policy": policy}
    return Run(
        "llama.cpp", replace(target, lacks=("image",)), "float16, 8 slots", SMOLVLM, None, settings
    )


FOREIGN = (
    *(_foreign("onnxruntime", "llava", None, seed) for seed in (9, 10, 11)),
    *(_foreign("openvino", SMOLLM2, 2, seed) for seed in (12, 13)),
    _llama_cpp(),
)
