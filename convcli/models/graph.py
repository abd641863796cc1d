"""A model's graph of operators, in one form for both file formats, and how it becomes a list of convcli's layers.

A format's module wraps each operator in a `Node`. An `OperatorReader` turns the node into the `Description` of a layer,
and the `LayerListBuilder` checks that layer and adds it to its list.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import copy
from math import prod
from typing import Any, NamedTuple

import numpy as np

from convcli import limits
from convcli.costs import Costs
from convcli.engine.arrays import Array
from convcli.engine.rounding import RUNTIMES
from convcli.engine.word_type import WordType
from convcli.errors import ConvError
from convcli.geometry import Shape
from convcli.layers.kinds import layer_class_of
from convcli.layers.records import ArrayInfo
from convcli.layers.settings import Description
from convcli.layout import Layout

_SUPPORTED_NDIMS = range(2, 6)

PartialShape = tuple[int | None, ...]
"""A shape with None for each size that is not known."""

OperatorReader = Callable[["Node"], Description]
"""A function that turns one kind of operator into a layer, or raises a `ConvError` that says why it cannot."""


class ModelError(ConvError):
    """The file as a whole cannot be read, so this is no reason to refuse just one operator."""


class ModelLayer(NamedTuple):
    """One operator of a model, as a layer."""

    description: Description | None
    """It is None for an unsupported operator, and for one whose input's size depends on an unsupported one."""
    costs: Costs
    dtype: np.dtype | None


class LayerListBuilder:
    """Builds a model's list of layers, one operator at a time.

    Layers are numbered from 1, and number 0 is the model's input.
    """

    def __init__(self, key: Hashable, shape: Shape, dtype: np.dtype, target: TargetRuntime, stored_bytes: int) -> None:
        """`key`, `shape` and `dtype` are those of the model's input."""
        self.target = target
        self.layers: list[ModelLayer] = []
        self.tensors: dict[Hashable, Operand] = {key: Operand(0, shape, dtype)}
        """The tensors that are known so far, by the file's key for them."""
        self._computed_values = 0
        self._max_computed_values = limits.FOLDED_VALUES + limits.FOLDED_VALUES_PER_BYTE * stored_bytes

    def operand(self, key: Hashable, name: str) -> Operand:
        """Return the tensor with this key. `name` is for the error message."""
        if key not in self.tensors:
            raise ModelError(
                f"an operator reads '{name}', but no earlier operator makes it",
                "Check that the model has no cycle, and export it again.",
            )
        return self.tensors[key]

    def reserve(self, shape: Shape) -> None:
        """Count a computed constant against the limit. Without one, a tiny file could ask for any amount of memory."""
        self._computed_values += prod(shape)
        try:
            limits.enforce(
                self._computed_values, self._max_computed_values, "values in the constants that the model computes"
            )
        except ConvError as error:
            raise ModelError(error.message) from None

    def add(
        self, node: Node, reader: OperatorReader | None, declared_outputs: Callable[[], Sequence[DeclaredTensor]]
    ) -> None:
        """Add a node's layer. A node that cannot be computed is still listed, with its `declared_outputs`."""
        costs = Costs("unknown", (), operator=node.name, is_computed=False)
        try:
            if reader is None:
                costs = costs._replace(refusal=f"{node.name} is not supported")
            elif node.is_certain:
                self.append(self.bind(node, reader), node.result)
                return
            else:
                guess = self.bind(node, reader).costs
                costs = costs._replace(
                    kind=guess.kind, geometry=guess.geometry, parameters=guess.parameters, transposed=guess.transposed
                )
        except ModelError:
            raise
        except ConvError as error:
            if node.is_certain:  # Otherwise the error may come only from our guess at a size.
                costs = costs._replace(refusal=f"{node.name} is not supported: {error.message}")
        self._append_uncomputed(node, costs, declared_outputs())

    def bind(self, node: Node, reader: OperatorReader) -> ModelLayer:
        """Make and check a node's layer, without adding it. A `ConvError` says why the node is not supported."""
        require(not node.result.problem, node.result.problem)
        try:
            description = reader(node).replace(name=node.result.name)
        except ConvError:
            raise
        except ArithmeticError, AttributeError, LookupError, TypeError, ValueError:
            raise ConvError("its inputs or attributes have a form that convcli cannot read") from None
        node.require_all_read()
        description.check()
        if description.constant is not None:
            self.reserve(np.shape(description.constant))
        sources = tuple(int(source) for source in (description.from_ or 0, *description.with_))
        by_number = {operand.number: operand for operand in node.operands}
        layer_class = layer_class_of(description)
        layer = layer_class(description, [self._array_info(by_number[number]) for number in sources])
        self._require_as_declared(layer.output, node.result)
        costs = layer.costs._replace(sources=sources, name=description.name)
        return ModelLayer(description, costs, layer.output.dtype)

    def append(self, layer: ModelLayer, result: DeclaredTensor) -> None:
        """Add a layer from `bind`, so that later operators can read its `result`."""
        self.layers.append(layer)
        shape = self.target.layout(len(layer.costs.output)).to_user_axes(layer.costs.output)
        self.tensors[result.key] = Operand(len(self.layers), shape, layer.dtype)

    def add_unknown_constants(self, name: str, inputs: Sequence[Operand], results: Sequence[DeclaredTensor]) -> None:
        """Add the results of an unsupported operator on constants. Only a layer that needs their values is refused."""
        problem = f"it needs the result of {name}, which is not supported"
        is_certain = all(operand.is_certain for operand in inputs)
        for result in results:
            self.tensors[result.key] = Operand(None, result.sizes, result.dtype, problem=problem, is_certain=is_certain)

    def _append_uncomputed(self, node: Node, costs: Costs, results: Sequence[DeclaredTensor]) -> None:
        """List a node that will not be computed. A size that is not known is listed as 0."""
        first = results[0]
        sizes = first.sizes or ()
        output = tuple(size or 0 for size in sizes) if len(sizes) in _SUPPORTED_NDIMS else ()
        sources = [operand.number for operand in node.operands if operand.number is not None] or [0]
        engine_output = self.target.layout(len(output)).engine(output) if output else ()
        costs = costs._replace(output=engine_output, sources=sources, name=first.name)
        self.layers.append(ModelLayer(None, costs, first.dtype))
        for result in results:
            is_certain = result.sizes is not None and None not in result.sizes and result.dtype is not None
            self.tensors[result.key] = Operand(len(self.layers), result.sizes, result.dtype, is_certain=is_certain)

    def _array_info(self, operand: Operand) -> ArrayInfo:
        """Describe an operand as a layer's input, in the engine's axes."""
        shape = operand.shape
        dtype = operand.dtype
        is_supported_shape = len(shape) in _SUPPORTED_NDIMS and min(shape) > 0
        require(is_supported_shape, f"its input has shape {shape}, but it must have 2 to 5 axes")
        if dtype is None or dtype.kind not in "iuf":
            raise ConvError(f"its input has the type {dtype}")
        magnitude = 0
        if dtype.kind != "f":
            low, high = WordType.of(dtype).extent
            magnitude = min(2**31, max(-low, high))
        return ArrayInfo(self.target.layout(len(shape)).engine(shape), dtype, magnitude, self.target.channels_last)

    def _require_as_declared(self, output: ArrayInfo, result: DeclaredTensor) -> None:
        """Refuse a layer whose output has another shape or type than the file declares.

        The batch size is not compared, as files state the one that they were made with.
        """
        shape = self.target.layout(len(output.shape)).to_user_axes(output.shape)
        declared = result.sizes
        if declared is not None:
            pairs = zip(shape[1:], declared[1:], strict=False)
            sizes_agree = all(declared_size in (None, size) for size, declared_size in pairs)
            require(
                len(shape) == len(declared) and sizes_agree,
                f"the file says that its output has shape {declared}, but convcli would compute shape {shape}",
            )
        if result.dtype is not None:
            are_both_floats = result.dtype.kind == output.dtype.kind == "f"
            if not are_both_floats:
                require(
                    result.dtype == output.dtype,
                    f"its output has the type {result.dtype}, but convcli would compute {output.dtype}",
                )


