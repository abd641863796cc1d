"""A network as a learner follows it, step by step.

The layers go forward from the input, then backward from the output's gradient, and then comes the descent step.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from convcli.display import integers, matrices, shapes
from convcli.display.document import Matrix, Section
from convcli.engine.arrays import Array, Readable
from convcli.engine.patches import PaddedInput
from convcli.errors import setting
from convcli.explain import matrices as grids
from convcli.explain.matrices import Grid
from convcli.explain.stages import gradient_stages, prefix
from convcli.layers.conv import kernels_of, weights_of
from convcli.layers.layer import Layer, after_steps, input_changes, sums_changes
from convcli.layers.records import Gradients
from convcli.layers.sliding import padded_input
from convcli.layers.training import Training
from convcli.layout import Layout, reorder, window_letters
from convcli.network.network import Backward, Network

_COL2IM = "col2im(dcol), each cell added to the input cell that it came from"
_PLUS_REGULARIZER = ", plus the regularizer's"


def forward(network: Network, tensors: list[Readable], every_step: bool) -> Iterator[Section]:
    """Show the output or, with `every_step`, each layer's way to it."""
    if network.numbered:
        yield shapes.network_section(network.costs, network.x.shape, network.layout.channels_last)
    if not every_step:
        yield matrices.planes("output", _user_shape(tensors[-1], network.output_layout), tensors[-1])
        return
    for number, layer in enumerate(network.layers, 1):
        sections = _layer_forward(layer, _LayerTensors.of(network, tensors, number))
        yield from _with_prefix(sections, prefix(network, number))


def backward_steps(
    network: Network, tensors: list[Readable], backward: Backward, rate: float | None
) -> Iterator[Section]:
    """Show each layer's backward pass, from the last to the first, and then the descent step if there is a `rate`."""
    for number in range(len(network.layers), 0, -1):
        sections = _layer_backward(
            network.layers[number - 1],
            _LayerTensors.of(network, tensors, number),
            backward.tensors[number],
            backward.layers[number - 1],
        )
        yield from _with_prefix(sections, prefix(network, number))
    yield from (section for section in gradients(network, backward, rate) if _is_parameter(section.title))


def gradients(network: Network, backward: Backward, rate: float | None) -> Iterator[Section]:
    """Show each gradient as a tensor and, if there is a `rate`, the parameters after the descent step."""
    for stage in gradient_stages(network, lambda: backward, rate):
        values = stage.values()
        # Every array is shown as (N, C, ...). Filters stand in for images, and a vector is a picture of one row.
        axes = "w" if values.ndim == 1 else stage.axes.replace("o", "n").replace("i", "c")
        rank = 2 if axes == "w" else sum(letter in "dhw" for letter in axes)
        shown = reorder(values, axes, "nc" + window_letters(rank))
        note = str(values.shape)
        if _is_parameter(stage.name):
            note += f": after one step of {setting('lr', rate)}"
        yield matrices.planes(stage.name, note, shown, first="filter" if "o" in stage.axes else "image")


def _is_parameter(stage_name: str) -> bool:
    return stage_name.rpartition(".")[2] in ("W", "b")


def _with_prefix(sections: Iterable[Section], layer_prefix: str) -> Iterator[Section]:
    for section in sections:
        otherwise = list(_with_prefix(section.otherwise, layer_prefix))
        yield section._replace(title=layer_prefix + section.title, otherwise=otherwise)


class _LayerTensors(NamedTuple):
    """A layer's inputs and its output, each with the layout that the user knows it in."""

    xs: list[Readable]
    out: Readable
    layout: Layout
    output_layout: Layout

    @classmethod
    def of(cls, network: Network, tensors: list[Readable], number: int) -> _LayerTensors:
        xs = [tensors[source] for source in network.sources[number - 1]]
        output_layout = network.output_layout if number == len(network.layers) else network.layout
        return cls(xs, tensors[number], network.layout, output_layout)

    @property
    def x(self) -> Readable:
        return self.xs[0]


def _layer_forward(layer: Layer, tensors: _LayerTensors) -> Iterator[Section]:
    match layer.reduction.operation:
        case "dot" if layer.description.transposed:
            return _transposed_forward(layer, tensors)
        case "dot":
            return _convolution_forward(layer, tensors)
        case "hypot":
            return _edges_forward(layer, tensors)
        case "max" | "median" | "average":
            return _pooling_forward(layer, tensors)
        case _:
            return _output(layer, tensors, [layer.description.kind, layer.describe()])


