"""Faults of a gateway that stands before vLLM's server. proxy.py runs them."""

import json
from typing import Any, ClassVar

from proxy import Relay


class StaleBuffer(Relay):
    """A dropped request's buffer is not cleared, so the next request gets its messages."""

    stale: ClassVar[list[Any]] = []

    def on_hang_up(self, content: bytes) -> None:
        self.stale[:] = [json.loads(content)["messages"]]

    def body(self, content: bytes) -> bytes:
        if not self.stale:
            return content
        return json.dumps(json.loads(content) | {"messages": self.stale.pop()}).encode()
