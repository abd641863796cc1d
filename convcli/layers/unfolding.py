"""The whole `col` matrix and its adjoint, with their shapes and types checked."""

from math import prod

import numpy as np

from convcli import limits
from convcli.engine import unfold
from convcli.engine.arrays import Allocate, Array, Readable, in_memory, ordered
from convcli.engine.source import Source
from convcli.errors import ConvError, MisfitError
from convcli.geometry import Pair, Plan, Shape, Window
from convcli.layers.frames import magnitude
from convcli.layers.numbers import choose_types, is_whole


def padded(x: Readable, size: Pair, window: Window) -> Source:
    """The input with its padding, in its own type unless that cannot hold the pad value."""
    dtype, (mode, value) = x.dtype.newbyteorder("="), window.border
    if value and dtype.kind != "f":
        dtype = np.promote_types(dtype, np.min_scalar_type(int(value)) if is_whole(value) else np.float64)
    return Source(x, window.bind(x.shape[2:], size), np.dtype(float) if dtype.kind == "O" else dtype, mode, value or 0)


def im2col(source: Source, allocate: Allocate = in_memory) -> Array:
    shape = source.plan.col_shape(*source.x.shape[:2])
    limits.enforce(prod(shape) * source.dtype.itemsize, limits.RESULT_BYTES, "bytes of col")
    col = allocate(shape, source.dtype)
    unfold.im2col(source, col)
    return col


def plan_for(col: Array, shape: Shape, size: Pair, window: Window) -> Plan:
    """The plan that unfolds an input of (N, C, H, W) `shape` into this `col`."""
    if col.ndim != 2:
        raise ConvError(f"col must be a matrix, but its shape is {col.shape}")
    plan = window.bind(shape[2:], size)
    if col.shape != (expected := plan.col_shape(*shape[:2])):
        raise MisfitError(
            f"col has shape {col.shape}, but this input and window unfold to {expected}",
            "It needs N*OH*OW rows and C*FH*FW columns: give the shape, size, stride and padding that made it.",
        )
    return plan


def col2im(col: Array, shape: Shape, plan: Plan, mode: str, order: Shape, allocate: Allocate = in_memory) -> Array:
    overlaps = plan.taps * (1 if mode == "zeros" else prod(plan.outputs))
    bound = None if col.dtype.kind == "f" else magnitude(col) * overlaps
    x = ordered(shape, choose_types(col.dtype, bound).result, order, allocate)
    unfold.col2im(col, plan, mode, x)
    return x
