"""Arrays as the engine holds them: lazy ones, reused buffers and quick copies."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from convcli import limits
from convcli.engine.tiles import Index, Tile, interleaved, planar
from convcli.geometry import Shape, as_slice

Array = NDArray[Any]
Extent = tuple[Any, Any]
Allocate = Callable[[Shape, np.dtype], Array]

_CACHE_LINE = 64
_ALIGNED_FROM_BYTES = 2**16
_SHORT_RUN_BYTES = 1024


class LazyArray:
    """An array whose cells are worked out when they are sliced, so that it is never held whole."""

    def __init__(self, shape: Shape, dtype: DTypeLike, order: Shape, read: Callable[[Index], Array]) -> None:
        self.shape, self.dtype, self.order, self._read = shape, np.dtype(dtype), order, read

    def __getitem__(self, index: Index) -> Array:
        return self._read(index)


Readable = Array | LazyArray


def order_like(x: Readable, ndim: int) -> Shape:
    """The memory order of `x`, for an array that may have another number of axes."""
    return planar(ndim) if memory_order(x) == planar(len(x.shape)) else interleaved(ndim)


def memory_order(x: Readable) -> Shape:
    if isinstance(x, LazyArray):
        return x.order
    is_interleaved = x.ndim > 2 and x.shape[1] > 1 and abs(x.strides[1]) < abs(x.strides[-1])
    return interleaved(x.ndim) if is_interleaved else planar(x.ndim)


def mapped(x: Readable, change: Callable[[Array], Array], dtype: DTypeLike) -> LazyArray:
    """`x` with a change made to each cell as it is read."""
    return LazyArray(x.shape, dtype, memory_order(x), lambda index: change(x[index]))


def by_tile(shape: Shape, dtype: DTypeLike, order: Shape, compute: Callable[[Tile], Array]) -> LazyArray:
    """An array that `compute` makes a block at a time, however it is sliced."""

    def read(index: Index) -> Array:
        wanted = [range(size)[part] for size, part in zip(shape, index, strict=True)]
        box = Tile(range(min(cells[0], cells[-1]), max(cells[0], cells[-1]) + 1) for cells in wanted)
        return compute(box)[tuple(slice(None, None, cells.step) for cells in wanted)]

    return LazyArray(shape, dtype, order, read)


def placed(values: Array, region: Tile, shape: Shape) -> Readable:
    """An array of `shape`, of which `values` holds `region`. Nothing else may be read."""

    def read(index: Index) -> Array:
        moved = []
        for size, part, held in zip(shape, index, region, strict=True):
            wanted = range(size)[part]
            moved.append(as_slice(range(wanted.start - held.start, wanted.stop - held.start, wanted.step)))
        return values[tuple(moved)]

    return values if values.shape == shape else LazyArray(shape, values.dtype, memory_order(values), read)


def in_memory(shape: Shape, dtype: np.dtype) -> Array:
    """An `Allocate`: a new array whose contents are undefined."""
    size = prod(shape) * dtype.itemsize
    if size > 2**27:  # Asking the system costs more than a small job does.
        limits.require_memory(size, f"an array of shape {shape}")
    if size < _ALIGNED_FROM_BYTES:
        return np.empty(shape, dtype)
    return aligned(shape, dtype)


def ordered(shape: Shape, dtype: DTypeLike, order: Shape, allocate: Allocate = in_memory) -> Array:
    """A new array of `shape` whose axes lie in memory in `order`."""
    stored = allocate(tuple([shape[axis] for axis in order]), np.dtype(dtype))
    return stored.transpose([order.index(axis) for axis in range(len(order))])


def aligned(shape: Shape, dtype: np.dtype) -> Array:
    """A new array that starts on a cache line. NumPy's own do not, and a vector across two lines costs double."""
    raw = np.empty(prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % _CACHE_LINE)


class Scratch:
    """One worker's buffers, reused from tile to tile so that they stay in its cache."""

    def __init__(self) -> None:
        self._buffers: dict[str, Array] = {}
        self.known_finite = False
        """Set by a path that saw no NaN and no infinity in the tile that it has just computed."""

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in tuple(self._buffers.values()))

    def array(self, name: str, shape: Shape, dtype: DTypeLike, order: Shape | None = None) -> Array:
        if order is not None:
            return ordered(shape, dtype, order, lambda stored, dtype: self.array(name, stored, dtype))
        size = prod(shape) * np.dtype(dtype).itemsize
        buffer = self._buffers.get(name)
        if buffer is None or buffer.size < size:
            buffer = self._buffers[name] = aligned((size,), np.dtype(np.uint8))
        return np.ndarray(shape, dtype, buffer)


def type_extent(dtype: np.dtype) -> Extent:
    """The least and greatest value of an integer type."""
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def extent(values: Array) -> Extent:
    """The least and greatest finite value, or (0, 0) if there is none."""
    low, high = values.min(), values.max()
    if np.isfinite(low) and np.isfinite(high):
        return low.item(), high.item()
    chunks: Any = np.nditer(values, ["external_loop", "buffered"], buffersize=2**18)
    finite = (np.extract(np.isfinite(chunk), chunk) for chunk in chunks)
    ends = [end.item() for chunk in finite if chunk.size for end in (chunk.min(), chunk.max())]
    return min(ends, default=0), max(ends, default=0)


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
    if memory_order(like) == planar(like.ndim):
        return vector.reshape(-1, *[1] * (like.ndim - 2))
    return np.tile(vector, (like.shape[-1], 1)).T.reshape(len(vector), *[1] * (like.ndim - 3), -1)
