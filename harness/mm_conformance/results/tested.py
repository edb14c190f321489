"""What a run has tested: its engines, its model's files and the code under review."""

from dataclasses import dataclass, field

from mm_conformance.checkout.origin import Commit, Package


@dataclass(frozen=True)
class Side:
    """A target or the reference, as a run used it.

    `device` and `dtype` are None if the engine never started.
    """

    name: str = ""
    engine: str = ""
    model: str = ""
    revision: str | None = None
    """The hub's commit of the loaded model, or a hash of the model's folder. None if unknown."""
    device: str | None = None
    dtype: str | None = None
    declare: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
    model_name: str | None = None
    """The name of the entry of `models` that this engine ran, or None in a run of one model."""

    @property
    def description(self) -> str:
        model = f"{self.model}@{self.revision[:19]}" if self.revision else self.model
        if self.device is None:
            return f"{self.engine} (never started), {model}"
        precision = " ".join((str(self.dtype), *self.declare))
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        return (
            f"{self.engine} on {self.device} in {precision}, {model}{versions and f' ({versions})'}"
        )


@dataclass(frozen=True)
class ModelIdentity:
    """The name and the exact version of the model that a run tested."""

    id: str | None = None
    """The model's Hugging Face id or folder."""
    revision: str | None = None
    """The model's commit on the hub, or a hash of the model's folder. None if unknown."""


@dataclass(frozen=True)
class Provenance:
    """What a run has tested: its engines, models, settings and code, but not its cases."""

    targets: tuple[Side, ...] = ()
    references: tuple[Side, ...] = ()
    """The references that have started, one for each model."""
    models: dict[str, ModelIdentity] = field(default_factory=dict)
    """Each tested model by its name. If the run has only one model, its name is empty."""
    settings: dict[str, str] = field(default_factory=dict)
    """The versions and settings that `compare` sets side by side, by the names that it prints."""
    commits: tuple[Commit, ...] = ()
    """The commit that was checked out. A resumed or a merged run can have several."""
    packages: tuple[Package, ...] = ()
    """The packages that the engines imported, with where each came from."""
    is_set_up: bool = False
    """Whether the commands of `setup` prepared the engine's environment."""

    @property
    def shas(self) -> tuple[str, ...]:
        """The hash of each checked-out commit, followed by the hashes of the commits it merges."""
        return tuple(sha for commit in self.commits for sha in (commit.sha, *commit.merges))

    @property
    def involves_checkout(self) -> bool:
        """Whether `setup` has run, or the checkout holds a package that an engine imports."""
        return self.is_set_up or any(package.relation != "none" for package in self.packages)
