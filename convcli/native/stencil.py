"""The stencil backend: a window that slides over each plane separately, for a filter per channel, a maximum or a sum.

A *line* is one row of a plane or, where channels are interleaved, one row of all planes. `pixel_cells` is then the
number of channels, and otherwise 1. Each line of the input is copied once into a ring buffer in the cache, where it is
padded and converted to the working type. Vectors run along the lines. Each vector that is loaded serves several rows of
the output, because loading would otherwise be the bottleneck.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from convcli.engine import workers
from convcli.engine.arrays import Array, Scratch
from convcli.engine.backend import Backend, Kernels
from convcli.engine.patches import PaddedInput, PatchCells
from convcli.engine.tiles import Tile, Tiling, interleaved, tile_shape
from convcli.geometry import Axis, Shape, WindowGeometry, ceil_div, runs
from convcli.native import tiles
from convcli.native.elementwise import copy
from convcli.native.llvm import Code, Memory, TableRows, Value, lanes_of, registers
from convcli.native.operations import Operations, raise_unless_finite
from convcli.native.program import kernel
from convcli.native.tables import (
    OffsetTable,
    Reach,
    cell_strides,
    check_bounds,
    grid_table,
    is_readable,
    reach_of,
    source_cells,
)

_SECONDS_PER_VECTOR = 2e-10  # for one tap
_TILE_BYTES = 2**23
_RING_BYTES = 2**19 + 2**18
_MAX_LINES = 2**15  # in a tile, which bounds the tables
_MAX_PREFETCHED = 4  # cells for each output
_BAND = 8  # A tall window is taken this many rows at a time, which keeps the code short and the sums' error small.

Vectors = list[list[Value]]
"""For each vector of a block: its offsets in the input and the output, and its used lanes."""
Sums = dict[tuple[int, int], Value]
"""The sums of a block, by row and vector."""


class Stencil(NamedTuple):
    """What to compute from each window."""

    combine: str
    """How the window's cells are combined: "max", "sum", or "weight" for a weighted sum."""
    kernels: Array | None = None
    """The weights, as (filters, channels / groups, FH, FW). All channels may share one. With `column`, FH is 1."""
    column: Array | None = None
    """For a separable window, the weights of a first pass down the columns."""
    per_group: int = 1
    """The number of filters that read the same channels."""

    @property
    def depth(self) -> int:
        """The number of channels that each filter sums."""
        return 1 if self.kernels is None else self.kernels.shape[1]


class Sweep(NamedTuple):
    """The constants that the code of one pass over the lines is compiled for."""

    combine: str
    """One of the values of `Stencil.combine`."""
    kernel_height: int
    stride: int
    dilation: int
    step: int
    """The stride along the line."""
    picks: tuple[int, ...]
    """The cell that each lane takes if that stride leaves gaps. It is empty if the lanes take consecutive cells."""
    rows: int
    vectors: int
    """A block of outputs has `rows` rows of this many vectors."""

    @property
    def reach(self) -> int:
        """The number of lines that one block of outputs reads."""
        return (self.rows - 1) * self.stride + (self.kernel_height - 1) * self.dilation + 1


