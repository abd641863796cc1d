"""Arrays as the engine holds them: lazy arrays, memory orders, reused buffers and fast copies.

A *memory order* lists an array's axes from the slowest to the fastest. See `planar` and `interleaved` in tiles.py.
"""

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
"""A minimum and a maximum."""
Allocate = Callable[[Shape, np.dtype], Array]
"""Makes an uninitialised array, in memory or in a file."""

_CACHE_LINE = 64
_ALIGNED_FROM_BYTES = 2**16
_SHORT_RUN_BYTES = 1024
_CHECKED_ABOVE_BYTES = 2**27  # Asking the system how much memory there is costs more than a small job does.


class LazyArray:
    """An array whose cells are computed when it is sliced, so that it is never in memory all at once."""

    def __init__(self, shape: Shape, dtype: DTypeLike, order: Shape, read: Callable[[Index], Array]) -> None:
        self.shape = shape
        self.dtype = np.dtype(dtype)
        self.order = order
        self._read = read

    def __getitem__(self, index: Index) -> Array:
        return self._read(index)


Readable = Array | LazyArray


class Shifted(LazyArray):
    """Integers minus their zero point. A kernel reads the `stored` ones, and subtracts the zero point itself."""

    def __init__(self, stored: Readable, zero: int, dtype: DTypeLike) -> None:
        def read(index: Index) -> Array:
            return np.subtract(stored[index], zero, dtype=dtype, casting="unsafe")

        super().__init__(stored.shape, dtype, memory_order(stored), read)
        self.stored = stored
        self.zero = zero


def order_like(x: Readable, ndim: int) -> Shape:
    """Return the memory order of `x`, adapted to an array of `ndim` axes."""
    return planar(ndim) if memory_order(x) == planar(len(x.shape)) else interleaved(ndim)


def memory_order(x: Readable) -> Shape:
    """Return the memory order of `x`: channels last (`interleaved`) or channels first (`planar`)."""
    if isinstance(x, LazyArray):
        return x.order
    is_interleaved = x.ndim > 2 and x.shape[1] > 1 and abs(x.strides[1]) < abs(x.strides[-1])
    return interleaved(x.ndim) if is_interleaved else planar(x.ndim)


def mapped(x: Readable, change: Callable[[Array], Array], dtype: DTypeLike) -> LazyArray:
    """Return a lazy array that applies the elementwise function `change` to `x` as it is read."""
    return LazyArray(x.shape, dtype, memory_order(x), lambda index: change(x[index]))


def by_tile(shape: Shape, dtype: DTypeLike, order: Shape, compute: Callable[[Tile], Array]) -> LazyArray:
    """Return a lazy array whose tiles come from `compute`. A slice with steps is cut from the tile that encloses it."""

    def read(index: Index) -> Array:
        ranges = [range(size)[part] for size, part in zip(shape, index, strict=True)]
        enclosing = Tile(range(min(cells[0], cells[-1]), max(cells[0], cells[-1]) + 1) for cells in ranges)
        steps = tuple(slice(None, None, cells.step) for cells in ranges)
        return compute(enclosing)[steps]

    return LazyArray(shape, dtype, order, read)


def placed(values: Array, region: Tile, shape: Shape) -> Readable:
    """Return an array of `shape` whose `region` holds `values`. No cell outside that region may be read."""

    def read(index: Index) -> Array:
        local_index = []
        for size, part, region_cells in zip(shape, index, region, strict=True):
            cells = range(size)[part]
            local_index.append(
                as_slice(range(cells.start - region_cells.start, cells.stop - region_cells.start, cells.step))
            )
        return values[tuple(local_index)]

    return values if values.shape == shape else LazyArray(shape, values.dtype, memory_order(values), read)


def in_memory(shape: Shape, dtype: np.dtype) -> Array:
    """Allocate an uninitialised array in memory. This is the default `Allocate`."""
    size = prod(shape) * dtype.itemsize
    if size > _CHECKED_ABOVE_BYTES:
        limits.require_memory(size, f"an array of shape {shape}")
    if size < _ALIGNED_FROM_BYTES:
        return np.empty(shape, dtype)
    return aligned(shape, dtype)


