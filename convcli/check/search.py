"""Why a result differs.

Every single change is tried on a sample. Those that bring it nearer are tried with a further one, and so on; where
nothing does, so are pairs that scramble the result. A cause is named only once it has reproduced the whole file.
"""

import heapq
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from math import prod

import numpy as np

from convcli.check import causes
from convcli.check.change import VERY_RARE, Cause, Change, Changes, cost_of
from convcli.check.comparison import Comparison
from convcli.check.differences import Differences
from convcli.check.sample import Sample, is_definite, most_cost, probes_of
from convcli.engine.arrays import Array
from convcli.engine.tiles import Tile
from convcli.errors import ConvError
from convcli.geometry import Shape

_MOST_CHANGES = 4
_MOST_CAUSES = 6
_MOST_SCANNED = 2**22
_NEARER = 0.08  # bits a value
_UNRELATED = 1.0
# Effort is counted, not timed, so that a verdict is the same on every machine. One unit is about a millisecond.
_EFFORT = 1100
_PARAMETERS_PER_UNIT, _MACS_PER_UNIT, _CELLS_PER_UNIT = 4e5, 3e6, 2e4

Key = frozenset[tuple[object, ...]]


def _key(changes: Iterable[Change]) -> Key:
    """Slips with the same words are variants, and effects are made anew for each sample."""
    return frozenset((each.explanation, each.layers, id(each.slip), each.made_for) for each in changes)


