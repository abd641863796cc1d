"""Noticing NaN and infinity while a kernel's sums are still in registers. This saves `without_overflow` a pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

import numpy as np

from convcli.engine.arrays import Array, Scratch
from convcli.native.llvm import Code, Memory, Value, lanes_of


@contextmanager
def watching_finiteness(scratch: Scratch, dtype: np.dtype) -> Iterator[Array]:
    """Yield a vector of zeros for a kernel to pass to `record_finiteness`, and then set `scratch.known_finite`."""
    watch = scratch.array("watch", (lanes_of(dtype),), dtype)
    watch.fill(0)
    yield watch
    scratch.known_finite = not np.count_nonzero(watch)


def record_finiteness(code: Code, watch: Memory, sums: list[Value]) -> None:
    """Emit code that adds zero times the sums to `watch`. That gives NaN unless all the sums are finite."""
    if code.dtype.kind == "f":
        watch.store(0, watch.vector().plus_product(reduce(Value.__add__, sums), code.constant(0)))
