"""Runs a `vllm.LLM` that the caller has loaded, and leaves it as it was."""

import contextlib
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import vllm.envs

from mm_conformance.engines.vllm import release, tower
from mm_conformance.engines.vllm.target import VllmEngine
from mm_conformance.families.files import reachable_source
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.engine import Answer, Setup, SetupError
from mm_conformance.protocol.query import Query

_OUT_OF_REACH = (
    "vLLM's workers run in other processes, and take no code from this one. Load it with "
    f'worker_extension_cls="{tower.EXTENSION}", or with VLLM_ENABLE_V1_MULTIPROCESSING=0'
)

_SALTED = (
    "vLLM's caches could not be emptied, so each picture and sound was sent under a new id. vLLM's "
    "own hashing of media was therefore not tested."
)


class LoadedVllm(VllmEngine):
    """The `vllm` engine on an existing `vllm.LLM`, whose settings are read and never changed."""

    mm_conformance_name = "vllm"

    def __init__(self, llm: Any, model: str | None, lora_request: Any) -> None:
        release.refuse_if_too_old()
        self.llm, self._request, self._unfinished = llm, lora_request, {}
        self._salt: str | None = None
        whole = llm.llm_engine.vllm_config
        config, parallel = whole.model_config, whole.parallel_config
        source = reachable_source(model or config.model, None if model else config.revision)
        options = {
            "mm_processor_kwargs": getattr(config.multimodal_config, "mm_processor_kwargs", None),
            "enable_return_routed_experts": getattr(config, "enable_return_routed_experts", False),
        }
        self.setup = Setup(*source, options=options, trust_remote_code=config.trust_remote_code)
        self.prompter = Prompter(self.setup)
        self._has_extension = parallel.worker_extension_cls == tower.EXTENSION
        takes_code = type(llm.llm_engine.engine_core).__name__ == "InprocClient" or getattr(
            vllm.envs, "VLLM_ALLOW_INSECURE_SERIALIZATION", False
        )
        self._why_out_of_reach = "" if self._has_extension or takes_code else _OUT_OF_REACH
        self._describe(self.device())

    def begin_run(self, setup: Setup) -> None:
        """Empty vLLM's caches, since its weights may have changed since they were filled.

        If that cannot be done, all queries get a new cache salt instead. Raise `SetupError` if vLLM
        is asleep, or is working on the caller's own requests.
        """
        engine = self.llm.llm_engine
        if engine.has_unfinished_requests():
            raise SetupError("vLLM has unfinished requests. Let them finish, or abort them, first.")
        if engine.is_sleeping():
            raise SetupError("vLLM is asleep. Call its wake_up first.")
        self._unfinished.clear()
        self._salt = None if self._empty_caches() else uuid.uuid4().hex
        is_cut = setup.layers == engine.model_config.hf_text_config.num_hidden_layers
        self.setup = replace(self.setup, top_k=setup.top_k, layers=setup.layers if is_cut else None)
        self._describe(self.device())

    def close(self) -> None:
        """Do nothing, since the `vllm.LLM` belongs to the caller."""

    def _describe(self, device: str) -> None:
        super()._describe(device)
        media = self.llm.llm_engine.model_config.multimodal_config
        takes_embeddings = bool(getattr(media, "enable_mm_embeds", media))
        self.info = replace(
            self.info,
            takes_embeddings=takes_embeddings,
            lora=bool(self._request),
            notes=(*self.info.notes, *([_SALTED] if self._salt else [])),
        )

    def _empty_caches(self) -> bool:
        """Empty the caches of prefixes, media and encoder outputs. Return whether all are empty."""
        engine = self.llm.llm_engine
        # A KV connector's cache is shared with other engines, and so is not ours to empty.
        if engine.vllm_config.kv_transfer_config or not hasattr(engine, "reset_encoder_cache"):
            return False
        getattr(self.llm, "reset_mm_cache", engine.reset_mm_cache)()
        engine.reset_encoder_cache()
        return self.llm.reset_prefix_cache() is True

    def _in_workers(self, method: str, *arguments: Any) -> Any:
        if self._has_extension:
            return super()._in_workers(method, *arguments)
        return self.llm.collective_rpc(getattr(tower.TowerTap, method), args=arguments)

    def _lora_request(self, query: Query) -> Any:
        return self._request if query.lora else None

    def _requests(self, queries: Sequence[Query]) -> tuple[list[Any], list[Any], dict[str, Any]]:
        return super()._requests(
            [replace(q, cache_salt=q.cache_salt or self._salt) for q in queries]
        )

    def _generate(self, queries: Sequence[Query]) -> list[Answer]:
        try:
            return super()._generate(queries)
        except BaseException:
            with contextlib.suppress(Exception):  # A vLLM that has died holds no requests.
                self._abort_all()
            raise

    def _abort_all(self) -> None:
        """Abort the requests that a failed or interrupted call has left in vLLM."""
        engine = self.llm.llm_engine
        is_internal = {"internal": True} if release.takes(engine.abort_request, "internal") else {}
        engine.abort_request(list(engine.output_processor.request_states), **is_internal)
