"""Posts, from a workflow_run job, the results that a fork's run uploaded.

The artifacts are a stranger's. Only their results.json is read, as data; the commit and the pull
request come from GitHub.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mm_conformance.errors import ConformanceError, InputError
from mm_conformance.github import runner
from mm_conformance.github.api import ApiError
from mm_conformance.github.context import read_context, read_event
from mm_conformance.github.place import no_pull_message, pull_of_run
from mm_conformance.github.publish import Report, changes_since, connect, publish
from mm_conformance.github.rows import WHOLE_RUN, WorkflowJob
from mm_conformance.reports.results_file.reading import no_results, results_or_error

_MOST_ARTIFACTS = 50


def publish_artifacts(environ: Mapping[str, str]) -> int:
    """Post the results in the downloaded artifacts of another workflow run, such as a fork's.

    The workflow_run event names that run, and the input `results` names the folder of the
    downloads. Return the step's exit code: 3 if anything could not be posted, and otherwise 0,
    whatever the verdicts are.
    """
    run = read_event(environ).get("workflow_run")
    if not run:
        raise InputError("the publish action runs only on the workflow_run event")
    if run.get("conclusion") in (None, "skipped", "action_required"):
        runner.say("The run has not taken place, so there is nothing to post.")
        return 0
    if not (downloads := environ.get("INPUT_RESULTS")):
        raise InputError("input results: give the folder into which the artifacts were downloaded")
    context = replace(read_context(environ), run=run["id"], attempt=run["run_attempt"])
    api = connect(context, environ)
    reports = _read_artifacts(run, Path(downloads), environ.get("INPUT_BASELINE"))
    for report in reports:
        runner.say(f"{report.job.name}: {report.results.verdict} ({report.results.tally})")

    warnings = []
    try:
        context = replace(context, pull=pull_of_run(api, context, run))
    except ApiError as error:
        warnings.append(no_pull_message(error))
    if not context.pull and not warnings:
        runner.say("No open pull request has this commit as its head, so there is no comment.")
    warnings += publish(api, context, reports)
    for warning in warnings:
        runner.warn(warning)
    # Posting is all that this job is for. The verdict is in the check, and in the fork's run.
    return ConformanceError.exit_code if warnings else 0


def _read_artifacts(run: dict[str, Any], downloads: Path, baseline: str | None) -> list[Report]:
    """Return a report for each artifact in `downloads`, apart from shards that pass.

    `run` is GitHub's description of the workflow run that uploaded them. `baseline` is a folder
    with the base branch's artifacts to compare with, laid out like `downloads`.

    Add an error for the whole workflow if no report is left, or if all pass although `run` did not
    succeed. An artifact with no readable results gets a report of an error. If there are over 50
    artifacts, none is read, and the only report is an error for the whole workflow.
    """
    workflow = run.get("name") or "workflow"
    # A lone artifact is unpacked in the folder itself, and several in a folder each.
    if (downloads / "results.json").exists() or not downloads.is_dir():
        folders = [downloads]
    else:
        folders = sorted(p for p in downloads.iterdir() if p.is_dir() and not p.is_symlink())
    if len(folders) > _MOST_ARTIFACTS:
        problem = f"the run has {len(folders)} artifacts; at most {_MOST_ARTIFACTS} are read"
        return [Report(WorkflowJob(workflow, WHOLE_RUN), no_results(problem))]
    reports = []
    for folder in folders or [downloads]:
        below = folder.relative_to(downloads)
        results = results_or_error(folder / "results.json")
        changes = changes_since(Path(baseline, below) if baseline else None, results, runner.warn)
        job = (
            WorkflowJob(f"{workflow} / {below}", artifact=str(below))
            if below.parts
            else WorkflowJob(workflow, WHOLE_RUN)
        )
        reports.append(Report(job, results, changes))
    reports = [report for report in reports if not report.results.is_no_verdict]
    problem = "" if reports else "the run uploaded only shards, and no result of `merge`"
    if run["conclusion"] != "success" and all(r.results.verdict == "pass" for r in reports):
        # The job that went wrong may have uploaded nothing.
        problem = f"the run ended as {run['conclusion']} although every uploaded result passes"
    if problem:
        reports = [report for report in reports if report.job.name != workflow]
        reports.append(Report(WorkflowJob(workflow, WHOLE_RUN), no_results(problem)))
    return reports
