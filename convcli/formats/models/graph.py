"""A model's operators as they become our layers, one after another."""

from collections.abc import Callable, Hashable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from convcli import limits
from convcli.costs import Costs
from convcli.engine.word_type import WordType
from convcli.errors import ConvError
from convcli.formats.models.node import Node, Operand, Result, Target, require
from convcli.geometry import Shape
from convcli.layers.description import Description
from convcli.layers.kinds import kind_of
from convcli.layers.records import ArrayInfo

_RANKS = range(2, 6)

Reader = Callable[[Node], Description]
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
                    kind=bound.kind, plan=bound.plan, parameters=bound.parameters, transposed=bound.transposed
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
            description = reader(node)._replace(name=node.result.name)
        except ConvError:
            raise
        except ArithmeticError, AttributeError, LookupError, TypeError, ValueError:
            raise ConvError("its inputs or attributes have a form that we cannot read") from None
        node.require_all_read()
        description.check()
        if description.constant is not None:
            self.reserve(np.shape(description.constant))
        sources = (description.from_ or 0, *description.with_)
        by_number = {operand.number: operand for operand in node.operands}
        layer = kind_of(description)(description, [self._info(by_number[number]) for number in sources])
        self._require_as_stated(layer.output, node.result)
        return ModelLayer(description, layer.costs._replace(sources=sources, name=description.name), layer.output.dtype)

    def append(self, layer: ModelLayer, result: Result) -> None:
        self.layers.append(layer)
        shape = self.target.layout(len(layer.costs.output)).own(layer.costs.output)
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
        shape, stated = self.target.layout(len(output.shape)).own(output.shape), result.sizes
        if stated is not None:
            pairs = zip(shape[1:], stated[1:], strict=False)
            agrees = len(shape) == len(stated) and all(stated_size in (None, size) for size, stated_size in pairs)
            require(agrees, f"we would make the shape {shape} of it, where the file states {stated}")
        if result.dtype is not None and not result.dtype.kind == output.dtype.kind == "f":
            require(result.dtype == output.dtype, f"it gives {result.dtype}, where we would give {output.dtype}")
