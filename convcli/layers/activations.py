"""Keras's activations and their derivatives. At a corner, the derivative is the one that PyTorch uses.

`z` is always an activation's input, with its channels on axis 1. `ACTIVATIONS`, at the end, lists them all.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.layers.named import resolve

Function = Callable[[Array], Array]
Derivative = Callable[[Array, Array], Array]
"""A function from the input `z` and the output's gradient to the gradient of `z`."""
OutputRange = Callable[[Array, Array], tuple[Array, Array]]
"""A function from lower and upper bounds on the input to lower and upper bounds on the output."""

SOFTPLUS_TURNS_LINEAR = 20
"""Above this, PyTorch's softplus returns its input. That counts as correct too."""
_GATE_LIMIT = 1e3
"""Beyond this, every gate is fully open or shut. Clipping `z` here avoids multiplying infinity by zero."""


class Activation(NamedTuple):
    """An activation function, with its derivative and what is needed to bound its rounding errors."""

    forward: Function
    backward: Derivative
    keeps_integers: bool = False
    """It maps integers to integers, so an exact layer stays exact."""
    mixes_channels: bool = False
    whole_channels: bool = False
    """It has to be given all channels at once."""
    name: str = "linear"
    cancelled: Function = np.zeros_like
    """For each `z`, the size of the terms that cancel in the usual formula. Their rounding errors stay behind."""
    custom_reach: OutputRange | None = None
    """This replaces the default `reach`, which is right only for a monotonic function."""
    clamp: tuple[float, float] | None = None
    """The lower and the upper limit, if the activation does nothing but clamp."""
    is_arithmetic: bool = False
    """`forward` uses only arithmetic, `exp`, `clip` and `where`, so it also works on a kernel's float32 vectors."""

    def forward_in_place(self, z: Array) -> Array:
        """Compute `forward`, in place where that is possible. The caller must not use `z` afterwards."""
        if self.clamp is None or z.dtype.kind != "f":
            return self.forward(z)
        # With both limits, clip is several times as fast as maximum.
        return z if self.clamp == (-math.inf, math.inf) else z.clip(*self.clamp, out=z)

    def reach(self, low: Array, high: Array) -> tuple[Array, Array]:
        """Return the smallest and the largest results for inputs from `low` to `high`."""
        if self.custom_reach:
            return self.custom_reach(low, high)
        at_low = self.forward(low)
        at_high = self.forward(high)
        return np.minimum(at_low, at_high), np.maximum(at_low, at_high)


def _pointwise(
    forward: Function, slope: Function, keeps_integers: bool = False, cancelled: Function = np.zeros_like
) -> Activation:
    """Make an activation that treats each value on its own. `slope` is the derivative of `forward`."""

    def backward(z: Array, dout: Array) -> Array:
        return dout * slope(z).astype(dout.dtype, copy=False)

    return Activation(forward, backward, keeps_integers, cancelled=cancelled)


def _gated(gate: Function, gate_slope: Function) -> Activation:
    """Make the activation `z * gate(z)`, such as GELU or SiLU. `gate_slope` is the derivative of `gate`."""

    def slope(z: Array) -> Array:
        clipped = np.clip(z, -_GATE_LIMIT, _GATE_LIMIT)
        return gate(clipped) + clipped * gate_slope(clipped)

    def forward(z: Array) -> Array:
        return np.clip(z, -_GATE_LIMIT, math.inf) * gate(np.clip(z, -_GATE_LIMIT, _GATE_LIMIT))

    @cache
    def argmin() -> float:
        """Return the `z` at which the activation stops falling and starts to rise."""
        z = np.linspace(-2, 0, 20001)
        return float(z[forward(z).argmin()])

    def reach(low: Array, high: Array) -> tuple[Array, Array]:
        return forward(np.clip(argmin(), low, high)), np.maximum(forward(low), forward(high))

    return _pointwise(forward, slope, cancelled=np.abs)._replace(custom_reach=reach)


def _arithmetic(function: Activation) -> Activation:
    return function._replace(is_arithmetic=True)


def _across_channels(
    forward: Function, backward: Derivative, reach: OutputRange, cancelled: Function = np.zeros_like
) -> Activation:
    """Make an activation whose result depends on all channels, such as softmax."""
    return Activation(
        forward, backward, mixes_channels=True, whole_channels=True, cancelled=cancelled, custom_reach=reach
    )


