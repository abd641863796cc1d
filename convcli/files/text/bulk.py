"""Large texts, a piece at a time. NumPy reads a plain piece; only one that it refuses is taken cell by cell."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array
from convcli.engine.word_type import EXACT_FLOATS
from convcli.errors import ConvError
from convcli.files.text.cells import Row, joined, matrix, ragged, tidy
from convcli.geometry import Shape

FROM_CHARACTERS = 2**18
_PIECE_CHARACTERS = 2**16
_NOT_OUTLINE = bytes(set(range(256)) - set(b"[],"))


def pieces(text: str, ends: str, start: int = 0) -> Iterator[tuple[int, str]]:
    """Pieces with their first lines' numbers. Each ends with the first of the characters `ends` that it has."""
    line = text.count("\n", 0, start) + 1
    while start < len(text):
        stop = start + _PIECE_CHARACTERS
        if stop < len(text):
            found = (text.rfind(end, start, stop) + 1 for end in ends)
            stop = next(filter(None, found), len(text))
        piece = text[start:stop]
        yield line, piece
        start, line = stop, line + piece.count("\n")


def table(
    text: str,
    start: int,
    first: Row,
    separator: str,
    decimal_comma: bool,
    rows_in: Callable[[str, int], list[Row]],
) -> Array:
    """The lines from `start`, of which `first` is the first. A line may be longer than a piece."""
    parts, width, column = [], 0, 0
    for line, piece in _pieces_of_lines(text, start, separator):
        ends_line = piece.endswith("\n")
        piece = piece.replace(",", ".") if decimal_comma else piece
        piece = piece.replace(f"{separator}\n", "\n") if ends_line else piece.removesuffix(separator)
        labels = 0 if column else first.column
        block = _plain(piece, None if separator == " " else separator)
        if block is not None and (column or not ends_line or block.shape[1] == labels + width):
            block = block[:, labels:]
        else:
            rows = [row._replace(column=column).without_first(labels) for row in rows_in(piece, line)]
            rows = list(map(_without_margin, rows)) if ends_line else rows
            for row in rows if width and ends_line and not column else ():
                if len(row.cells) != width:
                    matrix([row])  # A bad cell is the better explanation.
                    raise ragged(row.place, len(row.cells), first.place, width)
            block = matrix(rows) if rows else np.empty((0, 0))
        if block.size:
            parts.append(block.flatten())
            column += labels + block.shape[1]
        if ends_line and column:
            count, column = column - first.column, 0
            if count != (width := width or count):
                raise ragged(f"line {line}", count, first.place, width)
    return tidy(joined(parts)).reshape(-1, width) if parts else matrix([])


def listed(text: str, first_line: int, rewritten: Callable[[str, int], str] | None = None) -> Array:
    """Values between commas, whatever the lines. `rewritten` puts a piece's numbers into a form that we know."""
    parts = []
    for line, piece in pieces(text, ","):
        line += first_line - 1
        piece = (rewritten(piece, line) if rewritten else piece).rstrip().removesuffix(",")
        if piece:
            block = _plain(piece.replace("\n", " "), ",")
            parts.append((_cell_by_cell(piece, line) if block is None else block).ravel())
    return joined(parts) if parts else np.empty(0, np.int64)


def nested_lists(text: str) -> Array | None:
    """Brackets and commas as in JSON. None for any other notation."""
    if not re.match(r"\s*\[", text) or re.search(r"[\w.]\s+[-\w]", text[:4096]) or any(sign in text for sign in ";({"):
        return None
    outline = "".join(piece.encode().translate(None, _NOT_OUTLINE).decode() for _, piece in pieces(text, ","))
    if outline.count("[") != outline.count("]"):
        raise ConvError("the brackets do not match", "Was the file cut short?")
    shape, expected = _first_shape(outline)
    is_matrix_in_lines = len(shape) == 1 and 1 < text.count("\n") < shape[0]
    if is_matrix_in_lines or not text[-99:].rstrip().endswith("]"):
        return None
    if outline != expected:
        if "][" in outline or re.search(r",\s*\]", text):
            return None
        raise ConvError("the lists in it differ in length", "Every row needs the same number of values.")
    values = listed(text, 1, lambda piece, _: piece.replace("[", " ").replace("]", " ").replace('"', " "))
    return tidy(values).reshape(shape) if values.size == np.prod(shape) else None


def _first_shape(outline: str) -> tuple[Shape, str]:
    """The shape that the first list of each depth implies, and the brackets and commas that go with that shape."""
    depth = len(outline) - len(outline.lstrip("["))
    limits.enforce(depth, limits.TEXT_NESTING, "levels of brackets")
    shape: Shape = ()
    item = ""
    for level in range(1, depth + 1):
        length = outline.find("]" * level) + level - (depth - level)
        count = max(1, (length - 1) // (len(item) + 1))
        shape, item = (count, *shape), f"[{f'{item},' * (count - 1)}{item}]"
    return shape, item


def _pieces_of_lines(text: str, start: int, separator: str) -> Iterator[tuple[int, str]]:
    """Each is whole lines, or a part of one line. The last one ends its line."""
    line, is_within_line = 0, False
    for line, piece in pieces(text, f"\n{separator}", start):
        if is_within_line and "\n" in piece:
            rest, _, piece = piece.partition("\n")
            yield line, f"{rest}\n"
            line += 1
        lines, end, unended = piece.rpartition("\n")
        if end:
            yield line, lines + end
        if is_within_line := bool(unended):
            line += piece.count("\n")
            yield line, unended
    if is_within_line:
        yield line, "\n"


def _without_margin(row: Row) -> Row:
    return row._replace(cells=row.cells[: row.filled or 1])


def _plain(piece: str, delimiter: str | None) -> Array | None:
    if not piece.strip():
        return None
    is_whole = not any(sign in piece for sign in ".eEnN")
    with suppress(ValueError, OverflowError):
        dtype = np.int64 if is_whole else np.float64
        block = np.loadtxt(piece.split("\n"), dtype, comments=None, delimiter=delimiter, ndmin=2)
        if is_whole or not (np.abs(block) >= EXACT_FLOATS).any():
            return block
        # Long integers would be rounded, and numbers past float64 would become infinite.
        if not re.search(r"(?<![.\d])\d{16,}(?![.\deE])|[eE]\+?(30[89]|3[1-9]\d|[4-9]\d\d|\d{4})", piece):
            return block
    return None


def _cell_by_cell(piece: str, line: int) -> Array:
    rows = []
    for cell in piece.split(","):
        rows.append(Row(line + cell.count("\n", 0, len(cell) - len(cell.lstrip())), [cell.strip()]))
        line += cell.count("\n")
    return matrix(rows)
