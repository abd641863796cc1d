"""Feature maps side by side, each under its number."""

import math

import numpy as np
from PIL import Image, ImageDraw

from convcli.engine.arrays import Array

_GAP, _LABEL_HEIGHT, _LETTER_WIDTH = 4, 14, 7


def as_grid(pixels: Array) -> Array:
    """(N, H, W, C) as one grey (1, H', W', 1) picture with a tile for each channel of each image."""
    images, height, width, channels = pixels.shape
    labels = [
        (f"n{image} " if images > 1 else "") + f"c{channel}" for image in range(images) for channel in range(channels)
    ]
    columns = math.ceil(math.sqrt(len(labels)))
    wide, high = max(width, _LETTER_WIDTH * len(labels[-1])) + _GAP, height + _LABEL_HEIGHT + _GAP
    sheet = Image.new("L", (columns * wide + _GAP, math.ceil(len(labels) / columns) * high), 255)
    corners = [(index % columns * wide + _GAP, index // columns * high) for index in range(len(labels))]
    pen = ImageDraw.Draw(sheet)
    for corner, label in zip(corners, labels, strict=True):
        pen.text(corner, label, fill=0)
    grid = np.asarray(sheet) * pixels.dtype.type(np.iinfo(pixels.dtype).max // 255)
    for index, (left, above) in enumerate(corners):
        image, channel = divmod(index, channels)
        grid[above + _LABEL_HEIGHT :, left:][:height, :width] = pixels[image, :, :, channel]
    return grid[None, :, :, None]
