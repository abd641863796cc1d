"""3x3 layers by Winograd's F(2x2, 3x3): 16 multiplications for each 2x2 outputs, where im2col needs 36.

Each square of 4x4 inputs and each kernel is transformed to 16 values, 16 matrix products sum the channels, and a last
transform gives the outputs. A cell is thereby multiplied by the whole kernel, not by its own weight alone, and the rest
must cancel. That is as accurate as im2col unless a cell that dwarfs the others lies under a weight that is nearly 0.
So the weights must be even, and a square with such a cell, a NaN or an infinity is computed directly.
"""

from collections.abc import Callable
from functools import cache, lru_cache, reduce
from math import prod

import numpy as np

from convcli.engine import workers
from convcli.engine.arrays import Array, Scratch, aligned
from convcli.engine.compiled import layer
from convcli.engine.compiled.llvm import Code, Memory, Rows, Value, kernel
from convcli.engine.compiled.product import Block, block_sums, pack, panels_shape
from convcli.engine.compiled.tables import Table, grid, inside, offsets, run_of, steps
from convcli.engine.convolution import Filters
from convcli.engine.path import Path
from convcli.engine.source import Source
from convcli.engine.tiles import Tile, interleaved
from convcli.geometry import Shape

_SQUARES_AT_ONCE = 54
_DEPTH_AT_ONCE = 128
_LARGEST = 1e18  # Products of two such numbers still fit.
_FAINT = 2.0**-20  # A weight this far below its kernel's largest hides a cell. A filter may have one.
_LARGEST_SHARE = 1 / 8  # of one cell, in the magnitudes of its square

Square = list[list[Value]]


