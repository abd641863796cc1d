"""The whole `col` matrix and its adjoint, with their shapes and types checked."""

from math import prod

import numpy as np

from convcli import limits
from convcli.engine import unfolding
from convcli.engine.arrays import Allocate, Array, in_memory
from convcli.engine.source import Source
from convcli.errors import ConvError, MisfitError
from convcli.geometry import Plan, Shape
from convcli.layers.description import Description
from convcli.layers.numbers import choose_types, is_whole, magnitude
from convcli.layers.sliding import Sliding


def bare_window(description: Description) -> Description:
    """A layer that is never run, and only places windows as a convolution would."""
    stride = 1 if description.stride is None else description.stride
    return description._replace(kind="pool", mode="avg", count_pad=True, stride=stride)


def in_own_type(source: Source) -> Source:
    """In the type of its input, unless that cannot hold the pad value."""
    dtype, value = source.x.dtype.newbyteorder("="), source.fill
    if value and dtype.kind != "f":
        dtype = np.promote_types(dtype, np.min_scalar_type(int(value)) if is_whole(value) else np.float64)
    return source._replace(dtype=np.dtype(float) if dtype.kind == "O" else dtype)


def im2col(source: Source, allocate: Allocate = in_memory) -> Array:
    shape = source.plan.col_shape(*source.x.shape[:2])
    limits.enforce(prod(shape) * source.dtype.itemsize, limits.RESULT_BYTES, "bytes of col")
    col = allocate(shape, source.dtype)
    unfolding.unfold(source, col)
    return col


def require_col(col: Array, shape: Shape, plan: Plan) -> None:
    if col.ndim != 2:
        raise ConvError(f"col must be a matrix, but its shape is {col.shape}")
    if col.shape != (expected := plan.col_shape(*shape[:2])):
        raise MisfitError(
            f"col has shape {col.shape}, but this input and window unfold to {expected}",
            "It needs N*OH*OW rows and C*FH*FW columns: give the shape, size, stride and padding that made it.",
        )


def col2im(col: Array, layer: Sliding, allocate: Allocate = in_memory) -> Array:
    """As (N, C, ...)."""
    plan, mode = layer.plan, layer.pad_mode
    require_col(col, layer.input.shape, plan)
    overlaps = plan.taps * (1 if mode == "zeros" else prod(plan.outputs))
    bound = None if col.dtype.kind == "f" else magnitude(col) * overlaps
    x = allocate(layer.input.shape, choose_types(col.dtype, bound).result)
    unfolding.fold(col, plan, mode, x)
    return x
