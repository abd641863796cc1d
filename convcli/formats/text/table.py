"""Matrices as lines of separated values, with whatever a spreadsheet or pandas puts around them."""

import csv
import re

from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.formats.text.cells import Row, is_label, matrix, number, rows_of

Lines = list[tuple[int, str]]

_GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:[{}]\d{{3}})+"
_ONE_GROUP = r"[-+]?[1-9]\d{{0,2}}[{}]\d{{3}}"


def parse(lines: Lines, typed: bool, suffix: str) -> Array:
    lines = [
        (index, line)
        for index, line in lines
        if not re.fullmatch(r"[-=|:+ ]*", line) or line.count("-") < 3 > line.count("=")
    ]
    if typed or not lines:
        return matrix([row for index, line in lines for row in rows_of(line, index)])
    separator = _separator(lines, suffix)
    if separator is None:
        rows = [row for index, line in lines for row in rows_of(line, index)]
    else:
        rows = [Row(index, _split(line, separator, index)) for index, line in lines]
    return matrix(_with_plain_numbers(_numbers_only(rows), separator))


def _separator(lines: Lines, suffix: str) -> str | None:
    """What parts the cells, judged at the end, where there are no titles. None is commas or spaces, as when typed."""
    tail = [re.sub(r'"[^"]*"', '""', line) for _, line in lines[-50:]]
    numeric = [line for line in tail if not any(map(is_label, re.split(r"[\s,;|]+", line[:200])[1:-1] or [line[:200]]))]
    sample = "\n".join(numeric or tail[-1:])
    if re.search(r";.*[^\s;]", sample):
        several = sum(bool(re.search(r";.*\S", line)) for line in tail) > 1
        return ";" if several or _is_spreadsheet_row(lines[-1], suffix) else None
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
        raise ConvError(message, "Write decimal points, or put each row on its own line.")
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


def _numbers_only(rows: list[Row]) -> list[Row]:
    """Without titles, the header, the index and empty margins."""
    width = _filled(rows[-1])
    first = next((index for index, row in enumerate(rows) if not _is_heading(row, width)), None)
    if first is None:
        return rows[-1:]  # for the message about its first bad cell
    header, body = rows[first - 1] if first else None, rows[first:]
    margin = min(next((index for index, cell in enumerate(row.cells) if cell), 0) for row in body)
    end = max(map(_filled, body))
    if header and len(header.cells) == len(body[0].cells) and all(header.cells[margin:]):
        end = len(header.cells)  # A column that has a name is no margin, even if it is empty.
    body = [row._replace(cells=row.cells[margin:end]) for row in body]
    if len(body) > 1 and _is_numbered_header(body):
        header, body = body[0], body[1:]
    elif header:
        header = header._replace(cells=header.cells[margin : _filled(header)])
    return [row._replace(cells=row.cells[1:]) for row in body] if _has_index(header, body) else body


def _filled(row: Row) -> int:
    """The row's length without empty cells at its end."""
    return next((index for index in range(len(row.cells), 0, -1) if row.cells[index - 1]), 0)


def _is_heading(row: Row, width: int) -> bool:
    """A line of words. One bad cell in a full row of numbers is an error, not a title."""
    labels = [is_label(cell) for cell in row.cells if cell]
    if _filled(row) == width:
        return any(labels) and not any(re.fullmatch(r"[-+\d.,eE/]*\d\.?", cell) for cell in row.cells)
    return any(labels) and (
        all(labels) or any(re.search(r"[^\W\d_]{3}|\ufffd", cell) and is_label(cell) for cell in row.cells)
    )


def _counts(cells: list[str], start: int = 0) -> bool:
    return all(cell == str(index) for index, cell in enumerate(cells, start))


def _is_numbered_header(body: list[Row]) -> bool:
    """pandas names columns 0, 1, 2, ... by default."""
    top, rest = body[0].cells, body[1:]
    index = [row.cells[0] for row in rest if row.cells]
    if len(top) > 1 and not top[0]:
        return _counts(top[1:]) or _counts(index) or all(map(is_label, index))
    if not _counts(top):
        return False
    if len(rest[0].cells) == len(top) + 1:
        return _counts(index)
    cells = [cell for row in rest for cell in row.cells]
    all_floats = all(re.search(r"[.,eE]", cell) for cell in cells)
    by_program = any(re.search(r"[.,](0$|\d{7})", cell) for cell in cells)  # which would have written 0.0 on top
    if len(top) < 2 or all_floats == by_program:
        return len(top) > 1 and all_floats
    message = f"line {body[0].line} may be pandas' column numbers or a row of values"
    raise ConvError(message, "Delete it, or write its values as 0.0, 1.0 and so on.")


def _has_index(header: Row | None, body: list[Row]) -> bool:
    if min(len(row.cells) for row in body) < 2:
        return False
    column = [row.cells[0] for row in body]
    if all(map(is_label, column)) and (header is not None or len(body) > 1):
        return True
    if header is None or not header.cells:
        return False
    if len(header.cells) == len(body[0].cells):
        return header.cells[0].lower() in ("", "unnamed: 0", "index")
    return (
        len(header.cells) == len(body[0].cells) - 1
        and _counts(column)
        and (len(header.cells) > 1 or _counts(header.cells))
    )


def _with_plain_numbers(rows: list[Row], separator: str | None) -> list[Row]:
    """With decimal points, and without marks between groups of digits."""
    marked = [
        (row, cell)
        for row in rows
        if re.search(r"[, '’]", "".join(row.cells))
        for cell in row.cells
        if re.search(r"[, '’]", cell)
    ]
    if not marked:
        return rows
    commas = [(row, cell) for row, cell in marked if "," in cell]
    grouping = [cell for _, cell in commas if re.fullmatch(_GROUPED.format(",") + r"(\.\d*)?", cell)]
    unclear = [cell for cell in grouping if re.fullmatch(_ONE_GROUP.format(","), cell)]
    if commas and len(unclear) == len(commas) and separator != ";":
        row, cell = commas[0]
        message = f"{row.place}: '{cell}' may be {cell.replace(',', '')} or {cell.replace(',', '.')}"
        raise ConvError(message, "Save it with decimal points and without thousands separators.")
    decimal = bool(commas) and (len(grouping) < len(commas) or len(unclear) == len(commas))
    marks = " '’" + ("." if decimal else ",")
    grouped = re.compile(_GROUPED.format(marks) + (r"(,\d*)?" if decimal else r"(\.\d*)?"))

    def plain(cell: str) -> str:
        changed = re.sub(f"[{marks}]", "", cell) if grouped.fullmatch(cell) else cell
        changed = changed.replace(",", ".") if decimal else changed
        return cell if number(changed) is None else changed

    return [row._replace(cells=list(map(plain, row.cells))) for row in rows]
