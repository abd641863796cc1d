"""The matrices of a layer's work. Each is read cell by cell, so that only what is shown is made."""

from collections.abc import Callable
from functools import cache
from math import prod
from typing import Literal, NamedTuple

import numpy as np

from convcli.engine import pooling
from convcli.engine.arrays import Array, Readable, Scratch
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile
from convcli.geometry import Shape, WindowGeometry
from convcli.im2col import as_columns
from convcli.layers.conv import Conv, engine_filters, for_engine, kernels_of, weights_of
from convcli.layers.dtypes import FLOAT64
from convcli.layers.layer import Layer, after_steps, sums_gradient
from convcli.layers.pool import Pool, pooled_input
from convcli.layers.sliding import padded_input, window_sums
from convcli.layers.weights import turned

Mark = Literal["", "padding", "winner"]
Cell = tuple[float, Mark]


class Grid(NamedTuple):
    shape: tuple[int, int]
    cell: Callable[[int, int], Cell]

    @classmethod
    def of(cls, values: Array) -> Grid:
        return cls((values.shape[0], values.shape[1]), lambda row, column: (values[row, column].item(), ""))


def place_of(row: int, positions: Shape) -> Shape:
    """The image and the position that a row stands for."""
    place = []
    for length in reversed(positions):
        row, index = divmod(row, length)
        place.append(index)
    return row, *reversed(place)


def value_at(x: Readable, index: Shape) -> Cell:
    return x[Tile.at(index).slices].item(), ""


def padded_value_at(source: PaddedInput, index: Shape) -> Cell:
    """The index may lie in the padding."""
    return source.read(Tile.at(index)).item(), "padding" if is_padding(source.geometry, index[2:]) else ""


def is_padding(geometry: WindowGeometry, cell: Shape) -> bool:
    return not all(0 <= place < axis.length for place, axis in zip(cell, geometry, strict=True))


def col(source: PaddedInput, channels: int) -> Grid:
    """For the first `channels` channels."""
    geometry, images = source.geometry, source.x.shape[0]

    def cell(row: int, column: int) -> Cell:
        (image, *position), (channel, *taps) = place_of(row, geometry.outputs), place_of(column, geometry.size)
        cells = (axis.window(output)[tap] for axis, output, tap in zip(geometry, position, taps, strict=True))
        return padded_value_at(source, (image, channel, *cells))

    return Grid(geometry.col_shape(images, channels), cell)


def dcol(layer: Conv, x: Readable, dsums: Readable) -> Grid:
    """`dsums @ col_W.T` for the first group, with the marks of `col`."""
    weights = col_w(layer)
    values = times_transposed(rows_of(dsums, weights.shape[1]), weights)
    return with_marks_of(col(padded_input(layer, x), kernels_of(layer).shape[1]), values)


def stamps(layer: Conv, x: Readable) -> Grid:
    """`x @ col_W.T` for a transposed layer's first group. The cells that are cropped away are marked."""
    weights = col_w(layer)
    values = times_transposed(rows_of(after_steps(layer, x), weights.shape[1]), weights)
    return with_marks_of(under_stamps(layer, np.broadcast_to(np.uint8(0), layer.output.shape)), values)


