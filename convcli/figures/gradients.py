"""The backward pass: where each value of `dout` goes."""

from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array, Readable
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile
from convcli.explain.excerpt import Excerpt
from convcli.explain.matrices import as_applied, named_sums_gradient, place_of, shown_source
from convcli.figures import sentences
from convcli.figures.description import Figure, Key, Panel, Role, Sentence, Step, short
from convcli.figures.forward import window_terms
from convcli.figures.panels import (
    Panels,
    input_panel,
    kernel_panel,
    reader,
    shape_of,
    tensor_reader,
    unpadded_reader,
    window_key,
)
from convcli.figures.scattering import Addend, Growing, Stamps, fullest, merged, named
from convcli.figures.sentences import number, plain
from convcli.geometry import Shape
from convcli.layers.conv import Conv, weights_of
from convcli.layers.layer import after_steps
from convcli.layers.pool import Pool
from convcli.layers.records import Gradients
from convcli.layers.sliding import padded_input
from convcli.network.network import Network
from convcli.notation import indexed


class Factor(NamedTuple):
    name: str
    role: Role
    read: Callable[[int, Shape], float | None]
    """From a channel and a place."""


def of_convolution(network: Network, panels: Panels, dout: Readable, found: Gradients) -> Figure:
    excerpt, layer = panels.excerpt, panels.excerpt.layer
    assert isinstance(layer, Conv)
    (name, dsums), weights = named_sums_gradient(layer, [network.x], dout), as_applied(layer)
    stamps = _stamps(network, excerpt, name, dsums, partial(excerpt.stamp, dsums, weights), weights)
    upstream = panels.of_positions(name, _dout_note(network, excerpt, name), "gradient", stamps.value)
    dx, growing_dx = _dx(network, panels, stamps, found)
    x = reader(excerpt, padded_input(layer, network.x))
    dW, growing_dW = _dW(panels, found, Factor(name, "gradient", stamps.value), Factor("input", "input", x))
    rows = panels.of_rows(name, name, "gradient", stamps.value)
    col_w = panels.of_col_w("kernel", partial(excerpt.weight, weights), turned=True)
    equations: list[list[Panel | str]] = [
        [upstream, "×", kernel_panel(panels), "→", dx],
        [upstream, "×", input_panel(network, panels, x), "→", dW],
        [rows, "@", col_w, "=", stamps.col_panel(panels)],
    ]
    each_step = zip(excerpt.every_position(), growing_dx.steps(), growing_dW.steps(), strict=True)
    to_dW: Sentence = [plain(", and times "), ("the window", "input"), plain(" to "), ("dW", "result")]
    steps = [merged(stamps.sentence(excerpt, position) + to_dW, parts) for position, *parts in each_step]
    answers = growing_dx.answers() | growing_dW.answers()
    answers |= _db(found, Factor(name, "gradient", stamps.value), excerpt.filters, excerpt.every_position())
    return Figure("", "", equations, steps, answers, fullest(answers, "dx"))


def of_pooling(network: Network, panels: Panels, dout: Readable, found: Gradients) -> Figure:
    excerpt, layer = panels.excerpt, panels.excerpt.layer
    assert isinstance(layer, Pool)
    shared = cache(partial(excerpt.shared_out, network.x, dout))
    stamps = _stamps(network, excerpt, "dout", dout, lambda position: shared(position)[0], None)
    stamps = stamps._replace(mode=padded_input(layer, network.x).mode)
    upstream = panels.of_positions("dout", _dout_note(network, excerpt, "dout"), "gradient", stamps.value)
    dx, growing = _dx(network, panels, stamps, found)
    x = input_panel(network, panels, reader(excerpt, shown_source(layer, network.x)))
    rows = panels.of_rows("dout", "dout", "gradient", stamps.value)
    steps = []
    for position, step in zip(excerpt.every_position(), growing.steps(), strict=True):
        window = [[("input", excerpt.filter, *excerpt.cell(position, tap))] for tap in excerpt.every_tap()]
        terms = [[*term, *cell] for term, cell in zip(step.terms, window, strict=True)]
        step = merged(stamps.sentence(excerpt, position), [step._replace(terms=terms)])
        if (won := shared(position)[1]) is not None:
            tap = place_of(won, excerpt.geometry.size)[1:]
            cells = [(name, excerpt.filter, *excerpt.cell(position, tap)) for name in ("input", "dx")]
            step = step._replace(winner=[*cells, window_key("dcol", position, excerpt.filter, tap)])
        steps.append(step)
    equations: list[list[Panel | str]] = [[x, "", upstream, "→", dx], [rows, "→", stamps.col_panel(panels)]]
    answers = {
        key: step._replace(terms=[*step.terms, [("input", *key[1:])]]) for key, step in growing.answers().items()
    }
    winners = [step.winner[1] for step in steps if step.winner and step.winner[1] in answers]
    shown = answers[max(winners, key=winners.count)] if winners else fullest(answers, "dx")
    return Figure("", "", equations, steps, answers, shown)


