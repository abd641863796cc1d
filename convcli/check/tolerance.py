"""How far rounding can move one layer's values in a correct implementation."""

from functools import partial
from math import sqrt
from typing import NamedTuple

import numpy as np

from convcli.check import loops
from convcli.check.span import Span, finite_size
from convcli.engine.arrays import Array, Readable, mapped
from convcli.engine.rounding import ROUNDINGS
from convcli.engine.tiles import Tile
from convcli.layers.activations import LINEAR, Function
from convcli.layers.cell_wise import Multiply
from convcli.layers.layer import Layer
from convcli.layers.numbers import FLOAT32, FLOAT64, is_whole

MOST_DRIFT = 2**-13


class Arithmetic(NamedTuple):
    """How the other result may have been computed."""

    dtype: np.dtype = FLOAT32
    follows_loops: bool = False
    """Measure how large the partial sums of plain loops get. That is slow, and matters only where terms cancel."""
    loop_order: str | None = None
    """Expect what a plain loop in this order gives, in place of the true sums."""


class Bounded(NamedTuple):
    """A tensor of the reference."""

    values: Readable
    radius: Readable | None = None
    """How far each value may be off in a correct implementation."""


def requantized(layer: Layer, inputs: list[Bounded], tile: Tile) -> Span:
    """An integer layer leaves no room for rounding."""
    xs: list[Readable] = [
        mapped(each.values, partial(np.asarray, dtype=info.dtype), info.dtype)
        for each, info in zip(inputs, layer.inputs, strict=True)
    ]
    values = np.empty(tile.shape, layer.output.dtype)
    layer.forward(xs, values, tile)
    return Span.exactly(values).widened(layer.slack)


def sums_of(layer: Layer, inputs: list[Bounded], tile: Tile, arithmetic: Arithmetic) -> tuple[Span, Array]:
    """The values before the activation, in float64; and the part of their tolerance that this layer itself adds."""
    xs, epsilon = [each.values for each in inputs], float(np.finfo(arithmetic.dtype).eps)
    values = _through(layer, np.asarray, np.asarray, xs, tile)
    terms = finite_size(_through(layer, np.abs, finite_size, [mapped(x, finite_size, FLOAT64) for x in xs], tile))
    if arithmetic.loop_order and loops.applies(layer):
        values = loops.plain_sums(layer, xs[0], tile, arithmetic.dtype, arithmetic.loop_order)[0]
    # Errors mostly cancel. Among like terms they all lean one way, and the sum drifts.
    own = 2 * epsilon * terms + min(epsilon * layer.sum_length / 4, MOST_DRIFT) * finite_size(values)
    if arithmetic.follows_loops and loops.applies(layer):
        own += _straying_of_loops(layer, xs[0], tile, values, arithmetic.dtype)
    if layer.output.dtype == np.float16 and layer.activation.name != LINEAR.name:
        own += float(np.finfo(np.float16).eps) * finite_size(
            values
        )  # The sums may be stored before they are activated.
    error = own + _inherited(layer, inputs, tile)
    if layer.types.exact:  # Whole sums that their type can hold need no rounding, so one off is a fault.
        np.minimum(error, 0.25, out=error, where=terms <= 2 / epsilon)
    return Span(values, values - error, values + error, terms), own


def finished(layer: Layer, sums: Span, arithmetic: Arithmetic) -> Span:
    """Through the activation and into the result's type."""
    (values, low, high), activation, theirs = sums[:3], layer.activation, np.finfo(arithmetic.dtype)
    if activation.name != LINEAR.name:
        values, (low, high) = activation.forward(values), activation.reach(low, high)
        # Libraries differ in the last bits of exp and erf.
        error = float(theirs.eps) * (8 * finite_size(values) + 2 * finite_size(activation.cancelled(sums.values)))
        low, high = np.minimum(low, values) - error, np.maximum(high, values) + error
    if layer.output.dtype.kind == "f":
        stored = np.finfo(layer.output.dtype)
        error = 2 * float(stored.eps) * finite_size(values) + float(stored.smallest_subnormal)
        error += float(theirs.smallest_normal)  # Some processors flush smaller numbers to zero.
        low, high = low - error, high + error
    span = Span(values, low, high, sums.terms)
    if layer.output.dtype.kind == "f":
        return span
    return _overflowed(layer, span if layer.types.exact else _rounded(layer, span))


def _through(layer: Layer, weights: Function, constants: Function, xs: list[Readable], tile: Tile) -> Array:
    twin = layer.in_float64(weights, constants)
    return twin.add_bias(twin.sums(xs, tile), tile)


def _straying_of_loops(layer: Layer, x: Readable, tile: Tile, values: Array, dtype: np.dtype) -> Array:
    walk, allowed = float(np.finfo(dtype).eps) * sqrt(layer.sum_length), np.zeros(tile.shape)
    for order in loops.ORDERS:
        sums, peak = loops.plain_sums(layer, x, tile, dtype, order)
        peak = finite_size(peak)
        allowed = np.maximum(allowed, np.minimum(walk * peak + 2 * finite_size(sums - values), MOST_DRIFT * peak))
    return allowed


def _inherited(layer: Layer, inputs: list[Bounded], tile: Tile) -> Array | float:
    """Independent errors add up as squares. Their worst case would grow far faster than any result does."""
    if all(each.radius is None for each in inputs):
        return 0
    if isinstance(layer, Multiply):
        radii = layer.cells(
            [np.zeros((1,) * len(tile)) if each.radius is None else each.radius for each in inputs], tile
        )
        slopes = layer.slopes([each.values for each in inputs], tile)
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


def _rounded(layer: Layer, span: Span) -> Span:
    computes_exactly = layer.weights is None or is_whole(layer.weights.values * 2.0**16)
    return span.rounded(ROUNDINGS[layer.types.rounding].of_floats, 0.5 if computes_exactly else None)


def _overflowed(layer: Layer, span: Span) -> Span:
    if layer.types.overflow == "saturate":
        low, high = map(float, layer.types.word.extent)
        return span.mapped(lambda values: values.clip(low, high))
    return span.wrapped(layer.types.word) if layer.types.overflow == "wrap" else span
