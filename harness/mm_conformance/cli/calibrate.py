"""The `calibrate` command."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from mm_conformance.cli import options
from mm_conformance.cli.sections import SectionCommand
from mm_conformance.errors import InputError


@click.command(cls=SectionCommand)
@options.settings("calibrate")
@options.only_target
@options.config_file
@options.verbose
@options.out
def calibrate(out: Path, **flags: Any) -> None:
    """Check that the verdict can be trusted on your engine and device.

    Run this once, before you make the check a condition for merging. It runs SmolVLM-256M and
    Whisper tiny, or else --model: first as they are, and then with weaker and weaker faults
    planted in them. It exits 0 if the healthy models pass and the strongest faults fail.

    The command changes no limit. It writes its findings to calibration.md, which you can share,
    since that file holds no prompt, path or secret.

    \b
    Example:
      mm-conformance calibrate --engine vllm --device cuda
    """
    from mm_conformance.calibrate import page, runs
    from mm_conformance.calibrate.outcome import exit_code_of
    from mm_conformance.cli.overrides import config_from
    from mm_conformance.reports.progress import Progress
    from mm_conformance.storage.redaction import find_secrets, redact

    try:
        (out / page.FILE_NAME).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"--out: {out}: {error.strerror}. Give a folder to write to.") from None
    config, progress = config_from(flags), Progress(sys.stdout, verbose=bool(flags["verbose"]))
    if config.models:  # Calibration brings its own small models, so only the targets count.
        each = (replace(t, model=None) for model in config.models for t in model.targets)
        targets = {target.label: target for target in each}
        config = replace(config.models[0], targets=tuple(targets.values()), name=None, lora=None)
    secrets = find_secrets(*(holder for t in config.targets for holder in (t.env, t.options)))
    names_model = bool(flags["model"])
    calibrations = list(
        runs.calibrate(config, out / "calibration", progress, names_model=names_model)
    )
    text = redact(page.page(calibrations), secrets)
    (out / page.FILE_NAME).write_text(text, "utf-8")
    for line in ("", *text.splitlines(), "", f"This page is {out / page.FILE_NAME}."):
        progress.say(line)
    sys.exit(exit_code_of(calibrations))