def under_stamps(layer: Conv, maps: Readable) -> Grid:
    """The cells that each of those stamps covers, in an array of the output's shape."""
    return col(PaddedInput(maps, layer.geometry, maps.dtype), layer.output.shape[1] // layer.parameters.groups)


def with_marks_of(marked: Grid, values: Grid) -> Grid:
    return Grid(marked.shape, lambda row, column: (values.cell(row, column)[0], marked.cell(row, column)[1]))


def as_rows(shape: Shape, channels: int, values_at: Callable[[Tile], Array]) -> Grid:
    """An (N, C, ...) tensor with a row for each position. `values_at` gives all channels of one."""

    @cache
    def row_of(row: int) -> Array:
        image, *position = place_of(row, shape[2:])
        with np.errstate(all="ignore"):
            return values_at(Tile.at((image, 0, *position)).with_channels(range(shape[1]))).ravel()

    rows = shape[0] * prod(shape[2:])
    return Grid((rows, channels), lambda row, column: (row_of(row).item(column), ""))


def rows_of(x: Readable, channels: int) -> Grid:
    return as_rows(x.shape, channels, lambda position: x[position.slices])


def times_transposed(rows: Grid, matrix: Array) -> Grid:
    """`rows @ matrix.T`, in Python's own numbers so that integers stay exact."""

    def cell(row: int, column: int) -> Cell:
        weights = matrix[column].tolist()
        return sum(rows.cell(row, index)[0] * weight for index, weight in enumerate(weights)), ""

    return Grid((rows.shape[0], len(matrix)), cell)


def as_applied(layer: Conv, like_weights: Array | None = None) -> Array:
    """The layer's weights, or an array in their given form, as (filters, the group's channels, window...)."""
    weights = engine_filters(layer, kernels_of(layer).dtype).weights
    if like_weights is None:
        return weights
    turned_alike = turned(weights_of(layer)._replace(values=like_weights), layer.description)
    return np.broadcast_to(for_engine(layer, turned_alike), weights.shape)


def col_w(layer: Conv, like_weights: Array | None = None) -> Array:
    """Of the first group, which stands for all."""
    weights = as_applied(layer, like_weights)
    return as_columns(weights[: len(weights) // layer.parameters.groups])


def sums(layer: Conv, x: Readable, filters: int) -> Grid:
    """`col @ col_W`, from the engine."""
    return as_rows(layer.output.shape, filters, lambda position: window_sums(layer, [x], position))


def named_sums_gradient(layer: Layer, xs: list[Readable], dout: Readable) -> tuple[str, Readable]:
    """With its name, which is dz once anything lies between the sums and the output."""
    dsums = sums_gradient(layer, xs, dout, FLOAT64)
    return "dout" if dsums is dout else "dz", dsums


def shown_source(layer: Pool, x: Readable) -> PaddedInput:
    """Padding that takes no part is shown without a value."""
    source = padded_input(layer, x)
    if not layer.padding.counts and (any(layer.geometry.pad) or layer.description.ceil):
        return source._replace(dtype=FLOAT64, fill=-np.inf)
    return source


def pooling_grids(layer: Pool, x: Readable, dout: Readable | None = None) -> tuple[Grid, Grid, Grid]:
    """`col`, `dout` and `dcol`, each with a row per output value."""
    pooled, (_, channels, *positions), taps = pooled_input(layer, x), layer.output.shape, layer.geometry.taps
    windows, whole = col(shown_source(layer, x), channels), Tile.whole(layer.geometry.size)

    def output_of(row: int) -> Tile:
        image, *position = place_of(row // channels, tuple(positions))
        return Tile.at((image, row % channels, *position))

    @cache
    def winner(row: int) -> Array | None:
        return None if layer.reduction.is_average else pooling.winners(pooled, output_of(row), Scratch())

    def gradient(row: int) -> Array:
        assert dout is not None
        return dout[output_of(row).slices]

    @cache
    def shares(row: int) -> Array:
        return pooling.shares(pooled, output_of(row), whole, gradient(row).astype(FLOAT64), winner(row))

    def cell(row: int, tap: int) -> Cell:
        value, mark = windows.cell(row // channels, row % channels * taps + tap)
        return value, "winner" if (won := winner(row)) is not None and won.item() == tap else mark

    rows = windows.shape[0] * channels
    marked, shared = Grid((rows, taps), cell), Grid((rows, taps), lambda row, tap: (shares(row).item(tap), ""))
    return marked, Grid((rows, 1), lambda row, _: (gradient(row).item(), "")), with_marks_of(marked, shared)
