"""Reading ONNX files.

An operator between a DequantizeLinear and a QuantizeLinear becomes one integer layer, as does its QLinear form.
Arithmetic on constants, which exporters leave behind, is computed while the file is read.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper, shape_inference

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
from convcli.models.onnx_operators import READERS


class _QLinear(NamedTuple):
    """An operator that takes its scales and zero points as inputs."""

    plain: str
    """The name of the same operator on floats."""
    operands: tuple[int, ...]
    """The index of each operand among the inputs. Its scale and its zero point follow it."""
    output_scale: int
    bias: int | None = None


_QLINEAR = {
    "QLinearConv": _QLinear("Conv", (0, 3), 6, 8),
    "QLinearMatMul": _QLinear("MatMul", (0, 3), 6),
    "QGemm": _QLinear("Gemm", (0, 3), 7, 6),
    **{f"QLinear{name}": _QLinear(name, (0, 3), 6) for name in ("Add", "Mul")},
    **{f"QLinear{name}": _QLinear(name, (0,), 3) for name in ("GlobalAveragePool", "Sigmoid", "LeakyRelu", "Softmax")},
}
_SCALE_PRESERVING = frozenset({"MaxPool", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Resize"})
_FUSABLE = _SCALE_PRESERVING | {form.plain for form in _QLINEAR.values()} | {"AveragePool"}
"""ONNX Runtime fuses these with their DequantizeLinear and QuantizeLinear. It computes the others in floats."""
_FLOAT32 = np.dtype(np.float32)
_STANDARD_DOMAINS = ("", "ai.onnx")
_MICROSOFT_OPERATORS = frozenset({*_QLINEAR, "QuantizeLinear", "DequantizeLinear"})
_MICROSOFT_DEFAULTS = {"channels_last": 0}  # Microsoft's operators have no schema in onnx.


_FOLDABLE = frozenset(
    {"Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Pow", "Reciprocal", "Floor", "Ceil", "Mod", "Min", "Max", "ReduceProd"}
    | {"Equal", "Less", "Greater", "Not", "Where", "Cast", "CastLike", "Clip", "QuantizeLinear", "DequantizeLinear"}
    | {"Concat", "Gather", "Slice", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
    | {"ConstantOfShape", "Expand", "Range", "Tile"}
)
# onnx's evaluator has these only from opset 19. Later opsets only added to them.
_OLDEST_EVALUATED_OPSETS = {"QuantizeLinear": 19, "DequantizeLinear": 19}
_MAX_VALUES_OF_A_SHAPE = 64


class OnnxFile:
    """An .onnx model. Its weights may lie in other files in `folder`."""

    runtime = "onnxruntime"
    channels_last = False

    def __init__(self, data: bytes, folder: Path) -> None:
        self.model = onnx.load_model_from_string(data)
        self.folder = folder
        graph = self.model.graph
        self.constants = {tensor.name: Operand.of(_load_tensor(tensor, folder)) for tensor in graph.initializer}
        self.stored_bytes = len(data) + sum(operand.constant.nbytes for operand in self.constants.values())
        for sparse in graph.sparse_initializer:
            self.constants[sparse.values.name] = Operand(None, None, None, problem="it has a sparse constant")
        inputs = [_declared_tensor(info) for info in graph.input if info.name not in self.constants]
        if len(inputs) != 1:
            raise ConvError(f"the model has {len(inputs)} inputs, but only models with one input are supported")
        self.input_name = inputs[0].name
        self.input_dtype = inputs[0].dtype
        self.input_shape = tuple(size or None for size in inputs[0].sizes or ())
        self.outputs = {info.name: info.name for info in graph.output}
        versions = [opset.version for opset in self.model.opset_import if opset.domain in _STANDARD_DOMAINS]
        self.opset = max(versions, default=1)

    def build_layers(self, shape: Shape, runtime: str) -> LayerListBuilder:
        """Translate every operator, for an input of this shape."""
        assert self.input_dtype is not None
        target = TargetRuntime(runtime, self.channels_last)
        builder = LayerListBuilder(self.input_name, shape, self.input_dtype, target, self.stored_bytes)
        builder.tensors |= self.constants
        reader = _GraphReader(self, builder)
        for proto in self.model.graph.node:
            reader.read(proto)
        for name in self.outputs:
            reader.operand(name)  # This adds a DequantizeLinear that only an output needs.
        return builder


class _GraphReader:
    """Passes a file's nodes to a `LayerListBuilder`. `proto` is always one of onnx's `NodeProto`s."""

    def __init__(self, file: OnnxFile, builder: LayerListBuilder) -> None:
        self.file = file
        self.builder = builder
        self.deferred: dict[str, Any] = {}
        """The DequantizeLinear nodes by their outputs. One becomes a layer only if something needs its floats."""
        self.consumers = defaultdict[str, list[Any]](list)
        """For each tensor's name, the nodes that read it."""
        for proto in file.model.graph.node:
            for name in proto.input:
                self.consumers[name].append(proto)
        value_infos = [*file.model.graph.value_info, *file.model.graph.output]
        self.declared = {info.name: _declared_tensor(info) for info in value_infos}

    def read(self, proto: Any) -> None:
        kind = _kind(proto)
        if not proto.output or proto.output[0] in self.builder.tensors:  # A QuantizeLinear may have been fused.
            return
        if kind == "DequantizeLinear":
            self.deferred[proto.output[0]] = proto
        elif kind in ("Identity", "Dropout") and self._passes_its_input_on(proto):
            self._alias(proto.output[0], proto.input[0])
        elif kind == "Constant":
            self._add_constant(proto)
        elif kind == "Shape":
            self._add_shape(proto)
        else:
            was_fused = kind in _FUSABLE and self._add_fused(proto)
            if not was_fused:
                self._add(proto)

    def operand(self, name: str) -> Operand | None:
        """Return a tensor as the file has it, so the output of a DequantizeLinear is floats.

        An omitted input has an empty name, and gives None.
        """
        if name in self.deferred and name not in self.builder.tensors:
            proto = self.deferred[name]
            if proto.output[0] not in self.builder.tensors:
                self._add(proto)
            self.builder.tensors[name] = self.builder.tensors[proto.output[0]]
        return self.builder.operand(name, name) if name else None

    def _add(self, proto: Any) -> None:
        """Add a node by itself. It becomes a constant if all its inputs are constants, and else a layer."""
        kind = _kind(proto)
        has_subgraph = any(attribute.type == onnx.AttributeProto.GRAPH for attribute in proto.attribute)
        if not has_subgraph and all(self._is_constant(name) for name in proto.input if name):
            self._fold(proto)
            return
        # A QuantizeLinear that directly follows a DequantizeLinear goes from integers to integers.
        integers = self._integers_behind(proto.input[0]) if kind == "QuantizeLinear" else None
        if integers:
            inputs = [integers, *(self.operand(name) for name in proto.input[1:])]
        else:
            inputs = [self.operand(name) for name in proto.input]
        reader: OperatorReader | None = _READERS.get(kind)
        if reader and self._extra_outputs_are_used(proto):
            reader = _refuse_extra_outputs
        self.builder.add(self._node(proto, inputs), reader, lambda: self._results(proto, inputs))

    def _add_fused(self, proto: Any) -> bool:
        """Add a node and the QuantizeLinear after it as one integer layer, if ONNX Runtime runs them as one.

        Return whether they were added.
        """
        consumers = self.consumers[proto.output[0]]
        is_used_otherwise = proto.output[0] in self.file.outputs or self._extra_outputs_are_used(proto)
        is_only_quantized = len(consumers) == 1 and _kind(consumers[0]) == "QuantizeLinear"
        if is_used_otherwise or not is_only_quantized or not proto.input:
            return False
        x = self._integers_behind(proto.input[0])
        quantizer = consumers[0]
        output = self._quantization(quantizer)
        if x is None or output is None or output.dtype.itemsize > 1 or output.dtype != x.dtype:
            return False
        # Only a reshape's shape and the like come as plain constants.
        read_other = self.operand if _kind(proto) in _SCALE_PRESERVING else self._integers_behind
        others = [read_other(name) if name else None for name in proto.input[1:]]
        if any(name and operand is None for name, operand in zip(proto.input[1:], others, strict=True)):
            return False
        name = quantizer.output[0]
        node = self._node(proto, [x, *others], DeclaredTensor(name, name, output))
        if all(operand.number is None for operand in node.operands):
            return False
        # In floats, an average would round many of its ties the other way, so it is refused.
        if node.is_certain and node.name != "AveragePool":
            try:
                self.builder.append(self.builder.bind(node, _fused), node.result)
            except ModelError:
                raise
            except ConvError:
                return False  # The three nodes still mean what they say, in floats.
        else:
            result = node.result._replace(sizes=self._results(proto, [x, *others])[0].sizes, dtype=output.dtype)
            self.builder.add(node, READERS[node.name], lambda: [result])
        return True

    def _node(self, proto: Any, inputs: Sequence[Operand | None], result: DeclaredTensor | None = None) -> Node:
        kind = _kind(proto)
        name = proto.output[0]
        attributes = {attribute.name: self._value_of(attribute) for attribute in proto.attribute}
        attributes.pop("consumed_inputs", None)  # In opset 1, this is only a hint about the use of memory.
        plain_kind = _QLINEAR[kind].plain if kind in _QLINEAR else kind
        defaults = _MICROSOFT_DEFAULTS | _defaults(plain_kind, self.file.opset)
        result = result or DeclaredTensor(name, name)
        return Node(proto.op_type, inputs, result, attributes, defaults, self.builder.target, self.file.opset)

    def _quantization(self, proto: Any) -> Quantization | None:
        """Return the quantisation of a QuantizeLinear or a DequantizeLinear, or None if no integer layer takes it."""
        inputs = [self.builder.tensors.get(name) if name else None for name in proto.input]
        if any(name and operand is None for name, operand in zip(proto.input[1:], inputs[1:], strict=True)):
            return None
        with suppress(ConvError):
            node = self._node(proto, inputs)
            quantization = _read_quantization(node)
            node.require_all_read()
            return quantization
        return None

    def _integers_behind(self, name: str) -> Operand | None:
        """Return the integers from which a DequantizeLinear makes `name`, with their scale, or else None."""
        if name not in self.deferred:
            return None
        integers = self.operand(self.deferred[name].input[0])
        quantization = self._quantization(self.deferred[name])
        return integers._replace(quantization=quantization) if integers and quantization else None

    def _is_constant(self, name: str) -> bool:
        if name in self.deferred and name not in self.builder.tensors:
            return all(self._is_constant(source) for source in self.deferred[name].input if source)
        return self.builder.operand(name, name).number is None

    def _extra_outputs_are_used(self, proto: Any) -> bool:
        return any(self.consumers[name] or name in self.file.outputs for name in proto.output[1:] if name)

    def _passes_its_input_on(self, proto: Any) -> bool:
        """Tell whether an Identity or a Dropout changes nothing. That is false of a Dropout that may train."""
        training = self.operand(proto.input[2]) if len(proto.input) > 2 else None
        may_train = training is not None and (training.values is None or training.values.any())
        return not may_train and not self._extra_outputs_are_used(proto)

    def _alias(self, name: str, source: str) -> None:
        """Make `name` another name for the tensor `source`."""
        if source in self.deferred:
            self.deferred[name] = self.deferred[source]
        else:
            self.builder.tensors[name] = self.builder.operand(source, source)

    def _add_constant(self, proto: Any) -> None:
        (attribute,) = proto.attribute
        if attribute.name == "sparse_value":
            self._add_unknown_constants(proto, [])
            return
        values = np.asarray(self._value_of(attribute), np.float32 if "float" in attribute.name else None)
        self.builder.tensors[proto.output[0]] = Operand.of(values)

    def _add_shape(self, proto: Any) -> None:
        x = self._integers_behind(proto.input[0]) or self.operand(proto.input[0])
        assert x is not None
        if not x.is_certain or x.sizes is None:
            self._add_unknown_constants(proto, [x])
            return
        node = self._node(proto, [x])
        sizes = x.shape[node.attribute("start", 0) : node.attribute("end")]
        self.builder.tensors[proto.output[0]] = Operand.of(np.array(sizes, np.int64))

    def _fold(self, proto: Any) -> None:
        """Compute a node whose inputs are all constants, and add its outputs as constants."""
        inputs = {}
        for name in proto.input:
            if operand := self.operand(name):
                inputs[name] = operand
        outputs = _evaluate(proto, inputs, self.file.opset, self.builder) if _kind(proto) else None
        if outputs is None:
            self._add_unknown_constants(proto, [inputs.get(name) for name in proto.input])
            return
        for name, values in zip(filter(None, proto.output), outputs, strict=True):
            self.builder.tensors[name] = Operand.of(values)

    def _add_unknown_constants(self, proto: Any, inputs: Sequence[Operand | None]) -> None:
        present = [operand for operand in inputs if operand]
        self.builder.add_unknown_constants(proto.op_type, present, self._results(proto, inputs))

    def _results(self, proto: Any, inputs: Sequence[Operand | None]) -> list[DeclaredTensor]:
        """Describe the outputs of a node that is not computed, as far as shape inference or else the file tells."""
        operands = {name: operand for name, operand in zip(proto.input, inputs, strict=False) if operand}
        for name, operand in operands.items():
            if operand.quantization:  # It stands for the floats of a DequantizeLinear.
                operands[name] = operand._replace(dtype=_FLOAT32, values=None)
        inferred_outputs = _infer_outputs(proto, operands, self.file.opset) if _kind(proto) else {}
        results = []
        for name in filter(None, proto.output):
            candidates = [inferred_outputs.get(name), self.declared.get(name)]
            with_shapes = (tensor for tensor in candidates if tensor and tensor.sizes is not None)
            results.append(min(with_shapes, key=_count_unknown_sizes, default=DeclaredTensor(name, name)))
        return results

    def _value_of(self, attribute: Any) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return _load_tensor(value, self.file.folder)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _kind(proto: Any) -> str:
    """Return the operator's name, or "" if it belongs to a domain in which that name may mean anything."""
    is_known_extension = proto.domain == "com.microsoft" and proto.op_type in _MICROSOFT_OPERATORS
    return proto.op_type if proto.domain in _STANDARD_DOMAINS or is_known_extension else ""


