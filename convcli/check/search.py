"""A best-first search for the changes that make our computation reproduce a file.

Every single change is tried on a sample. Those that bring it nearer are tried with a further change, and so on. If the
file looks unrelated to our result, pairs of changes that scramble the result are tried too. A cause is named only once
it has reproduced the whole file.
"""

import heapq
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from math import prod
from typing import NamedTuple

import numpy as np

from convcli.check import causes
from convcli.check.change import VERY_RARE, Cause, Change, Changes, cost_of
from convcli.check.comparison import Comparison
from convcli.check.differences import Differences
from convcli.check.sample import Sample, choose_probes, is_convincing, max_cost
from convcli.engine.arrays import Array
from convcli.engine.tiles import Tile
from convcli.errors import ConvError
from convcli.geometry import Shape

_MAX_CHANGES = 4
_MAX_CAUSES = 6
_MAX_SCANNED = 2**22

# These are differences of `Sample.distance`, in bits per value.
_NEARER = 0.08
_UNRELATED = 1.0

# Effort is counted, not timed, so that a verdict is the same on every machine. One unit is about a millisecond.
_BUDGET = 1100
_PARAMETERS_PER_UNIT = 4e5
_MACS_PER_UNIT = 3e6
_CELLS_PER_UNIT = 2e4

type _Key = frozenset[tuple[object, ...]]


class _Computed(NamedTuple):
    """A changed network, with its values in each probe."""

    comparison: Comparison
    probes: dict[Tile, Array]


class _Queued(NamedTuple):
    """A sample that waits to be tried with one more of the `candidates`."""

    priority: float
    arrival: int
    sample: Sample
    candidates: list[Change]


class _NearMiss(NamedTuple):
    """Changes that reproduce their sample, and the index at which the rest of the file still differs."""

    changes: Changes
    place: Shape


