"""The jobs that run no layer: show, im2col and col2im."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from convcli.cli.building import read_kernel
from convcli.cli.jobs import results
from convcli.cli.jobs.batch import Job, Report, shape_facts
from convcli.cli.jobs.targets import Guard
from convcli.cli.layer_lines import LayerLine
from convcli.cli.options import InputOptions, OutputOptions, WindowFlags
from convcli.display import matrices, summary
from convcli.display.document import Section, figure
from convcli.display.terminal import show, show_json
from convcli.engine.arrays import Array, extent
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
from convcli.layers.weights import Weights, weights_alone
from convcli.loading import file_of
from convcli.network.binding import bind
from convcli.network.inputs import Input
from convcli.network.network import Network
from convcli.notation import times
from convcli.pictures.rendering import thumbnail

_PREVIEW_FROM_SIDE, _PREVIEW_ROWS = 12, 48


class _ArrayJob(Job):
    def deliver(
        self, network: Network, source: PictureInfo | None, destination: Destination | None, outbox: Outbox
    ) -> tuple[dict[str, Any], results.Lines]:
        """Write a network without layers, or put it in the JSON. Returns the facts and the summary's last lines."""
        facts, written = shape_facts(network), []
        if destination:
            written = results.produce(network, source, outbox, destination, self.style, keep=False)[1]
        elif self.options.json:
            results.require_printable(network.output_shape)
            facts["output"] = results.as_json(network, network.x)
        return facts, [*summary.output_facts(network, destination, self.options.verbose), *written]


class ShowJob(_ArrayJob):
    def process(self, name: str, tensor: Tensor, destination: Destination | None, outbox: Outbox) -> Report:
        network, has_layout = self._bind(self.input_of(tensor), destination)
        facts, written = self.deliver(network, tensor.picture, destination, outbox)
        lines = self.input_lines(name, network, tensor, has_layout)
        if destination:
            lines += written
            if destination.format in PICTURE_FORMATS and _looks_like_filters(network):
                lines.append(
                    ("note", "if these are a layer's filters, 'convcli kernels FILE --figure F.png' enlarges them")
                )
        elif not (network.input.scaling or network.input.grey):
            facts["range"] = low, high = extent(tensor.array)
            is_finite = tensor.array.dtype.kind != "f" or np.isfinite([tensor.array.min(), tensor.array.max()]).all()
            others = "" if is_finite else ", and some values are NaN or infinite"
            lines.append(("range", f"{figure(low)} to {figure(high)}{others}"))
        sections = self._sections(Section(facts=lines), network, has_layout)
        return Report(facts if has_layout else facts | {"layout": None}, sections)

    def _bind(self, input: Input, destination: Destination | None) -> tuple[Network, bool]:
        try:
            return bind(input), True
        except ConvError:
            makes_picture = destination and destination.format in PICTURE_FORMATS
            per_channel = input.bgr or input.grey or any(each.size > 1 for each in input.scaling or ())
            if makes_picture or per_channel or (input.layout and not input.layout_origin) or input.output_layout:
                raise
        # Nothing here depends on which axis holds the channels, so it is left open.
        return bind(input._replace(layout="channels_first")), False

    def _sections(self, head: Section, network: Network, has_layout: bool) -> Iterator[Section]:
        yield head
        if not self.shows_steps:
            return
        x, values = network.x, matrices.planes("values", str(network.input_shape), network.x)
        if not has_layout:
            places = (trace.place_of(index, x.shape[1:-2])[2 - network.layout.ndim :] for index in range(4))
            titled = [
                each._replace(title=str(list(place))) for each, place in zip(values.matrices, places, strict=False)
            ]
            values = values._replace(note="the last two axes; --layout would name them", matrices=titled)
        yield values
        if (
            has_layout
            and network.layout.rank == 2
            and (network.input.is_picture or min(x.shape[2:]) >= _PREVIEW_FROM_SIDE)
        ):
            parts = ["image 0"] * (x.shape[0] > 1) + ["channel 0"] * (network.output.data_channels not in (1, 3))
            yield Section(
                "preview", ", ".join(parts), picture=lambda room: thumbnail(network, _PREVIEW_ROWS, room).tolist()
            )


class _WindowJob(_ArrayJob):
    def __init__(self, window: WindowFlags, input_options: InputOptions, options: OutputOptions) -> None:
        super().__init__(input_options, options)
        if "size" not in window:
            raise ConvError("the window has no size", "Give --size, such as 2, or 2,3 with the height first.")
        self.window = sliding.bare_window(self.builder.descriptions([LayerLine("pool", window)], False)[0])


