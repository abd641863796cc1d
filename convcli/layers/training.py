"""What only training uses: the penalties, and a descent step with its constraints."""

from typing import NamedTuple

from convcli.engine.arrays import Array
from convcli.layers.constraints import Constraint
from convcli.layers.description import Description
from convcli.layers.regularizers import Regularizer
from convcli.layers.weights import Weights
from convcli.layout import reorder, window_letters

_NAMES = ("kernel_regularizer", "bias_regularizer", "activity_regularizer", "kernel_constraint", "bias_constraint")
TRAINING_SETTINGS = frozenset(_NAMES)


class Training(NamedTuple):
    kernel: Regularizer | None
    bias: Regularizer | None
    activity: Regularizer | None
    kernel_constraint: Constraint | None
    bias_constraint: Constraint | None
    keras_channels: str
    """How Keras orders these weights after the window. A constraint's axes count in that order."""

    @classmethod
    def of(cls, description: Description) -> Training:
        return cls._make([*map(description.parsed, _NAMES), "oi" if description.transposed else "io"])

    @property
    def regularized(self) -> bool:
        return any((self.kernel, self.bias, self.activity))

    def penalty(self, weights: Array, bias: Array | None, out: Array | None) -> float | None:
        if not self.regularized:
            return None
        total = self.kernel.penalty(weights) if self.kernel else 0.0
        if self.bias and bias is not None:
            total += self.bias.penalty(bias)
        if self.activity and out is not None:
            total += self.activity.penalty(out) / len(out)
        return total

    def descend_kernel(self, weights: Weights, gradient: Array, rate: float) -> Array:
        stepped, keras = weights.values - rate * gradient, window_letters(weights.rank) + self.keras_channels
        if self.kernel_constraint:
            return reorder(self.kernel_constraint(reorder(stepped, weights.axes, keras)), keras, weights.axes)
        return stepped

    def descend_bias(self, bias: Array, gradient: Array, rate: float) -> Array:
        stepped = bias - rate * gradient
        return self.bias_constraint(stepped) if self.bias_constraint else stepped
