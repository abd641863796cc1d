"""How far rounding can move a network's values in a correct implementation.

The network is run in float64, and each value carries a radius. A layer passes on the radii of its inputs, and adds the
rounding errors of its own sums and activation. The file goes from whole networks to float layers, then to integer
layers, and ends with a model of a plain summing loop.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from math import sqrt
from typing import NamedTuple

import numpy as np

from convcli.check.interval import Interval, epsilon_of, finite_abs
from convcli.engine import workers
from convcli.engine.arrays import Array, Readable, Scratch, along_channels, by_tile, mapped, memory_order, placed
from convcli.engine.rounding import ROUNDINGS, Requantization
from convcli.engine.tiles import Tile, Tiling, tile_shape
from convcli.files.outbox import allocate_anywhere
from convcli.im2col import windows
from convcli.layers.activations import LINEAR, Activation, Function
from convcli.layers.conv import engine_filters
from convcli.layers.dtypes import FLOAT32, FLOAT64, is_integer_valued
from convcli.layers.elementwise import operands, product_slopes
from convcli.layers.layer import Layer, accumulators, forward, in_float64
from convcli.layers.pool import pooled_input
from convcli.layers.quantizing import FloatForm
from convcli.layers.records import ArrayInfo
from convcli.layers.sliding import padded_input
from convcli.network.network import Network

MAX_DRIFT = 2**-13
"""The share of its own size by which a long sum may drift."""
LOOP_ORDERS = ("channel by channel", "pixel by pixel")

# A layer's mean radius is limited to this share of its mean value. Otherwise a deep network would accept any file.
_MAX_UNCERTAINTY = 2**-9
_MAX_UNCERTAIN_STEPS = 4  # The same limit for integers, as a mean number of steps.
_SHORT_SUM = 8  # Up to this many terms, no order of adding strays past the usual tolerance.
_TERMS_AT_ONCE = 2**20


class Arithmetic(NamedTuple):
    """How the other program may have computed its result."""

    dtype: np.dtype = FLOAT32
    stored_epsilon: float = 0
    """The epsilon of a coarser type in which it stores each layer's values."""
    follows_loops: bool = False
    """Measure how large the partial sums of plain loops get. That is slow, and matters only where terms cancel."""
    loop_order: str | None = None
    """Expect what a plain loop in this order gives, in place of the true sums."""

    @property
    def epsilon(self) -> float:
        return epsilon_of(self.dtype)

    def output_epsilon(self, layer: Layer) -> float:
        """The epsilon of the layer's output, as the other program stores it."""
        dtype = layer.output.dtype
        return max(self.stored_epsilon, epsilon_of(dtype) if dtype.kind == "f" else 0)


class Bounded(NamedTuple):
    """A tensor of the float64 reference."""

    values: Readable
    radius: Readable | None = None
    """How far each value may be off in a correct implementation. It is None if all values are exact."""


# Whole networks.


def output_intervals(network: Network, arithmetic: Arithmetic, region: Tile) -> Callable[[Tile], Interval]:
    """Prepare a function that says what any tile of this region of the output may hold.

    Only the last layer's inputs are held, and only as far as the region needs them.
    """
    regions = network.regions(len(network.layers), region)
    reference = _Reference(network, arithmetic)
    inputs = network.graph.sweep(
        list(regions)[:-1],
        {0: reference.input()},
        lambda number, inputs: reference.output(number, inputs, regions[number]),
        wanted=network.sources[-1],
    )
    layer = network.layers[-1]
    if _is_bit_exact(layer):
        return lambda tile: _quantized_interval(layer, inputs, tile, arithmetic)
    return lambda tile: _after_epilogue(layer, sums_interval(layer, inputs, tile, arithmetic)[0], arithmetic)


