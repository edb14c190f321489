"""What a recording says of where the code under test came from."""

from dataclasses import dataclass
from typing import Literal

Relation = Literal["none", "itself", "alike", "unlike"]


@dataclass(frozen=True)
class Package:
    """A top-level package or module that an engine has imported."""

    name: str
    path: str
    relation: Relation = "none"
    """To the checkout's of that name. `alike` is another one with the same Python files."""


@dataclass(frozen=True)
class Commit:
    sha: str
    merges: tuple[str, ...] = ()
    """Its parents but the first. For GitHub's merge commit, that is the pull request's head."""
    is_changed: bool = False
    """A tracked file is not as it was committed."""

    @property
    def description(self) -> str:
        merges = "".join(f", which merges {sha}" for sha in self.merges)
        return self.sha + merges + ", with uncommitted changes" * self.is_changed
