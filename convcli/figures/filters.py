"""An enlarged picture of one kernel, or of a layer's filters."""

from math import ceil, sqrt

import numpy as np
from PIL import ImageColor

from convcli.engine.arrays import Array
from convcli.figures.description import short
from convcli.figures.drawing import (
    BACKGROUND,
    LABEL_SIZE,
    MUTED_COLOUR,
    NUMBER_SIZE,
    TEXT_COLOUR,
    TITLE_SIZE,
    Bitmap,
    Drawing,
    Graphic,
    Rectangle,
    text_line,
    text_width,
)
from convcli.figures.layout import MARGIN, title_lines
from convcli.geometry import ceil_div
from convcli.layers.weights import Weights
from convcli.notation import counted, times

_NEGATIVE_RGB = ImageColor.getrgb("#0063a0")
_ZERO_RGB = ImageColor.getrgb("#f0f2f4")
_POSITIVE_RGB = ImageColor.getrgb("#c25700")
_LUMA_WEIGHTS = (0.3, 0.6, 0.1)

_BODY_TOP = MARGIN + 68  # below the title and the note
_BOX_GAP = 3
_BITMAP_GAP = 12
_LABEL_HEIGHT = 20

_MAX_TITLE_LENGTH = 60
_MAX_SIDE_WITH_NUMBERS = 15  # A larger kernel is shown in colours only.
_MAX_FILTERS = 256  # when each filter is one bitmap
_MAX_FILTERS_BY_CHANNEL = 8  # when each filter is a row of bitmaps, one for each channel
_MAX_CHANNELS = 16


def weights_drawing(name: str, weights: Weights) -> Drawing:
    """Draw a kernel or a layer's filters. A 1-D window is one row, and a 3-D one has its slices one below another."""
    standard = weights.standard
    filters, channels, *window = standard.shape
    planes = standard.reshape(filters, channels, -1, standard.shape[-1])
    title = name if len(name) <= _MAX_TITLE_LENGTH else f"{name[: _MAX_TITLE_LENGTH - 3]}..."
    if weights.is_one_kernel:
        return _draw_kernel(title, planes[0, 0])
    layer = f"{counted(filters, 'filter')} of {times(window)} over {counted(channels, 'channel')}"
    return _draw_filters(title, planes, f"{layer}, read as {weights.axes}")


def _draw_kernel(title: str, kernel: Array) -> Drawing:
    """Draw one 2-D kernel, with its numbers if there is room for them."""
    rows, columns = kernel.shape
    longer_side = max(rows, columns)
    colours = _diverging_colours(kernel)
    total = short(round(kernel.sum(dtype=float).item(), 9))
    note = f"{times(kernel.shape)}, sum {total}; orange is above 0"
    if kernel.min() < 0:
        note += ", blue below"
    if longer_side > _MAX_SIDE_WITH_NUMBERS:
        width = max(columns * 480 / longer_side, 24)
        height = max(rows * 480 / longer_side, 24)
        return _with_title(title, note, width, height, [Bitmap(MARGIN, _BODY_TOP, width, height, colours)])

    texts = [[short(value) for value in row] for row in kernel.tolist()]
    font_size = 26 if longer_side <= 5 else NUMBER_SIZE
    widest_text = max(text_width(text, font_size) for row in texts for text in row)
    pitch = round(max(3 * font_size, widest_text + 14))
    side = pitch - _BOX_GAP
    graphics: list[Graphic] = []
    for row, column in np.ndindex(rows, columns):
        x = MARGIN + column * pitch
        y = _BODY_TOP + row * pitch
        fill = colours[row, column]
        is_light = fill @ _LUMA_WEIGHTS > 140
        text_colour = TEXT_COLOUR if is_light else BACKGROUND
        graphics += [
            Rectangle(x, y, side, side, "#" + fill.tobytes().hex()),
            text_line(x + side / 2, y + side / 2, texts[row][column], font_size, text_colour, anchor="middle"),
        ]
    return _with_title(title, note, columns * pitch, rows * pitch, graphics)


def _draw_filters(title: str, weights: Array, note: str) -> Drawing:
    """Draw weights of shape (filters, channels, rows, columns) as a grid of small bitmaps.

    A filter over one channel, or over three, is one bitmap. Any other filter is a row with a bitmap for each channel.
    """
    channels = weights.shape[1]
    bitmaps: dict[str, Array] = {}
    if channels in (1, 3):
        shown = weights[:_MAX_FILTERS]
        per_row = ceil(sqrt(len(shown)))
        for index, kernels in enumerate(shown):
            bitmaps[str(index)] = _rgb_colours(kernels) if channels == 3 else _diverging_colours(kernels[0])
    else:
        shown = weights[:_MAX_FILTERS_BY_CHANNEL, :_MAX_CHANNELS]
        per_row = shown.shape[1]
        for index, kernels in enumerate(shown):
            for channel, pixels in enumerate(_diverging_colours(kernels)):
                bitmaps[f"f{index} c{channel}"] = pixels

    if shown.shape != weights.shape:
        note += f"; showing {counted(len(shown), 'filter')} and {counted(shown.shape[1], 'channel')}"
    note += "; each on its own scale, " + ("grey is 0" if channels == 3 else "orange above 0")
    return _draw_grid(title, note, bitmaps, per_row)


def _draw_grid(title: str, note: str, bitmaps: dict[str, Array], per_row: int) -> Drawing:
    """Draw bitmaps of one size in rows, each below its label."""
    last_label = list(bitmaps)[-1]
    rows, columns = bitmaps[last_label].shape[:2]
    max_side = 84 if per_row <= 10 else 56
    pixel_side = max_side / max(rows, columns)
    if pixel_side >= 1:
        pixel_side = int(pixel_side)  # An integer size keeps the pixels' edges sharp.
    width = max(pixel_side * columns, 16)
    height = max(pixel_side * rows, 16)
    column_pitch = max(width, text_width(last_label, LABEL_SIZE)) + _BITMAP_GAP
    row_pitch = height + _LABEL_HEIGHT + _BITMAP_GAP / 2

    graphics: list[Graphic] = []
    for index, (label, pixels) in enumerate(bitmaps.items()):
        row, column = divmod(index, per_row)
        x = MARGIN + column * column_pitch
        y = _BODY_TOP + row * row_pitch
        graphics += [
            text_line(x, y + 9, label, LABEL_SIZE, MUTED_COLOUR),
            Bitmap(x, y + _LABEL_HEIGHT, width, height, pixels),
        ]
    return _with_title(title, note, per_row * column_pitch, ceil_div(len(bitmaps), per_row) * row_pitch, graphics)


def _with_title(title: str, note: str, width: float, height: float, graphics: list[Graphic]) -> Drawing:
    """Finish a drawing: add the title, the note and the margins to graphics that fill `width` by `height`."""
    title_width = 1.1 * text_width(title, TITLE_SIZE)  # Bold text is wider.
    width = max(width, text_width(note, NUMBER_SIZE), title_width)
    return Drawing(
        width=round(width) + 2 * MARGIN,
        height=round(_BODY_TOP + height) + MARGIN,
        graphics=[*title_lines(title, note), *graphics],
        description=f"{title}: {note}",
    )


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
