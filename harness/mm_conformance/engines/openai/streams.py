"""Runs a server's requests at the same time, each in a thread, and lets the caller drop any one."""

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from mm_conformance.engines.openai.client import Call
from mm_conformance.engines.openai.replies import Reply
from mm_conformance.protocol.engine import Answer
from mm_conformance.protocol.serving import Update

Ask = Callable[[Call, Reply, Callable[[], None]], Answer]
"""Sends one request and returns its answer.

It is given the call to make, the reply to fill, and a function to call after each streamed event.
"""


@dataclass(frozen=True)
class _Stream:
    thread: threading.Thread
    call: Call
    reply: Reply


@dataclass(frozen=True)
class Streams:
    """The requests that have been sent to a server and have not ended, by their names."""

    _open: dict[str, _Stream] = field(default_factory=dict)
    _updates: queue.SimpleQueue[Update] = field(default_factory=queue.SimpleQueue)

    def start(self, name: str, ask: Ask) -> None:
        """Send a request in a new thread, which reports the request's progress to `updates`."""
        reply = Reply()

        def report() -> None:
            self._updates.put(Update(name, reply.token_count))

        def work() -> None:
            try:
                answer = ask(call, reply, report)
            except Exception as error:
                self._updates.put(Update(name, reply.token_count, error=error))
            else:
                self._updates.put(Update(name, reply.token_count, answer))
            finally:
                call.is_sent.set()  # A request that could not be sent must not keep `drop` waiting.

        call = Call(on_accepted=report)
        self._open[name] = _Stream(threading.Thread(target=work, daemon=True), call, reply)
        self._open[name].thread.start()

    def updates(self) -> list[Update] | None:
        """Wait for news of any request, and return all that has come, or None if none is open."""
        if not self._open:
            return None
        updates = [self._updates.get()]
        while not self._updates.empty():
            updates.append(self._updates.get())
        # Only a request's latest update counts, so one that has finished cannot be dropped.
        latest = {update.name: update for update in updates if update.name in self._open}
        for update in latest.values():
            if update.answer or update.error:
                del self._open[update.name]
        return list(latest.values())

    def drop(self, name: str) -> Reply:
        """Close a request's connection, as a client that gives up does, and return its reply."""
        stream = self._open.pop(name)
        stream.call.hang_up()
        stream.thread.join()
        return stream.reply
