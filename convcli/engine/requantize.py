"""From exact sums to the words that hardware stores: factor, rounding, zero point, activation, overflow."""

from typing import NamedTuple

import numpy as np

from convcli.engine import rounding
from convcli.engine.arrays import Array, along_channels
from convcli.engine.rounding import OVERFLOWS, RULES, Factor
from convcli.engine.word_type import WordType


class Seen(NamedTuple):
    """What one tile showed."""

    misfits: int
    """How many values lay outside the word."""
    sums: tuple[int, int] | None = None
    """The least and the greatest accumulator."""


class Requantization(NamedTuple):
    word: WordType
    overflow: str
    rounding: str
    factor: Factor
    zero: int = 0
    floor: int | None = None
    ceiling: int | None = None
    """What the activation clamps to."""

    @property
    def clamp(self) -> tuple[int, int]:
        """The least and the greatest value that can be stored."""
        low, high = self.word.extent
        ends = low if self.floor is None else self.floor, high if self.ceiling is None else self.ceiling
        return (low, high) if self.overflow == "wrap" else (min(max(ends[0], low), high), max(min(ends[1], high), low))

    def operands(self, channels: slice) -> tuple[Array, Array]:
        return self.factor.of_channels(channels).operands(RULES[self.rounding])

    def largest(self, largest_sum: int) -> int:
        """A bound on the absolute values before they are clamped."""
        return int(largest_sum * float(self.factor.float64.max()) * (1 + 2**-20)) + 1 + abs(self.zero)

    def activated(self, sums: Array, channels: slice, count: Array | None = None) -> Array:
        """Everything but the overflow. `sums` are int64 and hold the bias; an average divides them by `count`."""
        multiplier, bits = (along_channels(each, sums) for each in self.operands(channels))
        values = rounding.scaled(sums, multiplier, bits, RULES[self.rounding], count)
        if max(abs(end or 0) for end in (self.zero, self.floor, self.ceiling)) >= 2**61:
            values = values.astype(object)
        values += self.zero
        if self.floor is not None:
            np.maximum(values, self.floor, out=values)
        if self.ceiling is not None:
            np.minimum(values, self.ceiling, out=values)
        return values


def fitted(whole: Array, word: WordType, overflow: str) -> Array:
    """Finite whole numbers of any type, saturated or wrapped into a word."""
    values = rounding.as_integers(whole)
    return OVERFLOWS[overflow](values.astype(object) if word.bits > 62 else values, *word.extent)
