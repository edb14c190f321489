"""The flags that several commands share."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from mm_conformance.cli.container import PRESET_NAMES
from mm_conformance.cli.sections import Section, SectionOption
from mm_conformance.inputs import limits
from mm_conformance.protocol.precision import DECLARATIONS, DTYPES
from mm_conformance.settings.config import (
    CONFIG_FILE,
    DEFAULT_ENGINE,
    DEFAULT_MODEL,
    DEFAULT_OUT,
    Config,
    Target,
)
from mm_conformance.settings.policy import WEAKNESSES, Check

if TYPE_CHECKING:
    from mm_conformance.worker.registry import Role

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_POSITIVE = click.FloatRange(0, min_open=True)
_DEFAULTS = Config()


def _group(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def flag(section: Section, name: str, metavar: str | None, text: str, **more: Any) -> Decorator:
    return click.option(
        name, metavar=metavar, help=text, cls=SectionOption, section=section, **more
    )


def _completions(names: Callable[[], Iterable[str]]) -> Callable[..., list[str]]:
    return lambda _context, _flag, typed: sorted(n for n in names() if n.startswith(typed))


def _adapters(role: "Role") -> Iterable[str]:
    from mm_conformance.worker.registry import installed

    return installed(role)


def _switch(section: Section, name: str, text: str) -> Decorator:
    return flag(section, name, None, text, is_flag=True, default=None)


output = _group(
    flag(
        "Output",
        "--out",
        "DIR",
        f"Where the reports go. Default: {DEFAULT_OUT}.",
        type=click.Path(path_type=Path, readable=False),
        default=DEFAULT_OUT,
    ),
)
config_file = flag(
    "Running",
    "--config",
    "FILE",
    f"The config file, which flags override. Default: {CONFIG_FILE}, if there is one.",
    type=click.Path(),
)
cache_dir = flag(
    "Reference",
    "--cache-dir",
    "DIR",
    "Where the reference's results are cached. Default: ~/.cache/mm-conformance.",
    type=click.Path(),
)
assets = _group(
    flag(
        "Cases",
        "--allow-path",
        "DIR",
        "Allow assets in this folder too.",
        multiple=True,
        type=click.Path(),
    ),
    flag("Cases", "--allow-host", "HOST", "Allow assets from this private host.", multiple=True),
    cache_dir,
)
engine = flag(
    "Target",
    "--engine",
    "NAME",
    f"The engine to test: a name, module:Class or file.py:Class. Default: {DEFAULT_ENGINE}.",
    shell_complete=_completions(lambda: _adapters("engine")),
)
engine_python = flag(
    "Target", "--engine-python", "PATH", "The interpreter that has the engine.", type=click.Path()
)
reference_python = flag(
    "Reference",
    "--reference-python",
    "PATH",
    "The interpreter that has the reference.",
    type=click.Path(),
)
dtype = flag(
    "Target",
    "--dtype",
    None,
    f"The target's precision. Default: {Target.dtype}.",
    type=click.Choice(DTYPES),
)


def device(text: str) -> Decorator:
    names = _completions(lambda: set(PRESET_NAMES) - {"none"})
    return flag("Target", "--device", "NAME", text, shell_complete=names)


shard = flag("Cases", "--shard", "I/N", "Only the I-th of N even parts; see `merge`.")
selection = _group(
    click.argument("cases", nargs=-1, type=click.Path()),
    flag(
        "Cases",
        "--only",
        "PATTERN",
        "Only cases whose id matches, such as 'video/*'.",
        multiple=True,
    ),
    flag(
        "Cases",
        "--exclude",
        "PATTERN",
        "Leave out cases whose id matches. Every report lists them.",
        multiple=True,
    ),
    flag("Cases", "--tag", "TAG", "Only cases with this tag or modality.", multiple=True),
    flag(
        "Cases", "--prompt", "TEXT", "Ask this about each file of media among CASES.", multiple=True
    ),
    flag(
        "Cases",
        "--sample",
        "N",
        "Only N cases of each JSONL file or folder of media: always the same ones.",
        type=click.IntRange(1),
    ),
    flag(
        "Model",
        "--only-model",
        "NAME",
        "Only this one of the config file's `models`.",
        multiple=True,
    ),
    shard,
    assets,
    config_file,
)
model = _group(
    flag(
        "Model",
        "--model",
        "ID_OR_DIR",
        f"What the reference runs. Default: {DEFAULT_MODEL}.",
        type=click.Path(),
    ),
    flag("Model", "--revision", "NAME", "The model's branch, tag or commit on the hub."),
    flag("Model", "--lora", "ID_OR_DIR", "A LoRA adapter for both sides.", type=click.Path()),
    _switch("Model", "--trust-remote-code", "Let the model run its own code."),
)
each_target = _group(
    flag("Target", "--target", "NAME", "Only this target of the config file.", multiple=True),
    flag(
        "Target",
        "--target-model",
        "ID_OR_DIR",
        "The converted or quantised copy that the target runs. Default: --model.",
        type=click.Path(),
    ),
    engine,
    device("Run on this device, such as cuda. It is an error if the engine uses another."),
    dtype,
    flag(
        "Target",
        "--declare",
        "WORD",
        f"How else the target computes: {DECLARATIONS}.",
        multiple=True,
    ),
    flag(
        "Target",
        "--lacks",
        None,
        "Skip a modality that the target lacks.",
        multiple=True,
        type=click.Choice(["image", "video", "audio"]),
    ),
    flag(
        "Target",
        "--engine-option",
        "KEY=VALUE",
        "Pass an option to the engine. VALUE is JSON where it parses.",
        multiple=True,
    ),
    flag(
        "Target", "--engine-env", "KEY=VALUE", "A variable for the engine's process.", multiple=True
    ),
    engine_python,
)
target = _group(
    each_target,
    flag(
        "Model",
        "--layers",
        "N",
        "Cut every side to N language-model layers.",
        type=click.IntRange(1),
    ),
    flag(
        "Running",
        "--repeat",
        "N",
        "Run each case N times; the worst counts.",
        type=click.IntRange(1, limits.REPEATS),
    ),
    _switch("Running", "--resume", "Go on with the recording in --out."),
)
reference = _group(
    flag(
        "Reference",
        "--reference",
        "NAME",
        "The engine to trust. `self` compares embeddings with raw media. Default: transformers.",
        shell_complete=_completions(lambda: [*_adapters("reference"), "self"]),
    ),
    reference_python,
    flag(
        "Reference",
        "--reference-option",
        "KEY=VALUE",
        "Pass an option to the reference.",
        multiple=True,
    ),
    flag(
        "Reference",
        "--reference-device",
        "NAME",
        "An accelerator that you trust to compute float32. Default: cpu.",
    ),
    flag(
        "Reference",
        "--reference-gigabytes",
        "N",
        "The most memory for the reference. It streams weights that do not fit. "
        "Default: what is free.",
        type=_POSITIVE,
    ),
    flag(
        "Reference",
        "--cache-megabytes",
        "N",
        f"The cache's size limit. Default: {_DEFAULTS.cache_megabytes}.",
        type=click.IntRange(1),
    ),
)
scoring = _group(
    _switch("Output", "--reference-answer", "Also show the reference's own whole answer."),
    flag(
        "Diagnosis",
        "--diagnosis-seconds",
        "N",
        f"The time budget after a failure; 0 for none. Default: {_DEFAULTS.diagnosis_seconds:g}.",
        type=click.FloatRange(0),
    ),
    _switch(
        "Diagnosis", "--reproducer", "Save the first wrong module's inputs and outputs in --out."
    ),
    _switch("Output", "--no-media", "Keep media out of the recording and the report."),
)
workers = _group(
    flag(
        "Running",
        "--load-timeout",
        "SECONDS",
        f"The deadline for loading a model. Default: {_DEFAULTS.load_timeout:g}.",
        type=_POSITIVE,
    ),
    flag(
        "Running",
        "--case-timeout",
        "SECONDS",
        f"The deadline for each case. Default: {_DEFAULTS.case_timeout:g}.",
        type=_POSITIVE,
    ),
    _switch("Output", "--verbose", "Show the engines' own output, which is always in logs/."),
)
show_requests = _switch(
    "Output",
    "--show-requests",
    "Let the text of JSONL requests into the terminal, the summary, JUnit and GitHub.",
)
accept = flag(
    "Verdict",
    "--accept",
    "WEAKNESS",
    f"Let weak evidence pass: {', '.join(WEAKNESSES)}.",
    multiple=True,
    type=click.Choice(list(WEAKNESSES)),
)
policy = _group(
    flag(
        "Verdict",
        "--check",
        None,
        "How answers are compared. Default: noise.",
        type=click.Choice(get_args(Check)),
    ),
    flag(
        "Verdict",
        "--top-k",
        "K",
        "How many top tokens --check top-k compares. Default: 5.",
        type=click.IntRange(1, 20),
    ),
    flag(
        "Verdict",
        "--tolerance",
        "FACTOR",
        "Scales the noise check's limits.",
        type=click.FloatRange(0.1, 4),
    ),
    accept,
    flag(
        "Verdict",
        "--known-failures",
        "FILE",
        "Expect the failures that this file lists under `known_failures`.",
        type=click.Path(),
    ),
    flag("Verdict", "--max-latency", "SECONDS", "Fail a case that takes longer.", type=_POSITIVE),
    flag(
        "Verdict",
        "--max-first-token",
        "SECONDS",
        "Fail a case whose first token is later.",
        type=_POSITIVE,
    ),
    flag("Verdict", "--min-tokens-per-second", "N", "Fail a case that is slower.", type=_POSITIVE),
)
