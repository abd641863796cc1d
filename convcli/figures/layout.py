"""Where everything in a figure goes, and how it looks at each step.

The layout is built from the inside out. Each table becomes a `LayoutBlock`, with coordinates from its own top left.
Blocks are then joined into panels, panels into equations, and equations into a `Sheet`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from convcli.figures.description import (
    AnimationStep,
    Box,
    BoxKey,
    BoxTable,
    Figure,
    Heading,
    Panel,
    Role,
    Sentence,
    Thumbnail,
    plain_text,
)
from convcli.figures.drawing import (
    BACKGROUND,
    BORDER_COLOUR,
    BOX_COLOUR,
    COLOURS,
    LABEL_SIZE,
    MUTED_COLOUR,
    NOTE_SIZE,
    NUMBER_SIZE,
    PADDING_LOOK,
    PANEL_TITLE_SIZE,
    TEXT_COLOUR,
    THUMBNAIL_NOTE,
    TITLE_SIZE,
    WORKING_SIZE,
    Bitmap,
    Drawing,
    Graphic,
    PlacedBox,
    Polyline,
    Rectangle,
    TextLine,
    text_line,
    text_width,
)

MARGIN = 32
BODY_TOP = MARGIN + 76  # below the figure's title and note

_LINE_HEIGHT = 29  # of the arithmetic below the panels
_LEGEND_LINE_HEIGHT = 21
_SIGN_WIDTH = 52
_EQUATION_GAP = 56
_SLIDE_ASPECT = 16 / 9
_STAGGER_PENALTY = 1.25  # An equation that starts at neither the top nor the left looks untidy, so must gain this much.

_PANEL_CONTENT_TOP = 64  # below a panel's title and note
_THUMBNAIL_SIDE = 200
_BOX_PITCH = 36  # the distance from one row to the next, and the least distance from one column to the next
_BOX_GAP = 3
_ELLIPSIS_PITCH = 20  # the room for the dots that stand for omitted rows or columns
_ROW_GROUP_GAP = 22
_COLUMN_GROUP_GAP = 10
_GROUP_NAME_HEIGHT = 16

FigureMark = Graphic | PlacedBox
"""Anything that is placed in a figure: a fixed graphic, or a box whose look depends on the step."""
PagedMark = tuple[int | None, FigureMark]
"""A mark with the number of the page that shows it, or with None if every page shows it."""


class Footprint(NamedTuple):
    """An area that nothing else may cover. It reaches up to the top of its block."""

    left: float
    right: float
    bottom: float


class Band(NamedTuple):
    """The place of one row or one column of a table."""

    start: int
    thickness: int

    @property
    def middle(self) -> float:
        return self.start + self.thickness / 2

    @property
    def end(self) -> int:
        return self.start + self.thickness


class LayoutBlock(NamedTuple):
    """A table, a panel or a group of equations, with coordinates from its own top left."""

    width: float
    height: float
    marks: list[PagedMark]
    sign_y: float = 0
    """The height at which a sign such as "=" stands beside the block."""
    footprints: Sequence[Footprint] = ()
    is_staggered: bool = False
    """One of its equations starts at neither the top nor the left."""

    def marks_at(self, x: float, y: float) -> list[PagedMark]:
        """Return the marks as they lie when the block's top left is at (x, y)."""
        return [(page, _moved(mark, x, y)) for page, mark in self.marks]