def _layer_backward(layer: Layer, tensors: _LayerTensors, dout: Readable, grads: Gradients) -> Iterator[Section]:
    match layer.reduction.operation:
        case "dot" if layer.description.transposed:
            return _transposed_backward(layer, tensors, dout, grads)
        case "dot":
            return _convolution_backward(layer, tensors, dout, grads)
        case "max" | "median" | "average":
            return _pooling_backward(layer, tensors, dout, grads)
        case _:
            return _other_backward(layer, tensors, grads)


# Each kind of layer. A dense layer is a convolution whose geometry has no axes.


def _convolution_forward(layer: Layer, tensors: _LayerTensors) -> Iterator[Section]:
    source = padded_input(layer, tensors.x)
    col_w = grids.col_w(layer)
    yield _padded_input(layer, tensors, source)
    note = f"{col_w.shape}: one column per filter, holding its weights"
    weights = Section("col_W", note, matrices=[_like_col_w(layer, col_w)])
    product = _by_filter(layer, grids.sums(layer, tensors.x, col_w.shape[1]))
    if layer.geometry:
        yield _kernel(layer)
        col = matrices.col_section(grids.col(source, kernels_of(layer).shape[1]), layer.geometry, source.x.shape)
        sums = Section("col @ col_W", f"{product.shape}: each window times each filter, summed", matrices=[product])
        note = "each row of col is a window, and each column of col_W a filter"
        yield _matrix_product([col._replace(lines=_group_notes(layer)), weights, sums], note)
    else:
        yield weights
        yield Section("input @ col_W", f"{product.shape}: each row times each filter, summed", matrices=[product])
    yield from _bias(layer, "added to every row")

    steps = ["the product", *sums_changes(layer), *_epilogue_steps(layer)]
    if layer.geometry:
        steps.append("folded back into rows and columns")
    yield from _output(layer, tensors, steps)


def _convolution_backward(layer: Layer, tensors: _LayerTensors, dout: Readable, grads: Gradients) -> Iterator[Section]:
    filters = layer.output.shape[1] // layer.parameters.groups
    rows = _by_filter(layer, grids.rows_of(dout, filters))
    yield Section("dout", f"{rows.shape}: the output's gradient, one row per position", matrices=[rows])
    name, dsums = grids.named_sums_gradient(layer, tensors.xs, dout)
    if name != "dout":
        rows = _by_filter(layer, grids.rows_of(dsums, filters))
        yield Section(name, f"{rows.shape}: {_dz_note(layer)}", matrices=[rows])
    unfolded = "col" if layer.geometry else "input"
    yield from _parameter_gradients(layer, grads, f"{unfolded}.T @ {name}", f"each column of {name}")
    if not layer.geometry:
        yield _dx(tensors, grads, f"{name} @ col_W.T")
        return
    dcol = matrices.col_matrix(grids.dcol(layer, tensors.x, dsums), layer.geometry, layer.input.shape)
    yield Section("dcol", f"{dcol.shape}: {name} @ col_W.T", matrices=[dcol])
    yield _dx(tensors, grads, _COL2IM)


def _transposed_forward(layer: Layer, tensors: _LayerTensors) -> Iterator[Section]:
    col_w = grids.col_w(layer)
    x_shape = _user_shape(tensors.x, tensors.layout)
    yield matrices.planes("input", x_shape, tensors.x)._replace(lines=integers.zero_point_notes(layer))
    yield _kernel(layer)
    rows = _by_input_position(
        layer, grids.rows_of(after_steps(layer, tensors.x), col_w.shape[1]), matrices.numbered("c")
    )
    yield Section("x", f"{rows.shape}: one row per input position", matrices=[rows], lines=_group_notes(layer))
    note = f"{col_w.shape}: one column per input channel, holding its stamp"
    yield Section("col_W", note, matrices=[_like_col_w(layer, col_w)])
    stamps = _by_stamp(layer, grids.stamps(layer, tensors.x))
    note = f"{stamps.shape}: x @ col_W.T, the stamp that each input position lays on the output"
    yield Section("col", note, matrices=[stamps])
    yield from _bias(layer, "added to every cell")

    steps = ["col2im(col), adding where stamps overlap"]
    if any(layer.geometry.pad):
        steps.append("less the padding")
    yield from _output(layer, tensors, steps + _epilogue_steps(layer))


