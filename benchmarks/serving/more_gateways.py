"""Faults of a gateway that mixes up its streams. proxy.py runs them."""

import json
import threading
from collections.abc import Iterator
from typing import ClassVar

from proxy import Relay


class SharedLookAhead(Relay):
    """A stream without logprobs is held back by one token, in a buffer that all streams share.

    A gateway looks ahead like this to find stop strings. A stream that is alone gets its own tokens
    back in order, but streams that overlap get each other's.
    """

    _held: ClassVar[list[bytes]] = []
    _lock: ClassVar[threading.Lock] = threading.Lock()
    _looks_ahead = False

    def body(self, content: bytes) -> bytes:
        request = json.loads(content)
        self._looks_ahead = bool(request.get("stream") and not request.get("logprobs"))
        return content

    def lines(self, reply: Iterator[bytes]) -> Iterator[bytes]:
        return self._held_back(reply) if self._looks_ahead else reply

    def on_hang_up(self, content: bytes) -> None:
        if self._looks_ahead:
            self._exchange()

    def _held_back(self, reply: Iterator[bytes]) -> Iterator[bytes]:
        for line in filter(bytes.strip, reply):
            event = line + b"\n"
            choices = json.loads(line[6:]).get("choices") if line.startswith(b"data: {") else None
            if choices and choices[0].get("finish_reason"):
                yield from (*self._exchange(), event)
            elif choices and choices[0].get("token_ids"):
                yield from self._exchange(event)
            else:
                yield event

    def _exchange(self, *events: bytes) -> list[bytes]:
        """Put these events into the buffer, and return what it held."""
        with self._lock:
            held, self._held[:] = list(self._held), events
        return held