class Search:
    def __init__(self, baseline: Comparison, differences: Differences | None) -> None:
        self.baseline, self.differences = baseline, differences
        changes = causes.recomputing(baseline)
        self.changes = [change for change in changes if change.cost < VERY_RARE]
        self.far_fetched = changes[len(self.changes) :]
        """These are tried only alone, or last."""
        self.reshaping = [change for change in self.changes if causes.can_reshape(change)]
        self.most_cost = most_cost(baseline, differences)
        self.suspects = [differences.worst[0].place] if differences else []
        self.effort, self.budget = 0.0, float(_EFFORT)
        self.found: dict[Key, Changes] = {}
        self._computed: dict[Key, tuple[Comparison, dict[Tile, Array]] | None] = {}
        self._tried: dict[Key, Sample | None] = {}
        self._queue: list[tuple[float, int, Sample, list[Change]]] = []
        self._met: set[Sample] = set()
        self._examined: set[Sample] = set()
        self._arrival = count()
        self._near_misses: list[tuple[Changes, Shape]] = []

    def run(self) -> list[Cause]:
        starts: list[Changes] = [()]
        while starts and not self.found and self.most_cost > 0 and self.effort < self.budget:
            self._computed, self._tried, self._queue, self._near_misses = {}, {}, [], []
            self._explore(starts.pop())
            # A sample may miss a rare fault. The search goes on with the place where the rest of the file showed it.
            for changes, place in sorted(self._near_misses, key=lambda miss: cost_of(miss[0]))[:1]:
                starts, self.suspects = [changes], [place, *self.suspects[:1]]
        if self.found:
            self._look_for_rivals()
        return [self._cause(changes) for changes in _likeliest(self.found.values())]

    def _explore(self, start: Changes) -> None:
        if (root := self._sample(start)) is None:
            return
        children = self._children(root, self.changes)
        unplaced = [] if root.has_theirs else [each for each in children if not each.has_theirs]
        for each in unplaced:  # It may take two changes to reach the file's shape.
            is_reshaped = each.comparison.shape != root.comparison.shape
            children += [] if self.found else self._children(each, self.reshaping if is_reshaped else [])
        children = sorted(
            (each for each in children if each.has_theirs or each.computed), key=lambda each: each.distance
        )
        is_far = not root.has_theirs or root.distance > -_UNRELATED
        scrambling = [each for each in children if is_far and each.has_theirs and _scrambles(root, each)]
        partners = {id(change) for each in scrambling for change in each.changes if change.recomputes}
        for each in children:
            if each.distance < root.distance - _NEARER:
                self._enqueue(
                    each, self.changes + self.far_fetched, each.distance - (0 if root.has_theirs else _UNRELATED)
                )
            elif each in scrambling:
                self._enqueue(each, [change for change in self.changes if id(change) in partners], root.distance)
        for rest in self._with_one_fewer(start):
            self._enqueue(rest, self.changes, rest.distance)
        self._enqueue(root, self.far_fetched, root.distance - _UNRELATED)
        for each in children:
            self._follow(each, [])
        while self._queue and not (self.found or self._near_misses) and self.effort < self.budget:
            self._follow(*heapq.heappop(self._queue)[2:])

    def _follow(self, sample: Sample, changes: list[Change]) -> None:
        for rest in self._with_one_fewer(sample.changes) if len(sample.changes) > 2 and not self.found else ():
            self._examine(rest)  # A change that helped at first may be in the way by now.
        for child in [] if self.found else self._children(sample, changes):
            if child.distance < sample.distance - _NEARER:
                self._enqueue(child, self.changes + self.far_fetched, child.distance)

    def _enqueue(self, sample: Sample, changes: list[Change], distance: float) -> None:
        """The nearest and simplest is followed first."""
        is_fitted = any(change.fitted for change in sample.changes)
        priority = min(distance, 0) + 0.3 * cost_of(sample.changes) + 0.3 * is_fitted
        heapq.heappush(self._queue, (priority, next(self._arrival), sample, changes))

    def _look_for_rivals(self) -> None:
        """With each of its changes left out in turn, none may be needed, or another may do as well."""
        self.budget, best = self.effort + _EFFORT / 4, None
        while best is not (best := _likeliest(self.found.values())[0]) and len(best) > 1:
            fewer = self._with_one_fewer(best)
            for rest in fewer:
                self._examine(rest)
            for rest in fewer if best is _likeliest(self.found.values())[0] else ():
                self._children(rest, self.changes)

    def _with_one_fewer(self, changes: Changes) -> list[Sample]:
        """Also without fitted numbers, which may have to be others then."""
        rests = [tuple(each for each in changes if each is not left_out) for left_out in changes]
        rests += [tuple(each for each in rest if not each.fitted) for rest in rests]
        return [sample for rest in rests if (sample := self._sample(rest))]

    def _children(self, parent: Sample, changes: list[Change]) -> list[Sample]:
        """The new samples with one more change, each of them examined."""
        if len(parent.changes) == _MOST_CHANGES:
            return []
        children, room = [], self.most_cost - cost_of(parent.changes)
        fitting = (each for each in changes if parent.computed or causes.can_reshape(each))
        self.effort += 2 * _sample_effort(parent)
        for change in [*causes.suggested(parent), *fitting]:
            if change.cost > room or self.effort >= self.budget or any(_clash(change, each) for each in parent.changes):
                continue
            together = causes.in_order((*parent.changes, change))
            if (child := self._sample(together)) is None or child in self._met:
                continue
            self._met.add(child)
            if not (change.recomputes and _is_same(child, parent)):
                self._examine(child)
                children.append(child)
        return children

    def _sample(self, changes: Changes) -> Sample | None:
        """None if the changes do not go together."""
        if (key := _key(changes)) not in self._tried:
            recomputed = tuple(each for each in changes if each.recomputes)
            if (own := _key(recomputed)) not in self._computed:
                self._computed[own] = self._compute(recomputed)
            found = self._computed[own]
            fits = found and all(each.recomputes or each.made_for == found[0].shape_and_interior for each in changes)
            self._tried[key] = Sample(found[0], changes, found[1]) if found and fits else None
            self.effort += _sample_effort(self._tried[key])
        return self._tried[key]

    def _compute(self, changes: Changes) -> tuple[Comparison, dict[Tile, Array]] | None:
        network, file = self.baseline.network, self.baseline.file
        self.effort += len(network.layers) / 4
        with suppress(ConvError):
            comparison = self.baseline.changed(changes) if changes else self.baseline
            # A file of the wrong length is one slip, and no excuse for another shape.
            is_stream = comparison.shape == self.baseline.shape and file.may_be_stream(comparison.own_shape)
            may_fit = is_stream or prod(comparison.shape) == prod(file.shape)
            probes = (
                probes_of(comparison.shape, self.suspects or self._liveliest(comparison))
                if may_fit or comparison.theirs()
                else []
            )
            self.effort += self._effort_of(len(probes)) * (1 + sum(each.slip is not None for each in changes) / 2)
            return comparison, {probe: comparison.values(probe) for probe in probes}
        return None

    def _liveliest(self, comparison: Comparison) -> list[Shape]:
        """Where no difference is known. A flat area of a picture would show nothing."""
        if (theirs := comparison.theirs()) is None or theirs.values.size > _MOST_SCANNED:
            return []
        return [tuple(map(int, np.unravel_index(theirs.values.argmax(), comparison.shape)))]

    def _examine(self, sample: Sample) -> None:
        comparison, changes, theirs = sample.comparison, sample.changes, sample.laid
        if theirs is None or not changes or sample in self._examined or any(key <= _key(changes) for key in self.found):
            return
        self._examined.add(sample)
        # Ours was computed the quick way, and a value near a half may have gone to the other side.
        slack = 1e-3 * sample.size + min(self.differences.tolerance if self.differences else 0, sample.size / 200)
        slack += 1.5 if comparison.is_picture or (comparison.arithmetic and comparison.file.is_integer_valued) else 0
        is_exact = comparison.arithmetic is None and not comparison.is_picture and comparison.rules[:2] == (None, None)
        if (sample.gaps > (1e-9 * sample.size if is_exact else 4 * slack)).mean() > (0 if is_exact else 0.01):
            return
        with suppress(ConvError):
            if any(each.recomputes for each in changes):
                self.effort += 4 * self._effort_of(len(sample.computed))
            intervals = {probe: comparison.probe(probe, changes) for probe in sample.computed}
            if any(theirs.part(probe).misfits(interval).any() for probe, interval in intervals.items()):
                return
            if not is_definite(sample, list(intervals.values()), self.differences):
                return
            self.effort += min(self._whole_effort(), _EFFORT / 8)
            if (place := comparison.first_difference(theirs, changes)) is None:
                self.found[_key(changes)] = changes
            else:
                self._near_misses.append((changes, place))

    def _cause(self, changes: Changes) -> Cause:
        """The settings beside an effect or a reading are only a suggestion, so they are tried."""
        imitable = all(change.has_words for change in changes)
        if imitable and not all(change.recomputes for change in changes):
            imitable = False
            with suppress(ConvError):
                comparison = self.baseline.changed(changes)
                imitable = (theirs := comparison.theirs()) is not None and not comparison.first_difference(theirs)
        return Cause(changes, imitable and not self.baseline.file.unknown)

    def _effort_of(self, probes: int) -> float:
        """Only an output can be computed in part."""
        per_probe = sum(0.4 + layer.costs.parameters / _PARAMETERS_PER_UNIT for layer in self.baseline.network.layers)
        return probes * per_probe if self.baseline.stage.is_output else 3 * per_probe + self._whole_effort() / 5

    def _whole_effort(self) -> float:
        layers = self.baseline.network.layers
        return sum(
            1 + (each.costs.macs or 0) / _MACS_PER_UNIT + prod(each.output.shape) / _CELLS_PER_UNIT for each in layers
        )


