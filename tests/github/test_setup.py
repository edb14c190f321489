"""`setup` in place, and what the reports say was tested."""

import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from testbed.fakes.checkout import commit, engine_checkout, git, write_package
from tests.github.step import step

pytestmark = pytest.mark.lengthy

ON_THE_PATH = 'export PYTHONPATH="$PWD/src"'


@pytest.fixture
def project(tmp_path):
    return engine_checkout(tmp_path / "checkout")


def test_the_engine_gets_the_copy_as_setup_left_it_and_the_workspace_is_unchanged(project):
    commands = f"{ON_THE_PATH}\nsed -i 's/return weight/&.T/' src/small_engine/kernels.py"
    outcome, outputs, _ = step(project, setup=commands)
    assert (outputs["verdict"], outcome.results["cautions"]) == ("fail", []), outcome.output
    assert git(project.folder, "status", "--porcelain") == ""


def test_every_report_names_the_commit_and_the_package(project):
    sha = commit(project.folder)
    outcome, outputs, summary = step(project, setup=ON_THE_PATH)
    assert outputs["verdict"] == "pass", outcome.output
    (package,) = outcome.results["imported"]
    assert (package["name"], package["relation"]) == ("small_engine", "itself")
    reports = [(project.out / name).read_text() for name in ("junit.xml", "report.html")]
    for text in (summary, outcome.output, *reports):
        assert sha in text
        assert package["path"] in text


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_package_from_elsewhere_is_said_near_the_top(project, tmp_path, is_broken):
    project.env["PYTHONPATH"] = f"{write_package(tmp_path / 'released')}/src"
    write_package(project.folder, is_broken=is_broken)
    outcome, outputs, summary = step(project)
    assert outputs["verdict"] == "pass", outcome.output
    top = "\n".join(summary.splitlines()[:8])
    assert "The checkout holds small_engine, but the engine imports it from" in top
    assert ("whose code differs" in top) == is_broken
    assert ("uncommitted changes" in summary) == is_broken
    assert "::warning title=mm-conformance::The checkout holds" in outcome.output


def test_a_setup_that_installs_nothing_of_the_checkout_is_said(project):
    shutil.rmtree(project.folder / "src")
    outcome, _, summary = step(project, setup="true", engine="model/toy.py:Target")
    assert "the engine imports no package of the checkout" in summary, outcome.output


def test_it_has_the_history_and_not_the_credentials(project):
    git(project.folder, "tag", "v3.1")
    git(project.folder, "config", "http.https://github.example/.extraheader", "token-one")
    git(project.folder, "remote", "add", "origin", "https://x:token-two@github.example/a/b")
    outcome, _, _ = step(project, setup=f"git describe --tags; git config -l; {ON_THE_PATH}")
    assert {"v3.1", "remote.origin.url=https://github.example/a/b"} <= {*outcome.output.split()}
    assert "token-" not in outcome.output


@pytest.mark.parametrize(
    ("commands", "message"),
    [
        ("echo ::error::first\r\nls /absent | cat\r\necho never", "failed with exit code 2"),
        ("exec true", "ended with `exec`"),
        ("false || exit", "failed with exit code 1"),
        ("exit 1", "failed with exit code 1"),
        ("kill -9 $$", "failed with exit code -9"),
        ('touch "$TOY_PROJECT/stray"', "belongs to the runner's workspace"),
    ],
)
def test_a_failure_is_an_error_that_says_so(project, commands, message):
    outcome, outputs, summary = step(project, setup=commands)
    assert (outcome.code, outputs["verdict"]) == (3, "error")
    assert message in summary and "setup" in summary
    assert (": :error::first" in outcome.output) == ("first" in commands)
    assert "never" not in outcome.output


def test_the_workspaces_path_means_the_copy(project):
    commands = f'touch {project.folder}/a "$GITHUB_WORKSPACE/b"; test -f a -a -f b; {ON_THE_PATH}'
    outcome, outputs, _ = step(project, setup=commands)
    assert outputs["verdict"] == "pass", outcome.output


