"""3x3 layers by Winograd's F(2x2, 3x3), which needs 16 multiplications for 2x2 outputs where im2col needs 36.

Each *Winograd tile* of 4x4 inputs, and each kernel, is transformed into 16 values. Then 16 matrix products sum over the
channels, and a last transform gives the 2x2 outputs. (A `Tile` is something else: the block of the output that one
thread computes. It holds many Winograd tiles.)

An input cell is thus multiplied by the whole kernel, and all but its own weight must cancel. That is as accurate as
im2col, unless a cell that dwarfs the others lies under a weight that is nearly 0. So the weights must be of similar
sizes, and a window with such a cell, a NaN or an infinity is computed directly. Packed int16 needs none of these
checks, because its transforms are exact.
"""

from collections.abc import Callable
from functools import cache, lru_cache, partial, reduce
from math import prod

import numpy as np

from convcli.engine import workers
from convcli.engine.arrays import Array, Scratch, aligned
from convcli.engine.backend import Backend
from convcli.engine.convolution import Filters
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile, interleaved
from convcli.geometry import Shape, ceil_div
from convcli.native import gemm
from convcli.native.gemm import RegisterBlock, block_sums, pack_panels, panels_shape
from convcli.native.llvm import Code, Memory, TableRows, Value, kernel
from convcli.native.tables import OffsetTable, cell_strides, check_bounds, grid_table, offsets, reach_of

_WINOGRAD_TILES_AT_ONCE = 72
_DEPTH_AT_ONCE = 128
_MAX_MAGNITUDE = 1e18  # The product of two such numbers still fits a float32.
_FAINT = 2.0**-20  # A weight this far below its kernel's largest counts as nearly 0.
_MAX_SHARE = 1 / 8  # A cell dwarfs the others if it has more than this share of its window's summed magnitudes.

TransformMatrix = list[list[Value]]
"""A small square matrix of vectors, as a list of rows."""


def is_worthwhile(source: PaddedInput, filters: Filters, region: Tile) -> bool:
    """Tell whether the layer is 3x3 with stride 1, and large enough to repay the transforms."""
    geometry = source.geometry
    fits = geometry.size == (3, 3) and all(axis.stride == axis.dilation == 1 for axis in geometry)
    if not fits or filters.groups > 1:
        return False
    winograd_tiles = len(region.images) * prod(ceil_div(side, 2) for side in geometry.outputs)
    is_large = min(filters.weights.shape[:2]) >= 32 and filters.weights.shape[1] <= 4096 and winograd_tiles >= 24
    return is_large and region.shape[2:] == geometry.outputs and min(geometry.outputs) > 3


def forward(source: PaddedInput, filters: Filters, region: Tile) -> Backend | None:
    """Return the Winograd backend, or None if the sizes of the weights are too uneven."""
    block = RegisterBlock.for_columns(1, len(filters.weights), source.dtype)
    kernels = filters.once(("winograd", block), lambda: _transformed_weights(gemm.as_matrices(filters), block))
    if kernels is None:
        return None
    direct = cache(lambda: gemm.forward(source, filters, region))

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        even_tile = Tile((*tile[:2], *(range(side.start, side.stop + len(side) % 2) for side in tile.sides)))
        x, _ = gemm.read_patch(source, filters.inputs_of(even_tile), scratch, interleaved(4))
        out = gemm.output_buffer(target, tile.shape, source.dtype, scratch)
        unsafe = _run_kernel(x, kernels, out, block, scratch)
        scratch.known_finite = not unsafe.any()
        if not scratch.known_finite:
            # In each image, compute the rows from the first unsafe one to the last again, with GEMM.
            for image in np.flatnonzero(unsafe.any(1)):
                first, last = np.flatnonzero(unsafe[image])[[0, -1]]
                rows = tile[2][2 * first : 2 * last + 2]
                part = Tile((tile.images[image : image + 1], tile.channels, rows, tile[3]))
                direct().compute(part, Scratch(), out[part.within(tile)])
        return gemm.copy_to_target(out, target)

    max_tile, worker_bytes = gemm.plan_tile(source.geometry, filters, region.shape)
    worker_bytes = 2 * worker_bytes + 80 * _WINOGRAD_TILES_AT_ONCE * (filters.weights.shape[1] + block.width)
    return Backend("winograd", source.dtype, compute, max_tile, worker_bytes, filters.per_group)


