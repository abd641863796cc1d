"""Options that are declared once, as the fields of a dataclass, and shared among commands and layers."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import cache, partial
from typing import Any

import typer

from convcli.cli.flags import for_flag
from convcli.errors import ConvError

_KEYWORD = inspect.Parameter.KEYWORD_ONLY


def option(topic: str, flags: str, metavar: str | None, words: str, **settings: Any) -> Any:
    return typer.Option(*flags.split(), metavar=metavar, help=words, rich_help_panel=topic, **settings)


def switch(topic: str, name: str, words: str, short: str = "") -> Any:
    return option(topic, f"--{name}/--no-{name} {short}", None, words, show_default=False)


def flattened(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function for typer, with a parameter per field of each group. Calling it only binds `function`'s arguments."""
    own = inspect.signature(function).parameters
    groups: dict[str, Any] = {name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)}

    def bind(**values: Any) -> Callable[[], Any]:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        return partial(function, **values)

    parameters = [
        parameter
        for name, each in own.items()
        for parameter in (_parameters(groups[name]) if name in groups else [each.replace(kind=_KEYWORD)])
    ]
    return _with_signature(bind, parameters, function.__doc__)


@cache
def given(groups: tuple[type, ...], words: tuple[str, ...], help_command: str) -> dict[str, Any]:
    """The fields of these groups that `words` set."""
    with usage_errors(f"convcli {help_command}"):
        context = parser(groups).make_context("layer", list(words), token_normalize_func=with_hyphens)
    return {
        name: value
        for name, value in context.params.items()
        if context.get_parameter_source(name).name == "COMMANDLINE"
    }


def with_hyphens(flag: str) -> str:
    return flag.replace("_", "-")


@contextmanager
def usage_errors(help_command: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not hasattr(error, "format_message"):  # typer keeps the class of these errors private.
            raise
        flag = error.option_name if hasattr(error, "possibilities") else ""  # type: ignore[attr-defined]
        if hint := for_flag(flag):
            raise ConvError(f"there is no {flag} here", hint) from None
        raise ConvError(error.format_message(), f"See {help_command}.") from None


@cache
def parser(groups: tuple[type, ...]) -> Any:
    app = typer.Typer(add_completion=False)
    parameters = [parameter for group in groups for parameter in _parameters(group)]
    app.command(add_help_option=False)(_with_signature(lambda **values: None, parameters, None))
    return typer.main.get_command(app)


def _parameters(group: Any) -> list[inspect.Parameter]:
    return [
        inspect.Parameter(field.name, _KEYWORD, default=field.default, annotation=field.type) for field in fields(group)
    ]


def _with_signature(function: Any, parameters: list[inspect.Parameter], doc: str | None) -> Any:
    function.__signature__, function.__doc__ = inspect.Signature(parameters), doc
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return function
