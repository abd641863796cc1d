"""3x3 layers by Winograd's F(2x2, 3x3), which needs 16 multiplications for 2x2 outputs where im2col needs 36.

Each *Winograd tile* of 4x4 inputs, and each kernel, is transformed into 16 values. Then 16 matrix products sum over the
channels, and a last transform gives the 2x2 outputs. (A `Tile` is something else: the block of the output that one
thread computes. It holds many Winograd tiles.)

An input cell is thus multiplied by the whole kernel, and all but its own weight must cancel. That is as accurate as
im2col, unless a cell that dwarfs the others lies under a weight that is nearly 0. So the weights must be of similar
sizes, and a window with such a cell, a NaN or an infinity is computed directly. Packed int16 needs none of these
checks, because its transforms are exact.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial, reduce
from itertools import chain, pairwise
from math import prod

import numpy as np

from convcli.engine.arrays import Array, Scratch
from convcli.engine.backend import Backend, Kernels
from convcli.engine.convolution import Filters
from convcli.engine.patches import PaddedInput, PatchCells
from convcli.engine.tiles import Tile, interleaved
from convcli.engine.workers import CORES
from convcli.geometry import Shape, ceil_div
from convcli.native import gemm, tiles
from convcli.native.gemm import INT32, RegisterBlock, pack_panels, panels_shape, whole_sums
from convcli.native.llvm import Code, Memory, TableRows, Value
from convcli.native.operations import Operations
from convcli.native.program import from_weights, kernel, planner
from convcli.native.tables import OffsetTable, cell_strides, check_bounds, grid_table, offsets, reach_of
from convcli.native.tiles import Epilogue, EpilogueForm

_WINOGRAD_TILES_AT_ONCE = 72
_MAX_MAGNITUDE = 1e18  # The product of two such numbers still fits a float32.
_FAINT = 2.0**-20  # A weight this far below its kernel's largest counts as nearly 0.
_MAX_FAINT_SHARE = 1 / 8
_MIN_TAP_SHARE = 1 / 100  # Each tap must have this share of a filter's summed magnitudes. An even share is 1/9.
_MAX_SHARE = 1 / 8  # A cell dwarfs the others if it has more than this share of its window's summed magnitudes.
_SECONDS_PER_VECTOR = 3e-10  # for one multiply-add of whole vectors, with its share of the transforms

TransformMatrix = list[list[Value]]
"""A small square matrix of vectors, as a list of rows."""


def is_worthwhile(source: PaddedInput, filters: Filters, region: Tile) -> bool:
    """Tell whether the layer is 3x3 with stride 1, and large enough to repay the transforms."""
    geometry = source.geometry
    fits = geometry.size == (3, 3) and all(axis.stride == axis.dilation == 1 for axis in geometry)
    if not fits or filters.groups > 1:
        return False
    winograd_tiles = len(region.images) * prod(ceil_div(side, 2) for side in geometry.outputs)
    recorder = planner()
    min_tiles = 16 if recorder and not recorder.is_placeholder(filters.weights) else 24  # Are they transformed once?
    is_large = min(filters.weights.shape[:2]) >= 32 and filters.weights.shape[1] <= 4096 and winograd_tiles >= min_tiles
    return is_large and region.shape[2:] == geometry.outputs and min(geometry.outputs) > 3


def forward(source: PaddedInput, filters: Filters, region: Tile) -> Backend | None:
    """Return the Winograd backend, or None if the sizes of the weights are known to be too uneven."""
    dtype = gemm.sums_type(source)
    block = RegisterBlock.for_columns(1, len(filters.weights), dtype)
    recorder = planner()
    flag = recorder.flag() if recorder and dtype != INT32 else None
    col_W = gemm.as_matrices(filters)
    if dtype == INT32:
        col_W = gemm.pack_integers(col_W, -2, source.dtype)
    are_uneven = np.zeros(1, np.int64)
    is_variable = recorder and flag is not None and recorder.is_placeholder(col_W)
    kernels = _transformed_weights(col_W, block, dtype, flag if is_variable and flag is not None else are_uneven)
    if are_uneven[0]:
        return None

    def run(tile: Tile, scratch: Scratch, out: Array, operations: Operations, flag: Array) -> None:
        # An odd side gets one more row or column, which is computed and not stored.
        even_sides = (range(side.start, side.stop + len(side) % 2) for side in tile.sides)
        cells: PatchCells = [(axis.cells(side),) for axis, side in zip(source.geometry, even_sides, strict=True)]
        pairs = 2 if dtype == INT32 else 0
        x = tiles.read(source, filters.inputs_of(tile), cells, scratch, interleaved(4), channel_multiple=pairs)
        if pairs:
            x = np.moveaxis(np.moveaxis(x, 1, -1).view(INT32), -1, 1)
        panels = kernels[tile.channels.start // block.width :]
        tiles.write(out, operations, scratch, dtype, partial(_run_kernel, x, panels, block, scratch, flag))

    winograd_tiles = len(region.images) * prod(ceil_div(side, 2) for side in region.shape[2:])
    seconds = winograd_tiles * kernels.size / block.lanes * _SECONDS_PER_VECTOR

    def items() -> Sequence[Tile]:
        return _cut_into_items(region, block, tiles.item_count(seconds, 0), winograd_tiles)

    direct = None if dtype == INT32 else cache(lambda: gemm.forward(source, filters, region))
    max_tile, worker_bytes = gemm.plan_tile(source.geometry, filters, region.shape, dtype)
    worker_bytes = 2 * worker_bytes + 80 * _WINOGRAD_TILES_AT_ONCE * (filters.weights.shape[1] + block.width)
    name = f"winograd{gemm.packing_name(source)}"
    work = Kernels(run, items, seconds, flag, direct)
    return tiles.as_backend(name, dtype, work, max_tile, worker_bytes, filters.per_group, interleaved(4))


def _cut_into_items(region: Tile, block: RegisterBlock, count: int, winograd_tiles: int) -> Sequence[Tile]:
    """Cut a layer between Winograd tiles. Each item reads all its weights, so a small layer has its filters cut."""
    images, filters, height, width = region.shape
    rounds = ceil_div(winograd_tiles, _WINOGRAD_TILES_AT_ONCE)
    if rounds > 1:
        rounds = ceil_div(rounds, CORES) * CORES
    parts = tiles.by_positions(
        Tile.whole((images, filters, ceil_div(height, 2), ceil_div(width, 2))), min(rounds, max(count, 128))
    )
    panels = ceil_div(filters, block.width)
    cuts = min(panels, ceil_div(count, 2 * len(parts)))
    starts = [number * panels // cuts * block.width for number in range(cuts + 1)]

    def outputs(side: range, axis: int) -> range:
        return region[axis][2 * side.start : 2 * side.stop]

    return [
        Tile((part.images, region.channels[start:stop], outputs(part[2], 2), outputs(part[3], 3)))
        for start, stop in pairwise(starts)
        for part in parts
    ]


def _transformed_weights(col_W: Array, block: RegisterBlock, dtype: np.dtype, are_uneven: Array) -> Array:
    """Return the transformed weights as (panels, 16 * channels, width).

    The flag `are_uneven` is raised if some filter has a tap that is weak across its channels, or many faint weights.
    """
    channels, filters = col_W.shape[-2:]
    width = block.width
    shape = panels_shape(1, 16 * channels, filters, block)[1:]

    def work(kernels: Array, number: int, scratch: Scratch) -> None:
        weights = col_W[..., number * width : (number + 1) * width]
        is_in_place = weights.shape[-1] == width and weights.strides[-1] == weights.itemsize and weights.flags.aligned
        if not is_in_place or weights.dtype != dtype:
            panel = scratch.array("panels", (1, 1, 9 * channels, width), dtype)
            pack_panels(weights, panel)
            weights = panel.reshape(1, 3, 3, channels, width)
        taps = grid_table((3, 3), cell_strides(weights)[1:3])
        channel_stride = cell_strides(weights)[3]
        weights = check_bounds(weights, taps.reach, reach_of(channels, channel_stride), reach_of(width))
        target = check_bounds(kernels[number], reach_of(16 * channels * width))
        max_faint = np.array(9 * channels * _MAX_FAINT_SHARE, dtype)
        _weights_kernel(dtype, weights, taps, channel_stride, target, are_uneven, max_faint, channels, width=width)

    return from_weights(col_W, shape, dtype, range(shape[0]), work)


def _run_kernel(
    x: Array, kernels: Array, block: RegisterBlock, scratch: Scratch, flag: Array, out: Array, epilogue: Epilogue
) -> None:
    """Fill `out`, or raise the flag if a window's result may be inaccurate."""
    images, filters, height, width = out.shape
    channels = x.shape[1]
    lanes = block.lanes
    x_strides = cell_strides(x)
    out_strides = cell_strides(out)
    winograd_tiles = _winograd_tile_table(
        (images, height, width), (x_strides[0], *x_strides[2:]), (out_strides[0], *out_strides[2:])
    )
    rounds = ceil_div(winograd_tiles.count, _WINOGRAD_TILES_AT_ONCE)
    block = block.for_rows(ceil_div(winograd_tiles.count, rounds))
    at_once = ceil_div(winograd_tiles.count, rounds * block.rows) * block.rows
    # A spare vector here and there keeps the 16 matrices, and their rows, from competing for the same cache lines.
    pitch = (ceil_div(channels, lanes) | 1) * lanes
    inputs = scratch.array("col", (16, at_once * pitch + lanes), x.dtype)
    sums = scratch.array("sums", (16, at_once * block.width + lanes), x.dtype)
    _winograd_kernel(
        x.dtype,
        check_bounds(
            x, winograd_tiles.reaches[0], reach_of(4, x_strides[2]), reach_of(4, x_strides[3]), reach_of(channels)
        ),
        check_bounds(kernels, reach_of(ceil_div(filters, block.width) * block.width * 16 * channels)),
        check_bounds(out, winograd_tiles.reaches[1], reach_of(filters)),
        inputs,
        sums,
        flag,
        epilogue.operands,
        epilogue.tables,
        winograd_tiles,
        *x_strides[2:],
        channels,
        filters,
        at_once,
        pitch,
        block=block,
        epilogue=epilogue.form,
        in_blocks=gemm.is_summed_in_blocks(x.dtype, channels),
    )


