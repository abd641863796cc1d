"""A whole network in order: the layers forward, then backward, then the descent step."""

from collections.abc import Iterable, Iterator
from functools import singledispatch
from typing import NamedTuple

import numpy as np

from convcli.display import integers, matrices, shapes
from convcli.display.document import Matrix, Section
from convcli.engine.arrays import Array, Readable
from convcli.engine.patches import PaddedInput
from convcli.errors import setting
from convcli.explain import matrices as trace
from convcli.explain.matrices import Grid
from convcli.explain.stages import gradient_stages, prefix
from convcli.layers.alpha import is_weighted
from convcli.layers.conv import Conv, Transposed, kernels_of, weights_of
from convcli.layers.edges import Edges
from convcli.layers.layer import Layer, after_steps
from convcli.layers.pool import Pool
from convcli.layers.records import Gradients
from convcli.layers.sliding import Sliding, padded_input
from convcli.layers.training import Training
from convcli.layout import Layout, reorder, window_letters
from convcli.network.network import Backward, Network


def forward(network: Network, tensors: list[Readable], every_step: bool) -> Iterator[Section]:
    if network.numbered:
        yield shapes.network_section(network.costs, network.x.shape, network.layout.channels_last)
    if not every_step:
        yield matrices.planes("output", shape_note(tensors[-1], network.output_layout), tensors[-1])
        return
    for number, layer in enumerate(network.layers, 1):
        yield from _numbered(layer_forward(layer, _scene(network, tensors, number)), network, number)


def backward_steps(
    network: Network, tensors: list[Readable], backward: Backward, rate: float | None
) -> Iterator[Section]:
    for number in range(len(network.layers), 0, -1):
        layer, scene = network.layers[number - 1], _scene(network, tensors, number)
        sections = layer_backward(layer, scene, backward.tensors[number], backward.layers[number - 1])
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


# Each kind of layer as a learner follows it: forward from its input, and backward from its output's gradient.


_STEPS = ("plus b", "through {}")


class Scene(NamedTuple):
    """A layer's inputs and its output, each with the layout that the user knows it in."""

    xs: list[Readable]
    out: Readable
    layout: Layout
    output_layout: Layout

    @property
    def x(self) -> Readable:
        return self.xs[0]

    def input(self, source: PaddedInput | None = None, remark: str = "") -> Section:
        padded = ", with its padding" if source and any(source.geometry.pad) else ""
        shown = source.x if source else self.x
        return matrices.planes("input", shape_note(self.x, self.layout) + padded + remark, shown, source)

    def output(self, layer: Layer, how: str) -> Iterator[Section]:
        """An integer layer has steps of its own from its sums on."""
        if layer.epilogue.requantization:
            yield from integers.sections(layer, self.xs)
            how = integers.last_steps(layer)
        yield matrices.planes("output", f"{shape_note(self.out, self.output_layout)}: {how}", self.out)

    def dx(self, found: Gradients, how: str) -> Section:
        return matrices.planes("dx", f"{shape_note(found.inputs[0], self.layout)}: {how}", found.inputs[0])


def shape_note(x: Readable, layout: Layout) -> str:
    return str(layout.holding(x.shape).to_user_axes(x.shape))


@singledispatch
def layer_forward(layer: Layer, scene: Scene) -> Iterator[Section]:
    yield from scene.output(layer, f"{layer.description.kind}, {layer.describe()}")


@singledispatch
def layer_backward(layer: Layer, scene: Scene, dout: Readable, found: Gradients) -> Iterator[Section]:
    for name, gradient in (("dW", found.dW), ("db", found.db)):
        if gradient is not None:
            yield Section(name, f"{gradient.shape}: one per channel", matrices=[_row(gradient, "c")])
    yield scene.dx(found, f"the output's gradient, back through {layer.description.kind}")


@layer_forward.register
def _convolution(layer: Conv, scene: Scene) -> Iterator[Section]:
    source, col_w = padded_input(layer, scene.x), trace.col_w(layer)
    yield _input(layer, scene, source)
    note = f"{col_w.shape}: one column per filter, holding its weights"
    weights = Section("col_W", note, matrices=[_like_col_w(layer, col_w)])
    product = _by_filter(layer, trace.sums(layer, scene.x, col_w.shape[1]))
    if layer.geometry:
        yield _kernel(layer)
        col = matrices.col_section(trace.col(source, kernels_of(layer).shape[1]), layer.geometry, source.x.shape)
        sums = Section("col @ col_W", f"{product.shape}: each window times each filter, summed", matrices=[product])
        note = "each row of col is a window, and each column of col_W a filter"
        yield _equation([col._replace(lines=_group_notes(layer)), weights, sums], note)
    else:
        yield weights
        yield Section("input @ col_W", f"{product.shape}: each row times each filter, summed", matrices=[product])
    yield from _bias(layer, "added to every row")
    folded = ["folded back into rows and columns"] if layer.geometry else []
    yield from scene.output(
        layer,
        ", ".join(
            ["the product", *["divided by alpha"] * is_weighted(layer), *layer.epilogue.describe(*_STEPS), *folded]
        ),
    )


