"""Figures of the backward pass of a convolution, which show where each value of `dout` goes."""

from functools import partial
from itertools import product
from typing import NamedTuple

from convcli.display.working import ROLES, group_equation
from convcli.engine.arrays import Readable
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile
from convcli.explain.matrices import as_applied, named_sums_gradient
from convcli.explain.worked_sum import TermGroup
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
)
from convcli.figures.scattering import DrawnTerm, GrowingSums, ScaledKernels, cell_values, fullest, merged
from convcli.figures.sentences import operand, plain
from convcli.geometry import Shape
from convcli.layers.layer import after_steps
from convcli.layers.records import Gradients
from convcli.layers.sliding import padded_input


class DrawnTensor(NamedTuple):
    """A tensor that has a panel in the figure, and whose values go into a gradient."""

    name: str
    read: Reader


def of_convolution(panels: Panels, dout: Readable, gradients: Gradients) -> Figure:
    """Draw the backward pass of a convolution. Each value of `dout` adds to one window of `dx`, and to all of `dW`."""
    network, excerpt = panels.network, panels.excerpt
    name, dsums = named_sums_gradient(excerpt.layer, [network.x], dout)
    kernels = ScaledKernels(panels, name, dsums, col="dcol", target="dx")
    upstream = DrawnTensor(name, kernels.source_value)
    x = DrawnTensor("input", padded_reader(excerpt, padded_input(excerpt.layer, network.x)))
    dx_value = tensor_reader(excerpt, gradients.inputs[0])

    dout_panel = panels.of_positions(name, shape_note(network.output_shape, excerpt), "gradient", upstream.read)
    dx_note = shape_note(network.input_shape, excerpt)
    dx_panel = panels.of_cells("dx", dx_note, "result", unpadded_reader(excerpt, dx_value))
    dW_panel, dW = _dW(panels, gradients, at_position=upstream, in_window=x)
    rows = panels.of_rows(name, name, "gradient", upstream.read)
    equations: list[Equation] = [
        [dout_panel, "×", kernel_panel(panels), "→", dx_panel],
        [dout_panel, "×", input_panel(panels, x.read), "→", dW_panel],
        [rows, "@", panels.of_col_w(transposed=True), "=", kernels.col_panel()],
    ]

    dx = GrowingSums(panels, kernels.terms_by_position, cell_values(excerpt, "dx", dx_value))
    steps = []
    for (position, dx_step), (_, dW_step) in zip(dx.steps(), dW.steps(), strict=True):
        adding_to_dW = _adding_to_dW(panels, position, at_position=upstream, in_window=x)
        working = [kernels.sentence(position), *dx_step.working, adding_to_dW, *dW_step.working]
        steps.append(merged(working, [dx_step, dW_step]))
    answers = dx.answers() | dW.answers() | kernels.col_answers()
    answers |= _db_answers(panels, gradients, upstream, excerpt.filters, excerpt.every_position())
    return Figure("", "", equations, steps, answers, fullest(answers, "dx"))


def of_transposed(panels: Panels, dout: Readable, gradients: Gradients) -> Figure:
    """Draw the backward pass of a transposed convolution. Its `dx` is an ordinary convolution of `dout`."""
    network, excerpt = panels.network, panels.excerpt
    name, dsums = named_sums_gradient(excerpt.layer, [network.x], dout)
    padded_dsums = PaddedInput(dsums, excerpt.geometry, dsums.dtype)
    upstream = DrawnTensor(name, padded_reader(excerpt, padded_dsums))
    x = DrawnTensor("input", tensor_reader(excerpt, after_steps(excerpt.layer, network.x)))
    dx_value = tensor_reader(excerpt, gradients.inputs[0])

    dout_panel = panels.of_cells(name, shape_note(network.output_shape, excerpt), "gradient", upstream.read)
    dx_panel = panels.of_positions("dx", shape_note(network.input_shape, excerpt), "result", dx_value)
    dW_panel, dW = _dW(panels, gradients, at_position=x, in_window=upstream)
    dcol = panels.of_copied_windows("dcol", "gradient", name, upstream.read)
    equations: list[Equation] = [
        [dout_panel, "×", kernel_panel(panels), "→", dx_panel],
        [dout_panel, "×", input_panel(panels, x.read), "→", dW_panel],
        [dcol, "@", panels.of_col_w(), "=", panels.of_rows("dx", "dx", "result", dx_value)],
    ]

    answers = dW.answers()
    steps = []
    images = range(excerpt.image, excerpt.image + 1)
    for position, dW_step in dW.steps():
        window = padded_dsums.read(Tile((images, excerpt.group_channels, *excerpt.window(position))))[0]
        dx_steps = []
        for filter in excerpt.filters:
            value = dx_value(filter, position)
            group = TermGroup("", window, excerpt.weights[filter], values_name=name, total=value)
            dx_steps.append(_gathering_step(panels, group, filter, position))
            answers["dx", filter, *position] = dx_steps[-1]
        working = [sentence for step in dx_steps for sentence in step.working]
        working += [_adding_to_dW(panels, position, at_position=x, in_window=upstream), *dW_step.working]
        steps.append(merged(working, [*dx_steps, dW_step]))
    unpadded = DrawnTensor(name, unpadded_reader(excerpt, upstream.read))
    answers |= _db_answers(panels, gradients, unpadded, excerpt.channels, excerpt.every_cell())
    return Figure("", "", equations, steps, answers, fullest(answers, "dx"))


