"""A layer bound to its input: what convolution and pooling have in common."""

from abc import ABC, abstractmethod
from collections import deque
from math import prod
from typing import Literal, NamedTuple, Protocol

import numpy as np

from convcli import limits
from convcli.engine.arrays import Allocate, Array, Computed, Readable, in_memory, memory_order, ordered
from convcli.engine.job import Finish, Path, fill
from convcli.engine.source import Source
from convcli.engine.tiles import Index, Tile
from convcli.errors import ConvError
from convcli.geometry import Costs, Plan, Shape, Window
from convcli.layers import pixels
from convcli.layers.frames import Signal
from convcli.layers.numbers import Types

Alpha = Literal["none", "weighted", "moved", "kept", "dropped"]


class Gradients(NamedTuple):
    dx: Array
    """(N, C, H, W)."""
    dW: Array | None = None
    db: Array | None = None


def limit_result(shape: Shape, dtype: np.dtype) -> None:
    remedy = "Check the padding and the number of filters."
    limits.enforce(prod(shape) * dtype.itemsize, limits.RESULT_BYTES, "bytes of result", remedy)


class Step(ABC):
    layer: "Layer"
    input: Signal
    output: Signal
    plan: Plan
    types: Types
    alpha: Alpha

    @property
    def gain(self) -> float:
        """The sum of the weights; an average's is 1."""
        return 1.0

    @property
    @abstractmethod
    def costs(self) -> Costs: ...

    @abstractmethod
    def source(self, x: Readable) -> Source: ...

    @abstractmethod
    def path(self, x: Readable, region: Tile) -> Path: ...

    @abstractmethod
    def _backward(self, x: Readable, dout: Readable, allocate: Allocate) -> Gradients: ...

    def activate(self, sums: Array, tile: Tile) -> Array:
        """What follows the window's own work."""
        return sums

    def penalty(self, out: Array | None) -> float | None:
        return None

    def fill(self, x: Readable, out: Array, region: Tile, then: Finish | None = None) -> str:
        """Compute `region` of the output into `out`, and return the name of the path taken."""

        def finish(values: Array, tile: Tile) -> Array:
            if self.alpha == "weighted":
                pixels.unpremultiply(values, self.input.opaque, self.gain)
            values = self.activate(values, tile)
            if self.alpha == "kept":
                values[:, -1] = pixels.centre_alpha(x, self.plan, tile)
            values = self.types.checked(values)
            return then(values, tile) if then else values

        path = self.path(x, region)
        fill(out, region, path, finish)
        return path.name

    def forward(self, x: Readable, region: Tile | None = None) -> Array:
        region = region or Tile.whole(self.output.shape)
        out = ordered(region.shape, self.output.dtype, memory_order(x))
        self.fill(x, out, region)
        return out

    def lazily(self, x: Readable) -> Computed:
        """The output, of which only the parts that are read get computed."""
        # Padding and groups read the same cells again, which down a chain would multiply the work.
        recent: deque[tuple[Tile, Array]] = deque(maxlen=4)

        def read(index: Index) -> Array:
            images, _, rows, columns = (range(size)[part] for size, part in zip(self.output.shape, index, strict=True))
            images, down, across = (range(min(a[0], a[-1]), max(a[0], a[-1]) + 1) for a in (images, rows, columns))
            box = Tile(images, range(self.output.shape[1]), down, across)
            known = next((entry for entry in tuple(recent) if entry[0].holds(box)), None)
            if known is None:
                recent.append(known := (box, self.forward(x, box)))
            return known[1][box.within(known[0])][:, index[1], :: rows.step, :: columns.step]

        return Computed(self.output.shape, self.output.dtype, memory_order(x), read)

    def backward(self, x: Readable, dout: Readable, allocate: Allocate = in_memory) -> Gradients:
        if self.output.opaque:
            raise ConvError("the picture has alpha, which has no gradient", "Add --alpha channel to treat it as data.")
        return self._backward(x, dout, allocate)

    def _seen(self, x: Readable) -> Readable:
        """The input as the window's own work sees it."""
        if self.alpha == "weighted":
            return pixels.premultiplied(x, self.input.opaque, self.types.work)
        return pixels.without_alpha(x) if self.alpha == "dropped" else x

    def _describe_output(self, channels: int) -> None:
        shape: Shape = (self.input.shape[0], channels, *self.plan.outputs)
        limit_result(shape, self.types.result)
        opaque = 0 if self.alpha in ("none", "dropped") else self.input.opaque
        magnitude = max(self.types.magnitude, self.input.magnitude if opaque else 0)
        self.output = Signal(shape, np.dtype(self.types.result), magnitude, opaque, self.input.layout)


class Layer(Protocol):
    @property
    def dtype(self) -> np.dtype | None: ...

    @property
    def window(self) -> Window: ...

    def bind(self, signal: Signal) -> Step: ...
