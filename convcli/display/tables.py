"""Printing a section's matrices, listing and picture with rich.

A matrix that is too wide for the terminal loses whole columns from its middle. A number never loses digits.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

from rich.console import Console, RenderableType
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from convcli.display.document import Listing, Matrix, Section, printable
from convcli.display.numbers import StyledText, cell_styler

if TYPE_CHECKING:
    from convcli.explain.matrices import Cell

_MAX_SHOWN_IN_FULL = 16  # An axis that is longer than this shows only its two ends.
_ROWS_WHEN_CUT = 6
_COLUMNS_WHEN_CUT = 12
_COLUMN_GAP = 2
_TABLE_GAP = 4
_MAX_PICTURE_WIDTH = 80
_LEGEND = {"padding": "· marks padding.", "winner": "* marks the winner."}
_SHADES = " .:-=+*#%@"  # from black to white

StyledLine = list[StyledText]
CellsByIndex = dict[tuple[int, int], "Cell"]
"""The cells of a matrix that may be shown, by row and column."""
RGB = tuple[int, int, int]


class TextTable(NamedTuple):
    """A matrix that is laid out as text. All of its lines have the same width."""

    lines: list[StyledLine]
    width: int


class TextColumn(NamedTuple):
    """One column of a matrix, before it is aligned."""

    group: str
    label: str
    cells: list[StyledText]

    @property
    def width(self) -> int:
        return max(1, len(self.group), len(self.label), *(len(text) for text, _ in self.cells))


def print_tables(section: Section, stream: TextIO, width: int, colour: bool) -> list[str]:
    """Print a section's listing, picture and matrices. Return the lines of legend that they need."""
    color_system: Any = "truecolor" if os.environ.get("COLORTERM") in ("truecolor", "24bit") else "256"
    console = Console(width=width, force_terminal=colour, color_system=color_system if colour else None)

    def write(renderable: RenderableType, min_width: int = 0) -> None:
        console.width = max(width, min_width)
        with console.capture() as capture:
            console.print(renderable)
        stream.writelines(f"{line.rstrip(' ')}\n" for line in capture.get().splitlines())

    if section.listing:
        write(_render_listing(section.listing))
    if section.picture:
        write(_render_picture(section.picture(min(width, _MAX_PICTURE_WIDTH)), colour))
    tables, marks = _lay_out_matrices(section, width)
    for neighbours in _wrap_tables(tables, width):
        write(_render_side_by_side(neighbours), min_width=neighbours[0].width)
    legend = [sentence for mark, sentence in _LEGEND.items() if mark in marks]
    return [" ".join(legend)] if legend else []


def fit_side_by_side(section: Section, width: int) -> bool:
    """Whether all of a section's matrices fit beside each other, without losing columns to the width."""
    tables, _ = _lay_out_matrices(section, max_width=sys.maxsize)
    return len(list(_wrap_tables(tables, width))) == 1


# Matrices.


def _lay_out_matrices(section: Section, max_width: int) -> tuple[list[TextTable], set[str]]:
    """Lay out each of a section's matrices. Also return the marks, such as "padding", that their cells have."""
    cells_by_matrix = [_read_cells(matrix) for matrix in section.matrices]
    all_cells = [cell for cells in cells_by_matrix for cell in cells.values()]
    tables = []
    for matrix, cells in zip(section.matrices, cells_by_matrix, strict=True):
        if matrix.is_painted:
            style_cell: Callable[[Any], StyledText] = _already_styled
        else:
            style_cell = cell_styler(all_cells if section.alike else list(cells.values()))
        tables.append(_lay_out_matrix(matrix, cells, style_cell, max_width))
    if section.signs:
        tables = _as_equation(tables, section)
    return tables, {mark for _, mark in all_cells}


def _already_styled(cell: StyledText) -> StyledText:
    return cell


def _shown_indices(size: int, count: int) -> list[int | None]:
    """Choose `count` indices from the two ends of an axis. None stands for those that are left out between them."""
    if size <= count:
        return list(range(size))
    at_end = count // 2
    return [*range(count - at_end), None, *range(size - at_end, size)]


def _shown_rows(matrix: Matrix) -> list[int | None]:
    rows = matrix.shape[0]
    return _shown_indices(rows, rows if rows <= _MAX_SHOWN_IN_FULL else _ROWS_WHEN_CUT)


def _max_columns(matrix: Matrix) -> int:
    """Return how many columns are shown in a terminal that is wide enough."""
    columns = matrix.shape[1]
    return columns if columns <= _MAX_SHOWN_IN_FULL else _COLUMNS_WHEN_CUT


def _read_cells(matrix: Matrix) -> CellsByIndex:
    rows = [row for row in _shown_rows(matrix) if row is not None]
    columns = [column for column in _shown_indices(matrix.shape[1], _max_columns(matrix)) if column is not None]
    return {(row, column): matrix.cell(row, column) for row in rows for column in columns}


