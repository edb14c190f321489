"""A fault of a gateway that lets equal requests share one stream. proxy.py runs it."""

import json
from collections.abc import Iterator
from typing import ClassVar

from proxy import Relay


class LateJoiner(Relay):
    """A request that equals one under way joins its stream, but is not sent the tokens so far.

    It is answered separately here and loses as many tokens, which has the same effect.
    """

    _sent: ClassVar[dict[bytes, list[bytes]]] = {}
    _content = b""

    def body(self, content: bytes) -> bytes:
        self._content = content
        return content

    def lines(self, reply: Iterator[bytes]) -> Iterator[bytes]:
        own: list[bytes] = []
        sent = self._sent.setdefault(self._content, own)
        missed = sum(map(_tokens_in, list(sent)))
        try:
            for line in reply:
                if missed > 0 and (count := _tokens_in(line)):
                    missed -= count
                else:
                    own.append(line)
                    yield line
        finally:
            if sent is own:
                del self._sent[self._content]


def _tokens_in(line: bytes) -> int:
    """Count the tokens in a line of a stream. Those that end the answer are never missed."""
    choices = json.loads(line[6:]).get("choices") if line.startswith(b"data: {") else None
    if not choices or choices[0].get("finish_reason"):
        return 0
    return len(choices[0].get("token_ids") or ())
