"""The whole `col` matrix and its adjoint, with their shapes and types checked."""

from math import prod

import numpy as np

from convcli import limits
from convcli.engine import patches
from convcli.engine.arrays import Allocate, Array, in_memory
from convcli.engine.patches import PaddedInput
from convcli.errors import ConvError, MisfitError
from convcli.geometry import Shape, WindowGeometry
from convcli.layers.description import Description
from convcli.layers.dtypes import choose_types, is_whole, magnitude
from convcli.layers.sliding import Sliding


def bare_window(description: Description) -> Description:
    """A layer that is never run, and only places windows as a convolution would."""
    stride = 1 if description.stride is None else description.stride
    return description._replace(kind="pool", mode="avg", count_pad=True, stride=stride)


def in_own_type(source: PaddedInput) -> PaddedInput:
    """In the type of its input, unless that cannot hold the pad value."""
    dtype, value = source.x.dtype.newbyteorder("="), source.fill
    if value and dtype.kind != "f":
        dtype = np.promote_types(dtype, np.min_scalar_type(int(value)) if is_whole(value) else np.float64)
    return source._replace(dtype=np.dtype(float) if dtype.kind == "O" else dtype)


def im2col(source: PaddedInput, allocate: Allocate = in_memory) -> Array:
    shape = source.geometry.col_shape(*source.x.shape[:2])
    limits.enforce(prod(shape) * source.dtype.itemsize, limits.RESULT_BYTES, "bytes of col")
    col = allocate(shape, source.dtype)
    patches.unfold(source, col)
    return col


def require_col(col: Array, shape: Shape, geometry: WindowGeometry) -> None:
    if col.ndim != 2:
        raise ConvError(f"col must be a matrix, but its shape is {col.shape}")
    if col.shape != (expected := geometry.col_shape(*shape[:2])):
        raise MisfitError(
            f"col has shape {col.shape}, but this input and window unfold to {expected}",
            "It needs N*OH*OW rows and C*FH*FW columns: give the shape, size, stride and padding that made it.",
        )


def col2im(col: Array, layer: Sliding, allocate: Allocate = in_memory) -> Array:
    """As (N, C, ...)."""
    geometry, mode = layer.geometry, layer.pad_mode
    require_col(col, layer.input.shape, geometry)
    overlaps = geometry.taps * (1 if mode == "zeros" else prod(geometry.outputs))
    bound = None if col.dtype.kind == "f" else magnitude(col) * overlaps
    x = allocate(layer.input.shape, choose_types(col.dtype, bound).result)
    patches.fold(col, geometry, mode, x)
    return x
