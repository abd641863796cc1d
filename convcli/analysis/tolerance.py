"""The values that a correct implementation could give for each output."""

from math import sqrt
from typing import NamedTuple

import numpy as np

from convcli.analysis.problem import Problem
from convcli.engine.arrays import Array, Computed, Readable, memory_order
from convcli.engine.tiles import Tile
from convcli.layers.chain import Chain
from convcli.layers.convolution import Conv, ConvStep
from convcli.layers.numbers import precision
from convcli.layers.pooling import PoolStep
from convcli.layers.step import Layer, Step


class Tolerance(NamedTuple):
    rtol: float | None = None
    atol: float | None = None
    their_type: np.dtype | None = None
    """The float type that the other result was computed in, or None if it holds whole numbers."""


class Expected(NamedTuple):
    values: Array
    slack: Array | float
    """How far from `values` a correct result may be."""
    terms: Array | float = 0
    """The sum of |x * w| behind each value."""


class Expectation:
    """Our result with its tolerance, for any part of the output."""

    def __init__(self, problem: Problem, tolerance: Tolerance) -> None:
        self.tolerance, self.steps = tolerance, problem.chain.steps
        self.stages = problem.chain.lazily(problem.x)
        ours = [step.types.work for step in self.steps if step.types.work.kind == "f" and not step.types.exact]
        types = [*ours, *([] if tolerance.their_type is None else [tolerance.their_type])]
        self.epsilon = max((float(np.finfo(dtype).eps) for dtype in types), default=0)
        self.terms = self._sums_of_magnitudes() if self.epsilon else None

    def at(self, region: Tile) -> Expected:
        values = self.stages[-1][region.slices]
        rtol, atol, _ = self.tolerance
        if rtol is not None or atol is not None:
            return Expected(values, (atol or 0) + (rtol * _finite_size(values) if rtol else 0))
        if not self.epsilon:
            return Expected(values, 0)
        size = _finite_size(values)
        terms = size if self.terms is None else np.nan_to_num(self.terms[region.slices], posinf=0)
        lengths = [_sum_length(step) for step in self.steps]
        # Rounding errors add up like a random walk, except in a long sum of like terms, where they all lean one way.
        walk, lean = sum(3 + sqrt(length) / 2 for length in lengths), sum(lengths) / 8
        if any(isinstance(step, ConvStep) and step.layer.activation.name == "exponential" for step in self.steps):
            terms = terms * size
        slack = self.epsilon * (walk * terms + (2 + lean) * size)
        if values.dtype.kind == "f":
            slack += np.spacing(np.minimum(size, np.finfo(values.dtype).max / 2).astype(values.dtype))
        return Expected(values, slack, terms)

    def _sums_of_magnitudes(self) -> Readable | None:
        """The last convolution and what follows it, on absolute values. Earlier layers' errors are of like size."""
        summing = [index for index, step in enumerate(self.steps) if _sum_length(step)]
        if not summing:
            return None
        first = max((index for index in summing if isinstance(self.steps[index], ConvStep)), default=summing[0])
        x, signal = self.stages[first], self.steps[first].input
        dtype = precision(signal.dtype)
        sizes = Computed(x.shape, dtype, memory_order(x), lambda index: np.abs(x[index], dtype=dtype))
        layers = [_absolute(step) for step in self.steps[first:]]
        return Chain(layers, signal._replace(dtype=dtype)).lazily(sizes)[-1]


def _finite_size(values: Array) -> Array:
    size = np.abs(values, dtype=precision(values.dtype))
    return size if np.isfinite(size.max()) else np.nan_to_num(size, posinf=0)


def _sum_length(step: Step) -> int:
    if isinstance(step, ConvStep):
        return step.kernels[0].size
    return step.plan.taps if isinstance(step, PoolStep) and step.layer.average else 0


def _absolute(step: Step) -> Layer:
    assert isinstance(step, ConvStep | PoolStep)
    window = step.layer.window
    window = window._replace(border=window.border._replace(value=window.border.value and abs(window.border.value)))
    if isinstance(step, PoolStep):
        return step.layer._replace(window=window, dtype=None)
    kernel = np.abs(step.kernels[0, 0] if step.per_channel else step.kernels, dtype=np.float64)
    bias = None if step.bias is None else np.abs(step.bias, dtype=np.float64)
    return Conv(kernel, bias, window, groups=step.layer.groups, kernel_layout="oihw")
