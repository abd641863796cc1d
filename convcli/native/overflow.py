"""Kernels notice NaN and infinity while their sums are in registers, which spares `without_overflow` a pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

import numpy as np

from convcli.engine.arrays import Array, Scratch
from convcli.native.llvm import Code, Memory, Value, lanes_of


@contextmanager
def watching(scratch: Scratch, dtype: np.dtype) -> Iterator[Array]:
    watch = scratch.array("watch", (lanes_of(dtype),), dtype)
    watch.fill(0)
    yield watch
    scratch.known_finite = not np.count_nonzero(watch)


def note(code: Code, watch: Memory, sums: list[Value]) -> None:
    """Zero times a sum is NaN unless the sum is finite."""
    if code.dtype.kind == "f":
        watch.store(0, watch.vector().plus_product(reduce(Value.__add__, sums), code.constant(0)))
