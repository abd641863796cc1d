"""Sums that grow as the window moves: a transposed layer's output, and the gradients.

Each position of the window adds one term to each of several sums.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import product
from math import isfinite
from string import ascii_lowercase
from typing import NamedTuple

from convcli.display.arithmetic import DOTS, with_gaps
from convcli.display.worked import spans
from convcli.display.working import ROLES
from convcli.engine.arrays import Readable
from convcli.explain.excerpt import Excerpt
from convcli.explain.matrices import is_padding
from convcli.figures import sentences
from convcli.figures.description import AnimationStep, BoxKey, Panel, Sentence, short
from convcli.figures.panels import Panels, position_caption, tensor_reader, window_key
from convcli.figures.sentences import operand, plain
from convcli.geometry import Shape

_ROUNDING_ERROR = 1e-5  # What float32 may leave over, relative to the sizes of a sum's terms.
_MAX_LETTERS_WRITTEN = 6


class DrawnTerm(NamedTuple):
    """A term of a sum, with its place in the figure."""

    target: BoxKey
    """The box of the sum that it is added to."""
    value: float
    written: Sentence
    boxes: list[list[BoxKey]]
    """The boxes that it ties together, as in `AnimationStep.terms`."""
    factors: Sequence[BoxKey] = ()
    """If the term is a product, the boxes that show its factors or the product itself. They share a letter."""


class GrowingSums:
    """It shows sums as they grow. The terms that the excerpt leaves out are in them from the start."""

    def __init__(
        self, panels: Panels, terms_by_position: dict[Shape, list[DrawnTerm]], values: dict[BoxKey, float]
    ) -> None:
        """`values` has the final value of each sum that is shown."""
        self._panels = panels
        self._terms_by_position = terms_by_position
        self.values = values
        self.terms_by_target: dict[BoxKey, list[DrawnTerm]] = defaultdict(list)
        for terms in terms_by_position.values():
            for term in terms:
                self.terms_by_target[term.target].append(term)

    def answers(self) -> dict[BoxKey, AnimationStep]:
        """Work out each finished sum."""
        answers = {}
        for key in self.values:
            terms = self.terms_by_target[key]
            working = [self.equation(key)]
            letters = _letters(terms)
            if letters:
                working.insert(0, self._how_to_pair(key))
            elif not terms and not self._not_drawn(key):
                window = "window" if self._panels.excerpt.has_every_position else "window shown"
                working.insert(0, [plain(f"This cell is not in any {window}.")])
            answers[key] = AnimationStep(_boxes_of(terms) or [[key]], working, letters=letters)
        return answers

    def equation(self, key: BoxKey) -> Sentence:
        """Write one finished sum. Dots stand for the terms that the excerpt leaves out."""
        written = [term.written for term in self.terms_by_target[key]]
        if self._not_drawn(key):
            written.append([DOTS])
        return sentences.equation(self._panels.name(key), sentences.joined(written), self.values[key])

    def steps(self) -> Iterator[tuple[Shape, AnimationStep]]:
        """Give each position with its step. The step's working shows how one of the sums grows, as an example."""
        running_totals = {key: self._not_drawn(key) for key in self.values}
        writes = {key: short(total) for key, total in running_totals.items()}  # The first step writes every sum.
        for position, terms in self._terms_by_position.items():
            additions = []
            for term in terms:
                key = term.target
                if key not in self.values:  # The term lands on padding, or outside the excerpt.
                    continue
                before = running_totals[key]
                is_last = term is self.terms_by_target[key][-1]
                running_totals[key] = self.values[key] if is_last else before + term.value
                writes[key] = short(running_totals[key])
                additions.append(_Addition(before, term, running_totals[key]))
            working = []
            if additions:
                start = plain("For example, " if len(additions) > 1 else "Now ")
                working.append([start, *max(additions, key=_Addition.interest).sentence(self._panels)])
            caption = position_caption(self._panels.excerpt, position)
            yield position, AnimationStep(_boxes_of(terms), working, writes, caption=caption)
            writes = {}

    def _not_drawn(self, key: BoxKey) -> float:
        """The total of the terms that the excerpt leaves out. It is 0 if it is as small as rounding error."""
        values = [term.value for term in self.terms_by_target[key]]
        remainder = self.values[key] - sum(values)
        tolerance = _ROUNDING_ERROR * sum(map(abs, values))
        is_rounding_error = not isinstance(remainder, int) and abs(remainder) <= tolerance
        if is_rounding_error or (values and not isfinite(remainder)):
            return 0
        return remainder

    def _how_to_pair(self, target: BoxKey) -> Sentence:
        terms = self.terms_by_target[target]
        letters = " + ".join(ascii_lowercase[: min(len(terms), _MAX_LETTERS_WRITTEN)])
        if len(terms) > _MAX_LETTERS_WRITTEN or self._not_drawn(target):
            letters += ", and so on"
        first, second = ((key[0], ROLES[key[0]]) for key in terms[0].factors[:2])
        has_several_filters = len(terms[0].boxes) > 1
        start = f"In each {self._panels.filter_noun}, multiply" if has_several_filters else "Multiply"
        end = f" cells that have the same letter. Then add {letters}."
        return [plain(f"{start} the "), first, plain(" and "), second, plain(end)]


