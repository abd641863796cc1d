"""The commands that run no layer: show, im2col, col2im and kernels."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from convcli.cli.building import read_kernel
from convcli.cli.jobs import outputs
from convcli.cli.jobs.job import Job, Report, shape_facts
from convcli.cli.jobs.outputs import SummaryLines
from convcli.cli.layer_lines import LayerLine
from convcli.cli.options import InputOptions, OutputOptions, WindowFlags
from convcli.display import matrices, summary
from convcli.display.document import Section, figure
from convcli.display.terminal import show, show_json
from convcli.engine.arrays import extent
from convcli.errors import ConvError
from convcli.explain import matrices as trace
from convcli.files.outbox import Outbox, allocate_anywhere
from convcli.files.tensor import PictureInfo, Tensor
from convcli.files.vectors import jsonable
from convcli.files.writing import PICTURE_FORMATS, Destination
from convcli.geometry import Shape
from convcli.layers import sliding
from convcli.layers.kernels import PURPOSES
from convcli.layers.layer import Layer, notes
from convcli.layers.sliding import describe_window, padded_input
from convcli.layers.weights import Weights, weights_without_input
from convcli.loading import file_of
from convcli.network.binding import bind
from convcli.network.inputs import Input
from convcli.network.network import Network
from convcli.network.run import Run
from convcli.notation import times
from convcli.pictures.rendering import thumbnail

_MIN_PREVIEW_SIDE = 12
_PREVIEW_ROWS = 48


class _ArrayJob(Job):
    """A job whose result is one array. A network without layers gives it a layout, so that it can be written."""

    def deliver(
        self, network: Network, source: PictureInfo | None, destination: Destination | None, outbox: Outbox
    ) -> tuple[dict[str, Any], SummaryLines]:
        """Write the array, or put it in the JSON. Return the JSON facts and the summary's last lines."""
        run = Run(network, allocate=allocate_anywhere)
        facts = shape_facts(network)
        result_lines = []
        if destination:
            result_lines = outputs.write_result(run, source, outbox, destination, self.style)
        elif self.output_options.json:
            outputs.require_printable(network.output_shape)
            facts["output"] = outputs.output_as_json(run)
        return facts, [*summary.output_facts(network, destination, self.output_options.verbose), *result_lines]


class ShowJob(_ArrayJob):
    def process(self, name: str, tensor: Tensor, destination: Destination | None, outbox: Outbox) -> Report:
        input = self.input_of(tensor)
        makes_picture = destination is not None and destination.format in PICTURE_FORMATS
        if not (makes_picture or input.missing or input.scaling or input.grey or input.linear):
            input = input._replace(no_data=None)  # The values are only shown or copied, so they stay as they are.
        network, has_layout = self._bind(input, makes_picture)
        facts, output_lines = self.deliver(network, tensor.picture, destination, outbox)
        lines = self.input_lines(name, network, tensor, has_layout)
        if destination:
            lines += output_lines
            if makes_picture and _looks_like_filters(network):
                hint = "if these are filters, draw them larger with 'convcli kernels FILE --figure filters.png'"
                lines.append(("note", hint))
        elif not (input.scaling or input.grey or input.linear or network.input.hides_no_data):
            array = tensor.array
            low, high = extent(array)
            facts["range"] = (low, high)
            text = f"{figure(low)} to {figure(high)}"
            if array.dtype.kind == "f" and not np.isfinite([array.min(), array.max()]).all():
                text += ", and some values are NaN or infinite"
            if tensor.picture and tensor.picture.no_data is not None:
                text += f"; the file says that {tensor.picture.no_data:g} marks a missing cell"
            lines.append(("range", text))
        if not has_layout:
            facts["layout"] = None
        return Report(facts, self._sections(lines, network, has_layout))

    def _bind(self, input: Input, makes_picture: bool) -> tuple[Network, bool]:
        """Return a network without layers, and whether its layout is really known."""
        try:
            return bind(input), True
        except ConvError:
            is_per_channel = input.bgr or input.grey or any(values.size > 1 for values in input.scaling or ())
            names_a_layout = (input.layout and not input.layout_origin) or input.output_layout
            if makes_picture or is_per_channel or names_a_layout:
                raise
        # Nothing here depends on which axis holds the channels, so it is left open.
        return bind(input._replace(layout="channels_first")), False

    def _sections(self, lines: SummaryLines, network: Network, has_layout: bool) -> Iterator[Section]:
        yield Section(facts=lines)
        if not self.shows_steps:
            return
        x = network.x
        values = matrices.planes("values", str(network.input_shape), x)
        if not has_layout:
            yield _titled_by_index(values, network)
            return
        yield values
        if network.layout.rank == 2 and (network.input.is_picture or min(x.shape[2:]) >= _MIN_PREVIEW_SIDE):
            yield _preview(network)


