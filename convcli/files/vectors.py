"""Writing exact values as text and raw words: CSV, JSON, `$readmemh` words and C arrays."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from convcli.engine.arrays import Array
from convcli.engine.word_type import WordType
from convcli.files.modifiers import shaped
from convcli.files.tensor import Tensor
from convcli.geometry import Shape

_CHUNK = 2**16
_C_VALUES_PER_LINE = 8


class Label(NamedTuple):
    name: str
    axes: str
    word: WordType


def jsonable(values: Any) -> Any:
    """Nested lists for strict JSON, which has no NaN or infinity."""
    array = np.asarray(values)
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return array.tolist()
    named = array.astype(object)
    named[np.isnan(array)], named[array == np.inf], named[array == -np.inf] = "NaN", "Infinity", "-Infinity"
    return named.tolist()


def write_json(file: BinaryIO, array: Array, label: Label) -> None:
    def nested(part: Array) -> Iterator[str]:
        if part.size <= _CHUNK:
            yield json.dumps(jsonable(part))
            return
        step = _CHUNK // part[0].size
        for start in range(0, len(part), step or 1):
            yield "[" if not start else ",\n" if part.ndim > 1 else ", "
            yield from [json.dumps(jsonable(part[start : start + step]))[1:-1]] if step else nested(part[start])
        yield "]"

    file.writelines(piece.encode() for piece in nested(array))
    file.write(b"\n")


def write_csv(file: BinaryIO, array: Array, label: Label) -> None:
    if array.ndim > 2 or starts_like_a_header(array):
        file.write(f"# {describe(array, label.axes, label.word)}\n".encode())
    width = array.shape[-1]
    for index, chunk in enumerate(_chunks(array)):
        file.write(_lines(chunk.tolist(), "%r,", "%r\n", width, index * _CHUNK))


def write_raw(file: BinaryIO, array: Array, label: Label) -> None:
    file.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)


def write_hex(file: BinaryIO, array: Array, label: Label) -> None:
    file.write(f"// {describe(array, label.axes, label.word)}\n".encode())
    for chunk in _chunks(array):
        bits = chunk.astype(label.word.dtype).view(f"u{array.itemsize}") & (2**label.word.bits - 1)
        lines = bits.astype(bits.dtype.newbyteorder(">")).tobytes().hex("\n", array.itemsize).encode() + b"\n"
        digits = np.frombuffer(lines, np.uint8).reshape(len(chunk), -1)
        file.write(digits[:, -1 - (label.word.bits + 3) // 4 :].tobytes())


def write_c(file: BinaryIO, array: Array, label: Label) -> None:
    # The prefix keeps any file name from being a keyword or a library's name.
    name = "convcli_" + re.sub(r"\W", "_", label.name, flags=re.ASCII)
    floats = "double" if array.itemsize == 8 else "float"
    c_type = floats if array.dtype.kind == "f" else f"{array.dtype.name}_t"
    head = f"// {describe(array, label.axes, label.word)}\n#pragma once\n#include <math.h>\n#include <stdint.h>\n\n"
    file.write(f"{head}static const {c_type} {name}[{array.size}] = {{\n".encode())
    for chunk in _chunks(array):
        suffix = "f" if c_type == "float" else ""
        plain = np.isfinite(chunk) if array.dtype.kind == "f" else (chunk > -(2**63)) & (chunk < 2**63)
        literals = chunk.tolist()
        if not plain.all():
            literals, suffix = [_c_literal(value, suffix) for value in literals], ""
        lines = _lines(literals, f"%s{suffix}, ", f"%s{suffix},\n    ", _C_VALUES_PER_LINE)
        file.write(b"    " + lines.rstrip() + b"\n")
    file.write(b"};\n")


def _chunks(array: Array) -> Iterator[Array]:
    flat = array.ravel()
    return (flat[start : start + _CHUNK] for start in range(0, flat.size, _CHUNK))


def _lines(values: list[Any], cell: str, last_cell: str, width: int, written: int = 0) -> bytes:
    """`values` in the form `cell`, or `last_cell` where they end a line, after `written` earlier ones."""
    forms = [cell] * len(values)
    ends = slice(width - 1 - written % width, None, width)
    forms[ends] = [last_cell] * len(forms[ends])
    return ("".join(forms) % tuple(values)).encode()


def _c_literal(value: float, suffix: str) -> str:
    if isinstance(value, int):
        return "INT64_MIN" if value == -(2**63) else f"{value}u" if value >= 2**63 else str(value)
    return {"nan": "NAN", "inf": "INFINITY", "-inf": "-INFINITY"}.get(repr(value), f"{value!r}{suffix}")


# The comment in which our text files state their shape and type.


_ORDER = "last axis fastest"


def describe(array: Array, axes: str, word: WordType | None = None) -> str:
    return f"shape {array.shape}, axes {axes}, {_ORDER}, type {word or array.dtype.name}"


def starts_like_a_header(table: Array) -> bool:
    """Whether only a shape line or a word can tell its first row from pandas's column numbers."""
    if table.ndim != 2 or table.dtype.kind == "f" or len(table) < 2 or (width := table.shape[1]) < 3:
        return False
    counting = np.arange(width)
    return np.array_equal(table[0], counting) and not np.array_equal(table[1], counting + width)


class ShapeLine(NamedTuple):
    marker: str
    shape: Shape
    type: WordType | None
    is_ours: bool
    """Written by this program, and not by hand, so that the rest of the file has a known form."""

    @classmethod
    def of(cls, text: str) -> ShapeLine | None:
        # A spreadsheet that saves the file again may put its own quotes and separators into the line.
        found = re.search(r'(?m)^[ \t",;]*(#|//) ?shape \(((?:\d{1,18}[,;"\t ]*){1,20})\)(.*)', text[:1024])
        if not found:
            return None
        named = re.search(r"\b(?:d?type) (\w+)", found[3])
        shape = tuple(map(int, re.findall(r"\d+", found[2])))
        return cls(found[1], shape, WordType.named(named[1]) if named else None, _ORDER in found[3])

    def applied_to(self, tensor: Tensor) -> Tensor:
        array = shaped(tensor.array, self.shape, "its stated shape")
        if self.type is None:
            return replace(tensor, array=array)
        return replace(tensor, array=self.type.holding(array), stated_type=str(self.type))
