"""Choosing the metadata that an output picture gets from its input.

The level of `--metadata` (none, basic or all) and the output's format decide what is kept, and the rest is reported by
name. Some properties, such as the resolution, also depend on what the layers do to the picture.
"""

import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from convcli.errors import ConvError, setting
from convcli.files.tensor import Exif, ExifField, Metadata, PictureInfo, Stack
from convcli.pictures.exif import ASCII, DESCRIPTIVE, JPEG_START, MAKER_NOTE, POINTERS, PREVIEW, as_block, filter_xmp

# Names for `Metadata.unsupported`.
EXTRA_PICTURES = "the extra pictures"
IMAGEMAGICK_COPIES = "ImageMagick's copies of metadata"
CMYK_INKS = "its CMYK inks"
_SAFE_TO_DROP = (PREVIEW, EXTRA_PICTURES, IMAGEMAGICK_COPIES)
_PNG_TIME = "the time of the last change"

# EXIF tags, by their numbers.
_DATE = {306, 36867, 36868, 36880, 36881, 36882, 37520, 37521, 37522}
_CAMERA = {271, 272, 36864, 42034, 42035, 42036}
_EXPOSURE = {33434, 33437, 34850, 34855, *range(34864, 34870), *range(37377, 37382), *range(37383, 37387)}
_EXPOSURE |= {41986, 41987, 41989}
_AUTHOR_AND_DESCRIPTION = {270, 315, 33432, 40091, 40093}
_BASIC_TAGS = _DATE | _CAMERA | _EXPOSURE | _AUTHOR_AND_DESCRIPTION
_TAGS_ABOUT_OLD_PIXELS = {37121, 37122, 37396, 40962, 40963, 41492, 4097, 4098}  # sizes and positions
_GPS_LOCATION_TAGS = {2, 4, 20, 22, 28}  # Without a fix, many cameras still write a GPS version.

# The keywords of PNG's texts.
_TAGS_OF_KEYWORDS = {"Description": 270, "Author": 315, "Copyright": 33432}
_BASIC_KEYWORDS = {*_TAGS_OF_KEYWORDS, "Title", "Creation Time", "Source"}

_XMP_LOCATION = (
    rb"(?i)[<\s]([\w-]+:)?((GPS)?(Dest)?(Latitude|Longitude)|GPSCoordinates|City|State|Country|(Sub)?Location\w*)"
    rb"""(\s*=\s*["'][^"']|>\s*[^<\s]|>\s*<[^/]|\s+[\w-]+:)"""
)
_IPTC_LOCATION = rb"\x1c\x02[\x1b\x5a\x5c\x5f\x65]\0[^\0]"
_IPTC_PREVIEW = b"\x1c\x02\xca"
_JPEG_SEGMENT_BYTES = 65500
_Z_STEPS = {"spacing", "PhysicalSizeZ"}  # ImageJ's and OME's names for the distance between slices
_CHANNEL_PROPERTIES = ("Channel", "Labels", "LUTs", "mode")  # those of a stack's properties that describe its channels


class PictureChange(NamedTuple):
    """What the layers do to a picture, as far as that matters to its metadata."""

    strides: tuple[float, float]
    """How many input pixels lie between two output pixels, across and down."""
    colours: int
    """The number of output channels, not counting alpha."""
    alpha: bool
    keeps_images: bool
    """Whether the output has the same frames as the input."""
    keeps_channels: bool
    """Whether each channel still means what it did, and has not become a feature map."""
    depth: tuple[int, float] | None = None
    """If the window is 3-D: the number of slices in each output volume, and how many input slices lie between two."""


def describe_output(change: PictureChange, picture: PictureInfo) -> tuple[PictureInfo, list[str]]:
    """Return what is true of `picture` after the `change`, and a note if the description of its stacks is lost."""
    across, down = change.strides
    source_stacks = picture.stacks
    picture = picture._replace(
        alpha=change.alpha,
        dpi=(picture.dpi[0] / across, picture.dpi[1] / down) if picture.dpi else None,
        durations=picture.durations if change.keeps_images else (),
        stacks=tuple(_changed_stack(change, stack) for stack in picture.stacks),
    )
    if not change.keeps_channels:
        picture = picture._replace(profile=None, png_colour=(), cicp=None)
    keeps_pages = change.keeps_images or all(_has_new_depth(change, stack) for stack in source_stacks)
    keeps_stacks = keeps_pages and (change.keeps_channels or change.colours == 1)
    if picture.stacks and not keeps_stacks:
        note = "the stack's axes and channel names do not fit the result, so they are not saved"
        return picture._replace(stacks=()), [note]
    return picture, []


