"""Reading a TIFF, through tifffile: Pillow silently misreads several of its sample types and byte orders."""

import io
import json
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from math import prod
from typing import Any, BinaryIO
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from convcli.engine import workers
from convcli.engine.arrays import Array
from convcli.errors import ConvError, setting
from convcli.files.tensor import Exif, ExifField, Metadata, Picture, Stack, Storage
from convcli.pictures import exif
from convcli.pictures.colour import cmyk_to_rgb
from convcli.pictures.metadata import INKS
from convcli.pictures.samples import Frames, full_scale, require_room

_JPEG = (6, 7)
_JPEG_2000_OF_SLIDES = (33003, 33004)  # These may hold YCbCr while the page says RGB.
_LOSSLESS = {
    COMPRESSION.NONE: "none",
    COMPRESSION.LZW: "lzw",
    COMPRESSION.PACKBITS: "packbits",
    COMPRESSION.LZMA: "lzma",
    COMPRESSION.ZSTD: "zstd",
}
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_XMP, _IPTC = 700, 33723
_ARRANGEMENT = rb'(?s)^(ImageJ=|SCIFIO=|shape=|\{.*"shape":)|OME>[\s\0]*$'
_ABOUT_A_PAGE = {*exif.DESCRIPTIVE, _XMP, _IPTC, exif.POINTERS["photo"][1], exif.POINTERS["gps"][1]}


def read(file: BinaryIO) -> Frames:
    # For ScanImage, tifffile would work out where the pages ought to be, and miss the last.
    with tifffile.TiffFile(file, name="picture.tif", is_scanimage=False) as tiff:
        _require_whole(tiff)
        blocks = _blocks(tiff)
        first = blocks[0].keyframe
        height, width = first.imagelength, first.imagewidth
        require_room(sum(block.size for block in blocks) // first.size, height, width, first.nbytes // (height * width))
        parts = [_colours(_samples(block), block.keyframe) for block in blocks]
        pixels = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if len(pixels) * first.samplesperpixel < (tiff.imagej_metadata or {}).get("images", 1):
            raise EOFError("pages are missing")
        return pixels, _describe(file, tiff, blocks, len(pixels))


def _require_whole(tiff: Any) -> None:
    """tifffile only logs that the chain of pages breaks off, and reads on without the rest."""
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    if tiff.filehandle.read(tiff.tiff.offsetsize).strip(b"\0"):
        raise EOFError("pages are missing")


def _blocks(tiff: Any) -> list[Any]:
    """The pages that hold the picture, or one series that stands for them all."""
    first = tiff.pages.first
    # A very large ImageJ stack describes all of its planes on one page, and a million pages take minutes to look at.
    if (tiff.is_imagej or tiff.is_stk or tiff.is_shaped) and not tiff.is_ome and not first.is_reduced:
        with suppress(ValueError):  # Its description may be damaged or out of date.
            series = tiff.series[0]
            is_one_piece = len(tiff.pages) == 1 or series.dataoffset
            if is_one_piece and series.size >= len(tiff.pages) * first.size and not _is_cut(first, tiff):
                return [series]
    tiff.pages.useframes, tiff.pages.cache = False, True
    pages = _full_sized(tiff.pages) or _full_sized(first.pages or ()) or [first]
    if len({(page.keyframe.shaped[2:4], page.keyframe.samplesperpixel, page.dtype) for page in pages}) > 1:
        sizes = ", ".join(dict.fromkeys(f"{page.shape} {page.dtype}" for page in pages[:99]))
        raise ConvError(f"its pages differ in size or type: {sizes}", "Split it into one file per page.")
    if any(_is_cut(page, tiff) for page in pages):
        raise EOFError("it ends inside a page")
    return pages


def _is_cut(page: Any, tiff: Any) -> bool:
    """libjpeg would fill in what is missing."""
    return page.keyframe.compression > 1 and _end_of_pixels(page) > tiff.filehandle.size


def _end_of_pixels(page: Any) -> int:
    return max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False)), default=0)


def _full_sized(pages: Any) -> list[Any]:
    return [page for page in pages if not (page.keyframe.is_reduced or page.keyframe.is_mask)]


