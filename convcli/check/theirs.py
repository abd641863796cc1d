"""The file that is checked, and ways to lay its values over ours."""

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

_SOME = 2000


class Laid(NamedTuple):
    """Their values as (N, C, ...)."""

    values: Array
    known: Array | None = None
    """Which of them the file really gives, unless it is all."""

    def part(self, tile: Tile) -> Laid:
        return Laid(self.values[tile.slices], None if self.known is None else self.known[tile.slices])

    def misfits(self, interval: Interval) -> Array:
        """Values that the file does not give are none."""
        wrong = ~interval.holds(self.values)
        return wrong if self.known is None else wrong & self.known


class File:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape = tensor, tensor.array.shape
        self.unknown = 0 if tensor.unknown is None else int(tensor.unknown.sum())
        """How many words hold a simulator's x or z."""

    @cached_property
    def words(self) -> Array:
        return self.tensor.array.reshape(-1)

    @cached_property
    def extent(self) -> tuple[float, float]:
        return extent(self.tensor.array)

    @cached_property
    def some_values(self) -> Array:
        values = self.tensor.array.flat[:: max(1, self.tensor.array.size // _SOME) | 1].astype(np.float64)
        return values[np.isfinite(values)]

    @cached_property
    def is_integer_valued(self) -> bool:
        return bool((self.some_values == np.rint(self.some_values)).all())

    def holds(self, shape: Shape) -> bool:
        """Whether it has these axes, some of them perhaps merged."""
        size = self.tensor.array.size
        return size == prod(shape) and set(accumulate(self.shape, mul)) <= {1, *accumulate(shape, mul)}

    def may_be_stream(self, shape: Shape) -> bool:
        """Whether it could be the words of such an array, with some more or fewer."""
        return self.holds(shape) or (is_flat(self.shape) and 2 / 3 <= self.tensor.array.size / prod(shape) <= 2)

    def as_shape(self, shape: Shape, lag: int | None = None) -> Laid:
        """`lag` words are passed over, and the file may be of any length."""
        known = None if self.tensor.unknown is None else ~self.tensor.unknown.reshape(-1)
        if lag is None:
            return Laid(self.tensor.array.reshape(shape), None if known is None else known.reshape(shape))
        laid = Laid(np.zeros(shape, self.words.dtype), given := np.zeros(shape, bool))
        source = slice(max(0, lag), max(0, prod(shape) + lag))
        target = slice(max(0, -lag), max(0, -lag) + len(self.words[source]))
        laid.values.reshape(-1)[target] = self.words[source]
        given.reshape(-1)[target] = True if known is None else known[source]
        return laid
