"""The two steps of action.yml. Only the second is given the GitHub token."""

import secrets
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from mm_conformance.container.arguments import target_settings, value_of
from mm_conformance.container.launch import handling_signals, remove_container
from mm_conformance.errors import EXIT_CODES, ConformanceError, InputError
from mm_conformance.github import runner
from mm_conformance.github.check import annotations
from mm_conformance.github.context import read_context
from mm_conformance.github.inputs import (
    Inputs,
    container_arguments,
    harness_arguments,
    job_of,
    read_inputs,
    what_to_publish,
)
from mm_conformance.github.publish import Report, changes_since, connect, publish
from mm_conformance.github.results import Results, load_results, results_or_error
from mm_conformance.github.rows import Job
from mm_conformance.judge import verdicts
from mm_conformance.redaction import find_secrets, redact
from mm_conformance.reports.files import write_reports
from mm_conformance.reports.names import remove_reports

_FILES = {
    "results": "results.json",
    "junit": "junit.xml",
    "summary": "summary.md",
    "report": "report.html",
    "recording": "recording.jsonl",
}
_RECORDED = "## mm-conformance: recorded\n\nNothing is judged until a job runs `command: score`.\n"


def run_step(environ: Mapping[str, str]) -> int:
    """Runs the harness, and reports however that ends."""
    inputs = read_inputs(environ)
    out = Path(inputs["out"])
    job = job_of(inputs, environ)
    # Written first, since a cancelled step may get no further.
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
        results = Results("error", problem)
        _write_error_reports(out, redact(problem, find_secrets()))
    runner.set_outputs(environ, {"verdict": results.verdict, "exit-code": str(code)})
    changes = changes_since(_baseline(inputs), results, runner.warn)
    runner.write_summary(environ, out / "summary.md", results, changes)
    runner.annotate(results, list(annotations(results, changes)))
    return code


def publish_step(environ: Mapping[str, str]) -> int:
    """Never fails: the verdict is the first step's."""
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
        results = Results("error", "the job did not finish; see its log")
    # The first step has already warned of a missing baseline.
    changes = changes_since(_baseline(inputs), results, lambda _: None)
    report = Report(Job(inputs.get("name", "results"), inputs.get("origin", "")), results, changes)
    try:
        context = read_context(environ)
        warnings = publish(
            connect(context, environ), context, [report], inputs.get("publish", "all")
        )
    except ConformanceError as error:
        warnings = [f"nothing was posted: {error}"]
    for warning in warnings:
        runner.warn(warning)
    return 0


def _baseline(inputs: Inputs) -> Path | None:
    return Path(inputs["baseline"]) if "baseline" in inputs else None


def _run_harness(inputs: Inputs, environ: Mapping[str, str]) -> tuple[int, str]:
    arguments = harness_arguments(inputs)
    container = f"mm-conformance-{secrets.token_hex(6)}"
    launcher = container_arguments(inputs, container)
    variables = {name: value for name, value in environ.items() if not name.startswith("INPUT_")}
    if launcher:
        runner.set_outputs(environ, {"container": container})
    else:
        variables.update(_prepare_in_place(arguments, inputs, variables))
    # -I keeps the checkout and the runner's PYTHONPATH out of the harness.
    return _stream([sys.executable, "-I", "-m", "mm_conformance", *launcher, *arguments], variables)


def _prepare_in_place(
    arguments: Sequence[str], inputs: Inputs, environ: Mapping[str, str]
) -> dict[str, str]:
    """The runner's own Python is the target, and the reference gets this environment."""
    variables = {}
    engine, reference = "MM_CONFORMANCE_ENGINE_PYTHON", "MM_CONFORMANCE_REFERENCE_PYTHON"
    if not environ.get(engine) and None in target_settings(arguments, "python"):
        variables[engine] = shutil.which("python3") or "python"
    has_reference = environ.get(reference) or value_of(arguments, "--reference-python")
    if arguments[0] in ("run", "score") and not has_reference:
        script = Path(environ["GITHUB_ACTION_PATH"], "scripts", "install-reference")
        command = ["sh", str(script), sys.prefix, inputs.get("torch-index-url", "")]
        if _stream(command, environ)[0]:
            raise ConformanceError(
                "could not install the CPU reference; check the input torch-index-url, "
                "or give an interpreter that has it as reference-python"
            )
    return variables


def _stream(command: Sequence[str], environ: Mapping[str, str]) -> tuple[int, str]:
    """Runs a command with its output made inert. Returns its exit code and its last error."""
    problem = ""
    with (
        subprocess.Popen(
            command,
            env=environ,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as child,
        # The runner signals this process alone.
        handling_signals(lambda *_: child.send_signal(signal.SIGTERM)),
    ):
        for line in child.stdout or ():
            runner.say(line.rstrip("\n"))
            if line.startswith("Error: "):
                problem = line.removeprefix("Error: ").strip()
    code = child.returncode
    return code, problem or f"the harness ended with exit code {code} and no results to match"


def _agreeing_results(out: Path, code: int) -> Results | None:
    try:
        results = load_results(out)
    except InputError:
        return None
    expected = EXIT_CODES[results.verdict]
    refused = code == InputError.exit_code and results.verdict == "error"
    return results if code == expected or refused else None


def _write_error_reports(out: Path, problem: str) -> None:
    """The files that the outputs name, for a harness that never got to write them."""
    problems = (verdicts.Problem("error", problem),)
    try:
        out.mkdir(parents=True, exist_ok=True)
        write_reports(out, verdicts.Results(problems=problems, complete=False))
    except (ConformanceError, OSError) as error:
        runner.warn(f"could not write the reports: {error}")
