"""What the codecs share: size limits, orientation, scaling samples, composing animations, and calling Pillow."""

import io
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from convcli import limits
from convcli.engine.arrays import Array
from convcli.files.outbox import contiguous_anywhere
from convcli.files.tensor import Metadata, PictureInfo
from convcli.geometry import Shape
from convcli.pictures.exif import as_block, with_exif

Frames = tuple[Array, PictureInfo]
"""What a codec reads: (N, H, W, C) pixels, and what the file says about them."""

size_listener: ContextVar[Callable[[int, int, int], None] | None] = ContextVar("size listener", default=None)
"""A function that is called with a picture's height, width and bytes per pixel before the decoding starts."""

Image.MAX_IMAGE_PIXELS = None  # `require_room` checks convcli's own limit instead.


def require_room(frames: int, height: int, width: int, pixel_bytes: int) -> None:
    """Refuse a picture that has too many pixels or does not fit in memory, before it is decoded there."""
    limits.enforce(frames * height * width, limits.PICTURE_PIXELS, "pixels")
    limits.require_memory(frames * height * width * pixel_bytes, f"a picture of {width}x{height}")
    announce_size(height, width, pixel_bytes)


def announce_size(height: int, width: int, pixel_bytes: int) -> None:
    """Tell the `size_listener`, if there is one, what is about to be decoded."""
    if listener := size_listener.get():
        listener(height, width, pixel_bytes)


def turn_upright(pixels: Array, picture: PictureInfo, orientation: int | None) -> Frames:
    """Transpose and flip the pixels as an EXIF orientation, 1 to 8, says."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(1, 2)
        dpi = (picture.dpi[1], picture.dpi[0]) if picture.dpi else None
        stacks = tuple(stack._replace(spacing=tuple(reversed(stack.spacing))) for stack in picture.stacks)
        picture = picture._replace(dpi=dpi, stacks=stacks)
    if orientation in (3, 4, 7, 8):
        pixels = np.flip(pixels, axis=1)
    if orientation in (2, 3, 6, 7):
        pixels = np.flip(pixels, axis=2)
    if pixels.flags.c_contiguous or pixels.strides[3] != pixels.itemsize:
        return pixels, picture
    whole_pixels = pixels.view(f"V{pixels.shape[3] * pixels.itemsize}")  # These copy several times faster than samples.
    return contiguous_anywhere(whole_pixels).view(pixels.dtype), picture


def to_full_scale(pixels: Array, max_level: int) -> Array:
    """Scale samples of 0..`max_level` to 0..255 as uint8, or to 0..65535 as uint16 if they need more than 8 bits."""
    if max_level > 65535:
        raise ValueError("its samples have more than 16 bits")
    dtype = np.dtype(np.uint8 if max_level < 256 else np.uint16)
    full_scale = 256**dtype.itemsize - 1
    pixels = pixels.astype(dtype, copy=False)
    if max_level == full_scale:
        return pixels
    lookup_table = np.rint(np.arange(max_level + 1) * (full_scale / max_level)).astype(dtype)
    return lookup_table[pixels]


# Animations.


class Patch(NamedTuple):
    """The rectangle that one frame of a GIF or a PNG draws on the canvas."""

    pixels: Array
    """(H, W, C), with alpha if the frames have it."""
    top: int
    left: int
    blends: bool
    """Whether the patch is blended with the canvas, rather than replacing that part of it."""
    disposal: str
    """What becomes of the patch's area before the next frame: `keep`, `clear` or `restore`."""


