"""The part of a sliding window's work that is small enough to draw. Nothing here costs more on a larger input.

The terms are those of `WindowGeometry`. The window slides over the cells of some channels, and at each position it
gives a value for each filter. A tap is a place within the window. In a transposed layer the window slides over the
output, so cells and channels are the output's.
"""

from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from convcli.engine import pooling
from convcli.engine.arrays import Array, Readable, Scratch
from convcli.engine.tiles import Tile
from convcli.explain.matrices import as_applied, is_padding, unravel
from convcli.geometry import Axis, Shape, WindowGeometry, runs
from convcli.layers.conv import weights_of
from convcli.layers.dtypes import FLOAT64
from convcli.layers.layer import Layer
from convcli.layers.pool import pooled_input


class _AxisLimits(NamedTuple):
    """How much of one axis is drawn."""

    uncut_cells: int
    """An axis of up to this many cells, with its padding, is drawn in full."""
    cells: int
    positions: int
    taps: int


_LINE = _AxisLimits(uncut_cells=20, cells=16, positions=12, taps=15)
_ONE_PLANE = _AxisLimits(uncut_cells=12, cells=10, positions=4, taps=9)
_SEVERAL_PLANES = _AxisLimits(uncut_cells=9, cells=7, positions=3, taps=7)
_DEPTH = _AxisLimits(uncut_cells=4, cells=4, positions=1, taps=3)
_CHANNELS_SHOWN = 3


class Focus(NamedTuple):
    """What must be in the excerpt. Whatever is left open follows from the rest."""

    image: int = 0
    filter: int | None = None
    channel: int | None = None
    position: Shape | None = None
    cell: Shape | None = None
    tap: Shape | None = None