def of_transposed(network: Network, panels: Panels, dout: Readable, found: Gradients) -> Figure:
    """Its `dx` is an ordinary convolution of `dout`."""
    excerpt, layer = panels.excerpt, panels.excerpt.layer
    assert isinstance(layer, Conv)
    (name, dsums), weights = named_sums_gradient(layer, [network.x], dout), as_applied(layer)
    source = PaddedInput(dsums, excerpt.geometry, dsums.dtype)
    cell_value, dx_value = reader(excerpt, source), tensor_reader(excerpt, found.inputs[0])
    x = tensor_reader(excerpt, after_steps(layer, network.x))
    upstream = panels.of_cells(name, _dout_note(network, excerpt, name), "gradient", cell_value)
    dx = panels.of_positions("dx", shape_of(network.input_shape, excerpt), "result", dx_value)
    dW, growing = _dW(panels, found, Factor("input", "input", x), Factor(name, "gradient", cell_value))
    dcol = panels.of_windows(
        "dcol", "gradient", lambda place, channel, tap: cell_value(channel, excerpt.cell(place, tap))
    )
    col_w = panels.of_col_w("kernel", partial(excerpt.weight, weights))
    equations: list[list[Panel | str]] = [
        [upstream, "×", kernel_panel(panels), "→", dx],
        [upstream, "×", input_panel(network, panels, x), "→", dW],
        [dcol, "@", col_w, "=", panels.of_rows("dx", "dx", "result", dx_value)],
    ]
    answers, steps = growing.answers(), []
    shown = [
        (excerpt.group_channels.index(channel), *tap) for channel in excerpt.channels for tap in excerpt.main_taps()
    ]
    for position, step in zip(excerpt.every_position(), growing.steps(), strict=True):
        window = source.read(
            Tile((range(excerpt.image, excerpt.image + 1), excerpt.group_channels, *excerpt.window(position)))
        )
        for filter in excerpt.filters:
            key, value = ("dx", filter, *position), dx_value(filter, position)
            words = sentences.products(window[0], weights[filter], shown, "gradient")
            terms = [[*term, key] for term in window_terms(excerpt, name, "dcol", filter, position)]
            sentence = sentences.equation(named(key, excerpt.image, network.layout), words, value)
            answers[key] = Step(terms, [sentence], {key: short(value)})
        first, *others = (answers["dx", filter, *position] for filter in excerpt.filters)
        steps.append(merged(first.working[0], [first._replace(working=[]), *others, step]))
    answers |= _db(
        found, Factor(name, "gradient", unpadded_reader(excerpt, cell_value)), excerpt.channels, excerpt.every_cell()
    )
    return Figure("", "", equations, steps, answers, fullest(answers, "dx"))


def _stamps(
    network: Network,
    excerpt: Excerpt,
    name: str,
    dsums: Readable,
    stamp: Callable[[Shape], Array],
    weights: Array | None,
) -> Stamps:
    return Stamps(
        name=name,
        role="gradient",
        layout=network.output_layout,
        value=tensor_reader(excerpt, dsums),
        stamp=cache(stamp),
        weights=weights,
        col="dcol",
        target="dx",
        target_layout=network.layout,
        mode=excerpt.layer.padding.mode,
    )


def _dx(network: Network, panels: Panels, stamps: Stamps, found: Gradients) -> tuple[Panel, Growing]:
    excerpt = panels.excerpt
    value = tensor_reader(excerpt, found.inputs[0])
    panel = panels.of_cells("dx", shape_of(network.input_shape, excerpt), "result", unpadded_reader(excerpt, value))
    return panel, stamps.growing(excerpt, value)


def _dW(panels: Panels, found: Gradients, at_position: Factor, in_window: Factor) -> tuple[Panel, Growing]:
    excerpt, layer = panels.excerpt, panels.excerpt.layer
    assert isinstance(layer, Conv) and found.dW is not None
    total = partial(excerpt.weight, as_applied(layer, found.dW))
    shown = list(product(excerpt.filters, excerpt.channels, excerpt.every_tap()))

    def addend(position: Shape, filter: int, channel: int, tap: Shape) -> Addend:
        key: Key = ("dW", filter, channel, *tap)
        cell = excerpt.cell(position, tap)
        a, b = at_position.read(filter, position) or 0, in_window.read(channel, cell) or 0
        words = sentences.product(number(a, at_position.role), number(b, in_window.role))
        return Addend(
            key, a * b, words, [[(at_position.name, filter, *position), (in_window.name, channel, *cell), key]]
        )

    numbers = as_applied(layer, np.arange(found.dW.size).reshape(found.dW.shape))

    def name(key: Key) -> str:
        """Along the axes of the weights as they were given."""
        _, filter, channel, *tap = key
        given = int(excerpt.weight(numbers, filter, channel, tuple(tap)))
        return indexed("dW", place_of(given, weights_of(layer).values.shape)[1:])

    addends = {position: [addend(position, *each) for each in shown] for position in excerpt.every_position()}
    totals: dict[Key, float] = {
        ("dW", filter, channel, *tap): total(filter, channel, tap) for filter, channel, tap in shown
    }
    return panels.of_weights("dW", str(found.dW.shape), "result", total), Growing(addends, totals, name)


def _db(found: Gradients, upstream: Factor, channels: list[int], places: list[Shape]) -> dict[Key, Step]:
    """It has no panel, and shows only when it is asked for."""
    if found.db is None:
        return {}
    name, role, read = upstream
    addends = {
        place: [
            Addend(("db", channel), value, [number(value, role)], [[(name, channel, *place)]])
            for channel in channels
            if (value := read(channel, place)) is not None
        ]
        for place in places
    }
    totals: dict[Key, float] = {("db", channel): found.db[channel].item() for channel in channels}
    return Growing(addends, totals, lambda key: f"db[{key[1]}]").answers()


def _dout_note(network: Network, excerpt: Excerpt, name: str) -> str:
    note = shape_of(network.output_shape, excerpt)
    return note if name == "dout" else f"{note}, back through {excerpt.layer.epilogue.activation.name}"
