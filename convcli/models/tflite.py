"""TensorFlow Lite's flatbuffers."""

import re
from collections.abc import Sequence
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np
import tflite
from flatbuffers import number_types

from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.geometry import Shape
from convcli.layers.settings import Description
from convcli.models import operators
from convcli.models.graph import Graph, ModelError, Node, Operand, Quantization, Reader, Result, Target, require

_TYPE_NAMES = {code: name.lower() for name, code in vars(tflite.TensorType).items() if name.isupper()}
_NUMBER_TYPES = re.compile(r"u?int(8|16|32|64)|float(16|32|64)")
_OPTION_TABLES = {code: name for name, code in vars(tflite.BuiltinOptions).items() if name.endswith("Options")}
# A flatbuffer table finds its fields through a list of offsets, of two bytes each, that starts after four bytes.
_FIRST_SLOT, _SLOT_BYTES = 4, 2
_BUILTIN_CODE_SLOT = _FIRST_SLOT + 3 * _SLOT_BYTES
_EMPTY_TABLE = bytes([8, 0, 0, 0, 4, 0, 4, 0, 4, 0, 0, 0])


class TfliteFile:
    runtime, channels_last = "tflite", True

    def __init__(self, data: bytes) -> None:
        self._data, self._model = data, tflite.Model.GetRootAs(data)
        self._graph = self._model.Subgraphs(0)
        if self._graph.InputsLength() != 1:
            raise ConvError(f"it has {self._graph.InputsLength()} inputs, and only models with one are supported")
        self._input = self._graph.Inputs(0)
        result, stored_shape = self._result(self._input), _vector(self._graph.Tensors(self._input).ShapeAsNumpy())
        self.input_name, self.input_dtype = result.name, result.dtype
        self.input_shape = (*(result.sizes or ())[:1], *stored_shape[1:])
        self.outputs = {index: self._result(index).name for index in _vector(self._graph.OutputsAsNumpy())}

    def graph(self, shape: Shape, runtime: str) -> Graph:
        assert self.input_dtype is not None
        graph = Graph(self._input, shape, self.input_dtype, Target(runtime, True), len(self._data))
        for index in range(self._graph.OperatorsLength()):
            self._read(graph, self._graph.Operators(index))
        return graph

    def _read(self, graph: Graph, operator: Any) -> None:
        code = self._model.OperatorCodes(operator.OpcodeIndex())
        name = _name_of(code)
        inputs = [self._operand(graph, index) for index in _vector(operator.InputsAsNumpy())]
        present = [operand for operand in inputs if operand]
        results = [self._result(index) for index in _vector(operator.OutputsAsNumpy())]
        if not results:  # It can only set variables, and whatever reads one is refused.
            return
        if name == "SHAPE" or all(operand.number is None for operand in present):
            _add_constants(graph, name, present, results)
            return
        target = graph.target._replace(runtime=runtime_for(name, present, graph.target.runtime))
        node = Node(name, inputs, results[0], *_options(operator), target)
        reader = READERS.get(name) if len(results) == 1 and not code.CustomCode() else None
        graph.add(node, reader, lambda: results)

    def _result(self, index: int) -> Result:
        if not 0 <= index < self._graph.TensorsLength():
            raise ModelError(f"an operator names tensor {index}, which is not there")
        tensor = self._graph.Tensors(index)
        type_name = _TYPE_NAMES.get(tensor.Type(), f"number {tensor.Type()}")
        dtype = np.dtype(type_name) if _NUMBER_TYPES.fullmatch(type_name) else None
        problem = f"it has a tensor of the type {type_name}" if dtype is None else ""
        stated, quantization = tensor.Quantization(), None
        if stated and stated.DetailsType():
            problem = "it is quantised in blocks, or in a custom way"
        elif stated and stated.ScaleLength() and dtype is not None and dtype.kind in "iu":
            zeros = np.broadcast_to(stated.ZeroPointAsNumpy(), stated.ScaleLength())
            quantization = Quantization(stated.ScaleAsNumpy(), zeros, dtype, stated.QuantizedDimension())
        # A free size is -1 in the signature, and 1 in the shape. A result without either may have any shape.
        shape = _vector(tensor.ShapeSignatureAsNumpy()) or _vector(tensor.ShapeAsNumpy())
        sizes = tuple(size if size >= 0 else None for size in shape) if shape or tensor.HasRank() else None
        return Result(index, (tensor.Name() or b"").decode(errors="replace"), quantization, sizes, dtype, problem)

    def _operand(self, graph: Graph, index: int) -> Operand | None:
        if index < 0:
            return None
        result, tensor = self._result(index), self._graph.Tensors(index)
        if index in graph.tensors:
            return graph.tensors[index]._replace(quantization=result.quantization)
        data, shape = self._bytes_of(tensor), _vector(tensor.ShapeAsNumpy())
        problem = result.problem
        if tensor.Sparsity():
            problem = "it has sparse weights"
        elif tensor.IsVariable():
            problem = "it reads a variable"
        elif not len(data) and 0 not in shape:
            if self._is_made_by_an_operator(index):
                return graph.operand(index, result.name)  # It reports the cycle.
            problem = "its weights are not in the file"
        if problem:
            return Operand(None, shape, result.dtype, problem=problem)
        return Operand.of(np.frombuffer(data, result.dtype).reshape(shape), result.quantization)

    def _bytes_of(self, tensor: Any) -> Array | memoryview | bytes:
        buffer = self._model.Buffers(tensor.Buffer())
        if buffer.Offset() > 1:  # Large models keep their weights after the flatbuffer.
            return memoryview(self._data)[buffer.Offset() :][: buffer.Size()]
        return buffer.DataAsNumpy() if buffer.DataLength() else b""

    def _is_made_by_an_operator(self, index: int) -> bool:
        operators = map(self._graph.Operators, range(self._graph.OperatorsLength()))
        return any(index in _vector(operator.OutputsAsNumpy()) for operator in operators)


