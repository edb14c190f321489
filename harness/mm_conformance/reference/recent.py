"""Results that several passes share, each computed by the first pass that wants it."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from mm_conformance.reference.sweep import wait_until


class RecentResults:
    """A cache of the most recently used results, whose tensors take up to `most_bytes`.

    The latest result always stays, whatever its size.
    """

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._results: OrderedDict[str, tuple[Any, int]] = OrderedDict()
        self._under_way: set[str] = set()

    def get(self, key: str, compute: Callable[[], Any]) -> Any:
        """Return the result for `key`, and compute it first if it is not cached.

        If another pass of the same `WeightSweep` is computing the result, wait for that pass.
        """
        wait_until(lambda: key not in self._under_way)
        if key not in self._results:
            self._under_way.add(key)
            try:
                result = compute()
            finally:
                self._under_way.remove(key)
            self._results[key] = result, sum(part.nbytes for part in tensors_in(result))
        self._results.move_to_end(key)
        while (
            len(self._results) > 1
            and sum(size for _, size in self._results.values()) > self._most_bytes
        ):
            self._results.popitem(last=False)
        return self._results[key][0]


def tensors_in(value: Any) -> Iterator[Any]:
    """Yield every tensor in a value, looking into dicts, lists, tuples and transformers' caches."""
    if torch.is_tensor(value):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
    elif type(value).__module__.startswith("transformers.cache_utils"):
        yield from tensors_in(vars(value))
