"""Epilogues and cell-by-cell layers as `Operation`s, which a kernel applies to its sums before it stores them.

Each function returns None for what has no such form.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from convcli.engine.arrays import Array, Readable
from convcli.engine.tiles import Tile
from convcli.errors import ConvError
from convcli.layers.activations import LINEAR, Activation, activation
from convcli.layers.dtypes import fits
from convcli.layers.layer import Layer, forward
from convcli.layers.quantizing import FloatForm
from convcli.native import operations as ops
from convcli.native.llvm import Value
from convcli.native.operations import Operation
from convcli.native.program import is_placeholder, not_recording
from convcli.native.tables import is_readable

_BYTES = np.arange(256, dtype=np.uint8)
_CELL_BY_CELL = ("activation", "add", "multiply", "batchnorm", "quantize", "dequantize")


def of_epilogue(layer: Layer, dtype: np.dtype, retry: Array) -> list[Operation] | None:
    """Return the operations that turn a layer's sums, which have this type, into its output."""
    epilogue, types = layer.epilogue, layer.types
    ndim = len(layer.output.shape)
    if types.result.char not in "fd" and types.result.kind == "f":
        return None
    if rule := epilogue.requantization:
        divisors = layer.divisors(Tile.whole(layer.output.shape))
        if not ops.can_requantize(rule, types.bound or 0, 1 if divisors is None else int(divisors.max())):
            return None
        if divisors is not None:
            divisors = divisors.reshape(()) if divisors.size == 1 else divisors[None, None]
        requantizing = [ops.requantize(rule, types.bound or 0, epilogue.bias, ndim, divisors)]
        if rule.overflow == "error":  # Python then runs the layer again, and names the value that does not fit.
            requantizing.append(ops.require_within(*rule.word.extent, retry))
        return requantizing

    if not _always_fits(layer):
        return None
    return _of_bias_and_activation(layer, dtype)


def _of_bias_and_activation(layer: Layer, dtype: np.dtype) -> list[Operation] | None:
    ndim = len(layer.output.shape)
    activating = _of_activation(layer.epilogue.activation, dtype)
    bias = layer.epilogue.bias
    if activating is None or bias is None:
        return activating
    if is_placeholder(bias):
        return [ops.add(ops.along_channels(bias, ndim)), *activating]
    return [ops.add(ops.along_channels(bias.astype(dtype), ndim)), *activating] if bias.any() else activating


def as_operations(layer: Layer, position: int, others: Sequence[Array]) -> list[Operation] | None:
    """Return the operations that turn input number `position` of a cell-by-cell layer into its output."""
    kind = layer.description.kind
    if kind not in _CELL_BY_CELL or layer.steps or not all(map(is_readable, others)):
        return None
    if layer.inputs[position].shape != layer.output.shape or layer.epilogue.activation.mixes_channels:
        return None
    if all(info.dtype.itemsize == 1 for info in layer.inputs):
        return _as_table(layer, position, others)
    dtype = layer.types.work
    if layer.epilogue.is_definite or {info.dtype for info in layer.inputs} != {dtype} or dtype.kind != "f":
        return None
    finishing = _of_bias_and_activation(layer, dtype) if layer.output.dtype == dtype else None
    if finishing is None:
        return None

    def operand(values: Array) -> Array:
        by_channel = ops.along_channels(values.ravel(), len(layer.output.shape))
        return np.array(by_channel if kind == "batchnorm" else values, dtype)

    join = ops.multiply if layer.reduction.operation == "product" else ops.add
    operations = [join(other) for other in others]
    if layer.parameters.offsets is not None:
        operations.append(ops.add(operand(layer.parameters.offsets)))
    if layer.parameters.kernels is not None:
        operations.append(ops.multiply(operand(layer.parameters.kernels)))
    return [*operations, *finishing] or [Operation(_unchanged)]


def only_moves(layer: Layer) -> bool:
    """Whether each output is one of the input's values, unchanged."""
    keeps_type = {info.dtype for info in layer.inputs} == {layer.output.dtype} and not layer.output.word.is_narrow
    return keeps_type and layer.epilogue.activation is LINEAR and not layer.epilogue.requantization


