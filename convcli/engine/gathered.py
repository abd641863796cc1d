"""The small layers of a model that runs many times. Finding the windows would take longer than the sums, so a table
of them is kept, and `col` is one gather of whole pixels."""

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

_MOST_CELLS, _MOST_MACS = 2**18, 2**23 + 2**22


def pays(source: PaddedInput, filters: Filters, region: Tile) -> bool:
    if filters.prepared is None:
        return False
    return filters.once(("gathers", region, memory_order(source.x)), partial(_is_small, source, filters, region))


def _is_small(source: PaddedInput, filters: Filters, region: Tile) -> bool:
    x, geometry = source.x, source.geometry
    if filters.plain or not geometry or region.shape != (x.shape[0], len(filters.weights), *geometry.outputs):
        return False
    is_depthwise = filters.weights.shape[:2] == (filters.groups, 1)
    has_whole_pixels = x.shape[1] == 1 or prod(x.shape[2:]) == 1 or memory_order(x) == interleaved(len(x.shape))
    cells = 0 if _is_pointwise(source) else max(prod(x.shape), prod(geometry.col_shape(*x.shape[:2])))
    is_small = cells <= _MOST_CELLS and prod(region.shape) * filters.weights[0].size <= _MOST_MACS
    return has_whole_pixels and is_small and (filters.groups == 1 or is_depthwise)


def forward(source: PaddedInput, filters: Filters) -> Backend:
    x, geometry, whole = source.x, source.geometry, Tile.whole(source.x.shape)
    (images, channels), axes = x.shape[:2], interleaved(len(x.shape))
    shape = (images, len(filters.weights), *geometry.outputs)
    # A row for each tap and channel, in that order. A depthwise layer has a column for each channel.
    col_W = filters.once("col_W", lambda: filters.weights.transpose(*axes[1:], 0).reshape(-1, shape[1]).copy())
    places = None if _is_pointwise(source) else filters.once(("places", x.shape), partial(_places, source))

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        pixels = x[whole.slices].transpose(axes).reshape(-1, channels)
        if places is None:
            col = pixels.astype(source.dtype, copy=False)
        else:
            padded = scratch.array("patch", (1 + len(pixels), channels), source.dtype)
            padded[0], padded[1:] = source.fill, pixels
            col = padded.take(places, 0, scratch.array("col", (*places.shape, channels), source.dtype), "clip")
        out = _rows(target, shape, source.dtype)
        if filters.groups == 1:
            np.matmul(col.reshape(len(out), -1), col_W, out=out)
        else:
            np.einsum("rtc,tc->rc", col.reshape(len(out), -1, channels), col_W, out=out)
        if target is not None and np.may_share_memory(out, target):
            return target
        return out.reshape(images, *geometry.outputs, -1).transpose(0, -1, *range(1, len(geometry) + 1))

    return Backend("gathered im2col", source.dtype, compute, shape, 2**22)


def _is_pointwise(source: PaddedInput) -> bool:
    return all(axis.kernel == axis.stride == 1 and axis.outputs == axis.length for axis in source.geometry)


def _rows(target: Array | None, shape: Shape, dtype: np.dtype) -> Array:
    """The target with a row per position, if it lies so in memory."""
    if target is not None and (pixels := target.transpose(interleaved(len(shape)))).flags.c_contiguous:
        return pixels.reshape(-1, shape[1])
    return np.empty((prod(shape) // shape[1], shape[1]), dtype)


def _places(source: PaddedInput) -> Array:
    """The `col` of an input that holds its pixels' own numbers. They start at 1, as padding is 0."""
    shape = (source.x.shape[0], 1, *source.x.shape[2:])
    numbers = PaddedInput(np.arange(1, prod(shape) + 1).reshape(shape), source.geometry, np.dtype(np.intp), source.mode)
    outputs = Tile.whole((*shape[:2], *source.geometry.outputs))
    return np.ascontiguousarray(im2col(*numbers.patch(outputs, Scratch())))
