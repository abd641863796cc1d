"""A window on each channel separately, with channels last: a depthwise convolution, a maximum or a sum, of any rank.

A vector holds neighbouring channels of one pixel. The kernel computes a few neighbouring outputs of a row together, so
each pixel that it loads serves several of them. (With few channels, or with planes, stencil.py is faster.)

The input is not padded. Instead the kernel makes a padded patch of *addresses*, with one for each pixel. Where the
padding is a constant, they all point to the same pixel.
"""

from collections.abc import Sequence
from functools import lru_cache, reduce
from math import prod
from typing import NamedTuple

import numpy as np

from convcli.engine.arrays import Array, Scratch
from convcli.engine.backend import Backend, Kernels
from convcli.engine.patches import PaddedInput, patch_geometry
from convcli.engine.tiles import Tile, interleaved, tile_shape
from convcli.geometry import Shape, WindowGeometry, ceil_div
from convcli.native import tiles
from convcli.native.elementwise import copy
from convcli.native.llvm import Code, Memory, TableRows, Value, lanes_of, registers
from convcli.native.operations import Operations, raise_unless_finite
from convcli.native.program import from_weights, kernel
from convcli.native.tables import OffsetTable, cell_strides, check_bounds, grid_table, reach_of, source_cells
from convcli.native.tiles import Epilogue, EpilogueForm

_TILE_BYTES = 2**20
_MAX_UNROLLED_TAPS = 7
_SECONDS_PER_VECTOR = 2.5e-10  # for one tap


class _Row(NamedTuple):
    """The constants for the part of a window that lies along the last axis, which the code is unrolled for."""

    taps: int
    stride: int
    dilation: int
    outputs: int
    """How many neighbouring outputs are computed together."""


class _Patch(NamedTuple):
    """The padded input of a tile."""

    x: Array
    pixels: OffsetTable
    """For each pixel of one image's patch: its offset in `x`, and 1 if it is the `padding` pixel instead."""
    padding: Array
    addresses: Array
    """Room for the address of each pixel."""
    geometry: WindowGeometry


def forward(source: PaddedInput, combine: str, weights: Array | None, region: Tile) -> Backend:
    """Return a backend that takes the "max" or the "sum" of each window. A sum may have `weights`, (C, 1, ...)."""
    dtype = source.dtype
    ndim = len(region)
    channels = source.x.shape[1]
    by_tap = None if weights is None else _by_tap(weights, dtype)
    padding = np.full(channels, source.fill, dtype)
    is_read_in_place = tiles.is_usable(source.x, dtype, interleaved(ndim))

    def run(tile: Tile, scratch: Scratch, out: Array, operations: Operations, flag: Array) -> None:
        cells, geometry = patch_geometry(source.geometry, tile)
        if is_read_in_place:
            x = source.x[tile.slices[:2]]
        else:
            x = tiles.read(source, tile, cells, scratch, interleaved(ndim))
            cells = [(range(side),) for side in x.shape[2:]]
        pixels = _pixel_table(tuple(cells), x.shape[2:], cell_strides(x)[2:], source.mode)
        patch = _Patch(x, pixels, padding, scratch.array("addresses", (pixels.count,), np.int64), geometry)
        tile_weights = None if by_tap is None else by_tap[:, tile.channels.start :]

        def slide(sums: Array, epilogue: Epilogue) -> None:
            _run_kernel(patch, tile_weights, combine, sums, epilogue, flag)

        tiles.write(out, operations, scratch, dtype, slide)

    inputs_per_output = prod(min(axis.stride, 2 * axis.kernel) for axis in source.geometry)
    seconds = (
        prod(region.shape) / lanes_of(dtype) * (source.geometry.taps + 8 * inputs_per_output) * _SECONDS_PER_VECTOR
    )
    min_rows = ceil_div(source.geometry[0].span, source.geometry[0].stride)  # Neighbouring tiles read some rows twice.

    def items() -> Sequence[Tile]:
        size = prod(region.shape) * (1 + inputs_per_output) * dtype.itemsize // 2
        return tiles.by_positions(region, tiles.item_count(seconds, size), min_rows)

    cells = _TILE_BYTES // dtype.itemsize // inputs_per_output
    max_tile = tile_shape(region.shape, cells, interleaved(ndim), (1, channels, 2 * min_rows))
    patch_sides = (len(axis.cells(range(side))) for axis, side in zip(source.geometry, max_tile[2:], strict=True))
    worker_bytes = 2 * dtype.itemsize * prod(max_tile[:2]) * prod(patch_sides)
    kernels = Kernels(run, items, seconds)
    return tiles.as_backend("compiled pixels", dtype, kernels, max_tile, worker_bytes, 1, interleaved(ndim))


