"""Drawing with rich. A table that is too wide drops whole columns from its middle, never digits."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TextIO

from rich import box
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.table import Table
from rich.text import Text

from convcli.display.document import Cell, Listing, Mark, Matrix, Preview, Section
from convcli.display.terminal import printable

_MOST_ROWS, _MOST_COLUMNS, _GAP = 10, 16, 3
_MARKS = {"": "", "padding": "·", "winner": "*"}
_LEGEND = {"padding": "· marks padding.", "winner": "* marks the winner."}
# Mid tones, which read on a light and on a dark background alike.
_WARM, _COOL = ("", "color(137)", "color(173)", "color(166)"), ("", "color(67)", "color(32)", "color(33)")
_SHADES = " .:-=+*#%@"


class _Drawn(NamedTuple):
    table: Table
    width: int
    marks: set[Mark]


def draw(section: Section, stream: TextIO, width: int, colour: bool) -> list[str]:
    """Print the section's tables, and return the legend that they need."""
    console = Console(
        file=stream,
        width=width,
        force_terminal=colour,
        color_system="256" if colour else None,
        highlight=False,
        markup=False,
        emoji=False,
    )
    if isinstance(section.figure, Listing):
        console.print(_listing(section.figure))
    elif isinstance(section.figure, Preview):
        console.print(_preview(section.figure.pixels(min(width, 80)), colour))
    drawn = [_matrix(matrix, width) for matrix in section.matrices]
    for shelf in _shelves(drawn, width):
        _print_side_by_side(console, shelf)
    legend = [words for mark, words in _LEGEND.items() if any(mark in each.marks for each in drawn)]
    return [" ".join(legend)] * bool(legend)


def number_format(values: Sequence[float]) -> Callable[[float], str]:
    """One way to write all of a table's numbers, so that their points line up."""
    finite = [abs(value) for value in values if math.isfinite(value)]
    largest = max(finite, default=0)
    if all(value == int(value) for value in finite) and (largest < 1e15 or all(type(value) is int for value in values)):
        return lambda value: str(int(value)) if math.isfinite(value) else str(value)
    if not 1e-3 <= largest < 1e9:
        return lambda value: f"{value:.3e}" if value else "0"
    most = max(1, 3 - math.floor(math.log10(largest)))
    enough = (
        places
        for places in range(1, most + 3)
        if all(abs(round(value, places) - value) <= 2e-7 * value for value in finite)
    )
    places = next(enough, most)
    return lambda value: f"{value:.0e}" if 0 < abs(value) < 0.5 * 10**-places else f"{value + 0:.{places}f}"


def _corners(size: int, most: int) -> list[int | None]:
    """The indices to show, with None where some are left out."""
    if size <= most:
        return list(range(size))
    return [*range((most + 1) // 2), None, *range(size - most // 2, size)]


def _matrix(matrix: Matrix, room: int) -> _Drawn:
    high, wide = matrix.shape
    rows = _corners(high, _MOST_ROWS if high <= _MOST_ROWS else 6)
    most = wide if wide <= _MOST_COLUMNS else 10
    columns = [column for column in _corners(wide, most) if column is not None]
    cells = {(row, column): matrix.cell(row, column) for row in rows if row is not None for column in columns}
    texts = _texts(cells)
    labels = ["⋮" if row is None else matrix.row_label(row) for row in rows]
    headers = {column: matrix.column_label(column).split("\n") for column in columns}
    widths: dict[int | None, int] = {None: 1}
    for column in columns:
        words = [*headers[column], *(texts[row, column].plain for row in rows if row is not None)]
        widths[column] = max(map(len, words))
    margin = max(map(len, [matrix.corner, *labels]))
    while (width := margin + sum(widths[column] + 2 for column in _corners(wide, most))) > room and most > 1:
        most -= 1
    table = Table(
        box=None, padding=(0, 0, 0, 2), pad_edge=False, header_style="dim", title_justify="left", title_style="italic"
    )
    table.title = Text(matrix.title, "italic") if matrix.title else None
    margin += max(0, len(matrix.title) - width)
    table.add_column(Text(matrix.corner), justify="right", style="dim", width=margin, no_wrap=True)
    shown, group = _corners(wide, most), None
    for place in shown:
        *above, label = ["…"] if place is None else headers[place]
        table.add_column(
            Text("\n".join([*above * (above != group), label])), justify="right", width=widths[place], overflow="fold"
        )
        group = above
    for row, label in zip(rows, labels, strict=True):
        gap = Text("⋮" if row is None else "…", "dim")
        table.add_row(Text(label), *(gap if row is None or place is None else texts[row, place] for place in shown))
    marks = {mark for (_, column), (_, mark) in cells.items() if column in shown}
    return _Drawn(table, max(width, len(matrix.title)), marks)


def _texts(cells: dict[tuple[int, int], Cell]) -> dict[tuple[int, int], Text]:
    values = [value for value, mark in cells.values() if mark != "padding" and math.isfinite(value)]
    written = number_format([value for value, _ in cells.values()])
    low, high = min(values, default=0), max(values, default=0)
    base = min(max(0, low), high)  # the value nearest to zero
    reach = max(high - base, base - low)

    def text(value: float, mark: str) -> Text:
        heat = round(3 * abs(value - base) / reach) if reach and mark != "padding" and math.isfinite(value) else 0
        style = {"padding": "dim", "winner": "bold underline"}.get(mark, "")
        words = "" if mark == "padding" and value == -math.inf else written(value)
        return Text(_MARKS[mark] + words, f"{style} {(_WARM if value > 0 else _COOL)[heat]}".strip())

    return {place: text(*cell) for place, cell in cells.items()}


def _shelves(drawn: list[_Drawn], room: int) -> Iterator[list[_Drawn]]:
    shelf: list[_Drawn] = []
    for each in drawn:
        if shelf and sum(other.width + _GAP for other in shelf) + each.width > room:
            yield shelf
            shelf = []
        shelf.append(each)
    if shelf:
        yield shelf


def _print_side_by_side(console: Console, shelf: list[_Drawn]) -> None:
    blocks = [console.render_lines(each.table, console.options.update(width=each.width)) for each in shelf]
    segments = []
    for index in range(max(map(len, blocks))):
        for each, lines in zip(shelf, blocks, strict=True):
            segments += lines[index] if index < len(lines) else [Segment(" " * each.width)]
            segments.append(Segment.line() if each is shelf[-1] else Segment(" " * _GAP))
    console.print(Segments(segments), crop=False)


def _listing(listing: Listing) -> Table:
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


def _preview(pixels: list[list[tuple[int, int, int]]], colour: bool) -> Segments:
    """Two pixels to a character: its upper half block and its background, or without colour a shade."""
    segments = []
    for upper, lower in zip(pixels[::2], [*pixels[1::2], pixels[-1]], strict=False):
        for top, bottom in zip(upper, lower, strict=True):
            if colour:
                segments.append(
                    Segment("▀", Style(color=f"rgb{top}".replace(" ", ""), bgcolor=f"rgb{bottom}".replace(" ", "")))
                )
            else:
                segments.append(Segment(_SHADES[(sum(top) + sum(bottom)) * len(_SHADES) // 1531]))
        segments.append(Segment.line())
    return Segments(segments)
