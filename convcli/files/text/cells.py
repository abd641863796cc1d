"""What all text readers share: decoding a file, splitting lines into cells, and converting cells to numbers.

Every step keeps each line at its number, so that an error can name the line.
"""

import json
import re
import unicodedata
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array
from convcli.engine.word_type import EXACT_FLOATS
from convcli.errors import ConvError

DIGITS_REMEDY = "For hex or binary digits, add :hex or :binary and a type after the file's name, like :hex:int8."
_BOOLEANS = {"true": 1, "false": 0}
MASKED = {"-", "--", "?", "na", "n/a", "#n/a", "#n/d", "#nv", "<na>", "null", "none", "masked"}
# Typographic and full-width signs become ASCII's, and invisible characters are removed.
_ASCII_EQUIVALENTS = str.maketrans(
    {
        **dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\u2014\ufe63\uff0d", "-"),
        **dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u202f\u3000", " "),
        **dict.fromkeys("\u200b\u200e\u200f\u2060\ufeff\x1a"),
        **dict(zip("，、；［］（）．＋⁄“”", ',,;[]().+/""', strict=True)),
    }
)
_BLOCK_COMMENT = r"/\*(?s:.*?)\*/"
_READ_BYTES = 2**20


class Row(NamedTuple):
    """The cells of one row of a matrix, still as text, and where they are in the file."""

    line: int
    cells: list[str]
    part: int = 0
    """Which row of its line this is, counted from 1. It is 0 if the line has only one row."""
    text: str = ""
    """The line as it was written. Only the table reader sets it."""
    column: int = 0
    """How many cells of the line come before `cells`."""

    @property
    def filled_length(self) -> int:
        """The number of cells, not counting empty ones at the end."""
        length = len(self.cells)
        while length and not self.cells[length - 1]:
            length -= 1
        return length

    @property
    def place(self) -> str:
        """The row's position, as error messages give it."""
        if not self.part:
            return f"line {self.line}"
        # A typed matrix has only one line, so its number would say nothing.
        return f"row {self.part}" if self.line == 1 else f"line {self.line}, row {self.part}"

    def without_first(self, count: int = 1) -> Row:
        """Return the row without its first `count` cells."""
        return self._replace(cells=self.cells[count:], column=self.column + count)


# From bytes to plain text.


def decode(file: BinaryIO) -> str:
    """Read a file as UTF-8, -16 or -32. Other encodings differ only outside ASCII, where there are no numbers."""
    data = bytearray()
    while chunk := file.read(_READ_BYTES):
        data += chunk
        if len(data) > limits.TEXT_BYTES:
            raise ConvError(f"a text file may hold at most {limits.in_bytes(limits.TEXT_BYTES)}", "Save it as .npy.")
    return data.decode(json.detect_encoding(data), errors="replace")


def normalise(text: str) -> str:
    """Return `text` with ASCII's signs and Unix's line ends."""
    text = text if text.isascii() else text.translate(_ASCII_EQUIVALENTS)
    return with_unix_line_ends(text)


def with_unix_line_ends(text: str) -> str:
    """Return `text` with Unix's line ends, and without the character with which DOS ends a file."""
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").replace("\x1a", "")


def without_comments(text: str, pattern: str, *signs: str) -> str:
    """Blank out /* */ comments and whatever matches `pattern`.

    Every match of `pattern` must end on a line that has one of the `signs`. The text after the last such line is not
    searched, because searching all the numbers of a large file would be slow.
    """
    last_sign = max(text.rfind(sign) for sign in ("*/", *signs))
    if last_sign < 0:
        return text
    newline = text.find("\n", last_sign)
    end = len(text) if newline < 0 else newline + 1
    head = re.sub(f"{_BLOCK_COMMENT}|{pattern}", lambda comment: " " + "\n" * comment[0].count("\n"), text[:end])
    return head + text[end:]


def line_number_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


# From text to cells.


