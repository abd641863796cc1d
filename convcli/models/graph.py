"""A model's operators as they become our layers, one after another."""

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
from convcli.layers.kinds import kind_of
from convcli.layers.records import ArrayInfo
from convcli.layers.settings import Description
from convcli.layout import Layout

_RANKS = range(2, 6)

Reader = Callable[["Node"], Description]
"""Turns one kind of operator into a layer, or raises a `ConvError` that says why it cannot."""


class ModelError(ConvError):
    """The file as a whole cannot be read, so this is no reason to refuse just one operator."""


class ModelLayer(NamedTuple):
    description: Description | None
    """None for an operator that we do not implement, and for one whose input's size depends on such an operator."""
    costs: Costs
    dtype: np.dtype | None


class Graph:
    def __init__(self, key: Hashable, shape: Shape, dtype: np.dtype, target: Target, stored_bytes: int) -> None:
        """`key`, `shape` and `dtype` are those of the model's input."""
        self.target = target
        self.layers: list[ModelLayer] = []
        self.tensors: dict[Hashable, Operand] = {key: Operand(0, shape, dtype)}
        self._computed_values = 0
        self._max_computed_values = limits.FOLDED_VALUES + limits.FOLDED_VALUES_PER_BYTE * stored_bytes

    def operand(self, key: Hashable, name: str) -> Operand:
        if key not in self.tensors:
            raise ModelError(f"an operator reads '{name}', which none before it makes", "Is there a cycle?")
        return self.tensors[key]

    def reserve(self, shape: Shape) -> None:
        """Count a constant that is computed. Without a limit, a tiny file could ask for any amount of memory."""
        self._computed_values += prod(shape)
        try:
            limits.enforce(self._computed_values, self._max_computed_values, "values of computed constants")
        except ConvError as error:
            raise ModelError(error.message) from None

    def add(self, node: Node, reader: Reader | None, stated: Callable[[], Sequence[Result]]) -> None:
        """Add a node's layer. If we cannot compute it, it is still listed, with what is `stated` of its outputs."""
        costs = Costs("unknown", (), operator=node.name, is_computed=False)
        try:
            if reader is None:
                costs = costs._replace(refusal=f"{node.name} is not supported")
            elif node.is_certain:
                self.append(self.bind(node, reader), node.result)
                return
            else:
                bound = self.bind(node, reader).costs
                costs = costs._replace(
                    kind=bound.kind, geometry=bound.geometry, parameters=bound.parameters, transposed=bound.transposed
                )
        except ModelError:
            raise
        except ConvError as error:
            if node.is_certain:  # Otherwise the error may come only from our guess at a size.
                costs = costs._replace(refusal=f"{node.name} is not supported: {error.message}")
        self._append_uncomputed(node, costs, stated())

    def bind(self, node: Node, reader: Reader) -> ModelLayer:
        """A node's layer, which is not yet added. A `ConvError` says why there is none."""
        require(not node.result.problem, node.result.problem)
        try:
            description = reader(node).replace(name=node.result.name)
        except ConvError:
            raise
        except ArithmeticError, AttributeError, LookupError, TypeError, ValueError:
            raise ConvError("its inputs or attributes have a form that we cannot read") from None
        node.require_all_read()
        description.check()
        if description.constant is not None:
            self.reserve(np.shape(description.constant))
        sources = tuple(int(source) for source in (description.from_ or 0, *description.with_))
        by_number = {operand.number: operand for operand in node.operands}
        layer = kind_of(description)(description, [self._info(by_number[number]) for number in sources])
        self._require_as_stated(layer.output, node.result)
        return ModelLayer(description, layer.costs._replace(sources=sources, name=description.name), layer.output.dtype)

    def append(self, layer: ModelLayer, result: Result) -> None:
        self.layers.append(layer)
        shape = self.target.layout(len(layer.costs.output)).to_user_axes(layer.costs.output)
        self.tensors[result.key] = Operand(len(self.layers), shape, layer.dtype)

    def add_unknown_constants(self, name: str, inputs: Sequence[Operand], results: Sequence[Result]) -> None:
        """For an operator on constants alone that we cannot compute. Only a layer that needs its values is refused."""
        problem = f"it needs the result of {name}, which is not supported"
        is_certain = all(operand.is_certain for operand in inputs)
        for result in results:
            self.tensors[result.key] = Operand(None, result.sizes, result.dtype, problem=problem, is_certain=is_certain)

    def _append_uncomputed(self, node: Node, costs: Costs, results: Sequence[Result]) -> None:
        first, sizes = results[0], results[0].sizes or ()
        output = tuple(size or 0 for size in sizes) if len(sizes) in _RANKS else ()
        sources = [operand.number for operand in node.operands if operand.number is not None] or [0]
        engine_output = self.target.layout(len(output)).engine(output) if output else ()
        costs = costs._replace(output=engine_output, sources=sources, name=first.name)
        self.layers.append(ModelLayer(None, costs, first.dtype))
        for result in results:
            is_certain = result.sizes is not None and None not in result.sizes and result.dtype is not None
            self.tensors[result.key] = Operand(len(self.layers), result.sizes, result.dtype, is_certain=is_certain)

    def _info(self, operand: Operand) -> ArrayInfo:
        shape, dtype = operand.shape, operand.dtype
        require(len(shape) in _RANKS and min(shape) > 0, f"its input has shape {shape}, and a tensor has 2 to 5 axes")
        if dtype is None or dtype.kind not in "iuf":
            raise ConvError(f"its input has the type {dtype}")
        magnitude = 0 if dtype.kind == "f" else min(2**31, max(map(abs, WordType.of(dtype).extent)))
        return ArrayInfo(self.target.layout(len(shape)).engine(shape), dtype, magnitude, self.target.channels_last)

    def _require_as_stated(self, output: ArrayInfo, result: Result) -> None:
        """The batch size is not compared, as files state the one that they were made with."""
        shape, stated = self.target.layout(len(output.shape)).to_user_axes(output.shape), result.sizes
        if stated is not None:
            pairs = zip(shape[1:], stated[1:], strict=False)
            agrees = len(shape) == len(stated) and all(stated_size in (None, size) for size, stated_size in pairs)
            require(agrees, f"we would make the shape {shape} of it, where the file states {stated}")
        if result.dtype is not None and not result.dtype.kind == output.dtype.kind == "f":
            require(result.dtype == output.dtype, f"it gives {result.dtype}, where we would give {output.dtype}")