def _vector(values: Any) -> Shape:
    """flatbuffers gives 0 for one that is missing."""
    return () if isinstance(values, int) else tuple(values.tolist())


def _name_of(code: Any) -> str:
    """The operator's code is the larger of two fields. The `tflite` package hides the newer one when it is small."""
    newer = code._tab.GetSlot(_BUILTIN_CODE_SLOT, 0, number_types.Int32Flags)
    number = max(newer, code.DeprecatedBuiltinCode())
    custom_name = (code.CustomCode() or b"").decode(errors="replace")
    return custom_name or tflite.BUILTIN_OPCODE2NAME.get(number, f"OPERATOR_{number}")


def _add_constants(graph: Graph, name: str, inputs: Sequence[Operand], results: Sequence[Result]) -> None:
    """Only weights are worked out. Arithmetic on shapes is left alone, as the file states the shapes that it gives."""
    stored = inputs[0] if name == "DEQUANTIZE" and inputs else None
    if stored is None or stored.values is None or not (stored.is_float or stored.quantization):
        graph.add_unknown_constants(name, inputs, results)
        return
    graph.reserve(stored.values.shape)
    values = stored.quantization.dequantized(stored.values) if stored.quantization else stored.values.astype(np.float32)
    graph.tensors[results[0].key] = Operand.of(values)


