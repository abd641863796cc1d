"""Keras's activations and their derivatives. At a corner, the derivative is the one that PyTorch uses."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.layers.named import resolve

Function = Callable[[Array], Array]

SOFTPLUS_TURNS_LINEAR = 20  # in PyTorch, which is then as correct as we are
_FAR = 1e3  # Past this, every gate is fully open or shut. Stopping here keeps infinity from meeting zero.


class Activation(NamedTuple):
    forward: Function
    backward: Callable[[Array, Array], Array]
    """From the input z and the output's gradient to z's gradient."""
    keeps_integers: bool = False
    mixes_channels: bool = False
    whole_channels: bool = False
    """It has to be given all channels at once."""
    name: str = "linear"
    cancelled: Function = np.zeros_like
    """From z to the size of what the usual formula adds and takes away again, whose rounding stays in the result."""
    custom_reach: Callable[[Array, Array], tuple[Array, Array]] | None = None
    """For one that does not simply rise or fall with its input."""
    clamp: tuple[float, float] | None = None
    """Its limits, if it does nothing but clamp."""

    def overwriting(self, z: Array) -> Array:
        """`forward`, where `z` is no longer needed."""
        if self.clamp is None or z.dtype.kind != "f":
            return self.forward(z)
        # With both limits, clip is several times as fast as maximum.
        return z if self.clamp == (-math.inf, math.inf) else z.clip(*self.clamp, out=z)

    def reach(self, low: Array, high: Array) -> tuple[Array, Array]:
        """The least and greatest results for inputs from `low` to `high`."""
        if self.custom_reach:
            return self.custom_reach(low, high)
        ends = self.forward(low), self.forward(high)
        return np.minimum(*ends), np.maximum(*ends)


def _pointwise(
    forward: Function, slope: Function, keeps_integers: bool = False, cancelled: Function = np.zeros_like
) -> Activation:
    def backward(z: Array, dout: Array) -> Array:
        return dout * slope(z).astype(dout.dtype, copy=False)

    return Activation(forward, backward, keeps_integers, cancelled=cancelled)


def _gated(gate: Function, gate_slope: Function) -> Activation:
    """z * gate(z)."""

    def slope(z: Array) -> Array:
        near = np.clip(z, -_FAR, _FAR)
        return gate(near) + near * gate_slope(near)

    def forward(z: Array) -> Array:
        return np.clip(z, -_FAR, math.inf) * gate(np.clip(z, -_FAR, _FAR))

    @cache
    def dip() -> float:
        """Where it stops falling and starts to rise."""
        z = np.linspace(-2, 0, 20001)
        return float(z[forward(z).argmin()])

    def reach(low: Array, high: Array) -> tuple[Array, Array]:
        return forward(np.clip(dip(), low, high)), np.maximum(forward(low), forward(high))

    return _pointwise(forward, slope, cancelled=np.abs)._replace(custom_reach=reach)


def _sigmoid(z: Array) -> Array:
    return 1 / (1 + np.exp(-z))  # An overflow gives 1 / inf, which is the right answer.


def _sigmoid_slope(z: Array) -> Array:
    small = _sigmoid(-np.abs(z))
    return small * (1 - small)


def _softplus(z: Array) -> Array:
    return np.maximum(z, 0) + np.log1p(np.exp(-np.abs(z)))


def _softplus_reach(low: Array, high: Array) -> tuple[Array, Array]:
    left_out = 4 * math.exp(-SOFTPLUS_TURNS_LINEAR)  # With room, as later layers take errors to be independent.
    return _softplus(low) - left_out * (high > SOFTPLUS_TURNS_LINEAR), _softplus(high)


def _hard_sigmoid(z: Array) -> Array:
    return np.clip(z + 3, 0, 6) / 6


def _hard_sigmoid_slope(z: Array) -> Array:
    return (np.abs(z) < 3) / z.dtype.type(6)


def _log_softmax(z: Array) -> Array:
    shifted = z - z.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def _softmax(z: Array) -> Array:
    powers = np.exp(z - z.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def _log_softmax_reach(low: Array, high: Array) -> tuple[Array, Array]:
    """A channel's share is least where it is low and all the others are high."""

    def share(own: Array, rivals: Array) -> Array:
        others = np.full_like(rivals, -np.inf)
        others[:, 1:] = np.logaddexp.accumulate(rivals[:, :-1], axis=1)
        others[:, :-1] = np.logaddexp(others[:, :-1], np.logaddexp.accumulate(rivals[:, :0:-1], axis=1)[:, ::-1])
        return -np.logaddexp(0, others - own)

    return share(low, high), share(high, low)


def _softmax_reach(low: Array, high: Array) -> tuple[Array, Array]:
    least, greatest = _log_softmax_reach(low, high)
    return np.exp(least), np.exp(greatest)


def _log_softmax_backward(z: Array, dout: Array) -> Array:
    return dout - _softmax(z) * dout.sum(1, keepdims=True)


def _softmax_backward(z: Array, dout: Array) -> Array:
    out = _softmax(z)
    return out * (dout - (dout * out).sum(1, keepdims=True))


