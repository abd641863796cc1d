"""An effect, and the span of values that it acts on."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from convcli.analysis.tolerance import Expected
from convcli.engine.arrays import Array


class Span(NamedTuple):
    """The least and greatest value that would count as a match, for each output."""

    low: Array
    high: Array
    terms: Array | float = 0
    modulus: int = 0

    @classmethod
    def of(cls, expected: Expected) -> "Span":
        values, slack, terms = expected
        if isinstance(slack, np.ndarray) or slack:
            values = values.astype(np.float64)
            return cls(values - slack, values + slack, terms)
        return cls(values, values, terms)

    def mapped(self, function: Callable[[Array], Array]) -> "Span":
        """Through a function that only rises, or only falls."""
        low = function(self.low)
        high = low if self.high is self.low else function(self.high)
        return self._replace(low=np.minimum(low, high), high=np.maximum(low, high))

    def widened(self, slack: Array | float) -> "Span":
        return self._replace(low=self.low - slack, high=self.high + slack)

    def holds(self, theirs: Array) -> Array:
        if self.modulus:
            low, high = (
                (self.low, self.high) if self.low.dtype.kind != "f" else (np.ceil(self.low), np.floor(self.high))
            )
            return (theirs.astype(np.int64) - low.astype(np.int64)) % self.modulus <= high - low
        inside = (self.low <= theirs) & (theirs <= self.high)
        return inside if inside.all() else inside | (np.isnan(self.low) & np.isnan(theirs))


class Effect(NamedTuple):
    explanation: str
    apply: Callable[[Span], Span] = lambda span: span
    tools: str = ""
    cost: float = 1
    layer_flags: str = ""
    flags: str = ""
    """Flags for the last layer and for the command that may have the same effect. They are offered if they do."""