class Excerpt:
    """The part of a convolution or a pooling that a figure shows.

    `filters` and `channels` are those that are shown, out of one group's `group_filters` and `group_channels`.
    `positions`, `taps` and `cells` hold what is shown along each axis.
    `filter`, `channel` and `position` are those in focus.
    """

    def __init__(self, layer: Layer, focus: Focus, starts_in_the_middle: bool) -> None:
        geometry = layer.geometry
        self.layer = layer
        self.geometry = geometry
        self.image = focus.image
        self.is_row = layer.input.is_row and geometry[0].outputs == geometry[0].kernel == 1

        self.group, self.group_filters, self.group_channels = _group_in_focus(layer, focus)
        self.filter = self.group_filters[0] if focus.filter is None else focus.filter
        self.filters = _few_of(self.group_filters, self.filter)
        self.channel = self.group_channels[0] if focus.channel is None else focus.channel
        self.channels = [self.channel] if len(geometry) == 3 else _few_of(self.group_channels, self.channel)

        limits = _limits(len(geometry), is_one_plane=len(self.channels) == len(self.filters) == 1)
        axes = list(zip(geometry, limits, strict=True))
        self.is_uncut = all(len(_padded_cells(axis)) <= limit.uncut_cells for axis, limit in axes)
        """Every cell and every position is shown."""
        self.position = _position_in_focus(geometry, focus, starts_in_the_middle and not self.is_uncut)
        self.positions: list[range] = []
        self.taps: list[list[int]] = []
        self.cells: list[list[int]] = []
        for index, (axis, limit) in enumerate(axes):
            taps = _shown_taps(axis, limit)
            if focus.tap:
                taps.add(focus.tap[index])
            positions, cells = _crop(axis, limit, taps, self.position[index], self.is_uncut)
            if focus.cell:
                cells.add(focus.cell[index])
            self.positions.append(positions)
            self.taps.append(sorted(taps))
            self.cells.append(sorted(cells))

    @property
    def has_every_position(self) -> bool:
        return tuple(map(len, self.positions)) == self.geometry.outputs

    def every_position(self) -> list[Shape]:
        return list(product(*self.positions))

    def every_tap(self) -> list[Shape]:
        return list(product(*self.taps))

    def every_cell(self) -> list[Shape]:
        return list(product(*self.cells))

    def taps_in_view(self, position: Shape) -> list[Shape]:
        """The taps that lie on shown cells at a position. Of a kernel that is cut, these may be more than `taps`."""
        sides = [
            [window.index(cell) for cell in cells if cell in window]
            for window, cells in zip(self.window(position), self.cells, strict=True)
        ]
        return list(product(*sides))

    def main_taps(self) -> list[Shape]:
        """The taps to write out. Of a kernel that is cut, these are the middle, where its large weights usually are."""
        sides = [
            taps[1:-1] if len(taps) < axis.kernel else taps for taps, axis in zip(self.taps, self.geometry, strict=True)
        ]
        return list(product(*sides))

    def window(self, position: Shape) -> tuple[range, ...]:
        """The cells under the window at a position, along each axis."""
        return tuple(axis.window(place) for axis, place in zip(self.geometry, position, strict=True))

    def cell(self, position: Shape, tap: Shape) -> Shape:
        """The cell under one tap of the window at a position."""
        axes = zip(self.geometry, position, tap, strict=True)
        return tuple(axis.window(place)[offset] for axis, place, offset in axes)

    def takes_part(self, cell: Shape) -> bool:
        """Whether a window uses this cell. A pooling may ignore its padding, and always ignores what lies past it."""
        if not self.layer.padding.counts:
            return not is_padding(self.geometry, cell)
        return all(place < axis.length + axis.after for place, axis in zip(cell, self.geometry, strict=True))

    def copied_from(self, cell: Shape) -> Shape | None:
        """The cell itself or, in the padding, the cell that it copies. Constant padding copies none."""
        if not self.takes_part(cell):
            return None
        source = []
        for place, axis in zip(cell, self.geometry, strict=True):
            copies = runs((range(place, place + 1),), axis.length, self.layer.padding.mode)
            if not copies:
                return None
            source.append(copies[0][1].start)
        return tuple(source)

    # For a convolution.

    @cached_property
    def weights(self) -> Array:
        """The layer's weights, `as_applied`."""
        return as_applied(self.layer)

    def weight(self, filter: int, channel: int, tap: Shape) -> float:
        return self.weight_in(self.weights, filter, channel, tap)

    def weight_in(self, like_weights: Array, filter: int, channel: int, tap: Shape) -> float:
        """Read an array that is arranged like `weights`, such as their gradient."""
        return like_weights[filter, channel - self.group_channels.start, *tap].item()

    def weight_index(self, filter: int, channel: int, tap: Shape) -> Shape:
        """The index of a weight in the weights as the user gave them."""
        flat_index = int(self.weight_in(self._flat_weight_indices, filter, channel, tap))
        return unravel(flat_index, weights_of(self.layer).values.shape)[1:]

    @cached_property
    def _flat_weight_indices(self) -> Array:
        values = weights_of(self.layer).values
        return as_applied(self.layer, np.arange(values.size).reshape(values.shape))

    def stamp(self, tensor: Readable, position: Shape) -> Array:
        """Multiply each value at one position by its filter, and sum. This gives (the group's channels, window...)."""
        values = tensor[Tile.at((self.image, 0, *position)).with_channels(self.group_filters).slices].ravel()
        filters = self.weights[self.group_filters.start : self.group_filters.stop]
        dtype = FLOAT64 if "f" in (values.dtype.kind, filters.dtype.kind) else object
        return np.tensordot(values.astype(dtype), filters.astype(dtype), 1)

    # For a pooling.

    def pooling_stamp(self, x: Readable, dout: Readable, position: Shape) -> Array:
        """Share out the gradient at one position among the cells of its window. This gives (1, window...)."""
        pooled = pooled_input(self.layer, x)
        output = Tile.at((self.image, self.filter, *position))
        winners = None if self.layer.reduction.is_average else pooling.winners(pooled, output, Scratch())
        gradient = dout[output.slices].astype(FLOAT64)
        shares = pooling.shares(pooled, output, Tile.whole(self.geometry.size), gradient, winners)
        return shares.reshape(1, *self.geometry.size)

    def winning_tap(self, x: Readable, position: Shape) -> Shape:
        """The tap that holds the maximum or the median of the window at a position."""
        output = Tile.at((self.image, self.filter, *position))
        winner = pooling.winners(pooled_input(self.layer, x), output, Scratch()).item()
        return unravel(winner, self.geometry.size)[1:]


