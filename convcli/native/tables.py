"""Tables of offsets, and the check that keeps a kernel inside its arrays.

Every cell that a kernel touches is at a sum of offsets, one from each of a few tables.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from convcli.engine.arrays import Array
from convcli.geometry import Shape

Reach = tuple[int, int]
"""The least and the greatest of some offsets."""


class Table:
    def __init__(self, *columns: ArrayLike) -> None:
        rows = np.stack(np.broadcast_arrays(*columns), -1).reshape(-1, len(columns))
        self.count, self.columns = rows.shape
        self.reaches: list[Reach] = [(int(each.min()), int(each.max())) if len(each) else (0, 0) for each in rows.T]
        self.reach = self.reaches[0]
        self._cells = np.concatenate([[self.count], rows.ravel()], dtype=np.int64)
        self.address = self._cells[1:].ctypes.data if self.count else self._cells.ctypes.data + 8


def steps(array: Array) -> Shape:
    """Its strides, in cells."""
    return tuple([stride // array.itemsize for stride in array.strides])


def offsets(shape: Shape, steps: Shape) -> Array:
    """Of each cell of a block, in row-major order."""
    found = np.zeros(1, np.int64)
    for size, step in zip(shape, steps, strict=True):
        found = np.add.outer(found, np.arange(size) * step).ravel()
    return found


@lru_cache(64)
def grid(shape: Shape, *steps: Shape) -> Table:
    """The same block in several arrays: a column of offsets for each."""
    return Table(*(offsets(shape, each) for each in steps))


def run_of(count: int, step: int = 1) -> Reach:
    return min(0, (count - 1) * step), max(0, (count - 1) * step)


def inside(array: Array, *reaches: Reach) -> Array:
    """`array`, if no sum of such offsets leads out of it."""
    below = above = 0
    for size, stride in zip(array.shape, array.strides, strict=True):
        if stride < 0:
            below += (size - 1) * stride
        else:
            above += (size - 1) * stride
    least, most = map(sum, zip(*reaches, strict=True))
    if not (array.size and array.flags.aligned and below <= least * array.itemsize <= most * array.itemsize <= above):
        raise IndexError(f"a kernel would reach cells {least} to {most} of an array of shape {array.shape}")
    return array
