"""What only training uses: Keras's regularizers and constraints, and a step of gradient descent."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from convcli.engine.arrays import Array
from convcli.errors import ConvError
from convcli.layers.named import resolve
from convcli.layout import reorder, window_letters

if TYPE_CHECKING:
    from convcli.layers.settings import Description
    from convcli.layers.weights import Weights


Constraint = Callable[[Array], Array]
"""A function that corrects weights after a step of gradient descent. They are in Keras's order: (FH, FW, C, FN)."""
Axes = int | Sequence | None  # `resolve` checks arguments with isinstance, which takes no Sequence[int].

_NORM_EPSILON = 1e-7


class Training(NamedTuple):
    """A layer's regularizers and constraints."""

    kernel: Regularizer | None
    bias: Regularizer | None
    activity: Regularizer | None
    kernel_constraint: Constraint | None
    bias_constraint: Constraint | None
    keras_channels: str
    """The order of the weights' channel axes in Keras, where they follow the window. A constraint's axes assume it."""

    @classmethod
    def of(cls, description: Description) -> Training:
        return cls(
            description.kernel_regularizer,
            description.bias_regularizer,
            description.activity_regularizer,
            description.kernel_constraint,
            description.bias_constraint,
            keras_channels="oi" if description.transposed else "io",
        )

    @property
    def regularized(self) -> bool:
        return any((self.kernel, self.bias, self.activity))

    def penalty(self, weights: Array, bias: Array | None, out: Array | None) -> float | None:
        """Return what the regularizers add to the loss, or None if there are none."""
        if not self.regularized:
            return None
        total = self.kernel.penalty(weights) if self.kernel else 0.0
        if self.bias and bias is not None:
            total += self.bias.penalty(bias)
        if self.activity and out is not None:
            total += self.activity.penalty(out) / len(out)
        return total

    def descend_kernel(self, weights: Weights, gradient: Array, rate: float) -> Array:
        """Return the weights after one step of gradient descent and their constraint."""
        updated = weights.values - rate * gradient
        if not self.kernel_constraint:
            return updated
        keras_axes = window_letters(weights.rank) + self.keras_channels
        constrained = self.kernel_constraint(reorder(updated, weights.axes, keras_axes))
        return reorder(constrained, keras_axes, weights.axes)

    def descend_bias(self, bias: Array, gradient: Array, rate: float) -> Array:
        """Return the bias after one step of gradient descent and its constraint."""
        updated = bias - rate * gradient
        return self.bias_constraint(updated) if self.bias_constraint else updated


# Regularizers.


class Regularizer(NamedTuple):
    """The penalty `l1 * sum(|w|) + l2 * sum(w^2)`."""

    l1: float = 0.0
    l2: float = 0.0

    def penalty(self, values: Array) -> float:
        # Reading in chunks avoids a float64 copy of a large array.
        chunks = np.nditer(values, ["external_loop", "buffered"], op_dtypes=[np.float64], buffersize=2**16)
        terms = [(factor, power) for factor, power in ((self.l1, 1), (self.l2, 2)) if factor]
        return float(sum(factor * (np.abs(chunk) ** power).sum() for chunk in chunks for factor, power in terms))

    def gradient(self, values: Array) -> Array:
        return self.l1 * np.sign(values) + 2 * self.l2 * values


def _l1(l1: float = 0.01) -> Regularizer:
    return _l1_l2(l1, 0)


def _l2(l2: float = 0.01) -> Regularizer:
    return _l1_l2(0, l2)


def _l1_l2(l1: float = 0.0, l2: float = 0.0) -> Regularizer:
    if min(l1, l2) < 0:
        raise ConvError(f"a regularizer's factor cannot be negative, but it is {min(l1, l2)}")
    return Regularizer(l1, l2)


REGULARIZERS: dict[str, Callable[..., Regularizer]] = {"l1": _l1, "l2": _l2, "l1_l2": _l1_l2}


def regularizer(text: str | None) -> Regularizer | None:
    """Parse a regularizer's name, such as `l2(0.01)`."""
    if text is None or str(text).lower() == "none":
        return None
    return resolve("regularizer", REGULARIZERS, text)


# Constraints.


def _min_max_norm(min_value: float = 0.0, max_value: float = 1.0, rate: float = 1.0, axis: Axes = 0) -> Constraint:
    def constrain(weights: Array) -> Array:
        try:
            norms = np.sqrt(np.square(weights).sum(tuple(axis) if isinstance(axis, Sequence) else axis, keepdims=True))
        except ValueError, TypeError:
            raise ConvError(
                f"the constraint uses axis {axis}, which does not exist in weights of shape {weights.shape}"
            ) from None
        target_norms = rate * np.clip(norms, min_value, max_value) + (1 - rate) * norms
        return weights * target_norms / (norms + _NORM_EPSILON)

    return constrain


def _max_norm(max_value: float = 2.0, axis: Axes = 0) -> Constraint:
    return _min_max_norm(0, max_value, axis=axis)


def _unit_norm(axis: Axes = 0) -> Constraint:
    return _min_max_norm(1, 1, axis=axis)


def _non_neg() -> Constraint:
    return lambda weights: np.maximum(weights, 0)


CONSTRAINTS: dict[str, Callable[..., Constraint]] = {
    "max_norm": _max_norm,
    "min_max_norm": _min_max_norm,
    "non_neg": _non_neg,
    "unit_norm": _unit_norm,
}


def constraint(text: str | None) -> Constraint | None:
    """Parse a constraint's name, such as `max_norm(2)`."""
    if text is None or str(text).lower() == "none":
        return None
    return resolve("constraint", CONSTRAINTS, text)
