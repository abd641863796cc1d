"""Telling a table's numbers from what surrounds them: titles, the header, the index and empty margins."""

import re

from convcli.errors import ConvError
from convcli.formats.text.cells import Row, is_label

_INDEX_NAMES = ("", "unnamed: 0", "index")


def numbers_only(rows: list[Row], separator: str | None) -> list[Row]:
    width = _filled(rows[-1])
    first = next((index for index, row in enumerate(rows) if not _is_heading(row, width, separator)), None)
    if first is None:
        return rows[-1:]  # for the message about its first bad cell
    above, body = rows[:first], rows[first:]
    if separator == " " and (printed := _under_printed_header(above, body)):
        return [row._replace(cells=row.cells[1:]) for row in printed]
    header = above[-1].cells if above and len(above[-1].cells) == len(body[0].cells) else []
    start = min(next((index for index, cell in enumerate(row.cells) if cell), 0) for row in body)
    # A column that has a name is no margin, even if it is empty.
    stop = len(header) if header and all(header[start:]) else max(map(_filled, body))
    header, body = header[start:stop], [row._replace(cells=row.cells[start:stop]) for row in body]
    if len(body) > 1 and _starts_with_numbered_header(body):
        header, body = body[0].cells, body[1:]
    while len(header) > 1 and (header[0].lower() in _INDEX_NAMES or all(map(is_label, _first_cells(body)))):
        header, body = header[1:], [row._replace(cells=row.cells[1:]) for row in body]
    return body


def _filled(row: Row) -> int:
    """The row's length without empty cells at its end."""
    return next((index for index in range(len(row.cells), 0, -1) if row.cells[index - 1]), 0)


def _first_cells(rows: list[Row]) -> list[str]:
    return [row.cells[0] if row.cells else "" for row in rows]


def _counts(cells: list[str]) -> bool:
    return all(cell == str(index) for index, cell in enumerate(cells))


def _is_heading(row: Row, width: int, separator: str | None) -> bool:
    """A line of words. One bad cell in a full row of numbers is an error, not a title."""
    words = [cell for cell in row.cells if is_label(cell) and not re.match(r"[-+.]?\d", cell)]
    if _filled(row) != width:
        return bool(words) and (
            len(words) == sum(map(bool, row.cells)) or bool(re.search(r"[^\W\d_]{3}|\ufffd", " ".join(words)))
        )
    if separator == " " and re.fullmatch(r"[A-Z][a-z]{3,}:?", row.cells[0]) and words:
        return True
    return bool(words) and not any(re.fullmatch(r"[-+\d.,eE/]*\d\.?", cell) for cell in row.cells)


def _under_printed_header(above: list[Row], body: list[Row]) -> list[Row]:
    """The rows of a data frame as pandas or R print it: under a header that has no cell for the index."""
    for header, rows in [*((row, body) for row in above[-2:]), (body[0], body[1:])]:
        if rows and len(header.cells) == len(rows[0].cells) - 1:
            aligned = header.text.startswith("  ") and len(header.text) == len(rows[0].text)
            is_named = all(map(is_label, header.cells)) or _counts(header.cells)
            if is_named and (aligned or header.text[:1] == rows[0].text[:1] == '"'):
                return rows
    return []


def _starts_with_numbered_header(body: list[Row]) -> bool:
    """pandas names columns 0, 1, 2, ... by default."""
    top, rest = body[0].cells, body[1:]
    if len(top) > 1 and not top[0]:
        return _counts(top[1:]) or _counts(_first_cells(rest)) or all(map(is_label, _first_cells(rest)))
    if len(top) < 2 or not _counts(top):
        return False
    cells = [cell for row in rest for cell in row.cells]
    all_floats = all(re.search(r"[.,eE]", cell) for cell in cells)
    by_program = any(re.search(r"[.,](0$|\d{7})", cell) for cell in cells)  # which would have written 0.0 on top
    if all_floats == by_program:
        return all_floats
    message = f"line {body[0].line} may be pandas' column numbers or a row of values"
    raise ConvError(message, "Delete it, or write its values as 0.0, 1.0 and so on.")
