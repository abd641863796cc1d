"""Indirect GEMM: the three matrix products of im2col.py, without ever building `col`.

Cell (row, k) of `col` lies at `rows[row] + depth[k]` in the input, where `rows` and `depth` are tables of offsets. Two
such tables describe any rank, stride, dilation and layout, and exchanging them gives `col.T`. Only the other matrix is
copied: it is packed into *panels*, each a few vectors wide. The kernel writes its sums with channels last.
"""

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
from convcli.geometry import Shape, WindowGeometry, ceil_div
from convcli.native import transpose
from convcli.native.llvm import Code, Memory, TableRows, Value, kernel, lanes_of, registers
from convcli.native.overflow import record_finiteness, watching_finiteness
from convcli.native.tables import OffsetTable, cell_strides, check_bounds, grid_table, offsets, reach_of

_TILE_BYTES = 2**23
_MAX_POSITIONS = 2**16  # This bounds the tables.
_SHARED_PACKING_BYTES = 2**19  # A thread packs at least this much.
_DEPTH_AT_ONCE = 192  # Sums are made in blocks, which keeps their error small and a panel in the cache.
_ROW_BLOCKS_AT_ONCE = 24


class RegisterBlock(NamedTuple):
    """The block of sums that the kernel holds in registers: some rows, each of some vectors."""

    rows: int
    vectors: int
    lanes: int

    @classmethod
    def for_columns(cls, runs: int, run_length: int, dtype: np.dtype) -> RegisterBlock:
        """Choose a block that wastes few vectors on an output whose rows consist of some contiguous runs."""
        lanes = lanes_of(dtype)
        vectors_per_row = runs * ceil_div(run_length, lanes)

        def wasted_eighths(vectors: int) -> int:
            return (-vectors_per_row % vectors) * 8 // vectors_per_row

        choices = (4, 3, 5, 2) if registers() == 32 else (2, 3)
        vectors = 1 if vectors_per_row == 1 else min(choices, key=wasted_eighths)
        return cls(min(10, (registers() - 1) // vectors - 1), vectors, lanes)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def forward(source: PaddedInput, filters: Filters, region: Tile) -> Backend:
    """Return a backend for `out = col @ col_W`."""
    col_W = as_matrices(filters)
    block = RegisterBlock.for_columns(1, filters.per_group, source.dtype)
    panels = filters.once(block, lambda: _packed_panels(col_W, block))

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        groups = filters.groups_of(tile)
        x, geometry = read_patch(source, filters.inputs_of(tile), scratch)
        out = output_buffer(target, tile.shape, source.dtype, scratch)
        first_panel = tile.channels.start % filters.per_group // block.width
        col = _col_view(x, geometry, len(groups))
        tile_panels = panels[groups.start : groups.stop, first_panel:]
        _multiply(col, tile_panels, _by_group(out, len(groups)), len(geometry) + 1, block, scratch, adds=False)
        return copy_to_target(out, target)

    max_tile, worker_bytes = plan_tile(source.geometry, filters, region.shape)
    channel_unit = filters.per_group
    is_mostly_weights = filters.groups == 1 and 4 * prod(region.shape) <= region.shape[1] ** 2
    can_halve = channel_unit % (2 * block.width) == 0 and not filters.whole_channels and 3 * worker_bytes < _TILE_BYTES
    if is_mostly_weights and can_halve:
        # Split the filters, so that each of two cores reads half of the weights and not all of them.
        channel_unit //= 2
        max_tile = (region.shape[0], channel_unit, *region.shape[2:])
        worker_bytes *= 3
    return Backend("compiled im2col", source.dtype, compute, max_tile, worker_bytes, channel_unit)


def transposed(x: Readable, filters: Filters, geometry: WindowGeometry, region: Tile) -> Backend:
    """Return a backend for `dx = col2im(dout @ col_W.T)`, with `x` as `dout`.

    Each row of the product is added straight to its window of `dx`.
    """
    dtype = filters.weights.dtype
    channels = filters.weights.shape[1]
    rank = len(geometry)
    # Where a window's pixels lie side by side they form one run, which fills the vectors even if channels are few.
    has_adjacent_pixels = filters.groups == 1 and geometry[-1].dilation == 1
    run_length = channels * geometry[-1].kernel if has_adjacent_pixels else channels
    runs = channels * geometry.taps // run_length
    block = RegisterBlock.for_columns(runs, run_length, dtype)
    padded_length = ceil_div(run_length, block.lanes) * block.lanes
    col_W_T = np.zeros((filters.groups, filters.per_group, runs, padded_length), dtype)
    by_filter = np.moveaxis(as_matrices(filters), -1, 1)
    transpose.copy(col_W_T[..., :run_length].reshape(by_filter.shape, copy=False), by_filter)
    panels = _packed_panels(col_W_T.reshape(*col_W_T.shape[:2], -1), block)

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        groups = range(tile.channels.start // channels, tile.channels.stop // channels)
        sides = [axis.outputs_touching(cells) for axis, cells in zip(geometry, tile.sides, strict=True)]
        reached_sides = [
            axis.cells(side) if side else cells for axis, side, cells in zip(geometry, sides, tile.sides, strict=True)
        ]
        # Whole windows are added, so the buffer also covers the cells that they reach outside the tile.
        reached = Tile((*tile[:2], *reached_sides))
        buffered = tile.joined(reached)
        dx = scratch.array("out", buffered.shape, dtype, interleaved(len(tile)))
        dx.fill(0)
        if all(sides):
            tile_filters = range(groups.start * filters.per_group, groups.stop * filters.per_group)
            dout_tile = Tile((tile.images, tile_filters, *sides))
            dout = _by_group(_as_kernel_input(x[dout_tile.slices], dtype, scratch), len(groups))
            local_geometry = WindowGeometry(
                axis._replace(outputs=len(side)) for axis, side in zip(geometry, sides, strict=True)
            )
            dcol = _col_view(dx[reached.within(buffered)], local_geometry, len(groups))
            run_axes = 2 if run_length > channels else 1
            dcol = dcol.reshape(*dcol.shape[:-run_axes], run_length, copy=False)
            _multiply(dout, panels[groups.start : groups.stop], dcol, rank + 1, block, scratch, adds=True)
            scratch.known_finite = False  # The kernel saw only partial sums.
        return copy_to_target(dx[tile.within(buffered)], target)

    # Windows that reach into two tiles are computed for both, so tiles are large.
    min_tile = (1, len(region.channels), *(4 * axis.span for axis in geometry))
    dout_per_cell = max(1, filters.per_group // (channels * prod(axis.stride for axis in geometry)))
    cells = min(
        _TILE_BYTES // dtype.itemsize // dout_per_cell, _MAX_POSITIONS * min_tile[1], prod(region.shape) // 2 + 1
    )
    max_tile = tile_shape(region.shape, cells, least=min_tile)
    buffer_sides = (size + 2 * axis.span for size, axis in zip(max_tile[2:], geometry, strict=True))
    worker_bytes = 2 * prod(max_tile[:2]) * prod(buffer_sides) * (1 + dout_per_cell) * dtype.itemsize
    return Backend("compiled col2im", dtype, compute, max_tile, worker_bytes, channels)


def weights_gradient(source: PaddedInput, dout: Readable, filters: Filters) -> Array:
    """Return `dW = col.T @ dout`, summed over the tiles of `dout`."""
    dtype = source.dtype
    rank = len(source.geometry)
    dW = np.zeros(filters.weights.shape, dtype)
    max_tile, worker_bytes = plan_tile(source.geometry, filters, dout.shape)
    channel_unit = filters.per_group
    if filters.groups == 1 and dW.nbytes > 2**20:
        # Give each tile more images and fewer filters, so that its part of dW is small.
        width = RegisterBlock.for_columns(1, filters.per_group, dtype).width
        max_tile = (min(len(dout.shape) * max_tile[0], dout.shape[0]), 2 * width, *max_tile[2:])
        channel_unit = 1
        worker_bytes *= len(dout.shape)

    def work(tile: Tile, scratch: Scratch) -> tuple[Tile, Array]:
        groups = len(filters.groups_of(tile))
        x, geometry = read_patch(source, filters.inputs_of(tile), scratch)
        col_T = np.moveaxis(_col_view(x, geometry, groups), range(1, rank + 2), range(-rank - 1, 0))
        gradient = _by_group(dout[tile.slices], groups)
        columns = gradient.shape[-1]
        block = RegisterBlock.for_columns(1, columns, dtype)
        panels = scratch.array("panels", panels_shape(groups, prod(gradient.shape[1:-1]), columns, block), dtype)
        pack_panels(gradient, panels)
        sums = scratch.array("out", (*col_T.shape[: rank + 2], columns), dtype)
        _multiply(col_T, panels, sums, rank + 1, block, scratch, adds=False)
        partial_dW = np.empty((len(tile.channels), *dW.shape[1:]), dtype)
        transpose.copy(as_matrices(Filters(partial_dW, groups)), sums)
        return tile, partial_dW

    def collect(result: tuple[Tile, Array]) -> None:
        tile, partial_dW = result
        dW[tile.slices[1]] += partial_dW

    partial_bytes = max_tile[1] * dW[0].nbytes
    tiles = Tiling(Tile.whole(dout.shape), max_tile, channel_unit)
    workers.run(tiles, work, collect, worker_bytes + 4 * partial_bytes)
    return dW


# The parts that winograd.py uses too.


def plan_tile(geometry: WindowGeometry, filters: Filters, shape: Shape) -> tuple[Shape, int]:
    """Return the largest tile of an output of this `shape`, with all its channels, and the memory that it needs."""
    out_channels = shape[1]
    in_channels = out_channels // filters.per_group * filters.weights.shape[1]
    itemsize = filters.weights.itemsize
    inputs_per_position = in_channels * prod(min(axis.stride, 2 * axis.kernel) for axis in geometry)
    position_bytes = itemsize * (inputs_per_position + out_channels)
    all_positions = prod(shape) // out_channels
    positions = min(_TILE_BYTES // position_bytes, _MAX_POSITIONS, ceil_div(all_positions, 2))
    images, _, *sides = tile_shape((shape[0], 1, *shape[2:]), max(1, positions))
    patch_lengths = (sum(map(len, axis.packed(range(side))[0])) for axis, side in zip(geometry, sides, strict=True))
    cells = images * (in_channels * prod(patch_lengths) + out_channels * prod(sides))
    return (images, out_channels, *sides), 2 * itemsize * cells


def read_patch(
    source: PaddedInput, tile: Tile, scratch: Scratch, order: Shape | None = None
) -> tuple[Array, WindowGeometry]:
    """Return `source.patch` in a form that the kernel can read. If an `order` is given, it must be channels last."""
    x, geometry = source._replace(copy=transpose.copy).patch(tile, scratch, order or memory_order(source.x))
    return _as_kernel_input(x, source.dtype, scratch, order is not None), geometry


def output_buffer(target: Array | None, shape: Shape, dtype: np.dtype, scratch: Scratch) -> Array:
    """Return an array with channels last for a kernel's output: `target` if it is one, or else a scratch buffer."""
    if target is not None and target.flags.aligned and (target.strides[1] == target.itemsize or shape[1] == 1):
        return target
    return scratch.array("out", shape, dtype, interleaved(len(shape)))


def copy_to_target(out: Array, target: Array | None) -> Array:
    """Return a tile's values in `target` if there is one, and copy them there if necessary."""
    if target is None or out is target:
        return out
    transpose.copy(target, out)
    return target


def as_matrices(filters: Filters) -> Array:
    """View the weights as each group's `col_W`: (groups, window cells..., channels, filters)."""
    weights = filters.weights.reshape(filters.groups, filters.per_group, *filters.weights.shape[1:])
    return weights.transpose(0, *range(3, weights.ndim), 2, 1)


def panels_shape(groups: int, depth: int, columns: int, block: RegisterBlock) -> Shape:
    return groups, ceil_div(columns, block.width), depth, block.width


def pack_panels(matrix: Array, panels: Array) -> None:
    """Copy `matrix`, which is (groups, depth..., columns), into `panels`. The last panel is padded with zeros."""
    groups, *depth, columns = matrix.shape
    _, count, _, width = panels.shape
    shaped = panels.reshape(groups, count, *depth, width)
    full_panels, extra_columns = divmod(columns, width)
    if full_panels:
        split = matrix[..., : full_panels * width].reshape(groups, *depth, full_panels, width)
        transpose.copy(shaped[:, :full_panels], split.transpose(0, -2, *range(1, len(depth) + 1), -1))
    if extra_columns:
        shaped[:, full_panels] = 0
        transpose.copy(shaped[:, full_panels, ..., :extra_columns], matrix[..., -extra_columns:])


def block_sums(
    code: Code,
    block: RegisterBlock,
    rows: list[Memory],
    offset: Callable[[Value], Value],
    panel: Memory,
    depth: list[Value],
) -> list[list[Value]]:
    """Emit the innermost loop, over k from `depth[0]` to `depth[1]`. Return the vectors of sums for each row."""
    sums = {(row, vector): code.constant(0) for row in range(block.rows) for vector in range(block.vectors)}
    for k in code.loop(depth[0], depth[1], carrying=sums):
        at = offset(k)
        panel_row = panel + k * block.width
        factors = [panel_row.vector(vector * block.lanes) for vector in range(block.vectors)]
        for row, cells in enumerate(rows):
            cell = cells.splat(at)
            for vector, factor in enumerate(factors):
                sums[row, vector] = sums[row, vector].plus_product(cell, factor)
    return [[sums[row, vector] for vector in range(block.vectors)] for row in range(block.rows)]


# Views of the operands, and the kernel.


def _by_group(maps: Array, groups: int) -> Array:
    """View (N, C, ...) as (groups, N, ..., channels of the group)."""
    split = maps.reshape(len(maps), groups, -1, *maps.shape[2:])
    return split.transpose(1, 0, *range(3, split.ndim), 2)


def _col_view(x: Array, geometry: WindowGeometry, groups: int) -> Array:
    """View a patch as each group's `col`: (groups, N, positions..., window cells..., channels)."""
    x = _by_group(x, groups)
    if any(len(axis.cells(range(axis.outputs))) > size for axis, size in zip(geometry, x.shape[2:-1], strict=True)):
        raise IndexError(f"the windows of {geometry} reach out of a patch of shape {x.shape}")
    axes = list(zip(geometry, x.strides[2:-1], strict=True))
    position_strides = [axis.stride * step for axis, step in axes]
    tap_strides = [axis.dilation * step for axis, step in axes]
    shape = (*x.shape[:2], *geometry.outputs, *geometry.size, x.shape[-1])
    return as_strided(x, shape, (*x.strides[:2], *position_strides, *tap_strides, x.strides[-1]))


def _packed_panels(matrices: Array, block: RegisterBlock) -> Array:
    """Return new panels that hold `matrices`, which is (groups, depth..., columns). Large ones use several threads."""
    groups, *depth, columns = matrices.shape
    panels = aligned(panels_shape(groups, prod(depth), columns, block), matrices.dtype)
    count = panels.shape[1]
    at_once = max(ceil_div(count, 4), _SHARED_PACKING_BYTES // panels[:, 0].nbytes)

    def work(first: int, scratch: Scratch) -> None:
        stop = first + at_once
        pack_panels(matrices[..., first * block.width : stop * block.width], panels[:, first:stop])

    workers.prepare(range(0, count, at_once), work)
    return panels


def _as_kernel_input(maps: Array, dtype: np.dtype, scratch: Scratch, needs_channels_last: bool = False) -> Array:
    """Return `maps`, or a copy with channels last if the kernel cannot read it well.

    The kernel reads any layout, but planes that lie a round number of bytes apart compete for the same cache sets.
    """
    has_cache_conflicts = maps.shape[1] > 8 and maps.strides[1] % 1024 == 0
    is_misplaced = maps.strides[1] != maps.itemsize and (has_cache_conflicts or needs_channels_last)
    if maps.dtype == dtype and maps.flags.aligned and not is_misplaced:
        return maps
    copy = scratch.array("readable", maps.shape, dtype, interleaved(maps.ndim))
    transpose.copy(copy, maps)
    return copy


def _multiply(
    a: Array, panels: Array, out: Array, row_axes: int, block: RegisterBlock, scratch: Scratch, adds: bool
) -> None:
    """Compute `out = a @ panels`. With `adds`, compute `out += a @ panels`, and then cells of `out` may overlap.

    `a` is (groups, rows..., depth...), with `row_axes` axes of rows. `out` is (groups, rows..., columns...), and its
    last axis is contiguous. In the panels, each such contiguous run starts a new vector.
    """
    split = 1 + row_axes
    a_strides = cell_strides(a)
    out_strides = cell_strides(out)
    groups = grid_table(a.shape[:1], a_strides[:1], cell_strides(panels)[:1], out_strides[:1])
    rows = grid_table(a.shape[1:split], a_strides[1:split], out_strides[1:split])
    depth = grid_table(a.shape[split:], a_strides[split:])
    vectors, row_reach = _vector_table(out.shape[split:], out_strides[split:], block)
    with watching_finiteness(scratch, out.dtype) as watch:
        _gemm_kernel(
            out.dtype,
            check_bounds(a, groups.reaches[0], rows.reaches[0], depth.reach),
            check_bounds(panels, groups.reaches[1], reach_of(vectors.count * block.lanes * depth.count)),
            check_bounds(out, groups.reaches[2], rows.reaches[1], row_reach),
            watch,
            groups,
            rows,
            depth,
            vectors,
            int(adds),
            block=block,
            is_planar=abs(a_strides[-1]) > 1,
        )


@lru_cache(64)
def _vector_table(shape: Shape, strides: Shape, block: RegisterBlock) -> tuple[OffsetTable, tuple[int, int]]:
    """Return the offset and the number of used lanes of each vector in a row of the output, and their reach."""
    starts = np.arange(0, shape[-1], block.lanes)
    places = np.add.outer(offsets(shape[:-1], strides[:-1]), starts).ravel()
    counts = np.tile(np.minimum(block.lanes, shape[-1] - starts), prod(shape[:-1]))
    unused = (0, -len(places) % block.vectors)
    reach = (int(places.min()), int((places + counts).max()) - 1)
    return OffsetTable(np.pad(places, unused), np.pad(counts, unused)), reach


@kernel
def _gemm_kernel(
    code: Code,
    a: Memory,
    panels: Memory,
    out: Memory,
    watch: Memory,
    groups: TableRows,
    rows: TableRows,
    depth: TableRows,
    vectors: TableRows,
    adds: Value,
    *,
    block: RegisterBlock,
    is_planar: bool,
) -> None:
    """Multiply each group's matrices, one `RegisterBlock` and `_DEPTH_AT_ONCE` terms at a time."""

    def add_block(a: Memory, panel: Memory, out: Memory, top: Value, first_vector: Value, start: Value) -> None:
        row_numbers = [(top + row).min(rows.count - 1) for row in range(block.rows)]
        upcoming_row = a + rows[(top + (8 if is_planar else 2) * block.rows).min(rows.count - 1)]

        def offset(k: Value) -> Value:
            """Return the offset of column `k`, and prefetch later rows while these are worked on."""
            at = depth[k]
            upcoming_row.prefetch(at if is_planar else k * block.rows)
            return at

        stop = (start + _DEPTH_AT_ONCE).min(depth.count)
        sums = block_sums(code, block, [a + rows[row] for row in row_numbers], offset, panel, [start, stop])
        targets = [out + rows.row(number)[1] for number in row_numbers]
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
    """Store one vector of sums in each row. If `rows_left` is given, add the sums to what is there.

    Rows from `rows_left` on are repeats of the last row, which must not get its sum twice.
    """
    place, count = vector
    for (mask,) in code.masks(count):
        totals = list(sums)
        for number, row in enumerate(rows):
            if rows_left:
                totals[number] = row.vector(place, mask) + (code.index(number) < rows_left).choose(sums[number], 0)
            row.store(place, totals[number], mask)
        record_finiteness(code, watch, totals)
