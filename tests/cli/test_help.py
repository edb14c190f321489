import re

import click
import pytest
from click.testing import CliRunner

from mm_conformance.cli.main import main


def test_the_flags_of_run_stand_in_short_sections():
    text = CliRunner().invoke(main, ["run", "--help"]).output
    sections = re.split(r"(?m)^\w+:\n", text)[1:]
    counts = [len(re.findall(r"(?m)^  -", section)) for section in sections]
    assert max(counts) <= 10
    assert sum(counts) == len(main.commands["run"].params)  # With --help, and without CASES.


@pytest.mark.parametrize("command", main.commands.values(), ids=main.commands)
def test_each_flag_says_what_it_does_before_its_default(command):
    flags = (p for p in command.params if isinstance(p, click.Option) and not p.hidden)
    assert [f.name for f in flags if not f.help or f.help.startswith("Default")] == []
