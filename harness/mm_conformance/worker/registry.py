"""Finds the adapter class of an engine or a reference by name, without importing the adapter."""

import importlib.metadata
import importlib.util
from pathlib import Path
from typing import Literal

from mm_conformance.errors import InputError
from mm_conformance.inputs.schemas import suggest
from mm_conformance.protocol.commands import Adapter
from mm_conformance.settings.target import Target

Role = Literal["engine", "reference"]


def installed(role: Role) -> dict[str, str]:
    """Return the `module:Class` of each installed adapter for the role, by entry point name."""
    points = importlib.metadata.entry_points(group=f"mm_conformance.{role}s")
    return {point.name: point.value for point in points}


def adapter_of(target: Target) -> Adapter:
    """Return where a worker finds the target's adapter. Raise `InputError` if that is unknown."""
    if target.is_loaded:
        return Adapter(f"{__package__}.loaded", target.engine_name, None)
    return find_adapter(target.engine_name, "engine")


def find_adapter(name: str, role: Role) -> Adapter:
    """Return where to import the adapter `name` from, without importing it.

    `name` is the name of an entry point, `module:Class` or `file.py:Class`. Raise `InputError` for
    an unknown entry point or a missing file. A wrong module or class shows only when a worker loads
    it.
    """
    # Listing the entry points reads every installed package's metadata, and a file needs none.
    known = {} if name.rpartition(":")[0].endswith(".py") else installed(role)
    module, _, attribute = known.get(name, name).rpartition(":")
    if name.rstrip(":").endswith(".py"):
        raise InputError(f"--{role}: name the class too, as in {name.rstrip(':')}:MyClass.")
    if not module or not attribute:
        raise InputError(f"--{role}: {name!r} is unknown. {suggest(name, known)}")
    if module.endswith(".py"):
        if not Path(module).is_file():
            raise InputError(
                f"--{role}: there is no file {module}. Check the path, or write it as "
                "docs/plugins.md shows."
            )
        return Adapter(f"_adapter_{Path(module).stem}", attribute, str(Path(module).resolve()))
    try:
        spec = importlib.util.find_spec(module.partition(".")[0])
    except ValueError:
        spec = None
    return Adapter(module, attribute, spec.origin if spec else None)
