"""Check that an inference engine still computes a multimodal language model.

Only the names in `__all__` are public. They load on first use, because workers import this file
in interpreters that lack the harness's libraries.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mm_conformance.api import judge_recording, load_cases, run_cases
    from mm_conformance.cases.model import Case
    from mm_conformance.errors import ConformanceError, InputError
    from mm_conformance.results.case import CaseResult
    from mm_conformance.results.run import Results
    from mm_conformance.settings.config import Config
    from mm_conformance.settings.loading import load_config
    from mm_conformance.settings.policy import KnownFailure, Policy
    from mm_conformance.settings.target import Target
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
_HOMES = (
    "errors",
    "settings.policy",
    "settings.config",
    "settings.loading",
    "results.case",
    "results.run",
    "cases.model",
    "api",
)
