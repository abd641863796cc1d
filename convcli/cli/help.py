"""The help of each command and topic. It replaces typer's own help, which cuts flags short at 80 columns."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from typer.core import TyperCommand, TyperGroup

from convcli.display.document import Section
from convcli.display.terminal import show

RULES = "Every switch has a --no- form, and _ may stand for - in a flag."

# What `convcli help TOPIC` says above that topic's flags.
TOPICS = {
    "windows": (
        "Sizes, strides and dilations take one number, or one per axis. So does --pad, which also takes before "
        "and after for each axis in turn: TOP,BOTTOM,LEFT,RIGHT. The layout says how many axes the window has. "
        "A single row or column is 1-D for blurs such as box5, and a single row also for a kernel of one row."
    ),
    "kernels": (
        "A kernel with the window's axes filters each channel on its own. Weights with an axis for the channels, "
        "or --filters, make a layer, which sums the channels. In an order of axes, o and i are the layer's "
        "outputs and inputs."
    ),
    "pooling": (
        "The window is 2 wide unless given. Padding takes no part, unless --pad-value or --pad-mode gives it a value."
    ),
    "layers": (
        "A layer of run or shape is conv or pool with their flags, dense, flatten, batchnorm, activation NAME, "
        "add or concat. Layers are numbered from 1, and each reads the one before it. In a layer file, # starts a "
        "comment. A model's layers are numbered as 'convcli shape --model FILE' lists them."
    ),
    "input": (
        "Words after a file's name say what it holds: an array's name, a shape, a type, hex, binary, raw, "
        "big-endian, header, no-header or decimal-comma, as in x.bin:int8:1x49x10x1. A layout may leave out n, or "
        "n and c, and CONVCLI_LAYOUT sets its default."
    ),
    "output": (
        "The ending of -o picks the format. Several inputs need a folder. The status is 0 when done, 1 when "
        "--check found a difference, and 2 for an error."
    ),
    "pictures": (
        "Without --pad same a picture shrinks by the kernel's size; the filter command keeps it. The summary says how "
        "values became pixels."
    ),
    "figures": (
        "A figure shows the window on the input, its row of col, the weights and the output; with --dout, the way "
        "back. A .gif slides through the positions. A .png or .svg shows one, that of --explain if given. In an "
        ".html page, pointing at a number lights all that it is tied to. A large input is shown in part."
    ),
    "integers": (
        "Whole inputs and weights give exact whole results, as int32 or int64. A value that does not fit is an error. "
        "In order, an integer layer makes the sums of (x - input zero) * (w - kernel zero), then bias, factor, "
        "rounding, output zero, activation and overflow. With scales or a multiplier the defaults are double, "
        "saturate and the input's type; with --right-shift, floor, error and the sums' type. The kernel's scale and "
        "zero, M, S and N are one value, a list with one per filter, or a file."
    ),
    "checking": (
        "Add --check to the command that describes what your code should compute. A stage is any name that --dump "
        "writes, such as col, acc, dx, dW or 3.out."
    ),
    "training": "--dout runs the backward pass. Initializers, regularizers and constraints are Keras's.",
}

# The flags that a command's --help lists, although they belong to a topic.
_EVERYDAY_FLAGS = {
    "--kernel",
    "--filters",
    "--size",
    "--stride",
    "--pad",
    "--pad-mode",
    "--bias",
    "--activation",
    "--mode",
    "--global",
    "--count-pad",
    "--layer",
    "--layer-file",
    "--model",
    "--layout",
    "--output",
    "--json",
    "--explain",
    "--check",
    "--dout",
    "--figure",
}


class _PrintsOurHelp:
    def format_help(self, ctx: Any, formatter: Any) -> None:
        show(command_sections(self, ctx.command_path), sys.stdout)


class Command(_PrintsOurHelp, TyperCommand):
    """A command such as `conv`."""


class Group(_PrintsOurHelp, TyperGroup):
    """`convcli` itself, which holds the commands."""


def purpose_and_examples(command: Any) -> tuple[str, list[str]]:
    """Split a command's docstring into its two paragraphs: what it does, and one example per line."""
    purpose, examples = inspect.cleandoc(command.help).split("\n\n")
    return " ".join(purpose.split()), examples.splitlines()


def options_of(command: Any) -> list[Any]:
    return [parameter for parameter in command.params if _is_option(parameter) and not parameter.hidden]


def options_on(topic: str, commands: Iterable[Any]) -> list[Any]:
    """Return the options of these commands that belong to a topic, each only once."""
    options = [option for command in commands for option in options_of(command) if option.rich_help_panel == topic]
    by_flag = {option.opts[0]: option for option in options}
    return list(by_flag.values())


def spelling(option: Any, aliases: bool = True) -> str:
    """Spell an option like "--kernel, -k KERNEL". Without `aliases`, its further long flags are left out."""
    main_flag, *other_flags = option.opts
    if not aliases:
        other_flags = [flag for flag in other_flags if not flag.startswith("--")]
    flags = ", ".join([main_flag, *other_flags])
    return f"{flags} {option.metavar}" if option.metavar else flags


def meaning(option: Any) -> str:
    """Return an option's help, with its default if it has one."""
    has_default = option.show_default and not option.is_flag and option.default is not None
    return f"{option.help} Default: {option.default}." if has_default else option.help


def topic_sections(topic: str, commands: Iterable[Any]) -> Iterator[Section]:
    yield Section(lines=[TOPICS[topic]])
    yield _options_section(options_on(topic, commands), aliases=True)
    yield Section(lines=[RULES])


def command_sections(command: Any, path: str, in_full: bool = False) -> Iterator[Section]:
    """Yield the help of a command that is typed as `path`. Unless `in_full`, it lists only the everyday flags."""
    purpose, examples = purpose_and_examples(command)
    subcommands = getattr(command, "commands", {})
    arguments = [parameter for parameter in command.params if not _is_option(parameter)]
    placeholders = ["COMMAND"] if subcommands else [argument.metavar for argument in arguments]
    argument_lines = [f"{argument.metavar}: {argument.help}" for argument in arguments]
    yield Section("Examples:", verbatim=[f"  {line}" for line in examples])
    yield Section("Usage:", " ".join([path, *placeholders, "[OPTIONS]"]), lines=[purpose, *argument_lines])
    if subcommands:
        facts = [(f"  {name}", subcommand.short_help) for name, subcommand in subcommands.items()]
        yield Section("Commands", facts=facts)
    if options := [option for option in options_of(command) if in_full or _is_everyday(option)]:
        yield _options_section(options, aliases=in_full)
    topics = list(TOPICS) if subcommands or command.name == "help" else _topics_of(command)
    if topics:
        yield Section(lines=[f"More flags are in 'convcli help TOPIC': {', '.join(topics)}."])


def _is_option(parameter: Any) -> bool:
    return parameter.opts[0].startswith("-")


def _is_everyday(option: Any) -> bool:
    return option.opts[0] in _EVERYDAY_FLAGS or option.rich_help_panel not in TOPICS


def _topics_of(command: Any) -> list[str]:
    """Return the topics of the flags that the command's --help leaves out."""
    used = {option.rich_help_panel for option in options_of(command) if not _is_everyday(option)}
    return [topic for topic in TOPICS if topic in used]


def _options_section(options: list[Any], aliases: bool) -> Section:
    facts = [(f"  {spelling(option, aliases)}", meaning(option)) for option in options]
    return Section(facts=facts, quiet_labels=False)