def can_hold_stacks(picture: PictureInfo, dtype: np.dtype) -> bool:
    """Return whether a TIFF of `dtype` can describe the stacks. OME has no 64-bit integers or 16-bit floats."""
    return picture.stacks[0].kind != "OME" or dtype.name not in ("int64", "uint64", "float16")


def metadata_level_in_place(picture: PictureInfo, format_name: str) -> str:
    """Return the default level for a file that replaces its own input.

    That input is the only copy, so the user has to choose a level if anything would be lost or it has a location.
    """
    _, dropped = choose_metadata(picture.metadata, "all", format_name)
    lost = [name for name in dropped if name not in _SAFE_TO_DROP]
    if lost:
        raise ConvError(
            f"the replaced file would lose {', '.join(lost[:3])}",
            f"Write to another file. Or add {setting('metadata', 'all')} to accept this loss and "
            "keep the other metadata.",
        )
    if _has_location(picture.metadata):
        raise ConvError(
            "the file would be replaced, and it holds the location where the picture was taken",
            f"Add {setting('metadata', 'all')} to keep the location, or {setting('metadata', 'basic')} to remove it.",
        )
    return "all"


def choose_metadata(source: Metadata, level: str, format_name: str) -> tuple[Metadata, list[str]]:
    """Return the metadata that a file of this format gets at this level, and the names of what is dropped."""
    if level == "none" or format_name not in ("jpg", "png", "tif", "webp", "avif"):
        return Metadata(), _names_of_everything(source)
    dropped = ["the location"] if level == "basic" and _has_location(source) else []

    texts = []
    texts_as_tags = []
    for keyword, text in source.texts:
        is_wanted = level == "all" or keyword in _BASIC_KEYWORDS
        if is_wanted and (format_name == "png" or (format_name == "jpg" and keyword == "Comment")):
            texts.append((keyword, text))
        elif is_wanted and keyword in _TAGS_OF_KEYWORDS:
            texts_as_tags.append((keyword, text))
    if len(texts) + len(texts_as_tags) < len(source.texts):
        dropped.append("comments and text")

    exif = _choose_exif(_with_texts_as_tags(source.exif, texts_as_tags), level, format_name, dropped)
    xmp = _choose_xmp(source.xmp, level, format_name, dropped) if source.xmp else b""
    holds_iptc = format_name == "tif" or (format_name == "jpg" and len(source.iptc) <= _JPEG_SEGMENT_BYTES)
    iptc = source.iptc if level == "all" and holds_iptc and _IPTC_PREVIEW not in source.iptc else b""
    if iptc != source.iptc:
        dropped.append("IPTC")
    png_time = source.png_time if format_name == "png" else b""
    if png_time != source.png_time:
        dropped.append(_PNG_TIME)
    metadata = Metadata(exif, xmp, iptc, tuple(texts), png_time=png_time)
    return metadata, list(dict.fromkeys([*dropped, *source.unsupported]))


def _changed_stack(change: PictureChange, stack: Stack) -> Stack:
    spacing = tuple((size * stride, unit) for (size, unit), stride in zip(stack.spacing, change.strides, strict=False))
    properties = {
        name: value
        for name, value in stack.properties.items()
        if change.keeps_channels or name not in _CHANNEL_PROPERTIES
    }
    if change.depth and _has_new_depth(change, stack):
        slices, stride = change.depth
        sizes = [slices if axis == "Z" else size for axis, size in zip(stack.axes, stack.sizes, strict=True)]
        stack = stack._replace(sizes=tuple(sizes))
        properties.pop("Labels", None)  # ImageJ has one for each page.
        for name in _Z_STEPS & properties.keys():
            with suppress(ValueError, TypeError):
                properties[name] = float(properties[name]) * stride
    return stack._replace(spacing=spacing, properties=properties)


def _has_new_depth(change: PictureChange, stack: Stack) -> bool:
    """Whether a 3-D window has moved along the stack's Z, and has changed the number of its slices."""
    slices = dict(zip(stack.axes, stack.sizes, strict=False)).get("Z", 1)
    return change.depth is not None and slices > 1 and not change.keeps_images


