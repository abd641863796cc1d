"""Reading an array from a C file, such as `const int8_t k[2][2] = {{1, 2}, {3, 4}};`.

The array's declaration gives the type and the shape; line breaks mean nothing. Only as much of C is understood as such
files need: type aliases, constants in the sizes, literals and casts.
"""

import ast
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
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
from convcli.files.modifiers import Modifiers, checked_reshape
from convcli.files.tensor import Tensor
from convcli.files.text import brackets, bulk
from convcli.files.text.cells import as_integers_if_exact, line_number_at, without_comments
from convcli.files.vectors import ShapeLine
from convcli.geometry import Shape, ceil_div

_BYTE = WordType("uint", 8)
_SIGNED_BYTE = WordType("int", 8)
_DOUBLE = WordType("float", 64)

_DECLARATOR = r"\b([A-Za-z_]\w*)\s*(\[[^\[\]]*\](?:\s*\[[^\[\]]+\])*)[^\[\]]*$"  # such as `kernel[3][3]`
# Patterns of C's type names, each with convcli's name for the type. The first pattern that matches is used.
# Plain `char` and `long` are missing, because their sign or width depends on the compiler.
_BUILT_IN_TYPES = {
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
_ALIAS_DEFINITIONS = (
    r"typedef\s(?P<meaning>[^;{}]{1,80})\s(?P<name>\w+)\s*;",
    r"using\s+(?P<name>\w+)\s*=(?P<meaning>[^;{}]{1,80});",
    r"(?m)#\s*define\s+(?P<name>\w+)[ \t]+(?P<meaning>[A-Za-z_].{0,80})$",
)
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
}

_NON_DECIMAL_LITERAL = r"(?<![\w.])(?<![eE][-+])(-?) *(0[xX][\da-fA-F]+|0[bB][01]+|0[0-7]+)[uUlL]*(?![\w.])"
_INTEGER_DIVISION = r"(?<![\w.])(?<![eE][-+])\d+ */ *[-+]?\d+(?![\w.])"
_CAST = r"\( *(?P<type>[A-Za-z_][\w <>:]{0,80})\)"
_INTEGER = r"(?P<integer>0[xX][\da-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})[uUlL]*"
_REAL = r"(?P<real>(?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][-+]?\d+)?)[fF]?"
_CAST_OF_NUMBER = re.compile(rf"{_CAST} *(?P<open>\( *)?(?P<sign>[-+]?) *(?:{_INTEGER}|{_REAL})(?![\w.])(?(open) *\))")
_CAST_OF_ANYTHING = re.compile(rf"{_CAST}(?=\s*[-+.\w(])")

# These limits keep circular or very long definitions from taking for ever.
_MAX_ALIAS_DEPTH = 8
_MAX_CONSTANT_DEPTH = 8
_MAX_SPELLINGS = 64
_MAX_SPECIFIERS = 40
_MAX_CASTS_IN_A_ROW = 3


class CArray(NamedTuple):
    """The declaration of one array."""

    name: str
    specifiers: str
    """The text before the name, such as `static const int8_t`. It is empty for a `#define`."""
    sizes: list[str]
    """The expression in each pair of square brackets."""
    start: int
    """The offset of the opening brace."""