def _samples(block: Any) -> Array:
    planes, depth, height, width, interleaved = block.keyframe.shaped
    stacked = block.asarray(maxworkers=workers.available_threads()).reshape(
        -1, planes, depth, height, width, interleaved
    )
    return np.moveaxis(stacked, 1, 4).reshape(-1, height, width, planes * interleaved)


def _colours(pixels: Array, page: Any) -> Array:
    """Samples as grey or RGB levels, where 0 is black, with any alpha last."""
    _require_known_colours(page)
    if page.photometric == PHOTOMETRIC.PALETTE:
        return _from_palette(pixels, page)
    if isinstance(page.bitspersample, int) and page.bitspersample < 16 and pixels.dtype.kind in "ub":
        pixels = full_scale(pixels, 2**page.bitspersample - 1)
    if page.photometric == PHOTOMETRIC.MINISWHITE and pixels.dtype.kind == "u":
        pixels[..., 0] = ~pixels[..., 0]
    if (extra := _alpha_among_extras(page)) is not None:
        colours = pixels.shape[3] - len(page.extrasamples)
        if page.extrasamples[extra] == EXTRASAMPLE.ASSOCALPHA:
            _divide_by_alpha(pixels, colours, colours + extra)
        if extra < len(page.extrasamples) - 1:
            pixels[..., colours + extra :] = np.roll(pixels[..., colours + extra :], -1, axis=3)
    if page.photometric == PHOTOMETRIC.SEPARATED:
        return np.concatenate([cmyk_to_rgb(pixels[..., :4], page.iccprofile), pixels[..., 4:]], axis=3)
    return pixels


def _require_known_colours(page: Any) -> None:
    if page.compression in _JPEG_2000_OF_SLIDES and page.samplesperpixel > 1:
        raise ConvError("its JPEG 2000 tiles do not say whether they are RGB or YCbCr", "Save it with LZW or JPEG.")
    is_known = {
        PHOTOMETRIC.SEPARATED: page.samplesperpixel >= 4 and page.dtype in (np.uint8, np.uint16),
        PHOTOMETRIC.YCBCR: page.compression in _JPEG and page.planarconfig == PLANARCONFIG.CONTIG,
    }.get(page.photometric, page.photometric <= PHOTOMETRIC.PALETTE)
    if not is_known:
        raise ConvError(f"its colours are stored as {PHOTOMETRIC(page.photometric).name}", "Save it as RGB or grey.")


def _alpha_among_extras(page: Any) -> int | None:
    return next((index for index, kind in enumerate(page.extrasamples) if kind in _ALPHAS), None)


def _from_palette(pixels: Array, page: Any) -> Array:
    palette = page.colormap.T  # It has 16 bits, but most often holds 8-bit colours.
    if palette.max() < 256 or not (palette % 257).any() or not (palette % 256).any():
        palette = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)
    alpha = np.rint(pixels[..., 1:] * (np.iinfo(palette.dtype).max / (2**page.bitspersample - 1)))
    return np.concatenate([palette[pixels[..., 0].astype(np.uint16)], alpha.astype(palette.dtype)], axis=3)


def _divide_by_alpha(pixels: Array, colours: int, channel: int) -> None:
    top = None if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max
    for rows in pixels.reshape(-1, *pixels.shape[2:]) if pixels.flags.c_contiguous else pixels:
        alpha = rows[..., channel, None]
        colour = rows[..., :colours] / np.where(alpha > 0, alpha, np.inf)
        rows[..., :colours] = colour if top is None else np.rint(np.minimum(colour, 1) * top)