class Sheet:
    """A figure in which everything has its place: the title, then the equations, then one step's arithmetic."""

    def __init__(self, figure: Figure, is_still: bool = False) -> None:
        """Lay out the figure. A still picture needs room for the arithmetic of only one step."""
        self.figure = figure
        self.note = figure.note_with(PADDING_LOOK)
        steps = [figure.still] if is_still else figure.steps
        legend = [panel for panel in figure.panels() if panel.meaning]

        line_count = max(len(step.working) for step in steps)
        caption_width = max(text_width(step.caption, PANEL_TITLE_SIZE) for step in steps)
        min_width = max(
            1.1 * text_width(figure.title, TITLE_SIZE) + _SIGN_WIDTH + caption_width,
            text_width(self.note, NUMBER_SIZE),
            *(text_width(plain_text(line), WORKING_SIZE) for step in steps for line in step.working),
            *(text_width(f"{panel.title}: {panel.meaning}", NOTE_SIZE) for panel in legend),
        )
        text_height = line_count * _LINE_HEIGHT + len(legend) * _LEGEND_LINE_HEIGHT
        body = _arrange_equations(_equation_blocks(figure), min_width, BODY_TOP + text_height + 2 * MARGIN)

        self.working_top = BODY_TOP + body.height + 40
        self.width = round(max(body.width, min_width)) + 2 * MARGIN
        self.height = round(self.working_top + text_height - _LINE_HEIGHT / 2) + MARGIN
        divider_y = self.working_top - 24
        divider = Polyline([(MARGIN, divider_y), (self.width - MARGIN, divider_y)], BOX_COLOUR)
        self.marks = [
            *_on_every_page(_title_lines(figure.title, self.note)),
            *body.marks_at(MARGIN, BODY_TOP),
            *_on_every_page([divider, *_legend_lines(legend, self.working_top + line_count * _LINE_HEIGHT + 4)]),
        ]

    def drawing(self, step: AnimationStep, box_texts: Mapping[BoxKey, str]) -> Drawing:
        """Draw one step. A box that is in `box_texts` shows that text in place of its final value."""
        lit = step.lit
        shown_page = self.figure.page_of(step)
        graphics: list[Graphic] = []
        letters: list[Graphic] = []
        for page, mark in self.marks:
            if page not in (None, shown_page):
                continue
            if isinstance(mark, PlacedBox):
                graphics += _draw_box(mark, mark.key in lit, mark.key in step.winner, box_texts)
                if mark.key in step.letters:
                    letters += _draw_letter(mark, step.letters[mark.key])
            else:
                graphics.append(mark)
        graphics += [*letters, *self._working_lines(step.working)]
        if step.caption:
            graphics.append(
                text_line(self.width - MARGIN, MARGIN + 12, step.caption, PANEL_TITLE_SIZE, MUTED_COLOUR, anchor="end")
            )
        arithmetic = " ".join(f"{plain_text(line).removesuffix('.')}." for line in step.working)
        description = f"{self.figure.title}: {self.note}. {arithmetic}"
        return Drawing(self.width, self.height, graphics, description)

    def _working_lines(self, sentences: list[Sentence]) -> Iterator[TextLine]:
        """Place a step's arithmetic below the equations."""
        for index, sentence in enumerate(sentences):
            parts = tuple((text, COLOURS[role].ink) for text, role in sentence)
            yield TextLine(MARGIN, self.working_top + index * _LINE_HEIGHT, parts, WORKING_SIZE)


def _legend_lines(panels: list[Panel], top: float) -> Iterator[TextLine]:
    for index, panel in enumerate(panels):
        parts = ((panel.title, COLOURS[panel.role].ink), (f": {panel.meaning}", MUTED_COLOUR))
        yield TextLine(MARGIN, top + index * _LEGEND_LINE_HEIGHT, parts, NOTE_SIZE)


def _title_lines(title: str, note: str) -> list[Graphic]:
    """Place a figure's title, and the note below it."""
    return [
        text_line(MARGIN, MARGIN + 10, title, TITLE_SIZE, bold=True),
        text_line(MARGIN, MARGIN + 40, note, NUMBER_SIZE, MUTED_COLOUR),
    ]


def titled_drawing(title: str, notes: list[str], width: float, height: float, graphics: list[Graphic]) -> Drawing:
    """Finish a drawing whose graphics fill `width` by `height`. The first note goes above them, and the rest below."""
    subtitle, *legend = notes
    bottom = BODY_TOP + height
    legend_lines = [
        text_line(MARGIN, bottom + (index + 1) * _LEGEND_LINE_HEIGHT, line, NOTE_SIZE, MUTED_COLOUR)
        for index, line in enumerate(legend)
    ]
    title_width = 1.1 * text_width(title, TITLE_SIZE)  # Bold text is wider.
    width = max(
        width, title_width, text_width(subtitle, NUMBER_SIZE), *(text_width(line, NOTE_SIZE) for line in legend)
    )
    return Drawing(
        width=round(width) + 2 * MARGIN,
        height=round(bottom) + len(legend) * _LEGEND_LINE_HEIGHT + MARGIN,
        graphics=[*_title_lines(title, subtitle), *graphics, *legend_lines],
        description=f"{title}: {subtitle}. {' '.join(legend)}",
    )


