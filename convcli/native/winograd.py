"""3x3 layers by Winograd's F(2x2, 3x3): 16 multiplications for each 2x2 outputs, where im2col needs 36.

Each square of 4x4 inputs and each kernel is transformed to 16 values, 16 matrix products sum the channels, and a last
transform gives the outputs. A cell is thereby multiplied by the whole kernel, not by its own weight alone, and the rest
must cancel. That is as accurate as im2col unless a cell that dwarfs the others lies under a weight that is nearly 0.
So the weights must be even, and a window with such a cell, a NaN or an infinity is computed directly. Pairs of
short integers need no such care: their transforms are exact.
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
from convcli.geometry import Shape
from convcli.native import gemm
from convcli.native.gemm import Block, block_sums, pack, panels_shape
from convcli.native.llvm import Code, Memory, Rows, Value, kernel
from convcli.native.tables import Table, grid, inside, offsets, run_of, steps

_SQUARES_AT_ONCE = 72


def pays(source: PaddedInput, filters: Filters, region: Tile) -> bool:
    geometry = source.geometry
    fits = geometry.size == (3, 3) and all(axis.stride == axis.dilation == 1 for axis in geometry)
    if not fits or filters.groups > 1:
        return False
    squares = len(region.images) * prod(-(-side // 2) for side in geometry.outputs)
    is_large = min(filters.weights.shape[:2]) >= 32 and filters.weights.shape[1] <= 4096 and squares >= 24
    return is_large and region.shape[2:] == geometry.outputs and min(geometry.outputs) > 3


def forward(source: PaddedInput, filters: Filters, region: Tile) -> Backend | None:
    """None if the weights are too uneven."""
    block = Block.for_columns(1, len(filters.weights), source.dtype)
    if (
        kernels := filters.once(("winograd", block), lambda: _transformed_weights(gemm.as_matrices(filters), block))
    ) is None:
        return None
    direct = cache(lambda: gemm.forward(source, filters, region))

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        even = Tile((*tile[:2], *(range(side.start, side.stop + len(side) % 2) for side in tile.sides)))
        x, _ = gemm.patch(source, filters.inputs_of(even), scratch, interleaved(4))
        out = gemm.channels_last(target, tile.shape, source.dtype, scratch)
        unsafe = _convolve(x, kernels, out, block, scratch)
        scratch.known_finite = not unsafe.any()
        for image in () if scratch.known_finite else np.flatnonzero(unsafe.any(1)):
            first, last = np.flatnonzero(unsafe[image])[[0, -1]]
            part = Tile((tile.images[image : image + 1], tile.channels, tile[2][2 * first : 2 * last + 2], tile[3]))
            direct().compute(part, Scratch(), out[part.within(tile)])
        return gemm.delivered(out, target)

    most, worker_bytes = gemm.gemm_tile(source.geometry, filters, region.shape)
    worker_bytes = 2 * worker_bytes + 80 * _SQUARES_AT_ONCE * (filters.weights.shape[1] + block.width)
    return Backend("winograd", source.dtype, compute, most, worker_bytes, filters.per_group)


def _transformed_weights(col_W: Array, block: Block) -> Array | None:
    """(panels, 16 * channels, width), if no tap is weak across a filter and no filter has two faint weights."""
    (channels, filters), width = col_W.shape[-2:], block.width
    kernels = aligned(panels_shape(1, 16 * channels, filters, block)[1:], col_W.dtype)
    measures = np.empty((len(kernels), 10, block.width), col_W.dtype)

    def work(number: int, scratch: Scratch) -> None:
        own = col_W[..., number * width : (number + 1) * width]
        if own.shape[-1] < width or own.strides[-1] != own.itemsize or not own.flags.aligned:
            panel = scratch.array("panels", (1, 1, 9 * channels, width), own.dtype)
            pack(own, panel)
            own = panel.reshape(1, 3, 3, channels, width)
        taps, step = grid((3, 3), steps(own)[1:3]), steps(own)[3]
        own = inside(own, taps.reach, run_of(channels, step), run_of(width))
        target = inside(kernels[number], run_of(16 * channels * width))
        transform_kernels(own.dtype, own, taps, step, target, measures[number], channels, width=width)

    workers.prepare(range(len(kernels)), work, share=kernels.nbytes > 2**20)
    if kernels.dtype.kind != "f":
        return kernels
    by_tap, faint = measures[:, :9], measures[:, 9]
    total = by_tap.sum(1)
    is_even = (18 * by_tap.min(1) >= total) & (total < LARGEST) & (faint <= 1)
    return kernels if is_even.all() else None


def _convolve(x: Array, kernels: Array, out: Array, block: Block, scratch: Scratch) -> Array:
    """Fill `out`, and say which rows of squares of each image are unsafe."""
    (images, filters, high, wide), channels, lanes = out.shape, x.shape[1], block.lanes
    x_steps, out_steps = steps(x), steps(out)
    squares = _squares((images, high, wide), (x_steps[0], *x_steps[2:]), (out_steps[0], *out_steps[2:]))
    rounds = -(-squares.count // _SQUARES_AT_ONCE)
    at_once = -(-squares.count // (rounds * block.rows)) * block.rows
    # A spare vector here and there keeps the 16 matrices from competing for the same lines of the cache.
    pitch = -(-channels // lanes) * lanes
    inputs = scratch.array("col", (16, at_once * pitch + lanes), x.dtype)
    sums = scratch.array("sums", (16, at_once * block.width + lanes), x.dtype)
    unsafe = scratch.array("unsafe", (4 * squares.count + lanes,), x.dtype)
    convolve(
        x.dtype,
        inside(x, squares.reaches[0], run_of(4, x_steps[2]), run_of(4, x_steps[3]), run_of(channels)),
        inside(kernels, run_of(-(-filters // block.width) * block.width * 16 * channels)),
        inside(out, squares.reaches[1], run_of(filters)),
        inputs,
        sums,
        unsafe,
        squares,
        *x_steps[2:],
        channels,
        filters,
        at_once,
        pitch,
        block=block,
    )
    if x.dtype.kind != "f":
        return np.zeros((images, 1), bool)
    windows = unsafe[: 4 * squares.count].reshape(images, -(-high // 2), -1, 2, 2)
    if high % 2:
        windows[:, -1, :, 1] = 0
    if wide % 2:
        windows[:, :, -1, :, 1] = 0
    return np.asarray(windows.reshape(*windows.shape[:2], -1).any(2))


@lru_cache(32)
def _squares(shape: Shape, x_steps: Shape, out_steps: Shape) -> Table:
    """Where each square starts, and its four outputs, last first. One past an odd edge falls on its neighbour."""
    images, high, wide = shape
    starts = offsets((images, -(-high // 2), -(-wide // 2)), (x_steps[0], 2 * x_steps[1], 2 * x_steps[2]))
    places = offsets(shape, out_steps).reshape(shape)
    places = np.pad(places, ((0, 0), (0, high % 2), (0, wide % 2)), "edge")
    table = Table(starts, *(places[:, row::2, column::2].ravel() for row in (1, 0) for column in (1, 0)))
    table.reaches[1] = int(places.min()), int(places.max())
    return table


# The kernels of winograd.py: its three transforms, and the 16 products between them.


LARGEST = 1e18  # Products of two such numbers still fit.
_FAINT = 2.0**-20  # A weight this far below its kernel's largest hides a cell.
_LARGEST_SHARE = 1 / 8  # of one cell, in the magnitudes of its window
_DEPTH_AT_ONCE = 128

Square = list[list[Value]]


def _both_ways(transform: Callable[..., list[Value]], square: Square) -> list[Value]:
    across = [transform(*row) for row in square]
    down = [transform(*column) for column in zip(*across, strict=True)]
    return [value for row in zip(*down, strict=True) for value in row]


def _transformed(code: Code, transform: Callable[..., list[Value]], square: Square) -> list[Value]:
    """Of inputs or weights, where an integer cell is a pair of values."""
    own = code.dtype if code.dtype.kind == "f" else "int16"
    return [
        value.view(code.dtype) for value in _both_ways(transform, [[cell.view(own) for cell in row] for row in square])
    ]


@kernel
def transform_kernels(
    code: Code,
    weights: Memory,
    places: Rows,
    step: Value,
    out: Memory,
    measures: Memory,
    channels: Value,
    *,
    width: int,
) -> None:
    """They come out four times too large, which keeps integers whole.

    For floats, `measures` gets each filter's magnitudes summed for each tap, and its number of faint weights.
    """
    matrix = channels * width
    for at in code.loop(0, 10 * width, code.lanes):
        measures.store(at, code.constant(0))
    for channel in code.loop(0, channels):
        for left in code.loop(0, width, code.lanes):
            taps = [(weights + (channel * step + left)).vector(places[code.index(tap)]) for tap in range(9)]
            square = [taps[row * 3 : row * 3 + 3] for row in range(3)]
            values = _transformed(code, lambda a, b, c: [a + a, a + c + b, a + c - b, c + c], square)
            for index, value in enumerate(values):
                out.store(channel * width + left + matrix * index, value)
            for index, value in enumerate(_measured(code, taps) if code.dtype.kind == "f" else ()):
                measures.store(left + index * width, measures.vector(left + index * width) + value)


def _measured(code: Code, taps: list[Value]) -> list[Value]:
    sizes = [abs(tap) for tap in taps]
    floor = reduce(Value.max, sizes) * _FAINT
    return [*sizes, reduce(Value.__add__, [(size < floor).choose(code.constant(1), 0) for size in sizes])]


@kernel
def convolve(
    code: Code,
    x: Memory,
    kernels: Memory,
    out: Memory,
    inputs: Memory,
    sums: Memory,
    unsafe: Memory,
    squares: Rows,
    down: Value,
    across: Value,
    channels: Value,
    filters: Value,
    at_once: Value,
    pitch: Value,
    *,
    block: Block,
) -> None:
    """`inputs` and `sums` each hold 16 matrices, with a row for each of `at_once` squares."""
    width = block.width
    apart, sums_apart = at_once * pitch + code.lanes, at_once * width + code.lanes
    for first in code.loop(0, squares.count, at_once):
        count = at_once.min(squares.count - first)
        for number in code.loop(0, count):
            corner = x + squares[first + number]
            cells = [[corner + (down * row + across * column) for column in range(4)] for row in range(4)]
            for window, flag in enumerate(_transform_inputs(code, cells, channels, inputs + number * pitch, apart)):
                unsafe.store((first + number) * 4 + window, flag)
        for first_filter in code.loop(0, filters, width):
            for index in code.loop(0, 16):
                panel = kernels + (first_filter * 16 + index * width) * channels
                _multiply(code, block, inputs + index * apart, pitch, count, channels, panel, sums + index * sums_apart)
            for number in code.loop(0, count):
                targets = [out + (place + first_filter) for place in squares.row(first + number)[1:]]
                _transform_sums(code, sums + number * width, sums_apart, (filters - first_filter).min(width), targets)


def _transform_inputs(
    code: Code, cells: list[list[Memory]], channels: Value, target: Memory, apart: Value
) -> list[Value]:
    """For each of the square's four windows, it gives 1 if that is unsafe, and else 0."""
    joins, windows = ((Value.max, Value.__add__), range(4)) if code.dtype.kind == "f" else ((), range(0))
    sizes = {(join, window): code.constant(0) for join in joins for window in windows}
    for wanted in code.loop(0, channels, code.lanes, carrying=sizes):
        channel = wanted.min(channels - code.lanes)  # The last vector overlaps the one before.
        square = [[cell.vector(channel) for cell in row] for row in cells]
        for index, value in enumerate(_transformed(code, lambda a, b, c, d: [a - c, b + c, c - b, b - d], square)):
            target.store(channel + apart * index, value)
        for join in joins:
            magnitudes = [[abs(cell) for cell in row] for row in square]
            for window, size in enumerate(_both_ways(partial(_joined_by_threes, join), magnitudes)):
                sizes[join, window] = join(size, sizes[join, window])
    return [_is_unsafe(code, sizes[Value.max, window], sizes[Value.__add__, window]) for window in windows]