def reference_tensors(network: Network, arithmetic: Arithmetic, last_layer: int) -> list[Bounded]:
    """The input, and the whole output of each layer up to this one."""
    reference = _Reference(network, arithmetic)
    tensors = [reference.input()]
    for number, sources in enumerate(network.sources[:last_layer], 1):
        inputs = [tensors[source] for source in sources]
        tensors.append(reference.output(number, inputs, Tile.whole(network.infos[number].shape)))
    return tensors


def small_tiles(region: Tile) -> Tiling:
    """Cut a region into tiles that are small enough for the many float64 arrays that go into each value."""
    min_heights = [64 if len(region) == 4 else 8] * (len(region) - 3)
    return Tiling(region, tile_shape(region.shape, 2**17, least=(1, region.shape[1], *min_heights)))


class _Reference:
    """It computes one layer's output after another, and keeps their radii from growing without limit."""

    def __init__(self, network: Network, arithmetic: Arithmetic) -> None:
        self.network = network
        self.arithmetic = arithmetic
        self.max_uncertainty = _MAX_UNCERTAINTY
        """The limit of the mean radius, as a share of the mean value. A layer that really is less certain raises it."""

    def input(self) -> Bounded:
        network = self.network
        if network.input.scaling is None:
            return Bounded(network.x)
        _, mean, std = network.input.scaling
        x = network.input.view(network.layout, FLOAT64)
        share = 4 * self.arithmetic.epsilon
        cancelled = np.abs(mean).max() / np.abs(std).min()
        return Bounded(x, mapped(x, lambda values: share * (finite_abs(values) + cancelled), FLOAT64))

    def output(self, number: int, inputs: list[Bounded], region: Tile) -> Bounded:
        layer = self.network.layers[number - 1]
        compute = self._quantized_output if _is_bit_exact(layer) else self._float_output
        values, radii = compute(layer, inputs, region)
        shape = layer.output.shape
        return Bounded(placed(values, region, shape), placed(radii, region, shape) if radii.any() else None)

    def _quantized_output(self, layer: Layer, inputs: list[Bounded], region: Tile) -> tuple[Array, Array]:
        """The values and radii of a layer that makes or reads quantised values."""
        interval = _quantized_interval(layer, inputs, region, self.arithmetic)
        radii = interval.tolerance
        mean_value = finite_abs(interval.values).mean()
        if layer.output.dtype.kind == "f":  # The float layers that follow must not shrink an uncertain step.
            self._allow(16 * radii.mean() / mean_value if mean_value else np.inf)
        elif radii.mean() > _MAX_UNCERTAIN_STEPS:
            radii = np.ceil(radii * (_MAX_UNCERTAIN_STEPS / radii.mean()))
        return interval.values, radii

    def _float_output(self, layer: Layer, inputs: list[Bounded], region: Tile) -> tuple[Array, Array]:
        """The values and radii of any other layer."""
        arithmetic = self.arithmetic
        values = allocate_anywhere(region.shape, FLOAT64)
        radii = allocate_anywhere(region.shape, FLOAT64)

        def fill_tile(tile: Tile, scratch: Scratch) -> list[float]:
            sums, rounding_error = sums_interval(layer, inputs, tile, arithmetic)
            interval = _after_epilogue(layer, sums, arithmetic)
            place = tile.within(region)
            values[place] = interval.values
            radii[place] = interval.tolerance
            cancelled = layer.epilogue.activation.cancelled(sums.values)
            measured = sums.values, rounding_error, cancelled, interval.values, radii[place]
            return [float(finite_abs(array).mean()) for array in measured]

        tile_means: list[list[float]] = []
        workers.run(small_tiles(region), fill_tile, tile_means.append, worker_bytes=2**25)
        mean_sum, mean_rounding_error, mean_cancelled, mean_value, mean_radius = np.mean(tile_means, 0).tolist()

        if layer.output.dtype.kind == "f":
            self._allow(8 * arithmetic.output_epsilon(layer))
        else:
            if layer.types.exact:
                np.floor(radii, out=radii)
            else:
                # A value that rounds the other way is off by all of its radius, where others are by a small part.
                radii *= 2
            if mean_radius and radii.any():
                self._allow(2 / mean_value if mean_value else np.inf)
        # Where the sums or the activation's formula cancel, what is left really is that uncertain.
        activation_error = 2 * arithmetic.epsilon * mean_cancelled
        for error, size in ((mean_rounding_error, mean_sum), (activation_error, mean_value)):
            if error > self.max_uncertainty * size / 4:
                self.max_uncertainty = 4 * error / size if size else np.inf
        if mean_value and mean_radius > self.max_uncertainty * mean_value:
            radii *= self.max_uncertainty * mean_value / mean_radius
        return values, radii

    def _allow(self, uncertainty: float) -> None:
        self.max_uncertainty = max(self.max_uncertainty, uncertainty)


