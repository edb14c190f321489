"""The commands that end in reports.

Imports wait, so that --help is quick and an earlier run's reports are gone at once.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from mm_conformance.cli import options
from mm_conformance.config import DEFAULT_OUT

if TYPE_CHECKING:
    from mm_conformance.reports.progress import Progress
    from mm_conformance.run.commands import Reported

_NOTES = "mm_conformance.notes"
_RECORDING = click.Path(path_type=Path)


class _Reporting(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = list(args)
        try:
            rest = super().parse_args(ctx, args)
        except click.UsageError as error:
            if not ctx.resilient_parsing:
                self._mark_mistake(words, error.format_message())
            raise
        ctx.meta[_NOTES] = tuple(self._overridden(ctx, words))
        return rest

    def _mark_mistake(self, words: list[str], message: str) -> None:
        """A mistyped flag costs no report, and lets no earlier green one be published."""
        from mm_conformance.run.out_folder import mark_outdated

        lenient = self.make_context(
            self.name, words, resilient_parsing=True, ignore_unknown_options=True
        )
        mark_outdated(lenient.params.get("out") or Path(DEFAULT_OUT), message)

    def _overridden(self, ctx: click.Context, words: list[str]) -> Iterator[str]:
        """Notes on the values that a later one has taken the place of."""
        given = Counter(self.make_parser(ctx).parse_args(words)[2])
        for flag, count in given.items():
            if not isinstance(flag, click.Option) or flag.is_flag:
                continue
            name, value = flag.opts[0], ctx.params.get(str(flag.name))
            if flag.metavar == "KEY=VALUE":
                keys = Counter(pair.partition("=")[0] for pair in value or ())
                for key in (key for key in keys if keys[key] > 1):
                    yield f"{name} {key} was given {keys[key]} times, and only the last counts."
            elif count > 1 and not flag.multiple:
                yield f"{name} was given {count} times, and only the last counts: {value}."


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
@click.option("--shard", metavar="I/N", help="Only the I-th of N even parts; see `merge`.")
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
        return commands.score(open_session(config, out, progress, _notes()), source)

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
        from mm_conformance.run import beginning, commands

        source = Recording.open(recording)
        policy = judging_policy(source.header.config.policy, flags)
        return commands.report(beginning.for_judging(source, policy, out), out, notes=_notes())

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
        from mm_conformance.run import beginning, commands

        shards = [Recording.open(path) for path in recordings]
        policies = [judging_policy(shard.header.config.policy, flags) for shard in shards]
        return commands.report(beginning.merged(shards, policies, out), out, notes=_notes())

    sys.exit(_in_folder(out, flags, work).results.exit_code)


def _notes() -> tuple[str, ...]:
    return tuple(click.get_current_context().meta[_NOTES])


def _run(out: Path, flags: dict[str, Any], *, score: bool) -> "Reported":
    def work(progress: "Progress") -> "Reported":
        from mm_conformance.cli.overrides import config_from
        from mm_conformance.run import commands
        from mm_conformance.run.session import open_session

        session = open_session(config_from(flags), out, progress, _notes())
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
