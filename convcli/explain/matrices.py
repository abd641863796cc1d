"""The matrices of a layer's work, such as `col` and `dcol`. Only the cells that are shown are computed."""

from collections.abc import Callable
from functools import cache
from itertools import product
from math import isfinite, prod
from typing import Literal, NamedTuple

import numpy as np

from convcli.engine import pooling
from convcli.engine.arrays import Array, Readable, Scratch
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile
from convcli.geometry import Shape, WindowGeometry
from convcli.im2col import as_columns
from convcli.layers.conv import engine_filters, for_engine, kernels_of, weights_of
from convcli.layers.dtypes import FLOAT64
from convcli.layers.layer import Layer, after_steps, sums_gradient
from convcli.layers.pool import pooled_input
from convcli.layers.sliding import padded_input, window_sums
from convcli.layers.weights import to_applied_form

Mark = Literal["", "padding", "winner"]
Cell = tuple[float, Mark]

_POSITIONS_TRIED = {1: 32, 2: 7, 3: 3}  # along each axis, by the number of axes
_TAPS_COMPARED = 5  # along each axis


class Grid(NamedTuple):
    """A matrix whose cells are computed when they are read."""

    shape: tuple[int, int]
    cell: Callable[[int, int], Cell]

    @classmethod
    def of(cls, values: Array) -> Grid:
        return cls((values.shape[0], values.shape[1]), lambda row, column: (values[row, column].item(), ""))


# Single cells.


def unravel(number: int, shape: Shape) -> Shape:
    """Unravel a flat index into an array of (any length, *shape).

    For example, a row of `col` and the output's sides give the image and the position that the row stands for.
    """
    place = []
    for length in reversed(shape):
        number, index = divmod(number, length)
        place.append(index)
    return number, *reversed(place)


def value_at(x: Readable, index: Shape) -> Cell:
    return x[Tile.at(index).slices].item(), ""


def padded_value_at(source: PaddedInput, index: Shape) -> Cell:
    """Read one cell, which may lie in the padding."""
    mark: Mark = "padding" if is_padding(source.geometry, index[2:]) else ""
    return source.read(Tile.at(index)).item(), mark


def is_padding(geometry: WindowGeometry, cell: Shape) -> bool:
    return not all(0 <= place < axis.length for place, axis in zip(cell, geometry, strict=True))


# Any layer.


def shown_input(layer: Layer, x: Readable) -> PaddedInput:
    """What the layer's windows see. Padding that takes no part is minus infinity, which is shown without a value."""
    source = padded_input(layer, x)
    if not layer.padding.counts and (any(layer.geometry.pad) or layer.description.ceil):
        return source._replace(dtype=FLOAT64, fill=-np.inf)
    return source