def _is_bit_exact(layer: Layer) -> bool:
    """Whether the layer's arithmetic is defined to the bit, as that of a quantised layer is."""
    return bool(layer.epilogue.requantization) or layer.epilogue.is_definite


def _are_exact(inputs: list[Bounded]) -> bool:
    return all(tensor.radius is None for tensor in inputs)


# Float layers.


def sums_interval(layer: Layer, inputs: list[Bounded], tile: Tile, arithmetic: Arithmetic) -> tuple[Interval, Array]:
    """The interval of the values before the activation, and the part of its radius that this layer itself adds."""
    xs = [tensor.values for tensor in inputs]
    epsilon = arithmetic.epsilon
    values = _float64_sums(layer, np.asarray, np.asarray, xs, tile)
    abs_xs: list[Readable] = [mapped(x, _abs_or_missing if layer.input.missing else finite_abs, FLOAT64) for x in xs]
    abs_sums = finite_abs(_float64_sums(layer, np.abs, finite_abs, abs_xs, tile))
    if arithmetic.loop_order and has_long_sums(layer):
        values, _ = _loop_sums(layer, xs[0], tile, arithmetic.dtype, arithmetic.loop_order)

    # Errors mostly cancel. Among similar terms they all lean one way, and the sum drifts.
    drift = min(epsilon * layer.reduction.length / 4, MAX_DRIFT)
    rounding_error = 2 * epsilon * abs_sums + drift * finite_abs(values)
    if layer.input.missing:  # Two sums are divided, and each has its own error.
        rounding_error *= 3
    if arithmetic.follows_loops and has_long_sums(layer):
        rounding_error += _loop_error(layer, xs[0], tile, values, arithmetic.dtype)
    output_epsilon = arithmetic.output_epsilon(layer)
    if output_epsilon > epsilon and layer.epilogue.activation.name != LINEAR.name:
        rounding_error += output_epsilon * finite_abs(values)  # The sums may be stored before they are activated.
    if layer.types.exact:  # Integer sums that their type can hold need no rounding, so being off by one is a bug.
        np.minimum(rounding_error, 0.25, out=rounding_error, where=abs_sums <= 2 / epsilon)
    radius = rounding_error + _inherited_error(layer, inputs, tile)
    return Interval(values, values - radius, values + radius, abs_sums), rounding_error


def _abs_or_missing(values: Array) -> Array:
    """Absolute values as `finite_abs` gives them, except that a missing cell stays missing."""
    return np.where(np.isnan(values), np.nan, finite_abs(values))