def _describe(file: BinaryIO, tiff: Any, blocks: list[Any], planes: int) -> Picture:
    page = blocks[0].keyframe
    stacks, others = read_stacks(tiff, planes)
    tags, extra = tiff.pages.first.tags, _alpha_among_extras(page)
    if any(_says_more(file, block.keyframe, tags) for block in blocks[1:]):
        others += ("the later pages' own descriptions and tags",)
    descriptions = _own_descriptions(file, tiff)
    unread_pages = _unread_pages(tiff, blocks)
    others += tuple(_names_of_unread(unread_pages, page))
    if page.photometric == PHOTOMETRIC.SEPARATED:
        others += (INKS,)
    if descriptions[1:] or (descriptions and (tiff.is_ome or tiff.is_imagej)):
        others += ("a second description",)
    metadata = exif.with_exif(Metadata(None, _stored(file, tags, _XMP), _stored(file, tags, _IPTC), (), others), file)
    if metadata.exif:
        metadata.exif.directories["main"].pop(exif.DESCRIPTION, None)
        if descriptions and not (tiff.is_ome or tiff.is_imagej):
            metadata.exif.directories["main"][exif.DESCRIPTION] = ExifField(exif.ASCII, descriptions[0])
    if metadata.exif and str(tags.valueof("Software")).startswith("tifffile"):  # Nobody would miss it.
        metadata.exif.directories["main"].pop(tags["Software"].code, None)
    is_moved = extra is not None and extra < len(page.extrasamples) - 1
    return Picture(
        alpha=extra is not None,
        profile=page.iccprofile,
        dpi=(dpi_of(stacks[0]) if stacks else None) or exif.dpi(metadata.exif),
        stacks=stacks,
        metadata=metadata,
        storage=_storage(page)._replace(end=_end_of(tiff, [*blocks, *unread_pages])),
        notes=("alpha was moved behind the other extra channels",) if is_moved else (),
    )


def _storage(page: Any) -> Storage:
    """Deflate stands in for a compression that loses detail, or that suits only pictures of one bit."""
    is_tiled = page.is_tiled and page.tilelength % 16 == page.tilewidth % 16 == 0  # The standard asks for that.
    return Storage(
        compression=_LOSSLESS.get(page.compression, "deflate"),
        predictor=page.predictor > 1 or page.compression in _JPEG,
        tile=(page.tilelength, page.tilewidth) if is_tiled else None,
    )


def _unread_pages(tiff: Any, blocks: list[Any]) -> list[Any]:
    """The pages, and the first page's sub-pages, that are no part of the picture."""
    is_series = isinstance(blocks[0], tifffile.TiffPageSeries)
    pages = [*([] if is_series else tiff.pages), *(tiff.pages.first.pages or ())]
    read = {block.keyframe.offset if is_series else block.offset for block in blocks}
    return [page for page in pages if page.offset not in read]


def _names_of_unread(unread_pages: list[Any], main_page: Any) -> Iterator[str]:
    """A thumbnail is not named, as nobody would miss it."""
    smaller = [page.keyframe for page in unread_pages if page.keyframe.is_reduced and not page.keyframe.is_mask]
    if any(page.is_tiled or 4 * page.imagewidth >= main_page.imagewidth for page in smaller):
        yield "its pyramid of smaller copies"
    if any(page.keyframe.is_mask for page in unread_pages):
        yield "its mask"
    if any(not (page.keyframe.is_reduced or page.keyframe.is_mask) for page in unread_pages):
        yield "the other pictures in its sub-pages"


def _end_of(tiff: Any, blocks: list[Any]) -> int:
    """A TIFF has no end mark. At most a few small tables lie past this."""
    ends = [tiff.pages.next_page_offset, *(tag.valueoffset + tag.valuebytecount for tag in tiff.pages.first.tags)]
    for block in blocks:
        if isinstance(block, tifffile.TiffPageSeries) and block.dataoffset:
            ends.append(block.dataoffset + block.nbytes)
        else:
            ends.append(_end_of_pixels(block.keyframe if isinstance(block, tifffile.TiffPageSeries) else block))
    return max(ends)


def _own_descriptions(file: BinaryIO, tiff: Any) -> list[bytes]:
    """The first page's, without the one that arranges the old pages."""
    found = [_bytes_of(file, tag) for tag in tiff.pages.first.tags.getall(exif.DESCRIPTION, ())]
    is_arranged = tiff.is_ome or tiff.is_imagej or tiff.is_shaped
    return [each for each in found if each.strip(b"\0 ") and not (is_arranged and re.search(_ARRANGEMENT, each))]


def _says_more(file: BinaryIO, page: Any, first_tags: Any) -> bool:
    """Only the first page's tags are carried."""
    return any(
        (tag.code in _ABOUT_A_PAGE or exif.not_carried([tag.code]))
        and (own := _bytes_of(file, tag).strip(b"\0 "))
        and own != _stored(file, first_tags, tag.code).strip(b"\0 ")
        and not (own.startswith(b"tifffile") or says_only_a_shape(own.decode("latin-1")))
        for tag in page.tags
    )


def _stored(file: BinaryIO, tags: Any, code: int) -> bytes:
    return _bytes_of(file, tags[code]) if code in tags else b""


