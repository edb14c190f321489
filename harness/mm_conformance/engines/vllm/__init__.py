"""The adapter for vLLM, which is driven through its offline `vllm.LLM` class."""

from mm_conformance.engines.vllm.target import VllmEngine as VllmEngine
