"""Edge strength: the length of the gradient that two kernels measure, on each channel."""

from math import prod
from typing import Self

import numpy as np

from convcli import backends
from convcli.costs import Costs
from convcli.engine.arrays import Allocate, Array, Readable, Scratch, memory_order
from convcli.engine.backend import Backend, without_overflow
from convcli.engine.convolution import Filters
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile, tile_shape
from convcli.errors import ConvError, MisfitError
from convcli.layers.activations import Function
from convcli.layers.description import Description
from convcli.layers.dtypes import FLOAT64, Types
from convcli.layers.kernels import named
from convcli.layers.layer import Layer
from convcli.layers.records import ArrayInfo, Gradients, Terms
from convcli.layers.sliding import Sliding
from convcli.notation import counted

_CELLS_IN_CACHE = 2**19


class Edges(Sliding):
    settings = Layer.settings | {"operator", "stride", "pad", "pad_mode", "pad_value", "dilation", "algorithm"}

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        if self.input.rank != 2:
            raise MisfitError(
                f"edge strength needs rows and columns, and the window has {counted(self.input.rank, 'axis')}"
            )
        self.kernels = np.asarray(named(description.operator))[0]
        """For x, then for y."""
        self.geometry = self.geometry_for(self.kernels.shape[1:], description)
        self.sum_length = self.geometry.taps
        self._choose_types(self.input.dtype, None)
        self._set_output((*self.input.shape[:2], *self.geometry.outputs))

    @property
    def costs(self) -> Costs:
        macs = prod(self.output.shape) * self.kernels.size
        return Costs("edges", self.output.shape, self.geometry, parameters=self.kernels.size, macs=macs)

    @property
    def greatest_gain(self) -> float:
        """No result is more than this many times the range of the input."""
        return float(np.hypot(*self.kernels.clip(0).sum((1, 2))))

    def describe(self) -> str:
        name = self.description.operator
        return ", ".join([f"hypot({name}-x, {name}-y)", self.describe_window(), *self.after_sums()])

    def backend(self, xs: list[Readable], region: Tile) -> Backend:
        def backend_for(source: PaddedInput) -> Backend:
            across, down = (
                backends.forward(source, self._filters(kernel, source.dtype), region) for kernel in self.kernels
            )

            # NumPy's hypot is slow, as it guards against squares that overflow or vanish. Few types have such squares.
            wide = FLOAT64 if self.input.dtype.kind == "f" else source.dtype
            can_square = self.input.dtype.kind != "f" or source.dtype != FLOAT64

            def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
                x = across.compute(tile, scratch, None)
                kept, other = (scratch.array(name, x.shape, wide, memory_order(x)) for name in ("across", "down"))
                if not can_square:
                    kept[...] = x  # The next sums may reuse its memory.
                    y = down.compute(tile, scratch, target)
                    return np.hypot(kept, y, out=y)
                np.square(x, out=kept, dtype=wide)
                y = down.compute(tile, scratch, target)
                kept += np.square(y, out=other, dtype=wide)
                return np.sqrt(kept, out=y, casting="same_kind")

            most = tile_shape(across.max_tile, _CELLS_IN_CACHE, memory_order(source.x), (1, across.channel_unit, 16))
            return across._replace(compute=compute, max_tile=most, worker_bytes=across.worker_bytes + 16 * prod(most))

        return without_overflow(
            backend_for, self.source(xs[0]), lambda tile: self.needs(tile)[0], lambda: 2 * self.greatest_gain
        )

    def terms(self, xs: list[Readable], cell: Tile) -> Terms:
        cells = self.window_cells(cell)
        window = self.source(xs[0]).read(Tile((*cell[:2], *cells)))[0].astype(FLOAT64)
        return Terms(window.repeat(2, 0), ["x", "y"], self.kernels, cells, is_length=True)

    def gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        raise ConvError("edge strength has no backward pass", "Its two kernels have one, such as sobel-x and sobel-y.")

    def in_float64(self, weights: Function, constants: Function) -> Self:
        twin = super().in_float64(weights, constants)
        twin.kernels = weights(self.kernels.astype(FLOAT64))
        return twin

    def _filters(self, kernel: Array, dtype: np.dtype) -> Filters:
        channels, plain = self.input.shape[1], self.description.parsed("algorithm") == "im2col"
        weights = np.broadcast_to(kernel.astype(dtype), (channels, 1, *kernel.shape))
        return Filters(weights, channels, False, self.activation.whole_channels, plain, None)