def keeps_images_apart(layer: Layer) -> bool:
    """Whether the layer does the same to each image, so that it can be run on a part of the batch."""
    images = layer.input.shape[0]
    constant = layer.description.constant
    if layer.output.shape[0] != images or (constant is not None and len(constant) > 1):
        return False
    needed = layer.needs(Tile((range(1), *Tile.whole(layer.output.shape)[1:])))
    return all(info.shape[0] == images for info in layer.inputs) and all(tile.images == range(1) for tile in needed)


def of_softmax(layer: Layer) -> tuple[list[Array], list[Operation]] | None:
    """For a softmax of rows, return the `powers` and the operations that `softmax.of_rows` takes."""
    form = layer.epilogue.float_form
    function = form.function if form else layer.epilogue.activation
    if function.name != "softmax" or layer.description.kind != "activation" or len(layer.output.shape) != 2:
        return None
    if form is None:
        return ([], []) if layer.input.dtype == layer.output.dtype == np.float32 and not layer.steps else None
    has_bytes = layer.input.dtype.itemsize == layer.output.dtype.itemsize == 1
    if not has_bytes or form.output_scale is None or layer.types.overflow != "saturate":
        return None
    reals = form.dequantize([_BYTES.view(layer.input.dtype)])
    powers = np.exp(np.minimum(reals - reals[:, None], 0))
    hashable_form = form._replace(zeros=None, scales=None, function=None)  # type: ignore[arg-type]
    return [powers], [Operation(_quantize, constants=(hashable_form, *layer.output.word.extent))]


def _as_table(layer: Layer, position: int, others: Sequence[Array]) -> list[Operation] | None:
    """A layer on one or two bytes has few possible inputs. So NumPy computes them all, and the kernel looks them up."""
    form = layer.epilogue.float_form
    constant = layer.description.constant
    if len(others) > 1 or (constant is not None and constant.size > 1) or (form and form.function.mixes_channels):
        return None
    if layer.output.dtype.itemsize > 1 and layer.output.dtype != np.float32:
        return None
    new_axes = [1] * (len(layer.output.shape) - 1)
    grids = np.meshgrid(*[_BYTES] * len(layer.inputs), indexing="ij")
    if position:  # The table's rows belong to the value that is in the register.
        grids = grids[::-1]
    xs: list[Readable] = [
        grid.view(info.dtype).reshape(-1, *new_axes) for grid, info in zip(grids, layer.inputs, strict=True)
    ]
    has_one_factor = not layer.epilogue.requantization or all(
        (field == field[0]).all() for field in layer.epilogue.requantization.factor
    )
    if not has_one_factor or layer.parameters.weights is not None:
        return None
    table = np.empty(xs[0].shape, layer.output.dtype)
    try:
        with not_recording():
            forward(layer, xs, table, Tile.whole(table.shape))
    except ConvError:  # Some input would overflow, and only a real one may be refused.
        return None
    return [ops.look_up(table, *others)]


def _always_fits(layer: Layer) -> bool:
    """Whether every sum can be stored in the result's type as it is."""
    types = layer.types
    if types.result.kind == "f":
        cells_fit = layer.input.dtype.kind != "f" or layer.input.dtype.itemsize <= types.result.itemsize
        average_fits = layer.reduction.is_average and cells_fit and fits(layer.padding.value or 0, types.result)
        return types.result.itemsize >= types.work.itemsize or average_fits
    is_input_type = layer.reduction.picks and types.word == layer.input.word
    return types.bound is not None and (is_input_type or types.bound <= min(map(abs, types.word.extent)))


def _of_activation(function: Activation, dtype: np.dtype) -> list[Operation] | None:
    if function.clamp is None:
        has_kernel = function.is_arithmetic and dtype == np.float32
        return [Operation(_activate, constants=(function.name,))] if has_kernel else None
    if function.clamp == (-math.inf, math.inf):
        return []
    low, high = function.clamp
    if dtype.kind != "f":
        low, high = max(low, np.iinfo(dtype).min), min(high, np.iinfo(dtype).max)
    return [ops.clamp(low, high, dtype)]


def _unchanged(value: Value) -> Value:
    return value


def _activate(value: Any, name: str) -> Any:
    return activation(name).forward(value)


def _quantize(value: Any, form: FloatForm, low: int, high: int) -> Any:
    return form.quantize(value).clip(low, high)
