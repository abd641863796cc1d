"""Why a result differs. Each candidate is ruled out on a few cells, and named only if it reproduces the whole file."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from convcli.check.candidates import MOST_COST, candidates, cost_of
from convcli.check.causes.change import Cause, Change, Changes
from convcli.check.causes.scaling import scale_effects, shifts
from convcli.check.causes.storage import storage_effects
from convcli.check.comparison import Comparison, Rules
from convcli.check.differences import Differences
from convcli.engine.arrays import Array
from convcli.engine.tiles import Tile
from convcli.errors import ConvError
from convcli.geometry import Shape
from convcli.network import Network

_MOST_LONG_RUNS = 12
_MOST_CAUSES = 3
_AS_LIKELY = 0.15  # A cause that costs only this much more than the best is named too.


class Search:
    def __init__(self, baseline: Comparison, differences: Differences | None) -> None:
        self.network, self.file, self.rules = baseline.network, baseline.file, baseline.rules
        self.storage = storage_effects(self.file.array, baseline.epsilon)
        self.worst = differences.worst[0] if differences else None
        self.suspects = [self.worst.place] if self.worst else []
        self.causes: list[Cause] = []
        self.long_runs = 0
        # Almost anything can give a constant, so it is evidence for one common fault at most, and zeros for none.
        low, high = self.file.array.min(), self.file.array.max()
        self.cost_limit = MOST_COST + 1 if low != high else 1.1 if low else -1

    def run(self) -> list[Cause]:
        for changes in candidates(self.network, self.file.picture is not None, self._has_right_size):
            if cost_of(changes) > self.cost_limit or self.long_runs >= _MOST_LONG_RUNS:
                break
            with suppress(ConvError):  # These settings do not go together.
                self._examine(changes)
        likely = [cause for cause in self.causes if cost_of(cause.changes) <= self.cost_limit]
        return sorted(likely, key=lambda cause: (round(cost_of(cause.changes), 2), not cause.imitable))[:_MOST_CAUSES]

    def _changed(self, changes: Changes) -> tuple[Network, Rules]:
        """Each setting goes to the description that has it: a layer's, the input's or the comparison's."""
        network, rules, descriptions = self.network, self.rules, list(self.network.descriptions)
        others: dict[str, Any] = {}
        for change in changes:
            for number, settings in change.by_layer(len(descriptions)):
                if number is None:
                    others |= settings
                else:
                    descriptions[number - 1] = descriptions[number - 1]._replace(**settings)
        for description, before in zip(descriptions, network.descriptions, strict=True):
            if description is not before:
                description.check()
        rules = _with(rules._replace(style=_with(rules.style, others)), others)
        return Network(_with(network.input, others), network.layout, descriptions, network.numbered, network), rules

    def _compared(self, changes: Changes) -> Comparison:
        network, rules = self._changed(changes)
        return Comparison(network, self.file, rules)

    def _has_right_size(self, changes: Changes) -> bool:
        try:
            network = self._changed(changes)[0]
        except ConvError:
            return False
        may_be_transposed = len(changes) < 2 and any(len(set(layer.plan.size)) > 1 for layer in network.layers)
        return prod(network.output.shape) == self.file.array.size or may_be_transposed

    def _examine(self, changes: Changes) -> None:
        comparison = self._compared(changes)
        for misplaced, theirs in comparison.arrangements():
            for effects in self._effects_that_fit(comparison, theirs, thorough=not (changes or misplaced)):
                whole = (*changes, *misplaced, *effects)
                if not (whole and self._is_new(whole)) or (changes and self._only_widens(comparison, theirs, effects)):
                    continue
                if self._reproduces(comparison, theirs, effects):
                    self.causes.append(
                        Cause(whole, imitable=not misplaced and self._settings_imitate(changes, effects))
                    )
                    self.cost_limit = min(self.cost_limit, cost_of(whole) + _AS_LIKELY)
                    break

    def _effects_that_fit(self, comparison: Comparison, theirs: Array, thorough: bool) -> Iterator[Changes]:
        """Those that survive the probes, cheapest first."""
        probes = _probes(comparison.shape, self.suspects)
        if comparison.needs_whole_result:
            if not comparison.could_be_stretched_to(theirs, probes[0]):
                return
            self.long_runs += theirs.size > 2**16
        sample = comparison.probe(probes[0]).values, theirs[probes[0].slices]
        scalings = [(), *((effect,) for effect in scale_effects(*sample, comparison.epsilon))]
        if thorough and comparison.network.output.dtype.kind != "f" and len(np.unique(sample[1])) >= 6:
            scalings += [(effect,) for effect in shifts()]
        for effects in sorted(((*scaling, *storage) for scaling in scalings for storage in self.storage), key=cost_of):
            if all(comparison.probe(probe, effects).holds(theirs[probe.slices]).all() for probe in probes):
                yield effects

    def _only_widens(self, comparison: Comparison, theirs: Array, effects: Changes) -> bool:
        """A change that accepts our value as well as theirs has explained nothing."""
        worst = self.worst
        if worst is None or not all(place < size for place, size in zip(worst.place, comparison.shape, strict=True)):
            return False
        span = comparison.probe(position_of(worst.place, comparison.shape), effects)
        return span.holds(np.array(worst.ours))[0, worst.place[1]].item() and theirs[worst.place] == worst.theirs

    def _is_new(self, changes: Changes) -> bool:
        def names(changes: Changes) -> set[object]:
            return {(change.explanation, change.layers) for change in changes}

        is_known = any(names(cause.changes) <= names(changes) for cause in self.causes)
        return cost_of(changes) <= self.cost_limit and not is_known

    def _reproduces(self, comparison: Comparison, theirs: Array, effects: Sequence[Change] = ()) -> bool:
        self.long_runs += theirs.size > 2**16
        differences = comparison.differences(theirs, effects)
        if differences.total:  # Where this one failed, the next may too.
            self.suspects = [*self.suspects[:1], differences.worst[0].place, *self.suspects[1:4]]
        return not differences.total

    def _settings_imitate(self, changes: Changes, effects: Changes) -> bool:
        """An effect's settings are only a suggestion, so they are tried."""
        with suppress(ConvError):
            comparison = self._compared((*changes, *effects))
            return not effects or (comparison.theirs is not None and self._reproduces(comparison, comparison.theirs))
        return False


def position_of(place: Shape, shape: Shape) -> Tile:
    """All channels of one value's position."""
    return Tile.at(place).with_channels(range(shape[1]))


def _with(description: Any, settings: dict[str, Any]) -> Any:
    return description._replace(**{name: value for name, value in settings.items() if name in description._fields})


def _probes(shape: Shape, suspects: list[Shape]) -> list[Tile]:
    """Small blocks: around known differences, in the middle and in two corners."""
    images, channels, *sides = shape
    middle, first, last = (0, 0, *(side // 2 for side in sides)), (0,) * len(shape), (images - 1, 0, *sides)
    reach = round((36 if channels < 8 else 4) ** (1 / max(1, len(sides))))
    probes = []
    for image, _, *centre in [*suspects, middle, first, last]:
        starts = [max(0, min(place - reach // 2, side - reach)) for place, side in zip(centre, sides, strict=True)]
        cells = (range(side)[start : start + reach] for start, side in zip(starts, sides, strict=True))
        probes.append(Tile((range(image, image + 1), range(channels), *cells)))
    return list(dict.fromkeys(probes))
