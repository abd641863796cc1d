"""A model's layers between integers and floats: quantise, dequantise, and what runtimes do to integers in float32."""

from functools import reduce

import numpy as np

from convcli.engine.arrays import Allocate, Array, Readable, memory_order
from convcli.engine.backend import Backend, elementwise_backend, stored
from convcli.engine.rounding import ROUNDINGS
from convcli.engine.tiles import Tile
from convcli.errors import ConvError
from convcli.layers.activations import LINEAR
from convcli.layers.description import Description
from convcli.layers.dtypes import FLOAT32, FLOAT64, Types
from convcli.layers.elementwise import Elementwise
from convcli.layers.quantizing import WITHOUT_KERNEL, each_of
from convcli.layers.records import ArrayInfo, Gradients, Terms


class ThroughFloats(Elementwise):
    """An input with a scale is dequantised, and an output with one is quantised.

    `in_floats` names the order of the operations, which decides ties: `divide` by the output's scale, multiply by its
    `inverse`, or for a sum or product of two `fuse` all the scales and zero points, as ONNX Runtime does.
    """

    settings = Elementwise.settings | {"in_floats"}
    is_definite = True

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        plain = description._replace(**dict.fromkeys(WITHOUT_KERNEL))  # type: ignore[arg-type]
        super().__init__(plain, inputs)
        count = len(self.operands)
        self.zeros = each_of(description, "input_zero", count, "input").astype(FLOAT32)
        self.steps = each_of(description, "input_scale", count, "input", 1).astype(FLOAT32)
        self.output_zero = each_of(description, "output_zero", 1, "output").astype(FLOAT32)[0]
        self.output_step = None if description.output_scale is None else description.parsed("output_scale")[0]
        self.is_product = description.kind == "multiply"
        self.function, self.activation = self.activation, LINEAR
        self.slack = int(self.function.mixes_channels)
        if self.output_step is None:  # Runtimes may subtract the zero point after scaling.
            self.slack = float(np.finfo(FLOAT32).eps * self.steps[0]) * 2 * self._reaches()[0]
        self.types = Types(FLOAT32, FLOAT32 if description.dtype is None else description.parsed("dtype"))
        self._set_output(self.shape)

    def describe(self) -> str:
        steps = ["to floats"] if self.are_whole else []
        if len(self.operands) > 1:
            steps.append("multiplied" if self.is_product else "added")
        steps += [self.function.name] * (self.function is not LINEAR)
        steps += (
            []
            if self.output_step is None
            else [f"to {self.output.word} in steps of {self.output_step:.7g} from {self.output_zero:g}"]
        )
        return ", ".join(steps)

    def backend(self, xs: list[Readable], region: Tile) -> Backend:
        return elementwise_backend(
            lambda tile: self._values(xs, tile), region.shape, self.types.work, memory_order(xs[0])
        )

    def terms(self, xs: list[Readable], cell: Tile) -> Terms:
        stored = super().terms(xs, cell)
        values, steps = stored.values - self.zeros, self.steps.astype(FLOAT64)
        if self.is_product:
            return Terms(values[:1] * steps[0], [" times ".join(stored.labels)], values[1:] * steps[1])
        return stored._replace(values=values, weights=steps)

    def gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        if self.output_step is not None:
            raise ConvError("a quantised layer has no gradient", "Take the gradient of the model in floats.")
        return Gradients([stored(dsums, allocate, types.result) * self.steps[0]])

    def real_values(self, xs: list[Readable], tile: Tile) -> Array:
        """The sum or the product of the dequantised inputs."""
        operands = zip(self.cells(xs, tile), self.zeros, self.steps, strict=True)
        reals = [(cells.astype(FLOAT32) - zero) * step for cells, zero, step in operands]
        return reduce(np.multiply if self.is_product else np.add, reals)

    def quantized(self, real: Array) -> Array:
        """Not yet saturated. Without an output scale, the values stay real."""
        if self.output_step is None:
            return real
        steps = real / self.output_step if self.description.in_floats == "divide" else real * (1 / self.output_step)
        return ROUNDINGS[self.types.rounding].of_floats(steps.clip(-(2.0**40), 2.0**40)) + self.output_zero

    def _values(self, xs: list[Readable], tile: Tile) -> Array:
        if self.description.in_floats != "fuse" or self.output_step is None:
            return self.quantized(self.function.forward(self.real_values(xs, tile)))
        rounded = ROUNDINGS[self.types.rounding].of_floats
        if self.is_product:
            first, second = (cells - zero for cells, zero in zip(self.cells(xs, tile), self.zeros, strict=True))
            return rounded(first * second * (self.steps[0] * self.steps[1] / self.output_step) + self.output_zero)
        ratios, (first, second) = self.steps / self.output_step, self.cells(xs, tile)
        offset = self.output_zero - _fused_multiply_add(self.zeros[0], ratios[0], self.zeros[1] * ratios[1])
        return rounded(_fused_multiply_add(first, ratios[0], _fused_multiply_add(second, ratios[1], offset)))


def _fused_multiply_add(a: Array, b: Array, c: Array) -> Array:
    """a * b + c in float32, with a single rounding."""
    return (a.astype(FLOAT64) * b + c).astype(FLOAT32)
