"""The healthy runs: vLLM in process and as a server, transformers, and llama.cpp's server."""

from dataclasses import replace
from pathlib import Path

from benchmarks.sampling.runs import MENDED_SPECULATION, Run
from benchmarks.serving.targets import as_a_server, in_process
from benchmarks.vllm_on_cpu import NGRAM
from mm_conformance import Target
from testbed.components import SMOLVLM

_LLAMA_CPP = Path(__file__).resolve().parents[2] / ".venvs/llama.cpp"
_LLAMA_SERVER = [
    *(str(_LLAMA_CPP / "bin/llama-server"), "--host", "127.0.0.1", "--port", "{port}"),
    *("--model", str(_LLAMA_CPP / "gguf/text.gguf"), "--ctx-size", "8192", "--parallel", "8"),
    *("--threads", "1"),  # Its threads spin, which is very slow on cores that are shared.
]

HEALTHY = (
    Run("vllm", replace(in_process(), dtype="float32"), "in process, float32"),
    Run("vllm-bfloat16", in_process(), "in process, bfloat16"),
    Run("vllm-server", as_a_server(), "as a server, bfloat16"),
    Run(
        "vllm-ngram",
        in_process(plant=MENDED_SPECULATION, speculative_config=NGRAM),
        "n-gram speculation with two faults of vLLM's CPU build mended, bfloat16",
    ),
    Run("transformers", Target("transformers", "transformers", "cpu", "float32"), "float32"),
    Run(
        "llama.cpp",
        Target("llama.cpp", "openai", None, "float16", options={"command": _LLAMA_SERVER}),
        "as a server, float32 with a float16 cache, with `--accept no-prompt-ids`",
        accept=("no-prompt-ids",),
    ),
    Run("vllm-pictures", in_process(), "in process, bfloat16", model=SMOLVLM),
)