class Search:
    def __init__(self, baseline: Comparison, differences: Differences | None) -> None:
        self.baseline = baseline
        self.differences = differences
        self.candidates = causes.candidates(baseline)
        self.likely = [change for change in self.candidates if change.cost < VERY_RARE]
        self.far_fetched = [change for change in self.candidates if change.cost >= VERY_RARE]
        """These are tried only alone, or last."""
        self.reshaping = [change for change in self.likely if causes.can_reshape(change)]
        self.max_cost = max_cost(baseline, differences)
        self.suspects = [differences.worst[0].place] if differences else []
        """The indices around which samples are taken."""
        self.effort = 0.0
        self.budget = float(_BUDGET)
        self.solutions: dict[_Key, Changes] = {}
        """The sets of changes that reproduce the whole file."""

        self._seen: set[Sample] = set()
        self._verified: set[Sample] = set()
        self._arrivals = count()
        # Each round has its own suspects, and so it starts these afresh.
        self._computed: dict[_Key, _Computed | None] = {}
        self._samples: dict[_Key, Sample | None] = {}
        self._queue: list[_Queued] = []
        self._near_misses: list[_NearMiss] = []

    def run(self) -> list[Cause]:
        """Find the causes that the file cannot tell apart, with the simplest first."""
        start: Changes = ()
        while not self.solutions and self.max_cost > 0 and self.effort < self.budget:
            self._round(start)
            if not self._near_misses:
                break
            # A sample may miss a rare bug. The next round looks at the place where the rest of the file showed it.
            start, place = min(self._near_misses, key=lambda miss: cost_of(miss.changes))
            self.suspects = [place, *self.suspects[:1]]
        if self.solutions:
            self._look_for_rivals()
        return [self._as_cause(changes) for changes in _likeliest(self.solutions.values())]

    def _round(self, start: Changes) -> None:
        """Search from these changes until there is a solution or a near miss, or the budget is spent."""
        self._computed = {}
        self._samples = {}
        self._queue = []
        self._near_misses = []
        root = self._sample(start)
        if root is None:
            return
        children = self._first_children(root)
        self._enqueue_first_children(root, children)
        for smaller in self._with_one_fewer(start):
            self._enqueue(smaller, self.likely, smaller.distance)
        self._enqueue(root, self.far_fetched, root.distance - _UNRELATED)
        for child in children:
            self._expand(child, [])  # Only what the sample itself suggests is tried, which is cheap.
        while self._queue and not (self.solutions or self._near_misses) and self.effort < self.budget:
            queued = heapq.heappop(self._queue)
            self._expand(queued.sample, queued.candidates)

    def _first_children(self, root: Sample) -> list[Sample]:
        """Try every likely change on the root. The nearest results come first."""
        children = self._children(root, self.likely)
        if not root.fits_file:  # It may take two changes to reach the file's shape.
            misshapen = [child for child in children if not child.fits_file]
            for child in misshapen:
                if self.solutions:
                    break
                is_reshaped = child.comparison.shape != root.comparison.shape
                children += self._children(child, self.reshaping if is_reshaped else [])
        return sorted((child for child in children if child.probes), key=lambda child: child.distance)

    def _enqueue_first_children(self, root: Sample, children: list[Sample]) -> None:
        """Queue those that come nearer. If the file looks unrelated, also pair up those that scramble the result."""
        looks_unrelated = not root.fits_file or root.distance > -_UNRELATED
        scrambling = [child for child in children if looks_unrelated and child.fits_file and _scrambles(root, child)]
        partner_ids = {id(change) for child in scrambling for change in child.changes if change.recomputes}
        partners = [change for change in self.likely if id(change) in partner_ids]
        bonus_for_shape = 0 if root.fits_file else _UNRELATED
        for child in children:
            if child.distance < root.distance - _NEARER:
                self._enqueue(child, self.candidates, child.distance - bonus_for_shape)
            elif child in scrambling:
                self._enqueue(child, partners, root.distance)

    def _expand(self, sample: Sample, candidates: list[Change]) -> None:
        """Try a sample with one more change, and queue the results that come nearer."""
        if len(sample.changes) > 2 and not self.solutions:
            for smaller in self._with_one_fewer(sample.changes):
                self._verify(smaller)  # A change that helped at first may be in the way by now.
        if self.solutions:
            return
        for child in self._children(sample, candidates):
            if child.distance < sample.distance - _NEARER:
                self._enqueue(child, self.candidates, child.distance)

    def _enqueue(self, sample: Sample, candidates: list[Change], distance: float) -> None:
        """Queue a sample. The nearest and simplest will be expanded first."""
        priority = min(distance, 0) + 0.3 * cost_of(sample.changes)
        if _has_fitted_numbers(sample.changes):
            priority += 0.3
        heapq.heappush(self._queue, _Queued(priority, next(self._arrivals), sample, candidates))

    def _look_for_rivals(self) -> None:
        """Leave out each change of the best solution in turn. It may not be needed, or another may do as well."""
        self.budget = self.effort + _BUDGET / 4
        best = self._best_solution()
        while len(best) > 1:
            smaller_samples = self._with_one_fewer(best)
            for smaller in smaller_samples:
                self._verify(smaller)
            if self._best_solution() is best:
                for smaller in smaller_samples:
                    self._children(smaller, self.likely)
            if self._best_solution() is best:
                break
            best = self._best_solution()

    def _best_solution(self) -> Changes:
        return _likeliest(self.solutions.values())[0]

    def _with_one_fewer(self, changes: Changes) -> list[Sample]:
        """The samples that lack one of these changes. Each comes again without fitted numbers, which may be stale."""
        subsets = [tuple(change for change in changes if change is not left_out) for left_out in changes]
        unfitted = [tuple(change for change in subset if not change.fitted_numbers) for subset in subsets]
        samples = [self._sample(subset) for subset in subsets + unfitted]
        return [sample for sample in samples if sample is not None]

    def _children(self, parent: Sample, candidates: list[Change]) -> list[Sample]:
        """Add one change to a sample: each that it suggests, then each candidate. Verify and return the new samples."""
        if len(parent.changes) == _MAX_CHANGES:
            return []
        if not parent.probes:  # Its shape is hopeless, and only another shape can help.
            candidates = [change for change in candidates if causes.can_reshape(change)]
        cost_left = self.max_cost - cost_of(parent.changes)
        self.effort += 2 * _effort_of_sample(parent)
        children = []
        for change in [*causes.suggested_by(parent), *candidates]:
            if change.cost > cost_left or self.effort >= self.budget:
                continue
            if any(_exclude_each_other(change, earlier) for earlier in parent.changes):
                continue
            child = self._sample(causes.in_acting_order((*parent.changes, change)))
            if child is None or child in self._seen:
                continue
            self._seen.add(child)
            if not (change.recomputes and _have_same_values(child, parent)):
                self._verify(child)
                children.append(child)
        return children

    def _sample(self, changes: Changes) -> Sample | None:
        """The sample for these changes, or None if they do not go together. It is made once in a round."""
        key = _key(changes)
        if key not in self._samples:
            sample = self._new_sample(changes)
            self._samples[key] = sample
            if sample is not None:
                self.effort += _effort_of_sample(sample)
        return self._samples[key]

    def _new_sample(self, changes: Changes) -> Sample | None:
        recomputing = tuple(change for change in changes if change.recomputes)
        key = _key(recomputing)
        if key not in self._computed:
            self._computed[key] = self._compute(recomputing)
        computed = self._computed[key]
        if computed is None:
            return None
        comparison, probes = computed
        if all(change.recomputes or change.made_for == comparison.shape_and_interior for change in changes):
            return Sample(comparison, changes, probes)
        return None

    def _compute(self, changes: Changes) -> _Computed | None:
        """Run the changed network in a few probes, or in none if its shape cannot fit. None means it is invalid."""
        baseline, file = self.baseline, self.baseline.file
        self.effort += len(baseline.network.layers) / 4
        with suppress(ConvError):
            comparison = baseline.changed(changes) if changes else baseline
            # A file of the wrong length is one bug, and no excuse for another shape.
            is_stream = comparison.shape == baseline.shape and file.may_be_stream_of(comparison.user_shape)
            probes = []
            if is_stream or prod(comparison.shape) == prod(file.shape) or comparison.actual() is not None:
                probes = choose_probes(comparison.shape, self.suspects or _peak(comparison))
            bugs = sum(change.bug is not None for change in changes)
            self.effort += self._effort_of_probes(len(probes)) * (1 + bugs / 2)
            return _Computed(comparison, {probe: comparison.values(probe) for probe in probes})
        return None

    def _verify(self, sample: Sample) -> None:
        """Test the sample's changes in ever slower steps. If they pass, record a solution or a near miss."""
        comparison, changes, actual = sample.comparison, sample.changes, sample.whole_actual
        if actual is None or not changes or sample in self._verified:
            return
        if any(solution <= _key(changes) for solution in self.solutions):
            return
        self._verified.add(sample)
        if self._is_clearly_wrong(sample):
            return
        with suppress(ConvError):
            if any(change.recomputes for change in changes):
                self.effort += 4 * self._effort_of_probes(len(sample.probes))
            intervals = {probe: comparison.probe(probe, changes) for probe in sample.probes}
            if any(actual.part(probe).outside(interval).any() for probe, interval in intervals.items()):
                return
            if not is_convincing(sample, list(intervals.values()), self.differences):
                return
            self.effort += min(self._effort_of_whole(), _BUDGET / 8)
            place = comparison.first_difference(actual, changes)
            if place is None:
                self.solutions[_key(changes)] = changes
            else:
                self._near_misses.append(_NearMiss(changes, place))

    def _is_clearly_wrong(self, sample: Sample) -> bool:
        """A quick test, which needs no tolerance to be worked out."""
        comparison, largest = sample.comparison, sample.largest_actual
        if comparison.arithmetic is None and not comparison.is_picture and not comparison.rules.has_user_tolerance:
            return bool((sample.abs_errors > 1e-9 * largest).any())
        tolerance = self.differences.max_tolerance if self.differences else 0
        slack = 1e-3 * largest + min(tolerance, largest / 200)
        if comparison.is_picture or (comparison.arithmetic and comparison.file.is_integer_valued):
            slack += 1.5  # The sample was computed quickly, so a value near a tie may have rounded the other way.
        return bool((sample.abs_errors > 4 * slack).mean() > 0.01)

    def _as_cause(self, changes: Changes) -> Cause:
        imitable = all(change.has_flags for change in changes)
        if imitable and not all(change.recomputes for change in changes):
            imitable = self._settings_reproduce_file(changes)
        return Cause(changes, imitable and not self.baseline.file.unknown_words)

    def _settings_reproduce_file(self, changes: Changes) -> bool:
        """The settings of a change that does not recompute only approximate it, so they have to be tried."""
        with suppress(ConvError):
            comparison = self.baseline.changed(changes)
            actual = comparison.actual()
            return actual is not None and comparison.reproduces(actual)
        return False

    def _effort_of_probes(self, probes: int) -> float:
        per_probe = sum(0.4 + layer.costs.parameters / _PARAMETERS_PER_UNIT for layer in self.baseline.network.layers)
        if self.baseline.stage.is_output:
            return probes * per_probe
        return 3 * per_probe + self._effort_of_whole() / 5  # Only an output can be computed in part.

    def _effort_of_whole(self) -> float:
        return sum(
            1 + (layer.costs.macs or 0) / _MACS_PER_UNIT + prod(layer.output.shape) / _CELLS_PER_UNIT
            for layer in self.baseline.network.layers
        )


