"""From rows of words to a matrix of numbers."""

import re
import unicodedata
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array
from convcli.errors import ConvError

_WORDS = {"true": 1, "false": 0, "int64_min": -(2**63)}
_MASKED = {"-", "--", "?", "na", "n/a", "#n/a", "<na>", "null", "none", "masked"}


class Row(NamedTuple):
    line: int
    cells: list[str]
    part: int = 0
    """Which of its line's rows this is, where a line has several."""
    text: str = ""

    @property
    def place(self) -> str:
        return f"line {self.line}, row {self.part}" if self.part else f"line {self.line}"


def split_loosely(text: str) -> list[str]:
    """Cells between commas or spaces."""
    text = " ".join(text.split()).removesuffix(",").replace(" /", "/").replace("/ ", "/")
    return text.replace(" ,", ",").replace(", ", ",").strip().replace(" ", ",").split(",")


def rows_of(text: str, first_line: int) -> list[Row]:
    """Rows that end at `;` or at the end of a line."""
    rows = []
    for line_number, line in enumerate(text.split("\n"), first_line):
        parts = [part for part in line.split(";") if part.strip()]
        rows += [Row(line_number, split_loosely(part), index * (len(parts) > 1)) for index, part in enumerate(parts, 1)]
    return rows


def number(cell: str) -> int | float | None:
    word = cell.strip("\"' ").lower()
    if word in _WORDS:
        return _WORDS[word]
    with suppress(ValueError, ZeroDivisionError, OverflowError):
        if whole := re.fullmatch(r"([-+]?(?:(0x)[\da-f]+|\d+))(?:u?ll?|u)?", word):
            return int(whole[1], 16 if whole[2] else 10)
        if "_" in word or len(word) > 1000:
            return None
        if fraction := re.fullmatch(r"([-+]?)([¼-¾⅐-⅞])", word):
            return unicodedata.numeric(fraction[2]) * (-1 if fraction[1] == "-" else 1)
        above, slash, below = word.partition("/")
        return float(above) / float(below) if slash else float(re.sub(r"(?<=[\d.])f$", "", word).replace("d", "e"))
    return None


def is_label(cell: str) -> bool:
    """Words, as opposed to a number or a spreadsheet's way to say that one is missing."""
    word = cell.strip().lower()
    failed = re.fullmatch(r"#[a-z/0]+[!?]", word)
    return bool(re.search(r"[^\W\d_]|\ufffd", word)) and word not in _MASKED and not failed and number(word) is None


def matrix(rows: list[Row]) -> Array:
    """int64 if every value is whole, and else float64."""
    if not any(row.cells for row in rows):
        raise ConvError("there are no numbers in it", "Write a matrix like '1,2;3,4'.")
    width = len(rows[0].cells)
    for row in rows:
        if len(row.cells) != width:
            for suspect in (rows[0], row):
                _values(suspect)  # A bad cell is the better explanation.
            message = f"{row.place} has {len(row.cells)} values, but {rows[0].place} has {width}"
            raise ConvError(message, "Every row needs the same number of values.")
    array = _quickly([row.cells for row in rows])
    return tidy(np.array([_values(row) for row in rows]) if array is None else array)


def tidy(array: Array) -> Array:
    if array.dtype.kind == "f" and (np.abs(array) <= 2**53).all() and (array == np.rint(array)).all():
        return array.astype(np.int64)
    return array


def _quickly(cells: list[list[str]]) -> Array | None:
    """Plain numbers, which NumPy converts at once."""
    if any("_" in "".join(row) for row in cells):
        return None
    with suppress(OverflowError, ValueError):
        try:
            return np.array(cells, np.int64)
        except ValueError:
            array = np.array(cells, np.float64)
            return array if (np.abs(array) <= 2**53).all() else None
    return None


def _values(row: Row) -> list[int | float]:
    values = []
    for column, cell in enumerate(row.cells, 1):
        value = number(cell)
        if value is None:
            raise _bad_cell(f"{row.place}, value {column}", cell.strip("\"' "))
        overflowed = abs(value) == np.inf and "inf" not in cell.lower()
        if overflowed or (type(value) is int and not -(2**63) <= value < 2**63):
            kind = "a float64" if overflowed else "an int64"
            raise ConvError(f"{row.place}, value {column}: {cell[:40]} is too large for {kind}")
        values.append(value)
    return values


def _bad_cell(place: str, cell: str) -> ConvError:
    if not cell:
        return ConvError(f"{place}: the cell is empty", "Write 0 if that is meant.")
    if re.search(r"\.\.\.|[…⋯⋮]", cell):
        return ConvError(f"{place}: '...' stands for values that the printout left out", "Save it with numpy.save.")
    if cell.lower() in _MASKED:
        return ConvError(f"{place}: '{cell}' is a masked cell", "Write 0 for a cell that should not count.")
    return ConvError(f"{place}: '{cell[:40]}' is not a number", "Write numbers like 3, -0.25, 1e-3 or 1/9.")
