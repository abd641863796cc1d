"""A reader for each of ONNX's operators. The operands may be floats, or integers with their scales."""

from collections.abc import Callable
from functools import partial
from math import isclose, prod
from typing import Any

import numpy as np

from convcli.engine.arrays import Array
from convcli.geometry import Shape
from convcli.layers.settings import Description
from convcli.layout import window_letters
from convcli.models import operators
from convcli.models.graph import Node, Operand, OperatorReader, require

_AUTO_PADS = {"SAME_UPPER": "same", "SAME_LOWER": "same-lower", "VALID": "valid", "NOTSET": None, "": None}


_ACTIVATIONS = {
    "Relu": "relu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "HardSwish": "hard_swish",
    "Softplus": "softplus",
    "Softsign": "softsign",
    "Mish": "mish",
}


def _input_or_attribute(node: Node, index: int, name: str) -> Shape:
    """Read numbers from input `index`, or else from the attribute `name`, which is where older opsets have them."""
    operand = node.optional_input(index)
    return operand.numbers if operand else tuple(np.ravel(node.attribute(name, ())).tolist())


def _window_settings(node: Node) -> dict[str, Any]:
    rank = len(node.input(0).shape) - 2
    pads = node.attribute("pads", [0] * 2 * rank)
    # ONNX lists the start of every axis and then the end of every axis. convcli lists both sides of each axis in turn.
    sides = tuple(side for axis in range(rank) for side in pads[axis::rank])
    return {
        "stride": tuple(node.attribute("strides", [1])),
        "dilation": tuple(node.attribute("dilations", [1])),
        "pad": _AUTO_PADS[node.attribute("auto_pad", "NOTSET")] or sides,
    }


def _convolution(node: Node, channel_axes: str = "oi", **settings: Any) -> Description:
    """Read a convolution. `channel_axes` names the first two axes of its weights."""
    x = node.input(0)
    weights = node.input(1)
    bias = node.optional_input(2)
    size = weights.constant.shape[2:]
    require(tuple(node.attribute("kernel_shape", size)) == size, "its kernel_shape does not match its weights")
    settings |= _window_settings(node) | {"kernel_layout": channel_axes + window_letters(len(size))}
    return operators.weighted(node, "conv", x, weights, bias, groups=node.attribute("group", 1), **settings)


def _transposed_convolution(node: Node) -> Description:
    return _convolution(node, "io", transposed=True, output_padding=tuple(node.attribute("output_padding", [0])))


def _dense(node: Node) -> Description:
    x = node.input(0)
    weights = node.input(1)
    bias = node.optional_input(2)
    require(len(x.shape) == weights.constant.ndim == 2, "its inputs are not both 2-D matrices")
    if bias is None:
        node.ignore("beta")
    return operators.weighted(node, "dense", x, weights, bias, kernel_layout="oi" if node.attribute("transB") else "io")


def _pool(mode: str, node: Node) -> Description:
    settings = {"size": tuple(node.attribute("kernel_shape")), "mode": mode, "ceil": bool(node.attribute("ceil_mode"))}
    if mode == "avg":
        require(
            node.result.quantization is None,
            "it is quantized, and its rounding depends on the order in which the runtime adds floats",
        )
        settings["count_pad"] = bool(node.attribute("count_include_pad"))
    node.ignore("storage_order")  # It only affects the second output, the indices of the maxima.
    return operators.scale_preserving(node, "pool", [node.input(0)], **settings, **_window_settings(node))


def _global_average(node: Node) -> Description:
    return operators.mean(node, tuple(range(2, len(node.input(0).shape))), keeps_axes=True)


def _mean(node: Node) -> Description:
    node.ignore("noop_with_empty_axes")  # A mean without axes is refused anyway.
    return operators.mean(node, _input_or_attribute(node, 1, "axes"), bool(node.attribute("keepdims", 1)))


def _batch_norm(node: Node) -> Description:
    node.ignore("momentum", "is_test")
    weights = {name: node.input(index).constant for index, name in enumerate(("scale", "B", "mean", "var"), 1)}
    return operators.layer("batchnorm", [node.input(0)], weights=weights, epsilon=node.attribute("epsilon", 1e-5))


def _elementwise(kind: str, change: Callable[[Array], Array] | None, node: Node) -> Description:
    """Read an Add or a Mul. Sub and Div become those when `change` negates or inverts their constant operand."""
    node.ignore("broadcast")  # Before opset 7, it allowed what is now always allowed.
    first = node.input(0)
    second = node.input(1)
    if change:
        require(second.number is None and second.is_float, "its second input is not a float constant")
        with np.errstate(all="ignore"):
            second = Operand.of(np.asarray(change(second.constant)))
    return operators.elementwise(node, kind, [first, second])


def _activation_with_alpha(name: str, default: float, node: Node) -> Description:
    return operators.activation(node, f"{name}({node.attribute('alpha', default)!r})")


def _gelu(node: Node) -> Description:
    return operators.activation(node, f"gelu({node.attribute('approximate') == 'tanh'})")