def _options(operator: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """An operator's options under their names in the schema, and their defaults."""
    stored, table_name = operator.BuiltinOptions(), _OPTION_TABLES.get(operator.BuiltinOptionsType())
    if stored is None or table_name is None:
        return {}, {}
    options = getattr(tflite, table_name)()
    options.Init(stored.Bytes, stored.Pos)
    values, defaults = _fields(options), _default_options(table_name)
    # A newer schema than ours may have added fields.
    table_of_slots = stored.Pos - stored.Get(number_types.SOffsetTFlags, stored.Pos)
    slots = range(_FIRST_SLOT, stored.Get(number_types.VOffsetTFlags, table_of_slots), _SLOT_BYTES)
    if any(stored.Offset(slot) for slot in slots[len(values) :]):
        values["an option that is newer than our schema"] = None
    return values, defaults


@cache
def _default_options(table_name: str) -> dict[str, Any]:
    return _fields(getattr(tflite, table_name).GetRootAs(_EMPTY_TABLE))


def _fields(options: Any) -> dict[str, Any]:
    """The generated class has a method for each field, and three more for one that is a vector."""
    methods, fields = vars(type(options)), {}
    for method in methods:
        if method[0].isupper() and not re.search(r"^Init$|^GetRootAs|(Identifier|AsNumpy|Length|IsNone)$", method):
            name = re.sub(r"(?<!^)(?=[A-Z])", "_", method).lower()
            if f"{method}AsNumpy" in methods:
                fields[name] = list(_vector(getattr(options, f"{method}AsNumpy")()))
            else:
                fields[name] = getattr(options, method)()
    return fields


# A reader for each of TensorFlow Lite's operators.


_FUSED_ACTIVATIONS = {0: None, 1: "relu", 2: "hard_tanh", 3: "relu6"}
_OPTIMIZED_FOR_INT16 = ("CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "QUANTIZE")
_PADDINGS = {tflite.Padding.SAME: "same", tflite.Padding.VALID: "valid"}


def runtime_for(name: str, operands: Sequence[Operand], runtime: str) -> str:
    """Whose kernel LiteRT runs. Where XNNPACK has none, an optimised one is used, or else the reference kernel."""
    dtypes = {operand.dtype for operand in operands}
    if runtime in ("xnnpack", "tflite-optimized") and np.dtype(np.int16) in dtypes:
        is_optimized = name in _OPTIMIZED_FOR_INT16 and np.dtype(np.int64) not in dtypes
        return "tflite-optimized" if is_optimized else "tflite"
    if runtime == "tflite-optimized" and name == "DEPTHWISE_CONV_2D" and np.dtype(np.uint8) in dtypes:
        return "tflite"
    return runtime


def _fused_activation(node: Node) -> str | None:
    code = node.attribute("fused_activation_function", 0)
    require(code in _FUSED_ACTIVATIONS, "its fused activation is no clamp")
    return _FUSED_ACTIVATIONS[code]


def _window(node: Node, axes: str = "hw") -> dict[str, Any]:
    stride = tuple(node.attribute(f"stride_{axis}") for axis in axes)
    return {"stride": stride, "pad": _PADDINGS[node.attribute("padding")]}


def _dilation(node: Node, axes: str = "hw") -> Shape:
    return tuple(node.attribute(f"dilation_{axis}_factor") for axis in axes)


def _weighted(
    node: Node, kind: str, x: Operand, weights: Operand, bias: Operand | None, **settings: Any
) -> Description:
    """LiteRT's kernels add a bias as it is stored, whatever scale the file gives it."""
    if weights.quantization and weights.dtype == np.int8 and kind == "conv":
        require(not weights.quantization.zero.any(), "its int8 weights have a zero point")
    bias_type = node.attribute("quantized_bias_type", 0)
    has_narrow_sums = bias.dtype == np.int32 if bias else bias_type == tflite.TensorType.INT32
    has_int16_rule = kind == "conv" or node.target.runtime == "cmsis-nn"  # LiteRT scales a dense layer in float64.
    if x.dtype == np.int16 and has_int16_rule and not has_narrow_sums:
        settings["rounding"] = "int16"
    bias = bias and bias._replace(quantization=None)
    return operators.weighted(node, kind, x, weights, bias, activation=_fused_activation(node), **settings)


def _convolution(axes: str, node: Node) -> Description:
    """`axes` are the weights'. A depthwise layer's begin with their one input channel."""
    x, weights, window_axes = node.input(0), node.input(1), axes.strip("io")
    node.ignore("depth_multiplier")  # LiteRT works it out from the shapes.
    groups = x.shape[-1] // weights.constant.shape[axes.index("i")]
    window = _window(node, window_axes) | {"dilation": _dilation(node, window_axes)}
    return _weighted(node, "conv", x, weights, node.optional_input(2), kernel_layout=axes, groups=groups, **window)


def _stated_shape(node: Node) -> Shape:
    """For an operator whose output's shape is computed by other operators. The first size is left as -1."""
    sizes = node.result.sizes
    if not sizes or None in sizes[1:]:
        raise ConvError("the shape of its output is computed while the model runs")
    return -1, *(size or 0 for size in sizes[1:])


def _transposed(node: Node) -> Description:
    output_shape, weights, x, window = node.input(0), node.input(1), node.input(2), _window(node)
    lengths = (_stated_shape(node) if output_shape.values is None else output_shape.numbers)[1:3]
    pad, extra = list[int](), list[int]()
    for length, size, stride, wanted in zip(
        x.shape[1:3], weights.constant.shape[1:3], window["stride"], lengths, strict=True
    ):
        surplus = (length - 1) * stride + size - wanted
        before = max(surplus, 0) // 2 if window["pad"] == "same" else 0
        pad += before, max(surplus - before, 0)
        extra.append(max(-surplus, 0))
    window |= {"pad": tuple(pad), "output_padding": tuple(extra)}
    return _weighted(node, "conv", x, weights, node.optional_input(3), transposed=True, kernel_layout="ohwi", **window)


def _dense(node: Node) -> Description:
    x, weights = node.input(0), node.input(1)
    node.ignore("asymmetric_quantize_inputs")  # It is for quantised weights on floats, which are refused.
    if len(x.shape) == 2:
        node.ignore("keep_num_dims")
    require(prod(x.shape[1:]) == weights.constant.shape[-1], "it takes several rows of each image")
    return _weighted(node, "dense", x, weights, node.optional_input(2), kernel_layout="oi", flattens=len(x.shape) > 2)


def _pool(mode: str, node: Node) -> Description:
    size = node.attribute("filter_height"), node.attribute("filter_width")
    rounding = "half-away" if node.result.quantization and mode == "avg" else None
    return operators.moving(node, "pool", [node.input(0)], size=size, mode=mode, rounding=rounding, **_window(node))


def _mean(node: Node) -> Description:
    return operators.mean(node, node.input(1).numbers, bool(node.attribute("keep_dims")))


def _cell_wise(kind: str, node: Node) -> Description:
    operands, output = [node.input(0), node.input(1)], node.result.quantization
    if node.attribute("pot_scale_int16", kind == "add") and output and output.dtype == np.int16:
        scales = [each.scale for each in (output, *(operand.quantization for operand in operands)) if each]
        exponents = np.log2(np.concatenate(scales))
        is_plain_shift = np.allclose(exponents, np.rint(exponents), rtol=0, atol=1e-3)
        require(not is_plain_shift, "on int16 with scales that are powers of 2, it has a formula of its own")
    return operators.cell_wise(node, kind, operands, _fused_activation(node))


def _subtract(node: Node) -> Description:
    x, other = node.input(0), node.input(1)
    require(x.is_float and other.number is None, "it subtracts more than a constant float")
    node.ignore("pot_scale_int16")
    return operators.cell_wise(node, "add", [x, Operand.of(np.asarray(-other.constant))], _fused_activation(node))


def _float_function(name: str, node: Node) -> Description:
    require(node.result.quantization is None, "in integers it has a formula of its own")
    return operators.activation(node, f"{name}({node.attribute('alpha', 0.0)!r})" if name == "leaky_relu" else name)


def _softmax(node: Node) -> Description:
    require(node.attribute("beta") == 1, "its beta is not 1")
    return operators.activation(node, "softmax")


def _reshape(node: Node) -> Description:
    """The shape is its second input if that is a vector, and else an option."""
    shape, from_options = node.optional_input(1), tuple(node.attribute("new_shape", ()))
    if shape is not None and shape.values is None:
        return operators.reshape(node, _stated_shape(node))
    return operators.reshape(node, shape.numbers if shape and len(shape.shape) == 1 else from_options)


def _pad(node: Node) -> Description:
    value = node.optional_input(2)
    return operators.pad(node, node.input(1).constant, value.constant.item() if value else None)


def _resize(node: Node) -> Description:
    node.ignore("half_pixel_centers")  # With whole factors, it picks the same cells.
    (images, *_, channels), size = node.input(0).shape, node.input(1)
    lengths = _stated_shape(node)[1:3] if size.values is None else size.numbers
    return operators.upsample(node, (images, *lengths, channels))


READERS: dict[str, Reader] = {
    "CONV_2D": partial(_convolution, "ohwi"),
    "DEPTHWISE_CONV_2D": partial(_convolution, "ihwo"),
    "CONV_3D": partial(_convolution, "dhwio"),
    "TRANSPOSE_CONV": _transposed,
    "FULLY_CONNECTED": _dense,
    "AVERAGE_POOL_2D": partial(_pool, "avg"),
    "MAX_POOL_2D": partial(_pool, "max"),
    "MEAN": _mean,
    "ADD": partial(_cell_wise, "add"),
    "MUL": partial(_cell_wise, "multiply"),
    "SUB": _subtract,
    "RELU": partial(operators.activation, name="relu", is_clamp=True),
    "RELU6": partial(operators.activation, name="relu6", is_clamp=True),
    "RELU_N1_TO_1": partial(operators.activation, name="hard_tanh", is_clamp=True),
    "LOGISTIC": partial(operators.activation, name="sigmoid"),
    "TANH": partial(operators.activation, name="tanh"),
    "HARD_SWISH": partial(_float_function, "hard_swish"),
    "ELU": partial(_float_function, "elu"),
    "LEAKY_RELU": partial(_float_function, "leaky_relu"),
    "SOFTMAX": _softmax,
    "RESHAPE": _reshape,
    "SQUEEZE": lambda node: operators.squeeze(node, tuple(node.attribute("squeeze_dims", ()))),
    "EXPAND_DIMS": lambda node: operators.unsqueeze(node, node.input(1).numbers),
    "TRANSPOSE": lambda node: operators.transpose(node, node.input(1).numbers),
    "CONCATENATION": lambda node: operators.concat(node, node.attribute("axis", 0)),
    "PAD": _pad,
    "PADV2": _pad,
    "RESIZE_NEAREST_NEIGHBOR": _resize,
    "QUANTIZE": operators.quantize,
    "DEQUANTIZE": operators.dequantize,
}
