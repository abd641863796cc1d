"""The range of values that count as a match, and arithmetic on such ranges."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array
from convcli.engine.rounding import fitted
from convcli.engine.word_type import WordType
from convcli.layers.dtypes import FLOAT64

_LOW_BITS = 2**11 - 1  # Without these bits, any 64-bit integer fits the 53 bits of a float64.


class Interval(NamedTuple):
    """The expected values, and the least and the greatest that a correct result could have for each."""

    values: Array
    low: Array
    high: Array
    abs_sums: Array | float = 0
    """The sum of |x * w| behind each value."""
    slack: Array | float = 0
    """A further allowance on both sides. It is kept apart, because adding it would round large integers."""

    @classmethod
    def exactly(cls, values: Array) -> Interval:
        return cls(values, values, values)

    @classmethod
    def around(cls, values: Array, radius: Array) -> Interval:
        return cls(values, values - radius, values + radius)

    @property
    def is_point(self) -> bool:
        """Whether the interval has no width, apart from its slack."""
        return self.low is self.high

    @property
    def tolerance(self) -> Array:
        """How far each value may be from the expected one."""
        if self.is_point:
            return np.broadcast_to(finite_abs(np.asarray(self.slack)), self.values.shape)
        return finite_abs(np.maximum(self.high - self.values, self.values - self.low) + self.slack)

    def contains(self, actual: Array) -> Array:
        """Mark the actual values that count as a match."""
        inside = (difference(self.low, actual) <= self.slack) & (difference(actual, self.high) <= self.slack)
        if inside.all() or actual.dtype.kind != "f":
            return inside
        largest = np.finfo(actual.dtype).max  # What is past it becomes infinite.
        overflowed = ((actual == np.inf) & (self.high > largest)) | ((actual == -np.inf) & (self.low < -largest))
        return inside | overflowed | (np.isnan(self.low) & np.isnan(actual))

    def widened(self, slack: Array | float) -> Interval:
        return self._replace(slack=self.slack + slack)

    def mapped(self, function: Callable[[Array], Array]) -> Interval:
        """Pass the interval through a monotonic function."""
        if isinstance(self.slack, np.ndarray) or self.slack:
            return self._replace(low=self.low - self.slack, high=self.high + self.slack, slack=0).mapped(function)
        low = function(self.low)
        if self.is_point:
            return self._replace(values=low, low=low, high=low)
        high = function(self.high)
        return self._replace(values=function(self.values), low=np.minimum(low, high), high=np.maximum(low, high))

    def with_slack_in_bounds(self) -> Interval:
        """The same interval, with its slack moved into `low` and `high`."""
        return self.mapped(np.asarray)

    def rounded(self, rounding: Callable[[Array], Array], exact_at: float | None = None) -> Interval:
        """Round the values. One that is near a tie may go either way, unless it is a multiple of `exact_at`."""
        if self.low.dtype.kind != "f":
            return self
        rounded = self.mapped(rounding)
        if exact_at is None or rounded.is_point:
            return rounded
        is_exact = (self.values % exact_at == 0) & (self.tolerance < 2**-7)
        return rounded.where(~is_exact, rounded.values)

    def wrapped(self, word: WordType) -> Interval:
        """Wrap the values around, as they do when they overflow this integer type."""
        if self.low.dtype.kind != "f":
            return self.mapped(lambda values: fitted(values, word, "wrap"))
        plain = self.with_slack_in_bounds()
        low, high = map(float, word.extent)
        period = high - low + 1
        shift = np.floor((np.rint(plain.values) - low) / period) * period
        return Interval(plain.values - shift, plain.low - shift, plain.high - shift, plain.abs_sums)

    def where(self, mask: Array, others: Array | float) -> Interval:
        """Keep the interval where the mask is true, and expect exactly the `others` elsewhere."""
        plain = self.with_slack_in_bounds()
        values = np.where(mask, plain.values, others)
        if self.is_point and not np.any(self.slack):
            return Interval.exactly(values)
        return Interval(values, np.where(mask, plain.low, others), np.where(mask, plain.high, others))

    def with_channel_order(self, order: Array) -> Interval:
        plain = self.with_slack_in_bounds()
        if plain.is_point:
            return Interval.exactly(plain.values[:, order])
        return Interval(plain.values[:, order], plain.low[:, order], plain.high[:, order])


def finite_abs(values: Array) -> Array:
    """Absolute values in float64, with 0 for NaN and infinity, which must be matched as they are."""
    sizes = np.abs(values, dtype=FLOAT64)
    return sizes if np.isfinite(sizes.max()) else np.nan_to_num(sizes, posinf=0)


def difference(a: Array, b: Array) -> Array:
    """a - b in float64. Between near values it is exact, even for integers that no float can hold."""
    a_high, a_low = _split_off_low_bits(a)
    b_high, b_low = _split_off_low_bits(b)
    result = np.subtract(a_high, b_high, dtype=np.float64)
    if a_low is None and b_low is None:
        return result
    return result + ((0 if a_low is None else a_low) - (0 if b_low is None else b_low))


def _split_off_low_bits(values: Array) -> tuple[Array, Array | None]:
    """Split 64-bit integers into two parts that float64 can hold. Other values need no second part."""
    if values.dtype.kind == "f" or values.itemsize < 8:
        return values, None
    low_bits = values & _LOW_BITS
    return values - low_bits, low_bits.astype(np.float64)


def epsilon_of(dtype: np.dtype) -> float:
    """The machine epsilon of a float type."""
    return float(np.finfo(dtype).eps)