class Quantization(NamedTuple):
    """A stored integer q stands for the real number (q - zero) * scale."""

    scale: Array
    """`scale` and `zero` each have one value, or one for each index along `axis`."""
    zero: Array
    dtype: np.dtype
    axis: int | None = None
    """It is None where the operator itself says that several scales belong to its filters."""

    def as_settings(self, side: str) -> dict[str, Any]:
        """Return the scale and the zero point as a layer's settings. `side` is "input" or "output"."""
        return {f"{side}_scale": self.scale, f"{side}_zero": self.zero}

    def dequantized(self, values: Array) -> Array:
        """Return the real numbers that these stored integers stand for."""
        shape = []
        if len(self.scale) > 1:
            shape = [-1 if axis == (self.axis or 0) else 1 for axis in range(values.ndim)]
        return (values - self.zero.reshape(shape)).astype(np.float32) * self.scale.reshape(shape)

    def is_like(self, other: Quantization | None) -> bool:
        """Tell whether `other` has the same type, scales and zero points."""
        if other is None or other.dtype != self.dtype:
            return False
        return np.array_equal(self.scale, other.scale) and np.array_equal(self.zero, other.zero)


class Operand(NamedTuple):
    """An input of an operator: a constant, or the output of a layer. Its axes are in the model's order."""

    number: int | None
    """The number of the layer that makes this operand, or None for a constant."""
    sizes: PartialShape | None
    """It is None if even the number of axes is not known."""
    dtype: np.dtype | None
    values: Array | None = None
    quantization: Quantization | None = None
    problem: str = ""
    """Why no operator can use its values, if none can."""
    is_certain: bool = True
    """It is False if an unsupported operator hides this operand's sizes or, if the operand is a shape, its values."""

    @classmethod
    def of(cls, values: Array, quantization: Quantization | None = None) -> Operand:
        """Make a constant operand."""
        return cls(None, values.shape, values.dtype, values, quantization)

    @property
    def shape(self) -> Shape:
        """The full shape. An unknown batch size counts as 1, so that layers after an unknown operator can be listed."""
        if self.sizes is None or None in self.sizes[1:]:
            raise ConvError(self.problem or "the size of its input is not known")
        return tuple(1 if size is None else size for size in self.sizes)

    @property
    def constant(self) -> Array:
        """The operand's values. A `ConvError` is raised if it is not a constant."""
        if self.values is None:
            raise ConvError(self.problem or "one of its settings or weights is computed, not constant")
        return self.values

    @property
    def numbers(self) -> Shape:
        """A constant's values as a flat tuple, for an operand that holds a shape or a list of axes."""
        return tuple(self.constant.ravel().tolist())

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.kind == "f"


