"""How far rounding can move one layer's values in a correct implementation."""

from math import sqrt
from typing import NamedTuple

import numpy as np

from convcli.analysis import loops
from convcli.engine.arrays import Array, Computed, Readable, memory_order
from convcli.engine.tiles import Tile
from convcli.layers import pixels
from convcli.layers.activations import LINEAR, Function
from convcli.layers.convolution import Conv, ConvStep
from convcli.layers.numbers import FLOAT32, FLOAT64, is_whole
from convcli.layers.pooling import PoolStep
from convcli.layers.step import Step

_MOST_DRIFT = 2**-13


class Arithmetic(NamedTuple):
    """How the other result may have been computed."""

    dtype: np.dtype = FLOAT32
    follows_partial_sums: bool = False
    """Find each sum's largest partial sum. That is slow, and the sum itself stands in for it unless terms cancel."""
    loop_order: str | None = None
    """Expect what a plain loop in this order gives, in place of the true sums."""


class Expected(NamedTuple):
    """Our values, and the least and greatest that a correct result could have for each."""

    values: Array
    low: Array
    high: Array
    terms: Array | float = 0
    """The sum of |x * w| behind each value."""
    slack: Array | float = 0
    """A further allowance. It is kept apart, as adding it would round large integers."""

    @property
    def tolerance(self) -> Array:
        if self.low is self.high:
            return np.broadcast_to(finite_size(np.asarray(self.slack)), self.values.shape)
        return finite_size(np.maximum(self.high - self.values, self.values - self.low) + self.slack)


class Sums(NamedTuple):
    """A layer's values before its activation."""

    values: Array
    terms: Array
    rounding: Array
    """What this layer's own arithmetic can add."""
    inherited: Array | float
    """What the uncertainty of its input can add."""


class Rounding:
    """One step in float64, with the error of each value."""

    def __init__(self, step: Step, arithmetic: Arithmetic) -> None:
        assert isinstance(step, ConvStep | PoolStep)
        self.step: ConvStep | PoolStep = step
        self.arithmetic, self.type = arithmetic, np.finfo(arithmetic.dtype)
        self.activation = step.layer.activation if isinstance(step, ConvStep) else LINEAR
        self.length = loops.sum_length(step)
        self._linear = _rebound(step, _unchanged, _unchanged, has_alpha=True)
        self._absolute = _rebound(step, np.abs, finite_size, has_alpha=step.alpha == "weighted")
        self._squared: Step | None = None

    def sums(self, x: Readable, radius: Readable | None, tile: Tile) -> Sums:
        """`radius` is how far each cell of `x` may be off."""
        values = self._linear.forward(x, tile)
        terms = finite_size(self._absolute.forward(self._seen(x, finite_size), tile))
        if self.arithmetic.loop_order and loops.applies(self.step):
            values = loops.plain_sums(self.step, x, tile, self.arithmetic.dtype, self.arithmetic.loop_order)[0]
        peak = finite_size(values)
        if self.arithmetic.follows_partial_sums and loops.applies(self.step):
            for order in loops.ORDERS:
                peak = np.maximum(peak, finite_size(loops.plain_sums(self.step, x, tile, FLOAT64, order)[1]))
        # Errors add up like a random walk, except among like terms, where they all lean one way and the sum drifts.
        walk = float(self.type.eps) * min(3 + sqrt(self.length) / 2, 16)
        drift = min(float(self.type.eps) * self.length / 4, _MOST_DRIFT)
        return Sums(values, terms, walk * terms + drift * peak, self._inherited(radius, tile))

    def finished(self, sums: Sums) -> Expected:
        """Through the activation and into the result's type."""
        error = sums.rounding + sums.inherited
        if self.step.types.exact:  # Whole sums that their type can hold need no rounding, so one off is a fault.
            np.minimum(error, 0.25, out=error, where=sums.terms <= 2 / self.type.eps)
        values, low, high = sums.values, sums.values - error, sums.values + error
        if self.activation is not LINEAR:
            colours = (slice(None), slice(self.step.output.colours))
            values = values.copy()
            values[colours], low[colours], high[colours] = self._activated(values[colours], low[colours], high[colours])
        result = self.step.output.dtype
        if result.kind == "f":
            stored = np.finfo(result)
            error = 2 * float(stored.eps) * finite_size(values) + float(stored.smallest_subnormal)
            error += float(self.type.smallest_normal)  # Some processors flush smaller numbers to zero.
            return Expected(values, low - error, high + error, sums.terms)
        if self.step.types.exact:
            return Expected(values, low, high, sums.terms)
        return self._rounded(Expected(values, low, high, sums.terms))

    def _activated(self, z: Array, low: Array, high: Array) -> tuple[Array, Array, Array]:
        values = self.activation.forward(z)
        low, high = self.activation.reach(low, high)
        # Libraries differ in the last bits of exp and erf.
        error = float(self.type.eps) * (8 * finite_size(values) + 2 * finite_size(self.activation.cancelled(z)))
        return values, np.minimum(low, values) - error, np.maximum(high, values) + error

    def _rounded(self, found: Expected) -> Expected:
        """A value near a half may go either way, but a half that is computed exactly goes to the even side."""
        values, low, high = (np.rint(each) for each in found[:3])
        if not isinstance(self.step, ConvStep) or is_whole(self.step.kernels * 2.0**16):
            exact_half = (np.abs(found.values - values) == 0.5) & (found.high - found.low < 2**-6)
            low, high = np.where(exact_half, values, low), np.where(exact_half, values, high)
        return Expected(values, low, high, found.terms)

    def _inherited(self, radius: Readable | None, tile: Tile) -> Array | float:
        """Independent errors add up as squares. Their worst case would grow far faster than any result does."""
        if radius is None:
            return 0
        self._squared = self._squared or _rebound(self.step, _squared, np.zeros_like, has_alpha=False)
        return finite_size(np.sqrt(self._squared.forward(self._seen(radius, np.square), tile)))

    def _seen(self, x: Readable, change: Function) -> Computed:
        x = pixels.without_alpha(x) if self.step.alpha == "dropped" else x
        return Computed(x.shape, FLOAT64, memory_order(x), lambda index: change(x[index].astype(FLOAT64, copy=False)))


