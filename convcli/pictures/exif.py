"""EXIF's directories, field by field.

Pillow's writer turns every letter outside ASCII into a question mark, guesses types anew and moves the maker's note,
which breaks it.
"""

import io
import re
import struct
from collections.abc import Collection
from contextlib import suppress
from typing import Any, BinaryIO
from xml.dom import minidom
from xml.parsers.expat import ExpatError

from convcli.files.tensor import Exif, ExifField, Metadata

PREVIEW, JPEG_START = "the preview", b"\xff\xd8\xff"
PHOTOSHOP_DATA = "Photoshop's paths and settings"
ASCII, _LONG = 2, 4
DESCRIPTION, MAKER_NOTE, ORIENTATION = 270, 37500, 274
POINTERS = {"interop": ("photo", 40965), "photo": ("main", 34665), "gps": ("main", 34853)}
"""For each inner directory, the directory and the tag that lead to it. The innermost comes first."""
TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4, 16: 8, 18: 8, 129: 1}
DESCRIPTIVE = {11, 269, 270, 271, 272, 285, 305, 306, 315, 316, 18246, 18249, 33432, *range(40091, 40096), 50341}
"""The tags of the main directory that are about the photo. The others say how the old pixels were stored."""

_WANTED_IN_MAIN = DESCRIPTIVE | {ORIENTATION, 282, 283, 296, 34665, 34853}
_FIRST_PRIVATE_TAG = 2**15
_UNDERSTOOD = _WANTED_IN_MAIN | {*range(32995, 32999), 33723, 34675, 50838, 50839, 59932}
"""Also SGI's sample layout, IPTC, the colour profile, ImageJ's lists and Windows's padding."""
_NAMES_OF_TAGS = dict.fromkeys((33550, 33922, 34264, 34735, 34736, 34737), "the GeoTIFF map position")
_NAMES_OF_TAGS |= {37724: "Photoshop's layers", 34377: PHOTOSHOP_DATA}
_MOST_BYTES = 2**24
_DAMAGE = (struct.error, KeyError, OverflowError, ValueError, OSError)


def with_exif(metadata: Metadata, source: bytes | BinaryIO) -> Metadata:
    """Add an EXIF block, or a TIFF file's own tags. What is damaged is passed over."""
    file = io.BytesIO(source.removeprefix(b"Exif\0\0")) if isinstance(source, bytes) else source
    previews = (PREVIEW,) if isinstance(source, bytes) and JPEG_START in source else ()
    try:
        exif = _read(file)
    except _DAMAGE:
        return metadata._replace(others=(*metadata.others, "damaged EXIF"))
    return metadata._replace(exif=exif, others=(*metadata.others, *previews, *not_carried(exif.directories["main"])))


def not_carried(tags: Collection[int]) -> list[str]:
    """The names of what programs have put among a main directory's tags."""
    private = (tag for tag in tags if tag >= _FIRST_PRIVATE_TAG and tag not in _UNDERSTOOD)
    return list(dict.fromkeys(_NAMES_OF_TAGS.get(tag, "private tags") for tag in private))


def orientation(exif: Exif | None) -> int | None:
    field = exif.directories["main"].get(ORIENTATION) if exif else None
    return _whole_number(field, exif.byte_order) if exif and field else None


def dpi(exif: Exif | None) -> tuple[float, float] | None:
    with suppress(KeyError, struct.error, ZeroDivisionError):
        if exif:
            main, order = exif.directories["main"], exif.byte_order
            units_per_inch = {2: 1, 3: 2.54}[_whole_number(main[296], order) if 296 in main else 2]
            across, per_across, down, per_down = struct.unpack(f"{order}4I", main[282].data + main[283].data)
            return units_per_inch * across / per_across, units_per_inch * down / per_down
    return None


