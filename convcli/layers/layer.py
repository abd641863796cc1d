"""What every layer is: `output = epilogue(sums(inputs))`.

A kind of layer, such as `Conv`, says only how its sums are made. The `Epilogue` that follows them is data. So are the
`Step`s around them, which deal with zero points, with a picture's alpha, and with the bugs that a check tries out.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from math import prod
from typing import Any, ClassVar, Self

import numpy as np

from convcli import limits
from convcli.costs import Costs
from convcli.engine import workers
from convcli.engine.arrays import (
    Allocate,
    Array,
    Readable,
    Shifted,
    by_tile,
    empty_in_order,
    in_memory,
    memory_order,
    order_like,
)
from convcli.engine.backend import Backend, TileTransform, fill, stored
from convcli.engine.rounding import ScaleFactor, TileStatistics
from convcli.engine.tiles import Tile, Tiling, tile_shape
from convcli.errors import ConvError, setting
from convcli.geometry import Shape, WindowGeometry, ceil_div
from convcli.layers import quantizing
from convcli.layers.activations import LINEAR, Function
from convcli.layers.dtypes import FLOAT64, Types, choose_types, magnitude, precision
from convcli.layers.epilogue import Epilogue
from convcli.layers.records import ArrayInfo, Gradients, Padding, Parameters, Reduction, Terms, UnfoldedMatrix
from convcli.layers.settings import Description
from convcli.layers.training import Training

_HELD_GRADIENT_BYTES = 2**26  # A larger gradient of the sums is worked out again each time that it is read.


class Layer(ABC):
    """A description that is bound to the shapes and types of its inputs. Making one checks everything.

    To write a kind of layer, subclass this, as `Concat` does:

    - `settings` names the settings that it accepts, usually as `settings_of(kind)`.
    - `__init__` sets those of the attributes below that apply, and ends with `_set_output`. Its types come from
      `types_for_sums` or `types_for_moving`. An input of the wrong shape is a `MisfitError`, which tells `bind` to try
      another layout.
    - Implement `describe`, `_backend`, `_terms` and `_gradients`, and `_needs` unless its default is right.
    """

    settings: ClassVar[frozenset[str]]
    """The settings that this kind accepts."""

    output: ArrayInfo
    epilogue: Epilogue
    reduction = Reduction("copy", 0)
    parameters = Parameters()
    geometry = WindowGeometry()
    """Where its windows lie. It has no axes if the layer has no window."""
    padding = Padding()
    steps: tuple[Step, ...] = ()
    """The outermost comes first."""

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        if unused := [name for name in description.given if name not in self.settings]:
            raise ConvError(
                f"{setting(unused[0])} does not apply to this {description.kind} layer", f"Remove {setting(unused[0])}."
            )
        self.description = description
        self.inputs = inputs
        self.input = inputs[0]
        self.input_zeros = quantizing.input_zeros(description, [info.word for info in inputs])

    @property
    def types(self) -> Types:
        return self.epilogue.types

    @property
    def costs(self) -> Costs:
        return Costs(self.description.kind, self.output.shape)

    @abstractmethod
    def describe(self) -> str:
        """Say what the layer does, for the summary."""

    def needs(self, region: Tile) -> list[Tile]:
        """The block of each input that a region of the output depends on."""
        return self.steps[0].needs(self._inner(), region) if self.steps else self._needs(region)

    def backend(self, xs: list[Readable], region: Tile) -> Backend:
        """Choose how to compute the sums of a region of the output, a tile at a time."""
        return self.steps[0].backend(self._inner(), xs, region) if self.steps else self._backend(xs, region)

    def sums(self, xs: list[Readable], region: Tile) -> Array:
        """A region of the sums, before the epilogue."""
        out = empty_in_order(region.shape, self.types.work, order_like(xs[0], len(region)))
        fill(out, region, self.backend(xs, region))
        return out

    def terms(self, xs: list[Readable], cell: Tile) -> Terms:
        """What one of the sums is made of."""
        return self._terms([after_steps(self, x) for x in xs], cell)

    def gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        """The gradients of the inputs and of the weights, given that of the sums."""
        if self.steps:
            return self.steps[0].gradients(self._inner(), xs, dsums, types, allocate)
        return self._gradients(xs, dsums, types, allocate)

    def matrices(self) -> dict[str, UnfoldedMatrix]:
        """`col` and `col_W`, if the layer has them."""
        return {}

    def moves(self, xs: list[Array], out: Array) -> list[tuple[Array, Array]] | None:
        """If the layer only moves values: each view of `out`, with the view of an input that is to be copied to it."""
        return None

    def divisors(self, tile: Tile) -> Array | None:
        """For an average, how many cells count in each window."""
        return None

    def accumulator_range(self) -> tuple[int, int]:
        """For exact work, the least and the greatest accumulator that any input could give."""
        bound = self.types.bound or 0
        return -bound, bound

    def replace(self, **attributes: Any) -> Self:
        """A copy with some attributes changed. Nothing is checked again."""
        twin = copy(self)
        vars(twin).update(attributes)
        return twin

    def with_weights(self, values: Array) -> Self:
        """A copy with other weights, which have the shape of those that the user gave."""
        raise NotImplementedError

    # What a kind of layer implements. These methods get their inputs after the steps.

    def _needs(self, region: Tile) -> list[Tile]:
        """The block of each input that `region` depends on. By default, the same positions with all their channels."""
        return [region.with_channels(range(info.shape[1])) for info in self.inputs]

    @abstractmethod
    def _backend(self, xs: list[Readable], region: Tile) -> Backend:
        """Say how to compute any tile of the sums. `elementwise_backend` makes that from a function of the tile."""

    @abstractmethod
    def _terms(self, xs: list[Readable], cell: Tile) -> Terms:
        """List the values that go into the sum for one output cell, so that it can be explained."""

    @abstractmethod
    def _gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        """Give a gradient for each input, and dW if there are weights. `stored` turns `dsums` into a plain array."""

    def _gradient_growth(self, dout: Readable) -> int:
        """For exact work, no gradient is more than this many times the largest value of `dout`."""
        return 1

    def _gradient_types(self, dout: Readable) -> Types:
        inexact = choose_types(self.input.dtype, None, wanted_dtype(self.description)).work
        if not self.types.exact:
            return Types(np.promote_types(inexact, self.types.work), inexact)
        if dout.dtype.kind != "f" and not Training.of(self.description).regularized:
            bound = max(magnitude(dout) * self._gradient_growth(dout), self.types.bound or 0)
            if bound < 2**63:
                return choose_types(self.input.dtype, bound)
        work = FLOAT64 if self.types.work.itemsize == 8 else inexact
        return Types(work, work)

    def _factor(self, channels: int) -> ScaleFactor:
        """What an integer layer multiplies its sums by."""
        scales = quantizing.input_scales(self.description, 1)
        return quantizing.factor_of(self.description, channels, None if scales is None else scales[0])

    def _set_output(self, shape: Shape, types: Types, bias: Array | None = None) -> None:
        """Make the epilogue and describe the output. The `reduction` must be set by now."""
        description = self.description
        form = quantizing.factor_form(description, self.settings) if description.is_quantized else ()
        types = quantizing.stored_types(types, description, form, [info.word for info in self.inputs])
        largest = types.magnitude
        requantization = None
        if description.is_quantized or self._has_accumulators(types):
            requantization = quantizing.requantization(description, types, self._factor(shape[1]), bool(form))
            largest = types._replace(bound=requantization.largest(types.bound or 0)).magnitude
        limit_result(shape, types.result)
        self.epilogue = Epilogue(types, bias, description.activation, requantization)
        self.output = self.input._replace(
            shape=shape,
            dtype=np.dtype(types.result),
            stated=types.word,
            magnitude=largest,
            is_row=self.input.is_row and len(shape) == 4 and shape[2] == 1,
            signal_axis=self._signal_axis_of(shape),
            extra=None,
        )

    def _signal_axis_of(self, shape: Shape) -> int | None:
        """A signal stays one while it is one cell thick. No other output becomes one."""
        axis = self.input.signal_axis
        return axis if axis is not None and len(shape) == 4 and shape[3 - axis] == 1 else None

    def _has_accumulators(self, types: Types) -> bool:
        """Exact sums are treated as a hardware's accumulators once a setting speaks of hardware."""
        description = self.description
        if self.reduction.is_average and types.exact:
            return True
        speaks_of_hardware = description.rounding or description.overflow or types.word.is_narrow
        has_integer_sums = types.exact and self.reduction.length > 0 and types.result.kind != "f"
        only_clamps = description.activation.clamp is not None and not self.input.extra
        return bool(speaks_of_hardware and has_integer_sums and only_clamps)

    def _inner(self) -> Self:
        """The layer without its outermost step."""
        inner = copy(self)
        inner.steps = self.steps[1:]
        return inner