class CSource:
    """A C file, and the arrays that it defines."""

    def __init__(self, text: str) -> None:
        self.text_with_comments = text
        self.text = without_comments(text, "//.*", "//").replace("\\\n", " \n")
        self.types = _CTypes(self.text)
        self.arrays = [
            CArray(macro[1], "", [""], macro.end())
            for macro in re.finditer(r"#\s*define\s+(\w+)\s+(?=\{\s*[-+.\d{])", self.text)
        ]
        for equals in re.finditer(r"=\s*(?=\{)", self.text):
            statement = re.split("[;{}]", self.text[max(0, equals.start() - 400) : equals.start()])[-1]
            statement = re.sub(r"(?m)^\s*#.*", "", statement)
            if declarator := re.search(_DECLARATOR, statement):
                sizes = [size.strip() for size in re.findall(r"\[(.*?)\]", declarator[2], re.DOTALL)]
                self.arrays.append(CArray(declarator[1], statement[: declarator.start()], sizes, equals.end()))

    def read(self, modifiers: Modifiers) -> Tensor:
        """Read the array that the modifiers name, or the file's only array."""
        modifiers.allow_only("a C array", "name")
        array = self._choose_array(modifiers)
        element_type = self.types.resolve(array.specifiers, modifiers.type)
        shape_line = self._shape_line_of(array)
        values = self._read_values(array, element_type or modifiers.type, modifiers.shape)
        # xxd declares bytes as unsigned, whatever they mean.
        if element_type == _BYTE and modifiers.type == _SIGNED_BYTE and not shape_line:
            notes = ("the unsigned bytes were read as signed numbers (two's complement)",)
            return Tensor(_BYTE.holding(values).view(np.int8), "text", notes=notes)
        if element_type:
            tensor = Tensor(element_type.holding(values), "text", stated_type=str(element_type))
        else:
            tensor = Tensor(as_integers_if_exact(values), "text")
        return shape_line.applied_to(tensor) if shape_line else tensor

    def _choose_array(self, modifiers: Modifiers) -> CArray:
        sizes = {array.name: "".join(f"[{size}]" for size in array.sizes) for array in self.arrays}
        name = modifiers.choose_array(sizes)
        definitions = [array for array in self.arrays if array.name == name]
        if len(definitions) > 1:
            lines = " and ".join(str(line_number_at(self.text, array.start)) for array in definitions[:2])
            raise ConvError(f"lines {lines} both define {name}", "Remove one of the two definitions.")
        return definitions[0]

    def _shape_line_of(self, array: CArray) -> ShapeLine | None:
        """Return the shape line between this array and the one before it, if there is one."""
        end_of_previous = self.text.rfind("}", 0, array.start) + 1
        first_line = line_number_at(self.text, end_of_previous)
        last_line = line_number_at(self.text, array.start)
        lines = self.text_with_comments.split("\n", last_line)[first_line - 1 : last_line]
        return ShapeLine.find("\n".join(lines))

    def _read_values(self, array: CArray, element_type: WordType | None, user_shape: Shape | None) -> Array:
        """Return the array's values in its declared shape."""
        line = line_number_at(self.text, array.start)
        parts = self._split_at_braces(array)
        length, *inner_sizes = (_evaluate_size(size, self.text, user_shape is not None) for size in array.sizes)
        casts = _Casts(self.types, array.specifiers, element_type)

        def to_plain_numbers(piece: str, first_line: int) -> str:
            return _with_plain_literals(casts.apply(piece, first_line), first_line, element_type)

        is_nested = parts.count("{") > 1
        is_nested_macro = is_nested and not array.specifiers and not inner_sizes
        if None in inner_sizes or is_nested_macro:  # The sizes are in another file.
            if is_nested:
                length, *inner_sizes = brackets.parse(to_plain_numbers("".join(parts), line)).array.shape
            elif user_shape:
                length = None
                inner_sizes = []
            else:
                remedy = "Add its shape after the file's name, like :3x3."
                raise ConvError(f"line {line}: this file does not give the sizes of {array.name}", remedy)
        item_shape = tuple(size or 0 for size in inner_sizes)
        flat_text, runs, count = _flatten_braces(parts, item_shape, line)
        del parts  # The parts of a large file take much memory.
        values = bulk.parse_list(flat_text, line, to_plain_numbers)
        if values.size < sum(run_length for _, run_length in runs):  # A value such as `()` is rewritten to nothing.
            raise ConvError(f"line {line}: a value of {array.name} is not a number")
        if values.size != count:
            limits.require_memory(8 * count, array.name)
            values = _with_implied_zeros(values, runs, count)
        if not count:
            raise ConvError(f"line {line}: the braces are empty")
        length = length or ceil_div(count, prod(item_shape))
        return checked_reshape(values, (length, *item_shape), f"{array.name}'s shape")

    def _split_at_braces(self, array: CArray) -> list[str]:
        """Return the braces of the array's initialiser, each after the text that comes before it."""
        parts = []
        depth = 0
        position = array.start
        for brace in re.compile("[{}]").finditer(self.text, array.start):
            parts += [self.text[position : brace.start()], brace[0]]
            depth += 1 if brace[0] == "{" else -1
            position = brace.end()
            if depth == 0:
                if re.match(r"[ \t]*[*/]", self.text[position : position + 80]):
                    raise ConvError(
                        f"line {line_number_at(self.text, position)}: "
                        "a C array cannot be multiplied or divided by a number",
                        "Apply the factor to each value.",
                    )
                return parts
        line = line_number_at(self.text, array.start)
        raise ConvError(f"line {line}: the braces of {array.name} are not closed", "Check that the file is complete.")