def finite_size(values: Array) -> Array:
    """Absolute values, with 0 for NaN and infinity, which must be matched as they are."""
    size = np.abs(values, dtype=FLOAT64)
    return size if np.isfinite(size.max()) else np.nan_to_num(size, posinf=0)


def _unchanged(values: Array) -> Array:
    return values


def _rebound(step: ConvStep | PoolStep, weights: Function, constants: Function, has_alpha: bool) -> Step:
    """The step in float64 and without its activation, with changes to its weights and to its bias and pad value."""
    window, signal = step.layer.window, step.input._replace(dtype=FLOAT64)
    if window.border.value is not None:
        window = window._replace(border=window.border._replace(value=float(constants(np.array(window.border.value)))))
    if not has_alpha:
        channels = signal.colours if step.alpha == "dropped" else signal.shape[1]
        signal = signal._replace(shape=(signal.shape[0], channels, *signal.shape[2:]), opaque=0)
    if isinstance(step, PoolStep):
        return step.layer._replace(window=window, dtype=None).bind(signal)
    kernels, bias = weights(step.kernels.astype(FLOAT64)), None
    if step.bias is not None:
        bias = np.zeros(signal.colours if step.per_channel else step.filters)
        bias[: len(step.bias)] = constants(step.bias.astype(FLOAT64))
    kernel = kernels[0, 0] if step.per_channel else kernels
    return Conv(kernel, bias, window, groups=step.layer.groups, kernel_layout="oihw").bind(signal)


def _squared(kernels: Array) -> Array:
    """A filter that averages does not damp an error which all its inputs share, so it keeps its whole gain."""
    squares = np.square(kernels)
    gain, size, power = (each.sum((1, 2, 3), keepdims=True) for each in (kernels, np.abs(kernels), squares))
    averages = (np.abs(gain) > size / 2) & (gain**2 > power)
    return squares * np.divide(gain**2, power, out=np.ones_like(power), where=averages)