@lru_cache(32)
def _winograd_tile_table(shape: Shape, x_strides: Shape, out_strides: Shape) -> OffsetTable:
    """Return, for each Winograd tile, its offset in the input and the offsets of its four outputs, last first.

    An output past an odd edge gets its neighbour's offset. It is stored first, so the neighbour then overwrites it.
    """
    images, height, width = shape
    starts = offsets(
        (images, ceil_div(height, 2), ceil_div(width, 2)), (x_strides[0], 2 * x_strides[1], 2 * x_strides[2])
    )
    places = offsets(shape, out_strides).reshape(shape)
    places = np.pad(places, ((0, 0), (0, height % 2), (0, width % 2)), "edge")
    table = OffsetTable(starts, *(places[:, row::2, column::2].ravel() for row in (1, 0) for column in (1, 0)))
    table.reaches[1] = int(places.min()), int(places.max())
    return table


# The compiled code: the three transforms, and the 16 matrix products between them.


def _along_both_axes(transform: Callable[..., list[Value]], matrix: TransformMatrix) -> list[Value]:
    """Apply a 1-D transform to the rows of a matrix and then to its columns. Return the values in row-major order."""
    across = [transform(*row) for row in matrix]
    down = [transform(*column) for column in zip(*across, strict=True)]
    return [value for row in zip(*down, strict=True) for value in row]


