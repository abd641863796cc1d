"""Why a result differs. Each candidate is ruled out on a few cells, and named only if it reproduces the whole file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from math import prod
from typing import NamedTuple

import numpy as np

from convcli.analysis import loops
from convcli.analysis.candidates import MOST_COST, Combination, candidates, command_words, cost_of
from convcli.analysis.comparison import Setting, Trial
from convcli.analysis.differences import Differences
from convcli.analysis.effects.effect import Effect
from convcli.analysis.effects.scaling import scale_effects, shifts
from convcli.analysis.effects.storage import storage_effects
from convcli.analysis.faults.fault import Fault
from convcli.engine.arrays import Array
from convcli.engine.tiles import Tile
from convcli.errors import ConvError
from convcli.formats.tensor import Tensor
from convcli.geometry import Shape

Parts = tuple[Fault | Effect, ...]
Vary = Callable[[Combination], Setting]

_MOST_LONG_RUNS = 12
_MOST_CAUSES = 3
_LOOP_TOOLS = "a loop in C, PyTorch's avg_pool2d"
_AS_LIKELY = 0.15  # A cause that costs only this much more than the best is named too.


class Cause(NamedTuple):
    parts: Parts
    flags: list[str]
    """The words that make the command reproduce the file; empty if no flags can."""
    remedy: str = ""


class Verdict(NamedTuple):
    their_shape: Shape
    differences: Differences | None
    """None if the shapes differ."""
    causes: list[Cause]
    searched: bool = True

    @property
    def match(self) -> bool:
        return self.differences is not None and not self.differences.total


def check(file: Tensor, vary: Vary) -> Verdict:
    """`vary` gives the command's setting with the flags of some faults added."""
    trial = Trial(vary(()), file)
    with np.errstate(all="ignore"):
        verdict = Verdict(file.array.shape, _differences(trial), [])
        if verdict.match:
            return verdict
        if trial.picture and trial.picture.alters_pixels:
            as_written = trial.differences_as_written()
            if as_written is not None or trial.picture.can.lossy:
                return Verdict(file.array.shape, as_written, [], searched=False)
        causes = _rounding_causes(trial, verdict.differences) or _Search(trial, vary, verdict.differences).run()
    return verdict._replace(causes=causes)


def _differences(trial: Trial) -> Differences | None:
    if (theirs := trial.theirs) is None:
        return None
    found = trial.differences(theirs)
    if found.total and _has_long_sums(trial):
        thorough = Trial(trial.setting, trial.file, follows_partial_sums=True)
        if _accounts_for_worst(thorough, theirs, found):
            return thorough.differences(theirs)
    return found


def _rounding_causes(trial: Trial, found: Differences | None) -> list[Cause]:
    """Correct code whose rounding strays further than any tolerance may reach."""
    if found is None or (theirs := trial.theirs) is None or trial.reference is None:
        return []
    dtype = trial.reference.arithmetic.dtype
    for order in loops.ORDERS if _has_long_sums(trial) else ():
        loop = Trial(trial.setting, trial.file, loop_order=order)
        if _accounts_for_worst(loop, theirs, found) and not loop.differences(theirs).total:
            words = f"only rounding differs: a plain {dtype} running sum strays this far over so many terms"
            return [Cause((Effect(words, tools=_LOOP_TOOLS),), [], "Sum in blocks, or in a wider type.")]
    is_chain = len(trial.problem.chain.steps) > 1
    if is_chain and not Trial(trial.setting._replace(atol=0), trial.file).differences(theirs).total:
        words = f"only rounding differs: it is our own {dtype} result, and these layers magnify its error"
        return [Cause((Effect(words),), ["--atol", "0"])]
    return []


def _has_long_sums(trial: Trial) -> bool:
    return trial.reference is not None and any(map(loops.applies, trial.problem.chain.steps))


def _accounts_for_worst(trial: Trial, theirs: Array, found: Differences) -> bool:
    """A few cells rule out most of what would be slow to try on the whole file."""
    trial.fit_tone()
    cells = (Tile.at(image, trial.shape[1], row, column) for image, _, row, column in (d.place for d in found.worst))
    return all(trial.span(trial.probe(cell)).holds(theirs[cell.slices]).all() for cell in cells)


