"""Reading and writing JPEG.

A file is a list of segments, each a marker with its contents, followed by scans, which hold the compressed pixels. The
libraries that are twice as fast as Pillow know no metadata, so the segments are handled here.
"""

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
from convcli.files.tensor import Metadata, PictureInfo, Storage
from convcli.geometry import ceil_div
from convcli.pictures import exif
from convcli.pictures.colour import cmyk_to_rgb
from convcli.pictures.metadata import CMYK_INKS, EXTRA_PICTURES
from convcli.pictures.samples import Frames, require_room, to_full_scale

_START = b"\xff\xd8"
_END = b"\xff\xd9"

# Markers. In the file, each follows a byte of 0xFF.
_FRAME_HEADERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE = (0xC2, 0xCA)
_LOSSLESS = (0xC3, 0xCB)
_FIRST_RESTART = 0xD0
_SCAN = 0xDA
_RESTART_INTERVAL = 0xDD
_APP0 = 0xE0
_ADOBE = 0xEE
_MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])")
_MARKER_OR_END = re.compile(rb"\xff([\xc0-\xcf\xd9-\xfe])")

# A kind of segment is a marker and the start of its contents.
_JFIF = (0xE0, b"JFIF\0")
_EXIF = (0xE1, b"Exif\0\0")
_XMP = (0xE1, b"http://ns.adobe.com/xap/1.0/\0")
_PROFILE = (0xE2, b"ICC_PROFILE\0")
_PHOTOSHOP = (0xED, b"Photoshop 3.0\0")
_COMMENT = (0xFE, b"")
_UNSUPPORTED = {
    "extended XMP": (0xE1, b"http://ns.adobe.com/xmp/extension/\0"),
    EXTRA_PICTURES: (0xE2, b"MPF\0"),
    "content credentials": (0xEB, b"JP"),
}
_ABOUT_OLD_PIXELS = (0xE0, b"JFXX"), (0xE2, b"urn:iso:std:iso:ts:21496"), (0xEA, b"AROT"), (_ADOBE, b"Adobe")
_KNOWN = (_JFIF, _EXIF, _PROFILE, _XMP, _PHOTOSHOP, *_UNSUPPORTED.values(), *_ABOUT_OLD_PIXELS)

# The entry NumberOfImages of a multi-picture index, in either byte order.
_PICTURE_COUNT = re.compile(rb"\x01\xb0\x04\0\x01\0\0\0(.)|\xb0\x01\0\x04\0\0\0\x01...(.)", re.DOTALL)
_SEGMENT_BYTES = 65533
_BAND_PIXELS = 2**20
_FILLER = bytes(range(1, 255)) * 4


def read(data: bytes) -> Frames:
    segments, scans = _split_segments(data)
    frame_header = next(contents for marker, contents in segments if marker in _FRAME_HEADERS)
    bits, height, width, channels = struct.unpack_from(">BHHB", frame_header)
    require_room(1, height, width, channels * (2 if bits > 8 else 1))
    if any(marker in _PROGRESSIVE for marker, _ in segments) and not _has_every_scan(scans, channels):
        raise EOFError("its last scans are missing")
    samples = _decode(_for_libjpeg(segments, scans), channels)
    pixels = to_full_scale(samples, 2**bits - 1).reshape(1, height, width, channels)
    is_lossless = any(marker in _LOSSLESS for marker, _ in segments)
    picture = _describe(segments)._replace(storage=Storage(lossless=is_lossless, end=_end_of_pictures(data)))
    same_size = rb"\xff[\xc0-\xc2]\0." + re.escape(frame_header[:6])  # Previews and gain maps are smaller.
    if EXTRA_PICTURES in picture.metadata.unsupported and re.search(same_size, scans):
        picture = picture.with_unsupported("its other pictures of full size")
    if channels == 4:  # Inks are stored as Adobe's programs store them: inverted.
        return cmyk_to_rgb(~pixels, picture.profile), picture.with_unsupported(CMYK_INKS)._replace(profile=None)
    return pixels, picture


def write(file: BinaryIO, pixels: Array, picture: PictureInfo, quality: int) -> None:
    contiguous = pixels.ravel().reshape(pixels.shape[1:])  # libjpeg's wrapper checks even the stride of a size-1 axis.
    data, *later_pieces = _encode_in_bands(contiguous, quality)
    header = bytearray(data[:20])  # the start marker and the JFIF segment
    if picture.dpi and all(1 <= round(dots) <= 65535 for dots in picture.dpi):
        header[13:18] = struct.pack(">BHH", 1, *map(round, picture.dpi))
    for (marker, prefix), contents in _metadata_segments(picture):
        header += _pack_segment(marker, prefix + contents)
    file.writelines([header, memoryview(data)[20:], *later_pieces])


