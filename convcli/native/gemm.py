"""A layer's three products, a tile at a time, on the kernel of product.py. Its sums come with channels last."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from convcli.engine import workers
from convcli.engine.arrays import Array, Readable, Scratch, aligned, memory_order
from convcli.engine.backend import Backend
from convcli.engine.convolution import Filters
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile, Tiling, interleaved, tile_shape
from convcli.geometry import Shape, WindowGeometry
from convcli.native import transpose
from convcli.native.llvm import Code, Memory, Rows, Value, kernel, lanes_of, registers
from convcli.native.overflow import note, watching
from convcli.native.tables import Table, grid, inside, offsets, run_of, steps

_TILE_BYTES = 2**23
_MOST_POSITIONS = 2**16  # This bounds the tables.
_SHARED_PACKING_BYTES = 2**19


def forward(source: PaddedInput, filters: Filters, region: Tile) -> Backend:
    """out = col @ col_W."""
    col_W = as_matrices(filters)
    shape = Block.for_columns(1, filters.per_group, source.dtype)
    panels = filters.once(shape, lambda: packed(col_W, shape))

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        groups = filters.groups_of(tile)
        x, geometry = patch(source, filters.inputs_of(tile), scratch)
        out = channels_last(target, tile.shape, source.dtype, scratch)
        first = tile.channels.start % filters.per_group // shape.width
        col, own = windows(x, geometry, len(groups)), panels[groups.start : groups.stop, first:]
        multiply(col, own, grouped(out, len(groups)), len(geometry) + 1, shape, scratch, adds=False)
        return delivered(out, target)

    most, worker_bytes = gemm_tile(source.geometry, filters, region.shape)
    unit, half = filters.per_group, filters.per_group // 2
    is_mostly_weights = filters.groups == 1 and 4 * prod(region.shape) <= region.shape[1] ** 2
    can_halve = unit % (2 * shape.width) == 0 and not filters.whole_channels and 3 * worker_bytes < _TILE_BYTES
    if is_mostly_weights and can_halve:
        # Two cores then read half of the weights each, and not all of them twice.
        most, unit, worker_bytes = (region.shape[0], half, *region.shape[2:]), half, 3 * worker_bytes
    return Backend("compiled im2col", source.dtype, compute, most, worker_bytes, unit)


def transposed(x: Readable, filters: Filters, geometry: WindowGeometry, region: Tile) -> Backend:
    """dx = col2im(dout @ col_W.T). Each row of the product is added straight to its window."""
    dtype, channels, rank = filters.weights.dtype, filters.weights.shape[1], len(geometry)
    # Side by side, a window's pixels are one run, which fills vectors where channels are few.
    run = channels * (geometry[-1].kernel if filters.groups == 1 and geometry[-1].dilation == 1 else 1)
    runs = channels * geometry.taps // run
    shape = Block.for_columns(runs, run, dtype)
    rows = np.zeros((filters.groups, filters.per_group, runs, -(-run // shape.lanes) * shape.lanes), dtype)
    by_filter = np.moveaxis(as_matrices(filters), -1, 1)
    transpose.copy(rows[..., :run].reshape(by_filter.shape, copy=False), by_filter)
    panels = packed(rows.reshape(*rows.shape[:2], -1), shape)

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        groups = range(tile.channels.start // channels, tile.channels.stop // channels)
        sides = [axis.outputs_touching(cells) for axis, cells in zip(geometry, tile.sides, strict=True)]
        reached = [
            axis.cells(side) if side else own for axis, side, own in zip(geometry, sides, tile.sides, strict=True)
        ]
        room = tile.joined(Tile((*tile[:2], *reached)))
        dx = scratch.array("out", room.shape, dtype, interleaved(len(tile)))
        dx.fill(0)
        if all(sides):
            read = Tile((tile.images, range(groups.start * filters.per_group, groups.stop * filters.per_group), *sides))
            dout = grouped(readable(x[read.slices], dtype, scratch), len(groups))
            local = WindowGeometry(axis._replace(outputs=len(side)) for axis, side in zip(geometry, sides, strict=True))
            dcol = windows(dx[Tile((*tile[:2], *reached)).within(room)], local, len(groups))
            dcol = dcol.reshape(*dcol.shape[: -2 if run > channels else -1], run, copy=False)
            multiply(dout, panels[groups.start : groups.stop], dcol, rank + 1, shape, scratch, adds=True)
            scratch.known_finite = False  # It saw parts of sums only.
        return delivered(dx[tile.within(room)], target)

    # Windows that reach into two tiles are computed for both, so tiles are large.
    least = (1, len(region.channels), *(4 * axis.span for axis in geometry))
    per_cell = max(1, filters.per_group // (channels * prod(axis.stride for axis in geometry)))
    cells = min(_TILE_BYTES // dtype.itemsize // per_cell, _MOST_POSITIONS * least[1], prod(region.shape) // 2 + 1)
    most = tile_shape(region.shape, cells, least=least)
    room = prod(most[:2]) * prod(size + 2 * axis.span for size, axis in zip(most[2:], geometry, strict=True))
    return Backend("compiled col2im", dtype, compute, most, 2 * room * (1 + per_cell) * dtype.itemsize, channels)


def weights_gradient(source: PaddedInput, dout: Readable, filters: Filters) -> Array:
    """dW = col.T @ dout."""
    dtype, rank = source.dtype, len(source.geometry)
    dW = np.zeros(filters.weights.shape, dtype)
    most, worker_bytes = gemm_tile(source.geometry, filters, dout.shape)
    shape, unit = Block.for_columns(1, filters.per_group, dtype), filters.per_group
    if filters.groups == 1 and dW.nbytes > 2**20:  # Then each tile's share of dW is small.
        most, unit = (min(len(dout.shape) * most[0], dout.shape[0]), 2 * shape.width, *most[2:]), 1
        worker_bytes *= len(dout.shape)

    def work(tile: Tile, scratch: Scratch) -> tuple[Tile, Array]:
        groups = len(filters.groups_of(tile))
        x, geometry = patch(source, filters.inputs_of(tile), scratch)
        col_T = np.moveaxis(windows(x, geometry, groups), range(1, rank + 2), range(-rank - 1, 0))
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


def windows(x: Array, geometry: WindowGeometry, groups: int) -> Array:
    """Each group's `col`, as (groups, N, positions..., window cells..., channels)."""
    x = grouped(x, groups)
    if any(len(axis.cells(range(axis.outputs))) > size for axis, size in zip(geometry, x.shape[2:-1], strict=True)):
        raise IndexError(f"the windows of {geometry} reach out of a patch of shape {x.shape}")
    along = list(zip(geometry, x.strides[2:-1], strict=True))
    strides = [axis.stride * step for axis, step in along] + [axis.dilation * step for axis, step in along]
    shape = (*x.shape[:2], *geometry.outputs, *geometry.size, x.shape[-1])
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


