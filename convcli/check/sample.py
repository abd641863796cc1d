"""The evidence that guides the search for a cause.

A `Sample` holds a few expected values under some changes, beside the actual ones. It shows what is worth trying, and
proves nothing. Among thousands of computations one may fit by chance, so `max_cost` and `is_convincing` say when a fit
means something.
"""

from functools import cached_property
from math import inf, lgamma, log, log2, prod

import numpy as np

from convcli.check.actual import ActualFile
from convcli.check.change import Changes
from convcli.check.comparison import Comparison
from convcli.check.differences import Difference, Differences
from convcli.check.interval import Interval
from convcli.engine.arrays import Array
from convcli.engine.tiles import Tile
from convcli.geometry import Shape

_PROBED_WHOLE_UP_TO = 2**11
_NEAR = 2**-6  # as a share of the largest value
_LINE_PENALTY = 0.2  # in bits per value
_LUCK = 3  # Among many wrong samples of n values, the best comes this / sqrt(n) nearer by chance.

_MAX_COST = 5.5
_BITS_PER_COST = 4
_SPARE_BITS = 2
_BITS_OF_A_CONSTANT = 6.4  # This is enough for one common bug.
_SATURATED_VALUES = (-1, 0, 1, 6)  # Activations end at these values, so they are no surprise.
_FLOAT_RESOLUTION = 2**-20
_MAX_COUNTED = 2**20
_VALUES_PER_FITTED_NUMBER = 8
_MAX_UNDECIDED_SHARE = 0.6


