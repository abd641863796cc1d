"""Layers that join their inputs cell by cell: add, multiply and the lone activation, in floats or in integers.

A model's layers may broadcast, and may have a constant as one more operand.
"""

from functools import reduce
from math import prod

import numpy as np

from convcli.engine.arrays import Allocate, Array, Readable, by_tile, memory_order
from convcli.engine.backend import Backend, elementwise_backend, stored
from convcli.engine.rounding import RULES, ScaleFactor, scaled
from convcli.engine.tiles import Tile
from convcli.errors import ConvError, MisfitError, setting
from convcli.geometry import Shape
from convcli.layers import quantizing
from convcli.layers.activations import LINEAR
from convcli.layers.dtypes import FLOAT32, FLOAT64, Types, magnitude
from convcli.layers.layer import Layer, types_for_sums
from convcli.layers.quantizing import FloatForm
from convcli.layers.records import ArrayInfo, Gradients, Parameters, Reduction, Terms
from convcli.layers.settings import QUANTIZING, Description, settings_of
from convcli.notation import counted, times

_SPARE_BITS = 20
_SPARE_BITS_OF_INT16 = 15
_BYTES = np.arange(256, dtype=np.uint8)


class Elementwise(Layer):
    settings = settings_of("add") | {"constant", "broadcasts"}

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        self._operands = list(inputs)
        constant = description.constant
        if constant is not None:
            self._operands.append(ArrayInfo(constant.shape, constant.dtype, magnitude(constant)))
        super().__init__(description, self._operands)
        self.inputs = inputs
        self.parameters = (
            Parameters(kernels=constant) if description.kind == "multiply" else Parameters(offsets=constant)
        )
        self._shape = _broadcast([info.shape for info in self._operands]) if description.broadcasts else inputs[0].shape
        self._are_integers = all(info.dtype.kind != "f" for info in self._operands)
        self._scales = quantizing.input_scales(description, len(self._operands))

    def _needs(self, region: Tile) -> list[Tile]:
        return [_under(region, info.shape).with_channels(range(info.shape[1])) for info in self.inputs]

    def _terms(self, xs: list[Readable], cell: Tile) -> Terms:
        values = [operand.item() for operand in operands(self, xs, cell)]
        labels = [f"input {number}" for number in range(1, len(xs) + 1)] if len(values) > 1 else ["input"]
        if len(values) > len(xs):
            labels.append("constant")
        if self.description.is_quantized:
            is_rescaled = self.description.gains or input_factor(self)
            change = "rescaled" if is_rescaled else "minus its zero point"
            labels = [f"{label} ({value}), {change}" for label, value in zip(labels, values, strict=True)]
        return Terms(np.array([term.item() for term in self._converted_operands(xs, cell)]), labels)

    def _gradient_growth(self, dout: Readable) -> int:
        return prod(dout.shape) if self.description.broadcasts else 1

    def _joining_backend(self, join: np.ufunc, xs: list[Readable], region: Tile) -> Backend:
        def joined(tile: Tile) -> Array:
            terms = (term.astype(self.types.work, copy=False) for term in self._converted_operands(xs, tile))
            return np.broadcast_to(reduce(join, terms), tile.shape)

        return elementwise_backend(joined, region.shape, self.types.work, memory_order(xs[0]))

    def _converted_operands(self, xs: list[Readable], tile: Tile) -> list[Array]:
        values = operands(self, xs, tile)
        if not self.description.is_quantized:
            return values
        return [self._convert_by_table(index, operand) for index, operand in enumerate(values)]

    def _convert_by_table(self, index: int, values: Array) -> Array:
        """A byte has only 256 values, so it is converted by looking it up."""
        if values.itemsize > 1:
            return self._convert(index, values)
        table = self._convert(index, _BYTES.view(values.dtype))
        return table[values.view(np.uint8)]

    def _convert(self, index: int, values: Array) -> Array:
        """Turn the stored integers of one operand into the terms that are joined."""
        return np.subtract(values, self.input_zeros[index], dtype=np.int64, casting="unsafe")

    def _largest_operands(self) -> list[int]:
        """For integers, a bound on each operand minus its zero point."""
        return [info.magnitude + abs(zero) for info, zero in zip(self._operands, self.input_zeros, strict=True)]


