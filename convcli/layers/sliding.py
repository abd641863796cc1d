"""What the layers with a window have in common."""

from math import prod
from typing import Self

import numpy as np

from convcli import notation
from convcli.engine.arrays import Array, Readable, mapped
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile
from convcli.errors import MisfitError
from convcli.geometry import Shape, WindowGeometry
from convcli.layers.activations import Function
from convcli.layers.description import Description
from convcli.layers.layer import Layer
from convcli.layers.quantizing import WITHOUT_KERNEL, centred_type, less_zero
from convcli.layers.records import ArrayInfo
from convcli.layout import window_letters
from convcli.notation import Sizes


class Sliding(Layer):
    settings = Layer.settings | WITHOUT_KERNEL | {"size", "stride", "pad", "pad_mode", "pad_value", "dilation"}

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        self.pad_mode: str = description.parsed("pad_mode")
        self.pad_value = description.pad_value
        if not self.input.rank and description.kind != "dense":
            raise MisfitError(f"the input has shape {self.input.shape}, with no axis for a window to slide along")

    def visible(self, x: Readable) -> Readable:
        """The part of the input that the window slides over."""
        return x

    def seen(self, x: Readable) -> Readable:
        """The input as the window sees it, before any padding: less its zero point."""
        zero, magnitude = self.input_zeros[0], self.input.magnitude
        if not zero:
            return self.visible(x)
        return mapped(self.visible(x), lambda cells: less_zero(cells, zero, magnitude), centred_type(zero, magnitude))

    @property
    def fill(self) -> float:
        """What the window sees in constant padding. Unless that has a value, it holds the zero point."""
        if self.pad_value is None or not self.input_zeros[0]:
            return self.pad_value or 0
        return int(self.pad_value) - self.input_zeros[0]

    @property
    def seen_extent(self) -> tuple[int, int]:
        """For integers, bounds on what the window sees."""
        low, high = (end - self.input_zeros[0] for end in self.input.extent)
        return min(low, int(self.fill)), max(high, int(self.fill))

    def source(self, x: Readable) -> PaddedInput:
        return PaddedInput(self.seen(x), self.geometry, self.types.work, self.pad_mode, self.fill)

    def needs(self, region: Tile) -> list[Tile]:
        sides = (
            axis.sources(outputs, self.pad_mode) for axis, outputs in zip(self.geometry, region.sides, strict=True)
        )
        return [Tile((region.images, range(self.input.shape[1]), *sides))]

    def in_float64(self, weights: Function, constants: Function) -> Self:
        twin = super().in_float64(weights, constants)
        twin.pad_value = None if self.pad_value is None else constants(np.array(self.pad_value, float)).item()
        return twin

    def geometry_for(self, size: Shape, given: Description) -> WindowGeometry:
        """A pooling window moves by its own size, unless a stride is given."""
        stride = given.stride if given.stride is not None else size if given.kind == "pool" else 1
        along_row = self.input.is_row and size[0] == 1
        settings = (stride, given.pad, given.dilation, given.output_padding, given.ceil, along_row)
        window = notation.window(len(size), *settings)
        return (window.bind_transposed if given.transposed else window.bind)(self.input.shape[2:], size)

    def window_sums(self, xs: list[Readable], region: Tile) -> Array:
        """What the windows themselves give, before a picture's alpha is dealt with."""
        return self.sums(xs, region)

    def size_of(self, size: Sizes) -> Shape:
        """One number is a square, but on an input of one row it lies along that row."""
        return notation.per_axis(size, "size", self.input.rank, along_row=self.input.is_row)

    def _axis_names(self, prefix: str = "") -> list[str]:
        return [prefix + letter for letter in window_letters(len(self.geometry))]

    def col_row(self, cell: Tile) -> int:
        """The row of `col` for an output's position."""
        positions = (self.input.shape[0], *self.geometry.outputs)
        places = (cell.images[0], *(side[0] for side in cell.sides))
        return sum(place * prod(positions[axis + 1 :]) for axis, place in enumerate(places))

    def window_cells(self, cell: Tile) -> tuple[range, ...]:
        return tuple(axis.window(side[0]) for axis, side in zip(self.geometry, cell.sides, strict=True))

    def describe_window(self) -> str:
        border = notation.describe_border(self.pad_mode, self.pad_value) if any(self.geometry.pad) else ""
        return notation.describe_window(self.geometry) + border

    @property
    def notes(self) -> list[tuple[str, str]]:
        return [("note", note)] if (note := self.costs.unread_note) else []