def _sigmoid(z: Array) -> Array:
    return 1 / (1 + np.exp(-z))  # An overflow gives 1 / inf, which is the right answer.


def _sigmoid_slope(z: Array) -> Array:
    small = _sigmoid(-np.abs(z))
    return small * (1 - small)


def _softplus(z: Array) -> Array:
    return np.maximum(z, 0) + np.log1p(np.exp(-np.abs(z)))


def _softplus_reach(low: Array, high: Array) -> tuple[Array, Array]:
    """Bound softplus, allowing for the small term that PyTorch drops above `SOFTPLUS_TURNS_LINEAR`."""
    dropped = 4 * math.exp(-SOFTPLUS_TURNS_LINEAR)  # The 4 is a margin, as later layers take errors to be independent.
    return _softplus(low) - np.where(high > SOFTPLUS_TURNS_LINEAR, dropped, 0.0), _softplus(high)


def _hard_sigmoid(z: Array) -> Array:
    return np.clip(z + 3, 0, 6) / 6


def _hard_sigmoid_slope(z: Array) -> Array:
    return (np.abs(z) < 3) / z.dtype.type(6)


def _log_softmax(z: Array) -> Array:
    shifted = z - z.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def _softmax(z: Array) -> Array:
    powers = np.exp(z - z.max(1, keepdims=True))
    return powers / powers.sum(1, np.float64, keepdims=True).astype(z.dtype)  # The order of adding then does not show.


def _log_softmax_reach(low: Array, high: Array) -> tuple[Array, Array]:
    """Bound log-softmax. A channel's result is smallest where it is low and all the other channels are high."""

    def log_share(z: Array, rivals: Array) -> Array:
        """Return each channel's log-softmax if it holds `z` and the other channels hold `rivals`."""
        log_sum_of_others = np.full_like(rivals, -np.inf)
        log_sum_of_others[:, 1:] = np.logaddexp.accumulate(rivals[:, :-1], axis=1)  # the channels before it
        log_sum_after = np.flip(np.logaddexp.accumulate(np.flip(rivals[:, 1:], 1), axis=1), 1)
        log_sum_of_others[:, :-1] = np.logaddexp(log_sum_of_others[:, :-1], log_sum_after)
        return -np.logaddexp(0, log_sum_of_others - z)

    return log_share(low, high), log_share(high, low)


def _softmax_reach(low: Array, high: Array) -> tuple[Array, Array]:
    log_low, log_high = _log_softmax_reach(low, high)
    return np.exp(log_low), np.exp(log_high)


def _log_softmax_backward(z: Array, dout: Array) -> Array:
    return dout - _softmax(z) * dout.sum(1, keepdims=True)


def _softmax_backward(z: Array, dout: Array) -> Array:
    out = _softmax(z)
    return out * (dout - (dout * out).sum(1, keepdims=True))


def _sparsemax_threshold(z: Array) -> Array:
    """Return the amount to subtract from every channel, so that those which stay positive sum to 1."""
    descending = -np.sort(-z, axis=1)
    counts = np.arange(1, z.shape[1] + 1, dtype=z.dtype).reshape(-1, *[1] * (z.ndim - 2))
    return ((descending.cumsum(1) - 1) / counts).max(1, keepdims=True)


def _sparsemax(z: Array) -> Array:
    shifted = z - z.max(1, keepdims=True)
    return np.maximum(shifted - _sparsemax_threshold(shifted), 0)


def _sparsemax_backward(z: Array, dout: Array) -> Array:
    support = _sparsemax(z) > 0
    mean_over_support = (dout * support).sum(1, keepdims=True) / support.sum(1, dout.dtype, keepdims=True)
    return np.where(support, dout - mean_over_support, 0)


def _sparsemax_reach(low: Array, high: Array) -> tuple[Array, Array]:
    return (low - _sparsemax_threshold(high)).clip(0, 1), (high - _sparsemax_threshold(low)).clip(0, 1)


