"""The few lines that say what was read, what was done and what came of it."""

from convcli.display.document import Facts
from convcli.files.writing import PICTURE_FORMATS, Destination
from convcli.layers.layer import notes
from convcli.layout import Layout
from convcli.loading import is_standard_input
from convcli.network.inputs import Input
from convcli.network.network import Forward, Network


def source_name(argument: str) -> str:
    """Name an input as the user typed it. A very long argument, such as a typed matrix, is cut short."""
    if is_standard_input(argument):
        return "standard input"
    return argument if len(argument) < 200 else f"{argument[:60]}..."


def input_facts(name: str, network: Network, has_layout: bool = True) -> Facts:
    """Describe the input's shape, type and layout, and any conversion to grey or scaling."""
    layout = network.layout
    type_name = network.infos[0].stated or network.input.array.dtype.name
    text = f"{source_name(name)}: {network.input_shape} {type_name}"
    if network.input.extra:
        text += " with alpha"
    if has_layout:
        text += f" as {_axis_names(layout)}"
        if layout.ndim > 2:
            text += f", layout {layout.name}"
            if network.layout_reason:
                text += f": {network.layout_reason}"
    yield "input", text
    if network.input.missing_cells:
        yield "missing", _missing_cells(network.input)
    if network.input.grey:
        yield "grey", "0.299 red + 0.587 green + 0.114 blue"
    if network.input.linear:
        yield "linear", "the sRGB levels are turned into linear light"
    if network.input.scaling:
        yield "scaled", f"to (x * scale - mean) / std, in {network.x.dtype}"


def _missing_cells(input: Input) -> str:
    marker = f"the no-data value {input.no_data:g}" if input.hides_no_data else "NaN"
    treatment = {
        "ignore": "; they are left out, and stay missing",
        "fill": "; they are left out, and are filled in where a window has other cells",
        "spread": "; every window that holds one is missing",
    }.get(input.missing or "", "")
    return f"{input.missing_cells:,} of {input.array.size:,} cells, marked by {marker}{treatment}"


def layer_facts(network: Network, forward: Forward, verbose: bool = False) -> Facts:
    """Describe each layer. Its backend is named only in verbose output, or if the user chose an algorithm."""
    for number, layer in enumerate(network.layers, 1):
        kind = layer.description.kind
        label = f"{number} {kind}" if network.numbered else kind
        text = layer.describe()
        wants_backend = verbose or layer.description.algorithm != "auto"
        if wants_backend and "algorithm" in layer.settings and number in forward.backends:
            text += f"; path: {forward.backends[number]}"
        yield label, text
        yield from notes(layer)
        if layer.epilogue.requantization or layer.types.overflow != "error":
            from convcli.display import integers

            yield from integers.summary_facts(layer, forward.seen.get(number))


def output_facts(network: Network, destination: Destination | None, verbose: bool) -> Facts:
    """Describe the output. Its type is named only in verbose output, if the user chose it, or if a file stores it."""
    type_is_stored = destination is not None and destination.format not in PICTURE_FORMATS
    type_is_chosen = any(
        layer.description.dtype is not None or layer.epilogue.requantization for layer in network.layers
    )
    text = str(network.output_shape)
    if verbose or type_is_stored or type_is_chosen:
        text += f" {network.output.word}"
    if network.output_layout != network.layout:
        text += f" as {_axis_names(network.output_layout)}"
    if destination:
        text += f" -> {destination.name}"
    yield "output", text


def _axis_names(layout: Layout) -> str:
    return f"({', '.join(layout.axes.upper())})"
