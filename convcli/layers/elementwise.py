"""Layers that join their inputs cell by cell. A model's may broadcast, and may have a constant as one more operand."""

from functools import reduce
from math import prod
from typing import Self

import numpy as np

from convcli.engine.arrays import Allocate, Array, Readable, by_tile, memory_order
from convcli.engine.backend import Backend, elementwise_backend, stored
from convcli.engine.rounding import RULES, Factor, scaled
from convcli.engine.tiles import Tile
from convcli.errors import ConvError, MisfitError, setting
from convcli.geometry import Shape
from convcli.layers import quantizing
from convcli.layers.activations import Function
from convcli.layers.description import Description
from convcli.layers.dtypes import FLOAT64, Types, magnitude
from convcli.layers.layer import Layer
from convcli.layers.quantizing import WITHOUT_KERNEL
from convcli.layers.records import ArrayInfo, Gradients, Terms
from convcli.notation import counted, times

_SPARE_BITS, _SPARE_BITS_OF_INT16 = 20, 15
_BYTES = np.arange(256, dtype=np.uint8)


class Elementwise(Layer):
    settings = Layer.settings | WITHOUT_KERNEL | {"with_", "constant", "broadcasts"}

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        self.constant = None if description.constant is None else np.asarray(description.constant)
        own = (
            []
            if self.constant is None
            else [ArrayInfo(self.constant.shape, self.constant.dtype, magnitude(self.constant))]
        )
        self.operands = [*inputs, *own]
        super().__init__(description, self.operands)
        self.inputs = inputs
        self.shape = _broadcast([each.shape for each in self.operands]) if description.broadcasts else inputs[0].shape
        self.are_whole = all(each.dtype.kind != "f" for each in self.operands)
        self.scales = quantizing.input_scales(description, len(self.operands))

    def needs(self, region: Tile) -> list[Tile]:
        return [_under(region, each.shape).with_channels(range(each.shape[1])) for each in self.inputs]

    def cells(self, xs: list[Readable], tile: Tile) -> list[Array]:
        """Of each operand, in a form that broadcasts to the tile."""
        return [x[_under(tile, x.shape).slices] for x in [*xs, *([] if self.constant is None else [self.constant])]]

    def terms(self, xs: list[Readable], cell: Tile) -> Terms:
        stored = [each.item() for each in self.cells(xs, cell)]
        names = [f"input {number}" for number in range(1, len(xs) + 1)] if len(stored) > 1 else ["input"]
        names += ["constant"] * (self.constant is not None)
        if self.is_quantized:
            names = [f"{name} ({value}), {self._term_words}" for name, value in zip(names, stored, strict=True)]
        return Terms(np.array([each.item() for each in self._terms(xs, cell)]), names)

    def _terms(self, xs: list[Readable], tile: Tile) -> list[Array]:
        cells = self.cells(xs, tile)
        return [self._looked_up(number, each) for number, each in enumerate(cells)] if self.is_quantized else cells

    def _looked_up(self, number: int, values: Array) -> Array:
        """A byte has only 256 values, so its terms come from a table."""
        if values.itemsize > 1:
            return self._term(number, values)
        table = self.once((number, values.dtype), lambda: self._term(number, _BYTES.view(values.dtype)))
        return table[values.view(np.uint8)]

    def _term(self, number: int, values: Array) -> Array:
        return np.subtract(values, self.input_zeros[number], dtype=np.int64, casting="unsafe")

    _term_words = "less its zero point"

    def _joined(self, join: np.ufunc, xs: list[Readable], region: Tile) -> Backend:
        def values(tile: Tile) -> Array:
            terms = (term.astype(self.types.work, copy=False) for term in self._terms(xs, tile))
            return np.broadcast_to(reduce(join, terms), tile.shape)

        return elementwise_backend(values, region.shape, self.types.work, memory_order(xs[0]))

    def _reaches(self) -> list[int]:
        return [each.magnitude + abs(zero) for each, zero in zip(self.operands, self.input_zeros, strict=True)]

    def _gradient_growth(self, dout: Readable) -> int:
        return prod(dout.shape) if self.description.broadcasts else 1


