"""Layers that only move values: flatten, concat, and a model's reshape, transpose, pad and upsample."""

from itertools import accumulate
from math import prod

import numpy as np

from convcli.engine.arrays import Allocate, Array, Readable, memory_order
from convcli.engine.backend import Backend, elementwise_backend, stored
from convcli.engine.tiles import Tile, interleaved, planar, tile_shape
from convcli.errors import MisfitError
from convcli.geometry import Shape, ceil_div
from convcli.layers.dtypes import Types, magnitude
from convcli.layers.elementwise import common_type, require_alike
from convcli.layers.layer import Layer, limit_result, types_for_moving
from convcli.layers.records import ArrayInfo, Gradients, Padding, Terms
from convcli.layers.settings import Description, settings_of
from convcli.layout import Layout
from convcli.notation import commas, counted, times


class Flatten(Layer):
    """It turns each image into one row, in the order of the user's layout."""

    settings = settings_of("flatten")

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        x = self.input
        self._order = (interleaved if x.channels_last else planar)(len(x.shape))
        self._user_shape = tuple(x.shape[axis] for axis in self._order)
        self._set_output((x.shape[0], prod(x.shape[1:])), types_for_moving(description, x, x.dtype, x.magnitude))
        if not x.has_layout and min(x.shape[1], prod(x.shape[2:])) > 1:
            self.output = self.output._replace(has_assumed_order=True)

    def describe(self) -> str:
        place = "last" if self.input.channels_last else "first"
        return f"into {counted(self.output.shape[1], 'value')}, channels {place}"

    def moves(self, xs: list[Array], out: Array) -> list[tuple[Array, Array]] | None:
        return _as_reshape(xs[0].transpose(self._order), out)

    def _needs(self, region: Tile) -> list[Tile]:
        return [Tile((region.images, *Tile.whole(self.input.shape)[1:]))]

    def _backend(self, xs: list[Readable], region: Tile) -> Backend:
        step = prod(self._user_shape[2:])

        def rows(tile: Tile) -> Array:
            """Only the part of the slowest axis that the tile needs is read."""
            columns = tile.channels
            slowest = range(columns.start // step, ceil_div(columns.stop, step))
            needed = list(self._needs(tile)[0])
            needed[self._order[1]] = slowest
            flat = xs[0][Tile(needed).slices].transpose(self._order).reshape(len(tile.images), -1)
            return flat[:, columns.start - slowest.start * step :][:, : len(columns)]

        backend = elementwise_backend(rows, region.shape, self.types.work, planar(2))
        return backend._replace(max_tile=tile_shape(region.shape, max(2**18, step)))

    def _terms(self, xs: list[Readable], cell: Tile) -> Terms:
        user_index = (cell.images[0], *map(int, np.unravel_index(cell.channels[0], self._user_shape[1:])))
        index = tuple(user_index[axis] for axis in np.argsort(self._order))
        return Terms(xs[0][Tile.at(index).slices].ravel(), [f"input[{commas(user_index)}]"])

    def _gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        dx = stored(dsums, allocate, types.result).reshape(self._user_shape)
        return Gradients([dx.transpose(np.argsort(self._order).tolist())])


class Concat(Layer):
    """It joins its inputs along the channels."""

    settings = settings_of("concat")

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        require_alike(
            self,
            [(x.shape[0], *x.shape[2:]) for x in inputs],
            "the same shape (only the number of channels may differ)",
        )
        self._starts = [0, *accumulate(x.shape[1] for x in inputs)]
        types = types_for_moving(description, self.input, common_type(inputs), max(x.magnitude for x in inputs))
        self._set_output((self.input.shape[0], self._starts[-1], *self.input.shape[2:]), types)

    def describe(self) -> str:
        counts = " + ".join(str(x.shape[1]) for x in self.inputs)
        return ", ".join([f"{counts} = {counted(self._starts[-1], 'channel')}", *self.epilogue.describe()])

    def moves(self, xs: list[Array], out: Array) -> list[tuple[Array, Array]] | None:
        return [(out[:, start : start + x.shape[1]], x) for x, start in zip(xs, self._starts, strict=False)]

    def _backend(self, xs: list[Readable], region: Tile) -> Backend:
        def joined(tile: Tile) -> Array:
            parts = [x[needed.slices] for x, needed in zip(xs, self._needs(tile), strict=True)]
            return np.concatenate(parts, 1, dtype=self.types.work, casting="unsafe")[:, tile.slices[1]]

        return elementwise_backend(joined, region.shape, self.types.work, memory_order(xs[0]))

    def _terms(self, xs: list[Readable], cell: Tile) -> Terms:
        index = max(index for index, start in enumerate(self._starts) if start <= cell.channels[0])
        channel = cell.channels[0] - self._starts[index]
        value = xs[index][cell.with_channels(range(channel, channel + 1)).slices]
        return Terms(value.ravel(), [f"input {index + 1}, channel {channel}"])

    def _gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        return Gradients(np.split(stored(dsums, allocate, types.result), self._starts[1:-1], axis=1))


class Rearrange(Layer):
    """A model's reshape, transpose, pad or upsample. Its `arrangement` counts axes as the model does."""

    settings = settings_of("flatten") | {"arrangement", "pad_value"}

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        x = self.input
        self.padding = Padding(value=description.pad_value)
        shape = self._new_shape(self._layout(x.shape).to_user_axes(x.shape))
        if not 2 <= len(shape) <= 5 or min(shape) < 1:
            raise MisfitError(
                f"the output would have shape {shape}, but it must have 2 to 5 axes, and no axis may be empty"
            )
        limit_result(shape, x.dtype)
        bound = max(x.magnitude, abs(int(self._fill))) if x.magnitude else 0
        self._set_output(self._layout(shape).engine(shape), types_for_moving(description, x, x.dtype, bound))

    def describe(self) -> str:
        numbers = self.description.arrangement
        return {
            "reshape": f"to {times(numbers)}",
            "transpose": f"axes in the order {commas(numbers)}",
            "pad": f"{commas(numbers)} cells of {self._fill:g}, before and after each axis",
            "upsample": f"each cell repeated {times(numbers)} times",
        }[self.description.kind]

    def moves(self, xs: list[Array], out: Array) -> list[tuple[Array, Array]] | None:
        kind, numbers = self.description.kind, self.description.arrangement
        x, target = (self._layout(array.shape).from_engine(array) for array in (xs[0], out))
        if kind == "reshape":
            return _as_reshape(x, target)
        if kind == "transpose":
            return [(target, x.transpose(numbers))]
        if kind == "pad":
            inside = (slice(before, before + size) for before, size in zip(numbers[::2], x.shape, strict=True))
            return [(target, np.array(self._fill, out.dtype)), (target[*inside], x)]
        repeats = [size for pair in zip(x.shape, numbers, strict=True) for size in pair]
        return [(target.reshape(repeats, copy=False), np.expand_dims(x, tuple(range(1, 2 * x.ndim, 2))))]

    def _needs(self, region: Tile) -> list[Tile]:
        whole = Tile.whole(self.input.shape)
        return [Tile((region.images, *whole[1:])) if self._keeps_images else whole]

    def _backend(self, xs: list[Readable], region: Tile) -> Backend:
        def moved(tile: Tile) -> Array:
            values = self._move(xs[0][self._needs(tile)[0].slices], self._fill)
            return values[:, *tile.slices[1:]] if self._keeps_images else values[tile.slices]

        order = (interleaved if self.input.channels_last else planar)(len(region))
        return elementwise_backend(moved, region.shape, self.types.work, order)._replace(max_tile=region.shape)

    def _terms(self, xs: list[Readable], cell: Tile) -> Terms:
        source = self._sources()[cell.slices].item()
        if source < 0:
            return Terms(np.array([self._fill]), ["padding"])
        index = tuple(map(int, np.unravel_index(source, self.input.shape)))
        return Terms(
            xs[0][Tile.at(index).slices].ravel(), [f"input[{commas(self._layout(index).to_user_axes(index))}]"]
        )

    def _gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        totals = np.zeros(prod(self.input.shape) + 1, types.result)  # The last one takes the padding's gradient.
        np.add.at(totals, self._sources().ravel(), stored(dsums, dtype=types.result).ravel())
        return Gradients([totals[:-1].reshape(self.input.shape)])

    def _gradient_growth(self, dout: Readable) -> int:
        return prod(dout.shape)

    @property
    def _keeps_images(self) -> bool:
        """Whether each image of the output is made from the same image of the input."""
        moves_first_axis = self.description.kind == "transpose" and self.description.arrangement[0] != 0
        return self.output.shape[0] == self.input.shape[0] and not moves_first_axis

    @property
    def _fill(self) -> float:
        return self.padding.value or 0

    def _layout(self, shape: Shape) -> Layout:
        return Layout(len(shape) - 2, self.input.channels_last, len(shape))

    def _new_shape(self, shape: Shape) -> Shape:
        """Both shapes are in the model's order of axes."""
        kind, numbers = self.description.kind, self.description.arrangement
        if kind == "reshape" and prod(numbers) == prod(shape):
            return numbers
        if kind == "transpose" and sorted(numbers) == list(range(len(shape))):
            return tuple(shape[axis] for axis in numbers)
        if kind == "pad" and len(numbers) == 2 * len(shape) and min(numbers) >= 0:
            return tuple(size + numbers[2 * axis] + numbers[2 * axis + 1] for axis, size in enumerate(shape))
        if kind == "upsample" and len(numbers) == len(shape):
            return tuple(size * factor for size, factor in zip(shape, numbers, strict=True))
        raise MisfitError(f"{kind} with the numbers {commas(numbers)} does not fit an input of shape {shape}")

    def _move(self, x: Array, fill: float) -> Array:
        kind, numbers = self.description.kind, self.description.arrangement
        x = self._layout(x.shape).from_engine(x)
        if kind == "reshape":
            x = x.reshape(-1, *numbers[1:])
        elif kind == "transpose":
            x = x.transpose(numbers)
        elif kind == "pad":
            x = np.pad(x, np.reshape(numbers, (-1, 2)), constant_values=fill)
        else:
            for axis, factor in enumerate(numbers):
                x = x.repeat(factor, axis) if factor > 1 else x
        return self._layout(x.shape).to_engine(x)

    def _sources(self) -> Array:
        """For each output, the flat index of the input cell that it shows, or -1 for padding."""
        return self._move(np.arange(prod(self.input.shape)).reshape(self.input.shape), -1)


class Given(Layer):
    """Its result is its `constant`. When a folder is checked, it stands for a tensor that is read from a file."""

    settings = frozenset({"from_", "constant", "dtype", "name"})

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        assert description.constant is not None
        self._values = description.constant
        dtype = self._values.dtype
        self._set_output(
            self._values.shape, Types(dtype, dtype, None if dtype.kind == "f" else magnitude(self._values))
        )
        self.epilogue = self.epilogue._replace(is_definite=True)

    def describe(self) -> str:
        return "given values"

    def _needs(self, region: Tile) -> list[Tile]:
        return [Tile.at((0,) * len(self.input.shape)).with_channels(range(self.input.shape[1]))]

    def _backend(self, xs: list[Readable], region: Tile) -> Backend:
        order = memory_order(self._values)
        return elementwise_backend(lambda tile: self._values[tile.slices], region.shape, self.types.work, order)

    def _terms(self, xs: list[Readable], cell: Tile) -> Terms:
        return Terms(self._values[cell.slices].ravel(), ["value"])

    def _gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        return Gradients([np.zeros(self.input.shape, types.result)])


def _as_reshape(x: Array, out: Array) -> list[tuple[Array, Array]] | None:
    """Describe `out = x.reshape(out.shape)` as a copy between views, which takes one of them to be contiguous."""
    if out.flags.c_contiguous:
        return [(out.reshape(x.shape), x)]
    return [(out, x.reshape(out.shape))] if x.flags.c_contiguous else None
