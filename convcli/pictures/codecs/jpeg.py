"""Decoding a JPEG, and telling whether it is whole."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import product
from typing import BinaryIO

import numpy as np

from convcli.engine import workers
from convcli.engine.arrays import Array, Scratch
from convcli.files.tensor import Metadata, Picture, Storage
from convcli.pictures import exif
from convcli.pictures.colour import cmyk_to_rgb
from convcli.pictures.metadata import EXTRA_PICTURES, INKS
from convcli.pictures.samples import Frames, full_scale, require_room

_PROGRESSIVE, _LOSSLESS = (0xC2, 0xCA), (0xC3, 0xCB)
_MARKER_OR_END = re.compile(rb"\xff([\xc0-\xcf\xd9-\xfe])")
_FILLER = bytes(range(1, 255)) * 4


def read(data: bytes) -> Frames:
    segments, scans = split(data)
    frame_header = next(contents for marker, contents in segments if marker in FRAME_HEADERS)
    bits, height, width, channels = struct.unpack_from(">BHHB", frame_header)
    require_room(1, height, width, channels * (2 if bits > 8 else 1))
    if any(marker in _PROGRESSIVE for marker, _ in segments) and not _has_every_scan(scans, channels):
        raise EOFError("its last scans are missing")
    samples = _decode(_for_libjpeg(segments, scans), channels)
    pixels = full_scale(samples, 2**bits - 1).reshape(1, height, width, channels)
    is_lossless = any(marker in _LOSSLESS for marker, _ in segments)
    picture = describe(segments)._replace(storage=Storage(lossless=is_lossless, end=end_of_pictures(data)))
    same_size = rb"\xff[\xc0-\xc2]\0." + re.escape(frame_header[:6])  # Previews and gain maps are smaller.
    if EXTRA_PICTURES in picture.metadata.others and re.search(same_size, scans):
        picture = picture.with_other("its other pictures of full size")
    if channels == 4:  # Inks are stored as Adobe's programs store them: inverted.
        return cmyk_to_rgb(~pixels, picture.profile), picture.with_other(INKS)._replace(profile=None)
    return pixels, picture


def _decode(data: bytes, channels: int) -> Array:
    """libjpeg fills whatever is missing with grey, and only simplejpeg passes its warning on."""
    import simplejpeg

    try:
        return simplejpeg.decode_jpeg(data, {1: "GRAY", 3: "RGB", 4: "CMYK"}[channels], strict=True)
    except ValueError as complaint:
        if re.search("premature end|bad .* code|instead of RST", str(complaint), re.IGNORECASE):
            raise
    import imagecodecs  # It also takes 12 bits, rare subsampling and stray bytes after the pixels.

    decode = partial(imagecodecs.jpeg8_decode, outcolorspace="CMYK" if channels == 4 else None)
    pixels, end = decode(data), data.find(END, data.rfind(bytes([0xFF, SCAN])))
    # Bytes after the last pixel change nothing, unless that pixel was never reached.
    if end >= 0 and not np.array_equal(pixels, decode(data[:end] + _FILLER + END)):
        raise EOFError("its pixels end too soon")
    return pixels


def _has_every_scan(scans: memoryview, channels: int) -> bool:
    """A progressive file refines its coefficients scan by scan, and libjpeg takes any end mark as the last one's."""
    finished, position = set(), 0
    while (found := _MARKER_OR_END.search(scans, position)) and found[0] != END:
        position = found.end() + int.from_bytes(scans[found.end() : found.end() + 2])
        if found[1][0] == SCAN:
            *components, first, last, bits = scans[found.end() + 3 : position]
            if bits % 16 == 0:
                finished |= set(product(components[::2], range(first, last + 1)))
    return len(finished) >= 64 * channels


def _for_libjpeg(segments: list[tuple[int, bytes]], scans: memoryview) -> bytes:
    """Without metadata and stray bytes: a warning about those would hide one about the pixels."""
    needed = [packed(marker, contents) for marker, contents in segments if marker <= JFIF[0] or marker == ADOBE]
    return b"".join([START, *needed, scans])


# Encoding a JPEG. libjpeg uses one core, so bands are encoded side by side and joined by restart markers.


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


# The segments of a JPEG. The libraries that are twice as fast as Pillow know no metadata, so it is handled here.


FRAME_HEADERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
START, END = b"\xff\xd8", b"\xff\xd9"
SCAN, ADOBE = 0xDA, 0xEE
_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])")
_SEGMENT_BYTES = 65533
# The entry NumberOfImages of a multi-picture index, in either byte order.
_PICTURE_COUNT = re.compile(rb"\x01\xb0\x04\0\x01\0\0\0(.)|\xb0\x01\0\x04\0\0\0\x01...(.)", re.DOTALL)

