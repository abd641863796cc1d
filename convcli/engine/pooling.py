"""Maxima and averages over the same windows, forward and backward."""

from functools import lru_cache, partial, reduce
from math import prod
from typing import NamedTuple

import numpy as np

from convcli.engine import workers
from convcli.engine.arrays import Array, Readable, Scratch, memory_order
from convcli.engine.backend import Backend
from convcli.engine.patches import PaddedInput, Share, add_back, packed
from convcli.engine.tiles import Tile, Tiling, pieces_of, planar, tile_bytes, tile_shape
from convcli.geometry import Axis, Shape, WindowGeometry
from convcli.im2col import col2im, windows

_PATCH_BYTES = 2**22
_MOST_TAPS = 2**20  # Larger windows are read in pieces, which bounds the memory.
_BACKWARD_CELLS = 2**18


def lowest(dtype: np.dtype) -> float:
    return -np.inf if dtype.kind == "f" else np.iinfo(dtype).min


def counts(axis: Axis, outputs: range, counted: range) -> Array:
    """How many taps of each window fall on the `counted` cells."""
    starts = axis.tap(0, outputs)
    start = np.arange(starts.start, starts.stop, starts.step)
    first, stop = (np.clip(-((start - end) // axis.dilation), 0, axis.kernel) for end in (counted.start, counted.stop))
    return np.asarray(stop - first)


class Pooled(NamedTuple):
    """An input under pooling windows."""

    source: PaddedInput
    """Its fill must not change the result unless `padding_counts`."""
    average: bool
    padding_counts: bool
    divides: bool = True
    """Otherwise an average stops at the sums."""

    def counted(self, axis: Axis) -> range:
        """The cells that take part. What `ceil` adds past the padding never does."""
        return range(-axis.before, axis.length + axis.after) if self.padding_counts else range(axis.length)

    def divisors(self, tile: Tile, dtype: np.dtype) -> Array:
        pairs = zip(self.source.geometry, tile.sides, strict=True)
        along = [counts(axis, outputs, self.counted(axis)) for axis, outputs in pairs]
        if all(each.min() == each.max() for each in along):
            return np.asarray(prod(each[0] for each in along), dtype)
        return np.asarray(reduce(np.multiply.outer, along), dtype)

    def takes_part(self, tile: Tile, taps: Tile) -> Array:
        """(taps..., positions...): whether each of these taps of each window does. It may be just True."""
        mask, rank = np.array(True), len(taps)
        for index, (axis, own, outputs) in enumerate(zip(self.source.geometry, taps, tile.sides, strict=True)):
            counted, reached = self.counted(axis), axis.with_taps(own).cells(outputs)
            if reached.start < counted.start or reached.stop > counted.stop:
                cells = np.add.outer(np.multiply(own, axis.dilation), np.multiply(outputs, axis.stride)) - axis.before
                others = [other for other in range(2 * rank) if other not in (index, rank + index)]
                mask = mask & np.expand_dims((cells >= counted.start) & (cells < counted.stop), others)
        return mask

    @property
    def pieces(self) -> Tiling:
        """The window's taps, in blocks that follow each other in row-major order."""
        return pieces_of(self.source.geometry.size, tile_shape(self.source.geometry.size, _MOST_TAPS))

    def patch(self, tile: Tile, taps: Tile, scratch: Scratch, order: Shape) -> tuple[Array, WindowGeometry]:
        """For some taps of a tile's windows. What hangs over the padding holds a value that changes nothing."""
        geometry = self.source.geometry.with_taps(taps)
        patch, local = self.source._replace(geometry=geometry).patch(tile, scratch, order)
        if self.padding_counts:
            for index, (axis, side) in enumerate(zip(self.source.geometry, packed(geometry, tile)[0], strict=True), 2):
                if side[-1][-1] >= (stop := self.counted(axis).stop):
                    overhang = np.concatenate(side) >= stop
                    patch.swapaxes(0, index)[overhang] = 0 if self.average else lowest(patch.dtype)
        return patch, local


def forward(pooled: Pooled, region: Tile, whole_channels: bool = False) -> Backend:
    """Each axis of the window is reduced in turn, so nothing is unfolded."""
    dtype, order, pieces = pooled.source.dtype, memory_order(pooled.source.x), pooled.pieces
    combine = np.add if pooled.average else np.maximum

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        out = scratch.array("out", tile.shape, dtype, order) if target is None else target
        for number, taps in enumerate(pieces):
            values, geometry = pooled.patch(tile, taps, scratch, order)
            for index, axis in enumerate(geometry, 2):
                is_last = index == values.ndim - 1
                shape = (*values.shape[:index], axis.outputs, *values.shape[index + 1 :])
                reduced = out if is_last else scratch.array(f"axis {index}", shape, dtype, order)
                _reduce(combine, values, index, axis, reduced, fresh=number == 0 or not is_last)
                values = reduced
        if pooled.average and pooled.divides:
            out /= pooled.divisors(tile, dtype)
        return out

    most, worker_bytes = _tile_shape(pooled, region, whole_channels)
    return Backend("axis by axis", dtype, compute, most, worker_bytes)


def _tile_shape(pooled: Pooled, region: Tile, whole_channels: bool) -> tuple[Shape, int]:
    geometry, order = pooled.source.geometry.with_taps(pooled.pieces[-1]), memory_order(pooled.source.x)
    steps = [min(axis.stride, 2 * axis.kernel) for axis in geometry]
    reaches = [min(axis.span, 2 * axis.kernel) for axis in geometry]
    cell_bytes = prod(steps) * pooled.source.dtype.itemsize
    budget = min(_PATCH_BYTES, tile_bytes(prod(region.shape) * cell_bytes))
    # A tile much lower than the window would read mostly overlap.
    heights = [max(1, reach // step // 2) for reach, step in zip(reaches, steps, strict=True)]
    least = (1, len(region.channels) if whole_channels else 1, *heights)
    images, channels, *positions = tile_shape(region.shape, max(1, budget // cell_bytes), order, least)
    lengths = [(count - 1) * step + reach for count, step, reach in zip(positions, steps, reaches, strict=True)]
    plane_bytes = pooled.source.dtype.itemsize * prod(lengths)
    planes = tile_shape((images, channels, *[1] * len(geometry)), 2 * budget // plane_bytes, order, least[:2])[:2]
    return (*planes, *positions), 3 * prod(planes) * plane_bytes


def _reduce(combine: np.ufunc, values: Array, index: int, axis: Axis, out: Array, fresh: bool) -> None:
    """Combine the taps of each window along one axis of `values` into `out`."""
    few_interleaved = 1 < out.shape[1] <= 4 and memory_order(values) != planar(out.ndim)
    if few_interleaved and index == out.ndim - 1 and axis.stride > 1:
        for channel in range(out.shape[1]):  # NumPy would loop over just one pixel's channels at a time.
            _reduce(combine, values[:, channel : channel + 1], index, axis, out[:, channel : channel + 1], fresh)
        return
    before = (slice(None),) * index
    if axis.kernel > max(4, min(32, out.shape[-1])):
        spans = np.lib.stride_tricks.sliding_window_view(values, axis.span, index)
        operands = [combine.reduce(spans[*before, :: axis.stride][..., :: axis.dilation], axis=-1)]
    else:
        taps = (axis.tap(tap, range(axis.outputs)) for tap in range(axis.kernel))
        operands = [values[*before, tap.start : tap.stop : tap.step] for tap in taps]
    first, *others = operands if fresh else [out, *operands]
    if not others:
        out[...] = first
    for number, operand in enumerate(others):
        combine(out if number else first, operand, out=out)


def winners(pooled: Pooled, tile: Tile, scratch: Scratch) -> Array:
    """Each window's winning tap, counted in row-major order: the first maximum or, as in PyTorch, the last NaN."""
    best, won = np.zeros(tile.shape, pooled.source.dtype), np.full(tile.shape, -1)
    for taps in pooled.pieces:
        count = prod(taps.shape)
        patch, geometry = pooled.patch(tile, taps, scratch, planar(len(tile)))
        values = np.ascontiguousarray(_by_tap(patch, geometry)).reshape(*tile.shape[:2], count, *tile.shape[2:])
        takes_part = np.broadcast_to(pooled.takes_part(tile, taps), (*taps.shape, *tile.shape[2:]))
        takes_part = takes_part.reshape(count, *tile.shape[2:])
        # A maximum over ranks is far quicker than an argmax across a short axis.
        rank = np.arange(count, 0, -1, dtype=np.min_scalar_type(count)).reshape(-1, *[1] * len(geometry))
        top = values.max(2)
        found = count - ((values == top[:, :, None]) * (takes_part * rank)).max(2).astype(int)
        if (undefined := np.isnan(top)).any():
            found[undefined] = ((np.isnan(values) * (takes_part * rank[::-1])).max(2).astype(int) - 1)[undefined]
        is_better = (found >= 0) & (found < count) & ((won < 0) | (top > best) | undefined)
        best, won = np.where(is_better, top, best), np.where(is_better, found + _first_tap(pooled, taps), won)
    return won


def shares(pooled: Pooled, tile: Tile, taps: Tile, dout: Array, won: Array | None) -> Array:
    """(N, C, taps..., positions...): each output's gradient, shared among these taps of its window."""
    spread = (slice(None), slice(None), *[None] * len(taps))
    if won is None:
        chosen, dout = pooled.takes_part(tile, taps), dout / pooled.divisors(tile, dout.dtype)
    else:
        numbers = np.arange(prod(taps.shape)).reshape(*taps.shape, *[1] * len(taps)) + _first_tap(pooled, taps)
        narrow = np.min_scalar_type(pooled.source.geometry.taps)
        chosen = won.astype(narrow)[spread] == numbers.astype(narrow)
    # Zero times NaN would leak to the taps that were not chosen.
    shared = dout[spread] * chosen if np.isfinite(dout).all() else np.where(chosen, dout[spread], 0)
    return np.broadcast_to(shared, (*tile.shape[:2], *taps.shape, *tile.shape[2:]))


def backward(pooled: Pooled, dout: Readable, dx: Array) -> None:
    geometry, pieces = pooled.source.geometry, pooled.pieces
    tiles = Tiling(Tile.whole(dout.shape), tile_shape(dout.shape, _BACKWARD_CELLS // geometry.taps))
    winners_of = lru_cache(4)(lambda tile: None if pooled.average else winners(pooled, tile, Scratch()))

    def work(number: int, scratch: Scratch) -> Share:
        tile, taps = tiles[number // len(pieces)], pieces[number % len(pieces)]
        cells, local = packed(geometry.with_taps(taps), tile)
        dcol = shares(pooled, tile, taps, dout[tile.slices].astype(dx.dtype, copy=False), winners_of(tile))
        # As one image with many channels, this is `col` transposed.
        patch = col2im(dcol.reshape(-1, prod(local.outputs)).T, local)
        return tile.slices[:2], cells, patch.reshape(*tile.shape[:2], *local.lengths)

    dx.fill(0)
    worker_bytes = 8 * dx.itemsize * max(_BACKWARD_CELLS, min(geometry.taps, _MOST_TAPS))
    items, mode = range(len(tiles) * len(pieces)), pooled.source.mode
    workers.run(items, work, partial(add_back, dx, mode), worker_bytes)


def _by_tap(patch: Array, geometry: WindowGeometry) -> Array:
    """(N, C, taps..., positions...)."""
    return np.moveaxis(windows(patch, geometry), range(1, len(geometry) + 1), range(-len(geometry), 0))


def _first_tap(pooled: Pooled, taps: Tile) -> int:
    return int(np.ravel_multi_index([own.start for own in taps], pooled.source.geometry.size))
