"""Layers in a row, planned before any work, then run forward and backward. One layer is a chain too."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from convcli.engine.arrays import Allocate, Array, Readable, in_memory, memory_order, ordered
from convcli.engine.job import Copy, Finish, fill
from convcli.engine.tiles import Tile
from convcli.errors import ConvError, about
from convcli.geometry import Shape
from convcli.layers.frames import Frame, Signal, real_array
from convcli.layers.step import Gradients, Layer, Step


class Pass(NamedTuple):
    """A finished forward pass."""

    stages: list[Readable]
    """The input, then each layer's output. One that was not kept is computed again when read."""
    paths: list[str]


class Backward(NamedTuple):
    """A finished backward pass, and the rate of the descent step to take after it."""

    dout: Readable
    gradients: list[Gradients]
    rate: float | None


class Chain:
    def __init__(self, layers: Sequence[Layer], signal: Signal, numbered: bool = False) -> None:
        self.input, self.numbered = signal, numbered
        self.steps: list[Step] = []
        for index, layer in enumerate(layers):
            with self._about(index):
                self.steps.append(layer.bind(signal))
            signal = self.steps[-1].output
        self.output = signal

    def lazily(self, x: Readable) -> list[Readable]:
        stages = [x]
        for step in self.steps:
            stages.append(step.lazily(stages[-1]))
        return stages

    def forward(
        self, x: Readable, out: Array, allocate: Allocate = in_memory, keep: bool = False, then: Finish | None = None
    ) -> Pass:
        """Fill `out` with the result, or with what `then` makes of it."""
        stages, paths, current = self.lazily(x), [], x
        if not self.steps:
            fill(out, Tile.whole(out.shape), Copy(x), then)
        for index, step in enumerate(self.steps):
            last = step is self.steps[-1]
            target = out if last else ordered(step.output.shape, step.output.dtype, memory_order(x), allocate)
            with self._about(index):
                paths.append(step.fill(current, target, Tile.whole(target.shape), then if last else None))
            current = target
            if (then is None) if last else keep:
                stages[index + 1] = target
        return Pass(stages, paths)

    def backward(self, stages: list[Readable], dout: Readable, allocate: Allocate = in_memory) -> list[Gradients]:
        """Each layer's gradients, first layer first."""
        found: list[Gradients] = []
        for index, step in reversed(list(enumerate(self.steps))):
            with self._about(index):
                found.insert(0, step.backward(stages[index], found[0].dx if found else dout, allocate))
        return found

    def penalty(self, stages: list[Readable]) -> float | None:
        outputs = [stage if isinstance(stage, np.ndarray) else None for stage in stages[1:]]
        terms = [term for step, out in zip(self.steps, outputs, strict=True) if (term := step.penalty(out)) is not None]
        return sum(terms) if terms else None

    def _about(self, index: int) -> AbstractContextManager[None]:
        return about(f"layer {index + 1}" if self.numbered else "")


def upstream(dout: ArrayLike, frame: Frame, shape: Shape) -> Array:
    """`dout` as (N, C, H, W), if it has the output's shape. Axes of size 1 may be left out."""
    given, expected = real_array(dout, "dout"), frame.arrange(shape)
    same_but_for_ones = given.squeeze().shape == tuple(size for size in expected if size > 1)
    if given.shape != expected and (given.ndim == len(expected) or not same_but_for_ones):
        remedy = f"Give one gradient for each of the {prod(shape):,} output values, in the output's shape."
        raise ConvError(f"dout has shape {given.shape}, but the output has shape {expected}", remedy)
    return frame.to_engine(given.reshape(expected))
