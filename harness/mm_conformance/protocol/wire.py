"""The format of messages on a worker's pipes: a length, JSON, and each array's raw bytes."""

import json
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from mm_conformance.protocol.codec import MalformedError, to_data

_MAGIC = b"mmc1"
_PREFIX = struct.Struct("<4sQ")
_LARGEST_PART = 1 << 32
# No field name starts with a NUL.
_BLOB, _AGAIN = "\0blob", "\0again"


def pack(message: Any) -> list[bytes]:
    """Return the pieces to write for a message: its length and JSON, then each array's bytes."""
    blobs: list[bytes] = []
    # The passes for one answer all hold the same media, which is sent once. Each array is kept
    # here beside its number, so that no other array can get its id.
    sent: dict[int, tuple[int, Any]] = {}

    def leaf(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray):
            if id(value) in sent:
                return {_AGAIN: sent[id(value)][0]}
            sent[id(value)] = len(sent), value
            blobs.append(value.tobytes())
            return {_BLOB: [value.dtype.str, value.shape]}
        if isinstance(value, bytes):
            blobs.append(value)
            return {_BLOB: [None, [len(value)]]}
        return value

    head = json.dumps(to_data(message, leaf)).encode()
    return [_PREFIX.pack(_MAGIC, len(head)) + head, *blobs]


def unpack(read: Callable[[int], bytearray]) -> Any:
    """Read one message, and return it as plain data with its arrays restored.

    Raise `MalformedError` if the bytes are not a valid message. `read(n)` must return exactly `n`
    bytes, or raise.
    """
    arrays: list[Any] = []

    def read_part(size: int) -> bytearray:
        if not 0 <= size <= _LARGEST_PART:
            raise MalformedError(f"a part of {size} bytes")
        return read(size)

    def restore(holder: dict[str, Any]) -> Any:
        if _AGAIN in holder:
            return arrays[holder[_AGAIN]].copy()  # An engine may change its input in place.
        if _BLOB not in holder:
            return holder
        kind, shape = holder[_BLOB]
        if kind is None:
            return bytes(read_part(shape[0]))
        dtype = np.dtype(kind)
        content = read_part(math.prod(shape) * dtype.itemsize)
        arrays.append(np.frombuffer(content, dtype).reshape(shape))
        return arrays[-1]

    magic, size = _PREFIX.unpack(read(_PREFIX.size))
    if magic != _MAGIC:
        raise MalformedError("bytes that are no message")
    try:
        return json.loads(read_part(size), object_hook=restore)
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise MalformedError(str(error)) from None
