"""A kernel that is a column times a row, such as a box or a Gaussian: two thin passes, with nothing unfolded.

Each pass multiplies overlapping blocks of the patch by a band matrix of shifted copies of the weights. The band's zeros
would spread a NaN or an infinity, so a tile that holds one is computed directly.
"""

from math import prod

import numpy as np

from convcli.engine.arrays import Array, Scratch, memory_order
from convcli.engine.fast.planes import INTERLEAVED, PLANAR, Planes, lines_for, lines_of, strided
from convcli.engine.path import Path, fill
from convcli.engine.tiles import MOST_WORKER_BYTES, Tile, block

_TILE_BYTES = 2**22
_MOST_LANES = 4  # The band widens with every interleaved channel, so more are taken apart first.


def factors(job: Planes) -> tuple[Array, Array] | None:
    """The column and the row, if their product is the kernel to within its rounding, and exactly for integers."""
    kernels = job.distinct_kernels()
    kernel = kernels[0].astype(np.float64)
    if len(kernels) > 1 or not kernel.any() or not np.isfinite(kernel).all():
        return None
    top, left = np.unravel_index(np.abs(kernel).argmax(), kernel.shape)
    unit = np.gcd.reduce(kernel[:, left].astype(np.int64)) if job.exact else np.abs(kernel[:, left]).sum()
    column = kernel[:, left] / unit
    row = kernel[top] / column[top]
    slack = 0 if job.exact else 3 * np.finfo(kernels.dtype).eps
    if (np.abs(np.outer(column, row) - kernel) > slack * np.abs(kernel)).any():
        return None
    return column.astype(kernels.dtype), row.astype(kernels.dtype)


class _Band:
    """One pass, down the second-last axis. `lanes` interleaved signals are filtered side by side."""

    def __init__(self, weights: Array, stride: int, lanes: int, outputs: int) -> None:
        matrix = np.zeros((outputs, (outputs - 1) * stride + len(weights)), weights.dtype)
        for row in range(outputs):
            matrix[row, row * stride :][: len(weights)] = weights
        self.matrix, self.stride = np.kron(matrix, np.eye(lanes, dtype=weights.dtype)), stride

    def apply(self, values: Array, out: Array) -> None:
        (size, reach), length = self.matrix.shape, out.shape[-2]
        blocks, rest = divmod(length, size)
        if blocks:
            np.matmul(
                self.matrix, _blocks(values, blocks, reach, size * self.stride), out=_blocks(out, blocks, size, size)
            )
        if rest:
            tail = values[..., blocks * size * self.stride :, :]
            np.matmul(self.matrix[:rest, : tail.shape[-2]], tail, out=out[..., -rest:, :])


def _blocks(values: Array, count: int, size: int, step: int) -> Array:
    *planes, _, width = values.shape
    *plane_steps, down, across = values.strides
    return strided(values, (*planes, count, size, width), (*plane_steps, down * step, down, across))


class Separable:
    name = "separable"

    def __init__(self, job: Planes, region: Tile, column: Array, row: Array, direct: Path) -> None:
        self.job, self.direct, self.dtype = job, direct, job.source.dtype
        self.order = memory_order(job.source.x) if len(job.weights) <= _MOST_LANES else PLANAR
        down, across = job.source.plan
        self.lanes = len(job.weights) if self.order == INTERLEAVED else 1
        self.down = _Band(column, down.stride, 1, 12 if len(column) < 24 else 24)
        self.across = _Band(row, across.stride, self.lanes, (24 if len(row) * self.lanes < 40 else 48) // self.lanes)
        self.least = (1, max(self.lanes, job.least_tile[1]), max(96, down.kernel // down.stride), 1)
        self.cells = max(
            _TILE_BYTES // (self.dtype.itemsize * down.stride * across.stride),
            prod(self.least) * 2 * across.kernel // across.stride,
        )
        self.worker_bytes = 4 * self.cells * down.stride * across.stride * self.dtype.itemsize
        self.pays = self.worker_bytes <= MOST_WORKER_BYTES
        cells = min(self.cells, max(2**17, prod(region.shape) // 2 + 1))
        self.most = block(region.shape, cells, self.order, self.least)

    def compute(self, tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        lines = lines_of(self.job.source.under(tile, scratch, self.order), self.order, scratch)
        target, out = lines_for(target, tile.shape, self.dtype, self.order, scratch)
        half = scratch.array("half", (*out.shape[:-1], lines.shape[-1]), self.dtype)
        self.down.apply(lines, half)
        self.across.apply(half.swapaxes(-1, -2), out.swapaxes(-1, -2))
        may_hold_nan = self.job.source.x.dtype.kind == "f" or not np.isfinite(self.job.source.fill)
        if may_hold_nan and not np.isfinite(np.vdot(half, half)):
            fill(target, tile, self.direct)
        return target
