"""Finds the checkout's Python packages, and tells whether an engine has imported them."""

import filecmp
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from mm_conformance.checkout.origin import Package, Relation

BUILD_FILES = ("pyproject.toml", "setup.py")

_DEPTH = 3
_SOURCE_ROOTS = ("src", "python")
_NO_SOURCES = (
    *("node_modules", "build", "site-packages", "dist-packages", "third_party", "vendor"),
    *("test", "tests", "docs", "examples", "benchmarks"),
)
HeldPackages = Mapping[str, Sequence[Path]]
"""The paths of a checkout's packages and modules, by the name under which each is imported."""


def packages_in_checkout(checkout: Path) -> HeldPackages:
    """Return the paths of the checkout's packages and modules, by their import names.

    Only the top few levels are searched, and folders such as `tests` and `build` are skipped. A
    package in a subfolder is also listed as `folder.package`, since the folder may be a namespace
    package.
    """
    held: dict[str, list[Path]] = {}
    modules = (file for base in (checkout, checkout / "src") for file in base.glob("*.py"))
    for path in (*modules, *_packages_in(checkout, _DEPTH)):
        held.setdefault(path.stem, []).append(path)
        if path.is_dir() and path.parent != checkout and path.parent.name not in _SOURCE_ROOTS:
            held.setdefault(f"{path.parent.name}.{path.name}", []).append(path)
    return held


def imported_packages(
    paths: Mapping[str, str],
    engines: Iterable[str],
    held: HeldPackages,
    checkout: Path,
    copy: Path | None,
) -> tuple[Package, ...]:
    """Describe the imported packages that matter, and how each relates to the checkout.

    `paths` maps the name of each package that the target has imported to its location. A package
    matters if it is one of `engines`, the names of the engine's own packages, or is among the
    checkout's packages, `held`, or was imported from the sources in `copy`. `copy` is the copy of
    the checkout in which `setup` ran, or None if there is no copy.
    """
    namespaced = {part for name in paths if "." in name for part in name.split(".")}
    copied = [
        name for name in paths if _lies_in(paths[name], copy) and not _is_installed(paths[name])
    ]
    names = (name for name in sorted({*held, *copied}) if name not in namespaced)
    return tuple(
        Package(name, paths[name], _relation(Path(paths[name]), held.get(name, ()), checkout, copy))
        for name in dict.fromkeys([*engines, *names])
        if name in paths
    )


def _packages_in(folder: Path, depth: int) -> Iterator[Path]:
    for child in folder.glob("[!.]*/"):
        if not os.access(child, os.R_OK | os.X_OK) or child.name in _NO_SOURCES:
            continue
        if (child / "__init__.py").is_file():
            yield child
        if child.name in _SOURCE_ROOTS and not child.is_symlink():
            yield from _packages_in(child, depth)
        elif depth > 1 and not any((child / n).exists() for n in ("__init__.py", "pyvenv.cfg")):
            yield from _packages_in(child, depth - 1)


def _relation(path: Path, held: Sequence[Path], checkout: Path, copy: Path | None) -> Relation:
    """Compare the package imported from `path` with the checkout's `held` packages of that name.

    Return `unlike` if its Python files differ from theirs. Otherwise return `itself` if it was
    imported or installed from the checkout, `alike` if it is from elsewhere, or `none` if it is
    from elsewhere and `held` is empty. `copy` is the copy of the checkout in which `setup` ran, and
    a package from there counts as the checkout's.
    """
    source = _installed_from(path) if _is_installed(path) else path
    is_ours = _lies_in(source, copy) or _lies_in(source, checkout)
    if not held:
        return "itself" if is_ours else "none"
    if copy and _lies_in(source, copy):
        # Compare with the copy, where `setup` may have changed the package, built a part of it,
        # or put a release beside it.
        held = [copy / each.relative_to(checkout) for each in held]
    if not any(_has_files_of(path, each, needs_all=not is_ours) for each in held):
        return "unlike"
    return "itself" if is_ours else "alike"


def _is_installed(path: str | Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(Path(path).parts))


def _lies_in(path: str | Path | None, folder: Path | None) -> bool:
    return bool(path and folder and Path(path).resolve().is_relative_to(folder.resolve()))


def _installed_from(package: Path) -> Path | None:
    """Return the local path from which a package in site-packages was installed, or else None.

    The path is read from the `direct_url.json` that the installer left.
    """
    site = next(folder for folder in package.parents if folder.name.endswith("-packages"))
    name = package.relative_to(site).as_posix()
    for origin in site.glob("*.dist-info/direct_url.json"):
        listing = origin.with_name("RECORD")
        files = listing.read_text("utf-8", "replace").splitlines() if listing.is_file() else []
        if any(line.startswith((f"{name}/", f"{name},")) for line in files):
            address = urlsplit(json.loads(origin.read_bytes()).get("url", ""))
            return Path(unquote(address.path)) if address.scheme == "file" else None
    return None


def _has_files_of(package: Path, held: Path, *, needs_all: bool) -> bool:
    """Return whether `package` has the same Python files as the checkout's package `held`.

    Extra files in `package` are allowed, since its build may have generated them. Missing files are
    allowed unless `needs_all` is true.
    """
    files = [held] if held.is_file() else held.rglob("*.py")
    names = [file.relative_to(held.parent).as_posix() for file in files]
    _, different, absent = filecmp.cmpfiles(package.parent, held.parent, names, shallow=False)
    return not different and not (absent and needs_all)
