"""Joining inputs channel after channel."""

from itertools import accumulate

import numpy as np

from convcli.engine.arrays import Allocate, Array, Readable, memory_order
from convcli.engine.path import Path, cell_by_cell, stored
from convcli.engine.tiles import Tile
from convcli.layers.cell_wise import common_type, require_alike
from convcli.layers.description import Description
from convcli.layers.layer import Layer
from convcli.layers.numbers import Types
from convcli.layers.records import ArrayInfo, Gradients, Terms
from convcli.notation import counted


class Concat(Layer):
    settings = Layer.settings | {"with_"}

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        require_alike(self, [(each.shape[0], *each.shape[2:]) for each in inputs], "the same shape but for channels")
        self.starts = [0, *accumulate(each.shape[1] for each in inputs)]
        self._choose_types_for_moving(common_type(inputs), max(each.magnitude for each in inputs))
        self._set_output((self.input.shape[0], self.starts[-1], *self.input.shape[2:]))

    def describe(self) -> str:
        counts = " + ".join(str(each.shape[1]) for each in self.inputs)
        return ", ".join([f"{counts} = {counted(self.starts[-1], 'channel')}", *self.after_sums()])

    def path(self, xs: list[Readable], region: Tile) -> Path:
        def joined(tile: Tile) -> Array:
            parts = [x[needed.slices] for x, needed in zip(xs, self.needs(tile), strict=True)]
            return np.concatenate(parts, 1, dtype=self.types.work, casting="unsafe")[:, tile.slices[1]]

        return cell_by_cell(joined, region.shape, self.types.work, memory_order(xs[0]))

    def terms(self, xs: list[Readable], cell: Tile) -> Terms:
        index = max(index for index, start in enumerate(self.starts) if start <= cell.channels[0])
        channel = cell.channels[0] - self.starts[index]
        value = xs[index][cell.with_channels(range(channel, channel + 1)).slices]
        return Terms(value.ravel(), [f"input {index + 1}, channel {channel}"])

    def gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        whole = stored(dsums, allocate, types.result)
        return Gradients(np.split(whole, self.starts[1:-1], axis=1))
