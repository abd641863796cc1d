"""How far rounding can move one layer's values in a correct implementation."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from math import sqrt
from typing import NamedTuple

import numpy as np

from convcli.check.interval import Interval, finite_size
from convcli.engine.arrays import Array, Readable, Scratch, along_channels, by_tile, mapped, memory_order
from convcli.engine.rounding import ROUNDINGS, Requantization
from convcli.engine.tiles import Tile, Tiling, tile_shape
from convcli.im2col import windows
from convcli.layers.activations import LINEAR, Activation, Function
from convcli.layers.conv import Conv, engine_filters, weights_of
from convcli.layers.dtypes import FLOAT32, FLOAT64, is_integer_valued
from convcli.layers.elementwise import Multiply, operands, product_slopes
from convcli.layers.layer import Layer, forward, in_float64
from convcli.layers.pool import Pool, pooled_input
from convcli.layers.quantizing import FloatForm
from convcli.layers.records import ArrayInfo
from convcli.layers.sliding import padded_input

MOST_DRIFT = 2**-13


class Arithmetic(NamedTuple):
    """How the other result may have been computed."""

    dtype: np.dtype = FLOAT32
    stored_epsilon: float = 0
    """That of a coarser type in which they store each layer's values."""
    follows_loops: bool = False
    """Measure how large the partial sums of plain loops get. That is slow, and matters only where terms cancel."""
    loop_order: str | None = None
    """Expect what a plain loop in this order gives, in place of the true sums."""

    def epsilon_of(self, layer: Layer) -> float:
        """That of the layer's output, as they store it."""
        dtype = layer.output.dtype
        return max(self.stored_epsilon, float(np.finfo(dtype).eps) if dtype.kind == "f" else 0)


class Bounded(NamedTuple):
    """A tensor of the reference."""

    values: Readable
    radius: Readable | None = None
    """How far each value may be off in a correct implementation."""


def requantized(layer: Layer, inputs: list[Bounded], tile: Tile, arithmetic: Arithmetic) -> Interval:
    """An integer layer adds no rounding error of its own, but passes on what is uncertain in its inputs."""
    values = _forward(layer, [each.values for each in inputs], tile)
    form = layer.epilogue.float_form
    is_table = form is not None and form.function.clamp is None
    may_use_floats = layer.description.may_use_floats
    if not (is_table or may_use_floats) and all(each.radius is None for each in inputs):
        return Interval.exactly(values).widened(layer.epilogue.slack)
    ranges = [_ends(each, info) for each, info in zip(inputs, layer.inputs, strict=True)]
    if form and is_table:
        ends = _ends_of_table(layer, form, ranges[0], tile, arithmetic)
    elif all(each.radius is None for each in inputs):
        ends = []
    elif layer.epilogue.requantization and layer.parameters.weights is not None:
        ends = _ends_of_weighted_sums(layer, layer.epilogue.requantization, inputs, tile)
    else:  # The other layers rise or fall with each input, so their extremes are at the corners.
        corners = product(*ranges) if len(ranges) == 2 else zip(*ranges, strict=True)
        ends = [_forward(layer, list(corner), tile) for corner in corners]
    if may_use_floats and not is_table:
        ends += _ends_in_floats(layer, inputs, tile)
    low, high = np.minimum.reduce([values, *ends]), np.maximum.reduce([values, *ends])
    return Interval(values.astype(FLOAT64), low.astype(FLOAT64), high.astype(FLOAT64), slack=layer.epilogue.slack)


def _forward(layer: Layer, xs: list[Readable], tile: Tile) -> Array:
    values = np.empty(tile.shape, layer.output.dtype)
    forward(layer, _in_own_types(layer, xs), values, tile)
    return values


def _in_own_types(layer: Layer, xs: list[Readable]) -> list[Readable]:
    dtypes = (info.dtype for info in layer.inputs)
    return [mapped(x, partial(np.asarray, dtype=dtype), dtype) for x, dtype in zip(xs, dtypes, strict=True)]


def _ends(tensor: Bounded, info: ArrayInfo) -> tuple[Readable, Readable]:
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


def _ends_of_table(
    layer: Layer, form: FloatForm, ends: Sequence[Readable], tile: Tile, arithmetic: Arithmetic
) -> list[Array]:
    """A runtime fills its table with its own exp or tanh, so an entry that is near a tie may round either way."""
    low, high = (form.dequantize(operands(layer, _in_own_types(layer, [x]), tile)).astype(FLOAT64) for x in ends)
    least, greatest = form.function.reach(low, high)
    is_exact = (low == 0) & (high == 0)  # All libraries agree there, and a sigmoid's 1/2 is often a tie.
    error = np.where(is_exact, 0, _activation_error(form.function, low, greatest, arithmetic))
    return [form.quantize(end).clip(*layer.output.word.extent) for end in (least - error, greatest + error)]


