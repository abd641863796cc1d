"""The segments of a JPEG. The libraries that are twice as fast as Pillow know no metadata, so it is handled here."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress

from convcli.formats.picture import Metadata, Picture
from convcli.formats.pictures.metadata import exif, photoshop
from convcli.formats.pictures.metadata.choosing import EXTRA_PICTURES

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
    metadata = photoshop.with_resources(metadata, b"".join(all_of(_PHOTOSHOP)))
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
        yield _PHOTOSHOP, photoshop.as_resource(metadata.iptc)
    for _, text in metadata.texts:
        yield from ((_COMMENT, piece) for piece in _in_pieces(text, _SEGMENT_BYTES))


def _in_pieces(data: bytes, size: int) -> list[bytes]:
    return [data[start : start + size] for start in range(0, len(data), size)]
