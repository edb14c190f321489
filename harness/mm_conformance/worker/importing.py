"""Imports an adapter's class in a worker, as quickly and as early as is safe."""

import gc
import importlib
import os
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from mm_conformance.protocol.commands import Adapter
from mm_conformance.protocol.engine import SetupError
from mm_conformance.worker.adapters import make_importable
from mm_conformance.worker.reads import watching
from mm_conformance.worker.spinning import spin_longer_if_undisturbed

IMPORTS_FIRST = "MM_CONFORMANCE_IMPORTS_FIRST"
"""The variable that names a built-in adapter's module for a worker to import as it starts."""


@dataclass(frozen=True)
class EarlyImport:
    """What came of the import that a worker made before its first command."""

    opened: dict[str, bool] = field(default_factory=dict)
    """The files that the import opened, as `watching` gives them."""
    error: Exception | None = None
    """What the import raised. A second import of a half-imported library would hide this."""
    seconds: float = 0


def import_early() -> EarlyImport:
    """Import the module that the harness has named in `IMPORTS_FIRST`, if it has named one."""
    if not (module := os.environ.pop(IMPORTS_FIRST, None)):
        return EarlyImport()
    started = time.monotonic()
    try:
        with watching() as opened:
            _without_collecting(module)
    except Exception as error:
        return EarlyImport(error=error)
    return EarlyImport(opened, seconds=time.monotonic() - started)


def class_of(adapter: Adapter) -> Any:
    """Import the adapter's module, and return its class. Raise `SetupError` if it has none."""
    spin_longer_if_undisturbed()
    make_importable(adapter.module, adapter.location)
    load = _without_collecting if adapter.is_built_in else importlib.import_module
    kind = getattr(load(adapter.module), adapter.attribute, None)
    if kind is None:
        raise SetupError(f"{adapter.module} has no {adapter.attribute}. Check the name.")
    return kind


def _without_collecting(module: str) -> Any:
    """Import a module with the garbage collector off, and keep the collector off its objects.

    Walking through the million objects of torch and transformers takes a fifth of their import.
    """
    if module in sys.modules:
        return sys.modules[module]
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()
