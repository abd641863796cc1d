"""Convolution: one kernel for each channel on its own, or a layer of filters that sum channels."""

from collections.abc import Iterator
from copy import copy
from math import prod
from typing import Self

import numpy as np

from convcli import backends, limits, notation
from convcli.costs import Costs, conv_costs, count_filters, count_groups
from convcli.engine.arrays import Allocate, Array, LazyArray, Readable, extent, memory_order, ordered
from convcli.engine.backend import Backend, without_overflow
from convcli.engine.convolution import Filters
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Index, Tile
from convcli.engine.word_type import WordType
from convcli.errors import ConvError, MisfitError, setting
from convcli.geometry import Shape, WindowGeometry
from convcli.layers import quantizing, unfolding
from convcli.layers.activations import Function
from convcli.layers.description import Description
from convcli.layers.dtypes import FLOAT32, FLOAT64, Types, fits, is_whole, largest_sum, real_array
from convcli.layers.layer import limit_result
from convcli.layers.quantizing import QUANTIZING
from convcli.layers.records import ArrayInfo, Gradients, Terms
from convcli.layers.sliding import Sliding
from convcli.layers.training import TRAINING_SETTINGS
from convcli.layers.weights import (
    Weights,
    flipped_axes,
    order_to_make,
    read_weights,
    spelled,
    turned,
    turned_back,
    usual_orders,
)
from convcli.layout import is_flat, reorder
from convcli.notation import counted, times

WEIGHT_SETTINGS = TRAINING_SETTINGS | {
    *("kernel", "kernel_layout", "kernel_initializer", "reflatten"),
    *("bias", "use_bias", "bias_initializer", "seed"),
}