def _gathering_step(panels: Panels, group: TermGroup, filter: int, position: Shape) -> AnimationStep:
    """Show one value of a transposed layer's `dx`, which is a window of `dout` times a filter."""
    excerpt = panels.excerpt
    key = ("dx", filter, *position)
    taps = [
        (excerpt.group_channels.index(channel), *tap) for channel in excerpt.channels for tap in excerpt.main_taps()
    ]
    terms = [[*boxes, key] for boxes in window_boxes(excerpt, group.values_name, "dcol", filter, position)]
    equation = group_equation(panels.name(key), group, sentences.style_for(group, taps))
    return AnimationStep(terms, [equation], {key: short(group.total)})


def _dW(
    panels: Panels, gradients: Gradients, at_position: DrawnTensor, in_window: DrawnTensor
) -> tuple[Panel, GrowingSums]:
    """Each position adds one product to each weight: the value `at_position`, times the cell `in_window` under it."""
    excerpt, dW = panels.excerpt, gradients.dW
    assert dW is not None
    dW_value = partial(excerpt.weight_in, as_applied(excerpt.layer, dW))
    shown_weights = list(product(excerpt.filters, excerpt.channels, excerpt.every_tap()))

    def drawn_term(position: Shape, filter: int, channel: int, tap: Shape) -> DrawnTerm:
        key = ("dW", filter, channel, *tap)
        cell = excerpt.cell(position, tap)
        value = at_position.read(filter, position) or 0
        factor = in_window.read(channel, cell) or 0
        written = [operand(value, ROLES[at_position.name]), plain("×"), operand(factor, ROLES[in_window.name])]
        factors = [(at_position.name, filter, *position), (in_window.name, channel, *cell)]
        return DrawnTerm(key, value * factor, written, [[*factors, key]], factors)

    terms = {
        position: [drawn_term(position, *weight) for weight in shown_weights] for position in excerpt.every_position()
    }
    values: dict[BoxKey, float] = {
        ("dW", filter, channel, *tap): dW_value(filter, channel, tap) for filter, channel, tap in shown_weights
    }
    return panels.of_weights("dW", str(dW.shape), "result", dW_value), GrowingSums(panels, terms, values)


def _adding_to_dW(panels: Panels, position: Shape, at_position: DrawnTensor, in_window: DrawnTensor) -> Sentence:
    excerpt, role = panels.excerpt, ROLES[at_position.name]
    factor: Sentence = [(f"each value of {at_position.name} at this position", role)]
    if len(excerpt.group_filters) == 1:
        name = panels.name((at_position.name, excerpt.filter, *position))
        factor = sentences.value_of(name, at_position.read(excerpt.filter, position) or 0, role)
    window = (f"the window of {in_window.name}", ROLES[in_window.name])
    return [plain("Also multiply "), window, plain(" by "), *factor, plain(", and add it to dW.")]


def _db_answers(
    panels: Panels, gradients: Gradients, upstream: DrawnTensor, channels: list[int], places: list[Shape]
) -> dict[BoxKey, AnimationStep]:
    """Work out `db` for these channels. It has no panel, and shows only when it is asked for."""
    if gradients.db is None:
        return {}
    terms: dict[Shape, list[DrawnTerm]] = {place: [] for place in places}
    for place, channel in product(places, channels):
        value = upstream.read(channel, place)
        if value is not None:
            key = ("db", channel)
            boxes: list[BoxKey] = [(upstream.name, channel, *place), key]
            terms[place].append(DrawnTerm(key, value, [operand(value, "gradient")], [boxes]))
    values: dict[BoxKey, float] = {("db", channel): gradients.db[channel].item() for channel in channels}
    return GrowingSums(panels, terms, values).answers()
