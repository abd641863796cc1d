"""Drawing with rich. A matrix that is too wide drops whole columns from its middle, never digits."""

import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TextIO

from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from convcli.display.document import Cell, Listing, Matrix, Preview, Section, printable
from convcli.display.numbers import painter

Words = tuple[str, str]
"""A text and its style."""
Line = list[Words]
Cells = dict[tuple[int, int], Cell]

_ALL_UP_TO, _CUT_ROWS, _CUT_COLUMNS, _GAP = 16, 6, 12, 4
_LEGEND = {"padding": "· marks padding.", "winner": "* marks the winner."}
_SHADES = " .:-=+*#%@"


class _Block(NamedTuple):
    lines: list[Line]
    width: int


def draw(section: Section, stream: TextIO, width: int, colour: bool) -> list[str]:
    """Print the section's tables, and return the legend that they need."""
    depth: Any = "truecolor" if os.environ.get("COLORTERM") in ("truecolor", "24bit") else "256"
    console = Console(file=stream, width=width, force_terminal=colour, color_system=depth if colour else None)
    if isinstance(section.figure, Listing):
        console.print(_listing(section.figure))
    elif isinstance(section.figure, Preview):
        _print(console, _preview(section.figure.pixels(min(width, 80)), colour))
    corners = [_read_corners(matrix) for matrix in section.matrices]
    everything = [cell for cells in corners for cell in cells.values()]
    blocks = [
        _block(matrix, cells, painter(everything if section.alike else list(cells.values())), width)
        for matrix, cells in zip(section.matrices, corners, strict=True)
    ]
    for shelf in _shelves(blocks, width):
        _print(console, _side_by_side(shelf))
    legend = [words for mark, words in _LEGEND.items() if any(mark == cell[1] for cell in everything)]
    return [" ".join(legend)] if legend else []


def _print(console: Console, lines: list[Line]) -> None:
    segments = [
        Segment(text, Style.parse(style) if style else None) for line in lines for text, style in [*line, ("\n", "")]
    ]
    console.print(Segments(segments), crop=False)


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


def _block(matrix: Matrix, cells: Cells, paint: Callable[[Cell], Words], room: int) -> _Block:
    high, wide = _most(matrix)
    rows = _corners(matrix.shape[0], high)

    def column(header: str, body: Callable[[int], Words]) -> Line:
        group, _, label = header.rpartition("\n")
        words = [(group, "dim"), (label, "dim"), *(("⋮", "dim") if row is None else body(row) for row in rows)]
        width = max(len(text) for text, _ in words)
        return [(text.rjust(width), style) for text, style in words]

    def values(index: int | None) -> Line:
        if index is None:
            return column("…", lambda row: ("…", "dim"))
        return column(matrix.column_label(index), lambda row: paint(cells[row, index]))

    labels = column(matrix.corner, lambda row: (matrix.row_label(row), "dim"))
    drawn = {index: values(index) for index in [None, *_corners(matrix.shape[1], wide)]}
    for most in range(wide, 0, -1):
        shown = [labels, *(drawn[index] for index in _corners(matrix.shape[1], most))]
        if (width := sum(len(each[0][0]) + 2 for each in shown) - 2) <= room:
            break
    groups, *lines = (list(line) for line in zip(*shown, strict=True))
    # A group is named once, above its first column.
    named = [
        (text if text.strip() != before.strip() else " " * len(text), style)
        for (before, _), (text, style) in zip([("", ""), *groups], groups, strict=False)
    ]
    lines = ([named] if any(text.strip() for text, _ in named) else []) + lines
    spaced = [[words for each in line for words in (("  ", ""), each)][1:] for line in lines]
    return _Block(([[(matrix.title, "italic")]] if matrix.title else []) + spaced, max(width, len(matrix.title)))


def _shelves(blocks: list[_Block], room: int) -> Iterator[list[_Block]]:
    shelf: list[_Block] = []
    for block in blocks:
        if shelf and sum(other.width + _GAP for other in shelf) + block.width > room:
            yield shelf
            shelf = []
        shelf.append(block)
    if shelf:
        yield shelf


def _side_by_side(shelf: list[_Block]) -> list[Line]:
    lines: list[Line] = [[] for _ in range(max(len(block.lines) for block in shelf))]
    start = 0
    for block in shelf:
        for line, own in zip(lines, block.lines, strict=False):
            line += [(" " * (start - sum(len(text) for text, _ in line)), ""), *own]
        start += block.width + _GAP
    for line in lines:
        while line and not line[-1][0].strip():
            line.pop()
    return lines


def _listing(listing: Listing) -> object:
    from rich import box
    from rich.table import Table
    from rich.text import Text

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


def _preview(pixels: list[list[tuple[int, int, int]]], colour: bool) -> list[Line]:
    """Two pixels to a character: its upper half block and its background or, without colour, a shade."""

    def character(top: tuple[int, int, int], bottom: tuple[int, int, int]) -> Words:
        if colour:
            return "▀", "rgb({},{},{}) on rgb({},{},{})".format(*top, *bottom)
        return _SHADES[(sum(top) + sum(bottom)) * len(_SHADES) // (6 * 255 + 1)], ""

    return [
        list(map(character, upper, lower))
        for upper, lower in zip(pixels[::2], [*pixels[1::2], pixels[-1]], strict=False)
    ]
