"""The action on a pull request's own code, under `act`, in each mode."""

import json
import re
import sys

import pytest
import yaml

from mm_conformance.github.rows import from_marker
from testbed.components import ROOT, program
from testbed.fakes.checkout import INSTALL, commit, engine_checkout, write_package
from testbed.podman import BUILD_ARGS, derive, lent_cache, output_of
from tests.github.act import act, make_workspace
from tests.github.conftest import github, outside_actions  # noqa: F401
from tests.github.samples import pull_request_event

pytestmark = pytest.mark.real

# It holds a good release of the engine, which a job must not test by mistake.
ENGINES_IMAGE = """
COPY . /release
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install --quiet /release
ENV PATH=/opt/venv/bin:$PATH
USER 2000
ENTRYPOINT ["false"]
"""
_FROM_GIT = """
[build-system]
requires = ["setuptools", "setuptools-scm"]

[tool.setuptools_scm]
"""


@pytest.fixture(scope="module")
def engines_image(base_image, tmp_path_factory):
    context = write_package(tmp_path_factory.mktemp("release"))
    return derive(base_image, "engine", ENGINES_IMAGE, context)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "models"))
    return engine_checkout(make_workspace(tmp_path / "workspace")).folder


def in_place(request):
    folder = request.getfixturevalue("tmp_path") / "engine"
    output_of(program("uv"), "venv", "--seed", "--python", sys.executable, folder)
    return {"engine-python": f"{folder}/bin/python", "reference-python": sys.executable}


def on_a_base(request):
    return {
        "base-image": request.getfixturevalue("engines_image"),
        "build-args": "\n".join(map("=".join, BUILD_ARGS.items())),
        "docker-args": lent_cache(),
    }


def in_a_ready_image(request):
    return {"image": request.getfixturevalue("bare_image")}


@pytest.mark.parametrize(
    "mode",
    [
        in_place,
        *(pytest.param(each, marks=pytest.mark.slow) for each in (on_a_base, in_a_ready_image)),
    ],
)
def test_a_commit_that_breaks_the_engine_turns_the_comment_and_the_check_red(
    github,  # noqa: F811
    workspace,
    request,
    mode,
):
    inputs = {**mode(request), "setup": f"git log --format=seen:%H -1\n{INSTALL}"}
    commits = []
    for run, verdict in enumerate(["pass", "fail"], 1):
        sha = github.head["sha"] = commit(write_package(workspace, is_broken=verdict == "fail"))
        ran = act(github, workspace, pull_request_event(sha), inputs, run=run)
        assert (ran.outputs["verdict"], ran.code == 0) == (verdict, verdict == "pass"), ran.log
        assert f"seen:{sha}" in ran.log
        results = json.loads((ran.files / "results.json").read_text())
        assert ([c["sha"] for c in results["commits"]], results["cautions"]) == ([sha], [])
        (comment,) = github.comments
        assert [(row.verdict, row.sha) for row in from_marker(comment["body"])] == [(verdict, sha)]
        commits.append(sha)
    assert [check["head_sha"] for check in github.checks] == commits
    assert [check["conclusion"] for check in github.checks] == ["success", "failure"]
    assert len({check["name"] for check in github.checks}) == 1


def launch(request, workspace, *flags, base=None):
    inputs = on_a_base(request)
    flags = [f"--base-image={base or inputs['base-image']}", *flags]
    flags += [f"--build-arg={pair}" for pair in inputs["build-args"].splitlines()]
    project = engine_checkout(workspace)
    return project.command("container", *flags, f"--docker-args={lent_cache()}", "run")


def test_without_setup_it_says_that_the_images_release_was_tested(request, tmp_path):
    outcome = launch(request, tmp_path / "checkout")
    assert outcome.code == 0, outcome.output
    (caution,) = outcome.results["cautions"]
    assert "imports it from /opt/venv/" in caution


@pytest.mark.slow
def test_the_readmes_setup_installs_a_plugin_on_a_base_without_git(
    request, engines_image, tmp_path
):
    workflow = re.search(r"(?s)```yaml\n(.*?)```", (ROOT / "README.md").read_text())[1]
    setup = yaml.safe_load(workflow)["jobs"]["conformance"]["steps"][-1]["with"]["setup"]
    lines = "USER root\nRUN apt-get purge --yes git && rm -rf /var/lib/apt/lists/*"
    base = derive(engines_image, "no-git", lines, tmp_path / "context")
    # Like most plugins of vLLM, it takes its version from git.
    project = engine_checkout(tmp_path / "checkout")
    file = write_package(project.folder, is_broken=True) / "pyproject.toml"
    file.write_text(file.read_text().replace('version = "1"', 'dynamic = ["version"]') + _FROM_GIT)
    commit(project.folder)
    flags = [f"--build-arg={name}={value}" for name, value in BUILD_ARGS.items()]
    flags += [f"--base-image={base}", f"--docker-args={lent_cache()}"]
    without_git = project.command("container", *flags, f"--setup={INSTALL}", "run")
    assert without_git.code == 3, without_git.output
    outcome = project.command("container", *flags, f"--setup={setup}", "run")
    assert (outcome.code, outcome.results["cautions"]) == (1, []), outcome.output


def test_setup_reaches_neither_workspace_nor_reference_and_leaves_nothing(
    request, daemon, tmp_path
):
    commands = f"""
        test ! -e {tmp_path}/check*
        test ! -e /opt/mm-conformance/env
        touch /usr/as-root
        git config --global user.name anyone
        no-such-program
    """
    outcome = launch(request, tmp_path / "checkout", "--name=mm-setup-test", f"--setup={commands}")
    assert outcome.code == 3
    assert "setup failed with exit code 127 at `no-such-program`" in outcome.output
    assert daemon.containers.list(all=True, filters={"name": "mm-setup-test"}) == []
    assert daemon.images.list("localhost/mm-conformance-setup") == []


def test_a_second_base_installs_nothing(request, engines_image, tmp_path):
    assert launch(request, tmp_path / "first").code == 0
    # As NVIDIA's images do, it offers a torch of its own to every process.
    lines = "USER root\nRUN mkdir /torch && touch /torch/libc10.so\nENV LD_LIBRARY_PATH=/torch"
    second = derive(engines_image, "second", lines, tmp_path / "context")
    outcome = launch(request, tmp_path / "second", base=second)
    assert (outcome.code, "Installing" in outcome.output) == (0, False), outcome.output
