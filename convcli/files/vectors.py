"""Writing exact values as CSV, JSON, raw words, `$readmemh` words and C arrays.

A text file that cannot show the array's shape and type starts with a comment that does, the "shape line":

    // shape (2, 3), axes hw, last axis fastest, type int8

`describe` writes that line, and `ShapeLine` reads it back.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from convcli.engine.arrays import Array
from convcli.engine.word_type import WordType
from convcli.files.modifiers import checked_reshape
from convcli.files.tensor import Tensor
from convcli.geometry import Shape, ceil_div

_CHUNK_VALUES = 2**16
_C_VALUES_PER_LINE = 8
_ORDER_PHRASE = "last axis fastest"
_C_SPECIAL_FLOATS = {"nan": "NAN", "inf": "INFINITY", "-inf": "-INFINITY"}


class ArrayLabel(NamedTuple):
    """What a written file says about its array, besides the shape."""

    name: str
    axes: str
    word_type: WordType


class ShapeLine(NamedTuple):
    """A comment in a text file that states the array's shape, and perhaps its type."""

    marker: str
    """The sign that starts the comment: `#` or `//`."""
    shape: Shape
    type: WordType | None
    is_generated: bool
    """Whether convcli wrote the line, rather than a person. If so, the rest of the file has a known form."""

    @classmethod
    def find(cls, text: str) -> ShapeLine | None:
        """Return the shape line near the start of `text`, if there is one."""
        # A spreadsheet that saves the file again may put its own quotes and separators into the line.
        match = re.search(r'(?m)^[ \t",;]*(#|//) ?shape \(((?:\d{1,18}[,;"\t ]*){1,20})\)(.*)', text[:1024])
        if not match:
            return None
        marker, sizes, rest = match.groups()
        shape = tuple(map(int, re.findall(r"\d+", sizes)))
        type_match = re.search(r"\b(?:d?type) (\w+)", rest)
        word_type = WordType.named(type_match[1]) if type_match else None
        return cls(marker, shape, word_type, is_generated=_ORDER_PHRASE in rest)

    def applied_to(self, tensor: Tensor) -> Tensor:
        """Return `tensor` with the shape and type that this line states."""
        array = checked_reshape(tensor.array, self.shape, "its stated shape")
        if self.type is None:
            return replace(tensor, array=array)
        return replace(tensor, array=self.type.holding(array), stated_type=str(self.type))


def describe(array: Array, axes: str, word_type: WordType | None = None) -> str:
    """Return the text of the shape line for `array`, without the comment sign."""
    return f"shape {array.shape}, axes {axes}, {_ORDER_PHRASE}, type {word_type or array.dtype.name}"


def starts_like_a_header(table: Array) -> bool:
    """Return whether the first row is 0, 1, 2, ..., so that it could be mistaken for pandas's column numbers.

    Only a shape line or a modifier can then tell which it is. If the second row continues the count, both are data.
    """
    if table.ndim != 2 or table.dtype.kind == "f":
        return False
    height, width = table.shape
    if height < 2 or width < 3:
        return False
    column_numbers = np.arange(width)
    return np.array_equal(table[0], column_numbers) and not np.array_equal(table[1], column_numbers + width)


def jsonable(values: Any) -> Any:
    """Return `values` as nested lists for strict JSON. JSON has no NaN or infinity, so those become strings."""
    array = np.asarray(values)
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return array.tolist()
    objects = array.astype(object)
    objects[np.isnan(array)] = "NaN"
    objects[array == np.inf] = "Infinity"
    objects[array == -np.inf] = "-Infinity"
    return objects.tolist()


def write_json(file: BinaryIO, array: Array, label: ArrayLabel) -> None:
    """Write nested lists."""
    file.writelines(piece.encode() for piece in _json_pieces(array))
    file.write(b"\n")


def write_csv(file: BinaryIO, array: Array, label: ArrayLabel) -> None:
    """Write a line for each row, after a shape line if the rows alone would not be read back correctly."""
    if array.ndim > 2 or starts_like_a_header(array):
        file.write(f"# {describe(array, label.axes, label.word_type)}\n".encode())
    width = array.shape[-1]
    for index, chunk in enumerate(_chunks(array)):
        file.write(_format_lines(chunk.tolist(), "%r,", "%r\n", width, index * _CHUNK_VALUES))


