"""The way from one position's sums to its stored integers."""

from typing import NamedTuple

import numpy as np

from convcli.engine import rounding
from convcli.engine.arrays import Array, Readable
from convcli.engine.requantize import fitted
from convcli.engine.rounding import RULES, Step
from convcli.engine.tiles import Tile
from convcli.layers.layer import Layer


class Worked(NamedTuple):
    """Every array has a value for each channel."""

    accumulators: Array
    divisor: int | None
    """That of an average."""
    steps: list[Step]
    with_zero: Array
    activated: Array
    stored: Array


@np.errstate(all="ignore")
def worked(layer: Layer, xs: list[Readable], position: Tile) -> Worked:
    how = layer.requantization
    assert how is not None
    totals, counts = layer.accumulators(layer.sums(xs, position), position), layer.counts(position)
    rule, (multiplier, bits) = RULES[how.rounding], how.operands(position.slices[1])
    sums = totals.ravel()
    if not rule.floats:
        sums, multiplier, bits = sums.astype(object), multiplier.astype(object), bits.astype(object)
    count = None if counts is None else counts.ravel().astype(object)
    steps = list(rounding.steps(sums, multiplier, bits, rule, count))
    with_zero = rounding.as_integers(steps[-1].result).astype(object) + how.zero
    activated = how.activated(totals, position.slices[1], counts).ravel()
    stored = fitted(activated, how.word, how.overflow)
    return Worked(totals.ravel(), None if count is None else count.item(), steps, with_zero, activated, stored)


def bits_needed(low: int, high: int) -> int:
    """In two's complement."""
    return 1 + max((~low if low < 0 else 0).bit_length(), max(high, 0).bit_length())
