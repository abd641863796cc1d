"""Counting where and how two results differ."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from math import prod
from typing import NamedTuple

import numpy as np

from convcli.check.interval import Interval, finite_size, gap
from convcli.check.reference import tiles_of
from convcli.check.theirs import Laid
from convcli.engine import workers
from convcli.engine.arrays import Array, Scratch
from convcli.engine.tiles import Tile
from convcli.geometry import Shape

MAP_SIZE = (8, 32)
MOST_STEPS = 8
_WORST = 5
_MOST_WEIGHED = 4096


class Difference(NamedTuple):
    size: float
    place: Shape
    """(N, C, ...)."""
    ours: float
    theirs: float | None
    """None for a simulator's x or z."""
    tolerance: float


class Differences:
    """It grows a tile at a time."""

    def __init__(self, shape: Shape) -> None:
        self.shape, self.total = shape, 0
        self.worst: list[Difference] = []
        self.along = [np.zeros(size, np.int64) for size in shape]
        """How many differ at each index of each axis."""
        self.interior = 0
        """How many lie where the window reads no padding."""
        self.largest = self.tolerance = self.largest_value = 0.0
        """The largest difference, allowed or not; the largest that is allowed; and the largest of our values."""
        self.least_tolerance = np.inf
        self.counts: Counter[str] = Counter()
        """Of the differing values: those that are `above` ours, or `undefined`, and where ours are `negative`, ..."""
        self.steps: Counter[float] = Counter()
        """How often each whole difference occurs, until there are many kinds."""
        self.common_bits = 0
        """The bitwise or of all differences, or 1 if one is not whole."""
        self.ratios = (np.inf, -np.inf)
        """The least and the greatest of theirs over ours."""
        self.surprise = 0.0
        """About how many bits it takes to say by how much some of them differ."""
        plane = (1, 1, *shape[2:])[-2:]
        self._areas = [np.arange(size) * min(size, most) // size for size, most in zip(plane, MAP_SIZE, strict=True)]
        self._per_area = np.zeros([area[-1] + 1 for area in self._areas])

    @property
    def map(self) -> Array:
        """The share of values that differ in each area of the plane."""
        cells = np.outer(*map(np.bincount, self._areas))
        return self._per_area / cells / (prod(self.shape) // cells.sum())

    def add(self, tile: Tile, interior: Tile, interval: Interval, theirs: Laid, wrong: Array) -> None:
        sizes, allowed = np.abs(gap(interval.values, theirs.values)), interval.tolerance
        if not np.isfinite(sizes.max()):
            sizes = np.where(np.isfinite(sizes), sizes, np.where(wrong, np.inf, 0))
        if theirs.known is not None:
            sizes = np.where(theirs.known, sizes, 0)
        self.largest, self.tolerance = max(self.largest, float(sizes.max())), max(self.tolerance, float(allowed.max()))
        self.least_tolerance = min(self.least_tolerance, float(allowed.min()))
        self.largest_value = max(self.largest_value, float(finite_size(interval.values).max()))
        self.counts["positive of all"] += int(np.count_nonzero(interval.values > 0))
        self.counts["negative of all"] += int(np.count_nonzero(interval.values < 0))
        if not wrong.any():
            return
        self._add_places(tile, interior, wrong)
        found = _worst(tile, np.where(wrong, sizes, -1), interval.values, theirs, allowed)
        self.worst = sorted([*self.worst, *found], key=lambda each: -each.size)[:_WORST]
        given = wrong if theirs.known is None else wrong & theirs.known
        self._add_values(interval.values[given], theirs.values[given], allowed[given])

    def _add_places(self, tile: Tile, interior: Tile, wrong: Array) -> None:
        self.total += int(np.count_nonzero(wrong))
        per_plane, positions = wrong.sum(tuple(range(2, wrong.ndim))), np.asarray(wrong.sum((0, 1)))
        for axis, counts in enumerate(self.along):
            part, own = (per_plane, axis) if axis < 2 else (positions, axis - 2)
            counts[tile.slices[axis]] += part.sum(tuple(other for other in range(part.ndim) if other != own))
        in_plane = (slice(None), slice(None), *tile.slices[2:])[-2:]
        down, across = (area[cells] for area, cells in zip(self._areas, in_plane, strict=True))
        numbers = (down[:, None] * self._per_area.shape[1] + across).ravel()
        self._per_area.ravel()[:] += np.bincount(
            numbers, positions.reshape(-1, len(numbers)).sum(0), self._per_area.size
        )
        unpadded = tuple(slice(max(0, part.start), max(0, part.stop)) for part in interior.within(tile)[2:])
        self.interior += int(positions[unpadded].sum())

    def _add_values(self, ours: Array, theirs: Array, allowed: Array) -> None:
        steps = gap(theirs, ours)
        marks = {
            "above": steps > 0,
            "below": steps < 0,
            "positive": ours > 0,
            "negative": ours < 0,
            "zero": theirs == 0,
        }
        for name, marked in (marks | {"undefined": ~np.isfinite(theirs)}).items():
            self.counts[name] += int(np.count_nonzero(marked))
        if not steps.size:
            return
        ratios = theirs / ours.astype(np.float64)
        self.ratios = np.minimum(self.ratios[0], ratios.min()), np.maximum(self.ratios[1], ratios.max())
        is_integer_valued = (steps == np.rint(steps)).all() and np.abs(steps).max() < 2**63
        self.common_bits |= int(np.bitwise_or.reduce(np.abs(steps).astype(np.int64))) if is_integer_valued else 1
        if not is_integer_valued:
            self.counts["fractional"] += 1
        elif len(self.steps) <= MOST_STEPS:
            values, counts = np.unique(steps, return_counts=True)
            self.steps.update(dict(zip(values[: MOST_STEPS + 1].tolist(), counts.tolist(), strict=False)))
        # A value that comes again, such as a relu's 0, is no further surprise.
        first = np.unique(theirs[:_MOST_WEIGHED], return_index=True)[1]
        grain = np.maximum(allowed[first], 1 if (theirs[first] == np.rint(theirs[first])).all() else 1e-300)
        self.surprise += float((1 + np.log2(1 + finite_size(steps[first]) / grain)).clip(0, 24).sum())


def tally(theirs: Laid, interior: Tile, expected: Callable[[Tile], Interval]) -> Differences:
    """`interior` is where no window reads padding. A value that the file does not give differs."""
    found = Differences(theirs.values.shape)

    def work(tile: Tile, scratch: Scratch) -> tuple[Tile, Tile, Interval, Laid, Array]:
        interval, own = expected(tile), theirs.part(tile)
        right = interval.holds(own.values)
        return tile, interior, interval, own, ~(right if own.known is None else right & own.known)

    workers.run(tiles_of(Tile.whole(found.shape)), work, lambda outcome: found.add(*outcome), worker_bytes=2**25)
    return found


class _Found(Exception):
    pass


def first_difference(theirs: Laid, expected: Callable[[Tile], Interval]) -> Shape | None:
    places: list[Shape] = []

    def work(tile: Tile, scratch: Scratch) -> Shape | None:
        wrong = theirs.part(tile).misfits(expected(tile))
        return _place(tile, np.unravel_index(wrong.argmax(), wrong.shape)) if wrong.any() else None

    def collect(place: Shape | None) -> None:
        if place is not None:
            places.append(place)
            raise _Found

    with suppress(_Found):
        workers.run(tiles_of(Tile.whole(theirs.values.shape)), work, collect, worker_bytes=2**25)
    return places[0] if places else None


def _place(tile: Tile, offsets: tuple[np.intp, ...]) -> Shape:
    return tuple(cells[offset] for cells, offset in zip(tile, offsets, strict=True))


def _worst(tile: Tile, sizes: Array, ours: Array, theirs: Laid, allowed: Array) -> Iterator[Difference]:
    """`sizes` is negative where a value is right."""
    sizes = np.ascontiguousarray(sizes)
    for _ in range(_WORST):
        place = np.unravel_index(sizes.argmax(), sizes.shape)
        if sizes[place] < 0:
            return
        value = theirs.values[place].item() if theirs.known is None or theirs.known[place] else None
        yield Difference(sizes[place], _place(tile, place), ours[place].item(), value, allowed[place].item())
        sizes[place] = -1
