"""Photoshop's list of resources, in which JPEG and PNG hold IPTC."""

import struct

from convcli.formats.picture import Metadata
from convcli.formats.pictures.metadata.exif import PHOTOSHOP_DATA

_SIGNATURE, _IPTC = b"8BIM", 0x404
_RESOLUTION, _PREVIEWS, _IPTC_CHECKSUM = 0x3ED, (0x409, 0x40C), 0x425


def with_resources(metadata: Metadata, data: bytes) -> Metadata:
    resources, position = {}, 0
    while data.startswith(_SIGNATURE, position) and position + 12 <= len(data):
        kind, name_length = struct.unpack_from(">HB", data, position + 4)
        start = position + 12 + name_length // 2 * 2
        size = int.from_bytes(data[start - 4 : start])
        resources[kind], position = data[start : start + size], start + size + size % 2
    has_more = resources.keys() - {_IPTC, _RESOLUTION, *_PREVIEWS, _IPTC_CHECKSUM} or data[position:].strip(b"\0")
    others = (*metadata.others, PHOTOSHOP_DATA) if has_more else metadata.others
    return metadata._replace(iptc=resources.get(_IPTC, metadata.iptc), others=others)


def as_resource(iptc: bytes) -> bytes:
    return _SIGNATURE + struct.pack(">H2xI", _IPTC, len(iptc)) + iptc + bytes(len(iptc) % 2)
