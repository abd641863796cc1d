"""Matrices as lines of separated values, with whatever a spreadsheet or pandas puts around them."""

import csv
import io
import re

import numpy as np

from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.formats.text.cells import Row, is_label, matrix, number, rows_of, tidy
from convcli.formats.text.labels import numbers_only

Lines = list[tuple[int, str]]

_HEAD_CHARACTERS = 2**18
_NOTHING = re.compile(r'[\s,;|"]*|[|:+ ]*[-=]{3}[-=|:+ ]*')
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:[{}]\d{{3}})+"
_ONE_GROUP = r"[-+]?[1-9]\d{{0,2}}[{}]\d{{3}}"


def lines_of(text: str) -> Lines:
    """The numbered lines that hold anything but separators and rules."""
    numbered = enumerate(text.split("\n"), 1)
    return [(index, line.rstrip(" ")) for index, line in numbered if not re.fullmatch(_NOTHING, line) or line == '""']


def parse(lines: Lines, typed: bool, suffix: str) -> Array:
    if typed or not lines:
        return matrix([row for index, line in lines for row in rows_of(line, index)])
    separator = _separator(lines, suffix)
    if separator is None:
        rows = [row for index, line in lines for row in rows_of(line, index)]
    else:
        rows = [Row(index, _split(line, separator, index), text=line) for index, line in lines]
    return matrix(_with_plain_numbers(numbers_only(rows, separator), separator))


def parse_in_bulk(text: str, suffix: str) -> Array | None:
    """A large table whose first lines show a plain form, read by NumPy. None if anything about it is in doubt."""
    head = lines_of(text[: text.find("\n", _HEAD_CHARACTERS)])
    try:
        start, separator = parse(head, False, suffix), _separator(head, suffix)
        body = text.split("\n", head[-len(start)][0] - 1)[-1]
        if separator == ";" and "." not in body:
            body = body.replace(",", ".")
        whole = np.loadtxt(
            io.BytesIO(body.encode()), delimiter=None if separator == " " else separator, comments=None, ndmin=2
        )
    except ValueError:
        return None
    whole = whole[:, -start.shape[1] :]
    agrees = len(start) > 2 and np.array_equal(whole[: len(start)], start, equal_nan=True)
    return tidy(whole) if agrees and not (np.abs(whole) >= 2**53).any() else None


def _separator(lines: Lines, suffix: str) -> str | None:
    """What parts the cells, judged at the end, where there are no titles. None is commas or spaces, as when typed."""
    tail = [re.sub(r'"[^"]*"', '""', line) for _, line in lines[-50:]]
    numeric = [line for line in tail if not any(map(is_label, re.split(r"[\s,;|]+", line[:200])[1:-1] or [line[:200]]))]
    sample = "\n".join(numeric or tail[-1:])
    if re.search(r"; *[^\s;]", sample):
        several = sum(bool(re.search(r";.*\S", line)) for line in tail) > 1
        return ";" if several or _is_spreadsheet_row(lines[-1], suffix) else None
    if re.search(r"(?m)^-0,\d+$|^-?\d+,0\d+$", sample) and re.fullmatch(r"(-?\d+(,\d+)?\n)+", f"{sample}\n"):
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
