"""What an engine adapter is written against. Only the names in `__all__` are public."""

from mm_conformance.engines.greedy import greedy_decode
from mm_conformance.engines.protocol import (
    Answer,
    Engine,
    EngineInfo,
    Refusal,
    Setup,
    SetupError,
    read_options,
)
from mm_conformance.query import Media, Message, Query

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
    "greedy_decode",
    "read_options",
]
