"""The values of a `random` argument, such as `random:4x4` or `random:int8:1x8x8x3`."""

from math import prod
from typing import NamedTuple

import numpy as np

from convcli import limits
from convcli.engine.arrays import Array
from convcli.engine.word_type import WordType
from convcli.errors import ConvError
from convcli.files.modifiers import Modifiers
from convcli.files.tensor import Tensor
from convcli.geometry import Shape

_EXAMPLES = "Write it like random:4x4, or with a type like random:int8:1x8x8x3."


class RandomStream(NamedTuple):
    """It decides the values of one `random` argument. They do not depend on other arguments or on threads."""

    seed: int = 0
    role: str = ""
    """What the argument is for, such as "input" or "kernel"."""
    number: int = 1
    """Which input, layer or check it belongs to, counted from 1."""

    def generator(self) -> np.random.Generator:
        key = (*self.role.encode(), self.number)
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))


def random_tensor(modifiers: Modifiers, stream: RandomStream) -> Tensor:
    """Generate an array with the shape and the type that the modifiers give."""
    modifiers.allow_only("a random array")
    shape = modifiers.shape
    if shape is None:
        raise ConvError("random values need a shape", _EXAMPLES)
    if 0 in shape:
        raise ConvError("each size in the shape must be at least 1", _EXAMPLES)
    limits.enforce(len(shape), limits.TEXT_NESTING, "axes", "Give a shape with fewer axes.")
    limits.enforce(prod(shape), limits.RANDOM_VALUES, "random values", "Give a smaller shape.")
    values = _draw(stream.generator(), shape, modifiers.type)
    return Tensor(values, "npy", stated_type=str(modifiers.type) if modifiers.type else None)


def _draw(generator: np.random.Generator, shape: Shape, word_type: WordType | None) -> Array:
    """Draw the digits 0 to 9, any values of an integer type, or floats from the standard normal distribution."""
    if word_type is None:
        return generator.integers(10, size=shape)
    if word_type.is_integer:
        low, high = word_type.extent
        return generator.integers(low, high, shape, word_type.dtype, endpoint=True)
    return word_type.holding(generator.standard_normal(shape))