def split_loosely(text: str) -> list[str]:
    """Split `text` into cells at commas or spaces. A fraction such as `1 / 9` stays one cell."""
    text = " ".join(text.split()).removesuffix(",").replace(" /", "/").replace("/ ", "/")
    return text.replace(" ,", ",").replace(", ", ",").strip().replace(" ", ",").split(",")


def split_rows(text: str, first_line: int) -> list[Row]:
    """Split `text` into rows, which end at `;` or at the end of a line."""
    rows = []
    for line_number, line in enumerate(text.split("\n"), first_line):
        parts = [part for part in line.split(";") if part.strip()]
        for index, part in enumerate(parts, 1):
            rows.append(Row(line_number, split_loosely(part), part=index if len(parts) > 1 else 0))
    return rows


# From cells to numbers.


def parse_number(cell: str) -> int | float | None:
    """Return the value of a cell such as `3`, `0x1f`, `2.5f`, `1/9`, `½` or `true`, or None if it is not a number."""
    word = cell.strip("\"' ").lower()
    if word in _BOOLEANS:
        return _BOOLEANS[word]
    with suppress(ValueError, ZeroDivisionError, OverflowError):
        if integer := re.fullmatch(r"([-+]?(?:(0x)[\da-f]+|\d+))(?:u?ll?|u)?", word):
            return int(integer[1], 16 if integer[2] else 10)
        if "_" in word or len(word) > 1000:
            return None
        if fraction := re.fullmatch(r"([-+]?)([¼-¾⅐-⅞])", word):
            magnitude = unicodedata.numeric(fraction[2])
            return -magnitude if fraction[1] == "-" else magnitude
        numerator, slash, denominator = word.partition("/")
        return _parse_float(numerator) / _parse_float(denominator) if slash else _parse_float(word)
    return None


def is_label(cell: str) -> bool:
    """Return whether a cell holds words, rather than a number or a spreadsheet's sign for a missing number."""
    word = cell.strip().lower()
    has_letter = re.search(r"[^\W\d_]|\ufffd", word)
    is_spreadsheet_error = re.fullmatch(r"#[a-z/0]+[!?]", word)  # such as #DIV/0!
    return bool(has_letter) and word not in MASKED and not is_spreadsheet_error and parse_number(word) is None


def to_matrix(rows: list[Row]) -> Array:
    """Convert rows of cells to a 2-D array. It has an integer type if every value is an integer, or else float64."""
    if not any(row.cells for row in rows):
        raise ConvError("no numbers were found", "Write a matrix like '1,2;3,4'.")
    width = len(rows[0].cells)
    for row in rows:
        if len(row.cells) != width:
            for suspect in (rows[0], row):
                _parse_row(suspect)  # A bad cell is the better explanation.
            raise ragged_rows_error(row.place, len(row.cells), rows[0].place, width)
    array = _convert_with_numpy([row.cells for row in rows])
    if array is None:
        array = _exact_array([value for row in rows for value in _parse_row(row)]).reshape(-1, width)
    return as_integers_if_exact(array)


def ragged_rows_error(place: str, count: int, first_place: str, width: int) -> ConvError:
    """Return the error for a row of `count` values in a matrix whose first row has `width`."""
    return ConvError(
        f"{place} has {count} values, but {first_place} has {width}", "Every row needs the same number of values."
    )


def as_integers_if_exact(array: Array) -> Array:
    """Convert floats to int64 if all of them are integers.

    They stay floats if converting would lose the sign of a zero, or would claim digits that were rounded off.
    """
    if array.dtype.kind != "f" or not -EXACT_FLOATS < array.min() <= array.max() < EXACT_FLOATS:
        return array
    integers = array.astype(np.int64)
    return integers if (integers == array).all() and not np.signbit(array[integers == 0]).any() else array


def concatenate_exactly(parts: list[Array]) -> Array:
    """Concatenate flat arrays in a type that changes none of their values."""
    if len({part.dtype for part in parts}) <= 1:
        return np.concatenate(parts)
    parts = [as_integers_if_exact(part) for part in parts]
    integer_parts = [part for part in parts if part.dtype.kind != "f"]
    extremes = [extreme.item() for part in parts for extreme in (part.min(), part.max())]
    dtype = _dtype_for(extremes) if len(integer_parts) == len(parts) else np.float64
    if dtype is np.float64:
        for part in integer_parts:
            _require_exact_floats(part[(part > EXACT_FLOATS) | (part < -EXACT_FLOATS)].tolist())
    return np.concatenate(parts, dtype=dtype, casting="unsafe")


