"""TensorFlow Lite's flatbuffers."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np
import tflite

from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.formats.models import operators
from convcli.formats.models.graph import DamagedError, Graph, Operand, Quantization, Result, require
from convcli.geometry import Shape

_TYPES = {code: name.lower() for name, code in vars(tflite.TensorType).items() if name.isupper()}
_FUSED = {0: None, 1: "relu", 2: "hard_tanh", 3: "relu6"}
_SAME = 0


class TfliteFile:
    runtime, channels_last = "tflite", True

    def __init__(self, data: bytes) -> None:
        self._data, self._model = data, tflite.Model.GetRootAs(data)
        self._graph = self._model.Subgraphs(0)
        if self._graph.InputsLength() != 1:
            raise ConvError(f"it has {self._graph.InputsLength()} inputs, and only models with one are supported")
        self._input = self._graph.Inputs(0)
        tensor, result = self._graph.Tensors(self._input), self._result(self._input)
        stated = _vector(tensor.ShapeSignatureAsNumpy()) or result.shape or ()
        self.input_name, self.input_dtype = result.name, result.dtype
        self.input_shape = (*(size if size > 0 else None for size in stated[:1]), *(result.shape or ())[1:])
        self.outputs = list(_vector(self._graph.OutputsAsNumpy()))

    def graph(self, shape: Shape, runtime: str) -> Graph:
        assert self.input_dtype is not None
        graph, folded = Graph(self._input, shape, self.input_dtype, True, runtime), dict[int, Array | None]()
        for index in range(self._graph.OperatorsLength()):
            operator = self._graph.Operators(index)
            code = self._model.OperatorCodes(operator.OpcodeIndex())
            name = (code.CustomCode() or b"").decode(errors="replace") or tflite.BUILTIN_OPCODE2NAME.get(
                code.BuiltinCode(), "?"
            )
            operands = [self._operand(graph, folded, each) for each in _vector(operator.InputsAsNumpy())]
            given = [each for each in operands if each]
            result, *others = (self._result(each) for each in _vector(operator.OutputsAsNumpy()))
            if name == "SHAPE" or all(each.number is None for each in given):
                # Stored shapes make arithmetic on shapes needless. Weights may be kept as float16.
                is_half = name == "DEQUANTIZE" and given[0].values is not None and given[0].values.dtype == np.float16
                folded[result.key] = given[0].constant.astype(np.float32) if is_half else None  # type: ignore[index]
                continue
            with graph.operator(name, result, given):
                require(name in _OPERATORS, "")
                read, table = _OPERATORS[name]
                read(graph, result, _options(operator, table), *operands)
            graph.numbers |= {each.key: len(graph.descriptions) for each in others}
        return graph

    def _result(self, index: int) -> Result:
        if not 0 <= index < self._graph.TensorsLength():
            raise DamagedError(f"an operator names tensor {index}, which is not there")
        tensor = self._graph.Tensors(index)
        name, scales = _TYPES.get(tensor.Type(), ""), tensor.Quantization()
        dtype = np.dtype(name) if name in np.sctypeDict and name != "int4" else np.dtype(bool)
        quantization = None
        if scales and scales.ScaleLength() and dtype.kind in "iu":
            zeros = np.broadcast_to(scales.ZeroPointAsNumpy(), scales.ScaleLength())
            quantization = Quantization(scales.ScaleAsNumpy(), zeros, dtype)
        text = (tensor.Name() or b"").decode(errors="replace")
        return Result(index, text, quantization, _vector(tensor.ShapeAsNumpy()), dtype)

    def _operand(self, graph: Graph, folded: dict[int, Array | None], index: int) -> Operand | None:
        if index < 0:
            return None
        result, tensor = self._result(index), self._graph.Tensors(index)
        buffer = self._model.Buffers(tensor.Buffer())
        raw = (
            memoryview(self._data)[buffer.Offset() :][: buffer.Size()] if buffer.Offset() > 1 else buffer.DataAsNumpy()
        )
        if isinstance(raw, int):  # It holds nothing.
            number = None if index in folded else graph.number_of(index, result.name)
            return Operand(number, folded.get(index), result.quantization)
        is_plain = result.dtype != bool and not tensor.Sparsity()
        values = np.frombuffer(raw, result.dtype).reshape(result.shape or ()) if is_plain else None
        return Operand(None, values, result.quantization)


def _vector(values: Any) -> Shape:
    """flatbuffers gives 0 for one that is missing."""
    return () if isinstance(values, int) else tuple(values.tolist())


def _options(operator: Any, table: str) -> Any:
    if not table or (stored := operator.BuiltinOptions()) is None:
        return None
    options = getattr(tflite, table)()
    options.Init(stored.Bytes, stored.Pos)
    return options


def _fused(options: Any) -> str | None:
    code = options.FusedActivationFunction() if options else 0
    require(code in _FUSED, "its fused activation is no clamp")
    return _FUSED[code]


def _window(options: Any) -> dict[str, Any]:
    return {"stride": (options.StrideH(), options.StrideW()), "pad": "same" if options.Padding() == _SAME else "valid"}


def _convolution(
    axes: str, graph: Graph, result: Result, options: Any, x: Operand, w: Operand, b: Operand | None = None
) -> None:
    """`axes` are the weights'. A depthwise layer's begin with their one input channel."""
    groups = graph.shape_of(x)[-1] // (1 if axes == "ihwo" else w.constant.shape[-1])
    settings = {"dilation": (options.DilationHFactor(), options.DilationWFactor()), "activation": _fused(options)}
    operators.weighted(
        graph, result, "conv", x, w, b, kernel_layout=axes, groups=groups, **settings, **_window(options)
    )


def _convolution_3d(
    graph: Graph, result: Result, options: Any, x: Operand, w: Operand, b: Operand | None = None
) -> None:
    window = _window(options) | {"stride": (options.StrideD(), options.StrideH(), options.StrideW())}
    window["dilation"] = options.DilationDFactor(), options.DilationHFactor(), options.DilationWFactor()
    operators.weighted(graph, result, "conv", x, w, b, kernel_layout="dhwio", activation=_fused(options), **window)


def _transposed(
    graph: Graph, result: Result, options: Any, _: Operand, w: Operand, x: Operand, b: Operand | None = None
) -> None:
    assert result.shape is not None
    strides, pad, extra = (options.StrideH(), options.StrideW()), list[int](), list[int]()
    for length, size, stride, wanted in zip(
        graph.shape_of(x)[1:3], w.constant.shape[1:3], strides, result.shape[1:3], strict=True
    ):
        surplus = (length - 1) * stride + size - wanted
        before = max(surplus, 0) // 2 if options.Padding() == _SAME else 0
        pad += before, max(surplus - before, 0)
        extra.append(max(-surplus, 0))
    settings = {"stride": strides, "pad": tuple(pad), "output_padding": tuple(extra), "activation": _fused(options)}
    operators.weighted(graph, result, "conv", x, w, b, transposed=True, kernel_layout="ohwi", **settings)


def _dense(graph: Graph, result: Result, options: Any, x: Operand, w: Operand, b: Operand | None = None) -> None:
    shape = graph.shape_of(x)
    require(not (options and options.WeightsFormat()), "its weights are shuffled")
    require(prod(shape[1:]) == w.constant.shape[-1], "it takes several rows of each image")
    settings = {"kernel_layout": "oi", "activation": _fused(options), "flattens": len(shape) > 2}
    operators.weighted(graph, result, "dense", x, w, b, **settings)


def _pool(mode: str, graph: Graph, result: Result, options: Any, x: Operand) -> None:
    require(_fused(options) is None, "it has a fused activation")
    settings = {"size": (options.FilterHeight(), options.FilterWidth()), "mode": mode} | _window(options)
    rounding = "half-away" if result.quantization and mode == "avg" else None
    operators.moving(graph, result, "pool", [x], rounding=rounding, **settings)


def _cell_wise(kind: str, graph: Graph, result: Result, options: Any, a: Operand, b: Operand) -> None:
    operators.cell_wise(graph, result, kind, [a, b], _fused(options))


def _subtract(graph: Graph, result: Result, options: Any, a: Operand, b: Operand) -> None:
    require(result.quantization is None and b.number is None, "it subtracts more than a constant float")
    operators.cell_wise(graph, result, "add", [a, Operand(None, -b.constant)], _fused(options))


def _clamp(name: str, graph: Graph, result: Result, options: Any, x: Operand) -> None:
    operators.activation(graph, result, x, name, is_clamp=True)


def _function(name: str, graph: Graph, result: Result, options: Any, x: Operand) -> None:
    require(result.quantization is None or name in ("sigmoid", "tanh"), "in integers it has a formula of its own")
    operators.activation(graph, result, x, f"{name}({options.Alpha()!r})" if name == "leaky_relu" else name)


def _softmax(graph: Graph, result: Result, options: Any, x: Operand) -> None:
    require(options.Beta() == 1, "its beta is not 1")
    operators.activation(graph, result, x, "softmax")


def _reshape(graph: Graph, result: Result, options: Any, x: Operand, *_: Operand) -> None:
    assert result.shape is not None
    operators.reshape(graph, result, x, (-1, *result.shape[1:]))


def _concat(graph: Graph, result: Result, options: Any, *operands: Operand) -> None:
    require(_fused(options) is None, "it has a fused activation")
    operators.concat(graph, result, list(operands), options.Axis() if options else 0)


def _pad(graph: Graph, result: Result, options: Any, x: Operand, pairs: Operand, value: Operand | None = None) -> None:
    operators.pad(graph, result, x, pairs.constant, None if value is None else value.constant.item())


def _resize(graph: Graph, result: Result, options: Any, x: Operand, _: Operand) -> None:
    assert result.shape is not None
    require(not (options and options.AlignCorners()), "it aligns the corners")
    operators.upsample(graph, result, x, (graph.shape_of(x)[0], *result.shape[1:]))


_OPERATORS: dict[str, tuple[Callable[..., None], str]] = {
    "CONV_2D": (partial(_convolution, "ohwi"), "Conv2DOptions"),
    "DEPTHWISE_CONV_2D": (partial(_convolution, "ihwo"), "DepthwiseConv2DOptions"),
    "CONV_3D": (_convolution_3d, "Conv3DOptions"),
    "TRANSPOSE_CONV": (_transposed, "TransposeConvOptions"),
    "FULLY_CONNECTED": (_dense, "FullyConnectedOptions"),
    "AVERAGE_POOL_2D": (partial(_pool, "avg"), "Pool2DOptions"),
    "MAX_POOL_2D": (partial(_pool, "max"), "Pool2DOptions"),
    "MEAN": (
        lambda graph, result, options, x, axes: operators.mean(
            graph, result, x, axes.numbers, bool(options and options.KeepDims())
        ),
        "ReducerOptions",
    ),
    "ADD": (partial(_cell_wise, "add"), "AddOptions"),
    "MUL": (partial(_cell_wise, "multiply"), "MulOptions"),
    "SUB": (_subtract, "SubOptions"),
    "RELU": (partial(_clamp, "relu"), ""),
    "RELU6": (partial(_clamp, "relu6"), ""),
    "RELU_N1_TO_1": (partial(_clamp, "hard_tanh"), ""),
    "LOGISTIC": (partial(_function, "sigmoid"), ""),
    "TANH": (partial(_function, "tanh"), ""),
    "HARD_SWISH": (partial(_function, "hard_swish"), ""),
    "ELU": (partial(_function, "elu"), ""),
    "LEAKY_RELU": (partial(_function, "leaky_relu"), "LeakyReluOptions"),
    "SOFTMAX": (_softmax, "SoftmaxOptions"),
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), (_reshape, "")),
    "TRANSPOSE": (
        lambda graph, result, _, x, order: operators.moving(graph, result, "transpose", [x], arrangement=order.numbers),
        "",
    ),
    "CONCATENATION": (_concat, "ConcatenationOptions"),
    **dict.fromkeys(("PAD", "PADV2"), (_pad, "")),
    "RESIZE_NEAREST_NEIGHBOR": (_resize, "ResizeNearestNeighborOptions"),
    "QUANTIZE": (lambda graph, result, _, x: operators.quantize(graph, result, x), ""),
    "DEQUANTIZE": (lambda graph, result, _, x: operators.dequantize(graph, result, x), ""),
}
