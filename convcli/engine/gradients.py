"""The backward pass of a convolution: dW from each tile's `col`, and dx through col2im."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from convcli.engine import workers
from convcli.engine.arrays import Array, Readable, Scratch, copy_into
from convcli.engine.job import ConvJob
from convcli.engine.paths.im2col import Im2col
from convcli.engine.tiles import PLANAR, Tile
from convcli.engine.unfold import Patches, add_patches, empty_col, fold

# From a tile's sums and the gradient of its outputs to the gradient of those sums.
Slope = Callable[[Array, Array, Tile], Array]


class _Share(NamedTuple):
    """What one tile adds to each gradient."""

    groups: slice
    weights: Array
    bias: Array
    patches: Patches


def backward(job: ConvJob, dout: Readable, dx: Array, slope: Slope | None = None) -> tuple[Array, Array]:
    """Fill `dx`, and return dW and db. The sums that `slope` needs are recomputed, so that none has to be kept."""
    path = Im2col(job)
    dw, db = np.zeros(path.matrix.shape, path.dtype), np.zeros(path.matrix.shape[:2], path.dtype)

    def collect(share: _Share) -> None:
        dw[share.groups] += share.weights
        db[share.groups] += share.bias
        add_patches(dx, job.source.mode, share.patches)

    dx.fill(0)
    tiles = path.tiles(Tile.whole(job.output_shape), split_filters=False)
    worker_bytes = 2 * (path.worker_bytes + dw.nbytes)
    workers.run(tiles, lambda tile, scratch: _share(path, tile, dout, slope, scratch), collect, worker_bytes)
    stored = dw.reshape([job.weights.shape[axis] for axis in path.order])
    return stored.transpose(np.argsort(path.order)), db.ravel()


def _share(path: Im2col, tile: Tile, dout: Readable, slope: Slope | None, scratch: Scratch) -> _Share:
    plan, inputs, groups = path.source.plan, path.inputs(tile), path.groups(tile)
    weights, col = path.weights(tile), path.col(tile, scratch, apart=False)
    dsums = scratch.array("out", tile.shape, path.dtype, (1, 0, 2, 3) if path.order == PLANAR else path.order)
    matrix = path.matrices(dsums, tile, apart=False)
    assert matrix is not None
    if slope:
        np.matmul(weights, col, out=matrix)
    copy_into(dsums, slope(dsums, dout[tile.slices], tile) if slope else dout[tile.slices])
    dw = (matrix @ col.swapaxes(2, 3))[0]
    db = (matrix @ np.ones(matrix.shape[3], path.dtype))[0]
    dcol = empty_col(plan, inputs, path.dtype, scratch, path.order)
    # NumPy does not hand BLAS a product whose inner size is 1, and its own loop for that is slow.
    multiply = np.multiply if path.filters == 1 else np.matmul
    multiply(weights.swapaxes(1, 2), matrix, out=path.col_matrices(dcol, apart=False))
    return _Share(slice(groups.start, groups.stop), dw, db, fold(plan, inputs, dcol, scratch, path.order))
