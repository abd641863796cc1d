"""One filter per channel: unfold along the width only.

In a buffer of (input row, FW, width), the FH * FW lines that one output row needs lie side by side. So each output row
is one matrix-vector product on a view, and the input is copied FW times instead of FH * FW times.
"""

from math import prod

import numpy as np

from convcli.engine.arrays import Array, Scratch, copy_into
from convcli.engine.fast.planes import INTERLEAVED, PLANAR, SHORTEST_LINE, Planes, lines_for, strided
from convcli.engine.tiles import MOST_WORKER_BYTES, Tile, block, tile_bytes

_SIDE_BY_SIDE = (1, 2, 0, 3)  # A row of every image makes one line, which is how narrow images get long lines.
_WIDE_ENOUGH = 256
_WINDOW_BYTES = 2**20  # The lines of one output row should stay in the cache.


class Rows:
    name = "rows"

    def __init__(self, job: Planes, region: Tile) -> None:
        self.job, self.dtype, self.kernels = job, job.source.dtype, job.distinct_kernels()
        (images, channels, rows, columns), (down, across) = region.shape, job.source.plan
        self.read_order = job.line_order(self.kernels)
        is_narrow = self.read_order == PLANAR and columns < _WIDE_ENOUGH and images > 1
        self.order = _SIDE_BY_SIDE if is_narrow else self.read_order
        cell_bytes = (across.kernel + across.stride) * down.stride * self.dtype.itemsize
        cells = tile_bytes(prod(region.shape) * cell_bytes) // cell_bytes
        longest = max(_WIDE_ENOUGH, _WINDOW_BYTES // (job.source.plan.taps * self.dtype.itemsize))
        longest = max(longest, cells // (images * channels * (rows + down.kernel)))  # A long signal has few rows.
        lanes = channels if self.order == INTERLEAVED else min(images, longest // columns) if is_narrow else 1
        wide = min(columns, max(1, longest // lanes))
        planes = channels if self.order == INTERLEAVED else job.least_tile[1]
        least = (lanes if is_narrow else 1, planes, 2 * down.kernel, wide)
        self.most = block((lanes if is_narrow else images, channels, rows, wide), cells, self.order, least)
        input_rows = prod(self.most[:2]) * (self.most[2] + down.kernel)
        self.worker_bytes = input_rows * (wide + 1) * cell_bytes
        self.pays = wide * lanes >= SHORTEST_LINE and self.worker_bytes <= MOST_WORKER_BYTES

    def compute(self, tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        down, across = self.job.source.plan
        lines = self._unfolded(self.job.source.under(tile, scratch, self.read_order), len(tile[3]), scratch)
        *planes, _, width = lines.shape
        *plane_steps, step, item = lines.strides
        shape = (*planes, len(tile[2]), down.kernel * across.kernel, width)
        windows = strided(lines, shape, (*plane_steps, step * across.kernel * down.stride, step, item))
        target, out = lines_for(target, tile.shape, self.dtype, self.order, scratch)
        kernels = self.kernels if len(self.kernels) == 1 else self.kernels[tile.slices[1]]
        np.matmul(kernels.reshape(len(kernels), 1, 1, -1), windows, out=out[..., None, :])
        return target

    def _unfolded(self, patch: Array, columns: int, scratch: Scratch) -> Array:
        """(planes..., input rows * FW, width): each input row, then the same row shifted by each further tap."""
        axis, step, place = self.job.source.plan[1], patch.strides[3], self.order.index(2)
        shape = (*patch.shape[:3], columns, axis.kernel)
        order = (*self.order[: place + 1], 4, *self.order[place + 1 :])
        shifted = scratch.array("col", shape, self.dtype, order)
        copy_into(shifted, strided(patch, shape, (*patch.strides[:3], step * axis.stride, step)))
        stored = shifted.transpose(order)
        return stored.reshape(*stored.shape[:place], patch.shape[2] * axis.kernel, -1)
