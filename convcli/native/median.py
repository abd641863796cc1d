"""The median of a small window, by a sorting network: a fixed list of comparisons, made on whole vectors.

The padded patch is read as one long line, in which each tap lies at a fixed distance from the window's corner. So one
loop serves any rank and layout. It also computes the windows that wrap around an edge, and those are then dropped.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import reduce
from math import prod

import numpy as np

from convcli.engine.arrays import Array, Scratch, memory_order
from convcli.engine.backend import Backend, Kernels
from convcli.engine.patches import PaddedInput, PatchCells
from convcli.engine.tiles import Tile, Tiling, tile_shape
from convcli.native import tiles
from convcli.native.elementwise import copy
from convcli.native.llvm import Code, Memory, TableRows, Value, lanes_of
from convcli.native.operations import Operations
from convcli.native.program import kernel
from convcli.native.tables import cell_strides, check_bounds, grid_table, reach_of

_TILE_BYTES = 2**18
_SECONDS_PER_VECTOR = 3e-9  # for one tap


def forward(source: PaddedInput, region: Tile, min_channels: int) -> Backend:
    """Return a backend for windows in which every cell takes part. Of an even number, it takes the upper middle one."""
    geometry = source.geometry
    dtype = source.dtype
    order = memory_order(source.x)

    def run(tile: Tile, scratch: Scratch, out: Array, operations: Operations, flag: Array) -> None:
        cells: PatchCells = [(axis.cells(side),) for axis, side in zip(geometry, tile.sides, strict=True)]
        patch = tiles.read(source, tile, cells, scratch, order, channel_multiple=1)
        steps = (axis.dilation * step for axis, step in zip(geometry, cell_strides(patch)[2:], strict=True))
        taps = grid_table(geometry.size, tuple(steps))
        medians = scratch.array("medians", patch.shape, dtype, order)
        length = patch.size - taps.reach[1]
        check_bounds(patch, taps.reach, reach_of(length))
        check_bounds(medians, reach_of(length))
        _median_kernel(dtype, patch, medians, taps, length, count=geometry.taps, is_short=length < lanes_of(dtype))
        wanted = (
            slice(0, len(side) * axis.stride, axis.stride) for axis, side in zip(geometry, tile.sides, strict=True)
        )
        copy(out, medians[:, :, *wanted][*map(slice, tile.shape)], operations)

    # A tile is several windows long on each side, so that few medians are dropped.
    least = (1, min_channels, *(8 * axis.span for axis in geometry))
    max_tile = tile_shape(region.shape, _TILE_BYTES // dtype.itemsize, order, least)
    patch_sides = (len(axis.cells(range(side))) for axis, side in zip(geometry, max_tile[2:], strict=True))
    worker_bytes = 3 * dtype.itemsize * prod(max_tile[:2]) * prod(patch_sides)
    seconds = prod(region.shape) / lanes_of(dtype) * geometry.taps * _SECONDS_PER_VECTOR
    kernels = Kernels(run, lambda: Tiling(region, max_tile), seconds)
    return tiles.as_backend("sorting network", dtype, kernels, max_tile, worker_bytes, 1, order)


def _comparisons(count: int) -> Iterator[tuple[int, int]]:
    """Yield the pairs of places that Batcher's odd-even merge sort puts in order."""
    for merged in (2**power for power in range((count - 1).bit_length())):
        for distance in (merged >> power for power in range(merged.bit_length())):
            for start in range(distance % merged, count - distance, 2 * distance):
                for low in range(start, min(start + distance, count - distance)):
                    if low // (2 * merged) == (low + distance) // (2 * merged):
                        yield low, low + distance


def _middle(values: Sequence[Value]) -> Value:
    """Emit the part of the sorting network that the middle place depends on."""
    middle = len(values) // 2
    needed = {middle}
    steps = []
    for low, high in reversed(list(_comparisons(len(values)))):
        if low in needed or high in needed:
            steps.append((low, high, low in needed, high in needed))
            needed |= {low, high}
    places = list(values)
    for low, high, needs_low, needs_high in reversed(steps):
        a, b = places[low], places[high]
        places[low] = a.min(b) if needs_low else a
        places[high] = a.max(b) if needs_high else b
    return places[middle]


@kernel
def _median_kernel(
    code: Code, patch: Memory, medians: Memory, taps: TableRows, length: Value, *, count: int, is_short: bool
) -> None:
    # Integers are compared as signed ones. Adding half of their range, with wrap-around, keeps unsigned ones in order.
    half_range = -(2 ** (8 * code.dtype.itemsize - 1)) if code.dtype.kind == "u" else 0
    with code.one_lane() if is_short else nullcontext():
        for nominal_place in code.loop(0, length, code.lanes):
            place = nominal_place.min(length - code.lanes)  # The last vector overlaps the one before.
            cells = [(patch + place).vector(taps[code.index(tap)]) for tap in range(count)]
            if code.dtype.kind == "f":
                has_nan = reduce(Value.__or__, [cell.is_nan() for cell in cells])
                medians.store(place, has_nan.choose(code.constant(np.nan), _middle(cells)))
            else:
                medians.store(place, _middle([cell + half_range for cell in cells]) + half_range)
