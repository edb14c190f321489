"""Runs the action's first step around the real command, in a project with a toy model."""

import re
import sys


def step(project, **inputs):
    """Its outcome, its outputs and its job summary."""
    temporary = project.folder.with_name(f"{project.folder.name}-temporary")
    temporary.mkdir(exist_ok=True)
    outputs, summary = temporary / "outputs", temporary / "job-summary"
    for file in (outputs, summary):
        file.write_text("")
    if inputs.get("command", "run") in ("run", "record"):
        inputs = {"device": "cpu", **inputs}
    project.env = {
        **{name: value for name, value in project.env.items() if not name.startswith("INPUT_")},
        **{f"INPUT_{name.upper()}": value for name, value in inputs.items()},
        "GITHUB_OUTPUT": str(outputs),
        "GITHUB_STEP_SUMMARY": str(summary),
        "RUNNER_TEMP": str(temporary),
        "MM_CONFORMANCE_ENGINE_PYTHON": sys.executable,
        "MM_CONFORMANCE_REFERENCE_PYTHON": sys.executable,
    }
    outcome = project.command("action-step", "run")
    pairs = re.findall(r"^([\w-]+)<<\w+\n(.*)$", outputs.read_text(), re.MULTILINE)
    return outcome, dict(pairs), summary.read_text()
