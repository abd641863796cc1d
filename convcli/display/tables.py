"""Drawing a section's matrices, listing, picture and working with rich.

Rich would crop or fold a cell that does not fit. So every column is given its width, and a table that is too wide loses
whole columns instead. All text is passed as `Text`, which rich never reads as markup.
"""

import io
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from rich import box
from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from convcli.display.document import CellText, Highlight, Listing, Matrix, Section, Sentence
from convcli.display.numbers import cell_formatter
from convcli.display.palette import MID_TONES, ROLE_COLOURS, Role
from convcli.display.screen import Screen
from convcli.display.selection import by_importance, with_ellipses

_ROWS_WHEN_CUT = 6
_ROWS_AROUND_HIGHLIGHT = 9
_COLUMNS_WHEN_CUT = 12
_MAX_MARGIN = 4  # columns on each side of the highlighted ones
_LINES_ABOVE_CELLS = 4  # the title, the header and two borders
_HANGING_INDENT = "    "
_MAX_UNBROKEN_WORD = 24  # A longer word, such as a tensor's name, may be folded. No number is this long.
_MAX_PICTURE_WIDTH = 80
_SHADES = " .:-=+*#%@"  # from black to white
_MARK_LEGENDS = {
    "padding": "· marks padding, a border of extra cells.",
    "winner": "* marks the value that is chosen from its window.",
}
_ASCII_RULES = box.Box(str(box.HORIZONTALS).replace("─", "-"), ascii=True)

RGB = tuple[int, int, int]


class Drawn(NamedTuple):
    """Something for rich to print, with the width that it needs."""

    renderable: RenderableType
    width: int


def section_lines(section: Section, screen: Screen) -> tuple[list[str], list[str]]:
    """Draw a section's listing, picture, matrices and working. Return their lines, and the legend that they need."""
    parts = []
    legend: list[str] = []
    if section.listing:
        table, left_out = _listing_table(section.listing, screen)
        parts.append(table)
        legend += section.listing.legend
        if left_out:
            legend.append(f"A wider terminal would also show: {', '.join(left_out)}.")
    if section.picture:
        parts.append(_picture(section.picture(min(screen.width, _MAX_PICTURE_WIDTH)), screen))
    if section.matrices:
        matrices = _read_matrices(section, screen)
        parts += _side_by_side(matrices, section.signs, screen)
        legend += [sentence for matrix in matrices for sentence in matrix.legend]
    lines = [line for part in parts for line in _render(part, screen)]
    for sentence in section.working:
        lines += _sentence_lines(sentence, screen)
    return lines, legend


def fit_side_by_side(section: Section, screen: Screen) -> bool:
    """Whether all of a section's matrices fit in one row."""
    return len(_side_by_side(_read_matrices(section, screen), section.signs, screen)) == 1


def _render(drawn: Drawn, screen: Screen) -> list[str]:
    colours: Any = "truecolor" if os.environ.get("COLORTERM") in ("truecolor", "24bit") else "256"
    text = io.StringIO()
    console = Console(
        file=text,
        width=drawn.width,
        height=1,  # Without a height, rich ignores the width in a dumb terminal.
        color_system=colours if screen.has_colour else None,
        force_jupyter=False,
        legacy_windows=False,
    )
    console.print(drawn.renderable)
    return [line.rstrip(" ") for line in text.getvalue().splitlines()]


def _frame(screen: Screen) -> box.Box:
    return box.ASCII2 if screen.is_ascii else box.ROUNDED


# Matrices.


