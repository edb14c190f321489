"""Lets long work in a worker say how far it is. Each report starts its deadline anew."""

from collections.abc import Callable

_listeners: list[Callable[[str], None]] = []


def report(text: str) -> None:
    for listener in _listeners:
        listener(text)


def listen(listener: Callable[[str], None]) -> None:
    _listeners[:] = [listener]
