"""Writing a result as a picture, and what to do where the format cannot hold it."""

import math
from importlib import import_module
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from convcli import limits
from convcli.engine.arrays import Array
from convcli.errors import ConvError, setting
from convcli.files.tensor import Picture
from convcli.files.writing import PictureStyle
from convcli.geometry import Shape
from convcli.pictures.colour import restated
from convcli.pictures.metadata import Change, after, can_hold_stacks, choose

_USUAL_QUALITY, _LOSSLESS_QUALITY = 92, 100


class _Abilities(NamedTuple):
    codec: str
    bits: int = 8
    alpha: bool = False
    stacks: bool = False
    profile: bool = False
    lossy: bool = False
    longest_side: int = 2**31 - 1


FORMATS = {
    "png": _Abilities("png", 16, alpha=True, stacks=True, profile=True),
    "tif": _Abilities("tiff", 64, alpha=True, stacks=True, profile=True),
    "jpg": _Abilities("jpeg", profile=True, lossy=True, longest_side=65500),
    "webp": _Abilities("webp", alpha=True, stacks=True, profile=True, lossy=True, longest_side=16383),
    "avif": _Abilities("avif", alpha=True, stacks=True, profile=True, lossy=True, longest_side=32768),
    "gif": _Abilities("gif", alpha=True, stacks=True, lossy=True, longest_side=65535),
    "bmp": _Abilities("bmp"),
    **dict.fromkeys(("pnm", "ppm", "pgm"), _Abilities("pnm", 16)),
}


