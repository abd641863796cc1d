"""Drawing with rich. A matrix that is too wide drops whole columns from its middle, never digits."""

import os
import sys
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, TextIO

from rich.console import Console, RenderableType
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from convcli.display.document import Listing, Matrix, Section, printable
from convcli.display.numbers import painter

if TYPE_CHECKING:
    from convcli.explain.matrices import Cell

Words = tuple[str, str]
"""A text and its style."""
Cells = dict[tuple[int, int], "Cell"]
Drawing = tuple[list[list[Words]], int]
"""Lines of one width, and that width."""
Colour = tuple[int, int, int]

_ALL_UP_TO, _CUT_ROWS, _CUT_COLUMNS = 16, 6, 12
_COLUMN_GAP, _TABLE_GAP = 2, 4
_LEGEND = {"padding": "· marks padding.", "winner": "* marks the winner."}
_SHADES = " .:-=+*#%@"


def draw(section: Section, stream: TextIO, width: int, colour: bool) -> list[str]:
    """Print the section's tables, and return the legend that they need."""
    depth: Any = "truecolor" if os.environ.get("COLORTERM") in ("truecolor", "24bit") else "256"
    console = Console(width=width, force_terminal=colour, color_system=depth if colour else None)

    def show(drawing: RenderableType, least_width: int = 0) -> None:
        console.width = max(width, least_width)
        with console.capture() as drawn:
            console.print(drawing)
        stream.writelines(f"{line.rstrip(' ')}\n" for line in drawn.get().splitlines())

    if section.listing:
        show(_listing(section.listing))
    if section.picture:
        show(_picture(section.picture(min(width, 80)), colour))
    tables, marks = _tables(section, width)
    for shelf in _shelves(tables, width):
        show(_side_by_side(shelf), shelf[0][1])
    legend = [words for mark, words in _LEGEND.items() if mark in marks]
    return [" ".join(legend)] if legend else []


def fit_side_by_side(section: Section, width: int) -> bool:
    return len(list(_shelves(_tables(section, sys.maxsize)[0], width))) == 1


def _tables(section: Section, width: int) -> tuple[list[Drawing], set[str]]:
    """Each with its sign before it, and the marks that they hold."""
    corners = [_read_corners(matrix) for matrix in section.matrices]
    everything = [cell for cells in corners for cell in cells.values()]
    tables = []
    for matrix, cells in zip(section.matrices, corners, strict=True):
        paint: Any = tuple if matrix.is_painted else painter(everything if section.alike else list(cells.values()))
        tables.append(_table(matrix, cells, paint, width))
    if section.signs:
        # The rows of numbers start level, whether or not a table has groups above its labels.
        heads = [
            len(lines) - len(_corners(each.shape[0], _most(each)[0]))
            for (lines, _), each in zip(tables, section.matrices, strict=True)
        ]
        signs = ["", *(f"{sign or ' '}{' ' * (_TABLE_GAP - 1)}" for sign in section.signs)]
        tables = [_with_sign(*each, max(heads)) for each in zip(tables, signs, heads, strict=True)]
    return tables, {mark for _, mark in everything}


def _with_sign(table: Drawing, sign: str, head: int, wanted_head: int) -> Drawing:
    (title, *lines), width = table
    lines = [title, *[[(" " * width, "")]] * (wanted_head - head), *lines]
    signed = [[(sign if row == wanted_head else " " * len(sign), "bold"), *line] for row, line in enumerate(lines)]
    return signed, width + len(sign)


