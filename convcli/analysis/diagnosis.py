"""The search for why a result differs: cheapest combination of faults first, ruled out on a few cells."""

import heapq
import shlex
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from convcli.analysis import faults
from convcli.analysis.comparison import Trial, arranged
from convcli.analysis.differences import Differences
from convcli.analysis.effects import Effect, Span, scale_effects, storage_effects
from convcli.analysis.faults import Fault
from convcli.analysis.problem import Problem
from convcli.analysis.tolerance import Expected, Tolerance
from convcli.engine.arrays import Array
from convcli.engine.tiles import Tile
from convcli.errors import ConvError
from convcli.formats.tensor import Tensor
from convcli.formats.writing import PictureStyle
from convcli.geometry import Shape
from convcli.layers.numbers import FLOAT32, precision

Combination = tuple[Fault, ...]
Family = list[Fault]

_MOST_COST = 4.5
_MOST_CANDIDATES = 1200
_MOST_FULL_RUNS = 12
_MOST_CAUSES = 3


class Setting(NamedTuple):
    """All that a command line decides about a check."""

    problem: Problem
    style: PictureStyle
    rtol: float | None = None
    atol: float | None = None


class Cause(NamedTuple):
    parts: tuple[Fault | Effect, ...]
    flags: list[str]
    """The words that make the command reproduce the file; empty if no flags can."""

    @property
    def cost(self) -> float:
        return sum(part.cost for part in self.parts)


class Verdict(NamedTuple):
    their_shape: Shape
    differences: Differences | None
    """None if the shapes differ."""
    causes: list[Cause]
    searched: bool = True

    @property
    def match(self) -> bool:
        return self.differences is not None and not self.differences.total


def check(theirs: Tensor, vary: Callable[[Combination], Setting]) -> Verdict:
    """`vary` gives the command's setting with the flags of some faults added."""
    search = _Search(theirs, vary)
    trial = search.trial(())
    verdict = Verdict(theirs.array.shape, None if trial.theirs is None else trial.differences(trial.theirs), [])
    if not verdict.match and trial.picture and trial.picture.alters_pixels:
        as_written = trial.differences_as_written()
        if as_written is not None or trial.picture.can.lossy:
            return Verdict(theirs.array.shape, as_written, [], searched=False)
    if verdict.match:
        return verdict
    with np.errstate(all="ignore"):
        return verdict._replace(causes=search.run(trial.problem, verdict.differences))


