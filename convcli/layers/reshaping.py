"""Flattening each image into one row, in the order of the user's layout."""

from itertools import accumulate
from math import prod
from typing import Self

import numpy as np

from convcli.engine.arrays import Allocate, Array, Readable, memory_order
from convcli.engine.backend import Backend, elementwise_backend, stored
from convcli.engine.tiles import Tile, interleaved, planar, tile_shape
from convcli.errors import MisfitError
from convcli.geometry import Shape
from convcli.layers.activations import Function
from convcli.layers.description import Description
from convcli.layers.dtypes import Types
from convcli.layers.elementwise import common_type, require_alike
from convcli.layers.layer import Layer, limit_result
from convcli.layers.records import ArrayInfo, Gradients, Terms
from convcli.layout import Layout
from convcli.notation import commas, counted, times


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

    def backend(self, xs: list[Readable], region: Tile) -> Backend:
        step = prod(self.own_shape[2:])

        def rows(tile: Tile) -> Array:
            """Only the part of the slowest axis that the tile needs is read."""
            wanted, needed = tile.channels, list(self.needs(tile)[0])
            needed[self.order[1]] = slowest = range(wanted.start // step, -(-wanted.stop // step))
            flat = xs[0][Tile(needed).slices].transpose(self.order).reshape(len(tile.images), -1)
            return flat[:, wanted.start - slowest.start * step :][:, : len(wanted)]

        backend = elementwise_backend(rows, region.shape, self.types.work, planar(2))
        return backend._replace(max_tile=tile_shape(region.shape, max(2**18, step)))

    def terms(self, xs: list[Readable], cell: Tile) -> Terms:
        own = (cell.images[0], *map(int, np.unravel_index(cell.channels[0], self.own_shape[1:])))
        value = xs[0][Tile.at(tuple(own[axis] for axis in np.argsort(self.order))).slices]
        return Terms(value.ravel(), [f"input[{commas(own)}]"])

    def gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        return Gradients(
            [stored(dsums, allocate, types.result).reshape(self.own_shape).transpose(np.argsort(self.order).tolist())]
        )


# A model's layers that only move values: reshape, transpose, pad and upsample. They count axes as the model does.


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

    def backend(self, xs: list[Readable], region: Tile) -> Backend:
        order = (interleaved if self.input.channels_last else planar)(len(region))

        def moved(tile: Tile) -> Array:
            return self._moved(stored(xs[0]), self.fill)[tile.slices]

        return elementwise_backend(moved, region.shape, self.types.work, order)._replace(max_tile=region.shape)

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


# Joining inputs channel after channel.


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

    def backend(self, xs: list[Readable], region: Tile) -> Backend:
        def joined(tile: Tile) -> Array:
            parts = [x[needed.slices] for x, needed in zip(xs, self.needs(tile), strict=True)]
            return np.concatenate(parts, 1, dtype=self.types.work, casting="unsafe")[:, tile.slices[1]]

        return elementwise_backend(joined, region.shape, self.types.work, memory_order(xs[0]))

    def terms(self, xs: list[Readable], cell: Tile) -> Terms:
        index = max(index for index, start in enumerate(self.starts) if start <= cell.channels[0])
        channel = cell.channels[0] - self.starts[index]
        value = xs[index][cell.with_channels(range(channel, channel + 1)).slices]
        return Terms(value.ravel(), [f"input {index + 1}, channel {channel}"])

    def gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        whole = stored(dsums, allocate, types.result)
        return Gradients(np.split(whole, self.starts[1:-1], axis=1))
