"""Separates the engines that a caller has loaded from the settings of a run.

Settings are checked, compared and recorded as plain data. So each such engine is taken out of its
`Target`, which gets the engine's name and the dtype that the engine reports.
"""

import os
from dataclasses import replace
from typing import Any

from mm_conformance.errors import InputError
from mm_conformance.protocol.engine import UNKNOWN, EngineInfo
from mm_conformance.protocol.precision import DTYPES, Precision
from mm_conformance.settings.config import Config
from mm_conformance.settings.target import Target

LoadedEngines = dict[tuple[str | None, str], Any]
"""The loaded engines of a run, by the `name` of their model's config and their target's label."""
_FINER_THAN = {"bfloat16": ("float16", "float32"), "float16": ("float32",)}


def without_engines(config: Config) -> tuple[Config, LoadedEngines]:
    """Return the config with a name in place of each loaded engine, and those engines.

    Raise `InputError` if such an object is no engine, has settings that only a start can apply, or
    computes less precisely than its target asks. Any other mistake in the config is left for
    `checked_settings` to report.
    """
    if not isinstance(config, Config):
        return config, {}
    engines: LoadedEngines = {}

    def target_of(target: Any) -> Any:
        if not isinstance(target, Target):
            return target
        if isinstance(target.engine, str | os.PathLike | None):
            return replace(target, is_loaded=False)
        named = _named(target)
        engines[config.name, named.label] = target.engine
        return named

    def model_of(model: Any) -> Any:
        named, own = without_engines(model)
        engines.update(own)
        return named

    def each(change: Any, items: Any) -> Any:
        return tuple(map(change, items)) if isinstance(items, list | tuple) else items

    targets, models = each(target_of, config.targets), each(model_of, config.models)
    return replace(config, targets=targets, models=models), engines


def _named(target: Target) -> Target:
    engine: Any = target.engine
    kind, info = type(engine), getattr(engine, "info", None)
    if isinstance(engine, type):
        raise InputError(f"engine: {engine.__name__} is a class. Give an instance, or a name.")
    if not isinstance(info, EngineInfo) or not callable(getattr(engine, "generate", None)):
        raise InputError(
            f"engine: this {kind.__name__} has no `EngineInfo` as `info`, or no `generate` method. "
            "Pass a vllm.LLM or a transformers model through mm_conformance.engines.adapt."
        )
    for name in ("model", "options", "env", "python"):
        if getattr(target, name):
            raise InputError(
                f"Target: {name} cannot apply to an engine that is already loaded. Leave it out."
            )
    dtype = target.dtype if info.dtype == UNKNOWN else info.dtype
    if dtype not in DTYPES:
        raise InputError(f"engine: it computes in {dtype}. Load it in one of: {', '.join(DTYPES)}.")
    if target.dtype in _FINER_THAN.get(dtype, ()):
        raise InputError(
            f"Target: the engine computes in {dtype}, not in {target.dtype}. Load it in "
            f"{target.dtype}, or leave `dtype` out."
        )
    declare = (*target.declare, "tf32") if _may_use_tf32(info) else target.declare
    name = getattr(kind, "mm_conformance_name", kind.__name__)
    return replace(target, engine=name, dtype=dtype, declare=declare, is_loaded=True)


def _may_use_tf32(info: EngineInfo) -> bool:
    """Return whether the engine runs float32 on an NVIDIA card, in a process that allows TF32.

    A worker starts with variables that switch TF32 off, which is too late for a loaded engine.
    """
    is_off = Precision().variables.items() <= os.environ.items()
    return info.dtype == "float32" and "cuda" in str(info.device) and not is_off
