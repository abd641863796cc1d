"""Edge strength: the length of the gradient that two kernels measure, on each channel."""

from math import prod

import numpy as np

from convcli import backends
from convcli.costs import Costs
from convcli.engine.arrays import Allocate, Array, Readable
from convcli.engine.backend import Backend, without_overflow
from convcli.engine.convolution import Filters
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile
from convcli.errors import ConvError, MisfitError
from convcli.layers import sliding
from convcli.layers.conv import kernels_of
from convcli.layers.dtypes import FLOAT64, Types
from convcli.layers.kernels import named
from convcli.layers.layer import Layer, types_for_sums
from convcli.layers.records import ArrayInfo, Gradients, Parameters, Reduction, Terms
from convcli.layers.settings import Description, Family, settings_in
from convcli.layers.sliding import Sliding
from convcli.notation import counted


class Edges(Sliding):
    """It has two kernels: the one for x, then the one for y."""

    settings = frozenset(
        settings_in(Family.EDGES, Family.WINDOW, Family.ACTIVATION, Family.TYPES, Family.SOURCE, "algorithm")
    ) - {"size"}

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        if self.input.rank < 2:
            axes = counted(self.input.rank, "axis")
            raise MisfitError(f"edge strength needs rows and columns, but the window has {axes}")
        kernels = np.asarray(named(description.operator))[0]
        self.parameters = Parameters(kernels=kernels)
        depth = (1,) if self.input.rank == 3 else ()  # Like any 2-D kernel, it filters each slice on its own.
        self.geometry = sliding.place_windows(description, self.input, (*depth, *kernels.shape[1:]))
        self.reduction = Reduction("hypot", self.geometry.taps)
        types = types_for_sums(description, self.input.dtype, None)
        self._set_output((*self.input.shape[:2], *self.geometry.outputs), types)

    @property
    def costs(self) -> Costs:
        weights = kernels_of(self).size
        macs = prod(self.output.shape) * weights
        return Costs("edges", self.output.shape, self.geometry, parameters=weights, macs=macs)

    def describe(self) -> str:
        name = self.description.operator
        return ", ".join([f"hypot({name}-x, {name}-y)", sliding.describe_window(self), *self.epilogue.describe()])

    def _backend(self, xs: list[Readable], region: Tile) -> Backend:
        return without_overflow(
            lambda source: self._hypot_backend(source, region),
            sliding.padded(self, xs[0]),
            lambda tile: self._needs(tile)[0],
            lambda: 2 * edge_gain(self),
        )

    def _hypot_backend(self, source: PaddedInput, region: Tile) -> Backend:
        across, down = (
            backends.forward(source, self._filters(kernel, source.dtype), region) for kernel in kernels_of(self)
        )
        return backends.hypot(across, down, source)

    def _terms(self, xs: list[Readable], cell: Tile) -> Terms:
        cells = sliding.window_cells(self.geometry, cell)
        window = sliding.padded(self, xs[0]).read(Tile((*cell[:2], *cells)))[0].astype(FLOAT64)
        kernels = kernels_of(self).reshape(2, *self.geometry.size)
        return Terms(window.repeat(2, 0), ["x", "y"], kernels, cells, is_length=True)

    def _gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        raise ConvError(
            "edge strength has no backward pass", "Use a kernel for one direction, such as sobel-x or sobel-y."
        )

    def _filters(self, kernel: Array, dtype: np.dtype) -> Filters:
        channels = self.input.shape[1]
        weights = np.broadcast_to(kernel.astype(dtype), (channels, 1, *self.geometry.size))
        is_plain = self.description.algorithm == "im2col"
        return Filters(weights, channels, False, self.epilogue.activation.whole_channels, is_plain)


def edge_gain(layer: Layer) -> float:
    """No edge strength is more than this many times the range of the input."""
    return float(np.hypot(*kernels_of(layer).clip(0).sum((1, 2))))