class PictureFile:
    """Planned before any work, so that what cannot be written is refused at once."""

    def __init__(
        self, shape: Shape, dtype: np.dtype, source: Picture, change: Change, name: str, style: PictureStyle
    ) -> None:
        """For pixels of (N, H, W, C) `shape`, made by this `change` from a file that said `source`."""
        self.name, self.style, self.can, self.dtype = name, style, FORMATS[name], dtype
        self._source = source
        is_same_format = source.storage.format == name
        if is_same_format and name == "bmp" and change.colours == 3:  # Many programs cannot read alpha in a BMP.
            self.can = self.can._replace(alpha=True)
        stays_lossless = is_same_format and name == "webp" and source.storage.lossless
        self.quality = style.quality or (_LOSSLESS_QUALITY if stays_lossless else _USUAL_QUALITY)
        images, height, width, channels = shape
        self.grid = is_grid(name, change, style)
        picture, self._notes = self._carried(source, change)
        metadata, self.dropped = choose(source.metadata, style.metadata or "none", name)
        storage = source.storage._replace(compression=style.compression or source.storage.compression)
        self.picture = picture._replace(metadata=metadata, storage=storage)
        if images > 1 and not self.grid and not self.can.stacks:
            raise ConvError(
                f"{name} cannot hold a stack of {images} pictures", f"Write .tif or .png, or add {setting('grid')}."
            )
        if name == "pgm" and change.colours == 3 and not self.grid:
            raise ConvError("pgm holds only grey pictures", f"Write .ppm, or add {setting('grid')}.")
        if self.grid:
            limits.enforce(images * channels, limits.PICTURE_PARTS, "tiles in a grid", "Write .npy, or a plain .tif.")
        elif name != "tif":
            limits.enforce(images, limits.PICTURE_PARTS, "frames in an animation", "Write .tif or .npy.")
        limits.enforce(images * height * width * (channels if self.grid else 1), limits.PICTURE_PIXELS, "pixels")
        limits.require_memory(images * channels * height * width * self.dtype.itemsize, "the picture")
        self._require_sides(height, width)

    @property
    def alters_pixels(self) -> bool:
        return self.can.lossy or self.grid or self.name == "ppm" or (self.picture.alpha and not self.can.alpha)

    @property
    def is_lossless_webp(self) -> bool:
        return self.name == "webp" and self.quality == _LOSSLESS_QUALITY

    def require_as_good_as_source(self) -> None:
        """For a file that replaces its own input, which was the only copy."""
        source, style = self._source, self.style
        if self.picture.alpha and not self.can.alpha:
            raise ConvError("the replaced file would lose its alpha", "Write another file.")
        if source.storage.bits > self.can.bits and style.bits is None:
            remedy = f"Write a .png or .tif file, or add {setting('bits', 8)} to lose that."
            raise ConvError("the replaced file would lose its depth of more than 8 bits", remedy)
        if source.storage.lossless and self.can.lossy and not self.is_lossless_webp and style.quality is None:
            remedy = f"Write a .png or .tif file, or add {setting('quality', _USUAL_QUALITY)} to lose that."
            raise ConvError("the replaced file would lose its lossless coding", remedy)

    def arrange(self, pixels: Array) -> tuple[Array, list[str]]:
        """(N, H, W, C) pixels as the format can hold them, and what that took."""
        notes = list(self._notes)
        if self.grid:
            return as_grid(pixels), [f"{len(pixels) * pixels.shape[3]} maps as a grid of tiles (.tif keeps channels)"]
        if self.picture.alpha and not self.can.alpha:
            pixels = _on_white(pixels)
            notes.append(f"{self.name} has no alpha, so the picture was laid on white")
        if self.name == "gif" and pixels.shape[3] > 1:
            notes.append("gif has at most 256 colours, and no partial transparency")
        elif self.is_lossless_webp:
            notes.append(f"lossless ({setting('quality')} changes this)")
        elif self.can.lossy and self.name != "gif":
            notes.append(f"quality {self.quality} ({setting('quality')} changes this)")
        return pixels.repeat(3, axis=3) if self.name == "ppm" and pixels.shape[3] == 1 else pixels, notes

    def encode(self, file: BinaryIO, pixels: Array) -> None:
        self._require_sides(*pixels.shape[1:3])
        codec = import_module(f"convcli.pictures.codecs.{self.can.codec}")
        codec.write(file, pixels, self.picture, self.quality)

    def _carried(self, picture: Picture, change: Change) -> tuple[Picture, list[str]]:
        """What the output says about its pixels, and notes on what the format cannot say."""
        if self.grid:
            return Picture(), []
        picture, notes = after(change, picture)
        if picture.stacks and (self.name != "tif" or not can_hold_stacks(picture, self.dtype)):
            picture = picture._replace(stacks=())
            notes.append(f"a {self.dtype} {self.name} cannot hold the stack's axes and channel names")
        is_grey = change.colours == 1 and self.name not in ("webp", "ppm")
        picture, colour_notes = restated(picture, self.name, self.can.profile, is_grey)
        return picture, notes + colour_notes

    def _require_sides(self, height: int, width: int) -> None:
        limits.enforce(max(height, width), self.can.longest_side, f"pixels on a side of a {self.name}", "Write .png.")


def holds_bits(name: str, change: Change, style: PictureStyle) -> int:
    if name not in FORMATS:
        raise ConvError(f"{name} is only read, so there is nothing of ours to compare it with", "Save it as PNG.")
    if (style.bits or 0) > FORMATS[name].bits:
        raise ConvError(f"{name} holds only 8 bits", f"Write .png or .tif, or leave out {setting('bits')}.")
    return style.bits or (min(FORMATS[name].bits, 16) if is_grid(name, change, style) else FORMATS[name].bits)


def is_grid(name: str, change: Change, style: PictureStyle) -> bool:
    return style.grid or (name != "tif" and change.colours not in (1, 3))


def _on_white(pixels: Array) -> Array:
    top = np.iinfo(pixels.dtype).max
    flat = np.empty_like(pixels[..., :-1])
    for start in range(0, pixels.shape[1], 64):
        band = pixels[:, start : start + 64]
        flat[:, start : start + 64] = np.rint(top - (top - band[..., :-1]) * (band[..., -1:] / np.float32(top)))
    return flat


# Feature maps side by side, each under its number.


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
