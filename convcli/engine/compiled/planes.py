"""Windows that slide over one plane at a time, on the kernel of stencil.py."""

from math import prod
from typing import NamedTuple

import numpy as np

from convcli.engine import workers
from convcli.engine.arrays import Array, Scratch
from convcli.engine.compiled import transpose
from convcli.engine.compiled.lines import lines_of, runs_of, vectors_of
from convcli.engine.compiled.llvm import lanes_of, registers
from convcli.engine.compiled.stencil import Sweep, slide
from convcli.engine.compiled.tables import grid, inside, run_of, steps
from convcli.engine.compiled.watch import watching
from convcli.engine.path import Path
from convcli.engine.source import Source
from convcli.engine.tiles import Tile, block, interleaved
from convcli.geometry import Axis, Plan, Shape

_TILE_BYTES = 2**23
_RING_BYTES = 2**19 + 2**18
_MOST_LINES = 2**15  # in a tile, which bounds the tables


class Stencil(NamedTuple):
    combine: str
    """`max`, `sum` or `weight`."""
    kernels: Array | None = None
    """(filters, channels / groups, FH, FW), or one for all channels. With `column`, they are one row high."""
    column: Array | None = None
    """A pass down the columns comes first."""
    per_group: int = 1
    """The filters that read the same channels."""

    @property
    def depth(self) -> int:
        """The channels that each filter sums."""
        return 1 if self.kernels is None else self.kernels.shape[1]


