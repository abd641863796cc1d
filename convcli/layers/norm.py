"""Batch normalisation with stored statistics, as in a trained network: (x - mean) / sqrt(variance + epsilon)."""

from collections.abc import Mapping
from math import prod
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from convcli.costs import Costs
from convcli.engine.arrays import Allocate, Array, Readable, along_channels, by_tile, memory_order
from convcli.engine.backend import Backend, elementwise_backend, stored
from convcli.engine.tiles import Tile
from convcli.errors import ConvError, MisfitError
from convcli.layers.activations import Function
from convcli.layers.description import Description
from convcli.layers.dtypes import FLOAT64, Types, fits, real_array
from convcli.layers.layer import Layer, channel_totals
from convcli.layers.records import ArrayInfo, Gradients, Terms
from convcli.layers.weights import Weights

# For the gain, the bias, the mean and the variance: their names in PyTorch, Keras and ONNX, and their default.
_VECTORS = (
    (("weight", "gamma", "scale"), 1),
    (("bias", "beta", "B"), 0),
    (("running_mean", "moving_mean", "mean"), 0),
    (("running_var", "moving_variance", "var", "variance"), 1),
)
VECTOR_NAMES = [name for names, _ in _VECTORS for name in names]
_TORCH_EPSILON, _KERAS_EPSILON = 1e-5, 1e-3


class BatchNorm(Layer):
    settings = Layer.settings | {"weights", "epsilon"}
    sum_length = 2

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        given = description.weights
        gain, self.bias, mean, variance = _vectors(given, self.input.shape[1])
        usual = _KERAS_EPSILON if given and "moving_variance" in given else _TORCH_EPSILON
        self.epsilon = usual if description.epsilon is None else description.epsilon
        if not (least := variance.min() + self.epsilon) > 0:
            raise ConvError(f"the variance plus epsilon must be above 0, and it is {least:g}")
        self.weights = Weights(gain, "o", 0)
        self.deviation = np.sqrt(variance + self.epsilon)
        self.shift, self.factor = -mean, gain / self.deviation
        self._choose_types(self.input.dtype, None)
        if not all(fits(each, self.types.work) for each in (self.shift, self.factor, self.bias)):
            self.types = self.types._replace(work=FLOAT64)
        self._set_output(self.input.shape)

    @property
    def costs(self) -> Costs:
        """The statistics are not learned, so they are no parameters."""
        return super().costs._replace(parameters=2 * len(self.factor), macs=prod(self.output.shape))

    def describe(self) -> str:
        statistics = "stored statistics" if self.description.weights else "mean 0 and variance 1"
        return ", ".join([f"with {statistics}, epsilon {self.epsilon:g}", *self.after_sums()])

    def backend(self, xs: list[Readable], region: Tile) -> Backend:
        work = self.types.work
        return elementwise_backend(
            lambda tile: _scaled(xs[0], tile, self.shift, self.factor, work), region.shape, work, memory_order(xs[0])
        )

    def terms(self, xs: list[Readable], cell: Tile) -> Terms:
        channel = cell.channels[0]
        values, factor = np.array([xs[0][cell.slices].item(), self.shift[channel]]), self.factor[channel]
        return Terms(values, ["input", "minus the mean"], np.full(2, factor))

    def in_float64(self, weights: Function, constants: Function) -> Self:
        twin = super().in_float64(weights, constants)
        twin.shift, twin.factor = constants(self.shift), weights(self.factor[:, None])[:, 0]
        return twin

    def gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        shape, work, order = self.input.shape, types.work, memory_order(xs[0])

        def dx(tile: Tile) -> Array:
            return _scaled(dsums, tile, np.zeros(shape[1]), self.factor, work)

        def dgain(tile: Tile) -> Array:
            return dsums[tile.slices] * _scaled(xs[0], tile, self.shift, 1 / self.deviation, work)

        dW = channel_totals(by_tile(shape, work, order, dgain), work)
        return Gradients([stored(by_tile(shape, work, order, dx), allocate, types.result)], dW)


def _scaled(x: Readable, tile: Tile, shift: Array, factor: Array, dtype: np.dtype) -> Array:
    values = x[tile.slices].astype(dtype)
    values += along_channels(shift[tile.slices[1]].astype(dtype), values)
    values *= along_channels(factor[tile.slices[1]].astype(dtype), values)
    return values


def _vectors(given: Mapping[str, ArrayLike] | None, channels: int) -> list[Array]:
    """The gain and the bias may be left out, as a layer that does not learn them has none."""
    vectors = []
    for index, (names, default) in enumerate(_VECTORS):
        name = next((name for name in names if name in (given or {})), None)
        if given is not None and name is None and index >= 2:
            raise ConvError(
                f"the weights have no {' or '.join(names[:3])}", f"They have: {', '.join(given) or 'nothing'}."
            )
        vector = np.full(channels, default) if given is None or name is None else real_array(given[name], name)
        if vector.size != channels:
            raise MisfitError(f"{name} has {vector.size} values, and the input {channels} channels")
        vectors.append(vector.astype(FLOAT64).ravel())
    return vectors
