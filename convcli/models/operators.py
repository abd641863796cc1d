"""The operators that TFLite and ONNX share, as convcli's layers, with each runtime's integer arithmetic.

An operator's function returns the `Description` of a layer, or raises a `ConvError` that says why there is none.
"""

from math import frexp, prod
from typing import Any

import numpy as np

from convcli.engine.arrays import Array
from convcli.engine.rounding import ROUNDINGS, ScaleFactor
from convcli.errors import ConvError
from convcli.geometry import Shape
from convcli.layers.settings import Description
from convcli.models.graph import Node, Operand, Quantization, require

_XNNPACK_GAIN_BITS = 20
_CLAMP_LIMITS = {"relu6": (0, 6), "hard_tanh": (-1, 1)}


def layer(kind: str, operands: list[Operand], **settings: Any) -> Description:
    """Describe a layer. Its sources are those `operands` that other layers make; constants are left out."""
    first, *others = operands
    if first.number is None:
        raise ConvError(first.problem or "its input is constant")
    sources = tuple(operand.number for operand in others if operand.number is not None)
    return Description(kind, from_=first.number, with_=sources, **settings)


def weighted(node: Node, kind: str, x: Operand, weights: Operand, bias: Operand | None, **settings: Any) -> Description:
    """Describe a convolution or a dense layer."""
    axes = settings["kernel_layout"]
    is_grouped = settings.get("groups", 1) > 1 and axes != "ihwo"  # ihwo is TFLite's depthwise convolution.
    rule = "grouped" if is_grouped else kind
    settings = _integer_settings(node, rule, [x]) | {"kernel": weights.constant} | settings
    if node.result.quantization:
        settings |= _weight_settings(x, weights, bias, axes.index("o"))
    else:
        require(weights.is_float and (bias is None or bias.is_float), "its weights are quantized, but its input is not")
    if bias is None:
        return layer(kind, [x], use_bias=False, **settings)
    require(prod(bias.constant.shape[:-1]) == 1, "its bias differs from row to row")
    return layer(kind, [x], bias=bias.constant.ravel(), **settings)


def elementwise(node: Node, kind: str, operands: list[Operand], activation: str | None = None) -> Description:
    """Describe the sum or the product of two operands, of which one may be a constant. `kind` is add or multiply."""
    first, second = operands
    if first.number is None:
        first, second = second, first
    has_constant = second.number is None
    ndim = len(first.shape)
    second_shape = second.constant.shape if has_constant else second.shape
    settings = _integer_settings(node, kind, [first, second]) | {"broadcasts": True, "activation": activation}

    ranks_agree = len(second_shape) <= ndim if has_constant else len(second_shape) == ndim
    require(ranks_agree, "its inputs have different numbers of axes")
    second_shape = (1,) * (ndim - len(second_shape)) + second_shape
    can_broadcast = all(a == b or 1 in (a, b) for a, b in zip(first.shape, second_shape, strict=True))
    require(can_broadcast, "its inputs have different shapes")

    if has_constant:
        settings["constant"] = node.target.layout(ndim).to_engine(second.constant.reshape(second_shape))
    if node.result.quantization and kind == "add" and node.target.name == "xnnpack":
        settings = _xnnpack_add_settings(settings)
    elif node.result.quantization and node.target.name == "onnxruntime":
        settings["in_floats"] = "fuse"
    return layer(kind, [first, second], **settings)


def activation(node: Node, name: str, is_clamp: bool = False) -> Description:
    """Describe an activation that is a layer by itself.

    On integers, all but a clamp go through floats. That gives what the runtimes' lookup tables of 256 values hold.
    """
    x = node.input(0)
    output = node.result.quantization
    if output is None or (is_clamp and node.target.name != "onnxruntime"):
        return layer("activation", [x], activation=name, **_integer_settings(node, "clamp", [x]))
    require(output.dtype.itemsize == 1, "it has integers of more than 8 bits")
    settings = _integer_settings(node, "table", [x])
    return layer("activation", [x], activation=name, in_floats=node.target.rules["order"], **settings)


def quantize(node: Node) -> Description:
    """Describe a conversion to quantised integers, from floats or from integers with another scale."""
    x = node.input(0)
    output = _per_tensor(node.result.quantization)
    target = node.target
    if x.is_float:
        return layer("quantize", [x], in_floats=target.rules["quantize order"], **_output_settings(node, "quantize"))
    if target.name == "onnxruntime":
        return layer(
            "quantize", [x], in_floats=target.rules["quantize order"], **_integer_settings(node, "quantize", [x])
        )
    settings = _integer_settings(node, "clamp", [x])
    source = _per_tensor(x.quantization)
    if target.name in ("tflite-optimized", "xnnpack") and source.dtype.itemsize == 1:
        settings["rounding"] = "double-up"
    if target.name == "xnnpack" and source.dtype == output.dtype:
        settings |= _xnnpack_requantize_settings(float(source.scale[0] / output.scale[0]))
    return layer("quantize", [x], **settings)