def _count_unknown_sizes(result: DeclaredTensor) -> int:
    return (result.sizes or ()).count(None)


@cache
def _defaults(kind: str, opset: int) -> dict[str, Any]:
    """Return the default value of each of an operator's attributes that has one."""
    if not onnx.defs.has(kind, opset):
        return {}
    defaults = {}
    for name, attribute in onnx.defs.get_schema(kind, opset).attributes.items():
        if attribute.default_value.type:
            value = helper.get_attribute_value(attribute.default_value)
            defaults[name] = value.decode() if isinstance(value, bytes) else value
    return defaults


# Readers of quantised operators.


def _scale_and_zero(node: Node, index: int, dtype: np.dtype | None, axis: int | None = None) -> Quantization:
    """Read a scale from input `index`, and a zero point from the next input.

    `dtype` is the type of the integers if there is no zero point to tell it.
    """
    scale = node.input(index).constant
    zero = node.optional_input(index + 1)
    require(scale.dtype == np.float32, f"its scale has the type {scale.dtype}")
    dtype = zero.dtype if zero else dtype
    if dtype is None or dtype.kind not in "iu":
        raise ConvError(f"it has values of the type {dtype}")
    scales, zeros = np.broadcast_arrays(scale.ravel(), zero.constant.ravel() if zero else 0)
    return Quantization(scales, zeros, dtype, axis)


