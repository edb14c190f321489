"""Finds case files and gives them their ids."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from mm_conformance.config import CONFIG_FILE
from mm_conformance.errors import InputError

DEFAULT_SUITE = "@smoke"


@dataclass(frozen=True)
class CaseFile:
    id: str
    path: Path
    allowed: list[Path]
    """The folders that this file and its assets may lie in."""
    bundled: bool


def bundled_root() -> Path:
    package = Path(__file__).resolve().parents[1]
    installed = package / "suites"
    return installed if installed.is_dir() else package.parents[1] / "cases"


def discover(sources: Sequence[str], allow_paths: Sequence[str] = ()) -> list[CaseFile]:
    found: dict[str, CaseFile] = {}
    for source in sources or [DEFAULT_SUITE]:
        for file in _discover_one(source, [Path(name).resolve() for name in allow_paths]):
            earlier = found.setdefault(file.id, file)
            if earlier.path.resolve() != file.path.resolve():
                raise InputError(
                    f"{earlier.path} and {file.path} both have the id {file.id!r}. "
                    "Rename one, or pass a folder that holds both."
                )
    return list(found.values())


def _discover_one(source: str, allowed: list[Path]) -> list[CaseFile]:
    bundled = source.startswith("@")
    path = bundled_root() / source[1:] if bundled else Path(source)
    if not path.exists():
        raise InputError(
            f"{source}: there is no such file, folder or suite. "
            "Give a case file, a folder of them, @smoke or @standard."
        )
    root = path if path.is_dir() else path.parent
    files = list(_json_files(path)) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{source}: the folder holds no .json case. Add one, or check the path.")
    allowed = [*allowed, bundled_root(), *_project_folders(root.resolve())]
    return [CaseFile(_case_id(file, root), file, allowed, bundled) for file in files]


def _case_id(file: Path, root: Path) -> str:
    name = os.fsencode(file.relative_to(root).as_posix()).decode(errors="replace")
    return unicodedata.normalize("NFC", name[:-5] if name.lower().endswith(".json") else name)


def _project_folders(folder: Path) -> Iterator[Path]:
    """The folder, and the checkout and working directory that hold it."""
    yield folder
    parents = [parent for parent in folder.parents if parent != parent.parent]
    if Path.cwd() in parents:
        yield Path.cwd()
    yield from [parent for parent in [folder, *parents] if (parent / ".git").exists()][:1]


def _json_files(folder: Path, seen: tuple[Path, ...] = ()) -> Iterator[Path]:
    if folder.resolve() in seen:
        return
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "__MACOSX")):
            continue
        if path.is_dir():
            if not (path / "summary.md").exists() or not (path / "results.json").exists():
                yield from _json_files(path, (*seen, folder.resolve()))
        elif path.suffix.lower() == ".json" and not path.name.endswith((CONFIG_FILE, ".schema.json")):
            yield path