class ShownMatrix:
    """The part of a matrix that may be shown. Its cells are read once, and it can then be drawn at several widths."""

    def __init__(self, matrix: Matrix, screen: Screen) -> None:
        self.matrix = matrix
        self.screen = screen
        self.highlight = matrix.highlight or Highlight((), ())
        limit = _ROWS_AROUND_HIGHLIGHT if 0 < len(self.highlight.rows) <= _ROWS_AROUND_HIGHLIGHT else _ROWS_WHEN_CUT
        rows = by_importance(matrix.shape[0], self.highlight.rows, limit, margin=1)
        self.rows = with_ellipses(rows, matrix.shape[0])
        self.cells = {(row, column): matrix.cell(row, column) for row in rows for column in self._columns(_MAX_MARGIN)}
        self.texts: dict[tuple[int, int], CellText] = {}

    @property
    def legend(self) -> list[str]:
        marks = set() if self.matrix.is_formatted else {mark for _, mark in self.cells.values()}
        return [*self.matrix.legend, *(sentence for mark, sentence in _MARK_LEGENDS.items() if mark in marks)]

    def format_like(self, cells: Sequence[Any]) -> None:
        """Write the cells in a number format that suits all of these `cells`."""
        if self.matrix.is_formatted:
            self.texts = self.cells
            return
        format_cell = cell_formatter(cells, shows_size=not self.matrix.role)
        for (row, column), cell in self.cells.items():
            self.texts[row, column] = format_cell(cell)._replace(is_marked=self.highlight.marks(row, column))

    def draw(self, margin: int, max_width: int) -> Drawn:
        """Draw the title and the table, with as many columns as fit. One column is shown even if it does not."""
        columns = self._columns(margin)
        table = self._table(columns)
        while table.width > max_width and len(columns) > 1:
            columns.pop()
            table = self._table(columns)
        if not self.matrix.title:
            return table
        title = Text(self.screen.spell(self.matrix.title), f"bold {MID_TONES.get(self.matrix.role, '')}")
        return Drawn(Group(title, table.renderable), max(table.width, min(title.cell_len, max_width)))

    def _columns(self, margin: int) -> list[int]:
        return by_importance(self.matrix.shape[1], self.highlight.columns, _COLUMNS_WHEN_CUT, margin)

    def _table(self, shown_columns: list[int]) -> Drawn:
        """The frame has the rows' labels on the left. On the right are two grids: the columns' labels and the cells."""
        matrix = self.matrix
        columns = with_ellipses(shown_columns, matrix.shape[1])
        header = self._header(columns)
        body = [[self._cell(row, column) for column in columns] for row in self.rows]
        widths = [max(len(cell.text) for cell in column) for column in zip(*header, *body, strict=True)]
        row_labels = [self.screen.spell("…" if row is None else matrix.row_label(row)) for row in self.rows]
        label_width = max(map(len, [matrix.corner, *row_labels]))

        table = Table(box=_frame(self.screen), padding=0, header_style="", border_style=_border_style(matrix.role))
        table.add_column(_labels([matrix.corner], label_width), width=label_width + 2)
        table.add_column(_grid(header, widths, matrix.role), width=sum(widths) + 2 * len(widths))
        table.add_row(_labels(row_labels, label_width), _grid(body, widths, matrix.role))
        return Drawn(table, sum(column.width or 0 for column in table.columns) + 3)

    def _header(self, columns: list[int | None]) -> list[list[CellText]]:
        """Give the columns' labels and, above them, any names of groups. A group is named over its first column."""
        groups = []
        labels = []
        previous_group = ""
        for column in columns:
            group, _, label = ("…" if column is None else self.matrix.column_label(column)).rpartition("\n")
            groups.append(CellText("" if group == previous_group else group, "dim"))
            labels.append(CellText(self.screen.spell(label), "dim"))
            previous_group = group
        return [groups, labels] if any(group.text for group in groups) else [labels]

    def _cell(self, row: int | None, column: int | None) -> CellText:
        if row is None:
            cell = CellText("" if column is None else "…", "dim")
        elif column is None:
            cell = CellText("…", "dim")
        else:
            cell = self.texts[row, column]
        return cell._replace(text=self.screen.spell(cell.text))


def _read_matrices(section: Section, screen: Screen) -> list[ShownMatrix]:
    matrices = [ShownMatrix(matrix, screen) for matrix in section.matrices]
    all_cells = [cell for matrix in matrices for cell in matrix.cells.values()]
    for matrix in matrices:
        matrix.format_like(all_cells if section.alike else list(matrix.cells.values()))
    return matrices


def _text_style(role: Role) -> str:
    return f"bold {MID_TONES[role]}" if role else ""


def _border_style(role: Role) -> str:
    return MID_TONES.get(role, "dim")


def _labels(texts: Sequence[str], width: int) -> Text:
    return Text("\n".join(f" {text:>{width}}" for text in texts), "dim")


def _grid(rows: list[list[CellText]], widths: list[int], role: Role) -> Table:
    """Each cell has room for a bracket on both sides. One pair of brackets goes around neighbours that are marked."""
    grid = Table.grid(*(Column(width=width + 2, no_wrap=True) for width in widths))
    for cells in rows:
        is_marked = [False, *(cell.is_marked for cell in cells), False]
        texts = []
        for index, (cell, width) in enumerate(zip(cells, widths, strict=True)):
            if cell.is_marked:
                before = " " if is_marked[index] else "["
                after = " " if is_marked[index + 2] else "]"
                colours = ROLE_COLOURS[role]
                texts.append(Text(f"{before}{cell.text:>{width}}{after}", f"bold {colours.ink} on {colours.tint}"))
            else:
                texts.append(Text(f" {cell.text:>{width}} ", cell.style))
        grid.add_row(*texts)
    return grid


def _side_by_side(matrices: list[ShownMatrix], signs: Sequence[str], screen: Screen) -> list[Drawn]:
    """Put matrices in as few rows as possible. Within those, show as much as possible around their highlights."""
    gaps = [f" {screen.spell(sign)} " for sign in signs] or ["  "] * (len(matrices) - 1)
    has_highlights = any(matrix.highlight.columns for matrix in matrices)
    margins = range(_MAX_MARGIN, 0, -1) if has_highlights else [0]
    rows = min((_in_rows(matrices, gaps, margin, screen.width) for margin in margins), key=len)
    return [_in_a_row(parts) for parts in rows]


