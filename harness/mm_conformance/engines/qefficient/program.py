"""What every stage offers: graphs with the inputs and outputs of QEfficient's export."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from mm_conformance.protocol.codec import Array


class Graph(Protocol):
    def run(self, values: Mapping[str, Array]) -> dict[str, Array]:
        """As on the card, the KV cache and the inputs that are left out stay as they were."""


@dataclass(frozen=True)
class Shapes:
    prompt_len: int
    ctx_len: int
    slots: int | None
    """None without continuous batching."""
    drafts: int
    """The speculative tokens that a step takes beside the real one."""


@dataclass(frozen=True)
class Program:
    encoder: Graph | None
    decoder: Graph
    shapes: Shapes
    device: str
    dtype: str
    layers: int