def forward(name: str, source: Source, stencil: Stencil, region: Tile, least_channels: int, order: Shape) -> Path:
    """For a window of two axes. In the interleaved `order`, each filter must have a channel to itself."""
    (down, across), dtype, per_group, depth = source.plan, source.dtype, stencil.per_group, stencil.depth
    pixel = len(region.channels) if order == interleaved(4) else 1
    is_copied = not (isinstance(source.x, np.ndarray) and _has_lines(source.x, pixel))
    rows = _most_rows(down, len(region[2]))
    pixel_bytes = pixel * dtype.itemsize * ((rows - 1) * down.stride + down.span + rows * (stencil.column is not None))
    wide = max(_RING_BYTES * (1 if rows > 1 else 8) // pixel_bytes, across.span) // across.stride + 1
    least = (1, max(least_channels, pixel, per_group), 2 * down.span // down.stride + 1, wide)
    cells = _TILE_BYTES // (dtype.itemsize * (down.stride * across.stride * depth if is_copied else min(depth, 4)))
    cells = min(cells, _MOST_LINES * min(wide, len(region[3])) * pixel // depth)

    def tile_of(cells: int) -> Shape:
        images, channels, *sides = block((*region.shape[:3], min(wide, len(region[3]))), cells, order, least)
        return images, channels // per_group * per_group, *sides

    def compute(tile: Tile, scratch: Scratch, target: Array | None) -> Array:
        is_usable = target is not None and _has_lines(target, pixel)
        out = target if target is not None and is_usable else scratch.array("out", tile.shape, dtype, order)
        own, first, stop = stencil, tile.channels.start, tile.channels.stop
        if stencil.kernels is not None and len(stencil.kernels) > 1:
            own = stencil._replace(kernels=stencil.kernels[first:stop])
        read = tile.with_channels(range(first // per_group * depth, stop // per_group * depth))
        if is_copied:
            _slide(*_copied(source, read, scratch, order, pixel), own, out, pixel, scratch)
        else:
            assert isinstance(source.x, np.ndarray)
            _slide(source._replace(x=source.x[read.slices[:2]]), read, own, out, pixel, scratch)
        return out

    most = tile_of(cells)
    high, long = (len(axis.cells(range(side))) for axis, side in zip(source.plan, most[2:], strict=True))
    held = prod(most[:2]) * (2 * prod(most[2:]) + is_copied * high * long * depth)
    # No sum depends on how the tiles are cut, so there need be no more of them than threads.
    most = tile_of(min(cells, prod(region.shape) // workers.available_threads() + 1))
    return Path(name, dtype, compute, most, held * dtype.itemsize + pixel_bytes * long, pixel * per_group)


def _most_rows(down: Axis, height: int) -> int:
    return min(height, 8 if registers() == 32 and down.stride == 1 else 4)


def _has_lines(array: Array, pixel: int) -> bool:
    item, (_, channel, _, across) = array.itemsize, array.strides
    is_unbroken = (pixel == 1 or channel == item) and (array.shape[3] == 1 or across == pixel * item)
    is_plain = array.dtype.kind in "ui" or array.dtype.char in "fd"
    return is_unbroken and is_plain and array.dtype.isnative and array.flags.aligned


def _copied(source: Source, tile: Tile, scratch: Scratch, order: Shape, pixel: int) -> tuple[Source, Tile]:
    """A padded copy of a tile's planes, for where the kernel cannot read them."""
    x = source._replace(copy=transpose.copy).under(tile, scratch, order)
    if not _has_lines(x, pixel):
        x = x.transpose(order).copy().transpose(np.argsort(order).tolist())
    plan = Plan(axis._replace(length=length, before=0) for axis, length in zip(source.plan, x.shape[2:], strict=True))
    return source._replace(x=x, plan=plan), Tile.whole(tile.shape)


def _slide(source: Source, tile: Tile, stencil: Stencil, out: Array, pixel: int, scratch: Scratch) -> None:
    x, (down, across), dtype, kernels = source.x, source.plan, out.dtype, stencil.kernels
    assert isinstance(x, np.ndarray)
    lanes, x_steps, out_steps, (height, width) = lanes_of(dtype), steps(x), steps(out), out.shape[2:]
    by_lane = kernels is not None and len(kernels) > 1 and pixel > 1
    rows = -(-height // -(-height // _most_rows(down, height)))
    count = min(2 if rows > 2 else 8, -(-width * pixel // lanes))
    vectors, picks, starts = vectors_of(width, pixel, across.stride, lanes, count, by_lane * source.plan.taps)
    last = Sweep(
        "weights" if by_lane else stencil.combine,
        down.kernel,
        down.stride,
        down.dilation,
        across.stride,
        picks,
        rows,
        count,
    )
    first, first_vectors, columns = None, vectors, grid((across.kernel,), (across.dilation * pixel,))
    line_cells = len(across.cells(tile[3])) * pixel
    if stencil.column is not None:
        first, last = last._replace(picks=()), last._replace(high=1, stride=1, dilation=1)
        first_vectors = vectors_of(line_cells, 1, 1, lanes, count, 0)[0]

    # Vectors may read past a line's end. An odd pitch keeps the lines from competing for the same part of the cache.
    read = vectors.reach[1] + columns.reach[1] + max(picks, default=0) + lanes
    pitch = (max(read, line_cells) // lanes + 1 | 1) * lanes
    reach = (first or last).reach
    ring, between = scratch.array("ring", (reach, pitch), dtype), scratch.array("between", (rows, pitch), dtype)
    lines = lines_of(down, tile[2], source.mode, x_steps[2], reach, pitch)
    copies, copied, (start, stop) = runs_of(across, tile[3], source.mode, pixel)
    ring[:, :start] = ring[:, stop:] = source.fill
    if first:
        between[:, line_cells:] = 0

    weights = np.zeros(1, dtype) if kernels is None else kernels.swapaxes(2, 3)
    if by_lane:
        weights = weights[(starts[:, None] + np.arange(lanes)) % pixel, 0].transpose(0, 2, 3, 1)
    weights = np.ascontiguousarray(weights)
    per_filter = weights[0].size if len(weights) > 1 and not by_lane else 0
    per_group, depth = stencil.per_group, stencil.depth
    planes = grid(
        (len(out), out.shape[1] // pixel // per_group, per_group, depth),
        (x_steps[0], x_steps[1] * depth, 0, x_steps[1]),
        (out_steps[0], out_steps[1] * per_group, out_steps[1], 0),
        (0, per_filter * per_group, per_filter, source.plan.taps),
        (0, 0, 0, 1),
    )
    if kernels is not None:
        taps = run_of(across.kernel * last.high * (lanes if by_lane else 1))
        inside(weights, planes.reaches[2], vectors.reaches[3], taps)
    with watching(scratch, dtype) as watch:
        slide(
            dtype,
            inside(x, planes.reaches[0], lines.reaches[1], copied),
            np.full(1, source.fill, dtype),
            inside(ring, lines.reach, run_of(pitch)),
            between,
            inside(out, planes.reaches[1], run_of(height, out_steps[2]), run_of(width * pixel)),
            watch,
            planes,
            lines,
            copies,
            weights,
            columns,
            vectors,
            weights if stencil.column is None else inside(stencil.column, run_of(down.kernel)),
            first_vectors,
            pitch,
            height,
            x_steps[2],
            out_steps[2],
            first=first,
            last=last,
            adds=depth > 1,
        )
