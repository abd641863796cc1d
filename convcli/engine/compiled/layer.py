"""A layer's three products, a tile at a time, on the kernel of product.py. Its sums come with channels last."""

from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from convcli.engine import workers
from convcli.engine.arrays import Array, Readable, Scratch, aligned, memory_order
from convcli.engine.compiled import transpose
from convcli.engine.compiled.product import Block, multiply, pack, panels_shape
from convcli.engine.convolution import Filters
from convcli.engine.path import Path
from convcli.engine.source import Source
from convcli.engine.tiles import Tile, Tiling, block, interleaved
from convcli.geometry import Plan, Shape

_TILE_BYTES = 2**23
_MOST_POSITIONS = 2**16  # This bounds the tables.
_SHARED_PACKING_BYTES = 2**19


def forward(source: Source, filters: Filters, region: Tile) -> Path:
    """out = col @ col_W."""
    col_W = as_matrices(filters)
    shape = Block.for_columns(1, filters.per_group, source.dtype)
    panels = filters.once(shape, lambda: packed(col_W, shape))

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        groups = filters.groups_of(tile)
        x, plan = patch(source, filters.inputs_of(tile), scratch)
        out = channels_last(target, tile.shape, source.dtype, scratch)
        first = tile.channels.start % filters.per_group // shape.width
        col, own = windows(x, plan, len(groups)), panels[groups.start : groups.stop, first:]
        multiply(col, own, grouped(out, len(groups)), len(plan) + 1, shape, scratch, adds=False)
        return delivered(out, target)

    most, worker_bytes = tile_shape(source.plan, filters, region.shape)
    unit, half = filters.per_group, filters.per_group // 2
    is_mostly_weights = filters.groups == 1 and 4 * prod(region.shape) <= region.shape[1] ** 2
    can_halve = unit % (2 * shape.width) == 0 and not filters.whole_channels and 3 * worker_bytes < _TILE_BYTES
    if is_mostly_weights and can_halve:
        # Two cores then read half of the weights each, and not all of them twice.
        most, unit, worker_bytes = (region.shape[0], half, *region.shape[2:]), half, 3 * worker_bytes
    return Path("compiled im2col", source.dtype, compute, most, worker_bytes, unit)


