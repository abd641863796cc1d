"""What the paths for one 2-D filter per channel share."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from convcli.engine.arrays import Array, Scratch, copy_into, memory_order
from convcli.engine.source import Source
from convcli.engine.tiles import interleaved, planar
from convcli.geometry import Shape

PLANAR, INTERLEAVED = planar(4), interleaved(4)
SHORTEST_LINE = 96  # One BLAS call per line of fewer values costs more than it saves.


class Planes(NamedTuple):
    source: Source
    weights: Array
    """(C, 1, FH, FW)."""
    exact: bool
    whole_channels: bool

    def distinct_kernels(self) -> Array:
        """(C, FH, FW), or (1, FH, FW) if all are the same."""
        kernels = self.weights[:, 0]
        is_shared = kernels.strides[0] == 0 or (kernels == kernels[0]).all()
        return np.ascontiguousarray(kernels[:1] if is_shared else kernels)

    def line_order(self, kernels: Array) -> Shape:
        """With one kernel for all channels, interleaved pixels are simply a wider row."""
        return memory_order(self.source.x) if len(kernels) == 1 else PLANAR

    @property
    def least_tile(self) -> Shape:
        return 1, len(self.weights) if self.whole_channels else 1, 1, 1


def blas_view(array: Array, shape: Shape) -> Array | None:
    """`array` reshaped to a stack of matrices that BLAS can use in place, if that needs no copy."""
    try:
        view = array.reshape(shape, copy=False)
    except ValueError:
        return None
    (rows, columns), (down, across), item = view.shape[-2:], view.strides[-2:], view.itemsize
    usable = (across == item and down >= columns * item) or (down == item and across >= rows * item)
    return view if usable else None


def lines_of(values: Array, order: Shape, scratch: Scratch) -> Array:
    """(planes..., rows, width): the axes that `order` puts after the rows, as one line. A view, where that can be."""
    if (lines := _as_lines(values, order)) is None:
        packed, lines = lines_for(None, values.shape, values.dtype, order, scratch, "col")
        copy_into(packed, values)
    return lines


def lines_for(
    target: Array | None, shape: Shape, dtype: np.dtype, order: Shape, scratch: Scratch, name: str = "out"
) -> tuple[Array, Array]:
    """An array to write lines to, and those lines. It is `target` if that has them."""
    if target is not None and (lines := _as_lines(target, order)) is not None:
        return target, lines
    target = scratch.array(name, shape, dtype, order)
    stored = target.transpose(order)
    return target, stored.reshape(*stored.shape[: order.index(2) + 1], -1)


def _as_lines(values: Array, order: Shape) -> Array | None:
    stored = values.transpose(order)
    lines = blas_view(stored, (*stored.shape[: order.index(2) + 1], -1))
    return lines if lines is not None and lines.strides[-1] == lines.itemsize else None


def strided(array: Array, shape: Shape, strides: Shape) -> Array:
    """`as_strided`, which is several times quicker for an array that is one block of memory."""
    if array.flags.c_contiguous:
        return np.ndarray(shape, array.dtype, array, 0, strides)
    return as_strided(array, shape, strides)
