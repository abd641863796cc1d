"""Reading padded patches of the input, and the adjoint: adding a patch's gradient back to its sources."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array, Readable, Scratch, copy_into, memory_order, strided
from convcli.engine.tiles import PLANAR, Tile
from convcli.geometry import Piece, Plan, Shape, as_slice, runs


class Source(NamedTuple):
    """The input as windows see it: padded, and in the type that the work is done in. Only patches are ever padded."""

    x: Readable
    plan: Plan
    dtype: np.dtype
    mode: str = "zeros"
    fill: float = 0

    def read(self, cells: Tile, scratch: Scratch, order: Shape = PLANAR) -> Array:
        """The cells, which may reach into the padding. The result may be a view of the input: do not write to it."""
        images, channels = as_slice(cells.images), as_slice(cells.channels)
        height, width = self.x.shape[2:]
        inside = min(cells.rows[0], cells.columns[0]) >= 0 and cells.rows[-1] < height and cells.columns[-1] < width
        if inside and self.x.dtype == self.dtype and memory_order(self.x) == order:
            return self.x[images, channels, as_slice(cells.rows), as_slice(cells.columns)]
        patch = scratch.array("patch", cells.shape, self.dtype, order)
        if not inside and self.mode == "zeros":
            patch.fill(self.fill)
        for rows, columns in product(runs(cells.rows, height, self.mode), runs(cells.columns, width, self.mode)):
            values = self.x[images, channels, rows.source, columns.source]
            copy_into(patch[:, :, rows.target, columns.target], values)
        return patch

    def patch(self, tile: Tile, scratch: Scratch, order: Shape = PLANAR) -> Array:
        """Everything under the windows of a tile of outputs."""
        rows, columns = self.plan.rows.cells(tile.rows), self.plan.columns.cells(tile.columns)
        return self.read(Tile(tile.images, tile.channels, rows, columns), scratch, order)

    def window(self, position: Tile) -> Array:
        """The (C, FH, FW) cells of one output position."""
        rows, columns = self.plan.rows.window(position.rows[0]), self.plan.columns.window(position.columns[0])
        return self.read(position._replace(rows=rows, columns=columns), Scratch())[0]


class Part(NamedTuple):
    """Some of the taps of a tile's windows, and the input cells that they read."""

    cells: Tile
    rows: Piece
    columns: Piece

    def windows(self, patch: Array, tile: Tile) -> Array:
        """The patch of these cells seen as (N, C, FH, FW, OH, OW), without a copy."""
        image, channel, down, across = patch.strides
        rows, columns = self.rows, self.columns
        shape = (*patch.shape[:2], rows.taps.stop - rows.taps.start, columns.taps.stop - columns.taps.start)
        steps = (down * rows.dilation, across * columns.dilation, down * rows.stride, across * columns.stride)
        return strided(patch, shape + tile.shape[2:], (image, channel, *steps))


def parts(plan: Plan, tile: Tile, most_taps: int | None = None) -> Iterator[Part]:
    for rows, columns in product(plan.rows.pieces(tile.rows, most_taps), plan.columns.pieces(tile.columns, most_taps)):
        yield Part(Tile(tile.images, tile.channels, rows.cells, columns.cells), rows, columns)


def add_back(dx: Array, cells: Tile, patch: Array, mode: str) -> None:
    """The adjoint of `Source.read`: a padding cell that copies an input cell sends its gradient there."""
    for rows, columns in product(runs(cells.rows, dx.shape[2], mode), runs(cells.columns, dx.shape[3], mode)):
        target = dx[as_slice(cells.images), as_slice(cells.channels), rows.source, columns.source]
        values = patch[:, :, rows.target, columns.target]
        if repeated := tuple(axis for axis in (2, 3) if values.shape[axis] != target.shape[axis]):
            values = values.sum(repeated, keepdims=True)
        target += values.astype(dx.dtype, copy=False)
