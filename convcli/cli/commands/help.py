"""help."""

import sys
from typing import Annotated

import typer

from convcli.cli.groups import parser
from convcli.cli.help import command_sections, topic_sections
from convcli.cli.options.layers import LAYER_OPTIONS
from convcli.cli.topics import TOPICS
from convcli.display.terminal import show
from convcli.errors import one_of

Topic = Annotated[str, typer.Argument(metavar="[TOPIC]", help="A topic, or a command for all of its flags.")]


def help(context: typer.Context, topic: Topic = "help") -> None:
    """Print the flags on one topic.

    convcli help training
    convcli help conv
    """
    commands = context.find_root().command.commands  # type: ignore[attr-defined]
    topic = {"models": "layers", "networks": "layers"}.get(topic, topic)
    if (name := one_of("topic", topic, [*TOPICS, *commands])) in TOPICS:
        show(topic_sections(name, [*commands.values(), *map(parser, LAYER_OPTIONS.values())]), sys.stdout)
    else:
        show(command_sections(commands[name], f"convcli {name}", in_full=True), sys.stdout)