class Add(Elementwise):
    """The sum of its operands. With just one, this is the `activation` layer.

    Integers of different scales are first brought to a common one: with spare bits, as TFLite does it, or by `gains`.
    """

    settings = Elementwise.settings | {"gains"}

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        if description.kind == "add" and not description.broadcasts:
            require_alike(self, [each.shape for each in inputs], "the same shape")
        self.sum_length = len(self.operands) if len(self.operands) > 1 else 0
        self.spare_bits = _SPARE_BITS_OF_INT16 if self.input.dtype.itemsize == 2 else _SPARE_BITS
        self.input_factor = None
        if self.scales is not None and self.sum_length:
            self.input_factor = quantizing.of_scales(self.scales, 0.5, self.scales.max())
        if self.input_factor or description.gains:
            self._term_words = "rescaled"
        growth = 2**self.spare_bits if self.input_factor else max(description.gains, default=1)
        self._choose_types(common_type(self.operands), sum(self._reaches()) * growth if self.are_whole else None)
        self._set_output(self.shape)

    def describe(self) -> str:
        steps = [f"the sum of {counted(len(self.inputs), 'input')}"] if self.sum_length else []
        steps += ["plus a constant"] * (self.constant is not None)
        if self.input_factor:
            steps.append(f"each rescaled by 2^{self.spare_bits} * its scale / (2 * the largest scale)")
        elif self.description.gains:
            steps.append(f"times {' and '.join(map(str, self.description.gains))}")
        return ", ".join([*steps, *self.after_sums()]) or "no change"

    def backend(self, xs: list[Readable], region: Tile) -> Backend:
        return self._joined(np.add, xs, region)

    @property
    def accumulator_extent(self) -> tuple[int, int]:
        ends = [self._term(number, np.array(each.extent)).tolist() for number, each in enumerate(self.operands)]
        return sum(low for low, _ in ends), sum(high for _, high in ends)

    def in_float64(self, weights: Function, constants: Function) -> Self:
        twin = super().in_float64(weights, constants)
        twin.constant = None if self.constant is None else constants(self.constant.astype(FLOAT64))
        return twin

    def gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        whole = stored(dsums, allocate, types.result)
        return Gradients([_summed_to(whole, x.shape) for x in xs])

    def _term(self, number: int, values: Array) -> Array:
        centred = super()._term(number, values)
        if self.input_factor is None:
            return centred * self.description.gains[number] if self.description.gains else centred
        rule = RULES[self.types.rounding]
        operands = self.input_factor.of_channels(slice(number, number + 1)).operands(rule)
        return scaled(centred << self.spare_bits, *operands, rule).astype(np.int64, copy=False)

    def _factor(self, channels: int) -> Factor:
        if self.scales is None or self.input_factor is None:
            return quantizing.factor_of(self.description, channels, None if self.scales is None else self.scales[0])
        return quantizing.factor_of(self.description, channels, self.scales.max() * 2.0 ** (1 - self.spare_bits))


class Multiply(Elementwise):
    """The product of two operands."""

    sum_length = 1

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        self._choose_types(common_type(self.operands), prod(self._reaches()) if self.are_whole else None)
        self._set_output(self.shape)

    def describe(self) -> str:
        what = "the product of 2 inputs" if self.constant is None else "times a constant"
        return ", ".join([what, *self.after_sums()])

    def backend(self, xs: list[Readable], region: Tile) -> Backend:
        return self._joined(np.multiply, xs, region)

    def terms(self, xs: list[Readable], cell: Tile) -> Terms:
        both = super().terms(xs, cell)
        return Terms(both.values[:1], [" times ".join(both.labels)], both.values[1:])

    def in_float64(self, weights: Function, constants: Function) -> Self:
        twin = super().in_float64(weights, constants)
        twin.constant = None if self.constant is None else weights(self.constant.astype(FLOAT64))
        return twin

    def slopes(self, xs: list[Readable], tile: Tile) -> list[Array]:
        """Against each input: the other operand."""
        return self.cells(xs, tile)[::-1][: len(xs)]

    def gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        def of_input(number: int) -> Array:
            def cells(tile: Tile) -> Array:
                return np.multiply(
                    dsums[tile.slices], self.slopes(xs, tile)[number], dtype=types.work, casting="unsafe"
                )

            products = by_tile(self.shape, types.work, memory_order(dsums), cells)
            return _summed_to(stored(products, allocate, types.result), xs[number].shape)

        return Gradients([of_input(number) for number in range(len(xs))])

    def _gradient_growth(self, dout: Readable) -> int:
        return super()._gradient_growth(dout) * max(self._reaches())

    def _factor(self, channels: int) -> Factor:
        assert self.scales is not None
        first, second = np.broadcast_to(self.scales[:, None], (2, channels))
        return quantizing.of_scales(first, second, self.description.parsed("output_scale")[0])


def _broadcast(shapes: list[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise MisfitError(f"its operands differ in shape: {' and '.join(map(times, shapes))}") from None


def _under(tile: Tile, shape: Shape) -> Tile:
    return Tile(side if size > 1 else range(1) for side, size in zip(tile, shape, strict=True))


def _summed_to(values: Array, shape: Shape) -> Array:
    spread = tuple(axis for axis, size in enumerate(shape) if size < values.shape[axis])
    return values.sum(spread, values.dtype, keepdims=True) if spread else values


def common_type(inputs: list[ArrayInfo]) -> np.dtype:
    return np.result_type(*(each.dtype for each in inputs))


def require_alike(layer: Layer, shapes: list[Shape], rule: str) -> None:
    kind = layer.description.kind
    if len(shapes) < 2:
        raise ConvError(f"{kind} needs a second input", f"Add {setting('with_', 0)}, or another layer's number.")
    if len(set(shapes)) > 1:
        described = " and ".join(_described(each.shape) for each in layer.inputs)
        raise MisfitError(f"{kind} needs inputs of {rule}, and they are {described}", "Check the padding and strides.")


def _described(shape: Shape) -> str:
    return f"{counted(shape[1], 'channel')} of {times(shape[2:])}" if shape[2:] else counted(shape[1], "value")
