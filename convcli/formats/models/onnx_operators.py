"""ONNX's operators. Each takes the graph, its result, its attributes and its operands, quantised or not."""

from collections.abc import Callable
from functools import partial
from math import isclose, prod
from typing import Any

import numpy as np

from convcli.formats.models import operators
from convcli.formats.models.graph import Graph, Operand, Result, require
from convcli.layout import window_letters

Attributes = dict[str, Any]
"""With the model's `opset` among them."""

_AUTO_PADS = {"SAME_UPPER": "same", "SAME_LOWER": "same-lower", "VALID": "valid"}


def _window(graph: Graph, x: Operand, given: Attributes) -> dict[str, Any]:
    rank = len(graph.shape_of(x)) - 2
    pads = given.get("pads", [0] * 2 * rank)
    pad = _AUTO_PADS.get(given.get("auto_pad", "")) or tuple(side for axis in range(rank) for side in pads[axis::rank])
    return {"stride": tuple(given.get("strides", [1])), "dilation": tuple(given.get("dilations", [1])), "pad": pad}


def _convolution(
    graph: Graph, result: Result, given: Attributes, x: Operand, w: Operand, b: Operand | None = None
) -> None:
    axes = "oi" + window_letters(w.constant.ndim - 2)
    operators.weighted(
        graph, result, "conv", x, w, b, kernel_layout=axes, groups=given.get("group", 1), **_window(graph, x, given)
    )


def _transposed(
    graph: Graph, result: Result, given: Attributes, x: Operand, w: Operand, b: Operand | None = None
) -> None:
    require("output_shape" not in given, "it states its output's shape, not its padding")
    settings = {
        "kernel_layout": "io" + window_letters(w.constant.ndim - 2),
        "groups": given.get("group", 1),
        "transposed": True,
    }
    extra = tuple(given.get("output_padding", [0]))
    operators.weighted(graph, result, "conv", x, w, b, output_padding=extra, **settings, **_window(graph, x, given))


def _dense(graph: Graph, result: Result, given: Attributes, x: Operand, w: Operand, b: Operand | None = None) -> None:
    is_plain = given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA")
    require(is_plain and len(graph.shape_of(x)) == w.constant.ndim == 2, "it is more than a dense layer")
    operators.weighted(graph, result, "dense", x, w, b, kernel_layout="oi" if given.get("transB") else "io")


def _pool(mode: str, graph: Graph, result: Result, given: Attributes, x: Operand) -> None:
    require(result.quantization is None or mode == "max", "on integers, the order of its float sums decides its ties")
    settings = {"size": tuple(given["kernel_shape"]), "mode": mode, "ceil": bool(given.get("ceil_mode"))}
    settings |= {"count_pad": bool(given.get("count_include_pad"))} if mode == "avg" else {}
    operators.moving(graph, result, "pool", [x], **settings, **_window(graph, x, given))


def _global_average(graph: Graph, result: Result, given: Attributes, x: Operand) -> None:
    require(not given.get("channels_last"), "it has its channels last")
    operators.mean(graph, result, x, tuple(range(2, len(graph.shape_of(x)))), keeps_axes=True)


def _mean(graph: Graph, result: Result, given: Attributes, x: Operand, axes: Operand | None = None) -> None:
    operators.mean(
        graph, result, x, axes.numbers if axes else tuple(given.get("axes", ())), bool(given.get("keepdims", 1))
    )


def _batch_norm(graph: Graph, result: Result, given: Attributes, x: Operand, *vectors: Operand) -> None:
    require(not given.get("training_mode"), "it is in training mode")
    weights = {name: each.constant for name, each in zip(("scale", "B", "mean", "var"), vectors, strict=True)}
    graph.add(result, "batchnorm", [x], weights=weights, epsilon=given.get("epsilon", 1e-5))


def _with_constant(
    kind: str, change: Callable[[Any], Any], graph: Graph, result: Result, _: Attributes, a: Operand, b: Operand
) -> None:
    require(b.number is None and b.constant.dtype.kind == "f", "its second operand is no constant float")
    with np.errstate(all="ignore"):
        operators.cell_wise(graph, result, kind, [a, Operand(None, change(b.constant))])


def _function(name: str, default: float | None, graph: Graph, result: Result, given: Attributes, x: Operand) -> None:
    """`default` is that of its alpha, if it has one."""
    operators.activation(graph, result, x, name if default is None else f"{name}({given.get('alpha', default)!r})")


def _hard_sigmoid(graph: Graph, result: Result, given: Attributes, x: Operand) -> None:
    slope, offset = given.get("alpha", 0.2), given.get("beta", 0.5)
    require(isclose(slope, 1 / 6, rel_tol=1e-6) and offset == 0.5, "its slope is not 1/6")
    operators.activation(graph, result, x, "hard_sigmoid")


def _clip(graph: Graph, result: Result, given: Attributes, x: Operand, *limits: Operand | None) -> None:
    low, high = (each and each.constant.item() for each in [*limits, None, None][:2])
    low, high = (
        None if end is None or np.isinf(end) else end for end in (given.get("min", low), given.get("max", high))
    )
    operators.activation(graph, result, x, "relu6" if (low, high) == (0, 6) else f"clip({low!r}, {high!r})")