def _transposed_backward(layer: Layer, tensors: _LayerTensors, dout: Readable, grads: Gradients) -> Iterator[Section]:
    shape = _user_shape(dout, tensors.output_layout)
    yield matrices.planes("dout", f"{shape}: the output's gradient", dout)
    name, dsums = grids.named_sums_gradient(layer, tensors.xs, dout)
    if name != "dout":
        yield matrices.planes(name, f"{shape}: {_dz_note(layer)}", dsums)
    dcol = _by_stamp(layer, grids.under_stamps(layer, dsums))
    yield Section("dcol", f"{dcol.shape}: im2col({name}), the gradient under each stamp", matrices=[dcol])
    yield from _parameter_gradients(layer, grads, "dcol.T @ x", f"each channel of {name}")
    yield _dx(tensors, grads, "dcol @ col_W, an ordinary convolution")


def _edges_forward(layer: Layer, tensors: _LayerTensors) -> Iterator[Section]:
    yield _padded_input(layer, tensors, padded_input(layer, tensors.x))
    kernels = [Matrix(*Grid.of(kernel), axis) for kernel, axis in zip(kernels_of(layer), "xy", strict=True)]
    yield Section("kernels", "the change from left to right, and from top to bottom", matrices=kernels)
    yield from _output(layer, tensors, ["hypot(x, y) of their two results", *_epilogue_steps(layer)])


def _pooling_forward(layer: Layer, tensors: _LayerTensors) -> Iterator[Section]:
    yield _padded_input(layer, tensors, grids.shown_input(layer, tensors.x))
    col = _by_window(layer, grids.pooling_col(layer, tensors.x))
    yield Section("col", f"{col.shape}: one row per output value, holding its window", matrices=[col])
    yield from _output(
        layer,
        tensors,
        [f"each row's {layer.reduction.noun}", *sums_changes(layer), "folded back into rows and columns"],
    )


def _pooling_backward(layer: Layer, tensors: _LayerTensors, dout: Readable, grads: Gradients) -> Iterator[Section]:
    column = _by_window(layer, grids.pooling_dout(layer, dout))._replace(column_label=lambda _: "dout")
    yield Section("dout", f"{column.shape}: the output's gradient, one row per window", matrices=[column])
    dcol = _by_window(layer, grids.pooling_dcol(layer, tensors.x, dout))
    if layer.reduction.is_average:
        sharing = "shared evenly among its window's cells"
    else:
        sharing = "given to the cell that won its window"
    yield Section("dcol", f"{dcol.shape}: each gradient, {sharing}", matrices=[dcol])
    yield _dx(tensors, grads, _COL2IM)


def _other_backward(layer: Layer, tensors: _LayerTensors, grads: Gradients) -> Iterator[Section]:
    for name, gradient in (("dW", grads.dW), ("db", grads.db)):
        if gradient is not None:
            yield Section(name, f"{gradient.shape}: one per channel", matrices=[_row(gradient, "c")])
    yield _dx(tensors, grads, f"the output's gradient, back through {layer.description.kind}")


# The sections that several kinds of layer have.


def _padded_input(layer: Layer, tensors: _LayerTensors, source: PaddedInput) -> Section:
    """Show the input with its padding. It is shown as it is stored, so its zero point is not subtracted."""
    if zero := layer.input_zeros[0]:
        source = source._replace(x=after_steps(layer.replace(input_zeros=[0]), tensors.x), fill=source.fill + zero)
    note = _user_shape(tensors.x, tensors.layout)
    if any(source.geometry.pad):
        note += ", with its padding"
    note = ", ".join([note, *input_changes(layer)])
    return matrices.planes("input", note, source.x, source)._replace(lines=integers.zero_point_notes(layer))


def _kernel(layer: Layer) -> Section:
    """Show the kernel as it was given. `col_W` has it as it is applied."""
    weights = weights_of(layer)
    note = str(weights.values.shape)
    if not np.array_equal(weights.standard, kernels_of(layer), equal_nan=True):
        note += ", as given; col_W holds it as it is applied"
    return matrices.planes("kernel", note, weights.standard, first="filter")


def _matrix_product(parts: list[Section], note: str) -> Section:
    """Show three matrices as `a @ b = c` if they fit side by side, and else one below another."""
    titled = [part.matrices[0]._replace(title=f"{part.title}  {part.matrices[0].shape}") for part in parts]
    lines = [line for part in parts for line in part.lines]
    return Section(parts[-1].title, note, matrices=titled, alike=False, signs=("@", "="), otherwise=parts, lines=lines)


def _bias(layer: Layer, note: str) -> Iterator[Section]:
    epilogue = layer.epilogue
    if epilogue.bias is not None and epilogue.has_bias:
        bias = epilogue.bias[: layer.output.data_channels]
        yield Section("b", f"{bias.shape}: {note}", matrices=[_row(bias, "f")])


