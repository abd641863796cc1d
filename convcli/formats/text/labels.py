"""Telling a table's numbers from what surrounds them: titles, the header, the index and empty margins."""

import re
from typing import NamedTuple

from convcli.errors import ConvError
from convcli.formats.text.cells import DIGITS_REMEDY, Row, is_label

_INDEX_NAMES = ("", "unnamed: 0", "index")
_MOST_NOTED_LINES = 5


class Body(NamedTuple):
    rows: list[Row]
    has_header: bool = False
    notes: tuple[str, ...] = ()


def numbers_only(rows: list[Row], separator: str | None, has_header: bool | None) -> Body:
    """`has_header` is None if the table itself has to show it."""
    width = rows[-1].filled
    first = next((index for index, row in enumerate(rows) if not _is_heading(row, width, separator)), None)
    if first is None:
        return Body(rows[-1:])  # for the message about its first bad cell
    above, body = rows[:first], rows[first:]
    if separator == " " and has_header is None:
        _refuse_hex_words(above, body)
    if separator == " " and has_header is not False and (printed := _under_printed_header(above, body)):
        notes = skipped(rows[: len(rows) - len(printed)], "a header")
        return Body([row.without_first() for row in printed], True, (*notes, _index_note(1)))
    start = min(next((index for index, cell in enumerate(row.cells) if cell), 0) for row in body)
    named = bool(above) and len(above[-1].cells) == len(body[0].cells) and above[-1].filled >= width
    if named and has_header is False:
        return Body([above[-1], *body])
    names = above[-1].cells[start:] if named else []
    # A column that has a name is no margin, even if it is empty.
    stop = max(start + len(names) if all(names) else 0, *(row.filled for row in body))
    body = [row._replace(cells=row.cells[start:stop], column=start) for row in body]
    headers = [above.pop()] if named else []
    if (has_header and not named) or (has_header is None and _starts_with_numbered_header(body)):
        names = body[0].cells
        headers.append(body.pop(0))
    elif has_header is None and not named and _counts(body[0].cells) and _has_float_column(body[1:]):
        raise doubtful_header(body[0].line)
    indices = 0
    while body and len(names) > 1 and (names[0].lower() in _INDEX_NAMES or all(map(is_label, _first_cells(body)))):
        names, body, indices = names[1:], [row.without_first() for row in body], indices + 1
    notes = (*skipped(above, "a title"), *skipped(headers, "a header"), *([_index_note(indices)] if indices else []))
    # Between spaces, a title can have as many words as the table has columns.
    return Body(body, len(headers) > (named and separator == " "), notes)


def skipped(rows: list[Row], what: str) -> tuple[str, ...]:
    notes = []
    for row in rows[:_MOST_NOTED_LINES]:
        words = " ".join((row.text or " ".join(row.cells))[:200].split()).rstrip(",;")
        notes.append(f"line {row.line} was skipped as {what}: {words if len(words) <= 40 else words[:37] + '...'}")
    if rest := rows[_MOST_NOTED_LINES:]:
        notes.append(f"so was every line from there to line {rest[-1].line}")
    return tuple(notes)


def doubtful_header(line: int) -> ConvError:
    message = f"line {line} may be pandas's column numbers or a row of values"
    return ConvError(message, "Add :header after the file's name to skip it, or :no-header to keep it.")


def _index_note(count: int) -> str:
    return f"the first {'column was' if count == 1 else f'{count} columns were'} skipped as row labels"


def _refuse_hex_words(above: list[Row], body: list[Row]) -> None:
    """In a list such as ff, 12, 34 the first word is no title."""
    lengths = {len(cell) for row in [*above[-1:], *body] for cell in row.cells}
    if above and len(lengths) == 1 and re.fullmatch(r"(?i)([\da-f]{2,} )+", " ".join(above[-1].cells) + " "):
        remedy = f"{DIGITS_REMEDY} For a header, add :header."
        raise ConvError(f"line {above[-1].line} may be a header or hex words", remedy)


def _first_cells(rows: list[Row]) -> list[str]:
    return [row.cells[0] if row.cells else "" for row in rows]


def _counts(cells: list[str]) -> bool:
    return all(cell == str(index) for index, cell in enumerate(cells))


def _is_heading(row: Row, width: int, separator: str | None) -> bool:
    """A line of words. One bad cell in a full row of numbers is an error, not a title."""
    words = [cell for cell in row.cells if is_label(cell) and not re.match(r"[-+.]?\d", cell)]
    if row.filled != width:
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
    if len(top) < 2 or not rest:
        return False
    if not top[0]:
        return _counts(top[1:]) or _counts(_first_cells(rest)) or all(map(is_label, _first_cells(rest)))
    if not _counts(top):
        return False
    cells = [cell for row in rest for cell in row.cells]
    all_floats = all(re.search(r"[.,eE]", cell) for cell in cells)
    by_program = any(re.search(r"[.,](0$|\d{7})", cell) for cell in cells)  # which would have written 0.0 on top
    if all_floats != by_program:
        raise doubtful_header(body[0].line)
    return all_floats


def _has_float_column(rows: list[Row]) -> bool:
    """pandas writes every value in a column of floats as one, so a whole number on top may be the column's name."""
    columns = zip(*(row.cells for row in rows), strict=False)
    return any(all(re.search(r"\d[.,]\d|\de[-+]|inf", cell) for cell in column) for column in columns)
