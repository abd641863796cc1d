"""Reading padded patches of the input, and adding a patch's gradient back to the cells that it was read from.

A *patch* is the part of the padded input that one tile of outputs reads. `unfold` and `fold` use patches to do im2col
and col2im on arrays of any size.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from convcli.engine import workers
from convcli.engine.arrays import Array, Readable, Scratch, copy_into, memory_order
from convcli.engine.tiles import Index, Tile, Tiling, interleaved, planar, tile_shape
from convcli.geometry import Shape, WindowGeometry, as_slice, runs
from convcli.im2col import col2im, windows

PatchCells = list[tuple[range, ...]]
"""For each spatial axis, the ranges of input cells that a patch holds end to end."""
GradientPatch = tuple[Index, PatchCells, Array]
"""The gradient of a patch: the slices of its images and channels, its cells, and its values."""

_TILE_CELLS = 2**18  # for `unfold` and `fold`


class PaddedInput(NamedTuple):
    """The input as the windows see it: padded, and converted to the type that the sums are computed in.

    Only patches are padded, and never the whole input. A patch may be a view of the input, so do not write to it.
    """

    x: Readable
    geometry: WindowGeometry
    dtype: np.dtype
    mode: str = "zeros"
    fill: float = 0
    """The value of the padding in the mode "zeros"."""

    def patch(self, tile: Tile, scratch: Scratch, order: Shape | None = None) -> tuple[Array, WindowGeometry]:
        """Return the patch that a tile of outputs reads, and the geometry of the tile's windows on that patch."""
        cells, geometry = patch_geometry(self.geometry, tile)
        return self._read(tile, cells, scratch, order), geometry

    def under(self, tile: Tile, scratch: Scratch, order: Shape | None = None) -> Array:
        """Return all cells under the windows of a tile of outputs, even those that stride or dilation skip."""
        cells: PatchCells = [(axis.cells(outputs),) for axis, outputs in zip(self.geometry, tile.sides, strict=True)]
        return self._read(tile, cells, scratch, order)

    def read(self, cells: Tile) -> Array:
        """Return a block of cells, which may reach into the padding."""
        return self._read(cells, [(side,) for side in cells.sides], Scratch(), None)

    def needs(self, tile: Tile) -> Tile:
        """Return the block of the input that a tile of outputs depends on."""
        sides = (axis.sources(outputs, self.mode) for axis, outputs in zip(self.geometry, tile.sides, strict=True))
        return Tile((tile.images, range(self.x.shape[1]), *sides))

    def _read(self, tile: Tile, cells: PatchCells, scratch: Scratch, order: Shape | None) -> Array:
        order = order or planar(len(tile))
        planes = tile.slices[:2]  # the images and the channels
        lengths = self.x.shape[2:]
        is_inside = all(
            ranges[0][0] >= 0 and ranges[-1][-1] < length for ranges, length in zip(cells, lengths, strict=True)
        )
        is_one_slice = is_inside and all(len(ranges) == 1 for ranges in cells)
        if is_one_slice and self.x.dtype == self.dtype and memory_order(self.x) == order:
            return self.x[*planes, *(as_slice(ranges[0]) for ranges in cells)]
        shape = (*tile.shape[:2], *(sum(map(len, ranges)) for ranges in cells))
        patch = scratch.array("patch", shape, self.dtype, order)
        if not is_inside and self.mode == "zeros":
            for border in padding_blocks(cells, lengths):
                patch[border] = self.fill
        for target, source in block_copies(cells, lengths, self.mode):
            copy_into(patch[:, :, *target], self.x[*planes, *source])
        return patch


def patch_geometry(geometry: WindowGeometry, tile: Tile) -> tuple[PatchCells, WindowGeometry]:
    """Return the cells of the patch that a tile of outputs reads, and the geometry of its windows on that patch."""
    axes = [axis.packed(outputs) for axis, outputs in zip(geometry, tile.sides, strict=True)]
    return [cells for cells, _ in axes], WindowGeometry(axis for _, axis in axes)


