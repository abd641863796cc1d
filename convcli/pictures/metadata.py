"""The levels of metadata: what an output gets, and the names of what it does not."""

import re
from typing import NamedTuple

import numpy as np

from convcli.errors import ConvError, setting
from convcli.files.tensor import Exif, ExifField, Metadata, Picture, Stack
from convcli.pictures.exif import ASCII, DESCRIPTIVE, JPEG_START, MAKER_NOTE, POINTERS, PREVIEW, as_block

EXTRA_PICTURES, COPIES = "the extra pictures", "ImageMagick's copies of metadata"
INKS = "its CMYK inks"
_NO_LOSS = (PREVIEW, EXTRA_PICTURES, COPIES)

_DATE = {306, 36867, 36868, 36880, 36881, 36882, 37520, 37521, 37522}
_CAMERA = {271, 272, 36864, 42034, 42035, 42036}
_EXPOSURE = {33434, 33437, 34850, 34855, *range(34864, 34870), *range(37377, 37382), *range(37383, 37387)}
_EXPOSURE |= {41986, 41987, 41989}
_AUTHOR_AND_DESCRIPTION = {270, 315, 33432, 40091, 40093}
_BASIC_TAGS = _DATE | _CAMERA | _EXPOSURE | _AUTHOR_AND_DESCRIPTION
_OLD_SIZES_AND_PLACES = {37121, 37122, 37396, 40962, 40963, 41492, 4097, 4098}
_TAGS_OF_KEYWORDS = {"Description": 270, "Author": 315, "Copyright": 33432}
_BASIC_KEYWORDS = {*_TAGS_OF_KEYWORDS, "Title", "Creation Time", "Source"}

_GPS_PLACES = {2, 4, 20, 22, 28}  # Without a fix, many cameras still write a GPS version.
_XMP_PLACE = (
    rb"(?i)[<\s]([\w-]+:)?((GPS)?(Dest)?(Latitude|Longitude)|GPSCoordinates|City|State|Country|(Sub)?Location\w*)"
    rb"""(\s*=\s*["'][^"']|>\s*[^<\s]|>\s*<[^/]|\s+[\w-]+:)"""
)
_IPTC_PLACE, _IPTC_PREVIEW = rb"\x1c\x02[\x1b\x5a\x5c\x5f\x65]\0[^\0]", b"\x1c\x02\xca"
_JPEG_SEGMENT_BYTES = 65500
_PNG_TIME = "the time of the last change"


def level_in_place(picture: Picture, name: str) -> str:
    """The level for a file that replaces its own input, when none is given. That input was the only copy."""
    _, dropped = choose(picture.metadata, "all", name)
    if lost := [name for name in dropped if name not in _NO_LOSS]:
        raise ConvError(
            f"the replaced file would lose {', '.join(lost[:3])}",
            f"Write another file, or add {setting('metadata', 'all')} to lose that and keep the rest.",
        )
    if _has_location(picture.metadata):
        raise ConvError(
            "the file says where it was taken, and would be replaced",
            f"Add {setting('metadata', 'all')} to keep the location, or {setting('metadata', 'basic')} to lose it.",
        )
    return "all"


def choose(found: Metadata, level: str, name: str) -> tuple[Metadata, list[str]]:
    """What a file of the format `name` gets at this level, and the names of what is dropped."""
    if level == "none" or name not in ("jpg", "png", "tif", "webp", "avif"):
        held = {"EXIF": _tags(found.exif), "XMP": found.xmp, "IPTC": found.iptc, "comments and text": found.texts}
        held[_PNG_TIME] = found.png_time
        location = ["the location"] if _has_location(found) else []
        return Metadata(), [*location, *(what for what, value in held.items() if value), *found.others]
    dropped = ["the location"] if level == "basic" and _has_location(found) else []
    texts = [(keyword, text) for keyword, text in found.texts if level == "all" or keyword in _BASIC_KEYWORDS]
    as_tags = [(keyword, text) for keyword, text in texts if name != "png" and keyword in _TAGS_OF_KEYWORDS]
    texts = [(keyword, text) for keyword, text in texts if name == "png" or (name, keyword) == ("jpg", "Comment")]
    if len(texts) + len(as_tags) < len(found.texts):
        dropped.append("comments and text")
    exif = _choose_exif(_with_texts(found.exif, as_tags), level, name, dropped)
    xmp = _choose_xmp(found.xmp, level, name, dropped) if found.xmp else b""
    holds_iptc = name == "tif" or (name == "jpg" and len(found.iptc) <= _JPEG_SEGMENT_BYTES)
    iptc = found.iptc if level == "all" and holds_iptc and _IPTC_PREVIEW not in found.iptc else b""
    if iptc != found.iptc:
        dropped.append("IPTC")
    if found.png_time and name != "png":
        dropped.append(_PNG_TIME)
    kept = Metadata(exif, xmp, iptc, tuple(texts), png_time=found.png_time if name == "png" else b"")
    return kept, list(dict.fromkeys([*dropped, *found.others]))


