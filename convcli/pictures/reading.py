"""Reading a picture of any format: a codec decodes it, and then it is turned upright and its metadata is checked."""

import io
import logging
import os
import re
from importlib import import_module
from typing import BinaryIO

from convcli.files.binary import decoding
from convcli.files.tensor import Metadata, PictureInfo, Tensor
from convcli.pictures import exif
from convcli.pictures.colour import is_usable_profile
from convcli.pictures.samples import Frames, turn_upright

_CODEC_MODULES = {"jpg": "jpeg", "tif": "tiff"}  # The other formats' modules have the format's name.
_STANDARD_INPUT = 0
_PADDING_BYTES = b"\0\xff \r\n\x1a"

for _library in ("imagecodecs", "tifffile"):
    logging.getLogger(_library).addHandler(logging.NullHandler())  # They log harmless remarks to standard error.


def read_picture(file: BinaryIO, format_name: str) -> Tensor:
    """Read a picture as (H, W) if it is grey, as (H, W, C) otherwise, or as (N, H, W, C) if it has several frames."""
    pixels, picture = _decode(file, format_name)
    storage = picture.storage._replace(format=format_name, bits=8 * pixels.itemsize)
    picture = _without_invalid_fields(picture, len(pixels))._replace(source=_source(file), storage=storage)
    orientation = None if format_name == "heic" else _orientation(picture.metadata)  # libheif applies it itself.
    pixels, picture = turn_upright(pixels, picture, orientation)
    if len(pixels) == 1:
        pixels = pixels[0, :, :, 0] if pixels.shape[3] == 1 else pixels[0]
    return Tensor(pixels, format_name, picture, notes=picture.notes)


def _decode(file: BinaryIO, format_name: str) -> Frames:
    codec = import_module(f"convcli.pictures.codecs.{_CODEC_MODULES.get(format_name, format_name)}")
    with decoding(format_name.upper()):
        if format_name == "tif":  # A TIFF may be larger than memory, so its codec reads the file in parts.
            return codec.read(file)
        size = file.seek(0, io.SEEK_END)  # Without a size, a buffered file copies everything twice.
        file.seek(0)
        data = file.read(size)
        pixels, picture = codec.read(data)
    if picture.storage.end and data[picture.storage.end :].strip(_PADDING_BYTES):
        picture = picture.with_unsupported("what follows the picture, such as a motion photo's video")
    return pixels, picture


def _without_invalid_fields(picture: PictureInfo, frame_count: int) -> PictureInfo:
    """Drop a colour profile that cannot be used, an absurd resolution, and the duration of a single frame."""
    return picture._replace(
        profile=picture.profile if is_usable_profile(picture.profile) else None,
        dpi=picture.dpi if picture.dpi and all(0 < dots < 2**40 for dots in picture.dpi) else None,
        durations=picture.durations if frame_count > 1 else (),
    )


def _source(file: BinaryIO) -> str | int:
    format_name = getattr(file, "name", None)
    return os.fspath(format_name) if isinstance(format_name, str | os.PathLike) else _STANDARD_INPUT


def _orientation(metadata: Metadata) -> int | None:
    """Return the orientation that EXIF states, or else the one that XMP states."""
    orientation = exif.orientation(metadata.exif)
    if orientation is not None or not metadata.xmp:
        return orientation
    match = re.search(rb"""tiff:Orientation(?:=["']|>)(\d)""", metadata.xmp)
    return int(match[1]) if match else None
