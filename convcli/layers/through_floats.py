"""A model's layers between integers and floats: quantise, dequantise, and what runtimes do to integers in float32."""

import numpy as np

from convcli.engine.arrays import Allocate, Array, Readable, memory_order
from convcli.engine.path import Path, cell_by_cell, stored
from convcli.engine.rounding import ROUNDINGS
from convcli.engine.tiles import Tile
from convcli.errors import ConvError
from convcli.layers.activations import LINEAR
from convcli.layers.cell_wise import CellWise
from convcli.layers.description import Description
from convcli.layers.numbers import FLOAT32, FLOAT64, Types
from convcli.layers.quantizing import WITHOUT_KERNEL, each_of
from convcli.layers.records import ArrayInfo, Gradients, Terms


class ThroughFloats(CellWise):
    """An input with a scale is dequantised, and an output with one is quantised.

    `in_floats` names the order of the operations, which decides ties: `divide` by the output's scale, multiply by its
    `inverse`, or for a sum of two `fuse` all the scales and zero points, as ONNX Runtime does.
    """

    settings = CellWise.settings | {"in_floats"}
    is_definite = True

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        plain = description._replace(**dict.fromkeys(WITHOUT_KERNEL))  # type: ignore[arg-type]
        super().__init__(plain, inputs)
        count = len(self.operands)
        self.zeros = each_of(description, "input_zero", count, "input").astype(FLOAT32)
        self.steps = each_of(description, "input_scale", count, "input", 1).astype(FLOAT32)
        self.output_zero = each_of(description, "output_zero", 1, "output").astype(FLOAT32)[0]
        self.output_step = None if description.output_scale is None else description.parsed("output_scale")[0]
        self.function, self.activation = self.activation, LINEAR
        self.slack = int(self.function.mixes_channels)
        if self.output_step is None:  # Runtimes may subtract the zero point after scaling.
            self.slack = float(np.finfo(FLOAT32).eps * self.steps[0]) * 2 * self._reaches()[0]
        self.types = Types(FLOAT32, FLOAT32 if description.dtype is None else description.parsed("dtype"))
        self._set_output(self.shape)

    def describe(self) -> str:
        steps = ["to floats"] * self.are_whole + ["added"] * (len(self.operands) > 1)
        steps += [self.function.name] * (self.function is not LINEAR)
        steps += (
            []
            if self.output_step is None
            else [f"to {self.output.word} in steps of {self.output_step:.7g} from {self.output_zero:g}"]
        )
        return ", ".join(steps)

    def path(self, xs: list[Readable], region: Tile) -> Path:
        return cell_by_cell(lambda tile: self._values(xs, tile), region.shape, self.types.work, memory_order(xs[0]))

    def terms(self, xs: list[Readable], cell: Tile) -> Terms:
        stored = super().terms(xs, cell)
        return stored._replace(values=stored.values - self.zeros, weights=self.steps.astype(FLOAT64))

    def gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        if self.output_step is not None:
            raise ConvError("a quantised layer has no gradient", "Take the gradient of the model in floats.")
        return Gradients([stored(dsums, allocate, types.result) * self.steps[0]])

    def _values(self, xs: list[Readable], tile: Tile) -> Array:
        cells, rounded = (
            [each.astype(FLOAT32) for each in self.cells(xs, tile)],
            ROUNDINGS[self.types.rounding].of_floats,
        )
        if self.description.in_floats == "fuse" and self.output_step is not None:
            ratios = self.steps / self.output_step
            total = self.output_zero - (ratios[0] * self.zeros[0] + ratios[1] * self.zeros[1])
            for values, ratio in zip(cells[::-1], ratios[::-1], strict=True):
                total = (values.astype(FLOAT64) * ratio + total).astype(FLOAT32)  # a fused multiply-add
            return rounded(total)
        real = sum((each - zero) * step for each, zero, step in zip(cells, self.zeros, self.steps, strict=True))
        real = self.function.forward(np.asarray(real))
        if self.output_step is None:
            return real
        steps = real / self.output_step if self.description.in_floats == "divide" else real * (1 / self.output_step)
        return rounded(steps.clip(-(2.0**40), 2.0**40)) + self.output_zero
