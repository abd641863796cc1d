"""Figures of the backward pass, which show where each value of `dout` goes."""

from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array, Readable
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile
from convcli.explain.excerpt import Excerpt
from convcli.explain.matrices import as_applied, named_sums_gradient, shown_input, unravel
from convcli.explain.worked_sum import TermGroup, WorkedSum
from convcli.figures import sentences
from convcli.figures.description import AnimationStep, BoxKey, Figure, Panel, Sentence, short
from convcli.figures.forward import window_boxes
from convcli.figures.panels import (
    Equation,
    Panels,
    Reader,
    input_panel,
    kernel_panel,
    padded_reader,
    shape_note,
    tensor_reader,
    unpadded_reader,
    window_key,
    window_reader,
)
from convcli.figures.scattering import DrawnTerm, Stamps, SumAnimation, fullest, merged, single_term
from convcli.figures.sentences import plain
from convcli.geometry import Shape
from convcli.layers.layer import after_steps
from convcli.layers.records import Gradients
from convcli.layers.sliding import padded_input
from convcli.network.network import Network

_AND_TO_DW: Sentence = [plain(", and times "), ("the window", "input"), plain(" to "), ("dW", "result")]


class DrawnTensor(NamedTuple):
    """A tensor that has a panel in the figure, and whose values go into a gradient."""

    name: str
    read: Reader


def of_convolution(network: Network, panels: Panels, dout: Readable, gradients: Gradients) -> Figure:
    """Draw the backward pass of a convolution. Each value of `dout` lays a stamp on `dx`, and adds to all of `dW`."""
    excerpt = panels.excerpt
    name, dsums = named_sums_gradient(excerpt.layer, [network.x], dout)
    stamps = _stamps_on_dx(network, excerpt, name, dsums, partial(excerpt.stamp, dsums), excerpt.layer.padding.mode)
    upstream = DrawnTensor(name, stamps.source_value)
    x = DrawnTensor("input", padded_reader(excerpt, padded_input(excerpt.layer, network.x)))

    dout_panel = panels.of_positions(name, _dout_note(network, excerpt, name), "gradient", upstream.read)
    dx_panel, dx_animation = _dx(network, panels, stamps, gradients)
    dW_panel, dW_animation = _dW(panels, gradients, at_position=upstream, in_window=x)
    rows = panels.of_rows(name, name, "gradient", upstream.read)
    equations: list[Equation] = [
        [dout_panel, "×", kernel_panel(panels), "→", dx_panel],
        [dout_panel, "×", input_panel(network, panels, x.read), "→", dW_panel],
        [rows, "@", panels.of_col_w(transposed=True), "=", stamps.col_panel(panels)],
    ]

    positions = excerpt.every_position()
    steps = [
        merged(stamps.sentence(position) + _AND_TO_DW, [dx_step, dW_step])
        for position, dx_step, dW_step in zip(positions, dx_animation.steps(), dW_animation.steps(), strict=True)
    ]
    answers = dx_animation.answers() | dW_animation.answers()
    answers |= _db_answers(excerpt, gradients, upstream, excerpt.filters, positions)
    return Figure("", "", equations, steps, answers, fullest(answers, "dx"))


