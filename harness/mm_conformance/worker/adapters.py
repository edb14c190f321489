"""Makes an adapter importable in an interpreter in which it is not installed."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from typing import Any


class _FromSource(importlib.machinery.SourceFileLoader):
    """A module loader that always compiles the source file, and ignores cached bytecode.

    Cached bytecode would hide an edit that keeps the file's size and is made within one second.
    """

    def get_code(self, fullname: str) -> Any:
        return self.source_to_code(self.get_data(self.path), self.path)


class _Finder(importlib.abc.MetaPathFinder):
    """An import hook that loads one top-level module from a given file."""

    def __init__(self, name: str, location: str) -> None:
        self._name, self._location = name, location

    def find_spec(self, name: str, *_: Any, **__: Any) -> Any:
        if name != self._name:
            return None
        loader = _FromSource(name, self._location)
        return importlib.util.spec_from_file_location(name, self._location, loader=loader)


def make_importable(module: str, location: str | None) -> None:
    """Make the top-level package of `module` importable from the file at `location`.

    Nothing is done if `location` is None, or if the package can be imported already. A plugin file
    can also import the modules beside it, unless a module of the same name is installed.
    """
    top = module.partition(".")[0]
    if not location or top in sys.modules or importlib.util.find_spec(top):
        return
    sys.meta_path.append(_Finder(top, location))
    if Path(location).stem not in (top, "__init__"):
        folder = str(Path(location).parent)
        sys.path.append(folder)
        sys.path_importer_cache[folder] = importlib.machinery.FileFinder(
            folder,
            (importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES),
            (_FromSource, importlib.machinery.SOURCE_SUFFIXES),
        )