class Add(Elementwise):
    """The sum of its operands. With just one, this is the `activation` layer.

    Integers of different scales are first brought to a common one: with spare bits, as TFLite does it, or by `gains`.
    """

    settings = Elementwise.settings | {"gains"}

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        if description.kind == "add" and not description.broadcasts:
            require_alike(self, [info.shape for info in inputs], "the same shape")
        if len(self._operands) > 1:
            self.reduction = Reduction("sum", len(self._operands))
        self._spare_bits = _SPARE_BITS_OF_INT16 if self.input.dtype.itemsize == 2 else _SPARE_BITS
        self._input_factor = input_factor(self)
        growth = 2**self._spare_bits if self._input_factor else max(description.gains, default=1)
        bound = sum(self._largest_operands()) * growth if self._are_integers else None
        self._set_output(self._shape, types_for_sums(description, common_type(self._operands), bound))

    def describe(self) -> str:
        words = [f"the sum of {counted(len(self.inputs), 'input')}"] if self.reduction.length else []
        if self.description.constant is not None:
            words.append("plus a constant")
        if self._input_factor:
            words.append(f"each rescaled by 2^{self._spare_bits} * its scale / (2 * the largest scale)")
        elif self.description.gains:
            words.append(f"times {' and '.join(map(str, self.description.gains))}")
        return ", ".join([*words, *self.epilogue.describe()]) or "no change"

    def accumulator_range(self) -> tuple[int, int]:
        ranges = [self._convert(index, np.array(info.extent)).tolist() for index, info in enumerate(self._operands)]
        return sum(low for low, _ in ranges), sum(high for _, high in ranges)

    def _backend(self, xs: list[Readable], region: Tile) -> Backend:
        return self._joining_backend(np.add, xs, region)

    def _gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        gradient = stored(dsums, allocate, types.result)
        return Gradients([_summed_to(gradient, x.shape) for x in xs])

    def _convert(self, index: int, values: Array) -> Array:
        centred = super()._convert(index, values)
        if self._input_factor is None:
            return centred * self.description.gains[index] if self.description.gains else centred
        rule = RULES[self.types.rounding]
        multiplier, bits = self._input_factor.of_channels(slice(index, index + 1)).operands(rule)
        return scaled(centred << self._spare_bits, multiplier, bits, rule).astype(np.int64, copy=False)

    def _factor(self, channels: int) -> ScaleFactor:
        if self._scales is None:
            scale = None
        elif self._input_factor is None:
            scale = self._scales[0]
        else:
            scale = self._scales.max() * 2.0 ** (1 - self._spare_bits)
        return quantizing.factor_of(self.description, channels, scale)


class Multiply(Elementwise):
    """The product of two operands."""

    reduction = Reduction("product", 1)

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        bound = prod(self._largest_operands()) if self._are_integers else None
        self._set_output(self._shape, types_for_sums(description, common_type(self._operands), bound))

    def describe(self) -> str:
        words = "the product of 2 inputs" if self.description.constant is None else "times a constant"
        return ", ".join([words, *self.epilogue.describe()])

    def _backend(self, xs: list[Readable], region: Tile) -> Backend:
        return self._joining_backend(np.multiply, xs, region)

    def _terms(self, xs: list[Readable], cell: Tile) -> Terms:
        both = super()._terms(xs, cell)
        return Terms(both.values[:1], [" times ".join(both.labels)], both.values[1:])

    def _gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        def gradient_of(index: int) -> Array:
            def products(tile: Tile) -> Array:
                slope = product_slopes(self, xs, tile)[index]
                return np.multiply(dsums[tile.slices], slope, dtype=types.work, casting="unsafe")

            gradient = by_tile(self._shape, types.work, memory_order(dsums), products)
            return _summed_to(stored(gradient, allocate, types.result), xs[index].shape)

        return Gradients([gradient_of(index) for index in range(len(xs))])

    def _gradient_growth(self, dout: Readable) -> int:
        return super()._gradient_growth(dout) * max(self._largest_operands())

    def _factor(self, channels: int) -> ScaleFactor:
        assert self._scales is not None and self.description.output_scale is not None
        first, second = np.broadcast_to(self._scales[:, None], (2, channels))
        return quantizing.factor_of_scales(first, second, self.description.output_scale[0])


