"""A model's operators as they become our layers, one after another."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from convcli.engine.arrays import Array
from convcli.engine.rounding import RUNTIMES
from convcli.engine.word_type import WordType
from convcli.errors import ConvError
from convcli.geometry import Shape
from convcli.layers.description import Description
from convcli.layers.kinds import kind_of
from convcli.layers.records import ArrayInfo
from convcli.layout import Layout


class Quantization(NamedTuple):
    scale: Array
    """One, or one for each filter. So is `zero`."""
    zero: Array
    dtype: np.dtype

    def as_settings(self, side: str) -> dict[str, Any]:
        return {f"{side}_scale": self.scale, f"{side}_zero": self.zero}

    def is_like(self, other: "Quantization | None") -> bool:
        if other is None or other.dtype != self.dtype:
            return False
        return np.array_equal(self.scale, other.scale) and np.array_equal(self.zero, other.zero)


class Operand(NamedTuple):
    number: int | None
    """The layer that makes it, unless it is constant."""
    values: Array | None = None
    quantization: Quantization | None = None

    @property
    def constant(self) -> Array:
        if self.values is None:
            raise ConvError("one of its settings or weights is computed, not constant")
        return self.values

    @property
    def numbers(self) -> Shape:
        return tuple(self.constant.ravel().tolist())


class Result(NamedTuple):
    """What the file says of an operator's output."""

    key: Hashable
    name: str
    quantization: Quantization | None = None
    shape: Shape | None = None
    dtype: np.dtype | None = None


class Graph:
    def __init__(self, key: Hashable, shape: Shape, dtype: np.dtype, channels_last: bool, runtime: str) -> None:
        """Of the model's input. Shapes are along the model's own axes."""
        self.channels_last, self.runtime, self.rules = channels_last, runtime, RUNTIMES[runtime]
        self.descriptions: list[Description] = []
        self.numbers: dict[Hashable, int] = {key: 0}
        largest = 0 if dtype.kind == "f" else min(2**31, max(map(abs, WordType.of(dtype).extent)))
        self._infos = [ArrayInfo(self.layout(len(shape)).engine(shape), dtype, largest, channels_last)]

    def layout(self, ndim: int) -> Layout:
        return Layout(ndim - 2, self.channels_last, ndim)

    def shape_of(self, operand: Operand) -> Shape:
        if operand.number is None:
            return operand.constant.shape
        shape = self._infos[operand.number].shape
        return self.layout(len(shape)).own(shape)

    def dtype_of(self, operand: Operand) -> np.dtype:
        return operand.constant.dtype if operand.number is None else self._infos[operand.number].dtype

    def number_of(self, key: Hashable, name: str) -> int:
        if key not in self.numbers:
            raise DamagedError(f"an operator reads '{name}', which none before it makes", "Is there a cycle?")
        return self.numbers[key]

    def add(self, result: Result, kind: str, operands: Sequence[Operand], **settings: Any) -> None:
        numbers = [each.number for each in operands if each.number is not None]
        if not numbers or operands[0].number is None:
            raise ConvError("its input is constant")
        description = Description(kind, numbers[0], tuple(numbers[1:]), name=result.name, **settings)
        description.check()
        output = kind_of(description)(description, [self._infos[number] for number in numbers]).output
        own = self.layout(len(output.shape)).own(output.shape)
        if kind != "unknown" and result.shape is not None and own[1:] != result.shape[1:]:
            raise ConvError(f"we would make the shape {own} of it, where the file states {result.shape}")
        self.descriptions.append(description)
        self._infos.append(output)
        self.numbers[result.key] = len(self.descriptions)

    @contextmanager
    def operator(self, name: str, result: Result, operands: Sequence[Operand]) -> Iterator[None]:
        """One that we cannot compute stays in the list, as a layer that refuses to run."""
        try:
            yield
        except DamagedError:
            raise
        except ConvError as error:
            tensors = [each for each in operands if each.number is not None] or [Operand(0)]
            shape = result.shape if result.shape and 2 <= len(result.shape) <= 5 and min(result.shape) > 0 else ()
            engine = self.layout(len(shape)).engine((self.shape_of(tensors[0])[0], *shape[1:])) if shape else ()
            dtype = result.dtype if result.dtype is not None and result.dtype.kind in "iuf" else None
            refusal = f"{name} is not supported" + (f": {error.message}" if error.message else "")
            self.add(result, "unknown", tensors, arrangement=engine, dtype=dtype, refusal=refusal)


class DamagedError(ConvError):
    """The file as a whole makes no sense."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise ConvError(otherwise)