class _Search:
    def __init__(self, theirs: Tensor, vary: Callable[[Combination], Setting]) -> None:
        self.file, self.vary = theirs, vary
        self.causes: list[Cause] = []
        self.suspects: list[Shape] = []
        self.storage: list[tuple[Effect, ...]] = []
        self.full_runs = 0

    def trial(self, combination: Combination) -> Trial:
        problem, style, rtol, atol = self.vary(combination)
        dtype = self.file.array.dtype
        # Text does not say what it was computed in, and float16 is a cause to name, not a tolerance to grant.
        their_type = None if dtype.kind != "f" else FLOAT32 if self.file.format == "text" else precision(dtype)
        return Trial(problem, self.file, Tolerance(rtol, atol, their_type), style)

    def run(self, problem: Problem, differences: Differences | None) -> list[Cause]:
        self.suspects = [differences.worst[0].place] if differences else []
        self.storage = storage_effects(self.file.array)
        self.is_constant = self.file.array.min() == self.file.array.max()
        shaping, others = _families(problem, self.file.picture is not None)
        starts = [
            each for each in islice(_cheapest_first([()], shaping), _MOST_CANDIDATES // 2) if self._could_fit(each)
        ]
        for combination in islice(_cheapest_first(starts, others), _MOST_CANDIDATES):
            cheapest = min((cause.cost for cause in self.causes), default=_MOST_COST)
            # Almost anything can give a constant, so it is evidence for one common fault at most.
            if (
                _cost(combination) > (faults.COMMON if self.is_constant else cheapest + 0.3)
                or self.full_runs >= _MOST_FULL_RUNS
            ):
                break
            try:
                self._examine(combination)
            except ConvError:
                continue  # These flags do not go together.
        causes = sorted(self.causes, key=lambda cause: cause.cost + 0.01 * (not cause.flags))
        return [cause for cause in causes if cause.cost <= causes[0].cost + 0.3][:_MOST_CAUSES]

    def _could_fit(self, combination: Combination) -> bool:
        try:
            problem = self.vary(combination).problem
        except ConvError:
            return False
        # A transposed kernel may still change the shape.
        reshapes = any(step.plan.rows.kernel != step.plan.columns.kernel for step in problem.chain.steps)
        return bool(np.prod(problem.chain.output.shape) == self.file.array.size) or (reshapes and len(combination) < 2)

    def _examine(self, combination: Combination) -> None:
        trial = self.trial(combination)
        expected: dict[Tile, Expected] = {}
        for misplaced, theirs in _arrangements(trial):
            if trial.needs_whole_result and not self._fit_stretch(trial, theirs):
                continue
            probes = _probes(trial.shape, self.suspects)

            def fits(probe: Tile, effects: Sequence[Effect], theirs: Array = theirs) -> bool:
                if probe not in expected:
                    expected[probe] = trial.expected(probe)
                return bool(trial.span(expected[probe], effects).holds(theirs[probe.slices]).all())

            fits(probes[0], ())
            epsilon = max(trial.expectation.epsilon, 2.0**-52)
            scalings = [
                (),
                *((each,) for each in scale_effects(expected[probes[0]].values, theirs[probes[0].slices], epsilon)),
            ]
            options = sorted(((*scaling, *storage) for scaling in scalings for storage in self.storage), key=_cost)
            for effects in options:
                parts: tuple[Fault | Effect, ...] = (*combination, *misplaced, *effects)
                if (
                    parts
                    and self._is_new(parts)
                    and all(fits(probe, effects) for probe in probes)
                    and self._confirm(trial, theirs, effects)
                ):
                    self.causes.append(
                        Cause(parts, [] if misplaced else self._flags(trial.problem, combination, effects))
                    )
                    break

    def _is_new(self, parts: tuple[Fault | Effect, ...]) -> bool:
        if _cost(parts) > (faults.COMMON + 0.3 if self.is_constant else _MOST_COST + 1):
            return False
        words = {(part.explanation, getattr(part, "layers", ())) for part in parts}
        return not any(
            _cost(parts) > cause.cost + 0.3
            or {(part.explanation, getattr(part, "layers", ())) for part in cause.parts} <= words
            for cause in self.causes
        )

    def _fit_stretch(self, trial: Trial, theirs: Array) -> bool:
        """A stretch needs the whole result's range, so first see on a few cells whether any stretch could fit."""
        probe = _probes(trial.shape, self.suspects)[0]
        ours, pixels = (
            each[:, : trial.problem.chain.output.colours].ravel().astype(float)
            for each in (trial.expected(probe).values, theirs[probe.slices])
        )
        if not np.isfinite(ours).all():
            return False
        line = np.stack([ours, np.ones_like(ours)], axis=1)
        if np.abs(line @ np.linalg.lstsq(line, pixels)[0] - pixels).max() > 1.5:
            return False
        self.full_runs += 1
        trial.fit_tone()
        return not trial.needs_whole_result

    def _confirm(self, trial: Trial, theirs: Array, effects: Sequence[Effect] = ()) -> bool:
        self.full_runs += theirs.size > 2**16
        differences = trial.differences(theirs, effects)
        self.suspects = [*self.suspects[:1], *(each.place for each in differences.worst[:1]), *self.suspects[1:4]]
        return not differences.total

    def _flags(self, problem: Problem, combination: Combination, effects: Sequence[Effect]) -> list[str]:
        if effects:
            last = (len(problem.chain.steps) - 1,)
            pairs = [effect.flags[index : index + 2] for effect in effects for index in range(0, len(effect.flags), 2)]
            combination += tuple(
                Fault("", shlex.join(pair), layers=last * (pair[0] in ("--dtype", "--bias"))) for pair in pairs
            )
            try:
                trial = self.trial(combination)
                if not pairs or trial.theirs is None or not self._confirm(trial, trial.theirs):
                    return []
            except ConvError:
                return []
        return command_words(combination, problem.chain.numbered)


def command_words(combination: Combination, numbered: bool) -> list[str]:
    words = []
    for fault in combination:
        if numbered and fault.layers:
            words += [word for layer in fault.layers for word in ("--amend", f"{layer + 1}: {fault.flags}")]
        else:
            words += fault.flags.split()
    return words


def _cost(parts: Sequence[Fault | Effect]) -> float:
    return sum(part.cost for part in parts)


def _families(problem: Problem, is_picture: bool) -> tuple[list[Family], list[Family]]:
    """Those that can change the shape, and the others."""
    found: tuple[list[Family], list[Family]] = [], [list(faults.pixel_range())] * is_picture
    for family in faults.INPUT_FAMILIES:
        if not (is_picture and family is faults.output_order):
            found[family not in faults.SHAPING].append(list(family(problem)))
    for layer_family in faults.LAYER_FAMILIES:
        per_layer = [
            [fault._replace(layers=(index,)) for fault in layer_family(step)]  # type: ignore[arg-type]
            for index, step in enumerate(problem.chain.steps)
        ]
        found[layer_family not in faults.SHAPING].extend([*per_layer, _in_every_layer(per_layer)])
    return found


def _in_every_layer(per_layer: list[Family]) -> Family:
    """One mistake in a program shows in all the layers that it can."""
    alike: dict[str, list[Fault]] = {}
    for fault in (fault for family in per_layer for fault in family):
        alike.setdefault(fault.flags, []).append(fault)
    return [
        same[0]._replace(layers=tuple(each.layers[0] for each in same), cost=same[0].cost + 0.05)
        for same in alike.values()
        if len(same) > 1
    ]


def _cheapest_first(starts: list[Combination], families: list[Family]) -> Iterator[Combination]:
    """Each start with at most one fault from each family."""
    queue = [(_cost(start), index, 0, start) for index, start in enumerate(starts)]
    heapq.heapify(queue)
    pushed = len(queue)
    while queue:
        cost, _, first_free, combination = heapq.heappop(queue)
        yield combination
        for index, family in enumerate(families[first_free:], first_free + 1):
            for fault in family:
                if cost + fault.cost <= _MOST_COST:
                    pushed += 1
                    heapq.heappush(queue, (cost + fault.cost, pushed, index, (*combination, fault)))


def _arrangements(trial: Trial) -> Iterator[tuple[tuple[Effect, ...], Array]]:
    """Their values in our order, as they are and under mix-ups that no flag imitates."""
    if (theirs := trial.theirs) is not None:
        yield (), theirs
        if trial.shape[1] > 1:
            yield (
                (Effect("the output's channels are in reverse order (BGR)", _unchanged, "OpenCV's imwrite", 1.4),),
                theirs[:, ::-1],
            )
    layout = trial.problem.output_frame.layout
    mix_ups = {
        layout.replace("hw", "wh"): "the output has its axes in another order: width before height",
        layout[::-1]: "the output has its axes in reverse order (column-major)",
    }
    for axes, words in mix_ups.items() if min(trial.shape[2:]) > 1 and trial.picture is None else ():
        if (turned := arranged(trial.file.array, trial.shape, axes)) is not None:
            yield (Effect(words, _unchanged, "MATLAB, Fortran, [x][y] indexing", 1.3),), turned


def _unchanged(span: Span) -> Span:
    return span


def _probes(shape: Shape, suspects: list[Shape]) -> list[Tile]:
    """Small blocks: around known differences, in the middle and in two corners."""
    images, channels, *sides = shape
    places = [*suspects, (0, 0, sides[0] // 2, sides[1] // 2), (0, 0, 0, 0), (images, 0, *sides)]
    reach = 6 if channels < 8 else 2
    probes = []
    for image, _, *centre in places:
        starts = [max(0, min(place - reach // 2, side - reach)) for place, side in zip(centre, sides, strict=True)]
        rows, columns = (range(side)[start : start + reach] for start, side in zip(starts, sides, strict=True))
        probes.append(Tile(range(images)[min(image, images - 1) :][:1], range(channels), rows, columns))
    return list(dict.fromkeys(probes))
