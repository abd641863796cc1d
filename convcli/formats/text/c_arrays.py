"""The arrays in a C file. A declaration gives the type and the shape; line breaks mean nothing."""

import re
from math import prod
from typing import NamedTuple

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array
from convcli.engine.word_type import WordType
from convcli.errors import ConvError
from convcli.formats.declaration import Declaration, shaped
from convcli.formats.shape_line import ShapeLine
from convcli.formats.tensor import Tensor
from convcli.formats.text import brackets, bulk, c_terms
from convcli.formats.text.c_casts import Casts
from convcli.formats.text.c_types import CTypes
from convcli.formats.text.cells import tidy
from convcli.formats.text.characters import line_at, without_comments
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
        first, *inner = (c_terms.size(size, self.text, declared_shape is not None) for size in array.sizes)
        casts = Casts(self.types, array.specifiers, word)

        def plain(piece: str, first_line: int) -> str:
            return c_terms.plain_literals(casts.applied(piece, first_line), first_line, word)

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
