"""A layer that computes nothing. It stands for a tensor that is read from a file when a folder is checked."""

import numpy as np

from convcli.engine.arrays import Allocate, Readable, memory_order
from convcli.engine.backend import Backend, elementwise_backend
from convcli.engine.tiles import Tile
from convcli.layers.description import Description
from convcli.layers.dtypes import Types, magnitude
from convcli.layers.layer import Layer
from convcli.layers.records import ArrayInfo, Gradients, Terms


class Given(Layer):
    """Its result is its `constant`."""

    settings = frozenset({"from_", "constant", "dtype", "name"})
    is_definite = True

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        self.values = np.asarray(description.constant)
        dtype = self.values.dtype
        self.types = Types(dtype, dtype, None if dtype.kind == "f" else magnitude(self.values))
        self._set_output(self.values.shape)

    def describe(self) -> str:
        return "given values"

    def needs(self, region: Tile) -> list[Tile]:
        return [Tile.at((0,) * len(self.input.shape)).with_channels(range(self.input.shape[1]))]

    def backend(self, xs: list[Readable], region: Tile) -> Backend:
        return elementwise_backend(
            lambda tile: self.values[tile.slices], region.shape, self.types.work, memory_order(self.values)
        )

    def terms(self, xs: list[Readable], cell: Tile) -> Terms:
        return Terms(self.values[cell.slices].ravel(), ["value"])

    def gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        return Gradients([np.zeros(self.input.shape, types.result)])
