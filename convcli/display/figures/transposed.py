"""A transposed layer's forward pass: each input value lays a stamp, and stamps add where they overlap."""

from functools import cache, partial

from convcli.display.explanation import spans
from convcli.display.figures import sentences
from convcli.display.figures.description import Figure, Panel, Sentence, Step
from convcli.display.figures.panels import Panels
from convcli.display.figures.scattering import Stamps, fullest, merged, named
from convcli.display.figures.tensors import input_panel, kernel_panel, shape_of, tensor_reader, unpadded_reader
from convcli.geometry import Shape
from convcli.layers.activations import LINEAR
from convcli.layers.conv import Conv
from convcli.network import Network
from convcli.trace.explanation import Explanation, explain_at
from convcli.trace.matrices import as_applied


def forward(network: Network, panels: Panels) -> Figure:
    excerpt, layer = panels.excerpt, panels.excerpt.layer
    assert isinstance(layer, Conv)
    x, weights, note = layer.seen(network.x), as_applied(layer), shape_of(network.output_shape, excerpt)
    has_more = layer.biased or layer.activation is not LINEAR or layer.description.dtype or layer.requantization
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
        return explain_at(network, network.output_layout.own((excerpt.image, channel, *cell)))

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
