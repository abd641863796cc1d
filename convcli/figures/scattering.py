"""Sums that grow as the window moves: a transposed layer's output, and the gradients."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import isfinite
from typing import NamedTuple

from convcli.display.worked import spans
from convcli.engine.arrays import Array
from convcli.explain.excerpt import Excerpt
from convcli.explain.matrices import is_padding
from convcli.figures import sentences
from convcli.figures.description import Key, Panel, Phrase, Role, Sentence, Step, short
from convcli.figures.panels import Panels, window_key
from convcli.figures.sentences import number, plain
from convcli.geometry import Shape
from convcli.layout import Layout
from convcli.notation import commas, indexed

_ROUNDING = 1e-5  # Of the sizes of a sum's terms: what float32 may leave over.


class Addend(NamedTuple):
    target: Key
    value: float
    words: Sentence
    terms: list[list[Key]]


class Growing:
    """Sums that each position adds to. What the excerpt leaves out is in them from the start."""

    def __init__(
        self, addends: dict[Shape, list[Addend]], totals: dict[Key, float], name: Callable[[Key], str]
    ) -> None:
        self.addends, self.totals, self.name = addends, totals, name
        self._of_target: dict[Key, list[Addend]] = defaultdict(list)
        for addend in (each for own in addends.values() for each in own):
            self._of_target[addend.target].append(addend)

    def answers(self) -> dict[Key, Step]:
        found = {}
        for key, total in self.totals.items():
            addends = self._of_target[key]
            words = sentences.joined((each.words for each in addends), has_more=bool(self._rest(key)))
            terms = [term for each in addends for term in each.terms] or [[key]]
            found[key] = Step(terms, [sentences.equation(self.name(key), words, total)])
        return found

    def steps(self) -> Iterator[Step]:
        """One for each position. Its working is one sum that was not empty, if there is one."""
        so_far = {key: self._rest(key) for key in self.totals}
        waiting = {key: len(self._of_target[key]) for key in self.totals}
        for addends in self.addends.values():
            writes, examples = {}, []
            for key, value, words, _ in (each for each in addends if each.target in self.totals):
                before, waiting[key] = so_far[key], waiting[key] - 1
                so_far[key] = before + value if waiting[key] else self.totals[key]
                writes[key] = short(so_far[key])
                grows: Sentence = [(self.name(key), "result"), plain(" becomes "), number(before, "result")]
                sentence = [*grows, plain(" + "), *words, plain(" = "), (writes[key], "result")]
                examples.append(((value != 0, before != 0), sentence))
            working = [max(examples, key=lambda example: example[0])[1]] if examples else []
            yield Step([term for each in addends for term in each.terms], working, writes)

    def _rest(self, key: Key) -> float:
        values = [each.value for each in self._of_target[key]]
        rest = self.totals[key] - sum(values)
        is_noise = not isinstance(rest, int) and abs(rest) <= _ROUNDING * sum(map(abs, values))
        return 0 if is_noise or not isfinite(rest) else rest


class Stamps(NamedTuple):
    """Each value of one tensor lays a stamp on another."""

    name: str
    role: Role
    layout: Layout
    value: Callable[[int, Shape], float]
    """From a filter and a position."""
    stamp: Callable[[Shape], Array]
    weights: Array | None
    col: str
    target: str
    target_layout: Layout
    mode: str = "zeros"
    """What lands on padding goes to the cell that the padding copies, if any."""

    def col_panel(self, panels: Panels) -> Panel:
        first = panels.excerpt.group_channels.start
        return panels.of_windows(
            self.col, "result", lambda position, channel, tap: self.stamp(position).item((channel - first, *tap))
        )

    def growing(self, excerpt: Excerpt, total: Callable[[int, Shape], float]) -> Growing:
        totals: dict[Key, float] = {
            (self.target, channel, *cell): total(channel, cell)
            for channel, cell in product(excerpt.channels, excerpt.every_cell())
            if not is_padding(excerpt.geometry, cell)
        }
        addends = {position: list(self._addends(excerpt, position)) for position in excerpt.every_position()}
        return Growing(addends, totals, lambda key: named(key, excerpt.image, self.target_layout))

    def sentence(self, excerpt: Excerpt, position: Shape) -> Sentence:
        where: Phrase = (f"{self.target} {spans(excerpt.window(position))}", "result")
        if len(excerpt.group_filters) > 1:
            values: Phrase = (f"{self.name} at {commas(position)}", self.role)
            return [values, plain(" times "), ("each kernel", "weights"), plain(", summed, is added to "), where]
        name = named((self.name, excerpt.filter, *position), excerpt.image, self.layout)
        value = self.value(excerpt.filter, position)
        start: Sentence = [(f"{name} is {short(value)}", self.role), plain(", so "), number(value, self.role)]
        if self.weights is not None:
            return [*start, plain(" times "), ("the kernel", "weights"), plain(" is added to "), where]
        how = " is shared evenly among " if excerpt.layer.reduction.is_average else " goes to the winner in "
        return [*start, plain(how), where]

    def _addends(self, excerpt: Excerpt, position: Shape) -> Iterator[Addend]:
        for channel, tap in product(excerpt.channels, excerpt.every_tap()):
            cell = excerpt.cell(position, tap)
            target = (self.target, channel, *(excerpt.copied_from(cell, self.mode) or cell))
            landing = [window_key(self.col, position, channel, tap), (self.target, channel, *cell), target]
            terms = [[(self.name, f, *position), ("kernel", f, channel, *tap), *landing] for f in excerpt.filters]
            value = self.stamp(position).item((channel - excerpt.group_channels.start, *tap))
            words = [number(value, "result")]
            if self.weights is not None and len(excerpt.group_filters) == 1:
                weight = excerpt.weight(self.weights, excerpt.filter, channel, tap)
                words = sentences.product(
                    number(self.value(excerpt.filter, position), self.role), number(weight, "weights")
                )
            yield Addend(target, value, words, terms)


def named(key: Key, image: int, layout: Layout) -> str:
    """Along the user's axes."""
    return indexed(key[0], layout.to_user_axes((image, *key[1:])))


def fullest(answers: dict[Key, Step], name: str) -> Step:
    """For a still picture, whose sums are finished: the one of this tensor where most stamps overlap."""
    own = [step for key, step in answers.items() if key[0] == name]
    return max(own, key=lambda step: len(step.terms), default=Step([], [[plain("These windows hold only padding.")]]))


def merged(first: Sentence, parts: Sequence[Step]) -> Step:
    """One step that does all of these."""
    return Step(
        [term for part in parts for term in part.terms],
        [first, *(sentence for part in parts for sentence in part.working)],
        {key: text for part in parts for key, text in part.writes.items()},
    )