def _read_quantization(node: Node) -> Quantization:
    """Read the quantisation of a QuantizeLinear's result, or of a DequantizeLinear's input."""
    x = node.optional_input(0)
    stated_type = node.attribute("output_dtype")
    if node.name == "QuantizeLinear":
        node.ignore("saturate")  # It is only for float8.
        dtype = helper.tensor_dtype_to_np_dtype(stated_type or onnx.TensorProto.UINT8)
    else:
        require(stated_type in (None, 0, onnx.TensorProto.FLOAT), "its output is not float32")
        dtype = x.dtype if x else None
    return _scale_and_zero(node, 1, dtype, node.attribute("axis", 1))


def _fused(node: Node) -> Description:
    """Read an operator that is fused with its DequantizeLinear and QuantizeLinear.

    On x86, ONNX Runtime fuses an int8 operator only where it can turn it into a uint8 one. The others use floats.
    """
    is_int8 = node.result.quantization is not None and node.result.quantization.dtype == np.int8
    may_use_floats = is_int8 and node.target.name == "onnxruntime" and node.name not in _SCALE_PRESERVING
    return READERS[node.name](node).replace(may_use_floats=may_use_floats)


def _quantize(node: Node) -> Description:
    node.result = node.result._replace(quantization=_read_quantization(node))
    return operators.quantize(node)