def varied_position(source: PaddedInput) -> Shape:
    """Choose a window to use as an example: one whose numbers differ, in the first image's first channel.

    Only a few small windows are read, whatever the size of the input. Among equals, the first one is chosen.
    """
    geometry = source.geometry
    count = _POSITIONS_TRIED[len(geometry)]
    is_sampled = any(axis.outputs > count for axis in geometry)

    def variety(position: Shape) -> float:
        cells = (axis.window(place)[:_TAPS_COMPARED] for axis, place in zip(geometry, position, strict=True))
        values = source.read(Tile((range(1), range(1), *cells))).ravel().tolist()
        distinct = {value for value in values if isfinite(value)}
        # Noise makes most windows of a photo differ a little. An edge is a better example.
        contrast = max(distinct) - min(distinct) if distinct and is_sampled else 1
        return len(distinct) * contrast

    sides = (sorted({(2 * step + 1) * axis.outputs // (2 * count) for step in range(count)}) for axis in geometry)
    return max(product(*sides), key=variety)


def col(source: PaddedInput, channels: int) -> Grid:
    """The `col` matrix of the first `channels` channels."""
    geometry = source.geometry

    def cell(row: int, column: int) -> Cell:
        image, *position = unravel(row, geometry.outputs)
        channel, *taps = unravel(column, geometry.size)
        cells = (axis.window(output)[tap] for axis, output, tap in zip(geometry, position, taps, strict=True))
        return padded_value_at(source, (image, channel, *cells))

    return Grid(geometry.col_shape(source.x.shape[0], channels), cell)


def with_marks_of(marked: Grid, values: Grid) -> Grid:
    """Combine the marks of one grid with the values of another."""
    return Grid(marked.shape, lambda row, column: (values.cell(row, column)[0], marked.cell(row, column)[1]))


def computed_rows(shape: Shape, channels: int, values_at: Callable[[Tile], Array]) -> Grid:
    """Show a tensor of shape (N, C, ...) with a row for each position. `values_at` computes all channels of one."""

    @cache
    def row_of(row: int) -> Array:
        image, *position = unravel(row, shape[2:])
        with np.errstate(all="ignore"):
            return values_at(Tile.at((image, 0, *position)).with_channels(range(shape[1]))).ravel()

    rows = shape[0] * prod(shape[2:])
    return Grid((rows, channels), lambda row, column: (row_of(row).item(column), ""))


def rows_of(x: Readable, channels: int) -> Grid:
    """Show the first `channels` channels of a tensor, with a row for each position."""
    return computed_rows(x.shape, channels, lambda position: x[position.slices])


def named_sums_gradient(layer: Layer, xs: list[Readable], dout: Readable) -> tuple[str, Readable]:
    """Give the name and the values of the sums' gradient. It is "dz" if anything lies between the sums and `dout`."""
    dsums = sums_gradient(layer, xs, dout, FLOAT64)
    return "dout" if dsums is dout else "dz", dsums


# Convolution. Its tables show the first group, which stands for all.


def as_applied(layer: Layer, like_weights: Array | None = None) -> Array:
    """Arrange the layer's weights as (filters, the group's channels, window...), flipped as they are applied.

    `like_weights` is arranged in their place. It has the shape of the weights as they were given, as `dW` does.
    """
    weights = engine_filters(layer, kernels_of(layer).dtype).weights
    if like_weights is None:
        return weights
    turned_alike = to_applied_form(weights_of(layer)._replace(values=like_weights), layer.description)
    return np.broadcast_to(for_engine(layer, turned_alike), weights.shape)


def has_random_weights(layer: Layer) -> bool:
    """Whether the weights were drawn at random, either by an initializer or for a kernel such as random:3x3."""
    description = layer.description
    if layer.reduction.operation != "dot":
        return False
    if description.kernel is not None:
        return description.kernel_is_random
    sample = description.kernel_initializer(np.random.default_rng(0), (2, 2))
    return bool(sample.min() < sample.max())


def col_w(layer: Layer, like_weights: Array | None = None, group: int = 0) -> Array:
    """One group's `col_W`, as every table and figure shows it. `like_weights` is as in `as_applied`.

    It keeps the weights' own type. The layer's `matrices()` has all groups instead, in the type of the work.
    """
    weights = as_applied(layer, like_weights)
    filters = len(weights) // layer.parameters.groups
    return as_columns(weights[group * filters : (group + 1) * filters])


def sums(layer: Layer, x: Readable, filters: int) -> Grid:
    """The product `col @ col_W`, as the engine computes it."""
    return computed_rows(layer.output.shape, filters, lambda position: window_sums(layer, [x], position))


def dcol(layer: Layer, x: Readable, dsums: Readable) -> Grid:
    """The product `dsums @ col_W.T`, with the marks of `col`."""
    marked = col(padded_input(layer, x), kernels_of(layer).shape[1])
    return with_marks_of(marked, _times_col_w_transposed(layer, dsums))


def stamps(layer: Layer, x: Readable) -> Grid:
    """The product `x @ col_W.T` of a transposed layer. The cells that are cropped away are marked as padding."""
    marked = under_stamps(layer, np.broadcast_to(np.uint8(0), layer.output.shape))
    return with_marks_of(marked, _times_col_w_transposed(layer, after_steps(layer, x)))


def under_stamps(layer: Layer, like_output: Readable) -> Grid:
    """The cells that each stamp of a transposed layer covers, in an array that has the output's shape."""
    source = PaddedInput(like_output, layer.geometry, like_output.dtype)
    return col(source, layer.output.shape[1] // layer.parameters.groups)


def _times_col_w_transposed(layer: Layer, tensor: Readable) -> Grid:
    """Multiply the rows of a tensor by `col_W.T`, in Python's own numbers so that integers stay exact."""
    matrix = col_w(layer)
    rows = rows_of(tensor, matrix.shape[1])

    def cell(row: int, column: int) -> Cell:
        weights = matrix[column].tolist()
        return sum(rows.cell(row, index)[0] * weight for index, weight in enumerate(weights)), ""

    return Grid((rows.shape[0], len(matrix)), cell)


# Pooling. Its matrices have a row for each output value, and a column for each tap.


def pooling_col(layer: Layer, x: Readable) -> Grid:
    """The `col` matrix of a pooling, with the winner of each window marked."""
    channels, taps = layer.output.shape[1], layer.geometry.taps
    windows = col(shown_input(layer, x), channels)
    winner_of = _winner_finder(layer, x)

    def cell(row: int, tap: int) -> Cell:
        position, channel = divmod(row, channels)
        value, mark = windows.cell(position, channel * taps + tap)
        winner = winner_of(row)
        if winner is not None and winner.item() == tap:
            return value, "winner"
        return value, mark

    return Grid((windows.shape[0] * channels, taps), cell)


def pooling_dout(layer: Layer, dout: Readable) -> Grid:
    """The gradient of a pooling's output, as one column."""
    return Grid((prod(layer.output.shape), 1), lambda row, _: (dout[_output_of(layer, row).slices].item(), ""))


def pooling_dcol(layer: Layer, x: Readable, dout: Readable) -> Grid:
    """Each value of `dout` shared out among its window's cells, with the marks of `col`."""
    marked = pooling_col(layer, x)
    pooled = pooled_input(layer, x)
    winner_of = _winner_finder(layer, x)

    @cache
    def shares(row: int) -> Array:
        output = _output_of(layer, row)
        gradient = dout[output.slices].astype(FLOAT64)
        return pooling.shares(pooled, output, Tile.whole(layer.geometry.size), gradient, winner_of(row))

    return with_marks_of(marked, Grid(marked.shape, lambda row, tap: (shares(row).item(tap), "")))


def _output_of(layer: Layer, row: int) -> Tile:
    """The output value that a row of a pooling's `col` stands for."""
    position_number, channel = divmod(row, layer.output.shape[1])
    image, *position = unravel(position_number, layer.output.shape[2:])
    return Tile.at((image, channel, *position))


def _winner_finder(layer: Layer, x: Readable) -> Callable[[int], Array | None]:
    """Make a function that gives the number of the tap that wins a row. An average has no winner."""
    pooled = pooled_input(layer, x)

    @cache
    def winner_of(row: int) -> Array | None:
        return None if layer.reduction.is_average else pooling.winners(pooled, _output_of(layer, row), Scratch())

    return winner_of
