"""A network as a picture: a row for each layer, with arrows that show which layers it reads."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import log2, prod, sqrt
from typing import NamedTuple

from convcli.figures.description import Role
from convcli.figures.drawing import (
    BACKGROUND,
    BORDER_COLOUR,
    BOX_COLOUR,
    COLOURS,
    LABEL_SIZE,
    MUTED_COLOUR,
    NOTE_SIZE,
    NUMBER_SIZE,
    Drawing,
    Graphic,
    Polyline,
    Rectangle,
    text_line,
    text_width,
)
from convcli.figures.layout import BODY_TOP, MARGIN, titled_drawing
from convcli.figures.network_table import HEADER, LayerRow, NetworkTable
from convcli.geometry import Shape

_ROW_PITCH = 48
_BOX_HEIGHT = 32
_COLUMN_GAP = 28
_LANE_PITCH = 14
_ANSWER_WIDTH = 132  # of an empty cell in an exercise
_ARROW_OFFSET = 6  # An arrow enters a box this far above its middle, and leaves it this far below.

_MIN_MAP_SIDE = 7
_MAX_MAP_SIDE = 36
_MAP_OFFSET = 5
_MAX_MAPS = 12


class _Columns(NamedTuple):
    """Where the columns are. The last three are aligned to the right, and have their right edge here."""

    box: float
    box_width: float
    settings: float
    maps: float
    output: float
    parameters: float
    field: float


def network_drawing(table: NetworkTable) -> Drawing:
    rows = table.rows
    shortcuts = _shortcuts(rows)
    lanes = _lanes(shortcuts)
    lanes_width = (max(lanes.values()) + 2) * _LANE_PITCH if lanes else 0
    columns = _place_columns([*rows, table.total], MARGIN + lanes_width)
    largest_map = max(prod(row.shape[2:]) for row in rows)

    graphics = list(_header(columns))
    for number, row in enumerate(rows):
        y = _middle_of_row(number)
        graphics += _layer_box(row, "weights" if row.has_weights else "" if number else "input", columns, y)
        graphics += _texts(row, columns, y)
        if row.shape:
            graphics += _maps(row.shape, largest_map, "result" if number else "input", columns.maps, y)
        if number - 1 in row.sources:
            graphics += _arrow_down(columns.box + columns.box_width / 2, y - _BOX_HEIGHT / 2 - 2)
        graphics.append(_rule(columns.settings, columns.field, y + _ROW_PITCH / 2))
    for source, readers in shortcuts.items():
        graphics += _shortcut_arrows(source, readers, columns.box - (lanes[source] + 2) * _LANE_PITCH, columns.box)

    y = _middle_of_row(len(rows))
    graphics.append(text_line(columns.settings, y, table.total.label, NUMBER_SIZE, bold=True))
    graphics += _texts(table.total, columns, y)
    height = y + _ROW_PITCH / 2 - BODY_TOP
    return titled_drawing(table.title, [table.note, *table.legend], columns.field - MARGIN, height, graphics)


def _middle_of_row(number: int) -> float:
    return BODY_TOP + (number + 1) * _ROW_PITCH


def _place_columns(rows: list[LayerRow], left: float) -> _Columns:
    def widest(texts: Iterable[str | None], size: int = NUMBER_SIZE) -> float:
        return max(_ANSWER_WIDTH if text is None else text_width(text, size) for text in texts)

    _, settings_title, output_title, parameters_title, field_title = HEADER
    box_width = widest(row.label for row in rows) + 24
    settings = left + box_width + _COLUMN_GAP / 2
    settings_width = max(
        widest([settings_title, rows[-1].label, *(row.settings for row in rows)]),
        widest((row.name for row in rows), LABEL_SIZE),
    )
    maps = settings + settings_width + _COLUMN_GAP
    maps_width = max((_MAX_MAP_SIDE + _map_count(row.shape) * _MAP_OFFSET for row in rows if row.shape), default=0)
    output = maps + maps_width + widest([output_title, *(row.output for row in rows)])
    parameters_width = max(
        widest([parameters_title, *(row.parameters for row in rows)]), widest((row.formula for row in rows), LABEL_SIZE)
    )
    parameters = output + _COLUMN_GAP + parameters_width
    field = parameters + _COLUMN_GAP + widest([field_title, *(row.field for row in rows)])
    return _Columns(left, box_width, settings, maps, output, parameters, field)


def _header(columns: _Columns) -> Iterator[Graphic]:
    y = BODY_TOP + 10
    for x, title in zip((columns.box, columns.settings), HEADER[:2], strict=True):
        yield text_line(x, y, title, NOTE_SIZE, MUTED_COLOUR, bold=True)
    for x, title in zip((columns.output, columns.parameters, columns.field), HEADER[2:], strict=True):
        yield text_line(x, y, title, NOTE_SIZE, MUTED_COLOUR, anchor="end", bold=True)
    yield _rule(columns.settings, columns.field, BODY_TOP + _ROW_PITCH / 2)


def _rule(left: float, right: float, y: float) -> Rectangle:
    return Rectangle(left, y, right - left, 1, BOX_COLOUR)


def _layer_box(row: LayerRow, role: Role, columns: _Columns, y: float) -> list[Graphic]:
    colours = COLOURS[role]
    box = Rectangle(columns.box, y - _BOX_HEIGHT / 2, columns.box_width, _BOX_HEIGHT, colours.tint, colours.outline)
    return [box, text_line(columns.box + 12, y, row.label, NUMBER_SIZE)]


def _texts(row: LayerRow, columns: _Columns, y: float) -> Iterator[Graphic]:
    """Draw a row's texts. A name and a formula are small, and stand below the text that they belong to."""
    if row.settings:
        yield text_line(columns.settings, y - 7 if row.name else y, row.settings, NUMBER_SIZE)
    if row.name:
        yield text_line(columns.settings, y + 12 if row.settings else y, row.name, LABEL_SIZE, MUTED_COLOUR)
    if row.formula:
        yield text_line(columns.parameters, y + 12, row.formula, LABEL_SIZE, MUTED_COLOUR, anchor="end")
    answers = [
        (row.output, columns.output, y),
        (row.parameters, columns.parameters, y - 7 if row.formula else y),
        (row.field, columns.field, y),
    ]
    for text, right, middle in answers:
        if text is None:
            left, top = right - _ANSWER_WIDTH, y - _BOX_HEIGHT / 2
            yield Rectangle(left, top, _ANSWER_WIDTH, _BOX_HEIGHT, BACKGROUND, BORDER_COLOUR)
        elif text:
            yield text_line(right, middle, text, NUMBER_SIZE, anchor="end")


