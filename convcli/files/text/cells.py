"""From rows of words to a matrix of numbers."""

import json
import re
import unicodedata
from contextlib import suppress
from itertools import islice
from typing import BinaryIO, NamedTuple

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array
from convcli.engine.word_type import EXACT_FLOATS
from convcli.errors import ConvError

DIGITS_REMEDY = "For hex or binary digits, add :hex or :binary and a type after the name, like :hex:int8."
_WORDS = {"true": 1, "false": 0}
_MASKED = {"-", "--", "?", "na", "n/a", "#n/a", "<na>", "null", "none", "masked"}


class Row(NamedTuple):
    line: int
    cells: list[str]
    part: int = 0
    """Which of its line's rows this is, where a line has several."""
    text: str = ""
    column: int = 0
    """How many of its line's cells come before these."""

    @property
    def filled(self) -> int:
        """Its length without empty cells at its end."""
        return next((index for index in range(len(self.cells), 0, -1) if self.cells[index - 1]), 0)

    def without_first(self, count: int = 1) -> Row:
        return self._replace(cells=self.cells[count:], column=self.column + count)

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
        return _real(above) / _real(below) if slash else _real(word)
    return None


def _real(word: str) -> float:
    """C's 1.5f and Fortran's 1.5d0 count only with a point or a signed exponent: 2f and 1d0 are hex."""
    if re.search(r"\.|\d[de][-+]", word):
        word = word.removesuffix("f").replace("d", "e")
    return float(word)


def is_label(cell: str) -> bool:
    """Words, as opposed to a number or a spreadsheet's way to say that one is missing."""
    word = cell.strip().lower()
    failed = re.fullmatch(r"#[a-z/0]+[!?]", word)
    return bool(re.search(r"[^\W\d_]|\ufffd", word)) and word not in _MASKED and not failed and number(word) is None


def matrix(rows: list[Row]) -> Array:
    """Integers if every value is whole, and else float64."""
    if not any(row.cells for row in rows):
        raise ConvError("there are no numbers in it", "Write a matrix like '1,2;3,4'.")
    width = len(rows[0].cells)
    for row in rows:
        if len(row.cells) != width:
            for suspect in (rows[0], row):
                _values(suspect)  # A bad cell is the better explanation.
            raise ragged(row.place, len(row.cells), rows[0].place, width)
    array = _quickly([row.cells for row in rows])
    if array is None:
        array = _exactly([value for row in rows for value in _values(row)]).reshape(-1, width)
    return tidy(array)


def ragged(place: str, count: int, first_place: str, width: int) -> ConvError:
    return ConvError(
        f"{place} has {count} values, but {first_place} has {width}", "Every row needs the same number of values."
    )


def tidy(array: Array) -> Array:
    """Whole floats as integers, unless that would lose the sign of a zero or claim digits that were rounded off."""
    if array.dtype.kind != "f" or not -EXACT_FLOATS < array.min() <= array.max() < EXACT_FLOATS:
        return array
    whole = array.astype(np.int64)
    return whole if (whole == array).all() and not np.signbit(array[whole == 0]).any() else array


def joined(parts: list[Array]) -> Array:
    """Flat arrays end to end, in a type that changes none of their values."""
    if len({part.dtype for part in parts}) > 1:
        parts = [tidy(part) for part in parts]
        integers = [part for part in parts if part.dtype.kind != "f"]
        ends = [end.item() for part in parts for end in (part.min(), part.max())]
        dtype = _type_for(ends) if len(integers) == len(parts) else np.float64
        for part in integers if dtype is np.float64 else ():
            _require_exact_floats(part[(part > EXACT_FLOATS) | (part < -EXACT_FLOATS)].tolist())
        return np.concatenate(parts, dtype=dtype, casting="unsafe")
    return np.concatenate(parts)


def _exactly(values: list[int | float]) -> Array:
    dtype = _type_for(values)
    if dtype is np.float64:
        _require_exact_floats(values)
    return np.array(values, dtype)


