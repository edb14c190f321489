"""The commands that write reports: `run`, `stress`, `record`, `score`, `judge` and `merge`.

Slow imports are made inside the functions, so that --help is quick and an earlier run's reports are
removed at once.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

import click

from mm_conformance.cli import options
from mm_conformance.cli.sections import SectionCommand
from mm_conformance.settings.config import DEFAULT_OUT
from mm_conformance.settings.declaration import RECORDING

if TYPE_CHECKING:
    from mm_conformance.reports.progress import Progress
    from mm_conformance.results.run import Results

_NOTES = "mm_conformance.notes"
_RECORDING_PATH = click.Path(path_type=Path)


class _ReportingCommand(SectionCommand):
    """The click class of the commands that write reports, which adds two steps to parsing.

    After a usage error, it marks the reports in the output folder as out of date. After a
    successful parse, it keeps notes on flags that were given twice, for the reports.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = list(args)
        try:
            rest = super().parse_args(ctx, args)
        except click.UsageError as error:
            if not ctx.resilient_parsing:
                self._mark_mistake(words, error.format_message())
            raise
        ctx.meta[_NOTES] = tuple(self._notes_on_repeated_flags(ctx, words))
        return rest

    def _mark_mistake(self, words: list[str], message: str) -> None:
        """Mark what the output folder holds as out of date, after the usage error `message`.

        The folder is found by parsing `words`, the command's arguments, again leniently. Nothing is
        deleted, so a mistyped flag costs no report, and yet an earlier pass cannot be published as
        new. If the command was to replace the folder's recording, the recording is marked too, so
        that later commands refuse it.
        """
        from mm_conformance.run.out_folder import mark_outdated, mark_superseded

        lenient = self.make_context(
            self.name,
            list(words),
            resilient_parsing=True,
            ignore_unknown_options=True,
            allow_extra_args=True,
        )
        given, out = lenient.params, lenient.params.get("out") or Path(DEFAULT_OUT)
        mark_outdated(out, message)
        sources = given.get("recordings") or [*filter(None, [given.get("recording")])]
        if self.name in RECORDING:
            mark_superseded(out, by_resuming="--resume" in words)
        # An unknown flag is parsed as the recording, so the real one ends up in `lenient.args`.
        elif sources and _are_elsewhere([*sources, *map(Path, lenient.args)], out):
            mark_superseded(out)
        elif not sources and any(word.split("=")[0] == "--out" for word in words):
            mark_superseded(out)  # A pipeline's list of recordings has come out empty.

    def _notes_on_repeated_flags(self, ctx: click.Context, words: list[str]) -> Iterator[str]:
        """Yield a note for each flag that was repeated in the arguments `words`, and lost a value.

        A flag that collects several values gets no note, unless it repeats the key of a
        `KEY=VALUE`.
        """
        given = Counter(self.make_parser(ctx).parse_args(words)[2])
        for flag, count in given.items():
            if not isinstance(flag, click.Option) or flag.is_flag:
                continue
            name, value = flag.opts[0], ctx.params.get(str(flag.name))
            if flag.metavar == "KEY=VALUE":
                keys = Counter(pair.partition("=")[0] for pair in value or ())
                for key, times in keys.items():
                    if times > 1:
                        yield f"{name} {key} was given {times} times, and only the last counts."
            elif count > 1 and not flag.multiple:
                yield f"{name} was given {count} times, and only the last counts: {value}."


@click.command(cls=_ReportingCommand)
@options.of_a_run("run")
def run(out: Path, **flags: Any) -> None:
    """Run cases on your engine, and compare its answers with the CPU reference.

    CASES can be case files, folders of them, or JSONL files of chat requests. They can also be the
    bundled suites @smoke, @standard, @extended and @sampling. Without CASES, the config file's
    cases are run, or else @smoke.

    In the flags below, "the target" is your engine on your device, and "the reference" is the same
    model in float32. The "noise floor" is the error that rounding alone would cause.

    \b
    Examples:
      mm-conformance run
      mm-conformance run @standard --engine vllm --device cuda
      mm-conformance run cases --target-model ./converted --only 'image/*'
    """
    sys.exit(_run(out, flags, score=True).exit_code)


