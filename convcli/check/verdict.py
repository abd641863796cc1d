"""Checking one file: whether it matches, and otherwise what pattern its differences have and what caused them."""

from collections.abc import Iterator
from contextlib import suppress
from math import prod
from typing import NamedTuple

import numpy as np

from convcli.check import patterns
from convcli.check.actual import Actual, ActualFile
from convcli.check.change import Cause, Change
from convcli.check.comparison import Comparison, OutputComparison, Rules, StageName, comparison_of
from convcli.check.differences import Differences
from convcli.check.sample import choose_probes, max_cost
from convcli.check.search import Search
from convcli.check.tolerance import LOOP_ORDERS, has_long_sums
from convcli.engine import policy
from convcli.engine.tiles import Tile
from convcli.errors import ConvError
from convcli.explain.stages import every_stage
from convcli.files.tensor import Tensor
from convcli.network.run import Run

_MAX_OTHER_STAGES = 12


class Verdict(NamedTuple):
    comparison: Comparison
    differences: Differences | None
    """This is None if the shapes differ."""
    pattern: str = ""
    causes: tuple[Cause, ...] = ()
    """The causes that the file cannot tell apart, with the simplest first."""
    searched: bool = True
    """This is False if there is a mismatch, and no cause was looked for."""

    @property
    def match(self) -> bool:
        return self.differences is not None and not self.differences.total


@np.errstate(all="ignore")
def check(run: Run, tensor: Tensor, rules: Rules, stage: str = "out", searches: bool = True) -> Verdict:
    """Compare `tensor` with a stage that the run has. If they differ and `searches` is true, look for the cause."""
    with policy.following(policy.Policy(files=1, winograd=False, keeps_ties=run.has_ties)):
        comparison = comparison_of(run, StageName.parse(stage), ActualFile(tensor), rules)
        verdict = _compare(comparison)
        if verdict.match:
            return verdict
        if not searches:
            return verdict._replace(searched=False)
        differences = verdict.differences
        verdict = verdict._replace(pattern=patterns.describe(comparison, differences))
        only_unknown_words_differ = differences is not None and differences.total == comparison.file.unknown_words
        if not verdict.searched or only_unknown_words_differ:
            return verdict
        causes = (
            _rounding_causes(comparison, differences)
            or list(_other_stages(run, comparison, differences))
            or Search(comparison, differences).run()
        )
        return verdict._replace(causes=tuple(causes))


def _compare(comparison: Comparison) -> Verdict:
    """The verdict without a diagnosis. A format that alters pixels gets a second chance, against our own such file."""
    verdict = Verdict(comparison, _differences(comparison))
    if verdict.match or not isinstance(comparison, OutputComparison):
        return verdict
    picture = comparison.picture
    if picture and picture.alters_pixels:
        as_written = comparison.differences_as_written()
        if as_written is not None or picture.can.lossy:
            return Verdict(comparison, as_written, searched=False)
    return verdict


def _differences(comparison: Comparison) -> Differences | None:
    """Count the differences. The slow, thorough tolerance for long sums is used only where it may matter."""
    actual = comparison.actual()
    if actual is None:
        return None
    differences = comparison.differences(actual)
    if differences.total and _has_long_sums(comparison):
        thorough = _with_arithmetic(comparison, follows_loops=True)
        if _accepts_worst(thorough, actual, differences):
            return thorough.differences(actual)
    return differences


def _rounding_causes(comparison: Comparison, differences: Differences | None) -> list[Cause]:
    """Recognise correct code whose rounding errors are larger than any tolerance may allow."""
    actual = comparison.actual()
    if differences is None or actual is None or comparison.arithmetic is None or not comparison.stage.is_output:
        return []
    dtype = comparison.arithmetic.dtype
    if _has_long_sums(comparison):
        for order in LOOP_ORDERS:
            loop = _with_arithmetic(comparison, loop_order=order)
            if _accepts_worst(loop, actual, differences) and loop.reproduces(actual):
                explanation = f"only rounding differs: a {dtype} running sum of so many terms has an error of this size"
                change = Change(explanation, tools="a loop in C, PyTorch's avg_pool2d")
                return [
                    Cause(
                        (change,),
                        imitable=False,
                        remedy="To reduce the error, add the terms in blocks, or use a type with more bits.",
                    )
                ]
    explanation = (
        f"only rounding differs: convcli gets the same values in {dtype}, "
        "because these layers make rounding errors grow"
    )
    our_rounding = Change(explanation, {"atol": 0})
    if len(comparison.network.layers) > 1 and comparison.changed([our_rounding]).reproduces(actual):
        return [Cause((our_rounding,))]
    return []


def _other_stages(run: Run, comparison: Comparison, differences: Differences | None) -> Iterator[Cause]:
    """Recognise a correct file of another stage."""
    file, checked = comparison.file, comparison.stage.name
    is_constant = file.extent[0] == file.extent[1]
    if max_cost(comparison, differences) < 1 or is_constant or comparison.is_picture:
        return
    same_stage = {checked}
    if checked.is_network_output:
        same_stage.add(StageName(len(run.network.layers), "out"))
    same_size = [StageName.parse(stage.name) for stage in every_stage(run) if stage.size == prod(file.shape)]
    candidates = [name for name in same_size if name not in same_stage]
    # Only the last few are tried, and outputs are likeliest.
    candidates.sort(key=lambda name: name.array in ("out", "dout"))
    for name in candidates[-_MAX_OTHER_STAGES:]:
        with suppress(ConvError):
            other = comparison_of(run, name, file, comparison.rules)
            actual = other.actual()
            if actual is not None and _is_roughly_equal(other, actual) and other.reproduces(actual):
                change = Change(f"the values are those of another stage: they equal {name}, not {checked}")
                yield Cause((change,), imitable=False, remedy=f"If you meant that stage, check the values as {name}.")


def _is_roughly_equal(comparison: Comparison, actual: Actual) -> bool:
    """A quick test on one small block."""
    probe = choose_probes(comparison.shape, [])[0]
    expected = np.nan_to_num(comparison.values(probe).astype(np.float64))
    errors = np.abs(expected - np.nan_to_num(actual.values[probe.slices]))
    return bool(np.median(errors) <= 0.1 * np.abs(expected).max())


def _with_arithmetic(comparison: Comparison, **arithmetic: object) -> Comparison:
    return OutputComparison(comparison.network, comparison.stage, comparison.file, comparison.rules, **arithmetic)


def _has_long_sums(comparison: Comparison) -> bool:
    allows_for_rounding = comparison.arithmetic is not None and comparison.stage.is_output
    return allows_for_rounding and any(map(has_long_sums, comparison.network.layers))


def _accepts_worst(comparison: Comparison, actual: Actual, differences: Differences) -> bool:
    """Whether the comparison accepts the worst values. These few rule out most of what is slow on the whole file."""
    channels = range(comparison.shape[1])
    pixels = (Tile.at(difference.place).with_channels(channels) for difference in differences.worst)
    return not any(actual.part(pixel).outside(comparison.probe(pixel)).any() for pixel in pixels)
