"""Counting where two results differ."""

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from convcli.analysis.reference import tiles_of
from convcli.engine import workers
from convcli.engine.arrays import Array, Scratch
from convcli.engine.tiles import Tile
from convcli.geometry import Shape

MAP_SIZE = (8, 32)
_WORST = 5


class Difference(NamedTuple):
    size: float
    place: Shape
    """(N, C, H, W)."""
    ours: float
    theirs: float
    tolerance: float


class Differences(NamedTuple):
    total: int
    worst: list[Difference]
    per_channel: Array
    per_image: Array
    interior: int
    """How many lie where the window reads no padding."""
    map: Array
    """The share of values that differ in each area of the plane."""
    largest: float
    """The largest difference, allowed or not."""
    tolerance: float
    """The largest that is allowed anywhere."""


def gap(a: Array, b: Array) -> Array:
    """a - b in float64. Between near values it is exact, even for integers that no float can hold."""
    (a, a_rest), (b, b_rest) = _split(a), _split(b)
    difference = np.subtract(a, b, dtype=np.float64)
    return difference if a_rest is b_rest else difference + (a_rest - b_rest)


def _split(values: Array) -> tuple[Array, Array | int]:
    if values.dtype.kind == "f" or values.itemsize < 8:
        return values, 0
    rest = values & 2047
    return values - rest, rest.astype(np.float64)


def tally(theirs: Array, interior: Tile, compare: Callable[[Tile], tuple[Array, Array, Array]]) -> Differences:
    """`compare` gives our values for a tile, their tolerances, and which of theirs are wrong."""
    shape = theirs.shape
    areas = [np.arange(size) * min(size, most) // size for size, most in zip(shape[2:], MAP_SIZE, strict=True)]
    per_plane, per_area = np.zeros(shape[:2], int), np.zeros([area[-1] + 1 for area in areas])
    worst: list[Difference] = []
    inside, largest, tolerance = 0, 0.0, 0.0

    def work(tile: Tile, scratch: Scratch) -> tuple[Tile, Array, float, float, list[Difference]]:
        (ours, allowed, wrong), own = compare(tile), theirs[tile.slices]
        sizes = np.abs(gap(ours, own))
        if not np.isfinite(sizes.max()):
            sizes = np.where(np.isfinite(sizes), sizes, np.where(wrong, np.inf, 0))
        found = list(_worst(tile, np.where(wrong, sizes, -1), ours, own, allowed)) if wrong.any() else []
        return tile, wrong, float(sizes.max()), float(allowed.max()), found

    def collect(outcome: tuple[Tile, Array, float, float, list[Difference]]) -> None:
        nonlocal inside, largest, tolerance
        tile, wrong, size, allowed, found = outcome
        largest, tolerance = max(largest, size), max(tolerance, allowed)
        if found:
            per_plane[tile.slices[:2]] += wrong.sum((2, 3))
            positions = wrong.sum((0, 1))
            down, across = (area[cells] for area, cells in zip(areas, tile.slices[2:], strict=True))
            numbers = (down[:, None] * per_area.shape[1] + across).ravel()
            per_area.ravel()[:] += np.bincount(numbers, positions.ravel(), per_area.size)
            unpadded = tuple(slice(max(0, part.start), max(0, part.stop)) for part in interior.within(tile)[2:])
            inside += int(positions[unpadded].sum())
            worst[:] = sorted(worst + found, key=lambda each: -each.size)[:_WORST]

    workers.run(tiles_of(Tile.whole(shape)), work, collect, worker_bytes=2**25)
    share = per_area / np.outer(*map(np.bincount, areas)) / prod(shape[:2])
    total = int(per_plane.sum())
    return Differences(total, worst, per_plane.sum(0), per_plane.sum(1), inside, share, largest, tolerance)


def _worst(tile: Tile, sizes: Array, ours: Array, theirs: Array, allowed: Array) -> Iterator[Difference]:
    """`sizes` is negative where a value is right."""
    sizes = np.ascontiguousarray(sizes)
    for _ in range(_WORST):
        place = np.unravel_index(sizes.argmax(), sizes.shape)
        if sizes[place] < 0:
            return
        index = tuple(cells[offset] for cells, offset in zip(tile, place, strict=True))
        yield Difference(sizes[place], index, ours[place].item(), theirs[place].item(), allowed[place].item())
        sizes[place] = -1
