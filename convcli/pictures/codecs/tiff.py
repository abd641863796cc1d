"""Reading and writing TIFF, through tifffile. Pillow silently misreads several of its sample types and byte orders.

A TIFF is a chain of pages. In a microscope's file, a description says how the pages form stacks: their axes, their
spacing and their channels' names. OME, ImageJ and tifffile (a "shaped" file) each have their own kind of description.
"""

import io
import json
import re
import shutil
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import prod
from typing import Any, BinaryIO
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from convcli.engine import workers
from convcli.engine.arrays import Array
from convcli.errors import ConvError, setting
from convcli.files.outbox import contiguous_anywhere, fits_in_memory, temporary_file
from convcli.files.tensor import Exif, ExifField, Metadata, PictureInfo, Stack, Storage
from convcli.pictures import exif
from convcli.pictures.codecs.tiff_pixels import (
    BUFFER_BYTES,
    JPEG_COMPRESSIONS,
    alpha_index_among_extras,
    changes_levels,
    moves_alpha,
    read_pixels,
)
from convcli.pictures.metadata import CMYK_INKS
from convcli.pictures.samples import Frames

_LOSSLESS_COMPRESSIONS = {
    COMPRESSION.NONE: "none",
    COMPRESSION.LZW: "lzw",
    COMPRESSION.PACKBITS: "packbits",
    COMPRESSION.LZMA: "lzma",
    COMPRESSION.ZSTD: "zstd",
}

_SOFTWARE_TAG = 305
_XMP_TAG = 700
_IPTC_TAG = 33723
_NO_DATA_TAG = 42113  # GDAL_NODATA
_DESCRIPTIVE_TAGS = {*exif.DESCRIPTIVE, _XMP_TAG, _IPTC_TAG, exif.POINTERS["photo"][1], exif.POINTERS["gps"][1]}
_BYTE_TYPE = 1
_UNDEFINED_TYPE = 7

# A larger file has to be a BigTIFF. Its size is estimated from the pixels and the number of pages.
_MAX_CLASSIC_BYTES = 2**32 - 2**26
_BYTES_PER_PAGE = 256
_MAX_LZW_GROWTH = 1.5  # In noise, each byte may take a code of 12 bits.

_STACK_DESCRIPTION = rb'(?s)^(ImageJ=|SCIFIO=|shape=|\{.*"shape":)|OME>[\s\0]*$'
_UNITS_PER_INCH = {"inch": 1, "in": 1, "m": 0.0254, "cm": 2.54, "mm": 25.4, "nm": 25.4e6}
_UNITS_PER_INCH |= dict.fromkeys(("micron", "microns", "um", "µm", "μm", "\\u00B5m"), 25400)
_IMAGEJ_PROPERTIES = ("spacing", "zunit", "finterval", "tunit", "fps", "loop", "mode", "Labels", "LUTs")
_OME_STEPS = ("PhysicalSizeZ", "PhysicalSizeZUnit", "TimeIncrement", "TimeIncrementUnit")
_OME_WAVELENGTHS = ("ExcitationWavelength", "EmissionWavelength")
_OME_CHANNEL = ("Name", "Color", "Fluor", *_OME_WAVELENGTHS, *(f"{name}Unit" for name in _OME_WAVELENGTHS))
_OME_UNSUPPORTED = {"Instrument", "Experimenter", "Experiment", "StructuredAnnotations", "ROI", "Plate", "Plane"}
_OME_UNSUPPORTED |= {"AcquisitionDate", "Description"}


def read(file: BinaryIO) -> Frames:
    # For ScanImage, tifffile would work out where the pages ought to be, and miss the last.
    with tifffile.TiffFile(file, name="picture.tif", is_scanimage=False) as tiff:
        _require_all_pages(tiff)
        blocks = _picture_blocks(tiff)
        pixels = read_pixels(blocks, tiff.filehandle.size)
        if len(pixels) * blocks[0].keyframe.samplesperpixel < (tiff.imagej_metadata or {}).get("images", 1):
            raise EOFError("pages are missing")
        return pixels, _describe(file, tiff, blocks, len(pixels))


