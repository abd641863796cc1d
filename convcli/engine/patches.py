"""Reading padded patches of the input, and the adjoint: adding a patch's gradient back to its sources."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from convcli.engine import workers
from convcli.engine.arrays import Array, Readable, Scratch, copy_into, memory_order
from convcli.engine.tiles import Index, Tile, Tiling, interleaved, planar, tile_shape
from convcli.geometry import Shape, WindowGeometry, as_slice, runs
from convcli.im2col import col2im, windows

Cells = list[tuple[range, ...]]
"""For each axis of the window, the stretches of cells that a patch holds end to end."""
Share = tuple[Index, Cells, Array]
"""A patch of gradient: its images and channels, its cells, and its values."""


class PaddedInput(NamedTuple):
    """The input as windows see it: padded, and in the type that the work is done in. Only patches are ever padded.

    What is read may be a view of the input: do not write to it.
    """

    x: Readable
    geometry: WindowGeometry
    dtype: np.dtype
    mode: str = "zeros"
    fill: float = 0
    copy: Callable[[Array, Array], None] = copy_into

    def patch(self, tile: Tile, scratch: Scratch, order: Shape | None = None) -> tuple[Array, WindowGeometry]:
        """What the windows of a tile of outputs read, and the plan of those windows on it."""
        cells, geometry = packed(self.geometry, tile)
        return self._read(tile, cells, scratch, order), geometry

    def under(self, tile: Tile, scratch: Scratch, order: Shape | None = None) -> Array:
        """Everything under the windows of a tile of outputs, even what they skip."""
        cells: Cells = [(axis.cells(outputs),) for axis, outputs in zip(self.geometry, tile.sides, strict=True)]
        return self._read(tile, cells, scratch, order)

    def read(self, cells: Tile) -> Array:
        """These cells, which may reach into the padding."""
        return self._read(cells, [(side,) for side in cells.sides], Scratch(), None)

    def needs(self, tile: Tile) -> Tile:
        """The block of the input that a tile of outputs depends on."""
        sides = (axis.sources(outputs, self.mode) for axis, outputs in zip(self.geometry, tile.sides, strict=True))
        return Tile((tile.images, range(self.x.shape[1]), *sides))

    def _read(self, tile: Tile, cells: Cells, scratch: Scratch, order: Shape | None) -> Array:
        order, planes, lengths = order or planar(len(tile)), tile.slices[:2], self.x.shape[2:]
        inside = all(side[0][0] >= 0 and side[-1][-1] < length for side, length in zip(cells, lengths, strict=True))
        in_one_piece = inside and all(len(side) == 1 for side in cells)
        if in_one_piece and self.x.dtype == self.dtype and memory_order(self.x) == order:
            return self.x[*planes, *(as_slice(side[0]) for side in cells)]
        shape = (*tile.shape[:2], *(sum(map(len, side)) for side in cells))
        patch = scratch.array("patch", shape, self.dtype, order)
        if not inside and self.mode == "zeros":
            self._fill_padding(patch, cells)
        for target, source in _blocks(cells, lengths, self.mode):
            self.copy(patch[:, :, *target], self.x[*planes, *source])
        return patch

    def _fill_padding(self, patch: Array, cells: Cells) -> None:
        for axis, (side, length) in enumerate(zip(cells, self.x.shape[2:], strict=True), 2):
            shown = [target for target, _ in runs(side, length, "zeros")]
            if len(shown) != 1:
                patch.fill(self.fill)
                return
            for padding in (slice(shown[0].start), slice(shown[0].stop, None)):
                patch[(slice(None),) * axis + (padding,)] = self.fill


def packed(geometry: WindowGeometry, tile: Tile) -> tuple[Cells, WindowGeometry]:
    axes = [axis.packed(outputs) for axis, outputs in zip(geometry, tile.sides, strict=True)]
    return [cells for cells, _ in axes], WindowGeometry(axis for _, axis in axes)


def add_back(dx: Array, mode: str, share: Share) -> None:
    """The adjoint of `Source.patch`: a padding cell that copies an input cell sends its gradient there."""
    planes, cells, patch = share
    for place, source in _blocks(cells, dx.shape[2:], mode):
        target, values = dx[*planes, *source], patch[:, :, *place]
        if repeated := tuple(axis for axis in range(2, dx.ndim) if values.shape[axis] != target.shape[axis]):
            values = values.sum(repeated, keepdims=True)
        target += values.astype(dx.dtype, copy=False)


def _blocks(cells: Cells, lengths: Shape, mode: str) -> Iterator[tuple[Index, Index]]:
    """Each block of a patch that shows the input, and the block that it shows."""
    for sides in product(*(runs(side, length, mode) for side, length in zip(cells, lengths, strict=True))):
        yield tuple(target for target, _ in sides), tuple(source for _, source in sides)


# A whole `col` matrix and its adjoint, for arrays of any size.


_TILE_CELLS = 2**18


def unfold(source: PaddedInput, col: Array) -> None:
    view = _by_axis(col, source.geometry, source.x.shape)

    def work(tile: Tile, scratch: Scratch) -> None:
        copy_into(_cut(view, tile), windows(*source.patch(tile, scratch)))

    workers.run(_tiles(source.geometry, source.x.shape), work, worker_bytes=32 * _TILE_CELLS)


def fold(col: Array, geometry: WindowGeometry, mode: str, x: Array) -> None:
    view = _by_axis(col, geometry, x.shape)

    def work(tile: Tile, scratch: Scratch) -> Share:
        cells, local = packed(geometry, tile)
        part = _cut(view, tile).astype(x.dtype).reshape(local.col_shape(*tile.shape[:2]))
        return tile.slices[:2], cells, col2im(part, local)

    x.fill(0)
    worker_bytes = 8 * x.itemsize * max(_TILE_CELLS, geometry.taps)
    workers.run(_tiles(geometry, x.shape), work, partial(add_back, x, mode), worker_bytes)


def _tiles(geometry: WindowGeometry, input_shape: Shape) -> Tiling:
    shape = (*input_shape[:2], *geometry.outputs)
    return Tiling(Tile.whole(shape), tile_shape(shape, _TILE_CELLS // geometry.taps, interleaved(len(shape))))


def _by_axis(col: Array, geometry: WindowGeometry, input_shape: Shape) -> Array:
    return col.reshape(input_shape[0], *geometry.outputs, input_shape[1], *geometry.size)


def _cut(view: Array, tile: Tile) -> Array:
    images, channels, *sides = tile.slices
    return view[images, *sides, channels]
