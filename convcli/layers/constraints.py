"""Keras's constraints, applied after a descent step to weights in Keras's order (FH, FW, C, FN)."""

from collections.abc import Callable, Sequence

import numpy as np

from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.layers.named import resolve

Constraint = Callable[[Array], Array]
Axes = int | Sequence | None  # `resolve` checks arguments with isinstance, which takes no Sequence[int].

_EPSILON = 1e-7


def _min_max_norm(min_value: float = 0.0, max_value: float = 1.0, rate: float = 1.0, axis: Axes = 0) -> Constraint:
    def constrain(weights: Array) -> Array:
        try:
            norms = np.sqrt(np.square(weights).sum(tuple(axis) if isinstance(axis, Sequence) else axis, keepdims=True))
        except ValueError, TypeError:
            raise ConvError(f"a constraint's axis {axis} does not fit weights of shape {weights.shape}") from None
        wanted = rate * np.clip(norms, min_value, max_value) + (1 - rate) * norms
        return weights * wanted / (norms + _EPSILON)

    return constrain


def _max_norm(max_value: float = 2.0, axis: Axes = 0) -> Constraint:
    return _min_max_norm(0, max_value, axis=axis)


def _unit_norm(axis: Axes = 0) -> Constraint:
    return _min_max_norm(1, 1, axis=axis)


CONSTRAINTS: dict[str, Callable[..., Constraint]] = {
    "max_norm": _max_norm,
    "min_max_norm": _min_max_norm,
    "non_neg": lambda: lambda weights: np.maximum(weights, 0),
    "unit_norm": _unit_norm,
}


def constraint(text: str | None) -> Constraint | None:
    return None if text is None or str(text).lower() == "none" else resolve("constraint", CONSTRAINTS, text)
