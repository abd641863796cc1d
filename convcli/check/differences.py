"""Counting where two results differ."""

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from convcli.check.reference import tiles_of
from convcli.check.span import Span, gap
from convcli.engine import workers
from convcli.engine.arrays import Array, Scratch
from convcli.engine.tiles import Tile
from convcli.geometry import Shape

MAP_SIZE = (8, 32)
_WORST = 5


class Difference(NamedTuple):
    size: float
    place: Shape
    """(N, C, ...)."""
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


def tally(theirs: Array, interior: Tile, expected: Callable[[Tile], Span]) -> Differences:
    """`interior` is where no window reads padding."""
    shape, plane = theirs.shape, (1, 1, *theirs.shape[2:])[-2:]
    areas = [np.arange(size) * min(size, most) // size for size, most in zip(plane, MAP_SIZE, strict=True)]
    per_plane, per_area = np.zeros(shape[:2], int), np.zeros([area[-1] + 1 for area in areas])
    worst: list[Difference] = []
    inside, largest, tolerance = 0, 0.0, 0.0

    def work(tile: Tile, scratch: Scratch) -> tuple[Tile, Array, float, float, list[Difference]]:
        span, own = expected(tile), theirs[tile.slices]
        wrong, sizes, allowed = ~span.holds(own), np.abs(gap(span.values, own)), span.tolerance
        if not np.isfinite(sizes.max()):
            sizes = np.where(np.isfinite(sizes), sizes, np.where(wrong, np.inf, 0))
        found = list(_worst(tile, np.where(wrong, sizes, -1), span.values, own, allowed)) if wrong.any() else []
        return tile, wrong, float(sizes.max()), float(allowed.max()), found

    def collect(outcome: tuple[Tile, Array, float, float, list[Difference]]) -> None:
        nonlocal inside, largest, tolerance
        tile, wrong, size, allowed, found = outcome
        largest, tolerance = max(largest, size), max(tolerance, allowed)
        if found:
            per_plane[tile.slices[:2]] += wrong.sum(tuple(range(2, wrong.ndim)))
            positions = np.asarray(wrong.sum((0, 1)))
            in_plane = (slice(None), slice(None), *tile.slices[2:])[-2:]
            down, across = (area[cells] for area, cells in zip(areas, in_plane, strict=True))
            numbers = (down[:, None] * per_area.shape[1] + across).ravel()
            per_area.ravel()[:] += np.bincount(numbers, positions.reshape(-1, len(numbers)).sum(0), per_area.size)
            unpadded = tuple(slice(max(0, part.start), max(0, part.stop)) for part in interior.within(tile)[2:])
            inside += int(positions[unpadded].sum())
            worst[:] = sorted(worst + found, key=lambda each: -each.size)[:_WORST]

    workers.run(tiles_of(Tile.whole(shape)), work, collect, worker_bytes=2**25)
    share = per_area / np.outer(*map(np.bincount, areas)) / (prod(shape) // prod(plane))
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
