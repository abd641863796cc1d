"""Reading one column of a table by its name, as in `weather.csv:temp`. The other columns may hold anything.

Each row gives exactly one sample. An empty or masked cell is NaN, so the later samples keep their places.
"""

import re
import shlex
from array import array
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array
from convcli.engine.word_type import WordType
from convcli.errors import ConvError, unknown_name
from convcli.files.modifiers import Modifiers
from convcli.files.tensor import Tensor
from convcli.files.text import blank_lines, bulk, table
from convcli.files.text.cells import (
    MASKED,
    Row,
    as_integers_if_exact,
    concatenate_exactly,
    normalise,
    parse_number,
    to_matrix,
)
from convcli.files.text.headers import Header, is_comment, is_number_or_date

_MISSING = {"", *MASKED}
_BLOCK_CELLS = 2**13
_MAX_LISTED_NAMES = 40
_SUMMARY_LABEL = r"(?i)(grand |sub)?(totals?|sum|mean|average|summe|gesamt):?"


class _Column(NamedTuple):
    """The cells of one column, still as text, and the line of each."""

    cells: list[str]
    lines: array[int]
    cells_before: int
    """How many columns are to its left."""

    def rows(self, start: int, stop: int) -> list[Row]:
        pairs = zip(self.lines[start:stop], self.cells[start:stop], strict=True)
        return [Row(line, [normalise(cell)], column=self.cells_before) for line, cell in pairs]


def read(text: str, header: Header, modifiers: Modifiers, dump_type: WordType | None) -> Tensor:
    """Read the column that the modifiers name. The result is what a file with only that column would give."""
    modifiers.allow_only("a table", "name", "header", "decimal_comma", "radix")
    assert modifiers.name is not None
    if modifiers.header is False:
        raise ConvError(
            f"':no-header' and the column name '{modifiers.name}' contradict each other", "Keep one of them."
        )
    index = _index_of(modifiers.name, header)
    _refuse_dashes_as_units(header)
    column = _collect(text, header, index, has_stated_shape=modifiers.shape is not None)
    notes = table.skipped_notes(header.titles, "a title") + table.skipped_notes(header.rows[1:], "a header")
    if modifiers.radix:
        return replace(_parse_words(column, modifiers, dump_type), notes=notes)

    missing = [position for position, cell in enumerate(column.cells) if cell.lower() in _MISSING]
    if len(missing) == len(column.cells):
        raise ConvError(f"there are no numbers in the column '{header.names[index]}'")
    for position in missing:
        column.cells[position] = "nan"
    if missing:
        subject = "1 missing sample was" if len(missing) == 1 else f"{len(missing):,} missing samples were"
        notes += (f"{subject} read as nan, starting at line {column.lines[missing[0]]}",)
    return Tensor(_parse_decimals(column, header, modifiers), "text", notes=notes)


def suggestion(header: Header) -> str:
    """Return the advice to read one column, if the table has cells that are not numbers. Otherwise return nothing."""
    rows = [row.cells for row in header.body if len(row.cells) == len(header.names)]
    are_numbers = [[parse_number(cell.replace(",", ".")) is not None for cell in cells] for cells in rows]
    columns = zip(header.names, zip(*are_numbers, strict=True), strict=False)
    numeric_names = [name for name, column in columns if name and any(column)]
    if len(header.names) == 1 or not numeric_names or all(map(all, are_numbers)):
        return ""
    example = shlex.quote(f"FILE:{numeric_names[0]}")
    return f"To read one column, write FILE:NAME, like {example}. {_listing(header.names)}"


def _listing(names: list[str]) -> str:
    names = [name for name in names if name]
    end = ", ..." if len(names) > _MAX_LISTED_NAMES else "."
    return f"The columns are: {', '.join(names[:_MAX_LISTED_NAMES])}{end}"


def _index_of(name: str, header: Header) -> int:
    indices = header.columns_named(name)
    if not indices:
        raise ConvError(unknown_name("column", name, header.names).message, _listing(header.names))
    if len(indices) > 1:
        choices = ", ".join(header.names[index] for index in indices)
        raise ConvError(f"{len(indices)} columns are named '{name}'", f"Choose from: {choices}.")
    return indices[0]


# Collecting the cells.


def _collect(text: str, header: Header, index: int, has_stated_shape: bool) -> _Column:
    """Return one cell from each row. Anything that could lose a sample, or take one from elsewhere, is refused."""
    column = _Column([], array("q"), index)
    blanks = array("q")
    width = len(header.names)
    header_end = header.rows[-1].line
    previous_line = header_end
    previous_cells: list[str] = []
    last_row = None
    for line, cells in header.dialect.records(text):
        if line <= header_end:
            continue
        if line > previous_line + 1:
            _refuse_quoted_rows(Row(previous_line, previous_cells), header)
        previous_line, previous_cells = line, cells
        cell = cells[index].strip() if len(cells) == width else ""
        if not cell[-1:].isdigit() or cells[0].startswith("# "):  # Most rows need none of these slower tests.
            row = Row(line, [cell.strip() for cell in cells])
            if cells == [""]:  # This is how pandas writes a missing value in a single column.
                raise blank_lines.missing_sample_error(line)
            if re.fullmatch(blank_lines.BLANK_LINE, " ".join(row.cells)):
                blanks.append(line)
                continue
            if is_comment(row):
                if is_number_or_date(cell):
                    raise ConvError(
                        f"line {line} may be a comment or a row",
                        "If it is a comment, delete the line. If it is a row, delete the comment sign at its start.",
                    )
                continue
            _require_width(row, header)
            cell = row.cells[index]
        column.cells.append(cell)
        column.lines.append(line)
        last_row = cells
    _refuse_quoted_rows(Row(previous_line, previous_cells), header)
    if last_row:
        _refuse_summary(Row(column.lines[-1], last_row), header)
    if not has_stated_shape:
        blank_lines.check(column.lines, blanks)
    return column