def as_block(exif: Exif) -> bytes:
    """The form in which JPEG, PNG, WebP and AVIF hold it."""
    note = exif.directories["photo"].get(MAKER_NOTE)
    front = (bytes(note.offset) + note.data)[8:] if note else b""
    front += bytes(len(front) % 2)
    directories, offsets = pack(exif, 8 + len(front), (*POINTERS, "main"))
    signature = b"II*\0" if exif.byte_order == "<" else b"MM\0*"
    return signature + struct.pack(f"{exif.byte_order}I", offsets["main"]) + front + directories


def pack(exif: Exif, start: int, names: Collection[str]) -> tuple[bytes, dict[str, int]]:
    """Those of the named directories that are not empty, to be stored at `start`, and where each then begins."""
    packed, order = b"", exif.byte_order
    offsets: dict[str, int] = {}
    for name in names:
        fields = dict(exif.directories[name])
        for inner, (outer, tag) in POINTERS.items():
            if outer == name and inner in offsets:
                fields[tag] = ExifField(_LONG, struct.pack(f"{order}I", offsets[inner]))
        if fields:
            offsets[name] = start + len(packed)
            packed += _pack_directory(fields, offsets[name], order)
    return packed, offsets


def _pack_directory(fields: dict[int, ExifField], start: int, order: str) -> bytes:
    table, values = struct.pack(f"{order}H", len(fields)), b""
    values_start = start + 2 + 12 * len(fields) + 4
    for tag, field in sorted(fields.items()):
        table += struct.pack(f"{order}HHI", tag, field.type, len(field.data) // TYPE_BYTES[field.type])
        if len(field.data) <= 4:
            table += field.data.ljust(4, b"\0")
        elif tag == MAKER_NOTE:
            table += struct.pack(f"{order}I", field.offset)
        else:
            table += struct.pack(f"{order}I", values_start + len(values))
            values += field.data + bytes(len(field.data) % 2)
    return table + bytes(4) + values


def _read(file: BinaryIO) -> Exif:
    file.seek(0)
    header = file.read(16)
    order, is_big = {b"II": "<", b"MM": ">"}[header[:2]], b"+" in header[2:4]
    (start,) = struct.unpack_from(f"{order}8xQ" if is_big else f"{order}4xI", header)
    directories = {"main": _read_directory(file, start, order, is_big, _WANTED_IN_MAIN)}
    for name, (outer, tag) in reversed(POINTERS.items()):
        directories[name] = {}
        if pointer := directories[outer].pop(tag, None):
            with suppress(*_DAMAGE):
                start = _whole_number(pointer, order)
                directories[name] = _read_directory(file, start, order, is_big, range(2**16)) if start else {}
    return Exif(directories, order)


def _read_directory(
    file: BinaryIO, start: int, order: str, is_big: bool, wanted: Collection[int]
) -> dict[int, ExifField]:
    counter, entry = map(struct.Struct, (f"{order}Q", f"{order}HHQ8s") if is_big else (f"{order}H", f"{order}HHI4s"))
    file.seek(start)
    (count,) = counter.unpack(file.read(counter.size))
    table = file.read(min(count, 2**16) * entry.size)
    fields, room = {}, _MOST_BYTES
    for tag, kind, length, inline in entry.iter_unpack(table[: len(table) - len(table) % entry.size]):
        size = length * TYPE_BYTES.get(kind, 0)
        if tag not in wanted:
            fields[tag] = ExifField(kind, b"")  # Only that it is there matters.
        if tag not in wanted or not 0 < size <= room:
            continue
        field = ExifField(kind, inline[:size])
        if size > len(inline):
            offset = _whole_number(ExifField(kind, inline), order)
            file.seek(offset)
            field = ExifField(kind, file.read(size), offset)
        room -= len(field.data)
        if len(field.data) == size:
            fields[tag] = field
    return fields


def _whole_number(field: ExifField, order: str) -> int:
    return int.from_bytes(field.data, "little" if order == "<" else "big")


# Taking properties out of an XMP packet.


_RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
_SYNTAX = (_RDF, "http://www.w3.org/2000/xmlns/", "http://www.w3.org/XML/1998/namespace")

# These match a property's namespace followed by its name.
_BASIC = re.compile(
    r"""
      /dc/elements/1.1/(creator|rights|title|description|date)$
    | /xap/1.0/(CreateDate|ModifyDate|rights/\w+)$
    | /photoshop/1.0/(DateCreated|Credit)$
    | /tiff/1.0/(Make|Model|Artist|Copyright|ImageDescription|DateTime)$
    | /exif/1.0/(aux/)?(DateTime\w+|Exposure\w+|FNumber|ISOSpeed\w*|PhotographicSensitivity|ShutterSpeedValue
        |ApertureValue|FocalLength\w*|Flash|MeteringMode|WhiteBalance|Lens|LensMake|LensModel)$
    """,
    re.VERBOSE,
)
_OF_THE_OLD_PIXELS = re.compile(
    r"""
      /tiff/1.0/(Orientation|ImageWidth|ImageLength|BitsPerSample|SamplesPerPixel|Compression|[XY]Resolution
        |ResolutionUnit|PhotometricInterpretation|PlanarConfiguration|YCbCr\w+)$
    | /exif/1.0/(Pixel[XY]Dimension|SubjectArea|SubjectLocation|MakerNote)$
    | /xap/1.0/(Thumbnails|PageInfo|g/img/\w+)$
    | /xmp/note/HasExtendedXMP$
    | /hdr-gain-map/ | /HDRGainMap/
    | ns.google.com/photos/(dd/|1.0/(image|depthmap|container|camera/(MotionPhoto|MicroVideo)))
    """,
    re.VERBOSE,
)
_ENCODED_PICTURE = re.compile(r"\s*(data:image/|/9j/|iVBORw0K|R0lGOD|UklGR|SUkqA|TU0AK)")


def filtered(packet: bytes, only_basic: bool) -> bytes | None:
    """Without previews, orientation and sizes. Empty if no property is left, and None if it is not XML."""
    try:
        document = minidom.parseString(packet.strip(b"\0 \t\r\n"))
        if document.doctype:
            return None
        descriptions = [
            node for root in document.getElementsByTagNameNS(_RDF, "RDF") for node in root.childNodes if node.localName
        ]
        _remove_old_pixels(document.documentElement)
    except ExpatError, RecursionError, LookupError, ValueError:
        return None
    for description in descriptions if only_basic else ():
        for node in _properties(description):
            if not _BASIC.search(_name(node)):
                _remove(description, node)
    if not any(map(_properties, descriptions)):
        return b""
    return "".join(node.toxml() for node in document.childNodes).encode()


def _remove_old_pixels(element: Any) -> None:
    for node in _properties(element):
        if _OF_THE_OLD_PIXELS.search(_name(node)) or _ENCODED_PICTURE.match(node.nodeValue or ""):
            _remove(element, node)
    for node in list(element.childNodes):
        if node.nodeType == node.ELEMENT_NODE:
            _remove_old_pixels(node)
        elif node.nodeType == node.COMMENT_NODE or _ENCODED_PICTURE.match(node.nodeValue):
            element.removeChild(node)


def _properties(element: Any) -> list[Any]:
    """XMP writes a property as an attribute or as a child."""
    nodes = [*element.attributes.values(), *element.childNodes]
    return [node for node in nodes if node.namespaceURI and node.namespaceURI not in _SYNTAX]


def _name(node: Any) -> str:
    return node.namespaceURI + node.localName


def _remove(element: Any, node: Any) -> None:
    if node.nodeType == node.ATTRIBUTE_NODE:
        element.removeAttributeNode(node)
    else:
        element.removeChild(node)


# Photoshop's list of resources, in which JPEG and PNG hold IPTC.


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
