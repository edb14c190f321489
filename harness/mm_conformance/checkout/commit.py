"""Which commit the current folder holds."""

import os
import re
import subprocess

from mm_conformance.checkout.origin import Commit

COMMIT_VARIABLE = "MM_CONFORMANCE_COMMIT"
"""Tells it to a container, which cannot see `.git`."""
_CHANGED = "changed"


def as_variable(commit: Commit) -> str:
    return " ".join([commit.sha, *commit.merges, *[_CHANGED] * commit.is_changed])


def current_commit() -> Commit | None:
    """None outside a repository, or without git."""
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
    # In a container job another user owns the workspace. Trusting it runs none of its programs.
    settings = ["-c", "safe.directory=*", "-c", "core.fsmonitor=false", "--no-optional-locks"]
    return subprocess.run(
        ["git", *settings, *arguments], capture_output=True, check=True, errors="replace"
    ).stdout
