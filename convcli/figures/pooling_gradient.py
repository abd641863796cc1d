"""The figure of a pooling's backward pass.

Each value of `dout` goes to the cell that was the maximum or the median of its window. In an average pooling, all
cells of the window share it equally.
"""

from collections import defaultdict
from functools import cache, partial

from convcli.display.worked import spans
from convcli.engine.arrays import Readable
from convcli.engine.tiles import Tile
from convcli.figures import sentences
from convcli.figures.description import AnimationStep, BoxKey, Figure, Phrase, Sentence
from convcli.figures.panels import (
    Equation,
    Panels,
    input_panel,
    padded_reader,
    shape_note,
    tensor_reader,
    unpadded_reader,
    window_key,
)
from convcli.figures.scattering import DrawnTerm, GrowingSums, cell_values, fullest, landing_boxes, where_it_is_added
from convcli.figures.sentences import operand, plain
from convcli.geometry import Shape
from convcli.layers.records import Gradients
from convcli.layers.sliding import padded_input
from convcli.notation import counted

_MAX_WINDOWS_NAMED = 4


def of_pooling(panels: Panels, dout: Readable, gradients: Gradients) -> Figure:
    """Draw the backward pass of a pooling."""
    network, excerpt = panels.network, panels.excerpt
    routes = _Routes(panels, dout)
    dx_value = tensor_reader(excerpt, gradients.inputs[0])

    dout_panel = panels.of_positions("dout", shape_note(network.output_shape, excerpt), "gradient", routes.dout_value)
    dx_note = shape_note(network.input_shape, excerpt)
    dx_panel = panels.of_cells("dx", dx_note, "result", unpadded_reader(excerpt, dx_value))
    rows = panels.of_rows("dout", "dout", "gradient", routes.dout_value)
    equations: list[Equation] = [
        [input_panel(panels, routes.input_value), "", dout_panel, "→", dx_panel],
        [rows, "→", panels.of_windows("dcol", "result", routes.dcol_value)],
    ]

    terms = {position: routes.terms(position) for position in excerpt.every_position()}
    dx = GrowingSums(panels, terms, cell_values(excerpt, "dx", dx_value))
    steps = []
    answers: dict[BoxKey, AnimationStep] = {}
    for position, growth in dx.steps():
        window_step = routes.window_step(position)
        working = [*window_step.working, *growth.working]
        steps.append(window_step._replace(working=working, writes=growth.writes, caption=growth.caption))
        answers["dout", excerpt.filter, *position] = window_step
        for tap in excerpt.every_tap():
            answers[window_key("dcol", position, excerpt.filter, tap)] = routes.dcol_answer(position, tap)
    for key in dx.values:
        answers[key] = answers["input", *key[1:]] = routes.dx_answer(key, dx.equation(key))

    # A still picture shows the cell that gets a gradient from most windows.
    busiest = max(dx.values, key=lambda key: len(dx.terms_by_target[key]), default=None)
    return Figure("", "", equations, steps, answers, answers[busiest] if busiest else fullest(answers, "dx"))


