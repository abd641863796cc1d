"""Writing a result as a picture, and what to do where the format cannot hold it."""

import math
from importlib import import_module
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from convcli import limits
from convcli.engine.arrays import Array
from convcli.errors import ConvError, setting
from convcli.files.tensor import PictureInfo
from convcli.files.writing import PictureStyle
from convcli.geometry import Shape
from convcli.pictures.colour import express_colour_space
from convcli.pictures.metadata import PictureChange, can_hold_stacks, choose_metadata, describe_output

_DEFAULT_QUALITY = 92
_LOSSLESS_QUALITY = 100

# The layout of a grid of feature maps, in pixels.
_GAP = 4
_LABEL_HEIGHT = 14
_LETTER_WIDTH = 7
_ENLARGED_SIDE = 64  # Small maps are enlarged up to this size, unless there are very many.
_MAX_ENLARGED_MAPS = 4096


class _FormatFeatures(NamedTuple):
    """What a format can hold, and which module in `codecs` writes it."""

    codec: str
    bits: int = 8
    alpha: bool = False
    stacks: bool = False
    profile: bool = False
    lossy: bool = False
    longest_side: int = 2**31 - 1


FORMATS = {
    "png": _FormatFeatures("png", 16, alpha=True, stacks=True, profile=True),
    "tif": _FormatFeatures("tiff", 64, alpha=True, stacks=True, profile=True),
    "jpg": _FormatFeatures("jpeg", profile=True, lossy=True, longest_side=65500),
    "webp": _FormatFeatures("webp", alpha=True, stacks=True, profile=True, lossy=True, longest_side=16383),
    "avif": _FormatFeatures("avif", alpha=True, stacks=True, profile=True, lossy=True, longest_side=32768),
    "gif": _FormatFeatures("gif", alpha=True, stacks=True, lossy=True, longest_side=65535),
    "bmp": _FormatFeatures("bmp"),
    **dict.fromkeys(("pnm", "ppm", "pgm"), _FormatFeatures("pnm", 16)),
}


