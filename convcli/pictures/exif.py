"""The blocks of metadata that several picture formats share: EXIF, XMP and Photoshop's resources.

EXIF is read and written here field by field. Pillow's writer turns every letter outside ASCII into a question mark,
guesses types anew and moves the maker's note, which breaks it.
"""

import io
import re
import struct
from collections.abc import Collection
from contextlib import suppress
from typing import Any, BinaryIO

from convcli.files.tensor import Exif, ExifField, Metadata

# Names for `Metadata.unsupported`.
PREVIEW = "the preview"
PHOTOSHOP_DATA = "Photoshop's paths and settings"

JPEG_START = b"\xff\xd8\xff"

# The types of EXIF fields, and the size of one value of each type.
ASCII = 2
LONG = 4
TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4, 16: 8, 18: 8, 129: 1}

# EXIF tags.
DESCRIPTION = 270
ORIENTATION = 274
MAKER_NOTE = 37500
_X_RESOLUTION = 282
_Y_RESOLUTION = 283
_RESOLUTION_UNIT = 296
POINTERS = {"interop": ("photo", 40965), "photo": ("main", 34665), "gps": ("main", 34853)}
"""For each inner directory, the directory and the tag that lead to it. The innermost comes first."""
DESCRIPTIVE = {11, 269, 270, 271, 272, 285, 305, 306, 315, 316, 18246, 18249, 33432, *range(40091, 40096), 50341}
"""The tags of the main directory that are about the photo. The others say how the old pixels were stored."""
_WANTED_IN_MAIN = DESCRIPTIVE | {ORIENTATION, _X_RESOLUTION, _Y_RESOLUTION, _RESOLUTION_UNIT, 34665, 34853}
_FIRST_PRIVATE_TAG = 2**15
_KNOWN_TAGS = _WANTED_IN_MAIN | {*range(32995, 32999), 33723, 34675, 50838, 50839, 59932}
"""The additions are SGI's sample layout, IPTC, the colour profile, ImageJ's lists and Windows's padding."""
_NAMES_OF_TAGS = dict.fromkeys((33550, 33922, 34264, 34735, 34736, 34737), "the GeoTIFF map position")
_NAMES_OF_TAGS |= {37724: "Photoshop's layers", 34377: PHOTOSHOP_DATA}
_MAX_DIRECTORY_BYTES = 2**24
_DAMAGE_ERRORS = (struct.error, KeyError, OverflowError, ValueError, OSError)

