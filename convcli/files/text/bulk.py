"""Fast readers for large texts, which work on one piece at a time.

NumPy converts a piece of plain numbers at once. Only a piece that NumPy refuses is converted cell by cell.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array
from convcli.engine.word_type import EXACT_FLOATS
from convcli.errors import ConvError
from convcli.files.text.cells import (
    Row,
    as_integers_if_exact,
    concatenate_exactly,
    line_number_at,
    ragged_rows_error,
    to_matrix,
)
from convcli.geometry import Shape

MIN_CHARACTERS = 2**18
"""Only texts that are longer than this are worth reading in pieces."""
_PIECE_CHARACTERS = 2**16
_NOT_OUTLINE = bytes(set(range(256)) - set(b"[],"))


def split_into_pieces(text: str, delimiters: str, start: int = 0) -> Iterator[tuple[int, str]]:
    """Yield pieces of `text`, each with the number of its first line.

    A piece ends just after one of the characters in `delimiters`. Earlier characters are preferred to later ones.
    """
    line = line_number_at(text, start)
    while start < len(text):
        stop = _end_of_piece(text, start, delimiters)
        piece = text[start:stop]
        yield line, piece
        start = stop
        line += piece.count("\n")


def parse_table(
    text: str,
    start: int,
    first_row: Row,
    separator: str,
    decimal_comma: bool,
    split_piece: Callable[[str, int], list[Row]],
) -> Array:
    """Parse the lines from offset `start`, where `first_row` is. A line may be longer than a piece.

    `split_piece` takes a piece and the number of its first line. It splits the pieces that NumPy refuses into rows.
    """
    blocks = []
    width = 0  # This is 0 until the first line has ended.
    column = 0  # This counts the cells of the current line that were in earlier pieces.
    for line, piece in _pieces_of_lines(text, start, separator):
        ends_line = piece.endswith("\n")
        if decimal_comma:
            piece = piece.replace(",", ".")
        piece = piece.replace(f"{separator}\n", "\n") if ends_line else piece.removesuffix(separator)
        has_whole_lines = ends_line and column == 0
        label_count = first_row.column if column == 0 else 0
        block = parse_with_numpy(piece, None if separator == " " else separator)
        if block is not None and (not has_whole_lines or block.shape[1] == label_count + width):
            block = block[:, label_count:]
        else:
            rows = [row._replace(column=column).without_first(label_count) for row in split_piece(piece, line)]
            if ends_line:
                rows = [_without_empty_end(row) for row in rows]
            if width and has_whole_lines:
                _require_width(rows, width, first_row)
            block = to_matrix(rows) if rows else np.empty((0, 0))
        if block.size:
            blocks.append(block.flatten())
            column += label_count + block.shape[1]
        if ends_line and column:
            count = column - first_row.column
            column = 0
            width = width or count
            if count != width:
                raise ragged_rows_error(f"line {line}", count, first_row.place, width)
    if not blocks:
        return to_matrix([])  # This raises the error about a text without numbers.
    return as_integers_if_exact(concatenate_exactly(blocks)).reshape(-1, width)


def parse_list(text: str, first_line: int, rewrite: Callable[[str, int], str] | None = None) -> Array:
    """Parse values between commas into a flat array. Line breaks mean nothing.

    `rewrite` takes a piece and the number of its first line, and returns the piece with plain numbers only.
    """
    blocks = []
    for line, piece in split_into_pieces(text, ","):
        line += first_line - 1
        if rewrite:
            piece = rewrite(piece, line)
        piece = piece.rstrip().removesuffix(",")
        if not piece:
            continue
        block = parse_with_numpy(piece.replace("\n", " "), ",")
        if block is None:
            block = _parse_cell_by_cell(piece, line)
        blocks.append(block.ravel())
    return concatenate_exactly(blocks) if blocks else np.empty(0, np.int64)


def parse_nested_lists(text: str) -> Array | None:
    """Parse brackets and commas as JSON has them. Return None for any other notation.

    The shape is found from the text's "outline": its brackets and commas without anything else, such as `[[,],[,]]`.
    """
    if not re.match(r"\s*\[", text) or re.search(r"[\w.]\s+[-\w]", text[:4096]) or any(sign in text for sign in ";({"):
        return None
    outline = "".join(
        piece.encode().translate(None, _NOT_OUTLINE).decode() for _, piece in split_into_pieces(text, ",")
    )
    if outline.count("[") != outline.count("]"):
        raise ConvError("the brackets do not match", "Check that the file is complete.")
    shape, expected_outline = _implied_shape(outline)
    is_matrix_in_lines = len(shape) == 1 and 1 < text.count("\n") < shape[0]
    if is_matrix_in_lines or not text[-99:].rstrip().endswith("]"):
        return None
    if outline != expected_outline:
        if "][" in outline or re.search(r",\s*\]", text):
            return None
        raise ConvError("the rows have different lengths", "Every row needs the same number of values.")
    values = parse_list(text, 1, lambda piece, _: piece.replace("[", " ").replace("]", " ").replace('"', " "))
    return as_integers_if_exact(values).reshape(shape) if values.size == np.prod(shape) else None


def _implied_shape(outline: str) -> tuple[Shape, str]:
    """Return the shape that the first list at each depth implies, and the outline of an array of that shape."""
    depth = len(outline) - len(outline.lstrip("["))
    limits.enforce(depth, limits.TEXT_NESTING, "levels of brackets")
    shape: Shape = ()
    item_outline = ""
    for level in range(1, depth + 1):  # Level 1 is the innermost list.
        list_start = depth - level
        list_end = outline.find("]" * level) + level
        count = max(1, (list_end - list_start - 1) // (len(item_outline) + 1))
        shape = (count, *shape)
        item_outline = "[" + f"{item_outline}," * (count - 1) + item_outline + "]"
    return shape, item_outline


def _end_of_piece(text: str, start: int, delimiters: str) -> int:
    """Return where the piece at `start` ends. Without a delimiter in reach, it takes the rest of the text."""
    limit = start + _PIECE_CHARACTERS
    if limit < len(text):
        for delimiter in delimiters:
            position = text.rfind(delimiter, start, limit)
            if position >= 0:
                return position + 1
    return len(text)


def _pieces_of_lines(text: str, start: int, separator: str) -> Iterator[tuple[int, str]]:
    """Yield numbered pieces that are either whole lines or a part of one line. The last piece ends with a newline."""
    line = 0
    is_within_line = False
    for line, piece in split_into_pieces(text, f"\n{separator}", start):
        if is_within_line and "\n" in piece:
            rest_of_line, _, piece = piece.partition("\n")
            yield line, f"{rest_of_line}\n"
            line += 1
        whole_lines, newline, partial_line = piece.rpartition("\n")
        if newline:
            yield line, whole_lines + newline
        is_within_line = bool(partial_line)
        if is_within_line:
            line += piece.count("\n")
            yield line, partial_line
    if is_within_line:
        yield line, "\n"


def _require_width(rows: list[Row], width: int, first_row: Row) -> None:
    for row in rows:
        if len(row.cells) != width:
            to_matrix([row])  # This raises an error about a bad cell, which is the better explanation.
            raise ragged_rows_error(row.place, len(row.cells), first_row.place, width)


def _without_empty_end(row: Row) -> Row:
    return row._replace(cells=row.cells[: row.filled_length or 1])


def parse_with_numpy(piece: str, delimiter: str | None) -> Array | None:
    """Convert a piece to a 2-D array with NumPy. Return None if NumPy refuses it, or might change a value."""
    if not piece.strip():
        return None
    are_integers = not any(sign in piece for sign in ".eEnN")
    with suppress(ValueError, OverflowError):
        dtype = np.int64 if are_integers else np.float64
        block = np.loadtxt(piece.split("\n"), dtype, comments=None, delimiter=delimiter, ndmin=2)
        if are_integers or not (np.abs(block) >= EXACT_FLOATS).any():
            return block
        # Long integers would be rounded, and numbers past float64 would become infinite.
        if not re.search(r"(?<![.\d])\d{16,}(?![.\deE])|[eE]\+?(30[89]|3[1-9]\d|[4-9]\d\d|\d{4})", piece):
            return block
    return None


def _parse_cell_by_cell(piece: str, line: int) -> Array:
    """Convert values between commas to a column. Each is a row of its own, so that an error names the right line."""
    rows = []
    for cell in piece.split(","):
        leading_space = len(cell) - len(cell.lstrip())
        rows.append(Row(line + cell.count("\n", 0, leading_space), [cell.strip()]))
        line += cell.count("\n")
    return to_matrix(rows)
