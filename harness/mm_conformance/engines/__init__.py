"""The built-in engine adapters, and the API for writing an adapter as a plugin.

An adapter lets the harness drive one inference stack. The public names are `Prompter` and those in
`__all__`.
"""

import importlib
from typing import TYPE_CHECKING

from mm_conformance.engines.loaded import adapt
from mm_conformance.protocol.engine import (
    Answer,
    Engine,
    EngineInfo,
    Refusal,
    Setup,
    SetupError,
    Switch,
    read_options,
)
from mm_conformance.protocol.greedy import greedy_decode
from mm_conformance.protocol.query import Media, Message, Query
from mm_conformance.protocol.sampling import SamplerInfo, Sampling
from mm_conformance.protocol.serving import ServingEngine, Update

if TYPE_CHECKING:
    from mm_conformance.families.prompting import Prompter as Prompter
else:

    def __getattr__(name):
        """Import `Prompter` on first use, since it needs transformers, which an engine may lack."""
        if name != "Prompter":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module("mm_conformance.families.prompting").Prompter


# `Prompter` is public too. It is left out so that `import *` works without transformers.
__all__ = [
    "Answer",
    "Engine",
    "EngineInfo",
    "Media",
    "Message",
    "Query",
    "Refusal",
    "SamplerInfo",
    "Sampling",
    "ServingEngine",
    "Setup",
    "SetupError",
    "Switch",
    "Update",
    "adapt",
    "greedy_decode",
    "read_options",
]