def _sparsemax_level(z: Array) -> Array:
    """What is taken off every channel, so that those which stay positive sum to 1."""
    falling = -np.sort(-z, axis=1)
    counts = np.arange(1, z.shape[1] + 1, dtype=z.dtype).reshape(-1, *[1] * (z.ndim - 2))
    return ((falling.cumsum(1) - 1) / counts).max(1, keepdims=True)


def _sparsemax(z: Array) -> Array:
    shifted = z - z.max(1, keepdims=True)
    return np.maximum(shifted - _sparsemax_level(shifted), 0)


def _sparsemax_backward(z: Array, dout: Array) -> Array:
    kept = _sparsemax(z) > 0
    return np.where(kept, dout - (dout * kept).sum(1, keepdims=True) / kept.sum(1, dout.dtype, keepdims=True), 0)


def _sparsemax_reach(low: Array, high: Array) -> tuple[Array, Array]:
    return (low - _sparsemax_level(high)).clip(0, 1), (high - _sparsemax_level(low)).clip(0, 1)


def _across_channels(
    forward: Function,
    backward: Callable[[Array, Array], Array],
    reach: Callable[[Array, Array], tuple[Array, Array]],
    cancelled: Function = np.zeros_like,
) -> Activation:
    return Activation(
        forward, backward, mixes_channels=True, whole_channels=True, cancelled=cancelled, custom_reach=reach
    )


@cache
def _tail_coefficients(degree: int) -> list[float]:
    """NumPy has no erf. erfc(a) * exp(a * a) is smooth in u = (a - 3) / (a + 3), so a polynomial matches it."""
    from fractions import Fraction

    from numpy.polynomial import Chebyshev, Polynomial

    def scaled(u: float) -> float:
        a = 3 * (1 + u) / (1 - u)
        lost = Fraction(a) ** 2 - Fraction(a * a)  # in rounding a * a, which exp would magnify
        return math.erfc(a) * math.exp(a * a) * (1 + float(lost))

    fit = Chebyshev.interpolate(np.vectorize(scaled), degree, [-1, 23 / 29])  # a from 0 to 26
    return list(fit.convert(kind=Polynomial).coef[::-1].tolist())


def _normal_cdf(z: Array) -> Array:
    a = np.abs(z) * math.sqrt(0.5)
    u, tail = (a - 3) / (a + 3), np.zeros_like(z)
    for coefficient in _tail_coefficients(22 if z.dtype == np.float64 else 10):
        tail *= u
        tail += coefficient
    tail *= np.exp(-a * a) / 2
    return np.where(z < 0, tail, 1 - tail)


def _relu(negative_slope: float = 0.0, max_value: float | None = None, threshold: float = 0.0) -> Activation:
    if not negative_slope and not threshold and max_value is None:
        return _pointwise(lambda z: np.maximum(z, 0), lambda z: z > 0, keeps_integers=True)._replace(
            clamp=(0, math.inf)
        )
    top = math.inf if max_value is None else max_value

    def forward(z: Array) -> Array:
        below = negative_slope * (z - threshold) if negative_slope else 0
        return np.where(z <= threshold, below, z if max_value is None else np.minimum(z, max_value))

    keeps_integers = not negative_slope and isinstance(max_value, int | None)
    found = _pointwise(forward, lambda z: np.where(z <= threshold, negative_slope, z < top), keeps_integers)
    return found if negative_slope or threshold or top < 0 else found._replace(clamp=(0, top))


def _clip(low: float | None = None, high: float | None = None) -> Activation:
    bottom, top = -math.inf if low is None else low, math.inf if high is None else high
    keeps_integers = all(isinstance(end, int | None) for end in (low, high))
    found = _pointwise(lambda z: np.clip(z, low, high), lambda z: (bottom < z) & (z < top), keeps_integers)
    return found._replace(clamp=(bottom, top))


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
        raise ConvError("celu's alpha cannot be 0")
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
        raise ConvError(f"squareplus's b must be above 0, not {b}")

    def below_zero(z: Array) -> Array:
        """Its value at -|z|, in a form that does not cancel."""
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
    rate, cubic = 2 * math.sqrt(2 / math.pi), 0.044715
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
    **dict.fromkeys(("silu", "swish"), lambda: _gated(_sigmoid, _sigmoid_slope)),
    "mish": lambda: _gated(
        lambda z: np.tanh(_softplus(z)), lambda z: 4 * _sigmoid_slope(2 * _softplus(z)) * _sigmoid(z)
    ),
    "sigmoid": lambda: _pointwise(_sigmoid, _sigmoid_slope, cancelled=np.ones_like),  # ONNX Runtime adds 1/2 last.
    "log_sigmoid": lambda: _pointwise(lambda z: -_softplus(-z), lambda z: _sigmoid(-z), cancelled=np.ones_like),
    "hard_sigmoid": lambda: _pointwise(_hard_sigmoid, _hard_sigmoid_slope),
    **dict.fromkeys(("hard_silu", "hard_swish"), lambda: _gated(_hard_sigmoid, _hard_sigmoid_slope)),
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
_OF_MODELS: dict[str, Callable[..., Activation]] = {"clip": _clip}
LINEAR = ACTIVATIONS["linear"]()


def activation(text: str | None) -> Activation:
    if text is None or str(text).lower() in ("linear", "none"):
        return LINEAR
    return resolve("activation", ACTIVATIONS | _OF_MODELS, text)._replace(name=text.lower())