def _type_for(values: list[int | float]) -> type[np.generic]:
    """Only integers too large for a float decide that floats beside them are integers; `tidy` does the rest."""
    floats = [value for value in values if type(value) is float]
    if floats and (max(map(abs, values)) < EXACT_FLOATS or not all(map(_is_small_whole, floats))):
        return np.float64
    return np.int64 if max(values) < 2**63 else np.uint64 if min(values) >= 0 else np.float64


def _is_small_whole(value: float) -> bool:
    return value.is_integer() and abs(value) < EXACT_FLOATS


def _require_exact_floats(values: list[int | float]) -> None:
    for value in values:
        if type(value) is int and float(value) != value:
            remedy = f"Write it as {value}.0 to accept rounding."
            raise ConvError(f"no type holds both {value} and the values beside it exactly", remedy)


def _quickly(cells: list[list[str]]) -> Array | None:
    """Plain numbers, which NumPy converts at once."""
    if any("_" in "".join(row) for row in cells):
        return None
    with suppress(OverflowError, ValueError):
        try:
            return np.array(cells, np.int64)
        except ValueError:
            array = np.array(cells, np.float64)
            return array if (np.abs(array) < EXACT_FLOATS).all() else None
    return None


def _values(row: Row) -> list[int | float]:
    values = []
    for column, cell in enumerate(row.cells, row.column + 1):
        value = number(cell)
        if value is None:
            raise _bad_cell(
                f"{row.place}, value {column}" if row.column or row.cells[1:] else row.place, cell.strip("\"' ")
            )
        overflowed = abs(value) == np.inf and "inf" not in cell.lower()
        if overflowed or (type(value) is int and not -(2**63) <= value < 2**64):
            kind = "a float64" if overflowed else "64 bits"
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
    is_hex = re.fullmatch(r"(?i)@?[\da-f]+", cell)
    remedy = DIGITS_REMEDY if is_hex else "Write numbers like 3, -0.25, 1e-3 or 1/9."
    return ConvError(f"{place}: '{cell[:40]}' is not a number", remedy)


# From a file's bytes to plain text without comments. Every line keeps its number.


_PLAIN = str.maketrans(
    {
        **dict.fromkeys("\u2212\u2010\u2011\u2012\u2013\u2014\ufe63\uff0d", "-"),
        **dict.fromkeys("\u00a0\u2002\u2003\u2007\u2009\u202f\u3000", " "),
        **dict.fromkeys("\u200b\u200e\u200f\u2060\ufeff\x1a"),
        **dict(zip("，、；［］（）．＋⁄“”", ',,;[]().+/""', strict=True)),
    }
)
_BLOCK_COMMENT = r"/\*(?s:.*?)\*/"


def decode(file: BinaryIO) -> str:
    """UTF-8, -16 or -32. Other encodings differ only outside ASCII, where there are no numbers."""
    data = b"".join(islice(iter(lambda: file.read(2**20), b""), limits.TEXT_BYTES // 2**20 + 1))
    if len(data) > limits.TEXT_BYTES:
        raise ConvError(f"a text file may hold at most {limits.in_bytes(limits.TEXT_BYTES)}", "Save it as .npy.")
    return data.decode(json.detect_encoding(data), errors="replace")


def plain(text: str) -> str:
    """With ASCII's signs and Unix's line ends."""
    text = text if text.isascii() else text.translate(_PLAIN)
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").replace("\x1a", "")


def without_comments(text: str, pattern: str, *signs: str) -> str:
    """Without /* */ and whatever matches `pattern`, each match of which ends on a line that has one of the `signs`."""
    last = max(text.rfind(sign) for sign in ("*/", *signs))
    if last < 0:
        return text
    end = text.find("\n", last) + 1 or len(text)  # Searching all the numbers of a large file would be slow.
    return (
        re.sub(f"{_BLOCK_COMMENT}|{pattern}", lambda found: " " + "\n" * found[0].count("\n"), text[:end]) + text[end:]
    )


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