class _WindowJob(_ArrayJob):
    """A job that places windows as a convolution would."""

    def __init__(self, window: WindowFlags, input_options: InputOptions, output_options: OutputOptions) -> None:
        super().__init__(input_options, output_options)
        if "size" not in window:
            raise ConvError(
                "the size of the window is missing",
                "Add --size. For example, --size 2 means 2x2, and --size 2,3 means 2 rows and 3 columns.",
            )
        (description,) = self.builder.descriptions([LayerLine("pool", window)], numbered=False)
        self.window = sliding.bare_window(description)


class Im2colJob(_WindowJob):
    def process(self, name: str, tensor: Tensor, destination: Destination | None, outbox: Outbox) -> Report:
        input = self.input_of(tensor).with_missing_counted()
        if input.missing in ("ignore", "fill"):  # im2col adds nothing up, so a missing cell is simply copied.
            input = input._replace(missing="spread")
        network = bind(input._replace(extra=None), [self.window])
        (layer,) = network.layers
        x = input.view(network.layout)
        padded = sliding.in_own_type(padded_input(layer, x))
        col_shape = layer.geometry.col_shape(*x.shape[:2])
        facts: dict[str, Any] = {}
        output_lines = [("output", f"{col_shape} {padded.dtype}")]
        if destination or self.output_options.json:
            if destination is None:
                outputs.require_printable(col_shape)
            col = sliding.unfold(padded, allocate_anywhere)
            facts, output_lines = self.deliver(bind(Input(col)), None, destination, outbox)
        sections = [Section(facts=[*self.input_lines(name, network, tensor), *_window_lines(layer), *output_lines])]
        if self.shows_steps:
            from convcli.display.walkthrough import im2col_sections

            sections += im2col_sections(layer, padded, network.input_shape)
        return Report(facts | {"input_shape": network.input_shape, "layout": network.layout.name}, sections)


class Col2imJob(_WindowJob):
    def __init__(
        self, shape: Shape, window: WindowFlags, input_options: InputOptions, output_options: OutputOptions
    ) -> None:
        super().__init__(window, input_options, output_options)
        self.shape = shape

    def process(self, name: str, tensor: Tensor, destination: Destination | None, outbox: Outbox) -> Report:
        col = tensor.array

        def require_fit(network: Network) -> None:
            sliding.require_col(col, network.x.shape, network.layers[0].geometry)

        # The windows are placed on zeros of the output's shape.
        zeros = Tensor(np.broadcast_to(np.float32(0), self.shape), "npy")
        windows = bind(self.input_of(zeros), [self.window], confirm=require_fit)
        (layer,) = windows.layers
        layout = windows.layout
        x = layout.from_engine(sliding.fold(col, layer, allocate_anywhere))
        folded = Network(self.input_of(Tensor(x, "npy")), layout, [])
        facts, output_lines = self.deliver(folded, None, destination, outbox)

        lines = [("input", f"{name}: {col.shape} {col.dtype.name}"), *(("note", note) for note in tensor.notes)]
        if layout.ndim > 2:
            reason = f": {windows.layout_reason}" if windows.layout_reason else ""
            lines.append(("layout", layout.name + reason))
        sections = [Section(facts=[*lines, *_window_lines(layer), *output_lines])]
        if self.shows_steps:
            marked_zeros = trace.col(padded_input(layer, windows.x), layer.input.shape[1])
            cells = trace.with_marks_of(marked_zeros, trace.Grid.of(col))
            sections.append(matrices.col_section(cells, layer.geometry, layer.input.shape))
            note = f"{self.shape}: each value of col is added to the cell that it came from"
            overlap = "A cell that lies in several windows gets the sum of several values."
            sections.append(matrices.planes("output", note, folded.x, role="result")._replace(lines=[overlap]))
        return Report(facts | {"input_shape": col.shape}, sections)