class ScaledKernels:
    """Each value of a `source` tensor is multiplied by the kernel, and added to one window of a `target` tensor.

    A transposed layer does this with its input, and the backward pass of a convolution with `dout`. The matrix that is
    named `col` has a row for each position, which holds what is added there.
    """

    def __init__(self, panels: Panels, source: str, values: Readable, col: str, target: str) -> None:
        self._panels = panels
        self._excerpt = excerpt = panels.excerpt
        self._source = source
        self._col = col
        self.target = target
        self.source_value = tensor_reader(excerpt, values)
        self._scaled_kernel = cache(partial(excerpt.stamp, values))
        self.terms_by_position = {
            position: [
                self._term(position, channel, tap)
                for channel, tap in product(excerpt.channels, excerpt.taps_in_view(position))
            ]
            for position in excerpt.every_position()
        }

    def col_panel(self) -> Panel:
        return self._panels.of_windows(self._col, "result", self._col_value)

    def col_answers(self) -> dict[BoxKey, AnimationStep]:
        """Work out each cell of the matrix, and say where it is added."""
        excerpt = self._excerpt
        return {
            window_key(self._col, position, channel, tap): self._col_answer(position, channel, tap)
            for position, channel, tap in product(excerpt.every_position(), excerpt.channels, excerpt.main_taps())
        }

    def sentence(self, position: Shape) -> Sentence:
        """Say what is added at one position, and where."""
        window = plain(f"to {self.target} at {spans(self._excerpt.window(position))}.")
        if len(self._excerpt.group_filters) > 1:
            kernels = f"the kernel of each {self._panels.filter_noun}"
            values = (f"its value of {self._source}", ROLES[self._source])
            return [plain("Multiply "), (kernels, "weights"), plain(" by "), values, plain(", and add them "), window]
        value = self._source_phrases(position)
        return [plain("Multiply "), ("the kernel", "weights"), plain(" by "), *value, plain(", and add it "), window]

    def _source_phrases(self, position: Shape) -> Sentence:
        """Write the source's value at a position, as in "dout[0, 1] = 2"."""
        filter = self._excerpt.filter
        name = self._panels.name((self._source, filter, *position))
        if self._panels.bare:
            return [(name, ROLES[self._source])]
        return sentences.value_of(name, self.source_value(filter, position), ROLES[self._source])

    def _col_answer(self, position: Shape, channel: int, tap: Shape) -> AnimationStep:
        term = self._term(position, channel, tap)
        sentence = [plain(f"This cell of {self._col} ")]
        if len(self._excerpt.group_filters) == 1:
            value_name, weight_name = map(self._panels.name, term.factors[:2])
            sentence += [plain("is "), (value_name, ROLES[self._source]), plain(" × "), (weight_name, "weights")]
            sentence += [sentences.equals(*term.written)]
        else:
            sentence += [plain(f"has one product for each {self._panels.filter_noun}: ")]
        sentence += sentences.with_result(self._products(position, channel, tap), term.value)
        return AnimationStep(term.boxes, [sentence, where_it_is_added(self._panels, term.target)])

    def _col_value(self, position: Shape, channel: int, tap: Shape) -> float:
        return self._scaled_kernel(position).item((channel - self._excerpt.group_channels.start, *tap))

    def _products(self, position: Shape, channel: int, tap: Shape) -> Sentence:
        """Write one cell of the matrix, which has a product for each filter."""
        excerpt = self._excerpt

        def written(filter: int) -> Sentence:
            value = operand(self.source_value(filter, position), ROLES[self._source])
            return [value, plain("×"), operand(excerpt.weight(filter, channel, tap), "weights")]

        filters = with_gaps(excerpt.filters, excerpt.group_filters)
        return sentences.joined([DOTS] if filter is None else written(filter) for filter in filters)

    def _term(self, position: Shape, channel: int, tap: Shape) -> DrawnTerm:
        excerpt = self._excerpt
        col_key = window_key(self._col, position, channel, tap)
        under_window, target = landing_boxes(excerpt, self.target, channel, excerpt.cell(position, tap))
        pairs: list[list[BoxKey]] = [
            [(self._source, filter, *position), ("kernel", filter, channel, *tap)] for filter in excerpt.filters
        ]
        written = self._products(position, channel, tap)
        if len(excerpt.group_filters) > 1:
            written = [plain("("), *written, plain(")")]
        return DrawnTerm(
            target,
            self._col_value(position, channel, tap),
            written,
            boxes=[[*pair, col_key, under_window, target] for pair in pairs],
            factors=[*(key for pair in pairs for key in pair), col_key],
        )


