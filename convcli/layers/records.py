"""The records that describe a layer's inputs, its sums and its results."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

import numpy as np

from convcli.engine.arrays import Allocate, Array, Readable
from convcli.engine.word_type import WordType
from convcli.geometry import Shape

if TYPE_CHECKING:
    from convcli.layers.layer import Layer
    from convcli.layers.settings import Description
    from convcli.layers.weights import Weights


class ExtraChannel(Protocol):
    """A last channel that is not data, such as a picture's alpha. It has its own rules for binding layers."""

    def bind(self, description: Description, inputs: list[ArrayInfo]) -> Layer: ...


class ArrayInfo(NamedTuple):
    """All that a layer needs to know about an input before any work is done."""

    shape: Shape
    dtype: np.dtype
    magnitude: int = 0
    """For integers, a bound on their absolute values."""
    channels_last: bool = False
    has_layout: bool = True
    """The user or the file said where the channels are, so `channels_last` is a clue to the order of the weights."""
    is_row: bool = False
    """The array is a single row. If the window is one too, a single stride or padding acts along the row only."""
    extra: ExtraChannel | None = None
    has_assumed_order: bool = False
    """The array was flattened with channels last only because no layout was given."""
    stated: WordType | None = None
    """The declared type, which may have fewer bits than `dtype`."""
    signal_axis: int | None = None
    """If the user's array is a single column or row, the window's axis along which it lies: 0 or 1."""
    missing: str | None = None
    """If the array has missing cells, which are NaN, and windows leave them out: "ignore" or "fill"."""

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
        return self.shape[1] - 1 if self.extra else self.shape[1]

    @property
    def rank(self) -> int:
        """The number of axes after the images and the channels."""
        return len(self.shape) - 2


class Reduction(NamedTuple):
    """How the terms of one output value are combined. Code outside `layers/` asks this, and not the layer's class."""

    operation: Literal["dot", "hypot", "max", "median", "average", "mean", "sum", "product", "copy"]
    """`dot` is a row of `col` times a column of `col_W`, and `hypot` the length of a vector of such products. `mean`
    is a model's mean of each whole map, which has no geometry."""
    length: int
    """How many terms each sum has. It is 0 if values are only moved or picked."""
    channel_unit: int = 1
    """The output channels are computed in groups of this many."""

    @property
    def is_average(self) -> bool:
        return self.operation == "average"

    @property
    def is_pooling(self) -> bool:
        return self.picks or self.is_average

    @property
    def has_window(self) -> bool:
        """Whether each output comes from a window of the input. That of a dense layer has no axes."""
        return self.is_pooling or self.operation in ("dot", "hypot", "mean")

    @property
    def picks(self) -> bool:
        """Whether each output is one cell of its window, which is called the winner."""
        return self.operation in ("max", "median")

    @property
    def noun(self) -> str:
        """What a pooling takes of each window, in a sentence."""
        return "maximum" if self.operation == "max" else self.operation


class Parameters(NamedTuple):
    """The numbers, other than the inputs, that go into a layer's sums. The bias belongs to the epilogue."""

    weights: Weights | None = None
    """The weights as the user holds them. `dW` has their shape."""
    kernels: Array | None = None
    """What the inputs are really multiplied by. For a convolution, (filters, channels / groups, window...)."""
    offsets: Array | None = None
    """What is added to the inputs, such as minus a batch norm's mean."""
    groups: int = 1

    @property
    def is_per_channel(self) -> bool:
        """One kernel filters each channel on its own, and `kernels` holds it only once."""
        return self.weights is not None and self.weights.is_one_kernel


class Padding(NamedTuple):
    """What the cells outside the input hold."""

    mode: str = "zeros"
    value: float | None = None
    """A constant in place of the zeros or the zero point."""
    counts: bool = True
    """False if a pooling ignores those cells."""


class UnfoldedMatrix(NamedTuple):
    """`col` or `col_W`, not yet made."""

    axes: str
    """What its rows and its columns count, in words."""
    make: Callable[[Readable, Allocate], Readable]
    """It takes the layer's input."""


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
