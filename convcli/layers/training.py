"""What only training uses: the penalties, and a descent step with its constraints."""

from typing import NamedTuple

from convcli.engine.arrays import Array
from convcli.layers.constraints import Constraint, constraint
from convcli.layers.frames import reorder
from convcli.layers.regularizers import Regularizer, regularizer
from convcli.layers.weights import Weights


class Training(NamedTuple):
    kernel: Regularizer | None = None
    bias: Regularizer | None = None
    activity: Regularizer | None = None
    kernel_constraint: Constraint | None = None
    bias_constraint: Constraint | None = None

    @classmethod
    def named(cls, regularizers: list[str | None], constraints: list[str | None]) -> "Training":
        """From the names of the kernel, bias and activity regularizers, and of the kernel and bias constraints."""
        kernel, bias, activity = map(regularizer, regularizers)
        return cls(kernel, bias, activity, *map(constraint, constraints))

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
        stepped = weights.values - rate * gradient
        if self.kernel_constraint:
            return reorder(self.kernel_constraint(reorder(stepped, weights.axes, "hwio")), "hwio", weights.axes)
        return stepped

    def descend_bias(self, bias: Array, gradient: Array, rate: float) -> Array:
        stepped = bias - rate * gradient
        return self.bias_constraint(stepped) if self.bias_constraint else stepped
