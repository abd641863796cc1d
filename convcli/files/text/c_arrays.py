"""The arrays in a C file. A declaration gives the type and the shape; line breaks mean nothing."""

import ast
import operator
import re
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from itertools import islice, product
from math import prod
from typing import NamedTuple

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array
from convcli.engine.word_type import WordType
from convcli.errors import ConvError
from convcli.files.modifiers import Declaration, shaped
from convcli.files.tensor import Tensor
from convcli.files.text import brackets, bulk
from convcli.files.text.cells import line_at, tidy, without_comments
from convcli.files.vectors import ShapeLine
from convcli.geometry import Shape

_DECLARATOR = r"\b([A-Za-z_]\w*)\s*(\[[^\[\]]*\](?:\s*\[[^\[\]]+\])*)[^\[\]]*$"
_BYTE, _SIGNED_BYTE = WordType("uint", 8), WordType("int", 8)


class CArray(NamedTuple):
    name: str
    specifiers: str
    sizes: list[str]
    start: int
    """Where its opening brace is."""


class CSource:
    def __init__(self, text: str) -> None:
        self.commented = text
        self.text = without_comments(text, "//.*", "//").replace("\\\n", " \n")
        self.types = CTypes(self.text)
        self.arrays = [
            CArray(found[1], "", [""], found.end())
            for found in re.finditer(r"#\s*define\s+(\w+)\s+(?=\{\s*[-+.\d{])", self.text)
        ]
        for found in re.finditer(r"=\s*(?=\{)", self.text):
            statement = re.split("[;{}]", self.text[max(0, found.start() - 400) : found.start()])[-1]
            statement = re.sub(r"(?m)^\s*#.*", "", statement)
            if declarator := re.search(_DECLARATOR, statement):
                sizes = [size.strip() for size in re.findall(r"\[(.*?)\]", declarator[2], re.DOTALL)]
                self.arrays.append(CArray(declarator[1], statement[: declarator.start()], sizes, found.end()))

    def read(self, declared: Declaration) -> Tensor:
        declared.allow("a C array", "name")
        name = declared.chosen({each.name: "".join(f"[{size}]" for size in each.sizes) for each in self.arrays})
        array, *others = (each for each in self.arrays if each.name == name)
        if others:
            lines = " and ".join(str(line_at(self.text, each.start)) for each in (array, others[0]))
            raise ConvError(f"lines {lines} both define {name}", "Keep the one that is meant.")
        own_type, stated = self.types.of(array.specifiers, declared.type), self._shape_line_of(array)
        values = self._values(array, own_type or declared.type, declared.shape)
        if (own_type, declared.type) == (_BYTE, _SIGNED_BYTE) and not stated:  # xxd's, whatever they mean
            notes = ("the unsigned bytes were taken as two's complement",)
            return Tensor(_BYTE.holding(values).view(np.int8), "text", notes=notes)
        if own_type:
            tensor = Tensor(own_type.holding(values), "text", stated_type=str(own_type))
        else:
            tensor = Tensor(tidy(values), "text")
        return stated.applied_to(tensor) if stated else tensor

    def _shape_line_of(self, array: CArray) -> ShapeLine | None:
        """The one between this array and the one before it."""
        first, last = (line_at(self.text, at) for at in (self.text.rfind("}", 0, array.start) + 1, array.start))
        return ShapeLine.of("\n".join(self.commented.split("\n", last)[first - 1 : last]))

    def _values(self, array: CArray, word: WordType | None, declared_shape: Shape | None) -> Array:
        line = line_at(self.text, array.start)
        parts = self._braces_and_between(array)
        first, *inner = (size(text, self.text, declared_shape is not None) for text in array.sizes)
        casts = Casts(self.types, array.specifiers, word)

        def plain(piece: str, first_line: int) -> str:
            return plain_literals(casts.applied(piece, first_line), first_line, word)

        is_nested = parts.count("{") > 1
        if None in inner or (is_nested and not array.specifiers and not inner):  # The sizes are in another file.
            if is_nested:
                first, *inner = brackets.parse(plain("".join(parts), line)).array.shape
            elif declared_shape:
                first, inner = None, []
            else:
                remedy = "Add its shape after the file's name, like :3x3."
                raise ConvError(f"line {line}: this file does not give the sizes of {array.name}", remedy)
        item_shape = tuple(size or 0 for size in inner)
        listing, runs, count = _laid_out(parts, item_shape, line)
        del parts
        values = bulk.listed(listing, line, plain)
        if values.size != count:
            limits.require_memory(8 * count, array.name)
            filled, taken = np.zeros(count, values.dtype), 0
            for start, length in runs:
                filled[start : start + length], taken = values[taken : taken + length], taken + length
            values = filled
        if not count:
            raise ConvError(f"line {line}: the braces are empty")
        rows = first or -(-count // prod(item_shape))
        return shaped(values, (rows, *item_shape), f"{array.name}'s shape")

    def _braces_and_between(self, array: CArray) -> list[str]:
        parts, depth, position = [], 0, array.start
        for brace in re.compile("[{}]").finditer(self.text, array.start):
            parts += [self.text[position : brace.start()], brace[0]]
            depth, position = depth + (1 if brace[0] == "{" else -1), brace.end()
            if not depth:
                if re.match(r"[ \t]*[*/]", self.text[position : position + 80]):
                    raise ConvError(f"line {line_at(self.text, position)}: C cannot scale an array")
                return parts
        line = line_at(self.text, array.start)
        raise ConvError(f"line {line}: the braces of {array.name} are not closed", "Was the file cut short?")


def _laid_out(parts: list[str], item_shape: Shape, line: int) -> tuple[str, list[tuple[int, int]], int]:
    """The values as one list, the start and length of each run of them, and their number with the implied zeros."""
    listing, runs, position = [], [], 0
    ends: list[int] = []  # of the open inner braces
    for part in parts[2:-1]:
        if part == "{":
            size = prod(item_shape[len(ends) :])
            if len(ends) > len(item_shape) or position % size:
                raise ConvError(f"line {line}: these braces do not fit the declared sizes")
            ends.append(position + size)
        elif part == "}":
            if position > ends[-1]:
                size = prod(item_shape[len(ends) - 1 :])
                raise ConvError(f"line {line}: these braces hold more than the {size} values declared for them")
            position = ends.pop()
        else:
            values, newlines = part.strip(", \t\n"), part.count("\n")
            before = part.count("\n", 0, part.find(values[:1]))
            listing += ["\n" * before, values, "," * bool(values), "\n" * (newlines - before - values.count("\n"))]
            if values:
                runs.append((position, values.count(",") + 1))
                position += runs[-1][1]
            line += newlines
    return "".join(listing), runs, position


# What C's type names mean, with a file's own names for them.


# Plain `char` and `long` are missing, because their sign or width depends on the compiler.
_TYPES = {
    r"(u?int\d+)_t": r"\1",
    r"(b?float\d+)_t": r"\1",
    r"(?:ap|sc|ac)_(u?int) ?< ?(\d+) ?>": r"\1\2",
    r"u(8|16|32|64)": r"uint\1",
    r"[si](8|16|32|64)": r"int\1",
    "q7_t|signed char": "int8",
    "unsigned char|char unsigned|byte": "uint8",
    "unsigned short|short unsigned": "uint16",
    "q15_t|short": "int16",
    "unsigned long long|long long unsigned": "uint64",
    "q63_t|long long": "int64",
    "double": "float64",
    "char|long": "",
    "unsigned": "uint32",
    "q31_t|int|signed": "int32",
    "float": "float32",
    "half|_Float16|__fp16": "float16",
}
_ALIASES = (
    r"typedef\s(?P<meaning>[^;{}]{1,80})\s(?P<name>\w+)\s*;",
    r"using\s+(?P<name>\w+)\s*=(?P<meaning>[^;{}]{1,80});",
    r"(?m)#\s*define\s+(?P<name>\w+)[ \t]+(?P<meaning>[A-Za-z_].{0,80})$",
)
_MOST_STEPS, _MOST_SPELLINGS, _MOST_WORDS = 8, 64, 40


class CTypes:
    def __init__(self, source: str) -> None:
        self._aliases: dict[str, set[str]] = defaultdict(set)
        for pattern in _ALIASES:
            for found in re.finditer(pattern, source):
                self._aliases[found["name"]].add(found["meaning"])

    def of(self, specifiers: str, declared: WordType | None) -> WordType | None:
        """None if the file does not say. Where `#if` gives a name several meanings, the `declared` one is taken."""
        types = {_built_in(spelling) for spelling in self._spellings(specifiers)}
        if len(types) == 1:
            return types.pop()
        if declared and types & {declared, None}:
            return declared
        name = next(word for word in _words(specifiers) if word in self._aliases)
        meanings = " and ".join(sorted(str(each or "another type") for each in types))
        example = min(str(each) for each in types if each)
        remedy = f"Add the one that is meant after the file's name, like :{example}."
        raise ConvError(f"{name} is defined as {meanings}", remedy)

    def _spellings(self, specifiers: str) -> set[str]:
        spellings = {specifiers}
        for _ in range(_MOST_STEPS):
            choices = ([sorted(self._aliases.get(word, {word})) for word in _words(each)] for each in sorted(spellings))
            expanded = (" ".join(words) for choice in choices for words in product(*choice))
            spellings = set(islice(expanded, _MOST_SPELLINGS))
        return spellings


def _words(specifiers: str) -> list[str]:
    """Without the arguments of attributes."""
    return re.sub(r"\([^()]*\)", " ", specifiers).split()[-_MOST_WORDS:]


def _built_in(specifiers: str) -> WordType | None:
    specifiers = " ".join(_words(specifiers))
    for pattern, name in _TYPES.items():
        if found := re.search(rf"\b(?:{pattern})(?!\w)", specifiers):
            return WordType.named(found.expand(name))
    return None


# What C's array sizes and literals mean.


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


# The casts among a C array's values.


_CAST = r"\( *(?P<type>[A-Za-z_][\w <>:]{0,80})\)"
_WHOLE = r"(?P<whole>0[xX][\da-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})[uUlL]*"
_REAL = r"(?P<real>(?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][-+]?\d+)?)[fF]?"
_OF_A_NUMBER = re.compile(rf"{_CAST} *(?P<open>\( *)?(?P<sign>[-+]?) *(?:{_WHOLE}|{_REAL})(?![\w.])(?(open) *\))")
_OF_ANYTHING = re.compile(rf"{_CAST}(?=\s*[-+.\w(])")
_MOST_IN_A_ROW = 3
_DOUBLE = WordType("float", 64)


class Casts:
    def __init__(self, types: CTypes, specifiers: str, element: WordType | None) -> None:
        self._type_named = cache(lambda name: types.of(name, element))
        self._specifiers, self._element = set(specifiers.split()), element

    def applied(self, text: str, line: int) -> str:
        """With the number that each cast gives in its place."""
        if "(" not in text:
            return text

        def dropped(cast: re.Match[str]) -> str:
            if self._changes_nothing(cast["type"]):
                return ""
            at = line + text.count("\n", 0, cast.start())
            raise ConvError(f"line {at}: the cast {cast[0]} cannot be worked out", "Write the number that it gives.")

        for _ in range(_MOST_IN_A_ROW):
            text = _OF_A_NUMBER.sub(self._result, text)
        return _OF_ANYTHING.sub(dropped, text)

    def _result(self, cast: re.Match[str]) -> str:
        """The cast itself, if its type is unknown or C leaves the result undefined."""
        if (target := self._type_named(cast["type"])) is None:
            return cast[0]
        digits = cast["whole"]
        value = int(digits, 8 if re.match(r"0\d", digits) else 0) if digits else float(cast["real"])
        value = -value if cast["sign"] == "-" else value
        if not target.is_integer:
            is_rounded_later = target in (_DOUBLE, self._element)
            return repr(float(value if is_rounded_later else target.holding(np.array([float(value)]))[0]))
        low = -(2 ** (target.bits - 1)) if target.kind == "int" else 0
        if not digits and not low - 1 < value < low + 2**target.bits:
            return cast[0]
        return str((int(value) - low) % 2**target.bits + low)

    def _changes_nothing(self, name: str) -> bool:
        """A cast to the array's own type does what storing the value does anyway."""
        if target := self._type_named(name):
            return target in (_DOUBLE, self._element)
        return set(name.split()) <= self._specifiers
