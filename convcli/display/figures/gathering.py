"""The forward pass of a convolution or of pooling: each window gives one value."""

from collections.abc import Iterator
from functools import cache, partial
from itertools import product

from convcli.display.explanation import explanation_sections
from convcli.display.figures import sentences
from convcli.display.figures.description import Figure, Key, Panel, Step
from convcli.display.figures.panels import Panels, window_key
from convcli.display.figures.tensors import input_panel, kernel_panel, reader, shape_of
from convcli.geometry import Shape
from convcli.layers.conv import Conv
from convcli.layers.pool import Pool
from convcli.network import Network
from convcli.trace.excerpt import Excerpt
from convcli.trace.explanation import Explanation, explain_at
from convcli.trace.matrices import as_applied, place_of, shown_source

_MOST_STEPS = 64


def forward(network: Network, panels: Panels) -> Figure:
    excerpt, layer = panels.excerpt, panels.excerpt.layer
    cell_value = reader(excerpt, shown_source(layer, network.x) if isinstance(layer, Pool) else layer.source(network.x))

    @cache
    def worked(filter: int, position: Shape) -> Explanation:
        return explain_at(network, network.output_layout.own((excerpt.image, filter, *position)))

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
        taken = "average" if layer.average else "maximum"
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
        tap = place_of(found.terms.winner, excerpt.plan.size)[1:]
        winner = [("input", filter, *excerpt.cell(position, tap)), window_key("col", position, filter, tap)]
    working = sentences.of_value(found, excerpt)
    writes: dict[Key, str] = {out: panels.text(found.value), total: panels.text(found.total)}
    return Step(terms, working, writes, winner, list(explanation_sections(found)))
