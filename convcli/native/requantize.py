"""The requantising of engine/rounding.py as one compiled pass, for sums and results of up to 32 bits."""

from collections.abc import Callable
from functools import lru_cache
from math import lcm, prod

import numpy as np

from convcli.engine import rounding
from convcli.engine.arrays import Array, empty_in_order, memory_order
from convcli.engine.rounding import OVERFLOWS, RULES, Requantization, RoundingRule, TileStatistics
from convcli.engine.tiles import planar
from convcli.geometry import ceil_div
from convcli.native.llvm import Code, Memory, TableRows, Value, kernel, lanes_of
from convcli.native.tables import OffsetTable, check_bounds, reach_of

_INT32 = np.dtype(np.int32)
_INT32_MIN = -(2**31)
_INT32_MAX = 2**31 - 1
_MIN_RUN = 256
_HIGH_BITS = 28  # A high word of this size can be rounded a second time within 32 bits.


def applies(requantization: Requantization, largest_sum: int, channels: slice) -> bool:
    """Tell whether the sums and results fit an int32, and the products an int64."""
    largest = max(largest_sum, requantization.largest(largest_sum), requantization.word.extent[1])
    return largest <= _INT32_MAX and rounding.fits_int64(largest_sum, requantization.operands(channels)[0])


def for_tiles(
    like: Array, bias: Array, requantization: Requantization, largest_sum: int, channels: slice
) -> Callable[[Array], tuple[Array, TileStatistics]]:
    """Return a function that adds the bias to a tile of sums and requantises it. Tiles must be shaped `like` this."""
    shape = like.shape
    order = memory_order(like)
    lanes = lanes_of(_INT32)
    rule = RULES[requantization.rounding]
    word = requantization.word
    is_interleaved = order != planar(len(shape)) or len(shape) == 2
    runs, period = _runs(shape, is_interleaved, lanes)

    multiplier, bits = requantization.operands(channels)
    if multiplier.dtype.kind != "f":  # Processors multiply two 32-bit numbers far faster.
        multiplier = multiplier.astype(np.int32 if multiplier.max() <= _INT32_MAX else np.int64)
    bits = rounding.useful_bits(bits)
    if rule.first and largest_sum * int(multiplier.max()) < 2 ** (31 + _HIGH_BITS):
        bits = np.minimum(bits, _HIGH_BITS + 2).astype(_INT32)
    operands = [
        check_bounds(np.tile(operand, period // len(operand)), reach_of(period))
        for operand in (bias.astype(_INT32), multiplier, bits)
    ]

    floor = _INT32_MIN if requantization.floor is None else requantization.floor
    ceiling = _INT32_MAX if requantization.ceiling is None else requantization.ceiling
    clamp = [min(max(limit, _INT32_MIN), _INT32_MAX) for limit in (floor, ceiling)]
    constants = np.array([requantization.zero, *clamp, *word.extent], _INT32)
    # For each lane: the number of values that overflow, the minimum sum and the maximum sum.
    initial_statistics = np.array([[0], [_INT32_MAX], [_INT32_MIN]], _INT32).repeat(lanes, 1)
    options = {"rule": rule, "overflow": requantization.overflow, "is_interleaved": is_interleaved}

    def requantize(sums: Array) -> tuple[Array, TileStatistics]:
        flat_sums = sums.transpose(order).ravel()
        out = empty_in_order(shape, word.dtype, order)
        statistics = initial_statistics.copy()
        check_bounds(flat_sums, reach_of(out.size))
        check_bounds(out, reach_of(out.size))
        _requantize(_INT32, flat_sums, out, *operands, constants, statistics, runs, **options)
        overflows, minima, maxima = statistics.tolist()
        return out, TileStatistics(sum(overflows), (min(minima), max(maxima)))

    return requantize


@lru_cache(32)
def _runs(shape: tuple[int, ...], is_interleaved: bool, lanes: int) -> tuple[OffsetTable, int]:
    """Cut a tile into runs. Return each run's start, length and channel, and the period of the per-channel operands.

    With planar channels, a run is one plane. With interleaved ones, it holds whole pixels and whole vectors.
    """
    size = prod(shape)
    channels = shape[1]
    if is_interleaved:
        unit = lcm(channels, lanes)
        length = period = unit * ceil_div(_MIN_RUN, unit)
    else:
        length = prod(shape[2:])
        period = channels
    starts = np.arange(0, size, length)
    run_channels = 0 if is_interleaved else starts // length % channels
    return OffsetTable(starts, np.minimum(length, size - starts), run_channels), period


@kernel
def _requantize(
    code: Code,
    sums: Memory,
    out: Memory,
    bias: Memory,
    multiplier: Memory,
    bits: Memory,
    constants: Memory,
    statistics_out: Memory,
    runs: TableRows,
    *,
    rule: RoundingRule,
    overflow: str,
    is_interleaved: bool,
) -> None:
    zero, floor, ceiling, low, high = (constants.splat(index) for index in range(5))

    # Each statistic is keyed by the function that combines its values.
    combiners = (Value.__add__, Value.min, Value.max)
    statistics = {combine: statistics_out.vector(row * code.lanes) for row, combine in enumerate(combiners)}

    def requantize_vector(at: Value, operands: list[Value], mask: Value | None) -> None:
        total = sums.vector(at, mask) + operands[0]
        factor = operands[1] if rule.floats else operands[1].astype("int64")
        *_, last = rounding.steps(total if rule.floats else total.astype("int64"), factor, operands[2], rule)
        value = (last.result.astype("int32") + zero).max(floor).min(ceiling)
        stored = OVERFLOWS["saturate" if overflow == "error" else overflow](value, low, high)
        out.store(at, stored, mask)
        overflowed = (stored < value).choose(code.constant(1), 0) + (value < stored)
        for (combine, so_far), new in zip(statistics.items(), (overflowed, total, total), strict=True):
            statistics[combine] = mask.choose(combine(new, so_far), so_far) if mask else combine(new, so_far)

    def operands(at: Value, channel: Value) -> list[Value]:
        return [operand.load(at) if is_interleaved else operand.splat(channel) for operand in (bias, multiplier, bits)]

    for run in code.loop(0, runs.count, carrying=statistics):
        start, length, channel = runs.row(run)
        full_length = length & -code.lanes
        for at in code.loop(0, full_length, code.lanes, carrying=statistics):
            requantize_vector(start + at, operands(at, channel), None)
        for at in code.loop(full_length, length, code.lanes, carrying=statistics):
            requantize_vector(start + at, operands(at, channel), code.mask(length - at))
    for row, value in enumerate(statistics.values()):
        statistics_out.store(row * code.lanes, value)