def of_pooling(network: Network, panels: Panels, dout: Readable, gradients: Gradients) -> Figure:
    """Draw the backward pass of a pooling. Each value of `dout` goes to its window's winner, or is shared evenly."""
    excerpt = panels.excerpt
    channel = excerpt.filter

    pad_mode = padded_input(excerpt.layer, network.x).mode
    stamps = _stamps_on_dx(network, excerpt, "dout", dout, partial(excerpt.pooling_stamp, network.x, dout), pad_mode)

    x_panel = input_panel(network, panels, padded_reader(excerpt, shown_input(excerpt.layer, network.x)))
    dout_panel = panels.of_positions("dout", _dout_note(network, excerpt, "dout"), "gradient", stamps.source_value)
    dx_panel, animation = _dx(network, panels, stamps, gradients)
    rows = panels.of_rows("dout", "dout", "gradient", stamps.source_value)
    equations: list[Equation] = [[x_panel, "", dout_panel, "→", dx_panel], [rows, "→", stamps.col_panel(panels)]]

    steps = []
    winners: list[BoxKey] = []
    for position, dx_step in zip(excerpt.every_position(), animation.steps(), strict=True):
        window = [("input", channel, *excerpt.cell(position, tap)) for tap in excerpt.every_tap()]
        terms = [[*boxes, input_box] for boxes, input_box in zip(dx_step.terms, window, strict=True)]
        step = merged(stamps.sentence(position), [dx_step._replace(terms=terms)])
        if not excerpt.layer.reduction.is_average:
            tap = excerpt.winning_tap(network.x, position)
            cell = excerpt.cell(position, tap)
            dx_box = ("dx", channel, *cell)
            step = step._replace(winner=[("input", channel, *cell), dx_box, window_key("dcol", position, channel, tap)])
            winners.append(dx_box)
        steps.append(step)

    answers = {
        key: step._replace(terms=[*step.terms, [("input", *key[1:])]]) for key, step in animation.answers().items()
    }
    # A still picture shows the cell that wins most often.
    winners = [key for key in winners if key in answers]
    still = answers[max(winners, key=winners.count)] if winners else fullest(answers, "dx")
    return Figure("", "", equations, steps, answers, still)


def of_transposed(network: Network, panels: Panels, dout: Readable, gradients: Gradients) -> Figure:
    """Draw the backward pass of a transposed convolution. Its `dx` is an ordinary convolution of `dout`."""
    excerpt = panels.excerpt
    name, dsums = named_sums_gradient(excerpt.layer, [network.x], dout)
    padded_dsums = PaddedInput(dsums, excerpt.geometry, dsums.dtype)
    upstream = DrawnTensor(name, padded_reader(excerpt, padded_dsums))
    x = DrawnTensor("input", tensor_reader(excerpt, after_steps(excerpt.layer, network.x)))
    dx_value = tensor_reader(excerpt, gradients.inputs[0])

    dout_panel = panels.of_cells(name, _dout_note(network, excerpt, name), "gradient", upstream.read)
    dx_panel = panels.of_positions("dx", shape_note(network.input_shape, excerpt), "result", dx_value)
    dW_panel, dW_animation = _dW(panels, gradients, at_position=x, in_window=upstream)
    dcol = panels.of_windows("dcol", "gradient", window_reader(excerpt, upstream.read))
    equations: list[Equation] = [
        [dout_panel, "×", kernel_panel(panels), "→", dx_panel],
        [dout_panel, "×", input_panel(network, panels, x.read), "→", dW_panel],
        [dcol, "@", panels.of_col_w(), "=", panels.of_rows("dx", "dx", "result", dx_value)],
    ]

    answers = dW_animation.answers()
    steps = []
    images = range(excerpt.image, excerpt.image + 1)
    for position, dW_step in zip(excerpt.every_position(), dW_animation.steps(), strict=True):
        window = padded_dsums.read(Tile((images, excerpt.group_channels, *excerpt.window(position))))[0]
        dx_steps = []
        for filter in excerpt.filters:
            value = dx_value(filter, position)
            group = TermGroup("", window, excerpt.weights[filter], values_name=name, total=value)
            index = network.layout.to_user_axes((excerpt.image, filter, *position))
            worked = WorkedSum(excerpt.layer, "dx", index, [group], group.total, value)
            dx_steps.append(_gathering_step(excerpt, worked, filter, position))
            answers["dx", filter, *position] = dx_steps[-1]
        first, *others = dx_steps
        steps.append(merged(first.working[0], [first._replace(working=[]), *others, dW_step]))
    unpadded = DrawnTensor(name, unpadded_reader(excerpt, upstream.read))
    answers |= _db_answers(excerpt, gradients, unpadded, excerpt.channels, excerpt.every_cell())
    return Figure("", "", equations, steps, answers, fullest(answers, "dx"))


