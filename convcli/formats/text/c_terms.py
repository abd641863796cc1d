"""What C's array sizes and literals mean."""

import ast
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from convcli.engine.word_type import WordType
from convcli.errors import ConvError

_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
}
_MOST_DEFINITIONS = 8
_OTHER_RADIX = r"(?<![\w.])(?<![eE][-+])(-?) *(0[xX][\da-fA-F]+|0[bB][01]+|0[0-7]+)[uUlL]*(?![\w.])"


def size(expression: str, source: str, has_shape: bool) -> int | None:
    """None if it is left open, or needs more than this file's own constants and plain arithmetic."""

    def defined(name: re.Match[str]) -> str:
        macros = {each.strip() for each in re.findall(rf"#\s*define\s+{name[0]}[ \t]+(.+)", source)}
        if len(macros) > 1 and not has_shape:
            message = f"{name[0]} is defined as both {min(macros)[:40]} and {max(macros)[:40]}"
            raise ConvError(message, "Add the shape that is meant after the file's name, like :3x3.")
        found = macros or set(re.findall(rf"{name[0]}(?<!\w{name[0]})\s*=\s*([^;,}}]+)", source))
        return found.pop().strip() if len(found) == 1 else "?"

    for _ in range(_MOST_DEFINITIONS):
        expression = re.sub(r"\b[A-Za-z_]\w*", defined, expression[:1000])
    with suppress(SyntaxError, KeyError, ValueError, ZeroDivisionError, RecursionError):
        value = _evaluated(ast.parse(re.sub(r"(?<=\d)[uUlL]+", "", expression), mode="eval").body)
        return value if value > 0 else None
    return None


def _evaluated(node: ast.expr) -> int:
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_evaluated(node.left), _evaluated(node.right))
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    raise ValueError


def plain_literals(text: str, line: int, word: WordType | None) -> str:
    """With decimal numbers only, and without parentheses and suffixes."""

    @cache
    def decimal(sign: str, digits: str) -> str:
        value = int(digits, 8 if digits.isdigit() else 0)
        if word is None and value >= 128 and not sign and not digits.isdigit():
            remedy = "Add it after the file's name, like :int8 or :uint8."
            raise ConvError(f"the sign of {digits[:40]} depends on a type that this file does not give", remedy)
        is_negative = word and word.kind == "int" and not sign and value >> (word.bits - 1) == 1
        return f"{sign}{value - 2**word.bits if word and is_negative else value}"

    text = text.replace("(", "").replace(")", "")
    if "x" in text or re.search(r"0(?<![\w.]0)(?<![eE][-+]0)[\dXbB]", text):
        text = re.sub(_OTHER_RADIX, lambda found: decimal(*found.groups()), text)
    if "/" in text and (found := re.search(r"(?<![\w.])(?<![eE][-+])\d+ */ *[-+]?\d+(?![\w.])", text)):
        line += text.count("\n", 0, found.start())
        raise ConvError(
            f"line {line}: C rounds {found[0][:40]} to a whole number", "Write it with a point, like 1.0/9."
        )
    return text.replace("INT64_MIN", str(-(2**63))).replace("f,", ",")
