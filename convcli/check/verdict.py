"""Whether a file matches, and else what it shows."""

from typing import NamedTuple

import numpy as np

from convcli.check import loops
from convcli.check.causes.change import Cause, Change
from convcli.check.comparison import Comparison, Rules
from convcli.check.differences import Differences
from convcli.check.search import Search, position_of
from convcli.engine.arrays import Array
from convcli.formats.tensor import Tensor
from convcli.geometry import Shape
from convcli.network import Network


class Verdict(NamedTuple):
    their_shape: Shape
    differences: Differences | None
    """None if the shapes differ."""
    causes: list[Cause]
    searched: bool = True

    @property
    def match(self) -> bool:
        return self.differences is not None and not self.differences.total


@np.errstate(all="ignore")
def check(network: Network, file: Tensor, rules: Rules) -> Verdict:
    comparison = Comparison(network, file, rules)
    verdict = Verdict(file.array.shape, _differences(comparison), [])
    if verdict.match:
        return verdict
    if comparison.picture and comparison.picture.alters_pixels:
        as_written = comparison.differences_as_written()
        if as_written is not None or comparison.picture.can.lossy:
            return Verdict(file.array.shape, as_written, [], searched=False)
    causes = _rounding_causes(comparison, verdict.differences) or Search(comparison, verdict.differences).run()
    return verdict._replace(causes=causes)


def _differences(comparison: Comparison) -> Differences | None:
    if (theirs := comparison.theirs) is None:
        return None
    found = comparison.differences(theirs)
    if found.total and _has_long_sums(comparison):
        thorough = Comparison(comparison.network, comparison.file, comparison.rules, follows_loops=True)
        if _accounts_for_worst(thorough, theirs, found):
            return thorough.differences(theirs)
    return found


def _rounding_causes(comparison: Comparison, found: Differences | None) -> list[Cause]:
    """Correct code whose rounding strays further than any tolerance may reach."""
    network, file, rules, theirs = comparison.network, comparison.file, comparison.rules, comparison.theirs
    if found is None or theirs is None or comparison.arithmetic is None:
        return []
    dtype = comparison.arithmetic.dtype
    for order in loops.ORDERS if _has_long_sums(comparison) else ():
        loop = Comparison(network, file, rules, loop_order=order)
        if _accounts_for_worst(loop, theirs, found) and not loop.differences(theirs).total:
            words = f"only rounding differs: a plain {dtype} running sum strays this far over so many terms"
            change = Change(words, tools="a loop in C, PyTorch's avg_pool2d")
            return [Cause((change,), imitable=False, remedy="Sum in blocks, or in a wider type.")]
    if len(network.layers) > 1 and not Comparison(network, file, rules._replace(atol=0)).differences(theirs).total:
        words = f"only rounding differs: it is our own {dtype} result, and these layers magnify its error"
        return [Cause((Change(words, {"atol": 0}),))]
    return []


def _has_long_sums(comparison: Comparison) -> bool:
    return comparison.arithmetic is not None and any(map(loops.applies, comparison.network.layers))


def _accounts_for_worst(comparison: Comparison, theirs: Array, found: Differences) -> bool:
    """A few cells rule out most of what would be slow to try on the whole file."""
    cells = (position_of(each.place, comparison.shape) for each in found.worst)
    return all(comparison.probe(cell).holds(theirs[cell.slices]).all() for cell in cells)