def weight_in_focus(layer: Layer, index: Shape) -> Focus:
    """Focus on one weight. The `index` is into the weights as they were given."""
    marked = np.zeros(weights_of(layer).values.shape, bool)
    marked[index] = True
    filter, channel_in_group, *tap = np.argwhere(as_applied(layer, marked))[0].tolist()
    _, _, channels = _group_in_focus(layer, Focus(filter=filter))
    return Focus(filter=filter, channel=channels[channel_in_group], tap=tuple(tap))


def _group_in_focus(layer: Layer, focus: Focus) -> tuple[int, range, range]:
    """Find a group's number, its filters and its channels. In a pooling, each channel is a group."""
    if layer.reduction.is_pooling:
        filters = channels = 1
    else:
        all_filters, channels = as_applied(layer).shape[:2]
        filters = all_filters // layer.parameters.groups
    group = (focus.channel or 0) // channels if focus.filter is None else focus.filter // filters
    return group, range(group * filters, (group + 1) * filters), range(group * channels, (group + 1) * channels)


def _few_of(channels: range, needed: int) -> list[int]:
    """Choose the channels or filters to show. Where not all can be shown, two are enough to give the idea."""
    return list(channels) if len(channels) <= _CHANNELS_SHOWN else [channels[0], max(needed, channels[1])]


def _limits(rank: int, is_one_plane: bool) -> list[_AxisLimits]:
    if rank == 1:
        return [_LINE]
    if rank == 2:
        return [_ONE_PLANE, _ONE_PLANE] if is_one_plane else [_SEVERAL_PLANES, _SEVERAL_PLANES]
    return [_DEPTH, _SEVERAL_PLANES, _SEVERAL_PLANES]


def _position_in_focus(geometry: WindowGeometry, focus: Focus, in_the_middle: bool) -> Shape:
    if focus.position is not None:
        return focus.position
    if focus.cell is None:
        return tuple(axis.outputs // 2 if in_the_middle else 0 for axis in geometry)
    position = []
    for cell, axis in zip(focus.cell, geometry, strict=True):
        centred_on_cell = (cell + axis.before - (axis.span - 1) // 2) // axis.stride
        position.append(min(max(centred_on_cell, 0), axis.outputs - 1))
    return tuple(position)


def _padded_cells(axis: Axis) -> range:
    """All cells of an axis, with its padding. If the output's size is rounded up, the last window may reach further."""
    return range(-axis.before, max(axis.length + axis.after, axis.cells(range(axis.outputs)).stop))


def _shown_taps(axis: Axis, limit: _AxisLimits) -> set[int]:
    """A long kernel shows only its two ends and its middle."""
    if axis.kernel <= limit.taps:
        return set(range(axis.kernel))
    reach = (limit.taps - 3) // 4
    middle = axis.kernel // 2
    return {0, *range(middle - reach, middle + reach + 1), axis.kernel - 1}


def _crop(axis: Axis, limit: _AxisLimits, taps: set[int], position: int, is_uncut: bool) -> tuple[range, set[int]]:
    """Choose as many positions around this one as there is room for. Give them and their cells."""
    if is_uncut or (len(_padded_cells(axis)) <= limit.cells and axis.outputs <= limit.positions):
        return range(axis.outputs), set(_padded_cells(axis))
    for count in range(min(axis.outputs, limit.positions), 0, -1):
        first = min(max(position - (count - 1) // 2, 0), axis.outputs - count)
        positions = range(first, first + count)
        if len(axis.cells(positions)) <= limit.cells:
            return positions, set(axis.cells(positions))
        cells = {axis.window(place)[tap] for place in positions for tap in taps}
        gaps = sum(cell + 1 not in cells for cell in cells) - 1
        # Two positions are the fewest that show a stride, so they get more room.
        room = limit.cells * 3 // 2 if count == 2 else limit.cells
        if len(cells) + gaps <= room:
            break
    return positions, cells
