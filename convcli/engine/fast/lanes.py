"""Many interleaved channels, each with its own filter: multiply and add where they lie.

BLAS would need the channels taken apart and put back, which costs more than the arithmetic.
"""

import numpy as np

from convcli.engine.arrays import Array, Scratch
from convcli.engine.fast.planes import INTERLEAVED, Planes, lines_for, lines_of, strided
from convcli.engine.tiles import Tile, block

_TILE_CELLS = 2**18
_LINE = 2**13


class Lanes:
    name = "lanes"

    def __init__(self, job: Planes, region: Tile) -> None:
        self.source, self.dtype = job.source, job.source.dtype
        self.wide = min(len(region[3]), max(1, _LINE // len(job.weights)))
        # Repeated for each column, the weights make a whole row of pixels one loop.
        self.weights = np.tile(job.weights.transpose(2, 3, 1, 0), (1, 1, self.wide, 1))
        self.worker_bytes = 8 * _TILE_CELLS * self.dtype.itemsize
        shape = (*region.shape[:3], self.wide)
        self.most = block(shape, _TILE_CELLS, INTERLEAVED, (1, shape[1]))

    def compute(self, tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        down, across = self.source.plan
        lines = lines_of(self.source.under(tile, scratch, INTERLEAVED), INTERLEAVED, scratch)
        target, out = lines_for(target, tile.shape, self.dtype, INTERLEAVED, scratch)
        image, row, item = lines.strides
        pixel = len(tile.channels) * item
        runs = (1, out.shape[2]) if across.stride == 1 else (len(tile[3]), len(tile.channels))
        steps = (row, pixel, image, row * down.stride, pixel * across.stride, item)
        windows = strided(lines, (*self.source.plan.size, *out.shape[:2], *runs), steps)
        weights = self.weights[:, :, : len(tile[3])].reshape(*self.source.plan.size, *runs)
        np.einsum("ijnhwc,ijwc->nhwc", windows, weights, out=out.reshape(*out.shape[:2], *runs))
        return target
