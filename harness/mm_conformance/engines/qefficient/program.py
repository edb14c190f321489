"""The interface that all QEfficient stages share: graphs with the export's inputs and outputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from mm_conformance.protocol.codec import Array


class StatefulGraph(Protocol):
    """A vision encoder or a decoder that keeps its state between calls, as it does on the card."""

    def run(self, values: Mapping[str, Array]) -> dict[str, Array]:
        """Run the graph with these inputs, and return its outputs by name.

        The KV cache, and any input that is left out, keep their values from the previous call.
        """


@dataclass(frozen=True)
class Shapes:
    """The fixed sizes that a QEfficient program is built for."""

    prompt_len: int
    """The number of tokens in each chunk of a prompt's prefill."""
    ctx_len: int
    """The number of tokens that the KV cache holds for each request."""
    slots: int | None
    """The number of requests that can be decoded at once, or None without continuous batching."""
    drafts: int
    """The number of speculative tokens that a decoding step takes beside the real token."""


@dataclass(frozen=True)
class Program:
    """A model that is ready to run at one of QEfficient's stages."""

    encoder: StatefulGraph | None
    """The vision encoder, or None if the model has no separate graph for images."""
    decoder: StatefulGraph
    shapes: Shapes
    device: str
    dtype: str
    layers: int
