"""One filter per channel: unfold along the width only.

In a buffer of (input row, FW, width), the FH * FW lines that one output row needs lie side by side. So each output row
is one matrix-vector product on a view, and the input is copied FW times instead of FH * FW times.
"""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from convcli.engine.arrays import Array, Scratch, blas_view, copy_into, memory_order
from convcli.engine.job import ConvJob
from convcli.engine.tiles import INTERLEAVED, PLANAR, Tile, Tiling, block
from convcli.geometry import Pair

_BUFFER_BYTES = 2**21
_LARGEST_BUFFER_BYTES = 24 * 2**20
_WINDOW_BYTES = 2**16  # The lines of one output row should stay in the nearest caches.


def factors(job: ConvJob) -> list[Array]:
    """The kernels to apply in turn, each (C or 1, FH, FW): a column and a row if they are as good and much cheaper."""
    kernels = job.weights[:, 0]
    if (kernels != kernels[0]).any():
        return [kernels]
    kernel = kernels[0].astype(np.float64)
    if min(kernel.shape) >= 4 and kernel.any() and np.isfinite(kernel).all():
        top, left = np.unravel_index(np.abs(kernel).argmax(), kernel.shape)
        unit = np.gcd.reduce(kernel[:, left].astype(np.int64)) if job.exact else kernel[top, left]
        column = kernel[:, left] / unit
        row = kernel[top] / column[top]
        slack = 0 if job.exact else 2 * np.finfo(kernels.dtype).eps
        if (np.abs(np.outer(column, row) - kernel) <= slack * np.abs(kernel)).all():
            return [column.astype(kernels.dtype)[None, :, None], row.astype(kernels.dtype)[None, None, :]]
    return [kernels[:1]]


class Rows:
    def __init__(self, job: ConvJob, kernels: list[Array]) -> None:
        self.job, self.dtype, self.kernels = job, job.source.dtype, [np.ascontiguousarray(each) for each in kernels]
        self.name = "rows" if len(kernels) == 1 else "separable"
        rows, columns = job.source.plan
        self.strides = [(rows.stride, columns.stride)] if len(kernels) == 1 else [(rows.stride, 1), (1, columns.stride)]
        # With one kernel for all channels, interleaved pixels are simply a wider row.
        self.order = memory_order(job.source.x) if len(kernels[0]) == 1 else PLANAR
        self.lanes = len(job.weights) if self.order == INTERLEAVED else 1
        _, high, wide = kernels[-1].shape
        self.taps = high * wide if len(kernels) == 1 else rows.kernel + 3 * wide
        self.line = max(256, self.lanes, _WINDOW_BYTES // (high * wide * self.dtype.itemsize))
        row_bytes = wide * self.line * self.dtype.itemsize * rows.stride
        self.rows = max(_BUFFER_BYTES // row_bytes, 2 * (high - 1), 8)
        patch_bytes = (self.rows * rows.stride + rows.kernel) * (self.line + wide * self.lanes) * self.dtype.itemsize
        planes = job.least_tile[1] // self.lanes or 1
        self.worker_bytes = ((self.rows + high) * row_bytes + 2 * columns.stride * patch_bytes) * planes
        self.fits = self.worker_bytes <= 2 * _LARGEST_BUFFER_BYTES

    def width(self, region: Tile) -> int:
        return len(region.columns) * self.lanes

    def tiles(self, region: Tile) -> Tiling:
        images, channels, rows, columns = region.shape
        narrow = (images, channels, rows, min(columns, self.line // self.lanes))
        least = (1, max(self.lanes, self.job.least_tile[1]), min(rows, self.rows), narrow[3])
        return Tiling(region, block(narrow, self.rows * self.line, self.order, least))

    def compute(self, tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        values = self.job.source.patch(tile, scratch, self.order)
        for number, (kernels, stride) in enumerate(zip(self.kernels, self.strides, strict=True), 1):
            own = kernels if len(kernels) == 1 else kernels[tile.slices[1]]
            values = self._filter(values, own, stride, scratch, target if number == len(self.kernels) else None, number)
        return values

    def _filter(
        self, patch: Array, kernels: Array, stride: Pair, scratch: Scratch, target: Array | None, number: int
    ) -> Array:
        _, high, wide = kernels.shape
        rows, columns = (patch.shape[2] - high) // stride[0] + 1, (patch.shape[3] - wide) // stride[1] + 1
        lines = self._lines(patch, wide, columns, stride[1], scratch)
        *planes, _, line = lines.shape
        *plane_steps, step, item = lines.strides
        windows_shape, steps = (*planes, rows, high * wide, line), (*plane_steps, step * wide * stride[0], step, item)
        windows = as_strided(lines, windows_shape, steps, writeable=False)
        out = None if target is None else self._as_lines(target)
        if target is None or out is None:
            target = scratch.array(f"pass {number}", (*patch.shape[:2], rows, columns), self.dtype, self.order)
            out = self._as_lines(target)
        assert out is not None
        np.matmul(kernels.reshape(-1, 1, 1, high * wide), windows, out=out[..., None, :])
        return target

    def _lines(self, patch: Array, wide: int, columns: int, stride: int, scratch: Scratch) -> Array:
        """(N, planes, input rows * FW, width): each input row, then the same row shifted by each further tap."""
        if wide == stride == 1 and (lines := self._as_lines(patch)) is not None:
            return lines
        images, channels, rows, _ = patch.shape
        shape, across = (images, channels, rows, wide, columns), patch.strides[3]
        order = (0, 1, 2, 3, 4) if self.order == PLANAR else (0, 2, 3, 4, 1)
        shifted = scratch.array("col", shape, self.dtype, order)
        copy_into(shifted, as_strided(patch, shape, (*patch.strides[:3], across, across * stride)))
        return shifted.transpose(order).reshape(images, self._planes(patch), rows * wide, -1)

    def _as_lines(self, values: Array) -> Array | None:
        lines = blas_view(values.transpose(self.order), (len(values), self._planes(values), values.shape[2], -1))
        return lines if lines is not None and lines.strides[-1] == lines.itemsize else None

    def _planes(self, values: Array) -> int:
        return values.shape[1] if self.order == PLANAR else 1