def _after_epilogue(layer: Layer, sums: Interval, arithmetic: Arithmetic) -> Interval:
    """Take the sums through the activation and into the result's type."""
    values, low, high = sums.values, sums.low, sums.high
    activation, types = layer.epilogue.activation, layer.types
    if activation.name != LINEAR.name:
        values = activation.forward(values)
        low, high = activation.reach(low, high)
        error = _activation_error(activation, sums.values, values, arithmetic)
        low = np.minimum(low, values) - error
        high = np.maximum(high, values) + error

    if layer.output.dtype.kind == "f":
        error = 2 * arithmetic.output_epsilon(layer) * finite_abs(values)
        error += float(np.finfo(layer.output.dtype).smallest_subnormal)
        # Some processors and libraries flush subnormal numbers to zero.
        error += 4 * float(np.finfo(arithmetic.dtype).smallest_normal)
        return Interval(values, low - error, high + error, sums.abs_sums)

    interval = Interval(values, low, high, sums.abs_sums)
    if not types.exact:
        weights = layer.parameters.weights
        ties_are_exact = weights is None or is_integer_valued(weights.values * 2.0**16)
        interval = interval.rounded(ROUNDINGS[types.rounding].of_floats, exact_at=0.5 if ties_are_exact else None)
    if types.overflow == "saturate":
        bottom, top = map(float, types.word.extent)
        return interval.mapped(lambda values: values.clip(bottom, top))
    if types.overflow == "wrap":
        return interval.wrapped(types.word)
    return interval


def _activation_error(activation: Activation, z: Array, values: Array, arithmetic: Arithmetic) -> Array:
    """How far libraries may differ in `values = activation(z)`, because of the last bits of exp and erf."""
    return arithmetic.epsilon * (8 * finite_abs(values) + 2 * finite_abs(activation.cancelled(z)))


def _float64_sums(
    layer: Layer, change_factors: Function, change_offsets: Function, xs: list[Readable], tile: Tile
) -> Array:
    """The sums with their bias, after the layer's numbers have been changed as by `in_float64`."""
    changed = in_float64(layer, change_factors, change_offsets)
    return changed.epilogue.add_bias(changed.sums(xs, tile), tile)


def _inherited_error(layer: Layer, inputs: list[Bounded], tile: Tile) -> Array | float:
    """How far the errors of the inputs move the sums.

    Independent errors add up as squares. Their worst case would grow far faster than any real error does.
    """
    if _are_exact(inputs):
        return 0
    if layer.reduction.operation == "product":
        zero = np.zeros((1,) * len(tile))
        radii = operands(layer, [zero if tensor.radius is None else tensor.radius for tensor in inputs], tile)
        slopes = product_slopes(layer, [tensor.values for tensor in inputs], tile)
        error = sum(np.abs(slope) * radius for slope, radius in zip(slopes, radii, strict=False))
        return finite_abs(np.asarray(error))
    if layer.reduction.operation == "median":  # No cell's error can move it further than the largest does.
        layer = layer.replace(reduction=layer.reduction._replace(operation="max"))
    variances: list[Readable] = [
        np.broadcast_to(0.0, values.shape) if radius is None else mapped(radius, np.square, FLOAT64)
        for values, radius in inputs
    ]
    return finite_abs(np.sqrt(_float64_sums(layer, _variance_weights, np.zeros_like, variances, tile)))


def _variance_weights(weights: Array) -> Array:
    """The squares of the weights, by which they pass on the squares of errors.

    A filter that averages does not damp an error which all its inputs share, so it keeps its whole gain.
    """
    within_filter = tuple(range(1, weights.ndim))
    squares = np.square(weights)
    gain = weights.sum(within_filter, keepdims=True)
    abs_sum = np.abs(weights).sum(within_filter, keepdims=True)
    power = squares.sum(within_filter, keepdims=True)
    averages = (np.abs(gain) > abs_sum / 2) & (gain**2 > power)
    return squares * np.divide(gain**2, power, out=np.ones_like(power), where=averages)


# Quantised layers. Each `_extremes` function gives outputs between which all correct ones lie.


