"""The constants of an ONNX model, and the arithmetic on them that exporters leave behind."""

from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from onnx import external_data_helper, helper, numpy_helper, shape_inference

from convcli import limits
from convcli.engine.arrays import Array
from convcli.formats.models.graph import DamagedError

_MOST_FOLDED = 2**27
_FOLDED = frozenset(
    {"Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Pow", "Reciprocal", "Floor", "Ceil", "Mod", "Min", "Max", "ReduceProd"}
    | {"Equal", "Less", "Greater", "Not", "Where", "Cast", "CastLike", "Clip", "QuantizeLinear", "DequantizeLinear"}
    | {"Concat", "Gather", "Slice", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
    | {"ConstantOfShape", "Expand", "Range", "Tile"}
)


def values_of(tensor: Any, folder: Path) -> Array:
    if external_data_helper.uses_external_data(tensor):
        location = external_data_helper.ExternalDataInfo(tensor).location
        if not (folder / location).resolve().is_relative_to(folder.resolve()):
            raise DamagedError(f"its tensor '{tensor.name}' lies outside the model's folder, in {location}")
    return numpy_helper.to_array(tensor, str(folder))


def folded(node: Any, inputs: dict[str, Array], opset: int) -> list[Array] | None:
    """None for an operator that is more than simple arithmetic. The size of its result is known before it is made."""
    from onnx.reference import ReferenceEvaluator

    if node.op_type not in _FOLDED or node.domain not in ("", "ai.onnx"):
        return None
    stored = [numpy_helper.from_array(values, name) for name, values in inputs.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
    model = helper.make_model(
        helper.make_graph([node], "", [], outputs, stored), opset_imports=[helper.make_opsetid("", opset)]
    )
    for output in shape_inference.infer_shapes(model, data_prop=True).graph.output:
        sizes = [dim.dim_value if dim.HasField("dim_value") else None for dim in output.type.tensor_type.shape.dim]
        if None in sizes or not output.type.tensor_type.HasField("shape"):
            return None
        limits.enforce(prod(sizes), _MOST_FOLDED, "values of a constant")  # type: ignore[arg-type]
    with np.errstate(all="ignore"):
        return [np.asarray(each) for each in ReferenceEvaluator(model).run(None, {})]
