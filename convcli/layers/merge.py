"""Layers that join their inputs cell by cell, or channel after channel."""

from functools import reduce
from itertools import accumulate

import numpy as np

from convcli.engine.arrays import Allocate, Array, Readable, memory_order
from convcli.engine.path import Path, cell_by_cell, stored
from convcli.engine.tiles import Tile
from convcli.errors import ConvError, MisfitError, setting
from convcli.geometry import Shape
from convcli.layers.description import Description
from convcli.layers.layer import ArrayInfo, Gradients, Layer, Terms
from convcli.layers.numbers import Types
from convcli.notation import counted, times


class Add(Layer):
    """The sum of its inputs. With just one, this is the `activation` layer."""

    settings = Layer.settings | {"with_"}

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        if description.kind == "add":
            _require_alike(self, [each.shape for each in inputs], "the same shape")
        self.sum_length = len(inputs) if len(inputs) > 1 else 0
        are_whole = all(each.dtype.kind != "f" for each in inputs)
        self._choose_types(_common_type(inputs), sum(each.magnitude for each in inputs) if are_whole else None)
        self._set_output(self.input.shape)

    def describe(self) -> str:
        return ", ".join(
            [f"the sum of {len(self.inputs)} inputs", *self.after_sums()] if self.sum_length else self.after_sums()
        )

    def path(self, xs: list[Readable], region: Tile) -> Path:
        def total(tile: Tile) -> Array:
            return reduce(np.add, (x[tile.slices].astype(self.types.work, copy=False) for x in xs))

        return cell_by_cell(total, region.shape, self.types.work, memory_order(xs[0]))

    def terms(self, xs: list[Readable], cell: Tile) -> Terms:
        names = [f"input {number}" for number in range(1, len(xs) + 1)] if self.sum_length else ["input"]
        return Terms(np.array([x[cell.slices].item() for x in xs]), names)

    def _gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        return Gradients([stored(dsums, allocate, types.result)] * len(xs))


class Concat(Layer):
    settings = Layer.settings | {"with_"}

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        _require_alike(self, [(each.shape[0], *each.shape[2:]) for each in inputs], "the same shape but for channels")
        self.starts = [0, *accumulate(each.shape[1] for each in inputs)]
        self._choose_types_for_moving(_common_type(inputs), max(each.magnitude for each in inputs))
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

    def _gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        whole = stored(dsums, allocate, types.result)
        return Gradients(np.split(whole, self.starts[1:-1], axis=1))


def _common_type(inputs: list[ArrayInfo]) -> np.dtype:
    return np.result_type(*(each.dtype for each in inputs))


def _require_alike(layer: Layer, shapes: list[Shape], rule: str) -> None:
    kind = layer.description.kind
    if len(shapes) < 2:
        raise ConvError(f"{kind} needs a second input", f"Add {setting('with_', 0)}, or another layer's number.")
    if len(set(shapes)) > 1:
        described = " and ".join(_described(each.shape) for each in layer.inputs)
        raise MisfitError(f"{kind} needs inputs of {rule}, and they are {described}", "Check the padding and strides.")


def _described(shape: Shape) -> str:
    return f"{counted(shape[1], 'channel')} of {times(shape[2:])}" if shape[2:] else counted(shape[1], "value")
