"""Max, average and median pooling in NumPy, forward and backward."""

from functools import lru_cache, partial, reduce
from math import prod
from typing import Literal, NamedTuple

import numpy as np

from convcli import limits
from convcli.engine import workers
from convcli.engine.arrays import Array, Readable, Scratch, memory_order
from convcli.engine.backend import Backend
from convcli.engine.patches import GradientPatch, PaddedInput, add_back, patch_geometry
from convcli.engine.tiles import Tile, Tiling, planar, tap_blocks, tile_bytes, tile_shape
from convcli.geometry import Axis, Shape, WindowGeometry
from convcli.im2col import col2im, windows

_PATCH_BYTES = 2**22
_MOST_TAPS = 2**20  # Larger windows are read in blocks of taps, which bounds the memory.
_BACKWARD_CELLS = 2**18
_SORTED_CELLS = 2**20

Operation = Literal["max", "average", "median"]


def lowest(dtype: np.dtype) -> float:
    """Return the value that changes no maximum."""
    return -np.inf if dtype.kind == "f" else np.iinfo(dtype).min


def counts(axis: Axis, outputs: range, counted: range) -> Array:
    """Return, for each of the `outputs`, how many taps of its window fall on the `counted` cells."""
    first_taps = axis.tap(0, outputs)
    starts = np.arange(first_taps.start, first_taps.stop, first_taps.step)

    def taps_before(cell: int) -> Array:
        rounded_up = (cell + axis.dilation - 1 - starts) // axis.dilation
        return np.clip(rounded_up, 0, axis.kernel)

    return np.asarray(taps_before(counted.stop) - taps_before(counted.start))


class PoolingInput(NamedTuple):
    """An input together with the settings of the pooling that is applied to it."""

    source: PaddedInput
    """Unless `padding_counts` is set, the source's `fill` must be a value that does not change the result."""
    operation: Operation
    padding_counts: bool
    """Whether the padding takes part, like PyTorch's `count_include_pad`."""
    divides: bool = True
    """If this is False, average pooling returns the sums, and the caller divides."""
    skips_nan: bool = False
    """Whether a maximum or a median leaves NaN out. Otherwise one NaN makes the result NaN."""

    @property
    def average(self) -> bool:
        return self.operation == "average"

    @property
    def sorts(self) -> bool:
        """Whether the result is picked from each window's sorted cells."""
        return self.operation == "median" or self.skips_nan

    def counted(self, axis: Axis) -> range:
        """Return the cells that take part along one axis. Those that `ceil` adds past the padding never do."""
        return range(-axis.before, axis.length + axis.after) if self.padding_counts else range(axis.length)

    def divisors(self, tile: Tile, dtype: np.dtype) -> Array:
        """Return how many cells take part in each window of a tile, as a single number if they all agree."""
        axes = zip(self.source.geometry, tile.sides, strict=True)
        counts_by_axis = [counts(axis, outputs, self.counted(axis)) for axis, outputs in axes]
        if all(axis_counts.min() == axis_counts.max() for axis_counts in counts_by_axis):
            return np.asarray(prod(axis_counts[0] for axis_counts in counts_by_axis), dtype)
        return np.asarray(reduce(np.multiply.outer, counts_by_axis), dtype)

    def takes_part(self, tile: Tile, taps: Tile) -> Array:
        """Return a mask of the taps that take part in each window. It broadcasts to (taps..., positions...)."""
        mask = np.array(True)
        rank = len(taps)
        for index, (axis, axis_taps, outputs) in enumerate(zip(self.source.geometry, taps, tile.sides, strict=True)):
            counted = self.counted(axis)
            reached = axis.with_taps(axis_taps).cells(outputs)
            if reached.start < counted.start or reached.stop > counted.stop:
                cells = (
                    np.add.outer(np.multiply(axis_taps, axis.dilation), np.multiply(outputs, axis.stride)) - axis.before
                )
                other_axes = [other for other in range(2 * rank) if other not in (index, rank + index)]
                mask = mask & np.expand_dims((cells >= counted.start) & (cells < counted.stop), other_axes)
        return mask

    @property
    def tap_blocks(self) -> Tiling:
        """The window's taps, in blocks that follow each other in row-major order."""
        return tap_blocks(self.source.geometry.size, tile_shape(self.source.geometry.size, _MOST_TAPS))

    def patch(self, tile: Tile, taps: Tile, scratch: Scratch, order: Shape) -> tuple[Array, WindowGeometry]:
        """Return the patch that some taps of a tile's windows read, and the geometry of those taps on it.

        Where a window reaches past the padding, the patch holds a value that does not change the result.
        """
        geometry = self.source.geometry.with_taps(taps)
        patch, local_geometry = self.source._replace(geometry=geometry).patch(tile, scratch, order)
        if self.padding_counts:
            cells, _ = patch_geometry(geometry, tile)
            for index, (axis, ranges) in enumerate(zip(self.source.geometry, cells, strict=True), start=2):
                stop = self.counted(axis).stop
                if ranges[-1][-1] >= stop:
                    overhang = np.concatenate(ranges) >= stop
                    patch.swapaxes(0, index)[overhang] = 0 if self.average else lowest(patch.dtype)
        return patch, local_geometry


