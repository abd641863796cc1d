"""A command's help: examples first, then its options in groups. typer's own cuts flags short at 80 columns."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from typer.core import TyperCommand, TyperGroup

from convcli.display.document import Section
from convcli.display.terminal import show


class Text(NamedTuple):
    purpose: str
    examples: list[str]

    @classmethod
    def of(cls, command: Any) -> "Text":
        """From a docstring of two paragraphs: what it does, and one example a line."""
        purpose, examples = inspect.cleandoc(command.help).split("\n\n")
        return cls(" ".join(purpose.split()), examples.splitlines())


def options_of(command: Any) -> list[Any]:
    return [each for each in command.params if each.opts[0].startswith("-") and not each.hidden]


def spelling(option: Any) -> str:
    return " ".join(filter(None, [", ".join(option.opts), option.metavar]))


def meaning(option: Any) -> str:
    has_default = option.show_default and not option.is_flag and option.default is not None
    return f"{option.help} Default: {option.default}." if has_default else option.help


def _sections(command: Any, path: str) -> Iterator[Section]:
    text, subcommands = Text.of(command), getattr(command, "commands", {})
    arguments = [each for each in command.params if not each.opts[0].startswith("-")]
    usage = [path, *(["COMMAND"] if subcommands else [each.metavar for each in arguments]), "[OPTIONS]"]
    yield Section("Examples:", verbatim=[f"  {line}" for line in text.examples])
    yield Section(
        "Usage:", " ".join(usage), lines=[text.purpose, *(f"{each.metavar}: {each.help}" for each in arguments)]
    )
    if subcommands:
        yield Section("Commands", facts=[(f"  {name}", each.short_help) for name, each in subcommands.items()])
    panels: dict[str, list[tuple[str, str]]] = {}
    for option in options_of(command):
        panels.setdefault(option.rich_help_panel or "Options", []).append((f"  {spelling(option)}", meaning(option)))
    yield from (Section(title, facts=rows, quiet_labels=False) for title, rows in panels.items())
    if not subcommands:
        yield Section(lines=["Every switch has a --no- form. Where a flag is given twice, the last one wins."])


class _OwnHelp:
    def format_help(self, ctx: Any, formatter: Any) -> None:
        show(_sections(self, ctx.command_path), sys.stdout)


class Command(_OwnHelp, TyperCommand):
    pass


class Group(_OwnHelp, TyperGroup):
    pass
