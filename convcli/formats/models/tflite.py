"""TensorFlow Lite's flatbuffers."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import tflite
from flatbuffers import number_types

from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.formats.models.graph import Graph, ModelError
from convcli.formats.models.node import Node, Operand, Quantization, Result, Target
from convcli.formats.models.tflite_operators import READERS, runtime_for
from convcli.geometry import Shape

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