def _dequantize(node: Node) -> Description:
    x = node.input(0)._replace(quantization=_read_quantization(node))
    return operators.dequantize(node.with_inputs([x], node.result))


def _qlinear(node: Node) -> Description:
    """Read a QLinear operator as the plain operator, on operands that carry their scales."""
    form = _QLINEAR[node.name]
    operands: list[Operand | None] = []
    for index in form.operands:
        integers = node.input(index)
        operands.append(integers._replace(quantization=_scale_and_zero(node, index + 1, integers.dtype)))
    if form.bias is not None:
        operands.append(node.optional_input(form.bias))
    require(node.optional_input(form.output_scale), "its output is floats")
    output = _scale_and_zero(node, form.output_scale, node.input(0).dtype)
    return READERS[form.plain](node.with_inputs(operands, node.result._replace(quantization=output)))


def _refuse_extra_outputs(node: Node) -> Description:
    raise ConvError("the model uses more than its first output")


_READERS = READERS | dict.fromkeys(_QLINEAR, _qlinear) | {"QuantizeLinear": _quantize, "DequantizeLinear": _dequantize}


# Constants, constant folding and shape inference.


def _load_tensor(tensor: Any, folder: Path) -> Array:
    """Load a tensor. One that is stored outside the model's file must lie inside the model's folder."""
    if external_data_helper.uses_external_data(tensor):
        location = external_data_helper.ExternalDataInfo(tensor).location
        if not (folder / location).resolve().is_relative_to(folder.resolve()):
            raise ModelError(f"its tensor '{tensor.name}' lies outside the model's folder, in {location}")
        if not (folder / location).is_file():
            raise ModelError(
                f"the model's weights are in the file {location}, which is missing",
                "Put that file in the same folder as the model.",
            )
    return numpy_helper.to_array(tensor, str(folder))


