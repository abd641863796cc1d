"""Where everything in a figure goes, and how it looks at each step."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count, groupby
from typing import NamedTuple

import numpy as np

from convcli.figures.description import Box, Figure, Heading, Key, Panel, Role, Sentence, Step, Table, Thumbnail, spoken
from convcli.figures.drawing import (
    COLOURS,
    HEADING,
    INK,
    LABEL,
    NOTE,
    NUMBER,
    PAPER,
    QUIET,
    RULE,
    TILE,
    TITLE,
    WORKING,
    Drawing,
    Picture,
    Rectangle,
    Shape,
    Stroke,
    Text,
    Tile,
    text,
    width_of,
)

MARGIN, LINE = 32, 29

_SIGN_WIDTH, _BETWEEN = 52, 56
_SLIDE = 16 / 9
_UNTIDY = 1.25  # An equation that starts at neither the top nor the left must gain this much.


class Sheet:
    def __init__(self, figure: Figure, is_still: bool = False) -> None:
        """A still picture needs room for only one step's working."""
        self.figure = figure
        every_step = [figure.still] if is_still else [*figure.steps, *figure.answers.values()]
        widest: dict[object, float] = {}
        for key, words in (each for step in figure.steps for each in step.writes.items()):
            widest[key[0]] = max(widest.get(key[0], 0), width_of(words, NUMBER))
        numbers = count()
        equations = [
            [panel_block(each, next(numbers), widest) if isinstance(each, Panel) else each for each in parts]
            for parts in figure.equations
        ]
        if figure.thumbnail:
            equations[0][:0] = [thumbnail_block(figure.thumbnail), "→"]
        lines = max(len(step.working) for step in every_step)
        said = [spoken(line) for step in every_step for line in step.working]
        is_padded = any(box.is_padding for box in figure.every_box())
        note = figure.note + "; dashed cells are padding" * is_padded
        least = max(width_of(note, NUMBER), *(width_of(line, WORKING) for line in said))
        top = MARGIN + 76
        body = _arranged([_equation(each) for each in equations], least, top + lines * LINE + 2 * MARGIN)
        self.marks = [(None, mark) for mark in heading(figure.title, note)] + body.at(MARGIN, top)
        self.working_top = top + body.height + 40
        self.width = round(max(body.width, least)) + 2 * MARGIN
        self.height = round(self.working_top + (lines - 0.5) * LINE) + MARGIN
        self.marks.append((None, Stroke([(x, self.working_top - 24) for x in (MARGIN, self.width - MARGIN)], TILE)))

    def page_of(self, step: Step) -> int:
        lit = step.lit
        pages = [page for page, mark in self.marks if page is not None and isinstance(mark, Tile) and mark.key in lit]
        return max(pages, key=pages.count, default=0)

    def drawing(self, step: Step, texts: Mapping[Key, str]) -> Drawing:
        """`texts` stand in for the boxes' own."""
        shapes: list[Shape] = []
        lit, shown = step.lit, self.page_of(step)
        for mark in (mark for page, mark in self.marks if page in (None, shown)):
            if isinstance(mark, Tile):
                shapes += _styled(mark, mark.key in lit, mark.key in step.winner, texts)
            else:
                shapes.append(mark)
        said = ". ".join(map(spoken, step.working))
        description = f"{self.figure.title}: {self.figure.note}. {said}"
        return Drawing(self.width, self.height, [*shapes, *self.working(step.working)], description)

    def working(self, lines: list[Sentence]) -> Iterator[Text]:
        for index, line in enumerate(lines):
            parts = tuple((words, COLOURS[role].ink) for words, role in line)
            yield Text(MARGIN, self.working_top + index * LINE, parts, WORKING)


def heading(title: str, note: str) -> list[Shape]:
    return [text(MARGIN, MARGIN + 10, title, TITLE, bold=True), text(MARGIN, MARGIN + 40, note, NUMBER, QUIET)]


def _styled(tile: Tile, is_lit: bool, has_won: bool, texts: Mapping[Key, str]) -> list[Shape]:
    rectangle, (words, colour), colours = tile.rectangle, tile.text.parts[0], COLOURS[tile.role]
    if has_won:
        rectangle, colour = rectangle._replace(fill=colours.ink, outline=colours.ink), PAPER
    elif is_lit:
        rectangle, colour = rectangle._replace(fill=colours.tint, outline=colours.outline), INK
    return [rectangle, tile.text._replace(parts=((texts.get(tile.key, words), colour),))]


