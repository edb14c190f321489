"""Identifies the code that an adapter runs, by hashes of editable source and installed versions."""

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
# These modules are ignored. A model's remote code is hashed with the model's files, and the other
# two are no part of any engine.
_BYSTANDERS = ("transformers_modules", "sitecustomize", "usercustomize")


def code_of(adapter_module: str, also: Iterable[str] = ()) -> dict[str, str]:
    """Identify the harness, the adapter and the packages that it imports, without importing any.

    The result maps a top-level name to a hash of the package's source, or to its version if it is
    installed. An installed package that pip knows by another name, such as `cv2`, gets a hash too.
    The harness and the adapter's own package are hashed even if they are installed, and a plugin's
    hash has the key `ADAPTER_CODE`.

    The search starts at the adapter and the packages in `also`. It follows the import statements,
    also those within functions, of a plugin and of each package that is not installed. A whole
    package is hashed, so moving code between its files cannot hide a change.
    """
    adapter = adapter_module.partition(".")[0]
    found: dict[str, str] = {}
    pending, seen = [adapter, _OWN, *also], {*sys.stdlib_module_names, *_BYSTANDERS}
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        if not (roots := _roots(name)):
            found |= versions_of(name)
            continue
        if name not in (adapter, _OWN) and is_installed(name):
            found |= versions_of(name) or {name: _hash([*_sources(roots), *_library_sizes(roots)])}
            continue
        sources = _sources(roots)
        found[ADAPTER_CODE if name == adapter != _OWN else name] = _hash(sources)
        pending += [] if name == _OWN else [n for _, text in sources for n in _imports(text)]
    return found


def reference_code(adapter_module: str, libraries: Sequence[str]) -> dict[str, str]:
    """Return a source hash or a version for each package of the reference's code, by name.

    The harness and the adapter's package are hashed. The packages that a plugin adapter imports,
    and `libraries`, get their version if they are installed, and a hash if they run from a
    checkout.
    """
    checkouts = [n for n in libraries if not is_installed(n) and len(_sources(_roots(n))) > 1]
    return versions_of(*libraries) | code_of(adapter_module, checkouts)


def loaded_code(adapter_module: str, libraries: Iterable[str]) -> dict[str, str]:
    """Return a source hash or a version for each package of a loaded engine's code, by name.

    The harness, the adapter's package, and each imported package that is not installed are hashed.
    An installed package is identified if that code, other than the harness, imports it, or if it is
    imported and its name begins with one of `libraries`, as `vllm_ascend` begins with `vllm`.
    """
    names = {name.partition(".")[0] for name in list(sys.modules) if not name.startswith("_")}
    kin = tuple(library.replace("-", "_") for library in libraries)
    return code_of(adapter_module, [n for n in names if n.startswith(kin) or not is_installed(n)])


def loaded_files() -> dict[str, str]:
    """Return the file of each module that was imported from outside the installed packages.

    The keys are the modules' names. The standard library, the harness and a model's remote code are
    left out.
    """
    ignored = {*sys.stdlib_module_names, *_BYSTANDERS, _OWN}
    modules = {name: m for name, m in list(sys.modules.items()) if not name.startswith("_")}
    tops = {name.partition(".")[0] for name in modules} - ignored
    local = {top for top in tops if not is_installed(top)}
    files = {n: vars(m).get("__file__") for n, m in modules.items() if n.partition(".")[0] in local}
    return {name: file for name, file in files.items() if file and Path(file).is_file()}


def imported_paths(also: Iterable[str]) -> dict[str, str]:
    """Return the folder or file of each imported top-level package, and of each one in `also`.

    The keys are the packages' names. The standard library and the harness are left out. Nothing is
    imported for this.
    """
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
    """Return whether the package lies in site-packages or dist-packages, or cannot be found."""
    return all({"site-packages", "dist-packages"} & set(root.parts) for root in _roots(name))


def _roots(name: str) -> list[Path]:
    """Return a package's folders or a module's file, or an empty list if neither is found."""
    with contextlib.suppress(ImportError, ValueError, AttributeError):
        if spec := importlib.util.find_spec(name):
            own_file = [str(spec.origin)] if spec.has_location else []
            return [Path(place) for place in spec.submodule_search_locations or own_file]
    return []


def _sources(roots: list[Path]) -> list[tuple[str, bytes]]:
    return [
        (file.relative_to(root).as_posix(), file.read_bytes())
        for root in roots
        for file in sorted([root, *root.rglob("*.py"), *root.rglob(_OWN_DATA)])
        if file.is_file()
    ]


def _library_sizes(roots: list[Path]) -> list[tuple[str, bytes]]:
    """Return the name and size of each compiled library in a package, as they are large to read."""
    return [
        (file.relative_to(root).as_posix(), b"%d" % file.stat().st_size)
        for root in roots
        for file in sorted(root.rglob("*.so"))
        if file.is_file()
    ]


def _hash(files: Sequence[tuple[str, bytes]]) -> str:
    hashes = (hashlib.sha256(place.encode() + content).digest() for place, content in files)
    return hashlib.sha256(b"".join(hashes)).hexdigest()


def _imports(source: bytes) -> list[str]:
    listed = (b"".join(match).decode().split(",") for match in _IMPORT.findall(source))
    return [words[0] for names in listed for n in names if (words := re.findall(r"\w+", n))]
