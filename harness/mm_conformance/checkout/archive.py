"""Adds the checkout to a tar archive, with its Git history but no credentials in Git's config."""

import io
import re
import tarfile
from collections.abc import Collection
from pathlib import Path

# actions/checkout keeps its token under `http`, `includeIf` or `core.sshCommand`.
_KEPT_SECTIONS = (b"core", b"extensions", b"remote", b"branch", b"submodule", b"lfs")
_CREDENTIALS = re.compile(rb"(?<=://)[^/\s]*@|^[ \t]*sshCommand\b.*", re.IGNORECASE | re.MULTILINE)


def add_checkout(
    archive: tarfile.TarFile,
    checkout: Path,
    name: str,
    left_out: Collection[Path],
    linked: Collection[Path],
) -> None:
    """Add the folder `checkout` to the archive as `name`, with credentials cut from Git's config.

    The paths in `left_out` are skipped. Each path in `linked` becomes a symbolic link to the
    original.
    """

    def add(path: Path, place: Path) -> None:
        if path in left_out:
            return
        if path in linked:
            link = tarfile.TarInfo(str(place))
            link.type, link.linkname = tarfile.SYMTYPE, str(path)
            archive.addfile(link)
        elif path.is_symlink():
            archive.add(path, str(place), filter=_as_root)
        elif place == Path(name, ".git") and path.is_file():
            add_worktree(path, place)
        elif path.is_dir():
            archive.add(path, str(place), recursive=False, filter=_as_root)
            for child in sorted(path.iterdir()):
                add(child, place / child.name)
        elif ".git" in place.parts and _is_git_config(path):
            add_file(archive, str(place), _without_credentials(path.read_bytes()))
        elif path.is_file():
            archive.add(path, str(place), filter=_as_root)

    def add_worktree(link: Path, place: Path) -> None:
        """Add the history that a worktree's `.git` file points to, as a real `.git` folder."""
        own = link.parent / link.read_text("utf-8").removeprefix("gitdir:").strip()
        pointer = own / "commondir"
        shared = [own / pointer.read_text("utf-8").strip()] if pointer.exists() else []
        for child in (child for folder in (*shared, own) for child in folder.iterdir()):
            if child.name not in ("commondir", "gitdir", "worktrees"):
                add(child, place / child.name)

    add(checkout, Path(name))


def add_file(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(content)
    archive.addfile(member, io.BytesIO(content))


def _is_git_config(path: Path) -> bool:
    """Return whether a file under `.git` is Git's config, and not a branch named `config`."""
    is_repository = any(path.with_name(name).exists() for name in ("objects", "commondir"))
    return path.name in ("config", "config.worktree") and is_repository


def _as_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Make an archive member writable and owned by root, who will use the unpacked copy.

    Git distrusts a repository that another user owns.
    """
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    member.mode |= 0o200
    return member


def _without_credentials(config: bytes) -> bytes:
    """Return a Git config without the places in which credentials are kept.

    Only a few sections, such as `core` and `remote`, remain. They lose `sshCommand` and the logins
    in their URLs.
    """
    sections = re.split(rb"(?m)^[ \t]*(?=\[)", config)
    kept = (each for each in sections if each[1:].lower().startswith(_KEPT_SECTIONS))
    return _CREDENTIALS.sub(b"", b"".join(kept))
