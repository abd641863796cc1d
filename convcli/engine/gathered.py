"""The backend for small layers of a model that runs many times.

In such a layer, finding the windows would take longer than the sums. So a table of each window's pixels is cached, and
`col` is made by one gather of whole pixels.
"""

from functools import partial
from math import prod

import numpy as np

from convcli.engine.arrays import Array, Scratch, memory_order
from convcli.engine.backend import Backend
from convcli.engine.convolution import Filters
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile, interleaved
from convcli.geometry import Shape
from convcli.im2col import im2col

_MAX_CELLS = 2**18
_MAX_MACS = 2**23 + 2**22


def is_worthwhile(source: PaddedInput, filters: Filters, region: Tile) -> bool:
    """Tell whether to use this backend. It needs a cache for its table, so the weights must never change."""
    if filters.prepared is None:
        return False
    return filters.once(("gathers", region, memory_order(source.x)), partial(_is_suitable, source, filters, region))


def forward(source: PaddedInput, filters: Filters) -> Backend:
    """Return a backend that computes the whole output as one tile."""
    x = source.x
    geometry = source.geometry
    whole_input = Tile.whole(x.shape)
    images, channels = x.shape[:2]
    channels_last = interleaved(len(x.shape))
    shape = (images, len(filters.weights), *geometry.outputs)
    # `col_W` has a row for each tap and channel, in that order. A depthwise layer has a column for each channel.
    col_W = filters.once("col_W", lambda: filters.weights.transpose(*channels_last[1:], 0).reshape(-1, shape[1]).copy())
    pixel_table = None if _is_pointwise(source) else filters.once(("places", x.shape), partial(_pixel_table, source))

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        pixels = x[whole_input.slices].transpose(channels_last).reshape(-1, channels)
        if pixel_table is None:
            col = pixels.astype(source.dtype, copy=False)
        else:
            padded = scratch.array("patch", (1 + len(pixels), channels), source.dtype)
            padded[0] = source.fill
            padded[1:] = pixels
            col = scratch.array("col", (*pixel_table.shape, channels), source.dtype)
            padded.take(pixel_table, axis=0, out=col, mode="clip")
        out = _output_matrix(target, shape, source.dtype)
        if filters.groups == 1:
            np.matmul(col.reshape(len(out), -1), col_W, out=out)
        else:
            np.einsum("rtc,tc->rc", col.reshape(len(out), -1, channels), col_W, out=out)
        if target is not None and np.may_share_memory(out, target):
            return target
        return out.reshape(images, *geometry.outputs, -1).transpose(0, -1, *range(1, len(geometry) + 1))

    return Backend("gathered im2col", source.dtype, compute, shape, 2**22)


def _is_suitable(source: PaddedInput, filters: Filters, region: Tile) -> bool:
    x = source.x
    geometry = source.geometry
    if filters.plain or not geometry or region.shape != (x.shape[0], len(filters.weights), *geometry.outputs):
        return False
    is_depthwise = filters.weights.shape[:2] == (filters.groups, 1)
    has_whole_pixels = x.shape[1] == 1 or prod(x.shape[2:]) == 1 or memory_order(x) == interleaved(len(x.shape))
    cells = 0 if _is_pointwise(source) else max(prod(x.shape), prod(geometry.col_shape(*x.shape[:2])))
    is_small = cells <= _MAX_CELLS and prod(region.shape) * filters.weights[0].size <= _MAX_MACS
    return has_whole_pixels and is_small and (filters.groups == 1 or is_depthwise)


def _is_pointwise(source: PaddedInput) -> bool:
    return all(axis.kernel == axis.stride == 1 and axis.outputs == axis.length for axis in source.geometry)


def _output_matrix(target: Array | None, shape: Shape, dtype: np.dtype) -> Array:
    """Return a matrix with a row per output position: a view of `target` if its memory order allows, or a new array."""
    if target is not None:
        pixels = target.transpose(interleaved(len(shape)))
        if pixels.flags.c_contiguous:
            return pixels.reshape(-1, shape[1])
    return np.empty((prod(shape) // shape[1], shape[1]), dtype)


def _pixel_table(source: PaddedInput) -> Array:
    """Return the im2col of an input whose pixels hold their own numbers. They start at 1, because 0 is padding."""
    shape = (source.x.shape[0], 1, *source.x.shape[2:])
    numbers = PaddedInput(np.arange(1, prod(shape) + 1).reshape(shape), source.geometry, np.dtype(np.intp), source.mode)
    outputs = Tile.whole((*shape[:2], *source.geometry.outputs))
    return np.ascontiguousarray(im2col(*numbers.patch(outputs, Scratch())))
