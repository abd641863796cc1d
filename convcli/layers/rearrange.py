"""A model's layers that only move values: reshape, transpose, pad and upsample. They count axes as the model does."""

from math import prod
from typing import Self

import numpy as np

from convcli.engine.arrays import Allocate, Array, Readable
from convcli.engine.path import Path, cell_by_cell, stored
from convcli.engine.tiles import Tile, interleaved, planar
from convcli.errors import MisfitError
from convcli.geometry import Shape
from convcli.layers.activations import Function
from convcli.layers.description import Description
from convcli.layers.layer import Layer, limit_result
from convcli.layers.numbers import Types
from convcli.layers.records import ArrayInfo, Gradients, Terms
from convcli.layout import Layout
from convcli.notation import commas, times


class Rearrange(Layer):
    """Its `arrangement` is a shape, an order of axes, the cells before and after each axis, or a factor for each."""

    settings = Layer.settings - {"activation"} | {"arrangement", "pad_value"}

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        self.numbers, self.fill = description.arrangement, description.pad_value or 0
        own = self._own_shape(self._layout(self.input.shape).own(self.input.shape))
        if not 2 <= len(own) <= 5 or min(own) < 1:
            raise MisfitError(f"it gives the shape {own}, and a tensor has 2 to 5 axes")
        limit_result(own, self.input.dtype)
        self._choose_types_for_moving(
            self.input.dtype, max(self.input.magnitude, abs(int(self.fill))) if self.input.magnitude else 0
        )
        self._set_output(self._layout(own).engine(own))

    def describe(self) -> str:
        return {
            "reshape": f"to {times(self.numbers)}",
            "transpose": f"axes in the order {commas(self.numbers)}",
            "pad": f"{commas(self.numbers)} cells of {self.fill:g}, before and after each axis",
            "upsample": f"each cell repeated {times(self.numbers)} times",
        }[self.description.kind]

    def needs(self, region: Tile) -> list[Tile]:
        return [Tile.whole(self.input.shape)]

    def path(self, xs: list[Readable], region: Tile) -> Path:
        order = (interleaved if self.input.channels_last else planar)(len(region))

        def moved(tile: Tile) -> Array:
            return self._moved(stored(xs[0]), self.fill)[tile.slices]

        return cell_by_cell(moved, region.shape, self.types.work, order)._replace(most=region.shape)

    def terms(self, xs: list[Readable], cell: Tile) -> Terms:
        if (source := self._sources()[cell.slices].item()) < 0:
            return Terms(np.array([self.fill]), ["padding"])
        place = tuple(map(int, np.unravel_index(source, self.input.shape)))
        return Terms(xs[0][Tile.at(place).slices].ravel(), [f"input[{commas(self._layout(place).own(place))}]"])

    def in_float64(self, weights: Function, constants: Function) -> Self:
        twin = super().in_float64(weights, constants)
        twin.fill = constants(np.array(self.fill, float)).item()
        return twin

    def gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        totals = np.zeros(prod(self.input.shape) + 1, types.result)  # The last one takes the padding's.
        np.add.at(totals, self._sources().ravel(), stored(dsums, dtype=types.result).ravel())
        return Gradients([totals[:-1].reshape(self.input.shape)])

    def _gradient_growth(self, dout: Readable) -> int:
        return prod(dout.shape)

    def _layout(self, shape: Shape) -> Layout:
        return Layout(len(shape) - 2, self.input.channels_last, len(shape))

    def _own_shape(self, own: Shape) -> Shape:
        kind, numbers = self.description.kind, self.numbers
        fits = {
            "reshape": prod(numbers) == prod(own),
            "transpose": sorted(numbers) == list(range(len(own))),
            "pad": len(numbers) == 2 * len(own) and min(numbers, default=0) >= 0,
            "upsample": len(numbers) == len(own),
        }
        if not fits[kind]:
            raise MisfitError(f"a {kind} by {commas(numbers)} does not suit an input of shape {own}")
        if kind == "pad":
            return tuple(size + numbers[2 * axis] + numbers[2 * axis + 1] for axis, size in enumerate(own))
        if kind == "upsample":
            return tuple(size * factor for size, factor in zip(own, numbers, strict=True))
        return numbers if kind == "reshape" else tuple(own[axis] for axis in numbers)

    def _moved(self, x: Array, fill: float) -> Array:
        own, kind = self._layout(x.shape).from_engine(x), self.description.kind
        if kind == "pad":
            own = np.pad(own, np.reshape(self.numbers, (-1, 2)), constant_values=fill)
        elif kind == "upsample":
            for axis, factor in enumerate(self.numbers):
                own = own.repeat(factor, axis) if factor > 1 else own
        else:
            own = own.reshape(self.numbers) if kind == "reshape" else own.transpose(self.numbers)
        return self._layout(own.shape).to_engine(own)

    def _sources(self) -> Array:
        """The flat index of the input cell that each output shows, or -1."""
        return self._moved(np.arange(prod(self.input.shape)).reshape(self.input.shape), -1)