def _transform_operand(code: Code, transform: Callable[..., list[Value]], matrix: TransformMatrix) -> list[Value]:
    """Transform inputs or weights along both axes. The two halves of a packed int16 are transformed separately."""
    lane_type = code.dtype if code.dtype.kind == "f" else "int16"
    unpacked = [[cell.view(lane_type) for cell in row] for row in matrix]
    return [value.view(code.dtype) for value in _along_both_axes(transform, unpacked)]


@kernel
def _weights_kernel(
    code: Code,
    weights: Memory,
    places: TableRows,
    step: Value,
    out: Memory,
    are_uneven: Memory,
    max_faint: Memory,
    channels: Value,
    *,
    width: int,
) -> None:
    """Transform one panel of weights. The results are four times too large, so that integers need no division.

    For floats, it adds up each filter's magnitudes for each tap, and counts its faint weights.
    """
    matrix_stride = channels * width
    is_float = code.dtype.kind == "f"
    statistics = code.local(10 * width, code.dtype)
    for at in code.loop(0, 10 * width, code.lanes):
        statistics.store(at, code.constant(0))
    for channel in code.loop(0, channels):
        for left in code.loop(0, width, code.lanes):
            taps = [(weights + (channel * step + left)).vector(places[code.index(tap)]) for tap in range(9)]
            matrix = [taps[row * 3 : row * 3 + 3] for row in range(3)]
            values = _transform_operand(code, lambda a, b, c: [a + a, a + c + b, a + c - b, c + c], matrix)
            for index, value in enumerate(values):
                out.store(channel * width + left + matrix_stride * index, value)
            if is_float:
                for index, value in enumerate(_weight_statistics(code, taps)):
                    statistics.store(left + index * width, statistics.vector(left + index * width) + value)
    for first in range(0, width if is_float else 0, code.lanes):
        *magnitudes, faint_count = (statistics.vector(first + index * width) for index in range(10))
        total = reduce(Value.__add__, magnitudes)
        has_weak_tap = reduce(Value.min, magnitudes) < total * _MIN_TAP_SHARE
        is_huge = total.is_nan() | (total > _MAX_MAGNITUDE)
        with code.when((has_weak_tap | is_huge | (max_faint.splat() < faint_count)).any()):
            are_uneven[0] = 1


