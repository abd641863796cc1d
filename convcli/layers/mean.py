"""A model's mean of each whole map. Unlike global pooling, it may drop the maps' axes."""

from math import prod

import numpy as np

from convcli.engine.arrays import Allocate, Array, Readable
from convcli.engine.backend import Backend, elementwise_backend, stored
from convcli.engine.tiles import Tile, planar, tile_shape
from convcli.layers.description import Description
from convcli.layers.dtypes import FLOAT64, Types
from convcli.layers.layer import Layer
from convcli.layers.quantizing import WITHOUT_KERNEL
from convcli.layers.records import ArrayInfo, Gradients, Terms
from convcli.notation import times


class Mean(Layer):
    """With integers it only sums: runtimes fold the division into the factor, each in its own way."""

    settings = Layer.settings - {"activation"} | WITHOUT_KERNEL | {"flattens"}

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        images, channels, *sides = self.input.shape
        self.sum_length = prod(sides)
        bound = (self.input.magnitude + abs(self.input_zeros[0])) * self.sum_length
        self._choose_types(self.input.dtype, bound if self.is_quantized else None)
        self._set_output((images, channels, *[1] * (0 if description.flattens else len(sides))))

    def describe(self) -> str:
        return f"the mean of each whole {times(self.input.shape[2:])} map"

    def needs(self, region: Tile) -> list[Tile]:
        return [Tile((region.images, *Tile.whole(self.input.shape)[1:]))]

    def backend(self, xs: list[Readable], region: Tile) -> Backend:
        def values(tile: Tile) -> Array:
            maps = self._maps(xs[0], tile)
            totals = maps.sum(tuple(range(2, maps.ndim)), FLOAT64).reshape(tile.shape)
            return totals - self.input_zeros[0] * self.sum_length if self.is_quantized else totals / self.sum_length

        backend = elementwise_backend(values, region.shape, self.types.work, planar(len(region)))
        return backend._replace(max_tile=tile_shape(region.shape, 2**20 // self.sum_length, least=(1, region.shape[1])))

    def terms(self, xs: list[Readable], cell: Tile) -> Terms:
        values = self._maps(xs[0], cell)[0].astype(np.int64 if self.is_quantized else FLOAT64) - self.input_zeros[0]
        weights = None if self.is_quantized else np.full(values.shape, 1 / self.sum_length)
        return Terms(values, [f"channel {cell.channels[0]}"], weights, Tile.whole(self.input.shape).sides)

    def gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        shares = stored(dsums, dtype=types.result).reshape(*self.input.shape[:2], *[1] * self.input.rank)
        return Gradients([np.broadcast_to(shares / self.sum_length, self.input.shape).copy()])

    def _maps(self, x: Readable, tile: Tile) -> Array:
        return x[Tile((*tile[:2], *Tile.whole(self.input.shape).sides)).slices]
