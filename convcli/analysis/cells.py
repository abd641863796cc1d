"""One output position of one layer, looked at closely. Nothing here costs more on a larger input."""

from typing import NamedTuple

import numpy as np

from convcli import notation
from convcli.analysis.problem import Problem
from convcli.engine import pooling
from convcli.engine.arrays import Array, Readable, Scratch
from convcli.engine.job import fill
from convcli.engine.tiles import PLANAR, Tile
from convcli.errors import ConvError
from convcli.geometry import Plan, Shape
from convcli.layers.convolution import ConvStep
from convcli.layers.pooling import PoolStep
from convcli.layers.step import Step


def position_of(row: int, plan: Plan, channels: int) -> Tile:
    """The output position that a row of `col` stands for."""
    rest, column = divmod(row, plan.columns.outputs)
    return Tile.at(rest // plan.rows.outputs, channels, rest % plan.rows.outputs, column)


def sums_at(step: ConvStep, x: Readable, position: Tile) -> Array:
    """(1, FN, 1, 1): that row of `col @ col_W`, from the engine."""
    sums = np.empty(position.shape, step.types.work)
    fill(sums, position, step.path(x, position))
    return sums


def winner_at(step: PoolStep, x: Readable, cell: Tile) -> int:
    return int(pooling.winners(step.job(x), cell, Scratch(), PLANAR).item())


class Explanation(NamedTuple):
    place: Shape
    cell: Tile
    """The same index, as a tile of one value."""
    step: Step
    channels: range
    """The input channels that the value reads."""
    window: Array
    value: float
    col_row: int
    weights: Array | None = None
    winner: int | None = None
    takes_part: Array | None = None

    @property
    def products(self) -> Array:
        with np.errstate(all="ignore"):
            return self.window if self.weights is None else self.window * self.weights


def explain(problem: Problem, text: str) -> Explanation:
    """Work out one value of the last layer."""
    index = _index(text, problem.output_shape)
    image, channel, row, column = problem.output_frame.to_nchw(index, missing=0)
    step, x = problem.chain.steps[-1], problem.chain.lazily(problem.x)[-2]
    position = Tile.at(image, step.output.shape[1], row, column)
    cell = position._replace(channels=range(channel, channel + 1))
    col_row = (image * step.plan.rows.outputs + row) * step.plan.columns.outputs + column
    depth, group = (
        (step.kernels.shape[1], channel // (step.filters // step.groups))
        if isinstance(step, ConvStep)
        else (1, channel)
    )
    channels = range(group * depth, (group + 1) * depth)
    window = step.source(x).window(position._replace(channels=channels))
    found = Explanation(index, cell, step, channels, window, step.forward(x, position)[0, channel].item(), col_row)
    if isinstance(step, ConvStep):
        exact = np.int64 if step.types.exact else np.float64
        return found._replace(window=window.astype(exact), weights=step.weights[channel].astype(exact))
    assert isinstance(step, PoolStep)
    takes_part = step.job(x).takes_part(cell)[:, :, 0, 0]
    winner = None if step.layer.average else winner_at(step, x, cell)
    return found._replace(col_row=col_row * step.output.shape[1] + channel, winner=winner, takes_part=takes_part)


def _index(text: str, shape: Shape) -> Shape:
    example = ",".join("0" * len(shape))
    index = notation.whole_numbers(text, "--explain", range(1, 5), -(2**31), example)
    if len(index) != len(shape):
        raise ConvError(
            f"--explain {text} needs one number per axis of the output, whose shape is {shape}", f"Try {example}."
        )
    if not all(-size <= place < size for place, size in zip(index, shape, strict=True)):
        last = ",".join(str(size - 1) for size in shape)
        raise ConvError(
            f"--explain {text} is outside the output, whose shape is {shape}", f"Go from {example} to {last}."
        )
    return tuple(place % size for place, size in zip(index, shape, strict=True))
