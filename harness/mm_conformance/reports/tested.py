"""What a run has tested, in words: the commit, and where the engine's packages came from."""

from collections.abc import Iterator
from dataclasses import dataclass

from mm_conformance.checkout.origin import Commit, Package
from mm_conformance.recording.entries import TargetLoaded
from mm_conformance.recording.file import Recording


@dataclass(frozen=True)
class Tested:
    commits: tuple[Commit, ...] = ()
    """One, unless the run was resumed on another or merged from several."""
    packages: tuple[Package, ...] = ()
    cautions: tuple[str, ...] = ()
    """Why the verdict may not be about the checkout's code."""
    is_set_up: bool = False

    @property
    def facts(self) -> Iterator[tuple[str, str]]:
        if self.commits:
            yield "Commit", "; ".join(commit.description for commit in self.commits)
        if self.packages:
            yield "Imported", "; ".join(map(_description, self.packages))


def tested_in(recording: Recording) -> Tested:
    loads = recording.of_type(TargetLoaded)
    commits = [load.commit for load in loads] or [recording.header.commit]
    known = tuple(dict.fromkeys(filter(None, commits)))
    cautions = [caution for load in loads for caution in _cautions(load)]
    if len({commit.sha for commit in known}) > 1:
        cautions.append("The cases did not all run on one commit.")
    packages = dict.fromkeys(package for load in loads for package in load.packages)
    return Tested(
        known,
        tuple(packages),
        tuple(dict.fromkeys(cautions)),
        any(load.is_set_up for load in loads),
    )


def _description(package: Package) -> str:
    return f"{package.name} from {package.path}" + " (the checkout's)" * (
        package.relation == "itself"
    )


def _cautions(load: TargetLoaded) -> Iterator[str]:
    strays = [each for each in load.packages if each.relation in ("alike", "unlike")]
    for package in strays:
        stray = f"The checkout holds {package.name}, but the engine imports it from {package.path}"
        if package.relation == "alike":
            yield f"{stray}. Its Python files are the same; compiled code was not compared."
        else:
            yield f"{stray}, whose code differs. To test the checkout's, install that with `setup`."
    if load.is_set_up and load.has_python and all(p.relation == "none" for p in load.packages):
        yield "`setup` has run, but the engine imports no package of the checkout."
