"""Cutting an array into blocks, called tiles.

The cut depends only on shapes, so results do not depend on the number of threads.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

from convcli.geometry import Shape, ceil_div

Index = tuple[slice, ...]

MAX_WORKER_BYTES = 48 * 2**20
_TILE_BYTES = (2**19, 2**23)  # minimum and maximum


def planar(ndim: int) -> Shape:
    """Return the memory order of channels first, as in NCHW.

    An order lists the axes from the slowest in memory to the fastest. A tile grows along the fastest axis first.
    """
    return tuple(range(ndim))


def interleaved(ndim: int) -> Shape:
    """Return the memory order of channels last, as in NHWC."""
    return 0, *range(2, ndim), 1


class Tile(tuple[range, ...]):
    """A block of an (N, C, ...) array, given as a range of indices along each axis."""

    @classmethod
    def whole(cls, shape: Shape) -> Tile:
        """Return the tile that covers a whole array."""
        return cls(map(range, shape))

    @classmethod
    def at(cls, index: Shape) -> Tile:
        """Return the tile that holds a single cell."""
        return cls(range(place, place + 1) for place in index)

    @property
    def images(self) -> range:
        return self[0]

    @property
    def channels(self) -> range:
        return self[1]

    @property
    def sides(self) -> tuple[range, ...]:
        """The ranges along the spatial axes."""
        return self[2:]

    @property
    def shape(self) -> Shape:
        return tuple(map(len, self))

    @property
    def slices(self) -> Index:
        return tuple(slice(axis.start, axis.stop) for axis in self)

    def with_channels(self, channels: range) -> Tile:
        return Tile((self[0], channels, *self[2:]))

    def within(self, region: Tile) -> Index:
        """Return the index of this tile in an array that holds only `region`."""
        pairs = zip(self, region, strict=True)
        return tuple(slice(inner.start - outer.start, inner.stop - outer.start) for inner, outer in pairs)

    def joined(self, other: Tile) -> Tile:
        """Return the smallest tile that holds both this one and `other`."""
        return Tile(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(self, other, strict=True))


def tile_bytes(job_bytes: int) -> int:
    """Choose the size of a tile's buffer.

    Each tile costs time in Python, so tiles should be large. But a tile must fit in the last-level cache, and there
    must be enough of them to share among the cores.
    """
    min_bytes, max_bytes = _TILE_BYTES
    tile_count = 2 if job_bytes < max_bytes else 4
    return min(max_bytes, max(min_bytes, job_bytes // tile_count + 1))


def tile_shape(shape: Shape, cells: int, order: Shape | None = None, least: Shape = ()) -> Shape:
    """Return the shape of a tile of about `cells` cells in an array of `shape`.

    The tile fills the fastest axes of `order` first. `least` gives minimum sizes for the first axes.
    """
    sizes = [min(size, least[axis]) if axis < len(least) else 1 for axis, size in enumerate(shape)]
    for axis in reversed(order or planar(len(shape))):
        cross_section = prod(sizes) // sizes[axis]
        sizes[axis] = max(sizes[axis], min(shape[axis], cells // cross_section))
        if sizes[axis] < shape[axis]:
            break
    return tuple(sizes)


class Tiling(Sequence[Tile]):
    """The nearly equal tiles that cover `region`, each no larger than `most`. They are made on demand."""

    def __init__(self, region: Tile, most: Shape, channel_unit: int = 1) -> None:
        self.region = region
        self.units = [channel_unit if axis == 1 else 1 for axis in range(len(region))]
        self.counts = [ceil_div(length, size) for length, size in zip(region.shape, most, strict=True)]
        if len(self) % 2:  # An odd number of tiles would leave a core idle at the end.
            for axis, unit in enumerate(self.units):
                if 1 < self.counts[axis] < len(region[axis]) // unit:
                    self.counts[axis] += 1
                    break

    def __len__(self) -> int:
        return prod(self.counts)

    def __getitem__(self, number: Any) -> Any:
        if number >= len(self):
            raise IndexError(number)
        ranges = []
        for axis in reversed(range(len(self.region))):
            cells = self.region[axis]
            count = self.counts[axis]
            unit = self.units[axis]
            number, position = divmod(number, count)
            units = len(cells) // unit
            start = position * units // count * unit
            stop = (position + 1) * units // count * unit
            ranges.append(cells[start:stop])
        return Tile(reversed(ranges))


def tap_blocks(kernel_size: Shape, max_block: Shape) -> Tiling:
    """Cut a window's taps into blocks that are no larger than `max_block`."""
    return Tiling(Tile.whole(kernel_size), max_block)
