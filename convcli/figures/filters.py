"""One kernel or a layer's filters, as an enlarged picture and as tables."""

from itertools import batched
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np
from PIL import ImageColor

from convcli.display.arithmetic import with_gaps
from convcli.engine.arrays import Array
from convcli.figures.description import Box, BoxTable, Heading, Panel, short
from convcli.figures.drawing import (
    BACKGROUND,
    LABEL_SIZE,
    MUTED_COLOUR,
    NUMBER_SIZE,
    TEXT_COLOUR,
    Bitmap,
    Drawing,
    Graphic,
    Rectangle,
    text_line,
    text_width,
)
from convcli.figures.handout import Handout, Part, StillFigure, as_paragraphs
from convcli.figures.layout import BODY_TOP, MARGIN, titled_drawing
from convcli.geometry import ceil_div
from convcli.layers.weights import Weights
from convcli.notation import counted, times
from convcli.pictures.tones import negligible

_NEGATIVE_RGB = ImageColor.getrgb("#0063a0")
_ZERO_RGB = ImageColor.getrgb("#f0f2f4")
_POSITIVE_RGB = ImageColor.getrgb("#c25700")
_LUMA_WEIGHTS = (0.3, 0.6, 0.1)

_BOX_GAP = 3
_BITMAP_GAP = 12
_LABEL_HEIGHT = 20

_MAX_TITLE_LENGTH = 60
_MAX_SIDE_WITH_NUMBERS = 15  # A larger kernel is shown in colours only.
_MAX_FILTERS = 256  # when each filter is one bitmap
_MAX_FILTERS_BY_CHANNEL = 8  # when each filter is a row of bitmaps, one for each channel
_MAX_CHANNELS = 16
_MAX_TABLES = 64
_TABLES_PER_ROW = 3

_SIGN_COLOURS = "Orange is above 0, and blue is below 0."


class _Swatch(NamedTuple):
    """The small picture of a filter, or of one of its channels."""

    label: str
    pixels: Array
    is_dead: bool


def weights_figure(name: str, weights: Weights) -> StillFigure:
    """Draw a kernel or a layer's filters. A 1-D window is one row, and a 3-D one has its slices one below another."""
    standard = weights.standard
    filters, channels, *window = standard.shape
    planes = standard.reshape(filters, channels, -1, standard.shape[-1])
    title = name if len(name) <= _MAX_TITLE_LENGTH else f"{name[: _MAX_TITLE_LENGTH - 3]}..."
    if weights.is_one_kernel:
        kernel = planes[0, 0]
        note = f"{times(kernel.shape)}, sum {short(round(kernel.sum(dtype=float).item(), 9))}"
        handout = Handout(title, note, [Part(equation=[_kernel_panel("kernel", kernel)])])
        return StillFigure(_draw_kernel(title, kernel, note), handout)
    note = (
        f"{counted(filters, 'filter')} of {times(window)} over {counted(channels, 'channel')}, read as {weights.axes}"
    )
    return StillFigure(_draw_filters(title, planes, note), Handout(title, note, _filter_parts(planes)))


