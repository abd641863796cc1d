"""Cutting an output into blocks. The cut depends on shapes alone, so results do not depend on the thread count."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from convcli.geometry import Shape

Index = tuple[slice, ...]

# Axis orders, slowest first: how an array lies in memory, and in reverse how a tile grows.
PLANAR = (0, 1, 2, 3)
INTERLEAVED = (0, 2, 3, 1)

MOST_WORKER_BYTES = 48 * 2**20
SHORTEST_LINE = 96  # One BLAS call per line of fewer values costs more than it saves.
_TILE_BYTES = (2**19, 2**23)


class Tile(NamedTuple):
    images: range
    channels: range
    rows: range
    columns: range

    @classmethod
    def whole(cls, shape: Shape) -> "Tile":
        return cls(*map(range, shape))

    @classmethod
    def at(cls, image: int, channels: int, row: int, column: int) -> "Tile":
        """All channels of one position."""
        return cls(range(image, image + 1), range(channels), range(row, row + 1), range(column, column + 1))

    @property
    def shape(self) -> Shape:
        return tuple(map(len, self))

    @property
    def slices(self) -> Index:
        return tuple(slice(axis.start, axis.stop) for axis in self)

    def holds(self, other: "Tile") -> bool:
        return all(own.start <= part.start and part.stop <= own.stop for own, part in zip(self, other, strict=True))

    def within(self, region: "Tile") -> Index:
        """This tile's place in an array that holds only `region`."""
        return tuple(
            slice(own.start - all_.start, own.stop - all_.start) for own, all_ in zip(self, region, strict=True)
        )


def tile_bytes(job_bytes: int) -> int:
    """A tile's buffer: large, as each tile costs Python's time, yet within the last cache and shared among cores."""
    least, most = _TILE_BYTES
    return min(most, max(least, job_bytes // (2 if job_bytes < most else 4) + 1))


def block(shape: Shape, cells: int, order: Shape, least: Shape = (1, 1, 1, 1)) -> Shape:
    """The shape of a tile of about `cells` cells, which fills the fastest axes of `order` first."""
    sizes = [min(pair) for pair in zip(least, shape, strict=True)]
    for axis in reversed(order):
        others = prod(sizes) // sizes[axis]
        sizes[axis] = max(sizes[axis], min(shape[axis], cells // others))
        if sizes[axis] < shape[axis]:
            break
    return tuple(sizes)


class Tiling(Sequence[Tile]):
    """`region` in nearly equal tiles of at most the shape `most`, made when asked for."""

    def __init__(self, region: Tile, most: Shape, channel_unit: int = 1) -> None:
        self.region, self.units = region, (1, channel_unit, 1, 1)
        self.counts = [-(-length // size) for length, size in zip(region.shape, most, strict=True)]
        if len(self) % 2:  # An odd number of tiles would leave a core idle at the end.
            for axis in range(4):
                if 1 < self.counts[axis] < len(region[axis]) // self.units[axis]:
                    self.counts[axis] += 1
                    break

    def __len__(self) -> int:
        return prod(self.counts)

    def __getitem__(self, number: Any) -> Any:
        if number >= len(self):
            raise IndexError(number)
        parts = []
        for axis in (3, 2, 1, 0):
            cells, count, unit = self.region[axis], self.counts[axis], self.units[axis]
            number, part = divmod(number, count)
            units = len(cells) // unit
            parts.append(cells[part * units // count * unit : (part + 1) * units // count * unit])
        return Tile(*reversed(parts))
