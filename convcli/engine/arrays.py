"""Arrays as the engine holds them: lazy ones, reused buffers and quick copies."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike, NDArray

from convcli import limits
from convcli.engine.tiles import INTERLEAVED, PLANAR, Index
from convcli.geometry import Shape

Array = NDArray[Any]
Allocate = Callable[[Shape, np.dtype], Array]

_CACHE_LINE = 64
_SHORT_RUN_BYTES = 1024


class Computed:
    """An array whose cells are worked out when they are sliced, so that it is never held whole."""

    def __init__(self, shape: Shape, dtype: DTypeLike, order: Shape, read: Callable[[Index], Array]) -> None:
        self.shape, self.dtype, self.order, self._read = shape, np.dtype(dtype), order, read

    def __getitem__(self, index: Index) -> Array:
        return self._read(index)


Readable = Array | Computed


def memory_order(x: Readable) -> Shape:
    if isinstance(x, Computed):
        return x.order
    return INTERLEAVED if x.shape[1] > 1 and abs(x.strides[1]) < abs(x.strides[3]) else PLANAR


def in_memory(shape: Shape, dtype: np.dtype) -> Array:
    """An `Allocate`: a new array whose contents are undefined."""
    size = prod(shape) * dtype.itemsize
    if size > 2**27:  # Asking the system costs more than a small job does.
        limits.require_memory(size, f"an array of shape {shape}")
    return np.empty(shape, dtype)


def ordered(shape: Shape, dtype: DTypeLike, order: Shape, allocate: Allocate = in_memory) -> Array:
    """A new array of `shape` whose axes lie in memory in `order`."""
    stored = allocate(tuple([shape[axis] for axis in order]), np.dtype(dtype))
    return stored.transpose([order.index(axis) for axis in range(len(order))])


class Scratch:
    """One worker's buffers, reused from tile to tile so that they stay in its cache."""

    def __init__(self) -> None:
        self._buffers: dict[str, Array] = {}

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in tuple(self._buffers.values()))

    def array(self, name: str, shape: Shape, dtype: DTypeLike, order: Shape | None = None) -> Array:
        if order is not None:
            return ordered(shape, dtype, order, lambda stored, dtype: self.array(name, stored, dtype))
        size = prod(shape) * np.dtype(dtype).itemsize
        buffer = self._buffers.get(name)
        if buffer is None or buffer.size < size:
            raw = np.empty(size + _CACHE_LINE, np.uint8)
            buffer = self._buffers[name] = raw[-raw.ctypes.data % _CACHE_LINE :]
        return np.ndarray(shape, dtype, buffer)


class Extent(NamedTuple):
    low: Any
    high: Any


def type_extent(dtype: np.dtype) -> Extent:
    """The least and greatest value of an integer type."""
    return Extent(np.iinfo(dtype).min, np.iinfo(dtype).max)


def extent(values: Array) -> Extent:
    """The least and greatest finite value, or (0, 0) if there is none."""
    low, high = values.min(), values.max()
    if np.isfinite(low) and np.isfinite(high):
        return Extent(low.item(), high.item())
    chunks = np.nditer(values, ["external_loop", "buffered"], buffersize=2**18)
    finite = (np.extract(np.isfinite(chunk), chunk) for chunk in chunks)
    ends = [end.item() for chunk in finite if chunk.size for end in (chunk.min(), chunk.max())]
    return Extent(min(ends, default=0), max(ends, default=0))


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


def copy_into(target: Array, values: Array) -> None:
    """`target[...] = values`, without NumPy's high cost per row where rows are short."""
    if target.size < 4096 or target.shape != values.shape:
        np.copyto(target, values, casting="unsafe")
        return
    shape, strides = target.shape, target.strides
    axes = sorted(range(target.ndim), key=lambda axis: (shape[axis] > 1, -strides[axis]))
    target, values = target.transpose(axes), values.transpose(axes)
    run, outer = 1, target.ndim
    while outer and (
        target.strides[outer - 1] == run * target.itemsize and values.strides[outer - 1] == run * values.itemsize
    ):
        outer -= 1
        run *= target.shape[outer]
    if target.dtype == values.dtype and 1 < run <= _SHORT_RUN_BYTES // target.itemsize:
        as_rows, row = (*target.shape[:outer], run), f"V{run * target.itemsize}"
        np.copyto(target.reshape(as_rows).view(row), values.reshape(as_rows).view(row))
    elif target.shape[-1] <= 4 and run <= 4:
        for column in range(target.shape[-1]):
            np.copyto(target[..., column], values[..., column], casting="unsafe")
    else:
        np.copyto(target, values, casting="unsafe")


def along_channels(vector: Array, like: Array) -> Array:
    """One value per channel, in the form that broadcasts fastest against `like`."""
    if memory_order(like) == PLANAR:
        return vector[:, None, None]
    return np.tile(vector, (like.shape[3], 1)).T[:, None, :]
