"""The part of a sliding window's work that is small enough to draw. Nothing here costs more on a larger input.

The words are those of `WindowGeometry`: the window slides over the cells of some channels, and at each position it
gives a value for each filter. So in a transposed layer, cells and channels are the output's.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array, Readable, Scratch
from convcli.engine.pooling import shares, winners
from convcli.engine.tiles import Tile
from convcli.explain.matrices import as_applied
from convcli.geometry import Axis, Shape, WindowGeometry, runs
from convcli.layers.conv import Conv, weights_of
from convcli.layers.dtypes import FLOAT64
from convcli.layers.pool import Pool, pooled_input
from convcli.layers.sliding import Sliding

_CHANNELS_SHOWN = 3


class Room(NamedTuple):
    """How much of one axis is drawn."""

    whole: int
    """An axis of up to this many cells, with its padding, is not cut."""
    cells: int
    positions: int
    taps: int


_LINE, _PLANE, _PLANES, _DEPTH = Room(20, 16, 12, 15), Room(12, 10, 4, 9), Room(9, 7, 3, 7), Room(4, 4, 1, 3)


class Focus(NamedTuple):
    """What must be in the excerpt. Whatever is left open follows from the rest."""

    image: int = 0
    filter: int | None = None
    channel: int | None = None
    position: Shape | None = None
    cell: Shape | None = None
    tap: Shape | None = None


class Excerpt:
    """`positions`, `taps` and `cells` hold what is shown along each axis."""

    def __init__(self, layer: Sliding, focus: Focus, starts_in_the_middle: bool) -> None:
        self.layer, self.geometry, self.image = layer, layer.geometry, focus.image
        self.is_row = layer.input.is_row and self.geometry[0].outputs == self.geometry[0].kernel == 1
        self.group_filters, self.group_channels = _group(layer, focus)
        self.filter = self.group_filters[0] if focus.filter is None else focus.filter
        self.filters = _some(self.group_filters, self.filter)
        channel = self.group_channels[0] if focus.channel is None else focus.channel
        self.channels = [channel] if len(self.geometry) == 3 else _some(self.group_channels, channel)

        plane = _PLANE if len(self.channels) == len(self.filters) == 1 else _PLANES
        rooms = [[_LINE], [plane, plane], [_DEPTH, _PLANES, _PLANES]][len(self.geometry) - 1]
        self.is_integer_valued = all(
            len(_padded(axis)) <= room.whole for axis, room in zip(self.geometry, rooms, strict=True)
        )
        self.position = _position(self.geometry, focus, starts_in_the_middle and not self.is_integer_valued)
        self.positions, self.taps, self.cells = [], [], []
        for index, (axis, room) in enumerate(zip(self.geometry, rooms, strict=True)):
            taps = _taps(axis, room) | ({focus.tap[index]} if focus.tap else set())
            positions, cells = _crop(axis, room, taps, self.position[index], self.is_integer_valued)
            self.positions.append(positions)
            self.taps.append(sorted(taps))
            self.cells.append(sorted(cells | ({focus.cell[index]} if focus.cell else set())))

    def every_position(self) -> list[Shape]:
        return list(product(*self.positions))

    def every_tap(self) -> list[Shape]:
        return list(product(*self.taps))

    def main_taps(self) -> list[Shape]:
        """Of a kernel that is cut, only the middle, where its weight usually is."""
        return list(
            product(
                *(
                    own[1:-1] if len(own) < axis.kernel else own
                    for own, axis in zip(self.taps, self.geometry, strict=True)
                )
            )
        )

    def every_cell(self) -> list[Shape]:
        return list(product(*self.cells))

    def cell(self, position: Shape, tap: Shape) -> Shape:
        return tuple(axis.window(place)[own] for axis, place, own in zip(self.geometry, position, tap, strict=True))

    def window(self, position: Shape) -> tuple[range, ...]:
        return tuple(axis.window(place) for axis, place in zip(self.geometry, position, strict=True))

    def copied_from(self, cell: Shape, mode: str) -> Shape | None:
        """The cell itself, or the one that padding copies. Constant padding comes from nowhere."""
        found = [runs((range(own, own + 1),), axis.length, mode) for own, axis in zip(cell, self.geometry, strict=True)]
        return tuple(each[0][1].start for each in found) if all(found) else None

    def weight(self, weights: Array, filter: int, channel: int, tap: Shape) -> float:
        """`weights` are `as_applied`."""
        return weights[filter, channel - self.group_channels.start, *tap].item()

    def stamp(self, values: Readable, weights: Array, position: Shape) -> Array:
        """(the group's channels, window...): the values at one position times their filters, summed."""
        own = values[Tile.at((self.image, 0, *position)).with_channels(self.group_filters).slices].ravel()
        filters = weights[self.group_filters.start : self.group_filters.stop]
        dtype = FLOAT64 if "f" in (own.dtype.kind, filters.dtype.kind) else object
        return np.tensordot(own.astype(dtype), filters.astype(dtype), 1)

    def shared_out(self, x: Readable, dout: Readable, position: Shape) -> tuple[Array, int | None]:
        """A pooling layer's stamp, and the number of the tap that won."""
        assert isinstance(self.layer, Pool)
        pooled, output = pooled_input(self.layer, x), Tile.at((self.image, self.filter, *position))
        won = None if self.layer.reduction.is_average else winners(pooled, output, Scratch())
        stamp = shares(pooled, output, Tile.whole(self.geometry.size), dout[output.slices].astype(FLOAT64), won)
        return stamp.reshape(1, *self.geometry.size), None if won is None else won.item()


def weight_in_focus(layer: Conv, place: Shape) -> Focus:
    """For an index into the weights as they were given."""
    marked = np.zeros(weights_of(layer).values.shape, bool)
    marked[place] = True
    filter, channel, *tap = np.argwhere(as_applied(layer, marked))[0].tolist()
    return Focus(filter=filter, channel=_group(layer, Focus(filter=filter))[1][channel], tap=tuple(tap))


def _group(layer: Sliding, focus: Focus) -> tuple[range, range]:
    """The filters and the channels that belong together."""
    filters, channels = 1, 1
    if isinstance(layer, Conv):
        every_filter, channels = as_applied(layer).shape[:2]
        filters = every_filter // layer.parameters.groups
    group = (focus.channel or 0) // channels if focus.filter is None else focus.filter // filters
    return range(group * filters, (group + 1) * filters), range(group * channels, (group + 1) * channels)


def _some(every: range, needed: int) -> list[int]:
    """Where not all can be shown, two are enough to give the idea."""
    return list(every) if len(every) <= _CHANNELS_SHOWN else [every[0], max(needed, every[1])]


def _position(geometry: WindowGeometry, focus: Focus, in_the_middle: bool) -> Shape:
    if focus.position is not None:
        return focus.position
    if focus.cell is None:
        return tuple(axis.outputs // 2 if in_the_middle else 0 for axis in geometry)
    centred = (
        (cell + axis.before - (axis.span - 1) // 2) // axis.stride
        for cell, axis in zip(focus.cell, geometry, strict=True)
    )
    return tuple(min(max(place, 0), axis.outputs - 1) for place, axis in zip(centred, geometry, strict=True))


def _padded(axis: Axis) -> range:
    """If the size is rounded up, the last window may hang over the padding."""
    return range(-axis.before, max(axis.length + axis.after, axis.cells(range(axis.outputs)).stop))


def _taps(axis: Axis, room: Room) -> set[int]:
    """Of a long kernel, its ends and its middle."""
    if axis.kernel <= room.taps:
        return set(range(axis.kernel))
    reach, middle = (room.taps - 3) // 4, axis.kernel // 2
    return {0, *range(middle - reach, middle + reach + 1), axis.kernel - 1}


def _crop(axis: Axis, room: Room, taps: set[int], position: int, is_integer_valued: bool) -> tuple[range, set[int]]:
    """As many positions around this one as there is room for, and their cells."""
    if is_integer_valued or (len(_padded(axis)) <= room.cells and axis.outputs <= room.positions):
        return range(axis.outputs), set(_padded(axis))
    for count in range(min(axis.outputs, room.positions), 0, -1):
        first = min(max(position - (count - 1) // 2, 0), axis.outputs - count)
        positions = range(first, first + count)
        if len(axis.cells(positions)) <= room.cells:
            return positions, set(axis.cells(positions))
        cells = {axis.window(place)[tap] for place in positions for tap in taps}
        gaps = sum(cell + 1 not in cells for cell in cells) - 1
        # Two positions are the fewest that show a stride, so they get more room.
        if len(cells) + gaps <= (room.cells * 3 // 2 if count == 2 else room.cells):
            break
    return positions, cells
