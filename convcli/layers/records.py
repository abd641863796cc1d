"""What layers are told, and what they answer with."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from convcli.engine.arrays import Array
from convcli.engine.word_type import WordType
from convcli.geometry import Shape
from convcli.layers.description import Description

if TYPE_CHECKING:
    from convcli.layers.layer import Layer


class ExtraChannel(Protocol):
    """A last channel that is no data, such as a picture's alpha. It has its own rules for binding layers."""

    def bind(self, description: Description, inputs: list[ArrayInfo]) -> Layer: ...


class ArrayInfo(NamedTuple):
    """All that a layer needs to know about an input before any work is done."""

    shape: Shape
    dtype: np.dtype
    magnitude: int = 0
    """For integers, a bound on their absolute values."""
    channels_last: bool = False
    has_layout: bool = True
    """`channels_last` was said or shown, and is no mere default, so it is a clue to the order of weights."""
    is_row: bool = False
    """Its two axes are really one: under a window that is one row too, a single number acts along the row only."""
    extra: ExtraChannel | None = None
    has_assumed_order: bool = False
    """It was flattened channels last only because no layout was given."""
    stated: WordType | None = None
    """Its type, which may have fewer bits than `dtype`."""

    @property
    def word(self) -> WordType:
        return self.stated or WordType.of(self.dtype)

    @property
    def extent(self) -> tuple[int, int]:
        """For integers, bounds on their values."""
        low, high = self.word.extent
        return max(low, -self.magnitude), min(high, self.magnitude)

    @property
    def data_channels(self) -> int:
        return self.shape[1] - bool(self.extra)

    @property
    def rank(self) -> int:
        return len(self.shape) - 2


class Gradients(NamedTuple):
    inputs: list[Array]
    dW: Array | None = None
    db: Array | None = None


class Terms(NamedTuple):
    """What one sum is made of."""

    values: Array
    """(labels, window cells...)."""
    labels: Sequence[str]
    """What each part of `values` is, such as "channel 2"."""
    weights: Array | None = None
    cells: tuple[Sequence[int], ...] = ()
    """Where the window's cells lie along each axis of the input."""
    takes_part: Array | None = None
    winner: int | None = None
    divisor: int | None = None
    col_row: int | None = None
    is_length: bool = False
    """The labels' sums are not added: they are the parts of a vector."""
