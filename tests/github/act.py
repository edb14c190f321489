"""Runs a workflow that uses this checkout's actions, with `act`, on this machine."""

import json
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import yaml

from testbed.components import ROOT, program
from testbed.fakes.checkout import commit, git
from tests.github.stand_in import REPOSITORY, TOKEN

_FOLDERS = ("harness", "cases", "scripts", "publish")
_FILES = ("action.yml", "Dockerfile", ".dockerignore", "pyproject.toml", "README.md", "LICENSE")


@dataclass(frozen=True)
class Ran:
    code: int
    log: str
    outputs: dict[str, str]
    # Copies of the files that the outputs name.
    files: Path


def make_workspace(folder):
    """A repository that has the action in ./action."""
    for name in _FOLDERS:
        shutil.copytree(ROOT / name, folder / "action" / name)
    for name in _FILES:
        shutil.copy(ROOT / name, folder / "action")
    git(folder, "init", "--quiet")
    git(folder, "remote", "add", "origin", f"https://github.example/{REPOSITORY}")
    commit(folder)
    return folder


def act(github, workspace, event, inputs, *, run=1, uses="./action", matrix=None):
    kept = Path(tempfile.mkdtemp(dir=workspace.parent))
    outputs = kept / "outputs.json"
    # act deletes its copy of the workspace, and replaces the checkout step with its own.
    keep = {
        "if": "always()",
        "run": 'printenv OUTPUTS > "$KEPT/outputs.json"; [ -z "$A" ] || cp "$A" "$B" "$C" "$KEPT"',
        "env": {
            "KEPT": str(kept),
            "OUTPUTS": "${{ toJSON(steps.it.outputs) }}",
            "A": "${{ steps.it.outputs.results }}",
            "B": "${{ steps.it.outputs.summary }}",
            "C": "${{ steps.it.outputs.junit }}",
        },
    }
    steps = [{"uses": "actions/checkout@v5"}, {"id": "it", "uses": uses, "with": inputs}, keep]
    job = {"runs-on": "self-hosted", "steps": steps}
    job.update({"strategy": {"matrix": matrix}} if matrix else {})
    trigger = "workflow_run" if "workflow_run" in event else "pull_request"
    workflow = {"name": "ci", "on": trigger, "jobs": {"conformance": job}}
    done = run_workflows(github, workspace, trigger, event, {"ci": workflow}, run)
    assert outputs.exists(), done.stdout
    return Ran(done.returncode, done.stdout, json.loads(outputs.read_text()), kept)


def run_workflows(github, workspace, trigger, event, workflows, run=1):
    folder, payload = Path(tempfile.mkdtemp(dir=workspace.parent)), workspace.parent / "event.json"
    for name, workflow in workflows.items():
        (folder / f"{name}.yml").write_text(yaml.safe_dump(workflow))
    payload.write_text(json.dumps(event))

    command = [program("act"), trigger, f"--workflows={folder}", f"--eventpath={payload}"]
    command += ["--platform=self-hosted=-self-hosted", "--container-daemon-socket=-"]
    command += ["--no-cache-server", "--action-offline-mode"]
    command += [f"--action-cache-path={workspace.parent / 'act'}", f"--secret=GITHUB_TOKEN={TOKEN}"]
    command += [f"--env=GITHUB_API_URL={github.url}", f"--env=GITHUB_RUN_ID={run}"]
    command += [f"--env=GITHUB_REPOSITORY={REPOSITORY}"]
    return subprocess.run(
        command,
        cwd=workspace,
        env={
            "DOCKER_HOST": f"unix://{workspace}/no-daemon",
            **os.environ,
            "ACT_DISABLE_VERSION_CHECK": "1",
        },
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1800,
    )
