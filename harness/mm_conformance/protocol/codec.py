"""Converts frozen dataclasses to plain data and back, checking the data against their annotations.

Workers run in interpreters that have only NumPy and Pillow, so no library can do this there.
"""

import base64
import dataclasses
import functools
import hashlib
import io
import json
import math
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

# Tables have one row for each step of an answer.
IdTable = Annotated[NDArray[np.int64], "i"]
LogprobTable = Annotated[NDArray[np.float64], "f"]
Array = Annotated[NDArray[Any], "any"]


class MalformedError(ValueError):
    """The data does not have the shape that its type promises."""


def to_data(value: Any, leaf: Callable[[Any], Any] = lambda value: value) -> Any:
    """Convert dataclasses, mappings and tuples to nested dicts and lists.

    Keys become strings. `leaf` is called on each other value, arrays included, except for the
    integers in a list or tuple.
    """
    if dataclasses.is_dataclass(value):
        return {f.name: to_data(getattr(value, f.name), leaf) for f in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): to_data(item, leaf) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) is int else to_data(item, leaf) for item in value]
    return leaf(value)


def json_leaf(value: Any) -> Any:
    """Convert a NumPy array or a float to a value that JSON can hold. Return others unchanged.

    JSON has no NaN or infinity, so those become strings. Arrays of 8-bit or 16-bit numbers are
    bulky, so they become an .npy file in base 64. Other arrays become lists, with floats rounded to
    7 decimals.
    """
    if isinstance(value, np.ndarray):
        if value.itemsize <= 2:
            np.save(file := io.BytesIO(), value, allow_pickle=False)
            return base64.b64encode(file.getvalue()).decode()
        if value.dtype.kind != "f":
            return value.tolist()
        rounded = np.round(value.astype(np.float64), 7)
        return rounded.tolist() if np.isfinite(rounded).all() else to_data(list(rounded), json_leaf)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def digest(value: Any) -> str:
    """Return a SHA-256 hash of the value's content in hex, which is the same on every machine.

    The value may nest dataclasses, arrays, bytes and JSON values. The order of keys does not count.
    """

    def leaf(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            return [item.dtype.str, item.shape, leaf(item.tobytes())]
        return hashlib.sha256(item).hexdigest() if isinstance(item, bytes) else item

    return hashlib.sha256(json.dumps(to_data(value, leaf), sort_keys=True).encode()).hexdigest()


def from_data(kind: type[T], data: Any) -> T:
    """Build a value of type `kind` from plain data. Raise `MalformedError` if that fails."""
    return typing.cast(T, _reader(typing.cast(Any, kind))(data))


@functools.cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return lambda data: data
    if origin is Annotated:
        return functools.partial(_read_array, arguments[1])
    if origin is Literal:
        return lambda data: data if data in arguments else _reject(data, f"one of {arguments}")
    if origin in (typing.Union, types.UnionType):
        present = [argument for argument in arguments if argument is not type(None)]
        read = _reader(present[0]) if len(present) == 1 else lambda data: _expect(data, *present)
        optional = len(present) < len(arguments)
        return lambda data: None if data is None and optional else read(data)
    if origin is tuple:
        read_item = _reader(arguments[0])
        return lambda data: tuple(map(read_item, _expect(data, list)))
    if origin is dict:
        read_value = _reader(arguments[1])
        return lambda data: {key: read_value(item) for key, item in _expect(data, dict).items()}
    if dataclasses.is_dataclass(kind):
        return _dataclass_reader(kind)
    if kind is float:
        return _read_float
    return lambda data: data if type(data) is kind else _reject(data, kind.__name__)


def _dataclass_reader(kind: Any) -> Callable[[Any], Any]:
    hints = typing.get_type_hints(kind, include_extras=True)
    readers: dict[str, Callable[[Any], Any]] = {}

    def read(data: Any) -> Any:
        if not readers:  # They are made on first use, since a class may hold its own type.
            readers.update({f.name: _reader(hints[f.name]) for f in dataclasses.fields(kind)})
        fields = {}
        for name, item in _expect(data, dict).items():
            if name not in readers:
                raise MalformedError(f"{kind.__name__} has no field {name!r}")
            try:
                fields[name] = readers[name](item)
            except MalformedError as error:
                raise MalformedError(f"{name}: {error}") from None
        try:
            return kind(**fields)
        except (TypeError, ValueError) as error:
            raise MalformedError(str(error)) from None

    return read


def _read_float(data: Any) -> float:
    try:
        return float(data if data in ("nan", "inf", "-inf") else _expect(data, int, float))
    except OverflowError:
        return _reject(data, "a number")


def _read_array(content: str, data: Any) -> NDArray[Any]:
    if isinstance(data, str):
        try:
            npy: Any = np.lib.format  # This module has type hints only from NumPy 2.4.
            data = npy.read_array(io.BytesIO(base64.b64decode(data)), allow_pickle=False)
        except Exception:  # An .npy header is parsed as Python, which can raise nearly anything.
            _reject(data, "an array")
    if content == "any":
        return typing.cast(NDArray[Any], _expect(data, np.ndarray))
    try:
        table = np.asarray(data, dtype=np.float64 if content == "f" else None)
    except (TypeError, ValueError, OverflowError):
        return _reject(data, "a table of numbers")
    if table.shape == (0,):
        table = table.reshape(0, 0)
    if table.ndim != 2 or (table.size and content == "i" and table.dtype.kind != "i"):
        _reject(data, "a table with rows of equal length")
    return table if content == "f" else table.astype(np.int64)


def _expect(data: Any, *kinds: Any) -> Any:
    return data if type(data) in kinds else _reject(data, " or ".join(k.__name__ for k in kinds))


def _reject(data: Any, expected: str) -> typing.NoReturn:
    raise MalformedError(f"expected {expected}, got {data!r:.60}")
