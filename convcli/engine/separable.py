"""Separable kernels. A product of lines, such as a box or a Gaussian, can be applied one axis at a time.

A pass costs the length of its line, so a kernel of 17x17x17 costs 51 multiplications for each value, and not 4,913.
"""

from collections.abc import Callable
from math import prod

import numpy as np

from convcli.engine.arrays import Array, Scratch, memory_order
from convcli.engine.backend import Backend, fill
from convcli.engine.patches import PaddedInput
from convcli.engine.tiles import Tile
from convcli.geometry import Axis, Shape, WindowGeometry, ceil_div

_MIN_UNSHARP_TAPS = 11**2  # From this size on, a kernel is also tested for being separable except at its centre.
_MAX_TERMS = 2  # An unsharp mask, a Laplacian of a Gaussian and a difference of Gaussians each have two.
_PATCH_CELLS = 2**21
_ONE_CELL = Axis(length=1, kernel=1, stride=1, dilation=1, before=0, after=0, outputs=1)

Convolve = Callable[[PaddedInput, Array, Tile], Backend]
"""It chooses the backend that applies one kernel to a region of each plane."""


def for_planes(
    source: PaddedInput, kernel: Array, exact: bool, build: Callable[[Array, Array], Backend | None]
) -> Backend | None:
    """Return the backend that `build(column, row)` makes, if `kernel` is separable or is an unsharp mask."""
    column_and_row = _separate(kernel, exact)
    backend = build(*column_and_row) if column_and_row else None
    if backend is not None:
        return backend
    # Adding the centre separately could turn an infinity into a NaN, so the input must be of integers, which have none.
    if kernel.size < _MIN_UNSHARP_TAPS or source.x.dtype.kind == "f" or exact:
        return None
    parts = _separate_unsharp(kernel)
    if parts is None:
        return None
    column, row, centre_weight = parts
    backend = build(column, row)
    return None if backend is None else _plus_centre(backend, source, centre_weight)


def for_volumes(
    source: PaddedInput, kernel: Array, exact: bool, min_channels: int, convolve: Convolve
) -> Backend | None:
    """Return a backend for a 3-D kernel that is a line along the depth times a plane, or a sum of two such terms.

    The result is None for any other kernel. The planes go to `convolve`, which may separate them again.
    """
    terms = _separate_into_terms(kernel.reshape(len(kernel), -1), exact)
    if terms is None:
        return None
    dtype = source.dtype

    def one_pass(planes: Array, weights: Array, axes: tuple[Axis, ...], out: Array) -> None:
        region = Tile.whole(out.shape)
        fill(out, region, convolve(PaddedInput(planes, WindowGeometry(axes), dtype), weights, region))

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        patch, geometry = source.patch(tile, scratch)
        out = scratch.array("out", tile.shape, dtype)
        if len(terms) > 1 and np.isinf(patch).any():  # The terms would cancel each other's infinities.
            volumes = patch.reshape(-1, 1, *patch.shape[2:])
            one_pass(volumes, kernel, geometry, out.reshape(len(volumes), 1, *tile.shape[2:]))
            return out

        depth, down, across = geometry
        along_row = _ONE_CELL._replace(length=across.length, outputs=across.length)
        slices = scratch.array("slices", (*tile.shape[:3], down.length, across.length), dtype)
        for number, (line, plane) in enumerate(terms):
            # Each row of the patch, through all its slices, is a plane in which the line is a column.
            for index in np.ndindex(tile.shape[:2]):
                rows, filtered_rows = (array[index].swapaxes(0, 1)[:, None] for array in (patch, slices))
                one_pass(rows, line[:, None], (depth, along_row), filtered_rows)
            sums = scratch.array("term", tile.shape, dtype) if number else out
            planes = slices.reshape(-1, 1, *slices.shape[3:])
            one_pass(planes, plane.reshape(kernel.shape[1:]), (down, across), sums.reshape(-1, 1, *tile.shape[3:]))
            if number:
                out += sums
        scratch.known_finite = False
        return out

    max_tile, patch_cells = _plan_volume_tile(source, min_channels)
    return Backend("separable", dtype, compute, max_tile, 3 * patch_cells * dtype.itemsize)


