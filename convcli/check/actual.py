"""The file that is checked, and its values in the shape of the expected ones."""

from functools import cached_property
from itertools import accumulate
from math import prod
from operator import mul
from typing import NamedTuple

import numpy as np

from convcli.check.interval import Interval
from convcli.engine.arrays import Array, extent
from convcli.engine.tiles import Tile
from convcli.files.tensor import Tensor
from convcli.geometry import Shape
from convcli.layout import is_flat

_SAMPLED_VALUES = 2000


class Actual(NamedTuple):
    """The other program's values, arranged so that each can be compared with the expected value at its index."""

    values: Array
    known: Array | None = None
    """A mask of the values that the file really gives, or None if it gives them all."""

    def part(self, tile: Tile) -> Actual:
        known = None if self.known is None else self.known[tile.slices]
        return Actual(self.values[tile.slices], known)

    def outside(self, interval: Interval) -> Array:
        """Mark the known values that the interval does not contain."""
        wrong = ~interval.contains(self.values)
        return wrong if self.known is None else wrong & self.known


class ActualFile:
    """The other program's result as it was read. Its shape and its order of axes may be wrong."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.shape = tensor.array.shape
        self.unknown_words = 0 if tensor.unknown is None else int(tensor.unknown.sum())
        """How many words hold a simulator's x or z."""

    @cached_property
    def words(self) -> Array:
        """All values, in the file's order."""
        return self.tensor.array.reshape(-1)

    @cached_property
    def extent(self) -> tuple[float, float]:
        return extent(self.tensor.array)

    @cached_property
    def sampled_values(self) -> Array:
        """A few thousand finite values from all over the file."""
        odd_step = max(1, self.tensor.array.size // _SAMPLED_VALUES) | 1
        values = self.tensor.array.flat[::odd_step].astype(np.float64)
        return values[np.isfinite(values)]

    @cached_property
    def is_integer_valued(self) -> bool:
        return bool((self.sampled_values == np.rint(self.sampled_values)).all())

    def fits_shape(self, shape: Shape) -> bool:
        """Whether the file has this shape, perhaps with neighbouring axes merged: (6, 4) fits (2, 3, 4)."""
        if self.tensor.array.size != prod(shape):
            return False
        return set(accumulate(self.shape, mul)) <= {1, *accumulate(shape, mul)}

    def may_be_stream_of(self, shape: Shape) -> bool:
        """Whether the file could be the words of an array of this shape, with some more or fewer."""
        if self.fits_shape(shape):
            return True
        return is_flat(self.shape) and 2 / 3 <= self.tensor.array.size / prod(shape) <= 2

    def reshaped(self, shape: Shape, lag: int | None = None) -> Actual:
        """The values in this shape. With a `lag`, that many words are skipped, and the file may be of any length."""
        known_words = None if self.tensor.unknown is None else ~self.tensor.unknown.reshape(-1)
        if lag is None:
            known = None if known_words is None else known_words.reshape(shape)
            return Actual(self.tensor.array.reshape(shape), known)
        values = np.zeros(shape, self.words.dtype)
        known = np.zeros(shape, bool)
        source = slice(max(0, lag), max(0, prod(shape) + lag))
        start = max(0, -lag)
        target = slice(start, start + len(self.words[source]))
        values.reshape(-1)[target] = self.words[source]
        known.reshape(-1)[target] = True if known_words is None else known_words[source]
        return Actual(values, known)
