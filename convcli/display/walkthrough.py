"""A network as a learner follows it, step by step.

The layers go forward from the input, then backward from the output's gradient, and then comes the descent step.
"""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from convcli.display import integers, matrices, shapes
from convcli.display.arithmetic import rounded
from convcli.display.document import Highlight, Matrix, Section, Sentence, listed
from convcli.display.palette import Role
from convcli.display.worked import GRADIENT_ORIGINS, RANDOM_WEIGHTS, STAMP
from convcli.display.working import MAX_TERMS, Style, working
from convcli.engine.arrays import Array, Readable
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile
from convcli.errors import setting
from convcli.explain import matrices as grids
from convcli.explain.matrices import Grid
from convcli.explain.stages import gradient_stages, prefix
from convcli.explain.worked_sum import work_out_cell, work_out_gradient
from convcli.geometry import Shape
from convcli.layers.conv import kernels_of, weights_of
from convcli.layers.layer import Layer, after_steps, input_changes, sums_changes
from convcli.layers.records import Gradients
from convcli.layers.sliding import padded_input
from convcli.layers.training import Training
from convcli.layout import Layout, reorder, window_letters
from convcli.network.network import Backward, Network
from convcli.network.run import Run
from convcli.notation import commas

_COL2IM = "the input's gradient. col2im adds each cell of dcol to the input cell that it came from"
_PLUS_REGULARIZER = ", plus the gradient of the regularizer"
_ARRANGED = "arranged in rows and columns"
_TRANSPOSE = ".T is the transpose: rows become columns."
_GRADIENT_MEANING = (
    "The loss measures how wrong a network is. A gradient says how fast the loss changes when one value changes."
)
_BRACKETS = "[ ] marks the numbers of one example. The rows and columns are numbered from 0."


def forward(network: Network, tensors: list[Readable], every_step: bool) -> Iterator[Section]:
    """Show the output or, with `every_step`, each layer's way to it."""
    if network.numbered:
        yield shapes.network_section(network.costs, network.x.shape, network.layout.channels_last)
    if not every_step:
        output = matrices.planes("output", _user_shape(tensors[-1], network.output_layout), tensors[-1], role="result")
        yield output._replace(lines=_random_layers_notes(network))
        return
    for number, layer in enumerate(network.layers, 1):
        sections = _layer_forward(layer, _LayerTensors.of(network, tensors, number))
        yield from _with_prefix(sections, prefix(network, number))


def backward_steps(
    network: Network, tensors: list[Readable], backward: Backward, rate: float | None
) -> Iterator[Section]:
    """Show each layer's backward pass, from the last to the first, and then the descent step if there is a `rate`."""
    yield Section("backward pass", _GRADIENT_MEANING)
    for number in range(len(network.layers), 0, -1):
        sections = _layer_backward(
            network.layers[number - 1],
            _LayerTensors.of(network, tensors, number),
            backward.tensors[number],
            backward.layers[number - 1],
        )
        yield from _with_prefix(sections, prefix(network, number))
    yield from (section for section in gradients(network, backward, rate) if _is_parameter(section.title))


