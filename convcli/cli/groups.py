"""Turning options that are declared once, in a dataclass or in the table of settings, into typer's parameters."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cache, partial
from typing import Annotated, Any, NamedTuple

import typer

from convcli.cli.flags import hint_for_flag
from convcli.errors import ConvError
from convcli.layers.settings import SETTINGS, SETTINGS_OF_KIND, Family, settings_in

_KEYWORD = inspect.Parameter.KEYWORD_ONLY

# typer's messages, each with the message and the remedy that replace it.
_PARSER_MESSAGES = [
    (r"No such option: (\S+) \(Possible options: (.*)\)", r"unknown flag \1", r"Flags with a similar name: \2."),
    (r"No such option: (\S+)", r"unknown flag \1", ""),
    (r"Option '(\S+)' requires an argument\.", r"\1 needs a value after it", ""),
    (r"Missing option '(\S+)'\.", r"the flag \1 is missing", ""),
    (
        r"Missing argument '(INPUT|COL)\S*'\.",
        "the input is missing",
        "Give a file. Most commands also take a matrix, such as '1,2;3,4'.",
    ),
    (
        r"Got unexpected extra argument\S* \((.*)\)",
        r"'\1' does not belong to any flag",
        "Write each value after its own flag.",
    ),
    (r"Invalid value for '([^']+)'.*?: ('.*') is not a valid int.*", r"\1 needs one integer, not \2", ""),
    (r"Invalid value for '([^']+)'.*?: ('.*') is not a valid float.*", r"\1 needs one number, not \2", ""),
    (r"Invalid value for '([^']+)'.*?: (\S+) is not in the range x>=(\d+)\.", r"\1 must be at least \3, not \2", ""),
]


def option(topic: str, flags: str, metavar: str | None, help: str, **settings: Any) -> Any:
    """Declare an option. `flags` are its spellings, and `topic` is where `convcli help` lists it."""
    return typer.Option(*flags.split(), metavar=metavar, help=help, rich_help_panel=topic, **settings)


def switch(topic: str, name: str, help: str, short: str = "") -> Any:
    """Declare an option that is on or off, as --name and --no-name."""
    return option(topic, f"--{name}/--no-{name} {short}", None, help, show_default=False)


class LayerFlags(NamedTuple):
    """In a command's annotation, it stands for a flag for each setting in these families of the table of settings."""

    families: Sequence[Family | str]
    aliases: Mapping[str, str] = {}
    """Further spellings that only this command has, by the setting's name."""


def flag_of(name: str, aliases: str = "") -> Any:
    """Return the typer option for one of a layer's settings, with any further `aliases`."""
    flag = SETTINGS[name].flag
    assert flag is not None
    spelled = name.removesuffix("_").replace("_", "-")
    if flag.type is bool:
        return switch(flag.topic, spelled, flag.help)
    return option(flag.topic, f"--{spelled} {flag.aliases} {aliases}", flag.metavar, flag.help, show_default=False)


def flattened(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function for typer, in which each group of options is replaced by a parameter for each of its flags.

    Calling it does not run `function`. It gathers the groups again, and returns `function` with its arguments bound.
    """
    parameters: list[inspect.Parameter] = []
    groups: dict[str, tuple[Callable[..., Any], list[str]]] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        marker = getattr(parameter.annotation, "__metadata__", [None])[0]
        if isinstance(marker, LayerFlags):
            members = _layer_parameters(marker)
            gather = _without_none
        elif is_dataclass(parameter.annotation):
            members = _dataclass_parameters(parameter.annotation)
            gather = parameter.annotation  # type: ignore[assignment]
        else:
            parameters.append(parameter.replace(kind=_KEYWORD))
            continue
        parameters += members
        groups[name] = gather, [member.name for member in members]

    def bind(**values: Any) -> Callable[[], Any]:
        for name, (gather, members) in groups.items():
            values[name] = gather(**{member: values.pop(member) for member in members})
        return partial(function, **values)

    return _with_signature(bind, parameters, function.__doc__)


@cache
def parse_layer_flags(kind: str, words: tuple[str, ...], help_command: str) -> dict[str, Any]:
    """Return the settings that `words` give to a layer of this kind, without any defaults."""
    with usage_errors(f"convcli {help_command}"):
        context = parser(kind).make_context("layer", list(words), token_normalize_func=with_hyphens)
    return {
        name: value
        for name, value in context.params.items()
        if context.get_parameter_source(name).name == "COMMANDLINE"
    }


def with_hyphens(flag: str) -> str:
    return flag.replace("_", "-")


@contextmanager
def usage_errors(help_command: str) -> Iterator[None]:
    """Turn typer's errors about the command line into `ConvError`s."""
    try:
        yield
    except Exception as error:
        if not hasattr(error, "format_message"):  # typer keeps the class of these errors private.
            raise
        flag = error.option_name if hasattr(error, "possibilities") else ""  # type: ignore[attr-defined]
        if hint := hint_for_flag(flag):
            raise ConvError(f"the flag {flag} cannot be used here", hint) from None
        raise _in_plain_words(error.format_message(), f"For help, run '{help_command}'.") from None


def _in_plain_words(message: str, help_sentence: str) -> ConvError:
    for pattern, plain_message, remedy in _PARSER_MESSAGES:
        if match := re.fullmatch(pattern, message):
            return ConvError(match.expand(plain_message), f"{match.expand(remedy)} {help_sentence}".strip())
    return ConvError(message, help_sentence)


@cache
def parser(kind: str) -> Any:
    """Make a typer command that takes the flags of one kind of layer."""
    app = typer.Typer(add_completion=False)
    parameters = _layer_parameters(LayerFlags(SETTINGS_OF_KIND[kind]))
    app.command(add_help_option=False)(_with_signature(lambda **values: None, parameters, None))
    return typer.main.get_command(app)


def _layer_parameters(flags: LayerFlags) -> list[inspect.Parameter]:
    """Make a parameter for each of these flags. Its default is None, but a switch has its setting's."""
    parameters = []
    for name in settings_in(*flags.families):
        if flag := SETTINGS[name].flag:
            default = SETTINGS[name].default if flag.type is bool else None
            declaration = flag_of(name, flags.aliases.get(name, ""))
            annotation = Annotated[flag.type if default is not None else flag.type | None, declaration]  # type: ignore[valid-type]
            parameters.append(inspect.Parameter(name, _KEYWORD, default=default, annotation=annotation))
    return parameters


def _dataclass_parameters(group: Any) -> list[inspect.Parameter]:
    return [
        inspect.Parameter(field.name, _KEYWORD, default=field.default, annotation=field.type) for field in fields(group)
    ]


def _without_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _with_signature(function: Any, parameters: list[inspect.Parameter], doc: str | None) -> Any:
    """Give a function the signature and docstring that typer reads."""
    function.__signature__ = inspect.Signature(parameters)
    function.__doc__ = doc
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return function
