"""Writing a TIFF, through tifffile."""

import io
import struct
from math import prod
from typing import Any, BinaryIO

import tifffile

from convcli.engine import workers
from convcli.engine.arrays import Array
from convcli.errors import ConvError, setting
from convcli.formats.picture import Exif, Metadata, Picture, Stack, Storage
from convcli.formats.pictures.codecs.tiff_stacks import imagej_options, ome_options, shaped_options
from convcli.formats.pictures.metadata import exif

_XMP, _IPTC, _SOFTWARE = 700, 33723, 305
_BYTE, _LONG, _UNDEFINED = 1, 4, 7
_CLASSIC_BYTES, _BYTES_PER_PAGE = 2**32 - 2**26, 256


def write(file: BinaryIO, pixels: Array, picture: Picture, quality: int) -> None:
    if not (file.seekable() and file.readable()):
        write(buffer := io.BytesIO(), pixels, picture, quality)
        file.write(buffer.getbuffer())
        return
    found = picture.metadata.exif
    order, is_big = found.byte_order if found else "<", pixels.nbytes + _BYTES_PER_PAGE * len(pixels) > _CLASSIC_BYTES
    inner = [name for name in ("photo", "gps") if found and found.directories[name]]
    if inner and is_big:
        raise ConvError("a TIFF of more than 4 GB cannot take the camera's data", f"Add {setting('metadata', 'none')}.")
    is_ome = any(stack.kind == "OME" for stack in picture.stacks)
    options = _pixel_options(pixels, picture) | _storage_options(pixels, picture.storage)
    options |= _tag_options(picture.metadata, inner)
    handle = tifffile.FileHandle(file, "wb", name="picture.tif")
    with tifffile.TiffWriter(handle, bigtiff=is_big, byteorder=order, ome=is_ome) as writer:
        pages = pixels if pixels.shape[3] > 1 else pixels[..., 0]
        if not picture.stacks:  # With its shape stated, a long stack is read without a look at every page.
            states_shape = len(pages) > 1 and pixels.shape[2] > 1 and "description" not in options
            writer.write(pages, metadata={} if states_shape else None, **options)
        for stack in picture.stacks:
            own = _stack_options(stack, pixels.shape[3], order)
            own["extratags"] = options["extratags"] + own.get("extratags", [])
            planes, pages = pages[: prod(stack.sizes)], pages[prod(stack.sizes) :]
            writer.write(planes.reshape(*stack.sizes, *planes.shape[1:]), **options | own)
    if found and inner:
        _append_directories(file, found, inner)


def _stack_options(stack: Stack, samples: int, byte_order: str) -> dict[str, Any]:
    if stack.kind == "ImageJ":
        return imagej_options(stack, samples, byte_order)
    return ome_options(stack, samples) if stack.kind == "OME" else shaped_options(stack, samples)


def _pixel_options(pixels: Array, picture: Picture) -> dict[str, Any]:
    colours = 3 if pixels.shape[3] - picture.alpha == 3 else 1
    extras = ["unspecified"] * (pixels.shape[3] - colours - picture.alpha) + (["unassalpha"] if picture.alpha else [])
    dpi = picture.dpi if picture.dpi and max(picture.dpi) < 2**32 else None
    return {
        "photometric": "rgb" if colours == 3 else "minisblack",
        "planarconfig": "contig" if pixels.shape[3] > 1 else None,
        "extrasamples": extras or None,
        "iccprofile": picture.profile,
        "resolution": dpi,
        "resolutionunit": "inch" if dpi else None,
    }


def _storage_options(pixels: Array, storage: Storage) -> dict[str, Any]:
    if storage.compression == "none":
        return {"tile": storage.tile}
    has_predictor = pixels.dtype.kind == "f" or pixels.itemsize <= 4
    return {
        "tile": storage.tile,
        "compression": "zlib" if storage.compression == "deflate" else storage.compression,
        "predictor": storage.predictor and has_predictor and storage.compression != "packbits",
        "maxworkers": workers.available_threads(),
    }


def _tag_options(metadata: Metadata, inner: list[str]) -> dict[str, Any]:
    fields = dict(metadata.exif.directories["main"]) if metadata.exif else {}
    options: dict[str, Any] = {"software": False}
    for tag, name in ((exif.DESCRIPTION, "description"), (_SOFTWARE, "software")):
        if tag in fields:
            options[name] = fields.pop(tag).data.rstrip(b"\0")
    tags: list[tuple[int, int, int, Any]] = [
        (tag, field.type, len(field.data) // exif.TYPE_BYTES[field.type], field.data)
        for tag, field in fields.items()
        if field.type in tifffile.TIFF.DATA_FORMATS
    ]
    blocks = (_XMP, _BYTE, metadata.xmp), (_IPTC, _UNDEFINED, metadata.iptc)
    tags += [(tag, kind, len(data), data) for tag, kind, data in blocks if data]
    tags += [(_stand_in(name), _LONG, 1, 0) for name in inner]
    return options | {"extratags": [(*tag, True) for tag in tags]}


def _stand_in(name: str) -> int:
    """tifffile will not write a tag that leads to a directory, so the one just before it holds its place."""
    return exif.POINTERS[name][1] - 1


def _append_directories(file: BinaryIO, found: Exif, inner: list[str]) -> None:
    file.seek(0)
    with tifffile.TiffFile(file, name="picture.tif") as tiff:
        places = {name: tiff.pages.first.tags[_stand_in(name)].offset for name in inner}
    file.write(bytes(file.seek(0, io.SEEK_END) % 2))
    directories, offsets = exif.pack(found, file.tell(), exif.POINTERS)
    file.write(directories)
    for name, place in places.items():
        file.seek(place)
        file.write(struct.pack(f"{found.byte_order}HHII", exif.POINTERS[name][1], _LONG, 1, offsets[name]))
