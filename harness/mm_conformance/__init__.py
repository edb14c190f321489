"""Check that an inference engine still computes a multimodal language model.

Only the names in `__all__` are public. They load on first use, because workers import this file
in interpreters that lack the harness's libraries.
"""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mm_conformance.api import judge_recording, load_cases, run_cases
    from mm_conformance.cases.model import Case
    from mm_conformance.config import Config, Target, load_config
    from mm_conformance.errors import ConformanceError, InputError
    from mm_conformance.judge.verdicts import CaseResult, Results
    from mm_conformance.policy import KnownFailure, Policy
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        modules = (importlib.import_module(f"{__name__}.{home}") for home in _HOMES)
        return next(getattr(module, name) for module in modules if hasattr(module, name))


__all__ = [
    "Case",
    "CaseResult",
    "Config",
    "ConformanceError",
    "InputError",
    "KnownFailure",
    "Policy",
    "Results",
    "Target",
    "judge_recording",
    "load_cases",
    "load_config",
    "run_cases",
]
_HOMES = ("errors", "policy", "config", "judge.verdicts", "cases.model", "api")
# The first release's module names, which plugins and settings may still use.
_NOW_AT = {
    "query": "protocol.query",
    "precision": "protocol.precision",
    "engines.protocol": "protocol.engine",
    "engines.scoring": "protocol.reference",
    "engines.greedy": "protocol.greedy",
    "engines.prompting": "families.prompting",
    "engines.transformers.devices": "families.devices",
    "engines.transformers.generation": "families.generation",
    "engines.transformers.loading": "families.loading",
    "engines.transformers.reference": "reference.transformers",
    "engines.fms.reference": "reference.fms",
}


class _MovedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Gives the very same module under its old name, so that its classes stay the same ones."""

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        is_moved = name.startswith(f"{__name__}.") and name.partition(".")[2] in _NOW_AT
        return importlib.util.spec_from_loader(name, self) if is_moved else None

    def exec_module(self, module: ModuleType) -> None:
        now = _NOW_AT[module.__name__.partition(".")[2]]
        sys.modules[module.__name__] = importlib.import_module(f"{__name__}.{now}")


sys.meta_path.append(_MovedModules())