def _lay_out_matrix(
    matrix: Matrix, cells: CellsByIndex, style_cell: Callable[[Cell], StyledText], max_width: int
) -> TextTable:
    """Lay out a matrix with its title and labels, and with as many columns as fit in `max_width`."""
    rows = _shown_rows(matrix)

    def text_column(header: str, cell_at: Callable[[int], StyledText]) -> TextColumn:
        group, _, label = header.rpartition("\n")
        return TextColumn(group, label, [("⋮", "dim") if row is None else cell_at(row) for row in rows])

    def value_column(index: int | None) -> TextColumn:
        if index is None:
            return text_column("…", lambda row: ("…", "dim"))
        return text_column(matrix.column_label(index), lambda row: style_cell(cells[row, index]))

    row_labels = text_column(matrix.corner, lambda row: (matrix.row_label(row), "dim"))
    max_columns = _max_columns(matrix)
    candidates = {index: value_column(index) for index in [None, *_shown_indices(matrix.shape[1], max_columns)]}
    for count in range(max_columns, 0, -1):
        columns = [row_labels, *(candidates[index] for index in _shown_indices(matrix.shape[1], count))]
        width = sum(column.width for column in columns) + _COLUMN_GAP * (len(columns) - 1)
        if width <= max_width:
            break

    lines = _align_columns(columns)
    if matrix.title:
        lines.insert(0, [(matrix.title, "italic")])
    width = max(width, len(matrix.title))
    return TextTable([_pad_line(line, width) for line in lines], width)


def _align_columns(columns: Sequence[TextColumn]) -> list[StyledLine]:
    """Turn columns into lines, with each text aligned to the right. A group is named once, above its first column."""
    lines: list[StyledLine] = [[] for _ in range(2 + len(columns[0].cells))]
    for index, column in enumerate(columns):
        starts_group = index > 0 and column.group != columns[index - 1].group
        group = (column.group, "dim") if starts_group else ("", "")
        room = column.width if index == 0 else column.width + _COLUMN_GAP
        for line, (text, style) in zip(lines, [group, (column.label, "dim"), *column.cells], strict=True):
            line += [_spaces(room - len(text)), (text, style)]
    has_groups = any(column.group for column in columns)
    return lines if has_groups else lines[1:]


def _pad_line(line: StyledLine, width: int) -> StyledLine:
    return [*line, _spaces(width - sum(len(text) for text, _ in line))]


def _spaces(count: int) -> StyledText:
    return " " * count, ""


def _as_equation(tables: list[TextTable], section: Section) -> list[TextTable]:
    """Put a sign before each table but the first.

    Only some tables have a line of groups above their labels. The others get a blank line below their title, so that
    the rows of numbers start level. The signs stand beside the first row of numbers.
    """
    header_heights = [
        len(table.lines) - len(_shown_rows(matrix)) for table, matrix in zip(tables, section.matrices, strict=True)
    ]
    first_row = max(header_heights)
    signs = ["", *((sign or " ") + " " * (_TABLE_GAP - 1) for sign in section.signs)]
    equation = []
    for table, sign, header_height in zip(tables, signs, header_heights, strict=True):
        title, *rest = table.lines
        blank_lines = [[_spaces(table.width)] for _ in range(first_row - header_height)]
        lines = []
        for row, line in enumerate([title, *blank_lines, *rest]):
            margin = sign if row == first_row else " " * len(sign)
            lines.append([(margin, "bold"), *line])
        equation.append(TextTable(lines, len(sign) + table.width))
    return equation


def _wrap_tables(tables: list[TextTable], max_width: int) -> Iterator[list[TextTable]]:
    """Split tables into runs that fit side by side, as words are wrapped into lines."""
    neighbours: list[TextTable] = []
    for table in tables:
        used_width = sum(neighbour.width + _TABLE_GAP for neighbour in neighbours)
        if neighbours and used_width + table.width > max_width:
            yield neighbours
            neighbours = []
        neighbours.append(table)
    if neighbours:
        yield neighbours


def _render_side_by_side(tables: list[TextTable]) -> Segments:
    """Join tables line by line. A rich `Table` would measure them again, which takes longer than the whole command."""
    segments = []
    for lines in zip_longest(*(table.lines for table in tables)):
        for index, (line, table) in enumerate(zip(lines, tables, strict=True)):
            if index > 0:
                segments.append(Segment(" " * _TABLE_GAP))
            if line is None:  # This table is shorter than its neighbours.
                line = [_spaces(table.width)]
            segments += [Segment(text, Style.parse(style or "none")) for text, style in line]
        segments.append(Segment.line())
    return Segments(segments)


# Listings and pictures.


def _render_listing(listing: Listing) -> RenderableType:
    from rich import box
    from rich.table import Table

    table = Table(
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
        header_style="dim",
        border_style="dim",
    )
    for index, heading in enumerate(listing.header):
        table.add_column(Text(heading), justify="left" if index < listing.left_aligned else "right", overflow="fold")
    for row in listing.rows:
        table.add_row(*(Text(printable(text)) for text in row))
    return table


def _render_picture(pixels: list[list[RGB]], colour: bool) -> Text:
    """Draw two rows of pixels in each line of text. If the number of rows is odd, the last one is used twice."""
    lines = []
    for top in range(0, len(pixels), 2):
        bottom = min(top + 1, len(pixels) - 1)
        pairs = zip(pixels[top], pixels[bottom], strict=True)
        lines.append(Text.assemble(*(_pixel_pair(upper, lower, colour) for upper, lower in pairs)))
    return Text("\n", no_wrap=True).join(lines)


def _pixel_pair(upper: RGB, lower: RGB, colour: bool) -> StyledText:
    """Draw two pixels as one character: a half block on a background or, without colour, a shade for their mean."""
    if colour:
        return "▀", "rgb({},{},{}) on rgb({},{},{})".format(*upper, *lower)
    brightness = sum(upper) + sum(lower)
    return _SHADES[brightness * len(_SHADES) // (6 * 255 + 1)], ""
