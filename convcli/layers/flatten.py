"""Flattening each image into one row, in the order of the user's layout."""

from math import prod

import numpy as np

from convcli.engine.arrays import Allocate, Array, Readable
from convcli.engine.path import Path, cell_by_cell, stored
from convcli.engine.tiles import Tile, block, interleaved, planar
from convcli.layers.description import Description
from convcli.layers.layer import Layer
from convcli.layers.numbers import Types
from convcli.layers.records import ArrayInfo, Gradients, Terms
from convcli.notation import commas, counted


class Flatten(Layer):
    settings = Layer.settings - {"activation"}

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        shape = self.input.shape
        self.order = (interleaved if self.input.channels_last else planar)(len(shape))
        self.own_shape = tuple(shape[axis] for axis in self.order)
        self._choose_types_for_moving(self.input.dtype, self.input.magnitude)
        self._set_output((shape[0], prod(shape[1:])))
        if not self.input.has_layout and min(shape[1], prod(shape[2:])) > 1:
            self.output = self.output._replace(has_assumed_order=True)

    def describe(self) -> str:
        place = "last" if self.input.channels_last else "first"
        return f"into {counted(self.output.shape[1], 'value')}, channels {place}"

    def needs(self, region: Tile) -> list[Tile]:
        return [Tile((region.images, *Tile.whole(self.input.shape)[1:]))]

    def path(self, xs: list[Readable], region: Tile) -> Path:
        step = prod(self.own_shape[2:])

        def rows(tile: Tile) -> Array:
            """Only the part of the slowest axis that the tile needs is read."""
            wanted, needed = tile.channels, list(self.needs(tile)[0])
            needed[self.order[1]] = slowest = range(wanted.start // step, -(-wanted.stop // step))
            flat = xs[0][Tile(needed).slices].transpose(self.order).reshape(len(tile.images), -1)
            return flat[:, wanted.start - slowest.start * step :][:, : len(wanted)]

        path = cell_by_cell(rows, region.shape, self.types.work, planar(2))
        return path._replace(most=block(region.shape, max(2**18, step)))

    def terms(self, xs: list[Readable], cell: Tile) -> Terms:
        own = (cell.images[0], *map(int, np.unravel_index(cell.channels[0], self.own_shape[1:])))
        value = xs[0][Tile.at(tuple(own[axis] for axis in np.argsort(self.order))).slices]
        return Terms(value.ravel(), [f"input[{commas(own)}]"])

    def gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        return Gradients(
            [stored(dsums, allocate, types.result).reshape(self.own_shape).transpose(np.argsort(self.order).tolist())]
        )
