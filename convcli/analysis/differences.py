"""Counting where two results differ."""

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from convcli.engine import workers
from convcli.engine.arrays import Array, Scratch
from convcli.engine.tiles import PLANAR, Tile, Tiling, block
from convcli.geometry import Shape

MAP_SIZE = (8, 32)
_WORST = 5


class Difference(NamedTuple):
    size: float
    place: Shape
    """(N, C, H, W)."""
    ours: float
    theirs: float


class Differences(NamedTuple):
    total: int
    worst: list[Difference]
    per_channel: Array
    per_image: Array
    interior: int
    """How many lie where the window reads no padding."""
    map: Array
    """The share of values that differ in each area of the plane."""


def tally(theirs: Array, interior: Tile, mismatches: Callable[[Tile], tuple[Array, Array]]) -> Differences:
    """`mismatches` gives our values for a tile, and which of theirs are wrong."""
    shape = theirs.shape
    areas = [np.arange(size) * min(size, most) // size for size, most in zip(shape[2:], MAP_SIZE, strict=True)]
    per_plane, per_area = np.zeros(shape[:2], int), np.zeros([area[-1] + 1 for area in areas])
    worst: list[Difference] = []
    inside = 0

    def work(tile: Tile, scratch: Scratch) -> tuple[Tile, Array, Array, list[Difference]] | None:
        ours, wrong = mismatches(tile)
        return (
            (tile, wrong.sum((2, 3)), wrong.sum((0, 1)), list(_worst(tile, ours, theirs[tile.slices], wrong)))
            if wrong.any()
            else None
        )

    def collect(found: tuple[Tile, Array, Array, list[Difference]] | None) -> None:
        nonlocal inside
        if found:
            tile, planes, positions, candidates = found
            per_plane[tile.slices[:2]] += planes
            down, across = (area[cells] for area, cells in zip(areas, tile.slices[2:], strict=True))
            per_area.ravel()[:] += np.bincount(
                (down[:, None] * per_area.shape[1] + across).ravel(), positions.ravel(), per_area.size
            )
            inside += int(
                positions[
                    tuple(slice(max(0, part.start), max(0, part.stop)) for part in interior.within(tile)[2:])
                ].sum()
            )
            worst[:] = sorted(worst + candidates, key=lambda each: -each.size)[:_WORST]

    tiles = Tiling(Tile.whole(shape), block(shape, 2**18, PLANAR, (1, shape[1], 128, 1)))
    workers.run(tiles, work, collect, worker_bytes=2**25)
    share = per_area / np.outer(*map(np.bincount, areas)) / prod(shape[:2])
    return Differences(int(per_plane.sum()), worst, per_plane.sum(0), per_plane.sum(1), inside, share)


def _worst(tile: Tile, ours: Array, theirs: Array, wrong: Array) -> Iterator[Difference]:
    sizes = np.where(wrong, np.abs(np.subtract(ours, theirs, dtype=np.float64, order="C")), -1)
    for _ in range(min(_WORST, int(wrong.sum()))):
        place = np.unravel_index(sizes.argmax(), sizes.shape)
        index = tuple(cells[offset] for cells, offset in zip(tile, place, strict=True))
        yield Difference(np.nan_to_num(sizes[place], nan=np.inf), index, ours[place].item(), theirs[place].item())
        sizes[place] = -1
