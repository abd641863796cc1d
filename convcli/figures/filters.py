"""A kernel, or a layer's filters, enlarged."""

from math import ceil, sqrt

import numpy as np
from PIL import ImageColor

from convcli.engine.arrays import Array
from convcli.figures.description import short
from convcli.figures.drawing import (
    INK,
    LABEL,
    NUMBER,
    PAPER,
    QUIET,
    TITLE,
    Drawing,
    Picture,
    Rectangle,
    Shape,
    text,
    width_of,
)
from convcli.figures.layout import MARGIN, heading
from convcli.layers.weights import Weights
from convcli.notation import counted, times

_BELOW, _ZERO, _ABOVE = (ImageColor.getrgb(each) for each in ("#0063a0", "#f0f2f4", "#c25700"))
_TOP, _GAP, _LABEL_HEIGHT = MARGIN + 68, 12, 20
_MOST_TILES, _MOST_CHANNELS, _NUMBERS_UP_TO = 256, 16, 15


def weights_drawing(name: str, weights: Weights) -> Drawing:
    """A window of one axis is a row, and one of three has its slices one below another."""
    standard = weights.standard
    planes = standard.reshape(*standard.shape[:2], -1, standard.shape[-1])
    name = name if len(name) <= 60 else f"{name[:57]}..."
    if weights.is_one_kernel:
        return _kernel(name, planes[0, 0])
    filters, channels, *size = standard.shape
    layer = f"{counted(filters, 'filter')} of {times(size)} over {counted(channels, 'channel')}"
    return _filters(name, planes, f"{layer}, read as {weights.axes}")


def _kernel(name: str, kernel: Array) -> Drawing:
    """Of one plane: with its numbers, if there is room."""
    colours, (rows, columns) = _signed(kernel), kernel.shape
    total = short(round(kernel.sum(dtype=float).item(), 9))
    note = f"{times(kernel.shape)}, sum {total}; orange is above 0" + ", blue below" * bool(kernel.min() < 0)
    if max(kernel.shape) > _NUMBERS_UP_TO:
        height, width = (max(side * 480 / max(kernel.shape), 24) for side in kernel.shape)
        return _titled(name, note, width, height, [Picture(MARGIN, _TOP, width, height, colours)])
    texts = [[short(value) for value in row] for row in kernel.tolist()]
    size = 26 if max(kernel.shape) <= 5 else NUMBER
    side = round(max(3 * size, *(width_of(each, size) + 14 for row in texts for each in row)))
    shapes: list[Shape] = []
    for row, column in np.ndindex(rows, columns):
        x, y, colour = MARGIN + column * side, _TOP + row * side, colours[row, column]
        shapes.append(Rectangle(x, y, side - 3, side - 3, "#" + colour.tobytes().hex()))
        ink = INK if colour @ (0.3, 0.6, 0.1) > 140 else PAPER
        shapes.append(text(x + side / 2 - 1.5, y + side / 2 - 1.5, texts[row][column], size, ink, anchor="middle"))
    return _titled(name, note, columns * side, rows * side, shapes)


def _filters(name: str, weights: Array, note: str) -> Drawing:
    """`weights` are (filters, channels, rows, columns)."""
    filters, channels, rows, columns = weights.shape
    if channels in (1, 3):
        across, shown = ceil(sqrt(min(filters, _MOST_TILES))), weights[:_MOST_TILES]
        tiles = [
            (f"{index}", _as_colours(each) if channels == 3 else _signed(each[0])) for index, each in enumerate(shown)
        ]
    else:
        shown = weights[: _MOST_CHANNELS // 2, :_MOST_CHANNELS]
        across = shown.shape[1]
        tiles = [
            (f"f{index} c{channel}", plane)
            for index, each in enumerate(shown)
            for channel, plane in enumerate(_signed(each))
        ]
    if shown.shape != weights.shape:
        note += f"; showing {counted(len(shown), 'filter')} and {counted(shown.shape[1], 'channel')}"
    note += "; each on its own scale, " + ("grey is 0" if channels == 3 else "orange above 0")
    longest = 84 if across <= 10 else 56
    cell = longest // max(rows, columns) or longest / max(rows, columns)
    width, height = max(cell * columns, 16), max(cell * rows, 16)
    step = max(width, width_of(tiles[-1][0], LABEL)) + _GAP, height + _LABEL_HEIGHT + _GAP / 2
    shapes: list[Shape] = []
    for index, (label, pixels) in enumerate(tiles):
        x, y = MARGIN + index % across * step[0], _TOP + index // across * step[1]
        shapes += [text(x, y + 9, label, LABEL, QUIET), Picture(x, y + _LABEL_HEIGHT, width, height, pixels)]
    return _titled(name, note, across * step[0], ceil(len(tiles) / across) * step[1], shapes)


def _titled(title: str, note: str, width: float, height: float, shapes: list[Shape]) -> Drawing:
    width = max(width, width_of(note, NUMBER), 1.1 * width_of(title, TITLE))
    size = round(width) + 2 * MARGIN, round(_TOP + height) + MARGIN
    return Drawing(*size, [*heading(title, note), *shapes], f"{title}: {note}")


def _scaled(values: Array) -> Array:
    """To -1..1, with 0 left where it is."""
    finite = np.nan_to_num(values.astype(float), posinf=0, neginf=0)
    return finite / (np.abs(finite).max() or 1)


def _signed(values: Array) -> Array:
    ramps = [np.interp(_scaled(values), (-1, 0, 1), levels) for levels in zip(_BELOW, _ZERO, _ABOVE, strict=True)]
    return np.stack(ramps, -1).round().astype(np.uint8)


def _as_colours(filter: Array) -> Array:
    return np.moveaxis(127.5 + 127.5 * _scaled(filter), 0, -1).round().astype(np.uint8)
