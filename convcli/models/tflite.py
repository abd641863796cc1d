"""Reading TensorFlow Lite's files, which are flatbuffers, and a reader for each of its operators."""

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
from convcli.models.graph import (
    DeclaredTensor,
    LayerListBuilder,
    ModelError,
    Node,
    Operand,
    OperatorReader,
    Quantization,
    TargetRuntime,
    require,
)

_TYPE_NAMES = {code: name.lower() for name, code in vars(tflite.TensorType).items() if name.isupper()}
_NUMBER_TYPES = re.compile(r"u?int(8|16|32|64)|float(16|32|64)")
_OPTION_TABLES = {code: name for name, code in vars(tflite.BuiltinOptions).items() if name.endswith("Options")}
# A flatbuffer table finds its fields through a list of offsets, of two bytes each, that starts after four bytes.
_FIRST_SLOT = 4
_SLOT_BYTES = 2
_BUILTIN_CODE_SLOT = _FIRST_SLOT + 3 * _SLOT_BYTES
_EMPTY_TABLE = bytes([8, 0, 0, 0, 4, 0, 4, 0, 4, 0, 0, 0])


_FUSED_ACTIVATIONS = {0: None, 1: "relu", 2: "hard_tanh", 3: "relu6"}
_OPTIMIZED_FOR_INT16 = ("CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "QUANTIZE")
_PADDINGS = {tflite.Padding.SAME: "same", tflite.Padding.VALID: "valid"}


class TfliteFile:
    """A .tflite model. Only its first subgraph is read."""

    runtime = "tflite"
    channels_last = True

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._model = tflite.Model.GetRootAs(data)
        self._subgraph = self._model.Subgraphs(0)
        if self._subgraph.InputsLength() != 1:
            raise ConvError(
                f"the model has {self._subgraph.InputsLength()} inputs, but only models with one input are supported"
            )
        self._input = self._subgraph.Inputs(0)
        declared = self._declared_tensor(self._input)
        stored_shape = _vector(self._subgraph.Tensors(self._input).ShapeAsNumpy())
        self.input_name = declared.name
        self.input_dtype = declared.dtype
        batch_size = (declared.sizes or ())[:1]  # No other size is left free.
        self.input_shape = (*batch_size, *stored_shape[1:])
        self.outputs = {index: self._declared_tensor(index).name for index in _vector(self._subgraph.OutputsAsNumpy())}

    def build_layers(self, shape: Shape, runtime: str) -> LayerListBuilder:
        """Translate every operator, for an input of this shape."""
        assert self.input_dtype is not None
        builder = LayerListBuilder(
            self._input, shape, self.input_dtype, TargetRuntime(runtime, self.channels_last), len(self._data)
        )
        for index in range(self._subgraph.OperatorsLength()):
            self._read_operator(builder, self._subgraph.Operators(index))
        return builder

    def _read_operator(self, builder: LayerListBuilder, operator: Any) -> None:
        code = self._model.OperatorCodes(operator.OpcodeIndex())
        name = _operator_name(code)
        inputs = [self._operand(builder, index) for index in _vector(operator.InputsAsNumpy())]
        present = [operand for operand in inputs if operand]
        results = [self._declared_tensor(index) for index in _vector(operator.OutputsAsNumpy())]
        if not results:  # It can only set variables, and whatever reads one is refused.
            return
        if name == "SHAPE" or all(operand.number is None for operand in present):
            _add_constants(builder, name, present, results)
            return
        target = builder.target._replace(name=_runtime_for(name, present, builder.target.name))
        options, defaults = _options(operator)
        node = Node(name, inputs, results[0], options, defaults, target)
        reader = READERS.get(name) if len(results) == 1 and not code.CustomCode() else None
        builder.add(node, reader, lambda: results)

    def _declared_tensor(self, index: int) -> DeclaredTensor:
        """Return what the file says about the tensor with this index."""
        if not 0 <= index < self._subgraph.TensorsLength():
            raise ModelError(f"an operator uses tensor {index}, which does not exist")
        tensor = self._subgraph.Tensors(index)
        type_name = _TYPE_NAMES.get(tensor.Type(), f"number {tensor.Type()}")
        dtype = np.dtype(type_name) if _NUMBER_TYPES.fullmatch(type_name) else None
        problem = f"it has a tensor of the type {type_name}" if dtype is None else ""
        parameters = tensor.Quantization()
        quantization = None
        if parameters and parameters.DetailsType():
            problem = "it is quantized in blocks, or in a custom way"
        elif parameters and parameters.ScaleLength() and dtype is not None and dtype.kind in "iu":
            zeros = np.broadcast_to(parameters.ZeroPointAsNumpy(), parameters.ScaleLength())
            quantization = Quantization(parameters.ScaleAsNumpy(), zeros, dtype, parameters.QuantizedDimension())
        # A free size is -1 in the signature, and 1 in the shape. A result without either may have any shape.
        shape = _vector(tensor.ShapeSignatureAsNumpy()) or _vector(tensor.ShapeAsNumpy())
        sizes = tuple(size if size >= 0 else None for size in shape) if shape or tensor.HasRank() else None
        name = (tensor.Name() or b"").decode(errors="replace")
        return DeclaredTensor(index, name, quantization, sizes, dtype, problem)

    def _operand(self, builder: LayerListBuilder, index: int) -> Operand | None:
        """Return the tensor with this index as an operator's input. A negative index stands for an omitted input."""
        if index < 0:
            return None
        declared = self._declared_tensor(index)
        tensor = self._subgraph.Tensors(index)
        if index in builder.tensors:
            return builder.tensors[index]._replace(quantization=declared.quantization)
        data = self._bytes_of(tensor)
        shape = _vector(tensor.ShapeAsNumpy())
        problem = declared.problem
        if tensor.Sparsity():
            problem = "it has sparse weights"
        elif tensor.IsVariable():
            problem = "it reads a variable"
        elif not len(data) and 0 not in shape:
            if self._is_made_by_an_operator(index):
                return builder.operand(index, declared.name)  # It reports the cycle.
            problem = "its weights are not in the file"
        if problem:
            return Operand(None, shape, declared.dtype, problem=problem)
        return Operand.of(np.frombuffer(data, declared.dtype).reshape(shape), declared.quantization)

    def _bytes_of(self, tensor: Any) -> Array | memoryview | bytes:
        buffer = self._model.Buffers(tensor.Buffer())
        if buffer.Offset() > 1:  # Large models keep their weights after the flatbuffer.
            return memoryview(self._data)[buffer.Offset() :][: buffer.Size()]
        return buffer.DataAsNumpy() if buffer.DataLength() else b""

    def _is_made_by_an_operator(self, index: int) -> bool:
        all_operators = map(self._subgraph.Operators, range(self._subgraph.OperatorsLength()))
        return any(index in _vector(operator.OutputsAsNumpy()) for operator in all_operators)


def _vector(values: Any) -> Shape:
    """Convert a flatbuffer's vector to a tuple. The library gives 0 for a vector that is missing."""
    return () if isinstance(values, int) else tuple(values.tolist())


def _operator_name(code: Any) -> str:
    """Return an operator's name, such as CONV_2D.

    The operator's number is the larger of two fields. The `tflite` package hides the newer field when it is small.
    """
    newer = code._tab.GetSlot(_BUILTIN_CODE_SLOT, 0, number_types.Int32Flags)
    number = max(newer, code.DeprecatedBuiltinCode())
    custom_name = (code.CustomCode() or b"").decode(errors="replace")
    return custom_name or tflite.BUILTIN_OPCODE2NAME.get(number, f"OPERATOR_{number}")


def _runtime_for(name: str, operands: Sequence[Operand], runtime: str) -> str:
    """Return the runtime whose kernel LiteRT really runs for this operator.

    Where XNNPACK has no kernel, an optimised one is used, or else the reference kernel.
    """
    dtypes = {operand.dtype for operand in operands}
    if runtime in ("xnnpack", "tflite-optimized") and np.dtype(np.int16) in dtypes:
        is_optimized = name in _OPTIMIZED_FOR_INT16 and np.dtype(np.int64) not in dtypes
        return "tflite-optimized" if is_optimized else "tflite"
    if runtime == "tflite-optimized" and name == "DEPTHWISE_CONV_2D" and np.dtype(np.uint8) in dtypes:
        return "tflite"
    return runtime


def _add_constants(
    builder: LayerListBuilder, name: str, inputs: Sequence[Operand], results: Sequence[DeclaredTensor]
) -> None:
    """Add the results of an operator on constants.

    Only the dequantising of weights is computed. Arithmetic on shapes is not, as the file states the resulting shapes.
    """
    stored = inputs[0] if name == "DEQUANTIZE" and inputs else None
    if stored is None or stored.values is None or not (stored.is_float or stored.quantization):
        builder.add_unknown_constants(name, inputs, results)
        return
    builder.reserve(stored.values.shape)
    values = stored.quantization.dequantized(stored.values) if stored.quantization else stored.values.astype(np.float32)
    builder.tensors[results[0].key] = Operand.of(values)


def _options(operator: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return an operator's options under their names in the schema, and their defaults."""
    stored = operator.BuiltinOptions()
    table_name = _OPTION_TABLES.get(operator.BuiltinOptionsType())
    if stored is None or table_name is None:
        return {}, {}
    options = getattr(tflite, table_name)()
    options.Init(stored.Bytes, stored.Pos)
    values = _fields(options)
    defaults = _default_options(table_name)
    # A newer schema than ours may have added fields.
    table_of_slots = stored.Pos - stored.Get(number_types.SOffsetTFlags, stored.Pos)
    slots = range(_FIRST_SLOT, stored.Get(number_types.VOffsetTFlags, table_of_slots), _SLOT_BYTES)
    if any(stored.Offset(slot) for slot in slots[len(values) :]):
        values["an option that is too new for convcli"] = None
    return values, defaults


@cache
def _default_options(table_name: str) -> dict[str, Any]:
    return _fields(getattr(tflite, table_name).GetRootAs(_EMPTY_TABLE))


def _fields(options: Any) -> dict[str, Any]:
    """Return the fields of a table of options, with their names in snake case.

    The generated class has a method for each field, and three more for a field that is a vector.
    """
    methods = vars(type(options))
    fields = {}
    for method in methods:
        if method[0].isupper() and not re.search(r"^Init$|^GetRootAs|(Identifier|AsNumpy|Length|IsNone)$", method):
            name = re.sub(r"(?<!^)(?=[A-Z])", "_", method).lower()
            if f"{method}AsNumpy" in methods:
                fields[name] = list(_vector(getattr(options, f"{method}AsNumpy")()))
            else:
                fields[name] = getattr(options, method)()
    return fields


# A reader for each of TensorFlow Lite's operators.


def _fused_activation(node: Node) -> str | None:
    code = node.attribute("fused_activation_function", 0)
    require(code in _FUSED_ACTIVATIONS, "its fused activation does more than clamp values to a range")
    return _FUSED_ACTIVATIONS[code]


def _window_settings(node: Node, axes: str = "hw") -> dict[str, Any]:
    stride = tuple(node.attribute(f"stride_{axis}") for axis in axes)
    return {"stride": stride, "pad": _PADDINGS[node.attribute("padding")]}


def _dilation(node: Node, axes: str = "hw") -> Shape:
    return tuple(node.attribute(f"dilation_{axis}_factor") for axis in axes)


def _weighted(
    node: Node, kind: str, x: Operand, weights: Operand, bias: Operand | None, **settings: Any
) -> Description:
    """Read what convolutions and dense layers share: the bias, the fused activation and the rounding of int16."""
    if weights.quantization and weights.dtype == np.int8 and kind == "conv":
        require(not weights.quantization.zero.any(), "its int8 weights have a zero point")
    bias_type = node.attribute("quantized_bias_type", 0)
    has_narrow_sums = bias.dtype == np.int32 if bias else bias_type == tflite.TensorType.INT32
    has_int16_rule = kind == "conv" or node.target.name == "cmsis-nn"  # LiteRT scales a dense layer in float64.
    if x.dtype == np.int16 and has_int16_rule and not has_narrow_sums:
        settings["rounding"] = "int16"
    if bias:  # LiteRT's kernels add a bias as it is stored, whatever scale the file gives it.
        bias = bias._replace(quantization=None)
    return operators.weighted(node, kind, x, weights, bias, activation=_fused_activation(node), **settings)


def _convolution(axes: str, node: Node) -> Description:
    """Read a convolution whose weights have these `axes`. A depthwise layer's begin with their one input channel."""
    x = node.input(0)
    weights = node.input(1)
    window_axes = axes.strip("io")
    node.ignore("depth_multiplier")  # LiteRT works it out from the shapes.
    groups = x.shape[-1] // weights.constant.shape[axes.index("i")]
    window = _window_settings(node, window_axes) | {"dilation": _dilation(node, window_axes)}
    return _weighted(node, "conv", x, weights, node.optional_input(2), kernel_layout=axes, groups=groups, **window)


def _declared_shape(node: Node) -> Shape:
    """Return the output's shape as the file declares it, with -1 as the batch size.

    This is for an operator that gets that shape from other operators while the model runs.
    """
    sizes = node.result.sizes
    if not sizes or None in sizes[1:]:
        raise ConvError("the shape of its output is computed while the model runs")
    return -1, *(size or 0 for size in sizes[1:])


def _transposed_convolution(node: Node) -> Description:
    """Read a TRANSPOSE_CONV. It states its output's shape, from which the padding and the output padding follow."""
    shape_operand = node.input(0)
    weights = node.input(1)
    x = node.input(2)
    window = _window_settings(node)
    output_shape = _declared_shape(node) if shape_operand.values is None else shape_operand.numbers
    pad: list[int] = []
    output_padding = []
    for input_length, kernel_size, stride, output_length in zip(
        x.shape[1:3], weights.constant.shape[1:3], window["stride"], output_shape[1:3], strict=True
    ):
        surplus = (input_length - 1) * stride + kernel_size - output_length
        before = max(surplus, 0) // 2 if window["pad"] == "same" else 0
        after = max(surplus - before, 0)
        pad += [before, after]
        output_padding.append(max(-surplus, 0))
    window |= {"pad": tuple(pad), "output_padding": tuple(output_padding)}
    return _weighted(node, "conv", x, weights, node.optional_input(3), transposed=True, kernel_layout="ohwi", **window)


def _dense(node: Node) -> Description:
    x = node.input(0)
    weights = node.input(1)
    node.ignore("asymmetric_quantize_inputs")  # It is for quantised weights on floats, which are refused.
    if len(x.shape) == 2:
        node.ignore("keep_num_dims")
    require(prod(x.shape[1:]) == weights.constant.shape[-1], "it reads each image as several rows, not as one row")
    return _weighted(node, "dense", x, weights, node.optional_input(2), kernel_layout="oi", flattens=len(x.shape) > 2)


def _pool(mode: str, node: Node) -> Description:
    size = node.attribute("filter_height"), node.attribute("filter_width")
    rounding = "half-away" if node.result.quantization and mode == "avg" else None
    return operators.scale_preserving(
        node, "pool", [node.input(0)], size=size, mode=mode, rounding=rounding, **_window_settings(node)
    )


def _mean(node: Node) -> Description:
    return operators.mean(node, node.input(1).numbers, bool(node.attribute("keep_dims")))


def _elementwise(kind: str, node: Node) -> Description:
    operands = [node.input(0), node.input(1)]
    output = node.result.quantization
    if node.attribute("pot_scale_int16", kind == "add") and output and output.dtype == np.int16:
        scales = [output.scale, *(operand.quantization.scale for operand in operands if operand.quantization)]
        exponents = np.log2(np.concatenate(scales))
        is_plain_shift = np.allclose(exponents, np.rint(exponents), rtol=0, atol=1e-3)
        require(not is_plain_shift, "it uses a special formula for int16 with scales that are powers of 2")
    return operators.elementwise(node, kind, operands, _fused_activation(node))


def _subtract(node: Node) -> Description:
    x = node.input(0)
    other = node.input(1)
    require(x.is_float and other.number is None, "it subtracts something other than a float constant")
    node.ignore("pot_scale_int16")
    return operators.elementwise(node, "add", [x, Operand.of(np.asarray(-other.constant))], _fused_activation(node))


def _float_activation(name: str, node: Node) -> Description:
    """Read an activation that is supported only on floats."""
    require(node.result.quantization is None, "it uses a special formula for integers")
    if name == "leaky_relu":
        name = f"leaky_relu({node.attribute('alpha', 0.0)!r})"
    return operators.activation(node, name)


def _softmax(node: Node) -> Description:
    require(node.attribute("beta") == 1, "its beta is not 1")
    return operators.activation(node, "softmax")


def _reshape(node: Node) -> Description:
    """Read a RESHAPE. The new shape is its second input if that is a vector, and else an option."""
    shape = node.optional_input(1)
    from_options = tuple(node.attribute("new_shape", ()))
    if shape is not None and shape.values is None:
        return operators.reshape(node, _declared_shape(node))
    return operators.reshape(node, shape.numbers if shape and len(shape.shape) == 1 else from_options)


def _pad(node: Node) -> Description:
    value = node.optional_input(2)
    return operators.pad(node, node.input(1).constant, value.constant.item() if value else None)


def _resize(node: Node) -> Description:
    node.ignore("half_pixel_centers")  # With integer factors, it picks the same cells.
    images, *_, channels = node.input(0).shape
    size = node.input(1)
    lengths = _declared_shape(node)[1:3] if size.values is None else size.numbers
    return operators.upsample(node, (images, *lengths, channels))


READERS: dict[str, OperatorReader] = {
    "CONV_2D": partial(_convolution, "ohwi"),
    "DEPTHWISE_CONV_2D": partial(_convolution, "ihwo"),
    "CONV_3D": partial(_convolution, "dhwio"),
    "TRANSPOSE_CONV": _transposed_convolution,
    "FULLY_CONNECTED": _dense,
    "AVERAGE_POOL_2D": partial(_pool, "avg"),
    "MAX_POOL_2D": partial(_pool, "max"),
    "MEAN": _mean,
    "ADD": partial(_elementwise, "add"),
    "MUL": partial(_elementwise, "multiply"),
    "SUB": _subtract,
    "RELU": partial(operators.activation, name="relu", is_clamp=True),
    "RELU6": partial(operators.activation, name="relu6", is_clamp=True),
    "RELU_N1_TO_1": partial(operators.activation, name="hard_tanh", is_clamp=True),
    "LOGISTIC": partial(operators.activation, name="sigmoid"),
    "TANH": partial(operators.activation, name="tanh"),
    "HARD_SWISH": partial(_float_activation, "hard_swish"),
    "ELU": partial(_float_activation, "elu"),
    "LEAKY_RELU": partial(_float_activation, "leaky_relu"),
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
