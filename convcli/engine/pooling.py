"""Maxima and averages over the same windows, forward and backward."""

from math import prod
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array, Readable, Scratch, memory_order
from convcli.engine.source import Source, parts
from convcli.engine.tiles import INTERLEAVED, Tile, Tiling, block, tile_bytes
from convcli.engine.unfold import empty_col, fold_tiles, unfold
from convcli.geometry import Axis, Shape

_PATCH_BYTES = 2**22
_MOST_TAPS = 1024  # Larger windows are read in pieces, which bounds the memory.


def lowest(dtype: np.dtype) -> float:
    return -np.inf if dtype.kind == "f" else np.iinfo(dtype).min


def counts(axis: Axis, outputs: range, counted: range) -> Array:
    """How many taps of each window fall on the `counted` cells."""
    starts = axis.tap(0, outputs)
    start = np.arange(starts.start, starts.stop, starts.step)
    first, stop = (np.clip(-((start - end) // axis.dilation), 0, axis.kernel) for end in (counted.start, counted.stop))
    return np.asarray(stop - first)


class PoolJob(NamedTuple):
    source: Source
    """Its fill must not change the result unless `padding_counts`."""
    average: bool
    padding_counts: bool
    whole_channels: bool = False

    def counted(self, axis: Axis) -> range:
        """The cells that take part. What `ceil` adds past the padding never does."""
        return range(-axis.before, axis.length + axis.after) if self.padding_counts else range(axis.length)

    def divisors(self, tile: Tile, dtype: np.dtype) -> Array:
        rows, columns = self.source.plan
        down, across = counts(rows, tile.rows, self.counted(rows)), counts(columns, tile.columns, self.counted(columns))
        even = down.min() == down.max() and across.min() == across.max()
        return np.asarray(down[0] * across[0] if even else np.outer(down, across), dtype)

    def takes_part(self, tile: Tile) -> Array:
        """(FH, FW, OH, OW): whether each tap of each window does."""
        masks = []
        for axis, outputs in zip(self.source.plan, (tile.rows, tile.columns), strict=True):
            cells, counted = np.add.outer(axis.window(0), np.multiply(outputs, axis.stride)), self.counted(axis)
            masks.append((cells >= counted.start) & (cells < counted.stop))
        return np.asarray(masks[0][:, None, :, None] & masks[1][None, :, None, :])


class Pool:
    """The forward path: reduce each window's rows, then its columns."""

    name = "rows, then columns"

    def __init__(self, job: PoolJob, region: Tile) -> None:
        self.job, self.dtype, self.order = job, job.source.dtype, memory_order(job.source.x)
        self.combine = np.add if job.average else np.maximum
        steps = [min(axis.stride, 2 * axis.kernel) for axis in job.source.plan]
        reach = [min(axis.span, 2 * min(axis.kernel, _MOST_TAPS)) for axis in job.source.plan]
        cell_bytes = prod(steps) * self.dtype.itemsize
        budget = min(_PATCH_BYTES, tile_bytes(prod(region.shape) * cell_bytes))
        # A tile much lower than the window would read mostly overlap.
        least = (1, len(region.channels) if job.whole_channels else 1, max(1, reach[0] // steps[0] // 2), 1)
        images, channels, *positions = block(region.shape, max(1, budget // cell_bytes), self.order, least)
        plane_bytes = self.dtype.itemsize * prod(
            (n - 1) * step + r for n, step, r in zip(positions, steps, reach, strict=True)
        )
        planes = block((images, channels, 1, 1), 2 * budget // plane_bytes, self.order, least)[:2]
        self.most, self.worker_bytes = (*planes, *positions), 3 * prod(planes) * plane_bytes

    def tiles(self, region: Tile) -> Tiling:
        return Tiling(region, self.most)

    def compute(self, tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        out = scratch.array("out", tile.shape, self.dtype, self.order) if target is None else target
        for number, part in enumerate(parts(self.job.source.plan, tile, _MOST_TAPS)):
            patch = self._without_overhang(self.job.source.read(part.cells, scratch, self.order), part.cells)
            by_rows = part._replace(columns=part.columns._replace(taps=slice(0, 1), stride=1))
            wide = tile._replace(columns=range(patch.shape[3]))
            half = scratch.array("half", wide.shape, self.dtype, self.order)
            self._reduce(by_rows.windows(patch, wide)[:, :, :, 0], half, fresh=True)
            by_columns = part._replace(rows=part.rows._replace(taps=slice(0, 1), stride=1))
            self._reduce(by_columns.windows(half, tile)[:, :, 0], out, fresh=number == 0)
        if self.job.average:
            out /= self.job.divisors(tile, self.dtype)
        return out

    def _without_overhang(self, patch: Array, cells: Tile) -> Array:
        if self.job.padding_counts:
            for index, axis in enumerate(self.job.source.plan, 2):
                kept = len(range(cells[index].start, self.job.counted(axis).stop, cells[index].step))
                if kept < len(cells[index]):
                    patch.swapaxes(0, index)[kept:] = 0 if self.job.average else lowest(self.dtype)
        return patch

    def _reduce(self, taps: Array, out: Array, fresh: bool) -> None:
        """Combine axis 2 of `taps` into `out`."""
        if taps.shape[2] > max(4, min(32, out.shape[3])):
            taps = self.combine.reduce(taps, axis=2, keepdims=True)
        elif self.order == INTERLEAVED and 1 < out.shape[1] <= 4 and taps.strides[4] != out.strides[3]:
            for channel in range(out.shape[1]):  # NumPy would loop over just one pixel's channels at a time.
                self._reduce(taps[:, channel : channel + 1], out[:, channel : channel + 1], fresh)
            return
        operands = ([] if fresh else [out]) + [taps[:, :, tap] for tap in range(taps.shape[2])]
        if len(operands) == 1:
            out[...] = operands[0]
        for number, operand in enumerate(operands[1:]):
            self.combine(out if number else operands[0], operand, out=out)


def winners(job: PoolJob, tile: Tile, scratch: Scratch, order: Shape) -> Array:
    """Each window's winning tap, counted in row-major order: the first maximum or, as in PyTorch, the last NaN."""
    plan, taps = job.source.plan, job.source.plan.taps
    col = unfold(job.source, tile, empty_col(plan, tile, job.source.dtype, scratch, order), scratch, order)
    takes_part = job.takes_part(tile)
    everywhere = takes_part.all()
    if job.padding_counts and not everywhere:
        np.copyto(col, lowest(col.dtype), where=~takes_part)
    best = col.max((2, 3), keepdims=True)
    hits = col == best if everywhere else (col == best) & takes_part
    rank = np.arange(taps, 0, -1, dtype=np.min_scalar_type(taps)).reshape(*plan.size, 1, 1)
    first: Array = taps - (hits * rank).max((2, 3))
    if (undefined := np.isnan(best[:, :, 0, 0])).any():
        last = ((np.isnan(col) & takes_part) * rank[::-1, ::-1]).max((2, 3)) - 1
        return np.where(undefined, last, first)
    return first


def gradient_col(job: PoolJob, tile: Tile, dout: Array, scratch: Scratch, order: Shape) -> Array:
    """A tile's `dcol`: each output's gradient, shared among the taps of its window."""
    plan = job.source.plan
    if job.average:
        chosen, dout = job.takes_part(tile), dout / job.divisors(tile, dout.dtype)
    else:
        won = winners(job, tile, scratch, order)
        chosen = won[:, :, None, None] == np.arange(plan.taps, dtype=won.dtype).reshape(*plan.size, 1, 1)
    dcol = empty_col(plan, tile, dout.dtype, scratch, order)
    if np.isfinite(dout).all():
        np.multiply(dout[:, :, None, None], chosen, out=dcol)
    else:  # Zero times NaN would leak to the taps that were not chosen.
        dcol[...] = np.where(chosen, dout[:, :, None, None], 0)
    return dcol


def backward(job: PoolJob, dout: Readable, dx: Array) -> None:
    def col_of(tile: Tile, scratch: Scratch, order: Shape) -> Array:
        return gradient_col(job, tile, dout[tile.slices].astype(dx.dtype, copy=False), scratch, order)

    fold_tiles(job.source.plan, job.source.mode, dx, col_of)