def _by_tap(weights: Array, dtype: np.dtype) -> Array:
    """Copy the weights to (taps, channels)."""
    channels, _, *size = weights.shape

    def work(by_tap: Array, item: int, scratch: Scratch) -> None:
        copy(by_tap.reshape(*size, channels), np.moveaxis(weights[:, 0], 0, -1))

    return from_weights(weights, (prod(size), channels), dtype, range(1), work)


@lru_cache(256)
def _pixel_table(cells: tuple[tuple[range, ...], ...], lengths: Shape, steps: Shape, mode: str) -> OffsetTable:
    sources = np.ix_(*(source_cells(ranges, length, mode) for ranges, length in zip(cells, lengths, strict=True)))
    offsets = sum(np.maximum(source, 0) * step for source, step in zip(sources, steps, strict=True))
    return OffsetTable(offsets, reduce(np.logical_or, [source < 0 for source in sources]))


def _run_kernel(
    patch: _Patch, weights: Array | None, combine: str, out: Array, epilogue: Epilogue, flag: Array
) -> None:
    x, pixels, padding, addresses, geometry = patch
    images, channels, *sides = out.shape
    out_image_step, _, *out_steps = cell_strides(out)
    last = geometry[-1]
    axes = [(axis, prod(later.length for later in geometry[number:])) for number, axis in enumerate(geometry, 1)]
    # A long row of the window is not unrolled: each of its taps then counts as a line of its own.
    is_unrolled = last.kernel <= _MAX_UNROLLED_TAPS and last.outputs > 1
    line_axes = axes[:-1] if is_unrolled else axes
    lines = grid_table(
        tuple(axis.kernel for axis, _ in line_axes), tuple(axis.dilation * step for axis, step in line_axes)
    )
    rows = grid_table(tuple(sides[:-1]), tuple(axis.stride * step for axis, step in axes[:-1]), tuple(out_steps[:-1]))
    planes = grid_table((images,), cell_strides(x)[:1], (out_image_step,))
    taps = last.kernel if is_unrolled else 1
    most_outputs = min(8, registers() - 3 - taps) if registers() < 32 else 12
    outputs = ceil_div(last.outputs, ceil_div(last.outputs, most_outputs))  # This makes the blocks nearly equal.
    row = _Row(taps, last.stride, last.dilation if is_unrolled else 1, outputs)
    pixels_read = (last.outputs - 1) * row.stride + (taps - 1) * row.dilation + 1
    weights_step = 0 if weights is None else cell_strides(weights)[0]
    _depthwise_kernel(
        x.dtype,
        check_bounds(x, planes.reaches[0], pixels.reach, reach_of(channels)),
        check_bounds(padding, reach_of(channels)),
        check_bounds(addresses, rows.reaches[0], lines.reach, reach_of(pixels_read)),
        [] if weights is None else [check_bounds(weights, reach_of(geometry.taps, weights_step), reach_of(channels))],
        check_bounds(
            out, planes.reaches[1], rows.reaches[1], reach_of(last.outputs, out_steps[-1]), reach_of(channels)
        ),
        flag,
        epilogue.operands,
        epilogue.tables,
        planes,
        pixels,
        rows,
        lines,
        last.outputs,
        channels,
        out_steps[-1],
        weights_step,
        row=row,
        combine=combine,
        epilogue=epilogue.form,
    )