def _in_rows(matrices: list[ShownMatrix], gaps: list[str], margin: int, width: int) -> list[list[Drawn]]:
    """Wrap tables into rows, as words are wrapped into lines. The `gaps` go between them."""
    rows: list[list[Drawn]] = [[]]
    for matrix, gap in zip(matrices, ["", *gaps], strict=True):
        table = matrix.draw(margin, width - len(gap.lstrip()))
        if rows[-1] and sum(part.width for part in rows[-1]) + len(gap) + table.width > width:
            rows.append([])
            gap = gap.lstrip()
        if gap:
            rows[-1].append(Drawn(Text("\n" * _LINES_ABOVE_CELLS + gap, "bold"), len(gap)))
        rows[-1].append(table)
    return rows


def _in_a_row(parts: list[Drawn]) -> Drawn:
    grid = Table.grid(*(Column(width=part.width, overflow="fold") for part in parts))
    grid.add_row(*(part.renderable for part in parts))
    return Drawn(grid, sum(part.width for part in parts))


# Listings.


def _listing_table(listing: Listing, screen: Screen) -> tuple[Drawn, list[str]]:
    """Draw a listing, and name the columns that are left out.

    To make room, it first loses its frame, then wraps its text, and then loses columns of numbers from the right.
    """
    rows = [[heading.split("\n") for heading in listing.header]]
    rows += [[[screen.spell(text)] for text in row] for row in listing.rows]
    columns = [list(column) for column in zip(*rows, strict=True)]
    widths = [max(cell_len(line) for cell in column for line in cell) for column in columns]
    min_widths = [*map(_min_text_width, columns[: listing.left_aligned]), *widths[listing.left_aligned :]]

    def width_of(column_widths: list[int], is_framed: bool) -> int:
        borders = 3 * len(column_widths) + 1 if is_framed else 2 * (len(column_widths) - 1)
        return sum(column_widths) + borders

    is_framed = width_of(min_widths if listing.is_prose else widths, is_framed=True) <= screen.width
    ellipsis = screen.spell("…")
    kept = len(columns)
    while width_of(min_widths, is_framed) > screen.width and kept > listing.left_aligned + 1:
        kept -= 1
        columns[kept:] = [[[ellipsis]] * len(rows)]
        widths[kept:] = min_widths[kept:] = [len(ellipsis)]
    while width_of(widths, is_framed) > screen.width and widths != min_widths:
        roomiest = max(range(len(widths)), key=lambda index: widths[index] - min_widths[index])
        widths[roomiest] -= 1

    table = Table(box=_frame(screen), border_style="dim")
    if not is_framed:
        table.box = _ASCII_RULES if screen.is_ascii else box.HORIZONTALS
        table.show_edge = False
        table.padding = (0, 1, 0, 0)
        table.pad_edge = False
    for index, (column, width) in enumerate(zip(columns, widths, strict=True)):
        justify: Any = "left" if index < listing.left_aligned else "right"
        table.add_column(Text("\n".join(column[0])), justify=justify, width=width, overflow="fold")
    for number, cells in enumerate(list(zip(*columns, strict=True))[1:], 1):
        label, *others = (Text(text) for (text,) in cells)
        label.stylize(_text_style(listing.roles.get(label.plain, "")))
        table.add_row(label, *others, end_section=number == len(listing.rows) - listing.totals)
    left_out = [heading.replace("-\n", "-").replace("\n", " ") for heading in listing.header[kept:]]
    return Drawn(table, width_of(widths, is_framed)), left_out


def _min_text_width(column: list[list[str]]) -> int:
    words = [word for cell in column for line in cell for word in line.split()]
    return min(max(map(cell_len, words), default=1), _MAX_UNBROKEN_WORD)


# Sentences and pictures.


def _sentence_lines(phrases: Sentence, screen: Screen) -> list[str]:
    """Draw a sentence with each number in the colour of its table. It is wrapped only at spaces."""
    text = Text.assemble(*((screen.spell(text), _text_style(role)) for text, role in phrases))
    width = screen.width if text.cell_len <= screen.width else screen.width - len(_HANGING_INDENT)
    first, *others = _render(Drawn(text, max(width, *map(len, text.plain.split()))), screen)
    return [first, *(_HANGING_INDENT + line for line in others)]


def _picture(pixels: list[list[RGB]], screen: Screen) -> Drawn:
    """Draw two rows of pixels in each line of text. If the number of rows is odd, the last one is used twice."""
    lines = []
    for top in range(0, len(pixels), 2):
        bottom = min(top + 1, len(pixels) - 1)
        pairs = zip(pixels[top], pixels[bottom], strict=True)
        lines.append(Text.assemble(*(_pixel_pair(upper, lower, screen) for upper, lower in pairs)))
    return Drawn(Text("\n", no_wrap=True).join(lines), screen.width)


def _pixel_pair(upper: RGB, lower: RGB, screen: Screen) -> tuple[str, str]:
    """Draw two pixels as one character: a half block on a background or, failing that, a shade for their mean."""
    if screen.has_colour and not screen.is_ascii:
        return "▀", "rgb({},{},{}) on rgb({},{},{})".format(*upper, *lower)
    brightness = sum(upper) + sum(lower)
    return _SHADES[brightness * len(_SHADES) // (6 * 255 + 1)], ""