def _ends_in_floats(layer: Layer, inputs: list[Bounded], tile: Tile) -> list[Array]:
    """Where a runtime computes an integer layer in float32, a value that is near a tie may round either way."""
    xs, epsilon = _in_own_types(layer, [each.values for each in inputs]), float(np.finfo(FLOAT32).eps)
    error: Array | float = 4 * epsilon * 2**layer.output.word.bits
    if form := layer.epilogue.float_form:
        assert form.output_scale is not None
        steps = form.dequantize(operands(layer, xs, tile)).astype(FLOAT64) / form.output_scale
        zero = int(form.output_zero)
    else:
        assert layer.epilogue.requantization is not None
        totals, zero = layer.epilogue.accumulators(layer.sums(xs, tile), tile), layer.epilogue.requantization.zero
        factor = along_channels(layer.epilogue.requantization.factor.float64[tile.slices[1]], totals)
        steps = totals * factor
        if layer.parameters.weights is not None:
            sizes = mapped(xs[0], lambda cells: np.abs(cells.astype(FLOAT64) - layer.input_zeros[0]), FLOAT64)
            error = 2 * epsilon * factor * _through(layer.replace(input_zeros=[0]), np.abs, np.abs, [sizes], tile)
    return [(np.rint(steps + sign * error) + zero).clip(*layer.output.word.extent) for sign in (-1, 1)]


def _ends_of_weighted_sums(layer: Layer, how: Requantization, inputs: list[Bounded], tile: Tile) -> list[Array]:
    totals = layer.epilogue.accumulators(layer.sums(_in_own_types(layer, [inputs[0].values]), tile), tile)
    radius = np.ceil(_inherited(layer.replace(input_zeros=[0]), inputs, tile)).astype(np.int64)
    ends = [how.activated(totals + sign * radius, tile.slices[1], None) for sign in (-1, 1)]
    return [end.clip(*how.word.extent).astype(FLOAT64) for end in ends]


def sums_of(layer: Layer, inputs: list[Bounded], tile: Tile, arithmetic: Arithmetic) -> tuple[Interval, Array]:
    """The values before the activation, in float64; and the part of their tolerance that this layer itself adds."""
    xs, epsilon = [each.values for each in inputs], float(np.finfo(arithmetic.dtype).eps)
    values = _through(layer, np.asarray, np.asarray, xs, tile)
    terms = finite_size(_through(layer, np.abs, finite_size, [mapped(x, finite_size, FLOAT64) for x in xs], tile))
    if arithmetic.loop_order and applies(layer):
        values = plain_sums(layer, xs[0], tile, arithmetic.dtype, arithmetic.loop_order)[0]
    # Errors mostly cancel. Among like terms they all lean one way, and the sum drifts.
    own = 2 * epsilon * terms + min(epsilon * layer.reduction.length / 4, MOST_DRIFT) * finite_size(values)
    if arithmetic.follows_loops and applies(layer):
        own += _straying_of_loops(layer, xs[0], tile, values, arithmetic.dtype)
    if arithmetic.epsilon_of(layer) > epsilon and layer.epilogue.activation.name != LINEAR.name:
        own += arithmetic.epsilon_of(layer) * finite_size(values)  # The sums may be stored before they are activated.
    if layer.types.exact:  # Whole sums that their type can hold need no rounding, so one off is a fault.
        np.minimum(own, 0.25, out=own, where=terms <= 2 / epsilon)
    error = own + _inherited(layer, inputs, tile)
    return Interval(values, values - error, values + error, terms), own


def finished(layer: Layer, sums: Interval, arithmetic: Arithmetic) -> Interval:
    """Through the activation and into the result's type."""
    (values, low, high), activation, theirs = sums[:3], layer.epilogue.activation, np.finfo(arithmetic.dtype)
    if activation.name != LINEAR.name:
        values, (low, high) = activation.forward(values), activation.reach(low, high)
        error = _activation_error(activation, sums.values, values, arithmetic)
        low, high = np.minimum(low, values) - error, np.maximum(high, values) + error
    if layer.output.dtype.kind == "f":
        stored = np.finfo(layer.output.dtype)
        error = 2 * arithmetic.epsilon_of(layer) * finite_size(values) + float(stored.smallest_subnormal)
        error += 4 * float(theirs.smallest_normal)  # Some processors and libraries flush such numbers to zero.
        low, high = low - error, high + error
    interval = Interval(values, low, high, sums.terms)
    if layer.output.dtype.kind == "f":
        return interval
    return _overflowed(layer, interval if layer.types.exact else _rounded(layer, interval))


def _activation_error(activation: Activation, z: Array, values: Array, arithmetic: Arithmetic) -> Array:
    """Libraries differ in the last bits of exp and erf."""
    epsilon = float(np.finfo(arithmetic.dtype).eps)
    return epsilon * (8 * finite_size(values) + 2 * finite_size(activation.cancelled(z)))


