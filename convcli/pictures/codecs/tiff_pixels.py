"""Decoding a TIFF's pages to grey or RGB levels, without ever needing the whole picture in memory.

tifffile decodes one *segment*, which is a tile or a strip, at a time. If the picture is large, the array that it fills
is a temporary file. Colours are then converted in bands of rows. A *block* is a page, or a series of pages that are
stored in one piece.
"""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from convcli import limits
from convcli.engine import workers
from convcli.engine.arrays import Array, empty_in_order
from convcli.errors import ConvError
from convcli.files.outbox import allocate_anywhere, contiguous_anywhere, fits_in_memory
from convcli.geometry import ceil_div
from convcli.pictures.colour import cmyk_to_rgb
from convcli.pictures.samples import announce_size, to_full_scale

JPEG_COMPRESSIONS = (6, 7)
BUFFER_BYTES = 2**24
"""How many bytes of segments tifffile may hold at once. Its defaults are 256 MB and more."""

_JPEG_2000_OF_SLIDES = (33003, 33004)  # These may hold YCbCr while the page says RGB.
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_BAND_SAMPLES = 2**22


def read_pixels(blocks: list[Any], file_bytes: int) -> Array:
    """Decode blocks of one size and type to (N, H, W, C). The array is read-only if it maps the TIFF itself."""
    first = blocks[0].keyframe
    height, width = first.imagelength, first.imagewidth
    limit = min(limits.TIFF_BYTES + limits.TIFF_BYTES_PER_BYTE * file_bytes, limits.RESULT_BYTES)
    what = f"bytes of pixels for a file of {limits.in_bytes(file_bytes)}"
    limits.enforce(sum(block.nbytes for block in blocks), limit, what)
    for block in blocks:
        _require_known_colours(block.keyframe)
    announce_size(height, width, first.nbytes // (height * width))
    if len(blocks) == 1 and not _is_converted(first):
        return _read_samples(blocks[0])

    frames = sum(block.size for block in blocks) // (height * width * first.samplesperpixel)
    one_pixel = _to_grey_or_rgb(np.zeros((1, 1, 1, first.samplesperpixel), first.dtype), first)
    order = (0, 3, 1, 2) if first.planarconfig == PLANARCONFIG.SEPARATE else (0, 1, 2, 3)
    pixels = empty_in_order((frames, height, width, one_pixel.shape[3]), one_pixel.dtype, order, allocate_anywhere)
    start = 0
    for block in blocks:
        samples = _read_samples(block)
        _convert_into(pixels[start : start + len(samples)], samples, block.keyframe)
        start += len(samples)
    return pixels


def changes_levels(page: Any) -> bool:
    """Return whether the picture has other levels than the page stores."""
    return (
        page.photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED)
        or _is_inverted(page)
        or _has_fewer_bits(page)
        or EXTRASAMPLE.ASSOCALPHA in page.extrasamples
    )


def alpha_index_among_extras(page: Any) -> int | None:
    """Return which of the channels after the colours is alpha, if any."""
    return next((index for index, kind in enumerate(page.extrasamples) if kind in _ALPHAS), None)


def moves_alpha(page: Any) -> bool:
    """Return whether the page stores other channels after its alpha."""
    return alpha_index_among_extras(page) not in (None, len(page.extrasamples) - 1)


# Decoding the samples.


def _read_samples(block: Any) -> Array:
    """Decode a block to (N, H, W, C), whether its channels are stored as separate planes or interleaved."""
    page = block.keyframe
    is_large = not fits_in_memory(block.nbytes)
    if is_large and page.is_memmappable and np.dtype(page.parent.byteorder + page.dtype.char).isnative:
        samples = np.asarray(block.asarray(out="memmap"))  # The file holds the array as it is, like a .npy file.
    else:
        if is_large:
            _split_plain_strips(page)
        samples = _decode(block)
    planes, depth, height, width, interleaved = page.shaped
    samples = np.moveaxis(samples.reshape(-1, planes, depth, height, width, interleaved), 1, 4)
    if len(samples) > 1 and depth > 1:  # Joining these two axes may need a copy.
        samples = contiguous_anywhere(samples)
    return samples.reshape(-1, height, width, planes * interleaved)