# Segments.


def _split_segments(data: bytes, start: int = 0) -> tuple[list[tuple[int, bytes]], memoryview]:
    """Return the marker and the contents of each segment before the first scan, and the rest of the file."""
    segments = []
    position = start + len(_START)
    match = _MARKER.search(data, position)
    while match and ord(match[1]) != _SCAN:
        position = match.end() + int.from_bytes(data[match.end() : match.end() + 2])
        segments.append((ord(match[1]), data[match.end() + 2 : position]))
        match = _MARKER.search(data, position)
    if not match or data.rfind(_END, match.end()) < 0:
        raise EOFError("it has no end mark")
    return segments, memoryview(data)[match.start() :]


def _contents_of(segments: list[tuple[int, bytes]], kind: tuple[int, bytes]) -> list[bytes]:
    """Return the contents of all segments of one kind, without the prefix that identifies the kind."""
    wanted_marker, prefix = kind
    return [
        contents.removeprefix(prefix)
        for marker, contents in segments
        if marker == wanted_marker and contents.startswith(prefix)
    ]


def _pack_segment(marker: int, contents: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, 2 + len(contents)) + contents


def _end_of_pictures(data: bytes) -> int:
    """Return where the JPEG ends, together with the extra pictures that it declares, such as a gain map."""
    segments, scans = _split_segments(data)
    end = data.find(_END, len(data) - len(scans)) + len(_END)
    index = b"".join(_contents_of(segments, _UNSUPPORTED[EXTRA_PICTURES]))
    count = _PICTURE_COUNT.search(index)
    pictures = ord(count[1] or count[2]) if count else 1
    for _ in range(pictures - 1):
        next_start = data.find(_START, end)
        if next_start < 0:
            break
        with suppress(EOFError):
            _, scans = _split_segments(data, next_start)
            end = data.find(_END, len(data) - len(scans)) + len(_END)
    return end


# Decoding the pixels, and telling whether they are complete.


def _decode(data: bytes, channels: int) -> Array:
    """Decode the pixels, or raise an error if some are missing.

    libjpeg fills whatever is missing with grey, and only simplejpeg passes its warning on.
    """
    import simplejpeg

    try:
        return simplejpeg.decode_jpeg(data, {1: "GRAY", 3: "RGB", 4: "CMYK"}[channels], strict=True)
    except ValueError as error:
        if re.search("premature end|bad .* code|instead of RST", str(error), re.IGNORECASE):
            raise
    import imagecodecs  # It also takes 12 bits, rare subsampling and stray bytes after the pixels.

    decode = partial(imagecodecs.jpeg8_decode, outcolorspace="CMYK" if channels == 4 else None)
    pixels = decode(data)
    last_scan = data.rfind(bytes([0xFF, _SCAN]))
    end = data.find(_END, last_scan)
    # Bytes after the last pixel change nothing, unless that pixel was never reached.
    if end >= 0 and not np.array_equal(pixels, decode(data[:end] + _FILLER + _END)):
        raise EOFError("its pixels end too soon")
    return pixels


def _has_every_scan(scans: memoryview, channels: int) -> bool:
    """Return whether a progressive file's scans finish all 64 coefficients of every channel.

    Such a file refines its coefficients scan by scan, and libjpeg accepts an end mark after any scan.
    """
    finished = set()
    position = 0
    while match := _MARKER_OR_END.search(scans, position):
        if match[0] == _END:
            break
        position = match.end() + int.from_bytes(scans[match.end() : match.end() + 2])
        if match[1][0] == _SCAN:
            *components, first_coefficient, last_coefficient, bits = scans[match.end() + 3 : position]
            if bits % 16 == 0:  # This scan holds the lowest bit.
                channel_ids = components[::2]  # Each channel has two bytes: its id and its tables.
                finished |= set(product(channel_ids, range(first_coefficient, last_coefficient + 1)))
    return len(finished) >= 64 * channels


def _for_libjpeg(segments: list[tuple[int, bytes]], scans: memoryview) -> bytes:
    """Rebuild the file without metadata and stray bytes. A warning about those would hide one about the pixels."""
    needed = [_pack_segment(marker, contents) for marker, contents in segments if marker <= _APP0 or marker == _ADOBE]
    return b"".join([_START, *needed, scans])


# Encoding the pixels.