def gradient_examples(run: Run) -> Iterator[Section]:
    """Write out the sums for one value of dW and one of dx, if the run is a single small layer."""
    network = run.network
    layer = network.layers[0]
    is_small = max(prod(layer.input.shape), prod(layer.output.shape), layer.costs.macs) <= MAX_TERMS
    if network.numbered or not is_small or layer.reduction.operation != "dot":
        return
    stages = {stage.name: stage for stage in gradient_stages(network, lambda: run.backward)}
    for name, factor in (("dW", "input cell"), ("dx", "weight")):
        # A cell in the middle is used by the most outputs.
        middle = commas(size // 2 for size in stages[name].values().shape)
        worked = work_out_gradient(run, name, middle)
        if worked.groups:
            explain = setting("explain", f"{name}:{middle}")
            hint = f"A product is left out if its {factor} is 0. For tables, add {explain}"
            yield Section(worked.name, GRADIENT_ORIGINS[name], working=working(worked, Style(rounded)), lines=[hint])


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
            note += f": the new values, after one step of gradient descent with {setting('lr', rate)}"
        first = "filter" if "o" in stage.axes else "image"
        role: Role = "weights" if _is_parameter(stage.name) else "gradient"
        yield matrices.planes(stage.name, note, shown, first=first, role=role)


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


class _Example(NamedTuple):
    """The one window that is followed through a layer's tables."""

    position: Shape
    window: list[range]
    """The cells that it covers along each axis."""
    row: int
    """Its row of `col`."""

    @classmethod
    def at(cls, layer: Layer, position: Shape) -> _Example:
        window = [axis.window(place) for axis, place in zip(layer.geometry, position, strict=True)]
        return cls(position, window, int(np.ravel_multi_index(position, layer.geometry.outputs)))

    @property
    def cell(self) -> Tile:
        """The first channel of the first image, at this position."""
        return Tile.at((0, 0, *self.position))


def _layer_forward(layer: Layer, tensors: _LayerTensors) -> Iterator[Section]:
    match layer.reduction.operation:
        case "dot" if layer.description.transposed:
            return _transposed_forward(layer, tensors)
        case "dot" if not layer.geometry:
            return _dense_forward(layer, tensors)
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
    example = _Example.at(layer, grids.varied_position(source))
    channels = kernels_of(layer).shape[1]
    method = [_im2col(layer, source, tensors.x, example), *_bias(layer)]
    steps = ["the sums", *sums_changes(layer), *_epilogue_steps(layer)]
    idea = "The kernel slides over the input. For each window that it covers, multiply cell by cell and add up."

    is_one_plane = channels == grids.col_w(layer).shape[1] == 1 and _is_applied_as_given(layer)
    if is_one_plane and _suits_an_overview(layer):
        operands = [_padded_input(layer, tensors, source, example, max_planes=1), _kernel(layer, max_planes=1)]
        if len(steps) > 1:
            idea += f" The output is {', '.join(steps)}."
        yield _overview(layer, tensors, example, Section("convolution", idea, signs=("×", "→")), operands)
        yield from method
        return
    yield Section("convolution", idea, lines=_group_notes(layer))
    yield _padded_input(layer, tensors, source, example, channels)
    yield _kernel(layer)
    yield from method
    yield from _output(layer, tensors, [*steps, _ARRANGED], example.cell[1:], _working(layer, tensors, example.cell))


def _im2col(layer: Layer, source: PaddedInput, x: Readable, example: _Example) -> Section:
    """Show `col @ col_W` as one equation if that fits, and else as three tables, one below another."""
    col = grids.col(source, kernels_of(layer).shape[1])
    every_cell = range(col.shape[1])
    parts = [
        matrices.col_section(col, layer.geometry, source.x.shape, Highlight([example.row], every_cell)),
        _col_w(layer, "one column per filter, holding its weights", Highlight(every_cell, [0])),
        _product(layer, x, "col @ col_W", "window", Highlight([example.row], [0])),
    ]
    note = "Each window is copied into a row of col, and each filter (kernel) into a column of col_W."
    heading = Section("im2col", f"{note} One matrix product, @, then gives all sums.")
    titled = [part.matrices[0]._replace(title=f"{part.title} {part.matrices[0].shape}") for part in parts]
    return heading._replace(matrices=titled, alike=False, signs=("@", "="), otherwise=[heading, *parts])


def im2col_sections(layer: Layer, source: PaddedInput, input_shape: Shape) -> Iterator[Section]:
    """Show an input and its `col`, with one window marked in both. The user knows the input by `input_shape`."""
    example = _Example.at(layer, grids.varied_position(source))
    channels = source.x.shape[1]
    marked = [range(channels), *example.window]
    x = matrices.planes("input", str(input_shape), source.x, source, role="input", marked=marked)
    yield _with_legend(x, _BRACKETS)
    col = grids.col(source, channels)
    yield matrices.col_section(col, layer.geometry, source.x.shape, Highlight([example.row], range(col.shape[1])))


def _dense_forward(layer: Layer, tensors: _LayerTensors) -> Iterator[Section]:
    yield _padded_input(layer, tensors, padded_input(layer, tensors.x))
    yield _col_w(layer, "one column per filter, holding its weights")._replace(lines=_random_notes(layer))
    yield _product(layer, tensors.x, "input @ col_W", "row of the input")
    yield from _bias(layer)
    yield from _output(layer, tensors, ["the sums", *sums_changes(layer), *_epilogue_steps(layer)])


def _convolution_backward(layer: Layer, tensors: _LayerTensors, dout: Readable, grads: Gradients) -> Iterator[Section]:
    filters = layer.output.shape[1] // layer.parameters.groups
    yield _gradient(
        "dout", "the output's gradient, one row per position", _by_filter(layer, grids.rows_of(dout, filters))
    )
    name, dsums = grids.named_sums_gradient(layer, tensors.xs, dout)
    if name != "dout":
        yield _gradient(name, _dz_note(layer), _by_filter(layer, grids.rows_of(dsums, filters)))
    unfolded = "col" if layer.geometry else "input"
    yield from _parameter_gradients(layer, grads, f"{unfolded}.T @ {name}", f"each column of {name}")
    if not layer.geometry:
        yield _dx(tensors, grads, f"the input's gradient, {name} @ col_W.T")
        return
    dcol = matrices.col_matrix(grids.dcol(layer, tensors.x, dsums), layer.geometry, layer.input.shape[0])
    yield _gradient("dcol", f"the gradient of col, {name} @ col_W.T", dcol)
    yield _dx(tensors, grads, _COL2IM)


def _transposed_forward(layer: Layer, tensors: _LayerTensors) -> Iterator[Section]:
    example = _Example.at(layer, tuple(axis.outputs // 2 for axis in layer.geometry))
    filters, channels = layer.output.shape[1] // layer.parameters.groups, grids.col_w(layer).shape[1]
    yield Section("transposed convolution", STAMP, lines=_group_notes(layer))
    marked = [range(channels), *example.cell[2:]]
    x = matrices.planes("input", _user_shape(tensors.x, tensors.layout), tensors.x, role="input", marked=marked)
    yield _with_legend(x, _BRACKETS, _axes_legend(tensors.layout))._replace(lines=integers.zero_point_notes(layer))
    yield _kernel(layer, is_marked=False)
    rows = _by_input_position(layer, grids.rows_of(after_steps(layer, tensors.x), channels), matrices.numbered("c"))
    rows = rows._replace(role="input", highlight=Highlight([example.row], range(channels)))
    yield Section("x", f"{rows.shape}: the input, with one row per position", matrices=[rows])
    yield _col_w(layer, "one column per input channel, holding its weights")
    stamps = _by_stamp(layer, grids.stamps(layer, tensors.x))
    stamps = stamps._replace(role="result", highlight=Highlight([example.row], range(stamps.shape[1])))
    note = f"{stamps.shape}: the matrix product x @ col_W.T. Each row is the stamp of one input position"
    yield _with_legend(Section("col", note, matrices=[stamps]), _TRANSPOSE)
    yield from _bias(layer)

    steps = ["the stamps, which col2im adds up in their places"]
    if any(layer.geometry.pad):
        steps.append("without the padding")
    # The sum that is written out is that of the stamp's first cell, or of the nearest cell that is not cut off.
    nearest = [
        min(max(cells[0], 0), axis.length - 1) for cells, axis in zip(example.window, layer.geometry, strict=True)
    ]
    sum_lines = _working(layer, tensors, Tile.at((0, 0, *nearest)))
    if sum_lines:
        sum_lines.insert(0, [("Each output value adds up the stamps that cover it. For example:", "")])
    yield from _output(layer, tensors, steps + _epilogue_steps(layer), [range(filters), *example.window], sum_lines)


def _transposed_backward(layer: Layer, tensors: _LayerTensors, dout: Readable, grads: Gradients) -> Iterator[Section]:
    shape = _user_shape(dout, tensors.output_layout)
    yield matrices.planes("dout", f"{shape}: the output's gradient", dout, role="gradient")
    name, dsums = grids.named_sums_gradient(layer, tensors.xs, dout)
    if name != "dout":
        yield matrices.planes(name, f"{shape}: {_dz_note(layer)}", dsums, role="gradient")
    dcol = _by_stamp(layer, grids.under_stamps(layer, dsums))
    yield _gradient("dcol", f"im2col({name}). Each row holds the gradients that one stamp covers", dcol)
    yield from _parameter_gradients(layer, grads, "dcol.T @ x", f"each channel of {name}")
    yield _dx(tensors, grads, "the input's gradient, dcol @ col_W. That is an ordinary convolution")


def _edges_forward(layer: Layer, tensors: _LayerTensors) -> Iterator[Section]:
    source = padded_input(layer, tensors.x)
    example = _Example.at(layer, grids.varied_position(source))
    yield _padded_input(layer, tensors, source, example)
    named_kernels = zip(kernels_of(layer), "xy", strict=True)
    kernels = [Matrix(*Grid.of(kernel), axis, role="weights") for kernel, axis in named_kernels]
    yield Section("kernels", "x measures the change from left to right, and y from top to bottom", matrices=kernels)
    steps = ["hypot(x, y) of their two results, which is sqrt(x*x + y*y)", *_epilogue_steps(layer)]
    yield from _output(layer, tensors, steps, example.cell[1:], _working(layer, tensors, example.cell))


def _pooling_forward(layer: Layer, tensors: _LayerTensors) -> Iterator[Section]:
    source = grids.shown_input(layer, tensors.x)
    example = _Example.at(layer, grids.varied_position(source))
    noun = layer.reduction.noun
    idea = f"A window slides over the input. Each output value is the {noun} of one window."
    if layer.reduction.operation == "median":
        idea += " If two values are in the middle, the larger one is taken."
    heading = Section("pooling", idea)
    col = _by_window(layer, grids.pooling_col(layer, tensors.x))
    col = col._replace(role="input", highlight=Highlight([example.row * layer.input.shape[1]], range(col.shape[1])))
    im2col = Section("col", f"{col.shape}: im2col copies each window into one row", matrices=[col])

    if _suits_an_overview(layer):
        x = _padded_input(layer, tensors, source, example, max_planes=1)
        yield _overview(layer, tensors, example, heading._replace(signs=["→"]), [x])
        yield im2col
        return
    yield heading
    yield _padded_input(layer, tensors, source, example)
    yield im2col
    steps = [f"the {noun} of each row", *sums_changes(layer), _ARRANGED]
    yield from _output(layer, tensors, steps, example.cell[1:], _working(layer, tensors, example.cell))


def _pooling_backward(layer: Layer, tensors: _LayerTensors, dout: Readable, grads: Gradients) -> Iterator[Section]:
    column = _by_window(layer, grids.pooling_dout(layer, dout))._replace(column_label=lambda _: "dout")
    yield _gradient("dout", "the output's gradient, one row per window", column)
    if layer.reduction.is_average:
        sharing = "is shared equally among the cells of its window"
    else:
        sharing = f"goes to the cell that held the {layer.reduction.noun} of its window"
    yield _gradient("dcol", f"each gradient {sharing}", _by_window(layer, grids.pooling_dcol(layer, tensors.x, dout)))
    yield _dx(tensors, grads, _COL2IM)


def _other_backward(layer: Layer, tensors: _LayerTensors, grads: Gradients) -> Iterator[Section]:
    for name, noun, gradient in (("dW", "weight", grads.dW), ("db", "bias", grads.db)):
        if gradient is not None:
            note = f"{gradient.shape}: the gradient of each channel's {noun}"
            yield Section(name, note, matrices=[_row(gradient, "c", "gradient")])
    yield _dx(tensors, grads, f"the gradient of this {layer.description.kind} layer's input")


# The sections that several kinds of layer have.


def _suits_an_overview(layer: Layer) -> bool:
    """Whether one plane of the input, beside one of the output, tells the whole story.

    A small input with several channels shows them all instead, and an integer layer has further steps to show.
    """
    _, channels, *sides = layer.input.shape
    shows_one_plane = channels == 1 or max(sides) > matrices.SMALL_SIDE
    return shows_one_plane and len(sides) < 3 and not layer.epilogue.requantization


def _overview(
    layer: Layer, tensors: _LayerTensors, example: _Example, heading: Section, operands: list[Section]
) -> Section:
    """Show one plane of each operand and of the output in a row, with the example worked out below."""
    output = matrices.planes("output", "", tensors.out, role="result", marked=example.cell[1:], max_planes=1)
    tables = []
    for section in [*operands, output]:
        (table,) = section.matrices
        tables.append(table._replace(title=f"{section.title}, {table.title}" if table.title else section.title))
    lines = [f"The input is shown as {change}." for change in input_changes(layer)]
    lines += [line for section in operands for line in section.lines]
    if layer.input.shape[0] > 1:
        lines.append(f"This is image 0 of {layer.input.shape[0]}.")
    lines += _group_notes(layer)
    return heading._replace(matrices=tables, alike=False, working=_working(layer, tensors, example.cell), lines=lines)


def _working(layer: Layer, tensors: _LayerTensors, cell: Tile) -> list[Sentence]:
    """Write out the sum for one cell of the output, unless it is very long."""
    if max(layer.reduction.length, layer.geometry.taps) > MAX_TERMS:
        return []
    index = tensors.output_layout.holding(tensors.out.shape).to_user_axes(tuple(side[0] for side in cell))
    return working(work_out_cell(layer, tensors.xs, cell, index), Style(rounded))


def _padded_input(
    layer: Layer,
    tensors: _LayerTensors,
    source: PaddedInput,
    example: _Example | None = None,
    channels: int = 1,
    max_planes: int = matrices.PLANES_SHOWN,
) -> Section:
    """Show the input with its padding, and mark the example's window in the first few `channels`.

    The input is shown as it is stored, so its zero point is not subtracted.
    """
    if zero := layer.input_zeros[0]:
        source = source._replace(x=after_steps(layer.replace(input_zeros=[0]), tensors.x), fill=source.fill + zero)
    note = _user_shape(tensors.x, tensors.layout)
    if any(source.geometry.pad):
        note += ", with its padding"
    note = ", ".join([note, *input_changes(layer)])
    marked = [range(channels), *example.window] if example else []
    section = matrices.planes("input", note, source.x, source, role="input", marked=marked, max_planes=max_planes)
    if example:
        section = _with_legend(section, _BRACKETS, _axes_legend(tensors.layout))
    return section._replace(lines=integers.zero_point_notes(layer))


def _is_applied_as_given(layer: Layer) -> bool:
    return np.array_equal(weights_of(layer).standard, kernels_of(layer), equal_nan=True)


def _kernel(layer: Layer, max_planes: int = matrices.PLANES_SHOWN, is_marked: bool = True) -> Section:
    """Show the kernel as it was given. `col_W` has it as it is applied."""
    weights = weights_of(layer)
    note = str(weights.values.shape)
    lines = _random_notes(layer)
    if not _is_applied_as_given(layer):
        note += ", as you gave it. The table col_W below has the values that are really used"
        is_marked = False
    if layer.description.flip:
        lines.append("The kernel is flipped before it is used: it is turned by 180 degrees.")
    marked = Tile.whole(weights.standard.shape)[1:] if is_marked else ()
    section = matrices.planes(
        "kernel", note, weights.standard, first="filter", role="weights", marked=marked, max_planes=max_planes
    )
    if not layer.parameters.is_per_channel:
        section = _with_legend(section, "FH, FW = the kernel's height and width. FN = filters.")
        if layer.output.shape[1] > 1:
            lines.append("Each filter makes one channel of the output.")
    return section._replace(lines=lines)


def _col_w(layer: Layer, note: str, highlight: Highlight | None = None) -> Section:
    matrix = _like_col_w(layer, grids.col_w(layer))._replace(role="weights", highlight=highlight)
    return Section("col_W", f"{matrix.shape}: {note}", matrices=[matrix])


def _product(layer: Layer, x: Readable, title: str, row_noun: str, highlight: Highlight | None = None) -> Section:
    sums = _by_filter(layer, grids.sums(layer, x, grids.col_w(layer).shape[1]))
    note = f"{sums.shape}: the matrix product, with one sum for each {row_noun} and each filter"
    return Section(title, note, matrices=[sums._replace(role="result", highlight=highlight)])


def _bias(layer: Layer) -> Iterator[Section]:
    epilogue = layer.epilogue
    if epilogue.bias is not None and epilogue.has_bias:
        bias = epilogue.bias[: layer.output.data_channels]
        yield Section("b", f"{bias.shape}: the bias, which is added to each sum", matrices=[_row(bias, "f", "weights")])


def _output(
    layer: Layer,
    tensors: _LayerTensors,
    steps: list[str],
    marked: Sequence[range] = (),
    sum_lines: Sequence[Sentence] = (),
) -> Iterator[Section]:
    """Show the output, and name the `steps` that lead to it. An integer layer shows its own steps in their place."""
    if requantization := layer.epilogue.requantization:
        position = tuple(side[0] for side in marked[1:]) if marked and not layer.description.transposed else None
        yield from integers.requantizing_sections(layer, tensors.xs, requantization, position)
        steps = [integers.last_steps(layer, requantization)]
    note = f"{_user_shape(tensors.out, tensors.output_layout)}: {', '.join(steps)}"
    yield matrices.planes("output", note, tensors.out, role="result", marked=marked)._replace(working=sum_lines)


def _gradient(name: str, note: str, matrix: Matrix) -> Section:
    return Section(name, f"{matrix.shape}: {note}", matrices=[matrix._replace(role="gradient")])


def _parameter_gradients(layer: Layer, grads: Gradients, dW_formula: str, db_terms: str) -> Iterator[Section]:
    dW, db = grads.dW, grads.db
    assert dW is not None
    training = Training.of(layer.description)
    note = f"{dW.shape}: the weights' gradient, {dW_formula}"
    if layer.parameters.is_per_channel and layer.output.shape[1] > 1:
        note += ", summed over the channels"
    if training.kernel:
        note += _PLUS_REGULARIZER
    if layer.geometry:
        values = weights_of(layer)._replace(values=dW).standard
        section = matrices.planes("dW", f"{note}, arranged like the kernel", values, first="filter", role="gradient")
    else:
        matrix = _like_col_w(layer, grids.col_w(layer, dW))._replace(role="gradient")
        section = Section("dW", f"{note}, arranged like col_W", matrices=[matrix])
    yield _with_legend(section, _TRANSPOSE)
    if db is not None:
        note = f"{db.shape}: the bias's gradient, the sum of {db_terms}"
        if training.bias:
            note += _PLUS_REGULARIZER
        yield Section("db", note, matrices=[_row(db, "f", "gradient")])


def _dx(tensors: _LayerTensors, grads: Gradients, note: str) -> Section:
    dx = grads.inputs[0]
    return matrices.planes("dx", f"{_user_shape(dx, tensors.layout)}: {note}", dx, role="gradient")


# Notes.


def _user_shape(x: Readable, layout: Layout) -> str:
    return str(layout.holding(x.shape).to_user_axes(x.shape))


def _epilogue_steps(layer: Layer) -> list[str]:
    return layer.epilogue.describe("plus the bias b", "then {}")


def _dz_note(layer: Layer) -> str:
    start = "dout and the activity penalty" if layer.description.activity_regularizer else "dout"
    return f"the gradient of the sums. It comes from {start}, going back through {layer.epilogue.activation.name}"


def _group_notes(layer: Layer) -> list[str]:
    groups = layer.parameters.groups
    if groups == 1:
        return []
    if layer.parameters.is_per_channel:
        return [f"Each channel is filtered separately. {setting('filters')} would add the channels together."]
    return [f"There are {groups} groups, each with its own col and col_W. The example is from group 0."]


def _random_notes(layer: Layer) -> list[str]:
    return [RANDOM_WEIGHTS] if grids.has_random_weights(layer) else []


def _random_layers_notes(network: Network) -> list[str]:
    numbers = [number for number, layer in enumerate(network.layers, 1) if grids.has_random_weights(layer)]
    if not numbers:
        return []
    layers = "layer" if len(numbers) == 1 else "layers"
    return [f"The weights of {layers} {listed(numbers)} are random, as in a network that is not trained yet."]


def _axes_legend(layout: Layout) -> str:
    """Explain the letters that the summary gives to the input's axes."""
    return ", ".join(f"{letter.upper()} = {shapes.AXIS_NAMES[letter.upper()]}" for letter in layout.axes) + "."


def _with_legend(section: Section, *sentences: str) -> Section:
    first, *others = section.matrices
    return section._replace(matrices=[first._replace(legend=[*sentences, *first.legend]), *others])


# Labels for the rows and the columns of each kind of matrix.


def _by_filter(layer: Layer, grid: Grid) -> Matrix:
    return matrices.by_position(grid, layer.input.shape[0], layer.geometry.outputs, matrices.numbered("f"))


def _by_input_position(layer: Layer, grid: Grid, columns: matrices.Labels) -> Matrix:
    """Label a matrix of a transposed layer, whose window has a position for each cell of the input."""
    return matrices.by_position(grid, layer.input.shape[0], layer.geometry.outputs, columns, of_input=True)


def _by_stamp(layer: Layer, grid: Grid) -> Matrix:
    filters = grid.shape[1] // layer.geometry.taps
    return _by_input_position(layer, grid, matrices.tap_labels(layer.geometry, filters, "\n", "f"))


def _by_window(layer: Layer, grid: Grid) -> Matrix:
    """Label a matrix of a pooling, which has a row for each position and channel."""
    images, channels = layer.input.shape[:2]
    matrix = matrices.by_position(grid, images, layer.geometry.outputs, matrices.tap_labels(layer.geometry, 1, ""))
    if channels == 1:
        return matrix
    channel_labels = matrices.numbered("c")
    return matrix._replace(
        corner=f"{matrix.corner} c",
        row_label=lambda row: f"{matrix.row_label(row // channels)} {channel_labels.of(row % channels)}",
        legend=[*matrix.legend, *channel_labels.legend],
    )


def _like_col_w(layer: Layer, values: Array) -> Matrix:
    geometry = layer.geometry
    row_letter, column_letter = ("f", "c") if layer.description.transposed else ("c", "f")
    rows = matrices.tap_labels(geometry, len(values) // geometry.taps, " ", row_letter)
    return matrices.labelled(Grid.of(values), matrices.tap_axes(geometry), rows, matrices.numbered(column_letter))


def _row(vector: Array, letter: str, role: Role) -> Matrix:
    no_labels = matrices.Labels(lambda row: "")
    return matrices.labelled(Grid.of(vector[None]), "", no_labels, matrices.numbered(letter))._replace(role=role)
