"""Cutting an array into blocks. The cut depends on shapes alone, so results do not depend on the thread count."""

from collections.abc import Sequence
from math import prod
from typing import Any

from convcli.geometry import Shape

Index = tuple[slice, ...]

MOST_WORKER_BYTES = 48 * 2**20
_TILE_BYTES = (2**19, 2**23)


def planar(ndim: int) -> Shape:
    """An order of axes, slowest first: how an array lies in memory, and in reverse how a tile grows."""
    return tuple(range(ndim))


def interleaved(ndim: int) -> Shape:
    return 0, *range(2, ndim), 1


class Tile(tuple[range, ...]):
    """A block of an (N, C, ...) array."""

    @classmethod
    def whole(cls, shape: Shape) -> Tile:
        return cls(map(range, shape))

    @classmethod
    def at(cls, index: Shape) -> Tile:
        return cls(range(place, place + 1) for place in index)

    @property
    def images(self) -> range:
        return self[0]

    @property
    def channels(self) -> range:
        return self[1]

    @property
    def sides(self) -> tuple[range, ...]:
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
        """This tile's place in an array that holds only `region`."""
        pairs = zip(self, region, strict=True)
        return tuple(slice(own.start - held.start, own.stop - held.start) for own, held in pairs)

    def joined(self, other: Tile) -> Tile:
        """The smallest tile that holds both."""
        return Tile(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(self, other, strict=True))


def tile_bytes(job_bytes: int) -> int:
    """A tile's buffer: large, as each tile costs Python's time, yet within the last cache and shared among cores."""
    least, most = _TILE_BYTES
    return min(most, max(least, job_bytes // (2 if job_bytes < most else 4) + 1))


def tile_shape(shape: Shape, cells: int, order: Shape | None = None, least: Shape = ()) -> Shape:
    """The shape of a tile of about `cells` cells, which fills the fastest axes of `order` first.

    `least` gives the smallest sizes of the first axes.
    """
    sizes = [min(size, least[axis]) if axis < len(least) else 1 for axis, size in enumerate(shape)]
    for axis in reversed(order or planar(len(shape))):
        others = prod(sizes) // sizes[axis]
        sizes[axis] = max(sizes[axis], min(shape[axis], cells // others))
        if sizes[axis] < shape[axis]:
            break
    return tuple(sizes)


class Tiling(Sequence[Tile]):
    """`region` in nearly equal tiles of at most the shape `most`, made when asked for."""

    def __init__(self, region: Tile, most: Shape, channel_unit: int = 1) -> None:
        self.region = region
        self.units = [channel_unit if axis == 1 else 1 for axis in range(len(region))]
        self.counts = [-(-length // size) for length, size in zip(region.shape, most, strict=True)]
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
        parts = []
        for axis in reversed(range(len(self.region))):
            cells, count, unit = self.region[axis], self.counts[axis], self.units[axis]
            number, part = divmod(number, count)
            units = len(cells) // unit
            parts.append(cells[part * units // count * unit : (part + 1) * units // count * unit])
        return Tile(reversed(parts))


def pieces_of(size: Shape, most: Shape) -> Tiling:
    """A window's taps, in blocks of at most the shape `most`."""
    return Tiling(Tile.whole(size), most)