def _transformed_weights(col_W: Array, block: RegisterBlock) -> Array | None:
    """Return the transformed weights as (panels, 16 * channels, width).

    The result is None if some filter has a tap that is weak across its channels, or has two weights that are nearly 0.
    """
    channels, filters = col_W.shape[-2:]
    width = block.width
    kernels = aligned(panels_shape(1, 16 * channels, filters, block)[1:], col_W.dtype)
    statistics = np.empty((len(kernels), 10, block.width), col_W.dtype)

    def work(number: int, scratch: Scratch) -> None:
        weights = col_W[..., number * width : (number + 1) * width]
        if weights.shape[-1] < width or weights.strides[-1] != weights.itemsize or not weights.flags.aligned:
            panel = scratch.array("panels", (1, 1, 9 * channels, width), weights.dtype)
            pack_panels(weights, panel)
            weights = panel.reshape(1, 3, 3, channels, width)
        taps = grid_table((3, 3), cell_strides(weights)[1:3])
        channel_stride = cell_strides(weights)[3]
        weights = check_bounds(weights, taps.reach, reach_of(channels, channel_stride), reach_of(width))
        target = check_bounds(kernels[number], reach_of(16 * channels * width))
        _weights_kernel(weights.dtype, weights, taps, channel_stride, target, statistics[number], channels, width=width)

    workers.prepare(range(len(kernels)), work, share=kernels.nbytes > 2**20)
    if kernels.dtype.kind != "f":
        return kernels
    magnitude_by_tap = statistics[:, :9]
    faint_count = statistics[:, 9]
    total = magnitude_by_tap.sum(1)
    is_even = (18 * magnitude_by_tap.min(1) >= total) & (total < _MAX_MAGNITUDE) & (faint_count <= 1)
    return kernels if is_even.all() else None


def _run_kernel(x: Array, kernels: Array, out: Array, block: RegisterBlock, scratch: Scratch) -> Array:
    """Fill `out`. Return a mask that says, for each image, which rows of Winograd tiles may be inaccurate."""
    images, filters, height, width = out.shape
    channels = x.shape[1]
    lanes = block.lanes
    x_strides = cell_strides(x)
    out_strides = cell_strides(out)
    winograd_tiles = _winograd_tile_table(
        (images, height, width), (x_strides[0], *x_strides[2:]), (out_strides[0], *out_strides[2:])
    )
    rounds = ceil_div(winograd_tiles.count, _WINOGRAD_TILES_AT_ONCE)
    at_once = ceil_div(winograd_tiles.count, rounds * block.rows) * block.rows
    # A spare vector here and there keeps the 16 matrices from competing for the same lines of the cache.
    pitch = ceil_div(channels, lanes) * lanes
    inputs = scratch.array("col", (16, at_once * pitch + lanes), x.dtype)
    sums = scratch.array("sums", (16, at_once * block.width + lanes), x.dtype)
    unsafe = scratch.array("unsafe", (4 * winograd_tiles.count + lanes,), x.dtype)
    _winograd_kernel(
        x.dtype,
        check_bounds(
            x, winograd_tiles.reaches[0], reach_of(4, x_strides[2]), reach_of(4, x_strides[3]), reach_of(channels)
        ),
        check_bounds(kernels, reach_of(ceil_div(filters, block.width) * block.width * 16 * channels)),
        check_bounds(out, winograd_tiles.reaches[1], reach_of(filters)),
        inputs,
        sums,
        unsafe,
        winograd_tiles,
        *x_strides[2:],
        channels,
        filters,
        at_once,
        pitch,
        block=block,
    )
    if x.dtype.kind != "f":
        return np.zeros((images, 1), bool)
    windows = unsafe[: 4 * winograd_tiles.count].reshape(images, ceil_div(height, 2), -1, 2, 2)
    # Windows past an odd edge give no output, so they do not count.
    if height % 2:
        windows[:, -1, :, 1] = 0
    if width % 2:
        windows[:, :, -1, :, 1] = 0
    return np.asarray(windows.reshape(*windows.shape[:2], -1).any(2))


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
    statistics: Memory,
    channels: Value,
    *,
    width: int,
) -> None:
    """Transform one panel of weights. The results are four times too large, so that integers need no division.

    For floats, `statistics` gets each filter's summed magnitudes for each tap, and its number of faint weights.
    """
    matrix_stride = channels * width
    for at in code.loop(0, 10 * width, code.lanes):
        statistics.store(at, code.constant(0))
    for channel in code.loop(0, channels):
        for left in code.loop(0, width, code.lanes):
            taps = [(weights + (channel * step + left)).vector(places[code.index(tap)]) for tap in range(9)]
            matrix = [taps[row * 3 : row * 3 + 3] for row in range(3)]
            values = _transform_operand(code, lambda a, b, c: [a + a, a + c + b, a + c - b, c + c], matrix)
            for index, value in enumerate(values):
                out.store(channel * width + left + matrix_stride * index, value)
            if code.dtype.kind == "f":
                for index, value in enumerate(_weight_statistics(code, taps)):
                    statistics.store(left + index * width, statistics.vector(left + index * width) + value)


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
    unsafe: Memory,
    winograd_tiles: TableRows,
    down: Value,
    across: Value,
    channels: Value,
    filters: Value,
    at_once: Value,
    pitch: Value,
    *,
    block: RegisterBlock,
) -> None:
    """Convolve, `at_once` Winograd tiles at a time. `inputs` and `sums` each hold 16 matrices, with a row per tile."""
    width = block.width
    matrix_stride = at_once * pitch + code.lanes
    sums_stride = at_once * width + code.lanes
    for first in code.loop(0, winograd_tiles.count, at_once):
        count = at_once.min(winograd_tiles.count - first)
        for number in code.loop(0, count):
            corner = x + winograd_tiles[first + number]
            cells = [[corner + (down * row + across * column) for column in range(4)] for row in range(4)]
            flags = _transform_inputs(code, cells, channels, inputs + number * pitch, matrix_stride)
            for window, flag in enumerate(flags):
                unsafe.store((first + number) * 4 + window, flag)
        for first_filter in code.loop(0, filters, width):
            for index in code.loop(0, 16):
                panel = kernels + (first_filter * 16 + index * width) * channels
                _multiply(
                    code,
                    block,
                    inputs + index * matrix_stride,
                    pitch,
                    count,
                    channels,
                    panel,
                    sums + index * sums_stride,
                )
            for number in code.loop(0, count):
                targets = [out + (place + first_filter) for place in winograd_tiles.row(first + number)[1:]]
                _transform_sums(code, sums + number * width, sums_stride, (filters - first_filter).min(width), targets)