def _filter_parts(weights: Array) -> list[Part]:
    """Give each filter a heading, and a table for each of its channels."""
    channels = min(weights.shape[1], _MAX_CHANNELS)
    shown = weights[: _MAX_TABLES // channels, :channels]
    parts = []
    if shown.shape != weights.shape:
        note = f"Showing {counted(len(shown), 'filter')} and {counted(channels, 'channel')}."
        parts.append(Part(paragraphs=as_paragraphs([note])))
    for index, kernels in enumerate(shown):
        parts.append(Part(f"filter {index}"))
        panels = [_kernel_panel(f"channel {channel}", kernel) for channel, kernel in enumerate(kernels)]
        for first, *others in batched(panels, _TABLES_PER_ROW, strict=False):
            row: list[Panel | str] = [first]
            for panel in others:
                row += ["", panel]
            parts.append(Part(equation=row))
    return parts


def _kernel_panel(title: str, kernel: Array) -> Panel:
    """Show a 2-D kernel's numbers. Of a large one, show the middle."""

    def shown(length: int) -> list[int | None]:
        start = max(0, (length - _MAX_SIDE_WITH_NUMBERS) // 2)
        return list(with_gaps(range(length)[start : start + _MAX_SIDE_WITH_NUMBERS], range(length)))

    def headings(numbers: list[int | None]) -> list[Heading | None]:
        return [None if number is None else Heading(str(number)) for number in numbers]

    def box(row: int | None, column: int | None) -> Box | None:
        if row is None or column is None:
            return None
        return Box((title, row, column), short(kernel.item(row, column)), "this weight")

    rows, columns = map(shown, kernel.shape)
    boxes = [[box(row, column) for column in columns] for row in rows]
    return Panel(title, "", "weights", [BoxTable(headings(rows), headings(columns), boxes)])


def _draw_kernel(title: str, kernel: Array, note: str) -> Drawing:
    """Draw one 2-D kernel, with its numbers if there is room for them."""
    rows, columns = kernel.shape
    longer_side = max(rows, columns)
    colours = _diverging_colours(kernel)
    notes = [note, _SIGN_COLOURS if kernel.min() < 0 else "Orange is above 0."]
    if longer_side > _MAX_SIDE_WITH_NUMBERS:
        width = max(columns * 480 / longer_side, 24)
        height = max(rows * 480 / longer_side, 24)
        notes.append(f"The strongest colour stands for {short(_magnitudes(kernel).max().item())}.")
        return titled_drawing(title, notes, width, height, [Bitmap(MARGIN, BODY_TOP, width, height, colours)])

    texts = [[short(value) for value in row] for row in kernel.tolist()]
    font_size = 26 if longer_side <= 5 else NUMBER_SIZE
    widest_text = max(text_width(text, font_size) for row in texts for text in row)
    pitch = round(max(3 * font_size, widest_text + 14))
    side = pitch - _BOX_GAP
    graphics: list[Graphic] = []
    for row, column in np.ndindex(rows, columns):
        x = MARGIN + column * pitch
        y = BODY_TOP + row * pitch
        fill = colours[row, column]
        is_light = fill @ _LUMA_WEIGHTS > 140
        text_colour = TEXT_COLOUR if is_light else BACKGROUND
        graphics += [
            Rectangle(x, y, side, side, "#" + fill.tobytes().hex()),
            text_line(x + side / 2, y + side / 2, texts[row][column], font_size, text_colour, anchor="middle"),
        ]
    return titled_drawing(title, notes, columns * pitch, rows * pitch, graphics)


def _draw_filters(title: str, weights: Array, note: str) -> Drawing:
    """Draw weights of shape (filters, channels, rows, columns) as a grid of small bitmaps.

    A filter over one channel, or over three, is one bitmap. Any other filter is a row with a bitmap for each channel.
    """
    channels = weights.shape[1]
    peaks = _magnitudes(weights).max(axis=(1, 2, 3))
    is_dead = negligible(peaks) & np.isfinite(weights).all(axis=(1, 2, 3))
    is_one_bitmap = channels in (1, 3)
    shown = weights[:_MAX_FILTERS] if is_one_bitmap else weights[:_MAX_FILTERS_BY_CHANNEL, :_MAX_CHANNELS]
    swatches = []
    for index, kernels in enumerate(shown):
        if is_dead[index]:  # On its own scale, it would look like a filter that does something.
            kernels = np.zeros_like(kernels)
        if is_one_bitmap:
            pixels = _rgb_colours(kernels) if channels == 3 else _diverging_colours(kernels[0])
            swatches.append(_Swatch(str(index), pixels, is_dead[index]))
        else:
            for channel, pixels in enumerate(_diverging_colours(kernels)):
                swatches.append(_Swatch(f"f{index} c{channel}", pixels, is_dead[index]))

    if shown.shape != weights.shape:
        note += f"; showing {counted(len(shown), 'filter')} and {counted(shown.shape[1], 'channel')}"
    notes = [
        note,
        "The three channels are red, green and blue. Grey is 0." if channels == 3 else _SIGN_COLOURS,
        f"Each filter has its own scale. The largest absolute weight is {short(peaks.max().item())}.",
    ]
    if is_dead.any():
        dead = counted(int(is_dead.sum()), "dead filter")
        notes.append(f"≈ 0 marks a filter whose weights are all about 0. This layer has {dead}.")
    per_row = ceil(sqrt(len(shown))) if is_one_bitmap else shown.shape[1]
    return _draw_grid(title, notes, swatches, per_row)


def _draw_grid(title: str, notes: list[str], swatches: list[_Swatch], per_row: int) -> Drawing:
    """Draw bitmaps of one size in rows, each below its label."""
    rows, columns = swatches[0].pixels.shape[:2]
    max_side = 84 if per_row <= 10 else 56
    pixel_side = max_side / max(rows, columns)
    if pixel_side >= 1:
        pixel_side = int(pixel_side)  # An integer size keeps the pixels' edges sharp.
    width = max(pixel_side * columns, 16)
    height = max(pixel_side * rows, 16)
    column_pitch = max(width, text_width(swatches[-1].label, LABEL_SIZE)) + _BITMAP_GAP
    row_pitch = height + _LABEL_HEIGHT + _BITMAP_GAP / 2

    graphics: list[Graphic] = []
    for index, (label, pixels, is_dead) in enumerate(swatches):
        row, column = divmod(index, per_row)
        x = MARGIN + column * column_pitch
        y = BODY_TOP + row * row_pitch
        graphics += [
            text_line(x, y + 9, label, LABEL_SIZE, MUTED_COLOUR),
            Bitmap(x, y + _LABEL_HEIGHT, width, height, pixels),
        ]
        if is_dead:
            middle = y + _LABEL_HEIGHT + height / 2
            graphics.append(text_line(x + width / 2, middle, "≈ 0", NUMBER_SIZE, anchor="middle", bold=True))
    return titled_drawing(title, notes, per_row * column_pitch, ceil_div(len(swatches), per_row) * row_pitch, graphics)


def _magnitudes(values: Array) -> Array:
    """Return the absolute values. NaN and infinity become 0."""
    return np.nan_to_num(np.abs(values, dtype=float), posinf=0)


def _normalized(values: Array) -> Array:
    """Scale values into -1..1, so that 0 stays 0. NaN and infinity become 0."""
    finite = np.nan_to_num(values.astype(float), posinf=0, neginf=0)
    return finite / (np.abs(finite).max() or 1)


def _diverging_colours(values: Array) -> Array:
    """Colour negative values blue and positive ones orange. The result has a last axis of RGB bytes."""
    normalized = _normalized(values)
    ramps = zip(_NEGATIVE_RGB, _ZERO_RGB, _POSITIVE_RGB, strict=True)
    channels = [np.interp(normalized, (-1, 0, 1), ramp) for ramp in ramps]
    return np.stack(channels, axis=-1).round().astype(np.uint8)


def _rgb_colours(kernels: Array) -> Array:
    """Show a filter's three channels as red, green and blue, with 0 at mid-grey."""
    return np.moveaxis(127.5 + 127.5 * _normalized(kernels), 0, -1).round().astype(np.uint8)
