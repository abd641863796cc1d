"""Matrices as lines of separated values, with whatever a spreadsheet or pandas puts around them."""

import csv
import re
from itertools import islice
from typing import NamedTuple

from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.files.modifiers import Declaration
from convcli.files.tensor import Tensor
from convcli.files.text import bulk
from convcli.files.text.cells import DIGITS_REMEDY, Row, is_label, matrix, number, rows_of
from convcli.files.vectors import starts_like_a_header

Lines = list[tuple[int, str]]

_CORNER_LINES = 500
_CORNER_CHARACTERS = 1000
_CORNER_CELLS = 8
_MARKS = r"[, '’]"
_NOTHING = re.compile(r'[\s,;|"]*|[|:+ ]*[-=]{3}[-=|:+ ]*')
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:[{}]\d{{3}})+"
_ONE_GROUP = r"[-+]?[1-9]\d{{0,2}}[{}]\d{{3}}"


def lines_of(text: str) -> Lines:
    """The numbered lines that hold anything but separators and rules."""
    numbered = enumerate(text.split("\n"), 1)
    return [(index, line.rstrip(" ")) for index, line in numbered if not re.fullmatch(_NOTHING, line) or line == '""']


def parse(text: str, suffix: str, declared: Declaration) -> Tensor:
    found = _parse_large(text, suffix, declared) if len(text) > bulk.FROM_CHARACTERS else None
    array, body = found or _parse_small(lines_of(text), suffix, declared)
    is_unsaid = declared.header is None and not body.has_header
    if is_unsaid and body.rows[0].cells[:3] == ["0", "1", "2"] and starts_like_a_header(array):
        raise doubtful_header(body.rows[0].line)
    return Tensor(array, "text", notes=body.notes)


def _parse_small(lines: Lines, suffix: str, declared: Declaration) -> tuple[Array, Body]:
    if not lines:
        raise ConvError("there are no numbers in it", "Write a matrix like '1,2;3,4'.")
    separator = _separator(lines, suffix, declared)
    body = numbers_only(_rows(lines, separator), separator, declared.header)
    array = matrix(_with_plain_numbers(body.rows, separator, bool(declared.decimal_comma)))
    _refuse_padded(body.rows, declared)
    return array, body


def _parse_large(text: str, suffix: str, declared: Declaration) -> tuple[Array, Body] | None:
    """The top left corner shows the form, and NumPy reads the rest. None if only the whole table can show it."""
    starts = [0, *(found.end() for found in islice(re.finditer("\n", text), _CORNER_LINES))]
    tops = [text[start : start + _CORNER_CHARACTERS].partition("\n")[0] for start in starts]
    lines = lines_of("\n".join(tops))
    if not lines or (separator := _separator(lines, suffix, declared)) is None:
        return None
    rows = _rows(lines, separator)
    if whole_cells := [len(row.cells) - 1 for row in rows if len(tops[row.line - 1]) == _CORNER_CHARACTERS]:
        rows = [row._replace(cells=row.cells[: max(_CORNER_CELLS, min(whole_cells))]) for row in rows]
    body = numbers_only(rows, separator, declared.header)
    may_be_printed_frame = whole_cells and separator == " " and body.notes
    has_margin = not rows[-1].cells[0]
    if not body.rows or not any(body.rows[0].cells) or has_margin or may_be_printed_frame:
        return None
    start, cells = starts[body.rows[0].line - 1], "|".join(cell for row in body.rows for cell in row.cells)
    commas = separator != "," and text.find(",", start) >= 0
    are_decimal = declared.decimal_comma or separator == ";" or re.search(r",(?!\d{3}\b)", cells)
    if re.search(r"[ '’]" if commas else _MARKS, cells) or (commas and (not are_decimal or text.find(".", start) >= 0)):
        return None  # Digits may be grouped.
    _refuse_padded(body.rows, declared)

    def rows_in(piece: str, first_line: int) -> list[Row]:
        return _rows([(first_line + index - 1, line) for index, line in lines_of(piece)], separator)

    return bulk.table(text, start, body.rows[0], separator, commas, rows_in), body


def _rows(lines: Lines, separator: str | None) -> list[Row]:
    if separator is None:
        return [row for index, line in lines for row in rows_of(line, index)]
    return [Row(index, _split(line, separator, index), text=line) for index, line in lines]