def compose_frames(patches: Iterable[Patch], shape: Shape, dtype: np.dtype) -> Array:
    """Draw the patches on a canvas that starts out transparent, and return the (N, H, W, C) frames.

    Pillow and imagecodecs can do this too, but both get the transparency wrong.
    """
    frames = np.empty(shape, dtype)
    canvas = np.zeros(shape[1:], dtype)
    has_alpha = shape[3] in (2, 4)
    for frame, patch in zip(frames, patches, strict=True):
        height, width = patch.pixels.shape[:2]
        area = slice(patch.top, patch.top + height), slice(patch.left, patch.left + width)
        frame[...] = canvas
        if patch.blends and has_alpha:
            _blend(frame[area], patch.pixels)
        else:
            frame[area] = patch.pixels
        if patch.disposal == "keep":
            canvas[area] = frame[area]
        elif patch.disposal == "clear":
            canvas[area] = 0
    return frames


def _blend(below: Array, above: Array) -> None:
    """Composite `above` over `below`, in place. Alpha is the last channel of both."""
    max_level = np.iinfo(below.dtype).max
    alpha = above[..., -1]
    whole_pixel = f"V{below.shape[2] * below.itemsize}"  # Whole pixels copy several times faster than samples.
    np.copyto(below.view(whole_pixel)[..., 0], above.view(whole_pixel)[..., 0], where=alpha == max_level)
    translucent = (alpha > 0) & (alpha < max_level)
    if translucent.any():
        back = below[translucent] / max_level
        front = above[translucent] / max_level
        front_weight = front[:, -1:]
        back_weight = back[:, -1:] * (1 - front_weight)
        new_alpha = front_weight + back_weight
        colour = (front[:, :-1] * front_weight + back[:, :-1] * back_weight) / new_alpha
        below[translucent] = np.rint(np.hstack([colour, new_alpha]) * max_level)


def frame_durations(pixels: Array, picture: PictureInfo) -> list[int]:
    """Return how long to show each frame, in milliseconds. The default is 100."""
    return [round(duration) for duration in picture.durations] or [100] * len(pixels)


# Pillow.


def read_with_pillow(image: Any) -> Frames:
    """Decode every frame of an open Pillow image to 8-bit grey or RGB, with alpha if it has any."""
    count = getattr(image, "n_frames", 1)
    mode = "L" if image.mode in ("1", "L") else "RGB"
    if image.has_transparency_data:
        mode += "A"
    require_room(count, image.height, image.width, len(mode))
    pixels = np.empty((count, image.height, image.width, len(mode)), np.uint8)
    durations = []
    for index, frame in enumerate(pixels):
        image.seek(index)
        frame[...] = np.atleast_3d(image.convert(mode))
        durations.append(image.info.get("duration", 0))
    return pixels, describe_pillow_image(image)._replace(alpha=mode.endswith("A"), durations=tuple(durations))


def describe_pillow_image(image: Any) -> PictureInfo:
    """Return the metadata that Pillow found in an open image."""
    info = image.info
    metadata = Metadata(xmp=info.get("xmp", b""))
    if "exif" in info:
        metadata = with_exif(metadata, info["exif"])
    return PictureInfo(
        profile=info.get("icc_profile"), dpi=info.get("dpi"), loop=info.get("loop", 0), metadata=metadata
    )


def encode_with_pillow(pixels: Array, pillow_format: str, picture: PictureInfo, **options: Any) -> bytes:
    """Return a file of (N, H, W, C) pixels with the picture's metadata. `options` go to Pillow's `save`."""
    frames = [Image.fromarray(frame[..., 0] if frame.shape[2] == 1 else frame) for frame in pixels]
    first, *rest = (frame.convert("RGBA") if frame.mode == "LA" else frame for frame in frames)
    exif = as_block(picture.metadata.exif) if picture.metadata.exif else None
    metadata = {"icc_profile": picture.profile, "dpi": picture.dpi, "exif": exif, "xmp": picture.metadata.xmp}
    options |= {key: value for key, value in metadata.items() if value}
    if rest:
        options |= {"save_all": True, "append_images": rest, "duration": frame_durations(pixels, picture)}
    buffer = io.BytesIO()
    first.save(buffer, pillow_format, loop=min(65535, picture.loop), **options)
    return buffer.getvalue()