def _softmax(name: str, graph: Graph, result: Result, given: Attributes, x: Operand) -> None:
    shape, is_old = graph.shape_of(x), given["opset"] < 13  # Then it took all the axes from its own on.
    is_over_channels = operators.is_channel_axis(graph, given.get("axis", 1 if is_old else -1), len(shape))
    require(is_over_channels and not (is_old and prod(shape[2:]) > 1), "it is over another axis than the channels")
    operators.activation(graph, result, x, name)


def _reshape(graph: Graph, result: Result, given: Attributes, x: Operand, shape: Operand) -> None:
    own = graph.shape_of(x)
    operators.reshape(graph, result, x, tuple(size or own[axis] for axis, size in enumerate(shape.numbers)))


def _flatten(graph: Graph, result: Result, given: Attributes, x: Operand) -> None:
    operators.reshape(graph, result, x, (prod(graph.shape_of(x)[: given.get("axis", 1)]), -1))


def _squeeze(
    change: Callable[..., Any], graph: Graph, result: Result, given: Attributes, x: Operand, axes: Operand | None = None
) -> None:
    named = axes.numbers if axes else tuple(given.get("axes", ())) or None
    operators.reshape(graph, result, x, change(np.broadcast_to(0, graph.shape_of(x)), named).shape)


def _transpose(graph: Graph, result: Result, given: Attributes, x: Operand) -> None:
    order = given.get("perm", range(len(graph.shape_of(x)))[::-1])
    operators.moving(graph, result, "transpose", [x], arrangement=tuple(order))


def _pad(graph: Graph, result: Result, given: Attributes, x: Operand, *others: Operand | None) -> None:
    pads, value, axes = [*others, None, None, None][:3]
    require(given.get("mode", "constant") == "constant" and axes is None, "it pads with more than a constant")
    pairs = np.reshape(pads.constant if pads else given["pads"], (2, -1)).T
    operators.pad(graph, result, x, pairs, value.constant.item() if value else given.get("value"))


def _resize(graph: Graph, result: Result, given: Attributes, x: Operand, *others: Operand | None) -> None:
    way = given.get("coordinate_transformation_mode", "half_pixel" if given["opset"] > 10 else "asymmetric")
    rounds_down = given.get("nearest_mode", "round_prefer_floor" if given["opset"] > 10 else "floor") == "floor"
    repeats = (
        rounds_down
        if way == "asymmetric"
        else way.endswith("half_pixel") and given.get("nearest_mode", "round").startswith("round")
    )
    require(
        given.get("mode", "nearest") == "nearest" and repeats and "axes" not in given, "it does more than repeat cells"
    )
    last = next(each.constant for each in others[::-1] if each and each.constant.size)  # the sizes, or else the scales
    sizes = last if last.dtype.kind == "i" else np.floor(last * graph.shape_of(x))
    require(last.dtype.kind == "i" or (last == np.rint(last)).all(), "it does not enlarge by whole factors")
    operators.upsample(graph, result, x, tuple(int(size) for size in sizes))


OPERATORS: dict[str, Callable[..., None]] = {
    "Conv": _convolution,
    "ConvTranspose": _transposed,
    **dict.fromkeys(("Gemm", "MatMul"), _dense),
    "MaxPool": partial(_pool, "max"),
    "AveragePool": partial(_pool, "avg"),
    "GlobalAveragePool": _global_average,
    "GlobalMaxPool": lambda graph, result, _, x: operators.moving(graph, result, "pool", [x], global_=True),
    "ReduceMean": _mean,
    "BatchNormalization": _batch_norm,
    "Add": lambda graph, result, _, a, b: operators.cell_wise(graph, result, "add", [a, b]),
    "Mul": lambda graph, result, _, a, b: operators.cell_wise(graph, result, "multiply", [a, b]),
    "Sub": partial(_with_constant, "add", np.negative),
    "Div": partial(_with_constant, "multiply", np.reciprocal),
    **{
        operator: partial(_function, name, None)
        for operator, name in {
            "Relu": "relu",
            "Sigmoid": "sigmoid",
            "Tanh": "tanh",
            "HardSwish": "hard_swish",
            "Softplus": "softplus",
            "Softsign": "softsign",
            "Mish": "mish",
        }.items()
    },
    "LeakyRelu": partial(_function, "leaky_relu", 0.01),
    "Elu": partial(_function, "elu", 1.0),
    "Celu": partial(_function, "celu", 1.0),
    "Gelu": lambda graph, result, given, x: operators.activation(
        graph, result, x, f"gelu({given.get('approximate') == 'tanh'})"
    ),
    "HardSigmoid": _hard_sigmoid,
    "Clip": _clip,
    "Softmax": partial(_softmax, "softmax"),
    "LogSoftmax": partial(_softmax, "log_softmax"),
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": partial(_squeeze, np.squeeze),
    "Unsqueeze": partial(_squeeze, np.expand_dims),
    "Transpose": _transpose,
    "Concat": lambda graph, result, given, *operands: operators.concat(graph, result, list(operands), given["axis"]),
    "Pad": _pad,
    **dict.fromkeys(("Resize", "Upsample"), _resize),
}
