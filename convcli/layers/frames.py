"""Between the user's arrays and the engine's (N, C, H, W) views."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from convcli import notation
from convcli.engine.arrays import Array, Readable, extent, type_extent
from convcli.engine.tiles import INTERLEAVED, PLANAR
from convcli.errors import ConvError
from convcli.geometry import Shape


def real_array(values: ArrayLike, what: str = "the array") -> Array:
    """`values` as a non-empty array of real numbers, not copied if it already is one."""
    if hasattr(values, "mask") and np.ma.is_masked(values):
        raise ConvError(f"{what} has masked cells", "Give them a value first, with .filled().")
    try:
        array = np.asarray(values)
    except ValueError:
        raise ConvError(f"{what} is ragged: its rows differ in length") from None
    if array.dtype.kind not in "biuf":
        raise ConvError(f"{what} holds {array.dtype} values", "Only integers, floats and booleans are supported.")
    if not array.size:
        raise ConvError(f"{what} is empty: its shape is {array.shape}")
    if array.dtype.kind == "b":
        return array.view(np.uint8) if array.view(np.uint8).max() <= 1 else array.astype(np.uint8)
    return array.astype(np.float64) if array.dtype.itemsize > 8 else array


def magnitude(x: Readable) -> int:
    """A bound on the absolute value of integers, and 0 for floats. Only wide types are worth reading through."""
    if x.dtype.kind == "f":
        return 0
    wide = x.dtype.itemsize > 2 and isinstance(x, np.ndarray)
    low, high = extent(np.asarray(x)) if wide else type_extent(x.dtype)
    return max(-low, high)


def reorder(array: Array, source: str, target: str) -> Array:
    """A view with other axes, each named by a letter. Axes of size 1 are added or dropped as needed."""
    if source == target:
        return array
    extra = [letter for letter in target if letter not in source]
    letters = [*source, *extra]
    dropped = [letter for letter in source if letter not in target]
    view = array[(..., *[None] * len(extra))].transpose([letters.index(letter) for letter in [*target, *dropped]])
    return view.squeeze(tuple(range(len(target), view.ndim)))


class Frame(NamedTuple):
    """How the user holds a tensor."""

    layout: str
    rank: int

    @classmethod
    def of(cls, array: Array, layout: str) -> "Frame":
        if not 1 <= array.ndim <= 4:
            raise ConvError(f"the array has {array.ndim} axes, shape {array.shape}", "Give one with 2, 3 or 4 axes.")
        return cls(layout, array.ndim)

    @property
    def axes(self) -> str:
        return self.layout[-self.rank :] if self.rank > 2 else "hw"[-self.rank :]

    @property
    def order(self) -> Shape:
        return PLANAR if self.layout == "nchw" else INTERLEAVED

    def holding(self, shape: Shape) -> "Frame":
        """This frame, with more axes if a result of (N, C, H, W) `shape` needs them."""
        needed = 4 if shape[0] > 1 else 3 if shape[1] > 1 else 2 if shape[2] > 1 else 1
        return self._replace(rank=max(self.rank, needed))

    def to_engine(self, array: Array) -> Array:
        return reorder(array, self.axes, "nchw")

    def from_engine(self, array: Array) -> Array:
        return reorder(array, "nchw", self.axes)

    def arrange(self, nchw: Shape) -> Shape:
        return notation.arrange(nchw, self.axes)

    def to_nchw(self, own: Shape, missing: int = 1) -> Shape:
        """A shape or an index in the engine's order, with `missing` for the axes that this frame lacks."""
        along = dict(zip(self.axes, own, strict=True))
        return tuple(along.get(letter, missing) for letter in "nchw")


class Signal(NamedTuple):
    """All that a layer needs to know about its input before any work is done."""

    shape: Shape
    dtype: np.dtype
    magnitude: int = 0
    """For integers, a bound on their absolute values."""
    opaque: float = 0
    """If the last channel is alpha, the value that means opaque."""
    layout: str | None = None
    """A tensor's layout: a clue to the layout of its weights."""

    @property
    def colours(self) -> int:
        return self.shape[1] - bool(self.opaque)
