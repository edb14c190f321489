"""What an engine adapter is written against. Public: `Prompter` and the names in `__all__`."""

import importlib
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from mm_conformance.families.prompting import Prompter as Prompter
else:

    def __getattr__(name):
        """`Prompter` loads on first use, since it needs transformers and an engine may not."""
        if name != "Prompter":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module("mm_conformance.families.prompting").Prompter


# Without `Prompter`, which is public too, so that `import *` needs no transformers.
__all__ = [
    "Answer",
    "Engine",
    "EngineInfo",
    "Media",
    "Message",
    "Query",
    "Refusal",
    "Setup",
    "SetupError",
    "Switch",
    "greedy_decode",
    "read_options",
]