def dequantize(node: Node) -> Description:
    x = node.input(0)
    return layer("dequantize", [x], in_floats="divide", **_per_tensor(x.quantization).as_settings("input"))


def mean(node: Node, axes: Shape, keeps_axes: bool) -> Description:
    """Describe a mean over all spatial axes, which is global average pooling."""
    x = node.input(0)
    shape = x.shape
    ndim = len(shape)
    spatial_axes = list(range(1, ndim - 1) if node.target.channels_last else range(2, ndim))
    averaged_axes = sorted({axis % ndim for axis in axes})
    require(spatial_axes and averaged_axes == spatial_axes, "it does not average each whole channel")
    settings = _integer_settings(node, "mean", [x])
    count = prod(shape[axis] for axis in spatial_axes)
    if settings:
        if settings["rounding"] == "float32":
            settings["output_scale"] = settings["output_scale"] * np.float32(count)
        elif node.target.name == "tflite-optimized" and keeps_axes and ndim == 4:
            settings = _optimized_mean_settings(settings, count) | {"rounding": node.target.rules["conv"]}
        else:
            settings = _reference_mean_settings(settings, count)
    return layer("mean", [x], flattens=not keeps_axes, **settings)


def scale_preserving(node: Node, kind: str, operands: list[Operand], **settings: Any) -> Description:
    """Describe a layer whose output has the scale of its inputs, such as a reshape or a pooling."""
    if node.result.quantization:
        output = _per_tensor(node.result.quantization)
        require(all(output.is_like(operand.quantization) for operand in operands), "it changes the scale")
    return layer(kind, operands, **settings)


