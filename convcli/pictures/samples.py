"""What every decoder's samples need: room, the right way up, and the full range of levels."""

import io
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from convcli import limits
from convcli.engine.arrays import Array
from convcli.files.tensor import Metadata, Picture
from convcli.geometry import Shape
from convcli.pictures.exif import as_block, with_exif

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


# Whole frames from the patches that GIF and PNG store. Pillow and imagecodecs both get their transparency wrong.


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


# What the formats that go through Pillow share.


Image.MAX_IMAGE_PIXELS = None  # Our own limit is checked in `frames_of`.


def frames_of(image: Any) -> Frames:
    count = getattr(image, "n_frames", 1)
    mode = ("L" if image.mode in ("1", "L") else "RGB") + ("A" if image.has_transparency_data else "")
    require_room(count, image.height, image.width, len(mode))
    pixels, durations = np.empty((count, image.height, image.width, len(mode)), np.uint8), []
    for index, frame in enumerate(pixels):
        image.seek(index)
        frame[...] = np.atleast_3d(image.convert(mode))
        durations.append(image.info.get("duration", 0))
    return pixels, describe(image)._replace(alpha=mode.endswith("A"), durations=tuple(durations))


def describe(image: Any) -> Picture:
    info = image.info
    metadata = Metadata(xmp=info.get("xmp", b""))
    if "exif" in info:
        metadata = with_exif(metadata, info["exif"])
    return Picture(profile=info.get("icc_profile"), dpi=info.get("dpi"), loop=info.get("loop", 0), metadata=metadata)


def durations_of(pixels: Array, picture: Picture) -> list[int]:
    return [round(duration) for duration in picture.durations] or [100] * len(pixels)


def encoded(pixels: Array, name: str, picture: Picture, **options: Any) -> bytes:
    frames = [Image.fromarray(frame[..., 0] if frame.shape[2] == 1 else frame) for frame in pixels]
    first, *rest = (frame.convert("RGBA") if frame.mode == "LA" else frame for frame in frames)
    exif = picture.metadata.exif and as_block(picture.metadata.exif)
    facts = {"icc_profile": picture.profile, "dpi": picture.dpi, "exif": exif, "xmp": picture.metadata.xmp}
    options |= {key: value for key, value in facts.items() if value}
    if rest:
        options |= {"save_all": True, "append_images": rest, "duration": durations_of(pixels, picture)}
    first.save(buffer := io.BytesIO(), name, loop=min(65535, picture.loop), **options)
    return buffer.getvalue()
