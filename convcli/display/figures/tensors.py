"""The panels and the notes that several kinds of figure have."""

from collections.abc import Callable
from functools import cache, partial
from math import inf

from convcli.display.figures.description import Panel
from convcli.display.figures.panels import Panels, Read
from convcli.engine.arrays import Readable
from convcli.engine.source import Source
from convcli.geometry import Shape
from convcli.layers.conv import Conv
from convcli.layers.weights import flipped_axes
from convcli.network import Network
from convcli.pictures.alpha import is_weighted
from convcli.trace.excerpt import Excerpt
from convcli.trace.matrices import as_applied, is_padding, padded_value_at, value_at


def reader(excerpt: Excerpt, source: Source) -> Callable[[int, Shape], float | None]:
    """From a channel and a cell to its value. Padding that takes no part has none."""

    @cache
    def read(channel: int, cell: Shape) -> float | None:
        value, mark = padded_value_at(source, (excerpt.image, channel, *cell))
        return None if mark and value == -inf else value

    return read


def unpadded_reader(excerpt: Excerpt, read: Read) -> Read:
    return lambda channel, cell: None if is_padding(excerpt.plan, cell) else read(channel, cell)


def tensor_reader(excerpt: Excerpt, tensor: Readable) -> Callable[[int, Shape], float]:
    return cache(lambda channel, place: value_at(tensor, (excerpt.image, channel, *place))[0])


def shape_of(shape: Shape, excerpt: Excerpt) -> str:
    return str(shape) if excerpt.is_whole else f"part of {shape}"


def input_panel(network: Network, panels: Panels, read: Read) -> Panel:
    """As the window sees it."""
    layer = panels.excerpt.layer
    note = shape_of(network.input_shape, panels.excerpt)
    note += ", less its zero point" * bool(layer.input_zeros[0]) + ", times alpha" * is_weighted(layer)
    return (panels.of_positions if layer.description.transposed else panels.of_cells)("input", note, "input", read)


def kernel_panel(panels: Panels) -> Panel:
    layer = panels.excerpt.layer
    assert isinstance(layer, Conv)
    given, note = layer.description, str(layer.weights.values.shape)
    note += ", flipped" * bool(flipped_axes(given, len(layer.plan))) + ", transposed" * given.transpose_kernel
    note += ", less its zero point" * (given.kernel_zero is not None)
    return panels.of_weights("kernel", note, "weights", partial(panels.excerpt.weight, as_applied(layer)))
