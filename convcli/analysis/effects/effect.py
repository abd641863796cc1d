"""An effect, and the span of values that it acts on."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from convcli.analysis.differences import gap
from convcli.analysis.tolerance import Expected
from convcli.engine.arrays import Array


class Span(NamedTuple):
    """The least and greatest value that would count as a match, for each output."""

    low: Array
    high: Array
    terms: Array | float = 0
    slack: Array | float = 0
    modulus: int = 0

    @classmethod
    def of(cls, expected: Expected) -> "Span":
        return cls(expected.low, expected.high, expected.terms, expected.slack)

    def mapped(self, function: Callable[[Array], Array]) -> "Span":
        """Through a function that only rises, or only falls."""
        if np.any(self.slack):
            return self._replace(low=self.low - self.slack, high=self.high + self.slack, slack=0).mapped(function)
        low = function(self.low)
        high = low if self.high is self.low else function(self.high)
        return self._replace(low=np.minimum(low, high), high=np.maximum(low, high))

    def rounded(self, function: Callable[[Array], Array]) -> "Span":
        return self.mapped(function) if self.low.dtype.kind == "f" else self

    def widened(self, slack: Array | float) -> "Span":
        return self._replace(slack=self.slack + slack)

    def holds(self, theirs: Array) -> Array:
        if self.modulus:
            low, high = self.mapped(np.asarray).rounded(np.ceil).low, self.mapped(np.asarray).rounded(np.floor).high
            return (theirs.astype(np.int64) - low.astype(np.int64)) % self.modulus <= high - low
        inside = (gap(self.low, theirs) <= self.slack) & (gap(theirs, self.high) <= self.slack)
        if inside.all() or theirs.dtype.kind != "f":
            return inside
        top = np.finfo(theirs.dtype).max  # What is past it becomes infinite.
        infinite = ((theirs == np.inf) & (self.high > top)) | ((theirs == -np.inf) & (self.low < -top))
        return inside | infinite | (np.isnan(self.low) & np.isnan(theirs))


class Effect(NamedTuple):
    explanation: str
    apply: Callable[[Span], Span] = lambda span: span
    tools: str = ""
    cost: float = 1
    layer_flags: str = ""
    flags: str = ""
    """Flags for the last layer and for the command that may have the same effect. They are offered if they do."""