def _encode_in_bands(pixels: Array, quality: int) -> list[bytes]:
    """Return the pieces of a file. libjpeg uses one core, so bands of rows are encoded in parallel and then joined."""
    import imagecodecs

    height, width, channels = pixels.shape
    subsampling = None
    if channels > 1:
        subsampling = "444" if quality >= 95 else "420"
    block_side = 16 if subsampling == "420" else 8
    blocks_across = ceil_div(width, block_side)
    blocks_down = max(1, _BAND_PIXELS // (blocks_across * block_side * block_side))
    band_height = blocks_down * block_side

    def encode(top: int, scratch: Scratch) -> bytes:
        band = pixels[top : top + band_height]
        return bytes(imagecodecs.jpeg8_encode(band, quality, subsampling=subsampling, optimize=False))

    bands: list[bytes] = []
    workers.run(range(0, height, band_height), encode, bands.append)
    return bands if len(bands) == 1 else _join_bands(bands, height, blocks_down * blocks_across)


def _join_bands(bands: list[bytes], height: int, blocks_per_band: int) -> list[bytes]:
    """Join the bands, each a whole JPEG, with restart markers. They share their tables, so one header serves."""
    segments, first_scan = _split_segments(bands[0])
    header = _START
    for marker, contents in segments:
        if marker in _FRAME_HEADERS:
            contents = contents[:1] + height.to_bytes(2) + contents[3:]
        header += _pack_segment(marker, contents)
    header += _pack_segment(_RESTART_INTERVAL, blocks_per_band.to_bytes(2))
    pieces = [header, bytes(first_scan[: -len(_END)])]
    for index, band in enumerate(bands[1:]):
        _, scan = _split_segments(band)
        scan_header_size = 2 + int.from_bytes(scan[2:4])
        pieces.append(bytes([0xFF, _FIRST_RESTART + index % 8]))
        pieces.append(bytes(scan[scan_header_size : -len(_END)]))
    return [*pieces, _END]


# Metadata.


def _describe(segments: list[tuple[int, bytes]]) -> PictureInfo:
    """Return what the segments say besides the pixels."""
    unsupported = [name for name, kind in _UNSUPPORTED.items() if _contents_of(segments, kind)]
    unknown_markers = dict.fromkeys(marker for marker, contents in segments if _is_unknown(marker, contents))
    unsupported += [f"an APP{marker - _APP0} segment" for marker in unknown_markers]
    metadata = Metadata(
        xmp=next(iter(_contents_of(segments, _XMP)), b""),
        texts=tuple(("Comment", comment.rstrip(b"\0")) for comment in _contents_of(segments, _COMMENT)),
        unsupported=tuple(unsupported),
    )
    metadata = exif.with_photoshop_resources(metadata, b"".join(_contents_of(segments, _PHOTOSHOP)))
    if blocks := _contents_of(segments, _EXIF):
        metadata = exif.with_exif(metadata, b"".join(blocks))
    # Each piece of a profile starts with its own number and the number of pieces.
    profile = b"".join(piece[2:] for piece in sorted(_contents_of(segments, _PROFILE)))
    unit, across, down = struct.unpack_from(">2xBHH", b"".join(_contents_of(segments, _JFIF)).ljust(7, b"\0"))
    units_per_inch = {1: 1, 2: 2.54}.get(unit)
    dpi = (across * units_per_inch, down * units_per_inch) if units_per_inch else exif.dpi(metadata.exif)
    return PictureInfo(profile=profile or None, dpi=dpi, metadata=metadata)


def _is_unknown(marker: int, contents: bytes) -> bool:
    """Return whether a segment holds the data of an application that is not known here."""
    is_application = _APP0 <= marker < _APP0 + 16
    return is_application and not any(marker == known and contents.startswith(prefix) for known, prefix in _KNOWN)


def _metadata_segments(picture: PictureInfo) -> Iterator[tuple[tuple[int, bytes], bytes]]:
    """Yield the kind and the contents of each segment that describes the picture."""
    metadata = picture.metadata
    if metadata.exif:
        yield _EXIF, exif.as_block(metadata.exif)
    if metadata.xmp:
        yield _XMP, metadata.xmp
    pieces = _in_pieces(picture.profile or b"", _SEGMENT_BYTES - len(_PROFILE[1]) - 2)
    if len(pieces) < 256:  # One byte counts the pieces.
        for number, piece in enumerate(pieces, 1):
            yield _PROFILE, bytes([number, len(pieces)]) + piece
    if metadata.iptc:
        yield _PHOTOSHOP, exif.as_photoshop_resource(metadata.iptc)
    for _, text in metadata.texts:
        for piece in _in_pieces(text, _SEGMENT_BYTES):
            yield _COMMENT, piece


def _in_pieces(data: bytes, size: int) -> list[bytes]:
    return [data[start : start + size] for start in range(0, len(data), size)]
