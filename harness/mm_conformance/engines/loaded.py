"""Makes an engine of a `vllm.LLM` or a transformers model that the caller has loaded."""

from typing import Any, cast

from mm_conformance.errors import InputError
from mm_conformance.protocol.engine import Engine, SetupError


def adapt(loaded: Any, *, model: str | None = None, lora: Any = None) -> Engine:
    """Return an engine for `assert_conforms` or `Target(engine=...)`, which runs on `loaded`.

    `loaded` is a `vllm.LLM` or a transformers model. Its device and dtype are read from it, and it
    is never loaded again, closed or left changed.

    Prompts are built with the chat template and processor of the checkpoint that it was loaded
    from. If that has none, `model` names a folder or a Hugging Face id that has. For vLLM, `lora`
    is a `LoRARequest` to send with each request. Raise `InputError` if `loaded` cannot be tested.
    """
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(loaded).__mro__}
    source = None if model is None else str(model)
    try:
        if ("vllm", "LLM") in kinds:
            from mm_conformance.engines.vllm.loaded import LoadedVllm

            return LoadedVllm(loaded, source, lora)
        if ("transformers", "PreTrainedModel") in kinds:
            from mm_conformance.engines.transformers.loaded import LoadedTransformers

            if lora is not None:
                raise SetupError("`lora` is for vLLM. Load the adapter into the model instead.")
            return cast(Engine, LoadedTransformers(loaded, source))
    except SetupError as error:
        raise InputError(f"adapt: {error}") from None
    raise InputError(
        f"adapt: this {type(loaded).__name__} is neither a vllm.LLM nor a transformers model. If "
        "it wraps one, pass that. Any other engine needs an `info` attribute and a `generate` "
        "method, as docs/plugins.md shows, and then no `adapt`."
    )
