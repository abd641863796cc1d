"""The constants of an ONNX model, the arithmetic on them that exporters leave behind, and the shapes of results."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from onnx import external_data_helper, helper, numpy_helper, shape_inference

from convcli.engine.arrays import Array
from convcli.formats.models.graph import Graph, ModelError
from convcli.formats.models.node import Operand, Result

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