def reshape(node: Node, shape: Shape) -> Description:
    """Describe a reshape. One size in `shape` may be -1, which stands for whatever is left."""
    x = node.input(0)
    known_size = prod(size for size in shape if size != -1)
    shape = tuple(prod(x.shape) // max(known_size, 1) if size == -1 else size for size in shape)
    if shape == (x.shape[0], prod(x.shape[1:])):
        return scale_preserving(node, "flatten", [x])
    return scale_preserving(node, "reshape", [x], arrangement=shape)


def squeeze(node: Node, axes: Shape) -> Description:
    """Describe the removal of axes of size 1. Without `axes`, all of them are removed."""
    placeholder = np.broadcast_to(0, node.input(0).shape)
    return reshape(node, np.squeeze(placeholder, axes or None).shape)


def unsqueeze(node: Node, axes: Shape) -> Description:
    placeholder = np.broadcast_to(0, node.input(0).shape)
    return reshape(node, np.expand_dims(placeholder, axes).shape)


def transpose(node: Node, order: Shape) -> Description:
    return scale_preserving(node, "transpose", [node.input(0)], arrangement=tuple(axis % len(order) for axis in order))


def concat(node: Node, axis: int) -> Description:
    operands = node.inputs_from(0)
    for operand in operands:
        require(operand.number is not None, operand.problem or "one of its inputs is a constant")
    require(is_channel_axis(node, axis), "it does not join its inputs along the channel axis")
    return scale_preserving(node, "concat" if len(operands) > 1 else "activation", operands)


def pad(node: Node, pairs: Array, value: float | None) -> Description:
    """Describe constant padding. `pairs` has a row (before, after) for each axis, and `value` defaults to a real 0."""
    x = node.input(0)
    if value is None:
        value = x.quantization.zero.item() if x.quantization else 0
    return scale_preserving(node, "pad", [x], arrangement=tuple(pairs.ravel().tolist()), pad_value=value)


def upsample(node: Node, shape: Shape) -> Description:
    """Describe nearest-neighbour resizing to `shape`, by an integer factor along each axis."""
    x = node.input(0)
    pairs = list(zip(shape, x.shape, strict=True))
    require(all(new >= old and new % old == 0 for new, old in pairs), "it does not enlarge by integer factors")
    return scale_preserving(node, "upsample", [x], arrangement=tuple(new // old for new, old in pairs))


def is_channel_axis(node: Node, axis: int) -> bool:
    ndim = len(node.input(0).shape)
    return axis % ndim == (ndim - 1 if node.target.channels_last else 1)


# The settings of quantised layers.


def _per_tensor(quantization: Quantization | None) -> Quantization:
    """Return `quantization` if it has a single scale. Only weights and biases may have one for each channel."""
    if quantization is None:
        raise ConvError("it has integers without a scale, or mixes integers and floats")
    require(len(quantization.scale) == 1, "its input or output has a scale for each channel")
    require(quantization.dtype.kind in "iu", f"it has values of the type {quantization.dtype}")
    return quantization


def _output_settings(node: Node, rule: str) -> dict[str, Any]:
    """Return the settings that quantise a node's output. `rule` is a key of the runtime's rounding rules."""
    output = _per_tensor(node.result.quantization)
    return {
        "rounding": node.target.rules[rule],
        "dtype": output.dtype,
        "overflow": "saturate",
        "output_zero": output.zero,
        "output_scale": output.scale,
    }


def _integer_settings(node: Node, rule: str, operands: list[Operand]) -> dict[str, Any]:
    """Return the settings that make a layer an integer one. There are none for floats."""
    if node.result.quantization is None and all(operand.is_float for operand in operands):
        return {}
    inputs = [_per_tensor(operand.quantization) for operand in operands]
    scales = np.concatenate([quantization.scale for quantization in inputs])
    zeros = np.concatenate([quantization.zero for quantization in inputs])
    return {"input_scale": scales, "input_zero": zeros} | _output_settings(node, rule)


def _weight_settings(x: Operand, weights: Operand, bias: Operand | None, filter_axis: int) -> dict[str, Any]:
    """Check the quantisation of the weights and the bias, and return the weights' scale and zero point as settings."""
    quantization = weights.quantization
    if quantization is None:
        raise ConvError("its input is quantized, but its weights are not")
    require(weights.constant.dtype in (np.int8, np.uint8), f"its weights have the type {weights.constant.dtype}")
    is_per_filter = quantization.axis is None or quantization.axis % weights.constant.ndim == filter_axis
    require(
        len(quantization.scale) == 1 or is_per_filter, "its weights have several scales, but not one for each filter"
    )
    if bias is not None:
        require(bias.constant.dtype in (np.int32, np.int64), f"its bias has the type {bias.constant.dtype}")
    if bias is not None and bias.quantization:
        scale_of_sums = _per_tensor(x.quantization).scale * quantization.scale
        has_scale_of_sums = np.allclose(bias.quantization.scale, scale_of_sums, rtol=1e-6, atol=0)
        require(
            has_scale_of_sums and not bias.quantization.zero.any(),
            "its bias has a zero point, or a scale that is not input scale * kernel scale",
        )
    return {"kernel_scale": quantization.scale, "kernel_zero": quantization.zero if quantization.zero.any() else None}


def _xnnpack_add_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Replace an add's scales as XNNPACK does: each input gets a multiplier of about 20 bits, and the sum a shift."""
    output_scale = settings.pop("output_scale")
    ratios = settings.pop("input_scale") / output_scale
    _, exponent = frexp(ratios.max())
    shift = _XNNPACK_GAIN_BITS + 1 - exponent
    gains = tuple(int(gain) for gain in np.rint(np.ldexp(ratios, shift)))
    if limits := _CLAMP_LIMITS.get(settings["activation"] or ""):
        # Without scales, a clamp's limits count the output's steps.
        low, high = ROUNDINGS["half-away"].of_floats(np.array(limits, np.float32) / output_scale[0])
        settings["activation"] = f"clip({low:g}, {high:g})"
    return settings | {"gains": gains, "right_shift": shift}


def _xnnpack_requantize_settings(ratio: float) -> dict[str, Any]:
    """Return the settings with which XNNPACK changes a scale: it multiplies by an integer of 15 bits, and shifts."""
    _, exponent = frexp(ratio)
    shift = 15 - max(exponent, 0)
    return {
        "gains": (round(ratio * 2**shift),),
        "right_shift": shift,
        "rounding": "half-up",
        "input_scale": None,
        "output_scale": None,
    }


def _optimized_mean_settings(settings: dict[str, Any], count: int) -> dict[str, Any]:
    """Replace a mean's scales as TFLite's optimised kernel does. It folds the input's zero point into the output's."""
    input_scale = settings.pop("input_scale")
    output_scale = settings.pop("output_scale")
    ratio = input_scale / (np.float32(count) * output_scale)
    factor = ScaleFactor.of_floats(ratio, ratio.astype(np.float64))
    rescaled_zero = settings.pop("input_zero").astype(np.float32) * input_scale / output_scale
    output_zero = settings["output_zero"] - ROUNDINGS["half-away"].of_floats(rescaled_zero)
    return settings | {"multiplier": factor.multiplier, "shift": factor.shift, "output_zero": output_zero}


def _reference_mean_settings(settings: dict[str, Any], count: int) -> dict[str, Any]:
    """Replace a mean's scales as TFLite's reference kernel does. It divides the multiplier by the count."""
    ratio = settings.pop("input_scale").astype(np.float64) / settings.pop("output_scale")
    factor = ScaleFactor.of_floats(ratio.astype(np.float32), ratio)
    extra_bits = min(count.bit_length() - 1, 32, 31 + factor.shift.item())
    return settings | {"multiplier": (factor.multiplier << extra_bits) // count, "shift": factor.shift - extra_bits}