@cache
def _tail_coefficients(degree: int) -> list[float]:
    """Fit a polynomial to erfc(a) * exp(a * a), and return its coefficients with the highest power first.

    NumPy has no erf. This product is smooth in u = (a - 3) / (a + 3), so a polynomial in u matches it.
    """
    from fractions import Fraction

    from numpy.polynomial import Chebyshev, Polynomial

    def scaled(u: float) -> float:
        a = 3 * (1 + u) / (1 - u)
        lost = Fraction(a) ** 2 - Fraction(a * a)  # exp would magnify this rounding error of a * a.
        return math.erfc(a) * math.exp(a * a) * (1 + float(lost))

    fit = Chebyshev.interpolate(np.vectorize(scaled), degree, [-1, 23 / 29])  # a from 0 to 26
    return list(reversed(fit.convert(kind=Polynomial).coef.tolist()))


def _normal_cdf(z: Array) -> Array:
    a = np.abs(z) * math.sqrt(0.5)
    u = (a - 3) / (a + 3)
    tail = np.zeros_like(z)
    for coefficient in _tail_coefficients(22 if z.dtype == np.float64 else 10):
        tail *= u
        tail += coefficient
    tail *= np.exp(-a * a) / 2
    return np.where(z < 0, tail, 1 - tail)


def _relu(negative_slope: float = 0.0, max_value: float | None = None, threshold: float = 0.0) -> Activation:
    if not negative_slope and not threshold and max_value is None:
        plain = _pointwise(lambda z: np.maximum(z, 0), lambda z: z > 0, keeps_integers=True)
        return plain._replace(clamp=(0, math.inf))
    top = math.inf if max_value is None else max_value

    def forward(z: Array) -> Array:
        below = negative_slope * (z - threshold) if negative_slope else 0
        return np.where(z <= threshold, below, z if max_value is None else np.minimum(z, max_value))

    keeps_integers = not negative_slope and isinstance(max_value, int | None)
    relu = _pointwise(forward, lambda z: np.where(z <= threshold, negative_slope, z < top), keeps_integers)
    if negative_slope or threshold or top < 0:
        return relu._replace(is_arithmetic=bool(negative_slope) and max_value is None)
    return relu._replace(clamp=(0, top))


def _clip(low: float | None = None, high: float | None = None) -> Activation:
    bottom = -math.inf if low is None else low
    top = math.inf if high is None else high
    keeps_integers = all(isinstance(end, int | None) for end in (low, high))
    clip = _pointwise(lambda z: np.clip(z, low, high), lambda z: (bottom < z) & (z < top), keeps_integers)
    return clip._replace(clamp=(bottom, top))


def _leaky_relu(negative_slope: float = 0.2) -> Activation:
    return _relu(negative_slope)


def _elu(alpha: float = 1.0) -> Activation:
    return _scaled_elu(alpha, 1.0)


def _scaled_elu(alpha: float, scale: float) -> Activation:
    return _pointwise(
        lambda z: scale * (np.maximum(z, 0) + alpha * np.expm1(np.minimum(z, 0))),
        lambda z: scale * np.where(z > 0, 1, alpha * np.exp(np.minimum(z, 0))),
        cancelled=lambda z: scale * alpha * (z < 0),
    )


def _celu(alpha: float = 1.0) -> Activation:
    if not alpha:
        raise ConvError("the alpha of celu cannot be 0")
    return _pointwise(
        lambda z: np.maximum(z, 0) + alpha * np.expm1(np.minimum(z, 0) / alpha),
        lambda z: np.exp(np.minimum(z, 0) / alpha),
        cancelled=lambda z: alpha * (z < 0),
    )


def _soft_shrink(threshold: float = 0.5) -> Activation:
    return _pointwise(lambda z: z - np.clip(z, -threshold, threshold), lambda z: np.abs(z) > threshold)


def _hard_shrink(threshold: float = 0.5) -> Activation:
    return _pointwise(lambda z: np.where(np.abs(z) <= threshold, 0, z), lambda z: np.abs(z) > threshold)


def _threshold(threshold: float, default_value: float) -> Activation:
    return _pointwise(lambda z: np.where(z <= threshold, default_value, z), lambda z: z > threshold)


def _squareplus(b: float = 4.0) -> Activation:
    if b <= 0:
        raise ConvError(f"the b of squareplus must be above 0, not {b}")

    def below_zero(z: Array) -> Array:
        """Return squareplus of -|z|, by a formula in which nothing cancels."""
        return b / 2 / (np.hypot(z, math.sqrt(b)) + np.abs(z))

    def slope(z: Array) -> Array:
        small = below_zero(z) / np.hypot(z, math.sqrt(b))
        return np.where(z < 0, small, 1 - small)

    return _pointwise(lambda z: np.maximum(z, 0) + below_zero(z), slope, cancelled=np.abs)


