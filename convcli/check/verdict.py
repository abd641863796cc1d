"""Whether a file matches, and else what it shows."""

from collections.abc import Iterator
from contextlib import suppress
from math import prod
from typing import NamedTuple

import numpy as np

from convcli.check import patterns, stages, tolerance
from convcli.check.change import Cause, Change
from convcli.check.comparison import Comparison, Rules
from convcli.check.differences import Differences
from convcli.check.outputs import OutputComparison
from convcli.check.sample import most_cost, probes_of
from convcli.check.search import Search
from convcli.check.theirs import File, Laid
from convcli.engine import policy
from convcli.engine.tiles import Tile
from convcli.errors import ConvError
from convcli.explain.stages import every_stage
from convcli.files.tensor import Tensor
from convcli.network.run import Run

_MOST_OTHER_STAGES = 12


class Verdict(NamedTuple):
    comparison: Comparison
    differences: Differences | None
    """None if the shapes differ."""
    pattern: str = ""
    causes: tuple[Cause, ...] = ()
    """The simplest first. The file cannot tell them apart."""
    searched: bool = True

    @property
    def match(self) -> bool:
        return self.differences is not None and not self.differences.total


@np.errstate(all="ignore")
def check(run: Run, tensor: Tensor, rules: Rules, stage: str = "out", searches: bool = True) -> Verdict:
    """`stage` is the name of one that the network has."""
    with policy.following(policy.Policy(files=1, winograd=False, keeps_ties=run.has_ties)):
        comparison = stages.comparison_of(run, stage, File(tensor), rules)
        verdict = Verdict(comparison, _differences(comparison))
        picture = comparison.picture if isinstance(comparison, OutputComparison) else None
        if not verdict.match and isinstance(comparison, OutputComparison) and picture and picture.alters_pixels:
            as_written = comparison.differences_as_written()
            if as_written is not None or picture.can.lossy:
                verdict = Verdict(comparison, as_written, searched=False)
        if verdict.match:
            return verdict
        if not searches:
            return verdict._replace(searched=False)
        found = verdict.differences
        verdict = verdict._replace(pattern=patterns.pattern(comparison, found))
        if not verdict.searched or (found and found.total == comparison.file.unknown):
            return verdict
        causes = _rounding_causes(comparison, found) or list(_other_stages(run, comparison, found))
        return verdict._replace(causes=tuple(causes or Search(comparison, found).run()))


def _differences(comparison: Comparison) -> Differences | None:
    if (theirs := comparison.theirs()) is None:
        return None
    found = comparison.differences(theirs)
    if found.total and _has_long_sums(comparison):
        thorough = _again(comparison, follows_loops=True)
        if _accounts_for_worst(thorough, theirs, found):
            return thorough.differences(theirs)
    return found


def _rounding_causes(comparison: Comparison, found: Differences | None) -> list[Cause]:
    """Correct code whose rounding strays further than any tolerance may reach."""
    theirs = comparison.theirs()
    if found is None or theirs is None or comparison.arithmetic is None or not comparison.stage.is_output:
        return []
    dtype = comparison.arithmetic.dtype
    for order in tolerance.ORDERS if _has_long_sums(comparison) else ():
        loop = _again(comparison, loop_order=order)
        if _accounts_for_worst(loop, theirs, found) and not loop.first_difference(theirs):
            words = f"only rounding differs: a plain {dtype} running sum strays this far over so many terms"
            change = Change(words, tools="a loop in C, PyTorch's avg_pool2d")
            return [Cause((change,), imitable=False, remedy="Sum in blocks, or in a wider type.")]
    own = Change(
        f"only rounding differs: it is our own {dtype} result, and these layers magnify its error", {"atol": 0}
    )
    if len(comparison.network.layers) > 1 and not comparison.changed([own]).first_difference(theirs):
        return [Cause((own,))]
    return []


def _other_stages(run: Run, own: Comparison, found: Differences | None) -> Iterator[Cause]:
    if most_cost(own, found) < 1 or own.file.extent[0] == own.file.extent[1] or own.is_picture:
        return
    same = {own.stage.name, f"{len(run.network.layers)}.out" if own.stage.name == "out" else ""}
    others = [each.name for each in every_stage(run) if each.size == prod(own.file.shape)]
    others.sort(key=lambda name: name.endswith("out"))  # Outputs are likeliest, and only the last few are tried.
    for name in [name for name in others if name not in same][-_MOST_OTHER_STAGES:]:
        with suppress(ConvError):
            other = stages.comparison_of(run, name, own.file, own.rules)
            if (
                (theirs := other.theirs()) is not None
                and _comes_near(other, theirs)
                and not other.first_difference(theirs)
            ):
                words = f"it is another stage: it equals {name}, not {own.stage.name}"
                yield Cause((Change(words),), imitable=False, remedy=f"If that is meant, check it as {name}.")


def _comes_near(comparison: Comparison, theirs: Laid) -> bool:
    probe = probes_of(comparison.shape, [])[0]
    ours = np.nan_to_num(comparison.values(probe).astype(np.float64))
    return bool(np.median(np.abs(ours - np.nan_to_num(theirs.values[probe.slices]))) <= 0.1 * np.abs(ours).max())


def _again(comparison: Comparison, **arithmetic: object) -> Comparison:
    return OutputComparison(comparison.network, comparison.stage, comparison.file, comparison.rules, **arithmetic)


def _has_long_sums(comparison: Comparison) -> bool:
    has_tolerance = comparison.arithmetic is not None and comparison.stage.is_output
    return has_tolerance and any(map(tolerance.applies, comparison.network.layers))


def _accounts_for_worst(comparison: Comparison, theirs: Laid, found: Differences) -> bool:
    """A few cells rule out most of what would be slow to try on the whole file."""
    cells = (Tile.at(each.place).with_channels(range(comparison.shape[1])) for each in found.worst)
    return not any(theirs.part(cell).misfits(comparison.probe(cell)).any() for cell in cells)
