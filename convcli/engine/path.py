"""A way to compute an output a tile at a time, and the one loop that does so."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from convcli.engine import workers
from convcli.engine.arrays import Allocate, Array, Readable, Scratch, copy_into, in_memory, memory_order, ordered
from convcli.engine.tiles import Tile, Tiling, block
from convcli.geometry import Shape

Finish = Callable[[Array, Tile], Array]
"""Turns a tile's values into what is stored. It may overwrite them."""

_CELLS_AT_ONCE = 2**19


class Path(NamedTuple):
    name: str
    dtype: np.dtype
    compute: Callable[[Tile, Scratch, Array | None], Array]
    """A tile's values: in the target that is offered, where that saves a copy, or else in an array of its own."""
    most: Shape
    """The largest tile."""
    worker_bytes: int
    channel_unit: int = 1
    """A tile's channels come in groups of this many."""


class Filling(NamedTuple):
    """Work that is planned. It reads its input only when it runs and keeps nothing of it, so it may run again."""

    name: str
    tiles: Sequence[Tile]
    work: Callable[[Tile, Scratch], None]
    worker_bytes: int

    def run(self) -> None:
        workers.run(self.tiles, self.work, worker_bytes=self.worker_bytes)


def filling(out: Array, region: Tile, path: Path, finish: Finish | None = None) -> Filling:
    """To compute `region` of the output into `out`."""

    def work(tile: Tile, scratch: Scratch) -> None:
        target = out if tile is region else out[tile.within(region)]
        values = path.compute(tile, scratch, target if target.dtype == path.dtype else None)
        if finish:
            values = finish(values, tile)
        if values is not target:
            copy_into(target, values)

    tiles = Tiling(region, path.most, path.channel_unit)
    return Filling(path.name, [region] if len(tiles) == 1 else tiles, work, path.worker_bytes)


def fill(out: Array, region: Tile, path: Path, finish: Finish | None = None) -> None:
    filling(out, region, path, finish).run()


def cell_by_cell(values_of: Callable[[Tile], Array], shape: Shape, dtype: np.dtype, order: Shape) -> Path:
    """The path of work that has no window. Its tiles hold all channels."""

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        values = scratch.array("out", tile.shape, dtype, order) if target is None else target
        copy_into(values, values_of(tile))
        return values

    return Path("cell by cell", dtype, compute, block(shape, _CELLS_AT_ONCE, order, (1, shape[1])), 2**24)


def copy(x: Readable, out: Array, finish: Finish | None = None) -> None:
    path = cell_by_cell(lambda tile: x[tile.slices], x.shape, x.dtype.newbyteorder("="), memory_order(x))
    fill(out, Tile.whole(x.shape), path, finish)


def stored(x: Readable, allocate: Allocate = in_memory, dtype: np.dtype | None = None) -> Array:
    """`x` as a plain array: itself, if it is one and has that type."""
    dtype = x.dtype.newbyteorder("=") if dtype is None else dtype
    if isinstance(x, np.ndarray) and x.dtype == dtype:
        return x
    out = ordered(x.shape, dtype, memory_order(x), allocate)
    copy(x, out)
    return out
