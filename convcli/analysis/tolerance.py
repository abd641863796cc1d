"""The values that a correct implementation could give for each output."""

from math import sqrt
from typing import NamedTuple

import numpy as np

from convcli.analysis.problem import Problem
from convcli.engine.arrays import Array, Computed, Readable, memory_order
from convcli.engine.tiles import Index, Tile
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
        self.tolerance, steps = tolerance, problem.chain.steps
        self.stages = problem.chain.lazily(problem.x)
        types = [*(step.types.work for step in steps if not step.types.exact), tolerance.their_type]
        self.epsilon = max((float(np.finfo(dtype).eps) for dtype in types if dtype is not None), default=0)
        self.terms = _sizes_of_terms(problem, self.stages) if self.epsilon else None
        self.length = max(map(_sum_length, steps))
        activations = [step.layer.activation for step in steps if isinstance(step, ConvStep)]
        self.magnifies = any(each.name == "exponential" for each in activations)
        self.is_curved = not all(each.keeps_whole or "relu" in each.name for each in activations)

    def at(self, region: Tile) -> Expected:
        values = self.stages[-1][region.slices]
        rtol, atol, _ = self.tolerance
        if rtol is not None or atol is not None:
            return Expected(values, (atol or 0) + (rtol * _finite_size(values) if rtol else 0))
        if self.terms is None:
            return Expected(values, 0)
        size, terms = _finite_size(values), _finite_size(self.terms[region.slices])
        terms = terms * size if self.magnifies else terms
        # Rounding errors add up like a random walk, except in a long sum of like terms, where they all lean one way.
        slack = self.epsilon * ((3 + sqrt(self.length) / 2) * terms + (2 + self.length / 8) * size)
        if self.is_curved:  # Libraries differ in the last bits of exp and erf.
            slack += self.epsilon * (2 + 16 * size)
        if values.dtype.kind == "f":
            slack += np.finfo(values.dtype).eps * size + np.finfo(values.dtype).smallest_normal
        return Expected(values, slack, terms)


def _sizes_of_terms(problem: Problem, stages: list[Readable]) -> Readable:
    """The layers on absolute values. What earlier layers contribute adds up like a random walk, too."""
    scaling, x = problem.reading.scaling, problem.x
    lost_in_scaling = 0 if scaling is None else 2 * np.abs(scaling.mean).max() / np.abs(scaling.std).min()
    terms: Readable = np.broadcast_to(np.float32(lost_in_scaling), x.shape)
    for step, stage in zip(problem.chain.steps, stages, strict=False):
        sizes = _sizes(stage, terms, 1 / sqrt(_sum_length(step)))
        terms = _absolute(step).bind(step.input._replace(dtype=sizes.dtype)).lazily(sizes)
    return terms


def _sizes(x: Readable, earlier: Readable, share: float) -> Computed:
    dtype = precision(x.dtype)

    def read(index: Index) -> Array:
        sizes = _finite_size(x[index])
        sizes += share * earlier[index]
        return sizes

    return Computed(x.shape, dtype, memory_order(x), read)


def _finite_size(values: Array) -> Array:
    size = np.abs(values, dtype=precision(values.dtype))
    return size if np.isfinite(size.max()) else np.nan_to_num(size, posinf=0)


def _sum_length(step: Step) -> int:
    if isinstance(step, ConvStep):
        return step.kernels[0].size
    return step.plan.taps if isinstance(step, PoolStep) and step.layer.average else 1


def _absolute(step: Step) -> Layer:
    assert isinstance(step, ConvStep | PoolStep)
    window = step.layer.window
    window = window._replace(border=window.border._replace(value=window.border.value and abs(window.border.value)))
    if isinstance(step, PoolStep):
        return step.layer._replace(window=window, dtype=None)
    kernel = np.abs(step.kernels[0, 0] if step.per_channel else step.kernels, dtype=precision(step.kernels.dtype))
    bias = None if step.bias is None else np.abs(step.bias, dtype=np.float64)
    return Conv(kernel, bias, window, groups=step.layer.groups, kernel_layout="oihw")