def _corners(size: int, most: int) -> list[int | None]:
    """The indices to show, with None where some are left out."""
    if size <= most:
        return list(range(size))
    return [*range((most + 1) // 2), None, *range(size - most // 2, size)]


def _most(matrix: Matrix) -> tuple[int, int]:
    high, wide = matrix.shape
    return high if high <= _ALL_UP_TO else _CUT_ROWS, wide if wide <= _ALL_UP_TO else _CUT_COLUMNS


def _read_corners(matrix: Matrix) -> Cells:
    rows, columns = (_corners(size, most) for size, most in zip(matrix.shape, _most(matrix), strict=True))
    return {
        (row, column): matrix.cell(row, column)
        for row in rows
        for column in columns
        if row is not None and column is not None
    }


def _table(matrix: Matrix, cells: Cells, paint: Callable[[Cell], Words], room: int) -> Drawing:
    high, wide = _most(matrix)
    rows = _corners(matrix.shape[0], high)

    def column(header: str, body: Callable[[int], Words]) -> list[Words]:
        group, _, label = header.rpartition("\n")
        return [(group, "dim"), (label, "dim"), *(("⋮", "dim") if row is None else body(row) for row in rows)]

    def values(index: int | None) -> list[Words]:
        if index is None:
            return column("…", lambda row: ("…", "dim"))
        return column(matrix.column_label(index), lambda row: paint(cells[row, index]))

    labels = column(matrix.corner, lambda row: (matrix.row_label(row), "dim"))
    drawn = {index: values(index) for index in [None, *_corners(matrix.shape[1], wide)]}
    for most in range(wide, 0, -1):
        shown = [labels, *(drawn[index] for index in _corners(matrix.shape[1], most))]
        widths = [max(1, *(len(text) for text, _ in each)) for each in shown]
        if (width := sum(widths) + _COLUMN_GAP * (len(shown) - 1)) <= room:
            break
    groups = [each[0][0] for each in shown]
    lines: list[list[Words]] = [[] for _ in labels]
    for index, words in enumerate(shown):
        is_new_group = index and groups[index] != groups[index - 1]  # A group is named once, above its first column.
        room = widths[index] + _COLUMN_GAP * bool(index)
        for line, (text, style) in zip(lines, [words[0] if is_new_group else ("", ""), *words[1:]], strict=True):
            line += (" " * (room - len(text)), ""), (text, style)
    lines = [[(matrix.title, "italic")]] * bool(matrix.title) + (lines if any(groups) else lines[1:])
    width = max(width, len(matrix.title))
    return [[*line, (" " * (width - sum(len(text) for text, _ in line)), "")] for line in lines], width


def _shelves(tables: list[Drawing], room: int) -> Iterator[list[Drawing]]:
    shelf: list[Drawing] = []
    for table, width in tables:
        if shelf and sum(other + _TABLE_GAP for _, other in shelf) + width > room:
            yield shelf
            shelf = []
        shelf.append((table, width))
    if shelf:
        yield shelf


def _side_by_side(shelf: list[Drawing]) -> Segments:
    """The widths are known, and a rich table would take longer to find them again than the rest of a command."""
    pieces = []
    for lines in zip_longest(*(lines for lines, _ in shelf)):
        for index, (line, (_, width)) in enumerate(zip(lines, shelf, strict=True)):
            pieces.append(Segment(" " * _TABLE_GAP * bool(index)))
            pieces += [Segment(text, Style.parse(style or "none")) for text, style in line or [(" " * width, "")]]
        pieces.append(Segment.line())
    return Segments(pieces)


def _listing(listing: Listing) -> RenderableType:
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
    for index, words in enumerate(listing.header):
        table.add_column(Text(words), justify="left" if index < listing.left_aligned else "right", overflow="fold")
    for row in listing.rows:
        table.add_row(*(Text(printable(words)) for words in row))
    return table


def _picture(pixels: list[list[Colour]], colour: bool) -> Text:
    """Two pixels to a character: its upper half block and its background or, without colour, a shade."""

    def character(top: Colour, bottom: Colour) -> Words:
        if colour:
            return "▀", "rgb({},{},{}) on rgb({},{},{})".format(*top, *bottom)
        return _SHADES[(sum(top) + sum(bottom)) * len(_SHADES) // (6 * 255 + 1)], ""

    pairs = zip(pixels[::2], [*pixels[1::2], pixels[-1]], strict=False)
    return Text("\n", no_wrap=True).join(
        Text.assemble(*map(character, upper, lower, strict=False)) for upper, lower in pairs
    )
