"""Runs vLLM as the engine under test."""

import threading
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import vllm
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.platforms import current_platform

from mm_conformance.engines.vllm import lora, media, release, sampling, starting, switches, tower
from mm_conformance.engines.vllm.answers import answer_of, answers_of
from mm_conformance.engines.vllm.counting import totals_of
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.codec import Array, digest
from mm_conformance.protocol.device_names import same_device
from mm_conformance.protocol.engine import (
    Answer,
    EngineInfo,
    Refusal,
    Setup,
    SetupError,
    versions_of,
)
from mm_conformance.protocol.modules import TraceScope
from mm_conformance.protocol.query import Query
from mm_conformance.protocol.serving import Update
from mm_conformance.worker.roundings import is_e4m3

_ROUTING, _EXTENSION = "enable_return_routed_experts", "worker_extension_cls"
_OUT_OF_REACH = f"vLLM's workers cannot be traced on Ray, or with another {_EXTENSION}"
# The default context length for LongRoPE, and for a vLLM that cannot fit the context to the card.
_LONGEST_CONTEXT = 16384


class VllmEngine:
    """Answers queries with `vllm.LLM`, to which the engine options are passed unchanged."""

    def __init__(self, setup: Setup) -> None:
        release.refuse_if_too_old()
        self.setup, self._closing = setup, threading.Event()
        # The latest output of each request that was submitted and has not ended, by its name.
        self._unfinished: dict[str, Any] = {}
        device = self._chosen_device()
        self.prompter = Prompter(setup)
        arguments = {**self.defaults(), **setup.options}
        self.llm = starting.start(arguments)
        starting.exit_when_core_dies(self._closing)
        self._why_out_of_reach = self.why_out_of_reach(arguments)
        self._describe(device)

    def _describe(self, device: str) -> None:
        """Set `info` and `top_k` from the running vLLM."""
        setup = self.setup
        config = self.llm.llm_engine.model_config
        scheduler = self.llm.llm_engine.vllm_config.scheduler_config
        self.top_k = (
            setup.top_k if config.max_logprobs < 0 else min(setup.top_k, config.max_logprobs)
        )
        self.info = EngineInfo(
            device=device,
            dtype=str(config.dtype).removeprefix("torch."),
            versions={
                "vllm": vllm.__version__,
                **versions_of("transformers", "torch", "torchvision"),
            },
            lacks=self._lacks(config),
            takes_embeddings=True,
            gives_embeddings=not self._why_out_of_reach,
            decodes=("image", "audio"),
            resizer=self.prompter.resizer,
            layers=config.hf_text_config.num_hidden_layers if setup.layers else None,
            notes=self._routing_notes(),
            lora=bool(setup.lora and self.llm.llm_engine.vllm_config.lora_config),
            switches=switches.active_switches(self.llm.llm_engine.vllm_config, device),
            fixed=switches.FIXED,
            may_fix_rope=True,
            prefill_chunk=scheduler.max_num_batched_tokens
            if scheduler.enable_chunked_prefill
            else None,
            sampler=sampling.sampler_of(
                speculates=bool(
                    getattr(self.llm.llm_engine.vllm_config, "speculative_config", None)
                )
            ),
        )
        self.info = replace(self.info, declares=self._roundings())
        if "audio" in self.prompter.modalities:
            self.info = self._with_audio_limits(self.info)

    def device(self) -> str:
        return "rocm" if current_platform.is_rocm() else str(current_platform.device_type)

    def defaults(self) -> dict[str, Any]:
        """Return the arguments for `vllm.LLM` that apply unless the user's options replace them.

        They give the model, its dtype and revision, the context length, this adapter's worker
        extension and any LoRA. They turn on statistics, and the input of media embeddings if this
        release of vLLM has that option.
        """
        setup = self.setup
        arguments = {
            "model": setup.model,
            "dtype": setup.dtype,
            "disable_log_stats": False,
            **dict.fromkeys(release.options() & {"enable_mm_embeds"}, True),
            **{name: value for name, value in setup.hub_options.items() if value},
        }
        return arguments | self.limits() | self.extension() | lora.arguments_for(setup)

    def limits(self) -> dict[str, Any]:
        """Return the default `max_model_len` argument for `vllm.LLM`, or an empty dict.

        The value is -1, for the longest context that fits, if this vLLM understands that. An older
        vLLM gets 16,384 tokens if the model's context is longer, and else no argument. A LongRoPE
        model always gets an explicit length. Without a limit, vLLM refuses to start unless the
        model's whole context fits on the card.
        """
        # vLLM would end the context where LongRoPE switches, and cut off an answer that crosses it.
        if (rope := self.prompter.rope_scaling) and not rope.is_dynamic:
            return {"max_model_len": min(rope.longest, max(_LONGEST_CONTEXT, 2 * rope.switch))}
        if release.can_fit_context():
            return {"max_model_len": -1}
        is_long = (self.prompter.context_length or 0) > _LONGEST_CONTEXT
        return {"max_model_len": _LONGEST_CONTEXT} if is_long else {}

    def why_out_of_reach(self, arguments: dict[str, Any]) -> str:
        """Say why vLLM's workers lack the methods of `TowerTap`, or return "" if they have them."""
        return "" if _EXTENSION in arguments.keys() - self.setup.options.keys() else _OUT_OF_REACH

    def extension(self) -> dict[str, Any]:
        """Return the `vllm.LLM` arguments that load this adapter's code into vLLM's workers.

        That code captures embeddings and traces. Under `--layers`, the arguments also cut the
        model. Without `--layers`, the result is empty if the workers run on Ray.
        """
        if not self.setup.layers:
            # Ray's workers cannot import this package unless it is installed for them.
            on_ray = self.setup.options.get("distributed_executor_backend") == "ray"
            return {} if on_ray else {_EXTENSION: tower.EXTENSION}
        from mm_conformance.engines.vllm import layers

        return layers.arguments_for(self.setup.layers, self.setup.options)

    def generate(self, queries: Sequence[Query]) -> list[Answer]:
        return self._generate(queries)

    def submit(self, name: str, query: Query) -> None:
        (prompt,), (parameters,), settings = self._requests([query])
        if self.info.lora:
            settings["lora_request"] = self._lora_request(query)
        try:
            self.llm.llm_engine.add_request(name, prompt, parameters, **settings)
        except release.rejection() as error:
            raise Refusal(str(error)) from error
        self._unfinished[name] = None

    def step(self) -> list[Update] | None:
        """Run one step of vLLM, and return an update for each request that is under way.

        vLLM says nothing of a request until its first token. So a request that has none after a
        step counts as begun, although it may still be waiting for its turn.
        """
        if not self.llm.llm_engine.has_unfinished_requests():
            self._unfinished.clear()
            return None
        updates = []
        for output in self.llm.llm_engine.step():
            if (name := output.request_id) not in self._unfinished:
                continue
            self._unfinished[name] = output
            answer = answer_of(self._unfinished.pop(name), self.top_k) if output.finished else None
            updates.append(Update(name, len(output.outputs[0].token_ids), answer))
        return updates + [Update(name) for name, last in self._unfinished.items() if last is None]

    def cancel(self, name: str) -> Answer | None:
        self.llm.llm_engine.abort_request([name])
        output = self._unfinished.pop(name)
        return None if output is None else answer_of(output, self.top_k)

    def totals(self) -> dict[str, float]:
        return totals_of(self.llm)

    def embed(self, query: Query) -> dict[str, Array]:
        """Return the embeddings that vLLM's media encoder gives for the query's one piece of media.

        They are captured while vLLM answers the query. A fresh cache salt makes the encoder run
        even if vLLM has seen the media before. Raise `Refusal` if nothing could be captured.
        """
        # This raises `Refusal` if the model has no encoder for the media.
        self.prompter.text(query)
        self._in_workers("mm_conformance_tap")
        try:
            self._generate([_unknown_to_caches(replace(query, max_tokens=1))])
        finally:
            tapped = self._in_workers("mm_conformance_untap")[0]
        if not tapped:
            raise Refusal("vLLM ran its tower where its output cannot be read, as in a CUDA graph")
        return {
            name: np.frombuffer(data, dtype).reshape(shape)
            for name, (dtype, shape, data) in tapped.items()
        }

    def trace_modules(self, queries: Sequence[Query], folder: str, scope: TraceScope) -> Answer:
        """Answer the queries while vLLM's worker records its modules' tensors in `folder`.

        Return the first answer. Raise `Refusal` if the workers lack this adapter's extension, or if
        the trace fails.
        """
        if self._why_out_of_reach:
            raise Refusal(self._why_out_of_reach)
        try:
            self._in_workers("mm_conformance_trace", folder, [*scope.inside], scope.linears)
            answer = self._generate(list(map(_unknown_to_caches, queries)))[0]
        finally:
            problem = self._in_workers("mm_conformance_end_trace")[0]
        if problem:
            raise Refusal(problem)
        return answer

    def close(self) -> None:
        self._closing.set()

    def _in_workers(self, method: str, *arguments: Any) -> Any:
        """Call a method of `TowerTap` in each of vLLM's workers, and return their results."""
        return self.llm.collective_rpc(method, args=arguments)

    def _lora_request(self, query: Query) -> Any:
        return lora.request_for(self.setup, query)

    def _chosen_device(self) -> str:
        device, asked = self.device(), self.setup.device
        if asked and not same_device(asked, device):
            raise SetupError(
                f"--device: this vLLM runs on {device or 'no device'}, not on {asked}. "
                "Check the driver and the container's devices, or give --engine-python another."
            )
        if (index := (asked or "").partition(":")[2]) in ("", "0"):
            return device
        starting.choose_cards(index, self.setup.options)
        return f"{device}:{index}"

    def _roundings(self) -> tuple[str, ...]:
        """Return the words of `--declare` for the coarser arithmetic that this vLLM has chosen.

        Only the workers know all of it. Without this adapter's extension, the config must do.
        """
        cache = str(self.llm.llm_engine.vllm_config.cache_config.cache_dtype)
        words = {"fp8-kv"} if is_e4m3(cache) else set()
        if self.info.gives_embeddings:
            told = self._in_workers("mm_conformance_roundings", self.info.dtype)
            words.update(*told)
        return tuple(sorted(words))

    def _routing_notes(self) -> tuple[str, ...]:
        """Return a note on vLLM's capture of the routing, if the model is a mixture of experts.

        The adapter never turns that capture on by itself. vLLM gives up some kernels and features
        for it, so the run would not test the code that the user deploys.
        """
        if not self.prompter.active_experts or _ROUTING not in release.options():
            return ()
        if self.setup.options.get(_ROUTING):
            return (f"With {_ROUTING}, vLLM may use other kernels than it does without.",)
        return (
            f"vLLM was not asked for its routing, since that can change its kernels. For a second, "
            f"sharper run, pass --engine-option {_ROUTING}=true.",
        )

    def _with_audio_limits(self, info: EngineInfo) -> EngineInfo:
        """Return `info`, changed so that the harness resamples or decodes audio if vLLM cannot."""
        spared = []
        if not media.resamples():
            info, spared = replace(info, audio_rate=self.prompter.audio_rate), ["resample"]
        if not media.decodes_audio():
            info, spared = replace(info, decodes=("image",)), [*spared, "decode"]
        note = f"This vLLM cannot {' or '.join(spared)} all audio, so the harness did that for it."
        return replace(info, notes=(*info.notes, note)) if spared else info

    def _generate(self, queries: Sequence[Query]) -> list[Answer]:
        prompts, parameters, settings = self._requests(queries)
        if self.info.lora:
            settings["lora_request"] = list(map(self._lora_request, queries))
        before = self.totals()
        try:
            outputs = self._generate_together(prompts, parameters, settings | {"use_tqdm": False})
        except release.rejection() as error:
            raise Refusal(str(error)) from error
        counts = {name: count - before.get(name, 0) for name, count in self.totals().items()}
        return answers_of(outputs, self.top_k, counts.get("steps", 0), counts.get("preemptions"))

    def _requests(self, queries: Sequence[Query]) -> tuple[list[Any], list[Any], dict[str, Any]]:
        """Return vLLM's prompts and parameters for the queries, and their common keywords."""
        texts, specials = self.prompter.texts(queries)
        can_omit_specials = release.takes(self.llm.generate, "tokenization_kwargs")
        as_ids = not specials and not can_omit_specials
        prompts = [
            self._prompt(text, query, as_ids) | _salt_fields(query)
            for text, query in zip(texts, queries, strict=True)
        ]
        parameters = [sampling.parameters_for(query, self.top_k) for query in queries]
        settings: dict[str, Any] = {}
        if not specials and can_omit_specials:
            settings["tokenization_kwargs"] = {"add_special_tokens": False}
        return prompts, parameters, settings

    def _generate_together(
        self, prompts: list[Any], parameters: list[Any], settings: dict[str, Any]
    ) -> Any:
        """Submit all prompts while vLLM's scheduler is paused, and return their outputs.

        Without the pause, a fast card could finish one request while the next is being prepared,
        and nothing would be batched. A single prompt, or an old vLLM that cannot pause, gets a
        plain `generate` call.
        """
        if len(prompts) == 1 or not hasattr(self.llm, "enqueue"):
            return self.llm.generate(prompts, parameters, **settings)
        self.llm.sleep(level=0)
        try:
            self.llm.enqueue(prompts, parameters, **settings)
        finally:
            self.llm.wake_up(tags=["scheduling"])
        return self.llm.wait_for_completion(use_tqdm=False)

    def _prompt(self, text: str, query: Query, as_ids: bool) -> dict[str, Any]:
        """Return the prompt dict for vLLM, with the query's media and its templated prompt, `text`.

        The text is sent as token ids with `as_ids`, for a transcription model, and for a tokenizer
        with which vLLM would get other ids, such as Mistral's.
        """
        prompter, items = self.prompter, media.media_of(query)
        if prompter.transcribes:
            return {
                "encoder_prompt": {"prompt": "", "multi_modal_data": items},
                "decoder_prompt": {"prompt_token_ids": prompter.token_ids(text)},
            }
        # Mistral's tokenizer reads special tokens as words, and its processors expand nothing.
        is_mistrals = type(self.llm.get_tokenizer()).__name__.endswith("MistralTokenizer")
        if prompter.profile.prompt_as_ids or is_mistrals:
            ids = prompter.encode([query])["input_ids"][0].tolist()
            return {"prompt_token_ids": ids} | ({"multi_modal_data": items} if items else {})
        prompt: dict[str, Any] = {"prompt": text}
        if as_ids or getattr(prompter.tokenizer, "fix_mistral_regex", False):
            prompt = {"prompt_token_ids": prompter.token_ids(text)}
        if not items:
            return prompt
        # The family profile's defaults must not hide a mistake in the user's `mm_processor_kwargs`.
        users = self.setup.options.get("mm_processor_kwargs") or {}
        options = {
            name: value
            for name, value in prompter.options(query).items()
            if name in query.processor_options or name not in users
        }
        return prompt | {"multi_modal_data": items, "mm_processor_kwargs": options}

    def _lacks(self, config: Any) -> dict[str, str]:
        """Return a reason for each modality that the model takes but vLLM's port of it does not.

        The result is empty if vLLM cannot be asked.
        """
        try:
            supported = MULTIMODAL_REGISTRY.get_processing_info(config).get_supported_mm_limits()
        except Exception:  # This check is only an early warning: vLLM still refuses the requests.
            return {}
        missing = set(self.prompter.modalities) - {"text", *supported}
        return {name: f"vLLM takes no {name} for this model" for name in missing}


def _unknown_to_caches(query: Query) -> Query:
    """Return the query with a random cache salt, so that none of vLLM's caches can match it."""
    return replace(query, cache_salt=uuid.uuid4().hex)


def _salt_fields(query: Query) -> dict[str, Any]:
    """Return the prompt fields that keep vLLM's caches from matching this query with a query that
    has a different `cache_salt`. The result is empty if the query has no salt."""
    if query.cache_salt is None:
        return {}
    names: dict[str, list[str]] = {}
    # Embeddings bypass the encoder, and may be sent as one item for several pieces of media.
    for item in () if any(item.embeddings for item in query.media) else query.media:
        content = query.cache_salt, item, query.processor_options, query.tiles, query.lora
        names.setdefault(item.modality, []).append(digest(content))
    return {"cache_salt": query.cache_salt} | ({"multi_modal_uuids": names} if names else {})
