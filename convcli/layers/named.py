"""Named things with arguments, as Keras spells them: `relu`, `l2(0.01)`, `max_norm(2, axis=(0, 1, 2))`."""

import ast
import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from convcli.errors import ConvError, unknown_name


def resolve[Thing](kind: str, table: Mapping[str, Callable[..., Thing]], text: str) -> Thing:
    """Call the table's entry with the text's arguments. Only literals are read; nothing is evaluated."""
    if not isinstance(text, str):
        raise ConvError(f"give the {kind} by name, not as {text!r}", f"Choose from: {', '.join(table)}.")
    given, bracket, rest = (part.strip() for part in text.partition("("))
    name = next((known for known in table if _plain(known) == _plain(given)), None)
    if name is None:
        raise unknown_name(kind, given, table)
    parameters = _parameters(table[name])
    try:
        positional, keywords = _arguments(rest) if bracket else ([], {})
        arguments = dict(zip(parameters, positional, strict=False)) | keywords
        if all(key in parameters and _suits(value, parameters[key].annotation) for key, value in arguments.items()):
            return table[name](*positional, **keywords)
    except ConvError:
        raise
    except SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError:
        pass
    usage = ", ".join(
        key if each.default is each.empty else f"{key}={each.default!r}" for key, each in parameters.items()
    )
    raise ConvError(
        f"cannot read the arguments of {kind} '{text}'", f"Write it like {name}({usage}), with plain values."
    )


@cache
def _parameters(maker: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(maker).parameters


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _arguments(text: str) -> tuple[list[Any], dict[str, Any]]:
    call = ast.parse(f"f({text}", mode="eval").body
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise SyntaxError
    keywords = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    return [ast.literal_eval(argument) for argument in call.args], keywords


def _suits(value: Any, annotation: Any) -> bool:
    if isinstance(value, tuple | list):
        return isinstance(value, annotation) and all(isinstance(item, int) for item in value)
    return isinstance(value, annotation) or (isinstance(value, int) and isinstance(float(value), annotation))