def _has_location(found: Metadata) -> bool:
    gps = found.exif.directories["gps"] if found.exif else {}
    return bool(
        any(any(gps[tag].data) for tag in _GPS_PLACES & gps.keys())
        or (found.xmp and re.search(_XMP_PLACE, found.xmp))
        or (found.iptc and re.search(_IPTC_PLACE, found.iptc))
    )


def _tags(exif: Exif | None) -> set[tuple[str, int]]:
    """Those that are still true of the new pixels."""
    return {
        (directory, tag)
        for directory, fields in (exif.directories.items() if exif else ())
        for tag in fields
        if (tag in DESCRIPTIVE if directory == "main" else tag not in _OLD_SIZES_AND_PLACES)
    }


def _with_texts(exif: Exif | None, texts: list[tuple[str, bytes]]) -> Exif:
    """Outside PNG, its author, copyright and description become tags."""
    exif = exif or Exif({name: {} for name in ("main", *POINTERS)})
    fields = {_TAGS_OF_KEYWORDS[keyword]: ExifField(ASCII, text + b"\0") for keyword, text in texts}
    return exif._replace(directories=exif.directories | {"main": fields | exif.directories["main"]})


def _choose_exif(exif: Exif, level: str, name: str, dropped: list[str]) -> Exif | None:
    def only(tags: set[tuple[str, int]]) -> Exif:
        kept = {
            directory: {tag: field for tag, field in fields.items() if (directory, tag) in tags}
            for directory, fields in exif.directories.items()
        }
        return exif._replace(directories=kept)

    def fits(tags: set[tuple[str, int]]) -> bool:
        return name != "jpg" or not tags or len(as_block(only(tags))) <= _JPEG_SEGMENT_BYTES

    tags = _tags(exif)
    if level == "basic" and (others := {each for each in tags if each[1] not in _BASIC_TAGS}):
        tags -= others
        dropped.append("the rest of EXIF")
    if ("photo", MAKER_NOTE) in tags:
        note = exif.directories["photo"][MAKER_NOTE]
        can_stay_in_place = name != "tif" and (8 <= note.offset < 2**20 or len(note.data) <= 4)
        if JPEG_START in note.data or not can_stay_in_place or not fits(tags):
            tags.remove(("photo", MAKER_NOTE))
            dropped.append("the maker's note")
    while not fits(tags):
        largest = max(tags, key=lambda each: len(exif.directories[each[0]][each[1]].data))
        tags.remove(largest)
        dropped.append(f"EXIF tag {largest[1]}, which is too long for a JPEG")
    return only(tags) if tags else None


def _choose_xmp(packet: bytes, level: str, name: str, dropped: list[str]) -> bytes:
    from convcli.pictures.exif import filtered

    if (whole := filtered(packet, only_basic=False)) is None:
        dropped.append("damaged XMP")
        return b""
    if re.search(rb":Thumbnails|GImage:|GDepth:", packet):
        dropped.append(PREVIEW)
    kept = whole
    if level == "basic" or (name == "jpg" and len(whole) > _JPEG_SEGMENT_BYTES):
        kept = filtered(packet, only_basic=True) or b""
    if name == "jpg" and len(kept) > _JPEG_SEGMENT_BYTES:
        kept = b""
    if kept != whole:
        dropped.append("the rest of XMP" if kept else "XMP")
    return kept


# Which facts about a picture are still true after the layers.


_OF_CHANNELS = ("Channel", "Labels", "LUTs", "mode")


class Change(NamedTuple):
    strides: tuple[float, float]
    """How many input pixels lie between two output pixels, across and down."""
    colours: int
    alpha: bool
    keeps_images: bool
    keeps_channels: bool
    """Each channel still means what it did: it is no feature map."""


def after(change: Change, picture: Picture) -> tuple[Picture, list[str]]:
    """The facts about the output, and a note if a stack's are lost."""
    across, down = change.strides
    picture = picture._replace(
        alpha=change.alpha,
        dpi=picture.dpi and (picture.dpi[0] / across, picture.dpi[1] / down),
        durations=picture.durations if change.keeps_images else (),
        stacks=tuple(_stack_after(change, stack) for stack in picture.stacks),
    )
    if not change.keeps_channels:
        picture = picture._replace(profile=None, png_colour=(), cicp=None)
    if picture.stacks and not (change.keeps_images and (change.keeps_channels or change.colours == 1)):
        return picture._replace(stacks=()), [
            "the stack's axes and channel names do not fit the result, and are left out"
        ]
    return picture, []


def can_hold_stacks(picture: Picture, dtype: np.dtype) -> bool:
    """OME has no name for 64-bit integers or 16-bit floats."""
    return picture.stacks[0].kind != "OME" or dtype.name not in ("int64", "uint64", "float16")


def _stack_after(change: Change, stack: Stack) -> Stack:
    spacing = tuple((size * stride, unit) for (size, unit), stride in zip(stack.spacing, change.strides, strict=False))
    facts = {name: value for name, value in stack.facts.items() if change.keeps_channels or name not in _OF_CHANNELS}
    return stack._replace(spacing=spacing, facts=facts)
