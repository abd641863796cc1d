"""Exact values as text and raw words: CSV, JSON, `$readmemh` words and C arrays."""

import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.formats import text
from convcli.formats.tensor import Tensor
from convcli.layers.numbers import RESULT_TYPES

_CHUNK = 2**16


def describe(array: Array, axes: str) -> str:
    return f"shape {array.shape}, axes {axes}, last axis fastest, type {array.dtype.name}"


def jsonable(values: Any) -> Any:
    """Nested lists for strict JSON, which has no NaN or infinity."""
    array = np.asarray(values)
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return array.tolist()
    named = array.astype(object)
    named[np.isnan(array)], named[array == np.inf], named[array == -np.inf] = "NaN", "Infinity", "-Infinity"
    return named.tolist()


def write_json(file: BinaryIO, array: Array, axes: str, name: str) -> None:
    def nested(part: Array) -> Iterator[str]:
        if part.size <= _CHUNK or part.ndim == 1:
            yield json.dumps(jsonable(part))
            return
        for index, item in enumerate(part):
            yield ",\n" if index else "["
            yield from nested(item)
        yield "]"

    file.writelines(piece.encode() for piece in nested(array))
    file.write(b"\n")


def write_csv(file: BinaryIO, array: Array, axes: str, name: str) -> None:
    if array.ndim > 2:
        file.write(f"# {describe(array, axes)}\n".encode())
    file.writelines(f"{','.join(map(repr, row.tolist()))}\n".encode() for row in array.reshape(-1, array.shape[-1]))


def write_raw(file: BinaryIO, array: Array, axes: str, name: str) -> None:
    file.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)


def write_hex(file: BinaryIO, array: Array, axes: str, name: str) -> None:
    file.write(f"// {describe(array, axes)}\n".encode())
    for chunk in _chunks(array, _CHUNK):
        file.write(chunk.astype(array.dtype.newbyteorder(">")).tobytes().hex("\n", array.itemsize).encode() + b"\n")


def write_c(file: BinaryIO, array: Array, axes: str, name: str) -> None:
    # The prefix keeps any file name from being a keyword or a library's name.
    name = "convcli_" + re.sub(r"\W", "_", name, flags=re.ASCII)
    floats = "double" if array.itemsize == 8 else "float"
    c_type = floats if array.dtype.kind == "f" else f"{array.dtype.name}_t"
    head = f"// {describe(array, axes)}\n#pragma once\n#include <math.h>\n#include <stdint.h>\n\n"
    file.write(f"{head}static const {c_type} {name}[{array.size}] = {{\n".encode())
    for chunk in _chunks(array, 8):
        file.write(f"    {', '.join(_c_literal(value, c_type) for value in chunk.tolist())},\n".encode())
    file.write(b"};\n")


def read_raw(file: BinaryIO, dtype: np.dtype | None) -> Tensor:
    assert dtype is not None
    data = file.read()
    if len(data) % dtype.itemsize:
        raise ConvError(
            f"{len(data)} bytes are not a whole number of {dtype} words", "Give their type with --check-type."
        )
    return Tensor(np.frombuffer(data, dtype.newbyteorder("<")), "bin")


def read_hex(file: BinaryIO, dtype: np.dtype | None) -> Tensor:
    content = text.decode(file)
    if stated := re.match(rf"// shape .* type ({'|'.join(RESULT_TYPES)})\b", content):
        dtype = np.dtype(stated[1])
    if dtype is None:
        raise ConvError("this dump does not state its type", "Start it with a line like '// shape (4, 4), type int16'.")
    digits = 2 * dtype.itemsize
    words: list[str] = []
    for number, line in enumerate(content.splitlines(), 1):
        for word in re.split(r"//|#", line)[0].replace(",", " ").replace("_", "").lower().split():
            if re.fullmatch(rf"@0*{len(words):x}", word):
                continue
            if not (found := re.fullmatch(rf"(?:0x)?0*([0-9a-f]{{1,{digits}}})", word)):
                remedy = (
                    "If the words are wider, give their type with --check-type; x, z and address jumps have no value."
                )
                raise ConvError(f"line {number}: '{word[:40]}' is not a hex word of type {dtype}", remedy)
            words.append(found[1].zfill(digits))
    array = np.frombuffer(bytes.fromhex("".join(words)), dtype.newbyteorder(">"))
    return Tensor(array.reshape(text.stated_shape(content, array.size) or array.size), "hex")


def _chunks(array: Array, size: int) -> Iterator[Array]:
    flat = array.ravel()
    return (flat[start : start + size] for start in range(0, flat.size, size))


def _c_literal(value: float, c_type: str) -> str:
    if isinstance(value, int):
        return "INT64_MIN" if value == -(2**63) else f"{value}u" if value >= 2**63 else str(value)
    if not np.isfinite(value):
        return {"nan": "NAN", "inf": "INFINITY", "-inf": "-INFINITY"}[str(value)]
    return f"{value!r}f" if c_type == "float" else repr(value)