def _bytes_of(file: BinaryIO, tag: Any) -> bytes:
    """Whatever type it claims to have."""
    file.seek(tag.valueoffset)
    return file.read(tag.valuebytecount)


# Writing a TIFF, through tifffile.


_XMP_TAG, _IPTC_TAG, _SOFTWARE = 700, 33723, 305
_BYTE, _LONG, _UNDEFINED = 1, 4, 7
_CLASSIC_BYTES, _BYTES_PER_PAGE = 2**32 - 2**26, 256


def write(file: BinaryIO, pixels: Array, picture: Picture, quality: int) -> None:
    if not (file.seekable() and file.readable()):
        write(buffer := io.BytesIO(), pixels, picture, quality)
        file.write(buffer.getbuffer())
        return
    found = picture.metadata.exif
    order, is_big = found.byte_order if found else "<", pixels.nbytes + _BYTES_PER_PAGE * len(pixels) > _CLASSIC_BYTES
    inner = [name for name in ("photo", "gps") if found and found.directories[name]]
    if inner and is_big:
        raise ConvError("a TIFF of more than 4 GB cannot take the camera's data", f"Add {setting('metadata', 'none')}.")
    is_ome = any(stack.kind == "OME" for stack in picture.stacks)
    options = _pixel_options(pixels, picture) | _storage_options(pixels, picture.storage)
    options |= _tag_options(picture.metadata, inner)
    handle = tifffile.FileHandle(file, "wb", name="picture.tif")
    with tifffile.TiffWriter(handle, bigtiff=is_big, byteorder=order, ome=is_ome) as writer:
        pages = pixels if pixels.shape[3] > 1 else pixels[..., 0]
        if not picture.stacks:  # With its shape stated, a long stack is read without a look at every page.
            states_shape = len(pages) > 1 and pixels.shape[2] > 1 and "description" not in options
            writer.write(pages, metadata={} if states_shape else None, **options)
        for stack in picture.stacks:
            own = _stack_options(stack, pixels.shape[3], order)
            own["extratags"] = options["extratags"] + own.get("extratags", [])
            planes, pages = pages[: prod(stack.sizes)], pages[prod(stack.sizes) :]
            writer.write(planes.reshape(*stack.sizes, *planes.shape[1:]), **options | own)
    if found and inner:
        _append_directories(file, found, inner)


def _stack_options(stack: Stack, samples: int, byte_order: str) -> dict[str, Any]:
    if stack.kind == "ImageJ":
        return imagej_options(stack, samples, byte_order)
    return ome_options(stack, samples) if stack.kind == "OME" else shaped_options(stack, samples)


def _pixel_options(pixels: Array, picture: Picture) -> dict[str, Any]:
    colours = 3 if pixels.shape[3] - picture.alpha == 3 else 1
    extras = ["unspecified"] * (pixels.shape[3] - colours - picture.alpha) + (["unassalpha"] if picture.alpha else [])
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
    }


