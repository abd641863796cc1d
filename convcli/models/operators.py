"""The operators that both formats have, as our layers, with each runtime's way of computing them in integers."""

from math import frexp, prod
from typing import Any

import numpy as np

from convcli.engine.arrays import Array
from convcli.engine.rounding import ROUNDINGS, ScaleFactor
from convcli.errors import ConvError
from convcli.geometry import Shape
from convcli.layers.settings import Description
from convcli.models.graph import Node, Operand, Quantization, require

_GAIN_BITS = 20


def layer(kind: str, operands: list[Operand], **settings: Any) -> Description:
    """The layer reads those of the operands that other layers make."""
    first, *others = operands
    if first.number is None:
        raise ConvError(first.problem or "its input is constant")
    sources = tuple(operand.number for operand in others if operand.number is not None)
    return Description(kind, from_=first.number, with_=sources, **settings)


def per_tensor(quantization: Quantization | None) -> Quantization:
    """Only weights and biases may have a scale for each channel."""
    if quantization is None:
        raise ConvError("it has integers without a scale, or mixes integers and floats")
    require(len(quantization.scale) == 1, "its input or output has a scale for each channel")
    require(quantization.dtype.kind in "iu", f"it has values of the type {quantization.dtype}")
    return quantization


def _storing(node: Node, rule: str) -> dict[str, Any]:
    output = per_tensor(node.result.quantization)
    return {
        "rounding": node.target.rules[rule],
        "dtype": output.dtype,
        "overflow": "saturate",
        "output_zero": output.zero,
        "output_scale": output.scale,
    }


def _quantized(node: Node, rule: str, operands: list[Operand]) -> dict[str, Any]:
    """The settings that make a layer an integer one. There are none for floats."""
    if node.result.quantization is None and all(operand.is_float for operand in operands):
        return {}
    inputs = [per_tensor(operand.quantization) for operand in operands]
    scales, zeros = np.concatenate([each.scale for each in inputs]), np.concatenate([each.zero for each in inputs])
    return {"input_scale": scales, "input_zero": zeros} | _storing(node, rule)


def weighted(node: Node, kind: str, x: Operand, weights: Operand, bias: Operand | None, **settings: Any) -> Description:
    """A convolution or a dense layer."""
    axes = settings["kernel_layout"]
    is_grouped = settings.get("groups", 1) > 1 and axes != "ihwo"
    settings = _quantized(node, "grouped" if is_grouped else kind, [x]) | {"kernel": weights.constant} | settings
    if node.result.quantization:
        settings |= _quantized_weights(x, weights, bias, axes.index("o"))
    else:
        require(weights.is_float and (bias is None or bias.is_float), "its weights alone are quantised")
    if bias is None:
        return layer(kind, [x], use_bias=False, **settings)
    require(prod(bias.constant.shape[:-1]) == 1, "its bias differs from row to row")
    return layer(kind, [x], bias=bias.constant.ravel(), **settings)


def _quantized_weights(x: Operand, weights: Operand, bias: Operand | None, filter_axis: int) -> dict[str, Any]:
    kernel = weights.quantization
    if kernel is None:
        raise ConvError("its input is quantised, and its weights are not")
    require(weights.constant.dtype in (np.int8, np.uint8), f"its weights have the type {weights.constant.dtype}")
    is_per_filter = kernel.axis is None or kernel.axis % weights.constant.ndim == filter_axis
    require(len(kernel.scale) == 1 or is_per_filter, "its weights have scales along another axis than the filters")
    if bias is not None:
        require(bias.constant.dtype in (np.int32, np.int64), f"its bias has the type {bias.constant.dtype}")
    if bias is not None and bias.quantization:
        scale_of_sums = per_tensor(x.quantization).scale * kernel.scale
        is_like_sums = np.allclose(bias.quantization.scale, scale_of_sums, rtol=1e-6, atol=0)
        require(is_like_sums and not bias.quantization.zero.any(), "its bias has a scale of its own")
    return {"kernel_scale": kernel.scale, "kernel_zero": kernel.zero if kernel.zero.any() else None}