class Im2colJob(_WindowJob):
    def process(self, name: str, tensor: Tensor, destination: Destination | None, outbox: Outbox) -> Report:
        network = bind(self.input_of(tensor)._replace(extra=None), [self.window])
        layer = _window_of(network)
        x = self.input_of(tensor).view(network.layout)
        source = sliding.in_own_type(padded_input(layer, x))
        shape = layer.geometry.col_shape(*x.shape[:2])
        facts: dict[str, Any] = {}
        lines = [("output", f"{shape} {source.dtype}")]
        if destination or self.options.json:
            if destination is None:
                results.require_printable(shape)
            facts, lines = self.deliver(
                bind(Input(sliding.unfold(source, allocate_anywhere))), None, destination, outbox
            )
        sections = [Section(facts=[*self.input_lines(name, network, tensor), *_window_lines(layer), *lines])]
        if self.shows_steps:
            sections.append(matrices.planes("input", str(network.input_shape), x, source))
            sections.append(matrices.col_section(trace.col(source, x.shape[1]), layer.geometry, x.shape))
        return Report(facts | {"input_shape": network.input_shape, "layout": network.layout.name}, sections)


class Col2imJob(_WindowJob):
    def __init__(self, shape: Shape, window: WindowFlags, input_options: InputOptions, options: OutputOptions) -> None:
        super().__init__(window, input_options, options)
        self.shape = shape

    def process(self, name: str, tensor: Tensor, destination: Destination | None, outbox: Outbox) -> Report:
        col, empty = tensor.array, Tensor(np.broadcast_to(np.float32(0), self.shape), "npy")

        def confirm(network: Network) -> None:
            sliding.require_col(col, network.x.shape, network.layers[0].geometry)

        planned = bind(self.input_of(empty), [self.window], confirm=confirm)
        layer, layout = _window_of(planned), planned.layout
        x: Array = layout.from_engine(sliding.fold(col, layer, allocate_anywhere))
        network = Network(self.input_of(Tensor(x, "npy")), layout, [])
        facts, written = self.deliver(network, None, destination, outbox)
        reason = f": {planned.layout_reason}" if planned.layout_reason else ""
        lines = [("input", f"{name}: {col.shape} {col.dtype.name}"), *(("note", note) for note in tensor.notes)]
        lines += [("layout", layout.name + reason)] if layout.ndim > 2 else []
        sections = [Section(facts=[*lines, *_window_lines(layer), *written])]
        if self.shows_steps:
            cells = trace.with_marks_of(
                trace.col(padded_input(layer, planned.x), layer.input.shape[1]), trace.Grid.of(col)
            )
            sections.append(matrices.col_section(cells, layer.geometry, layer.input.shape))
            note = f"{self.shape}: each cell of col, added to the place that it came from"
            sections.append(matrices.planes("output", note, network.x))
        return Report(facts | {"input_shape": col.shape}, sections)


def _looks_like_filters(network: Network) -> bool:
    return not network.input.is_picture and network.x.shape[0] > 1 and max(network.x.shape[2:]) < _PREVIEW_FROM_SIDE


def _window_of(network: Network) -> Layer:
    return network.layers[0]


def _window_lines(layer: Layer) -> results.Lines:
    return [("window", f"{times(layer.geometry.size)}, {describe_window(layer)}"), *notes(layer)]


# `kernels`.


def list_kernels(as_json: bool) -> None:
    if as_json:
        show_json({"kernels": PURPOSES}, sys.stdout)
    else:
        show([matrices.listing()], sys.stdout)


def show_kernel(name: str, order: str | None, figure: str | None, as_json: bool) -> None:
    kernel = read_kernel(name).array
    facts = {"name": name, "shape": kernel.shape}
    if figure is not None:
        _draw(name, weights_alone(kernel, order), Path(figure))
    if as_json:
        show_json(facts | ({"kernel": jsonable(kernel)} if figure is None else {"figure": figure}), sys.stdout)
    elif figure is not None:
        show([Section(facts=[("figure", f"{name} {kernel.shape} -> {figure}")])], sys.stdout)
    else:
        show([matrices.weights_section(name, weights_alone(kernel, order))], sys.stdout)


def _draw(name: str, weights: Weights, path: Path) -> None:
    from convcli.cli.jobs.figures import public_name
    from convcli.figures.files import figure_format, write_drawing
    from convcli.figures.filters import weights_drawing

    format_name = figure_format(path)
    if Guard([file for file in [file_of(name)] if file is not None], force=False).is_input(path):
        raise ConvError(f"{path} is the kernel, and would be overwritten", "Choose another name.")
    with Outbox() as outbox, outbox.open(path) as file:
        write_drawing(file, format_name, weights_drawing(public_name(name), weights))
