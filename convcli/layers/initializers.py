"""Keras's initializers. Each fills a shape in Keras's order: (FH, FW, C, FN) for weights, or (FN,) for a bias."""

from collections.abc import Callable
from math import prod, sqrt

import numpy as np

from convcli.engine.arrays import Array
from convcli.errors import ConvError, one_of
from convcli.geometry import Shape
from convcli.layers.named import resolve

Initializer = Callable[["np.random.Generator", Shape], Array]

_TRUNCATED_STDDEV = 0.8796256610342398
"""The standard deviation of a standard normal distribution that is cut off at -2 and 2."""


def _constant(value: float = 0.0) -> Initializer:
    return lambda rng, shape: np.broadcast_to(value, shape)


def _uniform(minval: float = -0.05, maxval: float = 0.05) -> Initializer:
    return lambda rng, shape: minval + (maxval - minval) * rng.random(shape)


def _normal(mean: float = 0.0, stddev: float = 0.05) -> Initializer:
    return lambda rng, shape: mean + stddev * rng.standard_normal(shape)


def _truncated_normal(mean: float = 0.0, stddev: float = 0.05) -> Initializer:
    def draw(rng: np.random.Generator, shape: Shape) -> Array:
        values = rng.standard_normal(shape)
        outside = np.abs(values) > 2
        while outside.any():
            values[outside] = rng.standard_normal(outside.sum())
            outside = np.abs(values) > 2
        return mean + stddev * values

    return draw


def _variance_scaling(scale: float = 1.0, mode: str = "fan_in", distribution: str = "truncated_normal") -> Initializer:
    mode = one_of("mode", mode, ("fan_in", "fan_out", "fan_avg"))
    distribution = one_of("distribution", distribution, ("uniform", "normal", "truncated_normal", "untruncated_normal"))
    if scale <= 0:
        raise ConvError(f"the scale of variance_scaling must be above 0, not {scale}")

    def draw(rng: np.random.Generator, shape: Shape) -> Array:
        fan_in, fan_out = _fans(shape)
        fan = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[mode]
        stddev = sqrt(scale / fan)
        if distribution == "uniform":
            return _uniform(-sqrt(3) * stddev, sqrt(3) * stddev)(rng, shape)
        if distribution == "untruncated_normal":
            return _normal(0, stddev)(rng, shape)
        return _truncated_normal(0, stddev / _TRUNCATED_STDDEV)(rng, shape)

    return draw


def _fans(shape: Shape) -> tuple[int, int]:
    """Return the fan-in and the fan-out of weights. For a bias, both are its length."""
    if len(shape) == 1:
        return shape[0], shape[0]
    *window, channels, filters = shape
    return prod(window) * channels, prod(window) * filters


def _orthogonal(gain: float = 1.0) -> Initializer:
    def draw(rng: np.random.Generator, shape: Shape) -> Array:
        if len(shape) < 2:
            raise ConvError("the initializer orthogonal needs a matrix, so it cannot initialize a bias")
        rows = prod(shape[:-1])
        columns = shape[-1]
        q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
        q *= gain * np.sign(np.diag(r))
        return (q.T if rows < columns else q).reshape(shape)

    return draw


INITIALIZERS: dict[str, Callable[..., Initializer]] = {
    "zeros": lambda: _constant(0),
    "ones": lambda: _constant(1),
    "constant": _constant,
    **dict.fromkeys(("random_uniform", "uniform"), _uniform),
    **dict.fromkeys(("random_normal", "normal"), _normal),
    "truncated_normal": _truncated_normal,
    "glorot_uniform": lambda: _variance_scaling(1, "fan_avg", "uniform"),
    "glorot_normal": lambda: _variance_scaling(1, "fan_avg"),
    "he_uniform": lambda: _variance_scaling(2, "fan_in", "uniform"),
    "he_normal": lambda: _variance_scaling(2, "fan_in"),
    "lecun_uniform": lambda: _variance_scaling(1, "fan_in", "uniform"),
    "lecun_normal": lambda: _variance_scaling(1, "fan_in"),
    "variance_scaling": _variance_scaling,
    "orthogonal": _orthogonal,
}
ZEROS = INITIALIZERS["zeros"]()


def initializer(text: str) -> Initializer:
    """Parse an initializer's name, such as `he_normal` or `constant(0.1)`."""
    return ZEROS if text == "zeros" else resolve("initializer", INITIALIZERS, text)