def _joined_by_threes(join: Callable[[Value, Value], Value], a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    middle = join(b, c)
    return [join(a, middle), join(middle, d)]


def _is_unsafe(code: Code, largest: Value, total: Value) -> Value:
    for power in range(code.lanes.bit_length() - 1):
        partners = [lane ^ 2**power for lane in range(code.lanes)]
        largest, total = largest.max(largest.pick(partners)), total + total.pick(partners)
    zero, one = code.constant(0), code.constant(1)
    return (total * _LARGEST_SHARE < largest).choose(one, (total < LARGEST).choose(zero, one))


def _multiply(
    code: Code, block: Block, col: Memory, pitch: Value, count: Value, depth: Value, panel: Memory, target: Memory
) -> None:
    for start in code.loop(0, depth, _DEPTH_AT_ONCE):
        for top in code.loop(0, count, block.rows):
            rows = [col + (top + row).min(count - 1) * pitch for row in range(block.rows)]
            found = block_sums(code, block, rows, lambda k: k, panel, [start, depth.min(start + _DEPTH_AT_ONCE)])
            corner = target + top * block.width
            for is_first in code.either(start < 1):
                for index, total in enumerate(vector for row in found for vector in row):
                    at = index * code.lanes
                    corner.store(at, total if is_first else total + corner.vector(at))


def _transform_sums(code: Code, sums: Memory, apart: Value, filters: Value, targets: list[Memory]) -> None:
    for left in code.loop(0, filters, code.lanes):
        square = [[sums.vector(left + apart * (4 * row + column)) for column in range(4)] for row in range(4)]
        values = _both_ways(lambda a, b, c, d: [a + b + c, b - c - d], square)
        for (mask,) in code.masks(filters - left):
            for target, value in zip(targets, reversed(values), strict=True):
                target.store(left, value * 0.25 if code.dtype.kind == "f" else value >> 2, mask)