def _draw_box(box: PlacedBox, is_lit: bool, is_winner: bool, box_texts: Mapping[BoxKey, str]) -> list[Graphic]:
    colours = COLOURS[box.role]
    rectangle = box.rectangle
    final_text, text_colour = box.text.parts[0]
    if is_winner:
        rectangle = rectangle._replace(fill=colours.ink, outline=colours.ink)
        text_colour = BACKGROUND
    elif is_lit:
        rectangle = rectangle._replace(fill=colours.tint, outline=colours.outline)
        text_colour = TEXT_COLOUR
    text = box_texts.get(box.key, final_text)
    return [rectangle, box.text._replace(parts=((text, text_colour),))]


def _draw_letter(box: PlacedBox, letter: str) -> list[Graphic]:
    """Draw a small tag on the top left corner of a box."""
    width = round(text_width(letter, LABEL_SIZE)) + 7
    tag = Rectangle(box.rectangle.x - 3, box.rectangle.y - 4, width, 14, COLOURS[box.role].ink)
    return [tag, text_line(tag.x + width / 2, tag.y + 6, letter, LABEL_SIZE, BACKGROUND, anchor="middle", bold=True)]


# Equations.


def _equation_blocks(figure: Figure) -> list[LayoutBlock]:
    """Lay out each equation by itself. The thumbnails, if there are any, come first."""
    written_widths = _written_widths(figure.steps)
    equations = [
        [_panel_block(part, written_widths) if isinstance(part, Panel) else part for part in parts]
        for parts in figure.equations
    ]
    if figure.thumbnails:
        first, *others = map(_thumbnail_block, figure.thumbnails)
        equations.insert(0, [first, "→", *others] if others else [first])
    return [_equation_block(parts) for parts in equations]


def _written_widths(steps: list[AnimationStep]) -> dict[str, float]:
    """For each tensor's name, measure the widest text that any step writes into one of its boxes."""
    widths: dict[str, float] = {}
    for step in steps:
        for key, text in step.writes.items():
            tensor = key[0]
            widths[tensor] = max(widths.get(tensor, 0), text_width(text, NUMBER_SIZE))
    return widths


def _equation_block(parts: Sequence[LayoutBlock | str]) -> LayoutBlock:
    """Put panels and signs in a row. The panels' tops are level, and the signs are at the middle of the shortest."""
    panels = [part for part in parts if isinstance(part, LayoutBlock)]
    sign_y = min(panel.sign_y for panel in panels)
    marks = []
    footprints = []
    x = 0.0
    for part in parts:
        if isinstance(part, LayoutBlock):
            marks += part.marks_at(x, 0)
            footprints.append(Footprint(x - _SIGN_WIDTH, x + part.width, part.height))
            x += part.width
        else:
            marks += _on_every_page(_draw_sign(part, x + _SIGN_WIDTH / 2 + 2, sign_y))
            x += _SIGN_WIDTH if part else _SIGN_WIDTH / 2
    return LayoutBlock(x, max(panel.height for panel in panels), marks, footprints=footprints)


def _draw_sign(sign: str, x: float, y: float) -> list[Graphic]:
    if sign != "→":
        return [text_line(x, y, sign, TITLE_SIZE, MUTED_COLOUR, anchor="middle")]
    shaft = Polyline([(x - 12, y), (x + 12, y)], MUTED_COLOUR)
    head = Polyline([(x + 6, y - 6), (x + 12, y), (x + 6, y + 6)], MUTED_COLOUR)
    return [shaft, head]


def _arrange_equations(equations: list[LayoutBlock], min_width: float, other_height: float) -> LayoutBlock:
    """Put each equation beside or below the earlier ones, in the way that lets a slide show the figure largest.

    The rest of the figure is `min_width` wide, and adds `other_height` to the height of the equations.
    """
    candidates = equations[:1]
    for equation in equations[1:]:
        candidates = [_add_equation(block, equation, x) for block in candidates for x in _left_edges_to_try(block)]

    def cost(block: LayoutBlock) -> tuple[float, float]:
        slide_width = max(block.width, min_width, _SLIDE_ASPECT * (block.height + other_height))
        if block.is_staggered:
            slide_width *= _STAGGER_PENALTY
        return slide_width, block.width * block.height

    return min(candidates, key=cost)


def _left_edges_to_try(block: LayoutBlock) -> list[float]:
    """A further equation may start at the block's left edge, or to the right of any of its panels."""
    return [0, *(footprint.right + _EQUATION_GAP for footprint in block.footprints)]