class Conv(Sliding):
    settings = (
        Sliding.settings
        | WEIGHT_SETTINGS
        | QUANTIZING
        | {"filters", "groups", "depthwise", "flip", "flip_axis", "transpose_kernel", "normalize_kernel", "algorithm"}
    )
    weights: Weights

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        weights = self._given_weights()
        self.weights = weights.normalized() if description.normalize_kernel else weights
        self.per_channel = self.weights.is_one_kernel
        self.kernels = self._less_kernel_zero(turned(self.weights, description))
        """As really applied: (filters, channels / groups, window...). One kernel for all channels is here once."""
        self.groups = self.input.shape[1] if self.per_channel or description.depthwise else description.groups
        self.filters = self.groups if self.per_channel else len(self.kernels)
        self._check_sizes()
        self.geometry = self._bind_window(self.kernels.shape[2:])
        self.sum_length = self.geometry.taps * self.input.shape[1] // self.groups
        self.channel_unit = self.filters // self.groups
        self.bias = self._given_bias()
        self._choose_types(self.input.dtype, self._bound())
        constants = (self.kernels, 0 if self.bias is None else self.bias, self.pad_value or 0)
        if not self.types.exact and not all(fits(each, self.types.work) for each in constants):
            self.types = self.types._replace(work=FLOAT64)
        self._set_output(self.costs.output)

    @property
    def costs(self) -> Costs:
        (images, channels, *_), given = self.input.shape, self.description
        # A layer that is made here has a bias to learn. Given weights have only the bias that comes with them.
        has_bias = self.bias is not None and (given.kernel is None or given.bias is not None or self.biased)
        costs = conv_costs(self.geometry, images, channels, self.filters, self.groups, has_bias, given.transposed)
        return costs._replace(parameters=self.kernels.size + costs.biases)

    def describe(self) -> str:
        given, size = self.description, times(self.geometry.size)
        if self.per_channel:
            what = f"{size} kernel" + (" on each channel" if self.filters > 1 else "")
        else:
            groups = f" in {self.groups} groups" if self.groups > 1 else ""
            channels = counted(self.input.shape[1] // self.groups, "channel")
            order = spelled(self.weights.axes).replace(
                "FN", "M" if given.depthwise and self.weights.groups > 1 else "FN"
            )
            what = f"{counted(self.filters, 'filter')} of {size} over {channels}{groups}, weights as {order}"
        changes = {
            "reflattened": given.reflatten,
            "rows and columns swapped": given.transpose_kernel,
            "flipped": flipped_axes(given, len(self.geometry)),
            "normalized": given.normalize_kernel,
        }
        return ", ".join(
            [what, self.describe_window(), *(words for words, made in changes.items() if made), *self.after_sums()]
        )

    def for_engine(self, kernels: Array) -> Array:
        """An array like `kernels`, as the engine's convolution holds its weights."""
        return kernels

    def engine_filters(self, types: Types) -> Filters:
        weights = self.once(types.work, lambda: np.require(self.for_engine(self.kernels), types.work, ["ALIGNED"]))
        if self.per_channel:
            weights = np.broadcast_to(weights, (self.filters, *weights.shape[1:]))
        plain = self.description.parsed("algorithm") == "im2col"
        return Filters(weights, self.groups, types.exact, self.activation.whole_channels, plain, self.prepared)

    def backend(self, xs: list[Readable], region: Tile) -> Backend:
        source = self.source(xs[0])
        pairs_fit = self.once("pairs fit", lambda: self._has_room(1, 1, 1))
        if pairs_fit and (found := self._path_in_pairs(source, self._filters_as(self.kernels.dtype), region)):
            return found
        filters = self.engine_filters(self.types)

        def backend_for(source: PaddedInput) -> Backend:
            return self._path(source, filters, region)

        if self.types.exact:
            return backend_for(source)
        return without_overflow(backend_for, source, self._seen_needs, self._gain)

    @property
    def matrix_axes(self) -> dict[str, str]:
        rows, cells = " ".join(["n", *self._axis_names("o")]), " ".join(["c", *self._axis_names()])
        return {"col": f"({rows}) by ({cells})", "col_W": f"({cells}) by filter"}

    def col(self, x: Readable, allocate: Allocate) -> Array:
        source = self.source(x)
        return unfolding.im2col(unfolding.in_own_type(source) if self.types.exact else source, allocate)

    def col_w(self) -> Readable:
        """With zeros outside each filter's group, so that it is one matrix for any layer. Those are never held."""
        blocks = self._blocks(self.types.of_weights(self.kernels.dtype))
        groups, per_group, cells = blocks.shape

        def read(index: Index) -> Array:
            group, cell = np.divmod(np.arange(groups * cells)[index[0]], cells)
            rows = np.zeros((len(group), groups, per_group), blocks.dtype)
            rows[np.arange(len(group)), group] = blocks[group, :, cell]
            return rows.reshape(len(rows), -1)[:, index[1]]

        return LazyArray((groups * cells, groups * per_group), blocks.dtype, (0, 1), read)

    def terms(self, xs: list[Readable], cell: Tile) -> Terms:
        filters, cells = self.engine_filters(self._exact_types()), self.window_cells(cell)
        channels = filters.inputs_of(cell).channels
        values = self.source(xs[0]).read(Tile((cell.images, channels, *cells)))[0].astype(filters.weights.dtype)
        names = [f"channel {channel}" for channel in channels]
        return Terms(values, names, filters.weights[cell.channels[0]], cells, col_row=self.col_row(cell))

    def in_float64(self, weights: Function, constants: Function) -> Self:
        twin = super().in_float64(weights, constants)
        twin.kernels = weights(self.kernels.astype(FLOAT64))
        return twin

    def _blocks(self, dtype: np.dtype) -> Array:
        """Each group's `col_W`, transposed."""
        filters = self._filters_as(dtype)
        return filters.weights.reshape(filters.groups, filters.per_group, -1)

    def with_values(self, kernel: Array, bias: Array | None) -> Self:
        """The same layer for other floats of the same shapes and type, which would bind in the same way."""
        twin = copy(self)
        twin.description = self.description._replace(kernel=kernel, bias=bias)
        twin.weights = self.weights._replace(values=kernel.reshape(self.weights.values.shape))
        twin.kernels = turned(twin.weights, twin.description)
        twin.bias = self.bias if bias is None else twin._given_bias()
        return twin

    def _path(self, source: PaddedInput, filters: Filters, region: Tile) -> Backend:
        return backends.forward(source, filters, region)

    def _path_in_pairs(self, source: PaddedInput, filters: Filters, region: Tile) -> Backend | None:
        return backends.forward_in_pairs(
            source, filters, region, self.once("squares fit", lambda: self._has_room(4, 9, 4))
        )

    def _filters_as(self, dtype: np.dtype) -> Filters:
        return self.engine_filters(Types(dtype, dtype))

    def _has_room(self, inputs: int, weights: int, sums: int) -> bool:
        """Whether inputs and weights fit 16 bits, and their exact sums 32, if each grows by such a factor."""
        if self.types.bound is None or self.types.bound * sums >= 2**31:
            return False
        low, high = self.seen_extent
        largest_weight = 255 if self.kernels.itemsize == 1 else max(map(abs, extent(self.kernels)))
        return max(-low - 1, high) * inputs + inputs <= 2**15 and largest_weight * weights < 2**15

    @property
    def accumulator_extent(self) -> tuple[int, int]:
        (low, high), found = self.seen_extent, []
        bias = 0 if self.bias is None else self.bias.astype(np.int64)
        for weights in self._weights_of_one_sum():
            rows = weights.reshape(len(weights), -1).astype(np.int64)
            rises, falls = rows.clip(0).sum(1), rows.clip(None, 0).sum(1)
            found += [rises * low + falls * high + bias, rises * high + falls * low + bias]
        return int(np.min(found)), int(np.max(found))

    def _weights_of_one_sum(self) -> Iterator[Array]:
        yield self.kernels

    def _less_kernel_zero(self, kernels: Array) -> Array:
        if self.description.kernel_zero is None or not is_whole(kernels):
            return kernels
        zeros = quantizing.each_of(self.description, "kernel_zero", len(kernels), "filter")
        if kernels.dtype.kind != "f":
            quantizing.require_inside(WordType.of(kernels.dtype), "kernel_zero", zeros, "the kernel's type")
        if (magnitude := int(max(map(abs, extent(kernels))))) + int(np.abs(zeros).max()) >= 2**63:
            raise ConvError(f"the weights less {setting('kernel_zero')} are past int64")
        return quantizing.less_zero(kernels, zeros.reshape(-1, *[1] * (kernels.ndim - 1)), magnitude)

    def gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        source, filters = self.source(xs[0])._replace(dtype=types.work), self.engine_filters(types)
        dx = ordered(source.x.shape, types.result, memory_order(source.x), allocate)
        backends.input_gradient(dsums, filters, self.geometry, self.pad_mode, dx)
        return Gradients([dx], self._as_given(backends.weights_gradient(source, dsums, filters)))

    def _as_given(self, dW: Array) -> Array:
        return turned_back(dW.sum(0, keepdims=True) if self.per_channel else dW, self.weights, self.description)

    def _gradient_growth(self, dout: Readable) -> int:
        # Each output adds to a gradient at most once per weight that it reads, or once per input cell.
        return prod(dout.shape) * max(self._input_bound(), largest_sum(self.kernels))

    def _seen_needs(self, tile: Tile) -> Tile:
        return self.needs(tile)[0]

    def _gain(self) -> float:
        return float(np.abs(self.kernels, dtype=FLOAT64).reshape(len(self.kernels), -1).sum(1).max())

    def _exact_types(self) -> Types:
        dtype = np.dtype(np.int64) if self.types.exact else FLOAT64
        return Types(dtype, dtype)

    def _bind_window(self, size: Shape) -> WindowGeometry:
        return self.geometry_for(size, self.description)

    def _given_weights(self) -> Weights:
        given, rank = self.description, self.input.rank
        if given.depthwise:
            count_groups(self.input.shape[1], given.groups, depthwise=True)
        if given.kernel is None:
            if given.size is None or (given.filters is None and not given.depthwise):
                remedy = f"Give {setting('kernel')}, such as sobel-x, or {setting('filters')} with {setting('size')}."
                raise ConvError("there is no kernel", remedy)
            return self._made_weights(self.size_of(given.size), given.filters, None)
        kernel = real_array(given.kernel, "the kernel")
        if kernel.ndim > rank + 2:
            message = f"the kernel has shape {kernel.shape}, and the window {counted(rank, 'axis')}"
            raise MisfitError(message, f"Give at most {rank + 2} axes, or another {setting('layout')}.")
        is_one_row = kernel.ndim == 2 and len(kernel) == 1
        if kernel.ndim > rank and not is_one_row:
            return read_weights(kernel, given, self.input)
        kernel = np.atleast_1d(kernel) if rank == 1 else np.atleast_2d(kernel)
        one = Weights(kernel, "dhw"[-kernel.ndim :], rank)
        if given.filters is not None:
            return self._made_weights(one.standard.shape[2:], given.filters, one.standard[0, 0])
        if given.groups not in (1, self.input.shape[1]):
            remedy = f"Add {setting('filters')} to use {setting('groups')}."
            raise ConvError(f"a {rank}-D kernel filters each channel on its own", remedy)
        return one

    def _made_weights(self, size: Shape, filters: int | None, kernel: Array | None) -> Weights:
        """From the initializer, or with a copy of `kernel` for each pair of filter and channel."""
        given, (images, channels, *_) = self.description, self.input.shape
        groups = count_groups(channels, given.groups, given.depthwise)
        filters = count_filters(filters, groups, given.depthwise)
        # What cannot be done is refused before weights are made.
        limit_result(
            conv_costs(self._bind_window(size), images, 1, filters, 1, False, given.transposed).output, FLOAT32
        )
        limits.enforce(prod(size), limits.KERNEL_CELLS, "kernel cells")
        keras, axes = usual_orders(given, len(size))[1], order_to_make(given, self.input)
        counts_all_channels = given.transposed or (given.depthwise and axes == keras)
        inputs, outputs = (channels, filters // groups) if counts_all_channels else (channels // groups, filters)
        shape = (*size, outputs, inputs) if given.transposed else (*size, inputs, outputs)
        limits.require_memory(4 * 8 * prod(shape), f"a layer with weights of shape {shape}")
        if kernel is None:
            values = given.parsed("kernel_initializer")(self._random(0), shape)
        else:
            values = np.broadcast_to(kernel[..., None, None], shape)
        return Weights(reorder(values, keras, axes), axes, len(size), groups if counts_all_channels else 1)

    def _given_bias(self) -> Array | None:
        given = self.description
        if not given.use_bias:
            return None
        if given.bias is None:
            if given.bias_initializer == "zeros":  # This spares loading numpy.random.
                return np.zeros(self.filters)
            return given.parsed("bias_initializer")(self._random(1), (self.filters,))
        bias = real_array(given.bias, "the bias")
        if bias.size not in (1, self.filters) or not is_flat(bias.shape):
            message = f"the bias has shape {bias.shape}, and there are {self.filters} output channels"
            raise MisfitError(message, "Give one value, or one per output channel.")
        return np.broadcast_to(bias.ravel(), self.filters)

    def _random(self, stream: int) -> np.random.Generator:
        seed = self.description.parsed("seed")
        return np.random.default_rng(None if seed is None else [seed, stream])

    def _check_sizes(self) -> None:
        given, size = self.description, self.weights.standard.shape[2:]
        limits.enforce(prod(size), limits.KERNEL_CELLS, "kernel cells")
        count_filters(self.filters, self.groups, given.depthwise)
        if given.filters not in (None, self.filters):
            raise ConvError(
                f"{setting('filters', given.filters)}, but the weights have {self.filters}", "Leave it out."
            )
        if given.size is not None and size not in (
            self.size_of(given.size),
            notation.per_axis(given.size, "size", len(size)),
        ):
            raise ConvError(f"{setting('size')} does not match the kernel, which is {times(size)}", "Leave it out.")

    def _input_bound(self) -> int:
        return max(-self.seen_extent[0], self.seen_extent[1], 1)

    def _bound(self) -> int | None:
        bias = np.zeros(1) if self.bias is None else self.bias
        if self.input.dtype.kind == "f" or not all(map(is_whole, (self.pad_value or 0, bias, self.kernels))):
            return None
        gain = largest_sum(self.kernels)
        return self._input_bound() * max(gain, 1) + largest_sum(bias[:, None])
