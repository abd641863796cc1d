"""Convolution, and the two layers that are built from it: the transposed convolution and the dense layer.

One array of numbers has three forms here:

- `weights` are as the user holds them, in any order of axes. `dW` has this form.
- `kernels` are as they are applied: (filters, channels / groups, window...), flipped if that was asked for.
- `filters` are the kernels in the type that the engine works in, with what it has prepared from them.
"""

from collections.abc import Iterator
from math import gcd, prod
from typing import Self

import numpy as np

from convcli import backends, limits, notation
from convcli.costs import Costs, conv_costs, count_filters, count_groups
from convcli.engine.arrays import (
    Allocate,
    Array,
    LazyArray,
    Readable,
    empty_in_order,
    extent,
    memory_order,
    type_extent,
)
from convcli.engine.backend import Backend, fill, stored, without_overflow
from convcli.engine.convolution import Filters, IntegerBounds
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Index, Tile, interleaved, planar
from convcli.engine.word_type import WordType
from convcli.errors import ConvError, MisfitError, setting
from convcli.geometry import Shape, WindowGeometry
from convcli.im2col import as_rows
from convcli.layers import quantizing, sliding
from convcli.layers.dtypes import FLOAT32, FLOAT64, Types, fits, is_integer_valued, largest_sum
from convcli.layers.layer import Layer, Step, after_steps, limit_result, types_for_sums
from convcli.layers.records import ArrayInfo, Gradients, Parameters, Reduction, Terms, UnfoldedMatrix
from convcli.layers.settings import Description, settings_of
from convcli.layers.sliding import Sliding
from convcli.layers.weights import (
    Weights,
    flipped_axes,
    initializer_order,
    read_weights,
    spelled,
    swap_channel_axes,
    to_applied_form,
    to_user_form,
    usual_orders,
)
from convcli.layout import is_flat, reorder
from convcli.notation import counted, one_or_each, times


