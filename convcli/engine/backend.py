"""A `Backend` computes one tile of an output. `fill` runs a backend over all the tiles of a region."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from convcli.engine import workers
from convcli.engine.arrays import (
    Allocate,
    Array,
    Readable,
    Scratch,
    copy_into,
    empty_in_order,
    extent,
    in_memory,
    mapped,
    memory_order,
)
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile, Tiling, tile_shape
from convcli.geometry import Shape

TileTransform = Callable[[Array, Tile], Array]
"""An epilogue, such as a bias and an activation. It turns a tile's values into results, and may overwrite them."""

_ELEMENTWISE_TILE_CELLS = 2**19
# Scaling by a power of two changes no digit. Values that it flushes to zero are negligible in a sum that overflows.
_SHRINK = 2.0**-64


class Kernels(NamedTuple):
    """A backend's work as nothing but calls of compiled kernels, which a `Program` can record."""

    run: Callable[[Tile, Scratch, Array, Sequence[Any], Array], None]
    """`run(tile, scratch, out, operations, flag)` stores a tile's sums in `out`, after the `operations`. It raises the
    flag if the sums cannot be trusted."""
    items: Callable[[], Sequence[Tile]]
    """It cuts the region into the tiles of a program, which are far smaller than those that Python runs."""
    seconds: float
    """About how long one core takes for the region."""
    flag: Array | None = None
    fallback: Callable[[], Backend] | None = None
    """If there is one, it computes the sums again whenever `flag` is raised."""


class Backend(NamedTuple):
    """One algorithm, set up for one layer and input. backends.py chooses among them."""

    name: str
    dtype: np.dtype
    compute: Callable[[Tile, Scratch, Array | None], Array]
    """`compute(tile, scratch, target)` returns a tile's values. If there is a `target` array, the backend may write
    them there and return it, which saves a copy."""
    max_tile: Shape
    """The shape of the largest tile that `compute` takes."""
    worker_bytes: int
    """The memory that one thread needs for such a tile."""
    channel_unit: int = 1
    """The number of channels in a tile must be a multiple of this."""
    kernels: Kernels | None = None

    def with_compute(self, compute: Callable[[Tile, Scratch, Array | None], Array]) -> Backend:
        """A copy that does more with its sums, in Python. It can no longer be a part of a program."""
        return self._replace(compute=compute, kernels=None)


def fill(out: Array, region: Tile, backend: Backend, finish: TileTransform | None = None) -> None:
    """Compute `region` of the output into `out`, an array of the region's shape."""

    def work(tile: Tile, scratch: Scratch) -> None:
        target = out[tile.within(region)]
        values = backend.compute(tile, scratch, target if target.dtype == backend.dtype else None)
        if finish:
            values = finish(values, tile)
        if values is not target:
            copy_into(target, values)

    workers.run(Tiling(region, backend.max_tile, backend.channel_unit), work, worker_bytes=backend.worker_bytes)


def without_axes(backend: Backend, axes: range) -> Backend:
    """Adapt a backend to an output that lacks some of its axes, which all have size 1."""

    def widened(tile: Tile) -> Tile:
        return Tile((*tile[: axes.start], *[range(1)] * len(axes), *tile[axes.start :]))

    def with_axes(array: Array) -> Array:
        return np.expand_dims(array, tuple(axes)) if array.ndim else array

    def narrowed[Item](by_axis: Sequence[Item]) -> tuple[Item, ...]:
        return (*by_axis[: axes.start], *by_axis[axes.stop :])

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        wide_target = None if target is None else with_axes(target)
        values = backend.compute(widened(tile), scratch, wide_target)
        return target if target is not None and values is wide_target else values.squeeze(tuple(axes))

    adapted = backend.with_compute(compute)._replace(max_tile=narrowed(backend.max_tile))
    kernels = backend.kernels
    if kernels is None:
        return adapted

    def run(tile: Tile, scratch: Scratch, out: Array, operations: Sequence[Any], flag: Array) -> None:
        wide = [operation._replace(operands=tuple(map(with_axes, operation.operands))) for operation in operations]
        kernels.run(widened(tile), scratch, with_axes(out), wide, flag)

    def items() -> list[Tile]:
        return [Tile(narrowed(tile)) for tile in kernels.items()]

    return adapted._replace(kernels=kernels._replace(run=run, items=items))


def elementwise_backend(values_of: Callable[[Tile], Array], shape: Shape, dtype: np.dtype, order: Shape) -> Backend:
    """Return a backend for work that has no window. Each of its tiles holds all channels."""

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        values = scratch.array("out", tile.shape, dtype, order) if target is None else target
        copy_into(values, values_of(tile))
        return values

    max_tile = tile_shape(shape, _ELEMENTWISE_TILE_CELLS, order, (1, shape[1]))
    return Backend("cell by cell", dtype, compute, max_tile, worker_bytes=2**24)


def copy(x: Readable, out: Array, finish: TileTransform | None = None) -> None:
    """Copy `x` into `out`, one tile at a time on all cores."""
    backend = elementwise_backend(lambda tile: x[tile.slices], x.shape, x.dtype.newbyteorder("="), memory_order(x))
    fill(out, Tile.whole(x.shape), backend, finish)


def stored(x: Readable, allocate: Allocate = in_memory, dtype: np.dtype | None = None) -> Array:
    """Return `x` as a NumPy array of this `dtype`. It is copied only if it is lazy or has another type."""
    if dtype is None:
        dtype = x.dtype.newbyteorder("=")
    if isinstance(x, np.ndarray) and x.dtype == dtype:
        return x
    out = empty_in_order(x.shape, dtype, memory_order(x), allocate)
    copy(x, out)
    return out


def without_overflow(
    backend_for: Callable[[PaddedInput], Backend],
    source: PaddedInput,
    needs: Callable[[Tile], Tile],
    gain: Callable[[], float],
) -> Backend:
    """Return `backend_for(source)`, guarded against float sums that overflow on the way to a result that fits.

    Such a tile is computed again with its input scaled down, so the backend must be linear in its input. `needs` gives
    the block of the input that a tile reads. No output may be more than `gain()` times the largest input.
    """
    backend = backend_for(source)

    def may_overflow(tile: Tile) -> bool:
        """Tell whether the input is large enough to overflow. Far more often, it just holds a NaN or an infinity."""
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
