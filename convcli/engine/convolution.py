"""The three matrix products of im2col.py for arrays of any size: one padded patch at a time, on all cores."""

from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from convcli.engine import workers
from convcli.engine.arrays import Array, Readable, Scratch, memory_order
from convcli.engine.backend import Backend
from convcli.engine.patches import GradientPatch, PaddedInput, add_back, patch_geometry
from convcli.engine.tiles import MAX_WORKER_BYTES, Tile, Tiling, planar, tile_bytes, tile_shape
from convcli.geometry import Shape, WindowGeometry, ceil_div
from convcli.im2col import conv_forward, conv_input_gradient, conv_weights_gradient

_TRANSPOSED_TILE_BYTES = 2**23


class IntegerBounds(NamedTuple):
    """What is known about the integers of an exact convolution, which decides how narrow its arithmetic can be."""

    inputs: tuple[int, int]
    """The least and the greatest value that a window sees."""
    weights: tuple[int, int]
    largest_sum: int

    def fit_int16(self, input_growth: int = 1, weight_growth: int = 1, sum_growth: int = 1) -> bool:
        """Whether inputs and weights fit 16 bits, and their sums 32, if each grows by such a factor."""
        low, high = self.inputs
        inputs_fit = (max(-low - 1, high) + 1) * input_growth <= 2**15
        weights_fit = max(map(abs, self.weights)) * weight_growth < 2**15
        return inputs_fit and weights_fit and self.largest_sum * sum_growth < 2**31

    def fit_bytes(self) -> bool:
        """Whether the inputs minus their least value fit a uint8, and the weights an int8."""
        low, high = self.inputs
        return high - low < 256 and self.weights[0] >= -128 and self.weights[1] < 128 and self.largest_sum < 2**30