class PictureFile:
    """The plan for a picture file. It is made before any work, so that what cannot be written is refused at once."""

    def __init__(
        self,
        shape: Shape,
        dtype: np.dtype,
        source: PictureInfo,
        change: PictureChange,
        format_name: str,
        style: PictureStyle,
    ) -> None:
        """Plan for pixels of (N, H, W, C) `shape`. `source` describes the input, and `change` what the layers do."""
        self.name = format_name
        self.style = style
        self.dtype = dtype
        self._source = source
        self.can = FORMATS[format_name]
        """What the output's format can hold."""
        is_same_format = source.storage.format == format_name
        # Many programs cannot read alpha in a BMP, so it is written only if the input was a BMP too.
        if is_same_format and format_name == "bmp" and change.colours == 3:
            self.can = self.can._replace(alpha=True)
        stays_lossless = is_same_format and format_name == "webp" and source.storage.lossless
        self.quality = style.quality or (_LOSSLESS_QUALITY if stays_lossless else _DEFAULT_QUALITY)
        self.grid = is_grid(format_name, change, style)
        picture, self._notes = self._describe_in_format(source, change)
        metadata, self.dropped = choose_metadata(source.metadata, style.metadata or "none", format_name)
        if source.no_data is not None and (format_name != "tif" or self.grid):
            self._notes.append(
                "missing cells are black, because only a TIFF that is not a grid can store a no-data value"
            )
        storage = source.storage._replace(compression=style.compression or source.storage.compression)
        self.picture = picture._replace(metadata=metadata, storage=storage)
        self._require_writable(shape, change.colours)

    @property
    def alters_pixels(self) -> bool:
        """Whether reading the file back may give other pixels than were computed."""
        return self.can.lossy or self.grid or self.name == "ppm" or self._loses_alpha

    @property
    def is_lossless_webp(self) -> bool:
        return self.name == "webp" and self.quality == _LOSSLESS_QUALITY

    @property
    def _loses_alpha(self) -> bool:
        return self.picture.alpha and not self.can.alpha

    def require_as_good_as_source(self) -> None:
        """Refuse to lose alpha, depth or lossless coding. This is for a file that replaces its input, the only copy."""
        storage = self._source.storage
        if self._loses_alpha:
            raise ConvError("the replaced file would lose its alpha channel (transparency)", "Write to another file.")
        if storage.bits > self.can.bits and self.style.bits is None:
            remedy = f"Write a .png or .tif file, or add {setting('bits', 8)} to accept this loss."
            raise ConvError("the replaced file has more than 8 bits per value, and would be reduced to 8 bits", remedy)
        if storage.lossless and self.can.lossy and not self.is_lossless_webp and self.style.quality is None:
            remedy = f"Write a .png or .tif file, or add {setting('quality', _DEFAULT_QUALITY)} to accept this loss."
            raise ConvError("the replaced file is lossless, and would get lossy compression", remedy)

    def arrange(self, pixels: Array, about_zero: Array | None = None) -> tuple[Array, list[str]]:
        """Return (N, H, W, C) pixels in a form that the format can hold, and notes on what was changed or lost.

        `about_zero` is a mask of the maps that a grid labels as "about 0".
        """
        if self.grid:
            note = f"{len(pixels) * pixels.shape[3]} feature maps, shown as a grid (a .tif file keeps them as channels)"
            return _as_grid(pixels, about_zero), [note]
        notes = list(self._notes)
        if self._loses_alpha:
            pixels = _composite_on_white(pixels)
            notes.append(f"{self.name} has no transparency, so the picture was put on a white background")
        if self.name == "gif" and pixels.shape[3] > 1:
            notes.append("gif has at most 256 colours, and no partial transparency")
        elif self.is_lossless_webp:
            notes.append(f"lossless ({setting('quality')} changes this)")
        elif self.can.lossy and self.name != "gif":
            notes.append(f"quality {self.quality} ({setting('quality')} changes this)")
        if self.name == "ppm" and pixels.shape[3] == 1:
            pixels = pixels.repeat(3, axis=3)
        return pixels, notes

    def encode(self, file: BinaryIO, pixels: Array) -> None:
        """Write pixels that `arrange` returned."""
        self._require_sides(*pixels.shape[1:3])
        codec = import_module(f"convcli.pictures.codecs.{self.can.codec}")
        codec.write(file, pixels, self.picture, self.quality)

    def _describe_in_format(self, picture: PictureInfo, change: PictureChange) -> tuple[PictureInfo, list[str]]:
        """Return what the output file says about its pixels, and notes on what its format cannot say."""
        if self.grid:
            return PictureInfo(), []
        picture, notes = describe_output(change, picture)
        if picture.stacks and (self.name != "tif" or not can_hold_stacks(picture, self.dtype)):
            picture = picture._replace(stacks=())
            notes.append(f"a {self.dtype} {self.name} cannot hold the stack's axes and channel names")
        is_grey = change.colours == 1 and self.name not in ("webp", "ppm")
        picture, colour_notes = express_colour_space(picture, self.name, self.can.profile, is_grey)
        return picture, notes + colour_notes

    def _require_writable(self, shape: Shape, colours: int) -> None:
        """Refuse pixels that the format cannot hold, or that exceed a limit."""
        images, height, width, channels = shape
        if images > 1 and not self.grid and not self.can.stacks:
            remedy = f"Write a .tif or .png file, or add {setting('grid')}."
            raise ConvError(f"{self.name} cannot hold a stack of {images} pictures", remedy)
        if self.name == "pgm" and colours == 3 and not self.grid:
            raise ConvError("pgm holds only grey pictures", f"Write a .ppm file, or add {setting('grid')}.")
        if self.grid:
            limits.enforce(
                images * channels,
                limits.PICTURE_PARTS,
                "tiles in a grid",
                "Write a .npy file, or a .tif file that is not a grid.",
            )
        elif self.name != "tif":
            limits.enforce(images, limits.PICTURE_PARTS, "frames in an animation", "Write a .tif or .npy file.")
        if self.grid or self.name != "tif":  # These are encoded in memory.
            remedy = "Write a .npy file, or a .tif file that is not a grid."
            pixel_count = images * height * width * (channels if self.grid else 1)
            limits.enforce(pixel_count, limits.PICTURE_PIXELS, "pixels", remedy)
            limits.require_memory(math.prod(shape) * self.dtype.itemsize, "the picture", remedy)
        self._require_sides(height, width)

    def _require_sides(self, height: int, width: int) -> None:
        limits.enforce(
            max(height, width), self.can.longest_side, f"pixels on a side of a {self.name}", "Write a .png file."
        )


