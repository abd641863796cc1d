"""Among thousands of computations, one may fit a few values by chance. These rules say when a fit means something."""

from math import inf, lgamma, log, log2, prod

import numpy as np

from convcli.check.comparison import Comparison
from convcli.check.differences import Difference, Differences
from convcli.check.sample import Sample
from convcli.check.span import Span
from convcli.check.theirs import File
from convcli.engine.arrays import Array
from convcli.engine.tiles import Tile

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
    step = 2 * tolerance + (1 if file.is_whole else _FLOAT_STEP * np.abs(values).max())
    levels, counts = np.unique(np.rint(values / step), return_counts=True)
    limits = [] if file.words.dtype.kind == "f" else [np.iinfo(file.words.dtype).min, np.iinfo(file.words.dtype).max]
    usual = np.array([*_USUAL_VALUES, *limits], np.float64) / step
    distances = np.abs(levels[:, None] - np.rint(usual)).min(1)
    # Many changes move a lone peak, and one of them will put it in the right place.
    return np.log2(1 + distances).sum() + max(0, _bits_of_arrangement(counts) - log2(values.size))


def _bits_of_arrangement(counts: Array) -> float:
    """The logarithm of the number of ways to arrange so many things of each kind."""
    return (lgamma(counts.sum() + 1) - sum(lgamma(count + 1) for count in counts[counts > 1].tolist())) / log(2)


def is_definite(sample: Sample, spans: list[Span], differences: Differences | None) -> bool:
    """For changes that reproduce the sample, where they allow these `spans`."""
    comparison, changes = sample.comparison, sample.changes
    fitted = sum(change.fitted for change in changes)
    if fitted and _VALUES_PER_FITTED_NUMBER * fitted > _distinct_values(sample):
        return False
    may_blur = comparison.file.is_whole and any(change.effect or "rounding" in change.settings for change in changes)
    if may_blur and np.mean([(span.tolerance >= 1).mean() for span in spans]) > _MOST_UNDECIDED:
        return comparison.rules.atol is not None or comparison.rules.rtol is not None
    passed_over = max((abs(change.lag or 0) for change in changes), default=0)
    if differences and differences.total <= 2 * passed_over:  # All that differs might be among those words.
        return False
    if differences is None or differences.shape != comparison.shape or any(each.axes or each.lag for each in changes):
        return True
    return any(_rules_out_ours(sample, each) for each in differences.worst)


def _rules_out_ours(sample: Sample, difference: Difference) -> bool:
    """A change that accepts our value as well as theirs has explained nothing."""
    if difference.theirs is None or (sample.file.is_whole and difference.ours % 1):
        return True
    position = Tile.at(difference.place).with_channels(range(sample.comparison.shape[1]))
    span = sample.comparison.probe(position, sample.changes)
    return not span.holds(np.array(difference.ours))[0, difference.place[1]].item()


def _distinct_values(sample: Sample) -> int:
    """Where there are plenty of values, a few kinds of them count for more."""
    kinds = len(np.unique(sample.theirs[sample.known]))
    return prod(sample.comparison.shape) if kinds >= 32 else min(kinds**2 // 2, int(sample.known.sum()))