def _sample_effort(sample: Sample | None) -> float:
    return 0.25 + sum(each.size for each in sample.computed.values()) / _CELLS_PER_UNIT if sample else 0


def _clash(a: Change, b: Change) -> bool:
    return a.family == b.family and (a.layers == b.layers or not set(a.layers).isdisjoint(b.layers))


def _is_same(a: Sample, b: Sample) -> bool:
    same_shape = a.comparison.shape == b.comparison.shape
    return same_shape and bool(a.computed) and np.array_equal(a.ours, b.ours, equal_nan=True)


def _scrambles(root: Sample, sample: Sample) -> bool:
    """Whether its values have little to do with those before the change. Two such changes hide each other."""
    if not root.has_theirs or root.ours.shape != sample.ours.shape or not sample.changes[-1].recomputes:
        return True
    before, after = (np.nan_to_num(each - each.mean(1, keepdims=True)).ravel() for each in (root.ours, sample.ours))
    return bool((before @ after) ** 2 < 0.8 * (before @ before) * (after @ after))


def _likeliest(found: Iterable[Changes]) -> list[Changes]:
    """The simplest, and its rivals of as many changes. Fitted numbers are no rival to a computation without."""
    ranked = sorted(found, key=lambda changes: (cost_of(changes), len(changes)))
    ranked = [each for each in ranked if not any(_key(other) < _key(each) for other in ranked)]
    rivals: dict[tuple[object, ...], Changes] = {}
    for changes in ranked:
        if not rivals or (len(changes) <= len(ranked[0]) and not any(change.fitted for change in changes)):
            rivals.setdefault(tuple((change.explanation, change.layers) for change in changes), changes)
    return list(rivals.values())[:_MOST_CAUSES]