@layer_backward.register
def _convolution_backward(layer: Conv, scene: Scene, dout: Readable, found: Gradients) -> Iterator[Section]:
    col_w = trace.col_w(layer)
    rows = trace.rows_of(dout, col_w.shape[1])
    yield Section(
        "dout", f"{rows.shape}: the output's gradient, one row per position", matrices=[_by_filter(layer, rows)]
    )
    name, dsums = trace.named_sums_gradient(layer, scene.xs, dout)
    if name != "dout":
        rows = trace.rows_of(dsums, col_w.shape[1])
        yield Section(name, f"{rows.shape}: {_back_through(layer)}", matrices=[_by_filter(layer, rows)])
    yield from _parameter_gradients(
        layer, found, f"{'col' if layer.geometry else 'input'}.T @ {name}", f"each column of {name}"
    )
    if not layer.geometry:
        yield scene.dx(found, f"{name} @ col_W.T")
        return
    dcol = trace.dcol(layer, scene.x, dsums)
    yield Section(
        "dcol",
        f"{dcol.shape}: {name} @ col_W.T",
        matrices=[matrices.col_matrix(dcol, layer.geometry, layer.input.shape)],
    )
    yield scene.dx(found, "col2im(dcol), each cell added to the input cell that it came from")


@layer_forward.register
def _transposed(layer: Transposed, scene: Scene) -> Iterator[Section]:
    col_w = trace.col_w(layer)
    rows = trace.rows_of(after_steps(layer, scene.x), col_w.shape[1])
    yield scene.input()._replace(lines=integers.centring_notes(layer))
    yield _kernel(layer)
    as_rows = matrices.by_position(rows, layer.input.shape[0], layer.geometry.outputs, "c{}".format, prefix="")
    yield Section("x", f"{rows.shape}: one row per input position", matrices=[as_rows], lines=_group_notes(layer))
    note = f"{col_w.shape}: one column per input channel, holding its stamp"
    yield Section("col_W", note, matrices=[_like_col_w(layer, col_w)])
    stamps = trace.stamps(layer, scene.x)
    note = f"{stamps.shape}: x @ col_W.T, the stamp that each input position lays on the output"
    yield Section("col", note, matrices=[_stamps(layer, stamps)])
    yield from _bias(layer, "added to every cell")
    cropped = ["less the padding"] if any(layer.geometry.pad) else []
    yield from scene.output(
        layer, ", ".join(["col2im(col), adding where stamps overlap", *cropped, *layer.epilogue.describe(*_STEPS)])
    )


@layer_backward.register
def _transposed_backward(layer: Transposed, scene: Scene, dout: Readable, found: Gradients) -> Iterator[Section]:
    yield matrices.planes("dout", f"{shape_note(dout, scene.output_layout)}: the output's gradient", dout)
    name, dsums = trace.named_sums_gradient(layer, scene.xs, dout)
    if name != "dout":
        yield matrices.planes(name, f"{shape_note(dout, scene.output_layout)}: {_back_through(layer)}", dsums)
    dcol = trace.under_stamps(layer, dsums)
    yield Section(
        "dcol", f"{dcol.shape}: im2col({name}), the gradient under each stamp", matrices=[_stamps(layer, dcol)]
    )
    yield from _parameter_gradients(layer, found, "dcol.T @ x", f"each channel of {name}")
    yield scene.dx(found, "dcol @ col_W, an ordinary convolution")


@layer_forward.register
def _edges(layer: Edges, scene: Scene) -> Iterator[Section]:
    yield _input(layer, scene, padded_input(layer, scene.x))
    kernels = [Matrix(*Grid.of(kernel), axis) for kernel, axis in zip(kernels_of(layer), "xy", strict=True)]
    yield Section("kernels", "the change from left to right, and from top to bottom", matrices=kernels)
    yield from scene.output(layer, ", ".join(["hypot(x, y) of their two results", *layer.epilogue.describe(*_STEPS)]))


@layer_forward.register
def _pooling(layer: Pool, scene: Scene) -> Iterator[Section]:
    col = trace.pooling_grids(layer, scene.x)[0]
    yield _input(layer, scene, trace.shown_source(layer, scene.x))
    yield Section(
        "col", f"{col.shape}: one row per output value, holding its window", matrices=[_by_window(layer, col)]
    )
    yield from scene.output(
        layer, f"each row's {'average' if layer.reduction.is_average else 'maximum'}, folded back into rows and columns"
    )


