"""Slips of what a loop starts from or carries along."""

from collections.abc import Iterator
from functools import partial
from math import prod

import numpy as np

from convcli.check.causes.indexing import MOST_CELLS
from convcli.check.change import LESS_COMMON, Change
from convcli.check.slips import patched, with_sums
from convcli.engine.arrays import Array, Readable
from convcli.engine.tiles import Tile
from convcli.geometry import Plan, Shape
from convcli.layers.layer import Layer
from convcli.layers.pool import Pool

_MOST_MACS = 2**24  # Where a sum runs on over positions, each sample needs all the sums before it.


def carrying(layer: Layer) -> Iterator[Change]:
    sides = tuple(range(2, len(layer.output.shape)))
    loops: dict[Shape, str] = {(1,): "from one channel to the next"}
    if sides:
        loops[sides[-1:]] = "along each row"
    if sides and prod(layer.output.shape) <= MOST_CELLS and (layer.costs.macs or 0) <= _MOST_MACS:
        loops.setdefault(sides, "from one position to the next")
        loops[0, 1, *sides] = "from the first value to the last, channel by channel"
        loops[0, *sides, 1] = "from the first value to the last, pixel by pixel"
    what = "sum" if layer.sum_length else "maximum"
    for rank, (axes, words) in enumerate(loops.items()):
        for carries_bias in (False, True)[: 1 + layer.biased]:
            slip = with_sums(partial(_carried, axes, carries_bias))
            yield Change(f"the {what} is not reset: it is carried {words}", cost=LESS_COMMON + rank / 20, slip=slip)


def _carried(axes: Shape, carries_bias: bool, layer: Layer, xs: list[Readable], tile: Tile) -> Array:
    whole = Tile.whole(layer.output.shape)
    region = Tile(whole[axis] if axis in axes else own for axis, own in enumerate(tile))
    sums, last = layer.sums(xs, region), range(-len(axes), 0)
    bias = layer.add_bias(np.zeros_like(sums), region) if carries_bias else 0
    moved = np.moveaxis(sums + bias, axes, last)
    carried = (np.add if layer.sum_length else np.maximum).accumulate(moved.reshape(*moved.shape[: last[0]], -1), -1)
    return (np.moveaxis(carried.reshape(moved.shape), last, axes) - bias)[tile.within(region)]


def starting(layer: Pool) -> Iterator[Change]:
    if not layer.average:
        slip = with_sums(lambda layer, xs, tile: np.maximum(layer.sums(xs, tile), -layer.input_zeros[0]))
        yield Change("the maximum starts at 0", cost=0.95, slip=slip)


def overhang(layer: Pool) -> Iterator[Change]:
    def counting_all(layer: Pool) -> Pool:
        ends = (axis.cells(range(axis.outputs)).stop - axis.length for axis in layer.plan)
        plan = Plan(axis._replace(after=max(axis.after, end)) for axis, end in zip(layer.plan, ends, strict=True))
        return patched(layer, plan=plan, padding_counts=True)

    if layer.average:
        words = "the average counts the overhang: every window is divided by its full size"
        yield Change(words, tools="PyTorch's divisor_override, a constant divisor", cost=1.2, slip=counting_all)
