"""A whole network in order: the layers forward, then backward, then the descent step."""

from collections.abc import Iterable, Iterator

from convcli.display import matrices, shapes, stories
from convcli.display.document import Section
from convcli.display.stories import Scene, shape_note
from convcli.engine.arrays import Readable
from convcli.errors import setting
from convcli.layout import reorder, window_letters
from convcli.network import Backward, Network
from convcli.trace.stages import gradient_stages, prefix


def forward(network: Network, tensors: list[Readable], every_step: bool) -> Iterator[Section]:
    if network.numbered:
        yield shapes.network_section(network.costs, network.x.shape, network.layout.channels_last)
    if not every_step:
        yield matrices.planes("output", shape_note(tensors[-1], network.output_layout), tensors[-1])
        return
    for number, layer in enumerate(network.layers, 1):
        yield from _numbered(stories.forward(layer, _scene(network, tensors, number)), network, number)


def backward_steps(
    network: Network, tensors: list[Readable], backward: Backward, rate: float | None
) -> Iterator[Section]:
    for number in range(len(network.layers), 0, -1):
        layer, scene = network.layers[number - 1], _scene(network, tensors, number)
        sections = stories.backward(layer, scene, backward.tensors[number], backward.layers[number - 1])
        yield from _numbered(sections, network, number)
    yield from (section for section in gradients(network, backward, rate) if _is_parameter(section.title))


def gradients(network: Network, backward: Backward, rate: float | None) -> Iterator[Section]:
    """Each as a tensor, and the parameters after the descent step."""
    for stage in gradient_stages(network, lambda: backward, rate):
        values = stage.values()
        letters = "w" if values.ndim == 1 else stage.axes.replace("o", "n").replace("i", "c")
        rank = sum(letter in "dhw" for letter in letters)
        shown = reorder(values, letters, "nc" + window_letters(2 if letters == "w" else rank))
        after = f": after one step of {setting('lr', rate)}" if _is_parameter(stage.name) else ""
        yield matrices.planes(
            stage.name, f"{values.shape}{after}", shown, first="filter" if "o" in stage.axes else "image"
        )


def _is_parameter(name: str) -> bool:
    return name.rpartition(".")[2] in ("W", "b")


def _scene(network: Network, tensors: list[Readable], number: int) -> Scene:
    output_layout = network.output_layout if number == len(network.layers) else network.layout
    return Scene(
        [tensors[source] for source in network.sources[number - 1]], tensors[number], network.layout, output_layout
    )


def _numbered(sections: Iterable[Section], network: Network, number: int) -> Iterator[Section]:
    for each in sections:
        otherwise = list(_numbered(each.otherwise, network, number))
        yield each._replace(title=prefix(network, number) + each.title, otherwise=otherwise)
