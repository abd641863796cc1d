"""Counting where and how the actual values differ from the expected ones."""

from collections import Counter
from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from convcli.check.actual import Actual
from convcli.check.interval import Interval, difference, finite_abs
from convcli.check.tolerance import small_tiles
from convcli.engine import workers
from convcli.engine.arrays import Array, Scratch
from convcli.engine.tiles import Tile
from convcli.geometry import Shape

MAX_DISTINCT_ERRORS = 8
_MAP_SIZE = (8, 32)
_WORST_KEPT = 5
_VALUES_FOR_SURPRISE = 4096  # of each tile
_WORKER_BYTES = 2**25


class Difference(NamedTuple):
    """One value that differs."""

    size: float
    place: Shape
    """Its index, as (N, C, ...)."""
    expected: float
    actual: float | None
    """This is None for a simulator's x or z."""
    tolerance: float


class Differences:
    """Statistics of the values that differ, which are gathered a tile at a time. An error is actual minus expected."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.total = 0
        """How many values differ."""
        self.worst: list[Difference] = []

        # Of all values, whether they differ or not.
        self.largest_error = 0.0
        self.largest_expected = 0.0
        self.max_tolerance = 0.0
        self.min_tolerance = np.inf
        self.expected_signs: Counter[str] = Counter()
        """How many expected values are "positive" and how many "negative"."""

        # Of the values that differ.
        self.along_axes = [np.zeros(size, np.int64) for size in shape]
        """How many lie at each index of each axis."""
        self.in_interior = 0
        """How many lie where the window reads no padding."""
        self.counts: Counter[str] = Counter()
        """How many actual values are "above" or "below" the expected ones, "zero" or "undefined", and how many expected
        values are "positive" or "negative"."""
        self.has_fractional_errors = False
        self.integer_errors: Counter[float] = Counter()
        """How often each integer error occurs. Counting stops once there are more than `MAX_DISTINCT_ERRORS`."""
        self.error_bits = 0
        """The bitwise or of the sizes of all integer errors."""
        self.min_ratio = np.inf
        """The least of actual over expected."""
        self.max_ratio = -np.inf
        self.surprise = 0.0
        """About how many bits it takes to describe the errors."""

        plane = (1, 1, *shape[2:])[-2:]
        self._map_row, self._map_column = (
            np.arange(size) * min(size, map_size) // size for size, map_size in zip(plane, _MAP_SIZE, strict=True)
        )
        self._map_counts = np.zeros((self._map_row[-1] + 1, self._map_column[-1] + 1))

    @property
    def map(self) -> Array:
        """A coarse picture of the plane, with the share of values that differ in each of its areas."""
        cells_per_area = np.outer(np.bincount(self._map_row), np.bincount(self._map_column))
        planes = prod(self.shape) // cells_per_area.sum()
        return self._map_counts / cells_per_area / planes

    def add(self, tile: Tile, interior: Tile, interval: Interval, actual: Actual, wrong: Array) -> None:
        """Take in one tile, in which `wrong` marks the values that differ."""
        expected, tolerance = interval.values, interval.tolerance
        sizes = np.abs(difference(expected, actual.values))
        if not np.isfinite(sizes.max()):
            sizes = np.where(np.isfinite(sizes), sizes, np.where(wrong, np.inf, 0))
        if actual.known is not None:
            sizes = np.where(actual.known, sizes, 0)
        self.largest_error = max(self.largest_error, float(sizes.max()))
        self.largest_expected = max(self.largest_expected, float(finite_abs(expected).max()))
        self.max_tolerance = max(self.max_tolerance, float(tolerance.max()))
        self.min_tolerance = min(self.min_tolerance, float(tolerance.min()))
        self.expected_signs["positive"] += int(np.count_nonzero(expected > 0))
        self.expected_signs["negative"] += int(np.count_nonzero(expected < 0))
        if not wrong.any():
            return
        self._add_places(tile, interior, wrong)
        worst = _worst_in_tile(tile, np.where(wrong, sizes, -1), expected, actual, tolerance)
        self.worst = sorted([*self.worst, *worst], key=lambda candidate: -candidate.size)[:_WORST_KEPT]
        known_wrong = wrong if actual.known is None else wrong & actual.known
        if known_wrong.any():
            self._add_values(expected[known_wrong], actual.values[known_wrong], tolerance[known_wrong])

    def _add_places(self, tile: Tile, interior: Tile, wrong: Array) -> None:
        self.total += int(np.count_nonzero(wrong))
        per_plane = wrong.sum(tuple(range(2, wrong.ndim)))
        per_position = np.asarray(wrong.sum((0, 1)))
        for axis, counts in enumerate(self.along_axes):
            along = _sum_to_axis(per_plane, axis) if axis < 2 else _sum_to_axis(per_position, axis - 2)
            counts[tile.slices[axis]] += along

        rows, columns = (slice(None), slice(None), *tile.slices[2:])[-2:]
        areas = (self._map_row[rows, None] * self._map_counts.shape[1] + self._map_column[columns]).ravel()
        per_cell = per_position.reshape(-1, len(areas)).sum(0)
        self._map_counts += np.bincount(areas, per_cell, self._map_counts.size).reshape(self._map_counts.shape)

        unpadded = tuple(slice(max(0, side.start), max(0, side.stop)) for side in interior.within(tile)[2:])
        self.in_interior += int(per_position[unpadded].sum())

    def _add_values(self, expected: Array, actual: Array, tolerance: Array) -> None:
        errors = difference(actual, expected)
        masks = {
            "above": errors > 0,
            "below": errors < 0,
            "zero": actual == 0,
            "undefined": ~np.isfinite(actual),
            "positive": expected > 0,
            "negative": expected < 0,
        }
        for name, mask in masks.items():
            self.counts[name] += int(np.count_nonzero(mask))
        ratios = actual / expected.astype(np.float64)
        self.min_ratio = np.minimum(self.min_ratio, ratios.min())
        self.max_ratio = np.maximum(self.max_ratio, ratios.max())

        if (errors == np.rint(errors)).all() and np.abs(errors).max() < 2**63:
            self.error_bits |= int(np.bitwise_or.reduce(np.abs(errors).astype(np.int64)))
            if len(self.integer_errors) <= MAX_DISTINCT_ERRORS:
                distinct, counts = np.unique(errors, return_counts=True)
                enough = distinct[: MAX_DISTINCT_ERRORS + 1].tolist()
                self.integer_errors.update(dict(zip(enough, counts.tolist(), strict=False)))
        else:
            self.has_fractional_errors = True

        # A value that comes again, such as a relu's 0, is no further surprise.
        _, firsts = np.unique(actual[:_VALUES_FOR_SURPRISE], return_index=True)
        are_integers = (actual[firsts] == np.rint(actual[firsts])).all()
        resolution = np.maximum(tolerance[firsts], 1 if are_integers else 1e-300)
        bits = 1 + np.log2(1 + finite_abs(errors[firsts]) / resolution)
        self.surprise += float(bits.clip(0, 24).sum())


def count_differences(actual: Actual, interior: Tile, interval_of: Callable[[Tile], Interval]) -> Differences:
    """Compare every value. One that is unknown counts as different. `interior` is where no window reads padding."""
    differences = Differences(actual.values.shape)

    def compare(tile: Tile, scratch: Scratch) -> tuple[Tile, Interval, Actual, Array]:
        interval = interval_of(tile)
        part = actual.part(tile)
        right = interval.contains(part.values)
        if part.known is not None:
            right = right & part.known
        return tile, interval, part, ~right

    def collect(compared: tuple[Tile, Interval, Actual, Array]) -> None:
        tile, interval, part, wrong = compared
        differences.add(tile, interior, interval, part, wrong)

    workers.run(small_tiles(Tile.whole(differences.shape)), compare, collect, worker_bytes=_WORKER_BYTES)
    return differences


def first_difference(actual: Actual, interval_of: Callable[[Tile], Interval]) -> Shape | None:
    """The index of the first known value that differs, or None. The tiles after it are not computed."""

    def compare(tile: Tile, scratch: Scratch) -> Shape | None:
        wrong = actual.part(tile).outside(interval_of(tile))
        return _index_in_whole(tile, np.unravel_index(wrong.argmax(), wrong.shape)) if wrong.any() else None

    def collect(place: Shape | None) -> None:
        if place is not None:
            raise _DifferenceFound(place)

    try:
        workers.run(small_tiles(Tile.whole(actual.values.shape)), compare, collect, worker_bytes=_WORKER_BYTES)
    except _DifferenceFound as stop:
        return stop.place
    return None


class _DifferenceFound(Exception):
    """It stops the workers."""

    def __init__(self, place: Shape) -> None:
        self.place = place


def _worst_in_tile(tile: Tile, sizes: Array, expected: Array, actual: Actual, tolerance: Array) -> Iterator[Difference]:
    """The largest differences, in order. `sizes` is negative where a value is right, and is overwritten."""
    sizes = np.ascontiguousarray(sizes)
    for _ in range(_WORST_KEPT):
        index = np.unravel_index(sizes.argmax(), sizes.shape)
        if sizes[index] < 0:
            return
        is_known = actual.known is None or actual.known[index]
        value = actual.values[index].item() if is_known else None
        place = _index_in_whole(tile, index)
        yield Difference(sizes[index], place, expected[index].item(), value, tolerance[index].item())
        sizes[index] = -1


def _index_in_whole(tile: Tile, index_in_tile: tuple[np.intp, ...]) -> Shape:
    return tuple(side[offset] for side, offset in zip(tile, index_in_tile, strict=True))


def _sum_to_axis(counts: Array, axis: int) -> Array:
    """Sum over every axis but this one."""
    return counts.sum(tuple(other for other in range(counts.ndim) if other != axis))
