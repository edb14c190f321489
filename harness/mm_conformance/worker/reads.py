"""Watches which of the user's files an adapter reads as it loads."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mm_conformance.protocol.commands import NAMED_BY

_WRITING = os.O_WRONLY | os.O_RDWR
_SYSTEM = re.compile(r"CERT|CA_BUNDLE|TOKEN|NETRC|^(GITHUB_|_$)")
_watches: list[dict[str, bool] | None] = []


@contextlib.contextmanager
def watching() -> Iterator[dict[str, bool]]:
    """Record the files that Python opens within the `with` block.

    The dict that is yielded maps each path to whether the file was only read, and never written.
    """
    opened: dict[str, bool] = {}
    if not _watches:
        sys.addaudithook(_on_event)  # An audit hook can never be removed, so add only one.
    _watches[:] = [opened]
    try:
        yield opened
    finally:
        _watches[:] = [None]


def settings_files(
    opened: Mapping[str, bool], adapter_location: str | None, options: Mapping[str, Any]
) -> dict[str, str]:
    """Pick out the opened files that lie beside the adapter, or that an option or a variable names.

    `opened` maps each path to whether the file was only read, and `adapter_location` is a plugin
    adapter's own file, or None. Python files beside the adapter are left out, and so are the
    system's variables, such as those for certificates and tokens. The result maps a name for each
    file to its path. The path is empty if the adapter wrote the file, since an adapter may write a
    cache at its first start and only read it at the next.
    """
    used = {path: path if only_read else "" for path, only_read in opened.items()}
    used = {path: read for path, read in used.items() if Path(path).is_file()}
    folder = Path(adapter_location).parent if adapter_location else None
    found = {
        Path(path).name: read
        for path, read in used.items()
        if Path(path).parent == folder and not path.endswith(".py")
    }
    # The system's own files, such as its certificates, differ from runner to runner.
    variables = {name: value for name, value in os.environ.items() if not _SYSTEM.search(name)}
    for name, value in _leaves("", {**variables, **options}):
        if "\0" not in value and (path := os.path.realpath(value)) in used:
            found[NAMED_BY + name] = used[path]
    return found


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    opened = _watches[0] if event in ("open", "os.rename") and _watches else None
    if opened is not None and event == "os.rename":  # An atomic write ends with a rename.
        opened[os.path.realpath(os.fsdecode(arguments[1]))] = False
    elif opened is not None and isinstance(arguments[0], str | os.PathLike):
        if str(arguments[0]).endswith(".pyc"):
            return  # An import opens thousands of these, and resolving their paths is slow.
        path = os.path.realpath(arguments[0])
        opened[path] = opened.get(path, True) and not arguments[2] & _WRITING


def _leaves(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, Mapping | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(f"{name}.{key}".lstrip("."), item)
