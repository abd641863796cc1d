"""ONNX files. An operator between DequantizeLinear and QuantizeLinear is one integer layer, as is its QLinear form."""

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
from convcli.models.graph import Graph, ModelError, Node, Operand, Quantization, Reader, Result, Target, require
from convcli.models.onnx_operators import READERS


class _QLinear(NamedTuple):
    """An operator that takes its scales and zero points as inputs."""

    plain: str
    operands: tuple[int, ...]
    """Where each is among the inputs. Its scale and its zero point follow it."""
    output_scale: int
    bias: int | None = None


_QLINEAR = {
    "QLinearConv": _QLinear("Conv", (0, 3), 6, 8),
    "QLinearMatMul": _QLinear("MatMul", (0, 3), 6),
    "QGemm": _QLinear("Gemm", (0, 3), 7, 6),
    **{f"QLinear{name}": _QLinear(name, (0, 3), 6) for name in ("Add", "Mul")},
    **{f"QLinear{name}": _QLinear(name, (0,), 3) for name in ("GlobalAveragePool", "Sigmoid", "LeakyRelu", "Softmax")},
}
_ONLY_MOVING = frozenset({"MaxPool", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Resize"})
_FUSED = _ONLY_MOVING | {form.plain for form in _QLINEAR.values()} | {"AveragePool"}
"""ONNX Runtime computes the others in floats, between their DequantizeLinear and QuantizeLinear."""
_FLOAT32 = np.dtype(np.float32)
_STANDARD_DOMAINS = ("", "ai.onnx")
_ALSO_MICROSOFT_S = frozenset({*_QLINEAR, "QuantizeLinear", "DequantizeLinear"})
_FURTHER_DEFAULTS = {"channels_last": 0}  # of Microsoft's operators, which have no schema in onnx


class OnnxFile:
    runtime, channels_last = "onnxruntime", False

    def __init__(self, data: bytes, folder: Path) -> None:
        self.model, self.folder = onnx.load_model_from_string(data), folder
        graph = self.model.graph
        self.constants = {each.name: Operand.of(values_of(each, folder)) for each in graph.initializer}
        self.stored_bytes = len(data) + sum(each.constant.nbytes for each in self.constants.values())
        for sparse in graph.sparse_initializer:
            self.constants[sparse.values.name] = Operand(None, None, None, problem="it has a sparse constant")
        inputs = [stated(each) for each in graph.input if each.name not in self.constants]
        if len(inputs) != 1:
            raise ConvError(f"it has {len(inputs)} inputs, and only models with one are supported")
        self.input_name, self.input_dtype = inputs[0].name, inputs[0].dtype
        self.input_shape = tuple(size or None for size in inputs[0].sizes or ())
        self.outputs = {each.name: each.name for each in graph.output}
        self.opset = max(
            (each.version for each in self.model.opset_import if each.domain in _STANDARD_DOMAINS), default=1
        )

    def graph(self, shape: Shape, runtime: str) -> Graph:
        assert self.input_dtype is not None
        graph = Graph(self.input_name, shape, self.input_dtype, Target(runtime, False), self.stored_bytes)
        graph.tensors |= self.constants
        reader = _GraphReader(self, graph)
        for proto in self.model.graph.node:
            reader.read(proto)
        for name in self.outputs:
            reader.operand(name)
        return graph


class _GraphReader:
    def __init__(self, file: OnnxFile, graph: Graph) -> None:
        self.file, self.graph = file, graph
        self.put_off: dict[str, Any] = {}
        """The DequantizeLinear nodes by their outputs. One becomes a layer only if something needs its floats."""
        self.consumers = defaultdict[str, list[Any]](list)
        for proto in file.model.graph.node:
            for name in proto.input:
                self.consumers[name].append(proto)
        described = [*file.model.graph.value_info, *file.model.graph.output]
        self.stated = {each.name: stated(each) for each in described}

    def read(self, proto: Any) -> None:
        kind = _kind(proto)
        if not proto.output or proto.output[0] in self.graph.tensors:  # A QuantizeLinear may have been fused.
            return
        if kind == "DequantizeLinear":
            self.put_off[proto.output[0]] = proto
        elif kind in ("Identity", "Dropout") and self._passes_its_input_on(proto):
            self._alias(proto.output[0], proto.input[0])
        elif kind == "Constant":
            self._add_constant(proto)
        elif kind == "Shape":
            self._add_shape(proto)
        elif not (kind in _FUSED and self._add_fused(proto)):
            self._add(proto)

    def operand(self, name: str) -> Operand | None:
        """As the file has it: floats, if it comes from a DequantizeLinear. An input that is left out has no name."""
        if name in self.put_off and name not in self.graph.tensors:
            proto = self.put_off[name]
            if proto.output[0] not in self.graph.tensors:
                self._add(proto)
            self.graph.tensors[name] = self.graph.tensors[proto.output[0]]
        return self.graph.operand(name, name) if name else None

    def _add(self, proto: Any) -> None:
        """A node by itself: a constant if all its inputs are, and else a layer."""
        kind = _kind(proto)
        has_subgraph = any(each.type == onnx.AttributeProto.GRAPH for each in proto.attribute)
        if not has_subgraph and all(self._is_constant(name) for name in proto.input if name):
            self._fold(proto)
            return
        names = list(proto.input)
        source = self._integers_behind(names[0]) if kind == "QuantizeLinear" else None
        inputs = [source if source and index == 0 else self.operand(name) for index, name in enumerate(names)]
        reader: Reader | None = _READERS.get(kind)
        if reader and self._further_outputs_are_used(proto):
            reader = _refuse_further_outputs
        self.graph.add(self._node(proto, inputs), reader, lambda: self._results(proto, inputs))

    def _add_fused(self, proto: Any) -> bool:
        """Add a node and the QuantizeLinear after it as one integer layer, if ONNX Runtime runs them as one."""
        consumers = self.consumers[proto.output[0]]
        is_used_otherwise = proto.output[0] in self.file.outputs or self._further_outputs_are_used(proto)
        if is_used_otherwise or [_kind(each) for each in consumers] != ["QuantizeLinear"] or not proto.input:
            return False
        x, quantizer = self._integers_behind(proto.input[0]), consumers[0]
        output = self._quantization(quantizer)
        if x is None or output is None or output.dtype.itemsize > 1 or output.dtype != x.dtype:
            return False
        # Only a reshape's shape and the like come as plain constants.
        read_other = self.operand if _kind(proto) in _ONLY_MOVING else self._integers_behind
        others = [read_other(name) if name else None for name in proto.input[1:]]
        if any(name and operand is None for name, operand in zip(proto.input[1:], others, strict=True)):
            return False
        name = quantizer.output[0]
        node = self._node(proto, [x, *others], Result(name, name, output))
        if all(operand.number is None for operand in node.operands):
            return False
        # In floats, an average would round many of its ties the other way, so it is refused.
        if node.is_certain and node.name != "AveragePool":
            try:
                self.graph.append(self.graph.bind(node, _fused), node.result)
            except ModelError:
                raise
            except ConvError:
                return False  # The three nodes still mean what they say, in floats.
        else:
            result = node.result._replace(sizes=self._results(proto, [x, *others])[0].sizes, dtype=output.dtype)
            self.graph.add(node, READERS[node.name], lambda: [result])
        return True

    def _node(self, proto: Any, inputs: Sequence[Operand | None], result: Result | None = None) -> Node:
        kind, name = _kind(proto), proto.output[0]
        attributes = {each.name: self._value_of(each) for each in proto.attribute}
        attributes.pop("consumed_inputs", None)  # a hint for the memory's use, in opset 1
        defaults = _FURTHER_DEFAULTS | _defaults(_QLINEAR[kind].plain if kind in _QLINEAR else kind, self.file.opset)
        result = result or Result(name, name)
        return Node(proto.op_type, inputs, result, attributes, defaults, self.graph.target, self.file.opset)

    def _quantization(self, proto: Any) -> Quantization | None:
        """That of a QuantizeLinear or a DequantizeLinear, unless it has a form that no integer layer takes."""
        inputs = [self.graph.tensors.get(name) if name else None for name in proto.input]
        if any(name and operand is None for name, operand in zip(proto.input[1:], inputs[1:], strict=True)):
            return None
        with suppress(ConvError):
            node = self._node(proto, inputs)
            quantization = _read_quantization(node)
            node.require_all_read()
            return quantization
        return None

    def _integers_behind(self, name: str) -> Operand | None:
        """What a DequantizeLinear reads, with its scale. None if `name` has another source."""
        if name not in self.put_off:
            return None
        integers = self.operand(self.put_off[name].input[0])
        quantization = self._quantization(self.put_off[name])
        return integers._replace(quantization=quantization) if integers and quantization else None

    def _is_constant(self, name: str) -> bool:
        if name in self.put_off and name not in self.graph.tensors:
            return all(self._is_constant(each) for each in self.put_off[name].input if each)
        return self.graph.operand(name, name).number is None

    def _further_outputs_are_used(self, proto: Any) -> bool:
        return any(self.consumers[name] or name in self.file.outputs for name in proto.output[1:] if name)

    def _passes_its_input_on(self, proto: Any) -> bool:
        """A Dropout does so unless it is told to train."""
        training = self.operand(proto.input[2]) if len(proto.input) > 2 else None
        may_train = training is not None and (training.values is None or training.values.any())
        return not may_train and not self._further_outputs_are_used(proto)

    def _alias(self, name: str, source: str) -> None:
        if source in self.put_off:
            self.put_off[name] = self.put_off[source]
        else:
            self.graph.tensors[name] = self.graph.operand(source, source)

    def _add_constant(self, proto: Any) -> None:
        (attribute,) = proto.attribute
        if attribute.name == "sparse_value":
            self._add_unknown_constants(proto, [])
            return
        values = np.asarray(self._value_of(attribute), np.float32 if "float" in attribute.name else None)
        self.graph.tensors[proto.output[0]] = Operand.of(values)

    def _add_shape(self, proto: Any) -> None:
        x = self._integers_behind(proto.input[0]) or self.operand(proto.input[0])
        assert x is not None
        if not x.is_certain or x.sizes is None:
            self._add_unknown_constants(proto, [x])
            return
        node = self._node(proto, [x])
        sizes = x.shape[node.attribute("start", 0) : node.attribute("end")]
        self.graph.tensors[proto.output[0]] = Operand.of(np.array(sizes, np.int64))

    def _fold(self, proto: Any) -> None:
        inputs = {name: operand for name in proto.input if (operand := self.operand(name))}
        outputs = folded(proto, inputs, self.file.opset, self.graph) if _kind(proto) else None
        if outputs is None:
            self._add_unknown_constants(proto, [inputs.get(name) for name in proto.input])
            return
        for name, values in zip(filter(None, proto.output), outputs, strict=True):
            self.graph.tensors[name] = Operand.of(values)

    def _add_unknown_constants(self, proto: Any, inputs: Sequence[Operand | None]) -> None:
        present = [operand for operand in inputs if operand]
        self.graph.add_unknown_constants(proto.op_type, present, self._results(proto, inputs))

    def _results(self, proto: Any, inputs: Sequence[Operand | None]) -> list[Result]:
        """The outputs of a node that we do not compute, as far as the standard or else the file tells."""
        named = {name: operand for name, operand in zip(proto.input, inputs, strict=False) if operand}
        for name, operand in named.items():
            if operand.quantization:  # It stands for the floats of a DequantizeLinear.
                named[name] = operand._replace(dtype=_FLOAT32, values=None)
        standard = inferred(proto, named, self.file.opset) if _kind(proto) else {}
        results = []
        for name in filter(None, proto.output):
            sources = [standard.get(name), self.stated.get(name)]
            with_shapes = (each for each in sources if each and each.sizes is not None)
            results.append(min(with_shapes, key=_count_unknown_sizes, default=Result(name, name)))
        return results

    def _value_of(self, attribute: Any) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return values_of(value, self.file.folder)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _kind(proto: Any) -> str:
    """The operator's name, or nothing if it belongs to a domain in which that name may mean anything."""
    is_microsoft_s = proto.domain == "com.microsoft" and proto.op_type in _ALSO_MICROSOFT_S
    return proto.op_type if proto.domain in _STANDARD_DOMAINS or is_microsoft_s else ""


def _count_unknown_sizes(result: Result) -> int:
    return (result.sizes or ()).count(None)


@cache
def _defaults(kind: str, opset: int) -> dict[str, Any]:
    """The default value of each attribute that has one."""
    if not onnx.defs.has(kind, opset):
        return {}
    stated = {name: each.default_value for name, each in onnx.defs.get_schema(kind, opset).attributes.items()}
    values = {name: helper.get_attribute_value(default) for name, default in stated.items() if default.type}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def _scale_and_zero(node: Node, index: int, dtype: np.dtype | None, axis: int | None = None) -> Quantization:
    """From the input at `index` and the next one. `dtype` is that of the integers if there is no zero point."""
    scale, zero = node.input(index).constant, node.optional_input(index + 1)
    require(scale.dtype == np.float32, f"its scale has the type {scale.dtype}")
    dtype = zero.dtype if zero else dtype
    if dtype is None or dtype.kind not in "iu":
        raise ConvError(f"it has values of the type {dtype}")
    scales, zeros = np.broadcast_arrays(scale.ravel(), zero.constant.ravel() if zero else 0)
    return Quantization(scales, zeros, dtype, axis)


def _read_quantization(node: Node) -> Quantization:
    """That of the result of a QuantizeLinear, or of the input of a DequantizeLinear."""
    x, stated_type = node.optional_input(0), node.attribute("output_dtype")
    if node.name == "QuantizeLinear":
        node.ignore("saturate")  # It is only for float8.
        dtype = helper.tensor_dtype_to_np_dtype(stated_type or onnx.TensorProto.UINT8)
    else:
        require(stated_type in (None, 0, onnx.TensorProto.FLOAT), "it gives another type than float32")
        dtype = x and x.dtype
    return _scale_and_zero(node, 1, dtype, node.attribute("axis", 1))


def _fused(node: Node) -> Description:
    """On x86, ONNX Runtime fuses an int8 operator only where it can turn it into a uint8 one. Others use floats."""
    is_int8 = node.result.quantization is not None and node.result.quantization.dtype == np.int8
    may_use_floats = is_int8 and node.target.runtime == "onnxruntime" and node.name not in _ONLY_MOVING
    return READERS[node.name](node).replace(may_use_floats=may_use_floats)


def _quantize(node: Node) -> Description:
    node.result = node.result._replace(quantization=_read_quantization(node))
    return operators.quantize(node)


def _dequantize(node: Node) -> Description:
    x = node.input(0)._replace(quantization=_read_quantization(node))
    return operators.dequantize(node.with_inputs([x], node.result))


def _qlinear(node: Node) -> Description:
    """It is read as the plain operator, on operands that carry their scales."""
    form, operands = _QLINEAR[node.name], list[Operand | None]()
    for index in form.operands:
        integers = node.input(index)
        operands.append(integers._replace(quantization=_scale_and_zero(node, index + 1, integers.dtype)))
    if form.bias is not None:
        operands.append(node.optional_input(form.bias))
    require(node.optional_input(form.output_scale), "it gives floats")
    output = _scale_and_zero(node, form.output_scale, node.input(0).dtype)
    return READERS[form.plain](node.with_inputs(operands, node.result._replace(quantization=output)))


def _refuse_further_outputs(node: Node) -> Description:
    raise ConvError("its further outputs are used")


_READERS = READERS | dict.fromkeys(_QLINEAR, _qlinear) | {"QuantizeLinear": _quantize, "DequantizeLinear": _dequantize}


# The constants of an ONNX model, the arithmetic on them that exporters leave behind, and the shapes of results.


_FOLDED = frozenset(
    {"Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Pow", "Reciprocal", "Floor", "Ceil", "Mod", "Min", "Max", "ReduceProd"}
    | {"Equal", "Less", "Greater", "Not", "Where", "Cast", "CastLike", "Clip", "QuantizeLinear", "DequantizeLinear"}
    | {"Concat", "Gather", "Slice", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
    | {"ConstantOfShape", "Expand", "Range", "Tile"}
)
# onnx's evaluator has these only from opset 19. Later opsets only added to them.
_OLDEST_EVALUATED_OPSETS = {"QuantizeLinear": 19, "DequantizeLinear": 19}
_MAX_VALUES_OF_A_SHAPE = 64


def values_of(tensor: Any, folder: Path) -> Array:
    if external_data_helper.uses_external_data(tensor):
        location = external_data_helper.ExternalDataInfo(tensor).location
        if not (folder / location).resolve().is_relative_to(folder.resolve()):
            raise ModelError(f"its tensor '{tensor.name}' lies outside the model's folder, in {location}")
        if not (folder / location).is_file():
            raise ModelError(f"its weights are in {location}, which is not there", "Put that file beside the model.")
    return numpy_helper.to_array(tensor, str(folder))


def stated(value_info: Any) -> Result:
    """A free size is written as a name, as nothing or as -1."""
    tensor = value_info.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
    sizes = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in tensor.shape.dim
    )
    return Result(value_info.name, value_info.name, sizes=sizes if tensor.HasField("shape") else None, dtype=dtype)


def inferred(node: Any, inputs: Mapping[str, Operand], opset: int) -> dict[str, Result]:
    """What the standard says of a node's outputs, given these inputs. It may say nothing."""
    try:
        model = shape_inference.infer_shapes(_alone(node, inputs, opset), data_prop=True)
    except Exception:  # Its errors have no common class.
        return {}
    return {output.name: stated(output) for output in model.graph.output}


def folded(node: Any, inputs: Mapping[str, Operand], opset: int, graph: Graph) -> list[Array] | None:
    """The outputs of a node of the standard domain whose inputs are constants. None if it is no simple arithmetic."""
    from onnx.reference import ReferenceEvaluator

    if node.op_type not in _FOLDED or any(operand.values is None for operand in inputs.values()):
        return None
    opset = max(opset, _OLDEST_EVALUATED_OPSETS.get(node.op_type, 0))
    shapes = [result.sizes for result in inferred(node, inputs, opset).values()]
    if not shapes or any(shape is None or None in shape for shape in shapes):
        return None
    for shape in shapes:
        graph.reserve(shape)  # type: ignore[arg-type]
    try:
        with np.errstate(all="ignore"):
            values = {name: operand.values for name, operand in inputs.items()}
            return [np.asarray(output) for output in ReferenceEvaluator(_alone(node, inputs, opset)).run(None, values)]
    except MemoryError:
        raise
    except Exception:  # The evaluator lacks some old forms of operators.
        return None


def _alone(node: Any, inputs: Mapping[str, Operand], opset: int) -> Any:
    """A model of just this node. It holds only small constants, since only those can be shapes or axes."""
    declared, stored = [], []
    for name, operand in inputs.items():
        if operand.values is not None and operand.values.size <= _MAX_VALUES_OF_A_SHAPE:
            stored.append(numpy_helper.from_array(operand.values, name))
        else:
            kind = 0 if operand.dtype is None else helper.np_dtype_to_tensor_dtype(operand.dtype)
            declared.append(helper.make_tensor_value_info(name, kind, operand.sizes))
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    model = helper.make_model(
        helper.make_graph([node], "", declared, outputs, stored), opset_imports=[helper.make_opsetid("", opset)]
    )
    model.graph.node[0].domain = ""
    return model
