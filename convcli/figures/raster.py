"""Drawings as PNG and GIF. Each different box and word is drawn once, and then only pasted."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from convcli.figures.drawing import COLOURS, PAPER, Drawing, Picture, Rectangle, Stroke, Text, font

_FINER = 3  # Pillow smooths only text, so other shapes are drawn larger and then shrunk.
_PNG_WIDTH, _GIF_WIDTH = 2400, 1400
_LAST_FRAME_MS = 2500


def write_png(file: BinaryIO, drawing: Drawing) -> None:
    _image(drawing, _scale(drawing, _PNG_WIDTH)).save(file, "png", compress_level=3)


def write_gif(file: BinaryIO, drawings: list[Drawing]) -> None:
    scale = _scale(drawings[0], _GIF_WIDTH)
    palette = _palette(_image(drawings[len(drawings) // 2], scale))
    first, *others = (_image(each, scale).quantize(palette=palette, dither=Image.Dither.NONE) for each in drawings)
    pause = min(max(150_000 // len(drawings) // 100 * 10, 300), 1200)
    durations = [pause] * len(others) + [_LAST_FRAME_MS]
    first.save(file, "gif", save_all=True, append_images=others, duration=durations, loop=0)


def _scale(drawing: Drawing, wanted_width: int) -> float:
    """In halves, which keeps edges sharp."""
    return min(max(round(2 * wanted_width / max(drawing.width, drawing.height)) / 2, 1), 3)


def _palette(typical: Image.Image) -> Image.Image:
    """One for all frames, so that nothing flickers. Nothing else comes near a flat colour, so that those stay exact."""
    flat = np.array([ImageColor.getrgb(each) for each in dict.fromkeys([PAPER, *chain(*COLOURS.values())])])
    found = np.reshape(typical.quantize(255 - len(flat), Image.Quantize.FASTOCTREE).getpalette() or [], (-1, 3))
    apart = found[np.abs(found[:, None] - flat).max(2).min(1) > 8]
    palette = Image.new("P", (1, 1))
    palette.putpalette(np.concatenate([flat, apart]).astype(np.uint8).tobytes())
    return palette


def _image(drawing: Drawing, scale: float) -> Image.Image:
    image = Image.new("RGB", (round(drawing.width * scale), round(drawing.height * scale)), PAPER)
    for shape in drawing.shapes:
        if isinstance(shape, Text):
            _write(image, shape, scale)
        elif isinstance(shape, Rectangle):
            sprite = _box(shape._replace(x=0, y=0), scale)
            image.paste(sprite, (round((shape.x - 1) * scale), round((shape.y - 1) * scale)), sprite)
        elif isinstance(shape, Stroke):
            left, top = (min(each) - 2 for each in zip(*shape.points, strict=True))
            mask = _lines((tuple((x - left, y - top) for x, y in shape.points),), 2, scale)
            image.paste(shape.colour, (round(left * scale), round(top * scale)), mask)
        else:
            _paste_picture(image, shape, scale)
    return image


def _paste_picture(image: Image.Image, picture: Picture, scale: float) -> None:
    size = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
    is_enlarged = size[0] >= 2 * picture.pixels.shape[1]
    resized = Image.fromarray(picture.pixels).resize(
        size, Image.Resampling.NEAREST if is_enlarged else Image.Resampling.BOX
    )
    image.paste(resized, (round(picture.x * scale), round(picture.y * scale)))


def _write(image: Image.Image, text: Text, scale: float) -> None:
    size = text.size * scale
    words = [(_word(words, size, text.bold), colour) for words, colour in text.parts if words]
    width = sum(advance for (_, advance), _ in words)
    x = text.x * scale - {"start": 0, "middle": width / 2, "end": width}[text.anchor]
    for (mask, advance), colour in words:
        image.paste(colour, (round(x) - 2, round(text.y * scale - size * 0.75)), mask)
        x += advance


@lru_cache(4096)
def _word(words: str, size: float, bold: bool) -> tuple[Image.Image, float]:
    """Its mask, and how far it moves the pen."""
    if words == "×":  # The font has none.
        ends = [(2 + across * size, (0.55 + across) * size) for across in (0.11, 0.47)]
        (left, top), (right, bottom) = ((x, y - 0.04 * size) for x, y in ends)
        return _lines((((left, top), (right, bottom)), ((left, bottom), (right, top))), size / 14, 1), 0.58 * size
    advance = font(size).getlength(words)
    mask = Image.new("L", (round(advance) + 5, round(size * 1.5)))
    ImageDraw.Draw(mask).text((2, size * 1.1), words, 255, font(size), "ls", stroke_width=size / 50 * bold)
    return mask, advance


@lru_cache(256)
def _lines(lines: Iterable[tuple[tuple[float, float], ...]], width: float, scale: float) -> Image.Image:
    right, bottom = (round((max(each) + 2) * scale) for each in zip(*chain(*lines), strict=True))
    mask, factor = Image.new("L", (right * _FINER, bottom * _FINER)), scale * _FINER
    for line in lines:
        ImageDraw.Draw(mask).line([(x * factor, y * factor) for x, y in line], 255, round(width * factor), "curve")
    return mask.reduce(_FINER)


@lru_cache(1024)
def _box(box: Rectangle, scale: float) -> Image.Image:
    """With a point to spare on each side, for the outline."""
    factor, half = scale * _FINER, box.outline_width / 2 if box.outline else 0
    size = round((box.width + 2) * scale) * _FINER, round((box.height + 2) * scale) * _FINER

    def drawn(outline: str | None, grown: float) -> Image.Image:
        sprite, inset = Image.new("RGBA", size), (1 - grown) * factor
        corners = inset, inset, size[0] - inset - 1, size[1] - inset - 1
        ImageDraw.Draw(sprite).rounded_rectangle(
            corners, box.radius * factor, box.fill, outline, round(2 * half * factor)
        )
        return sprite

    sprite = drawn(box.outline, half)
    if box.dashed:
        rows, columns = np.indices(size[::-1])
        sprite.paste(drawn(None, 0), mask=Image.fromarray((rows + columns) / factor % 7 > 4))
    return sprite.reduce(_FINER)
