"""The commands `init`, `doctor`, `validate`, `fetch` and `completion`. None loads a model."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from click.shell_completion import get_completion_class

from mm_conformance.cli import options
from mm_conformance.cli.sections import SectionCommand
from mm_conformance.errors import ConformanceError
from mm_conformance.reports.escape import log_safe, one_line
from mm_conformance.settings.config import CONFIG_FILE, DEFAULT_MODEL, DEFAULT_OUT
from mm_conformance.settings.target import DEFAULT_ENGINE, Target


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path), default=".")
@options.settings("init")
@options.flag(
    "Target",
    "--device",
    "NAME",
    "The device to test. Default: cuda, rocm or ascend if there is one, else cpu.",
)
@click.option("--model", metavar="ID_OR_DIR", help=f"The model. Default: {DEFAULT_MODEL}.")
def init(
    folder: Path, engine: str | None, device: str | None, dtype: str | None, model: str | None
) -> None:
    """Write a config file, an example case and a GitHub workflow.

    They go into FOLDER, or into the current folder. A file that already exists is left alone.

    \b
    Example:
      mm-conformance init --engine vllm --device cuda
    """
    from mm_conformance.getting_started.doctor import accelerators
    from mm_conformance.getting_started.starter import ignore_output, starter_files, write_new
    from mm_conformance.github.workflow import ORG_HINT
    from mm_conformance.worker.registry import find_adapter

    engine = engine or DEFAULT_ENGINE
    find_adapter(engine, "engine")
    # The other vendors' device files are also those of a laptop's graphics, or of other cards.
    certain = (name for name in accelerators() if name in ("cuda", "rocm", "ascend"))
    device = device or next(certain, "cpu")
    dtype, model = dtype or Target.dtype, model or DEFAULT_MODEL
    files = starter_files(folder, engine, device, dtype, model)
    for path, is_new in write_new(folder, files):
        chosen = f": {engine} on {device} in {dtype}, {model}" if path.name == CONFIG_FILE else ""
        _say(f"wrote {path}{chosen}" if is_new else f"kept  {path}, which was already there")
    if ignoring := ignore_output(folder):
        _say(f"added {DEFAULT_OUT} to {ignoring}")
    _say(f"In the workflow, {ORG_HINT}")
    where = "" if folder == Path() else f" in {folder}"
    _say(f"Next{where}: `mm-conformance doctor`, then `mm-conformance run`.")


@click.command()
@options.settings("doctor")
@options.config_file
def doctor(**flags: Any) -> None:
    """Check that this machine can start a run, and say how to get what is missing.

    The command looks for engines, devices, free memory and Docker. It exits 3 if the run that the
    config file and the flags describe could not start.

    \b
    Example:
      mm-conformance doctor --engine vllm --device cuda --engine-python /opt/vllm/bin/python
    """
    from mm_conformance.cli.overrides import config_from
    from mm_conformance.getting_started.doctor import examine

    config = config_from(flags)
    if config.models:
        # What an engine needs is the same for every model, so each engine is examined once.
        targets = {(t.engine, t.device, t.python): t for m in config.models for t in m.targets}
        config = replace(config.models[0], targets=tuple(targets.values()))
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
@options.cases
@options.settings("validate")
@options.only_model
@options.config_file
def validate(**flags: Any) -> None:
    """Check the config file, the cases and their media, and list the cases.

    No model is loaded or downloaded.

    \b
    Examples:
      mm-conformance validate
      mm-conformance validate @standard --tag video
    """
    from mm_conformance.cases.kept_assets import downloading
    from mm_conformance.cli.overrides import config_from
    from mm_conformance.getting_started.validation import validation

    with downloading(_say):
        for line in validation(config_from(flags), names_cases=bool(flags["cases"])):
            _say(line)


@click.command(cls=SectionCommand)
@options.of_a_run("run")
def fetch(**flags: Any) -> None:
    """Download everything that `run` would, so that it can run offline.

    Give this command the flags that you will give to `run`. It downloads the models, the LoRA
    adapter and any media that cases name by URL, and lists what to copy to an offline machine. No
    model is loaded, and this machine needs neither the engine nor the device.

    \b
    Examples:
      mm-conformance fetch
      mm-conformance fetch @standard --engine vllm --model Qwen/Qwen2.5-VL-3B-Instruct
    """
    from mm_conformance.cli.overrides import config_from
    from mm_conformance.getting_started import fetching
    from mm_conformance.reports.progress import Progress

    progress = Progress(sys.stdout)
    try:
        fetching.fetch(config_from(flags), progress)
    finally:
        progress.finish()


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


def _say(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(log_safe(one_line(text)).encode(encoding, "backslashreplace").decode(encoding))