class _Routes:
    """Which cells get each value of `dout`, and why."""

    def __init__(self, panels: Panels, dout: Readable) -> None:
        self._panels = panels
        self._excerpt = excerpt = panels.excerpt
        self._channel = excerpt.filter
        self._reduction = excerpt.layer.reduction
        x = panels.network.x
        self.dout_value = tensor_reader(excerpt, dout)
        self.input_value = padded_reader(excerpt, padded_input(excerpt.layer, x))
        self._dcol_row = cache(partial(excerpt.pooling_stamp, x, dout))
        self._winning_tap = cache(partial(excerpt.winning_tap, x))
        # For each box of dx, the positions and the taps whose share of the gradient would be added to it.
        self._covering: dict[BoxKey, list[tuple[Shape, Shape]]] = defaultdict(list)
        for position in excerpt.every_position():
            for tap in self._taps(position):
                self._covering[self._target(position, tap)].append((position, tap))

    def dcol_value(self, position: Shape, channel: int, tap: Shape) -> float:
        return self._dcol_row(position).item((0, *tap))

    def terms(self, position: Shape) -> list[DrawnTerm]:
        """List what the window at a position adds to `dx`."""
        return [
            DrawnTerm(
                self._target(position, tap),
                self.dcol_value(position, self._channel, tap),
                self._share(position),
                [self._boxes(position, tap)],
            )
            for tap in self._taps(position)
            if self._gets_a_share(position, tap)
        ]

    def window_step(self, position: Shape) -> AnimationStep:
        """Show where the value of `dout` at one position goes."""
        terms = [self._boxes(position, tap) for tap in self._taps(position)]
        window = spans(self._excerpt.window(position))
        if self._reduction.is_average:
            cells = counted(self._divisor(position), "cell")
            sharing = [*self._dout(position), plain(f" is shared equally among the {cells} at {window}.")]
            return AnimationStep(terms, [sharing])

        tap = self._winning_tap(position)
        target = self._target(position, tap)
        if self._excerpt.copied_from(self._excerpt.cell(position, tap)) is None:
            winner: Sentence = [plain("a padding cell")]
            outcome = " is dropped."
        else:
            winner = self._input(target)
            outcome = f" goes to {self._panels.name(target)}."
        working = [
            [plain(f"The {self._reduction.noun} of the window at {window} is "), *winner, plain(".")],
            [plain("So "), *self._dout(position), plain(outcome)],
        ]
        return AnimationStep(terms, working, winner=self._boxes(position, tap)[1:])

    def dcol_answer(self, position: Shape, tap: Shape) -> AnimationStep:
        """Explain one cell of `dcol`."""
        terms = [self._boxes(position, tap)]
        noun = self._reduction.noun
        if not self._gets_a_share(position, tap):
            takes_part = self._excerpt.takes_part(self._excerpt.cell(position, tap))
            reason = f"was not chosen as the {noun}" if takes_part else "is padding, which is ignored"
            sentence: Sentence = [plain("This cell of dcol is "), ("0", "result")]
            return AnimationStep(terms, [[*sentence, plain(f", because its input cell {reason}.")]])
        if self._reduction.is_average:
            share = sentences.with_result(self._share(position), self.dcol_value(position, self._channel, tap))
            source: Phrase = (self._panels.name(("dout", self._channel, *position)), "gradient")
            sentence = [plain("This cell of dcol is its share of "), source, plain(": "), *share]
        else:
            reason = f", because its input cell is the {noun}."
            sentence = [plain("This cell of dcol is "), *self._dout(position), plain(reason)]
        return AnimationStep(terms, [sentence, where_it_is_added(self._panels, self._target(position, tap))])

    def dx_answer(self, key: BoxKey, equation: Sentence) -> AnimationStep:
        """Explain one cell of `dx`, and show the windows of the input that decide it."""
        covering = self._covering[key]
        sharing = [(position, tap) for position, tap in covering if self._gets_a_share(position, tap)]
        input_key = ("input", *key[1:])
        terms = [[input_key, key], *(self._boxes(position, tap) for position, tap in sharing)]
        for position, _ in sharing or covering:
            cells = (self._excerpt.cell(position, tap) for tap in self._taps(position))
            terms += [[("input", self._channel, *cell)] for cell in cells]

        noun, subject, name = self._reduction.noun, self._input(key), self._panels.name(key)
        windows = counted(len({position for position, _ in sharing}), "window")
        shown = "" if self._excerpt.has_every_position else " shown"
        if not covering:
            reasons = [[*subject, plain(f" is not in any window{shown}.")]]
        elif self._reduction.is_average:
            rule = "Each window shares its value of dout equally among its cells."
            reasons = [[*subject, plain(f" is in {windows}{shown}. {rule}")]]
        elif not sharing:
            reasons = [[*subject, plain(f" is not chosen as the {noun} of any window{shown}.")]]
            if any(self._is_tie(position, tap) for position, tap in covering):
                reasons.append([plain(f"If several cells are equal to the {noun}, only the first one is chosen.")])
        elif len(sharing) > _MAX_WINDOWS_NAMED:
            reasons = [[*subject, plain(f" is the {noun} of {windows}{shown}, so {name} gets their values of dout.")]]
        else:
            reasons = []
            for position, _ in sharing:
                window = spans(self._excerpt.window(position))
                claim = f" is the {noun} of the window at {window}, so {name} gets "
                reasons.append([*subject, plain(claim), *self._dout(position), plain(".")])
        winner = [input_key, key] if sharing and self._reduction.picks else []
        return AnimationStep(terms, [*reasons, equation], winner=winner)

    def _taps(self, position: Shape) -> list[Shape]:
        """List the taps that are shown. Of a large window only some are, but the winner must not be missed."""
        taps = self._excerpt.taps_in_view(position)
        if self._reduction.picks and self._winning_tap(position) not in taps:
            taps.append(self._winning_tap(position))
        return taps

    def _gets_a_share(self, position: Shape, tap: Shape) -> bool:
        if self._reduction.picks:
            return tap == self._winning_tap(position)
        return self._excerpt.takes_part(self._excerpt.cell(position, tap))

    def _is_tie(self, position: Shape, tap: Shape) -> bool:
        cell = self._excerpt.cell(position, tap)
        winning_cell = self._excerpt.cell(position, self._winning_tap(position))
        return self.input_value(self._channel, cell) == self.input_value(self._channel, winning_cell)

    def _target(self, position: Shape, tap: Shape) -> BoxKey:
        return self._boxes(position, tap)[-1]

    def _boxes(self, position: Shape, tap: Shape) -> list[BoxKey]:
        """List the boxes on the way from `dout` to `dx`, for one cell of a window."""
        channel, cell = self._channel, self._excerpt.cell(position, tap)
        on_the_way = [
            ("dout", channel, *position),
            ("input", channel, *cell),
            window_key("dcol", position, channel, tap),
        ]
        return [*on_the_way, *landing_boxes(self._excerpt, "dx", channel, cell)]

    def _divisor(self, position: Shape) -> int:
        divisors = self._excerpt.layer.divisors(Tile.at((self._excerpt.image, self._channel, *position)))
        assert divisors is not None
        return int(divisors.item())

    def _share(self, position: Shape) -> Sentence:
        """Write what a cell gets from the window at a position, such as "3/4"."""
        gradient = operand(self.dout_value(self._channel, position), "gradient")
        return [gradient, plain(f"/{self._divisor(position)}")] if self._reduction.is_average else [gradient]

    def _dout(self, position: Shape) -> Sentence:
        name = self._panels.name(("dout", self._channel, *position))
        return sentences.value_of(name, self.dout_value(self._channel, position), "gradient")

    def _input(self, dx_key: BoxKey) -> Sentence:
        """Write the input's value at a cell of `dx`."""
        _, channel, *cell = dx_key
        value = self.input_value(channel, tuple(cell))
        return sentences.value_of(self._panels.name(("input", channel, *cell)), value or 0, "input")