def _flatten_braces(parts: list[str], item_shape: Shape, line: int) -> tuple[str, list[tuple[int, int]], int]:
    """Remove the braces from an initialiser. C fills inner braces that have too few values with zeros.

    Return the written values as one text with commas, the flat index and the length of each run of written values, and
    the number of values including the implied zeros. The text keeps every value on its line.
    """
    pieces = []
    runs = []
    position = 0
    ends: list[int] = []  # For each open inner brace, this is the flat index at which it ends.
    for part in parts[2:-1]:  # The outermost braces are left out.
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
            values = part.strip(", \t\n")
            newlines = part.count("\n")
            newlines_before = part.count("\n", 0, part.find(values[:1]))
            pieces.append("\n" * newlines_before)
            if values:
                pieces += [values, ","]
                run_length = values.count(",") + 1
                runs.append((position, run_length))
                position += run_length
            pieces.append("\n" * (newlines - newlines_before - values.count("\n")))
            line += newlines
    return "".join(pieces), runs, position


def _with_implied_zeros(values: Array, runs: list[tuple[int, int]], count: int) -> Array:
    """Spread the written `values` over an array of `count` zeros. `runs` comes from `_flatten_braces`."""
    filled = np.zeros(count, values.dtype)
    used = 0
    for start, length in runs:
        filled[start : start + length] = values[used : used + length]
        used += length
    return filled


# Type names.


class _CTypes:
    """The meaning of C's type names, including those that a file defines with `typedef`, `using` or `#define`."""

    def __init__(self, source: str) -> None:
        self._aliases: dict[str, set[str]] = defaultdict(set)
        for pattern in _ALIAS_DEFINITIONS:
            for match in re.finditer(pattern, source):
                self._aliases[match["name"]].add(match["meaning"])

    def resolve(self, specifiers: str, user_type: WordType | None) -> WordType | None:
        """Return the type that `specifiers` name, or None if the file does not say.

        Where `#if` gives a name several meanings, `user_type` chooses among them.
        """
        types = {_built_in_type(spelling) for spelling in self._expand_aliases(specifiers)}
        if len(types) == 1:
            return types.pop()
        if user_type and (user_type in types or None in types):
            return user_type
        name = next(word for word in _specifier_words(specifiers) if word in self._aliases)
        meanings = " and ".join(sorted(str(word_type or "another type") for word_type in types))
        example = min(str(word_type) for word_type in types if word_type)
        remedy = f"Add the right type after the file's name, like :{example}."
        raise ConvError(f"{name} is defined as {meanings}", remedy)

    def _expand_aliases(self, specifiers: str) -> set[str]:
        """Return the texts that `specifiers` can stand for, when each alias is replaced by each of its meanings."""
        spellings = {specifiers}
        for _ in range(_MAX_ALIAS_DEPTH):
            expansions = (expansion for spelling in sorted(spellings) for expansion in self._expand_once(spelling))
            spellings = set(islice(expansions, _MAX_SPELLINGS))
        return spellings

    def _expand_once(self, specifiers: str) -> Iterator[str]:
        meanings_of_words = [sorted(self._aliases.get(word, {word})) for word in _specifier_words(specifiers)]
        return (" ".join(words) for words in product(*meanings_of_words))


def _specifier_words(specifiers: str) -> list[str]:
    """Split specifiers into words, leaving out the arguments of attributes such as `aligned(4)`."""
    return re.sub(r"\([^()]*\)", " ", specifiers).split()[-_MAX_SPECIFIERS:]


def _built_in_type(specifiers: str) -> WordType | None:
    specifiers = " ".join(_specifier_words(specifiers))
    for pattern, name in _BUILT_IN_TYPES.items():
        if match := re.search(rf"\b(?:{pattern})(?!\w)", specifiers):
            return WordType.named(match.expand(name))
    return None


# Sizes and literals.


def _evaluate_size(expression: str, source: str, has_user_shape: bool) -> int | None:
    """Evaluate an array's size, such as `N * 3`, with the constants that `source` defines.

    Return None if the size is left open, or needs more than those constants and plain arithmetic.
    """

    def definition_of(match: re.Match[str]) -> str:
        name = match[0]
        macros = {body.strip() for body in re.findall(rf"#\s*define\s+{name}[ \t]+(.+)", source)}
        if len(macros) > 1 and not has_user_shape:
            message = f"{name} is defined as both {min(macros)[:40]} and {max(macros)[:40]}"
            raise ConvError(message, "Add the right shape after the file's name, like :3x3.")
        definitions = macros or set(re.findall(rf"{name}(?<!\w{name})\s*=\s*([^;,}}]+)", source))
        return definitions.pop().strip() if len(definitions) == 1 else "?"

    for _ in range(_MAX_CONSTANT_DEPTH):
        expression = re.sub(r"\b[A-Za-z_]\w*", definition_of, expression[:1000])
    without_suffixes = re.sub(r"(?<=\d)[uUlL]+", "", expression)
    with suppress(SyntaxError, KeyError, ValueError, ZeroDivisionError, RecursionError):
        value = _evaluate(ast.parse(without_suffixes, mode="eval").body)
        return value if value > 0 else None
    return None