def max_sample_bits(format_name: str, change: PictureChange, style: PictureStyle) -> int:
    """Return how many bits a sample of the output may have."""
    if format_name not in FORMATS:
        message = f"convcli cannot write {format_name}, so it cannot make the expected picture to compare with"
        raise ConvError(message, "Save it as PNG.")
    max_bits = FORMATS[format_name].bits
    if not style.bits:
        return min(max_bits, 16) if is_grid(format_name, change, style) else max_bits
    if style.bits > max_bits:
        raise ConvError(f"{format_name} holds only 8 bits", f"Write a .png or .tif file, or remove {setting('bits')}.")
    return style.bits


def is_grid(format_name: str, change: PictureChange, style: PictureStyle) -> bool:
    """Return whether the channels are written as separate tiles. Only TIFF holds any number of channels."""
    return style.grid or (format_name != "tif" and change.colours not in (1, 3))


def _composite_on_white(pixels: Array) -> Array:
    """Remove alpha by blending with a white background. Working in bands of rows keeps the float arrays small."""
    white = np.iinfo(pixels.dtype).max
    opaque = np.empty_like(pixels[..., :-1])
    for start in range(0, pixels.shape[1], 64):
        band = pixels[:, start : start + 64]
        opacity = band[..., -1:] / np.float32(white)
        opaque[:, start : start + 64] = np.rint(white - (white - band[..., :-1]) * opacity)
    return opaque


def _as_grid(pixels: Array, about_zero: Array | None) -> Array:
    """Lay out (N, H, W, C) as one grey (1, H', W', 1) picture, with a labelled tile for each channel of each image."""
    if len(pixels) * pixels.shape[3] <= _MAX_ENLARGED_MAPS:
        factor = _ENLARGED_SIDE // max(pixels.shape[1:3])
        if factor > 1:
            pixels = pixels.repeat(factor, 1).repeat(factor, 2)
    images, height, width, channels = pixels.shape
    labels = [
        f"n{image} c{channel}" if images > 1 else f"c{channel}"
        for image in range(images)
        for channel in range(channels)
    ]
    if about_zero is not None and about_zero.size == len(labels):  # A volume has more tiles than maps.
        for index in np.flatnonzero(about_zero).tolist():
            labels[index] += " about 0"
    columns = math.ceil(math.sqrt(len(labels)))
    rows = math.ceil(len(labels) / columns)
    tile_width = max(width, _LETTER_WIDTH * max(map(len, labels))) + _GAP
    tile_height = height + _LABEL_HEIGHT + _GAP
    white = np.iinfo(pixels.dtype).max
    grid = np.full((rows * tile_height, columns * tile_width + _GAP), white, pixels.dtype)
    glyphs = {letter: _draw_letter(letter).astype(pixels.dtype) * (white // 255) for letter in set("".join(labels))}
    for index, label in enumerate(labels):
        row, column = divmod(index, columns)
        image, channel = divmod(index, channels)
        tile = grid[row * tile_height :, column * tile_width + _GAP :]
        tile[:_LABEL_HEIGHT, : _LETTER_WIDTH * len(label)] = np.concatenate(
            [glyphs[letter] for letter in label], axis=1
        )
        tile[_LABEL_HEIGHT : _LABEL_HEIGHT + height, :width] = pixels[image, :, :, channel]
    return grid[None, :, :, None]


def _draw_letter(letter: str) -> Array:
    """Draw one black letter on white. Copying letters is far quicker than drawing each label whole."""
    image = Image.new("L", (_LETTER_WIDTH, _LABEL_HEIGHT), 255)
    ImageDraw.Draw(image).text((0, 0), letter, fill=0)
    return np.asarray(image)