def _effort_of_sample(sample: Sample) -> float:
    return 0.25 + sum(values.size for values in sample.probes.values()) / _CELLS_PER_UNIT


def _key(changes: Iterable[Change]) -> _Key:
    """What identifies a set of changes.

    Different bugs may share an explanation, so the bug itself counts. An effect does not: each sample makes its own.
    """
    return frozenset((change.explanation, change.layers, id(change.bug), change.made_for) for change in changes)


def _peak(comparison: Comparison) -> list[Shape]:
    """Where to sample if no difference is known: at the largest value. A flat area of a picture would show nothing."""
    actual = comparison.actual()
    if actual is None or actual.values.size > _MAX_SCANNED:
        return []
    return [tuple(map(int, np.unravel_index(actual.values.argmax(), comparison.shape)))]


def _has_fitted_numbers(changes: Changes) -> bool:
    return any(change.fitted_numbers for change in changes)


def _exclude_each_other(a: Change, b: Change) -> bool:
    return a.family == b.family and (a.layers == b.layers or not set(a.layers).isdisjoint(b.layers))


def _have_same_values(a: Sample, b: Sample) -> bool:
    same_shape = a.comparison.shape == b.comparison.shape
    return same_shape and bool(a.probes) and np.array_equal(a.expected, b.expected, equal_nan=True)


def _scrambles(root: Sample, child: Sample) -> bool:
    """Whether the child's values correlate poorly with the root's. Two such changes hide each other."""
    if not root.fits_file or root.expected.shape != child.expected.shape or not child.changes[-1].recomputes:
        return True
    before, after = (
        np.nan_to_num(values - values.mean(1, keepdims=True)).ravel() for values in (root.expected, child.expected)
    )
    return bool((before @ after) ** 2 < 0.8 * (before @ before) * (after @ after))


def _likeliest(solutions: Iterable[Changes]) -> list[Changes]:
    """The simplest solution, followed by its rivals: those that have no more changes, and no fitted numbers."""
    ranked = sorted(solutions, key=lambda changes: (cost_of(changes), len(changes)))
    minimal = [changes for changes in ranked if not any(_key(other) < _key(changes) for other in ranked)]
    by_explanation: dict[tuple[object, ...], Changes] = {}
    for changes in minimal:
        simplest = minimal[0]
        if changes is simplest or (len(changes) <= len(simplest) and not _has_fitted_numbers(changes)):
            by_explanation.setdefault(tuple((change.explanation, change.layers) for change in changes), changes)
    return list(by_explanation.values())[:_MAX_CAUSES]
