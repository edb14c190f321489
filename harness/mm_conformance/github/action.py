"""Implements the two steps of action.yml: running the harness, and publishing its results.

Only the second step is given the GitHub token.
"""

import secrets
import sys
from collections.abc import Mapping
from pathlib import Path

from mm_conformance.container.launch import remove_container
from mm_conformance.errors import EXIT_CODES, ConformanceError, InputError
from mm_conformance.github import in_place, runner
from mm_conformance.github.check import annotations
from mm_conformance.github.context import read_context
from mm_conformance.github.inputs import (
    Inputs,
    container_arguments,
    deadline_of,
    harness_arguments,
    job_of,
    read_inputs,
    what_to_publish,
)
from mm_conformance.github.place import settle_destination
from mm_conformance.github.publish import Report, changes_since, connect, publish
from mm_conformance.github.rows import WorkflowJob
from mm_conformance.reports.files import write_reports
from mm_conformance.reports.names import remove_reports
from mm_conformance.reports.results_file.reading import load_results, no_results, results_or_error
from mm_conformance.results.run import Results, unjudged
from mm_conformance.storage.redaction import find_secrets, redact

_FILES = {
    "results": "results.json",
    "junit": "junit.xml",
    "summary": "summary.md",
    "report": "report.html",
    "recording": "recording.jsonl",
}
_RECORDED = "## mm-conformance: recorded\n\nNothing is judged until a job runs `command: score`.\n"


def run_step(environ: Mapping[str, str]) -> int:
    """Run the harness as the action's inputs say, and return the step's exit code.

    However the harness ends, write the step's outputs, the job summary and the annotations. If the
    harness leaves no results that match its exit code, write reports of an error in their place,
    and return 2 or 3. A successful `record` returns 0, although its output `verdict` is `error`,
    since nothing was judged.
    """
    inputs = read_inputs(environ)
    out = Path(inputs["out"])
    job = job_of(inputs, environ)
    # These outputs are written first, since a cancelled step may get no further.
    paths = {name: str((out / file).absolute()) for name, file in _FILES.items()}
    runner.set_outputs(environ, {**paths, "name": job.name, "origin": job.origin})
    try:
        remove_reports(out)
        runner.set_outputs(environ, {"publish": what_to_publish(inputs)})
        code, problem = _run_harness(inputs, environ)
    except ConformanceError as error:
        code, problem = error.exit_code, str(error)
    except OSError as error:
        code, problem = ConformanceError.exit_code, str(error)

    if inputs["command"] == "record" and code == 0 and Path(paths["recording"]).is_file():
        # The step has done its part, but a recording is not a pass.
        runner.set_outputs(environ, {"verdict": "error", "exit-code": "0"})
        runner.add_to_summary(environ, _RECORDED)
        return 0
    results = _agreeing_results(out, code)
    if results is None:
        code = code if code == InputError.exit_code else ConformanceError.exit_code
        results = no_results(problem)
        _write_error_reports(out, redact(problem, find_secrets()))
    runner.set_outputs(environ, {"verdict": results.verdict, "exit-code": str(code)})
    changes = changes_since(_baseline(inputs), results, runner.warn)
    runner.write_summary(environ, out / "summary.md", results, changes)
    for caution in results.cautions[:5]:
        runner.warn(caution)
    runner.annotate(results, list(annotations(results, changes)))
    return code


def publish_step(environ: Mapping[str, str]) -> int:
    """Post the results of the action's first step, which ran the harness, to GitHub.

    If that step ended without a verdict, first remove its container. Nothing is posted if the input
    `publish` is "none". If results.json does not have the verdict that the first step gave, an
    error is posted instead. Always return 0, since the first step's exit code is what passes or
    fails the job.
    """
    inputs = read_inputs(environ)
    try:
        if "container" in inputs and "verdict" not in inputs:
            remove_container(inputs["container"])
    except (ConformanceError, OSError) as error:
        runner.warn(f"could not remove the container {inputs['container']}: {error}")
    if inputs.get("publish") == "none":
        return 0

    results = results_or_error(Path(inputs["out"]))
    if results.verdict != inputs.get("verdict", "error"):
        results = no_results("the job did not finish; see its log")
    # The first step has already warned of a missing baseline.
    changes = changes_since(_baseline(inputs), results, lambda _: None)
    job = WorkflowJob(
        inputs.get("name", "results"), inputs.get("origin", ""), inputs.get("artifact", "")
    )
    try:
        context = read_context(environ)
        api = connect(context, environ)
        context, results = settle_destination(api, context, environ, results)
        warnings = publish(
            api, context, [Report(job, results, changes)], inputs.get("publish", "all")
        )
    except ConformanceError as error:
        warnings = [f"nothing was posted: {error}"]
    for warning in warnings:
        runner.warn(warning)
    return 0


def _baseline(inputs: Inputs) -> Path | None:
    return Path(inputs["baseline"]) if "baseline" in inputs else None


def _run_harness(inputs: Inputs, environ: Mapping[str, str]) -> tuple[int, str]:
    """Run the harness in a child process, and return its exit code and an error message.

    The harness runs in a container if the inputs name an image. Otherwise the reference is
    installed and `setup` is run first, where needed. The message is never empty, even after a
    success. It is for use if the harness has left no results that match its exit code.
    """
    arguments, deadline = harness_arguments(inputs), deadline_of(inputs)
    container = f"mm-conformance-{secrets.token_hex(6)}"
    launcher = container_arguments(inputs, container)
    variables = {name: value for name, value in environ.items() if not name.startswith("INPUT_")}
    if launcher:
        runner.set_outputs(environ, {"container": container})
    else:
        variables = in_place.prepare(arguments, inputs, variables, deadline)
    # -I keeps the checkout and the runner's PYTHONPATH out of the harness.
    command = [sys.executable, "-I", "-m", "mm_conformance", *launcher, *arguments]
    code, problem = runner.stream(command, variables, deadline)
    return code, problem or f"the harness ended with exit code {code} and no results to match"


def _agreeing_results(out: Path, code: int) -> Results | None:
    """Return the results in `out`, or None if they are unreadable or contradict the exit code."""
    try:
        results = load_results(out)
    except InputError:
        return None
    expected = EXIT_CODES[results.verdict]
    refused = code == InputError.exit_code and results.verdict == "error"
    return results if code == expected or refused else None


def _write_error_reports(out: Path, problem: str) -> None:
    """Write reports that state only `problem`, for a harness that left no usable reports.

    The step's outputs name these files, so later steps expect them to exist. A failure to write
    them only gets a warning.
    """
    try:
        out.mkdir(parents=True, exist_ok=True)
        write_reports(out, unjudged(problem))
    except (ConformanceError, OSError) as error:
        runner.warn(f"could not write the reports: {error}")
