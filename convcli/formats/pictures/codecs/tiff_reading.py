"""Reading a TIFF, through tifffile: Pillow silently misreads several of its sample types and byte orders."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from convcli.engine import workers
from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.formats.picture import ExifField, Metadata, Picture, Storage
from convcli.formats.pictures.codecs.tiff_stacks import dpi_of, read_stacks, says_only_a_shape
from convcli.formats.pictures.colour import cmyk_to_rgb
from convcli.formats.pictures.metadata import exif
from convcli.formats.pictures.metadata.choosing import INKS
from convcli.formats.pictures.samples import Frames, full_scale, require_room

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
