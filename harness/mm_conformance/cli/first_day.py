"""The commands that load no model."""

import sys
from pathlib import Path
from typing import Any

import click
from click.shell_completion import get_completion_class

from mm_conformance.cli import options
from mm_conformance.config import DEFAULT_ENGINE, DEFAULT_MODEL
from mm_conformance.errors import ConformanceError, InputError
from mm_conformance.reports.escape import log_safe, one_line


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
@options.engine
@options.device("Default: cuda, rocm or ascend if this machine has one, else cpu.")
@click.option("--model", metavar="ID_OR_DIR", help=f"The model. Default: {DEFAULT_MODEL}.")
def init(folder: Path, engine: str | None, device: str | None, model: str | None) -> None:
    """Write a config file, an example case and a workflow. Overwrites nothing.

    \b
    Example:
      mm-conformance init --engine vllm --device cuda
    """
    from mm_conformance.first_day.doctor import accelerators
    from mm_conformance.first_day.starter import starter_files, write_new
    from mm_conformance.worker.registry import find_adapter

    engine = engine or DEFAULT_ENGINE
    find_adapter(engine, "engine")
    # The other vendors' device files are also those of a laptop's graphics, or of other cards.
    certain = (name for name in accelerators() if name in ("cuda", "rocm", "ascend"))
    device = device or next(certain, "cpu")
    for path, is_new in write_new(folder, starter_files(engine, device, model or DEFAULT_MODEL)):
        _say(f"wrote {path}" if is_new else f"kept  {path}, which was already there")
    where = "" if folder == Path() else f" in {folder}"
    _say(f"Next{where}: `mm-conformance doctor`, then `mm-conformance run`.")


@click.command()
@options.config_file
@options.engine
@options.device("Also look for this device.")
@options.engine_python
@options.reference_python
def doctor(**flags: Any) -> None:
    """Say which engines, devices, memory and Docker there are, and how to get what is missing.

    Exits 3 if a run as the config file or the flags describe it could not start.

    \b
    Example:
      mm-conformance doctor --engine vllm --device cuda --engine-python /opt/vllm/bin/python
    """
    from mm_conformance.cli.overrides import config_from
    from mm_conformance.first_day.doctor import examine

    config = config_from(flags)
    sections = examine(config)
    for heading, observations in sections.items():
        _say(heading)
        width = max((len(each.subject) for each in observations), default=0)
        for each in observations:
            _say(f"  {'ok' if each.ok else 'missing':<8}{each.subject:<{width}}  {each.text}")
    needs = next(iter(sections.values()))
    if (config.file or any(flags.values())) and not all(each.ok for each in needs):
        sys.exit(ConformanceError.exit_code)


@click.command()
@options.selection
def validate(**flags: Any) -> None:
    """Check the config file, the cases and their media, and list the cases. Needs no model.

    \b
    Examples:
      mm-conformance validate
      mm-conformance validate @standard --tag video
    """
    from mm_conformance.cases.suite import all_tags, load_selection, matches, shard
    from mm_conformance.cli.overrides import config_from
    from mm_conformance.judge.notes import asset_notes, excluded_note
    from mm_conformance.run.plan import check_targets

    config = config_from(flags)
    check_targets(config)
    selection = load_selection(config)
    cases = shard(selection.cases, config.shard)
    width = max(len(case.id) for case in cases)
    for case in cases:
        requests = _counted(len(case.requests), "request")
        _say(f"{case.id:<{width}}  {requests:<12}  {', '.join(all_tags(case))}")
    of_assets = (note for case in cases for note in asset_notes(case))
    for note in dict.fromkeys((*selection.notes, *excluded_note(selection.excluded), *of_assets)):
        _say(f"Note: {note}")
    for known in () if flags["cases"] else config.policy.known_failures:
        if not any(matches(case_id, known.case) for case_id in selection.found):
            raise InputError(
                f"{config.file}: known_failures: {known.case!r} matches no case. "
                "Remove or correct it."
            )
    _say(f"{_counted(len(cases), 'case')}, no mistakes.")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print the script that completes commands and flags in a shell.

    \b
    Example, for ~/.bashrc:
      eval "$(mm-conformance completion bash)"
    """
    script = get_completion_class(shell)
    assert script is not None
    group = ctx.find_root().command
    click.echo(script(group, {}, "mm-conformance", "_MM_CONFORMANCE_COMPLETE").source())


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _say(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(log_safe(one_line(text)).encode(encoding, "backslashreplace").decode(encoding))