def forward(pooled: PoolingInput, region: Tile, whole_channels: bool = False) -> Backend:
    """Return a backend that reduces one axis of the window at a time, so that no `col` matrix is needed."""
    dtype = pooled.source.dtype
    order = memory_order(pooled.source.x)
    blocks = pooled.tap_blocks
    combine = np.add if pooled.average else np.maximum

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        out = scratch.array("out", tile.shape, dtype, order) if target is None else target
        for number, taps in enumerate(blocks):
            values, geometry = pooled.patch(tile, taps, scratch, order)
            for index, axis in enumerate(geometry, start=2):
                is_last = index == values.ndim - 1
                shape = (*values.shape[:index], axis.outputs, *values.shape[index + 1 :])
                reduced = out if is_last else scratch.array(f"axis {index}", shape, dtype, order)
                _reduce_axis(combine, values, index, axis, reduced, overwrite=number == 0 or not is_last)
                values = reduced
        if pooled.average and pooled.divides:
            out /= pooled.divisors(tile, dtype)
        return out

    max_tile, worker_bytes = _plan_tile(pooled, region, whole_channels)
    return Backend("axis by axis", dtype, compute, max_tile, worker_bytes)


def by_sorting(pooled: PoolingInput, region: Tile, whole_channels: bool = False) -> Backend:
    """Return a backend that sorts each row of `col` and picks one of its cells."""
    dtype = pooled.source.dtype
    taps = pooled.source.geometry.taps

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        return _pick(pooled, *_col_of_tile(pooled, tile, scratch)).astype(dtype, copy=False)

    max_tile = tile_shape(region.shape, _SORTED_CELLS // taps, least=(1, len(region.channels) if whole_channels else 1))
    worker_bytes = 4 * prod(max_tile) * taps * max(4, dtype.itemsize)
    limits.require_memory(worker_bytes, f"sorting windows of {taps:,} cells")
    return Backend("sorted windows", dtype, compute, max_tile, worker_bytes)


def winners(pooled: PoolingInput, tile: Tile, scratch: Scratch) -> Array:
    """Return the tap that holds each window's maximum or median, by its number in row-major order.

    The winner is the first tap with that value. If the value is NaN, it is the last NaN, as in PyTorch.
    """
    if not pooled.sorts:
        return _argmax(pooled, tile, scratch)
    col, takes_part = _col_of_tile(pooled, tile, scratch)
    picked = _pick(pooled, col.copy(), takes_part)
    first = ((col == picked[..., None]) & takes_part).argmax(-1)
    last_nan = col.shape[-1] - 1 - np.flip(np.isnan(col) & takes_part, -1).argmax(-1)
    return np.where(np.isnan(picked), last_nan, first)


def _col_of_tile(pooled: PoolingInput, tile: Tile, scratch: Scratch) -> tuple[Array, Array]:
    """Copy a tile's windows to (N, C, positions..., taps), and return a mask of the taps that take part with them."""
    size = pooled.source.geometry.size
    all_taps = Tile.whole(size)
    patch, geometry = pooled.patch(tile, all_taps, scratch, planar(len(tile)))
    # NumPy sorts with vector instructions only from 32 bits on, on most processors.
    dtype = patch.dtype if patch.itemsize >= 4 else np.int32
    col = scratch.array("col", (*tile.shape, *size), dtype)
    col[...] = np.moveaxis(windows(patch, geometry), len(size) + 1, 1)
    takes_part = pooled.takes_part(tile, all_taps)
    if takes_part.ndim:
        by_tap = np.broadcast_to(takes_part, (*size, *tile.shape[2:])).reshape(-1, *tile.shape[2:])
        takes_part = np.moveaxis(by_tap, 0, -1)
    return col.reshape(*tile.shape, -1), takes_part


def _pick(pooled: PoolingInput, col: Array, takes_part: Array) -> Array:
    """Sort the rows of `col` in place, and return each one's median or maximum.

    Of an even number of cells, the median is the upper middle one.
    """
    is_float = col.dtype.kind == "f"
    cells: Array = np.array(col.shape[-1])
    if takes_part.ndim:  # The other taps get a value that is sorted to the end.
        np.copyto(col, np.nan if is_float else np.iinfo(col.dtype).max, where=~takes_part)
        cells = takes_part.sum(-1)
    col.sort(-1)

    def at(place: Array) -> Array:
        if not place.ndim:
            return col[..., place].copy()
        return np.take_along_axis(col, np.broadcast_to(place, col.shape[:-1])[..., None], -1)[..., 0]

    if pooled.skips_nan:
        cells = np.maximum(1, np.count_nonzero(~np.isnan(col), -1))
    last = cells - 1
    picked = at(cells // 2 if pooled.operation == "median" else last)
    if is_float:
        picked[np.isnan(at(last))] = np.nan
    return picked


def _argmax(pooled: PoolingInput, tile: Tile, scratch: Scratch) -> Array:
    """Find the winners of a max pooling, a block of taps at a time."""
    best_value = np.zeros(tile.shape, pooled.source.dtype)
    best_tap = np.full(tile.shape, -1)
    planes = tile.shape[:2]
    positions = tile.shape[2:]
    for taps in pooled.tap_blocks:
        count = prod(taps.shape)
        patch, geometry = pooled.patch(tile, taps, scratch, planar(len(tile)))
        values = np.ascontiguousarray(_windows_by_tap(patch, geometry)).reshape(*planes, count, *positions)
        takes_part = np.broadcast_to(pooled.takes_part(tile, taps), (*taps.shape, *positions))
        takes_part = takes_part.reshape(count, *positions)

        # NumPy's argmax is slow across a short axis. So the taps get scores from `count` down to 1, and the highest
        # score among the maxima identifies the first of them.
        scores = np.arange(count, 0, -1, dtype=np.min_scalar_type(count)).reshape(-1, *[1] * len(geometry))
        maximum = values.max(axis=2)
        is_maximum = values == maximum[:, :, None]
        tap = count - (is_maximum * (takes_part * scores)).max(axis=2).astype(int)
        has_nan = np.isnan(maximum)
        if has_nan.any():
            last_nan = (np.isnan(values) * (takes_part * np.flip(scores, 0))).max(axis=2).astype(int) - 1
            tap[has_nan] = last_nan[has_nan]

        has_winner = (tap >= 0) & (tap < count)
        is_better = has_winner & ((best_tap < 0) | (maximum > best_value) | has_nan)
        best_value = np.where(is_better, maximum, best_value)
        best_tap = np.where(is_better, tap + _first_tap(pooled, taps), best_tap)
    return best_tap


def shares(pooled: PoolingInput, tile: Tile, taps: Tile, dout: Array, won: Array | None) -> Array:
    """Distribute each output's gradient among some taps of its window. The result is (N, C, taps..., positions...).

    `won` is the result of `winners`. For average pooling, it is None.
    """
    add_tap_axes = (slice(None), slice(None), *[None] * len(taps))
    if won is None:
        chosen = pooled.takes_part(tile, taps)
        dout = dout / pooled.divisors(tile, dout.dtype)
    else:
        tap_numbers = np.arange(prod(taps.shape)).reshape(*taps.shape, *[1] * len(taps)) + _first_tap(pooled, taps)
        tap_dtype = np.min_scalar_type(pooled.source.geometry.taps)
        chosen = won.astype(tap_dtype)[add_tap_axes] == tap_numbers.astype(tap_dtype)
    # Multiplying is faster, but zero times NaN is NaN, which would reach the taps that were not chosen.
    dcol = dout[add_tap_axes] * chosen if np.isfinite(dout).all() else np.where(chosen, dout[add_tap_axes], 0)
    return np.broadcast_to(dcol, (*tile.shape[:2], *taps.shape, *tile.shape[2:]))


def backward(pooled: PoolingInput, dout: Readable, dx: Array) -> None:
    """Fill `dx` with the gradient of the input."""
    geometry = pooled.source.geometry
    blocks = pooled.tap_blocks
    tiles = Tiling(Tile.whole(dout.shape), tile_shape(dout.shape, _BACKWARD_CELLS // geometry.taps))

    @lru_cache(4)
    def winners_of(tile: Tile) -> Array | None:
        return None if pooled.average else winners(pooled, tile, Scratch())

    def work(number: int, scratch: Scratch) -> GradientPatch:
        tile = tiles[number // len(blocks)]
        taps = blocks[number % len(blocks)]
        cells, local_geometry = patch_geometry(geometry.with_taps(taps), tile)
        dcol = shares(pooled, tile, taps, dout[tile.slices].astype(dx.dtype, copy=False), winners_of(tile))
        # Seen as one image with N * C channels, `dcol` is the transpose of a `col` matrix.
        patch = col2im(dcol.reshape(-1, prod(local_geometry.outputs)).T, local_geometry)
        return tile.slices[:2], cells, patch.reshape(*tile.shape[:2], *local_geometry.lengths)

    dx.fill(0)
    worker_bytes = 8 * dx.itemsize * max(_BACKWARD_CELLS, min(geometry.taps, _MOST_TAPS))
    items = range(len(tiles) * len(blocks))
    workers.run(items, work, partial(add_back, dx, pooled.source.mode), worker_bytes)


def _plan_tile(pooled: PoolingInput, region: Tile, whole_channels: bool) -> tuple[Shape, int]:
    """Return the shape of the largest tile of outputs, and the memory that a worker needs for it."""
    geometry = pooled.source.geometry.with_taps(pooled.tap_blocks[-1])
    order = memory_order(pooled.source.x)
    itemsize = pooled.source.dtype.itemsize
    # A patch leaves out what a large stride or dilation skips, which caps both of these. See `Axis.packed`.
    strides = [min(axis.stride, 2 * axis.kernel) for axis in geometry]
    spans = [min(axis.span, 2 * axis.kernel) for axis in geometry]
    bytes_per_output = prod(strides) * itemsize
    budget = min(_PATCH_BYTES, tile_bytes(prod(region.shape) * bytes_per_output))

    # A tile that is much smaller than the window would read mostly the cells that it shares with its neighbours.
    min_sides = [max(1, span // stride // 2) for span, stride in zip(spans, strides, strict=True)]
    min_tile = (1, len(region.channels) if whole_channels else 1, *min_sides)
    images, channels, *sides = tile_shape(region.shape, max(1, budget // bytes_per_output), order, min_tile)

    # With that overlap, the patch can be far past the budget. The tile then gets fewer images and channels.
    lengths = [(side - 1) * stride + span for side, stride, span in zip(sides, strides, spans, strict=True)]
    plane_bytes = itemsize * prod(lengths)
    one_position = (images, channels) + (1,) * len(geometry)
    planes = tile_shape(one_position, 2 * budget // plane_bytes, order, min_tile[:2])[:2]
    return (*planes, *sides), 3 * prod(planes) * plane_bytes


def _reduce_axis(combine: np.ufunc, values: Array, index: int, axis: Axis, out: Array, overwrite: bool) -> None:
    """Combine the taps of each window along axis number `index` of `values`, into `out`.

    Unless `overwrite` is set, what `out` already holds is combined with them too.
    """
    has_few_interleaved_channels = 1 < out.shape[1] <= 4 and memory_order(values) != planar(out.ndim)
    if has_few_interleaved_channels and index == out.ndim - 1 and axis.stride > 1:
        # NumPy's inner loop would cover only one pixel's channels, so each channel is done separately.
        for channel in range(out.shape[1]):
            one_channel = slice(channel, channel + 1)
            _reduce_axis(combine, values[:, one_channel], index, axis, out[:, one_channel], overwrite)
        return
    earlier_axes = (slice(None),) * index
    if axis.kernel > max(4, min(32, out.shape[-1])):
        spans = np.lib.stride_tricks.sliding_window_view(values, axis.span, index)
        operands = [combine.reduce(spans[*earlier_axes, :: axis.stride][..., :: axis.dilation], axis=-1)]
    else:
        taps = (axis.tap(tap, range(axis.outputs)) for tap in range(axis.kernel))
        operands = [values[*earlier_axes, tap.start : tap.stop : tap.step] for tap in taps]
    first, *others = operands if overwrite else [out, *operands]
    if not others:
        out[...] = first
    so_far = first
    for operand in others:
        combine(so_far, operand, out=out)
        so_far = out


def _windows_by_tap(patch: Array, geometry: WindowGeometry) -> Array:
    """View a patch's windows as (N, C, taps..., positions...)."""
    return np.moveaxis(windows(patch, geometry), range(1, len(geometry) + 1), range(-len(geometry), 0))


def _first_tap(pooled: PoolingInput, taps: Tile) -> int:
    """Return the row-major number of the first tap in a block of taps."""
    return int(np.ravel_multi_index([axis_taps.start for axis_taps in taps], pooled.source.geometry.size))