@layer_backward.register
def _pooling_backward(layer: Pool, scene: Scene, dout: Readable, found: Gradients) -> Iterator[Section]:
    _, gradients, dcol = trace.pooling_grids(layer, scene.x, dout)
    column = _by_window(layer, gradients)._replace(column_label=lambda _: "dout")
    yield Section("dout", f"{column.shape}: the output's gradient, one row per window", matrices=[column])
    how = (
        "shared evenly among its window's cells"
        if layer.reduction.is_average
        else "given to the cell that won its window"
    )
    yield Section("dcol", f"{dcol.shape}: each gradient, {how}", matrices=[_by_window(layer, dcol)])
    yield scene.dx(found, "col2im(dcol), each cell added to the input cell that it came from")


def _input(layer: Sliding, scene: Scene, source: PaddedInput) -> Section:
    """As it is stored, so with its zero point."""
    if zero := layer.input_zeros[0]:
        source = source._replace(x=after_steps(layer.replace(input_zeros=[0]), scene.x), fill=source.fill + zero)
    section = scene.input(source, ", colour times alpha" if is_weighted(layer) else "")
    return section._replace(lines=integers.centring_notes(layer))


def _kernel(layer: Conv) -> Section:
    """As it was given. `col_W` has it as it is applied."""
    turned = not np.array_equal(weights_of(layer).standard, kernels_of(layer), equal_nan=True)
    note = str(weights_of(layer).values.shape) + ", as given; col_W holds it as it is applied" * turned
    return matrices.planes("kernel", note, weights_of(layer).standard, first="filter")


def _equation(parts: list[Section], note: str) -> Section:
    """Three matrices as one product, if they fit side by side."""
    titled = [each.matrices[0]._replace(title=f"{each.title}  {each.matrices[0].shape}") for each in parts]
    lines = [line for each in parts for line in each.lines]
    return Section(parts[-1].title, note, matrices=titled, alike=False, signs=("@", "="), otherwise=parts, lines=lines)


def _parameter_gradients(layer: Conv, found: Gradients, product: str, summed: str) -> Iterator[Section]:
    assert found.dW is not None
    penalty = ", plus the regularizer's"
    note = f"{found.dW.shape}{', in the shape of the kernel' if layer.geometry else ', shown like col_W'}: {product}"
    note += ", summed over the channels" if layer.parameters.is_per_channel and layer.output.shape[1] > 1 else ""
    note += penalty if Training.of(layer.description).kernel else ""
    if layer.geometry:
        yield matrices.planes("dW", note, weights_of(layer)._replace(values=found.dW).standard, first="filter")
    else:
        yield Section("dW", note, matrices=[_like_col_w(layer, trace.col_w(layer, found.dW))])
    if found.db is not None:
        note = f"{found.db.shape}: the sum of {summed}" + (penalty if Training.of(layer.description).bias else "")
        yield Section("db", note, matrices=[_row(found.db, "f")])


def _bias(layer: Conv, how: str) -> Iterator[Section]:
    if layer.epilogue.has_bias and layer.epilogue.bias is not None:
        bias = layer.epilogue.bias[: layer.output.data_channels]
        yield Section("b", f"{bias.shape}: {how}", matrices=[_row(bias, "f")])


def _back_through(layer: Layer) -> str:
    start = "dout and the activity penalty" if layer.description.activity_regularizer else "dout"
    return f"{start}, back through {layer.epilogue.activation.name}"


def _group_notes(layer: Conv) -> list[str]:
    if layer.parameters.groups == 1:
        return []
    if layer.parameters.is_per_channel:
        return [f"This is channel 0: each channel is filtered on its own. {setting('filters')} would sum the channels."]
    return [f"This is group 0 of {layer.parameters.groups}: each group has its own col and col_W."]


def _by_filter(layer: Conv, grid: Grid) -> Matrix:
    return matrices.by_position(grid, layer.input.shape[0], layer.geometry.outputs, "f{}".format)


def _stamps(layer: Transposed, grid: Grid) -> Matrix:
    labels = matrices.tap_labels(layer.geometry, layer.output.shape[1], "\n", "f")
    return matrices.by_position(grid, layer.input.shape[0], layer.geometry.outputs, labels, prefix="")


def _like_col_w(layer: Conv, values: Array) -> Matrix:
    down, across, count = (
        ("f", "c", layer.output.shape[1]) if layer.description.transposed else ("c", "f", layer.input.shape[1])
    )
    corner = ",".join(f"f{letter}" for letter in window_letters(len(layer.geometry)))
    return Matrix(
        *Grid.of(values), "", corner, matrices.tap_labels(layer.geometry, count, " ", down), f"{across}{{}}".format
    )


def _row(values: Array, letter: str) -> Matrix:
    return Matrix(*Grid.of(values[None]), row_label=lambda row: "", column_label=f"{letter}{{}}".format)


def _by_window(layer: Pool, grid: Grid) -> Matrix:
    images, channels = layer.input.shape[:2]
    matrix = matrices.by_position(grid, images, layer.geometry.outputs, matrices.tap_labels(layer.geometry, 1, ""))
    if channels == 1:
        return matrix
    return matrix._replace(
        corner=f"{matrix.corner} c", row_label=lambda row: f"{matrix.row_label(row // channels)} c{row % channels}"
    )
