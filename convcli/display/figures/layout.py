"""Where everything in a figure goes, and how it looks at each step."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import count

from convcli.display.figures.blocks import Block, panel_block, thumbnail_block
from convcli.display.figures.description import (
    Figure,
    Key,
    Panel,
    Sentence,
    Step,
    spoken,
)
from convcli.display.figures.drawing import (
    COLOURS,
    INK,
    NUMBER,
    PAPER,
    QUIET,
    TILE,
    TITLE,
    WORKING,
    Drawing,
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