def _weight_statistics(code: Code, taps: list[Value]) -> list[Value]:
    """Return the magnitudes of a kernel's nine weights, followed by the number of faint ones."""
    sizes = [abs(tap) for tap in taps]
    floor = reduce(Value.max, sizes) * _FAINT
    return [*sizes, reduce(Value.__add__, [(size < floor).choose(code.constant(1), 0) for size in sizes])]


@kernel
def _winograd_kernel(
    code: Code,
    x: Memory,
    kernels: Memory,
    out: Memory,
    inputs: Memory,
    sums: Memory,
    flag: Memory,
    operands: list[Memory],
    tables: list[Memory],
    winograd_tiles: TableRows,
    down: Value,
    across: Value,
    channels: Value,
    filters: Value,
    at_once: Value,
    pitch: Value,
    *,
    block: RegisterBlock,
    epilogue: EpilogueForm,
    in_blocks: bool,
) -> None:
    """Convolve, `at_once` Winograd tiles at a time. `inputs` and `sums` each hold 16 matrices, with a row per tile."""
    width = block.width
    matrix_stride = at_once * pitch + code.lanes
    sums_stride = at_once * width + code.lanes
    for first in code.loop(0, winograd_tiles.count, at_once):
        count = at_once.min(winograd_tiles.count - first)
        with code.when(flag[0] < 1):
            for number in code.loop(0, count):
                corner = x + winograd_tiles[first + number]
                cells = [[corner + (down * row + across * column) for column in range(4)] for row in range(4)]
                _transform_inputs(code, cells, channels, inputs + number * pitch, matrix_stride, flag)
        # Once the flag is raised, the sums will be made again in another way.
        for first_filter in code.loop(0, (flag[0] < 1).choose(filters, 0), width):
            for index in code.loop(0, 16):
                panel = kernels + (first_filter * 16 + index * width) * channels
                for top in code.loop(0, count, block.rows):
                    rows = [
                        inputs + (index * matrix_stride + (top + row).min(count - 1) * pitch)
                        for row in range(block.rows)
                    ]
                    products = whole_sums(code, block, rows, lambda k: k, panel, channels, in_blocks)
                    for place, vector in enumerate(chain(*products)):
                        sums.store(index * sums_stride + top * width + place * code.lanes, vector)
            for number in code.loop(0, count):
                for left in code.loop(0, (filters - first_filter).min(width), code.lanes):
                    values = _transform_sums(code, sums + (number * width + left), sums_stride)
                    channel = first_filter + left
                    places = [place + channel for place in winograd_tiles.row(first + number)[1:]]
                    for (mask,) in code.masks(filters - channel):
                        epilogue.store(out, (operands, tables), values[::-1], channel, places, mask)


