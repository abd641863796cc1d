"""A way to compute an output a tile at a time, and the one loop that does so."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from convcli.engine import workers
from convcli.engine.arrays import (
    Allocate,
    Array,
    Readable,
    Scratch,
    copy_into,
    extent,
    in_memory,
    mapped,
    memory_order,
    ordered,
)
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile, Tiling, tile_shape
from convcli.geometry import Shape

TileTransform = Callable[[Array, Tile], Array]
"""Turns a tile's values into what is stored. It may overwrite them."""

_CELLS_AT_ONCE = 2**19


class Backend(NamedTuple):
    name: str
    dtype: np.dtype
    compute: Callable[[Tile, Scratch, Array | None], Array]
    """A tile's values: in the target that is offered, where that saves a copy, or else in an array of its own."""
    max_tile: Shape
    """The largest tile."""
    worker_bytes: int
    channel_unit: int = 1
    """A tile's channels come in groups of this many."""


class Program(NamedTuple):
    """Work that is planned. It reads its input only when it runs and keeps nothing of it, so it may run again."""

    name: str
    tiles: Sequence[Tile]
    work: Callable[[Tile, Scratch], None]
    worker_bytes: int

    def run(self) -> None:
        workers.run(self.tiles, self.work, worker_bytes=self.worker_bytes)


def program(out: Array, region: Tile, backend: Backend, finish: TileTransform | None = None) -> Program:
    """To compute `region` of the output into `out`."""

    def work(tile: Tile, scratch: Scratch) -> None:
        target = out if tile is region else out[tile.within(region)]
        values = backend.compute(tile, scratch, target if target.dtype == backend.dtype else None)
        if finish:
            values = finish(values, tile)
        if values is not target:
            copy_into(target, values)

    tiles = Tiling(region, backend.max_tile, backend.channel_unit)
    return Program(backend.name, [region] if len(tiles) == 1 else tiles, work, backend.worker_bytes)


def fill(out: Array, region: Tile, backend: Backend, finish: TileTransform | None = None) -> None:
    program(out, region, backend, finish).run()


def elementwise_backend(values_of: Callable[[Tile], Array], shape: Shape, dtype: np.dtype, order: Shape) -> Backend:
    """The backend of work that has no window. Its tiles hold all channels."""

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        values = scratch.array("out", tile.shape, dtype, order) if target is None else target
        copy_into(values, values_of(tile))
        return values

    return Backend("cell by cell", dtype, compute, tile_shape(shape, _CELLS_AT_ONCE, order, (1, shape[1])), 2**24)


def copy(x: Readable, out: Array, finish: TileTransform | None = None) -> None:
    backend = elementwise_backend(lambda tile: x[tile.slices], x.shape, x.dtype.newbyteorder("="), memory_order(x))
    fill(out, Tile.whole(x.shape), backend, finish)


def stored(x: Readable, allocate: Allocate = in_memory, dtype: np.dtype | None = None) -> Array:
    """`x` as a plain array: itself, if it is one and has that type."""
    dtype = x.dtype.newbyteorder("=") if dtype is None else dtype
    if isinstance(x, np.ndarray) and x.dtype == dtype:
        return x
    out = ordered(x.shape, dtype, memory_order(x), allocate)
    copy(x, out)
    return out


# A sum near the top of its type can overflow on the way to a result that fits. It is done again, scaled down.


_SHRINK = 2.0**-64  # A power of two changes no digit, and what it pushes to zero is nothing beside such sums.


def without_overflow(
    backend_for: Callable[[PaddedInput], Backend],
    source: PaddedInput,
    needs: Callable[[Tile], Tile],
    gain: Callable[[], float],
) -> Backend:
    """For a backend whose values are linear in its source, and at most `gain` times as large as the source's."""
    backend = backend_for(source)

    def may_overflow(tile: Tile) -> bool:
        """Far more often, it is the input that holds a NaN or an infinity."""
        low, high = extent(source.x[needs(tile).slices])
        return max(-low, high, abs(source.fill)) * gain() > float(np.finfo(backend.dtype).max) / 2

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        scratch.known_finite = False
        values = backend.compute(tile, scratch, target)
        if not scratch.known_finite and not np.isfinite(values.max() - values.min()) and may_overflow(tile):
            x = mapped(source.x, lambda cells: cells.astype(backend.dtype) * _SHRINK, backend.dtype)
            shrunk = backend_for(source._replace(x=x, fill=source.fill * _SHRINK)).compute(tile, Scratch(), None)
            np.divide(shrunk, _SHRINK, out=values, where=~np.isfinite(values))
        return values

    return backend._replace(compute=compute)
