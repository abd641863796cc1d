"""Among thousands of computations, one may fit a few values by chance. These rules say when a fit means something."""

from math import lgamma, log, prod

import numpy as np

from convcli.check.differences import Difference, Differences
from convcli.check.sample import Sample
from convcli.check.span import Span
from convcli.check.theirs import File
from convcli.engine.tiles import Tile

_MOST_COST = 5.5
_BITS_PER_COST, _SPARE_BITS = 4, 2
_VALUES_PER_FITTED_NUMBER = 8
_MOST_UNDECIDED = 0.6


def most_cost(file: File, differences: Differences | None) -> float:
    """How far-fetched a cause may be: the more unlikely the differences are by chance, the further."""
    low, high = file.extent
    if (
        low == high
    ):  # Almost anything can give a constant, so it is evidence for one common fault at most, and zeros for none.
        return 1.1 if low else 0
    if differences is None:
        values = np.unique(file.some_values)
        bits = (1 + np.log2(1 + np.abs(values))).sum() if file.is_whole else 12 * len(values)
    else:
        size, total = prod(differences.shape), differences.total
        bits = differences.surprise + (lgamma(size + 1) - lgamma(total + 1) - lgamma(size - total + 1)) / log(2)
    return min(_MOST_COST, (bits - _SPARE_BITS) / _BITS_PER_COST)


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