def _add_equation(block: LayoutBlock, equation: LayoutBlock, x: float) -> LayoutBlock:
    """Return the block with an equation added at `x`, as high up as the panels above it allow."""
    right = x + equation.width
    bottoms_above = [
        other.bottom for other in block.footprints if other.right > x and other.left < right + _EQUATION_GAP
    ]
    y = max(bottoms_above) + _EQUATION_GAP / 2 if bottoms_above else 0
    bottom = y + equation.height
    marks = block.marks + equation.marks_at(x, y)
    if x > 0:
        divider_x = x - _EQUATION_GAP / 2
        marks.append((None, Polyline([(divider_x, y), (divider_x, bottom)], BOX_COLOUR)))
    return LayoutBlock(
        max(block.width, right),
        max(block.height, bottom),
        marks,
        footprints=[*block.footprints, Footprint(x, right, bottom)],
        is_staggered=block.is_staggered or (x > 0 and y > 0),
    )


# Panels.


def _panel_block(panel: Panel, written_widths: Mapping[str, float]) -> LayoutBlock:
    """Lay out a panel's title, its note and its pages. The pages all lie in the same place."""
    column_pitch = _column_pitch(panel, written_widths)
    row_labels = [row.label for page in panel.pages for row in page.rows if row]
    left = max(text_width(label, LABEL_SIZE) for label in row_labels) + 7
    tables = [_table_block(page, panel.role, round(left), column_pitch) for page in panel.pages]

    title = text_line(left, 10, panel.title, PANEL_TITLE_SIZE, COLOURS[panel.role].ink, bold=True)
    note = text_line(left, 31, panel.note, NOTE_SIZE, MUTED_COLOUR)
    marks = _on_every_page([title, note])
    if len(tables) == 1:
        marks += tables[0].marks
    else:
        marks += [(page, mark) for page, table in enumerate(tables) for _, mark in table.marks]

    title_width = 1.08 * text_width(panel.title, PANEL_TITLE_SIZE)  # Bold text is wider.
    width = max(tables[0].width, left + title_width, left + text_width(panel.note, NOTE_SIZE))
    return LayoutBlock(width, max(table.height for table in tables), marks, tables[0].sign_y)


def _column_pitch(panel: Panel, written_widths: Mapping[str, float]) -> int:
    """Choose a distance between columns that leaves room for every label, and for every number at every step."""
    boxes = list(panel.every_box())
    tensor = boxes[0].key[0]
    number_width = max(written_widths.get(tensor, 0), *(text_width(box.text, NUMBER_SIZE) for box in boxes))
    label_widths = [text_width(column.label, LABEL_SIZE) + 8 for column in panel.pages[0].columns if column]
    return round(max(_BOX_PITCH, number_width + 14, *label_widths))


def _thumbnail_block(thumbnail: Thumbnail) -> LayoutBlock:
    """Lay out the whole input or output, with a frame around the part that the panels show."""
    rows, columns = thumbnail.pixels.shape[:2]
    width = columns * _THUMBNAIL_SIDE / max(rows, columns)
    height = rows * _THUMBNAIL_SIDE / max(rows, columns)
    y = _PANEL_CONTENT_TOP
    bitmap = Bitmap(0, y, width, height, thumbnail.pixels.astype(np.uint8))

    left, top, right, bottom = np.multiply(thumbnail.crop, (width, height, width, height)).tolist()
    frame_width = max(right - left, 10)
    frame_height = max(bottom - top, 10)
    frame_x = (left + right - frame_width) / 2
    frame_y = y + (top + bottom - frame_height) / 2
    frame = Rectangle(frame_x, frame_y, frame_width, frame_height, None, COLOURS[thumbnail.role].outline)
    halo = Rectangle(frame_x - 2, frame_y - 2, frame_width + 4, frame_height + 4, None, BACKGROUND)

    title = text_line(0, 10, thumbnail.title, PANEL_TITLE_SIZE, COLOURS[thumbnail.role].ink, bold=True)
    note = text_line(0, 31, THUMBNAIL_NOTE, NOTE_SIZE, MUTED_COLOUR)
    marks = _on_every_page([title, note, bitmap, halo, frame])
    return LayoutBlock(_THUMBNAIL_SIDE, y + height, marks, y + height / 2)


# Tables.