# One node of a model's graph: an operator with its inputs and attributes, in the same form for both formats.
#
# A `Node` notes which inputs and attributes a reader has looked at. Anything left unread could change the result,
# so it means that we do not implement the operator.


PartialShape = tuple[int | None, ...]
"""A shape with None for each size that is not known."""


class Quantization(NamedTuple):
    """A stored integer q stands for the real number (q - zero) * scale."""

    scale: Array
    """One value, or one for each index along `axis`. So is `zero`."""
    zero: Array
    dtype: np.dtype
    axis: int | None = None
    """None where the operator itself says that several scales belong to its filters."""

    def as_settings(self, side: str) -> dict[str, Any]:
        return {f"{side}_scale": self.scale, f"{side}_zero": self.zero}

    def dequantized(self, values: Array) -> Array:
        shape = [-1 if axis == (self.axis or 0) else 1 for axis in range(values.ndim)] if len(self.scale) > 1 else ()
        return (values - self.zero.reshape(shape)).astype(np.float32) * self.scale.reshape(shape)

    def is_like(self, other: Quantization | None) -> bool:
        if other is None or other.dtype != self.dtype:
            return False
        return np.array_equal(self.scale, other.scale) and np.array_equal(self.zero, other.zero)


class Operand(NamedTuple):
    """An input of an operator: a constant, or the output of a layer. Its axes are in the model's order."""

    number: int | None
    """The layer that makes it, or None for a constant."""
    sizes: PartialShape | None
    """None if even the number of axes is not known."""
    dtype: np.dtype | None
    values: Array | None = None
    quantization: Quantization | None = None
    problem: str = ""
    """Why no operator can use its values, if none can."""
    is_certain: bool = True
    """False if an operator that we do not implement keeps us from knowing its sizes or, for a shape, its values."""

    @classmethod
    def of(cls, values: Array, quantization: Quantization | None = None) -> Operand:
        return cls(None, values.shape, values.dtype, values, quantization)

    @property
    def shape(self) -> Shape:
        """An unknown batch size counts as 1, so that the layers behind an unknown operator can still be listed."""
        if self.sizes is None or None in self.sizes[1:]:
            raise ConvError(self.problem or "the size of its input is not known")
        return tuple(1 if size is None else size for size in self.sizes)

    @property
    def constant(self) -> Array:
        if self.values is None:
            raise ConvError(self.problem or "one of its settings or weights is computed, not constant")
        return self.values

    @property
    def numbers(self) -> Shape:
        return tuple(self.constant.ravel().tolist())

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and self.dtype.kind == "f"


