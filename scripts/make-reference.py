"""Prints the reference of commands, flags, checks and action inputs, for docs/reference.md."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import get_args

import click
import yaml

from mm_conformance.cli.main import main
from mm_conformance.judge.checks.table import (
    CASE_CHECKS,
    REQUEST_CHECKS,
    RUN_CHECKS,
    SAMPLE_CHECKS,
    SAMPLED_RUN_CHECKS,
)
from mm_conformance.settings.declaration import Section

_ROOT = Path(__file__).resolve().parents[1]
_ACTIONS = {"The action": "action.yml", "The publish action": "publish/action.yml"}


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    for cells in (titles, ["---"] * len(titles), *rows):
        texts = (" ".join(cell.split()).replace("|", "\\|").replace("*", "\\*") for cell in cells)
        yield f"| {' | '.join(texts)} |"
    yield ""


def _flags(command: click.Command) -> dict[str, tuple[str, str]]:
    context, flags = click.Context(command), {}
    sections = get_args(Section)
    for option in sorted(
        command.params, key=lambda p: sections.index(getattr(p, "section", "Output"))
    ):
        if isinstance(option, click.Option) and (record := option.get_help_record(context)):
            text = f"{record[1]} It can be given several times." if option.multiple else record[1]
            flags[option.opts[0]] = f"`{record[0]}`", text
    return flags


def _command(name: str, command: click.Command) -> Iterator[str]:
    usage = " ".join(command.collect_usage_pieces(click.Context(command)))
    yield from (f"## {name}", "", f"`mm-conformance {name} {usage}`", "")
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        is_example = paragraph.startswith("\b\n")
        yield from () if is_example else [f"{paragraph}\n"]
    flags, of_run = _flags(command), _flags(main.commands["run"])
    shared = [flag for flag in flags if name != "run" and flags[flag] == of_run.get(flag)]
    if own := [row for flag, row in flags.items() if flag not in shared]:
        yield from _table(("Flag", "Meaning"), own)
    if shared:
        lacking = [flag for flag in of_run if flag not in flags]
        names = ", ".join(f"`{flag}`" for flag in min(shared, lacking, key=len))
        also = " also" if own else ""
        if len(lacking) >= len(shared):
            yield f"This command{also} takes these flags of [`run`](#run): {names}."
        else:
            exceptions = f", except {names}" if lacking else ""
            yield f"This command{also} takes all the flags of [`run`](#run){exceptions}."
        yield ""


def _checks() -> Iterator[str]:
    yield from ("## Checks", "")
    yield from (
        "Each check tests one thing that must hold of a request, a case or the whole run.",
        "[`results.json`](results.md) gives the outcome of each check under its id. If a check",
        "lacks something that it needs, its outcome is `not-run`, with the id of that need.",
        "",
    )
    tables = {
        "a request": REQUEST_CHECKS,
        "a case": CASE_CHECKS,
        "a sampled case": SAMPLE_CHECKS,
        "a run": RUN_CHECKS,
        "a sampled run": SAMPLED_RUN_CHECKS,
    }
    rows = [
        (
            f"`{check.id}`",
            covers,
            check.what,
            "; ".join(f"{n.what} (`{n.id}`)" for n in check.needs),
        )
        for covers, checks in tables.items()
        for check in checks
    ]
    yield from _table(("Check", "Covers", "What must hold", "Needs"), rows)
    yield "Every check of a request or a case also needs the target's `answer`, and its `scores`."
    yield ""


def _action(title: str, file: str) -> Iterator[str]:
    action = yaml.safe_load((_ROOT / file).read_text("utf-8"))
    yield from (f"## {title}", "", f"These are defined in [{file}](../{file}).", "")
    for kind in ("Input", "Output"):
        rows = [
            (f"`{name}`", entry["description"] + _default(str(entry.get("default", ""))))
            for name, entry in action.get(f"{kind.lower()}s", {}).items()
        ]
        yield from _table((kind, "Meaning"), rows) if rows else ()


def _default(value: str) -> str:
    # The action's own file is the one place that names a package index.
    return f" Default: `{value}`." if value and "://" not in value else ""


def _page() -> Iterator[str]:
    yield from ("# Commands, flags, checks and inputs", "")
    yield from (
        "This page lists every command with its flags, every check, and the action's inputs. The",
        "`--help` of a command also has examples, and [the glossary](glossary.md) has the terms.",
        "",
        "<!-- Do not edit. Run: python scripts/make-reference.py > docs/reference.md -->",
        "",
    )
    for name, command in main.commands.items():
        yield from () if command.hidden else _command(name, command)
    yield from _checks()
    for title, file in _ACTIONS.items():
        yield from _action(title, file)


if __name__ == "__main__":
    sys.stdout.buffer.write("\n".join(_page()).encode())