def _gathering_step(excerpt: Excerpt, worked: WorkedSum, filter: int, position: Shape) -> AnimationStep:
    """Show one value of a transposed layer's `dx`, which is a window of `dout` times a filter."""
    (group,) = worked.groups
    key = ("dx", filter, *position)
    taps = [
        (excerpt.group_channels.index(channel), *tap) for channel in excerpt.channels for tap in excerpt.main_taps()
    ]
    terms = [[*boxes, key] for boxes in window_boxes(excerpt, group.values_name, "dcol", filter, position)]
    return AnimationStep(
        terms, [sentences.equation(worked, sentences.window_sum(group, taps))], {key: short(worked.value)}
    )


def _stamps_on_dx(
    network: Network, excerpt: Excerpt, name: str, dsums: Readable, stamp: Callable[[Shape], Array], pad_mode: str
) -> Stamps:
    return Stamps(
        excerpt,
        source=name,
        source_layout=network.output_layout,
        source_value=tensor_reader(excerpt, dsums),
        stamp=cache(stamp),
        col="dcol",
        target="dx",
        target_layout=network.layout,
        pad_mode=pad_mode,
    )


def _dx(network: Network, panels: Panels, stamps: Stamps, gradients: Gradients) -> tuple[Panel, SumAnimation]:
    excerpt = panels.excerpt
    dx_value = tensor_reader(excerpt, gradients.inputs[0])
    note = shape_note(network.input_shape, excerpt)
    return panels.of_cells("dx", note, "result", unpadded_reader(excerpt, dx_value)), stamps.animation(dx_value)


def _dW(
    panels: Panels, gradients: Gradients, at_position: DrawnTensor, in_window: DrawnTensor
) -> tuple[Panel, SumAnimation]:
    """Each position adds one product to each weight: the value `at_position`, times the cell `in_window` under it."""
    excerpt, dW = panels.excerpt, gradients.dW
    assert dW is not None
    dW_value = partial(excerpt.weight_in, as_applied(excerpt.layer, dW))
    flat_indices = as_applied(excerpt.layer, np.arange(dW.size).reshape(dW.shape))
    shown_weights = list(product(excerpt.filters, excerpt.channels, excerpt.every_tap()))

    def drawn_term(position: Shape, filter: int, channel: int, tap: Shape) -> DrawnTerm:
        key = ("dW", filter, channel, *tap)
        cell = excerpt.cell(position, tap)
        value = at_position.read(filter, position) or 0
        factor = in_window.read(channel, cell) or 0
        boxes = [(at_position.name, filter, *position), (in_window.name, channel, *cell), key]
        return DrawnTerm(key, single_term(at_position.name, value, in_window.name, factor), [boxes])

    def user_index(key: BoxKey) -> Shape:
        """The index is along the axes of the weights as they were given."""
        _, filter, channel, *tap = key
        flat_index = int(excerpt.weight_in(flat_indices, filter, channel, tuple(tap)))
        return unravel(flat_index, dW.shape)[1:]

    terms = {
        position: [drawn_term(position, *weight) for weight in shown_weights] for position in excerpt.every_position()
    }
    values: dict[BoxKey, float] = {
        ("dW", filter, channel, *tap): dW_value(filter, channel, tap) for filter, channel, tap in shown_weights
    }
    panel = panels.of_weights("dW", str(dW.shape), "result", dW_value)
    return panel, SumAnimation(excerpt.layer, terms, values, user_index)


def _db_answers(
    excerpt: Excerpt, gradients: Gradients, upstream: DrawnTensor, channels: list[int], places: list[Shape]
) -> dict[BoxKey, AnimationStep]:
    """Work out `db` for these channels. It has no panel, and shows only when it is asked for."""
    if gradients.db is None:
        return {}
    terms: dict[Shape, list[DrawnTerm]] = {place: [] for place in places}
    for place, channel in product(places, channels):
        value = upstream.read(channel, place)
        if value is not None:
            box = (upstream.name, channel, *place)
            terms[place].append(DrawnTerm(("db", channel), single_term(upstream.name, value), [[box]]))
    values: dict[BoxKey, float] = {("db", channel): gradients.db[channel].item() for channel in channels}
    return SumAnimation(excerpt.layer, terms, values, lambda key: key[1:]).answers()


def _dout_note(network: Network, excerpt: Excerpt, name: str) -> str:
    note = shape_note(network.output_shape, excerpt)
    return note if name == "dout" else f"{note}, back through {excerpt.layer.epilogue.activation.name}"