class Result(NamedTuple):
    """What the file says of an output of an operator."""

    key: Hashable
    name: str
    quantization: Quantization | None = None
    sizes: PartialShape | None = None
    dtype: np.dtype | None = None
    problem: str = ""
    """Why we cannot compute it, whatever the operator."""


class Target(NamedTuple):
    """What a model is being read for."""

    runtime: str
    channels_last: bool

    @property
    def rules(self) -> dict[str, str]:
        return RUNTIMES[self.runtime]

    def layout(self, ndim: int) -> Layout:
        return Layout(ndim - 2, self.channels_last, ndim)


class Node:
    def __init__(
        self,
        name: str,
        inputs: Sequence[Operand | None],
        result: Result,
        attributes: Mapping[str, Any],
        defaults: Mapping[str, Any],
        target: Target,
        opset: int = 0,
    ) -> None:
        """`attributes` are TFLite's options too. One that has its value in `defaults` need not be read."""
        self.name, self.result, self.target, self.opset = name, result, target, opset
        self._inputs, self._attributes, self._defaults = inputs, attributes, defaults
        self._read_inputs: set[int] = set()
        self._read_attributes: set[str] = set()

    @property
    def operands(self) -> list[Operand]:
        """All inputs that are present. Looking at them here does not count as reading them."""
        return [operand for operand in self._inputs if operand]

    @property
    def is_certain(self) -> bool:
        return all(operand.is_certain for operand in self.operands)

    def with_inputs(self, inputs: Sequence[Operand | None], result: Result) -> Node:
        """The same operator on other operands. An attribute that is read there counts as read here."""
        other = copy(self)
        other._inputs, other._read_inputs, other.result = inputs, set(), result
        return other

    def input(self, index: int) -> Operand:
        operand = self.optional_input(index)
        if operand is None:
            raise ConvError(f"it lacks input {index + 1}")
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
        """For attributes that cannot change the result."""
        self._read_attributes.update(attributes)

    def require_all_read(self) -> None:
        for name, value in self._attributes.items():
            is_default = name in self._defaults and np.array_equal(value, self._defaults[name])
            if name not in self._read_attributes and not is_default:
                is_short = isinstance(value, int | float | str) or (isinstance(value, list) and len(value) <= 8)
                raise ConvError(f"it has {name} = {value}" if is_short else f"it has {name}")
        for index, operand in enumerate(self._inputs):
            require(operand is None or index in self._read_inputs, f"it has an input {index + 1}")


def require(holds: object, otherwise: str) -> None:
    """`otherwise` says why the operator is not supported."""
    if not holds:
        raise ConvError(otherwise)
