"""Sums that grow as the window moves: a transposed layer's output, and the gradients.

Each position of the window adds one term to each of several sums. Every such sum is a `WorkedSum`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import isfinite
from typing import NamedTuple

import numpy as np

from convcli.display.worked import spans
from convcli.engine.arrays import Array
from convcli.explain.excerpt import Excerpt
from convcli.explain.matrices import is_padding
from convcli.explain.worked_sum import TermGroup, WorkedSum, total_of
from convcli.figures import sentences
from convcli.figures.description import AnimationStep, BoxKey, Panel, Phrase, Sentence, short
from convcli.figures.panels import Panels, window_key
from convcli.figures.sentences import ROLES, operand, plain
from convcli.geometry import Shape
from convcli.layers.layer import Layer
from convcli.layout import Layout
from convcli.notation import commas, indexed

_ROUNDING_ERROR = 1e-5  # What float32 may leave over, relative to the sizes of a sum's terms.


class DrawnTerm(NamedTuple):
    """A term of a sum, with its place in the figure."""

    target: BoxKey
    """The box of the sum that it is added to."""
    term: TermGroup
    boxes: list[list[BoxKey]]
    """The boxes that it ties together, as in `Step.terms`."""


def single_term(
    values_name: str, value: float, factors_name: str = "", factor: float | None = None, total: float | None = None
) -> TermGroup:
    """Make a group of one term. It holds Python's own numbers, so that integers stay exact."""
    factors = None if factor is None else np.array([factor], object)
    values = np.array([value], object)
    return TermGroup("", values, factors, values_name=values_name, factors_name=factors_name, total=total)


class SumAnimation:
    """It shows sums as they grow. The terms that the excerpt leaves out are in them from the start."""

    def __init__(
        self,
        layer: Layer,
        terms_by_position: dict[Shape, list[DrawnTerm]],
        values: dict[BoxKey, float],
        user_index: Callable[[BoxKey], Shape],
    ) -> None:
        """`values` has the final value of each sum that is shown, and `user_index` gives the index to name it by."""
        self._terms_by_position = terms_by_position
        self._terms_by_target: dict[BoxKey, list[DrawnTerm]] = defaultdict(list)
        for drawn_terms in terms_by_position.values():
            for drawn in drawn_terms:
                self._terms_by_target[drawn.target].append(drawn)
        self._sums: dict[BoxKey, WorkedSum] = {}
        for key, value in values.items():
            groups = [drawn.term for drawn in self._terms_by_target[key]]
            self._sums[key] = WorkedSum(layer, key[0], user_index(key), groups, total_of(groups), value)

    def answers(self) -> dict[BoxKey, AnimationStep]:
        """Work out each finished sum."""
        answers = {}
        for key, worked in self._sums.items():
            terms = sentences.joined(map(sentences.term, worked.groups), has_more=bool(_not_drawn(worked)))
            boxes = _boxes_of(self._terms_by_target[key]) or [[key]]
            answers[key] = AnimationStep(boxes, [sentences.equation(worked, terms)])
        return answers

    def steps(self) -> Iterator[AnimationStep]:
        """Make a step for each position. Its working shows how one of the sums grows, as an example."""
        running_totals = {key: _not_drawn(worked) for key, worked in self._sums.items()}
        terms_left = {key: len(worked.groups) for key, worked in self._sums.items()}
        for drawn_terms in self._terms_by_position.values():
            writes = {}
            additions = []
            for key, term, _ in drawn_terms:
                if key not in self._sums:  # The term lands on padding, or outside the excerpt.
                    continue
                worked, before = self._sums[key], running_totals[key]
                terms_left[key] -= 1
                after = before + term.total if terms_left[key] else worked.value
                running_totals[key] = after
                writes[key] = short(after)
                additions.append(_Addition(worked, before, term, after))
            working = [max(additions, key=_Addition.interest).sentence()] if additions else []
            yield AnimationStep(_boxes_of(drawn_terms), working, writes)


