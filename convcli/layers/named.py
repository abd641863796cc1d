"""Parsing a name with arguments, as Keras spells it: `relu`, `l2(0.01)`, `max_norm(2, axis=(0, 1, 2))`."""

import ast
import inspect
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from convcli.errors import ConvError, unknown_name

_PER_AXIS = r"[\d.]+(?:x[\d.]+){1,2}"


class PerAxis(tuple[float, ...]):
    """An argument with a number for each of two or three axes, which is written like 1x2x2."""


def resolve[Thing](kind: str, table: Mapping[str, Callable[..., Thing]], text: str) -> Thing:
    """Call the function in `table` that `text` names, with the text's arguments.

    `kind` is what an error calls the name, such as "activation". The arguments must be literals that match the
    function's annotations. Nothing is evaluated.
    """
    if not isinstance(text, str):
        raise ConvError(f"give the {kind} by name, not as {text!r}", f"Choose from: {', '.join(table)}.")
    user_name, bracket, argument_text = (part.strip() for part in text.partition("("))
    name = next((known for known in table if _normalized(known) == _normalized(user_name)), None)
    if name is None:
        raise unknown_name(kind, user_name, table)
    parameters = _parameters(table[name])
    try:
        positional, keywords = _parse_arguments(argument_text) if bracket else ([], {})
        arguments = dict(zip(parameters, positional, strict=False)) | keywords
        if all(key in parameters and _has_type(value, parameters[key].annotation) for key, value in arguments.items()):
            return table[name](*positional, **keywords)
    except ConvError:
        raise
    except SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError:
        pass
    usage = ", ".join(
        key if parameter.default is parameter.empty else f"{key}={parameter.default!r}"
        for key, parameter in parameters.items()
    )
    raise ConvError(
        f"cannot read the arguments of {kind} '{text}'",
        f"Write it like {name}({usage}). Each argument must be a value, not a formula.",
    )


@cache
def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _normalized(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _parse_arguments(text: str) -> tuple[list[Any], dict[str, Any]]:
    """Parse the text after the opening bracket into positional arguments and keyword arguments."""
    call = ast.parse(re.sub(rf"(?<![\w.'\"]){_PER_AXIS}", r"'\g<0>'", f"f({text}"), mode="eval").body
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
        raise SyntaxError
    keywords = {str(keyword.arg): _literal(keyword.value) for keyword in call.keywords}
    return [_literal(argument) for argument in call.args], keywords


def _literal(node: ast.expr) -> Any:
    """Evaluate a literal. Python cannot parse 1x2x2, so that arrives in quotes."""
    value = ast.literal_eval(node)
    if isinstance(value, str) and re.fullmatch(_PER_AXIS, value):
        return PerAxis(map(float, value.split("x")))
    return value


def _has_type(value: Any, annotation: Any) -> bool:
    """Tell whether a literal matches an annotation. An integer passes as a float, and a list may hold only integers."""
    if type(value) in (tuple, list):
        return isinstance(value, annotation) and all(isinstance(item, int) for item in value)
    return isinstance(value, annotation) or (isinstance(value, int) and isinstance(float(value), annotation))
