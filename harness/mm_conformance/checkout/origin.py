"""The classes in which a recording says where the code under test came from."""

from dataclasses import dataclass
from typing import Literal

Relation = Literal["none", "itself", "alike", "unlike"]


@dataclass(frozen=True)
class Package:
    """A top-level package or module that an engine has imported."""

    name: str
    path: str
    relation: Relation = "none"
    """How the imported package relates to the checkout's package of the same name.

    `itself` means that it came from the checkout. `alike` is a copy from elsewhere with the same
    Python files, and `unlike` has different files. `none` means that the checkout has no such
    package.
    """


@dataclass(frozen=True)
class Commit:
    """The Git commit of the code under test."""

    sha: str
    merges: tuple[str, ...] = ()
    """The hashes of the commit's parents after the first. For the merge commit that GitHub makes
    for a pull request, this is the pull request's head.
    """
    is_changed: bool = False
    """Whether any tracked file has uncommitted changes."""

    @property
    def description(self) -> str:
        merges = "".join(f", which merges {sha}" for sha in self.merges)
        changes = ", with uncommitted changes" if self.is_changed else ""
        return self.sha + merges + changes
