"""Every stage of a job as a named array, for `--dump` and `--grads`."""

from collections.abc import Iterator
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
    name: str
    values: Array
    axes: str


def forward_stages(problem: Problem, tensors: list[Readable]) -> Iterator[Stage]:
    """Each is made when it is asked for, so that only one `col` exists at a time."""
    yield tensor_stage("x", tensors[0], problem.frame)
    for index, step in enumerate(problem.chain.steps):
        prefix = _prefix(problem, index)
        yield _col(prefix, step, tensors[index])
        if isinstance(step, ConvStep):
            yield Stage(f"{prefix}W", _stored(step, step.given.values), step.given.axes)
            yield Stage(f"{prefix}col_W", _stored(step, _col_w(step)), "(c h w) by filter")
            if step.bias is not None:
                yield Stage(f"{prefix}b", _stored(step, step.bias), "filter")
        if problem.chain.numbered:
            yield tensor_stage(f"{prefix}out", tensors[index + 1], problem.frame)
    yield tensor_stage("out", tensors[-1], problem.output_frame)


def gradient_stages(problem: Problem, backward: Backward) -> Iterator[Stage]:
    """`dx`, `dW` and `db`, then `W` and `b` after the descent step, if there is one."""
    _, gradients, rate = backward
    yield tensor_stage("dx", gradients[0].dx, problem.frame)
    for index, (step, found) in enumerate(zip(problem.chain.steps, gradients, strict=True)):
        if not isinstance(step, ConvStep) or found.dW is None:
            continue
        prefix, training = _prefix(problem, index), step.layer.training
        dtype = found.dW.dtype if found.dW.dtype.kind == "f" else np.float64
        yield Stage(f"{prefix}dW", found.dW, step.given.axes)
        if rate is not None:
            yield Stage(
                f"{prefix}W", training.descend_kernel(step.given, found.dW, rate).astype(dtype), step.given.axes
            )
        if step.bias is not None and found.db is not None:
            yield Stage(f"{prefix}db", found.db, "filter")
            if rate is not None:
                yield Stage(f"{prefix}b", training.descend_bias(step.bias, found.db, rate).astype(dtype), "filter")


def tensor_stage(name: str, values: Readable, frame: Frame) -> Stage:
    frame = frame.holding(values.shape)
    if not isinstance(values, np.ndarray) or not values.dtype.isnative:
        whole = ordered(values.shape, values.dtype.newbyteorder("="), frame.order, anywhere)
        fill(whole, Tile.whole(whole.shape), Copy(values))
        values = whole
    return Stage(name, frame.from_engine(values), frame.axes)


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
    source = step.source(x)
    if isinstance(step, ConvStep):
        if step.types.exact:
            source = unfolding.padded(source.x, step.plan.size, step.layer.window)
        return Stage(f"{prefix}col", unfolding.im2col(source, anywhere), "(n oh ow) by (c h w)")
    return Stage(f"{prefix}col", unfolding.im2col(source, anywhere).reshape(-1, step.plan.taps), "(n oh ow c) by (h w)")


def _col_w(step: ConvStep) -> Array:
    """With zeros outside each filter's group, so that `col @ col_W` is the output for any layer."""
    blocks = step.weights.reshape(step.groups, step.filters // step.groups, -1)
    matrix = np.zeros((step.groups, blocks.shape[2], *blocks.shape[:2]), blocks.dtype)
    for group, block in enumerate(blocks):
        matrix[group, :, group] = block.T
    return matrix.reshape(-1, step.filters)
