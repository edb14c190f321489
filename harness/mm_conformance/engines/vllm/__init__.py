"""vLLM, through `vllm.LLM`."""

from mm_conformance.engines.vllm.target import VllmEngine as VllmEngine
