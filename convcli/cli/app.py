"""The typer application. It only parses the command line, and returns the command for `main` to run."""

from collections.abc import Callable
from importlib import import_module
from typing import Annotated, Any

import typer

from convcli import __version__
from convcli.cli.flags import catch_common_mistakes, hint_for_command
from convcli.cli.groups import flattened, usage_errors, with_hyphens
from convcli.cli.help import Command, Group
from convcli.errors import ConvError, unknown_name

# Each command's line in the overview.
COMMANDS = {
    "conv": "Apply a kernel or a convolution layer.",
    "pool": "Take the maximum or the average of each window.",
    "run": "Run several layers, or a model file.",
    "filter": "Blur, sharpen or find edges in pictures.",
    "shape": "Compute the output size and the cost of a layer. No data is needed.",
    "im2col": "Copy each window of the input into one row of a matrix.",
    "col2im": "Put those rows back, and add the values that overlap.",
    "show": "Look at a file, or convert it to another format.",
    "kernels": "List the kernels that have a name, or print one.",
    "help": "Explain a term or a flag, such as padding or --stride.",
}
_CONTEXT_SETTINGS: dict[str, dict[str, Any]] = {
    "shape": {"help_option_names": ["--help"]},  # -h would be mistaken for --h, the height.
    "help": {"ignore_unknown_options": True},  # In `help --pad`, the flag is the word to look up.
}


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"convcli {__version__}")
        raise typer.Exit


def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Convolution and pooling for pictures and tensors, with every step shown.

    convcli conv samples/image.png --kernel ones2x2
    convcli filter samples/photo.jpg --kernel 'gaussian(2)' -o soft.jpg
    convcli shape --h 4 --fh 2 --stride 1
    """


def build(names: list[str]) -> Any:
    """Make the typer application, with only the commands that have these names."""
    app = typer.Typer(
        name="convcli",
        cls=Group,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"], "token_normalize_func": with_hyphens},
    )
    app.callback()(_overview)
    for name in names:
        module = "shape" if name == "shape" else "commands"
        function = getattr(import_module(f"convcli.cli.{module}"), name)
        settings = _CONTEXT_SETTINGS.get(name)
        app.command(name, cls=Command, short_help=COMMANDS[name], context_settings=settings)(flattened(function))
    return typer.main.get_command(app)


def parse(words: list[str]) -> Callable[[], int | None]:
    """Parse a command line. Return a function that runs the command and gives its exit status."""
    first = words[0] if words else "--help"
    if first not in COMMANDS and not first.startswith("-"):
        if hint := hint_for_command(first):
            raise ConvError(f"unknown command '{first}'", hint)
        raise unknown_name("command", first, COMMANDS)
    catch_common_mistakes(first, words[1:])
    # Building a command takes time, so only the one that is asked for is built.
    command = build([first] if first in COMMANDS and first != "help" else list(COMMANDS))
    with usage_errors(f"convcli {first} --help" if first in COMMANDS else "convcli --help"):
        outcome = command.main(words or [first], "convcli", standalone_mode=False)
    # After --help or --version there is nothing left to run, and typer gives the status itself.
    return outcome if callable(outcome) else lambda: outcome
