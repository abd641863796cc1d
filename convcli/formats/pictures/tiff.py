"""TIFF, through tifffile: Pillow silently misreads several of its sample types and byte orders."""

from typing import Any, BinaryIO

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from convcli.engine import workers
from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.formats.picture import Picture
from convcli.formats.pictures.samples import Frames, cmyk_to_rgb, full_scale, require_room, upright

_UNITS_PER_INCH = {2: 1, 3: 2.54, "mm": 25.4, "micron": 25400, "um": 25400, "\\u00B5m": 25400, "nm": 25400000}


def read_tiff(file: BinaryIO) -> Frames:
    with tifffile.TiffFile(file, name="picture.tif") as tiff:
        pages = [page for page in tiff.pages if not (page.is_reduced or page.is_mask)] or [tiff.pages[0]]
        first = pages[0]
        _require_whole(tiff)
        if len({(page.shaped[2:4], page.samplesperpixel, page.dtype) for page in pages}) > 1:
            sizes = ", ".join(dict.fromkeys(f"{page.shape} {page.dtype}" for page in pages[:99]))
            raise ConvError(f"its pages differ in size or type: {sizes}", "Split it into one file per page.")
        # A very large ImageJ stack describes all of its planes on one page.
        blocks = [tiff.series[0]] if len(pages) == 1 and (tiff.is_imagej or tiff.is_stk or tiff.is_shaped) else pages
        height, width = first.imagelength, first.imagewidth
        require_room(sum(block.size for block in blocks) // first.size, height, width, first.nbytes // (height * width))
        parts = [_colours(_samples(block), block.keyframe) for block in blocks]
        if sum(map(len, parts)) * first.samplesperpixel < (tiff.imagej_metadata or {}).get("images", 1):
            raise EOFError("pages are missing")
        alpha = tuple(first.extrasamples[-1:]) in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
        profile = None if first.photometric == PHOTOMETRIC.SEPARATED else first.iccprofile
        picture = Picture(alpha, profile, _dpi(tiff, first))
        return upright(parts[0] if len(parts) == 1 else np.concatenate(parts), picture, first.tags.valueof(274))


def write_tiff(file: BinaryIO, pixels: Array, picture: Picture) -> None:
    colours = 3 if pixels.shape[3] - picture.alpha == 3 else 1
    extras = ["unspecified"] * (pixels.shape[3] - colours - picture.alpha) + (["unassalpha"] if picture.alpha else [])
    tifffile.imwrite(
        tifffile.FileHandle(file, "wb", name="picture.tif"),
        pixels if pixels.shape[3] > 1 else pixels[..., 0],
        photometric="rgb" if colours == 3 else "minisblack",
        planarconfig="contig" if pixels.shape[3] > 1 else None,
        extrasamples=extras or None,
        iccprofile=picture.profile,
        resolution=picture.dpi,
        resolutionunit="inch" if picture.dpi else None,
        metadata=None,
        software=False,
    )


def _require_whole(tiff: Any) -> None:
    """tifffile only logs that the chain of pages breaks off, and reads on without the rest."""
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    if tiff.filehandle.read(tiff.tiff.offsetsize).strip(b"\0"):
        raise EOFError("pages are missing")


def _samples(block: Any) -> Array:
    planes, depth, height, width, interleaved = block.keyframe.shaped
    stacked = block.asarray(maxworkers=workers.available_threads()).reshape(
        -1, planes, depth, height, width, interleaved
    )
    return np.moveaxis(stacked, 1, 4).reshape(-1, height, width, planes * interleaved)


def _colours(pixels: Array, page: Any) -> Array:
    """Samples as grey or RGB levels, where 0 is black."""
    if page.photometric == PHOTOMETRIC.PALETTE:
        return _from_palette(pixels, page)
    if isinstance(page.bitspersample, int) and page.bitspersample < 16 and pixels.dtype.kind in "ub":
        pixels = full_scale(pixels, 2**page.bitspersample - 1)
    if page.photometric == PHOTOMETRIC.MINISWHITE and pixels.dtype.kind == "u":
        pixels[..., 0] = ~pixels[..., 0]
    elif page.photometric == PHOTOMETRIC.SEPARATED and pixels.shape[3] >= 4 and pixels.dtype.kind == "u":
        pixels = np.concatenate([_from_cmyk(pixels[..., :4], page.iccprofile), pixels[..., 4:]], axis=3)
    elif page.photometric > PHOTOMETRIC.RGB and not (
        page.photometric == PHOTOMETRIC.YCBCR and page.compression in (6, 7)
    ):
        raise ConvError(f"its colours are stored as {PHOTOMETRIC(page.photometric).name}", "Save it as RGB or grey.")
    if tuple(page.extrasamples[-1:]) == (EXTRASAMPLE.ASSOCALPHA,):
        _divide_by_alpha(pixels)
    return pixels


def _from_palette(pixels: Array, page: Any) -> Array:
    palette = page.colormap.T  # It has 16 bits, but most often holds 8-bit colours.
    if palette.max() < 256 or not (palette % 257).any() or not (palette % 256).any():
        palette = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)
    alpha = np.rint(pixels[..., 1:] * (np.iinfo(palette.dtype).max / (2**page.bitspersample - 1)))
    return np.concatenate([palette[pixels[..., 0].astype(np.uint16)], alpha.astype(palette.dtype)], axis=3)


def _from_cmyk(inks: Array, profile: bytes | None) -> Array:
    if inks.dtype == np.uint8:
        from PIL import Image

        return np.stack(
            [cmyk_to_rgb(Image.frombytes("CMYK", page.shape[1::-1], page.tobytes()), profile) for page in inks]
        )
    top = np.iinfo(inks.dtype).max
    return np.rint((top - inks[..., :3]) * (1 - inks[..., 3:] / top)).astype(inks.dtype)


def _divide_by_alpha(pixels: Array) -> None:
    top = None if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max
    for rows in pixels.reshape(-1, *pixels.shape[2:]) if pixels.flags.c_contiguous else pixels:
        colour = rows[..., :-1] / np.where(rows[..., -1:] > 0, rows[..., -1:], np.inf)
        rows[..., :-1] = colour if top is None else np.rint(np.minimum(colour, 1) * top)


def _dpi(tiff: Any, page: Any) -> tuple[float, float] | None:
    unit = (tiff.imagej_metadata or {}).get("unit") if page.resolutionunit == 1 else page.resolutionunit
    if 282 not in page.tags or unit not in _UNITS_PER_INCH or not all(page.resolution):
        return None
    return page.resolution[0] * _UNITS_PER_INCH[unit], page.resolution[1] * _UNITS_PER_INCH[unit]