def _table_block(table: BoxTable, role: Role, left: int, column_pitch: int) -> LayoutBlock:
    """Lay out one page of a panel, with its first column at `left`."""
    top = _PANEL_CONTENT_TOP
    for headings in (table.rows, table.columns):
        if _has_groups(headings):
            top += _GROUP_NAME_HEIGHT
    columns = _bands(table.columns, left, column_pitch, _COLUMN_GROUP_GAP)
    rows = _bands(table.rows, top, _BOX_PITCH, _ROW_GROUP_GAP)

    marks: list[FigureMark] = [*_table_labels(table, rows, columns)]
    for row, row_heading, boxes in zip(rows, table.rows, table.boxes, strict=True):
        for column, column_heading, box in zip(columns, table.columns, boxes, strict=True):
            if box:
                marks.append(_place_box(box, role, row, column))
            elif row_heading or column_heading:
                marks += _ellipsis(column.middle, row.middle, is_horizontal=row_heading is not None)
    bottom = rows[-1].end
    return LayoutBlock(columns[-1].end, bottom, _on_every_page(marks), (top + bottom) / 2)


def _table_labels(table: BoxTable, rows: list[Band], columns: list[Band]) -> Iterator[TextLine]:
    """Place the labels of a table's rows and columns, and the names of their groups.

    Above the table come the columns' labels, then the name of the first group of rows, then the groups of columns.
    """
    left = columns[0].start
    top = rows[0].start
    for column, heading in zip(columns, table.columns, strict=True):
        if heading:
            yield text_line(column.middle, top - 10, heading.label, LABEL_SIZE, MUTED_COLOUR, anchor="middle")
    for row, heading in zip(rows, table.rows, strict=True):
        if heading:
            yield text_line(left - 6, row.middle, heading.label, LABEL_SIZE, MUTED_COLOUR, anchor="end")

    above_labels = top - 26
    column_groups_y = above_labels - _GROUP_NAME_HEIGHT if _has_groups(table.rows) else above_labels
    for name, x in _group_starts(table.columns, columns):
        yield text_line(x, column_groups_y, name, LABEL_SIZE, MUTED_COLOUR)
    for name, y in _group_starts(table.rows, rows):
        yield text_line(left, above_labels if y == top else y - 10, name, LABEL_SIZE, MUTED_COLOUR)


def _place_box(box: Box, role: Role, row: Band, column: Band) -> PlacedBox:
    rectangle = Rectangle(column.start, row.start, column.thickness, row.thickness, BOX_COLOUR)
    text_colour = TEXT_COLOUR
    if box.is_padding:
        rectangle = rectangle._replace(fill=BACKGROUND, outline=BORDER_COLOUR, dashed=True)
        text_colour = MUTED_COLOUR
    number = text_line(column.middle, row.middle, box.text, NUMBER_SIZE, text_colour, anchor="middle")
    return PlacedBox(box.key, role, rectangle, number)


def _bands(headings: list[Heading | None], start: int, pitch: int, group_gap: int) -> list[Band]:
    """Place a table's rows, or its columns, one after another from `start`."""
    bands = []
    group = next(heading.group for heading in headings if heading)
    for heading in headings:
        if heading and heading.group != group:
            start += group_gap
            group = heading.group
        room = pitch if heading else _ELLIPSIS_PITCH
        bands.append(Band(start, room - _BOX_GAP))
        start += room
    return bands


def _has_groups(headings: list[Heading | None]) -> bool:
    return any(heading and heading.group for heading in headings)


def _group_starts(headings: list[Heading | None], bands: list[Band]) -> Iterator[tuple[str, int]]:
    """Yield the name of each group of rows or columns, and the place where the group starts."""
    group = ""
    for heading, band in zip(headings, bands, strict=True):
        if heading and heading.group and heading.group != group:
            group = heading.group
            yield group, band.start


def _ellipsis(x: float, y: float, is_horizontal: bool) -> list[Rectangle]:
    centres = [(x + offset, y) if is_horizontal else (x, y + offset) for offset in (-5, 0, 5)]
    return [Rectangle(dot_x - 1, dot_y - 1, 2, 2, BORDER_COLOUR) for dot_x, dot_y in centres]


# Marks.


def _on_every_page(marks: Iterable[FigureMark]) -> list[PagedMark]:
    return [(None, mark) for mark in marks]


def _moved(mark: FigureMark, dx: float, dy: float) -> FigureMark:
    if isinstance(mark, PlacedBox):
        return mark._replace(rectangle=_moved(mark.rectangle, dx, dy), text=_moved(mark.text, dx, dy))  # type: ignore[arg-type]
    if isinstance(mark, Polyline):
        return mark._replace(points=[(x + dx, y + dy) for x, y in mark.points])
    return mark._replace(x=mark.x + dx, y=mark.y + dy)