def _quantized_interval(layer: Layer, inputs: list[Bounded], tile: Tile, arithmetic: Arithmetic) -> Interval:
    """An integer layer adds no rounding error of its own, but passes on what is uncertain in its inputs."""
    epilogue = layer.epilogue
    values = _forward(layer, [tensor.values for tensor in inputs], tile)
    form = epilogue.float_form
    is_lookup_table = form is not None and form.function.clamp is None
    may_use_floats = layer.description.may_use_floats
    if not (is_lookup_table or may_use_floats) and _are_exact(inputs):
        return Interval.exactly(values).widened(epilogue.slack)

    input_bounds = [_bounds(tensor, info) for tensor, info in zip(inputs, layer.inputs, strict=True)]
    if form and is_lookup_table:
        extremes = _extremes_of_table(layer, form, input_bounds[0], tile, arithmetic)
    elif _are_exact(inputs):
        extremes = []
    elif epilogue.requantization and layer.parameters.weights is not None:
        extremes = _extremes_of_weighted_sums(layer, epilogue.requantization, inputs, tile)
    else:  # The other layers rise or fall with each input, so their extremes are at the corners.
        corners = product(*input_bounds) if len(input_bounds) == 2 else zip(*input_bounds, strict=True)
        extremes = [_forward(layer, list(corner), tile) for corner in corners]
    if may_use_floats and not is_lookup_table:
        extremes += _extremes_in_float32(layer, inputs, tile)
    low = np.minimum.reduce([values, *extremes])
    high = np.maximum.reduce([values, *extremes])
    return Interval(values.astype(FLOAT64), low.astype(FLOAT64), high.astype(FLOAT64), slack=epilogue.slack)


def _extremes_of_table(
    layer: Layer, form: FloatForm, input_bounds: Sequence[Readable], tile: Tile, arithmetic: Arithmetic
) -> list[Array]:
    """A runtime fills its table with its own exp or tanh, so an entry that is near a tie may round either way."""
    x_low, x_high = (
        form.dequantize(operands(layer, _in_input_types(layer, [x]), tile)).astype(FLOAT64) for x in input_bounds
    )
    low, high = form.function.reach(x_low, x_high)
    is_zero = (x_low == 0) & (x_high == 0)  # All libraries agree there, and a sigmoid's 1/2 is often a tie.
    error = np.where(is_zero, 0, _activation_error(form.function, x_low, high, arithmetic))
    return [form.quantize(bound).clip(*layer.output.word.extent) for bound in (low - error, high + error)]


def _extremes_in_float32(layer: Layer, inputs: list[Bounded], tile: Tile) -> list[Array]:
    """Where a runtime computes an integer layer in float32, a value that is near a tie may round either way."""
    epilogue, word = layer.epilogue, layer.output.word
    xs = _in_input_types(layer, [tensor.values for tensor in inputs])
    epsilon = epsilon_of(FLOAT32)
    error: Array | float = 4 * epsilon * 2**word.bits
    if form := epilogue.float_form:
        assert form.output_scale is not None
        unrounded = form.dequantize(operands(layer, xs, tile)).astype(FLOAT64) / form.output_scale
        zero_point = int(form.output_zero)
    else:
        assert epilogue.requantization is not None
        totals = accumulators(layer, xs, tile)
        factor = along_channels(epilogue.requantization.factor.float64[tile.slices[1]], totals)
        unrounded = totals * factor
        zero_point = epilogue.requantization.zero
        if layer.parameters.weights is not None:
            abs_x = mapped(xs[0], lambda cells: np.abs(cells.astype(FLOAT64) - layer.input_zeros[0]), FLOAT64)
            abs_sums = _float64_sums(layer.replace(input_zeros=[0]), np.abs, np.abs, [abs_x], tile)
            error = 2 * epsilon * factor * abs_sums
    return [(np.rint(bound) + zero_point).clip(*word.extent) for bound in (unrounded - error, unrounded + error)]


def _extremes_of_weighted_sums(
    layer: Layer, requantization: Requantization, inputs: list[Bounded], tile: Tile
) -> list[Array]:
    totals = accumulators(layer, _in_input_types(layer, [inputs[0].values]), tile)
    radius = np.ceil(_inherited_error(layer.replace(input_zeros=[0]), inputs, tile)).astype(np.int64)
    return [
        requantization.activated(bound, tile.slices[1], None).clip(*requantization.word.extent).astype(FLOAT64)
        for bound in (totals - radius, totals + radius)
    ]