def _arranged(equations: list[Block], least_width: float, other_height: float) -> Block:
    """Each equation beside or below those before it, in the way that lets a slide show them largest."""
    choices = equations[:1]
    for equation in equations[1:]:
        choices = [_joined(block, equation, x) for block in choices for x in _places_beside(block)]

    def slide_width(block: Block) -> tuple[float, float]:
        needed = max(block.width, least_width, _SLIDE * (block.height + other_height))
        return needed * (_UNTIDY if block.is_staggered else 1), block.width * block.height

    return min(choices, key=slide_width)


def _places_beside(block: Block) -> list[float]:
    return [0, *(right + _BETWEEN for _, right, _ in block.panels)]


def _joined(block: Block, equation: Block, x: float) -> Block:
    """The equation goes as high as the panels above it allow."""
    above = [bottom for left, right, bottom in block.panels if right > x and left < x + equation.width + _BETWEEN]
    y = max(above) + _BETWEEN / 2 if above else 0
    marks = block.marks + equation.at(x, y)
    if x:
        marks.append((None, Stroke([(x - _BETWEEN / 2, top) for top in (y, y + equation.height)], TILE)))
    panels = [*block.panels, (x, x + equation.width, y + equation.height)]
    width, height = max(block.width, x + equation.width), max(block.height, y + equation.height)
    return Block(width, height, marks, panels=panels, is_staggered=block.is_staggered or bool(x and y))


def _equation(parts: Sequence[Block | str]) -> Block:
    """The panels hang from one line, and the signs stand level with the middle of the shortest."""
    blocks = [part for part in parts if isinstance(part, Block)]
    marks, panels, x, y = [], [], 0.0, min(block.middle for block in blocks)
    for part in parts:
        if isinstance(part, Block):
            marks += part.at(x, 0)
            panels.append((x - _SIGN_WIDTH, x + part.width, part.height))
            x += part.width
        else:
            marks += [(None, mark) for mark in _sign(part, x + _SIGN_WIDTH / 2 + 2, y)]
            x += _SIGN_WIDTH if part else _SIGN_WIDTH / 2
    return Block(x, max(block.height for block in blocks), marks, panels=panels)


def _sign(sign: str, x: float, y: float) -> list[Shape]:
    if sign != "→":
        return [text(x, y, sign, TITLE, QUIET, anchor="middle")]
    return [Stroke([(x - 12, y), (x + 12, y)], QUIET), Stroke([(x + 6, y - 6), (x + 12, y), (x + 6, y + 6)], QUIET)]


# One panel of a figure, laid out from its own top left.


_SIDE, _SPACE, _GAP, _GROUP_GAP = 36, 3, 20, 22
_HEAD, _THUMBNAIL = 44, 200

Mark = Shape | Tile


class Block(NamedTuple):
    """Something laid out from its own top left."""

    width: float
    height: float
    marks: list[tuple[int | None, Mark]]
    """Each with its page, or None if it is on all."""
    middle: float = 0
    """The height at which a sign beside it stands."""
    panels: Sequence[tuple[float, float, float]] = ()
    """The left, right and bottom of each part that nothing else may cover."""
    is_staggered: bool = False

    def at(self, x: float, y: float) -> list[tuple[int | None, Mark]]:
        return [(page, _moved(mark, x, y)) for page, mark in self.marks]


def panel_block(panel: Panel, number: int, widest: Mapping[object, float]) -> Block:
    """`widest` has the longest text that the steps write into each tensor."""
    boxes = [box for page in panel.pages for box in page.every_box()]
    rows = [row for page in panel.pages for row in page.rows if row]
    columns = [column for column in panel.pages[0].columns if column]
    needed = [widest.get(boxes[0].key[0], 0), *(width_of(box.text, NUMBER) for box in boxes)]
    side = round(max(_SIDE, max(needed) + 14, *(width_of(column.label, LABEL) + 8 for column in columns)))
    left = max(width_of(row.label, LABEL) for row in rows) + 7
    grids = [_grid(page, number, panel.role, round(left), side) for page in panel.pages]
    title = text(left, 10, panel.title, HEADING, COLOURS[panel.role].ink, bold=True)
    marks: list[tuple[int | None, Mark]] = [(None, title), (None, text(left, 31, panel.note, NOTE, QUIET))]
    marks += [(page if len(grids) > 1 else None, mark) for page, grid in enumerate(grids) for _, mark in grid.marks]
    width = max(grids[0].width, left + 1.08 * width_of(panel.title, HEADING), left + width_of(panel.note, NOTE))
    return Block(width, max(grid.height for grid in grids), marks, grids[0].middle)