def choose_probes(shape: Shape, suspects: list[Shape]) -> list[Tile]:
    """Choose the blocks that a sample looks at.

    A small result is taken whole. Of a larger one, there is a block around each suspect index, or else in the middle,
    and one in the first corner.
    """
    if prod(shape) <= _PROBED_WHOLE_UP_TO:
        return [Tile.whole(shape)]
    images, channels, *sides = shape
    long_sides = sum(side > 1 for side in sides)
    width = round(max(9, 256 // channels) ** (1 / max(1, long_sides)))
    images_per_probe = 1 if sides else 16
    middle = (0, 0, *(side // 2 for side in sides))
    corner = (0,) * len(shape)
    centres = [suspect for suspect in suspects if len(suspect) == len(shape)] or [middle]
    probes = []
    for image, _, *centre in [*centres, corner]:
        first_image = min(image, images - 1)
        block = [range(first_image, min(first_image + images_per_probe, images)), range(channels)]
        for index, side in zip(centre, sides, strict=True):
            start = max(0, min(index - width // 2, side - width))
            block.append(range(start, min(start + width, side)))
        probes.append(Tile(block))
    return list(dict.fromkeys(probes))


class Sample:
    """The values in a few probes under some changes. `expected`, `actual` and the masks have a row for each channel."""

    def __init__(self, comparison: Comparison, changes: Changes, probes: dict[Tile, Array]) -> None:
        """`comparison` already has those of the changes that recompute, and `probes` holds its values in each block."""
        self.comparison = comparison
        self.changes = changes
        self.probes = probes
        self.file = comparison.file
        self.whole_actual = comparison.actual(changes) if probes else None
        """All of the file, read as the changes say."""

    @property
    def fits_file(self) -> bool:
        """Whether the result has the file's shape under these changes, so that there are actual values."""
        return self.whole_actual is not None

    @cached_property
    def expected(self) -> Array:
        if not self.probes:
            return np.zeros((0, 0))
        blocks = [
            self.comparison.finish(Interval.exactly(values), tile, self.changes).values
            for tile, values in self.probes.items()
        ]
        expected = _row_per_channel(blocks).astype(np.float64)
        return self._on_best_line(expected, None) if self.comparison.is_stretched and self.fits_file else expected

    @cached_property
    def actual(self) -> Array:
        assert self.whole_actual is not None
        return _row_per_channel([self.whole_actual.values[tile.slices] for tile in self.probes]).astype(np.float64)

    @cached_property
    def known(self) -> Array:
        """A mask of the values that the file really gives."""
        if self.whole_actual is None or self.whole_actual.known is None:
            return np.ones(self.actual.shape, bool)
        return _row_per_channel([self.whole_actual.known[tile.slices] for tile in self.probes])

    @cached_property
    def usable(self) -> Array:
        """A mask of the values that are known, and finite on both sides."""
        return self.known & np.isfinite(self.expected + self.actual)

    @cached_property
    def expects_integers(self) -> bool:
        return bool((self.expected == np.rint(self.expected)).all())

    @cached_property
    def largest_actual(self) -> float:
        return float(np.abs(self.actual, where=self.usable, out=np.zeros(self.actual.shape)).max())

    @cached_property
    def abs_errors(self) -> Array:
        return np.where(self.usable, np.abs(self.expected - self.actual), 0)

    @property
    def is_near(self) -> bool:
        return bool(np.median(self.abs_errors) <= _NEAR * self.largest_actual + 0.05)

    @cached_property
    def distance(self) -> float:
        """How badly the expected values predict the actual ones. It is 0 if they are no help, and negative if they are.

        This is the bits per value that describe the actual values given the expected ones, minus the bits without them.
        A straight line for each channel makes up for many bugs, so it may be used too, at a penalty.
        """
        if not self.fits_file or self.usable.sum() < self.known.sum() / 4 or not self.usable.any():
            return np.inf
        axis = 1 if self.expected.shape[1] >= 8 else None  # With fewer values, all channels share one line.
        centred = self.actual - self.actual.mean(axis, keepdims=True)
        bits_without = min(self._bits(self.actual), self._bits(centred))
        errors_from_line = self._on_best_line(self.expected, axis) - self.actual
        bits_with = min(self._bits(self.abs_errors), _LINE_PENALTY + self._bits(errors_from_line))
        return min(0, bits_with - bits_without + _LUCK / np.sqrt(self.usable.sum()))

    def position_in_file(self, flat_index: int) -> int:
        """Which of the file's words should hold the value at this flat index of `expected`."""
        channel, column = divmod(flat_index, self.expected.shape[1])
        for tile in self.probes:
            columns = prod(tile.shape) // tile.shape[1]
            if column < columns:
                break
            column -= columns
        image, *cells = np.unravel_index(column, (tile.shape[0], *tile.shape[2:]))
        place = tuple(side[offset] for side, offset in zip(tile, (image, channel, *cells), strict=True))
        axes = next((change.axes for change in self.changes if change.axes), "")
        comparison = self.comparison
        return int(
            np.ravel_multi_index(comparison.to_user_axes(place, axes), comparison.to_user_axes(comparison.shape, axes))
        )

    def _bits(self, values: Array) -> float:
        """The mean number of bits that these values have at the file's resolution."""
        resolution = 0.5 if self.file.is_integer_valued else 4e-6 * self.largest_actual + 1e-300
        return float(np.log2(1 + np.abs(values[self.usable]) / resolution).mean())

    def _on_best_line(self, expected: Array, axis: int | None) -> Array:
        """Scale and shift the expected values to come nearest to the actual ones, by least squares along an axis."""
        usable = self.known & np.isfinite(expected + self.actual)

        def total(values: Array) -> Array:
            return values.sum(axis, keepdims=True)

        count = np.maximum(total(usable), 1)
        expected = np.where(usable, expected, 0)
        actual = np.where(usable, self.actual, 0)
        centred = (expected - total(expected) / count) * usable
        slope = total(centred * actual) / (total(centred**2) + 1e-300)
        return total(actual) / count + slope * centred


def _row_per_channel(blocks: list[Array]) -> Array:
    return np.concatenate([block.swapaxes(0, 1).reshape(block.shape[1], -1) for block in blocks], 1)


# Telling a real fit from chance.


def max_cost(comparison: Comparison, differences: Differences | None) -> float:
    """How far-fetched a cause may be. The harder it is to reproduce the file by chance, the higher this limit.

    The evidence is counted in bits, and is no more than the file itself holds, or than its differences do.
    """
    file = comparison.file
    low, high = file.extent
    if low == high:  # Almost anything can give a constant, and even more can give zeros.
        bits = _BITS_OF_A_CONSTANT if low else 0.0
    elif differences is None:
        bits = _bits_of_file(file, 0)
    else:
        wrong_and_right = np.array([differences.total, prod(differences.shape) - differences.total])
        bits_of_differences = differences.surprise + _bits_of_arrangement(wrong_and_right)
        bits = min(bits_of_differences, _bits_of_file(file, differences.min_tolerance))
    # Each layer multiplies the number of changes that are tried.
    bits_per_cost = _BITS_PER_COST + log2(len(comparison.network.layers) or 1)
    return min(_MAX_COST, (bits - _SPARE_BITS) / bits_per_cost)


def is_convincing(sample: Sample, intervals: list[Interval], differences: Differences | None) -> bool:
    """Whether it means something that a sample's actual values lie in the `intervals` that its changes allow."""
    comparison, changes = sample.comparison, sample.changes
    fitted_numbers = sum(change.fitted_numbers for change in changes)
    if fitted_numbers and _VALUES_PER_FITTED_NUMBER * fitted_numbers > _independent_values(sample):
        return False

    # An effect or another rounding may widen the intervals until they accept either of two integers.
    may_widen = any(change.effect or "rounding" in change.settings for change in changes)
    if may_widen and comparison.file.is_integer_valued:
        undecided_share = np.mean([(interval.tolerance >= 1).mean() for interval in intervals])
        if undecided_share > _MAX_UNDECIDED_SHARE:
            return comparison.rules.has_user_tolerance

    if differences is None:
        return True
    skipped_words = max((abs(change.lag or 0) for change in changes), default=0)
    if differences.total <= 2 * skipped_words:  # All that differs might be among those words.
        return False
    if differences.shape != comparison.shape or any(change.axes or change.lag for change in changes):
        return True
    return any(_rejects_original(sample, difference) for difference in differences.worst)


def _bits_of_file(file: ActualFile, tolerance: float) -> float:
    """About how many bits it takes to describe the file's values. A saturated softmax has almost none."""
    words = file.words
    if words.size > _MAX_COUNTED:
        return inf
    values = words[np.isfinite(words)].astype(np.float64)
    if not values.size:
        return _BITS_OF_A_CONSTANT
    resolution = 2 * tolerance + (1 if file.is_integer_valued else _FLOAT_RESOLUTION * np.abs(values).max())
    levels, counts = np.unique(np.rint(values / resolution), return_counts=True)
    type_limits = [] if words.dtype.kind == "f" else [np.iinfo(words.dtype).min, np.iinfo(words.dtype).max]
    saturated_levels = np.rint(np.array([*_SATURATED_VALUES, *type_limits], np.float64) / resolution)
    distances = np.abs(levels[:, None] - saturated_levels).min(1)
    # Many changes move a lone peak, and one of them will put it in the right place.
    return np.log2(1 + distances).sum() + max(0, _bits_of_arrangement(counts) - log2(values.size))


def _bits_of_arrangement(counts: Array) -> float:
    """The logarithm of the number of ways to arrange so many things of each kind."""
    return (lgamma(counts.sum() + 1) - sum(lgamma(count + 1) for count in counts[counts > 1].tolist())) / log(2)


def _rejects_original(sample: Sample, difference: Difference) -> bool:
    """Whether the changes rule out the value that was expected without them. If not, they have explained nothing."""
    if difference.actual is None or (sample.file.is_integer_valued and difference.expected % 1):
        return True
    pixel = Tile.at(difference.place).with_channels(range(sample.comparison.shape[1]))
    interval = sample.comparison.probe(pixel, sample.changes)
    channel = difference.place[1]
    return not interval.contains(np.array(difference.expected))[0, channel].item()


def _independent_values(sample: Sample) -> int:
    """How many values there are to test fitted numbers on. Repeats of a few distinct values count for little."""
    distinct = len(np.unique(sample.actual[sample.known]))
    if distinct >= 32:
        return prod(sample.comparison.shape)
    return min(distinct**2 // 2, int(sample.known.sum()))
