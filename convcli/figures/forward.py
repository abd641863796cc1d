"""The forward pass of a convolution or of pooling: each window gives one value."""

from collections.abc import Iterator
from functools import cache, partial
from itertools import product

from convcli.display.worked import explanation_sections, spans
from convcli.explain.excerpt import Excerpt
from convcli.explain.matrices import as_applied, place_of, shown_source
from convcli.explain.output import Explanation, explain_at
from convcli.figures import sentences
from convcli.figures.description import Figure, Key, Panel, Sentence, Step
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
from convcli.figures.scattering import Stamps, fullest, merged, named
from convcli.geometry import Shape
from convcli.layers.activations import LINEAR
from convcli.layers.conv import Conv
from convcli.layers.layer import after_steps
from convcli.layers.pool import Pool
from convcli.layers.sliding import padded_input
from convcli.network.network import Network

_MOST_STEPS = 64


def sliding_figure(network: Network, panels: Panels) -> Figure:
    excerpt, layer = panels.excerpt, panels.excerpt.layer
    cell_value = reader(
        excerpt, shown_source(layer, network.x) if isinstance(layer, Pool) else padded_input(layer, network.x)
    )

    @cache
    def worked(filter: int, position: Shape) -> Explanation:
        return explain_at(network, network.output_layout.to_user_axes((excerpt.image, filter, *position)))

    def value(filter: int, position: Shape) -> float:
        return worked(filter, position).value

    x = input_panel(network, panels, cell_value)
    out = panels.of_positions("output", shape_of(network.output_shape, excerpt), "result", value)
    col = panels.of_windows("col", "input", lambda place, channel, tap: cell_value(channel, excerpt.cell(place, tap)))
    equations: list[list[Panel | str]]
    if isinstance(layer, Conv):
        col_w = panels.of_col_w("kernel", partial(excerpt.weight, as_applied(layer)))
        sums = panels.of_rows("col @ col_W", "sums", "result", lambda filter, place: worked(filter, place).total)
        equations = [[x, "×", kernel_panel(panels), "→", out], [col, "@", col_w, "=", sums]]
    else:
        taken = "average" if layer.reduction.is_average else "maximum"
        equations = [[x, "→", out], [col, "→", panels.of_rows(taken, "output", "result", value)]]

    answers: dict[Key, Step] = {
        ("output", filter, *position): _step(panels, position, worked(filter, position))
        for filter, position in product(excerpt.filters, excerpt.every_position())
    }
    steps = [step for key, step in answers.items() if len(answers) <= _MOST_STEPS or key[1] == excerpt.filter]
    still = answers["output", excerpt.filter, *excerpt.position]
    answers |= {("sums", *key[1:]): step for key, step in answers.items()}
    return Figure("", "", equations, steps, answers, still)


def window_terms(excerpt: Excerpt, maps: str, col: str, filter: int, position: Shape) -> Iterator[list[Key]]:
    """Each cell of a window, with its copy in `col` and its weight."""
    for channel, tap in product(excerpt.channels, excerpt.every_tap()):
        cell = excerpt.cell(position, tap)
        yield [(maps, channel, *cell), window_key(col, position, channel, tap), ("kernel", filter, channel, *tap)]


def _step(panels: Panels, position: Shape, found: Explanation) -> Step:
    excerpt, filter = panels.excerpt, found.channel
    out, total = ("output", filter, *position), ("sums", filter, *position)
    terms = [[*term, total, out] for term in window_terms(excerpt, "input", "col", filter, position)]
    if panels.bare:
        return Step(terms, sentences.of_origin(found))
    winner = []
    if found.terms.winner is not None:
        tap = place_of(found.terms.winner, excerpt.geometry.size)[1:]
        winner = [("input", filter, *excerpt.cell(position, tap)), window_key("col", position, filter, tap)]
    working = sentences.of_value(found, excerpt)
    writes: dict[Key, str] = {out: panels.text(found.value), total: panels.text(found.total)}
    return Step(terms, working, writes, winner, list(explanation_sections(found)))


# A transposed layer's forward pass: each input value lays a stamp, and stamps add where they overlap.


def transposed_figure(network: Network, panels: Panels) -> Figure:
    excerpt, layer = panels.excerpt, panels.excerpt.layer
    assert isinstance(layer, Conv)
    x, weights, note = after_steps(layer, network.x), as_applied(layer), shape_of(network.output_shape, excerpt)
    has_more = (
        layer.epilogue.has_bias
        or layer.epilogue.activation is not LINEAR
        or layer.description.dtype
        or layer.epilogue.requantization
    )
    stamps = Stamps(
        name="input",
        role="input",
        layout=network.layout,
        value=tensor_reader(excerpt, x),
        stamp=cache(partial(excerpt.stamp, x, weights)),
        weights=weights,
        col="col",
        target="sums" if has_more else "output",
        target_layout=network.output_layout,
    )

    @cache
    def worked(channel: int, cell: Shape) -> Explanation:
        return explain_at(network, network.output_layout.to_user_axes((excerpt.image, channel, *cell)))

    def total(channel: int, cell: Shape) -> float:
        return worked(channel, cell).total

    sums = panels.of_cells(stamps.target, note, "result", unpadded_reader(excerpt, total))
    laying: list[Panel | str] = [input_panel(network, panels, stamps.value), "×", kernel_panel(panels), "→", sums]
    if has_more:
        values = unpadded_reader(excerpt, lambda channel, cell: worked(channel, cell).value)
        laying += ["→", panels.of_cells("output", note, "result", values)]
    rows = panels.of_rows("x", "input", "input", stamps.value)
    col_w = panels.of_col_w("kernel", partial(excerpt.weight, weights), turned=True)
    equations: list[list[Panel | str]] = [laying, [rows, "@", col_w, "=", stamps.col_panel(panels)]]

    growing, positions = stamps.growing(excerpt, total), excerpt.every_position()
    steps = [
        merged(stamps.sentence(excerpt, each), [step]) for each, step in zip(positions, growing.steps(), strict=True)
    ]
    answers = growing.answers()
    for key, step in list(answers.items()):
        found, output = worked(key[1], key[2:]), ("output", *key[1:])
        working = [*step.working, *sentences.after_the_sum(found, found.total)]
        answers[output] = Step([*step.terms, [output]], sentences.of_origin(found) if panels.bare else working)
    if panels.bare:
        steps = [
            Step(step.terms, _bare_step(network, panels, each)) for each, step in zip(positions, steps, strict=True)
        ]
    return Figure("", "", equations, steps, answers, steps[0] if panels.bare else fullest(answers, "output"))


def _bare_step(network: Network, panels: Panels, position: Shape) -> list[Sentence]:
    excerpt = panels.excerpt
    name = named(("input", excerpt.filter, *position), excerpt.image, network.layout)
    return [[(name, "input"), (" lays a stamp on ", ""), (f"output {spans(excerpt.window(position))}", "result")]]