def write(file: BinaryIO, pixels: Array, picture: PictureInfo, quality: int) -> None:
    if not (file.seekable() and file.readable()):
        with io.BytesIO() if fits_in_memory(pixels.nbytes) else temporary_file() as buffer:
            write(buffer, pixels, picture, quality)
            buffer.seek(0)
            shutil.copyfileobj(buffer, file)
        return
    exif_data = picture.metadata.exif
    byte_order = exif_data.byte_order if exif_data else "<"
    growth = _MAX_LZW_GROWTH if picture.storage.compression == "lzw" else 1
    is_bigtiff = growth * pixels.nbytes + _BYTES_PER_PAGE * len(pixels) > _MAX_CLASSIC_BYTES
    inner_directories = [name for name in ("photo", "gps") if exif_data and exif_data.directories[name]]
    if inner_directories and is_bigtiff:
        raise ConvError(
            "a TIFF of more than 4 GB cannot hold the camera's metadata", f"Add {setting('metadata', 'none')}."
        )
    is_ome = any(stack.kind == "OME" for stack in picture.stacks)
    options = _pixel_options(pixels, picture) | _storage_options(pixels, picture.storage)
    options |= _tag_options(picture.metadata, inner_directories)
    if picture.no_data is not None:  # GDAL takes each page as a picture of its own, so every page gets this tag.
        options["extratags"].append((_NO_DATA_TAG, exif.ASCII, 0, str(picture.no_data), False))
    # tifffile would make this copy in memory.
    pixels = contiguous_anywhere(pixels, np.dtype(byte_order + pixels.dtype.char))
    handle = tifffile.FileHandle(file, "wb", name="picture.tif")
    with (
        _explaining_short_writes(),
        tifffile.TiffWriter(handle, bigtiff=is_bigtiff, byteorder=byte_order, ome=is_ome) as writer,
    ):
        pages = pixels if pixels.shape[3] > 1 else pixels[..., 0]
        if not picture.stacks:  # With its shape stated, a long stack is read without a look at every page.
            states_shape = len(pages) > 1 and pixels.shape[2] > 1 and "description" not in options
            writer.write(pages, metadata={} if states_shape else None, **options)
        start = 0
        for stack in picture.stacks:
            stack_options = _stack_options(stack, pixels.shape[3], byte_order)
            stack_options["extratags"] = options["extratags"] + stack_options.get("extratags", [])
            planes = pages[start : start + prod(stack.sizes)]
            writer.write(planes.reshape(*stack.sizes, *planes.shape[1:]), **(options | stack_options))
            start += len(planes)
    if exif_data and inner_directories:
        _append_directories(file, exif_data, inner_directories)


@contextmanager
def _explaining_short_writes() -> Iterator[None]:
    """Explain the error of NumPy's `tofile`, which tifffile calls. It gives two numbers and no cause."""
    try:
        yield
    except OSError as error:
        if error.errno:
            raise
        raise ConvError("only a part of the file could be written", "Check whether the disk is full.") from None


# Finding the pages that hold the picture.


def _require_all_pages(tiff: Any) -> None:
    """Refuse a file whose chain of pages breaks off. tifffile only logs that, and reads on without the rest."""
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    if tiff.filehandle.read(tiff.tiff.offsetsize).strip(b"\0"):
        raise EOFError("pages are missing")