def _declared_tensor(value_info: Any) -> DeclaredTensor:
    """Convert a `ValueInfoProto`. It writes a free size as a name, as nothing or as -1."""
    tensor = value_info.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
    sizes = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in tensor.shape.dim
    )
    return DeclaredTensor(
        value_info.name, value_info.name, sizes=sizes if tensor.HasField("shape") else None, dtype=dtype
    )


def _infer_outputs(proto: Any, inputs: Mapping[str, Operand], opset: int) -> dict[str, DeclaredTensor]:
    """Return what ONNX's shape inference says about a node's outputs, given these inputs. It may say nothing."""
    try:
        model = shape_inference.infer_shapes(_single_node_model(proto, inputs, opset), data_prop=True)
    except Exception:  # Its errors have no common class.
        return {}
    return {output.name: _declared_tensor(output) for output in model.graph.output}


def _evaluate(proto: Any, inputs: Mapping[str, Operand], opset: int, builder: LayerListBuilder) -> list[Array] | None:
    """Compute the outputs of a standard node whose inputs are constants. Return None if it is not simple arithmetic."""
    from onnx.reference import ReferenceEvaluator

    if proto.op_type not in _FOLDABLE or any(operand.values is None for operand in inputs.values()):
        return None
    opset = max(opset, _OLDEST_EVALUATED_OPSETS.get(proto.op_type, 0))
    shapes = [result.sizes for result in _infer_outputs(proto, inputs, opset).values()]
    if not shapes or any(shape is None or None in shape for shape in shapes):
        return None
    for shape in shapes:
        builder.reserve(shape)  # type: ignore[arg-type]
    try:
        with np.errstate(all="ignore"):
            values = {name: operand.values for name, operand in inputs.items()}
            return [
                np.asarray(output)
                for output in ReferenceEvaluator(_single_node_model(proto, inputs, opset)).run(None, values)
            ]
    except MemoryError:
        raise
    except Exception:  # The evaluator lacks some old forms of operators.
        return None


def _single_node_model(proto: Any, inputs: Mapping[str, Operand], opset: int) -> Any:
    """Make a model of just this node. It holds only small constants, since only those can be shapes or axes."""
    declared = []
    stored = []
    for name, operand in inputs.items():
        if operand.values is not None and operand.values.size <= _MAX_VALUES_OF_A_SHAPE:
            stored.append(numpy_helper.from_array(operand.values, name))
        else:
            element_type = 0 if operand.dtype is None else helper.np_dtype_to_tensor_dtype(operand.dtype)
            declared.append(helper.make_tensor_value_info(name, element_type, operand.sizes))
    outputs = [helper.make_empty_tensor_value_info(name) for name in proto.output if name]
    model = helper.make_model(
        helper.make_graph([proto], "", declared, outputs, stored), opset_imports=[helper.make_opsetid("", opset)]
    )
    model.graph.node[0].domain = ""
    return model
