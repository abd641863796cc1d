"""The few lines that say what was read, what was done and what came of it."""

from collections.abc import Iterator

from convcli.files.writing import PICTURE_FORMATS, Destination
from convcli.layers.layer import notes
from convcli.layout import Layout
from convcli.loading import is_standard_input
from convcli.network.network import Forward, Network

Facts = Iterator[tuple[str, str]]


def source_name(argument: str) -> str:
    if is_standard_input(argument):
        return "standard input"
    return argument if len(argument) < 200 else f"{argument[:60]}..."


def input_facts(name: str, network: Network, has_layout: bool = True) -> Facts:
    described = (
        f"{source_name(name)}: {network.input_shape} {network.infos[0].stated or network.input.array.dtype.name}"
    )
    described += " with alpha" if network.input.extra else ""
    if has_layout:
        described += f" as {_axes(network.layout)}"
        if network.layout.ndim > 2:
            described += f", layout {network.layout.name}" + (
                f": {network.layout_reason}" if network.layout_reason else ""
            )
    yield "input", described
    if network.input.grey:
        yield "grey", "0.299 red + 0.587 green + 0.114 blue"
    if network.input.scaling:
        yield "scaled", f"to (x * scale - mean) / std, in {network.x.dtype}"


def layer_facts(network: Network, done: Forward, verbose: bool = False) -> Facts:
    paths = done.backends
    for number, layer in enumerate(network.layers, 1):
        label = (f"{number} " if network.numbered else "") + layer.description.kind
        is_asked = verbose or layer.description.algorithm != "auto"
        has_choice = is_asked and "algorithm" in layer.settings and number in paths
        yield label, layer.describe() + (f"; path: {paths[number]}" if has_choice else "")
        yield from notes(layer)
        if layer.epilogue.requantization or layer.types.overflow != "error":
            from convcli.display import integers

            yield from integers.summary_facts(layer, done.seen.get(number))


def output_facts(network: Network, destination: Destination | None, verbose: bool) -> Facts:
    """The type is left out unless it is asked for, or is that of a file."""
    is_stored = destination is not None and destination.format not in PICTURE_FORMATS
    is_chosen = any(layer.description.dtype is not None or layer.epilogue.requantization for layer in network.layers)
    described = str(network.output_shape) + f" {network.output.word}" * (verbose or is_stored or is_chosen)
    if network.output_layout != network.layout:
        described += f" as {_axes(network.output_layout)}"
    yield "output", f"{described} -> {destination.name}" if destination else described


def _axes(layout: Layout) -> str:
    return f"({', '.join(layout.axes.upper())})"
