"""requantize.py in one pass, for sums and results of up to 32 bits."""

from functools import lru_cache
from math import lcm, prod

import numpy as np

from convcli.engine import rounding
from convcli.engine.arrays import Array, memory_order, ordered
from convcli.engine.compiled.llvm import Code, Memory, Rows, Value, kernel, lanes_of
from convcli.engine.compiled.tables import Table, inside, run_of
from convcli.engine.requantize import Requantization, Seen
from convcli.engine.rounding import OVERFLOWS, RULES, Rule
from convcli.engine.tiles import planar

_INT32 = np.dtype(np.int32)
_LEAST, _MOST = -(2**31), 2**31 - 1
_SHORTEST_RUN = 256


def applies(how: Requantization, largest_sum: int, channels: slice) -> bool:
    is_narrow = max(largest_sum, how.largest(largest_sum)) <= _MOST and how.word.extent[1] <= _MOST
    return is_narrow and rounding.fits_int64(largest_sum, how.operands(channels)[0])


def requantized(sums: Array, bias: Array, how: Requantization, channels: slice) -> tuple[Array, Seen]:
    order, lanes = memory_order(sums), lanes_of(_INT32)
    flat = np.ascontiguousarray(sums.transpose(order)).reshape(-1)
    by_lane = order != planar(sums.ndim) or sums.ndim == 2
    runs, period = _runs(sums.shape, by_lane, lanes)
    multiplier, bits = how.operands(channels)
    if multiplier.dtype.kind != "f":  # Processors multiply two 32-bit numbers far faster.
        multiplier = multiplier.astype(np.int32 if multiplier.max() <= _MOST else np.int64)
    operands = (bias.astype(_INT32), multiplier, rounding.useful_bits(bits))
    ends = [_LEAST if how.floor is None else how.floor, _MOST if how.ceiling is None else how.ceiling]
    constants = np.array([how.zero, *(min(max(end, _LEAST), _MOST) for end in ends), *how.word.extent], _INT32)
    out = ordered(sums.shape, how.word.dtype, order)
    seen = np.array([[0], [_MOST], [_LEAST]], _INT32).repeat(lanes, 1)
    _requantize(
        _INT32,
        inside(flat, run_of(out.size)),
        inside(out, run_of(out.size)),
        *(inside(np.tile(each, period // len(each)), run_of(period)) for each in operands),
        constants,
        seen,
        runs,
        rule=RULES[how.rounding],
        overflow=how.overflow,
        by_lane=by_lane,
    )
    return out, Seen(int(seen[0].sum()), (int(seen[1].min()), int(seen[2].max())))


@lru_cache(32)
def _runs(shape: tuple[int, ...], by_lane: bool, lanes: int) -> tuple[Table, int]:
    """Each run's start, length and channel, and after how many values the channels' operands repeat.

    A run is one plane or, `by_lane`, a whole number of interleaved pixels and of vectors.
    """
    size, channels = prod(shape), shape[1]
    period = lcm(channels, lanes) * -(-_SHORTEST_RUN // lcm(channels, lanes)) if by_lane else channels
    length = period if by_lane else prod(shape[2:])
    starts = np.arange(0, size, length)
    return Table(starts, np.minimum(length, size - starts), 0 if by_lane else starts // length % channels), period


@kernel
def _requantize(
    code: Code,
    sums: Memory,
    out: Memory,
    bias: Memory,
    multiplier: Memory,
    bits: Memory,
    constants: Memory,
    seen: Memory,
    runs: Rows,
    *,
    rule: Rule,
    overflow: str,
    by_lane: bool,
) -> None:
    zero, floor, ceiling, low, high = (constants.splat(index) for index in range(5))

    def finish(at: Value, operands: list[Value], mask: Value | None) -> list[Value]:
        total = sums.vector(at, mask) + operands[0]
        factor = operands[1] if rule.floats else operands[1].astype("int64")
        *_, last = rounding.steps(total if rule.floats else total.astype("int64"), factor, operands[2], rule)
        value = (last.result.astype("int32") + zero).max(floor).min(ceiling)
        out.store(at, OVERFLOWS[overflow](value, low, high), mask)
        return [code.constant(0) + (value < low) + (high < value), total, total]

    for start, length, channel in runs:
        for at in code.loop(0, length, code.lanes):
            operands = [each.own(at) if by_lane else each.splat(channel) for each in (bias, multiplier, bits)]
            for (mask,) in code.masks(length - at):
                found = finish(start + at, operands, mask)
                for row, join in enumerate((Value.__add__, Value.min, Value.max)):
                    before = seen.vector(row * code.lanes)
                    after = join(found[row], before)
                    seen.store(row * code.lanes, mask.choose(after, before) if mask else after)
