"""requantize.py in one pass, for sums and results of up to 32 bits."""

from collections.abc import Callable
from functools import lru_cache
from math import lcm, prod

import numpy as np

from convcli.engine import rounding
from convcli.engine.arrays import Array, memory_order, ordered
from convcli.engine.rounding import OVERFLOWS, RULES, Requantization, Rule, Seen
from convcli.engine.tiles import planar
from convcli.native.llvm import Code, Memory, Rows, Value, kernel, lanes_of
from convcli.native.tables import Table, inside, run_of

_INT32 = np.dtype(np.int32)
_LEAST, _MOST = -(2**31), 2**31 - 1
_SHORTEST_RUN = 256
_HIGH_BITS = 28  # A high word of this size is rounded a second time without leaving 32 bits.


def applies(how: Requantization, largest_sum: int, channels: slice) -> bool:
    is_narrow = max(largest_sum, how.largest(largest_sum)) <= _MOST and how.word.extent[1] <= _MOST
    return is_narrow and rounding.fits_int64(largest_sum, how.operands(channels)[0])


def for_tiles(
    like: Array, bias: Array, how: Requantization, largest_sum: int, channels: slice
) -> Callable[[Array], tuple[Array, Seen]]:
    """What requantises sums of this shape."""
    shape, order, lanes = like.shape, memory_order(like), lanes_of(_INT32)
    by_lane = order != planar(len(shape)) or len(shape) == 2
    runs, period = _runs(shape, by_lane, lanes)
    multiplier, bits = how.operands(channels)
    if multiplier.dtype.kind != "f":  # Processors multiply two 32-bit numbers far faster.
        multiplier = multiplier.astype(np.int32 if multiplier.max() <= _MOST else np.int64)
    bits = rounding.useful_bits(bits)
    if RULES[how.rounding].first and largest_sum * int(multiplier.max()) < 2 ** (31 + _HIGH_BITS):
        bits = np.minimum(bits, _HIGH_BITS + 2).astype(_INT32)
    operands = (bias.astype(_INT32), multiplier, bits)
    ends = [_LEAST if how.floor is None else how.floor, _MOST if how.ceiling is None else how.ceiling]
    constants = np.array([how.zero, *(min(max(end, _LEAST), _MOST) for end in ends), *how.word.extent], _INT32)
    repeated = [inside(np.tile(each, period // len(each)), run_of(period)) for each in operands]
    nothing_seen = np.array([[0], [_MOST], [_LEAST]], _INT32).repeat(lanes, 1)

    def requantized(sums: Array) -> tuple[Array, Seen]:
        flat, out, seen = sums.transpose(order).ravel(), ordered(shape, how.word.dtype, order), nothing_seen.copy()
        arrays = (inside(each, run_of(out.size)) for each in (flat, out))
        rules = {"rule": RULES[how.rounding], "overflow": how.overflow, "by_lane": by_lane}
        _requantize(_INT32, *arrays, *repeated, constants, seen, runs, **rules)
        misfits, least, greatest = seen.tolist()
        return out, Seen(sum(misfits), (min(least), max(greatest)))

    return requantized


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

    found = {join: seen.vector(row * code.lanes) for row, join in enumerate((Value.__add__, Value.min, Value.max))}

    def finish(at: Value, operands: list[Value], mask: Value | None) -> None:
        total = sums.vector(at, mask) + operands[0]
        factor = operands[1] if rule.floats else operands[1].astype("int64")
        *_, last = rounding.steps(total if rule.floats else total.astype("int64"), factor, operands[2], rule)
        value = (last.result.astype("int32") + zero).max(floor).min(ceiling)
        stored = OVERFLOWS["saturate" if overflow == "error" else overflow](value, low, high)
        out.store(at, stored, mask)
        changed = (stored < value).choose(code.constant(1), 0) + (value < stored)
        for (join, before), new in zip(found.items(), (changed, total, total), strict=True):
            found[join] = mask.choose(join(new, before), before) if mask else join(new, before)

    def operands(at: Value, channel: Value) -> list[Value]:
        return [each.own(at) if by_lane else each.splat(channel) for each in (bias, multiplier, bits)]

    for run in code.loop(0, runs.count, carrying=found):
        start, length, channel = runs.row(run)
        whole = length & -code.lanes
        for at in code.loop(0, whole, code.lanes, carrying=found):
            finish(start + at, operands(at, channel), None)
        for at in code.loop(whole, length, code.lanes, carrying=found):
            finish(start + at, operands(at, channel), code.mask(length - at))
    for row, value in enumerate(found.values()):
        seen.store(row * code.lanes, value)
