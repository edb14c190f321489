"""The commands that end in reports.

Imports wait, so that --help is quick and an earlier run's reports are gone at once.
"""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mm_conformance.cli import options
from mm_conformance.config import DEFAULT_OUT
from mm_conformance.errors import ConformanceError, InputError
from mm_conformance.reports.names import REPORTS

if TYPE_CHECKING:
    from mm_conformance.reports.progress import Progress
    from mm_conformance.run.commands import Reported

_RECORDING = click.Path(path_type=Path)


class _Reporting(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A mistyped flag must not leave an earlier run's green reports to be published."""
        words = list(args)
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            if not ctx.resilient_parsing:
                self._report_mistake(words, error.format_message())
            raise

    def _report_mistake(self, words: list[str], message: str) -> None:
        from mm_conformance.run.out_folder import claimed

        lenient = self.make_context(
            self.name, words, resilient_parsing=True, ignore_unknown_options=True
        )
        out = lenient.params.get("out") or Path(DEFAULT_OUT)
        if any((out / name).exists() for name in REPORTS):
            with contextlib.suppress(ConformanceError), claimed(out):
                raise InputError(message)


@click.command(cls=_Reporting)
@options.selection
@options.model
@options.target
@options.reference
@options.scoring
@click.option(
    "--overlap/--no-overlap",
    default=None,
    help="Score while the target runs. Default: on an accelerator, given 4 cores.",
)
@options.policy
@options.workers
@options.output
def run(out: Path, **flags: Any) -> None:
    """Run cases on a target, and judge it against the CPU reference.

    CASES are files, folders, @smoke (the default) or @standard.

    \b
    Examples:
      mm-conformance run
      mm-conformance run @standard --engine vllm --device cuda
      mm-conformance run cases --target-model ./converted --only 'image/*'
    """
    sys.exit(_run(out, flags, score=True).results.exit_code)


@click.command(cls=_Reporting)
@options.selection
@options.model
@options.target
@options.reference
@options.policy
@options.workers
@options.output
def record(out: Path, **flags: Any) -> None:
    """Run the target alone, for `score` to finish on another machine.

    Exits 0 when every case has been put to the target. That is no verdict, and the reports say so.

    \b
    Example:
      mm-conformance record @standard --engine vllm --device cuda --out recorded
    """
    reported = _run(out, flags, score=False)
    sys.exit(reported.results.exit_code if reported.results.problems else 0)


@click.command(cls=_Reporting)
@click.argument("recording", type=_RECORDING)
@click.option("--cases", multiple=True, type=click.Path(), help="Where its cases are now.")
@options.config_file
@options.assets
@options.model
@options.reference
@options.scoring
@options.policy
@options.workers
@options.output
def score(recording: Path, out: Path, **flags: Any) -> None:
    """Add the reference's scores to a recording from `record`, and judge it.

    \b
    Example:
      mm-conformance score recorded/recording.jsonl
    """

    def work(progress: "Progress") -> "Reported":
        from mm_conformance.cli.overrides import scoring_config
        from mm_conformance.recording.file import Recording
        from mm_conformance.run import commands
        from mm_conformance.run.session import open_session

        source = Recording.open(recording)
        config = scoring_config(source.header.config, flags)
        return commands.score(open_session(config, out, progress), source)

    sys.exit(_in_folder(out, flags, work).results.exit_code)


@click.command(cls=_Reporting)
@click.argument("recording", type=_RECORDING)
@options.config_file
@options.policy
@options.output
def judge(recording: Path, out: Path, **flags: Any) -> None:
    """Judge a recording again, perhaps under another policy. Needs no model and no torch.

    \b
    Example:
      mm-conformance judge mm-conformance-out/recording.jsonl --check top-k --out again
    """

    def work(_: "Progress") -> "Reported":
        from mm_conformance.cli.overrides import judging_policy
        from mm_conformance.recording.file import Recording
        from mm_conformance.run import commands

        source = Recording.open(recording)
        policy = judging_policy(source.header.config.policy, flags)
        return commands.report(commands.copied(source, out), policy, out)

    sys.exit(_in_folder(out, flags, work).results.exit_code)


@click.command(cls=_Reporting)
@click.argument("recordings", nargs=-1, required=True, type=_RECORDING)
@options.config_file
@options.policy
@options.output
def merge(recordings: tuple[Path, ...], out: Path, **flags: Any) -> None:
    """Join the recordings of all shards of a run into one verdict.

    \b
    Example:
      mm-conformance merge shard-*/recording.jsonl
    """

    def work(_: "Progress") -> "Reported":
        from mm_conformance.cli.overrides import judging_policy
        from mm_conformance.recording.file import Recording
        from mm_conformance.run import commands

        whole = commands.merged([Recording.open(path) for path in recordings], out)
        return commands.report(whole, judging_policy(whole.header.config.policy, flags), out)

    sys.exit(_in_folder(out, flags, work).results.exit_code)


def _run(out: Path, flags: dict[str, Any], *, score: bool) -> "Reported":
    def work(progress: "Progress") -> "Reported":
        from mm_conformance.cli.overrides import config_from
        from mm_conformance.run import commands
        from mm_conformance.run.session import open_session

        session = open_session(config_from(flags), out, progress)
        return commands.run(session, resume=bool(flags["resume"]), score=score)

    return _in_folder(out, flags, work, is_verdict=score, records_afresh=not flags["resume"])


def _in_folder(
    out: Path,
    flags: dict[str, Any],
    work: Callable[["Progress"], "Reported"],
    *,
    is_verdict: bool = True,
    records_afresh: bool = False,
) -> "Reported":
    from mm_conformance.run.interruption import interruptible
    from mm_conformance.run.out_folder import claimed

    with interruptible(), claimed(out, records_afresh=records_afresh):
        from mm_conformance.reports.progress import Progress
        from mm_conformance.reports.terminal import closing_lines

        progress = Progress(sys.stdout, verbose=bool(flags.get("verbose")))
        try:
            reported = work(progress)
        finally:
            progress.finish()
        results = reported.results
        for line in closing_lines(results, reported.context, out):
            progress.say(line)
        if is_verdict or results.problems:
            progress.say(results.headline, label=results.verdict)
        else:
            progress.say("Recorded, and not judged yet: `mm-conformance score` does that.")
    return reported
