"""The values that count as a match."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array
from convcli.engine.rounding import fitted
from convcli.engine.word_type import WordType
from convcli.layers.dtypes import FLOAT64


class Interval(NamedTuple):
    """Our values, and the least and greatest that a correct result could have for each."""

    values: Array
    low: Array
    high: Array
    terms: Array | float = 0
    """The sum of |x * w| behind each value."""
    slack: Array | float = 0
    """A further allowance. It is kept apart, as adding it would round large integers."""

    @classmethod
    def exactly(cls, values: Array) -> Interval:
        return cls(values, values, values)

    @classmethod
    def around(cls, values: Array, radius: Array) -> Interval:
        return cls(values, values - radius, values + radius)

    @property
    def tolerance(self) -> Array:
        if self.low is self.high:
            return np.broadcast_to(finite_size(np.asarray(self.slack)), self.values.shape)
        return finite_size(np.maximum(self.high - self.values, self.values - self.low) + self.slack)

    def mapped(self, function: Callable[[Array], Array]) -> Interval:
        """Through a function that only rises, or only falls."""
        if isinstance(self.slack, np.ndarray) or self.slack:
            return self._replace(low=self.low - self.slack, high=self.high + self.slack, slack=0).mapped(function)
        low = function(self.low)
        if self.high is self.low:
            return self._replace(values=low, low=low, high=low)
        high = function(self.high)
        return self._replace(values=function(self.values), low=np.minimum(low, high), high=np.maximum(low, high))

    def rounded(self, function: Callable[[Array], Array], exact_at: float | None = None) -> Interval:
        """A value near a jump may go either way, but not one that is a multiple of `exact_at`."""
        if self.low.dtype.kind != "f":
            return self
        rounded = self.mapped(function)
        if exact_at is None or rounded.low is rounded.high:
            return rounded
        is_exact = (self.values % exact_at == 0) & (self.tolerance < 2**-7)
        return rounded.where(~is_exact, rounded.values)

    def wrapped(self, word: WordType) -> Interval:
        if self.low.dtype.kind != "f":
            return self.mapped(lambda values: fitted(values, word, "wrap"))
        plain, (low, high) = self.mapped(np.asarray), map(float, word.extent)
        laps = np.floor((np.rint(plain.values) - low) / (high - low + 1)) * (high - low + 1)
        return Interval(plain.values - laps, plain.low - laps, plain.high - laps, plain.terms)

    def where(self, kept: Array, others: Array | float) -> Interval:
        """With other, exact values outside of `kept`."""
        values, low, high = (np.where(kept, each, others) for each in self.mapped(np.asarray)[:3])
        return (
            Interval.exactly(values)
            if self.low is self.high and not np.any(self.slack)
            else Interval(values, low, high)
        )

    def of_channels(self, order: Array) -> Interval:
        plain = self.mapped(np.asarray)
        values, low, high = (each[:, order] for each in plain[:3])
        return Interval.exactly(values) if plain.low is plain.high else Interval(values, low, high)

    def widened(self, slack: Array | float) -> Interval:
        return self._replace(slack=self.slack + slack)

    def holds(self, theirs: Array) -> Array:
        inside = (gap(self.low, theirs) <= self.slack) & (gap(theirs, self.high) <= self.slack)
        if inside.all() or theirs.dtype.kind != "f":
            return inside
        top = np.finfo(theirs.dtype).max  # What is past it becomes infinite.
        infinite = ((theirs == np.inf) & (self.high > top)) | ((theirs == -np.inf) & (self.low < -top))
        return inside | infinite | (np.isnan(self.low) & np.isnan(theirs))


def finite_size(values: Array) -> Array:
    """Absolute values, with 0 for NaN and infinity, which must be matched as they are."""
    size = np.abs(values, dtype=FLOAT64)
    return size if np.isfinite(size.max()) else np.nan_to_num(size, posinf=0)


def gap(a: Array, b: Array) -> Array:
    """a - b in float64. Between near values it is exact, even for integers that no float can hold."""
    (a, a_rest), (b, b_rest) = _split(a), _split(b)
    difference = np.subtract(a, b, dtype=np.float64)
    return difference if a_rest is b_rest else difference + (a_rest - b_rest)


def _split(values: Array) -> tuple[Array, Array | int]:
    if values.dtype.kind == "f" or values.itemsize < 8:
        return values, 0
    rest = values & 2047
    return values - rest, rest.astype(np.float64)