def _names_of_everything(metadata: Metadata) -> list[str]:
    """Return the name of each kind of metadata that is present."""
    contents = {
        "the location": _has_location(metadata),
        "EXIF": _valid_tags(metadata.exif),
        "XMP": metadata.xmp,
        "IPTC": metadata.iptc,
        "comments and text": metadata.texts,
        _PNG_TIME: metadata.png_time,
    }
    return [name for name, value in contents.items() if value] + list(metadata.unsupported)


def _has_location(metadata: Metadata) -> bool:
    gps = metadata.exif.directories["gps"] if metadata.exif else {}
    return bool(
        any(any(gps[tag].data) for tag in _GPS_LOCATION_TAGS & gps.keys())
        or (metadata.xmp and re.search(_XMP_LOCATION, metadata.xmp))
        or (metadata.iptc and re.search(_IPTC_LOCATION, metadata.iptc))
    )


def _valid_tags(exif: Exif | None) -> set[tuple[str, int]]:
    """Return the directory and the number of each tag that is still true of the new pixels."""
    if exif is None:
        return set()
    return {
        (directory, tag)
        for directory, fields in exif.directories.items()
        for tag in fields
        if (tag in DESCRIPTIVE if directory == "main" else tag not in _TAGS_ABOUT_OLD_PIXELS)
    }


def _with_texts_as_tags(exif: Exif | None, texts: list[tuple[str, bytes]]) -> Exif:
    """Add PNG's author, copyright and description to `exif`, which is where other formats hold them."""
    exif = exif or Exif({name: {} for name in ("main", *POINTERS)})
    fields = {_TAGS_OF_KEYWORDS[keyword]: ExifField(ASCII, text + b"\0") for keyword, text in texts}
    return exif._replace(directories=exif.directories | {"main": fields | exif.directories["main"]})


def _choose_exif(exif: Exif, level: str, format_name: str, dropped: list[str]) -> Exif | None:
    """Return the EXIF fields that the output gets, and append the names of the rest to `dropped`."""

    def with_only(tags: set[tuple[str, int]]) -> Exif:
        directories = {
            directory: {tag: field for tag, field in fields.items() if (directory, tag) in tags}
            for directory, fields in exif.directories.items()
        }
        return exif._replace(directories=directories)

    def fits(tags: set[tuple[str, int]]) -> bool:
        return format_name != "jpg" or not tags or len(as_block(with_only(tags))) <= _JPEG_SEGMENT_BYTES

    def size_of(directory_and_tag: tuple[str, int]) -> int:
        directory, tag = directory_and_tag
        return len(exif.directories[directory][tag].data)

    tags = _valid_tags(exif)
    beyond_basic = {(directory, tag) for directory, tag in tags if tag not in _BASIC_TAGS}
    if level == "basic" and beyond_basic:
        tags -= beyond_basic
        dropped.append("the rest of EXIF")
    if ("photo", MAKER_NOTE) in tags:
        note = exif.directories["photo"][MAKER_NOTE]
        can_stay_in_place = format_name != "tif" and (8 <= note.offset < 2**20 or len(note.data) <= 4)
        if JPEG_START in note.data or not can_stay_in_place or not fits(tags):
            tags.remove(("photo", MAKER_NOTE))
            dropped.append("the maker's note")
    while not fits(tags):
        directory, tag = max(sorted(tags), key=size_of)  # Sorting settles ties, as a set's order varies between runs.
        tags.remove((directory, tag))
        dropped.append(f"EXIF tag {tag}, which is too long for a JPEG")
    return with_only(tags) if tags else None


def _choose_xmp(packet: bytes, level: str, format_name: str, dropped: list[str]) -> bytes:
    """Return the XMP packet that the output gets, and append the names of what it lacks to `dropped`."""
    full_packet = filter_xmp(packet, only_basic=False)
    if full_packet is None:
        dropped.append("damaged XMP")
        return b""
    if re.search(rb":Thumbnails|GImage:|GDepth:", packet):
        dropped.append(PREVIEW)
    output = full_packet
    if level == "basic" or (format_name == "jpg" and len(output) > _JPEG_SEGMENT_BYTES):
        output = filter_xmp(packet, only_basic=True) or b""
    if format_name == "jpg" and len(output) > _JPEG_SEGMENT_BYTES:
        output = b""
    if output != full_packet:
        dropped.append("the rest of XMP" if output else "XMP")
    return output