def _map_count(shape: Shape) -> int:
    """Choose how many maps stand for a tensor's channels: one more each time the channels double."""
    return min(1 + round(log2(shape[1])), _MAX_MAPS)


def _maps(shape: Shape, largest_map: int, role: Role, x: float, y: float) -> Iterator[Graphic]:
    """Draw a tensor as a stack of maps, which gives a rough idea of its size and its number of channels."""
    relative_side = sqrt(prod(shape[2:]) / largest_map)
    side = round(_MIN_MAP_SIDE + (_MAX_MAP_SIDE - _MIN_MAP_SIDE) * relative_side)
    height = side if len(shape) > 3 else _MIN_MAP_SIDE
    for index in range(_map_count(shape)):
        yield Rectangle(
            x + index * _MAP_OFFSET, y - height / 2, side, height, COLOURS[role].tint, COLOURS[role].outline
        )


# Arrows.


def _shortcuts(rows: Sequence[LayerRow]) -> dict[int, list[int]]:
    """For each layer that is read by others than the next one, list those readers."""
    readers: dict[int, list[int]] = defaultdict(list)
    for number, row in enumerate(rows):
        for source in row.sources:
            if source < number - 1:
                readers[source].append(number)
    return readers


def _lanes(shortcuts: dict[int, list[int]]) -> dict[int, int]:
    """Give each source a lane beside the boxes. Short arrows get the nearest lanes, so that few of them cross."""
    spans = {source: range(source, max(readers)) for source, readers in shortcuts.items()}
    rows_in_lane: dict[int, set[int]] = defaultdict(set)
    lanes = {}
    for source, span in sorted(spans.items(), key=lambda item: len(item[1])):
        lane = 0
        while not rows_in_lane[lane].isdisjoint(span):
            lane += 1
        rows_in_lane[lane].update(span)
        lanes[source] = lane
    return lanes


def _arrow_down(x: float, tip: float) -> list[Graphic]:
    length = _ROW_PITCH - _BOX_HEIGHT - 3
    head = [(x - 4, tip - 5), (x, tip), (x + 4, tip - 5)]
    return [Polyline([(x, tip - length), (x, tip)], MUTED_COLOUR), Polyline(head, MUTED_COLOUR)]


def _shortcut_arrows(source: int, readers: list[int], lane_x: float, box_x: float) -> Iterator[Graphic]:
    start = _middle_of_row(source) + _ARROW_OFFSET
    end = _middle_of_row(max(readers)) - _ARROW_OFFSET
    tip = box_x - 2
    yield Polyline([(box_x, start), (lane_x, start), (lane_x, end)], MUTED_COLOUR)
    for reader in readers:
        y = _middle_of_row(reader) - _ARROW_OFFSET
        yield Polyline([(lane_x, y), (tip, y)], MUTED_COLOUR)
        yield Polyline([(tip - 5, y - 4), (tip, y), (tip - 5, y + 4)], MUTED_COLOUR)