def _output(layer: Layer, tensors: _LayerTensors, steps: list[str]) -> Iterator[Section]:
    """Show the output, and name the `steps` that lead to it. An integer layer shows its own steps in their place."""
    if requantization := layer.epilogue.requantization:
        yield from integers.requantizing_sections(layer, tensors.xs, requantization)
        steps = [integers.last_steps(layer, requantization)]
    note = f"{_user_shape(tensors.out, tensors.output_layout)}: {', '.join(steps)}"
    yield matrices.planes("output", note, tensors.out)


def _parameter_gradients(layer: Layer, grads: Gradients, dW_formula: str, db_terms: str) -> Iterator[Section]:
    dW, db = grads.dW, grads.db
    assert dW is not None
    training = Training.of(layer.description)
    arrangement = "in the shape of the kernel" if layer.geometry else "shown like col_W"
    note = f"{dW.shape}, {arrangement}: {dW_formula}"
    if layer.parameters.is_per_channel and layer.output.shape[1] > 1:
        note += ", summed over the channels"
    if training.kernel:
        note += _PLUS_REGULARIZER
    if layer.geometry:
        yield matrices.planes("dW", note, weights_of(layer)._replace(values=dW).standard, first="filter")
    else:
        yield Section("dW", note, matrices=[_like_col_w(layer, grids.col_w(layer, dW))])
    if db is not None:
        note = f"{db.shape}: the sum of {db_terms}"
        if training.bias:
            note += _PLUS_REGULARIZER
        yield Section("db", note, matrices=[_row(db, "f")])


def _dx(tensors: _LayerTensors, grads: Gradients, note: str) -> Section:
    dx = grads.inputs[0]
    return matrices.planes("dx", f"{_user_shape(dx, tensors.layout)}: {note}", dx)


# Notes.


def _user_shape(x: Readable, layout: Layout) -> str:
    return str(layout.holding(x.shape).to_user_axes(x.shape))


def _epilogue_steps(layer: Layer) -> list[str]:
    return layer.epilogue.describe("plus b", "through {}")


def _dz_note(layer: Layer) -> str:
    start = "dout and the activity penalty" if layer.description.activity_regularizer else "dout"
    return f"{start}, back through {layer.epilogue.activation.name}"


def _group_notes(layer: Layer) -> list[str]:
    groups = layer.parameters.groups
    if groups == 1:
        return []
    if layer.parameters.is_per_channel:
        return [f"This is channel 0: each channel is filtered on its own. {setting('filters')} would sum the channels."]
    return [f"This is group 0 of {groups}: each group has its own col and col_W."]


# Labels for the rows and the columns of each kind of matrix.


def _by_filter(layer: Layer, grid: Grid) -> Matrix:
    return matrices.by_position(grid, layer.input.shape[0], layer.geometry.outputs, matrices.numbered("f"))


def _by_input_position(layer: Layer, grid: Grid, column_label: matrices.Label) -> Matrix:
    """Label a matrix of a transposed layer, whose window has a position for each cell of the input."""
    return matrices.by_position(grid, layer.input.shape[0], layer.geometry.outputs, column_label, prefix="")


def _by_stamp(layer: Layer, grid: Grid) -> Matrix:
    return _by_input_position(layer, grid, matrices.tap_labels(layer.geometry, layer.output.shape[1], "\n", "f"))


def _by_window(layer: Layer, grid: Grid) -> Matrix:
    """Label a matrix of a pooling, which has a row for each position and channel."""
    images, channels = layer.input.shape[:2]
    matrix = matrices.by_position(grid, images, layer.geometry.outputs, matrices.tap_labels(layer.geometry, 1, ""))
    if channels == 1:
        return matrix
    return matrix._replace(
        corner=f"{matrix.corner} c", row_label=lambda row: f"{matrix.row_label(row // channels)} c{row % channels}"
    )


def _like_col_w(layer: Layer, values: Array) -> Matrix:
    geometry = layer.geometry
    if layer.description.transposed:
        row_label = matrices.tap_labels(geometry, layer.output.shape[1], " ", "f")
        column_label = matrices.numbered("c")
    else:
        row_label = matrices.tap_labels(geometry, layer.input.shape[1], " ", "c")
        column_label = matrices.numbered("f")
    corner = ",".join(f"f{letter}" for letter in window_letters(len(geometry)))
    return Matrix(*Grid.of(values), "", corner, row_label, column_label)


def _row(vector: Array, letter: str) -> Matrix:
    return Matrix(*Grid.of(vector[None]), row_label=lambda row: "", column_label=matrices.numbered(letter))
