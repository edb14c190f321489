"""The `publish` command, and the steps of the actions."""

import os
from pathlib import Path

import click

from mm_conformance.errors import EXIT_CODES
from mm_conformance.settings.config import DEFAULT_OUT


@click.command()
@click.argument("results", default=DEFAULT_OUT, type=click.Path(path_type=Path))
@click.option(
    "--name",
    help=(
        "The name of this job's row in the comment, and of its check. Default: the names of the "
        "workflow and the job."
    ),
)
@click.option(
    "--baseline",
    type=click.Path(path_type=Path),
    help="The base branch's results.json, so that the comment can say what has changed.",
)
@click.option(
    "--post",
    type=click.Choice(["all", "comment", "check"]),
    default="all",
    show_default=True,
    help="What to post.",
)
@click.option(
    "--pull-request",
    type=click.IntRange(1),
    help=(
        "The number of the pull request to comment on. Default: the pull request that started the "
        "job."
    ),
)
@click.option(
    "--artifact",
    help="The name of the artifact that holds report.html, so that the comment can link to it.",
)
@click.option(
    "--dry-run",
    is_flag=True,
    help="Print the comment and the check, and post nothing. This needs no token.",
)
@click.pass_context
def publish(
    ctx: click.Context,
    results: Path,
    name: str | None,
    baseline: Path | None,
    post: str,
    pull_request: int | None,
    artifact: str | None,
    dry_run: bool,
) -> None:
    """Post a run's results to GitHub, as a comment and a check.

    RESULTS is a results.json, or the folder that holds it. The variables GITHUB_TOKEN,
    GITHUB_REPOSITORY and GITHUB_SHA must be set. The command exits as the run did, whether or not
    the results could be posted. It exits 2 for a shard that passes, since only `merge` can give the
    verdict of a sharded run.

    \b
    Example:
      mm-conformance publish mm-conformance-out --name h100 --baseline main/results.json
    """
    from dataclasses import replace

    from mm_conformance.errors import ConformanceError, InputError
    from mm_conformance.github import publish as posting
    from mm_conformance.github import runner
    from mm_conformance.github.context import read_context, read_event
    from mm_conformance.github.inputs import job_of
    from mm_conformance.github.place import settle_destination
    from mm_conformance.protocol.codec import digest
    from mm_conformance.reports.results_file.reading import current_results

    loaded = current_results(results)
    if loaded.is_no_verdict:
        raise InputError(f"{results}: {posting.no_verdict_message(loaded)}.")
    runner.say(f"Verdict: {loaded.verdict} ({loaded.tally})")
    job = job_of({"out": DEFAULT_OUT, **({"name": name} if name else {})}, os.environ)
    if not name:
        folder = os.path.relpath(results if results.is_dir() else results.parent)
        job = replace(job, origin=job.origin + digest(folder)[:8])
    changes = posting.changes_since(baseline, loaded, runner.warn)
    report = posting.Report(replace(job, artifact=artifact or ""), loaded, changes)
    unknown = {
        "GITHUB_REPOSITORY": "OWNER/REPOSITORY",
        "GITHUB_SHA": [*loaded.tested.shas, "0" * 40][0],
    }
    context = read_context({**unknown, **os.environ} if dry_run else os.environ)
    context = replace(context, pull=pull_request or context.pull)
    if dry_run:
        for line in posting.preview(context, report, post):
            runner.say(line)
        ctx.exit(EXIT_CODES[loaded.verdict])
    if post == "comment" and context.pull is None and "workflow_run" not in read_event(os.environ):
        raise InputError("this event has no pull request to comment on; give --pull-request")
    api = posting.connect(context, os.environ)
    try:
        context, loaded = settle_destination(api, context, os.environ, loaded)
        warnings = posting.publish(api, context, [replace(report, results=loaded)], post)
    except ConformanceError as error:
        warnings = [f"nothing was posted: {error}"]
    for warning in warnings:
        runner.warn(warning)
    ctx.exit(EXIT_CODES[loaded.verdict])


@click.command(hidden=True)
@click.argument("step", type=click.Choice(["run", "publish", "publish-artifacts"]))
@click.pass_context
def action_step(ctx: click.Context, step: str) -> None:
    """One step of action.yml or publish/action.yml, whose inputs are in the environment."""
    from mm_conformance.github import action, fork

    steps = {
        "run": action.run_step,
        "publish": action.publish_step,
        "publish-artifacts": fork.publish_artifacts,
    }
    ctx.exit(steps[step](os.environ))
