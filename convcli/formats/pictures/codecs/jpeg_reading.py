"""Decoding a JPEG, and telling whether it is whole."""

import re
import struct
from functools import partial
from itertools import product

import numpy as np

from convcli.engine.arrays import Array
from convcli.formats.picture import Storage
from convcli.formats.pictures.codecs.jpeg_segments import (
    ADOBE,
    END,
    FRAME_HEADERS,
    JFIF,
    SCAN,
    START,
    describe,
    end_of_pictures,
    packed,
    split,
)
from convcli.formats.pictures.colour import cmyk_to_rgb
from convcli.formats.pictures.metadata.choosing import EXTRA_PICTURES, INKS
from convcli.formats.pictures.samples import Frames, full_scale, require_room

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