def _plan_volume_tile(source: PaddedInput, min_channels: int) -> tuple[Shape, int]:
    """Return the largest tile, and the cells of its patch. Neighbouring patches overlap, so a tile is nearly a cube."""
    geometry = source.geometry
    sides = list(geometry.outputs)

    def patch_cells() -> int:
        return min_channels * prod(len(axis.cells(range(side))) for axis, side in zip(geometry, sides, strict=True))

    while patch_cells() > _PATCH_CELLS:
        # Halve the side that the overlap costs least. Long rows are faster, so the width counts as shorter.
        spans = [side * axis.stride / axis.span for axis, side in zip(geometry, sides, strict=True)]
        spans[-1] /= 4
        can_be_halved = [number for number, side in enumerate(sides) if side > geometry[number].kernel // 2 + 1]
        if not can_be_halved:
            break
        longest = max(can_be_halved, key=spans.__getitem__)
        sides[longest] = ceil_div(sides[longest], 2)
    images = min(source.x.shape[0], max(1, _PATCH_CELLS // patch_cells()))
    return (images, min_channels, *sides), images * patch_cells()


def _separate_into_terms(matrix: Array, exact: bool) -> list[tuple[Array, Array]] | None:
    """Write a matrix as a sum of few outer products, by Gaussian elimination. Return None if it takes more."""
    if column_and_row := _separate(matrix, exact):
        return [column_and_row]
    remainder = matrix.astype(np.float64)
    if exact or not np.isfinite(remainder).all():
        return None
    terms = []
    magnitudes = np.zeros(matrix.shape)
    for _ in range(_MAX_TERMS):
        top, left = np.unravel_index(np.abs(remainder).argmax(), remainder.shape)
        if not remainder[top, left]:
            return None
        column = remainder[:, left] / remainder[top, left]
        row = remainder[top].copy()
        terms.append((column.astype(matrix.dtype), row.astype(matrix.dtype)))
        product = np.outer(column, row)
        remainder -= product
        magnitudes += np.abs(product)
    return terms if (np.abs(remainder) <= 16 * np.finfo(matrix.dtype).eps * magnitudes).all() else None


def _separate(kernel: Array, exact: bool) -> tuple[Array, Array] | None:
    """Return a column and a row whose outer product is `kernel`, or None if there are none.

    The product may differ from the kernel by its rounding error, unless `exact` asks for integers.
    """
    wide = kernel.astype(np.float64)
    if not wide.any() or not np.isfinite(wide).all():
        return None
    top, left = np.unravel_index(np.abs(wide).argmax(), wide.shape)
    column_scale = np.gcd.reduce(wide[:, left].astype(np.int64)) if exact else np.abs(wide[:, left]).sum()
    column = wide[:, left] / column_scale
    row = wide[top] / column[top]
    tolerance = 0 if exact else 3 * np.finfo(kernel.dtype).eps
    if (np.abs(np.outer(column, row) - wide) > tolerance * np.abs(wide)).any():
        return None
    return column.astype(kernel.dtype), row.astype(kernel.dtype)


def _separate_unsharp(kernel: Array) -> tuple[Array, Array, float] | None:
    """Split an unsharp mask into a column, a row, and the weight that its centre has beyond their product.

    The result is None for any other kernel.
    """
    row, column = (side // 2 for side in kernel.shape)
    diagonal_neighbour = float(kernel[row - 1, column - 1])
    if not diagonal_neighbour:
        return None
    # In a separable kernel, the centre follows from three of its neighbours.
    blur = kernel.copy()
    blur[row, column] = float(kernel[row - 1, column]) * float(kernel[row, column - 1]) / diagonal_neighbour
    column_and_row = _separate(blur, exact=False)
    is_a_peak = abs(blur[row, column]) <= abs(kernel[row, column])  # Otherwise the two parts would cancel.
    if column_and_row is None or not is_a_peak:
        return None
    return *column_and_row, float(kernel[row, column]) - float(blur[row, column])


def _plus_centre(backend: Backend, source: PaddedInput, weight: float) -> Backend:
    """Extend a backend so that it also adds `weight` times the cell at the centre of each window."""
    centre_tap = tuple(range(size // 2, size // 2 + 1) for size in source.geometry.size)
    dtype = source.x.dtype if source.fill == 0 else source.dtype
    centres = source._replace(geometry=source.geometry.with_taps(centre_tap), dtype=dtype)

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        sums = backend.compute(tile, scratch, target)
        order = memory_order(sums)
        cells, _ = centres.patch(tile, scratch, order)
        products = scratch.array("centres", sums.shape, sums.dtype, order)
        sums += np.multiply(cells, weight, out=products, dtype=sums.dtype)
        scratch.known_finite = False
        return sums

    extra_bytes = 2 * prod(backend.max_tile) * source.dtype.itemsize
    return backend.with_compute(compute)._replace(worker_bytes=backend.worker_bytes + extra_bytes)