def empty_in_order(shape: Shape, dtype: DTypeLike, order: Shape, allocate: Allocate = in_memory) -> Array:
    """Allocate an array of `shape` whose axes lie in memory in `order`."""
    stored = allocate(tuple([shape[axis] for axis in order]), np.dtype(dtype))
    return stored.transpose([order.index(axis) for axis in range(len(order))])


def aligned(shape: Shape, dtype: np.dtype) -> Array:
    """Allocate an array that starts on a cache line.

    NumPy's own arrays do not, and a vector that lies across two lines costs twice as much.
    """
    raw = np.empty(prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % _CACHE_LINE)


class Scratch:
    """One worker's buffers, reused from tile to tile so that they stay in its cache."""

    def __init__(self) -> None:
        self._buffers: dict[str, Array] = {}
        self.known_finite = False
        """A backend sets this if it saw no NaN and no infinity in the tile that it has just computed."""

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in tuple(self._buffers.values()))

    def array(self, name: str, shape: Shape, dtype: DTypeLike, order: Shape | None = None) -> Array:
        """Return an uninitialised array in the buffer called `name`. It overwrites the last array of that name."""
        if order is not None:
            return empty_in_order(shape, dtype, order, lambda stored, dtype: self.array(name, stored, dtype))
        size = prod(shape) * np.dtype(dtype).itemsize
        buffer = self._buffers.get(name)
        if buffer is None or buffer.size < size:
            buffer = self._buffers[name] = aligned((size,), np.dtype(np.uint8))
        return np.ndarray(shape, dtype, buffer)


def type_extent(dtype: np.dtype) -> Extent:
    """Return the minimum and maximum of an integer type."""
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def extent(values: Array) -> Extent:
    """Return the minimum and maximum of the finite values, or (0, 0) if there are none."""
    low, high = values.min(), values.max()
    if np.isfinite(low) and np.isfinite(high):
        return low.item(), high.item()
    # Leaving out NaN and infinity makes a copy, so it is done in chunks.
    chunks: Any = np.nditer(values, ["external_loop", "buffered"], buffersize=2**18)
    finite = (np.extract(np.isfinite(chunk), chunk) for chunk in chunks)
    extremes = [extreme.item() for chunk in finite if chunk.size for extreme in (chunk.min(), chunk.max())]
    return min(extremes, default=0), max(extremes, default=0)


def copy_into(target: Array, values: Array) -> None:
    """Do `target[...] = values`, but avoid NumPy's high cost per row where rows are short."""
    if target.size < 4096 or target.shape != values.shape:
        np.copyto(target, values, casting="unsafe")
        return

    # Put the axes in the target's memory order, slowest first.
    shape = target.shape
    strides = target.strides
    axes = sorted(range(target.ndim), key=lambda axis: (shape[axis] > 1, -strides[axis]))
    target = target.transpose(axes)
    values = values.transpose(axes)

    # Find the run of cells that is contiguous in both arrays. It spans all but the first `outer` axes.
    run = 1
    outer = target.ndim
    while outer and (
        target.strides[outer - 1] == run * target.itemsize and values.strides[outer - 1] == run * values.itemsize
    ):
        outer -= 1
        run *= target.shape[outer]

    if target.dtype == values.dtype and 1 < run <= _SHORT_RUN_BYTES // target.itemsize:
        # Copy each run as a single item of raw bytes.
        rows_shape = (*target.shape[:outer], run)
        row_dtype = f"V{run * target.itemsize}"
        np.copyto(target.reshape(rows_shape).view(row_dtype), values.reshape(rows_shape).view(row_dtype))
    elif target.shape[-1] <= 4 and run <= 4:
        for column in range(target.shape[-1]):
            np.copyto(target[..., column], values[..., column], casting="unsafe")
    else:
        np.copyto(target, values, casting="unsafe")


def along_channels(vector: Array, like: Array) -> Array:
    """Reshape a vector with one value per channel into the form that broadcasts fastest against `like`."""
    if memory_order(like) == planar(like.ndim):
        return vector.reshape(-1, *[1] * (like.ndim - 2))
    # With channels last, repeating the vector for a whole row of pixels gives NumPy a long inner loop.
    return np.tile(vector, (like.shape[-1], 1)).T.reshape(len(vector), *[1] * (like.ndim - 3), -1)
