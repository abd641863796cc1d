"""Indirect GEMM: the three matrix products of im2col.py, without ever building `col`.

Cell (row, k) of `col` lies at `rows[row] + depth[k]` in the input, where `rows` and `depth` are tables of offsets. Two
such tables describe any rank, stride, dilation and layout, and exchanging them gives `col.T`. Only the other matrix is
copied: it is packed into *panels*, each a few vectors wide. The kernel writes its sums with channels last.

Short integers are *packed*: each 32-bit lane holds two int16 or four bytes, and one instruction adds their products.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain, pairwise
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from convcli.engine import workers
from convcli.engine.arrays import Array, Readable, Scratch, memory_order
from convcli.engine.backend import Backend, Kernels
from convcli.engine.convolution import Filters
from convcli.engine.patches import PaddedInput, PatchCells, patch_geometry
from convcli.engine.tiles import Tile, Tiling, interleaved, planar, tile_shape
from convcli.geometry import Shape, WindowGeometry, ceil_div
from convcli.native import operations as ops
from convcli.native import tiles
from convcli.native.elementwise import copy
from convcli.native.llvm import Code, Memory, TableRows, Value, lanes_of, registers
from convcli.native.operations import Operations, raise_unless_finite
from convcli.native.program import from_weights, kernel
from convcli.native.tables import OffsetTable, cell_strides, check_bounds, grid_table, offsets, reach_of
from convcli.native.tiles import NO_EPILOGUE, Epilogue, EpilogueForm

INT32 = np.dtype(np.int32)
PAIRS = np.dtype(np.int16)
QUADS = np.dtype(np.uint8)
"""The types in which the input of packed arithmetic is read."""

_TILE_BYTES = 2**23
_MAX_POSITIONS = 2**16  # This bounds the tables.
_GRADIENT_POSITIONS = 2**12  # A panel of `dout` this long stays in the cache.
_MIN_TILE_MACS = 2**28  # Beside less work, the time in Python would show.
_SHARED_PACKING_BYTES = 2**16  # A thread packs at least this much.
_DEPTH_AT_ONCE = 128  # Floats are summed in blocks, which keeps their error small.
_CACHED_INPUT_BYTES = 2**17  # This much of the input is multiplied by every panel before the next part is read.
_PREFETCHED_CELLS = 512  # Large weights come from far away, so they are asked for this far ahead.
_SECONDS_PER_VECTOR = 2e-10  # for one multiply-add of whole vectors
_OUTPUT_COST = 10  # Finishing and storing a sum takes as long as this many of its terms.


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

    def for_rows(self, count: int) -> RegisterBlock:
        """Return the block with fewer rows if that wastes less on a matrix of `count` rows."""
        choices = [self.rows, self.rows - 1, self.rows - 2] if count < 8 * self.rows else [self.rows]
        return self._replace(rows=min(count, min(choices, key=lambda rows: ceil_div(count, rows) * (rows + 1))))

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def forward(source: PaddedInput, filters: Filters, region: Tile) -> Backend:
    """Return a backend for `out = col @ col_W`. If the source's type is `PAIRS` or `QUADS`, the sums are packed."""
    dtype = sums_type(source)
    rank = len(source.geometry)
    block = RegisterBlock.for_columns(1, filters.per_group, dtype)
    col_W = as_matrices(filters)
    shift = 0
    run_axes = 1
    corrections: Operations = []
    if dtype == INT32:
        # With few channels, a lane is filled from the neighbouring pixels of the window's row.
        if rank and filters.groups == 1 and source.geometry[-1].dilation == 1 and col_W.shape[-2] % per_lane(source):
            run_axes = 2
        if source.dtype == QUADS:  # The instruction takes unsigned inputs, so they are shifted, and that is undone.
            assert filters.bounds
            shift = -filters.bounds.inputs[0]
            sums_of_weights = filters.weights.reshape(len(filters.weights), -1).sum(1, np.int64)
            corrections = [ops.add(ops.along_channels((-shift * sums_of_weights).astype(INT32), len(region)))]
        col_W = pack_integers(col_W.reshape(*col_W.shape[: -1 - run_axes], -1, col_W.shape[-1]), -2, source.dtype)
    panels = _packed_panels(col_W, block, dtype)
    order = interleaved(len(region)) if dtype == INT32 or _has_cache_conflicts(source.x) else None
    has_spare_cells = dtype == INT32 and (run_axes == 2 or filters.weights.shape[1] % per_lane(source))

    def run(tile: Tile, scratch: Scratch, out: Array, operations: Operations, flag: Array) -> None:
        groups = filters.groups_of(tile)
        cells, geometry = _cells_of(source.geometry, tile, are_adjacent=run_axes == 2)
        x = tiles.read(source, filters.inputs_of(tile), cells, scratch, order, shift, int(bool(has_spare_cells)))
        col = _col_view(x, geometry, len(groups))
        if dtype == INT32:
            col = col.reshape(*col.shape[:-run_axes], -1, copy=False)[..., :: per_lane(source)]
        tile_panels = panels[groups.start : groups.stop, tile.channels.start % filters.per_group // block.width :]

        def multiply(sums: Array, epilogue: Epilogue) -> None:
            _multiply(col, tile_panels, _by_group(sums, len(groups)), rank + 1, block, flag, epilogue)

        tiles.write(out, [*ops.under(corrections, tile), *operations], scratch, dtype, multiply)

    positions = prod(region.shape) // region.shape[1]
    seconds = positions * (panels.size + _OUTPUT_COST * region.shape[1]) / block.lanes * _SECONDS_PER_VECTOR

    def items() -> Sequence[Tile]:
        return cut_into_items(source, filters, region, block, seconds, panels.nbytes)

    max_tile, worker_bytes = plan_tile(source.geometry, filters, region.shape, dtype)
    channel_unit = filters.per_group
    is_mostly_weights = filters.groups == 1 and 4 * positions <= region.shape[1]
    can_halve = channel_unit % (2 * block.width) == 0 and not filters.whole_channels and 3 * worker_bytes < _TILE_BYTES
    if is_mostly_weights and can_halve:
        # Split the filters, so that each of two cores reads half of the weights and not all of them.
        channel_unit //= 2
        max_tile = (region.shape[0], channel_unit, *region.shape[2:])
        worker_bytes *= 3
    name = f"compiled im2col{packing_name(source)}"
    kernels = Kernels(run, items, seconds)
    return tiles.as_backend(name, dtype, kernels, max_tile, worker_bytes, channel_unit, interleaved(len(region)))


def transposed(x: Readable, filters: Filters, geometry: WindowGeometry, region: Tile, x_dtype: np.dtype) -> Backend:
    """Return a backend for `dx = col2im(dout @ col_W.T)`, with `x` as `dout`.

    Each row of the product is added straight to its window of `dx`. `x` is read as `x_dtype`, which may be `PAIRS`.
    """
    source = PaddedInput(x, WindowGeometry(), x_dtype)
    dtype = sums_type(source)
    channels = filters.weights.shape[1]
    rank = len(geometry)
    # Where a window's pixels lie side by side they form one run, which fills the vectors even if channels are few.
    has_adjacent_pixels = filters.groups == 1 and geometry[-1].dilation == 1
    run_length = channels * geometry[-1].kernel if has_adjacent_pixels else channels
    runs = channels * geometry.taps // run_length
    block = RegisterBlock.for_columns(runs, run_length, dtype)
    padded_length = ceil_div(run_length, block.lanes) * block.lanes
    by_filter = np.moveaxis(as_matrices(filters), -1, 1)
    if dtype == INT32:
        by_filter = pack_integers(by_filter, 1, x_dtype)
    panels = _packed_panels(_with_padded_runs(by_filter, runs, padded_length, dtype), block, dtype)
    order = interleaved(len(region)) if dtype == INT32 or _has_cache_conflicts(x) else None

    def run(tile: Tile, scratch: Scratch, out: Array, operations: Operations, flag: Array) -> None:
        groups = range(tile.channels.start // channels, tile.channels.stop // channels)
        sides = [axis.outputs_touching(cells) for axis, cells in zip(geometry, tile.sides, strict=True)]
        reached_sides = [
            axis.cells(side) if side else cells for axis, side, cells in zip(geometry, sides, tile.sides, strict=True)
        ]
        # Whole windows are added, so the buffer also covers the cells that they reach outside the tile.
        reached = Tile((*tile[:2], *reached_sides))
        buffered = tile.joined(reached)
        dx = scratch.array("dx", buffered.shape, dtype, interleaved(len(tile)))
        copy(dx, np.zeros((), dtype))
        if all(sides):
            tile_filters = range(groups.start * filters.per_group, groups.stop * filters.per_group)
            dout_tile = Tile((tile.images, tile_filters, *sides))
            spare_cells = int(filters.per_group % per_lane(source) > 0)
            dout = tiles.read(source, dout_tile, [(side,) for side in sides], scratch, order, 0, spare_cells)
            dout = _by_group(dout, len(groups))[..., :: per_lane(source)]
            local_geometry = WindowGeometry(
                axis._replace(outputs=len(side)) for axis, side in zip(geometry, sides, strict=True)
            )
            dcol = _col_view(dx[reached.within(buffered)], local_geometry, len(groups))
            run_axes = 2 if run_length > channels else 1
            dcol = dcol.reshape(*dcol.shape[:-run_axes], run_length, copy=False)
            _multiply(dout, panels[groups.start : groups.stop], dcol, rank + 1, block, flag, adds=True)
        copy(out, dx[tile.within(buffered)], operations, dtype)

    # Windows that reach into two tiles are computed for both, so tiles are large.
    min_tile = (1, len(region.channels), *(4 * axis.span for axis in geometry))
    dout_per_cell = max(1, filters.per_group // (channels * prod(axis.stride for axis in geometry)))
    cells = min(
        _TILE_BYTES // dtype.itemsize // dout_per_cell, _MAX_POSITIONS * min_tile[1], prod(region.shape) // 2 + 1
    )
    max_tile = tile_shape(region.shape, cells, least=min_tile)
    buffer_sides = (size + 2 * axis.span for size, axis in zip(max_tile[2:], geometry, strict=True))
    worker_bytes = 2 * prod(max_tile[:2]) * prod(buffer_sides) * (1 + dout_per_cell) * dtype.itemsize
    windows = prod(region.shape) // region.shape[1] // prod(axis.stride for axis in geometry)
    seconds = windows * panels.size / block.lanes * _SECONDS_PER_VECTOR

    def items() -> Sequence[Tile]:
        count = tiles.item_count(seconds, prod(region.shape) * dout_per_cell * dtype.itemsize // 2)
        least = (*min_tile[:2], *(4 * side for side in min_tile[2:]))
        shape = tile_shape(region.shape, ceil_div(prod(region.shape), count), least=least)
        return Tiling(region, tuple(map(min, shape, max_tile, strict=True)), channels)

    name = f"compiled col2im{packing_name(source)}"
    kernels = Kernels(run, items, seconds)
    return tiles.as_backend(name, dtype, kernels, max_tile, worker_bytes, channels, interleaved(len(region)))


def weights_gradient(source: PaddedInput, dout: Readable, filters: Filters) -> Array:
    """Return `dW = col.T @ dout`, summed over the tiles of `dout`."""
    dtype = source.dtype
    rank = len(source.geometry)
    dW = np.zeros(filters.weights.shape, dtype)
    positions = min(_MAX_POSITIONS, max(_GRADIENT_POSITIONS, _MIN_TILE_MACS // dW.size))
    max_tile, worker_bytes = plan_tile(source.geometry, filters, dout.shape, dtype, positions)
    channel_unit = filters.per_group
    if filters.groups == 1 and dW.nbytes > 2**20:
        # Give each tile more images and fewer filters, so that its part of dW is small.
        width = RegisterBlock.for_columns(1, filters.per_group, dtype).width
        max_tile = (min(2 * max_tile[0], dout.shape[0]), 4 * width, *max_tile[2:])
        channel_unit = 1
        worker_bytes *= 2

    def work(tile: Tile, scratch: Scratch) -> tuple[Tile, Array]:
        groups = len(filters.groups_of(tile))
        cells, geometry = patch_geometry(source.geometry, tile)
        x = tiles.read(source, filters.inputs_of(tile), cells, scratch, planar(len(tile)))  # The sums run along rows.
        col_T = np.moveaxis(_col_view(x, geometry, groups), range(1, rank + 2), range(-rank - 1, 0))
        gradient = _by_group(dout[tile.slices], groups)
        columns = gradient.shape[-1]
        block = RegisterBlock.for_columns(1, columns, dtype)
        panels = scratch.array("panels", panels_shape(groups, prod(gradient.shape[1:-1]), columns, block), dtype)
        pack_panels(gradient, panels)
        sums = scratch.array("out", (*col_T.shape[: rank + 2], columns), dtype)
        _multiply(col_T, panels, sums, rank + 1, block, _unread_flag())
        partial_dW = np.empty((len(tile.channels), *dW.shape[1:]), dtype)
        copy(as_matrices(Filters(partial_dW, groups)), sums)
        return tile, partial_dW

    def collect(result: tuple[Tile, Array]) -> None:
        tile, partial_dW = result
        dW[tile.slices[1]] += partial_dW

    partial_bytes = max_tile[1] * dW[0].nbytes
    workers.run(Tiling(Tile.whole(dout.shape), max_tile, channel_unit), work, collect, worker_bytes + 4 * partial_bytes)
    return dW


# The parts that winograd.py uses too.


def plan_tile(
    geometry: WindowGeometry, filters: Filters, shape: Shape, dtype: np.dtype, max_positions: int = _MAX_POSITIONS
) -> tuple[Shape, int]:
    """Return the largest tile of an output of this `shape`, with all its channels, and the memory that it needs."""
    out_channels = shape[1]
    in_channels = out_channels // filters.per_group * filters.weights.shape[1]
    itemsize = dtype.itemsize
    inputs_per_position = in_channels * prod(min(axis.stride, 2 * axis.kernel) for axis in geometry)
    position_bytes = itemsize * (inputs_per_position + out_channels)
    all_positions = prod(shape) // out_channels
    positions = min(_TILE_BYTES // position_bytes, max_positions, ceil_div(all_positions, 2))
    images, _, *sides = tile_shape((shape[0], 1, *shape[2:]), max(1, positions))
    patch_lengths = (sum(map(len, axis.packed(range(side))[0])) for axis, side in zip(geometry, sides, strict=True))
    cells = images * (in_channels * prod(patch_lengths) + out_channels * prod(sides))
    return (images, out_channels, *sides), 2 * itemsize * cells


def cut_into_items(
    source: PaddedInput, filters: Filters, region: Tile, block: RegisterBlock, seconds: float, weights_bytes: int
) -> Sequence[Tile]:
    """Cut a layer into the items of a program. Cores share out the filters if those are larger than the input."""
    input_bytes = prod(source.x.shape) * source.dtype.itemsize
    output_bytes = 4 * prod(region.shape)
    panels = ceil_div(region.shape[1], block.width)
    count = tiles.item_count(seconds, 0)
    if filters.groups > 1 or weights_bytes < input_bytes or panels < count:
        size = input_bytes + output_bytes
        # Each item reads all the weights, so it should have enough positions to repay that.
        most = max(count, size // weights_bytes)
        return tiles.by_positions(region, min(most, tiles.item_count(seconds, size)))
    starts = [number * panels // count * block.width for number in range(count + 1)]
    parts = tiles.by_positions(region, ceil_div(input_bytes, 2 * tiles.ITEM_BYTES))
    return [part.with_channels(region.channels[start:stop]) for start, stop in pairwise(starts) for part in parts]


def sums_type(source: PaddedInput) -> np.dtype:
    return source.dtype if source.dtype.kind == "f" else INT32


def per_lane(source: PaddedInput) -> int:
    """Return how many cells of the input one lane holds."""
    return sums_type(source).itemsize // source.dtype.itemsize


def packing_name(source: PaddedInput) -> str:
    return {1: "", 2: " in pairs", 4: " in quads"}[per_lane(source)]


def pack_integers(weights: Array, axis: int, input_dtype: np.dtype) -> Array:
    """Pack each two or four neighbours along `axis` into one int32. The last lane is filled up with zeros."""
    dtype = np.dtype(f"i{input_dtype.itemsize}")
    count = 4 // dtype.itemsize
    axis_last = np.moveaxis(weights, axis, -1)
    if axis_last.shape[-1] % count == 0 and axis_last.strides[-1] == axis_last.itemsize:
        return np.moveaxis(np.ascontiguousarray(axis_last, dtype).view(INT32), -1, axis)
    axis_first = np.moveaxis(weights, axis, 0)
    lanes = np.zeros((ceil_div(len(axis_first), count), *axis_first.shape[1:], count), dtype)
    for place in range(count):
        part = axis_first[place::count]
        lanes[: len(part), ..., place] = part
    return np.moveaxis(lanes.view(INT32)[..., 0], 0, axis)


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
        copy(shaped[:, :full_panels], split.transpose(0, -2, *range(1, len(depth) + 1), -1))
    if extra_columns:
        copy(shaped[:, full_panels], np.zeros((), panels.dtype))
        copy(shaped[:, full_panels, ..., :extra_columns], matrix[..., -extra_columns:])


def is_summed_in_blocks(dtype: np.dtype, depth: int) -> bool:
    return dtype.kind == "f" and depth > _DEPTH_AT_ONCE


def whole_sums(
    code: Code,
    block: RegisterBlock,
    rows: list[Memory],
    offset: Callable[[Value], Value],
    panel: Memory,
    depth: Value,
    in_blocks: bool,
) -> list[list[Value]]:
    """Emit the sums of a block of rows with a panel, and return the vectors for each row.

    With `in_blocks`, the terms are added `_DEPTH_AT_ONCE` at a time, and those sums are added up on the stack.
    """
    if not in_blocks:
        return _sums(code, block, rows, offset, panel, [code.index(0), depth])
    totals = code.local(block.rows * block.width, code.dtype)
    places = [
        [row * block.width + vector * block.lanes for vector in range(block.vectors)] for row in range(block.rows)
    ]
    for place in chain(*places):
        totals.store(place, code.constant(0))
    for start in code.loop(0, depth, _DEPTH_AT_ONCE):
        sums = _sums(code, block, rows, offset, panel, [start, depth.min(start + _DEPTH_AT_ONCE)])
        for place, total in zip(chain(*places), chain(*sums), strict=True):
            totals.store(place, totals.vector(place) + total)
    return [[totals.vector(place) for place in row] for row in places]


def _sums(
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
        panel_row.prefetch(_PREFETCHED_CELLS)
        factors = [panel_row.vector(vector * block.lanes) for vector in range(block.vectors)]
        for row, cells in enumerate(rows):
            cell = (cells + at).view(code.dtype).splat()
            add_product = Value.plus_dot4 if cells.dtype == QUADS else Value.plus_product
            for vector, factor in enumerate(factors):
                sums[row, vector] = add_product(sums[row, vector], cell, factor)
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


def _cells_of(geometry: WindowGeometry, tile: Tile, are_adjacent: bool) -> tuple[PatchCells, WindowGeometry]:
    """Do `patch_geometry`. If a window's row must stay in one piece, no cell along the last axis is left out."""
    cells, local_geometry = patch_geometry(geometry, tile)
    if not are_adjacent:
        return cells, local_geometry
    row = geometry[-1].cells(tile[-1])
    last = geometry[-1]._replace(length=len(row), before=0, after=0, outputs=len(tile[-1]))
    return [*cells[:-1], (row,)], WindowGeometry((*local_geometry[:-1], last))


def _packed_panels(matrices: Array, block: RegisterBlock, dtype: np.dtype) -> Array:
    """Return new panels that hold `matrices`, which is (groups, depth..., columns). Large ones use several threads."""
    groups, *depth, columns = matrices.shape
    shape = panels_shape(groups, prod(depth), columns, block)
    count = shape[1]
    at_once = max(ceil_div(count, 4), _SHARED_PACKING_BYTES * count // (prod(shape) * dtype.itemsize))

    def work(panels: Array, first: int, scratch: Scratch) -> None:
        stop = first + at_once
        pack_panels(matrices[..., first * block.width : stop * block.width], panels[:, first:stop])

    return from_weights(matrices, shape, dtype, range(0, count, at_once), work)


def _with_padded_runs(matrices: Array, runs: int, padded_length: int, dtype: np.dtype) -> Array:
    """Copy (groups, depth, columns...) so that each of the `runs` of a row starts a new vector."""
    groups, depth, *columns = matrices.shape
    run_length = prod(columns) // runs

    def work(padded: Array, item: int, scratch: Scratch) -> None:
        if run_length < padded_length:
            copy(padded, np.zeros((), dtype))
        copy(padded[..., :run_length].reshape(matrices.shape, copy=False), matrices)

    padded = from_weights(matrices, (groups, depth, runs, padded_length), dtype, range(1), work)
    return padded.reshape(groups, depth, -1)


def _has_cache_conflicts(x: Readable) -> bool:
    """The kernel reads any layout, but many planes are read faster from a copy with channels last."""
    return x.shape[1] > 8 and memory_order(x) != interleaved(len(x.shape))


def _unread_flag() -> Array:
    return np.zeros(1, np.int64)


def _multiply(
    a: Array,
    panels: Array,
    out: Array,
    row_axes: int,
    block: RegisterBlock,
    flag: Array,
    epilogue: Epilogue = NO_EPILOGUE,
    adds: bool = False,
) -> None:
    """Compute `out = a @ panels`. With `adds`, compute `out += a @ panels`, and then cells of `out` may overlap.

    `a` is (groups, rows..., depth...), with `row_axes` axes of rows. `out` is (groups, rows..., columns...), and its
    last axis is contiguous. In the panels, each such contiguous run starts a new vector.
    """
    split = 1 + row_axes
    a_strides = cell_strides(a)
    out_strides = cell_strides(out)
    groups = grid_table(a.shape[:1], a_strides[:1], cell_strides(panels)[:1], out_strides[:1], out.shape[-1:])
    rows = grid_table(a.shape[1:split], a_strides[1:split], out_strides[1:split])
    depth = grid_table(a.shape[split:], a_strides[split:])
    vectors, row_reach = _vector_table(out.shape[split:], out_strides[split:], block)
    block = block.for_rows(rows.count)
    row_bytes = a.shape[-1] * panels.itemsize  # Neighbouring windows share the rest.
    _gemm_kernel(
        panels.dtype,
        check_bounds(a, groups.reaches[0], rows.reaches[0], depth.reach),
        check_bounds(panels, groups.reaches[1], reach_of(vectors.count * block.lanes * depth.count)),
        check_bounds(out, groups.reaches[2], rows.reaches[1], row_reach),
        flag,
        epilogue.operands,
        epilogue.tables,
        groups,
        rows,
        depth,
        vectors,
        max(8, _CACHED_INPUT_BYTES // row_bytes // block.rows) * block.rows,
        block=block,
        epilogue=epilogue.form,
        adds=adds,
        in_blocks=is_summed_in_blocks(panels.dtype, depth.count),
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
    flag: Memory,
    operands: list[Memory],
    tables: list[Memory],
    groups: TableRows,
    rows: TableRows,
    depth: TableRows,
    vectors: TableRows,
    rows_at_once: Value,
    *,
    block: RegisterBlock,
    epilogue: EpilogueForm,
    adds: bool,
    in_blocks: bool,
) -> None:
    """Multiply each group's matrices, one `RegisterBlock` at a time."""
    for a_at, panels_at, out_at, first_channel in groups:
        for first_row in code.loop(0, rows.count, rows_at_once):
            for first_vector in code.loop(0, vectors.count, block.vectors):
                panel = panels + (panels_at + first_vector * block.lanes * depth.count)
                for top in code.loop(first_row, (first_row + rows_at_once).min(rows.count), block.rows):
                    # Rows past the end repeat the last one.
                    numbers = [(top + row).min(rows.count - 1) for row in range(block.rows)]
                    starts = [a + (a_at + rows[number]) for number in numbers]
                    sums = whole_sums(code, block, starts, depth.__getitem__, panel, depth.count, in_blocks)
                    if not adds:
                        raise_unless_finite(code, flag, [vector for row in sums for vector in row])
                    targets = [out_at + rows.row(number)[1] for number in numbers]
                    columns = [vectors.row(first_vector + vector) for vector in range(block.vectors)]
                    for masks in code.masks(*(count for _, count in columns)):
                        for column, (place, _), mask in zip(zip(*sums, strict=True), columns, masks, strict=True):
                            places = [target + place for target in targets]
                            if adds:
                                _add_to(code, out, column, places, mask, rows.count - top, flag)
                            else:
                                epilogue.store(out, (operands, tables), column, first_channel + place, places, mask)


def _add_to(
    code: Code,
    out: Memory,
    sums: Sequence[Value],
    places: list[Value],
    mask: Value | None,
    rows_left: Value,
    flag: Memory,
) -> None:
    """Add a vector of sums to each of its places. The rows that only repeat the last one add nothing."""
    totals = []
    for number, (addend, place) in enumerate(zip(sums, places, strict=True)):
        totals.append(out.vector(place, mask) + (code.index(number) < rows_left).choose(addend, 0))
        out.store(place, totals[-1], mask)
    raise_unless_finite(code, flag, totals)
