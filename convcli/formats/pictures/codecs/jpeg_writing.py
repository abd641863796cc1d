"""Encoding a JPEG. libjpeg uses one core, so bands are encoded side by side and joined by restart markers."""

import struct
from typing import BinaryIO

from convcli.engine import workers
from convcli.engine.arrays import Array, Scratch
from convcli.formats.picture import Picture
from convcli.formats.pictures.codecs.jpeg_segments import (
    END,
    FRAME_HEADERS,
    START,
    as_segments,
    packed,
    split,
)

_RESTART_INTERVAL, _FIRST_RESTART = 0xDD, 0xD0
_BAND_PIXELS = 2**20


def write(file: BinaryIO, pixels: Array, picture: Picture, quality: int) -> None:
    unbroken = pixels.ravel().reshape(pixels.shape[1:])  # libjpeg's wrapper checks strides, even of an axis of size 1.
    data, *later_bands = _encoded(unbroken, quality)
    header = bytearray(data[:20])  # the start marker and the JFIF segment
    if picture.dpi and all(1 <= round(dots) <= 65535 for dots in picture.dpi):
        header[13:18] = struct.pack(">BHH", 1, *map(round, picture.dpi))
    for (marker, start), contents in as_segments(picture):
        header += packed(marker, start + contents)
    file.writelines([header, memoryview(data)[20:], *later_bands])


def _encoded(pixels: Array, quality: int) -> list[bytes]:
    """A file in pieces."""
    import imagecodecs

    subsampling = None if pixels.shape[2] == 1 else "444" if quality >= 95 else "420"
    (height, width, _), side = pixels.shape, 16 if subsampling == "420" else 8
    blocks_across = -(-width // side)
    block_rows = max(1, _BAND_PIXELS // (blocks_across * side * side))

    def encode(top: int, scratch: Scratch) -> bytes:
        band = pixels[top : top + block_rows * side]
        return bytes(imagecodecs.jpeg8_encode(band, quality, subsampling=subsampling, optimize=False))

    bands: list[bytes] = []
    workers.run(range(0, height, block_rows * side), encode, bands.append)
    return bands if len(bands) == 1 else _joined(bands, height, block_rows * blocks_across)


def _joined(bands: list[bytes], height: int, blocks_in_a_band: int) -> list[bytes]:
    """All bands have the same tables, so the first one's header serves, with the whole height."""
    (segments, first_scan), header = split(bands[0]), START
    for marker, contents in segments:
        if marker in FRAME_HEADERS:
            contents = contents[:1] + height.to_bytes(2) + contents[3:]
        header += packed(marker, contents)
    pieces = [header + packed(_RESTART_INTERVAL, blocks_in_a_band.to_bytes(2)), bytes(first_scan[: -len(END)])]
    for number, band in enumerate(bands[1:]):
        scan = split(band)[1]
        scan_header = 2 + int.from_bytes(scan[2:4])
        pieces += bytes([0xFF, _FIRST_RESTART + number % 8]), bytes(scan[scan_header : -len(END)])
    return [*pieces, END]
