"""Lists a command's flags in titled sections in its --help."""

from collections import defaultdict
from typing import Any, get_args

import click

from mm_conformance.settings.declaration import Section


class SectionOption(click.Option):
    """A flag that knows the title of the section in which --help lists it."""

    def __init__(self, *args: Any, section: Section, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.section = section


class SectionCommand(click.Command):
    """A command whose --help lists its flags in titled sections."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = defaultdict(list)
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                sections[getattr(option, "section", "Output")].append(record)
        for title in sorted(sections, key=get_args(Section).index):
            with formatter.section(title):
                formatter.write_dl(sections[title])