class Step:
    """Something that is done around a layer's sums. A subclass overrides the parts that it changes.

    Each method gets the `layer` inside the step. By default it changes the inputs with `before`, and passes them on.
    """

    note: tuple[str, str] | None = None
    """A line for the summary, with its label."""
    is_plannable = False
    """Whether kernels do all its work, so that its layer can be a part of a `Program`."""
    input_words = ""
    """How `before` changes the input, for the title of its table, such as "colour times alpha"."""
    sums_words = ""
    """How the step changes the sums, for a worked example, such as "divided by the window's alpha"."""

    def before(self, layer: Layer, x: Readable) -> Readable:
        return x

    def needs(self, layer: Layer, region: Tile) -> list[Tile]:
        return layer.needs(region)

    def backend(self, layer: Layer, xs: list[Readable], region: Tile) -> Backend:
        return layer.backend([self.before(layer, x) for x in xs], region)

    def gradients(
        self, layer: Layer, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate
    ) -> Gradients:
        return layer.gradients([self.before(layer, x) for x in xs], dsums, types, allocate)


class SubtractZeroPoint(Step):
    """A quantised layer is an ordinary one on the input minus its zero point."""

    is_plannable = True

    def before(self, layer: Layer, x: Readable) -> Readable:
        zero, largest = layer.input_zeros[0], layer.input.magnitude
        return Shifted(x, zero, quantizing.centred_type(zero, largest)) if zero else x


