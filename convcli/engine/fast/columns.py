"""One mid-sized or dilated filter per channel, with nothing unfolded.

One matrix product slides every column of the kernel down the patch. A second adds up those FW results, each shifted
sideways by its column's place. Both read views, and the first is far more efficient than a matrix-vector product.
"""

from math import prod

import numpy as np

from convcli.engine.arrays import Array, Scratch
from convcli.engine.fast.planes import INTERLEAVED, SHORTEST_LINE, Planes, lines_for, lines_of, strided
from convcli.engine.tiles import MOST_WORKER_BYTES, Tile, block, tile_bytes

_LINE = 4096


class Columns:
    """The stride across must be 1."""

    name = "columns"

    def __init__(self, job: Planes, region: Tile) -> None:
        self.job, self.dtype, self.kernels = job, job.source.dtype, job.distinct_kernels()
        (images, channels, rows, columns), (down, across) = region.shape, job.source.plan
        self.order = job.line_order(self.kernels)
        lanes = channels if self.order == INTERLEAVED else 1
        wide = min(columns, max(_LINE // lanes, 16 * across.span))
        cell_bytes = (across.kernel + down.stride) * self.dtype.itemsize
        cells = tile_bytes(prod(region.shape) * cell_bytes) // cell_bytes
        least = (1, max(lanes, job.least_tile[1]), down.span, wide)
        self.most = block((images, channels, rows, wide), cells, self.order, least)
        line_bytes = prod(self.most[:2]) * (wide + across.span) * self.dtype.itemsize
        self.worker_bytes = line_bytes * (self.most[2] * (across.kernel + down.stride + 1) + down.span)
        self.pays = wide * lanes >= SHORTEST_LINE and 2 * wide > across.span and self.worker_bytes <= MOST_WORKER_BYTES

    def compute(self, tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        down, across = self.job.source.plan
        lines = lines_of(self.job.source.under(tile, scratch, self.order), self.order, scratch)
        target, out = lines_for(target, tile.shape, self.dtype, self.order, scratch)
        *plane_steps, step, item = lines.strides
        shape = (*out.shape[:-1], down.kernel, lines.shape[-1])
        windows = strided(lines, shape, (*plane_steps, step * down.stride, step * down.dilation, item))
        kernels = self.kernels if len(self.kernels) == 1 else self.kernels[tile.slices[1]]
        slid = scratch.array("half", (*shape[:-2], across.kernel, shape[-1]), self.dtype)
        np.matmul(kernels.swapaxes(1, 2)[:, None], windows, out=slid)
        shift = slid.strides[-2] + across.dilation * (out.shape[-1] // len(tile[3])) * item
        shifted = strided(slid, (*slid.shape[:-1], out.shape[-1]), (*slid.strides[:-2], shift, item))
        np.matmul(np.ones((1, across.kernel), self.dtype), shifted, out=out[..., None, :])
        return target
