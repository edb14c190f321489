"""Finds case files and gives them their ids."""

import errno
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from mm_conformance.cases.schedule_file import SCHEDULE_FILES
from mm_conformance.errors import InputError
from mm_conformance.settings.config import CONFIG_FILE, DEFAULT_SUITE, JSONL_SUFFIXES
from mm_conformance.storage.own_files import is_run_output

_NOT_CASES = (CONFIG_FILE, ".schema.json")
_LIKE_CASES = (
    *(".json", ".jsonl", ".ndjson", ".json5", ".jsonc", ".yaml", ".yml", ".toml"),
    *(".json.txt", ".json.gz", ".jsonl.gz", ".ndjson.gz"),
)
_MEDIA = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".ppm"),
    *(".heic", ".heif", ".avif", ".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".mpg", ".mpeg"),
    *(".flv", ".wmv", ".wav", ".aiff", ".aif", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac"),
    *(".wma", ".caf", ".au", ".amr"),
)
# Tools and operating systems leave files whose names start like this in any folder.
_CLUTTER = ("._", "__MACOSX", ".git", ".ipynb_checkpoints", ".vscode", ".idea")


@dataclass(frozen=True)
class Line:
    """One line of a JSONL file of chat requests."""

    number: int
    data: dict[str, Any] = field(default_factory=dict)
    """The JSON object on the line. It is empty if the line has a `problem`."""
    problem: str = ""
    """The reason why the line cannot be used, or an empty text if none has been found.

    The line has only been parsed at this point, and its chat request is checked later.
    """


@dataclass(frozen=True)
class CaseFile:
    """A file, or one line of a JSONL file, that has been found but not yet read as a case."""

    id: str
    path: Path
    allowed: list[Path]
    """The folders that this file and its assets may lie in."""
    bundled: bool
    """Whether the file comes from a suite that ships with the harness, such as `@smoke`."""
    kind: Literal["case", "lines", "media"] = "case"
    """What the file holds: one JSON case, JSONL lines of chat requests, or a piece of media."""
    source: str = ""
    """The file, folder or suite that the user named, and in which this file was found."""
    line: Line | None = None
    """The line of a JSONL file that this object stands for. None means the whole file."""
    prompts: tuple[str, ...] = ()
    """The texts of `--prompt`. If the file is media, each text makes one request about the file."""
    as_sent: bool = False
    """Whether the requests of a JSONL file keep their sampling parameters, as `--as-sent` asks."""

    @property
    def place(self) -> str:
        """The file's path, with the line number if there is one, for use in error messages."""
        return f"{self.path}: line {self.line.number}" if self.line else str(self.path)


def bundled_root() -> Path:
    """Return the folder of the suites that ship with the harness, installed or in a checkout."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "suites"
    return installed if installed.is_dir() else package.parents[1] / "cases"


def discover(
    sources: Sequence[str], allow_paths: Sequence[str] = (), prompts: Sequence[str] = ()
) -> tuple[list[CaseFile], list[Path]]:
    """Find the case files in `sources`, each of which is a file, a folder or a bundled suite.

    Return the case files, and the other paths in those folders that could be mistaken for cases but
    are not read. Empty `sources` mean `@smoke`. If `prompts` are given, each media file is a case
    too. A JSONL file is found only if it is itself a source, and is not yet split into its lines.
    `allow_paths` are further folders in which cases and assets may lie.

    Raise `InputError` if a source is missing or holds no case, or if two files get the same id.
    """
    found: dict[str, CaseFile] = {}
    unread: list[Path] = []
    allowed = [Path(name).resolve() for name in allow_paths]
    for source in sources or [DEFAULT_SUITE]:
        for file in _discover_one(source, allowed, unread, tuple(prompts)):
            earlier = found.setdefault(file.id, file)
            if os.path.realpath(earlier.path) != os.path.realpath(file.path):
                raise InputError(
                    f"{earlier.path} and {file.path} both have the id {file.id!r}. "
                    "Rename one, or pass a folder that holds both."
                )
    if prompts and not any(file.kind == "media" for file in found.values()):
        raise InputError(
            "--prompt: the cases hold no media. Name a folder of images, video or audio."
        )
    named = {os.path.realpath(source) for source in sources}
    return list(found.values()), [path for path in unread if os.path.realpath(path) not in named]


def real_path(path: Path) -> Path:
    """Resolve all links in a path. Raise OSError if a loop of links prevents a full resolution."""
    # Python stops resolving at a loop, so `loop/../link` comes back as the unresolved `link`.
    real = Path(os.path.realpath(path))
    if os.path.realpath(real) != str(real) or real.is_symlink():
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
    return real


def is_inside(path: Path, folders: list[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def check_link(path: Path, allowed: list[Path]) -> None:
    """Raise `InputError` unless the path, with its links resolved, is in an `allowed` folder."""
    try:
        real = real_path(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Mend the link.") from None
    if not is_inside(real, allowed):
        raise InputError(
            f"{path}: a link that leads outside the allowed folders. "
            "Remove it, or name its folder with --allow-path."
        )


def _discover_one(
    source: str, allowed: list[Path], unread: list[Path], prompts: tuple[str, ...]
) -> list[CaseFile]:
    """Return the case files of `source`, which is a file, a folder or a suite such as `@smoke`.

    Paths that could be mistaken for cases, but are not read, are added to `unread`. `allowed` holds
    further folders in which cases and assets may lie. If `prompts` are given, each media file is a
    case too.
    """
    bundled = source.startswith("@")
    path = bundled_root() / source[1:] if bundled else Path(source)
    if not path.exists():
        raise InputError(
            f"{source}: there is no such file, folder or suite. "
            "Give a case file, a folder of them, @smoke, @standard, @extended or @sampling."
        )
    root = path if path.is_dir() else path.parent
    allowed = [*allowed, bundled_root(), *_project_folders(root.resolve())]
    try:
        files = (
            list(_files(path, allowed, set(), unread, bool(prompts))) if path.is_dir() else [path]
        )
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Make it readable.") from None
    if not files:
        raise InputError(
            f"{source}: the folder holds no .json case. Add a case, or check the path. To run a "
            ".jsonl file, name the file itself. To run a folder of media, pass --prompt."
        )
    if files == [path] and path.suffix.lower() in _MEDIA and not prompts:
        raise InputError(
            f"{source}: this is a media file, and not a case. To ask about it, pass --prompt."
        )
    return [
        CaseFile(_case_id(file, root), file, allowed, bundled, _kind(file), source, None, prompts)
        for file in files
    ]


def _kind(file: Path) -> Literal["case", "lines", "media"]:
    if file.name.lower().endswith(JSONL_SUFFIXES):
        return "lines"
    return "media" if file.suffix.lower() in _MEDIA else "case"


def _case_id(file: Path, root: Path) -> str:
    name = os.fsencode(file.relative_to(root).as_posix()).decode(errors="replace")
    return unicodedata.normalize("NFC", re.sub(r"(?i)\.(json|(jsonl|ndjson)(\.gz)?)\Z", "", name))


def _project_folders(folder: Path) -> Iterator[Path]:
    """Yield the folders in which the cases of `folder` may keep their assets.

    These are the folder itself, the working directory if the folder lies below it, and the nearest
    Git checkout that holds the folder.
    """
    yield folder
    parents = [parent for parent in folder.parents if parent != parent.parent]
    if Path.cwd() in parents:
        yield Path.cwd()
    yield from [parent for parent in [folder, *parents] if (parent / ".git").exists()][:1]


def _files(
    folder: Path, allowed: list[Path], seen: set[Path], unread: list[Path], with_media: bool
) -> Iterator[Path]:
    """Yield the `.json` case files below a folder, at any depth, except hidden ones.

    Paths that could be mistaken for cases, such as YAML and JSONL files, are added to `unread`.
    With `with_media`, media files count as cases. `seen` holds the folders that were already
    visited. Raise `InputError` for a link to a folder outside `allowed`, and for a link to nothing
    unless it is hidden or named like media.
    """
    check_link(folder, allowed)
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith(_CLUTTER) or path.name == CONFIG_FILE or _is_run_output(path):
            continue
        is_hidden = path.name.startswith(".")
        if not is_hidden and _leads_nowhere(path) and _kind(path) != "media":
            raise InputError(
                f"{path}: a link to {path.readlink()}, where there is nothing. Mend the link, "
                "mount what it leads to, or remove it."
            )
        if path.is_dir() and not is_hidden:
            yield from _files(path, allowed, seen, unread, with_media)
        elif not is_hidden and (_is_a_case(path) or (with_media and _kind(path) == "media")):
            yield path
        elif _could_hold_cases(path) or (with_media and not is_hidden):
            unread.append(path)


def _leads_nowhere(path: Path) -> bool:
    """Return whether the path is a link to nothing, or to a folder with no visible entries.

    A mount point on which nothing is mounted looks like such a folder.
    """
    if path.is_symlink() and path.is_dir():
        return all(child.name.startswith(".") for child in path.iterdir())
    return path.is_symlink() and not path.exists()


def _is_a_case(path: Path) -> bool:
    return path.suffix.lower() == ".json" and not _has_another_use(path)


def _is_run_output(path: Path) -> bool:
    return not path.is_symlink() and is_run_output(path)


def _has_another_use(path: Path) -> bool:
    """Return whether a JSON file is named as a report, schedule, config or schema, so is no case.

    A `results.json` counts as a report only if a `summary.md` lies beside it.
    """
    is_report = path.name == "results.json" and path.with_name("summary.md").exists()
    return is_report or path.name.endswith(_NOT_CASES) or path.match(SCHEDULE_FILES)


def _could_hold_cases(path: Path) -> bool:
    if path.is_dir():
        return path.is_symlink() or any(path.rglob("*.json"))
    return _leads_nowhere(path) or path.name.lower().endswith(_LIKE_CASES)