def stencil_backend(
    name: str, source: PaddedInput, stencil: Stencil, region: Tile, min_channels: int, order: Shape
) -> Backend:
    """Return a backend for a window of two axes. In the interleaved `order`, all channels must share one kernel."""
    down, across = source.geometry
    dtype = source.dtype
    per_group = stencil.per_group
    depth = stencil.depth
    pixel_cells = len(region.channels) if order == interleaved(4) else 1
    is_copied = not (isinstance(source.x, np.ndarray) and _has_contiguous_lines(source.x, pixel_cells))

    # A tile is only as wide as lets its buffered lines stay in the cache.
    rows = _max_rows(down, len(region[2]))
    buffered_lines = (rows - 1) * down.stride + down.span
    if stencil.column is not None:
        buffered_lines += rows
    column_bytes = pixel_cells * dtype.itemsize * buffered_lines
    ring_bytes = _RING_BYTES if rows > 1 else 8 * _RING_BYTES
    max_width = max(ring_bytes // column_bytes, across.span) // across.stride + 1
    width = min(max_width, len(region[3]))
    min_tile = (1, max(min_channels, pixel_cells, per_group), 2 * down.span // down.stride + 1, max_width)
    inputs_per_output = down.stride * across.stride * depth if is_copied else min(depth, 4)
    cells = min(_TILE_BYTES // (dtype.itemsize * inputs_per_output), _MAX_LINES * width * pixel_cells // depth)

    def tile_of(cells: int) -> Shape:
        images, channels, *sides = tile_shape((*region.shape[:3], width), cells, order, min_tile)
        return images, channels // per_group * per_group, *sides

    def run(tile: Tile, scratch: Scratch, out: Array, operations: Operations, flag: Array) -> None:
        is_in_place = out.dtype == dtype and _has_contiguous_lines(out, pixel_cells)
        sums = out if is_in_place else scratch.array("lines", tile.shape, dtype, order)
        first = tile.channels.start
        stop = tile.channels.stop
        tile_stencil = stencil
        if stencil.kernels is not None and len(stencil.kernels) > 1:
            tile_stencil = stencil._replace(kernels=stencil.kernels[first:stop])
        input_tile = tile.with_channels(range(first // per_group * depth, stop // per_group * depth))
        if is_copied:
            planes, input_tile = _padded_copy(source, input_tile, scratch, order, pixel_cells)
        else:
            assert isinstance(source.x, np.ndarray)
            planes = source._replace(x=source.x[input_tile.slices[:2]])
        _run_kernel(planes, input_tile, tile_stencil, sums, pixel_cells, scratch, flag)
        if operations or not is_in_place:
            copy(out, sums, operations, dtype)

    taps = source.geometry.taps if stencil.column is None else sum(source.geometry.size)
    seconds = prod(region.shape) / lanes_of(dtype) * (taps * depth + 4) * _SECONDS_PER_VECTOR

    def items() -> Sequence[Tile]:
        count = tiles.item_count(seconds, prod(region.shape) * dtype.itemsize // 4)
        return Tiling(region, tile_of(min(cells, ceil_div(prod(region.shape), count))), pixel_cells * per_group)

    max_tile = tile_of(cells)
    patch_height = len(down.cells(range(max_tile[2])))
    patch_width = len(across.cells(range(max_tile[3])))
    copied_cells = patch_height * patch_width * depth if is_copied else 0
    worker_cells = prod(max_tile[:2]) * (2 * prod(max_tile[2:]) + copied_cells)
    worker_bytes = worker_cells * dtype.itemsize + column_bytes * patch_width
    # No sum depends on how the tiles are cut, so there need be no more of them than threads.
    max_tile = tile_of(min(cells, prod(region.shape) // workers.available_threads() + 1))
    kernels = Kernels(run, items, seconds)
    return tiles.as_backend(name, dtype, kernels, max_tile, worker_bytes, pixel_cells * per_group, order)


def _max_rows(down: Axis, height: int) -> int:
    """Return the most rows of outputs that a block can hold in registers."""
    return min(height, 8 if registers() == 32 and down.stride == 1 else 4)


def _has_contiguous_lines(array: Array, pixel_cells: int) -> bool:
    """Tell whether the kernel can use this array's lines in place."""
    _, channel_stride, _, column_stride = array.strides
    has_contiguous_pixels = pixel_cells == 1 or channel_stride == array.itemsize
    has_contiguous_rows = array.shape[3] == 1 or column_stride == pixel_cells * array.itemsize
    return has_contiguous_pixels and has_contiguous_rows and is_readable(array)


def _padded_copy(
    source: PaddedInput, tile: Tile, scratch: Scratch, order: Shape, pixel_cells: int
) -> tuple[PaddedInput, Tile]:
    """Copy and pad the input of a tile that the kernel cannot read in place. Return it, and the tile's place in it."""
    cells: PatchCells = [(axis.cells(outputs),) for axis, outputs in zip(source.geometry, tile.sides, strict=True)]
    x = tiles.read(source, tile, cells, scratch, order)
    if not _has_contiguous_lines(x, pixel_cells):
        contiguous = scratch.array("contiguous", x.shape, x.dtype, order)
        copy(contiguous, x)
        x = contiguous
    geometry = WindowGeometry(
        axis._replace(length=length, before=0) for axis, length in zip(source.geometry, x.shape[2:], strict=True)
    )
    return source._replace(x=x, geometry=geometry), Tile.whole(tile.shape)


def _run_kernel(
    source: PaddedInput, tile: Tile, stencil: Stencil, out: Array, pixel_cells: int, scratch: Scratch, flag: Array
) -> None:
    """Build the tables and buffers for one tile, check their bounds, and call the kernel."""
    x = source.x
    down, across = source.geometry
    dtype = out.dtype
    kernels = stencil.kernels
    assert isinstance(x, np.ndarray)
    lanes = lanes_of(dtype)
    x_strides = cell_strides(x)
    out_strides = cell_strides(out)
    height, width = out.shape[2:]

    rows = ceil_div(height, ceil_div(height, _max_rows(down, height)))  # This makes the blocks nearly equal.
    vectors_per_block = min(2 if rows > 2 else 8, ceil_div(width * pixel_cells, lanes))
    vectors, picks = _vector_table(width, pixel_cells, across.stride, lanes, vectors_per_block, stencil.depth == 1)
    last = Sweep(
        stencil.combine,
        down.kernel,
        down.stride,
        down.dilation,
        across.stride,
        picks,
        rows,
        vectors_per_block,
    )
    # A separable window takes two sweeps. Any other has only the `last`.
    first = None
    first_vectors = vectors
    columns = grid_table((across.kernel,), (across.dilation * pixel_cells,))
    line_cells = len(across.cells(tile[3])) * pixel_cells
    if stencil.column is not None:
        first = last._replace(picks=())
        last = last._replace(kernel_height=1, stride=1, dilation=1)
        first_vectors = _vector_table(line_cells, 1, 1, lanes, vectors_per_block, True)[0]

    # Vectors may read past a line's end. An odd pitch keeps the lines from competing for the same part of the cache.
    cells_read = vectors.reach[1] + columns.reach[1] + max(picks, default=0) + lanes
    pitch = ((max(cells_read, line_cells) // lanes + 1) | 1) * lanes
    ring_lines = (first or last).reach
    ring = scratch.array("ring", (ring_lines, pitch), dtype)
    between = scratch.array("between", (rows, pitch), dtype)
    lines = _line_table(down, tile[2], source.mode, x_strides[2], ring_lines, pitch)
    copies, copies_reach, (start, stop) = _run_table(across, tile[3], source.mode, pixel_cells)
    fill = np.array(source.fill, dtype)
    if start:
        copy(ring[:, :start], fill)
    copy(ring[:, stop:], fill)
    if first:
        copy(between[:, line_cells:], np.zeros((), dtype))

    weights = np.zeros(1, dtype)
    if kernels is not None:
        weights = scratch.array("weights", kernels.swapaxes(2, 3).shape, dtype)
        copy(weights, kernels.swapaxes(2, 3))
    filter_stride = weights[0].size if len(weights) > 1 else 0
    per_group = stencil.per_group
    depth = stencil.depth
    # For each filter and each of its channels: the offsets in `x`, `out` and `weights`, and the channel's number.
    planes = grid_table(
        (len(out), out.shape[1] // pixel_cells // per_group, per_group, depth),
        (x_strides[0], x_strides[1] * depth, 0, x_strides[1]),
        (out_strides[0], out_strides[1] * per_group, out_strides[1], 0),
        (0, filter_stride * per_group, filter_stride, source.geometry.taps),
        (0, 0, 0, 1),
    )
    if kernels is not None:
        check_bounds(weights, planes.reaches[2], reach_of(across.kernel * last.kernel_height))
    _stencil_kernel(
        dtype,
        check_bounds(x, planes.reaches[0], lines.reaches[1], copies_reach),
        fill,
        check_bounds(ring, lines.reach, reach_of(pitch)),
        between,
        check_bounds(out, planes.reaches[1], reach_of(height, out_strides[2]), reach_of(width * pixel_cells)),
        flag,
        planes,
        lines,
        copies,
        weights,
        columns,
        vectors,
        weights if stencil.column is None else check_bounds(stencil.column, reach_of(down.kernel)),
        first_vectors,
        pitch,
        height,
        x_strides[2],
        out_strides[2],
        first=first,
        last=last,
        adds=depth > 1,
    )


# The tables that lead the kernel down a plane and along its lines.


@lru_cache(16)
def _vector_table(
    width: int, pixel_cells: int, stride: int, lanes: int, vectors_per_block: int, may_overlap: bool
) -> tuple[OffsetTable, tuple[int, ...]]:
    """Return the table of a line's vectors, and the cell that each lane takes.

    A partly used vector is slow to store. So if it `may_overlap` the one before, the last vector is moved back.
    """

    def starts(length: int, step: int) -> Array:
        places = np.arange(0, length, step)
        return places.clip(0, max(0, length - step)) if may_overlap else places

    picks: tuple[int, ...] = ()
    if stride == 1:
        targets = starts(width * pixel_cells, lanes)
        sources = targets
        counts = width * pixel_cells - targets
    elif 2 * pixel_cells > lanes:  # A vector lies within one pixel.
        pixels, channels = map(np.ravel, np.meshgrid(range(width), starts(pixel_cells, lanes), indexing="ij"))
        sources = pixels * stride * pixel_cells + channels
        targets = pixels * pixel_cells + channels
        counts = pixel_cells - channels
    else:
        pixels_per_vector = max(1, min(lanes // pixel_cells, 4 * lanes // (pixel_cells * stride)))
        picks = tuple(
            lane // pixel_cells % pixels_per_vector * stride * pixel_cells + lane % pixel_cells for lane in range(lanes)
        )
        targets = starts(width * pixel_cells, pixels_per_vector * pixel_cells)
        sources = targets * stride
        counts = np.minimum(pixels_per_vector * pixel_cells, width * pixel_cells - targets)
    unused = (0, -len(targets) % vectors_per_block)
    columns = (np.pad(column, unused, "edge" if may_overlap else "constant") for column in (sources, targets, counts))
    return OffsetTable(*columns), picks


@lru_cache(32)
def _line_table(axis: Axis, outputs: range, mode: str, step: int, slots: int, pitch: int) -> OffsetTable:
    """Return, for each line that the windows read, its offsets in the ring and the input, and 1 if it is padding."""
    cells = axis.cells(outputs)
    sources = source_cells((cells,), axis.length, mode)
    return OffsetTable(np.arange(len(cells)) % slots * pitch, np.maximum(sources, 0) * step, sources < 0)


@lru_cache(32)
def _run_table(axis: Axis, outputs: range, mode: str, pixel_cells: int) -> tuple[OffsetTable, Reach, Reach]:
    """Return the copies that fill a line of the ring, the reach of what they read, and the range that they fill.

    Each copy is a row (target, source, length).
    """
    copies = []
    for target, source in runs((axis.cells(outputs),), axis.length, mode):
        places = range(target.start, target.stop)
        cells = range(axis.length)[source]
        if cells.step == 1 and len(cells) == len(places):
            copies.append((places[0], cells[0], len(places)))
        else:
            copies += [(place, cells[number % len(cells)], 1) for number, place in enumerate(places)]
    targets, sources, lengths = np.array(copies, np.int64).reshape(-1, 3).T * pixel_cells
    filled = (int(targets.min()), int((targets + lengths).max())) if copies else (0, 0)
    reach = (0, int((sources + lengths).max(initial=1)) - 1)
    return OffsetTable(targets, sources, lengths), reach, filled


# The kernel.


@kernel
def _stencil_kernel(
    code: Code,
    x: Memory,
    fill: Memory,
    ring: Memory,
    between: Memory,
    out: Memory,
    flag: Memory,
    planes: TableRows,
    lines: TableRows,
    runs: TableRows,
    weights: Memory,
    columns: TableRows,
    vectors: TableRows,
    first_weights: Memory,
    first_vectors: TableRows,
    pitch: Value,
    height: Value,
    x_step: Value,
    out_step: Value,
    *,
    first: Sweep | None,
    last: Sweep,
    adds: bool,
) -> None:
    """Slide the window over each plane.

    With two sweeps, the `first` goes down the columns and leaves its lines in `between`, and the `last` goes along
    those lines. With `adds`, a filter's later channels add to what its first channel stored.
    """
    down = first or last
    watched = None if last.combine == "max" else flag
    for x_at, out_at, weights_at, channel in planes:
        copied = {"lines": code.index(0)}
        for nominal_top in code.loop(0, height, down.rows, carrying=copied):
            top = nominal_top.min(height - down.rows)  # The last block overlaps the one before.
            start = top * down.stride
            for line in code.loop(copied["lines"], start + down.reach):
                slot, source, is_padding = lines.row(line)
                _copy_line(code, x + (x_at + source), is_padding, fill, ring + slot, runs)
            copied["lines"] = start + down.reach
            next_line = x + (x_at + lines.row(start + (down.reach - 1))[1] + x_step)

            def in_ring(line: Value, start: Value = start) -> Memory:
                return ring + lines[start + line]

            def in_between(line: Value) -> Memory:
                return between + line * pitch

            if first:
                for _, block in _blocks(code, first, first_vectors):
                    sums = _sums(code, first, block, in_ring, first_weights, None)
                    _store(code, sums, block, [in_between(code.index(row)) for row in range(first.rows)], None)
            targets = [out + (out_at + (top + row) * out_step) for row in range(last.rows)]
            for number, block in _blocks(code, last, vectors):
                _prefetch(next_line + number * (code.lanes * last.step), x_step, down, code.lanes * last.step)
                sums = _sums(code, last, block, in_between if first else in_ring, weights + weights_at, columns)
                branches = code.either(code.index(0) < channel) if adds else [False]
                for is_later_channel in branches:
                    _store(code, sums, block, targets, watched, nominal_top - top if is_later_channel else None)


def _copy_line(code: Code, line: Memory, is_padding: Value, fill: Memory, slot: Memory, runs: TableRows) -> None:
    """Copy one line of the input into its slot of the ring, or fill the slot if the line is padding."""
    for target_at, source_at, length in runs:
        target = slot + target_at
        cells = line + source_at
        for from_input in code.either(is_padding < 1):
            for is_short in code.either(length < code.lanes):
                mask = code.mask(length) if is_short else None
                for nominal_place in code.loop(0, length, code.lanes):
                    place = code.index(0) if is_short else nominal_place.min(length - code.lanes)
                    target.store(place, cells.vector(place, mask) if from_input else fill.splat(), mask)


def _prefetch(lines: Memory, line_stride: Value, sweep: Sweep, cells_per_vector: int) -> None:
    """Prefetch a piece of the next lines while the present ones are worked on."""
    if sweep.stride * sweep.step > _MAX_PREFETCHED:
        return
    for row in range(sweep.rows * sweep.stride):
        line = lines + line_stride * row
        for at in range(0, sweep.vectors * cells_per_vector, lines.cache_line):
            line.prefetch(at)


def _blocks(code: Code, sweep: Sweep, vectors: TableRows) -> Iterator[tuple[Value, Vectors]]:
    """Loop over the blocks of a line. Yield the number of each block's first vector, and its rows of the table."""
    for first in code.loop(0, vectors.count, sweep.vectors):
        yield first, [vectors.row(first + vector) for vector in range(sweep.vectors)]


def _sums(
    code: Code,
    sweep: Sweep,
    block: Vectors,
    line_at: Callable[[Value], Memory],
    weights: Memory,
    columns: TableRows | None,
) -> Sums:
    """Emit the sums of one block of outputs. `columns` holds the offsets of the window's columns, if it has several."""
    keys = [(row, vector) for row in range(sweep.rows) for vector in range(sweep.vectors)]

    def band(first_tap: Value, taps: int) -> Sums:
        # For each line, these are the rows of outputs that read it, each with its tap.
        readers: dict[int, list[tuple[int, int]]] = {}
        for row, tap in product(range(sweep.rows), range(taps)):
            readers.setdefault(row * sweep.stride + tap * sweep.dilation, []).append((row, tap))
        lines = {number: line_at(first_tap * sweep.dilation + number) for number in sorted(readers)}
        sums = dict.fromkeys(keys, code.constant(-float("inf") if sweep.combine == "max" else 0))
        column_loop = code.loop(0, columns.count, carrying=sums) if columns else [code.index(0)]
        for column in column_loop:
            column_weights = weights + (column * sweep.kernel_height + first_tap)
            weight_of = cache(column_weights.splat)
            places = [entry[0] + columns[column] if columns else entry[0] for entry in block]
            for (number, line), (vector, at) in product(lines.items(), enumerate(places)):
                cells = _load(code, sweep, line + at)
                for row, tap in readers[number]:
                    if sweep.combine in ("max", "sum"):
                        sums[row, vector] = _combine(sweep, sums[row, vector], cells)
                    else:
                        sums[row, vector] = sums[row, vector].plus_product(cells, weight_of(tap))
        return sums

    banded_taps = max(0, sweep.kernel_height - 3) // _BAND * _BAND
    sums = band(code.index(banded_taps), sweep.kernel_height - banded_taps)
    if banded_taps:
        for first_tap in code.loop(0, banded_taps, _BAND, carrying=sums):
            sums.update({key: _combine(sweep, sums[key], band_sum) for key, band_sum in band(first_tap, _BAND).items()})
    return sums


def _load(code: Code, sweep: Sweep, cells: Memory) -> Value:
    if not sweep.picks:
        return cells.vector()
    return cells.vector(lanes=(max(sweep.picks) // code.lanes + 1) * code.lanes).pick(sweep.picks)


def _combine(sweep: Sweep, a: Value, b: Value) -> Value:
    """Return the sum or the maximum. A NaN wins a maximum."""
    return a.maximum(b) if sweep.combine == "max" else a + b


def _store(
    code: Code, sums: Sums, block: Vectors, targets: list[Memory], flag: Memory | None, repeated: Value | None = None
) -> None:
    """Store a block's sums. If `repeated` is given, add them to what is there instead.

    The first `repeated` rows then get nothing, because the block before has already added them.
    """
    for masks in code.masks(*(count for _, _, count in block)):
        totals = []
        for (row, vector), total in sums.items():
            if repeated:
                total = targets[row].vector(block[vector][1], masks[vector]) + (repeated < row + 1).choose(total, 0)
            targets[row].store(block[vector][1], total, masks[vector])
            totals.append(total)
        if flag:
            raise_unless_finite(code, flag, totals)
