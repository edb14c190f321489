"""Runs a transformers model that the caller has loaded, and leaves it as it was."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from mm_conformance.engines.transformers import own_settings
from mm_conformance.engines.transformers.target import TransformersEngine
from mm_conformance.families.files import reachable_source
from mm_conformance.families.generation import generate
from mm_conformance.families.prompting import Prompter
from mm_conformance.protocol.codec import Array
from mm_conformance.protocol.engine import Answer, EngineInfo, Refusal, Setup, SetupError
from mm_conformance.protocol.query import Query


class LoadedTransformers(TransformersEngine):
    """The `transformers` engine on an existing model, which may be moved or cast between runs."""

    mm_conformance_name = "transformers"

    def __init__(self, loaded: Any, model: str | None) -> None:
        if not (name := model or loaded.name_or_path):
            raise SetupError("this model was not loaded from a checkpoint. Give one as `model`.")
        if not loaded.can_generate():
            raise SetupError(f"a {type(loaded).__name__} generates no text. Give one that does.")
        commit = None if model else getattr(loaded.config, "_commit_hash", None)
        is_remote = type(loaded).__module__.startswith("transformers_modules.")
        self.model = loaded
        self.setup = Setup(*reachable_source(name, commit), trust_remote_code=is_remote)
        self.prompter = Prompter(self.setup)
        if hasattr(self.prompter.profile.override_module(), "adapt"):
            raise SetupError(
                f"a {type(loaded).__name__} can be driven only after changes to it. Let the run "
                'load its own, with the engine "transformers".'
            )

    @property
    def info(self) -> EngineInfo:  # type: ignore[override]
        usual, is_compiled = self._described(), own_settings.is_compiled(self.model)
        return replace(
            usual,
            lora=_has_adapter(self.model),
            # A hook puts the embeddings in place, and only in the first forward pass.
            takes_embeddings=not is_compiled and own_settings.cache_of(self.model) != "none",
            switches=(*usual.switches, *([own_settings.NO_COMPILING] if is_compiled else [])),
            notes=tuple(own_settings.notes_on(self.model)),
        )

    def begin_run(self, setup: Setup) -> None:
        """Take the run's settings. The model keeps no cache between calls, so none is emptied."""
        own_settings.check_cache(self.model)
        is_cut = setup.layers == self.model.config.get_text_config().num_hidden_layers
        self.setup = replace(self.setup, top_k=setup.top_k, layers=setup.layers if is_cut else None)

    def embed(self, query: Query) -> dict[str, Array]:
        with _for_inference(self.model):
            return super().embed(query)

    def _batch(self, queries: Sequence[Query]) -> list[Answer]:
        self._switch_adapter(queries[0])
        with _for_inference(self.model):
            return generate(
                self.model,
                self.prompter,
                queries,
                self.setup.top_k,
                tells_routing=not own_settings.is_compiled(self.model),
                **own_settings.kept_settings(self.model),
            )

    def _switch_adapter(self, query: Query) -> None:
        if not query.lora and _has_adapter(self.model):
            raise Refusal(
                "a loaded model's adapter is never switched off. Exclude the cases that ask for "
                "the base model"
            )


def _has_adapter(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


@contextlib.contextmanager
def _for_inference(model: Any) -> Iterator[None]:
    """Switch dropout off in the block. Then restore that, and the model's generation config."""
    training = [module for module in model.modules() if module.training]
    generation_config = model.generation_config
    try:
        for module in training:
            module.training = False
        yield
    finally:
        model.generation_config = generation_config
        for module in training:
            module.training = True
