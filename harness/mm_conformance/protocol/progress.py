"""Lets long work in a worker report its progress. Each report restarts the command's deadline."""

from collections.abc import Callable

_listeners: list[Callable[[str], None]] = []


def report(text: str) -> None:
    for listener in _listeners:
        listener(text)


def listen(listener: Callable[[str], None]) -> None:
    """Send every later progress report to `listener`, in place of any earlier listener."""
    _listeners[:] = [listener]
