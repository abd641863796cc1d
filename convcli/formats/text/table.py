"""Matrices as lines of separated values, with whatever a spreadsheet or pandas puts around them."""

import csv
import re
from itertools import islice

from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.formats.declaration import Declaration
from convcli.formats.shape_line import starts_like_a_header
from convcli.formats.tensor import Tensor
from convcli.formats.text import bulk
from convcli.formats.text.cells import DIGITS_REMEDY, Row, is_label, matrix, number, rows_of
from convcli.formats.text.labels import Body, doubtful_header, numbers_only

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
