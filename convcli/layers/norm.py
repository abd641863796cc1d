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
from convcli.layers.dtypes import FLOAT64, Types, fits, real_array
from convcli.layers.layer import Layer, channel_totals, types_for_sums
from convcli.layers.records import ArrayInfo, Gradients, Parameters, Reduction, Terms
from convcli.layers.settings import Description, settings_of
from convcli.layers.weights import Weights
from convcli.notation import counted

# The names in PyTorch, Keras and ONNX.
_GAIN_NAMES = ("weight", "gamma", "scale")
_BIAS_NAMES = ("bias", "beta", "B")
_MEAN_NAMES = ("running_mean", "moving_mean", "mean")
_VARIANCE_NAMES = ("running_var", "moving_variance", "var", "variance")
VECTOR_NAMES = [*_GAIN_NAMES, *_BIAS_NAMES, *_MEAN_NAMES, *_VARIANCE_NAMES]
_TORCH_EPSILON = 1e-5
_KERAS_EPSILON = 1e-3


class BatchNorm(Layer):
    """Its sums are (x + offset) * kernel, where the offset is minus the mean, and the kernel is gain / deviation."""

    settings = settings_of("batchnorm")
    reduction = Reduction("sum", 2)

    def __init__(self, description: Description, inputs: list[ArrayInfo]) -> None:
        super().__init__(description, inputs)
        arrays, channels = description.weights, self.input.shape[1]
        gain = _vector(arrays, _GAIN_NAMES, channels, default=1, is_optional=True)
        bias = _vector(arrays, _BIAS_NAMES, channels, default=0, is_optional=True)
        mean = _vector(arrays, _MEAN_NAMES, channels, default=0)
        variance = _vector(arrays, _VARIANCE_NAMES, channels, default=1) + epsilon_of(description)
        if not variance.min() > 0:
            raise ConvError(f"the variance plus epsilon must be above 0, but it is {variance.min():g}")
        self._deviation = np.sqrt(variance)
        factor = gain / self._deviation
        self.parameters = Parameters(Weights(gain, "o", 0), kernels=factor[:, None], offsets=-mean)
        types = types_for_sums(description, self.input.dtype, None)
        if not all(fits(vector, types.work) for vector in (mean, factor, bias)):
            types = types._replace(work=FLOAT64)
        self._set_output(self.input.shape, types, bias)

    @property
    def costs(self) -> Costs:
        """The statistics are not learned, so they do not count as parameters."""
        return super().costs._replace(parameters=2 * self.input.shape[1], macs=prod(self.output.shape))

    def describe(self) -> str:
        statistics = "stored statistics" if self.description.weights else "mean 0 and variance 1"
        return ", ".join([f"with {statistics}, epsilon {epsilon_of(self.description):g}", *self.epilogue.describe()])

    def with_weights(self, values: Array) -> Self:
        kernels = (values / self._deviation)[:, None]
        return self.replace(parameters=self.parameters._replace(weights=Weights(values, "o", 0), kernels=kernels))

    def _backend(self, xs: list[Readable], region: Tile) -> Backend:
        offset, factor = self._offset_and_factor()

        def normalized(tile: Tile) -> Array:
            return _scaled(xs[0], tile, offset, factor, self.types.work)

        return elementwise_backend(normalized, region.shape, self.types.work, memory_order(xs[0]))

    def _terms(self, xs: list[Readable], cell: Tile) -> Terms:
        offset, factor = (vector[cell.channels[0]] for vector in self._offset_and_factor())
        return Terms(np.array([xs[0][cell.slices].item(), offset]), ["input", "minus the mean"], np.full(2, factor))

    def _gradients(self, xs: list[Readable], dsums: Readable, types: Types, allocate: Allocate) -> Gradients:
        shape, work, order = self.input.shape, types.work, memory_order(xs[0])
        offset, factor = self._offset_and_factor()

        def dx(tile: Tile) -> Array:
            return _scaled(dsums, tile, np.zeros(shape[1]), factor, work)

        def dgain(tile: Tile) -> Array:
            return dsums[tile.slices] * _scaled(xs[0], tile, offset, 1 / self._deviation, work)

        dW = channel_totals(by_tile(shape, work, order, dgain), work)
        return Gradients([stored(by_tile(shape, work, order, dx), allocate, types.result)], dW)

    def _offset_and_factor(self) -> tuple[Array, Array]:
        assert self.parameters.offsets is not None and self.parameters.kernels is not None
        return self.parameters.offsets, self.parameters.kernels[:, 0]


def epsilon_of(description: Description) -> float:
    """Unless it is given, a batch norm's epsilon is the default of the library whose names its arrays have."""
    if description.epsilon is not None:
        return description.epsilon
    return _KERAS_EPSILON if "moving_variance" in (description.weights or {}) else _TORCH_EPSILON


def _scaled(x: Readable, tile: Tile, offset: Array, factor: Array, dtype: np.dtype) -> Array:
    values = x[tile.slices].astype(dtype)
    values += along_channels(offset[tile.slices[1]].astype(dtype), values)
    values *= along_channels(factor[tile.slices[1]].astype(dtype), values)
    return values


def _vector(
    arrays: Mapping[str, ArrayLike] | None,
    names: tuple[str, ...],
    channels: int,
    default: int,
    is_optional: bool = False,
) -> Array:
    """The array that has one of these names. The gain and the bias are optional, as a layer need not learn them."""
    for name in names:
        if arrays is not None and name in arrays:
            vector = real_array(arrays[name], name)
            if vector.size != channels:
                raise MisfitError(
                    f"{name} has {counted(vector.size, 'value')}, but the input has {counted(channels, 'channel')}"
                )
            return vector.astype(FLOAT64).ravel()
    if arrays is not None and not is_optional:
        raise ConvError(
            f"the weights have no {' or '.join(names[:3])}",
            f"The file has these arrays: {', '.join(arrays) or 'nothing'}.",
        )
    return np.full(channels, default, FLOAT64)
