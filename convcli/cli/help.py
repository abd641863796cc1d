"""A command's help, and a topic's. typer's own cuts flags short at 80 columns."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from typer.core import TyperCommand, TyperGroup

from convcli.cli.topics import EVERYDAY, TOPICS
from convcli.display.document import Section
from convcli.display.terminal import show

RULES = "Every switch has a --no- form, and _ may stand for - in a flag."


def purpose_and_examples(command: Any) -> tuple[str, list[str]]:
    """From a docstring of two paragraphs: what it does, and one example a line."""
    purpose, examples = inspect.cleandoc(command.help).split("\n\n")
    return " ".join(purpose.split()), examples.splitlines()


def options_of(command: Any) -> list[Any]:
    return [each for each in command.params if each.opts[0].startswith("-") and not each.hidden]


def is_everyday(option: Any) -> bool:
    return option.opts[0] in EVERYDAY or option.rich_help_panel not in TOPICS


def topics_of(command: Any) -> list[str]:
    used = {option.rich_help_panel for option in options_of(command) if not is_everyday(option)}
    return [topic for topic in TOPICS if topic in used]


def options_on(topic: str, commands: Iterable[Any]) -> list[Any]:
    found = {
        option.opts[0]: option for each in commands for option in options_of(each) if option.rich_help_panel == topic
    }
    return list(found.values())


def spelling(option: Any, aliases: bool = True) -> str:
    flags = [flag for index, flag in enumerate(option.opts) if aliases or not index or not flag.startswith("--")]
    return " ".join(filter(None, [", ".join(flags), option.metavar]))


def meaning(option: Any) -> str:
    has_default = option.show_default and not option.is_flag and option.default is not None
    return f"{option.help} Default: {option.default}." if has_default else option.help


def topic_sections(topic: str, commands: Iterable[Any]) -> Iterator[Section]:
    yield Section(lines=[TOPICS[topic]])
    yield _listed(options_on(topic, commands), aliases=True)
    yield Section(lines=[RULES])


def command_sections(command: Any, path: str, in_full: bool = False) -> Iterator[Section]:
    (purpose, examples), subcommands = purpose_and_examples(command), getattr(command, "commands", {})
    arguments = [each for each in command.params if not each.opts[0].startswith("-")]
    usage = [path, *(["COMMAND"] if subcommands else [each.metavar for each in arguments]), "[OPTIONS]"]
    yield Section("Examples:", verbatim=[f"  {line}" for line in examples])
    yield Section("Usage:", " ".join(usage), lines=[purpose, *(f"{each.metavar}: {each.help}" for each in arguments)])
    if subcommands:
        yield Section("Commands", facts=[(f"  {name}", each.short_help) for name, each in subcommands.items()])
    if options := [option for option in options_of(command) if in_full or is_everyday(option)]:
        yield _listed(options, aliases=in_full)
    if topics := list(TOPICS) if subcommands or command.name == "help" else topics_of(command):
        yield Section(lines=[f"More flags are in 'convcli help TOPIC': {', '.join(topics)}."])


def _listed(options: list[Any], aliases: bool) -> Section:
    return Section(
        facts=[(f"  {spelling(option, aliases)}", meaning(option)) for option in options], quiet_labels=False
    )


class _OwnHelp:
    def format_help(self, ctx: Any, formatter: Any) -> None:
        show(command_sections(self, ctx.command_path), sys.stdout)


class Command(_OwnHelp, TyperCommand):
    pass


class Group(_OwnHelp, TyperGroup):
    pass