def _hard_sigmoid(node: Node) -> Description:
    slope = node.attribute("alpha", 0.2)
    offset = node.attribute("beta", 0.5)
    require(isclose(slope, 1 / 6, rel_tol=1e-6) and offset == 0.5, "its slope is not 1/6, or its offset is not 0.5")
    return operators.activation(node, "hard_sigmoid")


def _clip(node: Node) -> Description:
    limits = [_input_or_attribute(node, 1, "min"), _input_or_attribute(node, 2, "max")]
    low, high = (limit[0] if limit and np.isfinite(limit[0]) else None for limit in limits)
    return operators.activation(node, "relu6" if (low, high) == (0, 6) else f"clip({low!r}, {high!r})")


def _softmax(name: str, node: Node) -> Description:
    """Read a Softmax or a LogSoftmax. Before opset 13, they worked over `axis` and all later axes together."""
    takes_later_axes_too = node.attribute("opset", node.opset) < 13
    axis = node.attribute("axis", 1 if takes_later_axes_too else -1)
    has_more_axes = takes_later_axes_too and prod(node.input(0).shape[2:]) > 1
    require(
        operators.is_channel_axis(node, axis) and not has_more_axes, "it does not work along the channel axis alone"
    )
    return operators.activation(node, name)


def _reshape(node: Node) -> Description:
    old_shape = node.input(0).shape
    new_shape = _input_or_attribute(node, 1, "shape")
    if not node.attribute("allowzero"):  # A size of 0 then keeps the old size.
        new_shape = tuple(size or old_shape[axis] for axis, size in enumerate(new_shape))
    return operators.reshape(node, new_shape)


def _flatten(node: Node) -> Description:
    leading_sizes = node.input(0).shape[: node.attribute("axis", 1)]
    return operators.reshape(node, (prod(leading_sizes), -1))


def _transpose(node: Node) -> Description:
    reversed_axes = reversed(range(len(node.input(0).shape)))
    return operators.transpose(node, tuple(node.attribute("perm", reversed_axes)))


def _pad(node: Node) -> Description:
    pairs = np.reshape(_input_or_attribute(node, 1, "pads"), (2, -1)).T
    value = _input_or_attribute(node, 2, "value")
    return operators.pad(node, pairs, value[0] if value else None)


def _resize(node: Node) -> Description:
    """Read a Resize or an Upsample. Only nearest-neighbour resizing that repeats each cell is supported."""
    is_before_opset_11 = node.opset < 11
    coordinates = node.attribute("coordinate_transformation_mode", "asymmetric" if is_before_opset_11 else "half_pixel")
    rounding = node.attribute("nearest_mode", "floor" if is_before_opset_11 else "round_prefer_floor")
    if coordinates == "asymmetric":
        repeats_cells = rounding == "floor"
    else:
        repeats_cells = coordinates in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round")
    require(node.attribute("mode", "nearest") == "nearest" and repeats_cells, "it does more than repeat cells")
    # These, and the region of interest, matter only in the other modes.
    node.ignore("antialias", "cubic_coeff_a", "exclude_outside", "extrapolation_value")
    node.optional_input(1)
    scales = _input_or_attribute(node, 1 if is_before_opset_11 else 2, "scales")
    sizes = _input_or_attribute(node, 3, "sizes")
    if not sizes:
        require(all(scale == int(scale) for scale in scales), "it does not enlarge by integer factors")
        sizes = tuple(int(scale) * size for scale, size in zip(scales, node.input(0).shape, strict=True))
    return operators.upsample(node, sizes)


READERS: dict[str, OperatorReader] = {
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "Gemm": _dense,
    "MatMul": _dense,
    "MaxPool": partial(_pool, "max"),
    "AveragePool": partial(_pool, "avg"),
    "GlobalAveragePool": _global_average,
    "GlobalMaxPool": lambda node: operators.scale_preserving(node, "pool", [node.input(0)], global_=True),
    "ReduceMean": _mean,
    "BatchNormalization": _batch_norm,
    "Add": partial(_elementwise, "add", None),
    "Mul": partial(_elementwise, "multiply", None),
    "Sub": partial(_elementwise, "add", np.negative),
    "Div": partial(_elementwise, "multiply", np.reciprocal),
    **{operator: partial(operators.activation, name=name) for operator, name in _ACTIVATIONS.items()},
    "LeakyRelu": partial(_activation_with_alpha, "leaky_relu", 0.01),
    "Elu": partial(_activation_with_alpha, "elu", 1.0),
    "Celu": partial(_activation_with_alpha, "celu", 1.0),
    "Gelu": _gelu,
    "HardSigmoid": _hard_sigmoid,
    "Clip": _clip,
    "Softmax": partial(_softmax, "softmax"),
    "LogSoftmax": partial(_softmax, "log_softmax"),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": lambda node: operators.squeeze(node, _input_or_attribute(node, 1, "axes")),
    "Unsqueeze": lambda node: operators.unsqueeze(node, _input_or_attribute(node, 1, "axes")),
    "Transpose": _transpose,
    "Concat": lambda node: operators.concat(node, node.attribute("axis", 1)),
    "Pad": _pad,
    "Resize": _resize,
    "Upsample": _resize,
}
