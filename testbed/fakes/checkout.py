"""A repository that holds a small engine as a package, with the toy as its model."""

import shutil

from testbed.fakes.project import TOY, Project
from testbed.podman import output_of

INSTALL = "pip install --quiet -e ."
_PYPROJECT = """
[project]
name = "small-engine"
version = "1"
dependencies = ["numpy", "pillow"]

[tool.setuptools]
packages = ["small_engine"]
"""
_ADAPTER = """
from small_engine import kernels, toy


class Engine(toy.Target):
    def __init__(self, setup):
        super().__init__(setup)
        self.toy.recurrence = kernels.laid_out(self.toy.recurrence)
"""


def git(folder, *arguments):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    return output_of("git", *author, *arguments, cwd=folder)


def commit(folder):
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--allow-empty", "--message=A change")
    return git(folder, "rev-parse", "HEAD")


def write_package(folder, *, is_broken=False):
    """Under src/, so that nothing imports it unless it is installed."""
    (package := folder / "src/small_engine").mkdir(parents=True, exist_ok=True)
    (folder / "pyproject.toml").write_text(_PYPROJECT + 'package-dir = {"" = "src"}\n')
    shutil.copy(TOY, package)
    (package / "__init__.py").write_text(_ADAPTER)
    layout = "weight.T" if is_broken else "weight"
    (package / "kernels.py").write_text(f"def laid_out(weight):\n    return {layout}\n")
    return folder


def engine_checkout(folder):
    """A project whose target is its own package. Every path in it is relative."""
    folder.mkdir(exist_ok=True)
    targets = [{"engine": "small_engine:Engine", "device": "cpu"}]
    project = Project(folder, (), reference="model/toy.py:Reference", targets=targets)
    shutil.copy(TOY, folder / "model")
    shutil.move(project.picture("apple"), folder / "apple.png")
    project.case("apple", prompt="Describe the apple.", asset="../apple.png")
    (folder / ".gitignore").write_text("/cache\n/mm-conformance-out\n")
    git(write_package(folder), "init", "--quiet")
    commit(folder)
    return project