def _decode(block: Any) -> Array:
    """Decode a block, on as many threads as have room for a segment each."""
    page = block.keyframe
    if page.is_contiguous:  # It needs no decoder, and is read straight into the array.
        return block.asarray(out=allocate_anywhere(block.shape, page.dtype))
    if len(page.dataoffsets) < prod(page.chunked):  # tifffile would fill in zeros.
        raise EOFError("tiles or strips are missing")
    segment_bytes = prod(page.chunks) * page.dtype.itemsize
    limits.require_memory(segment_bytes, "one of its tiles or strips", "Save it with smaller tiles or strips.")
    segments_at_once = max(1, workers.WORKING_BYTES // (2 * segment_bytes))
    threads = min(workers.available_threads(), len(page.dataoffsets), segments_at_once)
    out = allocate_anywhere(block.shape, page.dtype)
    return block.asarray(out=out, maxworkers=threads, buffersize=BUFFER_BYTES)


def _split_plain_strips(page: Any) -> None:
    """Make each row of an uncompressed page a strip of its own, much as libtiff does.

    Many programs write such a page as one strip, and tifffile would unpack all of its bits at once.
    """
    planes, depth, height, width, interleaved = page.shaped
    pixel_bits = int(np.broadcast_to(page.bitspersample, interleaved).sum())  # In RGB565 the channels' bits differ.
    row_bytes = ceil_div(width * pixel_bits, 8)
    is_one_strip_each = not page.is_tiled and page.databytecounts == (height * row_bytes,) * (planes * depth)
    if is_one_strip_each and page.compression == COMPRESSION.NONE and not page.is_contiguous:
        page.rowsperstrip = 1
        page.dataoffsets = tuple(start + row * row_bytes for start in page.dataoffsets for row in range(height))
        page.databytecounts = (row_bytes,) * len(page.dataoffsets)


# Converting the colours.


def _convert_into(pixels: Array, samples: Array, page: Any) -> None:
    for band in _bands(samples):
        levels = _to_grey_or_rgb(samples[band], page)
        if (levels.shape[3], levels.dtype) != (pixels.shape[3], pixels.dtype):
            raise ConvError("its pages store their colours in different ways", "Split it into one file per page.")
        pixels[band] = levels


def _bands(samples: Array) -> Iterator[tuple[slice, slice]]:
    """Yield indexes that cut (N, H, W, C) into small parts: some rows of one frame, or some whole frames."""
    frames, height, width, channels = samples.shape
    band_rows = max(1, _BAND_SAMPLES // (width * channels))
    band_frames = max(1, band_rows // height)
    for frame in range(0, frames, band_frames):
        for row in range(0, height, band_rows):
            yield slice(frame, frame + band_frames), slice(row, row + band_rows)


def _to_grey_or_rgb(samples: Array, page: Any) -> Array:
    """Convert a page's samples to grey or RGB levels in which 0 is black. Any alpha becomes the last channel.

    `samples` may be overwritten.
    """
    if not _is_converted(page):
        return samples
    if page.photometric == PHOTOMETRIC.PALETTE:
        return _from_palette(samples, page)
    pixels = np.require(samples, requirements="W")  # A mapped TIFF is read-only.
    if _has_fewer_bits(page):
        pixels = to_full_scale(pixels, 2**page.bitspersample - 1)
    if _is_inverted(page):
        np.invert(pixels[..., 0], out=pixels[..., 0])
    alpha_index = alpha_index_among_extras(page)
    if alpha_index is not None:
        colours = pixels.shape[3] - len(page.extrasamples)
        alpha_channel = colours + alpha_index
        if page.extrasamples[alpha_index] == EXTRASAMPLE.ASSOCALPHA:
            _divide_by_alpha(pixels, colours, alpha_channel)
        if moves_alpha(page):
            pixels[..., alpha_channel:] = np.roll(pixels[..., alpha_channel:], -1, axis=3)
    if page.photometric == PHOTOMETRIC.SEPARATED:
        return np.concatenate([cmyk_to_rgb(pixels[..., :4], page.iccprofile), pixels[..., 4:]], axis=3)
    return pixels


def _is_converted(page: Any) -> bool:
    return changes_levels(page) or moves_alpha(page)


def _is_inverted(page: Any) -> bool:
    """Return whether the samples are levels in which 0 is white."""
    return page.photometric == PHOTOMETRIC.MINISWHITE and page.dtype.kind in "ub"


def _has_fewer_bits(page: Any) -> bool:
    """Return whether the samples are levels that do not fill 8 or 16 bits."""
    bits = page.bitspersample
    return isinstance(bits, int) and bits < 16 and bits != 8 and page.dtype.kind in "ub"


def _require_known_colours(page: Any) -> None:
    if page.dtype is None:
        raise ValueError(f"its samples are of an unknown type, with {page.bitspersample} bits")
    if page.compression in _JPEG_2000_OF_SLIDES and page.samplesperpixel > 1:
        raise ConvError("its JPEG 2000 tiles do not say whether they are RGB or YCbCr", "Save it with LZW or JPEG.")
    if page.photometric == PHOTOMETRIC.SEPARATED:
        is_known = page.samplesperpixel >= 4 and page.dtype in (np.uint8, np.uint16)
    elif page.photometric == PHOTOMETRIC.YCBCR:
        is_known = page.compression in JPEG_COMPRESSIONS and page.planarconfig == PLANARCONFIG.CONTIG
    else:
        is_known = page.photometric <= PHOTOMETRIC.PALETTE  # grey, RGB or a palette
    if not is_known:
        raise ConvError(
            f"its colours are stored as {PHOTOMETRIC(page.photometric).name}, which is not supported",
            "Save it as RGB or grey.",
        )


def _from_palette(pixels: Array, page: Any) -> Array:
    """Look up each pixel's colour, and scale any alpha to the palette's depth."""
    palette = page.colormap.T  # It has 16 bits, but most often holds 8-bit colours.
    if palette.max() < 256 or not (palette % 257).any() or not (palette % 256).any():
        palette = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)
    alpha = np.rint(pixels[..., 1:] * (np.iinfo(palette.dtype).max / (2**page.bitspersample - 1)))
    return np.concatenate([palette[pixels[..., 0].astype(np.uint16)], alpha.astype(palette.dtype)], axis=3)


def _divide_by_alpha(pixels: Array, colours: int, alpha_channel: int) -> None:
    """Undo premultiplied alpha in the first `colours` channels, in place. A row's floats stay in the cache."""
    max_level = None if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max
    for frame in pixels:
        for row in frame:
            alpha = row[:, alpha_channel, None]
            colour = row[:, :colours] / np.where(alpha > 0, alpha, np.inf)
            row[:, :colours] = colour if max_level is None else np.rint(np.minimum(colour, 1) * max_level)
