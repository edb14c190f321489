"""Finds out where a running engine's code comes from, such as the checkout under review."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from mm_conformance.checkout.origin import Commit
from mm_conformance.checkout.packages import BUILD_FILES, imported_packages, packages_in_checkout
from mm_conformance.protocol.commands import Imported
from mm_conformance.recording.entries import TargetLoaded


def with_origin(
    loaded: TargetLoaded,
    commit: Commit | None,
    copy: Path | None,
    adapter_module: str,
    ask: Callable[[Imported], Mapping[str, str]],
) -> TargetLoaded:
    """Return `loaded` with the commit under test and the places of the engine's imported packages.

    `copy` is the copy of the checkout in which `setup` ran, or None if there is no such copy.
    `adapter_module` is the name of the module of the engine's adapter, and `ask` sends a command to
    the engine's worker.
    """
    checkout = Path.cwd()
    is_project = any(Path(name).exists() for name in BUILD_FILES)
    held = packages_in_checkout(checkout) if commit or copy or is_project else {}
    packages = tuple(name for name, places in held.items() if any(map(Path.is_dir, places)))
    paths = ask(Imported(packages))
    # An engine names its own library first.
    libraries = [name.replace("-", "_") for name in loaded.info.versions]
    engines = [adapter_module.partition(".")[0], *[name for name in libraries if name in paths][:1]]
    return replace(
        loaded,
        commit=commit,
        packages=imported_packages(paths, engines, held, checkout, copy),
        is_set_up=copy is not None,
        has_python=is_project or bool(packages),
    )