def _refuse_padded(rows: list[Row], declared: Declaration) -> None:
    """Hex and binary words have leading zeros. A sign, a point or a declared type shows that these are decimal."""
    cells = " ".join(cell for row in rows for cell in row.cells)
    padded = re.search(r"(?<!\S)0(\d+|\d*[eE]\d+)(?!\S)", cells)
    if padded and not re.search(r"[-.,/]", cells) and not (declared.type and re.search(r"[2-9]", cells)):
        row = next(row for row in rows if padded[0] in row.cells)
        message = f"{row.place}: '{padded[0][:40]}' has a leading zero, so it may not be decimal"
        raise ConvError(message, f"{DIGITS_REMEDY} For decimal, add only the type, or :decimal-comma.")


def _separator(lines: Lines, suffix: str, declared: Declaration) -> str | None:
    """What parts the cells, judged at the end, where there are no titles. None is commas or spaces, as when typed."""
    tail = [re.sub(r'"[^"]*"', '""', line) for _, line in lines[-50:]]
    numeric = [line for line in tail if not any(map(is_label, re.split(r"[\s,;|]+", line[:200])[1:-1] or [line[:200]]))]
    sample = "\n".join(numeric or tail[-1:])
    if declared.decimal_comma:
        return next((mark for mark in ";|\t" if mark in sample), "," if re.search('",|,"', sample) else " ")
    if re.search(r"; *[^\s;]", sample):
        several = sum(bool(re.search(r";.*\S", line)) for line in tail) > 1
        return ";" if several or _is_spreadsheet_row(lines[-1], suffix) else None
    is_one_column = re.fullmatch(r"(-?(0|[1-9]\d*)(,\d+)?\n)+", f"{sample}\n")
    if is_one_column and re.search(r"(?m)^-0,|,0\d", sample):
        return ";"  # No whole number is written -0 or 05, so this is one column with decimal commas.
    if "|" in sample:
        return "|"
    if re.search(r"[^\s,] *\t[^\n]*\S", sample) and not re.search(r",\s", sample):
        return "\t"
    if not re.search(r",\s|\s,|,$", sample) and ("," not in sample or re.search(r'[\d"] +[-+\d"]', sample)):
        return None if ";" in sample else " "
    return None if ";" in sample else ","


def _is_spreadsheet_row(line: tuple[int, str], suffix: str) -> bool:
    if suffix not in (".csv", ".tsv") or re.search(r"\d +[-\d]|,[^;]*,", line[1]):
        return False
    if {len(row.cells) for row in rows_of(line[1], 0)} == {2}:
        message = f"line {line[0]} may be one row with decimal commas, or rows that end at ';'"
        raise ConvError(message, "Add :decimal-comma after the file's name, or put each row on its own line.")
    return True


def _split(line: str, separator: str, index: int) -> list[str]:
    if separator == " ":
        line = " ".join(line.split())
    if '"' not in line:
        return [cell.strip() for cell in line.split(separator)]
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error as error:
        raise ConvError(f"line {index}: {error}") from None


def _with_plain_numbers(rows: list[Row], separator: str | None, decimal_comma: bool) -> list[Row]:
    """With decimal points, and without marks between groups of digits."""
    marked = [
        (row, cell)
        for row in rows
        if re.search(_MARKS, "".join(row.cells))
        for cell in row.cells
        if re.search(_MARKS, cell)
    ]
    if not marked and not decimal_comma:
        return rows
    commas = [(row, cell) for row, cell in marked if "," in cell]
    grouping = [cell for _, cell in commas if re.fullmatch(_GROUPED.format(",") + r"(\.\d*)?", cell)]
    unclear = [cell for cell in grouping if re.fullmatch(_ONE_GROUP.format(","), cell)]
    if commas and len(unclear) == len(commas) and separator != ";" and not decimal_comma:
        row, cell = commas[0]
        message = f"{row.place}: '{cell}' may be {cell.replace(',', '')} or {cell.replace(',', '.')}"
        raise ConvError(message, "Add :decimal-comma after the file's name, or save it without thousands separators.")
    decimal = decimal_comma or (bool(commas) and (len(grouping) < len(commas) or len(unclear) == len(commas)))
    marks = " '’" + ("." if decimal else ",")
    grouped = re.compile(_GROUPED.format(marks) + (r"(,\d*)?" if decimal else r"(\.\d*)?"))

    def plain(cell: str) -> str:
        changed = re.sub(f"[{marks}]", "", cell) if grouped.fullmatch(cell) else cell
        changed = changed.replace(",", ".") if decimal else changed
        return cell if number(changed) is None else changed

    return [row._replace(cells=list(map(plain, row.cells))) for row in rows]


# Telling a table's numbers from what surrounds them: titles, the header, the index and empty margins.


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
