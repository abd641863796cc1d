"""Layers that join their inputs cell by cell, or channel after channel."""

from functools import reduce
from itertools import accumulate

import numpy as np

from convcli.engine.arrays import Allocate, Array, Readable, memory_order
from convcli.engine.path import Path, cell_by_cell, stored
from convcli.engine.rounding import RULES, Factor, scaled
from convcli.engine.tiles import Tile
from convcli.errors import ConvError, MisfitError, setting
from convcli.geometry import Shape
from convcli.layers import quantizing
from convcli.layers.description import Description
from convcli.layers.layer import ArrayInfo, Gradients, Layer, Terms
from convcli.layers.numbers import Types
from convcli.layers.quantizing import WITHOUT_KERNEL
from convcli.notation import counted, times

_SPARE_BITS, _SPARE_BITS_OF_INT16 = 20, 15


class Add(Layer):
    """The sum of its inputs. With just one, this is the `activation` layer.

    Integers of different scales are first brought to a common one, with spare bits, as TFLite does it.
    """

    settings = Layer.settings | WITHOUT_KERNEL | {"with_"}

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        if description.kind == "add":
            _require_alike(self, [each.shape for each in inputs], "the same shape")
        self.sum_length = len(inputs) if len(inputs) > 1 else 0
        are_whole = all(each.dtype.kind != "f" for each in inputs)
        self.scales = quantizing.input_scales(description, len(inputs))
        self.spare_bits = _SPARE_BITS_OF_INT16 if self.input.dtype.itemsize == 2 else _SPARE_BITS
        self.input_factor = None
        if self.scales is not None and self.sum_length:
            self.input_factor = quantizing.of_scales(self.scales, 0.5, self.scales.max())
        self._choose_types(_common_type(inputs), self._bound() if are_whole else None)
        self._set_output(self.input.shape)

    def describe(self) -> str:
        steps = [f"the sum of {len(self.inputs)} inputs"] if self.sum_length else []
        if self.input_factor:
            steps.append(f"each rescaled by 2^{self.spare_bits} * its scale / (2 * the largest scale)")
        return ", ".join([*steps, *self.after_sums()]) or "no change"

    def path(self, xs: list[Readable], region: Tile) -> Path:
        def total(tile: Tile) -> Array:
            terms = (self._term(number, x[tile.slices]) for number, x in enumerate(xs))
            return reduce(np.add, (term.astype(self.types.work, copy=False) for term in terms))

        return cell_by_cell(total, region.shape, self.types.work, memory_order(xs[0]))

    def terms(self, xs: list[Readable], cell: Tile) -> Terms:
        names = [f"input {number}" for number in range(1, len(xs) + 1)] if self.sum_length else ["input"]
        if self.is_quantized:
            change = "rescaled" if self.input_factor else "less its zero point"
            names = [f"{name} ({x[cell.slices].item()}), {change}" for name, x in zip(names, xs, strict=True)]
        return Terms(np.array([self._term(number, x[cell.slices]).item() for number, x in enumerate(xs)]), names)

    @property
    def accumulator_extent(self) -> tuple[int, int]:
        ends = [self._term(number, np.array(each.extent)).tolist() for number, each in enumerate(self.inputs)]
        return sum(low for low, _ in ends), sum(high for _, high in ends)

    def _term(self, number: int, values: Array) -> Array:
        if not self.is_quantized:
            return values
        centred = np.subtract(values, self.input_zeros[number], dtype=np.int64, casting="unsafe")
        if self.input_factor is None:
            return centred
        rule = RULES[self.types.rounding]
        operands = self.input_factor.of_channels(slice(number, number + 1)).operands(rule)
        return scaled(centred << self.spare_bits, *operands, rule).astype(np.int64, copy=False)

    def _bound(self) -> int:
        total = sum(each.magnitude + abs(zero) for each, zero in zip(self.inputs, self.input_zeros, strict=True))
        return total if self.input_factor is None else total << self.spare_bits

    def _factor(self, channels: int) -> Factor:
        if self.scales is None or self.input_factor is None:
            return quantizing.factor_of(self.description, channels, None if self.scales is None else self.scales[0])
        return quantizing.factor_of(self.description, channels, self.scales.max() * 2.0 ** (1 - self.spare_bits))

    def gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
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

    def gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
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