@kernel
def _depthwise_kernel(
    code: Code,
    x: Memory,
    padding: Memory,
    addresses: Memory,
    weights: list[Memory],
    out: Memory,
    flag: Memory,
    operands: list[Memory],
    tables: list[Memory],
    images: TableRows,
    pixels: TableRows,
    rows: TableRows,
    lines: TableRows,
    width: Value,
    channels: Value,
    out_step: Value,
    weights_step: Value,
    *,
    row: _Row,
    combine: str,
    epilogue: EpilogueForm,
) -> None:
    """`rows` has the offsets of each row of outputs, and `lines` those of each row of the window, in `addresses`."""
    for image_at, out_image_at in images:
        for number in code.loop(0, pixels.count):
            offset, is_padding = pixels.row(number)
            addresses[number] = (is_padding > 0).choose(padding.address, (x + (image_at + offset)).address)
        for row_at, out_row_at in rows:
            for nominal_left in code.loop(0, width, row.outputs):
                left = nominal_left.min(width - row.outputs)  # The last block overlaps the one before.
                corner = addresses + (row_at + left * row.stride)
                for channel in code.loop(0, channels, code.lanes):
                    _prefetch(code, row, corner, lines, channels, channel)
                    for (mask,) in code.masks(channels - channel):
                        sums = _block_sums(code, row, combine, corner, lines, weights, weights_step, channel, mask)
                        if combine != "max":
                            raise_unless_finite(code, flag, sums)
                        first_place = out_image_at + out_row_at + left * out_step + channel
                        places = [first_place + out_step * output for output in range(row.outputs)]
                        epilogue.store(out, (operands, tables), sums, channel, places, mask)


def _prefetch(code: Code, row: _Row, corner: Memory, lines: TableRows, channels: Value, channel: Value) -> None:
    """Ask for a part of what the next block will be the first to read. The processor misses this pattern itself."""
    pixels = row.outputs * row.stride
    for from_bottom in range(min(2, row.stride)):
        line = code.memory_at(corner[lines[(lines.count - 1 - from_bottom).max(0)] + row.taps - 1], code.dtype)
        for cell in range(0, pixels * code.lanes, line.cache_line):
            line.prefetch((channels + channel) * pixels + cell)


def _block_sums(
    code: Code,
    row: _Row,
    combine: str,
    corner: Memory,
    lines: TableRows,
    weights: list[Memory],
    weights_step: Value,
    channel: Value,
    mask: Value | None,
) -> list[Value]:
    """Emit the sums or maxima of neighbouring outputs, for one vector of channels."""
    # For each pixel of a line, these are the outputs that read it, each with its tap.
    readers: dict[int, list[tuple[int, int]]] = {}
    for output, tap in np.ndindex(row.outputs, row.taps):
        readers.setdefault(output * row.stride + tap * row.dilation, []).append((output, tap))

    sums = dict.fromkeys(range(row.outputs), code.constant(-float("inf") if combine == "max" else 0))
    for line in code.loop(0, lines.count, carrying=sums):
        places = [(line * row.taps + tap) * weights_step + channel for tap in range(row.taps)]
        factors = [array.vector(place, mask) for array in weights for place in places]
        addresses = corner + lines[line]
        for pixel in sorted(readers):
            value = code.memory_at(addresses[pixel], code.dtype).vector(channel, mask)
            for output, tap in readers[pixel]:
                if weights:
                    sums[output] = sums[output].plus_product(value, factors[tap])
                else:
                    sums[output] = sums[output].maximum(value) if combine == "max" else sums[output] + value
    return list(sums.values())