def _picture_blocks(tiff: Any) -> list[Any]:
    """Return the blocks to read: either the pages that hold the picture, or one series that stands for them all."""
    first = tiff.pages.first
    # A very large ImageJ stack describes all of its planes on one page, and a million pages take minutes to look at.
    if (tiff.is_imagej or tiff.is_stk or tiff.is_shaped) and not tiff.is_ome and not first.is_reduced:
        with suppress(ValueError):  # Its description may be damaged or out of date.
            series = tiff.series[0]
            is_one_piece = len(tiff.pages) == 1 or series.dataoffset
            if is_one_piece and series.size >= len(tiff.pages) * first.size and not _is_cut_short(first, tiff):
                return [series]
    tiff.pages.useframes = False
    tiff.pages.cache = True
    pages = _full_sized(tiff.pages) or _full_sized(first.pages or ()) or [first]
    if len({(page.keyframe.shaped[2:4], page.keyframe.samplesperpixel, page.dtype) for page in pages}) > 1:
        sizes = ", ".join(dict.fromkeys(f"{page.shape} {page.dtype}" for page in pages[:99]))
        raise ConvError(f"its pages differ in size or type: {sizes}", "Split it into one file per page.")
    if any(_is_cut_short(page, tiff) for page in pages):
        raise EOFError("it ends inside a page")
    return pages


def _is_cut_short(page: Any, tiff: Any) -> bool:
    """Return whether the file ends inside a compressed or packed page. A decoder may fill in the rest silently."""
    is_encoded = page.keyframe.compression > 1 or page.keyframe.bitspersample not in (8, 16, 32, 64)
    return is_encoded and _end_of_pixels(page) > tiff.filehandle.size


def _end_of_pixels(page: Any) -> int:
    return max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False)), default=0)


def _full_sized(pages: Any) -> list[Any]:
    """Return the pages that are neither smaller copies nor masks."""
    return [page for page in pages if not (page.keyframe.is_reduced or page.keyframe.is_mask)]


# Reading the metadata.


def _describe(file: BinaryIO, tiff: Any, blocks: list[Any], planes: int) -> PictureInfo:
    """Return what the file says besides the pixels."""
    page = blocks[0].keyframe
    tags = tiff.pages.first.tags
    stacks, unsupported = _read_stacks(tiff, planes)
    if any(_has_other_tags(file, block.keyframe, tags) for block in blocks[1:]):
        unsupported += ("the later pages' own descriptions and tags",)
    descriptions = _user_descriptions(file, tiff)
    unread_pages = _unread_pages(tiff, blocks)
    unsupported += tuple(_names_of_unread(unread_pages, page))
    if page.photometric == PHOTOMETRIC.SEPARATED:
        unsupported += (CMYK_INKS,)
    # An output has one description, and OME and ImageJ need that one for the stack.
    usable_descriptions = [] if tiff.is_ome or tiff.is_imagej else descriptions[:1]
    if len(descriptions) > len(usable_descriptions):
        unsupported += ("a second description",)

    xmp = _tag_bytes_or_empty(file, tags, _XMP_TAG)
    iptc = _tag_bytes_or_empty(file, tags, _IPTC_TAG)
    no_data = None if changes_levels(page) else _as_number(_tag_bytes_or_empty(file, tags, _NO_DATA_TAG))
    handled_tags = [] if no_data is None else [_NO_DATA_TAG]
    metadata = exif.with_exif(Metadata(xmp=xmp, iptc=iptc, unsupported=unsupported), file, handled_tags)
    if metadata.exif:
        fields = metadata.exif.directories["main"]
        fields.pop(exif.DESCRIPTION, None)
        if usable_descriptions:
            fields[exif.DESCRIPTION] = ExifField(exif.ASCII, usable_descriptions[0])
        if str(tags.valueof("Software")).startswith("tifffile"):  # Nobody would miss it.
            fields.pop(_SOFTWARE_TAG, None)

    stack_dpi = _dpi_of_stack(stacks[0]) if stacks else None
    return PictureInfo(
        alpha=alpha_index_among_extras(page) is not None,
        profile=page.iccprofile,
        dpi=stack_dpi or exif.dpi(metadata.exif),
        stacks=stacks,
        metadata=metadata,
        storage=_storage(page)._replace(end=_end_of(tiff, [*blocks, *unread_pages])),
        notes=("alpha was moved behind the other extra channels",) if moves_alpha(page) else (),
        no_data=no_data,
    )