def _sparse_sigmoid(z: Array) -> Array:
    return np.clip((z + 1) / 2, 0, 1)


def _gelu(approximate: bool = False) -> Activation:
    if not approximate:
        return _gated(_normal_cdf, lambda z: np.exp(-z * z / 2) / math.sqrt(2 * math.pi))
    # The tanh approximation, written with a sigmoid: (1 + tanh(x)) / 2 = sigmoid(2x).
    rate = 2 * math.sqrt(2 / math.pi)
    cubic = 0.044715
    return _gated(
        lambda z: _sigmoid(rate * z * (1 + cubic * z * z)),
        lambda z: _sigmoid_slope(rate * z * (1 + cubic * z * z)) * rate * (1 + 3 * cubic * z * z),
    )


ACTIVATIONS: dict[str, Callable[..., Activation]] = {
    "linear": lambda: Activation(lambda z: z, lambda z, dout: dout, keeps_integers=True, clamp=(-math.inf, math.inf)),
    "relu": _relu,
    "relu6": lambda: _relu(max_value=6),
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "celu": _celu,
    "selu": lambda: _scaled_elu(1.6732632423543772, 1.0507009873554805),
    "gelu": _gelu,
    **dict.fromkeys(("silu", "swish"), lambda: _arithmetic(_gated(_sigmoid, _sigmoid_slope))),
    "mish": lambda: _gated(
        lambda z: np.tanh(_softplus(z)), lambda z: 4 * _sigmoid_slope(2 * _softplus(z)) * _sigmoid(z)
    ),
    # ONNX Runtime's sigmoid adds 1/2 last.
    "sigmoid": lambda: _arithmetic(_pointwise(_sigmoid, _sigmoid_slope, cancelled=np.ones_like)),
    "log_sigmoid": lambda: _pointwise(lambda z: -_softplus(-z), lambda z: _sigmoid(-z), cancelled=np.ones_like),
    "hard_sigmoid": lambda: _arithmetic(_pointwise(_hard_sigmoid, _hard_sigmoid_slope)),
    **dict.fromkeys(("hard_silu", "hard_swish"), lambda: _arithmetic(_gated(_hard_sigmoid, _hard_sigmoid_slope))),
    "tanh": lambda: _pointwise(np.tanh, lambda z: 4 * _sigmoid_slope(2 * z)),
    "hard_tanh": lambda: _clip(-1, 1),
    "softplus": lambda: _pointwise(_softplus, _sigmoid, cancelled=np.ones_like)._replace(custom_reach=_softplus_reach),
    "softsign": lambda: _pointwise(lambda z: np.sign(z) / (1 + 1 / np.abs(z)), lambda z: (1 + np.abs(z)) ** -2),
    "exponential": lambda: _pointwise(np.exp, np.exp),
    "tanh_shrink": lambda: _pointwise(lambda z: z - np.tanh(z), lambda z: np.tanh(z) ** 2, cancelled=np.abs),
    "soft_shrink": _soft_shrink,
    "hard_shrink": _hard_shrink,
    "threshold": _threshold,
    "squareplus": _squareplus,
    "sparse_plus": lambda: _pointwise(lambda z: np.where(z >= 1, z, _sparse_sigmoid(z) ** 2), _sparse_sigmoid),
    "sparse_sigmoid": lambda: _pointwise(_sparse_sigmoid, lambda z: (np.abs(z) < 1) / z.dtype.type(2)),
    "softmax": lambda: _across_channels(_softmax, _softmax_backward, _softmax_reach),
    "log_softmax": lambda: _across_channels(_log_softmax, _log_softmax_backward, _log_softmax_reach, np.ones_like),
    "sparsemax": lambda: _across_channels(_sparsemax, _sparsemax_backward, _sparsemax_reach, np.ones_like),
}
_ONLY_IN_MODELS: dict[str, Callable[..., Activation]] = {"clip": _clip}
LINEAR = ACTIVATIONS["linear"]()


def activation(text: str | None) -> Activation:
    """Parse an activation's name, such as `relu` or `leaky_relu(0.1)`."""
    if text is None or str(text).lower() in ("linear", "none"):
        return LINEAR
    return resolve("activation", ACTIVATIONS | _ONLY_IN_MODELS, text)._replace(name=text.lower())