class Filters(NamedTuple):
    """A convolution's weights, and what a backend needs to know about them."""

    weights: Array
    """The weights are (FN, C / groups, ...), and have the type that the sums are computed in."""
    groups: int = 1
    exact: bool = False
    """Whether the input and the weights have integer values, and their type holds every sum exactly."""
    whole_channels: bool = False
    """Whether each tile must hold all channels, because the next step (such as softmax) mixes them."""
    plain: bool = False
    """Whether only plain im2col may be used, and none of the faster backends."""
    bounds: IntegerBounds | None = None
    """For exact work. The weights may then still have their own type."""

    @property
    def per_group(self) -> int:
        """The number of filters in each group."""
        return len(self.weights) // self.groups

    def groups_of(self, tile: Tile) -> range:
        """Return the groups that a tile of outputs belongs to."""
        return range(tile.channels[0] // self.per_group, tile.channels[-1] // self.per_group + 1)

    def inputs_of(self, tile: Tile) -> Tile:
        """Return a tile with the same positions, and with the input channels that its filters read."""
        groups = self.groups_of(tile)
        channels = self.weights.shape[1]
        return tile.with_channels(range(groups.start * channels, groups.stop * channels))


def forward(source: PaddedInput, filters: Filters, region: Tile) -> Backend:
    """Return the im2col backend. Its tiles hold whole groups, so `region` must too."""

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        x, geometry = source.patch(filters.inputs_of(tile), scratch)
        return conv_forward(x, filters.weights[tile.slices[1]], geometry, len(filters.groups_of(tile)))

    max_tile, worker_bytes = _plan_tile(filters, region.shape, source.x)
    macs = prod(region.shape) * filters.weights[0].size
    if max_tile == region.shape and filters.groups == 1 and not filters.whole_channels and macs > 2**24:
        # All positions fit in one tile, but there are many weights. So the threads share the filters instead.
        parts = 2 if macs < 2**30 else 4
        max_tile = (max_tile[0], ceil_div(max_tile[1], parts), *max_tile[2:])
        return Backend("im2col", source.dtype, compute, max_tile, worker_bytes)
    return Backend("im2col", source.dtype, compute, max_tile, worker_bytes, filters.per_group)


def weights_gradient(source: PaddedInput, dout: Readable, filters: Filters) -> Array:
    """Return dW, summed over the tiles of `dout`. Only the shape and type of the `filters` matter."""
    dW = np.zeros(filters.weights.shape, source.dtype)

    def work(tile: Tile, scratch: Scratch) -> tuple[Tile, Array]:
        x, geometry = source.patch(filters.inputs_of(tile), scratch)
        gradient = dout[tile.slices].astype(source.dtype, copy=False)
        return tile, conv_weights_gradient(x, gradient, geometry, len(filters.groups_of(tile)))

    def collect(result: tuple[Tile, Array]) -> None:
        tile, partial_dW = result
        dW[tile.slices[1]] += partial_dW

    max_tile, worker_bytes = _plan_tile(filters, dout.shape, source.x)
    tiles = Tiling(Tile.whole(dout.shape), max_tile, filters.per_group)
    workers.run(tiles, work, collect, worker_bytes + 3 * dW.nbytes)
    return dW


def input_gradient(
    dout: Readable, filters: Filters, geometry: WindowGeometry, mode: str, dx: Array, region: Tile
) -> None:
    """Fill `dx` with the gradient from `region` of `dout`. `dx` holds only the images and groups of that region."""
    dx_region = filters.inputs_of(region)

    def work(tile: Tile, scratch: Scratch) -> GradientPatch:
        cells, local_geometry = patch_geometry(geometry, tile)
        gradient = dout[tile.slices].astype(filters.weights.dtype, copy=False)
        patch = conv_input_gradient(
            gradient, filters.weights[tile.slices[1]], local_geometry, len(filters.groups_of(tile))
        )
        return filters.inputs_of(tile).within(dx_region)[:2], cells, patch

    max_tile, worker_bytes = _plan_tile(filters, region.shape, dout)
    dx.fill(0)
    tiles = Tiling(region, max_tile, filters.per_group)
    workers.run(tiles, work, partial(add_back, dx, mode), 2 * worker_bytes)


def transposed(x: Readable, filters: Filters, geometry: WindowGeometry, region: Tile) -> Backend:
    """Return the col2im backend, which computes a transposed convolution of `x`.

    That is the input gradient of the ordinary convolution with these `filters` and this `geometry`.
    """
    dtype = filters.weights.dtype
    channels = filters.weights.shape[1]

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        out = scratch.array("out", tile.shape, dtype) if target is None else target
        first_filter = tile.channels.start // channels * filters.per_group
        stop_filter = tile.channels.stop // channels * filters.per_group
        sides = [axis.outputs_touching(cells) for axis, cells in zip(geometry, tile.sides, strict=True)]
        if all(sides):
            cropped = WindowGeometry(axis.cropped(cells) for axis, cells in zip(geometry, tile.sides, strict=True))
            input_gradient(
                x, filters, cropped, "zeros", out, Tile((tile.images, range(first_filter, stop_filter), *sides))
            )
        else:
            out.fill(0)
        return out

    # Windows that reach into two tiles are computed for both, so tiles are large.
    min_tile = (1, len(region.channels), *(min(4 * axis.span, 2 ** (12 // len(geometry))) for axis in geometry))
    max_tile = tile_shape(region.shape, _TRANSPOSED_TILE_BYTES // dtype.itemsize, least=min_tile)
    return Backend("col2im", dtype, compute, max_tile, MAX_WORKER_BYTES, channels)


def _plan_tile(filters: Filters, shape: Shape, x: Readable) -> tuple[Shape, int]:
    """Return the largest tile of outputs whose `col` stays in the cache, and the memory that a worker needs for it."""
    groups = shape[1] // filters.per_group
    row_bytes = (filters.weights[0].size + filters.per_group) * filters.weights.itemsize
    grouped_shape = (shape[0], groups, *shape[2:])
    rows = max(1, tile_bytes(prod(grouped_shape) * row_bytes) // row_bytes)
    # BLAS repacks the weights for each product, which is cheap only if the product has enough rows.
    rows = max(rows, min(filters.per_group // 2, MAX_WORKER_BYTES // 3 // row_bytes))
    keeps_groups_together = filters.whole_channels or (memory_order(x) != planar(len(shape)) and groups <= 64)
    grouped_tile = tile_shape(grouped_shape, rows, least=(1, groups if keeps_groups_together else 1))
    max_tile = (grouped_tile[0], grouped_tile[1] * filters.per_group, *grouped_tile[2:])
    return max_tile, 3 * prod(grouped_tile) * row_bytes