def _as_number(text: bytes) -> float | None:
    """Return the number that a tag's text states, if it is one. An integer of up to 64 bits stays exact."""
    text = text.strip(b"\0 ")
    try:
        return int(text) if re.fullmatch(rb"[+-]?\d{1,20}", text) else float(text)
    except ValueError:
        return None


def _storage(page: Any) -> Storage:
    """Return how an output should be stored to resemble `page`.

    Deflate stands in for a compression that loses detail, or that suits only pictures of one bit.
    """
    is_tiled = page.is_tiled and page.tilelength % 16 == page.tilewidth % 16 == 0  # The standard asks for that.
    return Storage(
        compression=_LOSSLESS_COMPRESSIONS.get(page.compression, "deflate"),
        predictor=page.predictor > 1 or page.compression in JPEG_COMPRESSIONS,
        tile=(page.tilelength, page.tilewidth) if is_tiled else None,
    )


def _unread_pages(tiff: Any, blocks: list[Any]) -> list[Any]:
    """Return the pages, and the first page's sub-pages, that are no part of the picture."""
    is_series = isinstance(blocks[0], tifffile.TiffPageSeries)
    pages = [] if is_series else list(tiff.pages)
    pages.extend(tiff.pages.first.pages or ())
    read_offsets = {block.keyframe.offset if is_series else block.offset for block in blocks}
    return [page for page in pages if page.offset not in read_offsets]


def _names_of_unread(unread_pages: list[Any], main_page: Any) -> Iterator[str]:
    """Yield names for the pages that were not read. A thumbnail is not named, as nobody would miss it."""
    smaller = [page.keyframe for page in unread_pages if page.keyframe.is_reduced and not page.keyframe.is_mask]
    if any(page.is_tiled or 4 * page.imagewidth >= main_page.imagewidth for page in smaller):
        yield "its pyramid of smaller copies"
    if any(page.keyframe.is_mask for page in unread_pages):
        yield "its mask"
    if any(not (page.keyframe.is_reduced or page.keyframe.is_mask) for page in unread_pages):
        yield "the other pictures in its sub-pages"


def _end_of(tiff: Any, blocks: list[Any]) -> int:
    """Estimate where the file's picture ends. A TIFF has no end mark, but at most a few small tables lie past this."""
    ends = [tiff.pages.next_page_offset, *(tag.valueoffset + tag.valuebytecount for tag in tiff.pages.first.tags)]
    for block in blocks:
        if isinstance(block, tifffile.TiffPageSeries) and block.dataoffset:
            ends.append(block.dataoffset + block.nbytes)
        else:
            ends.append(_end_of_pixels(block.keyframe if isinstance(block, tifffile.TiffPageSeries) else block))
    return max(ends)


def _user_descriptions(file: BinaryIO, tiff: Any) -> list[bytes]:
    """Return the first page's descriptions, without the one that says how the pages form stacks."""
    descriptions = [_tag_bytes(file, tag) for tag in tiff.pages.first.tags.getall(exif.DESCRIPTION, ())]
    if tiff.is_ome or tiff.is_imagej or tiff.is_shaped:
        descriptions = [text for text in descriptions if not re.search(_STACK_DESCRIPTION, text)]
    return [text for text in descriptions if text.strip(b"\0 ")]


def _has_other_tags(file: BinaryIO, page: Any, first_tags: Any) -> bool:
    """Return whether a later page says something that the first does not. An output gets only the first's tags."""
    for tag in page.tags:
        if tag.code not in _DESCRIPTIVE_TAGS and not exif.names_of_private_tags([tag.code]):
            continue
        value = _tag_bytes(file, tag).strip(b"\0 ")
        if not value or value == _tag_bytes_or_empty(file, first_tags, tag.code).strip(b"\0 "):
            continue
        if not (value.startswith(b"tifffile") or _says_only_a_shape(value.decode("latin-1"))):
            return True
    return False


