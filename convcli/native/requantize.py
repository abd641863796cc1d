"""Requantising a tile of sums as one compiled pass, which also measures the sums and counts the overflows.

The commands report those. Where nobody asks for them, requantising is just an operation of the kernel that sums.
"""

from functools import lru_cache
from math import lcm, prod

import numpy as np

from convcli.engine.arrays import Array, empty_in_order, memory_order
from convcli.engine.rounding import OVERFLOWS, Requantization, TileStatistics
from convcli.engine.tiles import planar
from convcli.geometry import ceil_div
from convcli.native import operations as ops
from convcli.native.llvm import Code, Memory, TableRows, Value, lanes_of
from convcli.native.operations import Chain
from convcli.native.program import kernel
from convcli.native.tables import OffsetTable, check_bounds, reach_of

_INT32 = np.dtype(np.int32)
_MIN_RUN = 256


def requantized(
    sums: Array, bias: Array | None, requantization: Requantization, largest_sum: int, channels: slice
) -> tuple[Array, TileStatistics]:
    """Add the bias to a tile of sums, which has these `channels`, and requantise it."""
    shape = sums.shape
    order = memory_order(sums)
    lanes = lanes_of(_INT32)
    is_interleaved = order != planar(len(shape)) or len(shape) == 2
    runs, period = _runs(shape, is_interleaved, lanes)
    # The overflow rule is applied here, so that the overflows can be counted.
    operation = ops.requantize(requantization._replace(overflow="error"), largest_sum, bias, ndim=2)
    chain, operands, _ = Chain.split([operation])
    operands = [operand[0, channels] if operand.size > 1 else operand.ravel() for operand in operands]
    operands = [check_bounds(np.tile(operand, period // len(operand)), reach_of(period)) for operand in operands]

    flat_sums = check_bounds(sums.transpose(order).ravel(), reach_of(sums.size))
    out = check_bounds(empty_in_order(shape, requantization.word.dtype, order), reach_of(sums.size))
    limits = np.array(requantization.word.extent, _INT32)
    # For each lane: the number of values that overflow, the minimum sum and the maximum sum.
    statistics = np.array([[0], [2**31 - 1], [-(2**31)]], _INT32).repeat(lanes, 1)
    options = {"chain": chain, "overflow": requantization.overflow, "is_interleaved": is_interleaved}
    _requantize(_INT32, flat_sums, out, operands, limits, statistics, runs, **options)
    overflows, minima, maxima = statistics.tolist()
    return out, TileStatistics(sum(overflows), (min(minima), max(maxima)))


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
    operands: list[Memory],
    limits: Memory,
    statistics_out: Memory,
    runs: TableRows,
    *,
    chain: Chain,
    overflow: str,
    is_interleaved: bool,
) -> None:
    low, high = limits.splat(0), limits.splat(1)

    # Each statistic is keyed by the function that combines its values.
    combiners = (Value.__add__, Value.min, Value.max)
    statistics = {combine: statistics_out.vector(row * code.lanes) for row, combine in enumerate(combiners)}

    def requantize_vector(at: Value, loaded: list[Value], mask: Value | None) -> None:
        without_bias = sums.vector(at, mask)
        total = without_bias + loaded[0]
        value = chain.apply(without_bias, loaded, ())
        stored = OVERFLOWS["saturate" if overflow == "error" else overflow](value, low, high)
        out.store(at, stored, mask)
        overflowed = (stored < value).choose(code.constant(1), 0) + (value < stored)
        for (combine, so_far), new in zip(statistics.items(), (overflowed, total, total), strict=True):
            statistics[combine] = mask.choose(combine(new, so_far), so_far) if mask else combine(new, so_far)

    def operands_at(at: Value, channel: Value) -> list[Value]:
        return [operand.load(at) if is_interleaved else operand.splat(channel) for operand in operands]

    for run in code.loop(0, runs.count, carrying=statistics):
        start, length, channel = runs.row(run)
        full_length = length & -code.lanes
        for at in code.loop(0, full_length, code.lanes, carrying=statistics):
            requantize_vector(start + at, operands_at(at, channel), None)
        for at in code.loop(full_length, length, code.lanes, carrying=statistics):
            requantize_vector(start + at, operands_at(at, channel), code.mask(length - at))
    for row, value in enumerate(statistics.values()):
        statistics_out.store(row * code.lanes, value)
