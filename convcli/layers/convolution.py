"""Convolution: a filter for each channel on its own, or a layer."""

from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from convcli import limits
from convcli.engine import gradients
from convcli.engine.arrays import Allocate, Array, Readable, along_channels, memory_order, ordered
from convcli.engine.job import ConvJob, Path
from convcli.engine.overflow import OverflowProof
from convcli.engine.paths import choose_path
from convcli.engine.source import Source
from convcli.engine.tiles import Tile
from convcli.errors import ConvError, MisfitError
from convcli.geometry import Costs, Pair, Window, conv_costs
from convcli.layers.activations import LINEAR, Activation
from convcli.layers.frames import Signal, magnitude, reorder
from convcli.layers.initializers import ZEROS, Initializer
from convcli.layers.numbers import FLOAT32, FLOAT64, Types, choose_types, fits, is_whole, largest_sum
from convcli.layers.step import Alpha, Gradients, Step, limit_result
from convcli.layers.training import Training
from convcli.layers.weights import Turn, Weights, default_axes, layer_shape, read_layer, require_even_groups
from convcli.notation import times


class Conv(NamedTuple):
    """A convolution as the user describes it."""

    kernel: Array | None = None
    bias: Array | None = None
    window: Window = Window()
    filters: int | None = None
    kernel_size: Pair | None = None
    groups: int = 1
    kernel_layout: str | None = None
    turn: Turn = Turn()
    normalize: bool = False
    use_bias: bool = True
    activation: Activation = LINEAR
    kernel_initializer: Initializer = ZEROS
    bias_initializer: Initializer = ZEROS
    seed: int | None = 0
    training: Training = Training()
    dtype: np.dtype | None = None
    algorithm: str = "auto"

    def bind(self, signal: Signal) -> "ConvStep":
        return ConvStep(self, signal)

    def weights_for(self, signal: Signal) -> Weights:
        kernel, axes = self.kernel, default_axes(signal, self.kernel_layout)
        if kernel is not None and kernel.ndim > 4:
            raise ConvError(f"the kernel has shape {kernel.shape}", "Give a 2-D kernel, or 3-D or 4-D weights.")
        if kernel is not None and kernel.ndim > 2:
            return read_layer(kernel, signal, self.groups, self.kernel_layout)
        if kernel is not None and self.filters is None:
            if self.groups not in (1, signal.colours):
                raise ConvError("a 2-D kernel filters each channel on its own", "Add --filters to use --groups.")
            return Weights(np.atleast_2d(kernel), "hw")
        size = self.kernel_size if kernel is None else np.atleast_2d(kernel).shape
        if size is None or self.filters is None:
            raise ConvError("there is no kernel", "Give --kernel, such as sobel-x, or --filters with --kernel-size.")
        shape = layer_shape(signal, self.filters, self.groups, (size[0], size[1]))
        # What cannot be done is refused before weights are made.
        limit_result((signal.shape[0], self.filters, *self.window.bind(signal.shape[2:], size).outputs), FLOAT32)
        limits.enforce(prod(size), limits.KERNEL_CELLS, "kernel cells")
        limits.require_memory(4 * 8 * prod(shape), f"a layer with weights of shape {shape}")
        if kernel is None:
            return Weights(reorder(self.kernel_initializer(self._random(0), shape), "hwio", axes), axes)
        return Weights(reorder(np.broadcast_to(np.atleast_2d(kernel)[..., None, None], shape), "hwio", axes), axes)

    def bias_for(self, filters: int) -> Array | None:
        if not self.use_bias:
            return None
        if self.bias is None:
            return (
                np.zeros(filters)
                if self.bias_initializer is ZEROS
                else self.bias_initializer(self._random(1), (filters,))
            )
        if self.bias.size not in (1, filters) or max(self.bias.shape, default=1) != self.bias.size:
            message = f"the bias has shape {self.bias.shape}, and there are {filters} output channels"
            raise MisfitError(message, "Give one value, or one per output channel.")
        return np.broadcast_to(self.bias.ravel(), filters)

    def _random(self, stream: int) -> "np.random.Generator":
        return np.random.default_rng(None if self.seed is None else [self.seed, stream])


