"""Taking properties out of an XMP packet."""

import re
from typing import Any
from xml.dom import minidom
from xml.parsers.expat import ExpatError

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