def _require_width(row: Row, header: Header) -> None:
    """Refuse a row whose cells cannot be matched with the names. Further cells do no harm if they are empty."""
    width = len(header.names)
    least = Row(0, header.names).filled_length
    if len(row.cells) < least or row.filled_length > width:
        raise ConvError(
            f"{row.place} has {len(row.cells)} cells, but the header on {header.rows[0].place} has {width}",
            "Every row needs one cell for each column. Put quotation marks around a cell that holds the separator.",
        )


def _refuse_quoted_rows(row: Row, header: Header) -> None:
    """Refuse a quoted cell that holds whole rows of the table, which is what a stray quotation mark makes."""
    for cell in row.cells:
        for line in cell.split("\n")[1:]:
            cells = line.split(header.dialect.separator)
            if len(cells) == len(header.names) and any(is_number_or_date(cell.strip()) for cell in cells):
                raise ConvError(
                    f"{row.place} has a quotation mark that makes the next rows part of one cell",
                    'Add the closing quotation mark. If the cell should hold only a quotation mark, write """".',
                )


def _refuse_dashes_as_units(header: Header) -> None:
    """Refuse a first row with nothing but dashes, which is also how a row of units says that there is no unit."""
    if header.body and set(header.body[0].cells) <= {"-", ""}:
        message = f"{header.body[0].place} may be a row of units or a missing sample"
        raise ConvError(message, "Write nan for a missing sample, or delete the line.")


def _refuse_summary(last_row: Row, header: Header) -> None:
    """Refuse a last row such as `Total,31.5`, which is no sample."""
    label = next(cell.strip() for cell in last_row.cells if cell.strip())
    if re.fullmatch(_SUMMARY_LABEL, label) and not any(label in row.cells for row in header.body[:-1]):
        raise ConvError(
            f"{last_row.place} starts with '{label}', so it may not be a sample",
            "Delete the row. If it is a sample, give it another label.",
        )


# Converting the cells.


def _parse_decimals(column: _Column, header: Header, modifiers: Modifiers) -> Array:
    """Convert the cells to an array of one column. NumPy converts each block that holds only plain numbers."""
    decimal_comma = bool(modifiers.decimal_comma) or _has_decimal_commas(column, header)
    blocks = []
    for start in range(0, len(column.cells), _BLOCK_CELLS):
        cells = column.cells[start : start + _BLOCK_CELLS]
        piece = "\n".join(cells)
        may_be_grouped = "." in piece if decimal_comma else "," in piece
        block = None if may_be_grouped else bulk.parse_with_numpy(piece.replace(",", "."), ",")
        if block is None or len(block) != len(cells):
            rows = column.rows(start, start + _BLOCK_CELLS)
            block = to_matrix(table.with_plain_numbers(rows, header.dialect.separator, decimal_comma))
        blocks.append(block.ravel())
    table.refuse_leading_zeros(column.rows(0, _BLOCK_CELLS), modifiers)
    return as_integers_if_exact(concatenate_exactly(blocks)).reshape(-1, 1)


def _has_decimal_commas(column: _Column, header: Header) -> bool:
    """Return whether commas are decimal. Where the column has only numbers like 1.234 or 1,234, the others tell."""
    text = "\n".join(column.cells)
    if re.search(r",(?!\d{3}\b)", text):
        return True
    if re.search(r"\.(?!\d{3}\b)|\.(?<=\b0\.)|\.(?<=\d{4}\.)", text):
        return False
    if "," in text and re.search(r"\b0,|\d{4},", text):
        return True
    cells = [cell for row in header.body for cell in row.cells]
    numbers = [cell for cell in cells if re.fullmatch(r"[-+]?[\d.]+,\d+", cell)]
    if header.dialect.separator == ";":
        return "," in text or bool(numbers)
    return any(re.search(r",(?!\d{3}$)", number) for number in numbers)


def _parse_words(column: _Column, modifiers: Modifiers, dump_type: WordType | None) -> Tensor:
    """Convert hex or binary digits. They cannot write NaN, so a missing sample is an error."""
    from convcli.files.text import memories

    for line, cell in zip(column.lines, column.cells, strict=True):
        if not re.fullmatch(r"\w+", cell):
            raise ConvError(f"line {line}: '{cell[:40]}' is not a single hex or binary number")
    line_breaks = np.diff(column.lines, prepend=1)  # Each word keeps its line, for error messages.
    text = "".join("\n" * count + cell for count, cell in zip(line_breaks.tolist(), column.cells, strict=True))
    return memories.parse(text + "\n", ".mem", Modifiers(type=modifiers.type, radix=modifiers.radix), None, dump_type)