class Conv(Sliding):
    """A layer of filters that each sum over channels, or one kernel that filters each channel on its own."""

    settings = settings_of("conv") - {"transposed", "output_padding"}

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        channels = self.input.shape[1]
        weights = self._read_weights()
        if description.normalize_kernel:  # This comes first, so dW is the gradient of the normalised weights.
            weights = weights.normalized()
        kernels = self._kernels_from(weights)
        groups = channels if weights.is_one_kernel or description.depthwise else description.groups
        filters = groups if weights.is_one_kernel else len(kernels)
        _check_sizes(description, self.input, weights, filters, groups)

        self.parameters = Parameters(weights, kernels, groups=groups)
        self.geometry = self._place_windows(kernels.shape[2:])
        self.reduction = Reduction("dot", self.geometry.taps * channels // groups, channel_unit=filters // groups)
        bias = _read_bias(description, filters)
        types = types_for_sums(description, self.input.dtype, self._largest_sum(bias))
        constants = (kernels, 0 if bias is None else bias, description.pad_value or 0)
        if not types.exact and not all(fits(constant, types.work) for constant in constants):
            types = types._replace(work=FLOAT64)
        sides = self.geometry.lengths if description.transposed else self.geometry.outputs
        self._set_output((self.input.shape[0], filters, *sides), types, bias)

    @property
    def costs(self) -> Costs:
        description, epilogue = self.description, self.epilogue
        # A layer that is made here has a bias to learn. Given weights have only the bias that comes with them.
        is_made_here = "kernel" not in description.given
        has_bias = epilogue.bias is not None and (is_made_here or "bias" in description.given or epilogue.has_bias)
        images, channels = self.input.shape[:2]
        filters, groups = self.output.shape[1], self.parameters.groups
        costs = conv_costs(self.geometry, images, channels, filters, groups, has_bias, description.transposed)
        return costs._replace(parameters=kernels_of(self).size + costs.biases)

    def describe(self) -> str:
        description = self.description
        changes = {
            "reflattened": description.reflatten,
            "rows and columns swapped": description.transpose_kernel,
            "flipped": flipped_axes(description, len(self.geometry)),
            "normalized": description.normalize_kernel,
        }
        made = [words for words, is_made in changes.items() if is_made]
        return ", ".join([self._describe_filters(), sliding.describe_window(self), *made, *self.epilogue.describe()])

    def matrices(self) -> dict[str, UnfoldedMatrix]:
        rows = " ".join(["n", *sliding.axis_names(self.geometry, "o")])
        cells = " ".join(["c", *sliding.axis_names(self.geometry)])
        return {
            "col": UnfoldedMatrix(f"({rows}) by ({cells})", self._col),
            "col_W": UnfoldedMatrix(f"({cells}) by filter", self._col_w),
        }

    def accumulator_range(self) -> tuple[int, int]:
        low, high = sliding.input_range(self)
        bias = 0 if self.epilogue.bias is None else self.epilogue.bias.astype(np.int64)
        extremes = []
        for weights in self._weights_of_one_sum():
            rows = weights.reshape(len(weights), -1).astype(np.int64)
            positive, negative = rows.clip(0).sum(1), rows.clip(None, 0).sum(1)
            extremes += [positive * low + negative * high + bias, positive * high + negative * low + bias]
        return int(np.min(extremes)), int(np.max(extremes))

    def with_weights(self, values: Array) -> Self:
        weights = weights_of(self)
        weights = weights._replace(values=values.reshape(weights.values.shape))
        return self.replace(parameters=self.parameters._replace(weights=weights, kernels=self._kernels_from(weights)))

    def _backend(self, xs: list[Readable], region: Tile) -> Backend:
        source = sliding.padded(self, xs[0])
        if self.types.bound is not None:
            kernels = kernels_of(self)
            weights = type_extent(kernels.dtype) if kernels.itemsize == 1 else extent(kernels)
            bounds = IntegerBounds(sliding.input_range(self), weights, self.types.bound)
            return self._choose_backend(
                source, engine_filters(self, kernels.dtype, True)._replace(bounds=bounds), region
            )
        filters = engine_filters(self, self.types.work)
        return without_overflow(
            lambda source: self._choose_backend(source, filters, region),
            source,
            lambda tile: self._needs(tile)[0],
            self._largest_amplification,
        )

    def _choose_backend(self, source: PaddedInput, filters: Filters, region: Tile) -> Backend:
        return backends.forward(source, filters, region)

    def _terms(self, xs: list[Readable], cell: Tile) -> Terms:
        filters = engine_filters(self, self._widest_type())
        cells = sliding.window_cells(self.geometry, cell)
        channels = filters.inputs_of(cell).channels
        window = sliding.padded(self, xs[0]).read(Tile((cell.images, channels, *cells)))[0]
        return Terms(
            window.astype(filters.weights.dtype),
            [f"channel {channel}" for channel in channels],
            filters.weights[cell.channels[0]],
            cells,
            col_row=sliding.col_row(self.geometry, cell),
        )

    def _gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        source = sliding.padded(self, xs[0], types.work)
        filters = engine_filters(self, types.work, types.exact)
        dx = empty_in_order(source.x.shape, types.result, memory_order(source.x), allocate)
        backends.input_gradient(dsums, filters, self.geometry, self.padding.mode, dx)
        return Gradients([dx], self._weights_gradient(backends.weights_gradient(source, dsums, filters)))

    def _kernels_from(self, weights: Weights) -> Array:
        """Turn the user's weights into the kernels that are applied. `_weights_gradient` must mirror every step."""
        return _minus_kernel_zero(to_applied_form(weights, self.description), self.description)

    def _weights_gradient(self, dW: Array) -> Array:
        """The chain rule for `_kernels_from`: turn the kernels' gradient into that of the user's weights."""
        if self.parameters.is_per_channel:
            dW = dW.sum(0, keepdims=True)
        return to_user_form(dW, weights_of(self), self.description)

    def _gradient_growth(self, dout: Readable) -> int:
        # Each output adds to a gradient at most once per weight that it reads, or once per input cell.
        return prod(dout.shape) * max(self._largest_input(), largest_sum(kernels_of(self)))

    def _col(self, x: Readable, allocate: Allocate) -> Array:
        source = sliding.padded_input(self, x)
        return sliding.unfold(sliding.in_own_type(source) if self.types.exact else source, allocate)

    def _col_w(self, x: Readable, allocate: Allocate) -> Readable:
        """It has zeros outside each filter's group, so that it is one matrix for any layer. Those are never stored."""
        blocks = self._weights_by_group(self.types.of_weights(kernels_of(self).dtype))
        groups, per_group, cells = blocks.shape

        def read(index: Index) -> Array:
            group, cell = np.divmod(np.arange(groups * cells)[index[0]], cells)
            rows = np.zeros((len(group), groups, per_group), blocks.dtype)
            rows[np.arange(len(group)), group] = blocks[group, :, cell]
            return rows.reshape(len(rows), -1)[:, index[1]]

        return LazyArray((groups * cells, groups * per_group), blocks.dtype, (0, 1), read)

    def _weights_by_group(self, dtype: np.dtype) -> Array:
        """Each group's `col_W`, transposed."""
        filters = engine_filters(self, dtype)
        return filters.weights.reshape(filters.groups, filters.per_group, -1)

    def _describe_filters(self) -> str:
        size, filters, groups = times(self.geometry.size), self.output.shape[1], self.parameters.groups
        if self.parameters.is_per_channel:
            return f"{size} kernel on each channel" if filters > 1 else f"{size} kernel"
        channels = counted(self.input.shape[1] // groups, "channel")
        in_groups = f" in {groups} groups" if groups > 1 else ""
        order = spelled(weights_of(self).axes)
        if self.description.depthwise and weights_of(self).groups > 1:
            order = order.replace("FN", "M")
        return f"{counted(filters, 'filter')} of {size} over {channels}{in_groups}, weights as {order}"

    def _place_windows(self, size: Shape) -> WindowGeometry:
        return sliding.place_windows(self.description, self.input, size)

    def _read_weights(self) -> Weights:
        description, rank = self.description, self.input.rank
        if description.depthwise:
            count_groups(self.input.shape[1], description.groups, depthwise=True)
        kernel = description.kernel
        if kernel is None:
            if description.size is None or (description.filters is None and not description.depthwise):
                remedy = (
                    f"Give the weights with {setting('kernel')}: a matrix, or a name such as sobel-x. For random "
                    f"weights, give both {setting('filters')} and {setting('size')}."
                )
                raise ConvError("there is no kernel", remedy)
            return self._make_weights(sliding.window_size(description.size, self.input), description.filters, None)
        if kernel.ndim > rank + 2:
            message = (
                f"the kernel has shape {kernel.shape}, which is too many axes for a window with {counted(rank, 'axis')}"
            )
            raise MisfitError(
                message, f"Give a kernel with at most {rank + 2} axes, or use another {setting('layout')}."
            )
        is_one_row = kernel.ndim == 2 and len(kernel) == 1
        if kernel.ndim > rank and not is_one_row:
            return read_weights(kernel, description, self.input)

        kernel = np.atleast_1d(kernel) if rank == 1 else np.atleast_2d(kernel)
        plain = Weights(kernel, "dhw"[-kernel.ndim :], rank)
        if description.filters is not None:
            return self._make_weights(plain.standard.shape[2:], description.filters, plain.standard[0, 0])
        if description.groups not in (1, self.input.shape[1]):
            remedy = f"Add {setting('filters')} to use {setting('groups')}."
            raise ConvError(f"a {rank}-D kernel filters each channel on its own, so there are no groups", remedy)
        return plain

    def _make_weights(self, size: Shape, filters: int | None, kernel: Array | None) -> Weights:
        """Draw weights from the initializer, or copy `kernel` for each pair of filter and channel."""
        description = self.description
        images, channels = self.input.shape[:2]
        groups = count_groups(channels, description.groups, description.depthwise)
        filters = count_filters(filters, groups, description.depthwise)
        # What cannot be done is refused before any weights are made.
        costs = conv_costs(self._place_windows(size), images, 1, filters, 1, False, description.transposed)
        limit_result(costs.output, FLOAT32)
        limits.enforce(prod(size), limits.KERNEL_CELLS, "kernel cells")

        keras_axes = usual_orders(description, len(size))[1]
        axes = initializer_order(description, self.input)
        counts_all_channels = description.transposed or (description.depthwise and axes == keras_axes)
        inputs, outputs = (channels, filters // groups) if counts_all_channels else (channels // groups, filters)
        shape = (*size, outputs, inputs) if description.transposed else (*size, inputs, outputs)
        limits.require_memory(4 * 8 * prod(shape), f"a layer with weights of shape {shape}")
        if kernel is None:
            values = description.kernel_initializer(_random(description, stream=0), shape)
        else:
            values = np.broadcast_to(kernel[..., None, None], shape)
        return Weights(reorder(values, keras_axes, axes), axes, len(size), groups if counts_all_channels else 1)

    def _weights_of_one_sum(self) -> Iterator[Array]:
        """Each set of weights that can meet in one sum."""
        yield kernels_of(self)

    def _largest_input(self) -> int:
        low, high = sliding.input_range(self)
        return max(-low, high, 1)

    def _largest_sum(self, bias: Array | None) -> int | None:
        """A bound on every partial sum, or None if they are not all integers."""
        bias = np.zeros(1) if bias is None else bias
        if self.input.dtype.kind == "f" or not all(
            map(is_integer_valued, (self.padding.value or 0, bias, kernels_of(self)))
        ):
            return None
        return self._largest_input() * max(largest_sum(kernels_of(self)), 1) + largest_sum(bias[:, None])

    def _largest_amplification(self) -> float:
        """No sum is more than this many times the largest input."""
        kernels = kernels_of(self)
        return float(np.abs(kernels, dtype=FLOAT64).reshape(len(kernels), -1).sum(1).max())

    def _widest_type(self) -> np.dtype:
        return np.dtype(np.int64) if self.types.exact else FLOAT64


class Transposed(Conv):
    """A convolution with its forward and backward passes exchanged.

    Its `geometry` is that of the convolution whose adjoint it is, so those windows slide over this layer's output.
    """

    settings = settings_of("conv")

    def describe(self) -> str:
        words = f"transposed, {super().describe()}"
        extra = self.description.output_padding
        return f"{words}, output padding {one_or_each(extra)}" if any(extra) else words

    def matrices(self) -> dict[str, UnfoldedMatrix]:
        axes = " ".join(sliding.axis_names(self.geometry))
        return {
            "col": UnfoldedMatrix(f"(n {axes}) by (filter {axes})", self._col),
            "col_W": UnfoldedMatrix(f"(filter {axes}) by c", self._col_w),
        }

    def _needs(self, region: Tile) -> list[Tile]:
        touching = (axis.outputs_touching(cells) for axis, cells in zip(self.geometry, region.sides, strict=True))
        return [Tile((region.images, range(self.input.shape[1]), *(side or range(1) for side in touching)))]

    def _choose_backend(self, source: PaddedInput, filters: Filters, region: Tile) -> Backend:
        return backends.transposed(source.x, filters, self.geometry, region, source.dtype)

    def _terms(self, xs: list[Readable], cell: Tile) -> Terms:
        """Each input value stamps the kernel on the output. The terms are the inputs whose stamps cover this cell."""
        filters = engine_filters(self, self._widest_type())
        group, filter_in_group = divmod(cell.channels[0], filters.weights.shape[1])
        channels = range(group * filters.per_group, (group + 1) * filters.per_group)
        needed = self._needs(cell)[0].with_channels(channels)
        values = xs[0][needed.slices][0]
        weights = filters.weights[needed.slices[1], filter_in_group]
        cells = []
        for index, (axis, (place,), side) in enumerate(zip(self.geometry, cell.sides, needed.sides, strict=True), 1):
            nearby = axis.outputs_touching(range(place, place + 1))
            covering = [position for position in nearby if place in axis.window(position)]
            values = values.take([position - side.start for position in covering], index)
            weights = weights.take([axis.window(position).index(place) for position in covering], index)
            cells.append(covering)
        return Terms(
            values.astype(weights.dtype), [f"channel {channel}" for channel in channels], weights, tuple(cells)
        )

    def _gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        (x,) = xs
        source = PaddedInput(dsums, self.geometry, types.work)
        filters = engine_filters(self, types.work, types.exact)
        dx = empty_in_order(x.shape, types.result, memory_order(x), allocate)
        fill(dx, Tile.whole(x.shape), backends.forward(source, filters, Tile.whole(x.shape)))
        dW = backends.weights_gradient(source, x, filters)
        return Gradients([dx], self._weights_gradient(for_engine(self, dW)))

    def _col(self, x: Readable, allocate: Allocate) -> Array:
        """A row for each input position, which holds its stamp. The sums are the col2im of this."""
        groups = self.parameters.groups
        blocks = self._weights_by_group(self.types.sums)
        rows = as_rows(stored(after_steps(self, x), allocate, blocks.dtype))
        rows = rows.reshape(len(rows), groups, -1)
        stamps = allocate((len(rows), groups, blocks.shape[2]), blocks.dtype)
        np.matmul(rows.swapaxes(0, 1), blocks, out=stamps.swapaxes(0, 1))
        return stamps.reshape(len(rows), -1)

    def _weights_of_one_sum(self) -> Iterator[Array]:
        """With a stride, only every few cells of the stamps meet."""
        kernels = kernels_of(self)
        steps = [axis.stride // gcd(axis.stride, axis.dilation) for axis in self.geometry]
        for starts in np.ndindex(*map(min, steps, self.geometry.size, strict=True)):
            yield kernels[:, :, *(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
        yield np.zeros((len(kernels), 1))  # where no stamp falls


class Dense(Conv):
    """A convolution whose window has no axes, so that `col` is the input itself."""

    settings = settings_of("dense") | {"flattens"}

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        (x,) = inputs
        images, channels, *sides = x.shape
        if prod(sides) > 1 and not description.flattens:
            message = (
                "a dense layer needs one row of values, "
                f"but its input is {counted(channels, 'feature map')} of {times(sides)}"
            )
            raise MisfitError(message, "Put a flatten layer before it.")
        super().__init__(description, [x._replace(shape=(images, channels * prod(sides)))])
        self.output = self.output._replace(has_assumed_order=False)
        if sides:  # Global pooling leaves axes of size 1, and a model may leave out a flatten.
            self.steps = (_FlattenMaps(x), *self.steps)

    @property
    def costs(self) -> Costs:
        return super().costs._replace(kind="dense")

    def describe(self) -> str:
        units = f"{counted(self.output.shape[1], 'unit')} over {counted(self.input.shape[1], 'value')}"
        return ", ".join([units, f"weights as {spelled(weights_of(self).axes)}", *self.epilogue.describe()])

    def _place_windows(self, size: Shape) -> WindowGeometry:
        return WindowGeometry()

    def _read_weights(self) -> Weights:
        kernel, units = self.description.kernel, self.description.units
        if kernel is None:
            if units is None:
                raise ConvError(
                    "the dense layer has no weights",
                    f"Give them with {setting('kernel')}, or add {setting('units')} for random weights.",
                )
            return self._make_weights((), units, None)
        if kernel.ndim not in (1, 2):
            raise ConvError(f"the weights of a dense layer must be a matrix, but they have shape {kernel.shape}")
        weights = read_weights(kernel, self.description, self.input)
        if self.input.has_assumed_order and weights.axes == "oi":
            choices = f"{setting('layout', 'nchw')} (PyTorch) or {setting('layout', 'nhwc')} (TFLite)"
            message = (
                "it is not clear whether these weights expect an input that was flattened with channels first or last"
            )
            raise ConvError(message, f"Add {choices}.")
        if units not in (None, len(weights.standard)):
            raise ConvError(
                f"you gave {setting('units', units)}, but the weights have {counted(len(weights.standard), 'unit')}",
                f"Remove {setting('units')}.",
            )
        return weights


class _FlattenMaps(Step):
    """It turns each image into one row, in the order of the user's layout."""

    is_plannable = True

    def __init__(self, maps: ArrayInfo) -> None:
        self.whole = Tile.whole(maps.shape)
        self.order = (interleaved if maps.channels_last else planar)(len(maps.shape))

    def before(self, layer: Layer, x: Readable) -> Readable:
        def rows(index: Index) -> Array:
            maps = x[index[0], *self.whole.slices[1:]].transpose(self.order)
            return maps.reshape(len(maps), -1)[:, index[1]]

        if isinstance(x, np.ndarray) and x.transpose(self.order).flags.c_contiguous:
            return x.transpose(self.order).reshape(len(x), -1)
        return LazyArray(layer.input.shape, x.dtype, (0, 1), rows)

    def needs(self, layer: Layer, region: Tile) -> list[Tile]:
        return [Tile((region.images, *self.whole[1:]))]

    def gradients(
        self, layer: Layer, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate
    ) -> Gradients:
        gradients = super().gradients(layer, xs, dsums, types, allocate)
        dx = gradients.inputs[0].reshape([self.whole.shape[axis] for axis in self.order])
        return gradients._replace(inputs=[dx.transpose(np.argsort(self.order).tolist())])


def weights_of(layer: Layer) -> Weights:
    """The weights of a layer that is known to have them."""
    assert layer.parameters.weights is not None
    return layer.parameters.weights


def kernels_of(layer: Layer) -> Array:
    """The kernels, as they are applied, of a layer that is known to have them."""
    assert layer.parameters.kernels is not None
    return layer.parameters.kernels


def for_engine(layer: Layer, kernels: Array) -> Array:
    """The engine holds a transposed layer's kernels as those of the convolution whose adjoint it is.

    Doing this twice changes nothing, so it also leads back.
    """
    if layer.description.transposed and not layer.parameters.is_per_channel:
        return swap_channel_axes(kernels, layer.parameters.groups)
    return kernels


def engine_filters(layer: Layer, dtype: np.dtype, exact: bool = False) -> Filters:
    """A convolution's kernels as the engine takes them."""
    weights = np.require(for_engine(layer, kernels_of(layer)), dtype, ["ALIGNED"])
    if layer.parameters.is_per_channel:
        weights = np.broadcast_to(weights, (layer.output.shape[1], *weights.shape[1:]))
    is_plain = layer.description.algorithm == "im2col"
    whole_channels = layer.epilogue.activation.whole_channels
    return Filters(weights, layer.parameters.groups, exact, whole_channels, is_plain)


def _minus_kernel_zero(kernels: Array, description: Description) -> Array:
    if description.kernel_zero is None or not is_integer_valued(kernels):
        return kernels
    zeros = quantizing.broadcast_setting(description, "kernel_zero", len(kernels), "filter")
    if kernels.dtype.kind != "f":
        quantizing.require_zero_points_fit(WordType.of(kernels.dtype), "kernel_zero", zeros, "the kernel's type")
    largest = int(max(map(abs, extent(kernels))))
    if largest + int(np.abs(zeros).max()) >= 2**63:
        raise ConvError(f"the weights minus {setting('kernel_zero')} are too large for int64")
    return quantizing.minus_zero_point(kernels, zeros.reshape(-1, *[1] * (kernels.ndim - 1)), largest)


def _check_sizes(description: Description, x: ArrayInfo, weights: Weights, filters: int, groups: int) -> None:
    """The weights must agree with any `filters` and `size` that are given too."""
    size = weights.standard.shape[2:]
    limits.enforce(prod(size), limits.KERNEL_CELLS, "kernel cells")
    count_filters(filters, groups, description.depthwise)
    if description.filters not in (None, filters):
        raise ConvError(
            f"you gave {setting('filters', description.filters)}, but the weights have {counted(filters, 'filter')}",
            f"Remove {setting('filters')}.",
        )
    if description.size is not None:
        meanings = sliding.window_size(description.size, x), notation.per_axis(description.size, "size", len(size))
        if size not in meanings:
            raise ConvError(
                f"{setting('size')} does not match the kernel, which is {times(size)}", f"Remove {setting('size')}."
            )


def _read_bias(description: Description, filters: int) -> Array | None:
    if not description.use_bias:
        return None
    bias = description.bias
    if bias is None:
        if "bias_initializer" not in description.given:  # This spares loading numpy.random.
            return np.zeros(filters)
        return description.bias_initializer(_random(description, stream=1), (filters,))
    if bias.size not in (1, filters) or not is_flat(bias.shape):
        message = f"the bias has shape {bias.shape}, but the layer has {counted(filters, 'output channel')}"
        raise MisfitError(message, "Give one value, or one for each output channel.")
    return np.broadcast_to(bias.ravel(), filters)


def _random(description: Description, stream: int) -> np.random.Generator:
    """The kernel and the bias draw from separate streams."""
    return np.random.default_rng(None if description.seed is None else [description.seed, stream])