def thumbnail_block(thumbnail: Thumbnail) -> Block:
    height, width = (side * _THUMBNAIL / max(thumbnail.pixels.shape[:2]) for side in thumbnail.pixels.shape[:2])
    left, top, right, bottom = np.multiply(thumbnail.crop, (width, height, width, height)).tolist()
    wide, high = max(right - left, 10), max(bottom - top, 10)
    y = _HEAD + _GAP
    frame = Rectangle(
        (left + right - wide) / 2, y + (top + bottom - high) / 2, wide, high, None, COLOURS["input"].outline
    )
    halo = Rectangle(frame.x - 2, frame.y - 2, wide + 4, high + 4, None, PAPER)
    picture = Picture(0, y, width, height, thumbnail.pixels.astype(np.uint8))
    marks: list[Mark] = [text(0, 10, "whole input", HEADING, bold=True), picture, halo, frame]
    return Block(max(width, 110), y + height, [(None, mark) for mark in marks], y + height / 2)


def _grid(table: Table, panel: int, role: Role, left: int, side: int) -> Block:
    """Above the columns' labels stands the first group of rows, and above that the groups of columns."""
    has_row_groups = any(row and row.group for row in table.rows)
    has_column_groups = any(column and column.group for column in table.columns)
    top = _HEAD + _GAP + 16 * (has_row_groups + has_column_groups)
    xs, ys = _edges(table.columns, left, side, 10), _edges(table.rows, top, _SIDE, _GROUP_GAP)
    marks: list[Mark] = []
    for (x, wide), column in zip(xs, table.columns, strict=True):
        marks += [text(x + wide / 2, top - 10, column.label, LABEL, QUIET, anchor="middle")] if column else []
    for (y, high), row in zip(ys, table.rows, strict=True):
        marks += [text(left - 6, y + high / 2, row.label, LABEL, QUIET, anchor="end")] if row else []
    column_groups, row_groups = _groups(table.columns, xs), _groups(table.rows, ys)
    marks += [text(x, top - 26 - 16 * has_row_groups, name, LABEL, QUIET) for name, x in column_groups]
    marks += [text(left, y - (26 if y == top else 10), name, LABEL, QUIET) for name, y in row_groups]
    for (y, high), row, boxes in zip(ys, table.rows, table.boxes, strict=True):
        for (x, wide), column, box in zip(xs, table.columns, boxes, strict=True):
            if box:
                marks.append(_tile(box, panel, role, Rectangle(x, y, wide, high, TILE)))
            elif row or column:
                marks += _dots(x + wide / 2, y + high / 2, across=bool(row))
    bottom = sum(ys[-1])
    return Block(sum(xs[-1]), bottom, [(None, mark) for mark in marks], (top + bottom) / 2)


def _tile(box: Box, panel: int, role: Role, place: Rectangle) -> Tile:
    look, ink = (place._replace(fill=PAPER, outline=RULE, dashed=True), QUIET) if box.is_padding else (place, INK)
    words = text(place.x + place.width / 2, place.y + place.height / 2, box.text, NUMBER, ink, "middle")
    return Tile(box.key, panel, role, look, words)


def _edges(headings: list[Heading | None], start: int, side: int, between_groups: int) -> list[tuple[int, int]]:
    """Where each row or column starts, and how thick it is."""
    found, group = [], next(each.group for each in headings if each)
    for each in headings:
        if each and each.group != group:
            start, group = start + between_groups, each.group
        found.append((start, (side if each else _GAP) - _SPACE))
        start += side if each else _GAP
    return found


def _groups(headings: list[Heading | None], edges: list[tuple[int, int]]) -> list[tuple[str, int]]:
    named = ((each.group, start) for each, (start, _) in zip(headings, edges, strict=True) if each and each.group)
    return [next(members) for _, members in groupby(named, key=lambda each: each[0])]


def _dots(x: float, y: float, across: bool) -> list[Mark]:
    places = [(x + step, y) if across else (x, y + step) for step in (-5, 0, 5)]
    return [Rectangle(left - 1, top - 1, 2, 2, RULE) for left, top in places]


def _moved(mark: Mark, x: float, y: float) -> Mark:
    if isinstance(mark, Tile):
        return mark._replace(rectangle=_moved(mark.rectangle, x, y), text=_moved(mark.text, x, y))  # type: ignore[arg-type]
    if isinstance(mark, Stroke):
        return mark._replace(points=[(left + x, top + y) for left, top in mark.points])
    return mark._replace(x=mark.x + x, y=mark.y + y)
