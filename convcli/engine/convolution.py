"""The three products of im2col.py on arrays of any size: a padded patch at a time, on all cores."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convcli.engine import workers
from convcli.engine.arrays import Array, Readable, Scratch, memory_order
from convcli.engine.backend import Backend
from convcli.engine.patches import PaddedInput, Share, add_back, packed
from convcli.engine.tiles import MOST_WORKER_BYTES, Tile, Tiling, planar, tile_bytes, tile_shape
from convcli.geometry import Shape, WindowGeometry
from convcli.im2col import conv_forward, conv_input_gradient, conv_weights_gradient

_TRANSPOSED_TILE_BYTES = 2**23


def once[Made](prepared: dict[object, Any] | None, what: object, make: Callable[[], Made]) -> Made:
    """Made each time, unless there is a place to keep it."""
    if prepared is None:
        return make()
    if what not in prepared:
        prepared[what] = make()
    return prepared[what]


class Filters(NamedTuple):
    weights: Array
    """(FN, C / groups, ...), in the type that the work is done in."""
    groups: int = 1
    exact: bool = False
    """Input and weights are whole numbers, and their type holds every sum of them."""
    whole_channels: bool = False
    """What follows mixes channels, so no tile may split them."""
    plain: bool = False
    """The faster paths are turned off."""
    prepared: dict[object, Any] | None = None
    """Where the weights never change, what is made of them is kept here."""

    def once[Made](self, what: object, make: Callable[[], Made]) -> Made:
        return once(self.prepared, (what, self.weights.dtype), make)

    @property
    def per_group(self) -> int:
        return len(self.weights) // self.groups

    def groups_of(self, tile: Tile) -> range:
        return range(tile.channels[0] // self.per_group, tile.channels[-1] // self.per_group + 1)

    def inputs_of(self, tile: Tile) -> Tile:
        """The same positions, with the input channels that the tile's filters read."""
        groups, channels = self.groups_of(tile), self.weights.shape[1]
        return tile.with_channels(range(groups.start * channels, groups.stop * channels))


def forward(source: PaddedInput, filters: Filters, region: Tile) -> Backend:
    """Tiles hold whole groups, so `region` must too."""

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        x, geometry = source.patch(filters.inputs_of(tile), scratch)
        return conv_forward(x, filters.weights[tile.slices[1]], geometry, len(filters.groups_of(tile)))

    most, worker_bytes = _tile_shape(filters, region.shape, source.x)
    macs = prod(region.shape) * filters.weights[0].size
    if most == region.shape and filters.groups == 1 and not filters.whole_channels and macs > 2**24:
        # Few positions and many weights: share out the filters instead.
        most = (most[0], -(-most[1] // (2 if macs < 2**30 else 4)), *most[2:])
        return Backend("im2col", source.dtype, compute, most, worker_bytes)
    return Backend("im2col", source.dtype, compute, most, worker_bytes, filters.per_group)


def weights_gradient(source: PaddedInput, dout: Readable, filters: Filters) -> Array:
    """Only the shape and type of the `filters` matter."""
    dW = np.zeros(filters.weights.shape, source.dtype)

    def work(tile: Tile, scratch: Scratch) -> tuple[Tile, Array]:
        x, geometry = source.patch(filters.inputs_of(tile), scratch)
        gradient = dout[tile.slices].astype(source.dtype, copy=False)
        return tile, conv_weights_gradient(x, gradient, geometry, len(filters.groups_of(tile)))

    def collect(share: tuple[Tile, Array]) -> None:
        dW[share[0].slices[1]] += share[1]

    most, worker_bytes = _tile_shape(filters, dout.shape, source.x)
    workers.run(Tiling(Tile.whole(dout.shape), most, filters.per_group), work, collect, worker_bytes + 3 * dW.nbytes)
    return dW


def input_gradient(
    dout: Readable, filters: Filters, geometry: WindowGeometry, mode: str, dx: Array, region: Tile
) -> None:
    """Fill `dx` with what `region` of `dout` gives to it. `dx` holds the images and groups of that region only."""
    origin = filters.inputs_of(region)

    def work(tile: Tile, scratch: Scratch) -> Share:
        cells, local = packed(geometry, tile)
        gradient = dout[tile.slices].astype(filters.weights.dtype, copy=False)
        patch = conv_input_gradient(gradient, filters.weights[tile.slices[1]], local, len(filters.groups_of(tile)))
        return filters.inputs_of(tile).within(origin)[:2], cells, patch

    most, worker_bytes = _tile_shape(filters, region.shape, dout)
    dx.fill(0)
    tiles = Tiling(region, most, filters.per_group)
    workers.run(tiles, work, partial(add_back, dx, mode), 2 * worker_bytes)


def transposed(x: Readable, filters: Filters, geometry: WindowGeometry, region: Tile) -> Backend:
    """The input's gradient as a layer of its own: the adjoint of a convolution with these `filters` and `geometry`."""
    dtype, channels = filters.weights.dtype, filters.weights.shape[1]

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        out = scratch.array("out", tile.shape, dtype) if target is None else target
        first, stop = (end // channels * filters.per_group for end in (tile.channels.start, tile.channels.stop))
        sides = [axis.outputs_touching(cells) for axis, cells in zip(geometry, tile.sides, strict=True)]
        if all(sides):
            cropped = WindowGeometry(axis.cropped(cells) for axis, cells in zip(geometry, tile.sides, strict=True))
            input_gradient(x, filters, cropped, "zeros", out, Tile((tile.images, range(first, stop), *sides)))
        else:
            out.fill(0)
        return out

    # Windows that reach into two tiles are computed for both, so tiles are large.
    least = (1, len(region.channels), *(min(4 * axis.span, 2 ** (12 // len(geometry))) for axis in geometry))
    most = tile_shape(region.shape, _TRANSPOSED_TILE_BYTES // dtype.itemsize, least=least)
    return Backend("col2im", dtype, compute, most, MOST_WORKER_BYTES, channels)


def _tile_shape(filters: Filters, shape: Shape, x: Readable) -> tuple[Shape, int]:
    """The largest tile of outputs whose `col` stays in the cache, and the memory that a worker needs for it."""
    groups = shape[1] // filters.per_group
    row_bytes = (filters.weights[0].size + filters.per_group) * filters.weights.itemsize
    by_group = (shape[0], groups, *shape[2:])
    rows = max(1, tile_bytes(prod(by_group) * row_bytes) // row_bytes)
    # BLAS repacks the weights for each product, which is only cheap beside enough positions.
    rows = max(rows, min(filters.per_group // 2, MOST_WORKER_BYTES // 3 // row_bytes))
    together = filters.whole_channels or (memory_order(x) != planar(len(shape)) and groups <= 64)
    most = tile_shape(by_group, rows, least=(1, groups if together else 1))
    return (most[0], most[1] * filters.per_group, *most[2:]), 3 * prod(most) * row_bytes
