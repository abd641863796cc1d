"""Every stage of a job as a named array, for `--dump` and `--grads`."""

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from convcli.analysis.problem import Problem
from convcli.engine.arrays import Array, Readable, ordered
from convcli.engine.job import Copy, fill
from convcli.engine.tiles import Tile
from convcli.formats.outbox import anywhere
from convcli.layers import unfolding
from convcli.layers.chain import Backward
from convcli.layers.convolution import ConvStep
from convcli.layers.frames import Frame
from convcli.layers.step import Step


class Stage(NamedTuple):
    """Its name and size are known before any work, and its values are made only when they are asked for."""

    name: str
    axes: str
    size: int
    values: Callable[[], Array]


def forward_stages(problem: Problem, tensors: list[Readable]) -> Iterator[Stage]:
    yield tensor_stage("x", tensors[0], problem.frame)
    for index, step in enumerate(problem.chain.steps):
        prefix = _prefix(problem, index)
        yield _col(prefix, step, tensors[index])
        if isinstance(step, ConvStep):
            yield from _parameters(prefix, step)
        if problem.chain.numbered:
            yield tensor_stage(f"{prefix}out", tensors[index + 1], problem.frame)
    yield tensor_stage("out", tensors[-1], problem.output_frame)


def gradient_stages(problem: Problem, backward: Backward) -> Iterator[Stage]:
    """`dx`, `dW` and `db`, then `W` and `b` after the descent step, if there is one."""
    frame = problem.frame
    yield Stage("dx", frame.axes, prod(problem.x.shape), lambda: frame.from_engine(backward.gradients[0].dx))
    for index, step in enumerate(problem.chain.steps):
        if isinstance(step, ConvStep):
            yield from _parameter_gradients(_prefix(problem, index), step, backward, index)


def tensor_stage(name: str, values: Readable, frame: Frame) -> Stage:
    frame = frame.holding(values.shape)

    def whole() -> Array:
        if isinstance(values, np.ndarray) and values.dtype.isnative:
            return frame.from_engine(values)
        held = ordered(values.shape, values.dtype.newbyteorder("="), frame.order, anywhere)
        fill(held, Tile.whole(held.shape), Copy(values))
        return frame.from_engine(held)

    return Stage(name, frame.axes, prod(values.shape), whole)


def _parameters(prefix: str, step: ConvStep) -> Iterator[Stage]:
    given, bias = step.given, step.bias
    yield Stage(f"{prefix}W", given.axes, given.values.size, lambda: _stored(step, given.values))
    size = step.weights.size * step.groups
    yield Stage(f"{prefix}col_W", "(c h w) by filter", size, lambda: _stored(step, _col_w(step)))
    if bias is not None:
        yield Stage(f"{prefix}b", "filter", bias.size, lambda: _stored(step, bias))


def _parameter_gradients(prefix: str, step: ConvStep, backward: Backward, index: int) -> Iterator[Stage]:
    given, bias, training, rate = step.given, step.bias, step.layer.training, backward.rate

    def gradient(name: str) -> Array:
        return getattr(backward.gradients[index], name)

    def stepped(values: Array) -> Array:
        return values.astype(gradient("dW").dtype if gradient("dW").dtype.kind == "f" else np.float64)

    weights = Stage(f"{prefix}dW", given.axes, given.values.size, lambda: gradient("dW"))
    yield weights
    if rate is not None:
        yield weights._replace(
            name=f"{prefix}W", values=lambda: stepped(training.descend_kernel(given, gradient("dW"), rate))
        )
    if bias is not None:
        yield Stage(f"{prefix}db", "filter", bias.size, lambda: gradient("db"))
        if rate is not None:
            yield Stage(
                f"{prefix}b", "filter", bias.size, lambda: stepped(training.descend_bias(bias, gradient("db"), rate))
            )


def _prefix(problem: Problem, index: int) -> str:
    return f"{index + 1}." if problem.chain.numbered else ""


def _stored(step: ConvStep, values: Array) -> Array:
    """In the type of the work; whole weights that came as a narrow type keep it."""
    if not step.types.exact:
        return values.astype(step.types.work)
    if values.dtype.kind != "f" and values.itemsize < 8:
        return values.astype(values.dtype.newbyteorder("="))
    return values.astype(np.int32 if (step.types.bound or 0) < 2**31 else np.int64)


def _col(prefix: str, step: Step, x: Readable) -> Stage:
    source, size = step.source(x), prod(step.costs.col_shape)
    if not isinstance(step, ConvStep):
        axes = "(n oh ow c) by (h w)"
        return Stage(f"{prefix}col", axes, size, lambda: unfolding.im2col(source, anywhere).reshape(-1, step.plan.taps))
    if step.types.exact:
        source = unfolding.padded(source.x, step.plan.size, step.layer.window)
    return Stage(f"{prefix}col", "(n oh ow) by (c h w)", size, lambda: unfolding.im2col(source, anywhere))


def _col_w(step: ConvStep) -> Array:
    """With zeros outside each filter's group, so that `col @ col_W` is the output for any layer."""
    blocks = step.weights.reshape(step.groups, step.filters // step.groups, -1)
    matrix = np.zeros((step.groups, blocks.shape[2], *blocks.shape[:2]), blocks.dtype)
    for group, block in enumerate(blocks):
        matrix[group, :, group] = block.T
    return matrix.reshape(-1, step.filters)
