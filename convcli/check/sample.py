"""A few of our values under some changes, beside theirs. It shows what is worth trying, and proves nothing."""

from functools import cached_property
from math import inf, lgamma, log, log2, prod

import numpy as np

from convcli.check.change import Changes
from convcli.check.comparison import Comparison
from convcli.check.differences import Difference, Differences
from convcli.check.interval import Interval
from convcli.check.theirs import File
from convcli.engine.arrays import Array
from convcli.engine.tiles import Tile
from convcli.geometry import Shape

_WHOLE_UP_TO = 2**11
_NEAR = 2**-6
_FEE = 0.2  # bits a value
_LUCK = 3  # Among many wrong samples of n values, the best comes this / sqrt(n) nearer by chance.


def probes_of(shape: Shape, suspects: list[Shape]) -> list[Tile]:
    """All of a small result. Else blocks around known differences, or in the middle, and in the first corner."""
    _, channels, *sides = shape
    if prod(shape) <= _WHOLE_UP_TO:
        return [Tile.whole(shape)]
    reach = round(max(9, 256 // channels) ** (1 / max(1, sum(side > 1 for side in sides))))
    middle, probes = (0, 0, *(side // 2 for side in sides)), []
    for image, _, *centre in [*([each for each in suspects if len(each) == len(shape)] or [middle]), (0,) * len(shape)]:
        starts = [max(0, min(place - reach // 2, side - reach)) for place, side in zip(centre, sides, strict=True)]
        cells = (range(side)[start : start + reach] for start, side in zip(starts, sides, strict=True))
        first = min(image, shape[0] - 1)
        probes.append(Tile((range(shape[0])[first : first + (1 if sides else 16)], range(channels), *cells)))
    return list(dict.fromkeys(probes))


def _by_channel(blocks: list[Array]) -> Array:
    return np.concatenate([block.swapaxes(0, 1).reshape(block.shape[1], -1) for block in blocks], 1)


class Sample:
    """`ours` and `theirs` have a row for each channel."""

    def __init__(self, comparison: Comparison, changes: Changes, computed: dict[Tile, Array]) -> None:
        """`comparison` holds the changes that are recomputed, and `computed` is its values in each probe."""
        self.comparison, self.changes, self.computed, self.file = comparison, changes, computed, comparison.file
        self.laid = comparison.theirs(changes) if computed else None
        self.has_theirs = self.laid is not None

    @cached_property
    def ours(self) -> Array:
        intervals = [
            self.comparison.after(Interval.exactly(each), tile, self.changes) for tile, each in self.computed.items()
        ]
        ours = (
            _by_channel([interval.values for interval in intervals]).astype(np.float64)
            if intervals
            else np.zeros((0, 0))
        )
        return self._fitted(ours, None) if self.comparison.is_stretched and self.has_theirs else ours

    @cached_property
    def theirs(self) -> Array:
        assert self.laid is not None
        return _by_channel([self.laid.values[tile.slices] for tile in self.computed]).astype(np.float64)

    @cached_property
    def known(self) -> Array:
        if self.laid is None or self.laid.known is None:
            return np.ones(self.theirs.shape, bool)
        return _by_channel([self.laid.known[tile.slices] for tile in self.computed])

    @cached_property
    def usable(self) -> Array:
        return self.known & np.isfinite(self.ours + self.theirs)

    @cached_property
    def is_integer_valued(self) -> bool:
        return bool((self.ours == np.rint(self.ours)).all())

    @cached_property
    def size(self) -> float:
        return float(np.abs(self.theirs, where=self.usable, out=np.zeros(self.theirs.shape)).max())

    @cached_property
    def gaps(self) -> Array:
        return np.where(self.usable, np.abs(self.ours - self.theirs), 0)

    @property
    def is_near(self) -> bool:
        return bool(np.median(self.gaps) <= _NEAR * self.size + 0.05)

    @cached_property
    def distance(self) -> float:
        """The bits a value that it takes to tell theirs, given ours, less those that it takes without. At most 0.

        A straight line for each channel mends many faults, for a fee.
        """
        if not self.has_theirs or self.usable.sum() < self.known.sum() / 4 or not self.usable.any():
            return np.inf
        axis = 1 if self.ours.shape[1] >= 8 else None
        blind = min(self.bits(self.theirs), self.bits(self.theirs - self.theirs.mean(axis, keepdims=True)))
        informed = min(self.bits(self.gaps), _FEE + self.bits(self._fitted(self.ours, axis) - self.theirs))
        return min(0, informed - blind + _LUCK / np.sqrt(self.usable.sum()))

    def bits(self, gaps: Array) -> float:
        grain = 0.5 if self.file.is_integer_valued else 4e-6 * self.size + 1e-300
        return float(np.log2(1 + np.abs(gaps[self.usable]) / grain).mean())

    def word_number(self, index: int) -> int:
        """Where the file should hold the value at a flat index of `ours`."""
        channel, column = divmod(index, self.ours.shape[1])
        for tile in self.computed:
            if column < (count := prod(tile.shape) // tile.shape[1]):
                break
            column -= count
        image, *cells = np.unravel_index(column, (tile.shape[0], *tile.shape[2:]))
        place = tuple(side[own] for side, own in zip(tile, (image, channel, *cells), strict=True))
        axes = next((change.axes for change in self.changes if change.axes), "")
        return int(
            np.ravel_multi_index(self.comparison.own(place, axes), self.comparison.own(self.comparison.shape, axes))
        )

    def _fitted(self, ours: Array, axis: int | None) -> Array:
        """`ours` on the straight line that comes nearest to theirs."""
        usable = self.known & np.isfinite(ours + self.theirs)
        count = np.maximum(usable.sum(axis, keepdims=True), 1)
        ours, theirs = np.where(usable, ours, 0), np.where(usable, self.theirs, 0)
        centred, mean = (ours - ours.sum(axis, keepdims=True) / count) * usable, theirs.sum(axis, keepdims=True) / count
        slope = (centred * theirs).sum(axis, keepdims=True) / ((centred**2).sum(axis, keepdims=True) + 1e-300)
        return mean + slope * centred


# Among thousands of computations, one may fit a few values by chance. These rules say when a fit means something.


_MOST_COST = 5.5
_BITS_PER_COST, _SPARE_BITS = 4, 2
_BITS_OF_A_CONSTANT = 6.4  # enough for one common fault
_USUAL_VALUES = (-1, 0, 1, 6)  # where activations saturate
_FLOAT_STEP = 2**-20
_MOST_COUNTED = 2**20
_VALUES_PER_FITTED_NUMBER = 8
_MOST_UNDECIDED = 0.6


def most_cost(comparison: Comparison, differences: Differences | None) -> float:
    """How far-fetched a cause may be: the more unlikely it is to reproduce the file by chance, the further.

    The evidence is counted in bits, and is no more than the file itself holds, or than its differences from ours do.
    """
    file = comparison.file
    low, high = file.extent
    if low == high:  # Almost anything can give a constant, and even more can give zeros.
        bits = _BITS_OF_A_CONSTANT if low else 0.0
    elif differences is None:
        bits = _bits_of_file(file, 0)
    else:
        size, total = prod(differences.shape), differences.total
        bits_of_differences = differences.surprise + _bits_of_arrangement(np.array([total, size - total]))
        bits = min(bits_of_differences, _bits_of_file(file, differences.least_tolerance))
    # Each layer multiplies the number of changes that are tried.
    bits_per_cost = _BITS_PER_COST + log2(len(comparison.network.layers) or 1)
    return min(_MOST_COST, (bits - _SPARE_BITS) / bits_per_cost)


def _bits_of_file(file: File, tolerance: float) -> float:
    """About how many bits it takes to tell the file's values. A saturated softmax has almost none."""
    if file.words.size > _MOST_COUNTED:
        return inf
    values = file.words[np.isfinite(file.words)].astype(np.float64)
    if not values.size:
        return _BITS_OF_A_CONSTANT
    step = 2 * tolerance + (1 if file.is_integer_valued else _FLOAT_STEP * np.abs(values).max())
    levels, counts = np.unique(np.rint(values / step), return_counts=True)
    limits = [] if file.words.dtype.kind == "f" else [np.iinfo(file.words.dtype).min, np.iinfo(file.words.dtype).max]
    usual = np.array([*_USUAL_VALUES, *limits], np.float64) / step
    distances = np.abs(levels[:, None] - np.rint(usual)).min(1)
    # Many changes move a lone peak, and one of them will put it in the right place.
    return np.log2(1 + distances).sum() + max(0, _bits_of_arrangement(counts) - log2(values.size))


def _bits_of_arrangement(counts: Array) -> float:
    """The logarithm of the number of ways to arrange so many things of each kind."""
    return (lgamma(counts.sum() + 1) - sum(lgamma(count + 1) for count in counts[counts > 1].tolist())) / log(2)


def is_definite(sample: Sample, intervals: list[Interval], differences: Differences | None) -> bool:
    """For changes that reproduce the sample, where they allow these `intervals`."""
    comparison, changes = sample.comparison, sample.changes
    fitted = sum(change.fitted for change in changes)
    if fitted and _VALUES_PER_FITTED_NUMBER * fitted > _distinct_values(sample):
        return False
    may_blur = comparison.file.is_integer_valued and any(
        change.effect or "rounding" in change.settings for change in changes
    )
    if may_blur and np.mean([(interval.tolerance >= 1).mean() for interval in intervals]) > _MOST_UNDECIDED:
        return comparison.rules.atol is not None or comparison.rules.rtol is not None
    passed_over = max((abs(change.lag or 0) for change in changes), default=0)
    if differences and differences.total <= 2 * passed_over:  # All that differs might be among those words.
        return False
    if differences is None or differences.shape != comparison.shape or any(each.axes or each.lag for each in changes):
        return True
    return any(_rules_out_ours(sample, each) for each in differences.worst)


def _rules_out_ours(sample: Sample, difference: Difference) -> bool:
    """A change that accepts our value as well as theirs has explained nothing."""
    if difference.theirs is None or (sample.file.is_integer_valued and difference.ours % 1):
        return True
    position = Tile.at(difference.place).with_channels(range(sample.comparison.shape[1]))
    interval = sample.comparison.probe(position, sample.changes)
    return not interval.holds(np.array(difference.ours))[0, difference.place[1]].item()


def _distinct_values(sample: Sample) -> int:
    """Where there are plenty of values, a few kinds of them count for more."""
    kinds = len(np.unique(sample.theirs[sample.known]))
    return prod(sample.comparison.shape) if kinds >= 32 else min(kinds**2 // 2, int(sample.known.sum()))