def landing_boxes(excerpt: Excerpt, tensor: str, channel: int, cell: Shape) -> tuple[BoxKey, BoxKey]:
    """Give a cell's box, and the box that gets what is added to it. They differ if the cell is padding that copies."""
    return (tensor, channel, *cell), (tensor, channel, *(excerpt.copied_from(cell) or cell))


def where_it_is_added(panels: Panels, target: BoxKey) -> Sentence:
    if is_padding(panels.excerpt.geometry, target[2:]):
        return [plain("It lands on the padding, so it is dropped.")]
    return [plain(f"It is added to {panels.name(target)}.")]


def cell_values(excerpt: Excerpt, tensor: str, read: Callable[[int, Shape], float]) -> dict[BoxKey, float]:
    """Read the cells of a tensor that are shown, without its padding."""
    return {
        (tensor, channel, *cell): read(channel, cell)
        for channel, cell in product(excerpt.channels, excerpt.every_cell())
        if not is_padding(excerpt.geometry, cell)
    }


def fullest(answers: dict[BoxKey, AnimationStep], tensor_name: str) -> AnimationStep:
    """Choose the sum of this tensor that has most terms. It suits a still picture, whose sums are finished."""
    candidates = [step for key, step in answers.items() if key[0] == tensor_name]
    nothing = AnimationStep([], [[plain("These windows hold only padding.")]])
    return max(candidates, key=lambda step: len(step.terms), default=nothing)


def merged(working: list[Sentence], steps: Sequence[AnimationStep]) -> AnimationStep:
    """Make one step that does all of these steps. They are at one position, so they share the last one's caption."""
    terms = [term for step in steps for term in step.terms]
    writes = {key: text for step in steps for key, text in step.writes.items()}
    return AnimationStep(terms, working, writes, caption=steps[-1].caption)


class _Addition(NamedTuple):
    """One term being added to the running total of a sum."""

    before: float
    term: DrawnTerm
    after: float

    def interest(self) -> tuple[bool, bool]:
        """The best example adds something other than 0, to a sum that was not empty."""
        return self.term.value != 0, self.before != 0

    def sentence(self, panels: Panels) -> Sentence:
        addition = [operand(self.before, "result"), plain(" + "), *self.term.written]
        start = plain(f"{panels.name(self.term.target)} becomes ")
        return [start, *sentences.with_result(addition, self.after)]


def _letters(terms: list[DrawnTerm]) -> dict[BoxKey, str]:
    """Give each product of a sum a letter. A box that is in several products gets all of their letters."""
    letters: dict[BoxKey, str] = {}
    if len(terms) > 1:
        for index, term in enumerate(terms):
            for key in term.factors:
                letters[key] = letters.get(key, "") + _letter(index)
    return letters


def _letter(index: int) -> str:
    """Count from a to z, then from a2 to z2, and so on."""
    rounds, place = divmod(index, len(ascii_lowercase))
    return f"{ascii_lowercase[place]}{rounds + 1}" if rounds else ascii_lowercase[place]


def _boxes_of(terms: list[DrawnTerm]) -> list[list[BoxKey]]:
    return [boxes for term in terms for boxes in term.boxes]