def patch(
    source: PaddedInput, tile: Tile, scratch: Scratch, order: Shape | None = None
) -> tuple[Array, WindowGeometry]:
    x, geometry = source._replace(copy=transpose.copy).patch(tile, scratch, order or memory_order(source.x))
    return readable(x, source.dtype, scratch, order is not None), geometry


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


def gemm_tile(geometry: WindowGeometry, filters: Filters, shape: Shape) -> tuple[Shape, int]:
    """The largest tile of outputs, with all its channels, and the memory that a worker needs for it."""
    channels, item = shape[1] // filters.per_group * filters.weights.shape[1], filters.weights.itemsize
    read = channels * prod(min(axis.stride, 2 * axis.kernel) for axis in geometry)
    everywhere = prod(shape) // shape[1]
    positions = min(_TILE_BYTES // (item * (read + shape[1])), _MOST_POSITIONS, -(-everywhere // 2))
    images, _, *sides = tile_shape((shape[0], 1, *shape[2:]), max(1, positions))
    lengths = (sum(map(len, axis.packed(range(side))[0])) for axis, side in zip(geometry, sides, strict=True))
    cells = images * (channels * prod(lengths) + shape[1] * prod(sides))
    return (images, shape[1], *sides), 2 * item * cells


# The matrix product of im2col.py, for matrices that are never copied together.
#
# Cell (row, k) of `col` is at `rows[row] + depth[k]` in the input. Two such tables describe any rank, stride, dilation
# and layout, and exchanging them gives `col.T`. Only the other factor is packed, into panels a few vectors wide.


_DEPTH_AT_ONCE = 192  # Sums are made in blocks, which keeps their error small and a panel in the cache.
_ROW_BLOCKS_AT_ONCE = 24


class Block(NamedTuple):
    """The sums that are held in registers."""

    rows: int
    vectors: int
    lanes: int

    @classmethod
    def for_columns(cls, runs: int, run: int, dtype: np.dtype) -> Block:
        lanes = lanes_of(dtype)
        needed = runs * -(-run // lanes)
        widths = (4, 3, 5, 2) if registers() == 32 else (2, 3)
        vectors = 1 if needed == 1 else min(widths, key=lambda width: (-needed % width) * 8 // needed)
        return cls(min(10, (registers() - 1) // vectors - 1), vectors, lanes)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def panels_shape(groups: int, depth: int, columns: int, block: Block) -> Shape:
    return groups, -(-columns // block.width), depth, block.width


def pack(matrix: Array, panels: Array) -> None:
    """`matrix` is (groups, depth..., columns). Columns past its last are 0."""
    groups, *depth, columns = matrix.shape
    count, width = panels.shape[1], panels.shape[3]
    shaped = panels.reshape(groups, count, *depth, width)
    whole, rest = divmod(columns, width)
    if whole:
        split = matrix[..., : whole * width].reshape(groups, *depth, whole, width)
        transpose.copy(shaped[:, :whole], split.transpose(0, -2, *range(1, len(depth) + 1), -1))
    if rest:
        shaped[:, whole] = 0
        transpose.copy(shaped[:, whole, ..., :rest], matrix[..., -rest:])


def multiply(a: Array, panels: Array, out: Array, row_axes: int, block: Block, scratch: Scratch, adds: bool) -> None:
    """`out = a @ panels`, or `+=`, in which case cells of `out` may coincide.

    `a` is (groups, rows..., depth...), and `out` is (groups, rows..., columns...) with its last axis unbroken. In the
    panels, each such unbroken run starts a new vector.
    """
    split, a_steps, out_steps = 1 + row_axes, steps(a), steps(out)
    groups = grid(a.shape[:1], a_steps[:1], steps(panels)[:1], out_steps[:1])
    rows = grid(a.shape[1:split], a_steps[1:split], out_steps[1:split])
    depth = grid(a.shape[split:], a_steps[split:])
    vectors, along_row = _vectors(out.shape[split:], out_steps[split:], block)
    with watching(scratch, out.dtype) as watch:
        _multiply(
            out.dtype,
            inside(a, groups.reaches[0], rows.reaches[0], depth.reach),
            inside(panels, groups.reaches[1], run_of(vectors.count * block.lanes * depth.count)),
            inside(out, groups.reaches[2], rows.reaches[1], along_row),
            watch,
            groups,
            rows,
            depth,
            vectors,
            int(adds),
            block=block,
            is_planar=abs(a_steps[-1]) > 1,
        )


@lru_cache(64)
def _vectors(shape: Shape, steps: Shape, block: Block) -> tuple[Table, tuple[int, int]]:
    """Where each vector of a row goes and how many of its lanes count, and the reach of them all."""
    starts = np.arange(0, shape[-1], block.lanes)
    places = np.add.outer(offsets(shape[:-1], steps[:-1]), starts).ravel()
    counts = np.tile(np.minimum(block.lanes, shape[-1] - starts), prod(shape[:-1]))
    unused = (0, -len(places) % block.vectors)
    return Table(np.pad(places, unused), np.pad(counts, unused)), (int(places.min()), int((places + counts).max()) - 1)


def block_sums(
    code: Code, block: Block, rows: list[Memory], offset: Callable[[Value], Value], panel: Memory, depth: list[Value]
) -> list[list[Value]]:
    """The innermost loop, from `depth[0]` to `depth[1]`. It gives a list of vectors for each row."""
    sums = {(row, vector): code.constant(0) for row in range(block.rows) for vector in range(block.vectors)}
    for k in code.loop(depth[0], depth[1], carrying=sums):
        at, line = offset(k), panel + k * block.width
        factors = [line.vector(vector * block.lanes) for vector in range(block.vectors)]
        for row, cells in enumerate(rows):
            cell = cells.splat(at)
            for vector, factor in enumerate(factors):
                sums[row, vector] = sums[row, vector].plus_product(cell, factor)
    return [[sums[row, vector] for vector in range(block.vectors)] for row in range(block.rows)]


@kernel
def _multiply(
    code: Code,
    a: Memory,
    panels: Memory,
    out: Memory,
    watch: Memory,
    groups: Rows,
    rows: Rows,
    depth: Rows,
    vectors: Rows,
    adds: Value,
    *,
    block: Block,
    is_planar: bool,
) -> None:
    def add_block(a: Memory, panel: Memory, out: Memory, top: Value, first_vector: Value, start: Value) -> None:
        numbers = [(top + row).min(rows.count - 1) for row in range(block.rows)]
        coming = a + rows[(top + (8 if is_planar else 2) * block.rows).min(rows.count - 1)]

        def offset(k: Value) -> Value:
            """Later rows arrive from memory while these are worked on."""
            at = depth[k]
            coming.prefetch(at if is_planar else k * block.rows)
            return at

        stop = (start + _DEPTH_AT_ONCE).min(depth.count)
        sums = block_sums(code, block, [a + rows[row] for row in numbers], offset, panel, [start, stop])
        targets = [out + rows.row(number)[1] for number in numbers]
        for is_first in code.either(start + adds < 1):
            for vector, column in enumerate(zip(*sums, strict=True)):
                rows_left = None if is_first else rows.count - top
                _store(code, column, targets, vectors.row(first_vector + vector), rows_left, watch)

    at_once = _ROW_BLOCKS_AT_ONCE * block.rows
    for a_at, panels_at, out_at in groups:
        for first_row in code.loop(0, rows.count, at_once):
            for first_vector in code.loop(0, vectors.count, block.vectors):
                panel = panels + (panels_at + first_vector * block.lanes * depth.count)
                for start in code.loop(0, depth.count, _DEPTH_AT_ONCE):
                    for top in code.loop(first_row, (first_row + at_once).min(rows.count), block.rows):
                        add_block(a + a_at, panel, out + out_at, top, first_vector, start)


def _store(
    code: Code, sums: Sequence[Value], rows: list[Memory], vector: list[Value], rows_left: Value | None, watch: Memory
) -> None:
    """With `rows_left`, sums are added. Rows past those repeat the last, which must not get its sum twice."""
    place, count = vector
    for (mask,) in code.masks(count):
        totals = list(sums)
        for number, row in enumerate(rows):
            if rows_left:
                totals[number] = row.vector(place, mask) + (code.index(number) < rows_left).choose(sums[number], 0)
            row.store(place, totals[number], mask)
        note(code, watch, totals)
