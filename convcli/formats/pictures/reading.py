"""Decoding pictures. Pillow reads the headers; where its pixels would lose something, another library decodes."""

import io
import logging
import re
import struct
from collections.abc import Iterator
from importlib import import_module
from typing import Any, BinaryIO

import numpy as np

from convcli.engine.arrays import Array
from convcli.formats.arrays import decoding
from convcli.formats.picture import Picture
from convcli.formats.pictures.samples import Frames, cmyk_to_rgb, full_scale, require_room, upright
from convcli.formats.tensor import Tensor

_PLUGINS = {"png": "Png", "jpg": "Jpeg", "webp": "WebP", "gif": "Gif", "bmp": "Bmp", "avif": "Avif"}
_ORIENTATION = 274
_PNG_COLOUR = (b"gAMA", b"cHRM", b"sRGB", b"cICP")

for _library in ("imagecodecs", "tifffile", "netpbmfile"):
    logging.getLogger(_library).addHandler(logging.NullHandler())  # They log harmless remarks to standard error.


def read_picture(file: BinaryIO, name: str) -> Tensor:
    with decoding(name.upper()):
        if name == "tif":
            from convcli.formats.pictures.tiff import read_tiff

            pixels, picture = read_tiff(file)
        else:
            pixels, picture = _read_pnm(_contents(file)) if name == "pnm" else _read_with_pillow(_contents(file), name)
    if len(pixels) == 1:
        pixels = pixels[0, :, :, 0] if pixels.shape[3] == 1 else pixels[0]
    return Tensor(pixels, name, picture)


def _contents(file: BinaryIO) -> bytes:
    size = file.seek(0, io.SEEK_END)  # Without a size, a buffered file copies everything twice.
    file.seek(0)
    return file.read(size)


def _read_with_pillow(data: bytes, name: str) -> Frames:
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = None  # Our own limit is checked below.
    if name == "gif" and b"\0;" not in data[-1024:]:
        raise EOFError("it has no end mark")  # Pillow would take the frames that are there for all of them.
    plugin = import_module(f"PIL.{_PLUGINS[name]}ImagePlugin")
    image = getattr(plugin, f"{_PLUGINS[name]}ImageFile")(io.BytesIO(data))
    count = getattr(image, "n_frames", 1)  # A phone's multi-picture JPEG opens as its one photo.
    require_room(count, image.height, image.width, len(image.getbands()))
    chunks = dict(_png_chunks(data)) if name == "png" else {}
    # For a PNG, `getexif` decodes all pixels in case EXIF data follows them.
    exif = Image.Image.getexif(image) if name == "png" and b"eXIf" not in chunks else image.getexif()
    info = dict(image.info)
    exact = _without_pillow(data, name, image, count)
    pixels, durations = _frames(image, count) if exact is None else (exact, ())
    dpi = tuple(map(float, info["dpi"])) if all(info.get("dpi", [0])) else None
    profile = None if image.mode == "CMYK" else info.get("icc_profile")
    plays = info.get("loop", 0) if name != "gif" else info["loop"] and info["loop"] + 1 if "loop" in info else 1
    colour = tuple((chunk, bytes(chunks[chunk])) for chunk in _PNG_COLOUR if chunk in chunks)
    picture = Picture(pixels.shape[3] in (2, 4), profile, dpi, durations, plays, colour)  # type: ignore[arg-type]
    return upright(pixels, picture, exif.get(_ORIENTATION))


def _without_pillow(data: bytes, name: str, image: Any, count: int) -> Array | None:
    """The pixels, where imagecodecs keeps bits that Pillow drops, or is twice as fast."""
    import imagecodecs

    shape = (count, image.height, image.width, -1)
    if name == "png" and count == 1:
        return imagecodecs.png_decode(data).reshape(shape)
    if name == "png" and data[24] == 16:
        return imagecodecs.apng_decode(data).reshape(shape)
    # libjpeg would fill a cut-off file with grey. Pillow refuses it, so it gets whatever lacks an end marker.
    if name == "jpg" and image.mode != "CMYK" and data.rfind(b"\xff\xd9") > data.rfind(b"\xff\xda"):
        return imagecodecs.jpeg8_decode(data).reshape(shape)
    if name == "avif" and (config := re.search(rb"av1C..(.)", data[:4096], re.DOTALL)) and config[1][0] & 0x40:
        return full_scale(imagecodecs.avif_decode(data), 4095 if config[1][0] & 0x20 else 1023).reshape(shape)
    return None


def _frames(image: Any, count: int) -> tuple[Array, tuple[float, ...]]:
    frames, durations = [], []
    for index in range(count):
        image.seek(index)
        if image.mode == "CMYK":
            frames.append(cmyk_to_rgb(image, image.info.get("icc_profile")))
        else:
            grey = image.mode in ("1", "L", "LA") and count == 1 or image.format == "PNG" and image.mode in ("L", "LA")
            frames.append(
                np.atleast_3d(image.convert(("L" if grey else "RGB") + ("A" if image.has_transparency_data else "")))
            )
        durations.append(image.info.get("duration", 0))
    channels = max(frame.shape[2] for frame in frames)
    pixels = np.full((count, *frames[0].shape[:2], channels), 255, np.uint8)
    for target, frame in zip(pixels, frames, strict=True):
        target[..., : frame.shape[2]] = frame
    return pixels, tuple(durations) if count > 1 else ()


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    position, name = 8, b""
    while position + 8 <= len(data) and name != b"IEND":
        size, name = struct.unpack_from(">I4s", data, position)
        yield name, memoryview(data)[position + 8 : position + 8 + size]
        position += size + 12


def _read_pnm(data: bytes) -> Frames:
    from netpbmfile import NetpbmFile

    frames, alpha = [], False
    while data[:1] == b"P":  # Pictures may follow each other, and netpbmfile would read a header as pixels.
        with NetpbmFile(io.BytesIO(data)) as pnm:
            require_room(1, pnm.height, pnm.width, pnm.depth)
            shape, magic, alpha = (pnm.height, pnm.width, pnm.depth), pnm.magicnumber, "ALPHA" in str(pnm.tupltype)
            row_bytes = -(-pnm.width // 8) if magic == "P4" else pnm.width * pnm.depth * pnm.dtype.itemsize
            end = len(data) if magic in ("P1", "P2", "P3") else pnm.dataoffset + pnm.height * row_bytes
        with NetpbmFile(io.BytesIO(data[:end])) as pnm:
            pixels, data = pnm.asarray().reshape(shape), data[end:].lstrip()
        if pixels.dtype.kind == "f":
            frames.append(pixels[::-1])  # PFM stores the bottom row first.
        else:
            frames.append(~full_scale(pixels, 1) if magic in ("P1", "P4") else full_scale(pixels, pnm.maxval))
    return np.stack(frames), Picture(alpha)