# Running a layer.


def forward(
    layer: Layer,
    xs: list[Readable],
    out: Array,
    region: Tile,
    then: TileTransform | None = None,
    seen: list[TileStatistics] | None = None,
) -> str:
    """Compute `region` of the layer's output into `out`, a tile at a time, and return the name of the backend.

    `then` changes each finished tile, and `seen` collects what the epilogue notices.
    """
    divisors: Any = layer.divisors if layer.reduction.is_average else None

    def finish(sums: Array, tile: Tile) -> Array:
        values = layer.epilogue.apply(sums, tile, [] if seen is None else seen, divisors, prod(region.shape))
        return then(values, tile) if then else values

    backend = layer.backend(xs, region)
    fill(out, region, backend, finish)
    return backend.name


def backward(layer: Layer, xs: list[Readable], dout: Readable, allocate: Allocate = in_memory) -> Gradients:
    """The gradients of the layer's inputs, weights and bias, with those of any regularizers."""
    quantizing.require_gradient(layer.description)
    types = layer._gradient_types(dout)
    training = Training.of(layer.description)
    dsums = sums_gradient(layer, xs, dout, types.work)
    if dsums is not dout and prod(dsums.shape) * dsums.dtype.itemsize <= _HELD_GRADIENT_BYTES:
        dsums = stored(dsums)
    dxs, dW, db = layer.gradients(xs, dsums, types, allocate)
    weights, bias = layer.parameters.weights, layer.epilogue.bias
    if weights is not None and dW is not None:
        if training.kernel:
            dW = dW + training.kernel.gradient(weights.values)
        dW = np.ascontiguousarray(dW, types.result)
    if bias is not None:
        db = channel_totals(dsums, types.work)
        if training.bias:
            db = db + training.bias.gradient(bias)
        db = db.astype(types.result)
    return Gradients(dxs, dW, db)