_RDF = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
_SYNTAX_NAMESPACES = (_RDF, "http://www.w3.org/2000/xmlns/", "http://www.w3.org/XML/1998/namespace")
# These match a property's namespace followed by its name.
_BASIC_XMP = re.compile(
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
_XMP_ABOUT_OLD_PIXELS = re.compile(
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

# Photoshop's resources.
_RESOURCE_SIGNATURE = b"8BIM"
_IPTC_RESOURCE = 0x404
_UNIMPORTANT_RESOURCES = (0x3ED, 0x409, 0x40C, 0x425)  # the resolution, two previews and the IPTC's checksum

# Reading EXIF.


def with_exif(metadata: Metadata, source: bytes | BinaryIO, handled_tags: Collection[int] = ()) -> Metadata:
    """Return `metadata` with the fields of an EXIF block, or of a TIFF file. Damaged parts are skipped.

    Private tags are noted as unsupported, except for the `handled_tags`, which the caller has read itself.
    """
    file = io.BytesIO(source.removeprefix(b"Exif\0\0")) if isinstance(source, bytes) else source
    try:
        exif = _read_exif(file)
    except _DAMAGE_ERRORS:
        return metadata.with_unsupported("damaged EXIF")
    if isinstance(source, bytes) and JPEG_START in source:
        metadata = metadata.with_unsupported(PREVIEW)
    other_tags = [tag for tag in exif.directories["main"] if tag not in handled_tags]
    return metadata._replace(exif=exif).with_unsupported(*names_of_private_tags(other_tags))


def names_of_private_tags(tags: Collection[int]) -> list[str]:
    """Return the names of the data that programs have added to a main directory's `tags`. No output gets these."""
    private = (tag for tag in tags if tag >= _FIRST_PRIVATE_TAG and tag not in _KNOWN_TAGS)
    return list(dict.fromkeys(_NAMES_OF_TAGS.get(tag, "private tags") for tag in private))


def orientation(exif: Exif | None) -> int | None:
    """Return the orientation, 1 to 8, if it is stated."""
    field = exif.directories["main"].get(ORIENTATION) if exif else None
    return _as_integer(field, exif.byte_order) if exif and field else None


def dpi(exif: Exif | None) -> tuple[float, float] | None:
    """Return the dots per inch across and down, if they are stated."""
    if exif is None:
        return None
    main = exif.directories["main"]
    with suppress(KeyError, struct.error, ZeroDivisionError):
        unit = _as_integer(main[_RESOLUTION_UNIT], exif.byte_order) if _RESOLUTION_UNIT in main else 2
        units_per_inch = {2: 1, 3: 2.54}[unit]  # 2 is the inch, and 3 the centimetre.
        fractions = main[_X_RESOLUTION].data + main[_Y_RESOLUTION].data
        x_numerator, x_denominator, y_numerator, y_denominator = struct.unpack(f"{exif.byte_order}4I", fractions)
        return units_per_inch * x_numerator / x_denominator, units_per_inch * y_numerator / y_denominator
    return None


def _read_exif(file: BinaryIO) -> Exif:
    """Read the main directory, and those of the directories that it leads to which are not damaged."""
    file.seek(0)
    header = file.read(16)
    byte_order = {b"II": "<", b"MM": ">"}[header[:2]]
    is_bigtiff = b"+" in header[2:4]
    (start,) = struct.unpack_from(f"{byte_order}8xQ" if is_bigtiff else f"{byte_order}4xI", header)
    directories = {"main": _read_directory(file, start, byte_order, is_bigtiff, _WANTED_IN_MAIN)}
    for name, (outer, tag) in reversed(POINTERS.items()):
        directories[name] = {}
        pointer = directories[outer].pop(tag, None)
        start = _as_integer(pointer, byte_order) if pointer else 0
        if start:
            with suppress(*_DAMAGE_ERRORS):
                directories[name] = _read_directory(file, start, byte_order, is_bigtiff, range(2**16))
    return Exif(directories, byte_order)


def _read_directory(
    file: BinaryIO, start: int, byte_order: str, is_bigtiff: bool, wanted_tags: Collection[int]
) -> dict[int, ExifField]:
    """Read the directory at offset `start`. The other tags get empty fields, since only their presence matters."""
    count_format = struct.Struct(byte_order + ("Q" if is_bigtiff else "H"))
    entry_format = struct.Struct(byte_order + ("HHQ8s" if is_bigtiff else "HHI4s"))
    file.seek(start)
    (count,) = count_format.unpack(file.read(count_format.size))
    table = file.read(min(count, 2**16) * entry_format.size)
    complete_entries = table[: len(table) - len(table) % entry_format.size]
    fields = {}
    bytes_left = _MAX_DIRECTORY_BYTES
    for tag, field_type, length, inline in entry_format.iter_unpack(complete_entries):
        if tag not in wanted_tags:
            fields[tag] = ExifField(field_type, b"")
            continue
        size = length * TYPE_BYTES.get(field_type, 0)
        if not 0 < size <= bytes_left:
            continue
        if size <= len(inline):
            field = ExifField(field_type, inline[:size])
        else:  # The entry has no room for the value, so it holds the value's offset.
            offset = _as_integer(ExifField(field_type, inline), byte_order)
            file.seek(offset)
            field = ExifField(field_type, file.read(size), offset)
        bytes_left -= len(field.data)
        if len(field.data) == size:
            fields[tag] = field
    return fields


def _as_integer(field: ExifField, byte_order: str) -> int:
    return int.from_bytes(field.data, "little" if byte_order == "<" else "big")


# Writing EXIF.


def as_block(exif: Exif) -> bytes:
    """Return the EXIF block that JPEG, PNG, WebP and AVIF hold."""
    # The maker's note goes to its old offset, between the header's 8 bytes and the directories.
    note = exif.directories["photo"].get(MAKER_NOTE)
    note_area = (bytes(note.offset) + note.data)[8:] if note else b""
    note_area += bytes(len(note_area) % 2)
    directories, offsets = pack_directories(exif, 8 + len(note_area), (*POINTERS, "main"))
    signature = b"II*\0" if exif.byte_order == "<" else b"MM\0*"
    return signature + struct.pack(f"{exif.byte_order}I", offsets["main"]) + note_area + directories


def pack_directories(exif: Exif, start: int, names: Collection[str]) -> tuple[bytes, dict[str, int]]:
    """Serialise the named directories for offset `start`, leaving out empty ones. Return each one's offset too."""
    packed = b""
    offsets: dict[str, int] = {}
    for name in names:
        fields = dict(exif.directories[name])
        for inner, (outer, tag) in POINTERS.items():
            if outer == name and inner in offsets:
                fields[tag] = ExifField(LONG, struct.pack(f"{exif.byte_order}I", offsets[inner]))
        if fields:
            offsets[name] = start + len(packed)
            packed += _pack_directory(fields, offsets[name], exif.byte_order)
    return packed, offsets


def _pack_directory(fields: dict[int, ExifField], start: int, byte_order: str) -> bytes:
    """Serialise one directory: a count, the entries, an empty link to the next directory, and the longer values."""
    table = struct.pack(f"{byte_order}H", len(fields))
    values = b""
    values_start = start + 2 + 12 * len(fields) + 4
    for tag, field in sorted(fields.items()):
        table += struct.pack(f"{byte_order}HHI", tag, field.type, len(field.data) // TYPE_BYTES[field.type])
        if len(field.data) <= 4:
            table += field.data.ljust(4, b"\0")
        elif tag == MAKER_NOTE:
            table += struct.pack(f"{byte_order}I", field.offset)
        else:
            table += struct.pack(f"{byte_order}I", values_start + len(values))
            values += field.data + bytes(len(field.data) % 2)
    return table + bytes(4) + values


# XMP.


def filter_xmp(packet: bytes, only_basic: bool) -> bytes | None:
    """Remove previews, the orientation and sizes from an XMP packet, or all but the basic properties.

    The result is empty if no property is left, and None if the packet is not XML.
    """
    from xml.dom import minidom
    from xml.parsers.expat import ExpatError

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
    if only_basic:
        for description in descriptions:
            for node in _properties(description):
                if not _BASIC_XMP.search(_qualified_name(node)):
                    _remove_property(description, node)
    if not any(map(_properties, descriptions)):
        return b""
    return "".join(node.toxml() for node in document.childNodes).encode()


def _remove_old_pixels(element: Any) -> None:
    """Remove, at every depth, comments and whatever shows or describes the input's pixels."""
    for node in _properties(element):
        if _XMP_ABOUT_OLD_PIXELS.search(_qualified_name(node)) or _ENCODED_PICTURE.match(node.nodeValue or ""):
            _remove_property(element, node)
    for node in list(element.childNodes):
        if node.nodeType == node.ELEMENT_NODE:
            _remove_old_pixels(node)
        elif node.nodeType == node.COMMENT_NODE or _ENCODED_PICTURE.match(node.nodeValue):
            element.removeChild(node)


def _properties(element: Any) -> list[Any]:
    """Return the properties of an element. XMP writes a property either as an attribute or as a child."""
    nodes = [*element.attributes.values(), *element.childNodes]
    return [node for node in nodes if node.namespaceURI and node.namespaceURI not in _SYNTAX_NAMESPACES]


def _qualified_name(node: Any) -> str:
    return node.namespaceURI + node.localName


def _remove_property(element: Any, node: Any) -> None:
    if node.nodeType == node.ATTRIBUTE_NODE:
        element.removeAttributeNode(node)
    else:
        element.removeChild(node)


# Photoshop's list of resources, in which JPEG and PNG hold IPTC.


def with_photoshop_resources(metadata: Metadata, data: bytes) -> Metadata:
    """Return `metadata` with the IPTC from a list of resources. Other important resources are noted as unsupported."""
    resources = {}
    position = 0
    while data.startswith(_RESOURCE_SIGNATURE, position) and position + 12 <= len(data):
        resource_id, name_length = struct.unpack_from(">HB", data, position + 4)
        start = position + 12 + name_length // 2 * 2
        size = int.from_bytes(data[start - 4 : start])
        resources[resource_id] = data[start : start + size]
        position = start + size + size % 2
    if resources.keys() - {_IPTC_RESOURCE, *_UNIMPORTANT_RESOURCES} or data[position:].strip(b"\0"):
        metadata = metadata.with_unsupported(PHOTOSHOP_DATA)
    return metadata._replace(iptc=resources.get(_IPTC_RESOURCE, metadata.iptc))


def as_photoshop_resource(iptc: bytes) -> bytes:
    return _RESOURCE_SIGNATURE + struct.pack(">H2xI", _IPTC_RESOURCE, len(iptc)) + iptc + bytes(len(iptc) % 2)
