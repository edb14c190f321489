"""How the benchmarks start the CPU build of vLLM that `scripts/make-env vllm` installs."""

from pathlib import Path

VLLM_PYTHON = Path(__file__).resolve().parents[1] / ".venvs/vllm/bin/python"
VLLM_OPTIONS = {"enforce_eager": True, "distributed_executor_backend": "uni", "max_model_len": 448}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
VLLM_ENV = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
}