class ConvStep(Step):
    layer: Conv

    def __init__(self, layer: Conv, signal: Signal) -> None:
        self.layer, self.input = layer, signal
        weights = layer.weights_for(signal)
        self.given = weights.normalized() if layer.normalize else weights
        self.per_channel = self.given.axes == "hw"
        self.kernels = layer.turn.apply(self.given.oihw)
        """The weights that are really applied, as (FN, C / groups, FH, FW); a 2-D kernel is here once."""
        self.groups = signal.shape[1] if self.per_channel else layer.groups
        self.filters = signal.shape[1] if self.per_channel else len(self.kernels)
        self._check_sizes()
        self.plan = layer.window.bind(signal.shape[2:], self.kernels.shape[2:])
        self.bias = layer.bias_for(signal.colours if self.per_channel else self.filters)
        self.biased = self.bias is not None and bool(self.bias.any())
        self.alpha = self._alpha_role()
        self.types = choose_types(signal.dtype, self._bound(), layer.dtype)
        constants = (self.kernels, 0 if self.bias is None else self.bias, layer.window.border.value or 0)
        if not self.types.exact and not all(fits(each, self.types.work) for each in constants):
            self.types = self.types._replace(work=FLOAT64)
        self._describe_output(self.filters)

    @property
    def weights(self) -> Array:
        """(FN, C / groups, FH, FW)."""
        return np.broadcast_to(self.kernels, (self.filters, *self.kernels.shape[1:]))

    @cached_property
    def gain(self) -> float:
        return float(self.kernels.sum(dtype=FLOAT64))

    @property
    def sums_to_one(self) -> bool:
        """Within 1%, since typed kernels have rounded weights."""
        return abs(self.gain - 1) <= 0.01 + 1e-9

    @property
    def costs(self) -> Costs:
        channels = self.kernels.shape[1] * self.groups
        costs = conv_costs(self.plan, self.input.shape[0], channels, self.filters, self.groups, self.bias is not None)
        if self.per_channel:
            return costs._replace(parameters=self.kernels.size + self.biased * self.input.colours)
        return costs

    def source(self, x: Readable) -> Source:
        mode, value = self.layer.window.border
        return Source(self._seen(x), self.plan, self.types.work, mode, value or 0)

    def job(self, x: Readable, types: Types) -> ConvJob:
        weights = self.kernels.astype(types.work, copy=False)
        if self.per_channel:
            weights = np.broadcast_to(weights, self.weights.shape)
        whole_channels = self.layer.activation.mixes_channels or bool(self.output.opaque)
        return ConvJob(self.source(x)._replace(dtype=types.work), weights, self.groups, types.exact, whole_channels)

    def path(self, x: Readable, region: Tile) -> Path:
        job = self.job(x, self.types)

        def path_for(source: Source) -> Path:
            return choose_path(job._replace(source=source), region, self.layer.algorithm)

        if self.types.exact or (self.input.dtype.kind != "f" and self._largest_gain() < 2**60):
            return path_for(job.source)
        return OverflowProof(path_for, job.source, self._largest_gain)

    def activate(self, sums: Array, tile: Tile) -> Array:
        if self.output.opaque and (self.biased or self.layer.activation is not LINEAR):
            sums[:, :-1] = self.layer.activation.forward(self.add_bias(sums[:, :-1], tile))
            return sums
        return self.layer.activation.forward(self.add_bias(sums, tile))

    def add_bias(self, sums: Array, tile: Tile) -> Array:
        if self.bias is not None and self.biased:
            sums += along_channels(self.bias[tile.slices[1]].astype(sums.dtype), sums)
        return sums

    def slope(self, sums: Array, dout: Array, tile: Tile) -> Array:
        """The gradient of the sums, given the output's."""
        z, activation, activity = self.add_bias(sums, tile), self.layer.activation, self.layer.training.activity
        dout = dout.astype(z.dtype, copy=False)
        if activity:
            dout = dout + activity.gradient(activation.forward(z)) / self.input.shape[0]
        return activation.backward(z, dout)

    def penalty(self, out: Array | None) -> float | None:
        return self.layer.training.penalty(self.given.values, self.bias, out)

    def _backward(self, x: Readable, dout: Readable, allocate: Allocate) -> Gradients:
        types, training = self._gradient_types(dout), self.layer.training
        dx = ordered(self.input.shape, types.result, memory_order(x), allocate)
        plain = self.layer.activation is LINEAR and not training.activity
        dw, db = gradients.backward(self.job(x, types), dout, dx, None if plain else self.slope)
        dw = self.given.like(self.layer.turn.undo(dw.sum(0, keepdims=True) if self.per_channel else dw))
        if training.kernel:
            dw = dw + training.kernel.gradient(self.given.values)
        if training.bias and self.bias is not None:
            db = db + training.bias.gradient(self.bias)
        return Gradients(
            dx, np.ascontiguousarray(dw, types.result), None if self.bias is None else db.astype(types.result)
        )

    def _gradient_types(self, dout: Readable) -> Types:
        if not self.types.exact:
            return Types(self.types.work, choose_types(self.input.dtype, None, self.layer.dtype).work)
        if dout.dtype.kind != "f" and not self.layer.training.regularized:
            # Each output adds to a gradient at most once per weight that it reads, or once per input cell.
            largest = max(self._input_bound(), largest_sum(self.kernels.reshape(len(self.kernels), -1)))
            bound = max(magnitude(dout) * prod(dout.shape) * largest, self.types.bound or 0)
            if bound < 2**63:
                return choose_types(self.input.dtype, bound)
        work = np.promote_types(choose_types(self.input.dtype, None, self.layer.dtype).work, self.types.work)
        return Types(work, work)

    def _check_sizes(self) -> None:
        size = self.kernels.shape[2:]
        limits.enforce(prod(size), limits.KERNEL_CELLS, "kernel cells")
        require_even_groups(self.filters, self.groups)
        if self.layer.filters not in (None, self.filters):
            raise ConvError(f"--filters is {self.layer.filters}, but the weights have {self.filters}", "Leave it out.")
        if self.layer.kernel_size not in (None, self.given.oihw.shape[2:]):
            raise ConvError(f"--kernel-size does not match the kernel, which is {times(size)}", "Leave it out.")

    def _alpha_role(self) -> Alpha:
        if not self.input.opaque:
            return "none"
        if not self.per_channel:
            return "none" if self.kernels.shape[1] * self.groups == self.input.shape[1] else "dropped"
        if self.kernels.min() < 0 or not self.sums_to_one:
            return "kept"
        # One weight of 1 moves whole pixels, so there is nothing to bleed and the result can stay exact.
        return "moved" if is_whole(self.kernels) else "weighted"

    def _largest_gain(self) -> float:
        return float(np.abs(self.kernels, dtype=FLOAT64).sum((1, 2, 3)).max())

    def _input_bound(self) -> int:
        return max(self.input.magnitude, abs(int(self.layer.window.border.value or 0)), 1)

    def _bound(self) -> int | None:
        if self.input.dtype.kind == "f" or not self.layer.activation.keeps_whole:
            return None
        bias = np.zeros(1) if self.bias is None else self.bias
        if not all(map(is_whole, (self.layer.window.border.value or 0, bias, self.kernels))):
            return None
        gain = largest_sum(self.kernels.reshape(len(self.kernels), -1))
        return self._input_bound() * max(gain, 1) + largest_sum(bias[:, None])
