"""The flags that several commands share."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from mm_conformance import limits
from mm_conformance.cli.container import PRESET_NAMES
from mm_conformance.config import CONFIG_FILE, DEFAULT_ENGINE, DEFAULT_MODEL, DEFAULT_OUT, Config
from mm_conformance.policy import WEAKNESSES, Check
from mm_conformance.protocol.precision import DECLARATIONS, DTYPES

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


def _flag(name: str, metavar: str | None, text: str, **more: Any) -> Decorator:
    return click.option(name, metavar=metavar, help=text, **more)


def _completions(names: Callable[[], Iterable[str]]) -> Callable[..., list[str]]:
    return lambda _context, _flag, typed: sorted(n for n in names() if n.startswith(typed))


def _adapters(role: "Role") -> Iterable[str]:
    from mm_conformance.worker.registry import installed

    return installed(role)


def _switch(name: str, text: str) -> Decorator:
    return click.option(name, is_flag=True, default=None, help=text)


output = _group(
    _flag(
        "--out",
        "DIR",
        f"Where the reports go. Default: {DEFAULT_OUT}.",
        type=click.Path(path_type=Path, readable=False),
        default=DEFAULT_OUT,
    ),
)
config_file = _flag(
    "--config",
    "FILE",
    f"The config file, which flags override. Default: {CONFIG_FILE}, if there is one.",
    type=click.Path(),
)
assets = _group(
    _flag("--allow-path", "DIR", "A further folder for assets.", multiple=True, type=click.Path()),
    _flag("--allow-host", "HOST", "A private host for assets.", multiple=True),
    _flag(
        "--cache-dir",
        "DIR",
        "The reference cache. Default: ~/.cache/mm-conformance.",
        type=click.Path(),
    ),
)
engine = _flag(
    "--engine",
    "NAME",
    f"A name, module:Class or file.py:Class. Default: {DEFAULT_ENGINE}.",
    shell_complete=_completions(lambda: _adapters("engine")),
)
engine_python = _flag(
    "--engine-python", "PATH", "The interpreter that has the engine.", type=click.Path()
)
reference_python = _flag(
    "--reference-python", "PATH", "The interpreter that has the reference.", type=click.Path()
)


def device(text: str) -> Decorator:
    names = _completions(lambda: set(PRESET_NAMES) - {"none"})
    return _flag("--device", "NAME", text, shell_complete=names)


selection = _group(
    click.argument("cases", nargs=-1, type=click.Path()),
    config_file,
    _flag("--only", "PATTERN", "Only cases whose id matches, such as 'video/*'.", multiple=True),
    _flag(
        "--exclude",
        "PATTERN",
        "Leave out cases whose id matches. Every report lists them.",
        multiple=True,
    ),
    _flag("--tag", "TAG", "Only cases with this tag or modality.", multiple=True),
    _flag("--shard", "I/N", "Only the I-th of N even parts; see `merge`."),
    assets,
)
model = _group(
    _flag(
        "--model",
        "ID_OR_DIR",
        f"What the reference runs. Default: {DEFAULT_MODEL}.",
        type=click.Path(),
    ),
    _flag("--revision", "NAME", "The model's branch, tag or commit on the hub."),
    _switch("--trust-remote-code", "Let the model run its own code."),
)
target = _group(
    _flag("--target", "NAME", "Only this target of the config file.", multiple=True),
    _flag(
        "--target-model",
        "ID_OR_DIR",
        "A converted or quantised copy. Default: --model.",
        type=click.Path(),
    ),
    engine,
    device("An error unless it is the device in use."),
    _flag("--dtype", None, "The target's precision. Default: bfloat16.", type=click.Choice(DTYPES)),
    _flag(
        "--declare",
        "WORD",
        f"How else the target computes: {DECLARATIONS}.",
        multiple=True,
    ),
    _flag(
        "--lacks",
        None,
        "Skip a modality that the target lacks.",
        multiple=True,
        type=click.Choice(["image", "video", "audio"]),
    ),
    _flag("--engine-option", "KEY=VALUE", "VALUE is read as JSON where it parses.", multiple=True),
    _flag("--engine-env", "KEY=VALUE", "A variable for the engine's process.", multiple=True),
    engine_python,
    _flag("--layers", "N", "Cut every side to N language-model layers.", type=click.IntRange(1)),
    _flag(
        "--repeat",
        "N",
        "Run each case N times; the worst counts.",
        type=click.IntRange(1, limits.REPEATS),
    ),
    _switch("--resume", "Go on with the recording in --out."),
)
reference = _group(
    _flag(
        "--reference",
        "NAME",
        "Default: transformers. `self` compares embeddings with raw media.",
        shell_complete=_completions(lambda: [*_adapters("reference"), "self"]),
    ),
    reference_python,
    _flag(
        "--reference-option", "KEY=VALUE", "As --engine-option is for the target.", multiple=True
    ),
    _flag(
        "--reference-device",
        "NAME",
        "An accelerator that you trust to compute float32. Default: cpu.",
    ),
    _flag(
        "--reference-gigabytes",
        "N",
        "The most memory for the reference. It streams weights that do not fit. "
        "Default: what is free.",
        type=_POSITIVE,
    ),
    _flag(
        "--cache-megabytes",
        "N",
        f"The cache's size limit. Default: {_DEFAULTS.cache_megabytes}.",
        type=click.IntRange(1),
    ),
)
scoring = _group(
    _switch("--reference-answer", "Also show the reference's own whole answer."),
    _flag(
        "--diagnosis-seconds",
        "N",
        f"The time budget after a failure; 0 for none. Default: {_DEFAULTS.diagnosis_seconds:g}.",
        type=click.FloatRange(0),
    ),
    _switch("--no-media", "Keep media out of the recording and the report."),
)
workers = _group(
    _flag(
        "--load-timeout",
        "SECONDS",
        f"The deadline for loading a model. Default: {_DEFAULTS.load_timeout:g}.",
        type=_POSITIVE,
    ),
    _flag(
        "--case-timeout",
        "SECONDS",
        f"The deadline for each case. Default: {_DEFAULTS.case_timeout:g}.",
        type=_POSITIVE,
    ),
    _switch("--verbose", "Show the engines' own output, which is always in logs/."),
)
policy = _group(
    _flag(
        "--check",
        None,
        "How answers are compared. Default: noise.",
        type=click.Choice(get_args(Check)),
    ),
    _flag("--top-k", "K", "For --check top-k. Default: 5.", type=click.IntRange(1, 20)),
    _flag(
        "--tolerance", "FACTOR", "Scales the noise check's limits.", type=click.FloatRange(0.1, 4)
    ),
    _flag(
        "--accept",
        "WEAKNESS",
        f"Let weak evidence pass: {', '.join(WEAKNESSES)}.",
        multiple=True,
        type=click.Choice(list(WEAKNESSES)),
    ),
    _flag(
        "--known-failures",
        "FILE",
        "A file with `known_failures`, as in the config.",
        type=click.Path(),
    ),
    _flag("--max-latency", "SECONDS", "Fail a case that takes longer.", type=_POSITIVE),
    _flag(
        "--max-first-token", "SECONDS", "Fail a case whose first token is later.", type=_POSITIVE
    ),
    _flag("--min-tokens-per-second", "N", "Fail a case that is slower.", type=_POSITIVE),
)
