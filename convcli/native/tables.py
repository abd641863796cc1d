"""Tables of offsets, and the bounds check that keeps a kernel inside its arrays.

A kernel finds each cell by adding up offsets, one from each of a few tables. So the extremes of those tables are enough
to check all its accesses before it runs. Offsets count cells, not bytes.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from convcli.engine.arrays import Array
from convcli.geometry import Shape, runs

Reach = tuple[int, int]
"""The minimum and maximum of some offsets."""


class OffsetTable:
    """A table of int64 that a kernel can read at `address`. The number of rows is stored just before that address.

    `reaches` holds the extremes of each column, and `reach` those of the first.
    """

    def __init__(self, *columns: ArrayLike) -> None:
        rows = np.stack(np.broadcast_arrays(*columns), -1).reshape(-1, len(columns))
        self.count, self.columns = rows.shape
        self.reaches: list[Reach] = [
            (int(column.min()), int(column.max())) if len(column) else (0, 0) for column in rows.T
        ]
        self.reach = self.reaches[0]
        self._cells = np.concatenate([[self.count], rows.ravel()], dtype=np.int64)
        self.address = self._cells[1:].ctypes.data if self.count else self._cells.ctypes.data + 8


def cell_strides(array: Array) -> Shape:
    """Return an array's strides, counted in cells."""
    return tuple([stride // array.itemsize for stride in array.strides])


def is_readable(array: Array) -> bool:
    """Tell whether a kernel can read and write this array's cells."""
    return array.dtype.isnative and array.flags.aligned and (array.dtype.kind in "iu" or array.dtype.char in "fd")


def offsets(shape: Shape, strides: Shape) -> Array:
    """Return the offset of each cell of a block, in row-major order."""
    result = np.zeros(1, np.int64)
    for size, stride in zip(shape, strides, strict=True):
        result = np.add.outer(result, np.arange(size) * stride).ravel()
    return result


@lru_cache(256)
def grid_table(shape: Shape, *strides_by_array: Shape) -> OffsetTable:
    """Return the `offsets` of the same block in several arrays, with a column for each array."""
    return OffsetTable(*(offsets(shape, strides) for strides in strides_by_array))


def source_cells(cells: tuple[range, ...], length: int, mode: str) -> Array:
    """Return the input cell that each of these padded cells along one axis holds, or -1 for constant padding."""
    sources = np.full(sum(map(len, cells)), -1)
    for target, source in runs(cells, length, mode):
        copied = range(length)[source]
        sources[target] = np.arange(copied.start, copied.stop, copied.step)
    return sources


def reach_of(count: int, step: int = 1) -> Reach:
    """Return the reach of `count` offsets that start at 0 and lie `step` apart."""
    return min(0, (count - 1) * step), max(0, (count - 1) * step)


def check_bounds(array: Array, *reaches: Reach) -> Array:
    """Return `array`, after checking that no sum of one offset from each of the `reaches` leads outside it."""
    first_byte = last_byte = 0
    for size, stride in zip(array.shape, array.strides, strict=True):
        if stride < 0:
            first_byte += (size - 1) * stride
        else:
            last_byte += (size - 1) * stride
    lowest, highest = map(sum, zip(*reaches, strict=True))
    is_inside = first_byte <= lowest * array.itemsize <= highest * array.itemsize <= last_byte
    if not (array.size and array.flags.aligned and is_inside):
        raise IndexError(f"a kernel would reach cells {lowest} to {highest} of an array of shape {array.shape}")
    return array