def list_kernels(as_json: bool) -> None:
    if as_json:
        show_json({"kernels": PURPOSES}, sys.stdout)
    else:
        show([matrices.listing()], sys.stdout)


def show_kernel(name: str, kernel_layout: str | None, figure_file: str | None, as_json: bool, seed: int) -> None:
    """Print one kernel, or draw it in `figure_file`."""
    tensor = read_kernel(name, seed=seed)
    kernel = tensor.array
    weights = Weights(kernel, "dhw", 3) if tensor.format == "name" and kernel.ndim == 3 else None
    facts = {"name": name, "shape": kernel.shape}
    note_lines = [("note", note) for note in tensor.notes]
    if figure_file is not None:
        _draw_kernel(name, weights or weights_without_input(kernel, kernel_layout), Path(figure_file))
        if as_json:
            show_json(facts | {"figure": figure_file}, sys.stdout)
        else:
            show([Section(facts=[("figure", f"{name} {kernel.shape} -> {figure_file}"), *note_lines])], sys.stdout)
    elif as_json:
        show_json(facts | {"kernel": jsonable(kernel)}, sys.stdout)
    else:
        show([matrices.weights_section(name, weights or weights_without_input(kernel, kernel_layout))], sys.stdout)
        show([Section(facts=note_lines)], sys.stdout)


def _draw_kernel(name: str, weights: Weights, path: Path) -> None:
    from convcli.cli.jobs.figures import public_name, require_not_a_source
    from convcli.figures.files import figure_format, write_still
    from convcli.figures.filters import weights_figure

    format_name = figure_format(path)
    require_not_a_source(path, [file_of(name)])
    with Outbox() as outbox, outbox.open(path) as file:
        write_still(file, format_name, weights_figure(public_name(name), weights))


def _looks_like_filters(network: Network) -> bool:
    """Tell whether the input is several small maps, like a layer's weights."""
    images, _, *sides = network.x.shape
    return not network.input.is_picture and images > 1 and max(sides) < _MIN_PREVIEW_SIDE


def _titled_by_index(values: Section, network: Network) -> Section:
    """Title the matrices like [0, 1], because without a layout the leading axes have no names."""
    leading_axes = network.layout.ndim - 2
    places = (trace.unravel(index, network.x.shape[1:-2])[-leading_axes:] for index in range(4))
    titled = [matrix._replace(title=str(list(place))) for matrix, place in zip(values.matrices, places, strict=False)]
    return values._replace(note="each table shows the last two axes. Add --layout to name the axes", matrices=titled)


def _preview(network: Network) -> Section:
    shown = []
    if network.x.shape[0] > 1:
        shown.append("image 0")
    if network.output.data_channels not in (1, 3):
        shown.append("channel 0")
    return Section("preview", ", ".join(shown), picture=lambda width: thumbnail(network, _PREVIEW_ROWS, width).tolist())


def _window_lines(layer: Layer) -> SummaryLines:
    return [("window", f"{times(layer.geometry.size)}, {describe_window(layer)}"), *notes(layer)]