@click.command(cls=_ReportingCommand)
@options.of_a_run("stress")
def stress(out: Path, **flags: Any) -> None:
    """Put your engine under load, and judge every answer.

    The engine gets the requests of CASES and those of the bundled suite @serving, in an order that
    is drawn from --seed. That order is called a schedule. It has batches of every size, requests
    that arrive while others decode, cancellations, and prompts of many lengths. After a failure,
    the command looks for a small schedule that still fails, and saves it for --schedule.

    \b
    Examples:
      mm-conformance stress --engine vllm --device cuda
      mm-conformance stress cases --requests 10000 --concurrency 64 --seed 7
    """
    sys.exit(_run(out, flags | {"stress": True}, score=True).exit_code)


@click.command(cls=_ReportingCommand)
@options.of_a_run("record")
def record(out: Path, **flags: Any) -> None:
    """Record your engine's answers, so that `score` can judge them on another machine.

    The command exits 0 when the engine has been asked every case. That does not mean that the
    answers are right. With --stress, or any other flag under Load, the engine gets the requests
    that `stress` would send.

    \b
    Example:
      mm-conformance record @standard --engine vllm --device cuda --out recorded
    """
    load = ("stress", "requests", "concurrency", "seed", "schedule")
    is_stress = any(flags[name] is not None for name in load)
    results = _run(out, flags | {"stress": is_stress or None}, score=False)
    sys.exit(results.exit_code if results.problems else 0)


@click.command(cls=_ReportingCommand)
@click.argument("recording", type=_RECORDING_PATH)
@options.flag(
    "Cases",
    "--cases",
    "PATH",
    "Where the recording's cases are on this machine, if they have moved.",
    multiple=True,
    type=click.Path(),
)
@options.settings("score")
@options.config_file
@options.verbose
@options.out
def score(recording: Path, out: Path, **flags: Any) -> None:
    """Run the reference on the answers that `record` has saved, and judge them.

    RECORDING is a recording.jsonl. This machine needs the same cases and model files as the one
    that recorded it, but neither the engine nor the device.

    \b
    Example:
      mm-conformance score recorded/recording.jsonl
    """

    def work(recordings: Sequence[Path], out: Path, progress: "Progress") -> "Results":
        from mm_conformance.cli.overrides import scoring_config
        from mm_conformance.recording.file import Recording
        from mm_conformance.run import commands
        from mm_conformance.run.session import open_session

        source = Recording.open(recordings[0])
        config = scoring_config(source, flags)
        return commands.score(open_session(config, out, progress, _notes()), source)

    _from_recordings([recording], out, flags, work)


@click.command(cls=_ReportingCommand)
@click.argument("recording", type=_RECORDING_PATH)
@options.settings("judge")
@options.config_file
@options.out
def judge(recording: Path, out: Path, **flags: Any) -> None:
    """Judge a finished run again, perhaps with other limits or known failures.

    RECORDING is the run's recording.jsonl. The command writes new reports from the numbers in that
    file, so it needs no model and no torch.

    \b
    Example:
      mm-conformance judge mm-conformance-out/recording.jsonl --check top-k --out again
    """

    def work(recordings: Sequence[Path], out: Path, _: "Progress") -> "Results":
        from mm_conformance.cli.overrides import judging_config
        from mm_conformance.recording.file import Recording
        from mm_conformance.run import beginning, commands

        source = Recording.open(recordings[0])
        config = judging_config(source, flags)
        return commands.report(beginning.for_judging(source, config, out), out, notes=_notes())

    _from_recordings([recording], out, flags, work)