def transposed(x: Readable, filters: Filters, plan: Plan, region: Tile) -> Path:
    """dx = col2im(dout @ col_W.T). Each row of the product is added straight to its window."""
    dtype, channels, rank = filters.weights.dtype, filters.weights.shape[1], len(plan)
    # Side by side, a window's pixels are one run, which fills vectors where channels are few.
    run = channels * (plan[-1].kernel if filters.groups == 1 and plan[-1].dilation == 1 else 1)
    runs = channels * plan.taps // run
    shape = Block.for_columns(runs, run, dtype)
    rows = np.zeros((filters.groups, filters.per_group, runs, -(-run // shape.lanes) * shape.lanes), dtype)
    by_filter = np.moveaxis(as_matrices(filters), -1, 1)
    transpose.copy(rows[..., :run].reshape(by_filter.shape, copy=False), by_filter)
    panels = packed(rows.reshape(*rows.shape[:2], -1), shape)

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        groups = range(tile.channels.start // channels, tile.channels.stop // channels)
        sides = [axis.outputs_touching(cells) for axis, cells in zip(plan, tile.sides, strict=True)]
        reached = [axis.cells(side) if side else own for axis, side, own in zip(plan, sides, tile.sides, strict=True)]
        room = tile.joined(Tile((*tile[:2], *reached)))
        dx = scratch.array("out", room.shape, dtype, interleaved(len(tile)))
        dx.fill(0)
        if all(sides):
            read = Tile((tile.images, range(groups.start * filters.per_group, groups.stop * filters.per_group), *sides))
            dout = grouped(readable(x[read.slices], dtype, scratch), len(groups))
            local = Plan(axis._replace(outputs=len(side)) for axis, side in zip(plan, sides, strict=True))
            dcol = windows(dx[Tile((*tile[:2], *reached)).within(room)], local, len(groups))
            dcol = dcol.reshape(*dcol.shape[: -2 if run > channels else -1], run, copy=False)
            multiply(dout, panels[groups.start : groups.stop], dcol, rank + 1, shape, scratch, adds=True)
            scratch.known_finite = False  # It saw parts of sums only.
        return delivered(dx[tile.within(room)], target)

    # Windows that reach into two tiles are computed for both, so tiles are large.
    least = (1, len(region.channels), *(4 * axis.span for axis in plan))
    per_cell = max(1, filters.per_group // (channels * prod(axis.stride for axis in plan)))
    cells = min(_TILE_BYTES // dtype.itemsize // per_cell, _MOST_POSITIONS * least[1], prod(region.shape) // 2 + 1)
    most = block(region.shape, cells, least=least)
    room = prod(most[:2]) * prod(size + 2 * axis.span for size, axis in zip(most[2:], plan, strict=True))
    return Path("compiled col2im", dtype, compute, most, 2 * room * (1 + per_cell) * dtype.itemsize, channels)


def weights_gradient(source: Source, dout: Readable, filters: Filters) -> Array:
    """dW = col.T @ dout."""
    dtype, rank = source.dtype, len(source.plan)
    dW = np.zeros(filters.weights.shape, dtype)
    most, worker_bytes = tile_shape(source.plan, filters, dout.shape)
    shape, unit = Block.for_columns(1, filters.per_group, dtype), filters.per_group
    if filters.groups == 1 and dW.nbytes > 2**20:  # Then each tile's share of dW is small.
        most, unit = (min(len(dout.shape) * most[0], dout.shape[0]), 2 * shape.width, *most[2:]), 1
        worker_bytes *= len(dout.shape)

    def work(tile: Tile, scratch: Scratch) -> tuple[Tile, Array]:
        groups = len(filters.groups_of(tile))
        x, plan = patch(source, filters.inputs_of(tile), scratch)
        col_T = np.moveaxis(windows(x, plan, groups), range(1, rank + 2), range(-rank - 1, 0))
        gradient = grouped(dout[tile.slices], groups)
        columns = gradient.shape[-1]
        own = Block.for_columns(1, columns, dtype)
        panels = scratch.array("panels", panels_shape(groups, prod(gradient.shape[1:-1]), columns, own), dtype)
        pack(gradient, panels)
        sums = scratch.array("out", (*col_T.shape[: rank + 2], columns), dtype)
        multiply(col_T, panels, sums, rank + 1, own, scratch, adds=False)
        share = np.empty((len(tile.channels), *dW.shape[1:]), dtype)
        transpose.copy(as_matrices(Filters(share, groups)), sums)
        return tile, share

    def collect(share: tuple[Tile, Array]) -> None:
        dW[share[0].slices[1]] += share[1]

    share_bytes = most[1] * dW[0].nbytes
    workers.run(Tiling(Tile.whole(dout.shape), most, unit), work, collect, worker_bytes + 4 * share_bytes)
    return dW


def as_matrices(filters: Filters) -> Array:
    """Each group's `col_W`, as (groups, window cells..., channels, filters)."""
    weights = filters.weights.reshape(filters.groups, filters.per_group, *filters.weights.shape[1:])
    return weights.transpose(0, *range(3, weights.ndim), 2, 1)


def grouped(maps: Array, groups: int) -> Array:
    """(N, C, ...) as (groups, N, ..., channels)."""
    split = maps.reshape(len(maps), groups, -1, *maps.shape[2:])
    return split.transpose(1, 0, *range(3, split.ndim), 2)


def windows(x: Array, plan: Plan, groups: int) -> Array:
    """Each group's `col`, as (groups, N, positions..., window cells..., channels)."""
    x = grouped(x, groups)
    if any(len(axis.cells(range(axis.outputs))) > size for axis, size in zip(plan, x.shape[2:-1], strict=True)):
        raise IndexError(f"the windows of {plan} reach out of a patch of shape {x.shape}")
    along = list(zip(plan, x.strides[2:-1], strict=True))
    strides = [axis.stride * step for axis, step in along] + [axis.dilation * step for axis, step in along]
    shape = (*x.shape[:2], *plan.outputs, *plan.size, x.shape[-1])
    return as_strided(x, shape, (*x.strides[:2], *strides, x.strides[-1]))


def packed(matrices: Array, shape: Block) -> Array:
    groups, *depth, columns = matrices.shape
    panels = aligned(panels_shape(groups, prod(depth), columns, shape), matrices.dtype)
    count = panels.shape[1]
    at_once = max(-(-count // 4), _SHARED_PACKING_BYTES // panels[:, 0].nbytes)

    def work(first: int, scratch: Scratch) -> None:
        pack(matrices[..., first * shape.width : (first + at_once) * shape.width], panels[:, first : first + at_once])

    workers.prepare(range(0, count, at_once), work)
    return panels


def patch(source: Source, tile: Tile, scratch: Scratch, order: Shape | None = None) -> tuple[Array, Plan]:
    x, plan = source._replace(copy=transpose.copy).patch(tile, scratch, order or memory_order(source.x))
    return readable(x, source.dtype, scratch, order is not None), plan


def readable(maps: Array, dtype: np.dtype, scratch: Scratch, needs_channels_last: bool = False) -> Array:
    """The kernel reads any layout, but planes that lie a round number of bytes apart would crowd the cache."""
    is_crowded = maps.shape[1] > 8 and maps.strides[1] % 1024 == 0
    is_misplaced = maps.strides[1] != maps.itemsize and (is_crowded or needs_channels_last)
    if maps.dtype == dtype and maps.flags.aligned and not is_misplaced:
        return maps
    made = scratch.array("readable", maps.shape, dtype, interleaved(maps.ndim))
    transpose.copy(made, maps)
    return made


def channels_last(target: Array | None, shape: Shape, dtype: np.dtype, scratch: Scratch) -> Array:
    """Where a kernel can write a tile."""
    if target is not None and target.flags.aligned and (target.strides[1] == target.itemsize or shape[1] == 1):
        return target
    return scratch.array("out", shape, dtype, interleaved(len(shape)))


def delivered(out: Array, target: Array | None) -> Array:
    if target is None or out is target:
        return out
    transpose.copy(target, out)
    return target


def tile_shape(plan: Plan, filters: Filters, shape: Shape) -> tuple[Shape, int]:
    """The largest tile of outputs, with all its channels, and the memory that a worker needs for it."""
    channels, item = shape[1] // filters.per_group * filters.weights.shape[1], filters.weights.itemsize
    read = channels * prod(min(axis.stride, 2 * axis.kernel) for axis in plan)
    everywhere = prod(shape) // shape[1]
    positions = min(_TILE_BYTES // (item * (read + shape[1])), _MOST_POSITIONS, -(-everywhere // 2))
    images, _, *sides = block((shape[0], 1, *shape[2:]), max(1, positions))
    lengths = (sum(map(len, axis.packed(range(side))[0])) for axis, side in zip(plan, sides, strict=True))
    cells = images * (channels * prod(lengths) + shape[1] * prod(sides))
    return (images, shape[1], *sides), 2 * item * cells