def write_raw(file: BinaryIO, array: Array, label: ArrayLabel) -> None:
    """Write little-endian words without a header."""
    file.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)


def write_hex(file: BinaryIO, array: Array, label: ArrayLabel) -> None:
    """Write one hex word on each line, as Verilog's `$readmemh` reads them."""
    word_type = label.word_type
    file.write(f"// {describe(array, label.axes, word_type)}\n".encode())
    digits_per_word = ceil_div(word_type.bits, 4)
    for chunk in _chunks(array):
        bits = chunk.astype(word_type.dtype).view(f"u{array.itemsize}") & (2**word_type.bits - 1)
        big_endian = bits.astype(bits.dtype.newbyteorder(">"))
        text = big_endian.tobytes().hex("\n", array.itemsize).encode() + b"\n"
        lines = np.frombuffer(text, np.uint8).reshape(len(chunk), -1)
        # A type such as int12 has fewer digits than its storage. The extra character is the newline.
        file.write(lines[:, -(digits_per_word + 1) :].tobytes())


def write_c(file: BinaryIO, array: Array, label: ArrayLabel) -> None:
    """Write a C header that defines one flat array."""
    # The prefix keeps any file name from being a keyword or a library's name.
    name = "convcli_" + re.sub(r"\W", "_", label.name, flags=re.ASCII)
    float_type = "double" if array.itemsize == 8 else "float"
    c_type = float_type if array.dtype.kind == "f" else f"{array.dtype.name}_t"
    file.write(f"// {describe(array, label.axes, label.word_type)}\n".encode())
    file.write(b"#pragma once\n#include <math.h>\n#include <stdint.h>\n\n")
    file.write(f"static const {c_type} {name}[{array.size}] = {{\n".encode())
    for chunk in _chunks(array):
        suffix = "f" if c_type == "float" else ""
        is_ordinary = np.isfinite(chunk) if array.dtype.kind == "f" else (chunk > -(2**63)) & (chunk < 2**63)
        literals = chunk.tolist()
        if not is_ordinary.all():
            literals = [_c_literal(value, suffix) for value in literals]
            suffix = ""
        lines = _format_lines(literals, f"%s{suffix}, ", f"%s{suffix},\n    ", _C_VALUES_PER_LINE)
        file.write(b"    " + lines.rstrip() + b"\n")
    file.write(b"};\n")


def _json_pieces(array: Array) -> Iterator[str]:
    """Yield the JSON text of `array` in pieces, so that a large array is never one huge list."""
    if array.size <= _CHUNK_VALUES:
        yield json.dumps(jsonable(array))
        return
    separator = ",\n" if array.ndim > 1 else ", "
    items_per_chunk = _CHUNK_VALUES // array[0].size
    for start in range(0, len(array), max(1, items_per_chunk)):
        yield separator if start else "["
        if items_per_chunk:
            yield json.dumps(jsonable(array[start : start + items_per_chunk]))[1:-1]
        else:  # Even one item is larger than a chunk.
            yield from _json_pieces(array[start])
    yield "]"


def _chunks(array: Array) -> Iterator[Array]:
    flat = array.ravel()
    return (flat[start : start + _CHUNK_VALUES] for start in range(0, flat.size, _CHUNK_VALUES))


def _format_lines(values: list[Any], cell_format: str, last_cell_format: str, width: int, written: int = 0) -> bytes:
    """Format `values` as lines of `width` cells. `written` values came before them, so they may start within a line."""
    formats = [cell_format] * len(values)
    line_ends = slice(width - 1 - written % width, None, width)
    formats[line_ends] = [last_cell_format] * len(formats[line_ends])
    return ("".join(formats) % tuple(values)).encode()


def _c_literal(value: float, float_suffix: str) -> str:
    """Spell a value in C, including the values that C cannot write as plain digits."""
    if not isinstance(value, int):
        return _C_SPECIAL_FLOATS.get(repr(value), f"{value!r}{float_suffix}")
    if value == -(2**63):
        return "INT64_MIN"
    return f"{value}u" if value >= 2**63 else str(value)
