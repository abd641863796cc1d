"""The few lines that say what was read, what was done and what came of it."""

from collections.abc import Iterator, Mapping

from convcli.formats.reading import is_standard_input
from convcli.layout import Layout
from convcli.network import Network

Facts = Iterator[tuple[str, str]]


def input_facts(name: str, network: Network, has_layout: bool = True) -> Facts:
    name = "standard input" if is_standard_input(name) else name if len(name) < 200 else f"{name[:60]}..."
    described = f"{name}: {network.input_shape} {network.input.array.dtype.name}"
    described += " with alpha" if network.input.extra else ""
    if has_layout:
        described += f" as {_axes(network.layout)}"
        if network.layout.ndim > 2:
            described += f", layout {network.layout.name}" + (
                f": {network.layout_reason}" if network.layout_reason else ""
            )
    yield "input", described
    if network.input.scaling:
        yield "scaled", f"to (x * scale - mean) / std, in {network.x.dtype}"


def layer_facts(network: Network, paths: Mapping[int, str]) -> Facts:
    for number, layer in enumerate(network.layers, 1):
        label = (f"{number} " if network.numbered else "") + layer.description.kind
        has_choice = "algorithm" in layer.settings and number in paths
        yield label, layer.describe() + (f"; path: {paths[number]}" if has_choice else "")
        yield from layer.notes


def output_facts(network: Network, destination: str = "") -> Facts:
    described = f"{network.output_shape} {network.output.dtype.name}"
    if network.output_layout != network.layout:
        described += f" as {_axes(network.output_layout)}"
    yield "output", f"{described} -> {destination}" if destination else described


def _axes(layout: Layout) -> str:
    return f"({', '.join(layout.axes.upper())})"
