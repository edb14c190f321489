"""Prints the reference of commands, flags and action inputs: redirect it to docs/reference.md."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import click
import yaml

from mm_conformance.cli.main import main

_ROOT = Path(__file__).resolve().parents[1]
_ACTIONS = {"The action": "action.yml", "The publish action": "publish/action.yml"}


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    for cells in (titles, ["---"] * len(titles), *rows):
        texts = (" ".join(cell.split()).replace("|", "\\|").replace("*", "\\*") for cell in cells)
        yield f"| {' | '.join(texts)} |"
    yield ""


def _flags(command: click.Command) -> dict[str, tuple[str, str]]:
    context, flags = click.Context(command), {}
    for option in command.params:
        if isinstance(option, click.Option) and (record := option.get_help_record(context)):
            text = record[1] + " Repeatable." * option.multiple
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
        words = (
            "The flags of [run](#run), but for"
            if len(lacking) < len(shared)
            else "As for [run](#run):"
        )
        names = ", ".join(f"`{flag}`" for flag in min(shared, lacking, key=len))
        yield from (f"{words} {names}.", "")


def _action(title: str, file: str) -> Iterator[str]:
    action = yaml.safe_load((_ROOT / file).read_text("utf-8"))
    yield from (f"## {title}", "", f"From [{file}](../{file}).", "")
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
    yield from ("# Commands, flags and inputs", "")
    yield from (
        "Made by `python scripts/make-reference.py > docs/reference.md`. `--help` has examples.",
        "",
    )
    for name, command in main.commands.items():
        yield from () if command.hidden else _command(name, command)
    for title, file in _ACTIONS.items():
        yield from _action(title, file)


if __name__ == "__main__":
    sys.stdout.buffer.write("\n".join(_page()).encode())