def _through(layer: Layer, weights: Function, constants: Function, xs: list[Readable], tile: Tile) -> Array:
    twin = in_float64(layer, weights, constants)
    return twin.epilogue.add_bias(twin.sums(xs, tile), tile)


def _straying_of_loops(layer: Layer, x: Readable, tile: Tile, values: Array, dtype: np.dtype) -> Array:
    walk, allowed = float(np.finfo(dtype).eps) * sqrt(layer.reduction.length), np.zeros(tile.shape)
    for order in ORDERS:
        sums, peak = plain_sums(layer, x, tile, dtype, order)
        peak = finite_size(peak)
        allowed = np.maximum(allowed, np.minimum(walk * peak + 2 * finite_size(sums - values), MOST_DRIFT * peak))
    return allowed


def _inherited(layer: Layer, inputs: list[Bounded], tile: Tile) -> Array | float:
    """Independent errors add up as squares. Their worst case would grow far faster than any result does."""
    if all(each.radius is None for each in inputs):
        return 0
    if isinstance(layer, Multiply):
        radii = operands(
            layer, [np.zeros((1,) * len(tile)) if each.radius is None else each.radius for each in inputs], tile
        )
        slopes = product_slopes(layer, [each.values for each in inputs], tile)
        return finite_size(
            np.asarray(sum(np.abs(slope) * radius for slope, radius in zip(slopes, radii, strict=False)))
        )
    squares: list[Readable] = [
        np.broadcast_to(0.0, each.values.shape) if each.radius is None else mapped(each.radius, np.square, FLOAT64)
        for each in inputs
    ]
    return finite_size(np.sqrt(_through(layer, _squared, np.zeros_like, squares, tile)))


def _squared(weights: Array) -> Array:
    """A filter that averages does not damp an error which all its inputs share, so it keeps its whole gain."""
    squares, each_filter = np.square(weights), tuple(range(1, weights.ndim))
    gain, size, power = (each.sum(each_filter, keepdims=True) for each in (weights, np.abs(weights), squares))
    averages = (np.abs(gain) > size / 2) & (gain**2 > power)
    return squares * np.divide(gain**2, power, out=np.ones_like(power), where=averages)


def _rounded(layer: Layer, interval: Interval) -> Interval:
    computes_exactly = layer.parameters.weights is None or is_integer_valued(weights_of(layer).values * 2.0**16)
    return interval.rounded(ROUNDINGS[layer.types.rounding].of_floats, 0.5 if computes_exactly else None)


def _overflowed(layer: Layer, interval: Interval) -> Interval:
    if layer.types.overflow == "saturate":
        low, high = map(float, layer.types.word.extent)
        return interval.mapped(lambda values: values.clip(low, high))
    return interval.wrapped(layer.types.word) if layer.types.overflow == "wrap" else interval


# Sums as a plain loop makes them: one term after another, into one accumulator.


ORDERS = ("channel by channel", "pixel by pixel")
_TERMS_AT_ONCE = 2**20
_SHORT_SUM = 8  # Up to here, no order of adding strays past the usual tolerance.


def applies(layer: Layer) -> bool:
    is_plain = isinstance(layer, Conv | Pool) and not layer.description.transposed and not layer.output.extra
    return is_plain and not layer.epilogue.requantization and layer.reduction.length > _SHORT_SUM


def plain_sums(layer: Layer, x: Readable, region: Tile, dtype: np.dtype, order: str) -> Array:
    """The values before the activation and, beside them, the size of their largest partial sums."""
    assert isinstance(layer, Conv | Pool)
    found, source, rank = (
        np.empty((2, *region.shape)),
        padded_input(layer, x)._replace(dtype=dtype),
        len(layer.geometry),
    )
    sums, peaks = found
    filters = engine_filters(layer, dtype) if isinstance(layer, Conv) else None
    per_group = filters.per_group if filters else 1
    most = tile_shape(region.shape, max(1, _TERMS_AT_ONCE // layer.reduction.length))
    for tile in Tiling(region, (most[0], per_group, *most[2:]), per_group):
        cells = windows(*source.patch(filters.inputs_of(tile) if filters else tile, Scratch()))
        images, _, *sides = tile.within(region)
        for channel in tile.channels:
            terms = cells * filters.weights[channel] if filters else cells
            terms = terms if order == ORDERS[0] else np.moveaxis(terms, rank + 1, -1)
            partial = terms.reshape(*terms.shape[: rank + 1], -1).cumsum(-1)
            sums[images, channel][:, *sides], peaks[images, channel][:, *sides] = partial[..., -1], abs(partial).max(-1)
    if isinstance(layer, Pool):
        return found / pooled_input(layer, x).divisors(region, found.dtype)
    layer.epilogue.add_bias(sums, region)
    return found
