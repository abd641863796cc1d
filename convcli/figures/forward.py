"""Figures of the forward pass.

In a convolution or a pooling, each window gives one value. In a transposed convolution, each input value lays a stamp,
and stamps add where they overlap.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product

from convcli.display.worked import spans, sum_sections
from convcli.explain.excerpt import Excerpt
from convcli.explain.matrices import shown_input
from convcli.explain.worked_sum import WorkedSum, work_out_output
from convcli.figures import sentences
from convcli.figures.description import AnimationStep, BoxKey, Figure, Sentence
from convcli.figures.panels import (
    Equation,
    Panels,
    input_panel,
    kernel_panel,
    padded_reader,
    shape_note,
    tensor_reader,
    unpadded_reader,
    window_key,
    window_reader,
)
from convcli.figures.scattering import Stamps, fullest, merged
from convcli.geometry import Shape
from convcli.layers.activations import LINEAR
from convcli.layers.layer import Layer, after_steps
from convcli.network.network import Network

_MAX_STEPS = 64  # If all filters together would take more steps, only one filter is animated.


def sliding_figure(network: Network, panels: Panels) -> Figure:
    """Draw a convolution or a pooling."""
    excerpt = panels.excerpt
    layer = excerpt.layer
    input_value = padded_reader(excerpt, shown_input(layer, network.x))
    worked = _output_sums(network, excerpt)

    def output_value(filter: int, position: Shape) -> float:
        return worked(filter, position).value

    x = input_panel(network, panels, input_value)
    out = panels.of_positions("output", shape_note(network.output_shape, excerpt), "result", output_value)
    col = panels.of_windows("col", "input", window_reader(excerpt, input_value))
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
    steps = [step for key, step in answers.items() if len(answers) <= _MAX_STEPS or key[1] == excerpt.filter]
    still = answers["output", excerpt.filter, *excerpt.position]
    answers |= {("sums", *key[1:]): step for key, step in answers.items()}
    return Figure("", "", equations, steps, answers, still)


def transposed_figure(network: Network, panels: Panels) -> Figure:
    """Draw a transposed convolution."""
    excerpt = panels.excerpt
    x = after_steps(excerpt.layer, network.x)
    worked = _output_sums(network, excerpt)
    shows_sums_apart = _changes_its_sums(excerpt.layer)
    stamps = Stamps(
        excerpt,
        source="input",
        source_layout=network.layout,
        source_value=tensor_reader(excerpt, x),
        stamp=cache(partial(excerpt.stamp, x)),
        col="col",
        target="sums" if shows_sums_apart else "output",
        target_layout=network.output_layout,
    )

    def total(channel: int, cell: Shape) -> float:
        return worked(channel, cell).total

    note = shape_note(network.output_shape, excerpt)
    sums = panels.of_cells(stamps.target, note, "result", unpadded_reader(excerpt, total))
    as_tensors: Equation = [input_panel(network, panels, stamps.source_value), "×", kernel_panel(panels), "→", sums]
    if shows_sums_apart:
        output_value = unpadded_reader(excerpt, lambda channel, cell: worked(channel, cell).value)
        as_tensors += ["→", panels.of_cells("output", note, "result", output_value)]
    rows = panels.of_rows("x", "input", "input", stamps.source_value)
    as_matrices: Equation = [rows, "@", panels.of_col_w(transposed=True), "=", stamps.col_panel(panels)]

    animation = stamps.animation(total)
    steps = []
    for position, step in zip(excerpt.every_position(), animation.steps(), strict=True):
        if panels.bare:
            steps.append(AnimationStep(step.terms, [_bare_stamp_sentence(stamps, position)]))
        else:
            steps.append(merged(stamps.sentence(position), [step]))

    answers = animation.answers()
    for key, step in list(answers.items()):
        output = worked(key[1], key[2:])
        if panels.bare:
            working = sentences.of_origin(output)
        else:
            working = [*step.working, *sentences.of_last_steps(output, output.total)]
        output_key = ("output", *key[1:])
        answers[output_key] = AnimationStep([*step.terms, [output_key]], working)
    still = steps[0] if panels.bare else fullest(answers, "output")
    return Figure("", "", [as_tensors, as_matrices], steps, answers, still)


def window_boxes(excerpt: Excerpt, tensor: str, col: str, filter: int, position: Shape) -> Iterator[list[BoxKey]]:
    """For each cell of a window, give its box in the `tensor`, the box of its copy in `col`, and its weight's box."""
    for channel, tap in product(excerpt.channels, excerpt.every_tap()):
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
    terms = [[*boxes, sum_key, output_key] for boxes in window_boxes(excerpt, "input", "col", filter, position)]
    if panels.bare:
        return AnimationStep(terms, sentences.of_origin(worked))
    winner = []
    if worked.winner is not None:
        tap = worked.winning_tap
        winner = [("input", filter, *excerpt.cell(position, tap)), window_key("col", position, filter, tap)]
    writes: dict[BoxKey, str] = {output_key: panels.text(worked.value), sum_key: panels.text(worked.total)}
    return AnimationStep(terms, sentences.of_output(worked, excerpt), writes, winner, list(sum_sections(worked)))


def _changes_its_sums(layer: Layer) -> bool:
    """Whether a bias, an activation or a change of type lies between the layer's sums and its output."""
    epilogue = layer.epilogue
    is_converted = bool(layer.description.dtype or epilogue.requantization)
    return epilogue.has_bias or epilogue.activation is not LINEAR or is_converted


def _bare_stamp_sentence(stamps: Stamps, position: Shape) -> Sentence:
    window = f"output {spans(stamps.excerpt.window(position))}"
    return [(stamps.source_name(position), "input"), (" lays a stamp on ", ""), (window, "result")]