def _transform_inputs(
    code: Code, cells: list[list[Memory]], channels: Value, target: Memory, matrix_stride: Value
) -> list[Value]:
    """Transform one Winograd tile of inputs. For each of its four windows, return 1 if it is unsafe and 0 if not."""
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
    return [_is_unsafe(code, sizes[Value.max, window], sizes[Value.__add__, window]) for window in windows]


def _combine_by_threes(combine: Callable[[Value, Value], Value], a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    """Combine (a, b, c) and (b, c, d): the two windows along one side of a Winograd tile."""
    middle = combine(b, c)
    return [combine(a, middle), combine(middle, d)]


def _is_unsafe(code: Code, largest: Value, total: Value) -> Value:
    """Return 1 if one cell dwarfs its window, or the window's magnitudes are huge or NaN. Otherwise return 0."""
    for power in range(code.lanes.bit_length() - 1):
        partners = [lane ^ 2**power for lane in range(code.lanes)]
        largest = largest.max(largest.pick(partners))
        total = total + total.pick(partners)
    zero = code.constant(0)
    one = code.constant(1)
    return (total * _MAX_SHARE < largest).choose(one, (total < _MAX_MAGNITUDE).choose(zero, one))


def _multiply(
    code: Code,
    block: RegisterBlock,
    col: Memory,
    pitch: Value,
    count: Value,
    depth: Value,
    panel: Memory,
    target: Memory,
) -> None:
    """Emit one of the 16 matrix products: `count` rows of `col` times `panel`, into `target`."""
    for start in code.loop(0, depth, _DEPTH_AT_ONCE):
        for top in code.loop(0, count, block.rows):
            rows = [col + (top + row).min(count - 1) * pitch for row in range(block.rows)]
            sums = block_sums(code, block, rows, lambda k: k, panel, [start, depth.min(start + _DEPTH_AT_ONCE)])
            corner = target + top * block.width
            for is_first in code.either(start < 1):
                for index, total in enumerate(vector for row in sums for vector in row):
                    at = index * code.lanes
                    corner.store(at, total if is_first else total + corner.vector(at))


def _transform_sums(code: Code, sums: Memory, matrix_stride: Value, filters: Value, targets: list[Memory]) -> None:
    """Transform one Winograd tile's 16 sums into its four outputs, and divide out the weights' factor of 4."""
    for left in code.loop(0, filters, code.lanes):
        matrix = [[sums.vector(left + matrix_stride * (4 * row + column)) for column in range(4)] for row in range(4)]
        values = _along_both_axes(lambda a, b, c, d: [a + b + c, b - c - d], matrix)
        for (mask,) in code.masks(filters - left):
            for target, value in zip(targets, reversed(values), strict=True):
                target.store(left, value * 0.25 if code.dtype.kind == "f" else value >> 2, mask)
