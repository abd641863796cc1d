"""The help of each command and topic. It replaces typer's own help, which cuts flags short at 80 columns."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from typer.core import TyperCommand, TyperGroup

from convcli.display.document import Section
from convcli.display.terminal import show

RULES = (
    "To turn off a flag that takes no value, put no- before its name, as in --no-flip. You can write _ for - inside "
    "a flag, as in --pad_mode."
)

# The paragraphs that `convcli help TOPIC` prints above that topic's flags.
TOPICS = {
    "windows": [
        "The window is the part of the input that gives one output value. These flags set its size and how it moves.",
        "--stride 2 applies to every axis. --stride 2,1 gives the height first, and then the width. --size, "
        "--dilation and --pad work in the same way. --pad also takes one number for each side, in the order "
        "TOP,BOTTOM,LEFT,RIGHT.",
        "The window is usually 2-D. For a 1-D or 3-D window, give a layout such as --layout ncw or --layout ncdhw. A "
        "blur such as box5 treats a single row or column as 1-D. A kernel of one row does the same for a single "
        "row.",
    ],
    "kernels": [
        "A plain kernel, such as sobel-x or '1,0;0,-1', filters each channel on its own. So 3 input channels give 3 "
        "output channels.",
        "In a CNN layer, each filter reads all channels and adds up the results. To get such a layer, add --filters, "
        "or give weights that have an axis for the channels. Run 'convcli kernels' to see the kernels that have a "
        "name.",
    ],
    "pooling": [
        "The pooling window is 2x2, unless you give --size. Padding is ignored: it is never the maximum, and it does "
        "not count in an average. To make it count, give it a value with --pad-value or --pad-mode.",
    ],
    "layers": [
        "The commands run and shape take a list of layers. For example: --layer 'conv --filters 8 --size 3' --layer "
        "'activation relu' --layer pool",
        "The kinds of layer are conv, pool, dense, flatten, batchnorm, activation, add and concat. A conv or pool "
        "layer takes the same flags as the command with that name.",
        "Layers are numbered from 1. Each layer reads the output of the layer before it. In a layer file, # starts a "
        "comment. To see the layer numbers of a model, run 'convcli shape --model FILE'.",
    ],
    "input": [
        "An input is a file, a matrix in quotes such as '1,2;3,4', or - for standard input. In a matrix, ; starts a "
        "new row.",
        "x.bin:int8:4x4 reads the file x.bin as 4x4 values of type int8. The parts after the colons are called "
        "modifiers. A modifier is a shape, a number type, the name of an array or a column, or one of these words: "
        "hex, binary, raw, big-endian, header, no-header, decimal-comma.",
        "random:4x4 gives random digits from 0 to 9. random:int8:4x4 gives any values of that integer type. "
        "random:float32:4x4 gives values from the standard normal distribution.",
        "A layout can leave out n, or both n and c, as in chw or hw. The environment variable CONVCLI_LAYOUT sets "
        "the default layout.",
    ],
    "output": [
        "-o y.npy saves the result in a file. The extension chooses the format. For several inputs, give a folder, "
        "such as -o out/.",
        "The exit status is 0 for success, 1 if --check found a difference, and 2 for an error.",
    ],
    "pictures": [
        "conv makes a picture a little smaller: a 3x3 kernel removes one pixel on each side. Add --pad same to keep "
        "the size. The command filter always keeps the size.",
        "A result can have values that are too low or too high for a pixel. The summary tells you how the values "
        "were turned into pixels.",
    ],
    "figures": [
        "A figure shows the window on the input, its row in the col matrix, the weights and the output. With --dout, "
        "it shows the backward pass. For a large input, it shows only a part.",
        "A .gif moves the window through all positions. A .png or .svg shows one position, which you can choose with "
        "--explain. In an .html page, point at a number to highlight the numbers that are connected to it.",
        "A .md or .tex file has the tables and every sum, as Markdown or LaTeX. Add --blank to make an exercise.",
        "For a network, run and shape draw each layer with its output shape, parameters and receptive field.",
    ],
    "integers": [
        "If the input and the weights are integers, the result is exact. Its type is int32 or int64. A value that "
        "does not fit its type is an error.",
        "A quantized layer first adds up (x - input zero) * (w - kernel zero), and adds the bias. Next it multiplies "
        "by a factor, rounds, and adds the output zero. Last, it applies the activation and the overflow rule.",
        "You can give the factor as scales, or with --multiplier. Then the defaults are --rounding double and "
        "--overflow saturate, and the output has the type of the input. You can also give it with --right-shift. "
        "Then the defaults are --rounding floor and --overflow error, and the output has the type of the sums.",
        "--kernel-scale, --kernel-zero, --multiplier, --shift and --right-shift take one value, a list with one "
        "value per filter, or a file.",
    ],
    "checking": [
        "To test your own code, first write the convcli command that computes the same thing. Then add --check with "
        "your result. convcli tells you whether the two match. If they do not, it looks for the cause.",
        "You can also check one stage of the work, as in --check dx=my_dx.npy. A stage is any array that --dump "
        "saves, such as col, acc, dx, dW or 3.out.",
    ],
    "training": [
        "Add --dout to run the backward pass. It computes the gradients of the input (dx), the weights (dW) and the "
        "bias (db).",
        "Initializers, regularizers and constraints have the same names and meanings as in Keras.",
    ],
}

# The flags that a command's --help lists, although they belong to a topic.
_EVERYDAY_FLAGS = {
    "--kernel",
    "--filters",
    "--size",
    "--stride",
    "--pad",
    "--pad-mode",
    "--dilation",
    "--transposed",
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
    for paragraph in TOPICS[topic]:
        yield Section(lines=[paragraph])
    yield _options_section(options_on(topic, commands), in_full=True)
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
        yield _options_section(options, in_full)
    topics = list(TOPICS) if subcommands or command.name == "help" else _topics_of(command)
    lines = ["To learn about any flag or term, run 'convcli help WORD'."]
    if topics:
        lines.append(f"More flags are in 'convcli help TOPIC': {', '.join(topics)}.")
    yield Section(lines=lines)


def _is_option(parameter: Any) -> bool:
    return parameter.opts[0].startswith("-")


def _is_everyday(option: Any) -> bool:
    return option.opts[0] in _EVERYDAY_FLAGS or option.rich_help_panel not in TOPICS


def _topics_of(command: Any) -> list[str]:
    """Return the topics of the flags that the command's --help leaves out."""
    used = {option.rich_help_panel for option in options_of(command) if not _is_everyday(option)}
    return [topic for topic in TOPICS if topic in used]


def _options_section(options: list[Any], in_full: bool) -> Section:
    describe = meaning if in_full else _summary
    facts = [(f"  {spelling(option, aliases=in_full)}", describe(option)) for option in options]
    return Section(facts=facts, quiet_labels=False)


def _summary(option: Any) -> str:
    """Return the first sentence of an option's help, which is all that --help prints."""
    return option.help.replace(". ", ".\n").splitlines()[0]
