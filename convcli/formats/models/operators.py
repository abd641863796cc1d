"""What both kinds of model file have, as our layers, with each runtime's way of doing it in integers."""

from math import frexp, prod
from typing import Any

import numpy as np

from convcli.engine.arrays import Array
from convcli.engine.rounding import ROUNDINGS, Factor
from convcli.formats.models.graph import Graph, Operand, Quantization, Result, require
from convcli.geometry import Shape

_GAIN_BITS = 20


def _storing(graph: Graph, rule: str, output: Quantization) -> dict[str, Any]:
    return {"rounding": graph.rules[rule], "dtype": output.dtype, "overflow": "saturate", "output_zero": output.zero}


def _quantized(graph: Graph, rule: str, operands: list[Operand], result: Result) -> dict[str, Any]:
    """Nothing for floats."""
    own = [each.quantization for each in operands]
    if result.quantization is None:
        require(all(graph.dtype_of(each).kind == "f" for each in operands), "it mixes integers and floats")
        return {}
    require(all(own), "it mixes integers and floats")
    scales, zeros = (np.concatenate([each[field] for each in own if each]) for field in (0, 1))
    output = _storing(graph, rule, result.quantization) | {"output_scale": result.quantization.scale}
    return {"input_scale": scales, "input_zero": zeros} | output


def weighted(
    graph: Graph, result: Result, kind: str, x: Operand, weights: Operand, bias: Operand | None, **settings: Any
) -> None:
    """A convolution or a dense layer."""
    is_grouped = settings.get("groups", 1) > 1 and settings["kernel_layout"] != "ihwo"
    rule = "grouped" if is_grouped else kind
    settings |= _quantized(graph, rule, [x], result) | {"kernel": weights.constant}
    require((weights.constant.dtype.kind == "f") == (result.quantization is None), "its weights alone are quantised")
    if result.quantization and weights.quantization:
        settings |= weights.quantization.as_settings("kernel")
        settings["kernel_zero"] = settings["kernel_zero"] if settings["kernel_zero"].any() else None
    settings |= {"use_bias": False} if bias is None else {"bias": bias.constant.ravel()}
    graph.add(result, kind, [x], **settings)


def cell_wise(graph: Graph, result: Result, kind: str, operands: list[Operand], activation: str | None = None) -> None:
    """`add` or `multiply`, of two operands."""
    operands = operands if operands[0].number is not None else operands[::-1]
    ndim, other = len(graph.shape_of(operands[0])), graph.shape_of(operands[1])
    settings = _quantized(graph, kind, operands, result) | {"broadcasts": True, "activation": activation}
    require(len(other) <= ndim if operands[1].number is None else len(other) == ndim, "its operands differ in rank")
    padded = (1,) * (ndim - len(other)) + other
    require(
        all(1 in pair or len(set(pair)) == 1 for pair in zip(graph.shape_of(operands[0]), padded, strict=True)),
        "its operands differ in shape",
    )
    if operands[1].number is None:
        settings["constant"] = graph.layout(ndim).to_engine(operands[1].constant.reshape(padded))
    if result.quantization and kind == "add" and graph.runtime == "xnnpack":
        settings = _with_gains(settings)
    elif result.quantization and kind == "add" and graph.runtime == "onnxruntime":
        settings["in_floats"] = "fuse"
    graph.add(result, kind, operands, **settings)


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


def activation(graph: Graph, result: Result, x: Operand, name: str, is_clamp: bool = False) -> None:
    """On integers, all but a clamp go through floats, which is what the runtimes' tables of 256 values hold."""
    if result.quantization is None or (is_clamp and graph.runtime != "onnxruntime"):
        graph.add(result, "activation", [x], activation=name, **_quantized(graph, "clamp", [x], result))
    else:
        require(result.quantization.dtype.itemsize == 1, "it has words of more than 8 bits")
        settings = _quantized(graph, "table", [x], result) | {"in_floats": graph.rules["order"]}
        graph.add(result, "activation", [x], activation=name, **settings)


def quantize(graph: Graph, result: Result, x: Operand) -> None:
    assert result.quantization is not None
    if x.quantization and graph.runtime != "onnxruntime":
        settings = _quantized(graph, "clamp", [x], result)
        ratio = float(x.quantization.scale[0] / result.quantization.scale[0])
        if graph.runtime == "xnnpack" and x.quantization.dtype == result.quantization.dtype:
            settings |= _xnnpack_s_conversion(ratio)
        graph.add(result, "quantize", [x], **settings)
        return
    settings = _storing(graph, "quantize", result.quantization) | {"output_scale": result.quantization.scale}
    settings |= x.quantization.as_settings("input") if x.quantization else {}
    graph.add(result, "quantize", [x], in_floats=graph.rules["quantize order"], **settings)