def pays(source: Source, filters: Filters, region: Tile) -> bool:
    plan = source.plan
    fits = plan.size == (3, 3) and all(axis.stride == axis.dilation == 1 for axis in plan)
    if not fits or filters.groups > 1 or filters.exact or source.dtype != np.float32:
        return False
    squares = len(region.images) * prod(-(-side // 2) for side in plan.outputs)
    is_large = min(filters.weights.shape[:2]) >= 32 and filters.weights.shape[1] <= 4096 and squares >= 24
    return is_large and region.shape[2:] == plan.outputs and min(plan.outputs) > 3


def forward(source: Source, filters: Filters, region: Tile) -> Path | None:
    """None if the weights are too uneven."""
    block = Block.for_columns(1, len(filters.weights), source.dtype)
    if (kernels := _transformed(layer.as_matrices(filters), block)) is None:
        return None
    direct = cache(lambda: layer.forward(source, filters, region))

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        even = Tile((*tile[:2], *(range(side.start, side.stop + len(side) % 2) for side in tile.sides)))
        x, _ = layer.patch(source, filters.inputs_of(even), scratch, interleaved(4))
        out = layer.channels_last(target, tile.shape, source.dtype, scratch)
        unsafe = _convolve(x, kernels, out, block, scratch)
        scratch.known_finite = not unsafe.any()
        for image in () if scratch.known_finite else np.flatnonzero(unsafe.any(1)):
            first, last = np.flatnonzero(unsafe[image])[[0, -1]]
            part = Tile((tile.images[image : image + 1], tile.channels, tile[2][2 * first : 2 * last + 2], tile[3]))
            direct().compute(part, Scratch(), out[part.within(tile)])
        return layer.delivered(out, target)

    most, worker_bytes = layer.tile_shape(source.plan, filters, region.shape)
    worker_bytes = 2 * worker_bytes + 80 * _SQUARES_AT_ONCE * (filters.weights.shape[1] + block.width)
    return Path("winograd", source.dtype, compute, most, worker_bytes, filters.per_group)


def _transformed(col_W: Array, block: Block) -> Array | None:
    """(panels, 16 * channels, width)."""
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
        _transform_kernels(own.dtype, own, taps, step, target, measures[number], channels, width=width)

    workers.prepare(range(len(kernels)), work, share=kernels.nbytes > 2**20)
    by_tap, faint = measures[:, :9], measures[:, 9]
    total = by_tap.sum(1)
    is_even = (18 * by_tap.min(1) >= total) & (total < _LARGEST) & (faint <= 1)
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
    unsafe = scratch.array("unsafe", (squares.count + lanes,), x.dtype)
    _winograd(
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
    return np.asarray(unsafe[: squares.count].reshape(images, -(-high // 2), -1).any(2))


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


def _both_ways(transform: Callable[..., list[Value]], square: Square) -> list[Value]:
    across = [transform(*row) for row in square]
    down = [transform(*column) for column in zip(*across, strict=True)]
    return [value for row in zip(*down, strict=True) for value in row]


@kernel
def _transform_kernels(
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
    """`measures` gets each filter's magnitudes summed for each tap, and its number of faint weights."""
    half, matrix = code.constant(0.5), channels * width
    for at in code.loop(0, 10 * width, code.lanes):
        measures.store(at, code.constant(0))
    for channel in code.loop(0, channels):
        for left in code.loop(0, width, code.lanes):
            taps = [(weights + (channel * step + left)).vector(places[code.index(tap)]) for tap in range(9)]
            square = [taps[row * 3 : row * 3 + 3] for row in range(3)]
            values = _both_ways(lambda a, b, c: [a, (a + c + b) * half, (a + c - b) * half, c], square)
            for index, value in enumerate(values):
                out.store(channel * width + left + matrix * index, value)
            sizes = [abs(tap) for tap in taps]
            floor = reduce(Value.max, sizes) * _FAINT
            faint = reduce(Value.__add__, [(size < floor).choose(code.constant(1), 0) for size in sizes])
            for index, value in enumerate([*sizes, faint]):
                measures.store(left + index * width, measures.vector(left + index * width) + value)


@kernel
def _winograd(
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
    lanes, width = block.lanes, block.width
    inputs_apart, sums_apart = at_once * pitch + lanes, at_once * width + lanes

    def over_lanes(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
        for power in range(lanes.bit_length() - 1):
            vector = combine(vector, vector.pick([lane ^ 2**power for lane in range(lanes)]))
        return vector

    def transform_square(corner: Memory, target: Memory) -> Value:
        sizes = {"largest": code.constant(0), "total": code.constant(0)}
        for channel in code.loop(0, channels, lanes, carrying=sizes):
            mask, cells = code.mask(channels - channel), corner + channel
            square = [[cells.vector(down * row + across * column, mask) for column in range(4)] for row in range(4)]
            for index, value in enumerate(_both_ways(lambda a, b, c, d: [a - c, b + c, c - b, b - d], square)):
                target.store(channel + inputs_apart * index, value)
            magnitudes = [abs(cell) for row in square for cell in row]
            sizes["largest"] = reduce(Value.max, magnitudes).max(sizes["largest"])
            sizes["total"] += reduce(Value.__add__, magnitudes)
        largest, total = over_lanes(Value.max, sizes["largest"]), over_lanes(Value.__add__, sizes["total"])
        one = code.constant(1)
        return (total * _LARGEST_SHARE < largest).choose(one, (total < _LARGEST).choose(code.constant(0), one))

    def multiply(col: Memory, panel: Memory, target: Memory, count: Value) -> None:
        for start in code.loop(0, channels, _DEPTH_AT_ONCE):
            for top in code.loop(0, count, block.rows):
                rows = [col + (top + row).min(count - 1) * pitch for row in range(block.rows)]
                found = block_sums(code, block, rows, lambda k: k, panel, [start, channels.min(start + _DEPTH_AT_ONCE)])
                corner = target + top * width
                for is_first in code.either(start < 1):
                    for index, total in enumerate(vector for row in found for vector in row):
                        corner.store(index * lanes, total if is_first else total + corner.vector(index * lanes))

    def transform_sums(found: Memory, places: list[Value], first_filter: Value) -> None:
        for left in code.loop(0, (filters - first_filter).min(width), lanes):
            square = [[found.vector(left + sums_apart * (4 * row + column)) for column in range(4)] for row in range(4)]
            values = _both_ways(lambda a, b, c, d: [a + b + c, b - c - d], square)
            for (mask,) in code.masks(filters - first_filter - left):
                for place, value in zip(places, reversed(values), strict=True):
                    out.store(place + first_filter + left, value, mask)

    for first in code.loop(0, squares.count, at_once):
        count = at_once.min(squares.count - first)
        for number in code.loop(0, count):
            unsafe.store(first + number, transform_square(x + squares[first + number], inputs + number * pitch))
        for first_filter in code.loop(0, filters, width):
            for index in code.loop(0, 16):
                panel = kernels + (first_filter * 16 + index * width) * channels
                multiply(inputs + index * inputs_apart, panel, sums + index * sums_apart, count)
            for number in code.loop(0, count):
                transform_sums(sums + number * width, squares.row(first + number)[1:], first_filter)
