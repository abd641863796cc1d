"""The plain path: unfold a tile of windows and multiply it by the weights."""

from math import prod

import numpy as np

from convcli.engine.arrays import Array, Scratch, blas_view, memory_order
from convcli.engine.job import ConvJob
from convcli.engine.tiles import INTERLEAVED, MOST_WORKER_BYTES, PLANAR, Tile, Tiling, block, tile_bytes
from convcli.engine.unfold import empty_col, unfold


class Im2col:
    name = "im2col"

    def __init__(self, job: ConvJob) -> None:
        self.job, self.source, self.dtype = job, job.source, job.source.dtype
        self.filters, self.channels = len(job.weights) // job.groups, job.weights.shape[1]
        interleaved = job.groups == 1 and memory_order(job.source.x) == INTERLEAVED
        self.order = INTERLEAVED if interleaved else PLANAR
        self.depth = prod(job.weights.shape[1:])
        self.matrix = job.weights.transpose(self.order).reshape(job.groups, self.filters, self.depth)
        if blas_view(self.matrix, self.matrix.shape) is None:
            self.matrix = np.ascontiguousarray(self.matrix)
        cell_bytes = (self.depth + self.filters) * self.dtype.itemsize
        cells = prod(job.output_shape) // self.filters
        self.cells = max(1, tile_bytes(cells * cell_bytes) // cell_bytes)
        # BLAS repacks the weights for each product, which is only cheap beside enough positions.
        self.cells = max(self.cells, min(self.filters // 2, MOST_WORKER_BYTES // 3 // cell_bytes))
        self.worker_bytes = 3 * self.cells * cell_bytes

    def tiles(self, region: Tile, split_filters: bool = True) -> Tiling:
        """Tiles hold whole groups, so `region` must too."""
        images, channels, rows, columns = region.shape
        groups = channels // self.filters
        together = self.job.whole_channels or (memory_order(self.source.x) == INTERLEAVED and groups <= 64)
        most = block((images, groups, rows, columns), self.cells, PLANAR, (1, groups if together else 1, 1, 1))
        tiling = Tiling(region, (most[0], most[1] * self.filters, *most[2:]), channel_unit=self.filters)
        macs = prod(region.shape) * self.depth
        if len(tiling) == 1 and self.job.groups == 1 and split_filters and not self.job.whole_channels and macs > 2**24:
            # Few positions and many weights: share out the filters instead.
            return Tiling(region, (images, -(-channels // (2 if macs < 2**30 else 4)), rows, columns))
        return tiling

    def compute(self, tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        images, positions = len(tile.images), prod(tile.shape[2:])
        # One product per image lands straight in a planar output, but repacks the weights each time.
        apart = self.order == PLANAR and positions >= self.depth and (target is None or memory_order(target) == PLANAR)
        out = None if target is None else self.matrices(target, tile, apart or images == 1)
        if target is None or out is None:
            order = self.order if apart or self.order == INTERLEAVED else (1, 0, 2, 3)
            target = scratch.array("out", tile.shape, self.dtype, order)
            out = self.matrices(target, tile, apart or images == 1)
        np.matmul(self.weights(tile), self.col(tile, scratch, apart or images == 1), out=out)
        return target

    def groups(self, tile: Tile) -> range:
        return range(tile.channels[0] // self.filters, tile.channels[-1] // self.filters + 1)

    def inputs(self, tile: Tile) -> Tile:
        """The same positions, with the input channels that the tile's filters read."""
        groups = self.groups(tile)
        return tile._replace(channels=range(groups.start * self.channels, groups.stop * self.channels))

    def weights(self, tile: Tile) -> Array:
        """(groups, filters, depth)."""
        if self.job.groups == 1:
            return self.matrix[:, tile.slices[1]]
        groups = self.groups(tile)
        return self.matrix[groups.start : groups.stop]

    def matrices(self, values: Array, tile: Tile, apart: bool) -> Array | None:
        """A view of (N, C, OH, OW) values as (images, groups, channels, positions), with the images apart or joined."""
        groups = len(self.groups(tile))
        if apart:
            return blas_view(values, (len(values), groups, values.shape[1] // groups, -1))
        return blas_view(values.swapaxes(0, 1), (1, groups, values.shape[1] // groups, -1))

    def col(self, tile: Tile, scratch: Scratch, apart: bool) -> Array:
        """The unfolded windows as (images, groups, depth, positions)."""
        inputs, plan = self.inputs(tile), self.source.plan
        if plan.taps == 1 and plan.rows.stride == plan.columns.stride == 1:
            view = self.matrices(self.source.patch(inputs, scratch, self.order), tile, apart)
            if view is not None:
                return view
        col = unfold(self.source, inputs, empty_col(plan, inputs, self.dtype, scratch, self.order), scratch, self.order)
        return self.col_matrices(col, apart)

    def col_matrices(self, col: Array, apart: bool) -> Array:
        images = len(col)
        by_depth = col.transpose((1, 2, 3, 0, 4, 5) if self.order == PLANAR else (2, 3, 1, 0, 4, 5))
        groups = col.shape[1] // self.channels
        return by_depth.reshape(groups, self.depth, images if apart else 1, -1).transpose(2, 0, 1, 3)