def _evaluate(node: ast.expr) -> int:
    """Evaluate an expression that has only integers and the four basic operators."""
    if isinstance(node, ast.BinOp):
        return _OPERATORS[type(node.op)](_evaluate(node.left), _evaluate(node.right))
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    raise ValueError


def _with_plain_literals(text: str, line: int, element_type: WordType | None) -> str:
    """Rewrite C's literals as decimal numbers, without parentheses and suffixes."""

    @cache
    def to_decimal(sign: str, digits: str) -> str:
        is_octal = digits.isdigit()
        value = int(digits, 8 if is_octal else 0)
        if sign:
            return f"{sign}{value}"
        if element_type is None and value >= 128 and not is_octal:
            remedy = "Add the type after the file's name, like :int8 or :uint8."
            raise ConvError(f"the sign of {digits[:40]} depends on a type that this file does not give", remedy)
        if element_type and element_type.kind == "int" and value >> (element_type.bits - 1) == 1:
            value -= 2**element_type.bits  # The sign bit is set: as an int8, 0xff is -1.
        return str(value)

    text = text.replace("(", "").replace(")", "")
    if "x" in text or re.search(r"0(?<![\w.]0)(?<![eE][-+]0)[\dXbB]", text):
        text = re.sub(_NON_DECIMAL_LITERAL, lambda literal: to_decimal(*literal.groups()), text)
    division = re.search(_INTEGER_DIVISION, text) if "/" in text else None
    if division:
        line += text.count("\n", 0, division.start())
        message = f"line {line}: C rounds {division[0][:40]} to an integer"
        raise ConvError(message, "Write it with a decimal point, like 1.0/9.")
    return text.replace("INT64_MIN", str(-(2**63))).replace("f,", ",")


class _Casts:
    """Evaluates the casts among one array's values, such as `(int8_t)0xff`."""

    def __init__(self, types: _CTypes, specifiers: str, element_type: WordType | None) -> None:
        self._type_named = cache(lambda name: types.resolve(name, element_type))
        self._specifiers = set(specifiers.split())
        self._element_type = element_type

    def apply(self, text: str, line: int) -> str:
        """Return `text` with each cast replaced by the number that it gives."""
        if "(" not in text:
            return text

        def remove_if_harmless(cast: re.Match[str]) -> str:
            if self._changes_nothing(cast["type"]):
                return ""
            cast_line = line + text.count("\n", 0, cast.start())
            message = f"line {cast_line}: convcli cannot compute the cast {cast[0]}"
            raise ConvError(message, "Replace the cast with its result.")

        for _ in range(_MAX_CASTS_IN_A_ROW):
            text = _CAST_OF_NUMBER.sub(self._evaluate_cast, text)
        return _CAST_OF_ANYTHING.sub(remove_if_harmless, text)

    def _evaluate_cast(self, cast: re.Match[str]) -> str:
        """Return the number that a cast gives. If its type is unknown or C leaves it undefined, return the cast."""
        target = self._type_named(cast["type"])
        if target is None:
            return cast[0]
        digits = cast["integer"]
        value: int | float
        if digits:
            is_octal = re.match(r"0\d", digits)
            value = int(digits, 8 if is_octal else 0)
        else:
            value = float(cast["real"])
        if cast["sign"] == "-":
            value = -value
        if not target.is_integer:
            is_rounded_later = target in (_DOUBLE, self._element_type)
            return repr(float(value if is_rounded_later else target.holding(np.array([float(value)]))[0]))
        minimum = -(2 ** (target.bits - 1)) if target.kind == "int" else 0
        # An integer that is out of range wraps around, but a float does not.
        if not digits and not minimum - 1 < value < minimum + 2**target.bits:
            return cast[0]
        return str((int(value) - minimum) % 2**target.bits + minimum)

    def _changes_nothing(self, type_name: str) -> bool:
        """Return whether a cast can be dropped. One to the array's own type does what storing the value does anyway."""
        if target := self._type_named(type_name):
            return target in (_DOUBLE, self._element_type)
        return set(type_name.split()) <= self._specifiers