class ThroughFloats(Elementwise):
    """A model's quantise and dequantise, and the operators that runtimes compute on integers by way of float32.

    An input with a scale is dequantised, and an output with one is quantised. `in_floats` names the order of the
    operations, which decides ties: `divide` by the output's scale, multiply by its `inverse`, or `fuse` the scales and
    zero points of a sum or product of two, as ONNX Runtime does.
    """

    settings = Elementwise.settings | {"in_floats"}

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        # All of the work is done in place of the sums, so the epilogue only has to store the result.
        super().__init__(description.replace(activation=None, **dict.fromkeys(QUANTIZING)), inputs)
        form = self._form = FloatForm.of(description, len(self._operands))
        result = FLOAT32 if description.dtype is None else description.dtype.dtype
        self._set_output(self._shape, Types(FLOAT32, result))
        slack: float = int(form.function.mixes_channels)  # Runtimes approximate a softmax.
        if form.output_scale is None:  # Runtimes may subtract the zero point after scaling.
            slack = float(np.finfo(FLOAT32).eps * form.scales[0]) * 2 * self._largest_operands()[0]
        self.epilogue = self.epilogue._replace(is_definite=True, slack=slack, float_form=form)

    def describe(self) -> str:
        form = self._form
        words = ["to floats"] if self._are_integers else []
        if len(self._operands) > 1:
            words.append("multiplied" if form.is_product else "added")
        if form.function is not LINEAR:
            words.append(form.function.name)
        if form.output_scale is not None:
            words.append(f"to {self.output.word} in steps of {form.output_scale:.7g} from {form.output_zero:g}")
        return ", ".join(words)

    def _backend(self, xs: list[Readable], region: Tile) -> Backend:
        def values(tile: Tile) -> Array:
            return self._form.compute(operands(self, xs, tile))

        return elementwise_backend(values, region.shape, self.types.work, memory_order(xs[0]))

    def _terms(self, xs: list[Readable], cell: Tile) -> Terms:
        terms = super()._terms(xs, cell)
        values = terms.values - self._form.zeros
        scales = self._form.scales.astype(FLOAT64)
        if self._form.is_product:
            return Terms(values[:1] * scales[0], [" times ".join(terms.labels)], values[1:] * scales[1])
        return terms._replace(values=values, weights=scales)

    def _gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        if self._form.output_scale is not None:
            raise ConvError(
                "a quantized layer has no gradient", "To get gradients, use the float version of the model."
            )
        return Gradients([stored(dsums, allocate, types.result) * self._form.scales[0]])


def operands(layer: Layer, xs: list[Readable], tile: Tile) -> list[Array]:
    """The cells of an elementwise layer's inputs and constant, in a form that broadcasts to the tile."""
    constants = [array for array in (layer.parameters.kernels, layer.parameters.offsets) if array is not None]
    return [x[_under(tile, x.shape).slices] for x in [*xs, *constants]]


def product_slopes(layer: Layer, xs: list[Readable], tile: Tile) -> list[Array]:
    """The slope of a product against each input, which is the other operand."""
    first, second = operands(layer, xs, tile)
    return [second, first][: len(xs)]


def input_factor(layer: Layer) -> ScaleFactor | None:
    """What TFLite's add multiplies each operand by, to give them one scale. Other layers have none."""
    if layer.description.kind != "add" or layer.reduction.length < 2:
        return None
    scales = quantizing.input_scales(layer.description, layer.reduction.length)
    return None if scales is None else quantizing.factor_of_scales(scales, 0.5, scales.max())


def common_type(inputs: list[ArrayInfo]) -> np.dtype:
    return np.result_type(*(info.dtype for info in inputs))


def require_alike(layer: Layer, shapes: list[Shape], rule: str) -> None:
    kind = layer.description.kind
    if len(shapes) < 2:
        raise ConvError(
            f"{kind} needs a second input",
            f"Add {setting('with_', 0)} for the network's input, or give the number of an earlier layer.",
        )
    if len(set(shapes)) > 1:
        described = " and ".join(_described(info.shape) for info in layer.inputs)
        raise MisfitError(f"{kind} needs inputs of {rule}, but they are {described}", "Check the padding and strides.")


def _described(shape: Shape) -> str:
    return f"{counted(shape[1], 'channel')} of {times(shape[2:])}" if shape[2:] else counted(shape[1], "value")


def _broadcast(shapes: list[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise MisfitError(f"its inputs have different shapes: {' and '.join(map(times, shapes))}") from None


def _under(tile: Tile, shape: Shape) -> Tile:
    """The part of an operand of this shape that broadcasts to the tile."""
    return Tile(side if size > 1 else range(1) for side, size in zip(tile, shape, strict=True))


def _summed_to(gradient: Array, shape: Shape) -> Array:
    """The adjoint of broadcasting."""
    axes = tuple(axis for axis, size in enumerate(shape) if size < gradient.shape[axis])
    return gradient.sum(axes, gradient.dtype, keepdims=True) if axes else gradient