def _tag_options(metadata: Metadata, inner: list[str]) -> dict[str, Any]:
    fields = dict(metadata.exif.directories["main"]) if metadata.exif else {}
    options: dict[str, Any] = {"software": False}
    for tag, name in ((exif.DESCRIPTION, "description"), (_SOFTWARE, "software")):
        if tag in fields:
            options[name] = fields.pop(tag).data.rstrip(b"\0")
    tags: list[tuple[int, int, int, Any]] = [
        (tag, field.type, len(field.data) // exif.TYPE_BYTES[field.type], field.data)
        for tag, field in fields.items()
        if field.type in tifffile.TIFF.DATA_FORMATS
    ]
    blocks = (_XMP_TAG, _BYTE, metadata.xmp), (_IPTC_TAG, _UNDEFINED, metadata.iptc)
    tags += [(tag, kind, len(data), data) for tag, kind, data in blocks if data]
    tags += [(_stand_in(name), _LONG, 1, 0) for name in inner]
    return options | {"extratags": [(*tag, True) for tag in tags]}


def _stand_in(name: str) -> int:
    """tifffile will not write a tag that leads to a directory, so the one just before it holds its place."""
    return exif.POINTERS[name][1] - 1


def _append_directories(file: BinaryIO, found: Exif, inner: list[str]) -> None:
    file.seek(0)
    with tifffile.TiffFile(file, name="picture.tif") as tiff:
        places = {name: tiff.pages.first.tags[_stand_in(name)].offset for name in inner}
    file.write(bytes(file.seek(0, io.SEEK_END) % 2))
    directories, offsets = exif.pack(found, file.tell(), exif.POINTERS)
    file.write(directories)
    for name, place in places.items():
        file.seek(place)
        file.write(struct.pack(f"{found.byte_order}HHII", exif.POINTERS[name][1], _LONG, 1, offsets[name]))


# What OME, ImageJ and tifffile say about a TIFF's pages: their axes, their spacing and their channels' names.


_PER_INCH = {"inch": 1, "in": 1, "m": 0.0254, "cm": 2.54, "mm": 25.4, "nm": 25.4e6}
_PER_INCH |= dict.fromkeys(("micron", "microns", "um", "µm", "μm", "\\u00B5m"), 25400)
_IMAGEJ_FACTS = ("spacing", "zunit", "finterval", "tunit", "fps", "loop", "mode", "Labels", "LUTs")
_OME_STEPS = ("PhysicalSizeZ", "PhysicalSizeZUnit", "TimeIncrement", "TimeIncrementUnit")
_OME_WAVELENGTHS = ("ExcitationWavelength", "EmissionWavelength")
_OME_CHANNEL = ("Name", "Color", "Fluor", *_OME_WAVELENGTHS, *(f"{name}Unit" for name in _OME_WAVELENGTHS))
_OME_NOT_KEPT = {"Instrument", "Experimenter", "Experiment", "StructuredAnnotations", "ROI", "Plate", "Plane"}
_OME_NOT_KEPT |= {"AcquisitionDate", "Description"}


def read_stacks(tiff: Any, planes: int) -> tuple[tuple[Stack, ...], tuple[str, ...]]:
    """The stacks, if they account for the file's planes, and the names of what else is said about them."""
    if not (tiff.is_ome or tiff.is_imagej or tiff.is_shaped):
        return (), ()
    with suppress(ElementTree.ParseError, LookupError, ValueError, TypeError, ArithmeticError):
        if not (tiff.is_ome or tiff.is_imagej):
            return _from_shaped(tiff.pages.first, planes)
        stacks, others = _from_ome(tiff) if tiff.is_ome else _from_imagej(tiff, planes)
        if sum(prod(stack.sizes) for stack in stacks) == planes:
            return stacks, others
    return (), ("a stack's description that does not fit its pages",)


def dpi_of(stack: Stack) -> tuple[float, float] | None:
    dots = [_PER_INCH[unit] / size for size, unit in stack.spacing if unit in _PER_INCH and size > 0]
    return (dots[0], dots[1]) if len(dots) == 2 else None


def ome_options(stack: Stack, samples: int) -> dict[str, Any]:
    """For `TiffWriter.write`."""
    facts = {"axes": stack.axes + ("YXS" if samples > 1 else "YX"), **stack.facts}
    for axis, (size, unit) in zip("XY", stack.spacing, strict=False):
        facts |= {f"PhysicalSize{axis}": size, f"PhysicalSize{axis}Unit": unit}
    return {"metadata": facts}


def imagej_options(stack: Stack, samples: int, byte_order: str) -> dict[str, Any]:
    """For `TiffWriter.write`. Its own ImageJ mode refuses the 32-bit sums that ImageJ opens."""
    facts, options = dict(stack.facts), {}
    listed = {name: facts.pop(name) for name in ("Labels", "LUTs") if name in facts}
    if stack.spacing:
        (width, unit), (height, other_unit) = stack.spacing
        facts |= {"unit": unit} if unit == other_unit else {"unit": unit, "yunit": other_unit}
        options = {"resolution": (1 / width, 1 / height), "resolutionunit": "none"}
    shape = (*stack.sizes, 1, 1, samples if samples in (3, 4) else 1)
    description = tifffile.imagej_description(shape, axes=f"{stack.axes}YXS", **facts).encode()
    tags = list(tifffile.imagej_metadata_tag(listed, byte_order))
    return options | {"description": description, "extratags": tags, "metadata": None}


def shaped_options(stack: Stack, samples: int) -> dict[str, Any]:
    """For `TiffWriter.write`."""
    return {"metadata": {"axes": stack.axes + ("YXS" if samples > 1 else "YX")} if stack.axes else {}}


def says_only_a_shape(description: str) -> bool:
    """tifffile puts this on the first page of every array that it writes."""
    return bool(re.fullmatch(r'\{"shape": \[[\d, ]*\]\}|shape=\([\d, ]*\)', description))


def _from_shaped(page: Any, planes: int) -> tuple[tuple[Stack, ...], tuple[str, ...]]:
    notes = json.loads(page.shaped_description) if page.shaped_description.startswith("{") else {}
    shape, axes = tuple(notes.pop("shape", page.shape)), notes.pop("axes", "").upper()
    notes.pop("truncated", None)
    sizes = shape[: -len(page.shape)]
    is_stacked = shape == (*sizes, *page.shape) and prod(sizes) == planes
    has_axes = len(sizes) > 1 or bool(axes and sizes)
    stacks = (Stack("tifffile", axes[: len(sizes)], sizes, (), {}),) if has_axes and is_stacked else ()
    page_axes = axes[len(sizes) :].replace("C", "S")
    loses_axes = (has_axes and not is_stacked) or page_axes not in ("", page.axes)
    return stacks, ("the stack's other notes",) if notes or loses_axes else ()


def _from_imagej(tiff: Any, planes: int) -> tuple[tuple[Stack, ...], tuple[str, ...]]:
    found, page = tiff.imagej_metadata, tiff.pages.first
    sizes = [int(found.get(name, 1)) for name in ("frames", "slices", "channels")]
    if prod(sizes) == 1:
        sizes[1] = planes
    spacing: tuple[tuple[float, str], ...] = ()
    if "unit" in found and all(page.resolution):
        across, down = page.resolution
        spacing = (1 / across, str(found["unit"])), (1 / down, str(found.get("yunit", found["unit"])))
    facts = {name: found[name] for name in _IMAGEJ_FACTS if name in found}
    has_more = found.keys() & {"Info", "ROI", "Overlays", "Properties", "cf"}
    return (Stack("ImageJ", "TZC", tuple(sizes), spacing, facts),), ("ImageJ's other notes",) if has_more else ()


def _from_ome(tiff: Any) -> tuple[tuple[Stack, ...], tuple[str, ...]]:
    root = ElementTree.fromstring(tiff.ome_metadata)
    stacks: list[Stack] = []
    for pixels in root.iterfind("{*}Image/{*}Pixels"):
        stated, channels = pixels.attrib, pixels.findall("{*}Channel")
        axes = stated["DimensionOrder"][:1:-1]
        samples = int(channels[0].get("SamplesPerPixel", 1)) if channels else 1
        sizes = tuple(int(stated[f"Size{axis}"]) // (samples if axis == "C" else 1) for axis in axes)
        _require_in_order(pixels, axes, sizes, sum(prod(stack.sizes) for stack in stacks))
        spacing = tuple(
            (float(stated[f"PhysicalSize{axis}"]), stated.get(f"PhysicalSize{axis}Unit", "µm"))
            for axis in ("XY" if {"PhysicalSizeX", "PhysicalSizeY"} <= stated.keys() else "")
        )
        facts: dict[str, Any] = _only(stated, _OME_STEPS)
        if len(channels) == sizes[axes.index("C")]:
            facts["Channel"] = [_only(channel.attrib, _OME_CHANNEL) for channel in channels]
        stacks.append(Stack("OME", axes, sizes, spacing, facts))
    for stack, image in zip(stacks, root.iterfind("{*}Image"), strict=True):
        stack.facts.update(_only(image.attrib, ("Name",)))
    has_more = any(element.tag.partition("}")[2] in _OME_NOT_KEPT for element in root.iter())
    return tuple(stacks), ("OME's other notes",) if has_more else ()


def _require_in_order(pixels: ElementTree.Element, axes: str, sizes: tuple[int, ...], first_page: int) -> None:
    for run in pixels.iterfind("{*}TiffData"):
        plane = np.ravel_multi_index([int(run.get(f"First{axis}", 0)) for axis in axes], sizes)
        if int(run.get("IFD", 0)) != first_page + plane:
            raise ValueError("its planes are not stored in their order")


def _only(attributes: dict[str, str], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: attributes[name] for name in names if name in attributes}
