"""ONNX files. An operator between DequantizeLinear and QuantizeLinear is one integer layer, as is its QLinear form."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.formats.models import onnx_constants, operators
from convcli.formats.models.graph import Graph, Operand, Quantization, Result, require
from convcli.formats.models.onnx_operators import OPERATORS, Attributes
from convcli.geometry import Shape

# The plain operator, and where in the inputs its operands and its result have their scales and zero points.
_QLINEAR: dict[str, tuple[str, tuple[int, ...], int, int | None]] = {
    "QLinearConv": ("Conv", (0, 3), 6, 8),
    "QLinearMatMul": ("MatMul", (0, 3), 6, None),
    "QGemm": ("Gemm", (0, 3), 7, 6),
    **{f"QLinear{name}": (name, (0, 3), 6, None) for name in ("Add", "Mul")},
    **{f"QLinear{name}": (name, (0,), 3, None) for name in ("GlobalAveragePool", "Sigmoid", "LeakyRelu", "Softmax")},
}
_ONLY_MOVING = frozenset({"MaxPool", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Resize"})
_IN_INTEGERS = _ONLY_MOVING | {name for name, *_ in _QLINEAR.values()}
"""ONNX Runtime computes the others in floats, between their DequantizeLinear and QuantizeLinear."""


class OnnxFile:
    runtime, channels_last = "onnxruntime", False

    def __init__(self, data: bytes, folder: Path) -> None:
        self._model = onnx.load_model_from_string(data)
        graph = self._model.graph
        self._stored = {each.name: onnx_constants.values_of(each, folder) for each in graph.initializer}
        inputs = [each for each in graph.input if each.name not in self._stored]
        if len(inputs) != 1:
            raise ConvError(f"it has {len(inputs)} inputs, and only models with one are supported")
        self._folder, self.input_name = folder, inputs[0].name
        self.input_shape, self.input_dtype = _stated(inputs[0])
        self.outputs = [each.name for each in graph.output]
        self._opset = next(each.version for each in self._model.opset_import if each.domain in ("", "ai.onnx"))

    def graph(self, shape: Shape, runtime: str) -> Graph:
        assert self.input_dtype is not None
        graph = Graph(self.input_name, shape, self.input_dtype, False, runtime)
        reader = _Reader(graph, self._model, dict(self._stored), self._opset, self._folder)
        for node in self._model.graph.node:
            reader.read(node)
        for name in self.outputs:
            reader.operand(name)
        return graph


def _stated(value: Any) -> tuple[tuple[int | None, ...], np.dtype | None]:
    tensor = value.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
    return tuple(dim.dim_value or None for dim in tensor.shape.dim), dtype


class _Reader:
    def __init__(self, graph: Graph, model: Any, constants: dict[str, Array], opset: int, folder: Path) -> None:
        self.graph, self.model, self.constants, self.opset, self.folder = graph, model, constants, opset, folder
        self.dequantized: dict[str, Operand] = {}
        """The integers behind each DequantizeLinear. It becomes a layer only if something reads it as floats."""
        self.readers = defaultdict[str, list[Any]](list)
        for node in model.graph.node:
            for name in node.input:
                self.readers[name].append(node)
        self.outputs = {each.name for each in model.graph.output}
        self._inferred: dict[str, Any] | None = None

    def read(self, node: Any) -> None:
        kind, name, given = node.op_type, node.output[0], self._attributes(node)
        if name in self.graph.numbers:  # a QuantizeLinear that was taken with its operator
            return
        if kind == "DequantizeLinear":
            self.dequantized[name] = self._integers(*node.input)
        elif kind in ("Identity", "Dropout"):
            self._alias(name, node.input[0])
        elif kind == "Constant":
            (value,) = (each for key, each in given.items() if key != "opset")
            self.constants[name] = np.asarray(value, np.float32 if "float" in next(iter(given)) else None)
        elif kind == "Shape":
            operand = self.dequantized.get(node.input[0]) or self.operand(node.input[0])
            assert operand is not None
            shape = self.graph.shape_of(operand)
            self.constants[name] = np.array(shape[given.get("start", 0) : given.get("end")], np.int64)
        elif not self._fold(node):
            self._layer(node, given)

    def operand(self, name: str) -> Operand | None:
        """As the file has it: floats, if it comes from a DequantizeLinear."""
        if name in self.dequantized and name not in self.graph.numbers and name not in self.constants:
            integers, result = self.dequantized[name], Result(name, name)
            if integers.number is None:
                self._fold(next(node for node in self.model.graph.node if name in node.output))
            else:
                with self.graph.operator("DequantizeLinear", result, [integers]):
                    operators.dequantize(self.graph, result, integers)
        if name in self.constants:
            return Operand(None, self.constants[name])
        return Operand(self.graph.number_of(name, name)) if name else None

    def _layer(self, node: Any, given: Attributes) -> None:
        kind, operands, result = self._parts(node)
        is_known = (node.domain in ("", "ai.onnx") and kind in OPERATORS) or node.op_type in (
            *_QLINEAR,
            "QuantizeLinear",
        )
        present = [each for each in operands if each]
        with self.graph.operator(node.op_type, result if is_known else self._as_inferred(result), present):
            require(is_known, "")
            others = [name for name in node.output[1:] if name]
            require(
                not any(self.readers[name] or name in self.outputs for name in others), "its further outputs are used"
            )
            if kind == "QuantizeLinear":
                require(result.quantization, "its scale is computed")
                operators.quantize(self.graph, result, present[0])
            else:
                OPERATORS[kind](self.graph, result, given, *operands)
        self.graph.numbers |= {name: len(self.graph.descriptions) for name in node.output[1:] if name}

    def _parts(self, node: Any) -> tuple[str, list[Operand | None], Result]:
        """The plain operator that a node stands for, its operands and its result."""
        kind, name, inputs = node.op_type, node.output[0], [*node.input, *[""] * 9]
        if kind in _QLINEAR:
            kind, starts, scale, bias = _QLINEAR[kind]
            integers = [self._integers(*inputs[start : start + 3]) for start in starts]
            quantization = self._quantization(inputs[scale], inputs[scale + 1], like=integers[0])
            return (
                kind,
                [*integers, *([] if bias is None else [self.operand(inputs[bias])])],
                Result(name, name, quantization),
            )
        quantizer = node if kind == "QuantizeLinear" else self._quantizer(node)
        if quantizer is None:
            return kind, [self.operand(each) for each in node.input], Result(name, name)
        operands = [
            self.dequantized.get(each) or self.operand(each)
            for each in (inputs[:1] if quantizer is node else node.input)
        ]
        name = quantizer.output[0]
        return kind, operands, Result(name, name, self._quantization(*quantizer.input[1:3]))

    def _quantizer(self, node: Any) -> Any:
        """The QuantizeLinear that makes an operator on dequantised operands an integer one."""
        readers, first = self.readers[node.output[0]], self.dequantized.get(node.input[0]) if node.input else None
        if node.op_type not in _IN_INTEGERS or first is None or node.output[0] in self.outputs:
            return None
        if [each.op_type for each in readers] != ["QuantizeLinear"] or readers[0].input[1] not in self.constants:
            return None
        has_operands = node.op_type in ("Conv", "Gemm", "MatMul", "Add", "Mul")
        if has_operands and not all(each in self.dequantized for each in node.input if each):
            return None
        only_moves = node.op_type in _ONLY_MOVING
        output = self._quantization(*readers[0].input[1:3])
        return None if only_moves and not (output and output.is_like(first.quantization)) else readers[0]

    def _integers(self, name: str, scale: str, zero: str = "") -> Operand:
        operand = self.operand(name)
        assert operand is not None
        return operand._replace(quantization=self._quantization(scale, zero, like=operand))

    def _quantization(self, scale: str, zero: str = "", like: Operand | None = None) -> Quantization | None:
        if scale not in self.constants:
            return None
        dtype = self.constants[zero].dtype if zero else self.graph.dtype_of(like) if like else np.dtype(np.uint8)
        scales = self.constants[scale].astype(np.float32).ravel()
        return Quantization(scales, np.broadcast_to(self.constants[zero].ravel() if zero else 0, scales.shape), dtype)

    def _alias(self, name: str, source: str) -> None:
        if source in self.dequantized and self.dequantized[source].number is not None:
            self.dequantized[name] = self.dequantized[source]
        elif (operand := self.operand(source)) and operand.number is None:
            self.constants[name] = operand.constant
        elif operand:
            self.graph.numbers[name] = operand.number  # type: ignore[assignment]

    def _fold(self, node: Any) -> bool:
        names = [name for name in node.input if name]
        if not all(
            name in self.constants or (name in self.dequantized and self.dequantized[name].number is None)
            for name in names
        ):
            return False
        inputs = {name: operand.constant for name in names if (operand := self.operand(name))}
        values = onnx_constants.folded(node, inputs, self.opset)
        self.constants |= dict(zip(node.output, values or (), strict=False))
        return values is not None

    def _attributes(self, node: Any) -> Attributes:
        found = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        for name, value in found.items():
            if isinstance(value, onnx.TensorProto):
                found[name] = onnx_constants.values_of(value, self.folder)
            elif isinstance(value, bytes):
                found[name] = value.decode(errors="replace")
        return found | {"opset": found.get("opset", self.opset)}

    def _as_inferred(self, result: Result) -> Result:
        """Only an operator that we do not have needs ONNX's own idea of its shape."""
        if self._inferred is None:
            graph = onnx.shape_inference.infer_shapes(self.model).graph
            self._inferred = {each.name: each for each in [*graph.value_info, *graph.output]}
        shape, dtype = _stated(self._inferred[result.name]) if result.name in self._inferred else ((), None)
        known = tuple(size or (0 if axis else 1) for axis, size in enumerate(shape))
        return result._replace(shape=known, dtype=dtype)
