"""Feature maps side by side, each under its number."""

import math

import numpy as np
from PIL import Image, ImageDraw

from convcli.engine.arrays import Array

_GAP, _LABEL_HEIGHT, _LETTER_WIDTH = 4, 14, 7
_LEAST_SIDE, _MOST_ENLARGED = 64, 4096  # Small maps are enlarged, unless there are very many.


def as_grid(pixels: Array) -> Array:
    """(N, H, W, C) as one grey (1, H', W', 1) picture with a tile for each channel of each image."""
    if len(pixels) * pixels.shape[3] <= _MOST_ENLARGED and (factor := _LEAST_SIDE // max(pixels.shape[1:3])) > 1:
        pixels = pixels.repeat(factor, 1).repeat(factor, 2)
    images, height, width, channels = pixels.shape
    labels = [
        (f"n{image} " if images > 1 else "") + f"c{channel}" for image in range(images) for channel in range(channels)
    ]
    columns = math.ceil(math.sqrt(len(labels)))
    wide, high = max(width, _LETTER_WIDTH * len(labels[-1])) + _GAP, height + _LABEL_HEIGHT + _GAP
    rows, white = math.ceil(len(labels) / columns), np.iinfo(pixels.dtype).max
    grid = np.full((rows * high, columns * wide + _GAP), white, pixels.dtype)
    letters = {letter: _drawn(letter).astype(pixels.dtype) * (white // 255) for letter in "nc 0123456789"}
    for index, label in enumerate(labels):
        (row, column), (image, channel) = divmod(index, columns), divmod(index, channels)
        tile = grid[row * high :, column * wide + _GAP :]
        tile[:_LABEL_HEIGHT, : _LETTER_WIDTH * len(label)] = np.concatenate([letters[each] for each in label], axis=1)
        tile[_LABEL_HEIGHT : _LABEL_HEIGHT + height, :width] = pixels[image, :, :, channel]
    return grid[None, :, :, None]


def _drawn(letter: str) -> Array:
    """Drawing each label whole would take far longer than copying its letters."""
    image = Image.new("L", (_LETTER_WIDTH, _LABEL_HEIGHT), 255)
    ImageDraw.Draw(image).text((0, 0), letter, fill=0)
    return np.asarray(image)