def _says_only_a_shape(description: str) -> bool:
    """Return whether this is the description that tifffile puts on the first page of every array."""
    return bool(re.fullmatch(r'\{"shape": \[[\d, ]*\]\}|shape=\([\d, ]*\)', description))


def _tag_bytes_or_empty(file: BinaryIO, tags: Any, code: int) -> bytes:
    return _tag_bytes(file, tags[code]) if code in tags else b""


def _tag_bytes(file: BinaryIO, tag: Any) -> bytes:
    """Return a tag's value as it is stored, whatever type it claims to have."""
    file.seek(tag.valueoffset)
    return file.read(tag.valuebytecount)


# Reading the description of stacks. Each reader returns the stacks, and the names of what it had to leave out.


def _read_stacks(tiff: Any, planes: int) -> tuple[tuple[Stack, ...], tuple[str, ...]]:
    """Read any kind of description. Its stacks are used only if they account for all of the file's `planes`."""
    if not (tiff.is_ome or tiff.is_imagej or tiff.is_shaped):
        return (), ()
    with suppress(ElementTree.ParseError, LookupError, ValueError, TypeError, ArithmeticError):
        if not (tiff.is_ome or tiff.is_imagej):
            return _read_shaped_stacks(tiff.pages.first, planes)
        stacks, unsupported = _read_ome_stacks(tiff) if tiff.is_ome else _read_imagej_stacks(tiff, planes)
        if sum(prod(stack.sizes) for stack in stacks) == planes:
            return stacks, unsupported
    return (), ("a stack's description that does not fit its pages",)


def _dpi_of_stack(stack: Stack) -> tuple[float, float] | None:
    dots = [_UNITS_PER_INCH[unit] / size for size, unit in stack.spacing if unit in _UNITS_PER_INCH and size > 0]
    return (dots[0], dots[1]) if len(dots) == 2 else None


def _read_shaped_stacks(page: Any, planes: int) -> tuple[tuple[Stack, ...], tuple[str, ...]]:
    description = json.loads(page.shaped_description) if page.shaped_description.startswith("{") else {}
    shape = tuple(description.pop("shape", page.shape))
    axes = description.pop("axes", "").upper()
    description.pop("truncated", None)
    sizes = shape[: -len(page.shape)]
    is_stacked = shape == (*sizes, *page.shape) and prod(sizes) == planes
    has_axes = len(sizes) > 1 or bool(axes and sizes)
    stacks = (Stack("tifffile", axes[: len(sizes)], sizes, (), {}),) if has_axes and is_stacked else ()
    page_axes = axes[len(sizes) :].replace("C", "S")
    loses_axes = (has_axes and not is_stacked) or page_axes not in ("", page.axes)
    unsupported = ("the stack's other notes",) if description or loses_axes else ()
    return stacks, unsupported


def _read_imagej_stacks(tiff: Any, planes: int) -> tuple[tuple[Stack, ...], tuple[str, ...]]:
    description = tiff.imagej_metadata
    page = tiff.pages.first
    sizes = [int(description.get(name, 1)) for name in ("frames", "slices", "channels")]
    if prod(sizes) == 1:
        sizes[1] = planes
    spacing: tuple[tuple[float, str], ...] = ()
    if "unit" in description and all(page.resolution):
        across, down = page.resolution
        x_unit = description["unit"]
        y_unit = description.get("yunit", x_unit)
        spacing = ((1 / across, str(x_unit)), (1 / down, str(y_unit)))
    stack = Stack("ImageJ", "TZC", tuple(sizes), spacing, _select(description, _IMAGEJ_PROPERTIES))
    has_more = description.keys() & {"Info", "ROI", "Overlays", "Properties", "cf"}
    unsupported = ("ImageJ's other notes",) if has_more else ()
    return (stack,), unsupported