class _Search:
    def __init__(self, baseline: Trial, vary: Vary, differences: Differences | None) -> None:
        self.problem, self.file, self.vary = baseline.problem, baseline.file, vary
        self.storage = storage_effects(self.file.array, baseline.epsilon)
        self.worst = differences.worst[0] if differences else None
        self.suspects = [self.worst.place] if self.worst else []
        self.causes: list[Cause] = []
        self.long_runs = 0
        # Almost anything can give a constant, so it is evidence for one common fault at most.
        self.cost_limit = 1.1 if self.file.array.min() == self.file.array.max() else MOST_COST + 1

    def run(self) -> list[Cause]:
        for combination in candidates(self.problem, self.file.picture is not None, self._has_right_size):
            if cost_of(combination) > self.cost_limit or self.long_runs >= _MOST_LONG_RUNS:
                break
            with suppress(ConvError):  # These flags do not go together.
                self._examine(combination)
        likely = [cause for cause in self.causes if cost_of(cause.parts) <= self.cost_limit]
        return sorted(likely, key=lambda cause: (round(cost_of(cause.parts), 2), not cause.flags))[:_MOST_CAUSES]

    def _has_right_size(self, combination: Combination) -> bool:
        try:
            chain = self.vary(combination).problem.chain
        except ConvError:
            return False
        may_be_transposed = len(combination) < 2 and any(len(set(step.plan.size)) > 1 for step in chain.steps)
        return prod(chain.output.shape) == self.file.array.size or may_be_transposed

    def _examine(self, combination: Combination) -> None:
        trial = Trial(self.vary(combination), self.file)
        for misplaced, theirs in trial.arrangements():
            for effects in self._effects_that_fit(trial, theirs, thorough=len(combination) + len(misplaced) == 0):
                parts: Parts = (*combination, *misplaced, *effects)
                if not effects and self._only_widens(trial, theirs):
                    break
                if parts and self._is_new(parts) and self._reproduces(trial, theirs, effects):
                    self.causes.append(Cause(parts, [] if misplaced else self._flags(combination, effects)))
                    self.cost_limit = min(self.cost_limit, cost_of(parts) + _AS_LIKELY)
                    break

    def _effects_that_fit(self, trial: Trial, theirs: Array, thorough: bool) -> Iterator[tuple[Effect, ...]]:
        """Those that survive the probes, cheapest first."""
        probes = _probes(trial.shape, self.suspects)
        if trial.needs_whole_result:
            if not trial.could_be_stretched_to(theirs, probes[0]):
                return
            self.long_runs += theirs.size > 2**16
            trial.fit_tone()
        sample = trial.probe(probes[0]).values, theirs[probes[0].slices]
        scalings = [(), *((effect,) for effect in scale_effects(*sample, trial.epsilon))]
        if thorough and trial.problem.chain.output.dtype.kind != "f" and len(np.unique(sample[1])) >= 6:
            scalings += [(effect,) for effect in shifts()]
        for effects in sorted(((*scaling, *storage) for scaling in scalings for storage in self.storage), key=cost_of):
            if all(trial.span(trial.probe(probe), effects).holds(theirs[probe.slices]).all() for probe in probes):
                yield effects

    def _only_widens(self, trial: Trial, theirs: Array) -> bool:
        """A change that accepts our value as well as theirs has explained nothing."""
        if self.worst is None or not all(
            place < size for place, size in zip(self.worst.place, trial.shape, strict=True)
        ):
            return False
        image, channel, row, column = self.worst.place
        cell = Tile.at(image, trial.shape[1], row, column)
        accepts_ours = trial.span(trial.probe(cell)).holds(np.array(self.worst.ours))[0, channel].item()
        return accepts_ours and theirs[self.worst.place].item() == self.worst.theirs

    def _is_new(self, parts: Parts) -> bool:
        def names(parts: Parts) -> set[object]:
            return {part if isinstance(part, Fault) else part.explanation for part in parts}

        return cost_of(parts) <= self.cost_limit and not any(
            names(cause.parts) <= names(parts) for cause in self.causes
        )

    def _reproduces(self, trial: Trial, theirs: Array, effects: Sequence[Effect] = ()) -> bool:
        self.long_runs += theirs.size > 2**16
        differences = trial.differences(theirs, effects)
        if differences.total:  # Where this one failed, the next may too.
            self.suspects = [*self.suspects[:1], differences.worst[0].place, *self.suspects[1:4]]
        return not differences.total

    def _flags(self, combination: Combination, effects: Sequence[Effect]) -> list[str]:
        """An effect's flags are only a suggestion, so they are tried."""
        chain = self.problem.chain
        for effect in effects:
            if effect.layer_flags:
                combination += (Fault("", effect.layer_flags, layers=(len(chain.steps) - 1,)),)
            if effect.flags:
                combination += (Fault("", effect.flags),)
        with suppress(ConvError):
            trial = Trial(self.vary(combination), self.file)
            if not effects or (trial.theirs is not None and self._reproduces(trial, trial.theirs)):
                return command_words(combination, chain.numbered)
        return []


def _probes(shape: Shape, suspects: list[Shape]) -> list[Tile]:
    """Small blocks: around known differences, in the middle and in two corners."""
    images, channels, *sides = shape
    places = [*suspects, (0, 0, sides[0] // 2, sides[1] // 2), (0, 0, 0, 0), (images - 1, 0, *sides)]
    reach = 6 if channels < 8 else 2
    probes = []
    for image, _, *centre in places:
        starts = [max(0, min(place - reach // 2, side - reach)) for place, side in zip(centre, sides, strict=True)]
        rows, columns = (range(side)[start : start + reach] for start, side in zip(starts, sides, strict=True))
        probes.append(Tile(range(image, image + 1), range(channels), rows, columns))
    return list(dict.fromkeys(probes))