@click.command(cls=_ReportingCommand)
@click.argument("recordings", nargs=-1, required=True, type=_RECORDING_PATH)
@options.settings("merge")
@options.config_file
@options.out
def merge(recordings: tuple[Path, ...], out: Path, **flags: Any) -> None:
    """Join the recordings of all shards of a run into one verdict.

    A shard is a part of a run, made with --shard. Each shard must be given exactly once.

    \b
    Example:
      mm-conformance merge shard-*/recording.jsonl
    """

    def work(recordings: Sequence[Path], out: Path, _: "Progress") -> "Results":
        from mm_conformance.cli.overrides import judging_config
        from mm_conformance.recording.file import Recording
        from mm_conformance.run import beginning, commands

        shards = [Recording.open(path) for path in recordings]
        configs = [judging_config(shard, flags) for shard in shards]
        return commands.report(beginning.merged(shards, configs, out), out, notes=_notes())

    _from_recordings(recordings, out, flags, work)


def _are_elsewhere(recordings: Sequence[Path], out: Path) -> bool:
    """Return whether none of the `recordings` lies in `out`, or in a model's folder within it.

    Each is a file or its folder. Any folder exactly two levels below `out` is taken for a model's.
    """
    folders = ((path if path.is_dir() else path.parent).resolve() for path in recordings)
    return not any(out.resolve() in (folder, *folder.parents[1:2]) for folder in folders)


def _notes() -> tuple[str, ...]:
    return tuple(click.get_current_context().meta[_NOTES])


def _run(out: Path, flags: dict[str, Any], *, score: bool) -> "Results":
    def work(progress: "Progress", signalled: Event) -> "Results":
        from mm_conformance.cli.overrides import config_from
        from mm_conformance.run.models import run_all

        config, resume = config_from(flags), bool(flags["resume"])
        return run_all(config, out, progress, signalled, _notes(), resume=resume, score=score)

    return _in_folder(out, flags, work, is_verdict=score, records_afresh=not flags["resume"])


def _from_recordings(
    paths: Sequence[Path],
    out: Path,
    flags: dict[str, Any],
    work: Callable[[Sequence[Path], Path, "Progress"], "Results"],
) -> None:
    """Call `work` on the recordings, once for each model in them, and exit with the run's code.

    `work` is given one model's recordings, that model's output folder, and the progress display.
    The old reports in `out` are removed first. If the recordings come from elsewhere, any recording
    in `out` is marked as due to be replaced.
    """

    def for_each(progress: "Progress", signalled: Event) -> "Results":
        from mm_conformance.run.models import from_recordings
        from mm_conformance.run.out_folder import mark_superseded

        if _are_elsewhere(paths, out):
            mark_superseded(out)
        return from_recordings(
            paths, out, lambda own, to: work(own, to, progress), progress, signalled
        )

    sys.exit(_in_folder(out, flags, for_each).exit_code)


def _in_folder(
    out: Path,
    flags: dict[str, Any],
    work: Callable[["Progress", Event], "Results"],
    *,
    is_verdict: bool = True,
    records_afresh: bool = False,
) -> "Results":
    """Lock the output folder, remove its reports, call `work`, and return the results of `work`.

    `work` is given the progress display, and an event that is set by an interruption. The closing
    lines and the verdict are printed afterwards. `is_verdict` is false for `record`, which then
    says that nothing is judged yet, unless the run had problems. `records_afresh` sets an old
    recording aside.
    """
    from mm_conformance.run.interruption import interruptible
    from mm_conformance.run.out_folder import claimed

    with (
        interruptible() as signalled,
        claimed(out, records_afresh=records_afresh, resumes=bool(flags.get("resume"))),
    ):
        from mm_conformance.cases.kept_assets import downloading
        from mm_conformance.reports.progress import Progress
        from mm_conformance.reports.terminal import closing_lines

        progress = Progress(sys.stdout, verbose=bool(flags.get("verbose")))
        try:
            with downloading(progress.say):
                results = work(progress, signalled)
        finally:
            progress.finish()
        for line in closing_lines(results, out):
            progress.say(line)
        if is_verdict or results.problems:
            progress.say(results.headline, label=results.verdict)
        else:
            progress.say(
                "The answers are recorded, but not judged yet. `mm-conformance score` judges them."
            )
    return results
