"""Drawings as PNG and GIF. For speed, each distinct box and text is drawn once, cached, and then only pasted."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from convcli.figures.drawing import BACKGROUND, COLOURS, Bitmap, Drawing, Point, Polyline, Rectangle, TextLine, font

_SUPERSAMPLING = 3  # Pillow smooths only text, so other graphics are drawn this much larger and then shrunk.
_MASK_MARGIN = 2  # Masks of text and lines have this much spare room, so that their edges are not cut off.
_PNG_SIDE = 2400  # The longer side has about this many pixels.
_GIF_SIDE = 1400

_ANIMATION_MS = 15_000  # An animation lasts about this long, within the limits on each frame.
_MIN_FRAME_MS = 300
_MAX_FRAME_MS = 1200
_LAST_FRAME_MS = 2500


def write_png(file: BinaryIO, drawing: Drawing) -> None:
    _render(drawing, _choose_scale(drawing, _PNG_SIDE)).save(file, "png", compress_level=3)


def write_gif(file: BinaryIO, drawings: list[Drawing], delay: float | None = None) -> None:
    """Write an animation that loops, with one frame for each drawing. Each lasts `delay` seconds, if that is given."""
    scale = _choose_scale(drawings[0], _GIF_SIDE)
    palette = _shared_palette(_render(drawings[len(drawings) // 2], scale))
    first, *others = (
        _render(drawing, scale).quantize(palette=palette, dither=Image.Dither.NONE) for drawing in drawings
    )
    first.save(file, "gif", save_all=True, append_images=others, duration=_durations(len(drawings), delay), loop=0)


def _durations(frames: int, delay: float | None) -> list[int]:
    """Give each frame its milliseconds. They are multiples of 10, because GIF counts in hundredths of a second."""
    if delay is not None:
        return [10 * round(100 * delay)] * frames
    frame_ms = min(max(_ANIMATION_MS // frames // 10 * 10, _MIN_FRAME_MS), _MAX_FRAME_MS)
    return [frame_ms] * (frames - 1) + [_LAST_FRAME_MS]


def _choose_scale(drawing: Drawing, wanted_side: int) -> float:
    """Choose the number of pixels per point, from 1 to 3. It is a multiple of a half, which keeps edges sharp."""
    halves = round(2 * wanted_side / max(drawing.width, drawing.height))
    return min(max(halves / 2, 1), 3)


def _shared_palette(typical_frame: Image.Image) -> Image.Image:
    """Make one palette for all frames, so that nothing flickers.

    It has the figure's flat colours and no others that are close to them, so that the flat colours stay exact.
    """
    flat_names = dict.fromkeys([BACKGROUND, *chain(*COLOURS.values())])
    flat = np.array([ImageColor.getrgb(name) for name in flat_names])
    quantized = typical_frame.quantize(255 - len(flat), Image.Quantize.FASTOCTREE)
    candidates = np.reshape(quantized.getpalette() or [], (-1, 3))
    distance_to_flat = np.abs(candidates[:, None] - flat).max(axis=2).min(axis=1)
    colours = np.concatenate([flat, candidates[distance_to_flat > 8]])
    palette = Image.new("P", (1, 1))
    palette.putpalette(colours.astype(np.uint8).tobytes())
    return palette


def _render(drawing: Drawing, scale: float) -> Image.Image:
    image = Image.new("RGB", (round(drawing.width * scale), round(drawing.height * scale)), BACKGROUND)
    for graphic in drawing.graphics:
        match graphic:
            case TextLine():
                _paste_text(image, graphic, scale)
            case Rectangle():
                _paste_rectangle(image, graphic, scale)
            case Polyline():
                _paste_polyline(image, graphic, scale)
            case Bitmap():
                _paste_bitmap(image, graphic, scale)
    return image


def _paste_text(image: Image.Image, line: TextLine, scale: float) -> None:
    size = line.size * scale
    pieces = [(piece, colour) for text, colour in line.parts for piece in re.split("([×≈])", text) if piece]
    parts = [(*_text_mask(piece, size, line.bold), colour) for piece, colour in pieces]
    width = sum(advance for _, advance, _ in parts)
    x = line.x * scale - {"start": 0, "middle": width / 2, "end": width}[line.anchor]
    top = round(line.y * scale - size * 0.75)
    for mask, advance, colour in parts:
        image.paste(colour, (round(x) - _MASK_MARGIN, top), mask)
        x += advance


def _paste_rectangle(image: Image.Image, rectangle: Rectangle, scale: float) -> None:
    sprite = _rectangle_sprite(rectangle._replace(x=0, y=0), scale)  # Without its position, it is cached only once.
    image.paste(sprite, (round((rectangle.x - 1) * scale), round((rectangle.y - 1) * scale)), sprite)


def _paste_polyline(image: Image.Image, polyline: Polyline, scale: float) -> None:
    left = min(x for x, _ in polyline.points) - _MASK_MARGIN
    top = min(y for _, y in polyline.points) - _MASK_MARGIN
    points = tuple((x - left, y - top) for x, y in polyline.points)
    mask = _lines_mask((points,), thickness=2, scale=scale)
    image.paste(polyline.colour, (round(left * scale), round(top * scale)), mask)


def _paste_bitmap(image: Image.Image, bitmap: Bitmap, scale: float) -> None:
    width = max(1, round(bitmap.width * scale))
    height = max(1, round(bitmap.height * scale))
    is_enlarged = width >= 2 * bitmap.pixels.shape[1]
    resampling = Image.Resampling.NEAREST if is_enlarged else Image.Resampling.BOX
    resized = Image.fromarray(bitmap.pixels).resize((width, height), resampling)
    image.paste(resized, (round(bitmap.x * scale), round(bitmap.y * scale)))


@lru_cache(4096)
def _text_mask(text: str, size: float, bold: bool) -> tuple[Image.Image, float]:
    """Return the mask of a text, and the distance in pixels from its start to the start of the next text."""
    if text == "×":
        return _times_sign_mask(size), 0.58 * size
    if text == "≈":
        return _almost_equal_sign_mask(size), 0.58 * size
    advance = font(size).getlength(text)
    mask = Image.new("L", (round(advance) + 2 * _MASK_MARGIN + 1, round(size * 1.5)))
    stroke_width = size / 50 if bold else 0  # The font has no bold face.
    ImageDraw.Draw(mask).text((_MASK_MARGIN, size * 1.1), text, 255, font(size), anchor="ls", stroke_width=stroke_width)
    return mask, advance


def _times_sign_mask(size: float) -> Image.Image:
    """Draw "×" as two lines, because the font does not have it."""
    left, right = (_MASK_MARGIN + fraction * size for fraction in (0.11, 0.47))
    top, bottom = ((0.55 + fraction) * size - 0.04 * size for fraction in (0.11, 0.47))
    falling = (left, top), (right, bottom)
    rising = (left, bottom), (right, top)
    return _lines_mask((falling, rising), thickness=size / 14, scale=1)


def _almost_equal_sign_mask(size: float) -> Image.Image:
    """Draw "≈" as two waves, because the font does not have it."""
    along = np.linspace(0, 1, 13)
    xs = _MASK_MARGIN + (0.03 + 0.52 * along) * size
    wave = -0.06 * np.sin(2 * np.pi * along)
    lines = tuple(tuple(zip(xs, (height + wave) * size, strict=True)) for height in (0.69, 0.91))
    return _lines_mask(lines, thickness=size / 14, scale=1)


@lru_cache(256)
def _lines_mask(lines: Iterable[tuple[Point, ...]], thickness: float, scale: float) -> Image.Image:
    points = list(chain(*lines))
    width = round((max(x for x, _ in points) + _MASK_MARGIN) * scale)
    height = round((max(y for _, y in points) + _MASK_MARGIN) * scale)
    mask = Image.new("L", (width * _SUPERSAMPLING, height * _SUPERSAMPLING))
    factor = scale * _SUPERSAMPLING
    for line in lines:
        scaled = [(x * factor, y * factor) for x, y in line]
        ImageDraw.Draw(mask).line(scaled, fill=255, width=round(thickness * factor), joint="curve")
    return mask.reduce(_SUPERSAMPLING)


@lru_cache(1024)
def _rectangle_sprite(rectangle: Rectangle, scale: float) -> Image.Image:
    """Draw a rectangle on a transparent image, which has one point to spare on each side for the outline."""
    factor = scale * _SUPERSAMPLING
    width = round((rectangle.width + 2) * scale) * _SUPERSAMPLING
    height = round((rectangle.height + 2) * scale) * _SUPERSAMPLING
    outline_width = rectangle.outline_width if rectangle.outline else 0

    def draw(outline: str | None, overhang: float) -> Image.Image:
        sprite = Image.new("RGBA", (width, height))
        inset = (1 - overhang) * factor
        corners = inset, inset, width - inset - 1, height - inset - 1
        ImageDraw.Draw(sprite).rounded_rectangle(
            corners, rectangle.radius * factor, rectangle.fill, outline, round(outline_width * factor)
        )
        return sprite

    sprite = draw(rectangle.outline, overhang=outline_width / 2)  # As in SVG, the outline is centred on the edge.
    if rectangle.dashed:
        # Pillow has no dashes, so diagonal stripes of the outline are painted over.
        rows, columns = np.indices((height, width))
        gaps = (rows + columns) / factor % 7 > 4
        sprite.paste(draw(None, overhang=0), mask=Image.fromarray(gaps))
    return sprite.reduce(_SUPERSAMPLING)