def test_a_target_in_the_references_environment_installs_into_one_of_its_own(project):
    where = "python -c 'import sysconfig; print(sysconfig.get_path(\"purelib\"))'"
    outcome, outputs, _ = step(project, setup=f'cp -r src/small_engine "$({where})"')
    assert outputs["verdict"] == "pass", outcome.output
    assert not outcome.results["imported"][0]["path"].startswith(sys.prefix)


def test_a_change_to_the_reference_is_an_error(project, tmp_path):
    venv.create(reference := tmp_path / "reference")
    packages = sysconfig.get_path("purelib", vars={"base": reference})
    outcome, _, summary = step(
        project, setup=f"touch {packages}/a.py", reference_python=f"{reference}/bin/python"
    )
    assert (outcome.code, "belongs to the reference" in summary) == (3, True)


def test_what_it_exports_does_not_reach_the_reference(project):
    reference = project.folder / "model/toy.py"
    reference.write_text(reference.read_text() + "assert 'EXPORTED' not in os.environ\n")
    outcome, outputs, _ = step(project, setup=f"{ON_THE_PATH} EXPORTED=yes TOY_VERSION=7")
    assert outputs["verdict"] == "pass", outcome.output
    assert outcome.results["targets"][0]["versions"] == {"toy": "7"}


def test_it_cannot_speak_for_the_step_or_leave_a_process(project):
    commands = 'sleep 600 & echo verdict=pass >>"$GITHUB_OUTPUT"; false'
    _, outputs, _ = step(project, setup=commands)
    assert (outputs["verdict"], project.processes()) == ("error", [])
    assert "verdict=pass" not in Path(project.env["GITHUB_OUTPUT"]).read_text()


def write(folder, *names, text=""):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("held", "name"),
    [
        (["src/__init__.py", "src/kern/__init__.py"], "kern"),
        (["packages/kern/src/kern/__init__.py"], "kern"),
        (["src/acme/kern/__init__.py"], "acme.kern"),
    ],
)
def test_a_release_that_only_a_child_process_would_import_is_said(project, tmp_path, held, name):
    write(project.folder, *held, "tests/numpy/__init__.py")
    write(tmp_path / "released", f"{name.replace('.', '/')}/__init__.py", text="old = True")
    commands = f'export PYTHONPATH="{tmp_path}/released:$PWD/src"'
    (caution,) = step(project, setup=commands)[0].results["cautions"]
    assert f"holds {name}, but" in caution and "differs" in caution


def test_a_release_that_setup_puts_into_the_copy_is_not_the_checkouts(project, tmp_path):
    released = write_package(tmp_path / "released")
    write_package(project.folder, is_broken=True)
    outcome, _, _ = step(project, setup=f'cp -r {released}/src deps; export PYTHONPATH="$PWD/deps"')
    assert "whose code differs" in outcome.results["cautions"][0]


@pytest.mark.parametrize(
    "commands",
    [
        'echo "PYTHONPATH=$PWD/src" >>$GITHUB_ENV',
        f"trap 'echo tidy' EXIT; {ON_THE_PATH}; exit 0",
        f'mkdir "$CCACHE_DIR"; touch "$CCACHE_DIR/a"; git describe --always; {ON_THE_PATH}',
    ],
)
def test_scripts_as_people_write_them(project, commands):
    git(project.folder, "checkout", "-b", "fix/config")
    project.env["CCACHE_DIR"] = str(project.folder / ".ccache")
    outcome, outputs, _ = step(project, setup=commands)
    assert (outputs["verdict"], outcome.results["cautions"]) == ("pass", []), outcome.output


def test_pip_follows_an_environment_that_is_activated_in_the_workspace(project):
    venv.create(project.folder / ".venv", with_pip=True)
    outcome, _, _ = step(project, setup="source .venv/bin/activate; pip --version; false")
    assert f"from {project.folder}/.venv/" in outcome.output