def _transform_inputs(
    code: Code, cells: list[list[Memory]], channels: Value, target: Memory, matrix_stride: Value, flag: Memory
) -> None:
    """Transform one Winograd tile of inputs, and raise the flag if one of its four windows is unsafe."""
    # For floats, track the maximum and the sum of each window's magnitudes. Integers are always safe.
    is_float = code.dtype.kind == "f"
    combiners = (Value.max, Value.__add__) if is_float else ()
    windows = range(4 if is_float else 0)
    sizes = {(combine, window): code.constant(0) for combine in combiners for window in windows}
    for nominal_channel in code.loop(0, channels, code.lanes, carrying=sizes):
        channel = nominal_channel.min(channels - code.lanes)  # The last vector overlaps the one before.
        matrix = [[cell.vector(channel) for cell in row] for row in cells]
        values = _transform_operand(code, lambda a, b, c, d: [a - c, b + c, c - b, b - d], matrix)
        for index, value in enumerate(values):
            target.store(channel + matrix_stride * index, value)
        for combine in combiners:
            magnitudes = [[abs(cell) for cell in row] for row in matrix]
            for window, size in enumerate(_along_both_axes(partial(_combine_by_threes, combine), magnitudes)):
                sizes[combine, window] = combine(size, sizes[combine, window])
    if is_float:
        unsafe = [_is_unsafe(code, sizes[Value.max, window], sizes[Value.__add__, window]) for window in windows]
        with code.when(reduce(Value.__or__, unsafe).any(), likely=False):
            flag[0] = 1


def _combine_by_threes(combine: Callable[[Value, Value], Value], a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    """Combine (a, b, c) and (b, c, d): the two windows along one side of a Winograd tile."""
    middle = combine(b, c)
    return [combine(a, middle), combine(middle, d)]


def _is_unsafe(code: Code, largest: Value, total: Value) -> Value:
    """Tell in some lane whether one cell dwarfs its window, or the window's magnitudes are huge or NaN."""
    for power in range(code.lanes.bit_length() - 1):
        total = total + total.pick([lane ^ 2**power for lane in range(code.lanes)])
    return (total * _MAX_SHARE < largest) | total.is_nan() | (total > _MAX_MAGNITUDE)


def _transform_sums(code: Code, sums: Memory, matrix_stride: Value) -> list[Value]:
    """Transform one Winograd tile's 16 sums into its four outputs, and divide out the weights' factor of 4."""
    matrix = [[sums.vector(matrix_stride * (4 * row + column)) for column in range(4)] for row in range(4)]
    values = _along_both_axes(lambda a, b, c, d: [a + b + c, b - c - d], matrix)
    return [value * 0.25 if code.dtype.kind == "f" else value >> 2 for value in values]