# A kind of segment is a marker and the start of its contents.
JFIF, _EXIF, _PROFILE, _COMMENT = (0xE0, b"JFIF\0"), (0xE1, b"Exif\0\0"), (0xE2, b"ICC_PROFILE\0"), (0xFE, b"")
_XMP, _PHOTOSHOP = (0xE1, b"http://ns.adobe.com/xap/1.0/\0"), (0xED, b"Photoshop 3.0\0")
_OTHERS = {
    "extended XMP": (0xE1, b"http://ns.adobe.com/xmp/extension/\0"),
    EXTRA_PICTURES: (0xE2, b"MPF\0"),
    "content credentials": (0xEB, b"JP"),
}
_OF_THE_OLD_PIXELS = (0xE0, b"JFXX"), (0xE2, b"urn:iso:std:iso:ts:21496"), (0xEA, b"AROT"), (ADOBE, b"Adobe")
_KNOWN = (JFIF, _EXIF, _PROFILE, _XMP, _PHOTOSHOP, *_OTHERS.values(), *_OF_THE_OLD_PIXELS)


def split(data: bytes, start: int = 0) -> tuple[list[tuple[int, bytes]], memoryview]:
    """The markers and contents that come before the pixels, and the rest."""
    segments, position = [], start + len(START)
    while (found := _MARKER.search(data, position)) and found[1][0] != SCAN:
        position = found.end() + int.from_bytes(data[found.end() : found.end() + 2])
        segments.append((found[1][0], data[found.end() + 2 : position]))
    if not found or data.rfind(END, found.end()) < 0:
        raise EOFError("it has no end mark")
    return segments, memoryview(data)[found.start() :]


def end_of_pictures(data: bytes) -> int:
    """Where the JPEG ends, together with the extra pictures that it declares, such as a gain map."""
    segments, scans = split(data)
    end = data.find(END, len(data) - len(scans)) + len(END)
    marker, start = _OTHERS[EXTRA_PICTURES]
    index = b"".join(contents for each, contents in segments if each == marker and contents.startswith(start))
    count = _PICTURE_COUNT.search(index)
    pictures = ord(count[1] or count[2]) if count else 1
    for _ in range(pictures - 1):
        following = data.find(START, end)
        if following < 0:
            break
        with suppress(EOFError):
            end = data.find(END, len(data) - len(split(data, following)[1])) + len(END)
    return end


def packed(marker: int, contents: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, 2 + len(contents)) + contents


def describe(segments: list[tuple[int, bytes]]) -> Picture:
    def all_of(kind: tuple[int, bytes]) -> list[bytes]:
        marker, start = kind
        return [contents[len(start) :] for each, contents in segments if each == marker and contents.startswith(start)]

    others = [name for name, kind in _OTHERS.items() if all_of(kind)]
    others += {
        f"an APP{marker - 0xE0} segment": None
        for marker, contents in segments
        if marker >> 4 == 0xE and not any(marker == known and contents.startswith(start) for known, start in _KNOWN)
    }
    metadata = Metadata(
        xmp=next(iter(all_of(_XMP)), b""),
        texts=tuple(("Comment", comment.rstrip(b"\0")) for comment in all_of(_COMMENT)),
        others=tuple(others),
    )
    metadata = exif.with_resources(metadata, b"".join(all_of(_PHOTOSHOP)))
    if blocks := all_of(_EXIF):
        metadata = exif.with_exif(metadata, b"".join(blocks))
    profile = b"".join(piece[2:] for piece in sorted(all_of(_PROFILE)))
    unit, across, down = struct.unpack_from(">2xBHH", b"".join(all_of(JFIF)).ljust(7, b"\0"))
    units_per_inch = {1: 1, 2: 2.54}.get(unit)
    dpi = (across * units_per_inch, down * units_per_inch) if units_per_inch else exif.dpi(metadata.exif)
    return Picture(profile=profile or None, dpi=dpi, metadata=metadata)


def as_segments(picture: Picture) -> Iterator[tuple[tuple[int, bytes], bytes]]:
    metadata = picture.metadata
    if metadata.exif:
        yield _EXIF, exif.as_block(metadata.exif)
    if metadata.xmp:
        yield _XMP, metadata.xmp
    pieces = _in_pieces(picture.profile or b"", _SEGMENT_BYTES - len(_PROFILE[1]) - 2)
    for index, piece in enumerate(pieces if len(pieces) < 256 else (), 1):
        yield _PROFILE, bytes([index, len(pieces)]) + piece
    if metadata.iptc:
        yield _PHOTOSHOP, exif.as_resource(metadata.iptc)
    for _, text in metadata.texts:
        yield from ((_COMMENT, piece) for piece in _in_pieces(text, _SEGMENT_BYTES))


def _in_pieces(data: bytes, size: int) -> list[bytes]:
    return [data[start : start + size] for start in range(0, len(data), size)]