def cell_wise(node: Node, kind: str, operands: list[Operand], activation: str | None = None) -> Description:
    """`add` or `multiply`, of two operands."""
    first, second = operands if operands[0].number is not None else operands[::-1]
    ndim, other_shape = len(first.shape), second.constant.shape if second.number is None else second.shape
    settings = _quantized(node, kind, [first, second]) | {"broadcasts": True, "activation": activation}
    has_rank = len(other_shape) <= ndim if second.number is None else len(other_shape) == ndim
    require(has_rank, "its operands differ in rank")
    padded = (1,) * (ndim - len(other_shape)) + other_shape
    require(
        all(1 in pair or pair[0] == pair[1] for pair in zip(first.shape, padded, strict=True)),
        "its operands differ in shape",
    )
    if second.number is None:
        settings["constant"] = node.target.layout(ndim).to_engine(second.constant.reshape(padded))
    if node.result.quantization and kind == "add" and node.target.runtime == "xnnpack":
        settings = _with_gains(settings)
    elif node.result.quantization and node.target.runtime == "onnxruntime":
        settings["in_floats"] = "fuse"
    return layer(kind, [first, second], **settings)


def _with_gains(settings: dict[str, Any]) -> dict[str, Any]:
    """XNNPACK gives each input a whole multiplier of about 20 bits, and shifts their sum."""
    ratios, scale = settings.pop("input_scale") / settings["output_scale"], settings.pop("output_scale")[0]
    shift = _GAIN_BITS + 1 - frexp(ratios.max())[1]
    gains = tuple(int(each) for each in np.rint(np.ldexp(ratios, shift)))
    limits = {"relu6": (0, 6), "hard_tanh": (-1, 1)}.get(settings["activation"] or "")
    if limits:  # Without scales, a clamp counts steps.
        settings["activation"] = "clip({:g}, {:g})".format(
            *ROUNDINGS["half-away"].of_floats(np.array(limits, np.float32) / scale)
        )
    return settings | {"gains": gains, "right_shift": shift}


def activation(node: Node, name: str, is_clamp: bool = False) -> Description:
    """On integers, all but a clamp go through floats, which is what the runtimes' tables of 256 values hold."""
    x, output = node.input(0), node.result.quantization
    if output is None or (is_clamp and node.target.runtime != "onnxruntime"):
        return layer("activation", [x], activation=name, **_quantized(node, "clamp", [x]))
    require(output.dtype.itemsize == 1, "it has words of more than 8 bits")
    settings = _quantized(node, "table", [x])
    return layer("activation", [x], activation=name, in_floats=node.target.rules["order"], **settings)


def quantize(node: Node) -> Description:
    x, output, target = node.input(0), per_tensor(node.result.quantization), node.target
    if x.is_float:
        return layer("quantize", [x], in_floats=target.rules["quantize order"], **_storing(node, "quantize"))
    if target.runtime == "onnxruntime":
        return layer("quantize", [x], in_floats=target.rules["quantize order"], **_quantized(node, "quantize", [x]))
    settings, source = _quantized(node, "clamp", [x]), per_tensor(x.quantization)
    if target.runtime in ("tflite-optimized", "xnnpack") and source.dtype.itemsize == 1:
        settings["rounding"] = "double-up"
    if target.runtime == "xnnpack" and source.dtype == output.dtype:
        settings |= _xnnpack_s_conversion(float(source.scale[0] / output.scale[0]))
    return layer("quantize", [x], **settings)


def _xnnpack_s_conversion(ratio: float) -> dict[str, Any]:
    """It multiplies by a whole number of 15 bits, and shifts."""
    shift = 15 - max(frexp(ratio)[1], 0)
    gain = {"gains": (round(ratio * 2**shift),), "right_shift": shift, "rounding": "half-up"}
    return gain | {"input_scale": None, "output_scale": None}


def dequantize(node: Node) -> Description:
    x = node.input(0)
    return layer("dequantize", [x], in_floats="divide", **per_tensor(x.quantization).as_settings("input"))