class DeclaredTensor(NamedTuple):
    """What the file says about a tensor, such as the output of an operator."""

    key: Hashable
    """How the file refers to the tensor: by its index in TFLite, and by its name in ONNX."""
    name: str
    quantization: Quantization | None = None
    sizes: PartialShape | None = None
    dtype: np.dtype | None = None
    problem: str = ""
    """Why no operator can compute this tensor, if none can."""


class TargetRuntime(NamedTuple):
    """The runtime whose arithmetic is reproduced, and the order of the axes in the model's tensors."""

    name: str
    channels_last: bool

    @property
    def rules(self) -> dict[str, str]:
        """The runtime's rounding rule for each kind of operator."""
        return RUNTIMES[self.name]

    def layout(self, ndim: int) -> Layout:
        return Layout(ndim - 2, self.channels_last, ndim)


class Node:
    """One operator of a model, with its inputs and attributes.

    A node notes which inputs and attributes a reader has looked at. Anything left unread could change the result, so
    `require_all_read` then refuses the operator.
    """

    def __init__(
        self,
        name: str,
        inputs: Sequence[Operand | None],
        result: DeclaredTensor,
        attributes: Mapping[str, Any],
        defaults: Mapping[str, Any],
        target: TargetRuntime,
        opset: int = 0,
    ) -> None:
        """TFLite calls the `attributes` options. An attribute that equals its entry in `defaults` need not be read."""
        self.name = name
        self.result = result
        self.target = target
        self.opset = opset
        self._inputs = inputs
        self._attributes = attributes
        self._defaults = defaults
        self._read_inputs: set[int] = set()
        self._read_attributes: set[str] = set()

    @property
    def operands(self) -> list[Operand]:
        """All inputs that are present. Looking at them here does not count as reading them."""
        return [operand for operand in self._inputs if operand]

    @property
    def is_certain(self) -> bool:
        return all(operand.is_certain for operand in self.operands)

    def with_inputs(self, inputs: Sequence[Operand | None], result: DeclaredTensor) -> Node:
        """Return the same operator on other operands. An attribute that is read there counts as read here too."""
        other = copy(self)
        other._inputs = inputs
        other._read_inputs = set()
        other.result = result
        return other

    def input(self, index: int) -> Operand:
        operand = self.optional_input(index)
        if operand is None:
            raise ConvError(f"its input number {index + 1} is missing")
        return operand

    def optional_input(self, index: int) -> Operand | None:
        self._read_inputs.add(index)
        return self._inputs[index] if index < len(self._inputs) else None

    def inputs_from(self, first: int) -> list[Operand]:
        return [self.input(index) for index in range(first, len(self._inputs))]

    def attribute(self, name: str, default: Any = None) -> Any:
        self._read_attributes.add(name)
        return self._attributes.get(name, default)

    def ignore(self, *attributes: str) -> None:
        """Mark attributes as read because they cannot change the result."""
        self._read_attributes.update(attributes)

    def require_all_read(self) -> None:
        """Refuse the operator if it has an input or an attribute that its reader did not look at."""
        for name, value in self._attributes.items():
            is_default = name in self._defaults and np.array_equal(value, self._defaults[name])
            if name not in self._read_attributes and not is_default:
                is_short = isinstance(value, int | float | str) or (isinstance(value, list) and len(value) <= 8)
                raise ConvError(f"it has {name} = {value}" if is_short else f"it has {name}")
        for index, operand in enumerate(self._inputs):
            require(operand is None or index in self._read_inputs, f"it has an extra input, number {index + 1}")


def require(condition: object, reason: str) -> None:
    """Refuse an operator unless `condition` is true. `reason` says why it is not supported."""
    if not condition:
        raise ConvError(reason)
