"""Figures of the forward pass.

In a convolution or a pooling, each window gives one value. In a transposed convolution, each input value adds a scaled
copy of the kernel to one window of the output.
"""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import product

from convcli.display.worked import sum_sections
from convcli.display.working import last_steps
from convcli.explain.excerpt import Excerpt
from convcli.explain.worked_sum import WorkedSum, work_out_output
from convcli.figures import sentences
from convcli.figures.description import AnimationStep, BoxKey, Figure, short
from convcli.figures.panels import (
    Equation,
    Panels,
    input_panel,
    kernel_panel,
    padded_reader,
    position_caption,
    shape_note,
    unpadded_reader,
    window_key,
)
from convcli.figures.scattering import GrowingSums, ScaledKernels, cell_values, fullest
from convcli.geometry import Shape
from convcli.layers.activations import LINEAR
from convcli.layers.layer import Layer, after_steps
from convcli.layers.sliding import padded_input
from convcli.network.network import Network


def sliding_figure(panels: Panels) -> Figure:
    """Draw a convolution or a pooling."""
    network, excerpt = panels.network, panels.excerpt
    layer = excerpt.layer
    input_value = padded_reader(excerpt, padded_input(layer, network.x))
    worked = _output_sums(network, excerpt)

    def output_value(filter: int, position: Shape) -> float:
        return worked(filter, position).value

    x = input_panel(panels, input_value)
    out = panels.of_positions("output", shape_note(network.output_shape, excerpt), "result", output_value)
    col = panels.of_copied_windows("col", "input", "input", input_value)
    equations: list[Equation]
    if layer.reduction.is_pooling:
        title = layer.reduction.noun
        equations = [[x, "→", out], [col, "→", panels.of_rows(title, "output", "result", output_value)]]
    else:
        sums = panels.of_rows("col @ col_W", "sums", "result", lambda filter, position: worked(filter, position).total)
        equations = [[x, "×", kernel_panel(panels), "→", out], [col, "@", panels.of_col_w(), "=", sums]]

    answers: dict[BoxKey, AnimationStep] = {
        ("output", filter, *position): _window_step(panels, position, worked(filter, position))
        for filter, position in product(excerpt.filters, excerpt.every_position())
    }
    steps = list(answers.values())
    still = answers["output", excerpt.filter, *excerpt.position]
    answers |= {("sums", *key[1:]): step for key, step in answers.items()}
    return Figure("", "", equations, steps, answers, still)


def transposed_figure(panels: Panels) -> Figure:
    """Draw a transposed convolution."""
    network, excerpt = panels.network, panels.excerpt
    x = after_steps(excerpt.layer, network.x)
    worked = _output_sums(network, excerpt)
    shows_sums_apart = _changes_its_sums(excerpt.layer)
    kernels = ScaledKernels(panels, "input", x, col="col", target="sums" if shows_sums_apart else "output")

    def total(channel: int, cell: Shape) -> float:
        return worked(channel, cell).total

    note = shape_note(network.output_shape, excerpt)
    sums = panels.of_cells(kernels.target, note, "result", unpadded_reader(excerpt, total))
    as_tensors: Equation = [input_panel(panels, kernels.source_value), "×", kernel_panel(panels), "→", sums]
    if shows_sums_apart:
        output_value = unpadded_reader(excerpt, lambda channel, cell: worked(channel, cell).value)
        as_tensors += ["→", panels.of_cells("output", note, "result", output_value)]
    rows = panels.of_rows("x", "input", "input", kernels.source_value)
    as_matrices: Equation = [rows, "@", panels.of_col_w(transposed=True), "=", kernels.col_panel()]

    animation = GrowingSums(panels, kernels.terms_by_position, cell_values(excerpt, kernels.target, total))
    steps = []
    for position, step in animation.steps():
        if panels.bare:
            step = AnimationStep(step.terms, [], caption=step.caption)
        steps.append(step._replace(working=[kernels.sentence(position), *step.working]))

    answers = {} if panels.bare else kernels.col_answers()
    for key, step in animation.answers().items():
        output = worked(key[1], key[2:])
        output_key = ("output", *key[1:])
        terms = [[*boxes, output_key] for boxes in step.terms]
        if panels.bare:
            answers[output_key] = AnimationStep(terms, sentences.of_origin(output))
        else:
            working = [*step.working, *last_steps(output, output.total, short)]
            answers[key] = answers[output_key] = step._replace(terms=terms, working=working)
    still = steps[0] if panels.bare else fullest(answers, "output")
    return Figure("", "", [as_tensors, as_matrices], steps, answers, still)


def window_boxes(excerpt: Excerpt, tensor: str, col: str, filter: int, position: Shape) -> Iterator[list[BoxKey]]:
    """For each cell of a window, give its box in the `tensor`, the box of its copy in `col`, and its weight's box."""
    for channel, tap in product(excerpt.channels, excerpt.taps_in_view(position)):
        cell = excerpt.cell(position, tap)
        yield [(tensor, channel, *cell), window_key(col, position, channel, tap), ("kernel", filter, channel, *tap)]


def _output_sums(network: Network, excerpt: Excerpt) -> Callable[[int, Shape], WorkedSum]:
    """Make a function that works out the output at a channel and a place, once for each."""

    @cache
    def worked(channel: int, place: Shape) -> WorkedSum:
        return work_out_output(network, network.output_layout.to_user_axes((excerpt.image, channel, *place)))

    return worked


def _window_step(panels: Panels, position: Shape, worked: WorkedSum) -> AnimationStep:
    excerpt, filter = panels.excerpt, worked.channel
    output_key = ("output", filter, *position)
    sum_key = ("sums", filter, *position)
    terms = []
    for boxes in window_boxes(excerpt, "input", "col", filter, position):
        cell = boxes[0][2:]
        terms.append([*boxes, sum_key, output_key] if excerpt.takes_part(cell) else boxes)
    caption = position_caption(excerpt, position)
    if len(excerpt.filters) > 1:
        caption = f"filter {filter}, {caption}"
    if panels.bare:
        return AnimationStep(terms, sentences.of_origin(worked), caption=caption)
    winner = []
    if worked.winner is not None:
        tap = worked.winning_tap
        winner = [("input", filter, *excerpt.cell(position, tap)), window_key("col", position, filter, tap)]
    writes: dict[BoxKey, str] = {output_key: panels.text(worked.value), sum_key: panels.text(worked.total)}
    working = sentences.of_output(worked, excerpt)
    return AnimationStep(terms, working, writes, winner, list(sum_sections(worked)), caption=caption)


def _changes_its_sums(layer: Layer) -> bool:
    """Whether a bias, an activation or a change of type lies between the layer's sums and its output."""
    epilogue = layer.epilogue
    is_converted = bool(layer.description.dtype or epilogue.requantization)
    return epilogue.has_bias or epilogue.activation is not LINEAR or is_converted
