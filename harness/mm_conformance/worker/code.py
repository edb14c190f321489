"""Says which code an adapter runs: the source that can be edited, and installed versions."""

import contextlib
import hashlib
import importlib.util
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from mm_conformance.protocol.commands import ADAPTER_CODE
from mm_conformance.protocol.engine import versions_of

_OWN = "mm_conformance"
_OWN_DATA = "profiles.json"
_IMPORT = re.compile(rb"(?m)^[ \t]*(?:from +(\w+)|import +([\w., ]+))")
# A model's remote code counts with its files, and the others are no part of any engine.
_BYSTANDERS = ("transformers_modules", "sitecustomize", "usercustomize")


def code_of(adapter_module: str, also: Iterable[str] = ()) -> dict[str, str]:
    """By top-level name, a hash of the source or else the installed version. Imports nothing.

    It follows the adapter's imports, those within functions too, and starts from `also` as well.
    A whole package counts, so no file can move out of it.
    """
    adapter = adapter_module.partition(".")[0]
    found: dict[str, str] = {}
    pending, seen = [adapter, _OWN, *also], {*sys.stdlib_module_names, *_BYSTANDERS}
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        roots = _roots(name)
        if not roots or (name not in (adapter, _OWN) and is_installed(name)):
            found |= versions_of(name)
            continue
        sources = _sources(roots)
        hashes = (hashlib.sha256(place.encode() + text).digest() for place, text in sources)
        found[ADAPTER_CODE if name == adapter != _OWN else name] = hashlib.sha256(
            b"".join(hashes)
        ).hexdigest()
        pending += [] if name == _OWN else [n for _, text in sources for n in _imports(text)]
    return found


def reference_code(adapter_module: str, libraries: Sequence[str]) -> dict[str, str]:
    """With these libraries' versions, and the source of those that run from a checkout."""
    checkouts = [n for n in libraries if not is_installed(n) and len(_sources(_roots(n))) > 1]
    return versions_of(*libraries) | code_of(adapter_module, checkouts)


def loaded_code(adapter_module: str, libraries: Iterable[str]) -> dict[str, str]:
    """With all that is loaded from a checkout, or that is named after one of the libraries."""
    names = {name.partition(".")[0] for name in list(sys.modules) if not name.startswith("_")}
    kin = tuple(library.replace("-", "_") for library in libraries)
    return code_of(adapter_module, [n for n in names if n.startswith(kin) or not is_installed(n)])


def loaded_files() -> dict[str, str]:
    """By module, the source that has been imported from anywhere but the installed packages."""
    ignored = {*sys.stdlib_module_names, *_BYSTANDERS, _OWN}
    modules = {name: m for name, m in list(sys.modules.items()) if not name.startswith("_")}
    tops = {name.partition(".")[0] for name in modules} - ignored
    local = {top for top in tops if not is_installed(top)}
    files = {n: vars(m).get("__file__") for n, m in modules.items() if n.partition(".")[0] in local}
    return {name: file for name, file in files.items() if file and Path(file).is_file()}


def imported_paths(also: Iterable[str]) -> dict[str, str]:
    """The folder or file of each library that has been imported, and of `also`. Imports nothing."""
    ignored = {*sys.stdlib_module_names, *_BYSTANDERS, _OWN}
    names = {name for name in list(sys.modules) if "." not in name and name[:1] != "_"}
    found = {}
    for name in sorted({*names, *also} - ignored):
        top, _, part = name.partition(".")
        for root in reversed(_roots(top)):
            if not part or ((root / part).is_dir() and not (root / "__init__.py").exists()):
                found[name] = str((root / part).absolute())
    return found


def is_installed(name: str) -> bool:
    return all({"site-packages", "dist-packages"} & set(root.parts) for root in _roots(name))


def _roots(name: str) -> list[Path]:
    """A package's folders, or a module's file."""
    with contextlib.suppress(ImportError, ValueError, AttributeError):
        if spec := importlib.util.find_spec(name):
            places = spec.submodule_search_locations or [str(spec.origin)] * spec.has_location
            return [Path(place) for place in places]
    return []


def _sources(roots: list[Path]) -> list[tuple[str, bytes]]:
    return [
        (file.relative_to(root).as_posix(), file.read_bytes())
        for root in roots
        for file in sorted([root, *root.rglob("*.py"), *root.rglob(_OWN_DATA)])
        if file.is_file()
    ]


def _imports(source: bytes) -> list[str]:
    listed = (b"".join(match).decode().split(",") for match in _IMPORT.findall(source))
    return [words[0] for names in listed for n in names if (words := re.findall(r"\w+", n))]