def add_back(dx: Array, mode: str, share: GradientPatch) -> None:
    """Add a patch's gradient to `dx`. This is the adjoint of `PaddedInput.patch`.

    A padding cell that copies an input cell sends its gradient to that cell.
    """
    planes, cells, patch = share
    for place, source in block_copies(cells, dx.shape[2:], mode):
        target = dx[*planes, *source]
        values = patch[:, :, *place]
        # Padding can repeat one input cell many times along an axis.
        repeated_axes = tuple(axis for axis in range(2, dx.ndim) if values.shape[axis] != target.shape[axis])
        if repeated_axes:
            values = values.sum(repeated_axes, keepdims=True)
        target += values.astype(dx.dtype, copy=False)


def unfold(source: PaddedInput, col: Array) -> None:
    """Fill `col` with the whole im2col matrix of `source`."""
    view = _col_as_windows(col, source.geometry, source.x.shape)

    def work(tile: Tile, scratch: Scratch) -> None:
        copy_into(_windows_of_tile(view, tile), windows(*source.patch(tile, scratch)))

    workers.run(_tiles(source.geometry, source.x.shape), work, worker_bytes=32 * _TILE_CELLS)


def fold(col: Array, geometry: WindowGeometry, mode: str, x: Array) -> None:
    """Fill `x` with the col2im of the whole matrix `col`."""
    view = _col_as_windows(col, geometry, x.shape)

    def work(tile: Tile, scratch: Scratch) -> GradientPatch:
        cells, local_geometry = patch_geometry(geometry, tile)
        tile_col = _windows_of_tile(view, tile).astype(x.dtype).reshape(local_geometry.col_shape(*tile.shape[:2]))
        return tile.slices[:2], cells, col2im(tile_col, local_geometry)

    x.fill(0)
    worker_bytes = 8 * x.itemsize * max(_TILE_CELLS, geometry.taps)
    workers.run(_tiles(geometry, x.shape), work, partial(add_back, x, mode), worker_bytes)


def padding_blocks(cells: PatchCells, lengths: Shape) -> list[Index]:
    """Return the blocks of a patch that get constant padding: its borders, or all of it if the input is scattered."""
    blocks = []
    for axis, (ranges, length) in enumerate(zip(cells, lengths, strict=True), start=2):
        copied = [target for target, _ in runs(ranges, length, "zeros")]
        if len(copied) != 1:
            return [()]
        borders = slice(0, copied[0].start), slice(copied[0].stop, sum(map(len, ranges)))
        blocks += [(*[slice(None)] * axis, border) for border in borders if border.start < border.stop]
    return blocks


def block_copies(cells: PatchCells, lengths: Shape, mode: str) -> Iterator[tuple[Index, Index]]:
    """Yield each block of a patch that is copied from the input, as its index in the patch and in the input."""
    runs_by_axis = [runs(ranges, length, mode) for ranges, length in zip(cells, lengths, strict=True)]
    for block in product(*runs_by_axis):
        yield tuple(target for target, _ in block), tuple(source for _, source in block)


def _tiles(geometry: WindowGeometry, input_shape: Shape) -> Tiling:
    shape = (*input_shape[:2], *geometry.outputs)
    return Tiling(Tile.whole(shape), tile_shape(shape, _TILE_CELLS // geometry.taps, interleaved(len(shape))))


def _col_as_windows(col: Array, geometry: WindowGeometry, input_shape: Shape) -> Array:
    """View `col` as (N, output positions..., C, window cells...)."""
    return col.reshape(input_shape[0], *geometry.outputs, input_shape[1], *geometry.size)


def _windows_of_tile(view: Array, tile: Tile) -> Array:
    images, channels, *sides = tile.slices
    return view[images, *sides, channels]