def _forward(layer: Layer, xs: list[Readable], tile: Tile) -> Array:
    values = np.empty(tile.shape, layer.output.dtype)
    forward(layer, _in_input_types(layer, xs), values, tile)
    return values


def _in_input_types(layer: Layer, xs: list[Readable]) -> list[Readable]:
    """Convert the reference's tensors to the types that the layer was made for."""
    dtypes = (info.dtype for info in layer.inputs)
    return [mapped(x, partial(np.asarray, dtype=dtype), dtype) for x, dtype in zip(xs, dtypes, strict=True)]


def _bounds(tensor: Bounded, info: ArrayInfo) -> tuple[Readable, Readable]:
    """The least and the greatest that each value could be."""
    values, radius = tensor
    if radius is None:
        return values, values

    def moved(sign: int, tile: Tile) -> Array:
        if info.dtype.kind == "f":
            return values[tile.slices] + sign * radius[tile.slices]
        return (values[tile.slices] + sign * np.floor(radius[tile.slices])).clip(*map(float, info.extent))

    low, high = (by_tile(values.shape, FLOAT64, memory_order(values), partial(moved, sign)) for sign in (-1, 1))
    return low, high


# Sums as a plain loop makes them: one term after another, into one accumulator.


def has_long_sums(layer: Layer) -> bool:
    """Whether the layer has so many float terms in a window that the order of adding them matters."""
    sums_windows = layer.reduction.operation in ("dot", "average") and not layer.description.transposed
    is_plain = not (layer.output.extra or layer.input.missing or layer.epilogue.requantization)
    return sums_windows and is_plain and layer.reduction.length > _SHORT_SUM


def _loop_error(layer: Layer, x: Readable, tile: Tile, true_sums: Array, dtype: np.dtype) -> Array:
    """How far plain loops, in any usual order, may stray from the true sums."""
    random_walk = epsilon_of(dtype) * sqrt(layer.reduction.length)
    error = np.zeros(tile.shape)
    for order in LOOP_ORDERS:
        sums, peaks = _loop_sums(layer, x, tile, dtype, order)
        peaks = finite_abs(peaks)
        estimate = random_walk * peaks + 2 * finite_abs(sums - true_sums)
        error = np.maximum(error, np.minimum(estimate, MAX_DRIFT * peaks))
    return error


def _loop_sums(layer: Layer, x: Readable, region: Tile, dtype: np.dtype, order: str) -> tuple[Array, Array]:
    """What a loop in this order gives before the activation, and the size of its largest partial sums."""
    sums = np.empty(region.shape)
    peaks = np.empty(region.shape)
    source = padded_input(layer, x)._replace(dtype=dtype)
    channel_axis = len(layer.geometry) + 1  # The windows are (N, positions..., C, window cells...).
    filters = None if layer.reduction.is_average else engine_filters(layer, dtype)
    per_group = filters.per_group if filters else 1
    max_images, _, *max_sides = tile_shape(region.shape, max(1, _TERMS_AT_ONCE // layer.reduction.length))
    for tile in Tiling(region, (max_images, per_group, *max_sides), per_group):
        cells = windows(*source.patch(filters.inputs_of(tile) if filters else tile, Scratch()))
        images, _, *sides = tile.within(region)
        for channel in tile.channels:
            terms = cells * filters.weights[channel] if filters else cells
            if order == "pixel by pixel":
                terms = np.moveaxis(terms, channel_axis, -1)
            partial_sums = terms.reshape(*terms.shape[:channel_axis], -1).cumsum(-1)
            sums[images, channel][:, *sides] = partial_sums[..., -1]
            peaks[images, channel][:, *sides] = abs(partial_sums).max(-1)
    if layer.reduction.is_average:
        divisors = pooled_input(layer, x).divisors(region, sums.dtype)
        return sums / divisors, peaks / divisors
    return layer.epilogue.add_bias(sums, region), peaks
