"""Matrices as text: tables, brackets, and the kernel notations of ImageMagick and vips."""

import json
import re
from itertools import islice
from math import prod
from typing import BinaryIO

import numpy as np

from convcli import limits
from convcli.errors import ConvError
from convcli.formats.tensor import Tensor
from convcli.formats.text import brackets, table
from convcli.formats.text.cells import Row, matrix, split_loosely

_PLAIN = str.maketrans(
    {
        **dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\u2014\ufe63\uff0d", "-"),
        **dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u202f\u3000", " "),
        **dict.fromkeys("\u200b\u200e\u200f\u2060\ufeff\x1a"),
        **dict(zip("，、；［］（）．＋⁄“”", ',,;[]().+/""', strict=True)),
    }
)
_REMARKS = (
    r"(?m)/\*(?s:.*?)(?:\*/|\Z)"
    r"|(?<!\S)(?:#(?![A-Z/0]+[!?]|N/A|##+[,;\t])|//|%|```).*"  # A spreadsheet's #N/A or #DIV/0! is a cell.
    r"|^\[\d+ rows x \d+ columns\]$"
)
_BULK_FROM_CHARACTERS = 2**20
_MAGICK = re.compile(r"^[ \t]*(\d{1,9})(?:x(\d{1,9}))?([-+@<>][-+@<>\d]*)?[ \t]*:(?=\s*(?:[-+.\d]|nan)[^:]*\Z)", re.M)


def decode(file: BinaryIO) -> str:
    """UTF-8, -16 or -32. Other encodings differ only outside ASCII, where there are no numbers."""
    data = b"".join(islice(iter(lambda: file.read(2**20), b""), limits.TEXT_BYTES // 2**20 + 1))
    if len(data) > limits.TEXT_BYTES:
        raise ConvError(f"a text file may hold at most {limits.in_bytes(limits.TEXT_BYTES)}", "Save it as .npy.")
    return data.decode(json.detect_encoding(data), errors="replace")


def read(file: BinaryIO, suffix: str) -> Tensor:
    text = decode(file).rstrip("\0")
    if re.search(r"[\0-\x08]", text[:4096]):
        raise ConvError(
            "this is not a picture, a tensor file or a text matrix",
            "Give PNG, JPEG, TIFF, WebP, BMP, GIF, PNM, AVIF, .npy, .npz, .safetensors or text.",
        )
    return parse(text, suffix=suffix)


def stated_shape(text: str, size: int) -> tuple[int, ...] | None:
    """The shape in a first-line comment, such as our own files have, if it has `size` values."""
    found = re.match(r"(?:#|//) shape \(([\d, ]{1,80})\)", text)
    shape = tuple(map(int, re.findall(r"\d+", found[1]))) if found else ()
    return shape if shape and prod(shape) == size else None


def parse(original: str, typed: bool = False, suffix: str = "") -> Tensor:
    text = re.sub(r"\r\r?\n?", "\n", original if original.isascii() else original.translate(_PLAIN))
    if re.match(r'\s*\{\s*"', text):
        text = _from_json_object(text)
    if any(sign in text for sign in ("#", "%", "`", "//", "/*", " rows x ")):
        text = re.sub(_REMARKS, lambda remark: "\n" * remark[0].count("\n"), text)
    if header := _MAGICK.search(text[:4096]):
        return Tensor(_magick(text, header), "text")
    if brackets.is_bracketed(text):
        array = brackets.parse(text)
    elif len(text) > _BULK_FROM_CHARACTERS and not typed and (bulk := table.parse_in_bulk(text, suffix)) is not None:
        array = bulk
    else:
        lines = table.lines_of(text)
        if not typed and (vips := _vips(lines, suffix)):
            return vips
        array = table.parse(lines, typed, suffix)
    return Tensor(np.atleast_2d(array.reshape(stated_shape(original, array.size) or array.shape)), "text")


def _from_json_object(text: str) -> str:
    try:
        entries = json.loads(text)
        if ignored := {"divisor", "scale", "factor", "offset", "bias"}.intersection(entries):
            raise ConvError(f"this JSON object's '{ignored.pop()}' would be ignored", "Work it into the numbers.")
        lists = {key: value for key, value in entries.items() if isinstance(value, list)}
        if "output" not in lists and len(lists) != 1:
            raise ConvError(f"this JSON object holds {len(lists)} lists", 'Keep one, or name the matrix "output".')
        return json.dumps(lists.get("output", next(iter(lists.values()))))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ConvError(f"this is not valid JSON: {error}") from None


def _magick(text: str, header: re.Match[str]) -> np.ndarray:
    wide, high, first = int(header[1]), int(header[2] or header[1]), text.count("\n", 0, header.start()) + 1
    if header[3] and header[3] != f"+{(wide - 1) // 2}+{(high - 1) // 2}":
        remedy = "Leave it out; --pad TOP,BOTTOM,LEFT,RIGHT places the window."
        raise ConvError(f"line {first}: ImageMagick's origin or rotation '{header[3]}' is not supported", remedy)
    body = text[header.end() :].rstrip("; \t\n")
    if ";" in body:
        raise ConvError(f"line {first}: ';' starts another ImageMagick kernel", "Give one kernel at a time.")
    rows = [Row(number, split_loosely(line)) for number, line in enumerate(body.split("\n"), first) if line.strip()]
    for row in rows:
        if "nan" in map(str.lower, row.cells):
            raise ConvError(f"line {row.line} has a masked cell (nan)", "Write 0 for a cell that should not count.")
    values = np.concatenate([matrix([row])[0] for row in rows])
    if values.size != wide * high:
        raise ConvError(f"line {first}: {wide}x{high} needs {wide * high} values, and there are {values.size}")
    return values.reshape(high, wide)


def _vips(lines: list[tuple[int, str]], suffix: str) -> Tensor | None:
    """A first line `width height [scale [offset]]`. Only the ending tells it from a row of the same length."""
    if len(lines) < 2 or not re.fullmatch(r"\s*\d{1,9}[\s,]+\d{1,9}([\s,]+[-+.\deE]+){0,2}\s*", lines[0][1]):
        return None
    head, last = (split_loosely(line) for _, line in (lines[0], lines[-1]))
    if (int(head[0]), int(head[1])) != (len(last), len(lines) - 1):
        return None
    if suffix not in (".mat", ".con") and (len(head) == len(last) or "," in lines[0][1]):
        return None
    numbers = matrix([Row(lines[0][0], head)])[0]
    scale, offset = numbers[2] if len(head) > 2 else 1, numbers[3] if len(head) > 3 else 0
    if not scale:
        raise ConvError(f"line {lines[0][0]}: a vips matrix cannot have a scale of 0")
    array = matrix([Row(number, split_loosely(line)) for number, line in lines[1:]])
    return Tensor(array if scale == 1 else array / scale, "text", bias=np.array([offset]) if offset else None)
