"""Shares the KV cache of a prompt's prefix among passes, and among runs.

A prefix holds the media, so it is most of a prompt. It stays the same when the answers change.
"""

from typing import Any

import transformers

from mm_conformance.protocol.codec import digest
from mm_conformance.protocol.reference import Mistake
from mm_conformance.reference import forward
from mm_conformance.reference.disk_cache import DiskCache
from mm_conformance.reference.memo import fingerprint
from mm_conformance.reference.recent import RecentResults

_MOST_BYTES = 96 << 20


class Prefixes:
    """Remembers prefixes' KV caches, the latest in memory and more in `disk`, if there is one."""

    def __init__(self, disk: DiskCache | None) -> None:
        self._recent, self._disk = RecentResults(_MOST_BYTES), disk

    def cache_for(
        self, model: Any, start: dict[str, Any], variant: str, mistake: Mistake | None
    ) -> Any:
        """Return the KV cache for the inputs `start`, and compute it unless it is remembered.

        `variant` names the model's precision, weights and adapter, and `mistake` is the one that
        the model is now making on purpose. The caller must not change the result.
        """
        # The key has the model's inputs and not the media, since blank pictures of many sizes
        # become the same input.
        key = digest([variant, mistake, fingerprint(sorted(start.items()))])
        disk = None if mistake else self._disk

        def fetched() -> Any:
            if disk and (layers := disk.get(key, "spare", model.device)) is not None:
                cache = transformers.DynamicCache()
                for number, (keys, values) in enumerate(layers):
                    cache.update(keys, values, number)
                return cache
            cache = forward.prefix_cache(model, start)
            if disk and _is_plain(cache):
                disk.put(key, "spare", [[layer.keys, layer.values] for layer in cache.layers])
            return cache

        return self._recent.get(key, fetched)


def _is_plain(cache: Any) -> bool:
    """Return whether keys and values are all that the cache holds, unlike a sliding window's."""
    kinds = {type(layer).__name__ for layer in getattr(cache, "layers", ())}
    return type(cache) is transformers.DynamicCache and kinds == {"DynamicLayer"}
