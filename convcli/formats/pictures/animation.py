"""Whole frames from the patches that GIF and PNG store. Pillow and imagecodecs both get their transparency wrong."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array
from convcli.geometry import Shape


class Patch(NamedTuple):
    pixels: Array
    """(H, W, C), with alpha if the frames have it."""
    top: int
    left: int
    blends: bool
    """It is laid over what is there, and does not replace it."""
    afterwards: str
    """`keep`, `clear` or `restore`: what becomes of its area before the next frame."""


def compose(patches: Iterable[Patch], shape: Shape, dtype: np.dtype) -> Array:
    """(N, H, W, C) frames, on a canvas that starts out transparent."""
    frames, canvas = np.empty(shape, dtype), np.zeros(shape[1:], dtype)
    has_alpha = shape[3] in (2, 4)
    for frame, patch in zip(frames, patches, strict=True):
        height, width = patch.pixels.shape[:2]
        area = slice(patch.top, patch.top + height), slice(patch.left, patch.left + width)
        frame[...] = canvas
        if patch.blends and has_alpha:
            _lay_over(frame[area], patch.pixels)
        else:
            frame[area] = patch.pixels
        if patch.afterwards != "restore":
            canvas[area] = frame[area] if patch.afterwards == "keep" else 0
    return frames


def _lay_over(below: Array, above: Array) -> None:
    top, alpha = np.iinfo(below.dtype).max, above[..., -1]
    whole_pixel = f"V{below.shape[2] * below.itemsize}"  # These copy several times faster.
    np.copyto(below.view(whole_pixel)[..., 0], above.view(whole_pixel)[..., 0], where=alpha == top)
    if (partly := (alpha > 0) & (alpha < top)).any():
        back, front = below[partly] / top, above[partly] / top
        showing = back[:, -1:] * (1 - front[:, -1:])
        cover = front[:, -1:] + showing
        colour = (front[:, :-1] * front[:, -1:] + back[:, :-1] * showing) / cover
        below[partly] = np.rint(np.hstack([colour, cover]) * top)
