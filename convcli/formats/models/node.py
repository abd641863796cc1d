"""One node of a model's graph: an operator with its inputs and attributes, in the same form for both formats.

A `Node` notes which inputs and attributes a reader has looked at. Anything that is left unread could change the result,
so it means that we do not implement the operator.
"""

from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from convcli.engine.arrays import Array
from convcli.engine.rounding import RUNTIMES
from convcli.errors import ConvError
from convcli.geometry import Shape
from convcli.layout import Layout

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