def mean(node: Node, axes: Shape, keeps_axes: bool) -> Description:
    x = node.input(0)
    shape = x.shape
    maps = range(1, len(shape) - 1) if node.target.channels_last else range(2, len(shape))
    require(sorted({axis % len(shape) for axis in axes}) == list(maps) != [], "it is not over whole maps")
    settings, count = _quantized(node, "mean", [x]), prod(shape[axis] for axis in maps)
    if settings and settings["rounding"] == "float32":
        settings["output_scale"] = settings["output_scale"] * np.float32(count)
    elif settings and node.target.runtime == "tflite-optimized" and keeps_axes and len(shape) == 4:
        scale, output_scale = settings.pop("input_scale"), settings.pop("output_scale")
        ratio = scale / (np.float32(count) * output_scale)
        factor = ScaleFactor.of_floats(ratio, ratio.astype(np.float64))
        moved = settings.pop("input_zero").astype(np.float32) * scale / output_scale
        settings |= {
            "multiplier": factor.multiplier,
            "shift": factor.shift,
            "output_zero": settings["output_zero"] - ROUNDINGS["half-away"].of_floats(moved),
            "rounding": node.target.rules["conv"],
        }
    elif settings:
        ratio = settings.pop("input_scale").astype(np.float64) / settings.pop("output_scale")
        factor = ScaleFactor.of_floats(ratio.astype(np.float32), ratio)
        extra = min(count.bit_length() - 1, 32, 31 + factor.shift.item())  # TFLite divides the multiplier by the count.
        settings |= {"multiplier": (factor.multiplier << extra) // count, "shift": factor.shift - extra}
    return layer("mean", [x], flattens=not keeps_axes, **settings)


def moving(node: Node, kind: str, operands: list[Operand], **settings: Any) -> Description:
    """A layer that only moves or picks values, and so keeps their scale."""
    if node.result.quantization:
        output = per_tensor(node.result.quantization)
        require(all(output.is_like(operand.quantization) for operand in operands), "it changes the scale")
    return layer(kind, operands, **settings)


def reshape(node: Node, shape: Shape) -> Description:
    """One size may be -1."""
    x = node.input(0)
    known = prod(size for size in shape if size != -1)
    shape = tuple(prod(x.shape) // max(known, 1) if size == -1 else size for size in shape)
    if shape == (x.shape[0], prod(x.shape[1:])):
        return moving(node, "flatten", [x])
    return moving(node, "reshape", [x], arrangement=shape)


def squeeze(node: Node, axes: Shape) -> Description:
    """Without `axes`, every axis of size 1 goes."""
    return reshape(node, np.squeeze(np.broadcast_to(0, node.input(0).shape), axes or None).shape)


def unsqueeze(node: Node, axes: Shape) -> Description:
    return reshape(node, np.expand_dims(np.broadcast_to(0, node.input(0).shape), axes).shape)


def transpose(node: Node, order: Shape) -> Description:
    return moving(node, "transpose", [node.input(0)], arrangement=tuple(axis % len(order) for axis in order))


def concat(node: Node, axis: int) -> Description:
    operands = node.inputs_from(0)
    for operand in operands:
        require(operand.number is not None, operand.problem or "it joins a constant")
    require(is_channel_axis(node, axis), "it joins along another axis than the channels")
    return moving(node, "concat" if len(operands) > 1 else "activation", operands)


def pad(node: Node, pairs: Array, value: float | None) -> Description:
    x = node.input(0)
    if value is None:
        value = x.quantization.zero.item() if x.quantization else 0
    return moving(node, "pad", [x], arrangement=tuple(pairs.ravel().tolist()), pad_value=value)


def upsample(node: Node, shape: Shape) -> Description:
    x = node.input(0)
    pairs = list(zip(shape, x.shape, strict=True))
    require(all(new >= old and new % old == 0 for new, old in pairs), "it does not enlarge by whole factors")
    return moving(node, "upsample", [x], arrangement=tuple(new // old for new, old in pairs))


def is_channel_axis(node: Node, axis: int) -> bool:
    ndim = len(node.input(0).shape)
    return axis % ndim == (ndim - 1 if node.target.channels_last else 1)