def _read_ome_stacks(tiff: Any) -> tuple[tuple[Stack, ...], tuple[str, ...]]:
    root = ElementTree.fromstring(tiff.ome_metadata)
    stacks: list[Stack] = []
    for pixels in root.iterfind("{*}Image/{*}Pixels"):
        attributes = pixels.attrib
        channels = pixels.findall("{*}Channel")
        axes = "".join(reversed(attributes["DimensionOrder"][2:]))  # OME lists the fastest first, from X and Y on.
        samples = int(channels[0].get("SamplesPerPixel", 1)) if channels else 1
        sizes = tuple(int(attributes[f"Size{axis}"]) // (samples if axis == "C" else 1) for axis in axes)
        _require_in_order(pixels, axes, sizes, first_page=sum(prod(stack.sizes) for stack in stacks))
        spacing: tuple[tuple[float, str], ...] = ()
        if "PhysicalSizeX" in attributes and "PhysicalSizeY" in attributes:
            spacing = tuple(
                (float(attributes[f"PhysicalSize{axis}"]), attributes.get(f"PhysicalSize{axis}Unit", "µm"))
                for axis in "XY"
            )
        properties = _select(attributes, _OME_STEPS)
        if len(channels) == sizes[axes.index("C")]:
            properties["Channel"] = [_select(channel.attrib, _OME_CHANNEL) for channel in channels]
        stacks.append(Stack("OME", axes, sizes, spacing, properties))
    for stack, image in zip(stacks, root.iterfind("{*}Image"), strict=True):
        stack.properties.update(_select(image.attrib, ("Name",)))
    has_more = any(element.tag.partition("}")[2] in _OME_UNSUPPORTED for element in root.iter())
    unsupported = ("OME's other notes",) if has_more else ()
    return tuple(stacks), unsupported


def _require_in_order(pixels: ElementTree.Element, axes: str, sizes: tuple[int, ...], first_page: int) -> None:
    """Refuse an OME stack whose planes are not consecutive pages in the order of its axes."""
    for run in pixels.iterfind("{*}TiffData"):
        plane = np.ravel_multi_index([int(run.get(f"First{axis}", 0)) for axis in axes], sizes)
        if int(run.get("IFD", 0)) != first_page + plane:
            raise ValueError("its planes are not stored in their order")


def _select(attributes: dict[str, str], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: attributes[name] for name in names if name in attributes}


# Writing. Each `_options` function returns keyword arguments for `TiffWriter.write`.


def _pixel_options(pixels: Array, picture: PictureInfo) -> dict[str, Any]:
    channels_without_alpha = pixels.shape[3] - 1 if picture.alpha else pixels.shape[3]
    colours = 3 if channels_without_alpha == 3 else 1
    extras = ["unspecified"] * (channels_without_alpha - colours)
    if picture.alpha:
        extras.append("unassalpha")
    dpi = picture.dpi if picture.dpi and max(picture.dpi) < 2**32 else None
    return {
        "photometric": "rgb" if colours == 3 else "minisblack",
        "planarconfig": "contig" if pixels.shape[3] > 1 else None,
        "extrasamples": extras or None,
        "iccprofile": picture.profile,
        "resolution": dpi,
        "resolutionunit": "inch" if dpi else None,
    }


def _storage_options(pixels: Array, storage: Storage) -> dict[str, Any]:
    if storage.compression == "none":
        return {"tile": storage.tile}
    has_predictor = pixels.dtype.kind == "f" or pixels.itemsize <= 4
    return {
        "tile": storage.tile,
        "compression": "zlib" if storage.compression == "deflate" else storage.compression,
        "predictor": storage.predictor and has_predictor and storage.compression != "packbits",
        "maxworkers": workers.available_threads(),
        "buffersize": BUFFER_BYTES,
    }


def _tag_options(metadata: Metadata, inner_directories: list[str]) -> dict[str, Any]:
    fields = dict(metadata.exif.directories["main"]) if metadata.exif else {}
    options: dict[str, Any] = {"software": False}
    for tag, name in ((exif.DESCRIPTION, "description"), (_SOFTWARE_TAG, "software")):
        if tag in fields:
            options[name] = fields.pop(tag).data.rstrip(b"\0")
    tags: list[tuple[int, int, int, Any]] = [
        (tag, field.type, len(field.data) // exif.TYPE_BYTES[field.type], field.data)
        for tag, field in fields.items()
        if field.type in tifffile.TIFF.DATA_FORMATS
    ]
    if metadata.xmp:
        tags.append((_XMP_TAG, _BYTE_TYPE, len(metadata.xmp), metadata.xmp))
    if metadata.iptc:
        tags.append((_IPTC_TAG, _UNDEFINED_TYPE, len(metadata.iptc), metadata.iptc))
    tags += [(_placeholder_tag(name), exif.LONG, 1, 0) for name in inner_directories]
    return options | {"extratags": [(*tag, True) for tag in tags]}  # True writes a tag on the first page only.


def _stack_options(stack: Stack, samples: int, byte_order: str) -> dict[str, Any]:
    if stack.kind == "ImageJ":
        return _imagej_options(stack, samples, byte_order)
    axes = stack.axes + ("YXS" if samples > 1 else "YX")
    if stack.kind == "tifffile":
        return {"metadata": {"axes": axes} if stack.axes else {}}
    properties = {"axes": axes, **stack.properties}
    for axis, (size, unit) in zip("XY", stack.spacing, strict=False):
        properties |= {f"PhysicalSize{axis}": size, f"PhysicalSize{axis}Unit": unit}
    return {"metadata": properties}


def _imagej_options(stack: Stack, samples: int, byte_order: str) -> dict[str, Any]:
    """Describe an ImageJ stack by hand, because tifffile's ImageJ mode refuses the 32-bit sums that ImageJ opens."""
    properties = dict(stack.properties)
    lists = {name: properties.pop(name) for name in ("Labels", "LUTs") if name in properties}
    options = {}
    if stack.spacing:
        (width, x_unit), (height, y_unit) = stack.spacing
        properties["unit"] = x_unit
        if y_unit != x_unit:
            properties["yunit"] = y_unit
        options = {"resolution": (1 / width, 1 / height), "resolutionunit": "none"}
    shape = (*stack.sizes, 1, 1, samples if samples in (3, 4) else 1)
    description = tifffile.imagej_description(shape, axes=f"{stack.axes}YXS", **properties).encode()
    tags = list(tifffile.imagej_metadata_tag(lists, byte_order))
    return options | {"description": description, "extratags": tags, "metadata": None}


def _placeholder_tag(directory: str) -> int:
    """Return the tag that holds the place of the pointer to an EXIF directory.

    tifffile will not write such a pointer, so the tag just before it is written, and replaced afterwards.
    """
    return exif.POINTERS[directory][1] - 1


def _append_directories(file: BinaryIO, exif_data: Exif, inner_directories: list[str]) -> None:
    """Write the inner EXIF directories at the end of the file, and replace their placeholder tags by pointers."""
    file.seek(0)
    with tifffile.TiffFile(file, name="picture.tif") as tiff:
        entry_offsets = {name: tiff.pages.first.tags[_placeholder_tag(name)].offset for name in inner_directories}
    size = file.seek(0, io.SEEK_END)
    file.write(bytes(size % 2))  # A directory starts at an even offset.
    directories, offsets = exif.pack_directories(exif_data, file.tell(), exif.POINTERS)
    file.write(directories)
    for name, entry_offset in entry_offsets.items():
        _, pointer_tag = exif.POINTERS[name]
        file.seek(entry_offset)
        file.write(struct.pack(f"{exif_data.byte_order}HHII", pointer_tag, exif.LONG, 1, offsets[name]))
