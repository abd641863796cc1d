"""Decoding a picture, and what holds for every format: it is upright, and senseless facts about it are left out."""

import io
import logging
import os
import re
from importlib import import_module
from typing import BinaryIO

from convcli.files.binary import decoding
from convcli.files.tensor import Metadata, Picture, Tensor
from convcli.pictures import exif
from convcli.pictures.colour import is_profile
from convcli.pictures.samples import Frames, upright

_READERS = {"jpg": "jpeg", "tif": "tiff"}
_STANDARD_INPUT = 0
_FILLER = b"\0\xff \r\n\x1a"

for _library in ("imagecodecs", "tifffile"):
    logging.getLogger(_library).addHandler(logging.NullHandler())  # They log harmless remarks to standard error.


def read_picture(file: BinaryIO, name: str) -> Tensor:
    pixels, picture = _decode(file, name)
    storage = picture.storage._replace(format=name, bits=8 * pixels.itemsize)
    picture = _plausible(picture, len(pixels))._replace(source=_source(file), storage=storage)
    pixels, picture = upright(pixels, picture, None if name == "heic" else _orientation(picture.metadata))
    if len(pixels) == 1:
        pixels = pixels[0, :, :, 0] if pixels.shape[3] == 1 else pixels[0]
    return Tensor(pixels, name, picture, notes=picture.notes)


def _decode(file: BinaryIO, name: str) -> Frames:
    codec = import_module(f"convcli.pictures.codecs.{_READERS.get(name, name)}")
    with decoding(name.upper()):
        if name == "tif":  # It may be far larger than its pixels.
            return codec.read(file)
        size = file.seek(0, io.SEEK_END)  # Without a size, a buffered file copies everything twice.
        file.seek(0)
        data = file.read(size)
        pixels, picture = codec.read(data)
    if picture.storage.end and data[picture.storage.end :].strip(_FILLER):
        picture = picture.with_other("what follows the picture, such as a motion photo's video")
    return pixels, picture


def _plausible(picture: Picture, frames: int) -> Picture:
    return picture._replace(
        profile=picture.profile if is_profile(picture.profile) else None,
        dpi=picture.dpi if picture.dpi and all(0 < dots < 2**40 for dots in picture.dpi) else None,
        durations=picture.durations if frames > 1 else (),
    )


def _source(file: BinaryIO) -> str | int:
    name = getattr(file, "name", None)
    return os.fspath(name) if isinstance(name, str | os.PathLike) else _STANDARD_INPUT


def _orientation(metadata: Metadata) -> int | None:
    if (stated := exif.orientation(metadata.exif)) is not None or not metadata.xmp:
        return stated
    found = re.search(rb"""tiff:Orientation(?:=["']|>)(\d)""", metadata.xmp)
    return int(found[1]) if found else None
