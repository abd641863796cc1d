"""The kernels of winograd.py: its three transforms, and the 16 products between them."""

from collections.abc import Callable
from functools import partial, reduce

from convcli.engine.compiled.llvm import Code, Memory, Rows, Value, kernel
from convcli.engine.compiled.product import Block, block_sums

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