def sums_gradient(layer: Layer, xs: list[Readable], dout: Readable, dtype: np.dtype) -> Readable:
    """Take `dout` back through the activation. The sums are computed again, so that none has to be kept."""
    activation, activity = layer.epilogue.activation, layer.description.activity_regularizer
    if activation is LINEAR and not activity:
        return dout
    unit = dout.shape[1] if activation.whole_channels else layer.reduction.channel_unit

    def compute(tile: Tile) -> Array:
        channels = range(tile.channels.start // unit * unit, ceil_div(tile.channels.stop, unit) * unit)
        widened = tile.with_channels(channels)
        z = layer.epilogue.add_bias(layer.sums(xs, widened).astype(dtype, copy=False), widened)
        gradient = dout[widened.slices].astype(dtype, copy=False)
        if activity:
            gradient = gradient + activity.gradient(activation.forward(z)) / dout.shape[0]
        return activation.backward(z, gradient)[tile.within(widened)]

    return by_tile(dout.shape, dtype, memory_order(dout), compute)


def penalty(layer: Layer, out: Array | None) -> float | None:
    """What the layer's regularizers add to the loss, or None if it has none."""
    weights = layer.parameters.weights
    return None if weights is None else Training.of(layer.description).penalty(weights.values, layer.epilogue.bias, out)


# Looking into a layer.


def after_steps(layer: Layer, x: Readable) -> Readable:
    """An input as the sums see it."""
    for step in layer.steps:
        x = step.before(layer, x)
    return x


def accumulators(layer: Layer, xs: list[Readable], region: Tile) -> Array:
    """A region of an exact layer's sums with their bias, as int64."""
    return layer.epilogue.accumulators(layer.sums(xs, region), region)


def notes(layer: Layer) -> list[tuple[str, str]]:
    """Further lines for the summary, each with a label."""
    lines = [step.note for step in layer.steps if step.note]
    if unread := layer.costs.unread_note:
        lines.append(("note", unread))
    if across := _note_on_kernel_across_signal(layer):
        lines.append(("note", across))
    return lines


def _note_on_kernel_across_signal(layer: Layer) -> str:
    """Point out a row of weights on a single column, or the reverse. That is valid, but it is rarely meant."""
    axis = layer.input.signal_axis
    if axis is None or layer.description.kind != "conv" or layer.description.transposed:
        return ""
    along, across = layer.geometry[axis], layer.geometry[1 - axis]
    if along.length == 1 or along.kernel > 1 or across.kernel == 1:
        return ""
    signal, kernel, example = ("row", "column", "1,2,1") if axis else ("column", "row", "'1;2;1'")
    return (
        f"the input is one {signal} and the kernel is one {kernel}, so the kernel lies across the {signal}. "
        f"Each window holds only one input value. To slide along the {signal}, write the kernel as a {signal}, "
        f"such as {example}."
    )


def input_changes(layer: Layer) -> list[str]:
    """Say how the steps change the input before the sums."""
    return [step.input_words for step in layer.steps if step.input_words]


def sums_changes(layer: Layer) -> list[str]:
    """Say how the steps change the sums, in the order in which they do."""
    return [step.sums_words for step in reversed(layer.steps) if step.sums_words]


def in_float64[Kind: Layer](layer: Kind, change_factors: Function, change_offsets: Function) -> Kind:
    """A copy that works in float64, for bounding rounding errors.

    `change_factors` is applied to all that multiplies the inputs, and `change_offsets` to all that is added or padded.
    """

    def changed(change: Callable[[Array], Array], values: Array | None) -> Array | None:
        return None if values is None else change(values.astype(FLOAT64))

    parameters = layer.parameters._replace(
        kernels=changed(change_factors, layer.parameters.kernels),
        offsets=changed(change_offsets, layer.parameters.offsets),
    )
    epilogue = layer.epilogue._replace(
        types=Types(FLOAT64, FLOAT64), requantization=None, bias=changed(change_offsets, layer.epilogue.bias)
    )
    padding = layer.padding
    if padding.value is not None:
        padding = padding._replace(value=change_offsets(np.array(padding.value, FLOAT64)).item())
    return layer.replace(parameters=parameters, epilogue=epilogue, padding=padding)


# For the kinds of layer.


def wanted_dtype(description: Description) -> np.dtype | None:
    return None if description.dtype is None else description.dtype.dtype


def types_for_sums(description: Description, dtype: np.dtype, bound: int | None) -> Types:
    """For inputs of this type. `bound` limits every partial sum if all of them are integers, and is None otherwise."""
    stays_exact = description.activation.keeps_integers or description.is_quantized
    return choose_types(dtype, bound if stays_exact else None, wanted_dtype(description))


def types_for_moving(description: Description, x: ArrayInfo, dtype: np.dtype, bound: int) -> Types:
    """Values that are only moved keep their type."""
    if description.activation is not LINEAR:
        return types_for_sums(description, dtype, None if dtype.kind == "f" else bound)
    result = dtype if description.dtype is None else description.dtype.dtype
    return Types(precision(dtype), result) if dtype.kind == "f" else Types(dtype, result, bound, x.word)


def limit_result(shape: Shape, dtype: np.dtype) -> None:
    remedy = "Check the padding and the number of filters."
    limits.enforce(prod(shape) * dtype.itemsize, limits.RESULT_BYTES, "bytes in the result", remedy)


def channel_totals(values: Readable, dtype: np.dtype) -> Array:
    """Sum over every axis but the channels."""
    wide = FLOAT64 if dtype.kind == "f" else dtype
    other_axes = (0, *range(2, len(values.shape)))
    tiles = Tiling(Tile.whole(values.shape), tile_shape(values.shape, 2**19, least=(1, values.shape[1])))
    parts: list[Array] = []
    workers.run(tiles, lambda tile, scratch: values[tile.slices].sum(other_axes, wide), parts.append, 2**24)
    return np.sum(parts, 0).astype(dtype)
