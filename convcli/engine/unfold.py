"""im2col and col2im. A tile's `col` is indexed (N, C, FH, FW, OH, OW), however it lies in memory."""

from collections.abc import Callable
from functools import partial

import numpy as np

from convcli.engine import workers
from convcli.engine.arrays import Array, Scratch, copy_into, memory_order, ordered
from convcli.engine.source import Source, add_back, parts
from convcli.engine.tiles import INTERLEAVED, PLANAR, Tile, Tiling, block
from convcli.geometry import Plan, Shape

Patches = list[tuple[Tile, Array]]

# Memory orders of `col` in which both the copy and the matrix product read long runs.
COL_ORDERS: dict[Shape, Shape] = {PLANAR: (1, 2, 3, 0, 4, 5), INTERLEAVED: (0, 4, 5, 2, 3, 1)}
_TILE_CELLS = 2**18


def empty_col(plan: Plan, tile: Tile, dtype: np.dtype, scratch: Scratch, order: Shape) -> Array:
    return scratch.array("col", (*tile.shape[:2], *plan.size, *tile.shape[2:]), dtype, COL_ORDERS[order])


def unfold(source: Source, tile: Tile, col: Array, scratch: Scratch, order: Shape) -> Array:
    for part in parts(source.plan, tile):
        patch = source.read(part.cells, scratch, order)
        copy_into(col[:, :, part.rows.taps, part.columns.taps], part.windows(patch, tile))
    return col


def fold(plan: Plan, tile: Tile, col: Array, scratch: Scratch, order: Shape) -> Patches:
    """The adjoint of `unfold`: new patches in which overlapping windows are added up.

    Folding the rows first leaves FH times less data for the columns, whose runs are short.
    """
    patches = []
    for part in parts(plan, tile):
        taps = col[:, :, part.rows.taps, part.columns.taps]
        images, channels, high, wide, rows, columns = taps.shape
        half_shape = (images, channels, 1, wide, len(part.cells.rows), columns)
        half = scratch.array("half", half_shape, col.dtype, COL_ORDERS[order])[:, :, 0]
        half.fill(0)
        for tap in range(high):
            half[:, :, :, tap * part.rows.dilation :: part.rows.stride][:, :, :, :rows] += taps[:, :, tap]
        patch = ordered(part.cells.shape, col.dtype, order)
        patch.fill(0)
        for tap in range(wide):
            patch[..., tap * part.columns.dilation :: part.columns.stride][..., :columns] += half[:, :, tap]
        patches.append((part.cells, patch))
    return patches


def add_patches(dx: Array, mode: str, patches: Patches) -> None:
    for cells, patch in patches:
        add_back(dx, cells, patch, mode)


def fold_tiles(plan: Plan, mode: str, dx: Array, col_of: Callable[[Tile, Scratch, Shape], Array]) -> None:
    """Fill `dx` with the col2im of a `col` that `col_of` makes a tile at a time."""
    order = memory_order(dx)

    def work(tile: Tile, scratch: Scratch) -> Patches:
        return fold(plan, tile, col_of(tile, scratch, order), scratch, order)

    dx.fill(0)
    worker_bytes = 8 * dx.itemsize * max(_TILE_CELLS, plan.taps)
    workers.run(_tiles(plan, dx.shape, order), work, partial(add_patches, dx, mode), worker_bytes)


def im2col(source: Source, col: Array) -> None:
    """Fill `col`: a row per output position (N, OH, OW) and a column per (C, FH, FW)."""
    view, order = _by_axis(col, source.plan, source.x.shape), memory_order(source.x)

    def work(tile: Tile, scratch: Scratch) -> None:
        unfold(source, tile, _cut(view, tile), scratch, order)

    workers.run(_tiles(source.plan, source.x.shape, INTERLEAVED), work, worker_bytes=32 * _TILE_CELLS)


def col2im(col: Array, plan: Plan, mode: str, x: Array) -> None:
    view = _by_axis(col, plan, x.shape)

    def col_of(tile: Tile, scratch: Scratch, order: Shape) -> Array:
        part = empty_col(plan, tile, x.dtype, scratch, order)
        copy_into(part, _cut(view, tile))
        return part

    fold_tiles(plan, mode, x, col_of)


def _tiles(plan: Plan, input_shape: Shape, order: Shape) -> Tiling:
    shape = (*input_shape[:2], *plan.outputs)
    return Tiling(Tile.whole(shape), block(shape, _TILE_CELLS // plan.taps, order))


def _by_axis(col: Array, plan: Plan, input_shape: Shape) -> Array:
    return col.reshape(input_shape[0], *plan.outputs, input_shape[1], *plan.size).transpose(0, 3, 4, 5, 1, 2)


def _cut(col: Array, tile: Tile) -> Array:
    images, channels, rows, columns = tile.slices
    return col[images, channels, :, :, rows, columns]