class Stamps(NamedTuple):
    """How each value of a source tensor lays a stamp on a target tensor."""

    excerpt: Excerpt
    source: str
    source_layout: Layout
    source_value: Callable[[int, Shape], float]
    """It takes a filter and a position."""
    stamp: Callable[[Shape], Array]
    """It takes a position, and gives an array of (the group's channels, window...)."""
    col: str
    """The name of the matrix that has a stamp in each row."""
    target: str
    target_layout: Layout
    pad_mode: str = "zeros"
    """What lands on padding goes to the cell that the padding copies, if there is one."""

    def source_name(self, position: Shape) -> str:
        """Name the source's value at a position, as in "dout[0, 1]"."""
        index = (self.excerpt.image, self.excerpt.filter, *position)
        return indexed(self.source, self.source_layout.to_user_axes(index))

    def col_panel(self, panels: Panels) -> Panel:
        return panels.of_windows(self.col, "result", self._stamp_value)

    def animation(self, target_value: Callable[[int, Shape], float]) -> SumAnimation:
        """Show the target's cells growing to their final values, which `target_value` reads."""
        excerpt = self.excerpt
        values: dict[BoxKey, float] = {
            (self.target, channel, *cell): target_value(channel, cell)
            for channel, cell in product(excerpt.channels, excerpt.every_cell())
            if not is_padding(excerpt.geometry, cell)
        }
        terms = {position: list(self._drawn_terms(position)) for position in excerpt.every_position()}
        return SumAnimation(
            excerpt.layer, terms, values, lambda key: self.target_layout.to_user_axes((excerpt.image, *key[1:]))
        )

    def sentence(self, position: Shape) -> Sentence:
        """Say what the stamp of one position is, and where it goes."""
        excerpt, role = self.excerpt, ROLES[self.source]
        window: Phrase = (f"{self.target} {spans(excerpt.window(position))}", "result")
        if len(excerpt.group_filters) > 1:
            values: Phrase = (f"{self.source} at {commas(position)}", role)
            return [values, plain(" times "), ("each kernel", "weights"), plain(", summed, is added to "), window]
        value = self.source_value(excerpt.filter, position)
        start = [(f"{self.source_name(position)} is {short(value)}", role), plain(", so "), operand(value, role)]
        match excerpt.layer.reduction.operation:
            case "average":
                return [*start, plain(" is shared evenly among "), window]
            case "max" | "median":
                return [*start, plain(" goes to the winner in "), window]
            case _:
                return [*start, plain(" times "), ("the kernel", "weights"), plain(" is added to "), window]

    def _stamp_value(self, position: Shape, channel: int, tap: Shape) -> float:
        return self.stamp(position).item((channel - self.excerpt.group_channels.start, *tap))

    def _drawn_terms(self, position: Shape) -> Iterator[DrawnTerm]:
        excerpt = self.excerpt
        # With several filters, or with pooling, a cell of the stamp is not one product, so only its value is written.
        is_one_product = len(excerpt.group_filters) == 1 and not excerpt.layer.reduction.is_pooling
        for channel, tap in product(excerpt.channels, excerpt.every_tap()):
            stamp_value = self._stamp_value(position, channel, tap)
            if is_one_product:
                value = self.source_value(excerpt.filter, position)
                weight = excerpt.weight(excerpt.filter, channel, tap)
                term = single_term(self.source, value, "weights", weight, total=stamp_value)
            else:
                term = single_term("stamp", stamp_value)
            cell = excerpt.cell(position, tap)
            target = (self.target, channel, *(excerpt.copied_from(cell, self.pad_mode) or cell))
            landing = [window_key(self.col, position, channel, tap), (self.target, channel, *cell), target]
            boxes = [
                [(self.source, filter, *position), ("kernel", filter, channel, *tap), *landing]
                for filter in excerpt.filters
            ]
            yield DrawnTerm(target, term, boxes)


def fullest(answers: dict[BoxKey, AnimationStep], tensor_name: str) -> AnimationStep:
    """Choose the sum of this tensor where most stamps overlap. It suits a still picture, whose sums are finished."""
    candidates = [step for key, step in answers.items() if key[0] == tensor_name]
    nothing = AnimationStep([], [[plain("These windows hold only padding.")]])
    return max(candidates, key=lambda step: len(step.terms), default=nothing)


def merged(first_line: Sentence, steps: Sequence[AnimationStep]) -> AnimationStep:
    """Make one step that does all of these steps."""
    return AnimationStep(
        [term for step in steps for term in step.terms],
        [first_line, *(sentence for step in steps for sentence in step.working)],
        {key: text for step in steps for key, text in step.writes.items()},
    )


class _Addition(NamedTuple):
    """One term being added to the running total of a sum."""

    worked: WorkedSum
    before: float
    term: TermGroup
    after: float

    def interest(self) -> tuple[bool, bool]:
        """The best example adds something other than 0, to a sum that was not empty."""
        return self.term.total != 0, self.before != 0

    def sentence(self) -> Sentence:
        start: Sentence = [(self.worked.name, "result"), plain(" becomes "), operand(self.before, "result")]
        return [*start, plain(" + "), *sentences.term(self.term), plain(" = "), (short(self.after), "result")]


def _not_drawn(worked: WorkedSum) -> float:
    """The total of the terms that the excerpt leaves out. It is 0 if it is as small as rounding error."""
    remainder = worked.remainder
    tolerance = _ROUNDING_ERROR * sum(map(abs, worked.subtotals))
    is_rounding_error = not isinstance(remainder, int) and abs(remainder) <= tolerance
    return 0 if is_rounding_error or not isfinite(remainder) else remainder


def _boxes_of(drawn_terms: list[DrawnTerm]) -> list[list[BoxKey]]:
    return [boxes for drawn in drawn_terms for boxes in drawn.boxes]
