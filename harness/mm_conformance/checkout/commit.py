"""Finds the Git commit that is checked out in the current folder."""

import os
import re
import subprocess

from mm_conformance.checkout.origin import Commit

COMMIT_VARIABLE = "MM_CONFORMANCE_COMMIT"
"""The environment variable that passes the commit to a container, which cannot see `.git`."""
_CHANGED = "changed"


def as_variable(commit: Commit) -> str:
    """Encode a commit for the variable MM_CONFORMANCE_COMMIT, which passes it to a container.

    The words are its hash, the hashes that it merges, and "changed" if there are uncommitted
    changes.
    """
    words = [commit.sha, *commit.merges]
    if commit.is_changed:
        words.append(_CHANGED)
    return " ".join(words)


def current_commit() -> Commit | None:
    """Return the commit in the variable MM_CONFORMANCE_COMMIT, or else the current folder's HEAD.

    Without the variable, return None if git is not installed or fails, as it does outside a
    repository.
    """
    if words := os.environ.get(COMMIT_VARIABLE, "").split():
        return Commit(words[0], tuple(w for w in words[1:] if w != _CHANGED), _CHANGED in words)
    try:
        sha = _git("rev-parse", "HEAD").strip()
        # Unlike `log`, this shows the parents in a shallow clone too.
        head = _git("cat-file", "commit", sha).partition("\n\n")[0]
        changes = _git("status", "--porcelain", "--untracked-files=no")
    except (OSError, subprocess.CalledProcessError):
        return None
    return Commit(sha, tuple(re.findall(r"(?m)^parent (\w+)$", head)[1:]), bool(changes))


def _git(*arguments: str) -> str:
    # In a container job another user owns the workspace, so Git is told to trust the repository.
    # With fsmonitor off, Git does not run the monitor program that the repository may name.
    settings = ["-c", "safe.directory=*", "-c", "core.fsmonitor=false", "--no-optional-locks"]
    return subprocess.run(
        ["git", *settings, *arguments], capture_output=True, check=True, errors="replace"
    ).stdout