def _parse_float(word: str) -> float:
    """Parse a float. C's 1.5f and Fortran's 1.5d0 need a point or a signed exponent, because 2f and 1d0 are hex."""
    if re.search(r"\.|\d[de][-+]", word):
        word = word.removesuffix("f").replace("d", "e")
    return float(word)


def _convert_with_numpy(cells: list[list[str]]) -> Array | None:
    """Convert all cells at once, which is fast. Return None unless they are all plain numbers."""
    if any("_" in "".join(row) for row in cells):
        return None
    with suppress(OverflowError, ValueError):
        try:
            return np.array(cells, np.int64)
        except ValueError:
            array = np.array(cells, np.float64)
            return array if (np.abs(array) < EXACT_FLOATS).all() else None
    return None


def _parse_row(row: Row) -> list[int | float]:
    """Convert a row cell by cell, and raise an error that names the first bad cell."""
    values = []
    for column, cell in enumerate(row.cells, row.column + 1):
        value = parse_number(cell)
        if value is None:
            is_only_cell = row.column == 0 and len(row.cells) == 1
            place = row.place if is_only_cell else f"{row.place}, value {column}"
            raise _bad_cell_error(place, cell.strip("\"' "))
        overflowed = abs(value) == np.inf and "inf" not in cell.lower()
        if overflowed or (type(value) is int and not -(2**63) <= value < 2**64):
            kind = "a float64" if overflowed else "64 bits"
            raise ConvError(f"{row.place}, value {column}: {cell[:40]} is too large for {kind}")
        values.append(value)
    return values


def _bad_cell_error(place: str, cell: str) -> ConvError:
    if not cell:
        return ConvError(f"{place}: the cell is empty", "Write nan for a missing sample, or 0 if the value is zero.")
    if re.search(r"\.\.\.|[…⋯⋮]", cell):
        return ConvError(
            f"{place}: '...' means that some values were not printed", "Save the whole array with numpy.save."
        )
    if cell.lower() in MASKED:
        remedy = "Write nan for a missing sample, or 0 for a weight that should not count."
        return ConvError(f"{place}: '{cell}' is a masked cell", remedy)
    is_hex = re.fullmatch(r"(?i)@?[\da-f]+", cell)
    remedy = DIGITS_REMEDY if is_hex else "Write numbers like 3, -0.25, 1e-3 or 1/9."
    return ConvError(f"{place}: '{cell[:40]}' is not a number", remedy)


def _exact_array(values: list[int | float]) -> Array:
    """Return `values` as an array, or raise an error if no type holds all of them exactly."""
    dtype = _dtype_for(values)
    if dtype is np.float64:
        _require_exact_floats(values)
    return np.array(values, dtype)


def _dtype_for(values: list[int | float]) -> type[np.generic]:
    """Choose int64, uint64 or float64 for `values`.

    Any float makes the type float64, which `as_integers_if_exact` may convert later. The exception is a float such as
    2.0 beside an integer that is too large for a float: then it counts as an integer.
    """
    floats = [value for value in values if type(value) is float]
    if floats and (max(map(abs, values)) < EXACT_FLOATS or not all(map(_is_small_integer, floats))):
        return np.float64
    if max(values) < 2**63:
        return np.int64
    return np.uint64 if min(values) >= 0 else np.float64


def _is_small_integer(value: float) -> bool:
    return value.is_integer() and abs(value) < EXACT_FLOATS


def _require_exact_floats(values: list[int | float]) -> None:
    """Refuse any integer that float64 would round."""
    for value in values:
        if type(value) is int and float(value) != value:
            remedy = f"Write it as {value}.0 to read all values as floats, which may round them."
            raise ConvError(f"no type can hold both {value} and the other values exactly", remedy)
