"""Kernels as ImageMagick and vips write them."""

import re

import numpy as np

from convcli.errors import ConvError, setting
from convcli.formats.tensor import Tensor
from convcli.formats.text.cells import Row, matrix, rows_of, split_loosely
from convcli.formats.text.labels import skipped
from convcli.formats.text.table import lines_of

_MAGICK = re.compile(r"^[ \t]*(\d{1,9})(?:x(\d{1,9}))?([-+@<>][-+@<>\d]*)?[ \t]*:(?=\s*(?:[-+.\d]|nan)[^:]*\Z)", re.M)


def magick(text: str) -> Tensor | None:
    if not (header := _MAGICK.search(text[:4096])):
        return None
    wide, high, first = int(header[1]), int(header[2] or header[1]), text.count("\n", 0, header.start()) + 1
    if header[3] and header[3] != f"+{(wide - 1) // 2}+{(high - 1) // 2}":
        remedy = f"Leave it out; {setting('pad')} with TOP,BOTTOM,LEFT,RIGHT places the window."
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
    titles = rows_of(text[: header.start()], 1)
    return Tensor(values.reshape(high, wide), "text", notes=skipped(titles, "a title"))


def vips(text: str, suffix: str) -> Tensor | None:
    """A first line `width height [scale [offset]]`. Only the ending tells it from a row of the same length."""
    first = re.match(r"\s*(\d{1,9}[ \t,]+\d{1,9}(?:[ \t,]+[-+.\deE]+){0,2})[ \t]*\n\s*(.{0,999})", text)
    if not first:
        return None
    if suffix not in (".mat", ".con") and ("," in first[1] or len(first[1].split()) == len(split_loosely(first[2]))):
        return None
    lines = lines_of(text)
    head, last = (split_loosely(line) for _, line in (lines[0], lines[-1]))
    if (int(head[0]), int(head[1])) != (len(last), len(lines) - 1):
        return None
    numbers = matrix([Row(lines[0][0], head)])[0]
    scale, offset = numbers[2] if len(head) > 2 else 1, numbers[3] if len(head) > 3 else 0
    if not scale:
        raise ConvError(f"line {lines[0][0]}: a vips matrix cannot have a scale of 0")
    array = matrix([Row(number, split_loosely(line)) for number, line in lines[1:]])
    return Tensor(array if scale == 1 else array / scale, "text", bias=np.array([offset]) if offset else None)
