"""A whole `col` matrix and its adjoint, for arrays of any size."""

from functools import partial

from convcli.engine import im2col, workers
from convcli.engine.arrays import Array, Scratch, copy_into
from convcli.engine.source import Share, Source, add_back, packed
from convcli.engine.tiles import Tile, Tiling, block, interleaved
from convcli.geometry import Plan, Shape

_TILE_CELLS = 2**18


def unfold(source: Source, col: Array) -> None:
    view = _by_axis(col, source.plan, source.x.shape)

    def work(tile: Tile, scratch: Scratch) -> None:
        copy_into(_cut(view, tile), im2col.windows(*source.patch(tile, scratch)))

    workers.run(_tiles(source.plan, source.x.shape), work, worker_bytes=32 * _TILE_CELLS)


def fold(col: Array, plan: Plan, mode: str, x: Array) -> None:
    view = _by_axis(col, plan, x.shape)

    def work(tile: Tile, scratch: Scratch) -> Share:
        cells, local = packed(plan, tile)
        part = _cut(view, tile).astype(x.dtype).reshape(local.col_shape(*tile.shape[:2]))
        return tile.slices[:2], cells, im2col.col2im(part, local)

    x.fill(0)
    worker_bytes = 8 * x.itemsize * max(_TILE_CELLS, plan.taps)
    workers.run(_tiles(plan, x.shape), work, partial(add_back, x, mode), worker_bytes)


def _tiles(plan: Plan, input_shape: Shape) -> Tiling:
    shape = (*input_shape[:2], *plan.outputs)
    return Tiling(Tile.whole(shape), block(shape, _TILE_CELLS // plan.taps, interleaved(len(shape))))


def _by_axis(col: Array, plan: Plan, input_shape: Shape) -> Array:
    return col.reshape(input_shape[0], *plan.outputs, input_shape[1], *plan.size)


def _cut(view: Array, tile: Tile) -> Array:
    images, channels, *sides = tile.slices
    return view[images, *sides, channels]
