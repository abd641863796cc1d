"""What every decoder's samples need: room, the right way up, and the full range of levels."""

from collections.abc import Callable
from contextvars import ContextVar

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array
from convcli.formats.picture import Picture

Frames = tuple[Array, Picture]
"""(N, H, W, C) pixels, and their metadata."""

size_listener: ContextVar[Callable[[int, int, int], None] | None] = ContextVar("size listener", default=None)
"""It is told a picture's height, width and bytes per pixel before the decoding starts."""


def require_room(frames: int, height: int, width: int, pixel_bytes: int) -> None:
    limits.enforce(frames * height * width, limits.PICTURE_PIXELS, "pixels")
    limits.require_memory(frames * height * width * pixel_bytes, f"a picture of {width}x{height}")
    if listener := size_listener.get():
        listener(height, width, pixel_bytes)


def upright(pixels: Array, picture: Picture, orientation: int | None) -> Frames:
    """Apply an EXIF orientation."""
    if orientation in (5, 6, 7, 8):
        stacks = tuple(stack._replace(spacing=stack.spacing[::-1]) for stack in picture.stacks)
        pixels, picture = pixels.swapaxes(1, 2), picture._replace(dpi=picture.dpi and picture.dpi[::-1], stacks=stacks)
    pixels = pixels[:, :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
    if pixels.flags.c_contiguous or pixels.strides[3] != pixels.itemsize:
        return pixels, picture
    whole_pixels = pixels.view(f"V{pixels.shape[3] * pixels.itemsize}")  # These copy several times faster.
    return np.ascontiguousarray(whole_pixels).view(pixels.dtype), picture


def full_scale(pixels: Array, top: int) -> Array:
    """Samples of 0..top as 0..255 or 0..65535."""
    if top > 65535:
        raise ValueError("its samples have more than 16 bits")
    dtype = np.dtype(np.uint8 if top < 256 else np.uint16)
    full = 256**dtype.itemsize - 1
    if top == full:
        return pixels.astype(dtype, copy=False)
    return np.rint(np.arange(top + 1) * (full / top)).astype(dtype)[pixels.astype(dtype, copy=False)]