def _xnnpack_s_conversion(ratio: float) -> dict[str, Any]:
    """It multiplies by a whole number of 15 bits, and shifts."""
    shift = 15 - max(frexp(ratio)[1], 0)
    gain = {"gains": (round(ratio * 2**shift),), "right_shift": shift, "rounding": "half-up"}
    return gain | {"input_scale": None, "output_scale": None}


def dequantize(graph: Graph, result: Result, x: Operand) -> None:
    require(x.quantization, "its input has no scale")
    assert x.quantization is not None
    graph.add(result, "dequantize", [x], in_floats="divide", **x.quantization.as_settings("input"))


def mean(graph: Graph, result: Result, x: Operand, axes: Shape, keeps_axes: bool) -> None:
    shape = graph.shape_of(x)
    maps = range(1, len(shape) - 1) if graph.channels_last else range(2, len(shape))
    require(sorted({axis % len(shape) for axis in axes}) == list(maps) != [], "it is not over whole maps")
    settings, count = _quantized(graph, "mean", [x], result), prod(shape[axis] for axis in maps)
    if settings and settings["rounding"] == "float32":
        settings["output_scale"] = settings["output_scale"] * np.float32(count)
    elif settings and graph.runtime == "tflite-optimized" and keeps_axes and len(shape) == 4:
        scale, output_scale = settings.pop("input_scale"), settings.pop("output_scale")
        ratio = scale / (np.float32(count) * output_scale)
        factor, moved = (
            Factor.of_floats(ratio, ratio.astype(np.float64)),
            settings.pop("input_zero").astype(np.float32) * scale / output_scale,
        )
        zero = settings["output_zero"] - ROUNDINGS["half-away"].of_floats(moved)
        settings |= {
            "multiplier": factor.multiplier,
            "shift": factor.shift,
            "output_zero": zero,
            "rounding": graph.rules["conv"],
        }
    elif settings:
        ratio = settings.pop("input_scale").astype(np.float64) / settings.pop("output_scale")
        factor = Factor.of_floats(ratio.astype(np.float32), ratio)
        extra = min(count.bit_length() - 1, 32, 31 + factor.shift.item())  # TFLite divides the multiplier by the count.
        settings |= {"multiplier": (factor.multiplier << extra) // count, "shift": factor.shift - extra}
    graph.add(result, "mean", [x], flattens=not keeps_axes, **settings)


def moving(graph: Graph, result: Result, kind: str, operands: list[Operand], **settings: Any) -> None:
    """A layer that only moves or picks values, and so keeps their scale."""
    keeps_scale = result.quantization is None or all(
        result.quantization.is_like(each.quantization) for each in operands
    )
    require(keeps_scale, "it changes the scale")
    graph.add(result, kind, operands, **settings)


def reshape(graph: Graph, result: Result, x: Operand, shape: Shape) -> None:
    own = graph.shape_of(x)
    known = prod(size for size in shape if size != -1)
    shape = tuple(prod(own) // max(known, 1) if size == -1 else size for size in shape)
    if shape == (own[0], prod(own[1:])):
        moving(graph, result, "flatten", [x])
    else:
        moving(graph, result, "reshape", [x], arrangement=shape)


def concat(graph: Graph, result: Result, operands: list[Operand], axis: int) -> None:
    ndim = len(graph.shape_of(operands[0]))
    require(all(each.number is not None for each in operands), "it joins a constant")
    require(is_channel_axis(graph, axis, ndim), "it joins along another axis than the channels")
    moving(graph, result, "concat" if len(operands) > 1 else "activation", operands)


def pad(graph: Graph, result: Result, x: Operand, pairs: Array, value: float | None) -> None:
    if value is None:
        value = x.quantization.zero.item() if x.quantization else 0
    moving(graph, result, "pad", [x], arrangement=tuple(pairs.ravel().tolist()), pad_value=value)


def upsample(graph: Graph, result: Result, x: Operand, shape: Shape) -> None:
    pairs = list(zip(shape, graph.shape_of(x), strict=True))
    require(all(size >= own and size % own == 0 for size, own in pairs), "it does not enlarge by whole factors")
    moving(graph, result, "upsample", [x], arrangement=tuple(size // own for size, own in pairs))


def is_channel_axis(graph: Graph, axis: int, ndim: int) -> bool:
    return axis % ndim == (ndim - 1 if graph.channels_last else 1)
